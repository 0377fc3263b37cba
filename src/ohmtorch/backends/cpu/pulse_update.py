"""The pulsed update: launches `pulse_trains`, and applies the recorded trains in a second kernel.

    for each recorded time slot, in sample order:
        for each row i and each column j that fire:
            pulse(cell[i, j], up = sign[i] != sign[j])

One item is a strip of up to 64 rows of one tile, so a cell belongs to one thread and its pulses
stay in order. For each record, the kernel expands the column bitmap into a list of indices. It then
visits the strip's rows that fire, and pulses 8 listed columns at a time with scalar loads and
stores around SIMD arithmetic. The cost is proportional to the pulse count, not to the cell count.

An algorithm may observe entire lines between samples (`LineObserver`), as Tiki-Taka does for its
transfers. A line changes only when it fires, so its observations are deferred until just before its
next pulse, or until the end of the launch.
"""

from typing import Any, NamedTuple

import torch

from ohmtorch.backends.arguments import (
    AxisDescriptor,
    Float32Pointer,
    Int32Pointer,
    Int64Pointer,
    describe_axis,
)
from ohmtorch.backends.cpu.blocks import RUN_TABLE_SIZE
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.pulse_trains import TrainBuffer, TrainScratch, pulse_train_kernel
from ohmtorch.backends.cpu.random import BUFFERED_PULSE_COUNT, UNIFORMS_PER_BLOCK, get_pulse_noise
from ohmtorch.backends.cpu.runtime import Kernel, ceil_divide, round_up
from ohmtorch.backends.cpu.simd.lanes import (
    INDEX_LIST_LENGTH,
    find_lowest_bit,
    load,
    load_index_list,
    make_prefix_mask64,
    offset_pointer,
)
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.backends.cpu.simd.shuffles import (
    expand_bits_to_indices,
    load_bits64,
    pad_index_list,
    xor_signs,
)
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors, get_scratch_bytes
from ohmtorch.tracing.lowering import trace_pulse_update
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import PulseUpdateSpec

#: The `purpose` word of the random counter is this value plus 4 times the column tile.
_PULSE_NOISE_PURPOSE = 2
#: The train buffer may exceed the scratch budget by this factor. It is sized for the longest
#: possible trains, so most of its pages are never touched.
_OVERCOMMIT_FACTOR = 3
#: The rows of a strip are one `load_bits64` from the row bitmap, which starts at a byte boundary.
_MAX_STRIP_HEIGHT = 64
_STRIP_ALIGNMENT = 8
_ITEMS_PER_THREAD = 2
_INDEX_LIST_MASK = 2**INDEX_LIST_LENGTH - 1


class _Scratch(NamedTuple):
    #: The columns that fire in the current record, and their signs (1.0 if negative, else 0.0).
    fired_columns: Int32Pointer
    column_signs: Float32Pointer
    #: Per row, the buffer and the position of its random stream (see `get_pulse_noise`).
    pulse_normals: Float32Pointer
    stream_positions: Int64Pointer
    #: Per observed line, the index of its next observation and the sample after which that is due.
    next_visits: Int64Pointer
    due_samples: Int64Pointer


class _StripLayout(NamedTuple):
    strips_per_tile: int
    strip_height: int


class _Strip(NamedTuple):
    row_tile: int
    column_tile: int
    first_row: int
    end_row: int
    first_column: int
    end_column: int


@device_function
def _advance_observer(
    programs: Any,
    operand_words: Int64Pointer,
    strip: _Strip,
    scratch: _Scratch,
    line: int,
    sample: int,
    should_observe: bool,
) -> None:
    """Run, or skip, the observations of `line` that are due before `sample`.

    `line` is a row or a column, relative to the strip.
    """
    first_row = strip.first_row
    end_row = strip.end_row
    first_column = strip.first_column
    end_column = strip.end_column
    if programs.observes_columns:
        first_column += line
        end_column = first_column + 1
    else:
        first_row += line
        end_row = first_row + 1
    visit = scratch.next_visits[line]
    while True:
        line_coordinates = (first_row, first_column, strip.row_tile, strip.column_tile, visit)
        due_sample = programs.get_due_sample(operand_words, line_coordinates)
        if due_sample >= sample:
            break
        for row in range(first_row, end_row if should_observe else first_row):
            for column in range(first_column, end_column):
                coordinates = (row, column, strip.row_tile, strip.column_tile, visit)
                programs.observe(operand_words, coordinates)
        visit += 1
    scratch.next_visits[line] = visit
    scratch.due_samples[line] = due_sample


@device_function
def _pulse_row(
    programs: Any,
    operand_words: Int64Pointer,
    strip: _Strip,
    scratch: _Scratch,
    row: int,
    row_sign: int,
    column_count: int,
    first_sample: int,
) -> None:
    """Pulse the cells of `row` in the first `column_count` of `scratch.fired_columns`.

    The row's random stream restarts in each launch, so the launch's `first_sample` is in its key.
    """
    strip_row = row - strip.first_row
    buffer_offset = strip_row * programs.normal_count * BUFFERED_PULSE_COUNT
    normals = offset_pointer(scratch.pulse_normals, buffer_offset)
    position = scratch.stream_positions[strip_row]
    key = programs.get_rng_key(operand_words)
    for start in range(0, column_count, INDEX_LIST_LENGTH):
        purpose = _PULSE_NOISE_PURPOSE + 4 * strip.column_tile
        noise = get_pulse_noise(programs, normals, position, key, row, first_sample, purpose)
        columns = load_index_list(offset_pointer(scratch.fired_columns, start))
        coordinates = (row, columns, strip.row_tile, strip.column_tile, 0)
        is_up = xor_signs(load(scratch.column_signs, start), row_sign)
        programs.pulse(operand_words, coordinates, is_up, noise, _INDEX_LIST_MASK)
        position += INDEX_LIST_LENGTH
    scratch.stream_positions[strip_row] = position


def _pulse_update_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: _Scratch,
    x_axis: AxisDescriptor,
    d_axis: AxisDescriptor,
    trains: TrainBuffer,
    layout: _StripLayout,
) -> None:
    """Apply all records of one tile to one strip of its rows."""
    tile = item // layout.strips_per_tile
    row_offset = item % layout.strips_per_tile * layout.strip_height
    row_tile = tile // x_axis.tile_count
    column_tile = tile % x_axis.tile_count
    first_row = d_axis.edges[row_tile] + row_offset
    first_column = x_axis.edges[column_tile]
    end_column = x_axis.edges[column_tile + 1]
    height = min(layout.strip_height, d_axis.edges[row_tile + 1] - first_row)
    if height <= 0:
        return
    width = end_column - first_column
    strip = _Strip(row_tile, column_tile, first_row, first_row + height, first_column, end_column)

    observed_line_count = 0
    if programs.observes_columns:
        observed_line_count = width
    elif programs.observes_rows:
        observed_line_count = height
    for row in range(height):
        scratch.stream_positions[row] = 0
    for line in range(observed_line_count):  # skip the observations of earlier launches
        scratch.next_visits[line] = 0
        _advance_observer(programs, operand_words, strip, scratch, line, trains.first_sample, False)

    for block in range(trains.block_count):
        region = tile * trains.block_count + block
        record = offset_pointer(trains.records, region * trains.region_size)
        for _ in range(trains.record_counts[region]):
            sample = trains.first_sample + block * LANES + record[0]
            row_bitmap = offset_pointer(record, 1)
            fired_rows = load_bits64(row_bitmap, row_offset) & make_prefix_mask64(height)
            row_signs = load_bits64(offset_pointer(record, 1 + trains.row_word_count), row_offset)
            column_bitmap = offset_pointer(record, 1 + 2 * trains.row_word_count)

            column_count = 0
            for start in range(0, width if fired_rows else 0, 64):
                fired_bits = load_bits64(column_bitmap, start) & make_prefix_mask64(width - start)
                sign_bitmap = offset_pointer(column_bitmap, trains.column_word_count)
                sign_bits = load_bits64(sign_bitmap, start)
                column_count += expand_bits_to_indices(
                    offset_pointer(scratch.fired_columns, column_count),
                    offset_pointer(scratch.column_signs, column_count),
                    first_column + start,
                    fired_bits,
                    sign_bits,
                )
            pad_index_list(scratch.fired_columns, column_count)

            for index in range(column_count if programs.observes_columns else 0):
                line = scratch.fired_columns[index] - first_column
                if scratch.due_samples[line] < sample:
                    _advance_observer(programs, operand_words, strip, scratch, line, sample, True)

            while fired_rows:
                row = find_lowest_bit(fired_rows)
                fired_rows &= fired_rows - 1
                if programs.observes_rows and scratch.due_samples[row] < sample:
                    _advance_observer(programs, operand_words, strip, scratch, row, sample, True)
                _pulse_row(
                    programs,
                    operand_words,
                    strip,
                    scratch,
                    first_row + row,
                    (row_signs >> row) & 1,
                    column_count,
                    trains.first_sample,
                )
            record = offset_pointer(column_bitmap, 2 * trains.column_word_count)

    end_sample = trains.end_sample
    for line in range(observed_line_count):
        if scratch.due_samples[line] < end_sample:
            _advance_observer(programs, operand_words, strip, scratch, line, end_sample, True)


def _choose_strip_layout(tiling: Tiling) -> _StripLayout:
    """Return strips that give each thread about `_ITEMS_PER_THREAD` items."""
    target_strip_count = ceil_divide(_ITEMS_PER_THREAD * torch.get_num_threads(), tiling.tile_count)
    height = round_up(ceil_divide(tiling.rows.max_tile_size, target_strip_count), _STRIP_ALIGNMENT)
    height = min(_MAX_STRIP_HEIGHT, height)
    return _StripLayout(ceil_divide(tiling.rows.max_tile_size, height), height)


def apply_pulses(
    spec: PulseUpdateSpec,
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    max_train_length: int,
    operands: Operands,
) -> None:
    """Update the cells in `operands` with the pulse trains of all samples of `x` and `d`.

    The samples are processed in chunks whose trains fit the scratch budget, two launches per chunk.
    """

    def compile_kernels() -> tuple[Kernel, Kernel]:
        trace = trace_pulse_update(spec, operands, carried=False)
        return Kernel(pulse_train_kernel, trace), Kernel(_pulse_update_kernel, trace)

    train_kernel, update_kernel = spec.get_compiled(("numba", *operands), compile_kernels)
    axes = *describe_axis(x, tiling, rows=False), *describe_axis(d, tiling, rows=True)
    padded_height = round_up(tiling.rows.max_tile_size, LANES)
    padded_width = round_up(tiling.columns.max_tile_size, LANES)
    layout = _choose_strip_layout(tiling)

    train_scratch_sizes = TrainScratch(
        block=LANES * max(padded_height, padded_width),
        x_samples=LANES * padded_width,
        d_samples=LANES * padded_height,
        scaled_x=padded_width,
        scaled_d=padded_height,
        uniforms=UNIFORMS_PER_BLOCK,
        runs=RUN_TABLE_SIZE,
    )
    normals_per_row = update_kernel.constexprs["normal_count"] * BUFFERED_PULSE_COUNT
    max_observed_lines = max(layout.strip_height, padded_width)
    update_scratch_sizes = _Scratch(
        fired_columns=padded_width + LANES,
        column_signs=padded_width + 2 * LANES,
        pulse_normals=layout.strip_height * normals_per_row + LANES,
        stream_positions=2 * layout.strip_height,
        next_visits=2 * max_observed_lines,
        due_samples=2 * max_observed_lines,
    )

    row_word_count = padded_height // LANES
    column_word_count = padded_width // LANES
    record_size = 1 + 2 * (row_word_count + column_word_count)
    region_size = LANES * max_train_length * record_size
    region_bytes = 2 * region_size
    budget_bytes = _OVERCOMMIT_FACTOR * get_scratch_bytes(x, d, tiling)
    chunk_size = max(1, budget_bytes // (region_bytes * tiling.tile_count)) * LANES
    max_region_count = tiling.tile_count * ceil_divide(min(chunk_size, x.vector_count), LANES)
    # The int64 record counts, the regions, and 8 bytes that `load_bits64` may read past the end.
    memory = x.data.new_empty(max_region_count * (8 + region_bytes) + 8, dtype=torch.uint8)
    address = memory.data_ptr()

    update_item_count = tiling.tile_count * layout.strips_per_tile
    for first_sample in range(0, x.vector_count, chunk_size):
        end_sample = min(first_sample + chunk_size, x.vector_count)
        block_count = ceil_divide(end_sample - first_sample, LANES)
        region_count = tiling.tile_count * block_count
        trains = TrainBuffer(
            records=address + 8 * region_count,
            record_counts=address,
            first_sample=first_sample,
            end_sample=end_sample,
            block_count=block_count,
            row_word_count=row_word_count,
            column_word_count=column_word_count,
            region_size=region_size,
            max_train_length=max_train_length,
            row_tile_count=tiling.rows.tile_count,
            group_count=tiling.groups,
        )
        train_kernel.run(region_count, train_scratch_sizes, (*axes, *trains), operands)
        update_kernel.run(
            update_item_count, update_scratch_sizes, (*axes, *trains, *layout), operands
        )
