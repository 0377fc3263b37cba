"""Plans the launches of a pulsed update.

1. `plan_trains_kernel` and `prefix_sum_kernel` compute each sample's train length and gains.
2. For each round of slots, `draw_trains_kernel` draws the trains, and `pulse_queue_kernel` or
   `pulse_chain_kernel` applies them.

The train lengths stay on the GPU, so the host launches as many rounds as the worst case requires.
"""

from functools import partial

import torch

from ohmtorch.backends.arguments import describe_axis
from ohmtorch.backends.gpu import chains
from ohmtorch.backends.gpu.addressing import MATRIX, get_layout_kind
from ohmtorch.backends.gpu.pulse_chains import pulse_chain_kernel
from ohmtorch.backends.gpu.pulse_queues import pulse_queue_kernel
from ohmtorch.backends.gpu.pulse_trains import (
    PulseTrains,
    draw_trains_kernel,
    plan_trains_kernel,
    prefix_sum_kernel,
)
from ohmtorch.backends.gpu.runtime import (
    NO_OPERANDS,
    Launcher,
    LaunchOptions,
    get_launcher,
    get_plain_launcher,
)
from ohmtorch.errors import ShapeError
from ohmtorch.layout.rounding import divide_up
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import MAX_COUNT, Vectors, get_scratch_bytes
from ohmtorch.tracing.lowering import trace_pulse_update
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import PulseUpdateSpec

#: Below this product of tiles and samples there are too few words to occupy a GPU, so the lines of
#: each word are divided among several programs.
_MIN_UNPARTITIONED_TRAIN_COUNT = 2**12
#: Up to this cell count a thread handles one cell, and above it four.
_MAX_SMALL_BLOCK_CELL_COUNT = 2**19
_MAX_DRAW_PROGRAM_COUNT = 4096
_PREFIX_SUM_BLOCK_SIZE = 2048
#: Block shapes (samples, lines) of `plan_trains_kernel`.
_MATRIX_BLOCK_SHAPE = (8, 128)
_IMAGE_BLOCK_SHAPE = (64, 16)
_ONE_WARP = LaunchOptions(warp_count=1)
_FOUR_WARPS = LaunchOptions(warp_count=4)


def apply_pulses(
    spec: PulseUpdateSpec,
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    max_train_length: int,
    operands: Operands,
) -> None:
    """Implement `Backend.apply_pulses`."""
    if x.vector_count * max_train_length > MAX_COUNT:
        raise ShapeError(
            f"{x.vector_count} samples of {max_train_length} slots; the limit is {MAX_COUNT} slots"
        )
    launcher = get_launcher(
        spec, x.data.device, operands, lambda: trace_pulse_update(spec, operands, carried=True)
    )
    launch = partial(_launch_update, launcher, tiling, x, d, max_train_length, operands)
    launcher.precompile_kernels((tiling, get_layout_kind(x.layout)), launch)
    launch()


def _launch_update(
    launcher: Launcher,
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    max_train_length: int,
    operands: Operands,
) -> None:
    operand_words = launcher.bind_operands(operands)
    x_axis = describe_axis(x, tiling, rows=False)
    d_axis = describe_axis(d, tiling, rows=True)
    x_layout = get_layout_kind(x.layout)
    d_layout = get_layout_kind(d.layout)
    is_matrix = x_layout == MATRIX.value
    sample_count = x.vector_count
    tile_count = tiling.tile_count
    tile_rows = tiling.rows.max_tile_size
    tile_columns = tiling.columns.max_tile_size

    padded_cell_count = tile_count * tile_rows * tile_columns
    has_few_cells = padded_cell_count <= chains.MAX_CHAIN_CELL_COUNT
    observer_changes_state = any(launcher.constexprs["changed_by_observe"])
    if not is_matrix and has_few_cells and not observer_changes_state:
        apply_kernel = pulse_chain_kernel
        block_cells = chains.CELLS_PER_PROGRAM
    else:
        apply_kernel = pulse_queue_kernel
        block_cells = 32 if padded_cell_count <= _MAX_SMALL_BLOCK_CELL_COUNT else 128
    draw_block_lines = 32 if is_matrix and tile_count >= 16 else 16
    partition_count = 1
    if tile_count * sample_count < _MIN_UNPARTITIONED_TRAIN_COUNT:
        partition_count = divide_up(max(tile_rows, tile_columns), 4 * draw_block_lines)

    max_word_count = divide_up(sample_count * max_train_length, 32)
    bytes_per_word = 8 * tile_count * (tile_rows + tile_columns)  # for all lines of all tiles
    words_in_scratch = max(1, 2 * get_scratch_bytes(x, d, tiling) // bytes_per_word)
    words_per_round = min(max_word_count, words_in_scratch)
    gain_bytes = 8 * tile_count * sample_count
    train_ends = x.data.new_empty((tile_count, sample_count), dtype=torch.int32)
    buffer = x.data.new_empty((gain_bytes + words_per_round * bytes_per_word) // 4)
    trains = PulseTrains(
        train_ends=train_ends.data_ptr(),
        gains=buffer.data_ptr(),
        words=buffer.data_ptr() + gain_bytes,
        sample_count=sample_count,
        max_train_length=max_train_length,
        first_slot=0,
        words_per_round=words_per_round,
        row_offset=tile_columns,
        pitch=tile_rows + tile_columns,
        row_tile_count=tiling.rows.tile_count,
        group_count=tiling.groups,
        search_depth=(sample_count - 1).bit_length(),
        cell_blocks_per_tile=divide_up(tile_rows * tile_columns, block_cells),
        partition_count=partition_count,
    )

    block_samples, block_lines = _MATRIX_BLOCK_SHAPE if is_matrix else _IMAGE_BLOCK_SHAPE
    launcher.launch(
        plan_trains_kernel,
        divide_up(sample_count, block_samples) * tile_count,
        _FOUR_WARPS,
        (operand_words, x_axis, d_axis, trains),
        x_layout,
        d_layout,
        block_samples,
        block_lines,
    )
    get_plain_launcher(x.data.device).launch(
        prefix_sum_kernel, tile_count, _FOUR_WARPS, (NO_OPERANDS, trains), _PREFIX_SUM_BLOCK_SIZE
    )

    programs_per_word = tile_count * partition_count
    parallel_word_count = min(
        words_per_round, divide_up(_MAX_DRAW_PROGRAM_COUNT, programs_per_word)
    )
    draw_program_count = programs_per_word * parallel_word_count
    apply_program_count = tile_count * trains.cell_blocks_per_tile
    for first_word in range(0, max_word_count, words_per_round):
        arguments = (operand_words, x_axis, d_axis, trains._replace(first_slot=32 * first_word))
        launcher.launch(
            draw_trains_kernel,
            draw_program_count,
            _FOUR_WARPS,
            arguments,
            x_layout,
            d_layout,
            draw_block_lines,
        )
        launcher.launch(apply_kernel, apply_program_count, _ONE_WARP, arguments, block_cells)
