"""The Numba types of SIMD values, and the intrinsics that kernels call on them.

| Numba type    | Created by                        | Value                                      |
|---------------|-----------------------------------|--------------------------------------------|
| `Lanes`       | `load`, `make_zeros`, `broadcast` | 16 float32 values                          |
| `IndexRange`  | `make_index_range`                | start, start + 1, ..., start + 15          |
| `IndexList`   | `load_index_list`                 | 8 arbitrary indices, for the first 8 lanes |
| int64, a mask | `make_prefix_mask`, comparisons   | Bit i belongs to lane i                    |

Offsets count elements, and no pointer needs more than the alignment of its element type.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    INT1,
    INT32,
    INT32_VECTOR,
    INT64,
    LANES,
    call_intrinsic,
    emit_masked_load,
    emit_masked_store,
    emit_min,
    pack_mask,
    splat,
    unpack_mask,
)
from ohmtorch.backends.cpu.simd.registers import wrap_float
from ohmtorch.tracing.ops import is_finite, maximum, where

INDEX_LIST_LENGTH = 8
_INDEX_ARRAY = ir.ArrayType(INT64, INDEX_LIST_LENGTH)

#: `emit(builder, *values)` emits the IR of one intrinsic call and returns its result.
type Emitter = Callable[..., object]


class _LanesType(types.Type):
    """16 float32 values."""


class _IndexRangeType(types.Type):
    """Consecutive indices across the lanes, represented by the first one."""


class _IndexListType(types.Type):
    """Arbitrary indices in the first `INDEX_LIST_LENGTH` lanes, represented as scalars."""


def _register_representation(type_class: type[types.Type], llvm_type: ir.Type) -> None:
    @register_model(type_class)
    def make_model(manager: object, numba_type: types.Type) -> models.PrimitiveModel:
        return models.PrimitiveModel(manager, numba_type, llvm_type)


_register_representation(_LanesType, FLOAT32_VECTOR)
_register_representation(_IndexRangeType, INT64)
_register_representation(_IndexListType, _INDEX_ARRAY)
LANES_TYPE = _LanesType("Lanes")
INDEX_RANGE_TYPE = _IndexRangeType("IndexRange")
INDEX_LIST_TYPE = _IndexListType("IndexList")


def make_generic_intrinsic(resolve: Callable[..., tuple[types.Type, Emitter]]) -> Any:
    """Return a Numba intrinsic whose result type depends on its argument types.

    `resolve(*argument_types)` returns `(result_type, emit)`. `emit(builder, *values)` receives
    tuples as lists and integers as int64, and returns a list where the result is a tuple.
    """

    def define(_typing_context: object, *argument_types: types.Type) -> Any:
        result_type, emit = resolve(*argument_types)
        tuple_type = types.StarArgTuple.from_types(argument_types)

        def lower(context: Any, builder: ir.IRBuilder, _signature: object, values: Any) -> ir.Value:
            def unpack_value(type_: types.Type, value: ir.Value) -> Any:
                if isinstance(type_, types.BaseTuple):
                    return [
                        unpack_value(item_type, builder.extract_value(value, index))
                        for index, item_type in enumerate(type_)
                    ]
                if isinstance(type_, types.Integer):
                    return context.cast(builder, value, type_, types.int64)
                return value

            def pack_value(type_: types.Type, value: Any) -> ir.Value:
                if isinstance(type_, types.BaseTuple):
                    items = [pack_value(*item) for item in zip(type_, value, strict=True)]
                    return context.make_tuple(builder, type_, items)
                return context.get_dummy_value() if type_ == types.none else value

            arguments = unpack_value(tuple_type, values[0])
            return pack_value(result_type, emit(builder, *arguments))

        return result_type(tuple_type), lower

    define.__name__ = resolve.__name__
    define.__doc__ = inspect.getdoc(resolve)
    return intrinsic(define)


def make_intrinsic(result_type: types.Type) -> Callable[[Emitter], Any]:
    """Return a decorator that turns `emit(builder, *values)` into a Numba intrinsic."""

    def decorate(emit: Emitter) -> Any:
        def resolve(*_argument_types: types.Type) -> tuple[types.Type, Emitter]:
            return result_type, emit

        resolve.__name__ = emit.__name__
        return make_generic_intrinsic(resolve)

    return decorate


# Memory access


def emit_load(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """Load `pointer[offset : offset + 16]`."""
    vector_pointer = builder.bitcast(builder.gep(pointer, [offset]), FLOAT32_VECTOR.as_pointer())
    return builder.load(vector_pointer, align=4)


def emit_store(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, values: ir.Value
) -> None:
    """Store `values` at `pointer[offset : offset + 16]`."""
    vector_pointer = builder.bitcast(builder.gep(pointer, [offset]), FLOAT32_VECTOR.as_pointer())
    builder.store(values, vector_pointer, align=4)


load = make_intrinsic(LANES_TYPE)(emit_load)
store = make_intrinsic(types.none)(emit_store)


@make_intrinsic(LANES_TYPE)
def load_masked(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, mask: ir.Value, default: ir.Value
) -> ir.Value:
    """Lanes outside `mask` access no memory and take their value from `default`."""
    start = builder.gep(pointer, [offset])
    return emit_masked_load(builder, start, unpack_mask(builder, mask), default)


@make_intrinsic(types.none)
def store_masked(
    builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, values: ir.Value, mask: ir.Value
) -> None:
    start = builder.gep(pointer, [offset])
    emit_masked_store(builder, start, values, unpack_mask(builder, mask))


@make_intrinsic(types.none)
def store_tuple(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    items: list[ir.Value],
    stride: ir.Value,
) -> None:
    """Store `items[i]`, each of 16 lanes, at `offset + i * stride`."""
    for index, values in enumerate(items):
        emit_store(builder, pointer, builder.add(offset, builder.mul(stride, INT64(index))), values)


@make_generic_intrinsic
def offset_pointer(
    pointer_type: types.Type, _offset_type: types.Type
) -> tuple[types.Type, Emitter]:
    """Return `&pointer[offset]`."""
    return pointer_type, lambda builder, pointer, offset: builder.gep(pointer, [offset])


# Indices and masks


@make_intrinsic(INDEX_RANGE_TYPE)
def make_index_range(builder: ir.IRBuilder, start: ir.Value) -> ir.Value:
    """Return `start + lane`. Traced programs access consecutive indices without a gather."""
    return start


@make_intrinsic(INDEX_LIST_TYPE)
def load_index_list(builder: ir.IRBuilder, pointer: ir.Value) -> ir.Value:
    """Load `INDEX_LIST_LENGTH` non-negative int32 indices."""
    indices = _INDEX_ARRAY(ir.Undefined)
    for lane in range(INDEX_LIST_LENGTH):
        index = builder.load(builder.gep(pointer, [INT64(lane)]))
        indices = builder.insert_value(indices, builder.zext(index, INT64), lane)
    return indices


@make_intrinsic(types.int64)
def make_prefix_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Return the mask of the first `min(count, 16)` lanes."""
    lane_count = emit_min(builder, count, INT64(LANES))
    return builder.sub(builder.shl(INT64(1), lane_count), INT64(1))


@make_intrinsic(types.int64)
def make_prefix_mask64(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Return the mask of the lowest `min(count, 64)` bits. `count` must be positive."""
    bit_count = emit_min(builder, count, INT64(64))
    return builder.lshr(INT64(-1), builder.sub(INT64(64), bit_count))


@make_intrinsic(types.int64)
def find_lowest_bit(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    """Return the index of the lowest set bit. `mask` must not be 0."""
    return call_intrinsic(builder, "cttz", [INT64], INT64, mask, INT1(1))


@make_intrinsic(types.int64)
def compare_greater(builder: ir.IRBuilder, values: ir.Value, threshold: ir.Value) -> ir.Value:
    """Return the mask of `values > threshold`, for an integer `threshold`."""
    thresholds = splat(builder, builder.sitofp(threshold, FLOAT32))
    return pack_mask(builder, builder.fcmp_ordered(">", values, thresholds))


@make_intrinsic(LANES_TYPE)
def select(builder: ir.IRBuilder, mask: ir.Value, if_set: ir.Value, if_clear: ir.Value) -> ir.Value:
    return builder.select(unpack_mask(builder, mask), if_set, if_clear)


# Arithmetic


broadcast = make_intrinsic(LANES_TYPE)(splat)


@make_intrinsic(LANES_TYPE)
def make_zeros(builder: ir.IRBuilder) -> ir.Value:
    return FLOAT32_VECTOR(None)


@make_intrinsic(LANES_TYPE)
def add(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.fadd(first, second)


@make_intrinsic(LANES_TYPE)
def multiply_add(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, addend: ir.Value
) -> ir.Value:
    """Return `first * second + addend`, fused if the CPU has FMA."""
    return call_intrinsic(
        builder, "fmuladd", [FLOAT32_VECTOR], FLOAT32_VECTOR, first, second, addend
    )


@make_intrinsic(types.float32)
def extract_lane(builder: ir.IRBuilder, values: ir.Value, lane: ir.Value) -> ir.Value:
    return builder.extract_element(values, lane)


@make_intrinsic(types.float32)
def reduce_sum(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    """Return the sum of the lanes, in an order that LLVM chooses."""
    total = call_intrinsic(
        builder, "vector.reduce.fadd", [values.type], FLOAT32, FLOAT32(-0.0), values
    )
    total.fastmath.add("reassoc")
    return total


@make_intrinsic(types.float32)
def reduce_max(builder: ir.IRBuilder, magnitudes: ir.Value) -> ir.Value:
    """Return the maximum of non-negative floats, which have the order of their bit patterns."""
    bits = builder.bitcast(magnitudes, INT32_VECTOR)
    max_bits = call_intrinsic(builder, "vector.reduce.smax", [INT32_VECTOR], INT32, bits)
    return builder.bitcast(max_bits, FLOAT32)


@make_intrinsic(types.Tuple([LANES_TYPE, types.int64]))
def update_abs_max(builder: ir.IRBuilder, abs_max: ir.Value, values: ir.Value) -> list[ir.Value]:
    """Return `max(abs_max, |values|)` over finite values, and the mask of the non-finite ones."""
    register = wrap_float(builder, values)
    magnitudes = where(is_finite(register), abs(register), 0.0)
    new_abs_max = maximum(wrap_float(builder, abs_max), magnitudes)
    return [new_abs_max.value, pack_mask(builder, (~is_finite(register)).value)]


@make_intrinsic(types.UniTuple(types.int64, 2))
def sample_bernoulli(
    builder: ir.IRBuilder, uniforms: ir.Value, signed_probabilities: ir.Value
) -> list[ir.Value]:
    """Return the masks of `uniforms < |signed_probabilities|` and `signed_probabilities < 0`."""
    probability = wrap_float(builder, signed_probabilities)
    is_success = wrap_float(builder, uniforms) < abs(probability)
    is_negative = probability < 0.0
    return [pack_mask(builder, is_success.value), pack_mask(builder, is_negative.value)]
