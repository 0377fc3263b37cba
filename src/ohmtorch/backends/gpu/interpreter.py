"""Launches kernels in Triton's interpreter, which requires tensors in place of addresses."""

import ctypes
from collections.abc import Callable, Iterable, MutableSequence
from typing import Any

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from ohmtorch._torch_private import no_torch_function_modes
from ohmtorch.tracing.ops import Kind

#: A dtype stands for a pointer, `int` for a 32-bit integer and `Kind.INT` for a 64-bit integer.
type ArgumentType = torch.dtype | type[int] | Kind


class InterpretedFunction:
    """Has the interface of `driver.CudaFunction`."""

    def __init__(
        self,
        kernel: KernelInterface,
        argument_types: list[tuple[ArgumentType, ...]],
        constants: tuple[object, ...],
    ) -> None:
        self._kernel = kernel
        self._argument_types = argument_types
        self._constants = constants

    def prepare_launch(
        self, program_count: int, stream: int, words: list[int]
    ) -> tuple[MutableSequence[int], Callable[[], None]]:
        argument_buffer = words.copy()

        def launch() -> None:
            remaining_words = iter(argument_buffer)
            with no_torch_function_modes():
                arguments = []
                for field_types in self._argument_types:
                    values = [_convert_word(next(remaining_words), type_) for type_ in field_types]
                    arguments.append(rebuild_tuple(field_types, values))
                self._kernel[program_count,](*arguments, *self._constants)

        return argument_buffer, launch


def rebuild_tuple(template: Any, items: Iterable[object]) -> tuple[object, ...]:
    """Return `items` in a tuple of the same class as `template`, which may be a named tuple."""
    return template._make(items) if hasattr(template, "_make") else tuple(items)


def _convert_word(word: int, type_: ArgumentType) -> int | Tensor:
    """Return an integer unchanged, and for a pointer a tensor that starts at its address."""
    if not isinstance(type_, torch.dtype):
        return word
    return torch.frombuffer((ctypes.c_char * 8).from_address(word), dtype=type_)
