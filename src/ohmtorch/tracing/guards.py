"""Detects changes to the Python state that a traced, user-defined kernel function has read."""

import operator
import weakref

import numpy as np
import torch
from torch import Tensor

from ohmtorch._torch_private import no_torch_function_modes
from ohmtorch.tracing.dependencies import Dependencies, get_items

_valid_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()
_invalidation_count = 0


class Guard:
    """A snapshot of a spec's dependencies.

    Once invalid it stays invalid, even if the old values return, because the lookup tables of the
    trace that it guards have been freed.
    """

    def __init__(self, dependencies: Dependencies) -> None:
        self._dependencies = dependencies
        self._objects = self._read_objects()
        self._array_contents = self._read_arrays()
        self._is_valid = True
        _valid_guards.add(self)

    def is_valid(self) -> bool:
        global _invalidation_count
        if self._is_valid and not self._matches_snapshot():
            self._is_valid = False
            _invalidation_count += 1
            _valid_guards.discard(self)
        return self._is_valid

    def _matches_snapshot(self) -> bool:
        objects = self._read_objects()
        if len(objects) != len(self._objects) or not all(map(operator.is_, objects, self._objects)):
            return False
        if not self._array_contents:
            return True
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return True  # a copy to the host would abort the capture
        return self._read_arrays() == self._array_contents

    def _read_objects(self) -> list[object]:
        objects = list(map(operator.call, self._dependencies.bindings))
        for container in self._dependencies.containers:
            objects += [container, *get_items(container)]
        return objects

    def _read_arrays(self) -> list[tuple[tuple[int, ...], bytes]]:
        with no_torch_function_modes():
            return [(array.shape, _read_bytes(array)) for array in self._dependencies.arrays]


def create_guard(spec: object) -> Guard | None:
    """Return None for a spec without user-defined code."""
    dependencies = Dependencies(spec)
    return Guard(dependencies) if dependencies.bindings else None


def count_invalidated_guards() -> int:
    """Check all guards, and return how many have become invalid in this process.

    The count belongs in the key of any cache that bypasses the guards.
    """
    for guard in list(_valid_guards) if _valid_guards else ():
        guard.is_valid()
    return _invalidation_count


def _read_bytes(array: Tensor | np.ndarray) -> bytes:
    """Contents are compared because a tensor's version counter misses writes through `.data`."""
    if not isinstance(array, Tensor):
        return array.tobytes()
    if array.is_meta or array.layout is not torch.strided:
        return b""
    return array.detach().cpu().double().numpy().tobytes()
