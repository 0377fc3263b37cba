"""Collects the operations of a planning function while it runs on real tensors."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ohmtorch.launch.assembly import (
    LARGE_TENSOR_BYTES,
    Allocation,
    HostCall,
    KernelCall,
    Operation,
    assemble_steps,
    get_input_slots,
)
from ohmtorch.launch.placeholders import NumberPlaceholder, TensorPlaceholder, get_value
from ohmtorch.launch.steps import BatchFactory, Step


class Condition(Protocol):
    """Something that a plan has assumed, and that no signature covers."""

    def is_valid(self) -> bool: ...


class Program(NamedTuple):
    """A finished plan. Its run-time values are the owner, the arguments and `initial_values`."""

    initial_values: list[object]
    #: Pairs of (slot, name) for the owner's buffers that the steps use.
    buffer_slots: list[tuple[int, str]]
    steps: list[Step]
    result_slot: int
    conditions: list[Condition]


class _ThreadState(threading.local):
    builder: "PlanBuilder | None" = None


thread_state = _ThreadState()


class PlanBuilder:
    """Each run-time value has a slot. Slot 0 holds the owner, and the next ones the arguments."""

    def __init__(self, owner: object, buffers: Mapping[str, Any], arguments: Sequence[Any]) -> None:
        self._owner = owner
        self._input_count = 1 + len(arguments)
        self._initial_values: list[object] = []
        self._operations: list[Operation] = []
        self._buffer_slots: list[tuple[int, str]] = []
        self._conditions: list[Condition] = []
        self._tensor_bytes = 0
        self._conversions: dict[object, NumberPlaceholder] = {}
        self.arguments = [self._wrap(value, 1 + index) for index, value in enumerate(arguments)]
        self._argument_bytes = self._tensor_bytes
        self.buffers: dict[str, Any] = {
            name: TensorPlaceholder(self, buffer, functools.partial(self._add_buffer, name))
            for name, buffer in buffers.items()
        }

    def add_constant(self, value: object) -> int:
        """Keep `value` alive for as long as the plan, and return its slot."""
        self._initial_values.append(value)
        return self._input_count + len(self._initial_values) - 1

    def add_condition(self, condition: Condition) -> None:
        if condition not in self._conditions:
            self._conditions.append(condition)

    def add_allocation(self, tensor: Tensor) -> TensorPlaceholder:
        """Allocate a tensor like this new one in each run."""
        slot = self.add_constant(None)
        allocation = Allocation(slot, tensor.shape, tensor.dtype, tensor.device, tensor.nbytes)
        self._operations.append(allocation)
        return self._wrap(tensor, slot)

    def add_launch(self, make_batch: BatchFactory, kernel: object, words: Sequence[Any]) -> None:
        """Launch `kernel` in each run. The back end launches it for the present call itself."""
        self._operations.append(KernelCall(make_batch, kernel, words))

    def add_call(self, function: Callable[..., object], arguments: tuple[object, ...]) -> int:
        """Call `function` in each run, but not now, and return the slot of its result."""
        inputs = [self._get_slot(argument) for argument in arguments]
        output = self.add_constant(None)
        self._operations.append(HostCall(function, inputs, output))
        return output

    def run_host_step(self, function: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        """Call `function` now and in each run, and return placeholders for its result."""
        slot = self.add_call(function, arguments)
        thread_state.builder = None  # the function's own launches run at once, and are not planned
        try:
            result = function(*unwrap_values(arguments))
        finally:
            thread_state.builder = self
        return self._wrap(result, slot)

    def convert_number(self, function: Callable[[Any], int], scalar: NumberPlaceholder) -> Any:
        """Return `function(scalar)`. It is computed once in each run, and so splits no batch."""
        key = function, scalar.slot, scalar.offset
        if key not in self._conversions:
            self._conversions[key] = self.run_host_step(function, (scalar,))
        return self._conversions[key]

    def finish(self, result: object) -> Program:
        """Return the program whose runs give `result`."""
        result_slot = self._get_slot(result)
        arena_slot = self.add_constant(None)
        used_slots = {slot for step in self._operations for slot in get_input_slots(step)}
        used_slots.add(result_slot)
        releases_early = self._tensor_bytes - self._argument_bytes >= LARGE_TENSOR_BYTES
        steps = assemble_steps(self._operations, result_slot, arena_slot, releases_early)
        buffer_slots = [(slot, name) for slot, name in self._buffer_slots if slot in used_slots]
        return Program(self._initial_values, buffer_slots, steps, result_slot, self._conditions)

    def release_tensors(self) -> None:
        """Placeholders refer to the builder, so its own ones would wait for the cycle collector."""
        self._owner = None
        self.arguments = []
        self.buffers = {}

    def _add_buffer(self, name: str) -> int:
        slot = self.add_constant(None)
        self._buffer_slots.append((slot, name))
        return slot

    def _get_slot(self, value: Any) -> int:
        """Return the slot that holds `value` at run time; containers are rebuilt in each run."""
        if value is self._owner:
            return 0
        if isinstance(value, TensorPlaceholder):
            return value.get_slot()
        if isinstance(value, NumberPlaceholder):
            if not value.offset:
                return value.slot
            base = NumberPlaceholder(value.value - value.offset, value.slot)
            return self.add_call(operator.add, (base, value.offset))
        if _has_placeholder(value):
            inputs = [self._get_slot(item) for item in _get_items(value)]
            output = self.add_constant(None)
            self._operations.append(
                HostCall(_get_constructor(value), inputs, output, is_packing=True)
            )
            return output
        return self.add_constant(value)

    def _wrap(self, value: Any, slot: int | Callable[[], int]) -> Any:
        """Return `value` with placeholders for all tensors and numbers in it."""
        if isinstance(value, Tensor):
            self._tensor_bytes += value.numel() * value.element_size()
            return TensorPlaceholder(self, value, slot)
        if value is None:
            return None
        slot = slot if isinstance(slot, int) else slot()
        if isinstance(value, int | float):
            return NumberPlaceholder(value, slot)
        if not isinstance(value, _CONTAINERS):
            raise TypeError(f"a launch list cannot pass on a {type(value).__name__}")
        container = NumberPlaceholder(None, slot)
        keys = value.keys() if isinstance(value, Mapping) else range(len(value))
        items = [
            self._wrap(
                value[key], functools.partial(self.add_call, operator.getitem, (container, key))
            )
            for key in keys
        ]
        return _get_constructor(value)(items)


def host_step[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that needs real tensors, so that a launch list calls it in each run.

    Its result has to keep its structure, and its tensors their shapes, dtypes and strides, for as
    long as the signature and the owner's state version stay the same. Numbers in it may vary.
    It takes positional arguments only.
    """

    @functools.wraps(function)
    def call_or_plan(*arguments: Any) -> Any:
        builder = thread_state.builder
        if builder is None:
            return function(*arguments)  # type: ignore[call-arg]
        return builder.run_host_step(function, arguments)

    return call_or_plan  # type: ignore[return-value]


_CONTAINERS = (tuple, list, Mapping)


def unwrap_values(value: Any) -> Any:
    """Return `value` with each placeholder in it replaced by what it stands for now."""
    if isinstance(value, _CONTAINERS) and _has_placeholder(value):
        return _get_constructor(value)(map(unwrap_values, _get_items(value)))
    return get_value(value)


def _has_placeholder(value: object) -> bool:
    if isinstance(value, NumberPlaceholder | TensorPlaceholder):
        return True
    return isinstance(value, _CONTAINERS) and any(map(_has_placeholder, _get_items(value)))


def _get_items(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def _get_constructor(container: Any) -> Callable[[Iterable[Any]], Any]:
    """Return a function that builds a container of the same type and keys from its items."""
    container_type: Any = type(container)
    if isinstance(container, Mapping):
        keys = [*container]
        return lambda items: container_type(dict(zip(keys, items, strict=True)))
    if isinstance(container, list):
        return list
    return functools.partial(tuple.__new__, container_type)
