"""Finds out whether a tensor holds the same bits as another, or as before."""

import array
from functools import cache, partialmethod
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from ohmtorch.backends.arguments import Int32Pointer, Int64Pointer
from ohmtorch.backends.checksum import compute_word_factor
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.launches import launch_kernel
from ohmtorch.backends.cpu.runtime import Kernel, atomic_add
from ohmtorch.backends.cpu.simd.lanes import make_intrinsic
from ohmtorch.backends.cpu.simd.llvm import (
    INT32,
    INT64,
    LANES,
    call_intrinsic,
    make_vector_type,
    splat,
)
from ohmtorch.tracing.graph import Trace

_BYTES_PER_ITEM = 2**17
_word_factor = device_function(compute_word_factor)
_memcmp = types.ExternalFunction("memcmp", types.int32(types.intp, types.intp, types.intp))


class _Scratch(NamedTuple):
    unused: Int64Pointer


def _compare_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: _Scratch,
    first: int,
    second: int,
    size: int,
    result: Int64Pointer,
) -> None:
    start = item * _BYTES_PER_ITEM
    if _memcmp(first + start, second + start, min(_BYTES_PER_ITEM, size - start)):
        result[0] = 1


class _Words:
    """Lanes of 32 bits, for `compute_word_factor`. Numba would widen them to 64."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def _apply(self, operation: str, other: Any) -> "_Words":
        other_value = other.value if isinstance(other, _Words) else self.value.type([other] * LANES)
        return _Words(self.builder, getattr(self.builder, operation)(self.value, other_value))

    __mul__, __and__ = partialmethod(_apply, "mul"), partialmethod(_apply, "and_")
    __or__, __xor__ = partialmethod(_apply, "or_"), partialmethod(_apply, "xor")
    __rshift__ = partialmethod(_apply, "lshr")


@make_intrinsic(types.int64)
def _sum_of_runs(builder: Any, words: Any, first: Any, runs: Any) -> Any:
    narrow, wide = make_vector_type(INT32), ir.VectorType(INT64, LANES // 2)
    total, half = cgutils.alloca_once_value(builder, wide(None)), wide([32] * wide.count)
    with cgutils.for_range(builder, runs) as loop:
        start = builder.add(first, builder.mul(loop.index, INT64(LANES)))
        indices = builder.add(splat(builder, builder.trunc(start, INT32)), narrow([*range(LANES)]))
        factors: Any = compute_word_factor(_Words(builder, indices))  # type: ignore[arg-type]
        values = builder.load(
            builder.bitcast(builder.gep(words, [start]), wide.as_pointer()), align=1
        )
        pairs = values, builder.bitcast(factors.value, wide)
        for halves in [builder.shl(pair, half) for pair in pairs], pairs:
            product = builder.mul(*(builder.ashr(half_words, half) for half_words in halves))
            builder.store(builder.add(builder.load(total), product), total)
    return call_intrinsic(builder, "vector.reduce.add", [wide], INT64, builder.load(total))


def _checksum_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: _Scratch,
    words: Int32Pointer,
    size: int,
    result: Int64Pointer,
) -> None:
    start = item * (_BYTES_PER_ITEM // 4)
    end = min(start + _BYTES_PER_ITEM // 4, size // 4)
    total = _sum_of_runs(words, start, (end - start) // LANES)
    for index in range(end - (end - start) % LANES, end):
        total += words[index] * _word_factor(index)
    atomic_add(result, 0, total)


@cache
def _get_kernel(function: Any) -> Kernel:
    return Kernel(function, Trace({}))


def _run_reduction(function: Any, size: int, *addresses: int) -> int:
    """The host needs the result at once, so this launch is never a part of a launch list."""
    result = array.array("q", [0])
    header = 0, 0, -(-size // _BYTES_PER_ITEM), 0, 0
    no_scratch = 0
    words = [*header, no_scratch, *addresses, size, result.buffer_info()[0]]
    launch_kernel(_get_kernel(function), words)
    return result[0]


def compare_bits(first: Tensor, second: Tensor) -> bool:
    return bool(_run_reduction(_compare_kernel, first.nbytes, first.data_ptr(), second.data_ptr()))


def update_checksum(values: Tensor, checksum: Tensor) -> bool:
    total = _run_reduction(_checksum_kernel, values.nbytes, values.data_ptr())
    if total == checksum.item():
        return False
    checksum.fill_(total)
    return True
