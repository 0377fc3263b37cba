"""A planned sequence of launches, and the cache that holds one for each signature."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from torch import Tensor

from ohmtorch.launch.builder import PlanBuilder, Program, thread_state, unwrap_values
from ohmtorch.launch.placeholders import VECTOR_ALIGNMENT

MAX_CACHE_ENTRIES = 64


class Owner(Protocol):
    """The object whose state a launch list works on."""

    @property
    def _buffers(self) -> Mapping[str, Any]: ...


class LaunchList:
    """Runs `function(owner, *arguments)`, as written the first time and as its steps afterwards.

    The list keeps neither the owner nor its buffers. It looks buffers up by name in each run.

    Args:
        function: The planning function.
        is_reusable: If False, each run calls `function` on the real arguments.
    """

    __slots__ = ("_function", "_is_reusable", "_program")

    def __init__(self, function: Callable[..., Any], is_reusable: bool = True) -> None:
        self._function = function
        self._is_reusable = is_reusable
        self._program: Program | None = None

    def run(self, owner: Owner, *arguments: Any) -> Any:
        """Return the function's result. All runs need arguments of one signature."""
        if self._program is None:
            return self._plan(owner, arguments)
        initial_values, buffer_slots, steps, result_slot, conditions = self._program
        for condition in conditions:
            if not condition.is_valid():
                return self._plan(owner, arguments)
        values = [owner, *arguments, *initial_values]
        buffers = owner._buffers
        for slot, name in buffer_slots:
            values[slot] = buffers[name]
        for step in steps:
            step(values)
        return values[result_slot]

    def _plan(self, owner: Owner, arguments: tuple[Any, ...]) -> Any:
        if not self._is_reusable:
            return self._function(owner, *arguments)
        builder = PlanBuilder(owner, owner._buffers, arguments)
        thread_state.builder = builder
        try:
            result = self._function(owner, *builder.arguments)
            self._program = builder.finish(result)
        finally:
            thread_state.builder = None
            builder.release_tensors()
        return unwrap_values(result)


class LaunchCache:
    """Keeps the `MAX_CACHE_ENTRIES` most recently used entries."""

    __slots__ = ("_clock", "_entries")

    def __init__(self) -> None:
        self._clock = itertools.count()
        #: Lists of [time of the last use, entry]. A hit writes no dictionary, so it needs no lock.
        self._entries: dict[Hashable, list[Any]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get_entry(self, key: Hashable) -> Any:
        """Return the entry for `key`, or None."""
        record = self._entries.get(key)
        if record is None:
            return None
        record[0] = next(self._clock)
        return record[1]

    def add_entry(self, key: Hashable, entry: object) -> None:
        records = [*self._entries.items()]
        if len(records) >= MAX_CACHE_ENTRIES:
            oldest_key, _ = min(records, key=lambda item: item[1][0])
            self._entries.pop(oldest_key, None)
        self._entries[key] = [next(self._clock), entry]


def get_signature(argument: object) -> object:
    """Return all that a plan may assume about a tensor, a number or None."""
    if isinstance(argument, Tensor):
        alignment = argument.data_ptr() % VECTOR_ALIGNMENT
        return argument.dtype, argument.shape, argument.stride(), alignment
    return type(argument)
