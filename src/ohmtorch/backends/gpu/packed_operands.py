"""Packs the factors of an MVM into bfloat16 matrices that tensor cores load without conversion.

A float32 value is a sum of bfloat16 terms: term 0 holds its first 8 significant bits, term 1 the
next 8, and so on. A plane is a matrix that holds one term of one factor, where a factor is an
encoded input or a transformed weight of the trace.

Memory: a packed operand is (slot, plane, row, line).

    operand   slot                                           row
    inputs    tile, or (group, input tile) if all output     vector, from `first_vector`
              tiles encode their inputs alike
    weights   input tile                                     output

Grid, with the last index varying fastest. Each program writes one block of each plane:

    inputs    (block of vectors, group, output tile unless shared, input tile, block of lines)
    weights   (block of outputs, tile, block of lines)
"""

from collections.abc import Hashable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ohmtorch.backends.arguments import AxisDescriptor, BFloat16Pointer
from ohmtorch.backends.gpu.addressing import (
    assume_multiple,
    get_vector_pointers,
    load_lines,
    load_tile_bounds,
)
from ohmtorch.backends.gpu.mvm_arguments import MVMArguments, load_statistics
from ohmtorch.backends.gpu.runtime import Launcher, LaunchOptions
from ohmtorch.layout.rounding import divide_up
from ohmtorch.tracing.graph import Symbol, Trace, flatten
from ohmtorch.tracing.specs import Precision

#: The pairs (input term, weight term) whose products are summed.
_TERM_PAIRS = {
    Precision.FULL: ((0, 0), (0, 1), (1, 0)),
    Precision.CODES: ((0, 0), (0, 1), (0, 2)),
    Precision.NOISY_CODES: ((0, 0), (0, 1)),
    Precision.ROUGH: ((0, 0),),
}
#: Block shapes (rows, lines).
_WIDE_INPUT_BLOCK_SHAPE = (32, 128)
_NARROW_INPUT_BLOCK_SHAPE = (64, 64)
_WEIGHT_BLOCK_SHAPE = (32, 64)
_LAUNCH_OPTIONS = LaunchOptions(warp_count=4, is_aligned=True)


class PackedOperand(NamedTuple):
    data: BFloat16Pointer
    row_count: int
    #: The length of a row, a multiple of 8. Lines beyond the end of a tile hold zeros.
    pitch: int


class Plane(NamedTuple):
    #: An index into the trace's encoded inputs or transformed weights.
    factor: int
    term: int


def add_packing_constexprs(trace: Trace) -> Trace:
    """Return an MVM's trace with constexprs that list its planes and its `tl.dot` calls."""
    input_program = trace.programs["encode_input"]
    weight_keys = [
        _get_expression_key(weight)
        for weight in flatten(trace.programs["transform_weight"].results)
    ]
    dot_products = []
    dot_inputs = []
    dot_weights = []
    for product, precision in enumerate(trace.constexprs["precisions"]):
        input_index = trace.constexprs["input_by_product"][product]
        weight_index = weight_keys.index(weight_keys[product])  # equal weights share their planes
        for input_term, weight_term in _TERM_PAIRS[precision]:
            dot_products.append(product)
            dot_inputs.append(Plane(input_index, input_term))
            dot_weights.append(Plane(weight_index, weight_term))
    input_planes = list(dict.fromkeys(dot_inputs))
    weight_planes = list(dict.fromkeys(dot_weights))

    _, _, output_tile, *_ = flatten(input_program.parameters)
    uses_output_tile = input_program.uses(output_tile) or trace.programs["update_statistics"].uses(
        output_tile
    )
    return Trace(
        trace.programs,
        **trace.constexprs,
        **describe_planes("input", input_planes),
        **describe_planes("weight", weight_planes),
        dot_count=len(dot_products),
        product_by_dot=tuple(dot_products),
        input_plane_by_dot=tuple(map(input_planes.index, dot_inputs)),
        weight_plane_by_dot=tuple(map(weight_planes.index, dot_weights)),
        has_shared_inputs=not uses_output_tile,
        has_output_stores=bool(trace.programs["convert_output"].stores),
    )


def describe_planes(prefix: str, planes: list[Plane]) -> dict[str, int | tuple[int, ...]]:
    """Return the constexprs of a packed operand. `prefix` is "input" or "weight"."""
    return {
        f"{prefix}_plane_count": len(planes),
        f"{prefix}_by_plane": tuple(plane.factor for plane in planes),
        f"{prefix}_term_by_plane": tuple(plane.term for plane in planes),
    }


def _get_expression_key(node: Symbol) -> Hashable:
    """Return a key that is equal for expressions with the same operations and the same leaves."""
    if not node.operands:
        return id(node)
    return (node.op, node.detail, *map(_get_expression_key, node.operands))


@triton.jit
def extract_term(value: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    """Return bfloat16 term number `TERM` of a float32 value."""
    for _ in tl.static_range(TERM):
        value -= value.to(tl.bfloat16).to(tl.float32)
    return value.to(tl.bfloat16)


@triton.jit
def get_row_pointers(packed: PackedOperand, plane: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return the pointers to `rows` of a plane. `plane` is the flat index of (slot, plane)."""
    flat_rows = plane.to(tl.int64) * packed.row_count + rows
    return packed.data + flat_rows * assume_multiple(packed.pitch, 8)


@triton.jit
def get_input_slot(
    input_axis: AxisDescriptor,
    group: tl.tensor,
    tile_in_group: tl.tensor,
    tile: tl.tensor,
    TRACE: tl.constexpr,
) -> tl.tensor:
    return group * input_axis.tile_count + tile_in_group if TRACE.has_shared_inputs else tile


@triton.jit
def _pack_inputs_kernel(
    operands: tl.tuple,
    input_axis: AxisDescriptor,
    output_axis: AxisDescriptor,
    arguments: MVMArguments,
    packed: PackedOperand,
    TRACE: tl.constexpr,
    LAYOUT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """packed[slot, plane, v, j] = the plane's term of the encoded input x[v, j], at attempt 0."""
    copy_count = 1 if TRACE.has_shared_inputs else output_axis.tile_count
    pitch = assume_multiple(packed.pitch, 8)
    line_block = tl.program_id(0) % tl.cdiv(pitch, BLOCK_LINES)
    outer_index = tl.program_id(0) // tl.cdiv(pitch, BLOCK_LINES)
    tile_in_group = outer_index % input_axis.tile_count
    outer_index = outer_index // input_axis.tile_count
    group = outer_index // copy_count % arguments.group_count
    vector_block = outer_index // copy_count // arguments.group_count
    input_tile = group * input_axis.group_step + tile_in_group
    output_tile = group * output_axis.group_step + outer_index % copy_count
    tile = input_tile * input_axis.tile_stride + output_tile * output_axis.tile_stride
    slot = get_input_slot(input_axis, group, tile_in_group, tile, TRACE)
    first_plane = slot * TRACE.input_plane_count

    first_vector = arguments.first_vector + vector_block * BLOCK_VECTORS
    vectors = first_vector + tl.arange(0, BLOCK_VECTORS)[:, None]
    clamped_vectors = tl.minimum(vectors, arguments.end_vector - 1)
    start, end = load_tile_bounds(input_axis, input_tile, ALIGNMENT)
    vector_pointers = get_vector_pointers(input_axis, group, clamped_vectors, LAYOUT, ALIGNMENT)
    statistics = load_statistics(arguments, tile, clamped_vectors, TRACE)
    lines_in_tile = line_block * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[None, :]
    lines = start + lines_in_tile
    store_mask = (vectors < arguments.end_vector) & (lines_in_tile < pitch)
    coordinates = (0, tl.minimum(lines, end - 1), output_tile, input_tile, clamped_vectors)
    values = load_lines(input_axis, vector_pointers, lines, end, LAYOUT)
    inputs = TRACE.encode_input(operands, coordinates, values, statistics, 0, store_mask)

    for plane in tl.static_range(TRACE.input_plane_count):
        factor = tl.where(store_mask & (lines < end), inputs[TRACE.input_by_plane[plane]], 0.0)
        rows = get_row_pointers(packed, first_plane + plane, vectors - arguments.first_vector)
        tl.store(
            rows + lines_in_tile, extract_term(factor, TRACE.input_term_by_plane[plane]), store_mask
        )


@triton.jit
def _pack_weights_kernel(
    operands: tl.tuple,
    input_axis: AxisDescriptor,
    output_axis: AxisDescriptor,
    arguments: MVMArguments,
    packed: PackedOperand,
    TRACE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """packed[input tile, plane, i, j] = the plane's term of the transformed weight w[i, j]."""
    pitch = assume_multiple(packed.pitch, 8)
    line_block = tl.program_id(0) % tl.cdiv(pitch, BLOCK_LINES)
    outer_index = tl.program_id(0) // tl.cdiv(pitch, BLOCK_LINES)
    tile = outer_index % arguments.tile_count
    output_block = outer_index // arguments.tile_count
    output_tile = tile // arguments.column_tile_count
    input_tile = tile % arguments.column_tile_count
    if TRANSPOSED:
        output_tile, input_tile = input_tile, output_tile
    input_start, input_end = load_tile_bounds(input_axis, input_tile, 1)
    output_start, output_end = load_tile_bounds(output_axis, output_tile, 1)

    outputs = output_start + output_block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    lines_in_tile = line_block * BLOCK_LINES + tl.arange(0, BLOCK_LINES)[None, :]
    lines = input_start + lines_in_tile
    store_mask = (outputs < output_end) & (lines_in_tile < pitch)
    if TRANSPOSED:
        pointers = arguments.weights + lines.to(tl.int64) * input_axis.cell_stride + outputs
    else:
        pointers = arguments.weights + outputs.to(tl.int64) * output_axis.cell_stride + lines
    cell_mask = store_mask & (lines < input_end)
    clamped_outputs = tl.minimum(outputs, output_end - 1)
    coordinates = (clamped_outputs, tl.minimum(lines, input_end - 1), output_tile, input_tile, 0)
    weights = TRACE.transform_weight(
        operands, coordinates, tl.load(pointers, cell_mask, 0.0), cell_mask
    )

    for plane in tl.static_range(TRACE.weight_plane_count):
        factor = tl.where(cell_mask, weights[TRACE.weight_by_plane[plane]], 0.0)
        rows = get_row_pointers(packed, input_tile * TRACE.weight_plane_count + plane, outputs)
        tl.store(
            rows + lines_in_tile,
            extract_term(factor, TRACE.weight_term_by_plane[plane]),
            store_mask,
        )


def describe_packed_operand(buffer: Tensor) -> PackedOperand:
    row_count, pitch = buffer.shape[-2:]
    return PackedOperand(buffer.data_ptr(), row_count, pitch)


def pack_inputs(
    launcher: Launcher,
    operand_words: tuple[int, ...],
    input_axis: AxisDescriptor,
    output_axis: AxisDescriptor,
    arguments: MVMArguments,
    packed: PackedOperand,
    layout_kind: int,
    alignment: int,
) -> None:
    """Fill `packed` with the vectors from `arguments.first_vector` to `arguments.end_vector`."""
    copy_count = 1 if launcher.constexprs["has_shared_inputs"] else output_axis.tile_count
    slot_count = arguments.group_count * input_axis.tile_count * copy_count
    is_wide = packed.pitch > 64
    block_vectors, block_lines = _WIDE_INPUT_BLOCK_SHAPE if is_wide else _NARROW_INPUT_BLOCK_SHAPE
    vector_block_count = divide_up(arguments.end_vector - arguments.first_vector, block_vectors)
    launcher.launch(
        _pack_inputs_kernel,
        vector_block_count * slot_count * divide_up(packed.pitch, block_lines),
        _LAUNCH_OPTIONS,
        (operand_words, input_axis, output_axis, arguments, packed),
        layout_kind,
        alignment,
        block_vectors,
        block_lines,
    )


def pack_weights(
    launcher: Launcher,
    operand_words: tuple[int, ...],
    input_axis: AxisDescriptor,
    output_axis: AxisDescriptor,
    arguments: MVMArguments,
    packed: PackedOperand,
    max_tile_outputs: int,
    transposed: bool,
) -> None:
    """Fill `packed`, whose pitch must be a multiple of 64, with all weights."""
    block_outputs, block_lines = _WEIGHT_BLOCK_SHAPE
    output_block_count = divide_up(max_tile_outputs, block_outputs)
    launcher.launch(
        _pack_weights_kernel,
        output_block_count * arguments.tile_count * (packed.pitch // block_lines),
        _LAUNCH_OPTIONS,
        (operand_words, input_axis, output_axis, arguments, packed),
        transposed,
        block_outputs,
        block_lines,
    )
