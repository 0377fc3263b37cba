"""The steps of a launch list. Each is a function of the list of run-time values."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

type Step = Callable[[list[Any]], None]
#: Returns the addresses and numbers that the words of a batch of launches are relative to.
type BaseGetter = Callable[[list[Any]], list[int]]


class Launch(NamedTuple):
    """One kernel launch, with its arguments as 64-bit words."""

    #: The compiled kernel and its grid, in the back end's own form.
    kernel: Any
    words: list[int]
    #: Pairs of (word index, base index): at each run that base is added to that word.
    relocations: list[tuple[int, int]]

    def resolve_words(self, bases: Sequence[int]) -> list[int]:
        """Return the words for one run."""
        words = self.words.copy()
        for word_index, base_index in self.relocations:
            words[word_index] += bases[base_index]
        return words


#: A back end's function that turns consecutive launches into one step.
type BatchFactory = Callable[[list[Launch], BaseGetter], Step]


def make_call_step(function: Callable[..., object], inputs: Sequence[int], output: int) -> Step:
    get_arguments = _make_getter(inputs)

    def call_function(values: list[Any]) -> None:
        values[output] = function(*get_arguments(values))

    return call_function


def make_packing_step(function: Callable[..., object], inputs: Sequence[int], output: int) -> Step:
    get_items = _make_getter(inputs)

    def pack_values(values: list[Any]) -> None:
        values[output] = function(get_items(values))

    return pack_values


def make_allocation_step(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, output: int
) -> Step:
    # `new_empty` with unpacked sizes is PyTorch's quickest way to allocate.
    allocate = torch.empty(0, dtype=dtype, device=device).new_empty
    sizes: Any = tuple(shape) or ((),)

    def allocate_tensor(values: list[Any]) -> None:
        values[output] = allocate(*sizes)

    return allocate_tensor


def make_release_step(slots: Sequence[int]) -> Step:
    def release_values(values: list[Any]) -> None:
        for slot in slots:
            values[slot] = None

    return release_values


def make_base_getter(tensor_slots: Sequence[int], number_slots: Sequence[int]) -> BaseGetter:
    """The bases are the addresses of these tensors, and then these numbers."""
    get_tensors = _make_getter(tensor_slots)
    get_numbers = _make_getter(number_slots)
    get_address = Tensor.data_ptr

    def get_bases(values: list[Any]) -> list[int]:
        return [*map(get_address, get_tensors(values)), *get_numbers(values)]

    return get_bases


def _make_getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
