"""Turns the operations of a plan into steps: it merges launches and assigns memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ohmtorch.launch.placeholders import NumberPlaceholder
from ohmtorch.launch.steps import (
    BatchFactory,
    Launch,
    Step,
    make_allocation_step,
    make_base_getter,
    make_call_step,
    make_packing_step,
    make_release_step,
)

#: Smaller tensors are allocated before the first step, so that they split no batch of launches.
#: Larger ones exist only from their first use to their last.
LARGE_TENSOR_BYTES = 2**20
#: The limit on all that is allocated before the first step, for very long plans.
_MAX_EARLY_BYTES = 2**23
_ARENA_ALIGNMENT = 512


class Allocation(NamedTuple):
    output: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    byte_count: int


class HostCall(NamedTuple):
    function: Callable[..., object]
    inputs: list[int]
    output: int
    #: Whether the function takes one sequence of all inputs, as a container's constructor does.
    is_packing: bool = False


class KernelCall(NamedTuple):
    make_batch: BatchFactory
    kernel: object
    words: Sequence[int | NumberPlaceholder]


type Operation = Allocation | HostCall | KernelCall


def assemble_steps(
    operations: list[Operation], result_slot: int, arena_slot: int, releases_early: bool
) -> list[Step]:
    """Return the steps that carry out `operations`.

    Args:
        operations: The plan, in order.
        result_slot: The slot that the caller reads after the last step.
        arena_slot: A free slot, for the memory that all small scratch tensors share.
        releases_early: Whether to drop each intermediate value after its last use.
    """
    operations = _assign_memory(operations, result_slot, arena_slot)
    groups = _group_launches(operations)
    last_uses = {
        slot: group_index
        for group_index, group in enumerate(groups)
        for operation in group
        for slot in get_input_slots(operation)
    }
    releases: dict[int, list[int]] = {}
    for operation in operations if releases_early else ():
        if not isinstance(operation, KernelCall) and operation.output in last_uses:
            releases.setdefault(last_uses[operation.output], []).append(operation.output)
    steps = []
    for group_index, group in enumerate(groups):
        steps.append(_make_step(group))
        if slots := [slot for slot in releases.get(group_index, ()) if slot != result_slot]:
            steps.append(make_release_step(slots))
    return steps


def get_input_slots(operation: Operation) -> list[int]:
    if isinstance(operation, KernelCall):
        return [word.slot for word in operation.words if isinstance(word, NumberPlaceholder)]
    return operation.inputs if isinstance(operation, HostCall) else []


def _assign_memory(
    operations: list[Operation], result_slot: int, arena_slot: int
) -> list[Operation]:
    """Drop unused allocations, and put small ones that only kernels use into one arena."""
    host_slots = {result_slot}
    kernel_slots: set[int] = set()
    for operation in operations:
        slots = kernel_slots if isinstance(operation, KernelCall) else host_slots
        slots.update(get_input_slots(operation))
    early: list[Operation] = []
    in_order: list[Operation] = []
    arena_offsets: dict[int, int] = {}
    arena_bytes = 0
    early_bytes = 0
    for operation in operations:
        if not isinstance(operation, Allocation):
            in_order.append(operation)
        elif operation.output not in host_slots and operation.output not in kernel_slots:
            continue
        elif operation.byte_count >= LARGE_TENSOR_BYTES or early_bytes >= _MAX_EARLY_BYTES:
            in_order.append(operation)
        elif operation.output in host_slots:
            early_bytes += operation.byte_count
            early.append(operation)
        else:
            early_bytes += operation.byte_count
            arena_offsets[operation.output] = arena_bytes
            arena_bytes += -(-operation.byte_count // _ARENA_ALIGNMENT) * _ARENA_ALIGNMENT
            arena_device = operation.device
    if not arena_offsets:
        return early + in_order
    early.append(Allocation(arena_slot, (arena_bytes,), torch.uint8, arena_device, arena_bytes))

    def move_to_arena(word: int | NumberPlaceholder) -> int | NumberPlaceholder:
        if not (isinstance(word, NumberPlaceholder) and word.slot in arena_offsets):
            return word
        offset = arena_offsets[word.slot] + word.offset
        return NumberPlaceholder(word.value, arena_slot, offset, is_address=True)

    return early + [
        operation._replace(words=[*map(move_to_arena, operation.words)])
        if isinstance(operation, KernelCall)
        else operation
        for operation in in_order
    ]


def _group_launches(operations: list[Operation]) -> list[list[Operation]]:
    """Consecutive launches of one back end form a group, and any other operation is its own."""

    def get_group_key(operation: Operation) -> object:
        return operation.make_batch if isinstance(operation, KernelCall) else object()

    return [[*group] for _, group in itertools.groupby(operations, get_group_key)]


def _make_step(group: list[Operation]) -> Step:
    first = group[0]
    if isinstance(first, Allocation):
        return make_allocation_step(first.shape, first.dtype, first.device, first.output)
    if isinstance(first, HostCall):
        make_step = make_packing_step if first.is_packing else make_call_step
        return make_step(first.function, first.inputs, first.output)
    return _make_batch_step([call for call in group if isinstance(call, KernelCall)])


def _make_batch_step(calls: list[KernelCall]) -> Step:
    placeholders = [
        word for call in calls for word in call.words if isinstance(word, NumberPlaceholder)
    ]
    tensor_slots = sorted({word.slot for word in placeholders if word.is_address})
    number_slots = sorted({word.slot for word in placeholders if not word.is_address})
    base_indices = {slot: index for index, slot in enumerate(tensor_slots + number_slots)}
    launches = []
    for call in calls:
        launch = Launch(call.kernel, [], [])
        for word_index, word in enumerate(call.words):
            if isinstance(word, NumberPlaceholder):
                launch.words.append(word.offset)
                launch.relocations.append((word_index, base_indices[word.slot]))
            else:
                launch.words.append(word)
        launches.append(launch)
    return calls[0].make_batch(launches, make_base_getter(tensor_slots, number_slots))
