"""Detection of damaged headers, durability of `save`, and generator states."""

import os
import stat
import sys
import types

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ohmtorch as om
from ohmtorch.storage import file, generators


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def rewrite_as_format_1(path):
    with safe_open(path, "pt") as reader:
        metadata = reader.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    checksum = file._compute_checksum(1, metadata["ohmtorch"], tensors)
    save_file(tensors, path, metadata | {"ohmtorch_format": "1", "crc32": checksum})


@pytest.mark.parametrize("version", [1, 2])
def test_each_changed_header_byte_is_detected_or_harmless(path, version):
    source = nn.Linear(2, 3)
    om.save(source, path, value=torch.arange(3.0))
    if version == 1:
        rewrite_as_format_1(path)
    data = path.read_bytes()
    detected_count = 0
    header_size = 8 + int.from_bytes(data[:8], "little")
    for index in range(header_size):
        for mask in 0x01, 0x03, 0x20, 0x80:
            damaged_path = path.with_name("damaged")
            damaged_path.unlink(missing_ok=True)
            damaged_path.write_bytes(data[:index] + bytes([data[index] ^ mask]) + data[index + 1 :])
            try:
                target = nn.Linear(2, 3)
                values = om.load(target, damaged_path)
            except om.CheckpointError:
                detected_count += 1
                continue
            expected = source.state_dict(), {"value": torch.arange(3.0)}
            torch.testing.assert_close((target.state_dict(), values), expected, atol=0, rtol=0)
    assert detected_count > 3 * header_size


@pytest.mark.parametrize(
    "original, damaged",
    [
        (b'"F64"', b'"I64"'),
        (b"[2,5]", b"[5,2]"),
        (b'"weight":{"d', b'"weighs":{"d'),
        (b'"ohmtorch_format":"2"', b'"ohmtorch_format":"1"'),
    ],
)
def test_the_checksum_covers_the_header(path, original, damaged):
    model = nn.Linear(2, 3)
    om.save(model, path, value=torch.ones(2, 5).double())
    path.write_bytes(path.read_bytes().replace(original, damaged))
    with pytest.raises(om.CheckpointError, match="checksum is wrong"):
        om.load(model, path)


def test_changed_dtype_in_format_1_is_rejected(path):
    model = nn.Linear(2, 3)
    om.save(model, path)
    rewrite_as_format_1(path)
    path.write_bytes(path.read_bytes().replace(b'"F32"', b'"I32"'))
    with pytest.raises(om.CheckpointError, match="weight is torch.int32 in the file"):
        om.load(model, path)


def test_oversized_header_preserves_the_existing_file(path):
    model = nn.Linear(1, 1)
    om.save(model, path, note="first")
    with pytest.raises(om.CheckpointError, match="limit is 100 MB"):
        om.save(model, path, note="x" * 10**8)
    assert om.load(model, path) == {"note": "first"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(sys.platform == "win32", reason="directories cannot be synced")
def test_the_directory_is_synced_after_the_rename(path, monkeypatch):
    calls = []

    def record_sync(descriptor):
        calls.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), path.exists()))

    monkeypatch.setattr(os, "fsync", record_sync)
    om.save(nn.Linear(1, 1), path)
    assert calls == [(False, False), (True, True)]


@pytest.mark.parametrize("device_type", ["cuda", "mps", "xpu"])
def test_generator_state_of_any_accelerator_is_restored(monkeypatch, device_type):
    device = torch.device(device_type, 0)
    states = {device: torch.tensor([1])}
    backend = getattr(torch, device_type)
    monkeypatch.setattr(backend, "get_rng_state", states.get)
    monkeypatch.setattr(backend, "set_rng_state", lambda state, key: states.update({key: state}))
    model = nn.Module()
    model._buffers["table"] = types.SimpleNamespace(device=device)
    monkeypatch.setattr(model, "buffers", model._buffers.values)
    saved_states = generators.get_generator_states(generators.find_devices([model]))
    states[device] = torch.tensor([2])
    generators.set_generator_states(generators.find_devices([model]), saved_states)
    assert saved_states.keys() == {"cpu", str(device)}
    assert states[device].item() == 1
