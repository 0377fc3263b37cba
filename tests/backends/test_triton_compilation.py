"""Runs Triton's real compiler in subprocesses, because this process may use its interpreter."""

import importlib.util
import json
import math
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_near

import ohmtorch as om
from ohmtorch.errors import CudaError

# Triton is imported inside the tests: imported during collection, it reports leaks at exit.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def compile_workloads(capability, cache_directory, *workloads):
    environment = os.environ | {"TRITON_CACHE_DIR": str(cache_directory), "TRITON_INTERPRET": "0"}
    script = Path(__file__).with_name("triton_workloads.py")
    command = [sys.executable, script, str(capability), *workloads]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "fusion" not in result.stderr.lower()  # Triton warns if `enable_fp_fusion` is unset
    return json.loads(result.stdout)


def find_entry_kernels():
    """Return the names of the `triton.jit` functions that no device code calls."""
    from triton.runtime import KernelInterface

    from ohmtorch.backends import gpu
    from ohmtorch.backends.gpu import codegen

    names = set()
    called_names = set(codegen.DEVICE_FUNCTION_NAMES)
    for module_info in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        for name, value in vars(importlib.import_module(module_info.name)).items():
            if isinstance(value, KernelInterface):
                names.add(name)
                called_names.update(value.fn.__code__.co_names)
    return names - called_names


@pytest.mark.thorough
def test_every_kernel_compiles_for_sm_90(tmp_path):
    kernels = compile_workloads(90, tmp_path)["kernels"]
    assert {kernel["name"] for kernel in kernels} == find_entry_kernels()
    for name, constant, expected in [
        ("mvm_kernel", "PACKING", {0, 1, 2}),
        ("mvm_kernel", "INPUT_LAYOUT", {0, 1, 2}),
        ("mvm_kernel", "OUTPUT_LAYOUT", {0, 1}),
        ("mvm_kernel", "TRANSPOSED", {False, True}),
        ("mvm_kernel", "ALIGNMENT", {1, 4}),
        ("_statistics_kernel", "LAYOUT", {0, 1, 2}),
        ("_pack_inputs_kernel", "LAYOUT", {0, 1, 2}),
        ("_pack_weights_kernel", "TRANSPOSED", {False, True}),
        ("draw_trains_kernel", "X_LAYOUT", {0, 2}),
        ("_cellwise_kernel", "IS_CHAIN", {False, True}),
        ("_compare_kernel", "is_aligned", {False, True}),
        ("_checksum_kernel", "is_aligned", {False, True}),
    ]:
        actual = {kernel[constant] for kernel in kernels if kernel["name"] == name}
        assert actual == expected, (name, constant)


@pytest.mark.thorough
def test_sliced_mvm_fits_tensor_memory_of_sm_100(tmp_path):
    kernels = compile_workloads(100, tmp_path, "read_sliced_layer_without_dac")["kernels"]
    assert 0 < max(kernel["tensor_memory_columns"] for kernel in kernels) <= 512


@pytest.mark.thorough
def test_cache_errors_cause_recompilation(tmp_path):
    expected = compile_workloads(90, tmp_path, "compare_tensors")
    assert expected["compile_count"] == 4
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(paths) == 4
    paths[0].write_bytes(paths[0].read_bytes()[:1000])
    assert compile_workloads(90, tmp_path, "compare_tensors") == expected | {"compile_count": 1}
    unwritable_directory = paths[0] / "cache"
    assert compile_workloads(90, unwritable_directory, "compare_tensors") == expected


@pytest.mark.parametrize(
    "shared_bytes, columns, expected",
    [
        (1000, 512, None),
        (1001, 0, "kernel requires 1001 bytes of shared memory; the GPU's limit is 1000"),
        (0, 528, "kernel requires 528 columns of tensor memory; the GPU's limit is 512"),
    ],
)
def test_limits_describe_excess_memory(shared_bytes, columns, expected):
    from ohmtorch.backends.gpu import compiler, limits

    binary = compiler.KernelBinary("kernel", b"", 4, shared_bytes, columns)
    assert limits.DeviceLimits(None, 1000).describe_excess(binary) == expected


def compute_mvm_with_block_limit(monkeypatch, max_block_size):
    """Return a noisy MVM's output, with a mock limit on the block size of `mvm_kernel`."""
    from ohmtorch.backends.gpu import limits, mvm, runtime

    load_function = runtime.Launcher._load_function

    def load_if_small(launcher, variant, binary):
        block_shape = variant.constants[-3:-1]  # (outputs, vectors)
        if variant.kernel is mvm.mvm_kernel and math.prod(block_shape) > max_block_size:
            raise limits.ResourceLimitError("too large", variant.kernel, variant.constants)
        return load_function(launcher, variant, binary)

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "_kernel_cache", {})
        patch.setattr(runtime.Launcher, "_load_function", load_if_small)
        torch.manual_seed(0)
        return om.AnalogLinear(9, 40, rpu_config=om.InferenceRPUConfig())(torch.rand(35, 9))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_oversized_mvm_uses_smaller_blocks_with_the_same_result(backend, monkeypatch):
    expected = compute_mvm_with_block_limit(monkeypatch, math.inf)
    assert_near(compute_mvm_with_block_limit(monkeypatch, 16 * 32), expected)
    with pytest.raises(CudaError, match="too large"):
        compute_mvm_with_block_limit(monkeypatch, 0)
