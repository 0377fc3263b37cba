"""The fused MVM kernel: input scaling, DAC, dot products, noise, ADC and the sum over tiles.

    y[v, i] = sum over input tiles of convert(dot products of row i with encode(x[v]), noise)

The programs supply `encode`, `convert` and the weight transform. Each lane holds one vector, and
intermediate values never leave the thread's scratch memory. The loops are:

    output tile of the item
      batch of up to 64 vectors
        input tile
          attempt, repeated for the vectors whose conversion asks for it (bound management)
            lane group: load a block, compute its statistics, encode it
            panel of 16 outputs
              lane group: multiply (`gemm` or `gemv`), draw normals, convert
          add the tile's outputs to the total
        store the total

A panel is the packed weights of 16 outputs (see `packed_operands`). All lane groups of a batch use
it in turn, while it is in the cache. `mvm` chooses the items and when panels are packed.
"""

from typing import Any, NamedTuple

from ohmtorch.backends.arguments import AxisDescriptor, Float32Pointer, Int64Pointer
from ohmtorch.backends.cpu.abs_max import compute_statistics
from ohmtorch.backends.cpu.blocks import load_block, store_block, transpose_block
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.gemv import multiply_columns, multiply_rows, transpose_inputs
from ohmtorch.backends.cpu.packed_operands import PLANE_HEADER_ROWS, compute_plane_size
from ohmtorch.backends.cpu.random import draw_normals
from ohmtorch.backends.cpu.simd.lanes import (
    add,
    load,
    load_masked,
    make_index_range,
    make_prefix_mask,
    make_prefix_mask64,
    make_zeros,
    offset_pointer,
    select,
    store,
    store_tuple,
)
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.backends.cpu.tile_view import TileView

# The values of `MVMArguments.mode`.
#: Multiply with `gemv`, which needs no panels.
MODE_GEMV = 0
#: Pack each panel into scratch memory just before its use.
MODE_PACK_ON_DEMAND = 1
#: Only pack panels into `MVMArguments.panels`, one per item.
MODE_PACK_ONLY = 2
#: Multiply with the panels that a `MODE_PACK_ONLY` launch has written.
MODE_PREPACKED = 3

#: The lane masks of a batch fill one int64.
LANE_GROUPS_PER_BATCH = 4
_LANE_MASK = 2**LANES - 1

_compute_plane_size = device_function(compute_plane_size)


class MVMScratch(NamedTuple):
    """The buffers of one thread. Each comment gives a layout."""

    #: (line, lane)
    input_block: Float32Pointer
    #: (lane group, encoding, line, lane)
    encoded_inputs: Float32Pointer
    #: (lane group, output of the panel, product, lane)
    sums: Float32Pointer
    #: (lane group, statistic, lane)
    vector_statistics: Float32Pointer
    #: (output of the panel, normal, lane)
    output_normals: Float32Pointer
    #: (lane group, output, lane), for one input tile and summed over the input tiles
    tile_outputs: Float32Pointer
    total_outputs: Float32Pointer
    #: One panel, or the weight buffer of `gemv`
    panel: Float32Pointer
    #: (plane, output, line), for 16 x 16 weights before their transposition into a panel
    weight_block: Float32Pointer
    #: (encoding, vector, line), for `gemv`
    transposed_inputs: Float32Pointer
    runs: Int64Pointer


class MVMArguments(NamedTuple):
    """The scalar arguments of a launch. Strides count 4-byte words."""

    weights: Float32Pointer
    weight_row_stride: int
    #: (tile, panel, word), in `MODE_PACK_ONLY` and `MODE_PREPACKED`.
    panels: Float32Pointer
    panel_tile_stride: int
    panel_stride: int
    mode: int
    vector_count: int
    #: The vectors are split evenly into `shard_count` shards, at multiples of `shard_alignment`.
    shard_count: int
    shard_alignment: int
    batch_size: int
    #: Counted over all groups. An item is one shard and `tiles_per_item` output tiles.
    output_tile_count: int
    tiles_per_item: int
    #: See `store_block`.
    accumulated_size: int
    #: Between two encoded inputs, and between the outputs of two lane groups.
    encoding_stride: int
    output_stride: int


@device_function
def _encode_inputs(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    first_vector: int,
    block: Float32Pointer,
    encoded_inputs: Float32Pointer,
    encoding_stride: int,
    statistics: Any,
    attempt: int,
    mask: int,
    allows_int16: bool,
) -> None:
    """Encode the lines of `block` in pairs, and run the programs' per-vector stores.

    If the line count is odd, the last line is encoded twice, and its copy has weights of 0.
    """
    output_tile = tile.output_tile
    input_tile = tile.input_tile
    vectors = make_index_range(first_vector)
    programs.store_vector_results(
        operand_words, (0, 0, output_tile, input_tile, vectors), statistics, attempt, mask
    )
    for even_line in range(0, tile.input_count, 2):
        coordinates = (0, tile.first_input + even_line, output_tile, input_tile, vectors)
        values = load(block, even_line * LANES)
        even_values = programs.encode_input(
            operand_words, coordinates, values, statistics, attempt, mask
        )
        odd_line = min(even_line + 1, tile.input_count - 1)
        coordinates = (0, tile.first_input + odd_line, output_tile, input_tile, vectors)
        values = load(block, odd_line * LANES)
        odd_values = programs.encode_input(
            operand_words, coordinates, values, statistics, attempt, mask
        )
        programs.store_line_pair(
            encoded_inputs, encoding_stride, even_line, even_values, odd_values, allows_int16
        )


@device_function
def _pack_panel(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    arguments: MVMArguments,
    panel_start: int,
    panel: Float32Pointer,
    weight_block: Float32Pointer,
) -> None:
    """Set `panel[plane, line, lane]` from the weight of output `panel_start + lane` of the tile."""
    first_output = tile.first_output + panel_start
    plane_size = _compute_plane_size(tile.input_count)
    output_count = min(LANES, tile.output_count - panel_start)
    output_tile = tile.output_tile
    input_tile = tile.input_tile
    if programs.transposed:  # the outputs are consecutive in memory
        mask = make_prefix_mask(output_count)
        for line in range(tile.input_count):
            row = tile.first_input + line
            offset = row * arguments.weight_row_stride + first_output
            weights = load_masked(arguments.weights, offset, mask, make_zeros())
            column_coordinates = (make_index_range(first_output), row, output_tile, input_tile, 0)
            plane_values = programs.transform_weight(
                operand_words, column_coordinates, weights, mask
            )
            store_tuple(panel, (PLANE_HEADER_ROWS + line) * LANES, plane_values, plane_size)
    else:  # the inputs are consecutive in memory, so each 16 x 16 block is transposed
        for line in range(0, tile.input_count, LANES):
            column = tile.first_input + line
            mask = make_prefix_mask(tile.input_count - line)
            for output in range(LANES):
                row = first_output + min(output, output_count - 1)
                offset = row * arguments.weight_row_stride + column
                weights = load_masked(arguments.weights, offset, mask, make_zeros())
                row_coordinates = (row, make_index_range(column), output_tile, input_tile, 0)
                plane_values = programs.transform_weight(
                    operand_words, row_coordinates, weights, mask
                )
                store_tuple(weight_block, output * LANES, plane_values, LANES * LANES)
            for plane in range(programs.weight_plane_count):
                source = offset_pointer(weight_block, plane * LANES * LANES)
                target_offset = plane * plane_size + (PLANE_HEADER_ROWS + line) * LANES
                target = offset_pointer(panel, target_offset)
                transpose_block((source, LANES, LANES), (target, LANES, tile.input_count - line))
    programs.quantize_panel(panel, tile.input_count, programs.get_quantizations(operand_words))


@device_function
def _convert_outputs(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    first_vector: int,
    panel_start: int,
    sums: Float32Pointer,
    normals: Float32Pointer,
    statistics: Any,
    outputs: Float32Pointer,
    attempt: int,
    mask: int,
) -> int:
    """Convert the sums of one panel to outputs, and return the mask of the vectors to repeat."""
    first_output = tile.first_output + panel_start
    output_count = min(LANES, tile.output_count - panel_start)
    repeat_mask = 0
    normal_count = output_count * programs.normal_count * LANES
    key = programs.get_rng_key(operand_words)
    first_block = first_output * programs.normal_count
    purpose = attempt << 2  # the other kernels' purposes are not multiples of 4
    draw_normals(normals, normal_count, key, first_vector, tile.input_tile, first_block, purpose)
    for line in range(output_count):
        vectors = make_index_range(first_vector)
        coordinates = (first_output + line, 0, tile.output_tile, tile.input_tile, vectors)
        line_sums = offset_pointer(sums, line * programs.product_count * LANES)
        noise = offset_pointer(normals, line * programs.normal_count * LANES)
        values, needs_repeat = programs.convert_output(
            operand_words, coordinates, line_sums, statistics, attempt, noise, mask
        )
        if attempt:  # the other lanes keep the result of an earlier attempt
            values = select(mask, values, load(outputs, (panel_start + line) * LANES))
        store(outputs, (panel_start + line) * LANES, values)
        repeat_mask |= needs_repeat
    return repeat_mask & mask


@device_function
def _multiply_unpacked(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    panel_start: int,
    arguments: MVMArguments,
    scratch: MVMScratch,
) -> None:
    """Fill `scratch.sums` in `MODE_GEMV`, where there is only one lane group."""
    if programs.transposed:
        multiply_columns(
            programs,
            operand_words,
            tile,
            panel_start,
            arguments.weights,
            arguments.weight_row_stride,
            scratch.encoded_inputs,
            arguments.encoding_stride,
            scratch.panel,
            scratch.sums,
        )
    else:
        multiply_rows(
            programs,
            operand_words,
            tile,
            panel_start,
            arguments.weights,
            arguments.weight_row_stride,
            scratch.transposed_inputs,
            scratch.panel,
            scratch.sums,
        )


@device_function
def _compute_tile_outputs(
    programs: Any,
    operand_words: Int64Pointer,
    source: AxisDescriptor,
    tile: TileView,
    scratch: MVMScratch,
    arguments: MVMArguments,
    outputs: Float32Pointer,
) -> None:
    """Fill `outputs[lane group, output, lane]` for one tile and one batch of vectors."""
    encoding_stride = arguments.encoding_stride
    sum_stride = LANES * programs.product_count * LANES
    attempt = 0
    pending_mask = make_prefix_mask64(tile.vector_count)  # one bit per vector of the batch
    lane_group_count = (tile.vector_count + LANES - 1) // LANES
    while pending_mask:
        for lane_group in range(lane_group_count):
            first_vector = tile.first_vector + lane_group * LANES
            mask = (pending_mask >> (lane_group * LANES)) & _LANE_MASK
            block = scratch.input_block
            statistics_offset = lane_group * programs.statistic_count * LANES
            statistics_buffer = offset_pointer(scratch.vector_statistics, statistics_offset)
            if mask:
                lane_count = min(LANES, tile.vector_count - lane_group * LANES)
                load_block(
                    source,
                    tile.group,
                    first_vector,
                    lane_count,
                    tile.first_input,
                    tile.input_count,
                    block,
                    scratch.runs,
                )
                statistics = compute_statistics(
                    programs, operand_words, tile, first_vector, block, make_prefix_mask(lane_count)
                )
                store_tuple(statistics_buffer, 0, statistics, LANES)
                input_offset = lane_group * encoding_stride * programs.encoding_count
                encoded_inputs = offset_pointer(scratch.encoded_inputs, input_offset)
                _encode_inputs(
                    programs,
                    operand_words,
                    tile,
                    first_vector,
                    block,
                    encoded_inputs,
                    encoding_stride,
                    programs.load_statistics(statistics_buffer),
                    attempt,
                    mask,
                    arguments.mode != MODE_GEMV,
                )
                sums = offset_pointer(scratch.sums, lane_group * sum_stride)
                uniform_weights = programs.get_uniform_weights(operand_words)
                programs.multiply_uniform(
                    uniform_weights, tile.input_count, encoded_inputs, encoding_stride, sums
                )

        repeat_mask = 0
        if arguments.mode == MODE_GEMV and not programs.transposed:
            transpose_inputs(
                programs.encoding_count,
                scratch.encoded_inputs,
                encoding_stride,
                tile,
                scratch.transposed_inputs,
            )

        for panel_start in range(0, tile.output_count, LANES):
            panel = _get_prepacked_panel(arguments, tile, panel_start)
            if arguments.mode == MODE_PACK_ON_DEMAND:
                panel = scratch.panel
                weight_block = scratch.weight_block
                _pack_panel(
                    programs, operand_words, tile, arguments, panel_start, panel, weight_block
                )
            for lane_group in range(lane_group_count):
                first_vector = tile.first_vector + lane_group * LANES
                mask = (pending_mask >> (lane_group * LANES)) & _LANE_MASK
                if mask:
                    input_offset = lane_group * encoding_stride * programs.encoding_count
                    encoded_inputs = offset_pointer(scratch.encoded_inputs, input_offset)
                    sums = offset_pointer(scratch.sums, lane_group * sum_stride)
                    shape = min(LANES, tile.output_count - panel_start), tile.input_count
                    if arguments.mode != MODE_GEMV:
                        programs.multiply_panel(panel, shape, encoded_inputs, encoding_stride, sums)
                    else:
                        _multiply_unpacked(
                            programs, operand_words, tile, panel_start, arguments, scratch
                        )
                    statistics_offset = lane_group * programs.statistic_count * LANES
                    statistics_buffer = offset_pointer(scratch.vector_statistics, statistics_offset)
                    lane_repeat_mask = _convert_outputs(
                        programs,
                        operand_words,
                        tile,
                        first_vector,
                        panel_start,
                        sums,
                        scratch.output_normals,
                        programs.load_statistics(statistics_buffer),
                        offset_pointer(outputs, lane_group * arguments.output_stride),
                        attempt,
                        mask,
                    )
                    repeat_mask |= lane_repeat_mask << (lane_group * LANES)

        pending_mask = repeat_mask
        attempt += 1


@device_function
def _get_prepacked_panel(
    arguments: MVMArguments, tile: TileView, panel_start: int
) -> Float32Pointer:
    tile_offset = tile.flat_index * arguments.panel_tile_stride
    panel_offset = panel_start // LANES * arguments.panel_stride
    return offset_pointer(arguments.panels, tile_offset + panel_offset)


@device_function
def _make_tile_view(
    source: AxisDescriptor,
    target: AxisDescriptor,
    output_index: int,
    input_index: int,
    first_vector: int,
    vector_count: int,
) -> TileView:
    """`output_index` counts output tiles over all groups, `input_index` input tiles in a group."""
    group = output_index // target.tile_count
    output_tile = group * target.group_step + output_index % target.tile_count
    input_tile = group * source.group_step + input_index
    first_output = target.edges[output_tile]
    first_input = source.edges[input_tile]
    output_count = target.edges[output_tile + 1] - first_output
    input_count = source.edges[input_tile + 1] - first_input
    return TileView(
        flat_index=output_index * source.tile_count + input_index,
        output_tile=output_tile,
        input_tile=input_tile,
        first_output=first_output,
        first_input=first_input,
        output_count=output_count,
        input_count=input_count,
        first_vector=first_vector,
        vector_count=vector_count,
        group=group,
    )


@device_function
def _clear_images(
    target: AxisDescriptor, first_vector: int, end_vector: int, group: int, group_size: int
) -> None:
    """Zero the channels of `group` in the images that contain these vectors."""
    for image in range(first_vector // target.period, end_vector // target.period):
        pixels = offset_pointer(target.data, image * target.image_stride + group * group_size)
        for index in range(group_size):
            pixels[index] = 0


def mvm_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: MVMScratch,
    source: AxisDescriptor,
    target: AxisDescriptor,
    arguments: MVMArguments,
) -> None:
    """Compute one shard of vectors on `tiles_per_item` output tiles, or pack one panel."""
    if arguments.mode == MODE_PACK_ONLY:
        panels_per_tile = arguments.panel_tile_stride // arguments.panel_stride
        flat_index, panel_start = divmod(item * LANES, panels_per_tile * LANES)
        output_index = flat_index // source.tile_count
        input_index = flat_index % source.tile_count
        # Packing reads no vectors, so any integer serves as their range.
        tile = _make_tile_view(source, target, output_index, input_index, item, item)
        if panel_start < tile.output_count:
            panel = _get_prepacked_panel(arguments, tile, panel_start)
            _pack_panel(
                programs, operand_words, tile, arguments, panel_start, panel, scratch.weight_block
            )
        return

    items_per_shard = arguments.output_tile_count // arguments.tiles_per_item
    shard = item // items_per_shard
    first_tile = item % items_per_shard * arguments.tiles_per_item
    alignment = arguments.shard_alignment
    unit_count = (arguments.vector_count + alignment - 1) // alignment
    shard_start = shard * unit_count // arguments.shard_count * alignment
    aligned_end = (shard + 1) * unit_count // arguments.shard_count * alignment
    shard_end = min(aligned_end, arguments.vector_count)
    if arguments.accumulated_size:
        group = first_tile // target.tile_count
        _clear_images(target, shard_start, shard_end, group, arguments.accumulated_size)

    totals = scratch.total_outputs
    for output_index in range(first_tile, first_tile + arguments.tiles_per_item):
        group = output_index // target.tile_count
        for batch_start in range(shard_start, shard_end, arguments.batch_size):
            vector_count = min(arguments.batch_size, shard_end - batch_start)
            lane_group_count = (vector_count + LANES - 1) // LANES
            for input_index in range(source.tile_count):
                tile = _make_tile_view(
                    source, target, output_index, input_index, batch_start, vector_count
                )
                # The first input tile initializes the totals, and the others are added to them.
                outputs = scratch.tile_outputs if input_index else totals
                _compute_tile_outputs(
                    programs, operand_words, source, tile, scratch, arguments, outputs
                )
                added_size = lane_group_count * arguments.output_stride if input_index else 0
                for offset in range(0, added_size, LANES):
                    store(totals, offset, add(load(totals, offset), load(outputs, offset)))
            for lane_group in range(lane_group_count):
                first_vector = batch_start + lane_group * LANES
                block = offset_pointer(totals, lane_group * arguments.output_stride)
                store_block(
                    target,
                    group,
                    first_vector,
                    min(LANES, shard_end - first_vector),
                    tile.first_output,
                    tile.output_count,
                    block,
                    scratch.runs,
                    arguments.accumulated_size,
                )
