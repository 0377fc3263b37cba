"""Command-line options, markers and fixtures of the whole test suite."""

import contextlib
import gc
import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import ohmtorch

#: The tests in these directories import aihwkit's paths.
COMPAT_DIRECTORIES = "compat", "fidelity"
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ["MPLBACKEND"] = "Agg"
torch.backends.cudnn.allow_tf32 = False  # digital convolutions are the reference
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)

settings.register_profile(
    "quick",
    max_examples=int(os.environ.get("OHMTORCH_EXAMPLES", "12")),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the slow tests")


def is_slow_on_backend(item):
    """Whether the back end of a test item is slow to compile it or to interpret it."""
    callspec = getattr(item, "callspec", None)
    backend = callspec.params.get("backend") if callspec else None
    if backend in ("numba", "triton") and item.get_closest_marker("slow_to_compile"):
        return True
    if backend != "triton":
        return False
    return "scale_sample_count" in item.fixturenames or bool(
        item.get_closest_marker("slow_to_interpret")
    )


def check_process_isolation(items):
    """Reject a run in which native tests would see the classes that `ohmtorch.compat` extends."""
    directories = {item.path.parent.name for item in items}
    has_native_tests = not directories.issubset(COMPAT_DIRECTORIES)
    has_compat_tests = not directories.isdisjoint(COMPAT_DIRECTORIES)
    if has_native_tests and (has_compat_tests or "ohmtorch.compat.extensions" in sys.modules):
        raise pytest.UsageError(f"run {' and '.join(COMPAT_DIRECTORIES)} in a separate process")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(config, items):
    """Mark slow items as `thorough`, and skip those unless there is `--thorough` or a GPU.

    `--thorough -m thorough` therefore selects exactly the items that a default run skips.
    """
    check_process_isolation(items)
    runs_thorough_tests = config.getoption("thorough") or HAS_GPU
    for item in items:
        if is_slow_on_backend(item):
            item.add_marker(pytest.mark.thorough)
        if item.get_closest_marker("thorough") and not runs_thorough_tests:
            item.add_marker(pytest.mark.skip(reason="needs --thorough"))
    # The compilers allocate heavily, and each garbage collection would traverse every library.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request):
    """Run the test on each back end. With a GPU, the Triton case defaults to CUDA tensors."""
    if request.param == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    default_device = "cuda" if request.param == "triton" and HAS_GPU else "cpu"
    with ohmtorch.use_backend(request.param), torch.device(default_device):
        yield request.param


@pytest.fixture
def scale_sample_count(backend):
    """Return a function that divides a sample count by 16 under Triton's interpreter.

    Statistical assertions derive their tolerance from the sample count.
    """
    is_interpreted = backend == "triton" and not HAS_GPU
    return lambda count: max(1, count // 16) if is_interpreted else count


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Run the test on each device, with that device's default back end."""
    if request.param == "cuda" and not HAS_GPU:
        pytest.skip("needs a GPU")
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def reference_backend(request):
    """Use the reference back end on the CPU, where compiling each config would dominate."""
    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device") == "cuda"
    with contextlib.nullcontext() if on_gpu else ohmtorch.use_backend("torch"):
        yield
