"""The cellwise kernel: each cell runs its own sequence of steps, and a step may apply pulses.

    for step in range(step_count(cell)):
        pulse_count, values = run_step(cell, step)
        for pulse_index in range(pulse_count):
            apply_pulse(cell, pulse_index, values)

One item is a strip of rows of one tile. The lanes hold a chunk: 16 consecutive cells of a row. Both
loops run until every lane has finished, and a mask disables the lanes that finish earlier.

A cell's fields may be strided in memory. They are copied once per chunk into a staging buffer with
the layout (field, lane), where the loops access them without gathers. Fields that only pulses use
are copied at the first pulse. Each row of a tile has its own random streams, so the result does not
depend on the strip height.
"""

from typing import Any, NamedTuple

import torch

from ohmtorch.backends.arguments import Float32Pointer, Int64Pointer
from ohmtorch.backends.cpu.codegen import STAGED_FIELD_SIZE
from ohmtorch.backends.cpu.device_functions import inline_device_function
from ohmtorch.backends.cpu.random import BUFFERED_PULSE_COUNT, draw_normals, get_pulse_noise
from ohmtorch.backends.cpu.runtime import Kernel, ceil_divide
from ohmtorch.backends.cpu.simd.lanes import (
    add,
    compare_greater,
    make_index_range,
    make_prefix_mask,
    make_zeros,
    offset_pointer,
    select,
)
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.lowering import trace_cellwise
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import CellwiseSpec

# The `purpose` words of the random counters.
_PULSE_NOISE_PURPOSE = 3
_STEP_NOISE_PURPOSE = 7
#: The number of steps whose normals are generated at once.
_BUFFERED_STEP_COUNT = 4
#: Smaller strips would cause false sharing of the cache lines between them.
_MIN_STRIP_CELLS = 2**11
_MAX_ITEMS_PER_THREAD = 4


class _Scratch(NamedTuple):
    staged_fields: Float32Pointer
    pulse_normals: Float32Pointer
    #: (step, normal, lane)
    step_normals: Float32Pointer
    #: The first column of each chunk that may have steps.
    chunk_columns: Int64Pointer


class _Arguments(NamedTuple):
    row_edges: Int64Pointer
    column_edges: Int64Pointer
    column_tile_count: int
    strips_per_tile: int
    strip_height: int


@inline_device_function
def _count_thinned_pulses(
    programs: Any,
    operand_words: Int64Pointer,
    coordinates: Any,
    round_counts: Any,
    values: Any,
    mask: int,
) -> Any:
    """Return, per lane, the sum of the thinning program over `range(round_counts)`."""
    pulse_counts = make_zeros()
    round_index = 0
    round_mask = compare_greater(round_counts, 0) & mask
    while round_mask:
        increments = programs.count_round_pulses(
            operand_words, coordinates, round_index, values, round_mask
        )
        pulse_counts = add(pulse_counts, select(round_mask, increments, make_zeros()))
        round_index += 1
        round_mask &= compare_greater(round_counts, round_index)
    return pulse_counts


@inline_device_function
def _run_chunk(
    programs: Any,
    operand_words: Int64Pointer,
    origin: Any,
    mask: int,
    first_column: int,
    scratch: _Scratch,
    pulse_position: int,
    step_position: int,
) -> tuple[int, int]:
    """Run all steps of the chunk whose coordinates at step 0 are `origin`.

    `pulse_position` and `step_position` are the positions in the row's two random streams, and are
    returned advanced. `first_column` is that of the tile, and keys the streams with the row.
    """
    step_counts = programs.count_steps(operand_words, origin, mask)
    key = programs.get_rng_key(operand_words)
    staged_fields = scratch.staged_fields
    row = origin[0]
    cell_mask = compare_greater(step_counts, 0) & mask
    if not cell_mask:
        return pulse_position, step_position

    programs.load_step_fields(operand_words, origin, staged_fields, cell_mask)
    step = 0
    step_mask = cell_mask
    initial_pulse_position = pulse_position
    while step_mask:
        coordinates = (row, origin[1], origin[2], origin[3], step)
        if programs.step_normal_count and step_position % _BUFFERED_STEP_COUNT == 0:
            draw_normals(
                scratch.step_normals,
                _BUFFERED_STEP_COUNT * programs.step_normal_count * LANES,
                key,
                row,
                first_column,
                step_position * programs.step_normal_count,
                _STEP_NOISE_PURPOSE,
            )
        noise_offset = step_position % _BUFFERED_STEP_COUNT * programs.step_normal_count * LANES
        step_noise = offset_pointer(scratch.step_normals, noise_offset)
        pulse_counts, values = programs.step(
            operand_words, coordinates, step_noise, staged_fields, step_mask
        )
        if programs.has_rounds:  # the step returned round counts
            pulse_counts = _count_thinned_pulses(
                programs, operand_words, coordinates, pulse_counts, values, step_mask
            )

        pulse_mask = compare_greater(pulse_counts, 0) & step_mask if programs.pulse_mode else 0
        pulse_index = 0
        if pulse_mask and pulse_position == initial_pulse_position:
            programs.load_pulse_fields(operand_words, origin, staged_fields, cell_mask)
        while pulse_mask:
            noise = get_pulse_noise(
                programs,
                scratch.pulse_normals,
                pulse_position,
                key,
                row,
                first_column,
                _PULSE_NOISE_PURPOSE,
            )
            programs.pulse(
                operand_words, coordinates, pulse_index, values, noise, staged_fields, pulse_mask
            )
            pulse_position += LANES
            pulse_index += 1
            pulse_mask &= compare_greater(pulse_counts, pulse_index)

        step += 1
        step_position += 1
        step_mask &= compare_greater(step_counts, step)

    programs.store_step_fields(operand_words, origin, staged_fields, cell_mask)
    if pulse_position != initial_pulse_position:
        programs.store_pulse_fields(operand_words, origin, staged_fields, cell_mask)
    return pulse_position, step_position


def _cellwise_kernel(
    programs: Any, operand_words: Int64Pointer, item: int, scratch: _Scratch, arguments: _Arguments
) -> None:
    row_tile, column_tile = divmod(item // arguments.strips_per_tile, arguments.column_tile_count)
    strip = item % arguments.strips_per_tile
    first_row = arguments.row_edges[row_tile] + strip * arguments.strip_height
    first_column = arguments.column_edges[column_tile]
    end_column = arguments.column_edges[column_tile + 1]

    # If step counts depend only on the column, chunks without steps are skipped in every row.
    chunk_count = 0
    for column in range(first_column, end_column, LANES):
        origin = (first_row, make_index_range(column), row_tile, column_tile, 0)
        mask = make_prefix_mask(end_column - column)
        if (
            not programs.has_column_step_counts
            or compare_greater(programs.count_steps(operand_words, origin, mask), 0) & mask
        ):
            scratch.chunk_columns[chunk_count] = column
            chunk_count += 1

    end_row = min(first_row + arguments.strip_height, arguments.row_edges[row_tile + 1])
    for row in range(first_row, end_row):
        pulse_position = 0
        step_position = 0
        for chunk in range(chunk_count):
            column = scratch.chunk_columns[chunk]
            origin = (row, make_index_range(column), row_tile, column_tile, 0)
            mask = make_prefix_mask(end_column - column)
            pulse_position, step_position = _run_chunk(
                programs,
                operand_words,
                origin,
                mask,
                first_column,
                scratch,
                pulse_position,
                step_position,
            )


def run_cellwise(
    spec: CellwiseSpec, tiling: Tiling, device: torch.device, operands: Operands
) -> None:
    """Run `spec` on every cell of `tiling`. It modifies tensors in `operands` in place."""

    def compile_kernel() -> Kernel:
        return Kernel(_cellwise_kernel, trace_cellwise(spec, operands, carried=False))

    kernel = spec.get_compiled(("numba", *operands), compile_kernel)
    rows = tiling.rows
    columns = tiling.columns
    cell_count = rows.size * columns.size
    items_per_thread = min(_MAX_ITEMS_PER_THREAD, max(1, cell_count // _MIN_STRIP_CELLS))
    target_item_count = items_per_thread * torch.get_num_threads()
    strip_height = ceil_divide(rows.max_tile_size * tiling.tile_count, target_item_count)
    arguments = _Arguments(
        row_edges=rows.get_edges(device).data_ptr(),
        column_edges=columns.get_edges(device).data_ptr(),
        column_tile_count=columns.tile_count,
        strips_per_tile=ceil_divide(rows.max_tile_size, strip_height),
        strip_height=strip_height,
    )
    scratch_sizes = _Scratch(
        staged_fields=STAGED_FIELD_SIZE * kernel.constexprs["field_count"],
        pulse_normals=BUFFERED_PULSE_COUNT * kernel.constexprs["normal_count"] + LANES,
        step_normals=_BUFFERED_STEP_COUNT * LANES * kernel.constexprs["step_normal_count"],
        chunk_columns=2 * (columns.max_tile_size // LANES + 1),
    )
    kernel.run(tiling.tile_count * arguments.strips_per_tile, scratch_sizes, arguments, operands)
