"""Intrinsics that move data across lanes: row gathers, transposes and index lists.

The gather and the transpose work on one register at a time: 16 lanes with AVX-512, else 8.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ohmtorch.backends.arguments import Int32Pointer
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.simd.lanes import INDEX_LIST_LENGTH, LANES_TYPE, make_intrinsic
from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    HAS_MASK_REGISTERS,
    INT1,
    INT32,
    INT64,
    LANES,
    call_intrinsic,
    clear_lowest_bit,
    emit_min,
    splat,
    unpack_mask,
)

_REGISTER_LANES = LANES if HAS_MASK_REGISTERS else 8
_FLOAT_REGISTER = ir.VectorType(FLOAT32, _REGISTER_LANES)
_SHUFFLE_INDICES = ir.VectorType(INT32, _REGISTER_LANES)
_FLOAT32_ONE_BITS = 0x3F800000
_UNROLL_FACTOR = 4


def _get_register_pointer(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.bitcast(builder.gep(pointer, [offset]), _FLOAT_REGISTER.as_pointer())


@make_intrinsic(types.none)
def gather_lines(
    builder: ir.IRBuilder,
    block: ir.Value,
    source: ir.Value,
    offsets: ir.Value,
    line_count: ir.Value,
    mask: ir.Value,
) -> None:
    """Set `block[line, lane] = source[offsets[line] + lane]` for the lanes in `mask`.

    `mask` is one run of consecutive lanes. Lanes below it are preserved, and lanes above it may be
    overwritten, so a block must be filled in ascending lane order.
    """

    def emit_copy_loop(first_lane: int, lane_mask: ir.Value, preserves_lanes: bool) -> None:
        with cgutils.for_range(builder, line_count) as loop:
            source_offset = builder.load(builder.gep(offsets, [loop.index]))
            source_offset = builder.add(source_offset, INT64(first_lane))
            block_offset = builder.add(builder.mul(loop.index, INT64(LANES)), INT64(first_lane))
            destination = _get_register_pointer(builder, block, block_offset)
            default = (
                builder.load(destination, align=4) if preserves_lanes else _FLOAT_REGISTER(None)
            )
            pointer = _get_register_pointer(builder, source, source_offset)
            overload_types = [_FLOAT_REGISTER, pointer.type]
            arguments = pointer, INT32(1), lane_mask, default
            values = call_intrinsic(
                builder, "masked.load", overload_types, _FLOAT_REGISTER, *arguments
            )
            builder.store(values, destination, align=4)

    for first_lane in range(0, LANES, _REGISTER_LANES):
        bits = builder.and_(builder.lshr(mask, INT64(first_lane)), INT64(2**_REGISTER_LANES - 1))
        full_mask = unpack_mask(builder, bits)
        low_lanes = _SHUFFLE_INDICES([*range(_REGISTER_LANES)])
        lane_mask = builder.shuffle_vector(full_mask, full_mask, low_lanes)
        with (
            builder.if_then(builder.icmp_unsigned("!=", bits, INT64(0))),
            builder.if_else(builder.trunc(bits, INT1)) as (if_first_run, if_later_run),
        ):
            with if_first_run:
                emit_copy_loop(first_lane, lane_mask, preserves_lanes=False)
            with if_later_run:
                emit_copy_loop(first_lane, lane_mask, preserves_lanes=True)


def _transpose_registers(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose a square matrix by swapping off-diagonal blocks of size 1, 2, 4, ..."""
    size = _REGISTER_LANES
    for block_size in (1 << stage for stage in range(size.bit_length() - 1)):
        upper_indices = [i + size - block_size if i & block_size else i for i in range(size)]
        lower_indices = [i + size if i & block_size else i + block_size for i in range(size)]
        for upper in range(size):
            if upper & block_size:
                continue
            lower = upper + block_size
            pair = rows[upper], rows[lower]
            rows[upper] = builder.shuffle_vector(*pair, _SHUFFLE_INDICES(upper_indices))
            rows[lower] = builder.shuffle_vector(*pair, _SHUFFLE_INDICES(lower_indices))
    return rows


@make_intrinsic(types.none)
def transpose(
    builder: ir.IRBuilder, source: Sequence[ir.Value], target: Sequence[ir.Value]
) -> None:
    """Set `target[column, row] = source[row, column]`, for up to 16 x 16 floats.

    `source` and `target` are each `(pointer, row stride, row count)`. Row counts are capped at 16.
    """

    def get_pointer(matrix: Sequence[ir.Value], row: ir.Value, column: ir.Value) -> ir.Value:
        pointer, row_stride, _ = matrix
        offset = builder.add(builder.mul(row_stride, row), column)
        return _get_register_pointer(builder, pointer, offset)

    def emit_vector_transpose(top: ir.Value, left: ir.Value) -> None:
        rows = [
            builder.load(get_pointer(source, builder.add(top, INT64(row)), left), align=4)
            for row in range(_REGISTER_LANES)
        ]
        for column, values in enumerate(_transpose_registers(builder, rows)):
            destination = get_pointer(target, builder.add(left, INT64(column)), top)
            builder.store(values, destination, align=4)

    def emit_scalar_copy(row: ir.Value, column: ir.Value) -> None:
        float_pointer = FLOAT32.as_pointer()
        value = builder.load(builder.bitcast(get_pointer(source, row, column), float_pointer))
        builder.store(value, builder.bitcast(get_pointer(target, column, row), float_pointer))

    row_count = emit_min(builder, source[2], INT64(LANES))
    column_count = emit_min(builder, target[2], INT64(LANES))
    step = INT64(_REGISTER_LANES)
    with (
        cgutils.for_range_slice(builder, INT64(0), row_count, step) as (top, _),
        cgutils.for_range_slice(builder, INT64(0), column_count, step) as (left, _),
    ):
        height = emit_min(builder, builder.sub(row_count, top), step)
        width = emit_min(builder, builder.sub(column_count, left), step)
        is_full = builder.icmp_signed("==", emit_min(builder, height, width), step)
        with builder.if_else(is_full) as (if_full, if_partial):
            with if_full:
                emit_vector_transpose(top, left)
            with (
                if_partial,
                cgutils.for_range(builder, height) as row_loop,
                cgutils.for_range(builder, width) as column_loop,
            ):
                emit_scalar_copy(
                    builder.add(top, row_loop.index), builder.add(left, column_loop.index)
                )


@make_intrinsic(types.int64)
def load_bits64(builder: ir.IRBuilder, bitmap: ir.Value, first_bit: ir.Value) -> ir.Value:
    """Load 64 bits of `bitmap`. `first_bit` must be a multiple of 8."""
    byte_pointer = builder.bitcast(bitmap, ir.IntType(8).as_pointer())
    start = builder.gep(byte_pointer, [builder.lshr(first_bit, INT64(3))])
    return builder.load(builder.bitcast(start, INT64.as_pointer()), align=1)


@make_intrinsic(types.int64)
def expand_bits_to_indices(
    builder: ir.IRBuilder,
    indices: ir.Value,
    signs: ir.Value,
    first_index: ir.Value,
    bits: ir.Value,
    sign_bits: ir.Value,
) -> ir.Value:
    """Write one list entry per set bit of `bits`, and return the entry count.

    Bit b yields `first_index + b` in `indices`, and bit b of `sign_bits` as 0.0 or 1.0 in `signs`.
    The trip count is hard to predict, so the loop is unrolled without a remainder loop and writes
    up to 3 extra entries.
    """
    count = call_intrinsic(builder, "ctpop", [INT64], INT64, bits)
    remaining_variable = cgutils.alloca_once_value(builder, bits)
    signs = builder.bitcast(signs, INT32.as_pointer())
    with cgutils.for_range_slice(builder, INT64(0), count, INT64(_UNROLL_FACTOR)) as (start, _):
        for offset in range(_UNROLL_FACTOR):
            remaining = builder.load(remaining_variable)
            entry = builder.add(start, INT64(offset))
            bit = call_intrinsic(builder, "cttz", [INT64], INT64, remaining, INT1(0))
            bit = builder.and_(bit, INT64(63))
            is_negative = builder.trunc(builder.lshr(sign_bits, bit), INT1)
            index = builder.trunc(builder.add(first_index, bit), INT32)
            builder.store(index, builder.gep(indices, [entry]))
            sign = builder.select(is_negative, INT32(_FLOAT32_ONE_BITS), INT32(0))
            builder.store(sign, builder.gep(signs, [entry]))
            builder.store(clear_lowest_bit(builder, remaining), remaining_variable)
    return count


@make_intrinsic(LANES_TYPE)
def xor_signs(builder: ir.IRBuilder, signs: ir.Value, sign_bit: ir.Value) -> ir.Value:
    """Return `signs != sign_bit`. The lanes of `signs` and of the result are 0.0 or 1.0."""
    sign = splat(builder, builder.sitofp(sign_bit, FLOAT32))
    return builder.uitofp(builder.fcmp_ordered("!=", signs, sign), FLOAT32_VECTOR)


@device_function
def pad_index_list(indices: Int32Pointer, count: int) -> None:
    """Repeat the last of `count` indices, so that the final `load_index_list` needs no mask.

    `Register.store` keeps the first lane among equal indices, so the padding has no effect.
    """
    last_index = indices[max(count - 1, 0)]
    for offset in range(INDEX_LIST_LENGTH):
        indices[count + offset] = last_index
