"""Applies one round of pulse trains to few cells, as in a network's first convolution.

This is a chain kernel (see `chains.py`): a warp handles one cell. It supports only observers that
do not change the cell's state.

Grid: (tile, block of cells), with the last index varying fastest.

Loops, from the outermost:

1. Batches of 32 words, one in each lane. A prefix sum of their coincidences numbers the pulses.
2. Batches of 32 pulses, one in each lane. A binary search finds each pulse's word and slot.
3. The propagation of the state from lane to lane, and then the visits that are due.

Memory: `pulse_trains.py` describes the words. The cell's state stays in registers.
"""

import triton
import triton.language as tl

from ohmtorch.backends.arguments import AxisDescriptor
from ohmtorch.backends.gpu.addressing import load_tile_bounds
from ohmtorch.backends.gpu.chains import count_lanes, get_state_after
from ohmtorch.backends.gpu.device_functions import draw_normals, replace_step
from ohmtorch.backends.gpu.pulse_trains import (
    SLOT_SENTINEL,
    PulseTrains,
    get_noise_stream,
    load_tile_slots,
    load_visit_slots,
)


@triton.jit
def _count_set_bits(word: tl.tensor) -> tl.tensor:
    """Return the population count of a 32-bit word."""
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return (((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@triton.jit
def _find_set_bit(word: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Return the index of the set bit of `word` that has `rank` set bits below it."""
    bit_index = tl.zeros_like(word)
    for level in tl.static_range(5):
        lower_count = _count_set_bits((word >> bit_index) & ((1 << (16 >> level)) - 1))
        bit_index += tl.where(rank >= lower_count, 16 >> level, 0)
        rank -= tl.where(rank >= lower_count, lower_count, 0)
    return bit_index


@triton.jit
def _bisect_lanes(sorted_values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return the number of lanes in which `sorted_values <= limit`, for each lane's `limit`."""
    count = tl.zeros_like(limit)
    for level in tl.static_range(5):
        pivot = tl.gather(sorted_values, count + ((16 >> level) - 1), 1)
        count += tl.where(pivot <= limit, 16 >> level, 0)
    return count + (tl.gather(sorted_values, count, 1) <= limit).to(tl.int32)


@triton.jit
def _run_visits(
    operands: tl.tuple,
    coordinates: tl.tuple,
    initial_state: tl.tuple,
    lane_states: tl.tuple,
    pulse_slots: tl.tensor,
    visit_count: tl.tensor,
    max_slot: tl.tensor,
    mask: tl.tensor,
    train_ends: tl.tensor,
    trains: PulseTrains,
    TRACE: tl.constexpr,
) -> tl.tensor:
    """Run the visits that at most `max_slot` slots precede, and return the new `visit_count`.

    Each visit sees the state after those pulses whose `pulse_slots` precede it.
    """
    has_more_visits = trains.sample_count > 0  # true, but a run-time value as the loop requires
    while has_more_visits:
        visits = visit_count + tl.arange(0, 32)[None, :]
        visit_slots = load_visit_slots(
            operands, coordinates, initial_state, visits, train_ends, trains, TRACE
        )
        pulse_counts = _bisect_lanes(pulse_slots, visit_slots - 1)
        state = get_state_after(initial_state, lane_states, pulse_counts, TRACE.changed_by_pulse)
        is_due = visit_slots <= max_slot
        TRACE.observe(operands, replace_step(coordinates, visits), state, mask & is_due)
        due_count = count_lanes(is_due)
        visit_count += due_count
        has_more_visits = tl.max(due_count) == 32
    return visit_count


@triton.jit
def pulse_chain_kernel(
    operands: tl.tuple,
    x_axis: AxisDescriptor,
    d_axis: AxisDescriptor,
    trains: PulseTrains,
    TRACE: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    """state = pulse(state, up) for each slot in which a cell's row and column both fire, in order.

    The pulses and visits are those of `pulse_queue_kernel`; the noise has other Philox counters.
    """
    HAS_OBSERVER: tl.constexpr = TRACE.observes_columns or TRACE.observes_rows
    tile = tl.program_id(0) // trains.cell_blocks_per_tile
    block = tl.program_id(0) % trains.cell_blocks_per_tile
    train_ends, remaining_slot_count = load_tile_slots(trains, tile)
    if (remaining_slot_count <= 0) & (trains.first_slot > 0):
        return

    row_tile = tile // x_axis.tile_count
    row_start, row_end = load_tile_bounds(d_axis, row_tile, 1)
    column_tile = tile % x_axis.tile_count
    column_start, column_end = load_tile_bounds(x_axis, column_tile, 1)
    zeros = tl.zeros([BLOCK_CELLS, 32], tl.int32)
    row_count = row_end - row_start
    column_count = column_end - column_start
    cell_count = row_count * column_count
    lane = zeros + tl.arange(0, 32)[None, :]
    cells_in_block = zeros + tl.arange(0, BLOCK_CELLS)[:, None]
    cells = block * BLOCK_CELLS + cells_in_block
    mask = cells < cell_count
    cells = tl.minimum(cells, cell_count - 1)
    rows = cells // column_count
    columns = cells % column_count
    coordinates = (row_start + rows, column_start + columns, row_tile, column_tile, 0)

    word_count = tl.minimum(tl.cdiv(remaining_slot_count, 32), trains.words_per_round)
    state = TRACE.load_state(operands, coordinates, mask)
    visit_count = zeros
    applied_count = zeros
    if HAS_OBSERVER:  # noqa: SIM102  a compile-time condition
        if trains.first_slot > 0:  # skip the visits of earlier rounds, with an all-false mask
            round_start = zeros + trains.first_slot
            visit_count = _run_visits(
                operands,
                coordinates,
                state,
                state,
                zeros,
                visit_count,
                round_start,
                zeros > 0,
                train_ends,
                trains,
                TRACE,
            )

    # Both loops run at least once, because visits can be due even if there are no pulses.
    for first_word in range(0, tl.maximum(word_count, 1), 32):
        words = tile.to(tl.int64) * trains.words_per_round + first_word + lane
        word_pointers = trains.words + words * trains.pitch
        column_words = tl.load(word_pointers + columns, first_word + lane < word_count, 0)
        row_words = tl.load(
            word_pointers + trains.row_offset + rows, mask & (first_word + lane < word_count), 0
        )
        pulse_bits = (column_words & row_words).to(tl.int32)
        up_bits = ((column_words ^ row_words) >> 32).to(tl.int32)
        inclusive_counts = tl.cumsum(_count_set_bits(pulse_bits), 1)
        exclusive_counts = inclusive_counts - _count_set_bits(pulse_bits)
        pulse_count = tl.gather(inclusive_counts, zeros + 31, 1)

        for first_pulse in range(0, tl.maximum(tl.max(pulse_count), 1), 32):
            pulses = first_pulse + lane
            is_active = pulses < pulse_count
            word_lane = tl.minimum(_bisect_lanes(inclusive_counts, pulses), 31)
            rank_in_word = pulses - tl.gather(exclusive_counts, word_lane, 1)
            bit_index = _find_set_bit(tl.gather(pulse_bits, word_lane, 1), rank_in_word)
            is_up = (tl.gather(up_bits, word_lane, 1) >> bit_index) & 1 != 0

            normals = ()
            for call in tl.static_range((TRACE.normal_count + 3) // 4):
                noise_stream = get_noise_stream(trains) + call
                key = TRACE.get_rng_key(operands, is_active)
                normals = normals + draw_normals(
                    key, coordinates[0], coordinates[1], applied_count + lane, noise_stream
                )
            noise = ()
            for index in tl.static_range(TRACE.normal_count):
                noise = noise + (normals[index],)

            lane_states = state
            active_count = count_lanes(is_active)
            # After iteration k, the first k lanes hold their final state.
            for _ in range(tl.max(active_count)):
                previous_states = get_state_after(state, lane_states, lane, TRACE.changed_by_pulse)
                lane_states = TRACE.pulse(
                    operands, coordinates, is_up, noise, previous_states, is_active
                )

            if HAS_OBSERVER:
                pulse_slots = trains.first_slot + 32 * (first_word + word_lane) + bit_index
                pulse_slots = tl.where(is_active, pulse_slots, SLOT_SENTINEL)
                end_word = tl.minimum(first_word + 32, tl.maximum(word_count, 1))
                end_slot = trains.first_slot + 32 * end_word
                has_more_pulses = first_pulse + 32 < pulse_count
                max_slot = tl.where(
                    has_more_pulses, tl.gather(pulse_slots, zeros + 31, 1), end_slot
                )
                visit_count = _run_visits(
                    operands,
                    coordinates,
                    state,
                    lane_states,
                    pulse_slots,
                    visit_count,
                    max_slot,
                    mask,
                    train_ends,
                    trains,
                    TRACE,
                )
            state = get_state_after(state, lane_states, active_count, TRACE.changed_by_pulse)
            applied_count += active_count
    TRACE.store_state(operands, coordinates, state, (applied_count > 0) & (lane == 0))
