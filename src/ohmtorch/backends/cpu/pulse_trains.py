"""The first kernel of a pulsed update: draws the stochastic pulse trains as bitmaps.

For each sample and tile, the programs scale x and d, and derive a train length and two gains from
their absolute maxima. In each time slot of the train, a line fires if `uniform < |p|`, where p is
its signed pulse probability. Only slots in which a row and a column fire are stored.

One item is one tile and a block of 16 samples, and the lanes hold 16 lines of one sample. Each item
appends to its own region of `TrainBuffer.records`. A record is one time slot, as uint16 words:

| Words               | Contents                             |
|---------------------|--------------------------------------|
| 1                   | The sample's index within the block  |
| `row_word_count`    | Bitmap of the rows that fire         |
| `row_word_count`    | Bitmap of the rows with `p < 0`      |
| `column_word_count` | Bitmap of the columns that fire      |
| `column_word_count` | Bitmap of the columns with `p < 0`   |
"""

from typing import Any, NamedTuple

from ohmtorch.backends.arguments import AxisDescriptor, Float32Pointer, Int64Pointer, UInt16Pointer
from ohmtorch.backends.cpu.blocks import load_block, transpose_block
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.random import UNIFORMS_PER_BLOCK, draw_uniforms
from ohmtorch.backends.cpu.simd.lanes import (
    find_lowest_bit,
    load,
    load_masked,
    make_index_range,
    make_prefix_mask,
    make_zeros,
    offset_pointer,
    reduce_max,
    sample_bernoulli,
    select,
    store,
    update_abs_max,
)
from ohmtorch.backends.cpu.simd.llvm import LANES

#: The `purpose` word of the random counter.
_TRAIN_PURPOSE = 1
_LOG2_LINES_PER_WORD = 4


class TrainBuffer(NamedTuple):
    """The pulse trains of the samples in `range(first_sample, end_sample)`."""

    #: (tile, block, word), with `region_size` words per block.
    records: UInt16Pointer
    #: (tile, block)
    record_counts: Int64Pointer
    first_sample: int
    end_sample: int
    block_count: int
    row_word_count: int
    column_word_count: int
    region_size: int
    max_train_length: int
    row_tile_count: int
    group_count: int


class TrainScratch(NamedTuple):
    block: Float32Pointer
    #: (sample, line), used only for convolution patches.
    x_samples: Float32Pointer
    d_samples: Float32Pointer
    #: The lines of one sample, after the programs have scaled them.
    scaled_x: Float32Pointer
    scaled_d: Float32Pointer
    uniforms: Float32Pointer
    runs: Int64Pointer


@device_function
def _load_samples(
    axis: AxisDescriptor,
    group: int,
    first_sample: int,
    sample_count: int,
    first_line: int,
    line_count: int,
    buffer: Float32Pointer,
    scratch: TrainScratch,
) -> tuple[Float32Pointer, int]:
    """Return a pointer to the samples in the layout (sample, line), and the sample stride.

    A matrix already has that layout. Convolution patches are copied into `buffer`.
    """
    if axis.period == 0:
        offset = first_sample * axis.image_stride + group * axis.group_stride + first_line
        return offset_pointer(axis.data, offset), axis.image_stride
    block = scratch.block
    load_block(axis, group, first_sample, sample_count, first_line, line_count, block, scratch.runs)
    stride = (line_count + LANES - 1) // LANES * LANES
    for line in range(0, line_count, LANES):
        transpose_block(
            (offset_pointer(block, line * LANES), LANES, line_count - line),
            (offset_pointer(buffer, line), stride, LANES),
        )
    return buffer, stride


@device_function
def _propagate_nan(
    programs: Any,
    operand_words: Int64Pointer,
    tile_indices: tuple[int, int],
    row_range: tuple[int, int],
    column_range: tuple[int, int],
) -> None:
    """Mark the cells of a line that received NaN or infinity. The ranges are (first, end)."""
    row_tile, column_tile = tile_indices
    for row in range(row_range[0], row_range[1]):
        for column in range(column_range[0], column_range[1]):
            programs.propagate_nan(operand_words, (row, column, row_tile, column_tile, 0))


def pulse_train_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: TrainScratch,
    x_axis: AxisDescriptor,
    d_axis: AxisDescriptor,
    trains: TrainBuffer,
) -> None:
    """Write the records of one tile and one block of samples. Rows receive d, and columns x."""
    tile = item // trains.block_count
    first_sample = trains.first_sample + item % trains.block_count * LANES
    row_tile = tile // x_axis.tile_count
    column_tile = tile % x_axis.tile_count
    tile_indices = row_tile, column_tile
    group = row_tile * trains.group_count // trains.row_tile_count
    sample_count = min(LANES, trains.end_sample - first_sample)
    first_row = d_axis.edges[row_tile]
    end_row = d_axis.edges[row_tile + 1]
    first_column = x_axis.edges[column_tile]
    end_column = x_axis.edges[column_tile + 1]
    width = end_column - first_column
    x, x_stride = _load_samples(
        x_axis, group, first_sample, sample_count, first_column, width, scratch.x_samples, scratch
    )
    height = end_row - first_row
    d, d_stride = _load_samples(
        d_axis, group, first_sample, sample_count, first_row, height, scratch.d_samples, scratch
    )
    record = offset_pointer(trains.records, item * trains.region_size)
    record_count = 0
    key = programs.get_rng_key(operand_words)
    uniforms = scratch.uniforms
    draw_count = 0

    for sample in range(first_sample, first_sample + sample_count):
        # Scale the sample's lines, and find their absolute maxima.
        x_abs_max = make_zeros()
        d_abs_max = make_zeros()
        for row in range(first_row, end_row, LANES):
            mask = make_prefix_mask(end_row - row)
            row_coordinates = (make_index_range(row), 0, row_tile, column_tile, sample)
            offset = (sample - first_sample) * d_stride + row - first_row
            values = load_masked(d, offset, mask, make_zeros())
            values = programs.scale_d(operand_words, row_coordinates, values, mask)
            values = select(mask, values, make_zeros())
            store(scratch.scaled_d, row - first_row, values)
            d_abs_max, nonfinite_mask = update_abs_max(d_abs_max, values)
            while nonfinite_mask:
                line = row + find_lowest_bit(nonfinite_mask)
                nonfinite_mask &= nonfinite_mask - 1
                all_columns = first_column, end_column
                _propagate_nan(programs, operand_words, tile_indices, (line, line + 1), all_columns)
        for column in range(first_column, end_column, LANES):
            mask = make_prefix_mask(end_column - column)
            column_coordinates = (0, make_index_range(column), row_tile, column_tile, sample)
            offset = (sample - first_sample) * x_stride + column - first_column
            values = load_masked(x, offset, mask, make_zeros())
            values = programs.scale_x(operand_words, column_coordinates, values, mask)
            values = select(mask, values, make_zeros())
            store(scratch.scaled_x, column - first_column, values)
            x_abs_max, nonfinite_mask = update_abs_max(x_abs_max, values)
            while nonfinite_mask:
                line = column + find_lowest_bit(nonfinite_mask)
                nonfinite_mask &= nonfinite_mask - 1
                all_rows = first_row, end_row
                _propagate_nan(programs, operand_words, tile_indices, all_rows, (line, line + 1))

        tile_coordinates = (0, 0, row_tile, column_tile, sample)
        train_length, x_gain, d_gain = programs.plan_train(
            operand_words, tile_coordinates, reduce_max(x_abs_max), reduce_max(d_abs_max)
        )

        # Draw the time slots. The next slot overwrites a record that has no coincidence.
        for _ in range(min(int(train_length), trains.max_train_length) if train_length > 0 else 0):
            any_row_fired = 0
            any_column_fired = 0
            for row in range(first_row, end_row, LANES):
                if draw_count % UNIFORMS_PER_BLOCK == 0:
                    block_index = draw_count // UNIFORMS_PER_BLOCK
                    draw_uniforms(uniforms, key, first_sample, tile, block_index, _TRAIN_PURPOSE)
                mask = make_prefix_mask(end_row - row)
                row_coordinates = (make_index_range(row), 0, row_tile, column_tile, sample)
                values = load(scratch.scaled_d, row - first_row)
                probabilities = programs.compute_d_probability(
                    operand_words, row_coordinates, values, d_gain, mask
                )
                fired_mask, sign_mask = sample_bernoulli(
                    load(uniforms, draw_count % UNIFORMS_PER_BLOCK), probabilities
                )
                word = 1 + ((row - first_row) >> _LOG2_LINES_PER_WORD)
                record[word] = fired_mask & mask
                record[word + trains.row_word_count] = sign_mask
                any_row_fired |= fired_mask & mask
                draw_count += LANES
            for column in range(first_column, end_column if any_row_fired else first_column, LANES):
                if draw_count % UNIFORMS_PER_BLOCK == 0:
                    block_index = draw_count // UNIFORMS_PER_BLOCK
                    draw_uniforms(uniforms, key, first_sample, tile, block_index, _TRAIN_PURPOSE)
                mask = make_prefix_mask(end_column - column)
                column_coordinates = (0, make_index_range(column), row_tile, column_tile, sample)
                values = load(scratch.scaled_x, column - first_column)
                probabilities = programs.compute_x_probability(
                    operand_words, column_coordinates, values, x_gain, mask
                )
                fired_mask, sign_mask = sample_bernoulli(
                    load(uniforms, draw_count % UNIFORMS_PER_BLOCK), probabilities
                )
                first_word = 1 + 2 * trains.row_word_count
                word = first_word + ((column - first_column) >> _LOG2_LINES_PER_WORD)
                record[word] = fired_mask & mask
                record[word + trains.column_word_count] = sign_mask
                any_column_fired |= fired_mask & mask
                draw_count += LANES
            if any_column_fired:
                record[0] = sample - first_sample
                record_size = 1 + 2 * (trains.row_word_count + trains.column_word_count)
                record = offset_pointer(record, record_size)
                record_count += 1
    trains.record_counts[item] = record_count
