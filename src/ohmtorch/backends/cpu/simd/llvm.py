"""LLVM types and IR emitters for 16-lane vectors, with fallbacks for CPUs without AVX-512.

A mask has two forms. Kernels hold it as an int64 with bit i for lane i, and LLVM's vector
instructions take it as `<16 x i1>`.
"""

import contextlib
from collections.abc import Iterator, Sequence

from llvmlite import ir
from numba.core import cgutils

from ohmtorch.backends.cpu.simd.target import X86_FEATURES

LANES = 16
#: Without AVX-512, LLVM scalarizes masks, compression and 64-bit conversions.
HAS_MASK_REGISTERS = "avx512f" in X86_FEATURES

FLOAT32 = ir.FloatType()
INT1 = ir.IntType(1)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)


def make_vector_type(element_type: ir.Type) -> ir.VectorType:
    return ir.VectorType(element_type, LANES)


FLOAT32_VECTOR = make_vector_type(FLOAT32)
INT32_VECTOR = make_vector_type(INT32)
INT64_VECTOR = make_vector_type(INT64)


def is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def _mangle_type(type_: ir.Type) -> str:
    """Return the suffix that selects an intrinsic's overload for `type_`, such as "v16f32"."""
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_mangle_type(type_.element)}"
    return "p0" if isinstance(type_, ir.PointerType) else type_.intrinsic_name


def call_intrinsic(
    builder: ir.IRBuilder,
    name: str,
    overload_types: Sequence[ir.Type],
    return_type: ir.Type,
    *arguments: ir.Value,
) -> ir.Value:
    """Emit a call of `llvm.<name>`, in its overload for `overload_types`."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    full_name = ".".join(["llvm", name, *map(_mangle_type, overload_types)])
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, arguments)


def emit_min(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Emit the minimum of two int64 values."""
    return call_intrinsic(builder, "smin", [INT64], INT64, first, second)


def emit_optimization_barrier(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return `value` behind a fence, which blocks LLVM rewrites that are slow without AVX-512."""
    if HAS_MASK_REGISTERS:
        return value
    float_count = 2 * LANES if value.type.element == INT64 else LANES
    float_type = ir.VectorType(FLOAT32, float_count)
    floats = builder.bitcast(value, float_type)
    fenced = call_intrinsic(builder, "arithmetic.fence", [float_type], float_type, floats)
    return builder.bitcast(fenced, value.type)


def splat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Copy a scalar into all lanes. A vector is returned unchanged."""
    if is_vector(value):
        return value
    if value.type == INT1 and not HAS_MASK_REGISTERS:
        # After a plain splat, LLVM would narrow every mask that is combined with it to bytes.
        flags = splat(builder, builder.select(value, FLOAT32(1), FLOAT32(0)))
        flags = emit_optimization_barrier(builder, flags)
        return builder.fcmp_ordered(">", flags, FLOAT32_VECTOR(None))
    vector = builder.insert_element(make_vector_type(value.type)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(vector, vector, INT32_VECTOR([0] * LANES))


def concatenate_vectors(builder: ir.IRBuilder, vectors: Sequence[ir.Value]) -> ir.Value:
    """Concatenate vectors of equal length. `len(vectors)` must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    low = concatenate_vectors(builder, vectors[:middle])
    high = concatenate_vectors(builder, vectors[middle:])
    lane_count = 2 * low.type.count
    return builder.shuffle_vector(low, high, ir.VectorType(INT32, lane_count)([*range(lane_count)]))


def unpack_mask(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Convert the low 16 bits of an int64 to `<16 x i1>`."""
    if HAS_MASK_REGISTERS:
        return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), make_vector_type(INT1))
    lane_bits = INT32_VECTOR([1 << lane for lane in range(LANES)])
    selected = builder.and_(splat(builder, builder.trunc(bits, INT32)), lane_bits)
    return builder.icmp_unsigned("==", selected, lane_bits)


def pack_mask(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    """Convert `<16 x i1>` to an int64."""
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), INT64)


def emit_masked_load(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    mask: ir.Value,
    default: ir.Value | None = None,
    lane_pointers: Sequence[ir.Value] = (),
) -> ir.Value:
    """Load the lanes that are set in `mask`.

    Args:
        builder: Receives the instructions.
        pointer: A pointer to consecutive elements, or a vector of pointers for a gather.
        mask: `<16 x i1>`.
        default: The values of the other lanes, or None for zeros.
        lane_pointers: The lanes of `pointer` as scalars, if the caller has them.
    """
    is_gather = is_vector(pointer)
    pointer_type = pointer.type.element if is_gather else pointer.type
    result_type = make_vector_type(pointer_type.pointee)
    if default is None:
        default = result_type(None)
    if HAS_MASK_REGISTERS or not is_gather:
        name = "masked.gather" if is_gather else "masked.load"
        alignment = INT32(1)
        arguments = pointer, alignment, mask, default
        return call_intrinsic(builder, name, [result_type, pointer.type], result_type, *arguments)

    result = cgutils.alloca_once(builder, result_type)
    buffer = cgutils.alloca_once(builder, result_type)
    if not lane_pointers:
        lane_pointers = [builder.extract_element(pointer, INT32(lane)) for lane in range(LANES)]
    with builder.if_else(_is_mask_full(builder, mask), likely=True) as (if_full, if_partial):
        with if_full:
            values = default
            for lane, lane_pointer in enumerate(lane_pointers):
                values = builder.insert_element(values, builder.load(lane_pointer), INT32(lane))
            builder.store(values, result)
        with if_partial:
            builder.store(default, buffer)
            with _loop_over_set_lanes(builder, mask, pointer, buffer) as (source, destination):
                builder.store(builder.load(source), destination)
            builder.store(builder.load(buffer), result)
    return builder.load(result)


def emit_masked_store(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    value: ir.Value,
    mask: ir.Value,
    lane_pointers: Sequence[ir.Value] = (),
) -> None:
    """Store the lanes of `value` that are set in `mask`. The arguments are as for the load."""
    is_scatter = is_vector(pointer)

    def emit_intrinsic() -> None:
        name = "masked.scatter" if is_scatter else "masked.store"
        alignment = INT32(1)
        arguments = value, pointer, alignment, mask
        call_intrinsic(builder, name, [value.type, pointer.type], ir.VoidType(), *arguments)

    if HAS_MASK_REGISTERS:
        emit_intrinsic()
        return
    has_unmasked_path = lane_pointers or not is_scatter
    is_full = _is_mask_full(builder, mask) if has_unmasked_path else INT1(0)
    with builder.if_else(is_full, likely=True) as (if_full, if_partial):
        with if_full:
            for lane, lane_pointer in enumerate(lane_pointers):
                builder.store(builder.extract_element(value, INT32(lane)), lane_pointer)
            if not is_scatter:
                builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)
        with if_partial:
            if is_scatter:
                buffer = cgutils.alloca_once_value(builder, value)
                with _loop_over_set_lanes(builder, mask, pointer, buffer) as (destination, source):
                    builder.store(builder.load(source), destination)
            else:
                emit_intrinsic()


@contextlib.contextmanager
def _loop_over_set_lanes(
    builder: ir.IRBuilder, mask: ir.Value, pointers: ir.Value, buffer: ir.Value
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Emit a loop over the set lanes of `mask`, and yield `(pointers[lane], &buffer[lane])`.

    LLVM would expand each gather into 16 branches, which compile slowly and are hard to predict.
    """
    bits = pack_mask(builder, mask)
    pointer_table = cgutils.alloca_once_value(builder, pointers)
    remaining_variable = cgutils.alloca_once_value(builder, bits)
    with cgutils.for_range(builder, call_intrinsic(builder, "ctpop", [INT64], INT64, bits)):
        remaining = builder.load(remaining_variable)
        lane = call_intrinsic(builder, "cttz", [INT64], INT64, remaining, INT1(1))
        builder.store(clear_lowest_bit(builder, remaining), remaining_variable)
        table_entry = _get_lane_pointer(builder, pointer_table, lane)
        buffer_element = _get_lane_pointer(builder, buffer, lane)
        yield builder.load(table_entry), buffer_element


def clear_lowest_bit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.and_(bits, builder.sub(bits, INT64(1)))


def _get_lane_pointer(builder: ir.IRBuilder, vector_pointer: ir.Value, lane: ir.Value) -> ir.Value:
    element_type = vector_pointer.type.pointee.element
    return builder.gep(builder.bitcast(vector_pointer, element_type.as_pointer()), [lane])


def _is_mask_full(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("==", pack_mask(builder, mask), INT64(2**LANES - 1))
