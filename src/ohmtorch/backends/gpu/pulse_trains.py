"""Draws the stochastic pulse trains of an update, as bit masks.

Each sample has a train of up to `max_train_length` time slots. A tile's trains are concatenated,
and 32 consecutive slots form a word. If the words do not fit into the scratch memory, they are
drawn and applied in several rounds.

Grids, with the last index varying fastest:

    plan_trains_kernel   (block of samples, tile); loops over the tile's columns, then its rows
    prefix_sum_kernel    (tile,); loops over the samples
    draw_trains_kernel   (word, partition of the lines, tile); a grid-stride loop over the words,
                         and inside it loops over the columns and the rows

Memory: see `PulseTrains`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ohmtorch.backends.arguments import AxisDescriptor, Float32Pointer, Int32Pointer, Int64Pointer
from ohmtorch.backends.gpu.addressing import get_vector_pointers, load_lines, load_tile_bounds
from ohmtorch.backends.gpu.device_functions import draw_uniforms, replace_step

#: A slot index that is never reached.
SLOT_SENTINEL = tl.constexpr(2**31 - 1)


class PulseTrains(NamedTuple):
    """One round of slots. The host does not know the slot count, so later rounds may be empty."""

    #: (tile, sample): first the train lengths, and then their inclusive prefix sums.
    train_ends: Int32Pointer
    #: (tile, sample, 2): the gains of x and of d.
    gains: Float32Pointer
    #: (tile, word, columns and then rows). Bit s tells whether the line fires in slot s of the
    #: word, and bit 32 + s whether its sign is negative.
    words: Int64Pointer
    sample_count: int
    max_train_length: int
    #: The first slot of this round.
    first_slot: int
    words_per_round: int
    #: The index of the first row in the last dimension of `words`, and that dimension's size.
    row_offset: int
    pitch: int
    row_tile_count: int
    group_count: int
    #: The number of iterations of a binary search over the samples.
    search_depth: int
    cell_blocks_per_tile: int
    #: The number of programs among which the lines of one word are divided.
    partition_count: int


@triton.jit
def _load_scaled_lines(
    operands: tl.tuple,
    axis: AxisDescriptor,
    vector_pointers: tl.tensor,
    lines: tl.tensor,
    end: tl.tensor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    samples: tl.tensor,
    TRACE: tl.constexpr,
    LAYOUT: tl.constexpr,
    IS_ROWS: tl.constexpr,
) -> tl.tuple:
    """Return the scaled d (rows) or x (columns), with 0 for lines >= `end`, and its coordinates."""
    values = load_lines(axis, vector_pointers, lines, end, LAYOUT)
    clamped_lines = tl.minimum(lines, end - 1)
    if IS_ROWS:
        coordinates = (clamped_lines, 0, row_tile, column_tile, samples)
        values = TRACE.scale_d(operands, coordinates, values, lines < end)
    else:
        coordinates = (0, clamped_lines, row_tile, column_tile, samples)
        values = TRACE.scale_x(operands, coordinates, values, lines < end)
    return tl.where(lines < end, values, 0.0), coordinates


@triton.jit
def _compute_finite_abs_max(
    operands: tl.tuple,
    axis: AxisDescriptor,
    other_axis: AxisDescriptor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    group: tl.tensor,
    samples: tl.tensor,
    TRACE: tl.constexpr,
    LAYOUT: tl.constexpr,
    IS_ROWS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> tl.tensor:
    """Return each sample's largest finite magnitude on the tile's rows or columns.

    Also runs `propagate_nan` on all cells of each line that receives a NaN or an infinity.
    """
    start, end = load_tile_bounds(axis, row_tile if IS_ROWS else column_tile, 1)
    pointers = get_vector_pointers(axis, group, samples, LAYOUT, 1)
    abs_max = tl.zeros([samples.shape[0], BLOCK_LINES], tl.float32)
    non_finite_counts = tl.zeros_like(abs_max)
    for first_line in range(start, end, BLOCK_LINES):
        lines = first_line + tl.arange(0, BLOCK_LINES)[None, :]
        values = _load_scaled_lines(
            operands,
            axis,
            pointers,
            lines,
            end,
            row_tile,
            column_tile,
            samples,
            TRACE,
            LAYOUT,
            IS_ROWS,
        )[0]
        is_finite = tl.abs(values) < float("inf")
        abs_max = tl.maximum(abs_max, tl.where(is_finite, tl.abs(values), 0.0))
        non_finite_counts = non_finite_counts + ~is_finite

    if tl.max(non_finite_counts) > 0:
        other_start, other_end = load_tile_bounds(
            other_axis, column_tile if IS_ROWS else row_tile, 1
        )
        for first_line in range(start, end, BLOCK_LINES):
            lines = first_line + tl.arange(0, BLOCK_LINES)[None, :]
            values = _load_scaled_lines(
                operands,
                axis,
                pointers,
                lines,
                end,
                row_tile,
                column_tile,
                samples,
                TRACE,
                LAYOUT,
                IS_ROWS,
            )[0]
            is_finite = tl.abs(values) < float("inf")
            has_non_finite = tl.min(is_finite.to(tl.int32), 0, keep_dims=True) == 0
            clamped_lines = tl.minimum(lines, end - 1)
            for other_line in range(other_start, other_end):
                if IS_ROWS:
                    coordinates = (clamped_lines, other_line, row_tile, column_tile, 0)
                else:
                    coordinates = (other_line, clamped_lines, row_tile, column_tile, 0)
                TRACE.propagate_nan(operands, coordinates, has_non_finite)
    return tl.max(abs_max, 1, keep_dims=True)


@triton.jit
def plan_trains_kernel(
    operands: tl.tuple,
    x_axis: AxisDescriptor,
    d_axis: AxisDescriptor,
    trains: PulseTrains,
    TRACE: tl.constexpr,
    X_LAYOUT: tl.constexpr,
    D_LAYOUT: tl.constexpr,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """(length, x_gain, d_gain) = plan(max |x|, max |d|), for each tile and sample."""
    tile_count = trains.row_tile_count * x_axis.tile_count
    tile = tl.program_id(0) % tile_count
    samples = tl.program_id(0) // tile_count * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES)[:, None]
    clamped_samples = tl.minimum(samples, trains.sample_count - 1)
    mask = samples < trains.sample_count
    row_tile = tile // x_axis.tile_count
    column_tile = tile % x_axis.tile_count
    group = tile // (tile_count // trains.group_count)

    x_abs_max = _compute_finite_abs_max(
        operands,
        x_axis,
        d_axis,
        row_tile,
        column_tile,
        group,
        clamped_samples,
        TRACE,
        X_LAYOUT,
        False,
        BLOCK_LINES,
    )
    d_abs_max = _compute_finite_abs_max(
        operands,
        d_axis,
        x_axis,
        row_tile,
        column_tile,
        group,
        clamped_samples,
        TRACE,
        D_LAYOUT,
        True,
        BLOCK_LINES,
    )
    coordinates = (0, 0, row_tile, column_tile, clamped_samples)
    length, x_gain, d_gain = TRACE.plan_train(operands, coordinates, x_abs_max, d_abs_max, mask)

    offsets = tile.to(tl.int64) * trains.sample_count + samples
    length_pointers = trains.train_ends + offsets
    length = tl.where(length > 0, tl.minimum(length, trains.max_train_length), 0)
    tl.store(length_pointers, length, mask)
    tl.store(trains.gains + 2 * offsets, x_gain, mask)
    tl.store(trains.gains + 2 * offsets + 1, d_gain, mask)


@triton.jit
def prefix_sum_kernel(
    operands: tl.tuple, trains: PulseTrains, TRACE: tl.constexpr, BLOCK_SAMPLES: tl.constexpr
) -> None:
    """train_ends[tile, s] = length[tile, 0] + ... + length[tile, s], in place."""
    train_ends = trains.train_ends + tl.program_id(0).to(tl.int64) * trains.sample_count
    total = trains.sample_count * 0
    for first_sample in range(0, trains.sample_count, BLOCK_SAMPLES):
        samples = first_sample + tl.arange(0, BLOCK_SAMPLES)
        lengths = tl.load(train_ends + samples, samples < trains.sample_count, 0)
        tl.store(train_ends + samples, total + tl.cumsum(lengths, 0), samples < trains.sample_count)
        total += tl.sum(lengths)


@triton.jit
def load_tile_slots(trains: PulseTrains, tile: tl.tensor) -> tl.tuple:
    """Return a pointer to `train_ends[tile]`, and the tile's slot count from this round on."""
    train_ends = trains.train_ends + tile.to(tl.int64) * trains.sample_count
    return train_ends, tl.load(train_ends + trains.sample_count - 1) - trains.first_slot


@triton.jit
def load_visit_slots(
    operands: tl.tuple,
    coordinates: tl.tuple,
    state: tl.tuple,
    visits: tl.tensor,
    train_ends: tl.tensor,
    trains: PulseTrains,
    TRACE: tl.constexpr,
) -> tl.tensor:
    """Return how many slots, of all rounds, precede these visits of the observer.

    The result is `SLOT_SENTINEL` for a visit that is not due in this update.
    """
    samples = TRACE.get_due_sample(
        operands, replace_step(coordinates, visits), state, visits >= 0
    ).to(tl.int32)
    return tl.load(train_ends + samples, samples < trains.sample_count, SLOT_SENTINEL)


@triton.jit
def get_noise_stream(trains: PulseTrains) -> tl.tensor:
    """Return the first of the 16 values of Philox counter 3 for this round's pulse noise."""
    return 16 + trains.first_slot // (32 * trains.words_per_round) * 16


@triton.jit
def _draw_axis_words(
    operands: tl.tuple,
    axis: AxisDescriptor,
    trains: PulseTrains,
    tile: tl.tensor,
    row_tile: tl.tensor,
    column_tile: tl.tensor,
    partition: tl.tensor,
    group: tl.tensor,
    samples: tl.tensor,
    slots: tl.tensor,
    slot_mask: tl.tensor,
    gains: tl.tensor,
    word_pointer: tl.tensor,
    TRACE: tl.constexpr,
    LAYOUT: tl.constexpr,
    IS_ROWS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """Store one word for each row or column in this program's partition of the tile.

    Blocks have the shape (32 slots, lines). One Philox call serves four blocks.
    """
    start, end = load_tile_bounds(axis, row_tile if IS_ROWS else column_tile, 1)
    pointers = get_vector_pointers(axis, group, samples, LAYOUT, 1)
    slot_bits = 1 << tl.arange(0, 32)[:, None]
    LINES_PER_DRAW: tl.constexpr = 4 * BLOCK_LINES
    for first_line in range(
        start + partition * LINES_PER_DRAW, end, trains.partition_count * LINES_PER_DRAW
    ):
        counter_lines = first_line + tl.arange(0, BLOCK_LINES)[None, :]
        key = TRACE.get_rng_key(operands, slot_mask)
        uniforms = draw_uniforms(key, counter_lines, slots, tile, 1 + IS_ROWS)
        for block in tl.static_range(4):
            lines = counter_lines + block * BLOCK_LINES
            values, coordinates = _load_scaled_lines(
                operands,
                axis,
                pointers,
                lines,
                end,
                row_tile,
                column_tile,
                samples,
                TRACE,
                LAYOUT,
                IS_ROWS,
            )
            if IS_ROWS:
                probabilities = TRACE.compute_d_probability(
                    operands, coordinates, values, gains, slot_mask
                )
            else:
                probabilities = TRACE.compute_x_probability(
                    operands, coordinates, values, gains, slot_mask
                )
            fire_bits = tl.where(
                slot_mask & (uniforms[block] < tl.abs(probabilities)), slot_bits, 0
            )
            fire_bits = tl.sum(fire_bits, 0, keep_dims=True).to(tl.uint32).to(tl.int64)
            sign_bits = tl.where(probabilities < 0, slot_bits, 0)
            sign_bits = tl.sum(sign_bits, 0, keep_dims=True).to(tl.int64)
            tl.store(word_pointer + lines - start, fire_bits | (sign_bits << 32), lines < end)


@triton.jit
def draw_trains_kernel(
    operands: tl.tuple,
    x_axis: AxisDescriptor,
    d_axis: AxisDescriptor,
    trains: PulseTrains,
    TRACE: tl.constexpr,
    X_LAYOUT: tl.constexpr,
    D_LAYOUT: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """fires = uniform < |p| and negative = p < 0, for each line and slot of one round.

    p is the line's signed pulse probability for the sample that the slot belongs to.
    """
    tile_count = trains.row_tile_count * x_axis.tile_count
    tile = tl.program_id(0) % tile_count
    outer_index = tl.program_id(0) // tile_count
    partition = outer_index % trains.partition_count
    first_word = outer_index // trains.partition_count
    row_tile = tile // x_axis.tile_count
    column_tile = tile % x_axis.tile_count
    group = tile // (tile_count // trains.group_count)
    train_ends, remaining_slot_count = load_tile_slots(trains, tile)
    word_count = tl.minimum(
        tl.cdiv(tl.maximum(remaining_slot_count, 0), 32), trains.words_per_round
    )
    word_stride = tl.num_programs(0) // (tile_count * trains.partition_count)

    for word in range(first_word, word_count, word_stride):
        slots_in_round = word * 32 + tl.arange(0, 32)[:, None]
        slot_mask = slots_in_round < remaining_slot_count
        slots = slots_in_round + trains.first_slot
        # Binary search: a slot's sample is the number of trains that end at or before the slot.
        samples = tl.zeros([32, 1], tl.int32)
        for level in range(trains.search_depth):
            candidates = samples + (1 << (trains.search_depth - 1 - level))
            candidates = tl.minimum(candidates, trains.sample_count - 1)
            samples = tl.where(tl.load(train_ends + candidates - 1) <= slots, candidates, samples)
        gain_pointers = trains.gains + 2 * (tile.to(tl.int64) * trains.sample_count + samples)
        word_pointer = (
            trains.words + (tile.to(tl.int64) * trains.words_per_round + word) * trains.pitch
        )
        _draw_axis_words(
            operands,
            x_axis,
            trains,
            tile,
            row_tile,
            column_tile,
            partition,
            group,
            samples,
            slots,
            slot_mask,
            tl.load(gain_pointers),
            word_pointer,
            TRACE,
            X_LAYOUT,
            False,
            BLOCK_LINES,
        )
        _draw_axis_words(
            operands,
            d_axis,
            trains,
            tile,
            row_tile,
            column_tile,
            partition,
            group,
            samples,
            slots,
            slot_mask,
            tl.load(gain_pointers + 1),
            word_pointer + trains.row_offset,
            TRACE,
            D_LAYOUT,
            True,
            BLOCK_LINES,
        )
