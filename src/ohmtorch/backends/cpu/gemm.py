"""The GEMM microkernel of the MVM: one panel of 16 outputs times one lane group of 16 vectors.

    sums[output, product, lane] = sum over lines of plane[line, output] * encoded_input[line, lane]

`packed_operands` describes the factors. The loops are, from the outside in:

    product (unrolled) > term > segment of lines > group of outputs > line > output (unrolled)

The loop over lines loads one row of the encoded input, multiplies it by one broadcast weight per
output, and adds the result to that output's accumulator register. After each segment the
accumulators are converted to float32, scaled, and added to `sums`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ohmtorch.backends.cpu.packed_operands import (
    PLANE_HEADER_ROWS,
    TERM_COUNT_ROW,
    DotProduct,
    compute_plane_size,
    load_row,
    make_input_storer,
    make_panel_quantizer,
)
from ohmtorch.backends.cpu.simd.lanes import emit_load, emit_store, make_intrinsic
from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    HAS_MASK_REGISTERS,
    INT32,
    INT64,
    LANES,
    call_intrinsic,
    concatenate_vectors,
    make_vector_type,
    splat,
)
from ohmtorch.backends.cpu.simd.registers import Register, wrap_float, wrap_integer
from ohmtorch.backends.cpu.simd.target import X86_FEATURES
from ohmtorch.tracing.graph import Trace
from ohmtorch.tracing.ops import minimum, to_int

#: One accumulator per output. They take 16 of 32 AVX-512 registers, or 8 of 16 AVX2 registers.
_ACCUMULATOR_COUNT = 16 if HAS_MASK_REGISTERS else 4


def _emit_pmaddwd(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Return `a0 * b0 + a1 * b1` for each lane, where the lanes hold int16 pairs a and b."""
    if "avx512bw" in X86_FEATURES:
        register_lanes = 16
        name = "x86.avx512.pmaddw.d.512"
    else:
        register_lanes = 8
        name = "x86.avx2.pmadd.wd"
    int32_register = ir.VectorType(INT32, register_lanes)
    int16_register = ir.VectorType(ir.IntType(16), 2 * register_lanes)
    results = []
    for start in range(0, LANES, register_lanes):
        lanes = int32_register([*range(start, start + register_lanes)])
        factors = [
            builder.bitcast(builder.shuffle_vector(factor, factor, lanes), int16_register)
            for factor in (first, second)
        ]
        results.append(call_intrinsic(builder, name, [], int32_register, *factors))
    return concatenate_vectors(builder, results)


def _emit_segment_sums(
    builder: ir.IRBuilder,
    inputs: ir.Value,
    weights: ir.Value,
    weight_stride: Register,
    first_row: Register,
    end_row: Register,
    is_int16: bool,
) -> list[Register]:
    """Return `sum over rows of inputs[row, lane] * weights[row, i]` for each accumulator i."""
    element_type = INT32 if is_int16 else FLOAT32
    vector_type = make_vector_type(element_type)
    accumulators = [
        cgutils.alloca_once_value(builder, vector_type(None)) for _ in range(_ACCUMULATOR_COUNT)
    ]
    weights = builder.bitcast(weights, element_type.as_pointer())
    with cgutils.for_range_slice(builder, first_row.value, end_row.value, INT64(1)) as (index, _):
        row = wrap_integer(builder, index)
        values = builder.bitcast(emit_load(builder, inputs, (row * LANES).value), vector_type)
        for output, accumulator in enumerate(accumulators):
            weight_pointer = builder.gep(weights, [(row * weight_stride + output).value])
            weight = splat(builder, builder.load(weight_pointer))
            total = builder.load(accumulator)
            if is_int16:
                total = builder.add(total, _emit_pmaddwd(builder, values, weight))
            else:
                total = call_intrinsic(
                    builder, "fmuladd", [vector_type], vector_type, values, weight, total
                )
            builder.store(total, accumulator)
    totals = [builder.load(accumulator) for accumulator in accumulators]
    if is_int16:
        totals = [builder.sitofp(total, FLOAT32_VECTOR) for total in totals]
    return [wrap_float(builder, total) for total in totals]


def _load_scalar(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> Register:
    return wrap_float(builder, builder.load(builder.gep(pointer, [offset])))


def _store_segment_sums(
    builder: ir.IRBuilder,
    sums: ir.Value,
    offsets: list[Register],
    totals: list[Register],
    is_first_segment: Register,
) -> None:
    """The first segment overwrites `sums`, so that the buffer needs no initialization."""
    with builder.if_else(is_first_segment.value) as (if_first, if_later):
        with if_first:
            for offset, total in zip(offsets, totals, strict=True):
                emit_store(builder, sums, offset.value, total.value)
        with if_later:
            for offset, total in zip(offsets, totals, strict=True):
                updated = total + load_row(builder, sums, offset)
                emit_store(builder, sums, offset.value, updated.value)


def _make_panel_multiplier(trace: Trace) -> Any:
    dot_products: tuple[DotProduct, ...] = trace.constexprs["dot_products"]

    @make_intrinsic(types.none)
    def multiply_panel(
        builder: ir.IRBuilder,
        panel: ir.Value,
        shape: Sequence[ir.Value],
        encoded_inputs: ir.Value,
        encoding_stride: ir.Value,
        sums: ir.Value,
    ) -> None:
        """Compute all products that have a plane. `shape` is (output count, input count)."""
        output_count = shape[0]
        input_count = wrap_integer(builder, shape[1])
        for product_index, (encoding_index, plane_index, segment_length) in enumerate(dot_products):
            if plane_index is None:
                continue
            is_int16 = trace.constexprs["is_int16_plane"][plane_index]
            plane = builder.gep(panel, [(compute_plane_size(input_count) * plane_index).value])
            input_offset = wrap_integer(builder, encoding_stride) * encoding_index
            inputs = builder.gep(encoded_inputs, [input_offset.value])
            if is_int16:
                term_count = to_int(_load_scalar(builder, plane, INT64(TERM_COUNT_ROW * LANES)))
                row_count = (input_count + 1) >> 1
                segment_rows = segment_length // 2
            else:
                term_count = wrap_integer(builder, INT64(1))
                row_count = input_count
                segment_rows = segment_length

            with (
                cgutils.for_range(builder, term_count.value) as term_loop,
                _loop_in_steps(builder, row_count.value, segment_rows) as first_row,
                _loop_in_steps(builder, output_count, _ACCUMULATOR_COUNT) as first_output,
            ):
                term = wrap_integer(builder, term_loop.index)
                weight_offset = (term + PLANE_HEADER_ROWS) * LANES + first_output
                weights = builder.gep(plane, [weight_offset.value])
                end_row = minimum(first_row + segment_rows, row_count)
                totals = _emit_segment_sums(
                    builder, inputs, weights, term_count * LANES, first_row, end_row, is_int16
                )
                if is_int16:
                    for index in range(_ACCUMULATOR_COUNT):
                        scale_offset = term * LANES + first_output + index
                        totals[index] *= _load_scalar(builder, plane, scale_offset.value)
                offsets = [
                    ((first_output + index) * len(dot_products) + product_index) * LANES
                    for index in range(_ACCUMULATOR_COUNT)
                ]
                _store_segment_sums(builder, sums, offsets, totals, (term | first_row) == 0)

    return multiply_panel


@contextlib.contextmanager
def _loop_in_steps(builder: ir.IRBuilder, stop: ir.Value, step: int) -> Iterator[Register]:
    """Emit `for index in range(0, stop, step)`, and yield the index."""
    with cgutils.for_range_slice(builder, INT64(0), stop, INT64(step)) as (index, _):
        yield wrap_integer(builder, index)


def _make_uniform_multiplier(trace: Trace) -> Any:
    dot_products: tuple[DotProduct, ...] = trace.constexprs["dot_products"]
    uniform_indices = [
        index for index, product in enumerate(dot_products) if product.plane_index is None
    ]

    @make_intrinsic(types.none)
    def multiply_uniform(
        builder: ir.IRBuilder,
        uniform_weights: Sequence[ir.Value],
        input_count: ir.Value,
        encoded_inputs: ir.Value,
        encoding_stride: ir.Value,
        sums: ir.Value,
    ) -> None:
        """Compute the products without a plane, `weight * sum over lines of encoded_input`.

        The result is the same for every output, so one call serves all panels of a tile.
        """
        for product_index, weight in zip(uniform_indices, uniform_weights, strict=True):
            encoding_index = dot_products[product_index].encoding_index
            accumulator = cgutils.alloca_once_value(builder, FLOAT32_VECTOR(None))
            with cgutils.for_range(builder, input_count) as loop:
                start = wrap_integer(builder, encoding_stride) * encoding_index
                offset = start + wrap_integer(builder, loop.index) * LANES
                values = emit_load(builder, encoded_inputs, offset.value)
                builder.store(builder.fadd(builder.load(accumulator), values), accumulator)
            result = builder.fmul(builder.load(accumulator), splat(builder, weight))
            for output in range(LANES):
                row = output * len(dot_products) + product_index
                emit_store(builder, sums, INT64(row * LANES), result)

    return multiply_uniform


def make_gemm_intrinsics(trace: Trace) -> dict[str, object]:
    """Return the intrinsics that depend on the formats chosen by `assign_operand_formats`."""
    return {
        "multiply_panel": _make_panel_multiplier(trace),
        "multiply_uniform": _make_uniform_multiplier(trace),
        "quantize_panel": make_panel_quantizer(trace),
        "store_line_pair": make_input_storer(trace),
    }
