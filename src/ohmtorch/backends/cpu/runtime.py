"""The calling convention of CPU kernels, and the class that compiles and launches one.

A kernel is a Python function that processes one item of work:

    def kernel(programs, operand_words, item, scratch, *arguments): ...

`programs` holds the traced programs and constexprs (see `codegen`), and `operand_words` points to
their run-time arguments. `scratch` is a `NamedTuple` of pointers to per-thread buffers. The types
of `scratch` and `arguments` come from their annotations.

Every thread of a launch receives the same argument block of 64-bit words:

    header (see `launches`) | scratch offsets | arguments, flattened | operand words

Threads claim items from an atomic counter in the header. Items are independent, and their random
numbers are keyed by position, so results do not depend on the thread count or on the schedule.
"""

import functools
import inspect
import itertools
import types as python_types
from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from ohmtorch.backends.arguments import Int64Pointer
from ohmtorch.backends.cpu.codegen import build_program_module
from ohmtorch.backends.cpu.compiler import compile_entry_point
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.launches import (
    HEADER_SIZE,
    ITEM_COUNT,
    NEXT_ITEM,
    NEXT_WORKER,
    SCRATCH,
    SCRATCH_BYTES,
    EntryPoint,
    launch_kernel,
    make_batch,
)
from ohmtorch.backends.cpu.simd.lanes import make_intrinsic, offset_pointer
from ohmtorch.backends.cpu.simd.llvm import INT64
from ohmtorch.backends.fingerprint import compute_fingerprint
from ohmtorch.launch.builder import thread_state
from ohmtorch.launch.placeholders import get_value
from ohmtorch.tracing.graph import Trace
from ohmtorch.tracing.operands import Operands

#: Returns further attributes of `programs`, by name, for one trace.
type IntrinsicFactory = Callable[[Trace], dict[str, object]]

_NUMBA_ELEMENT_TYPES = {
    torch.float32: types.float32,
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.uint16: types.uint16,
}
_CPU = torch.device("cpu")
#: `programs`, `operand_words` and `item` are not unpacked from the argument block.
_IMPLICIT_PARAMETER_COUNT = 3
_SCRATCH_ALIGNMENT_BYTES = 64

# Numba treats globals as constants. `_compile_kernel` binds these in a copy of `_run_items`.
_PROGRAMS: Any = None
_KERNEL: Any = None
_UNPACK_ARGUMENTS: Any = None

#: Keyed by the kernel and the digest of the trace.
_compiled_callbacks: dict[tuple[Callable[..., None], str], Any] = {}


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple


@make_intrinsic(types.int64)
def atomic_add(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, increment: ir.Value
) -> ir.Value:
    """Add `increment` to the int64 `pointer[index]` atomically, and return its previous value."""
    return builder.atomic_rmw("add", builder.gep(pointer, [index]), increment, "monotonic")


def _run_items(block: Int64Pointer) -> None:
    """The entry point of every thread: claim and process items until none remains."""
    item = atomic_add(block, NEXT_ITEM, 1)
    if item >= block[ITEM_COUNT]:
        return  # scratch memory exists only for threads that get an item
    scratch_address = block[SCRATCH] + atomic_add(block, NEXT_WORKER, 1) * block[SCRATCH_BYTES]
    operand_offset, arguments = _UNPACK_ARGUMENTS(block, scratch_address)
    while item < block[ITEM_COUNT]:
        _KERNEL(_PROGRAMS, offset_pointer(block, operand_offset), item, *arguments)
        item = atomic_add(block, NEXT_ITEM, 1)


def _get_numba_type(annotation: Any) -> types.Type:
    """Translate `int`, a pointer alias from `backends.arguments`, or a `NamedTuple` of these."""
    if hasattr(annotation, "__metadata__"):
        return types.CPointer(_NUMBA_ELEMENT_TYPES[annotation.__metadata__[0]])
    if annotation is int:
        return types.int64
    field_annotations = get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([*map(_get_numba_type, field_annotations)], annotation)


def _make_argument_unpacker(kernel: Callable[..., None]) -> Any:
    """Return the intrinsic that reads `(scratch, *arguments)` of `kernel` from an argument block.

    The intrinsic returns the index of the first operand word, and that tuple.
    """
    parameters = list(inspect.signature(kernel).parameters.values())[_IMPLICIT_PARAMETER_COUNT:]
    parameter_types = [_get_numba_type(parameter.annotation) for parameter in parameters]
    scratch_type, *argument_types = parameter_types

    @make_intrinsic(types.Tuple([types.int64, types.Tuple(parameter_types)]))
    def unpack_arguments(
        builder: ir.IRBuilder, block: ir.Value, scratch_address: ir.Value
    ) -> list[object]:
        word_indices = itertools.count(HEADER_SIZE)

        def read_value(type_: types.Type, base_address: ir.Value) -> object:
            if isinstance(type_, types.BaseTuple):
                return [read_value(field_type, base_address) for field_type in type_]
            word = builder.load(builder.gep(block, [INT64(next(word_indices))]))
            word = builder.add(base_address, word)
            if isinstance(type_, types.CPointer):
                element_type = cpu_target.target_context.get_data_type(type_.dtype)
                return builder.inttoptr(word, element_type.as_pointer())
            return word

        scratch = read_value(scratch_type, scratch_address)
        arguments = [read_value(type_, INT64(0)) for type_ in argument_types]
        return [INT64(next(word_indices)), [scratch, *arguments]]

    return unpack_arguments


def _compile_kernel(
    kernel: Callable[..., None], trace: Trace, make_intrinsics: IntrinsicFactory | None
) -> Any:
    """Return the C callback of `kernel` for `trace`, from memory, from disk or newly compiled."""
    key = kernel, trace.digest
    if key not in _compiled_callbacks:
        programs = build_program_module(trace)
        if make_intrinsics is not None:
            vars(programs).update(make_intrinsics(trace))
        namespace = globals() | {
            "_PROGRAMS": programs,
            "_KERNEL": device_function(kernel),
            "_UNPACK_ARGUMENTS": _make_argument_unpacker(kernel),
        }
        function = python_types.FunctionType(_run_items.__code__, namespace)
        function.__qualname__ = f"{kernel.__name__}_{compute_fingerprint('cpu', trace.digest)}"
        _compiled_callbacks[key] = compile_entry_point(function)
    return _compiled_callbacks[key]


@functools.lru_cache(maxsize=1024)
def _compute_scratch_layout(scratch_sizes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the total byte count, followed by the byte offset of each buffer."""
    byte_counts = [round_up(4 * size, _SCRATCH_ALIGNMENT_BYTES) for size in scratch_sizes]
    *offsets, total_bytes = itertools.accumulate(byte_counts, initial=0)
    return total_bytes, *offsets


class Kernel:
    """One kernel, compiled for one trace.

    Args:
        kernel: The Python function, with the signature that the module docstring describes.
        trace: The programs and constexprs that `kernel` reads from its `programs` parameter.
        make_intrinsics: Adds intrinsics that depend on `trace` to `programs`.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        trace: Trace,
        make_intrinsics: IntrinsicFactory | None = None,
    ) -> None:
        self.constexprs = trace.constexprs
        self._callback = _compile_kernel(kernel, trace, make_intrinsics)
        self.entry_address: int = self._callback.address
        self.entry_point = EntryPoint(self.entry_address)
        self._bind_operands = trace.create_binder(_CPU)

    def run(
        self,
        item_count: int,
        scratch_sizes: tuple[int, ...],
        arguments: Sequence[int],
        operands: Operands,
    ) -> None:
        """Process `item_count` items, and record the launch if a launch list is being built.

        Args:
            item_count: The kernel is called once for each `item` in `range(item_count)`.
            scratch_sizes: The size of each field of `scratch`, in units of 4 bytes.
            arguments: The parameters after `scratch`, flattened, with pointers as integers.
            operands: The tensors and numbers that the programs read.
        """
        words = (
            0,  # NEXT_WORKER
            0,  # NEXT_ITEM
            item_count,
            0,  # SCRATCH, which the launch sets
            *_compute_scratch_layout(scratch_sizes),
            *arguments,
            *self._bind_operands(operands),
        )
        if thread_state.builder is None:
            launch_kernel(self, words)
        else:
            thread_state.builder.add_launch(make_batch, self, words)
            launch_kernel(self, [*map(get_value, words)])
