"""The dot products of an MVM with so few vectors that packing the weights would dominate its time.

Both functions compute the same `sums[output, product, vector]` as `gemm`, for 16 outputs. All
factors stay float32, and the lanes run along the rows of the weight matrix, so that weights are
loaded contiguously and never transposed:

- Forward (`multiply_rows`): the lanes are 16 inputs. Four rows are accumulated at a time for one
  vector, and each accumulator ends in a horizontal sum.
- Transposed (`multiply_columns`): the lanes are 16 outputs. Four vectors are accumulated at a time,
  with their inputs broadcast.
"""

from typing import Any

from ohmtorch.backends.arguments import Float32Pointer, Int64Pointer
from ohmtorch.backends.cpu.blocks import transpose_block
from ohmtorch.backends.cpu.device_functions import device_function, inline_device_function
from ohmtorch.backends.cpu.simd.lanes import (
    broadcast,
    extract_lane,
    load,
    load_masked,
    make_index_range,
    make_prefix_mask,
    make_zeros,
    multiply_add,
    offset_pointer,
    reduce_sum,
    select,
    store,
)
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.backends.cpu.tile_view import TileView

MAX_GEMV_VECTORS = 12
#: `_dot_four_rows` and `_dot_four_vectors` are unrolled for this value.
_ACCUMULATOR_COUNT = 4


@device_function
def _round_up_to_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@device_function
def transpose_inputs(
    encoding_count: int,
    encoded_inputs: Float32Pointer,
    encoding_stride: int,
    tile: TileView,
    transposed_inputs: Float32Pointer,
) -> None:
    """Copy (encoding, line, vector) to (encoding, vector, line), and pad the lines with zeros."""
    width = _round_up_to_lanes(tile.input_count)
    for encoding in range(encoding_count):
        target = offset_pointer(transposed_inputs, encoding * MAX_GEMV_VECTORS * width)
        for vector in range(tile.vector_count):
            store(target, (vector + 1) * width - LANES, make_zeros())
        for line in range(0, tile.input_count, LANES):
            source = offset_pointer(encoded_inputs, encoding * encoding_stride + line * LANES)
            transpose_block(
                (source, LANES, tile.input_count - line),
                (offset_pointer(target, line), width, tile.vector_count),
            )


@inline_device_function
def _transform_weights(
    programs: Any,
    operand_words: Int64Pointer,
    coordinates: Any,
    weights: Float32Pointer,
    mask: int,
    target: Float32Pointer,
    plane_stride: int,
) -> None:
    """Write each plane's values for 16 consecutive weights, with zeros outside `mask`."""
    values = load_masked(weights, 0, mask, make_zeros())
    plane_values = programs.transform_weight(operand_words, coordinates, values, mask)
    for plane in range(programs.weight_plane_count):
        store(target, plane * plane_stride, select(mask, plane_values[plane], make_zeros()))


@device_function
def _dot_four_rows(rows: Float32Pointer, width: int, inputs: Float32Pointer) -> Any:
    """Return `sum over lines of rows[i, line] * inputs[line]` for i = 0 to 3."""
    sum0 = make_zeros()
    sum1 = make_zeros()
    sum2 = make_zeros()
    sum3 = make_zeros()
    for line in range(0, width, LANES):
        values = load(inputs, line)
        sum0 = multiply_add(load(rows, line), values, sum0)
        sum1 = multiply_add(load(rows, width + line), values, sum1)
        sum2 = multiply_add(load(rows, 2 * width + line), values, sum2)
        sum3 = multiply_add(load(rows, 3 * width + line), values, sum3)
    return reduce_sum(sum0), reduce_sum(sum1), reduce_sum(sum2), reduce_sum(sum3)


@device_function
def multiply_rows(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    panel_start: int,
    weights: Float32Pointer,
    row_stride: int,
    transposed_inputs: Float32Pointer,
    buffer: Float32Pointer,
    sums: Float32Pointer,
) -> None:
    """Fill `sums` for the tile's rows from `panel_start` on. `buffer` is (plane, row, line)."""
    width = _round_up_to_lanes(tile.input_count)
    input_units = programs.get_input_units(operand_words)
    for output in range(0, min(LANES, tile.output_count - panel_start), _ACCUMULATOR_COUNT):
        for index in range(_ACCUMULATOR_COUNT):
            row = tile.first_output + min(panel_start + output + index, tile.output_count - 1)
            for line in range(0, tile.input_count, LANES):
                column = tile.first_input + line
                _transform_weights(
                    programs,
                    operand_words,
                    (row, make_index_range(column), tile.output_tile, tile.input_tile, 0),
                    offset_pointer(weights, row * row_stride + column),
                    make_prefix_mask(tile.input_count - line),
                    offset_pointer(buffer, index * width + line),
                    _ACCUMULATOR_COUNT * width,
                )
        for product in range(programs.product_count):
            plane = programs.plane_indices[product]
            encoding = programs.encoding_indices[product]
            for vector in range(tile.vector_count if plane >= 0 else 0):
                input_offset = (encoding * MAX_GEMV_VECTORS + vector) * width
                inputs = offset_pointer(transposed_inputs, input_offset)
                rows = offset_pointer(buffer, plane * _ACCUMULATOR_COUNT * width)
                totals = _dot_four_rows(rows, width, inputs)
                for index in range(_ACCUMULATOR_COUNT):
                    offset = ((output + index) * programs.product_count + product) * LANES + vector
                    sums[offset] = totals[index] * input_units[product]


@device_function
def _dot_four_vectors(columns: Float32Pointer, line_count: int, inputs: Float32Pointer) -> Any:
    """Return `sum over lines of columns[line, lane] * inputs[line, i]` for i = 0 to 3."""
    sum0 = make_zeros()
    sum1 = make_zeros()
    sum2 = make_zeros()
    sum3 = make_zeros()
    for offset in range(0, line_count * LANES, LANES):
        weights = load(columns, offset)
        sum0 = multiply_add(weights, broadcast(inputs[offset]), sum0)
        sum1 = multiply_add(weights, broadcast(inputs[offset + 1]), sum1)
        sum2 = multiply_add(weights, broadcast(inputs[offset + 2]), sum2)
        sum3 = multiply_add(weights, broadcast(inputs[offset + 3]), sum3)
    return sum0, sum1, sum2, sum3


@device_function
def multiply_columns(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    panel_start: int,
    weights: Float32Pointer,
    row_stride: int,
    encoded_inputs: Float32Pointer,
    encoding_stride: int,
    buffer: Float32Pointer,
    sums: Float32Pointer,
) -> None:
    """Fill `sums` for the tile's columns from `panel_start` on. `buffer` is (plane, line, lane)."""
    first_column = tile.first_output + panel_start
    plane_stride = tile.input_count * LANES
    input_units = programs.get_input_units(operand_words)
    for line in range(tile.input_count):
        row = tile.first_input + line
        _transform_weights(
            programs,
            operand_words,
            (make_index_range(first_column), row, tile.output_tile, tile.input_tile, 0),
            offset_pointer(weights, row * row_stride + first_column),
            make_prefix_mask(tile.output_count - panel_start),
            offset_pointer(buffer, line * LANES),
            plane_stride,
        )
    for product in range(programs.product_count):
        plane = programs.plane_indices[product]
        encoding = programs.encoding_indices[product]
        for vector in range(0, tile.vector_count if plane >= 0 else 0, _ACCUMULATOR_COUNT):
            inputs = offset_pointer(encoded_inputs, encoding * encoding_stride + vector)
            columns = offset_pointer(buffer, plane * plane_stride)
            totals = _dot_four_vectors(columns, tile.input_count, inputs)
            for index in range(min(_ACCUMULATOR_COUNT, tile.vector_count - vector)):
                for output in range(LANES):
                    offset = (output * programs.product_count + product) * LANES + vector + index
                    sums[offset] = extract_lane(totals[index], output) * input_units[product]
