"""The on-disk kernel cache: every failure must be a cache miss, and never an exception."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from numba.core import config
from numba.core.ccallback import CFunc

from ohmtorch.backends.cache import CacheEntry
from ohmtorch.backends.cpu import compare, runtime
from ohmtorch.backends.cpu.simd import target
from ohmtorch.tracing.graph import Trace


def flip_one_bit(content):
    corrupted = bytearray(content)
    corrupted[-99] ^= 1
    return bytes(corrupted)


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: os.urandom(len(content)),
    "one byte": flip_one_bit,
}


@pytest.fixture
def run_kernel(monkeypatch, tmp_path):
    """Return a function that runs a kernel as a new process would.

    The function returns whether Numba had to compile the kernel.
    """
    compile_uncached = CFunc._compile_uncached
    compilations = []

    def record_compilation(callback):
        compilations.append(callback)
        return compile_uncached(callback)

    def run_with_empty_memory_cache():
        compilations.clear()
        monkeypatch.setattr(runtime, "_compiled_callbacks", {})
        values = torch.arange(5.0)
        assert compare.compare_bits(values, values + 1)
        assert not compare.compare_bits(values, values.clone())
        return bool(compilations)

    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(CFunc, "_compile_uncached", record_compilation)
    monkeypatch.setattr(
        compare, "_get_kernel", lambda function: runtime.Kernel(function, Trace({}))
    )
    return run_with_empty_memory_cache


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_recompiled_and_replaced(run_kernel, tmp_path, corruption):
    assert run_kernel()
    (path,) = list_files(tmp_path)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert run_kernel()
    assert not run_kernel()


@pytest.mark.parametrize("name", ["CPU_NAME", "FEATURE_STRING"])
def test_each_cpu_has_a_separate_entry(run_kernel, monkeypatch, name):
    assert run_kernel()
    with monkeypatch.context() as patch:
        patch.setattr(target, name, "other")
        assert run_kernel()
    assert not run_kernel()


def test_kernel_runs_with_unwritable_cache_directory(run_kernel, monkeypatch, tmp_path):
    regular_file = tmp_path / "file"  # directory permissions would not apply to root
    regular_file.touch()
    monkeypatch.setattr(config, "CACHE_DIR", str(regular_file))
    assert run_kernel()


def test_full_disk_leaves_no_partial_file(run_kernel, monkeypatch, tmp_path):
    write_bytes = Path.write_bytes

    def write_until_full(path, content):
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    assert run_kernel()
    assert list_files(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="uses XDG_CACHE_HOME")
def test_default_directory_is_the_user_cache_directory(run_kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    assert run_kernel()
    assert [path.parent for path in list_files(tmp_path)] == [tmp_path / "user" / "ohmtorch"]


@pytest.mark.skipif(sys.platform != "linux", reason="uses the password database")
def test_kernel_runs_without_home_directory(run_kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert run_kernel()
    assert list_files(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
def test_concurrent_writers_never_expose_a_partial_entry(tmp_path):
    payloads = [bytes([index]) * 2**18 for index in range(4)] * 10

    def write_and_read(payload):
        entry = CacheEntry("key", str(tmp_path))
        entry.write_payload(payload)
        return entry.read_payload()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, payloads)) <= set(payloads)
    assert len(list_files(tmp_path)) == 1
