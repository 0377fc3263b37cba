"""Planning and running launch lists, with a stand-in for a back end."""

import ctypes
import itertools
import types
import weakref

import pytest
import torch

from ohmtorch.launch.assembly import LARGE_TENSOR_BYTES
from ohmtorch.launch.builder import host_step, thread_state
from ohmtorch.launch.launch_list import MAX_CACHE_ENTRIES, LaunchCache, LaunchList, get_signature
from ohmtorch.launch.placeholders import get_value

add_tensors = host_step(torch.add)


def make_owner(**buffers):
    return types.SimpleNamespace(_buffers=buffers)


def make_batch(launches, get_bases):
    def launch_all(values):
        for launch in launches:
            launch.kernel(*launch.resolve_words(get_bases(values)))

    return launch_all


def copy_memory(target, source):
    """A kernel launch, as a back end makes it."""
    words = [target.data_ptr(), source.data_ptr(), source.nbytes]
    thread_state.builder.add_launch(make_batch, ctypes.memmove, words)
    ctypes.memmove(*map(get_value, words))


def test_function_runs_once_and_its_steps_follow_arguments_and_buffers():
    calls = []

    def plan(owner, a, b, scalar):
        calls.append(None)
        total = add_tensors(add_tensors(a, b), thread_state.builder.buffers["offset"])
        return {"sum": [add_tensors(total, scalar + 10)], "constant": 7}

    launch_list = LaunchList(plan)
    x = torch.ones(2)
    first = launch_list.run(make_owner(offset=x), x, x, 1)
    second = launch_list.run(make_owner(offset=100 * x), x, 3 * x, 2)
    assert first["sum"][0].tolist() == [1 + 1 + 1 + 11] * 2
    assert second["sum"][0].tolist() == [1 + 3 + 100 + 12] * 2
    assert second["constant"] == 7
    assert len(calls) == 1


@pytest.mark.parametrize("size", [6, LARGE_TENSOR_BYTES])
def test_kernels_get_fresh_scratch_and_the_addresses_of_views(size):
    def plan(owner, x):
        scratch = [x.new_empty(size), x.new_empty(size)]
        result = x.new_empty(2)
        copy_memory(scratch[0], x.narrow(0, 0, 2))
        copy_memory(scratch[1], x.narrow(0, 2, 2))
        copy_memory(result.narrow(0, 0, 1), scratch[1].narrow(0, 1, 1))
        copy_memory(result.narrow(0, 1, 1), scratch[0].narrow(0, 1, 1))
        return result.view(1, 2)

    launch_list = LaunchList(plan)
    results = [launch_list.run(make_owner(), scale * torch.arange(4.0)) for scale in (1, 2, 3)]
    assert [result.tolist() for result in results] == [[[3, 1]], [[6, 2]], [[9, 3]]]


def test_large_intermediate_is_released_after_its_last_use():
    references = []

    @host_step
    def allocate_large():
        tensor = torch.zeros(LARGE_TENSOR_BYTES)
        references.append(weakref.ref(tensor))
        return tensor

    def plan(owner):
        host_step(torch.sum)(allocate_large())
        return host_step(lambda: int(references[-1]() is None))()

    launch_list = LaunchList(plan)
    assert [launch_list.run(make_owner()) for _ in range(2)] == [1, 1]


def test_long_plan_does_not_hold_all_its_small_tensors_at_once():
    references = []
    size = LARGE_TENSOR_BYTES // 8

    @host_step
    def count_live_tensors(tensor):
        references.append(weakref.ref(tensor))
        return sum(reference() is not None for reference in references)

    def plan(owner, x):
        return [count_live_tensors(x.new_empty(size)) for _ in range(100)]

    launch_list = LaunchList(plan)
    launch_list.run(make_owner(), torch.ones(1))
    with torch.profiler.profile(profile_memory=True) as profiler:
        live_counts = launch_list.run(make_owner(), torch.ones(1))
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    usage = itertools.accumulate(event.self_cpu_memory_usage for event in events)
    assert max(live_counts) == 1
    assert 4 * size <= max(usage) < 20 * 4 * size


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, scalar: x + 1,
        lambda x, scalar: x.sum(),
        lambda x, scalar: torch.zeros_like(x),
        lambda x, scalar: bool(x),
        lambda x, scalar: -scalar,
        lambda x, scalar: scalar * 2,
        lambda x, scalar: float(scalar),
        lambda x, scalar: scalar == 3,
        lambda x, scalar: max(scalar, 4),
        lambda x, scalar: 1 if scalar else 2,
        lambda x, scalar: {3: 30}[scalar],
    ],
)
def test_operation_outside_a_host_step_raises(operation):
    launch_list = LaunchList(lambda owner, x, scalar: operation(x, scalar))
    with pytest.raises(TypeError):
        launch_list.run(make_owner(), torch.ones(1), 3)
    assert thread_state.builder is None


def test_invalid_condition_plans_again():
    condition = types.SimpleNamespace(is_valid=lambda: True)
    constants = iter([1, 2])

    def plan(owner, x):
        thread_state.builder.add_condition(condition)
        return add_tensors(x, next(constants))

    launch_list = LaunchList(plan)
    x = torch.zeros(())
    assert [launch_list.run(make_owner(), x).item() for _ in range(2)] == [1, 1]
    condition.is_valid = lambda: False
    assert launch_list.run(make_owner(), x).item() == 2


def test_signature_tells_apart_strides_shapes_dtypes_and_alignment():
    x = torch.zeros(2, 2)
    unaligned = torch.zeros(5)[1:].view(2, 2)
    arguments = x, x.T, x[:1], x.double(), unaligned, 1, 1.0, None
    assert len({get_signature(argument) for argument in arguments}) == len(arguments)
    assert get_signature(x) == get_signature(x + 1)


def test_cache_evicts_the_least_recently_used_entry():
    cache = LaunchCache()
    for key in range(MAX_CACHE_ENTRIES):
        cache.add_entry(key, str(key))
    cache.get_entry(0)
    cache.add_entry("new", "new")
    assert [cache.get_entry(key) for key in (0, 1, 2, "new")] == ["0", None, "2", "new"]
