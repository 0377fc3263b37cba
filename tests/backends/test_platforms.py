"""Platform detection: instruction sets, the OpenMP runtime and the Triton version."""

import os
import subprocess
import sys
import threading
import types

import pytest
import torch
from support import assert_near, make_linear_with_weights, make_perfect_read_config

import ohmtorch as om
from ohmtorch import backends
from ohmtorch.backends.cpu import launches, threads
from ohmtorch.backends.cpu.simd.target import select_x86_features
from ohmtorch.errors import CudaError


@pytest.mark.parametrize(
    "triple, feature_string, expected",
    [
        ("x86_64-unknown-linux-gnu", "+aes,+avx2,-avx512f", {"aes", "avx2"}),
        ("x86_64-pc-windows-msvc", "", set()),
        ("aarch64-unknown-linux-gnu", "+aes,+neon,-sve", set()),
        ("arm64-apple-darwin24.0.0", "+aes", set()),
    ],
)
def test_x86_features_are_selected_only_on_x86_64(triple, feature_string, expected):
    assert select_x86_features(triple, feature_string) == expected


def test_features_exclude_those_that_numba_disables():
    script = "from ohmtorch.backends.cpu.simd.target import X86_FEATURES; print(*X86_FEATURES)"
    environment = os.environ | {"NUMBA_ENABLE_AVX": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "avx2" not in output.split()


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def assert_forward_is_correct():
    """Check launches of one, two and three items: each tile of these layers is one item."""
    for tile_count in 1, 2, 3:
        config = make_perfect_read_config()
        config.forward = om.IOParameters(inp_res=-1, out_res=-1, out_noise=0)
        config.mapping.max_output_size = 2
        weights = torch.rand(2 * tile_count, 3)
        x = torch.rand(1, 3)
        layer = make_linear_with_weights(weights, config)
        for _ in range(3):  # later calls run the cached launch list
            assert_near(layer(x), x @ weights.T)


def test_parallel_launch_uses_all_threads(four_threads, monkeypatch):
    team_sizes = set()

    def record_team_size(entry, address, thread_count):
        team_sizes.add(thread_count)
        threads.run_in_parallel(entry, address, thread_count)

    monkeypatch.setattr(launches, "run_in_parallel", record_team_size)
    assert_forward_is_correct()
    assert team_sizes == {4}


def test_launches_without_openmp_share_one_thread_pool(four_threads, monkeypatch):
    for module in threads, launches:
        monkeypatch.setattr(module, "find_gomp_parallel", lambda: None)
    assert_forward_is_correct()
    barrier = threading.Barrier(4, timeout=30)
    thread_ids = set()

    def record_thread(address):
        barrier.wait()
        thread_ids.add(threading.get_native_id())

    for _ in range(5):
        threads.run_in_parallel(record_thread, 0, 4)
    assert len(thread_ids) == 4


def install_fake_triton(monkeypatch, version):
    """If `version` is None, importing Triton fails."""
    module = None if version is None else types.SimpleNamespace(__version__=version)
    monkeypatch.setitem(sys.modules, "triton", module)


@pytest.mark.parametrize(
    "version, expected",
    [(None, "torch"), ("3.5.1", "torch"), ("3.6.0", "triton"), ("3.10.0+git1a2b", "triton")],
)
def test_default_gpu_backend_depends_on_triton_version(monkeypatch, version, expected):
    install_fake_triton(monkeypatch, version)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert backends._get_default_backend.__wrapped__(torch.device("cuda", 0)) == expected


@pytest.mark.parametrize(
    "version, message", [("3.5.1", "3.5.1 is installed"), (None, "cannot be imported")]
)
def test_forcing_unsupported_triton_raises(monkeypatch, version, message):
    install_fake_triton(monkeypatch, version)
    with pytest.raises(CudaError, match=f"triton>=3.6.*{message}"), om.use_backend("triton"):
        pass
