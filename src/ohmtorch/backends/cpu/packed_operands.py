"""The memory formats in which `gemm` reads the two factors of an MVM's dot products.

A trace has one or more dot products: the signal, and others that scale noise or IR drop. Each one
multiplies an encoded input (a function of the input) by a plane (a function of the weights).
Products share equal factors.

Where noise hides the rounding error and the CPU has AVX2, both factors are int16, and one 32-bit
word holds the values of two consecutive input lines. `pmaddwd` multiplies twice as many of these
per instruction as FMA multiplies floats. Otherwise the factors are float32.

All buffers consist of rows of 16 words. An encoded input has one lane per vector, and one row per
line (float32) or pair of lines (int16). A panel holds the planes of 16 outputs one after the other,
with one lane per output:

| Row of a plane | float32    | int16                                     |
|----------------|------------|-------------------------------------------|
| 0              | unused     | The scale of term 0                       |
| 1              | unused     | The scale of term 1                       |
| 2              | unused     | Lane 0 is the term count, 1.0 or 2.0      |
| 3 and above    | row = line | row = line pair * term count + term       |

An int16 weight is `scale[0] * term[0] + scale[1] * term[1]`. Term 1 holds the rounding residual of
term 0, and exists only where term 0 alone would exceed the product's tolerance.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ohmtorch.backends.cpu.simd.lanes import emit_load, emit_store, make_intrinsic
from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32_VECTOR,
    INT1,
    INT32_VECTOR,
    INT64,
    LANES,
    call_intrinsic,
    pack_mask,
)
from ohmtorch.backends.cpu.simd.registers import Register, wrap_float, wrap_integer
from ohmtorch.backends.cpu.simd.target import X86_FEATURES
from ohmtorch.tracing.graph import Program, Symbol, Trace, flatten, to_symbol
from ohmtorch.tracing.ops import Quantity, rint, where
from ohmtorch.tracing.specs import Precision, Tolerance

PLANE_HEADER_ROWS = 3
TERM_COUNT_ROW = 2
_INT16_MAX = 2**15 - 1
_INT32_MAX = 2**31 - 1
#: Inputs of `Precision.ROUGH` are not integers, and are scaled to at most this magnitude.
_ROUGH_INPUT_RANGE = 2047
# The number of input lines that are accumulated in registers before the sum goes to memory. For
# int16 factors, a longer segment leaves fewer bits for the weights in the int32 accumulator.
_FLOAT_SEGMENT_LENGTH = 128
_INT16_SEGMENT_LENGTHS: dict[int, int] = {Precision.NOISY_CODES: 256, Precision.ROUGH: 64}


class DotProduct(NamedTuple):
    """Where the factors of one dot product are stored."""

    encoding_index: int
    #: None if the weight is the same scalar for all cells.
    plane_index: int | None
    segment_length: int


class _Quantization(NamedTuple):
    """The run-time parameters that convert one plane to int16. All are 0 for a float32 plane."""

    #: The integer to which each output's largest weight magnitude is mapped.
    max_code: float = 0.0
    #: The input value that the integer 1 represents.
    input_unit: float = 0.0
    #: A second term is needed if `max |weight| * sqrt(input count)` exceeds this.
    single_term_limit: float = 0.0


def _select_format(precision: int, tolerance: Tolerance | None) -> tuple[int, int, _Quantization]:
    """Return the segment length, the input gain (0 for float32) and the weight quantization."""
    if (
        "avx2" not in X86_FEATURES
        or precision not in _INT16_SEGMENT_LENGTHS
        or tolerance is None
        or not tolerance.max_input <= _INT16_MAX  # also if it is NaN
    ):
        return _FLOAT_SEGMENT_LENGTH, 0, _Quantization()
    segment_length = _INT16_SEGMENT_LENGTHS[precision]
    input_gain = 1
    if precision == Precision.ROUGH:
        input_gain = max(1, int(_ROUGH_INPUT_RANGE / tolerance.max_input))
    max_input_code = math.ceil(input_gain * tolerance.max_input)
    max_code = min(_INT16_MAX, _INT32_MAX // (segment_length * max_input_code))
    quantization = _Quantization(
        max_code=float(max_code),
        input_unit=1 / input_gain,
        single_term_limit=tolerance.max_error * max_code * 12**0.5,
    )
    return segment_length, input_gain, quantization


def assign_operand_formats(trace: Trace, tolerances: list[Tolerance | None]) -> Trace:
    """Choose a format for each dot product of an MVM trace, and deduplicate the factors.

    In the returned trace, the input program has one result per encoded input and the weight
    program one per plane. It has three more programs, which return tuples of scalars:

    - `get_quantizations`: the fields of `_Quantization`, for each plane in turn.
    - `get_uniform_weights`: the weight of each product that has no plane.
    - `get_input_units`: for each product, the inverse of the gain on its encoded input.
    """
    input_program = trace.programs["encode_input"]
    weight_program = trace.programs["transform_weight"]
    inputs = [*flatten(input_program.results)]
    # Keyed by (index in `inputs`, the precision of an int16 encoding or None).
    encodings: dict[tuple[int, int | None], Symbol] = {}
    # Keyed by `id`, because `==` on symbols builds an expression.
    planes: dict[tuple[int, _Quantization], Symbol] = {}
    dot_products = []
    uniform_weights = []
    input_units = []
    for input_index, precision, tolerance, weight in zip(
        trace.constexprs["input_by_product"],
        trace.constexprs["precisions"],
        tolerances,
        flatten(weight_program.results),
        strict=True,
    ):
        is_uniform = weight.op in ("argument", "literal")
        segment_length, input_gain, quantization = _select_format(
            precision, None if is_uniform else tolerance
        )
        is_int16 = input_gain > 0
        encoded_input = inputs[input_index]
        if is_int16 and precision == Precision.ROUGH:
            encoded_input = encoded_input * float(input_gain)
        input_units.append(to_symbol(quantization.input_unit if is_int16 else 1.0))
        encoding_key = input_index, precision if is_int16 else None
        encodings.setdefault(encoding_key, encoded_input)
        encoding_index = [*encodings].index(encoding_key)
        if is_uniform:
            uniform_weights.append(weight)
            dot_products.append(DotProduct(encoding_index, plane_index=None, segment_length=0))
        else:
            plane_key = id(weight), quantization
            planes.setdefault(plane_key, weight)
            plane_index = [*planes].index(plane_key)
            dot_products.append(DotProduct(encoding_index, plane_index, segment_length))

    quantization_fields = [to_symbol(field) for _, quantization in planes for field in quantization]
    new_programs = {
        "encode_input": Program(input_program.parameters, [[*encodings.values()]]),
        "transform_weight": Program(weight_program.parameters, [[*planes.values()]]),
        "get_quantizations": Program([], [quantization_fields]),
        "get_uniform_weights": Program([], [uniform_weights]),
        "get_input_units": Program([], [input_units]),
    }
    return Trace(
        trace.programs | new_programs,
        **trace.constexprs,
        encoding_count=len(encodings),
        weight_plane_count=len(planes),
        is_int16_encoding=tuple(precision is not None for _, precision in encodings),
        is_int16_plane=tuple(bool(quantization.max_code) for _, quantization in planes),
        dot_products=tuple(dot_products),
        # Numba can index only homogeneous tuples at run time, so None becomes -1.
        encoding_indices=tuple(product.encoding_index for product in dot_products),
        plane_indices=tuple(
            -1 if product.plane_index is None else product.plane_index for product in dot_products
        ),
    )


def compute_plane_size(input_count: Quantity) -> Quantity:
    """Return the word count of a plane. One extra row pads an odd `input_count` to full pairs."""
    return (PLANE_HEADER_ROWS + 1 + input_count) * LANES


def load_row(builder: ir.IRBuilder, pointer: ir.Value, offset: Register) -> Register:
    return wrap_float(builder, emit_load(builder, pointer, offset.value))


def _pack_int16_pair(low: Register, high: Register) -> ir.Value:
    """Round both to int16, and return them as the two halves of each float32 lane."""
    builder = low.builder
    rounding_bias = 1.5 * 2**23  # the low mantissa bits of the sum are the rounded integer
    low_bits = builder.bitcast((low + rounding_bias).value, INT32_VECTOR)
    high_bits = builder.bitcast((high + rounding_bias).value, INT32_VECTOR)
    low_bits = builder.and_(low_bits, INT32_VECTOR([0xFFFF] * LANES))
    high_bits = builder.shl(high_bits, INT32_VECTOR([16] * LANES))
    return builder.bitcast(builder.or_(low_bits, high_bits), FLOAT32_VECTOR)


def make_input_storer(trace: Trace) -> Any:
    @make_intrinsic(types.none)
    def store_line_pair(
        builder: ir.IRBuilder,
        target: ir.Value,
        encoding_stride: ir.Value,
        even_line: ir.Value,
        even_values: Sequence[ir.Value],
        odd_values: Sequence[ir.Value],
        allows_int16: ir.Value,
    ) -> None:
        """Store all encoded inputs of the lines `even_line` and `even_line + 1`."""
        for index, is_int16 in enumerate(trace.constexprs["is_int16_encoding"]):
            start = wrap_integer(builder, encoding_stride) * index
            offset = wrap_integer(builder, even_line) * LANES
            with builder.if_else(allows_int16 if is_int16 else INT1(0)) as (if_int16, if_float):
                with if_int16:
                    pair_offset = start + (offset >> 1)
                    pairs = _pack_int16_pair(
                        wrap_float(builder, even_values[index]),
                        wrap_float(builder, odd_values[index]),
                    )
                    emit_store(builder, target, pair_offset.value, pairs)
                with if_float:
                    emit_store(builder, target, (start + offset).value, even_values[index])
                    emit_store(builder, target, (start + offset + LANES).value, odd_values[index])

    return store_line_pair


def make_panel_quantizer(trace: Trace) -> Any:
    @make_intrinsic(types.none)
    def quantize_panel(
        builder: ir.IRBuilder,
        panel: ir.Value,
        line_count: ir.Value,
        quantization_fields: Sequence[ir.Value],
    ) -> None:
        """Convert the int16 planes of `panel` from float32, in place."""
        input_count = wrap_integer(builder, line_count)
        field_count = len(_Quantization._fields)
        for index, is_int16 in enumerate(trace.constexprs["is_int16_plane"]):
            if is_int16:
                plane = builder.gep(panel, [(compute_plane_size(input_count) * index).value])
                fields = quantization_fields[field_count * index : field_count * (index + 1)]
                registers = [wrap_float(builder, field) for field in fields]
                _quantize_plane(builder, plane, input_count, *registers)

    return quantize_panel


def _quantize_plane(
    builder: ir.IRBuilder,
    plane: ir.Value,
    input_count: Register,
    max_code: Register,
    input_unit: Register,
    single_term_limit: Register,
) -> None:
    """Set `term[0] = rint(weight * max_code / abs_max)`, with one `abs_max` per output.

    The root of the summed squared rounding errors is `abs_max / max_code * sqrt(input_count / 12)`.
    If that exceeds the tolerance for any output, the plane gets a second term.
    """
    padding_offset = (input_count + PLANE_HEADER_ROWS) * LANES
    emit_store(builder, plane, padding_offset.value, FLOAT32_VECTOR(None))
    pair_count = (input_count + 1) >> 1

    def load_weight_pair(pair_index: ir.Value) -> list[Register]:
        offset = (wrap_integer(builder, pair_index) * 2 + PLANE_HEADER_ROWS) * LANES
        return [load_row(builder, plane, offset + row * LANES) for row in (0, 1)]

    def emit_max(first: ir.Value, second: ir.Value) -> ir.Value:
        return call_intrinsic(builder, "smax", [INT32_VECTOR], INT32_VECTOR, first, second)

    # Magnitudes are compared as integers, so that NaN is the largest and propagates to the scale.
    max_bits = cgutils.alloca_once_value(builder, INT32_VECTOR(None))
    with cgutils.for_range(builder, pair_count.value) as loop:
        weights = load_weight_pair(loop.index)
        pair_max = emit_max(*(builder.bitcast(abs(w).value, INT32_VECTOR) for w in weights))
        builder.store(emit_max(builder.load(max_bits), pair_max), max_bits)
    abs_max = wrap_float(builder, builder.bitcast(builder.load(max_bits), FLOAT32_VECTOR))

    gain = where(abs_max > 1e-30, max_code / abs_max, 0.0)
    scale = abs_max / max_code * input_unit + abs_max * 0.0  # the last term turns infinity into NaN
    exceeds_limit = abs_max * abs_max * input_count > single_term_limit * single_term_limit
    needs_two_terms = wrap_integer(builder, pack_mask(builder, exceeds_limit.value)) != 0
    for row, term_scale in enumerate((scale, scale / max_code)):
        emit_store(builder, plane, INT64(row * LANES), term_scale.value)
    stored_term_count = where(needs_two_terms, 2.0, 1.0)
    builder.store(stored_term_count.value, builder.gep(plane, [INT64(TERM_COUNT_ROW * LANES)]))

    def emit_packing_loop(term_count: int) -> None:
        with cgutils.for_range(builder, pair_count.value) as loop:
            codes = [weight * gain for weight in load_weight_pair(loop.index)]
            offset = (wrap_integer(builder, loop.index) * term_count + PLANE_HEADER_ROWS) * LANES
            emit_store(builder, plane, offset.value, _pack_int16_pair(*codes))
            if term_count == 2:
                residuals = [(code - rint(code)) * max_code for code in codes]
                emit_store(builder, plane, (offset + LANES).value, _pack_int16_pair(*residuals))

    with builder.if_else(needs_two_terms.value) as (if_two_terms, if_one_term):
        with if_two_terms:
            emit_packing_loop(term_count=2)
        with if_one_term:
            emit_packing_loop(term_count=1)
