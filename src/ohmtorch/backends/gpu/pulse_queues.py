"""Applies one round of pulse trains, with one cell in each lane.

Coincidences are sparse and differ between cells, so a loop over slots would leave most lanes idle.
Each lane therefore collects its cell's events (pulses, and visits of the observer) in a queue, and
the traced programs run only on the queued events.

Grid: (tile, block of cells), with the last index varying fastest. A program is one warp.

Loops: fill the queues from consecutive words until one queue is full or no word is left; drain all
queues; repeat. The next word is loaded one iteration before it is used.

Memory: `pulse_trains.py` describes the words. A queue is a 32-bit register that holds 16 events of
two bits each, with the oldest in the lowest bits. The cell's state stays in registers.
"""

import triton
import triton.language as tl

from ohmtorch.backends.arguments import AxisDescriptor
from ohmtorch.backends.gpu.addressing import load_tile_bounds
from ohmtorch.backends.gpu.device_functions import as_mask, draw_normals, replace_step
from ohmtorch.backends.gpu.pulse_trains import (
    PulseTrains,
    get_noise_stream,
    load_tile_slots,
    load_visit_slots,
)

#: The events in a queue; 0 is an empty entry.
_PULSE_DOWN = tl.constexpr(1)
_PULSE_UP = tl.constexpr(2)
_VISIT = tl.constexpr(3)
#: The status of the fill loop, which is the maximum over the lanes.
_WORD_FINISHED = tl.constexpr(0)
_EVENTS_PENDING = tl.constexpr(1)
_QUEUE_FULL = tl.constexpr(2)


@triton.jit
def _drain_queues(
    operands: tl.tuple,
    coordinates: tl.tuple,
    state: tl.tuple,
    queue: tl.tensor,
    visit_count: tl.tensor,
    draw_count: tl.tensor,
    noise_stream: tl.tensor,
    TRACE: tl.constexpr,
) -> tl.tuple:
    """Apply the queued events in order. Return the new `state`, `visit_count` and `draw_count`."""
    PHILOX_CALL_COUNT: tl.constexpr = (TRACE.normal_count + 3) // 4
    EVENTS_PER_DRAW: tl.constexpr = (
        4 if TRACE.normal_count <= 1 else 2 if TRACE.normal_count == 2 else 1
    )
    while tl.max((queue != 0).to(tl.int32)) > 0:
        normals = ()
        for call in tl.static_range(PHILOX_CALL_COUNT):
            key = TRACE.get_rng_key(operands, queue != 0)
            normals = normals + draw_normals(
                key, coordinates[0], coordinates[1], draw_count, noise_stream + call
            )
        for event_index in tl.static_range(EVENTS_PER_DRAW):
            event = queue & 3
            noise = ()
            for index in tl.static_range(TRACE.normal_count):
                noise = noise + (normals[event_index * TRACE.normal_count + index],)
            is_up = event == _PULSE_UP
            is_pulse = is_up | (event == _PULSE_DOWN)
            state = TRACE.pulse(operands, coordinates, is_up, noise, state, is_pulse)
            if TRACE.observes_columns or TRACE.observes_rows:
                is_visit = event == _VISIT
                state = TRACE.observe(
                    operands, replace_step(coordinates, visit_count), state, is_visit
                )
                visit_count += is_visit.to(tl.int32)
            queue = (queue >> 2) & 0x3FFFFFFF  # a logical shift
        draw_count += 1
    return state, visit_count, draw_count


@triton.jit
def pulse_queue_kernel(
    operands: tl.tuple,
    x_axis: AxisDescriptor,
    d_axis: AxisDescriptor,
    trains: PulseTrains,
    TRACE: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
) -> None:
    """state = pulse(state, up) for each slot in which a cell's row and column both fire, in order.

    `up` is true if the signs of the row and the column differ. A visit of the observer follows the
    last slot of the sample at which it is due.
    """
    HAS_OBSERVER: tl.constexpr = TRACE.observes_columns or TRACE.observes_rows
    # The pulses that a lane can enqueue between two reductions of the fill status.
    PULSES_PER_ITERATION: tl.constexpr = 3 if HAS_OBSERVER else 1
    tile = tl.program_id(0) // trains.cell_blocks_per_tile
    block = tl.program_id(0) % trains.cell_blocks_per_tile
    train_ends, remaining_slot_count = load_tile_slots(trains, tile)
    if (remaining_slot_count <= 0) & (trains.first_slot > 0):
        return

    row_tile = tile // x_axis.tile_count
    row_start, row_end = load_tile_bounds(d_axis, row_tile, 1)
    column_tile = tile % x_axis.tile_count
    column_start, column_end = load_tile_bounds(x_axis, column_tile, 1)
    cells = block * BLOCK_CELLS + tl.arange(0, BLOCK_CELLS)
    row_count = row_end - row_start
    column_count = column_end - column_start
    cell_count = row_count * column_count
    mask = cells < cell_count
    cells = tl.minimum(cells, cell_count - 1)
    if TRACE.observes_columns:  # column-major, so that neighbouring lanes have the same visits
        rows = cells % row_count
        columns = cells // row_count
    else:
        rows = cells // column_count
        columns = cells % column_count
    coordinates = (row_start + rows, column_start + columns, row_tile, column_tile, 0)

    word_count = tl.minimum(tl.cdiv(remaining_slot_count, 32), trains.words_per_round)
    word_pointer = trains.words + tile.to(tl.int64) * trains.words_per_round * trains.pitch
    column_words = tl.load(word_pointer + columns, as_mask(word_count > 0), 0)
    row_words = tl.load(word_pointer + trains.row_offset + rows, mask & as_mask(word_count > 0), 0)
    state = TRACE.load_state(operands, coordinates, mask)

    zeros = tl.zeros([BLOCK_CELLS], tl.int32)
    pulse_bits = zeros  # the current word's coincidences that are not yet queued
    up_bits = zeros
    event_bits = zeros  # the bitwise OR of all queues so far
    queued_visit_count = zeros
    visit_count = zeros
    visit_slot = zeros
    next_visit_slot = zeros
    if HAS_OBSERVER:
        visit_slot = load_visit_slots(
            operands, coordinates, state, queued_visit_count, train_ends, trains, TRACE
        )
        # Skip the visits of earlier rounds.
        while (tl.min(visit_slot) <= trains.first_slot) & (trains.first_slot > 0):
            queued_visit_count += (visit_slot <= trains.first_slot).to(tl.int32)
            visit_slot = load_visit_slots(
                operands, coordinates, state, queued_visit_count, train_ends, trains, TRACE
            )
        visit_count = queued_visit_count
        next_visit_slot = load_visit_slots(
            operands, coordinates, state, queued_visit_count + 1, train_ends, trains, TRACE
        )
    noise_stream = get_noise_stream(trains)
    # Loop-carried variables must start as run-time values.
    next_word = word_count * 0
    status = word_count * 0
    draw_count = word_count * 0
    word_count = tl.maximum(word_count, 1)  # visits can be due even if there are no slots

    while (next_word < word_count) | (status > _WORD_FINISHED):
        queue = zeros
        queue_bit_count = zeros
        status = tl.minimum(status, _EVENTS_PENDING)
        while (status < _QUEUE_FULL) & ((status > _WORD_FINISHED) | (next_word < word_count)):
            if status == _WORD_FINISHED:
                pulse_bits = (column_words & row_words).to(tl.int32)
                up_bits = ((column_words ^ row_words) >> 32).to(tl.int32)
                next_word = next_word + 1
                word_pointer = word_pointer + trains.pitch
                has_word = as_mask(next_word < word_count)
                column_words = tl.load(word_pointer + columns, has_word, 0)
                row_words = tl.load(word_pointer + trains.row_offset + rows, mask & has_word, 0)

            ready_bits = pulse_bits
            if HAS_OBSERVER:  # pulses that follow the next visit must wait until it is queued
                word_end_slot = trains.first_slot + 32 * next_word
                slots_after_visit = word_end_slot - visit_slot
                ready_bits &= tl.where(
                    slots_after_visit <= 0,
                    -1,
                    0x7FFFFFFF >> (tl.minimum(tl.maximum(slots_after_visit, 1), 32) - 1),
                )
            for _ in tl.static_range(PULSES_PER_ITERATION):
                lowest_bit = ready_bits & -ready_bits
                event = tl.where(
                    lowest_bit == 0,
                    0,
                    tl.where((up_bits & lowest_bit) != 0, _PULSE_UP, _PULSE_DOWN),
                )
                pulse_bits ^= lowest_bit
                ready_bits ^= lowest_bit
                queue |= event << queue_bit_count
                queue_bit_count += tl.where(lowest_bit != 0, 2, 0)
            has_pending_events = pulse_bits != 0

            if HAS_OBSERVER:
                is_visit_due = mask & (slots_after_visit >= 0) & (ready_bits == 0)
                queue |= tl.where(is_visit_due, _VISIT, 0) << queue_bit_count
                queue_bit_count += 2 * is_visit_due.to(tl.int32)
                if tl.max(is_visit_due.to(tl.int32)) > 0:
                    queued_visit_count += is_visit_due.to(tl.int32)
                    visit_slot = tl.where(is_visit_due, next_visit_slot, visit_slot)
                    # Loaded one visit ahead, to hide the latency.
                    next_visit_slot = load_visit_slots(
                        operands,
                        coordinates,
                        state,
                        queued_visit_count + 1,
                        train_ends,
                        trains,
                        TRACE,
                    )
                has_pending_events |= mask & (visit_slot <= word_end_slot)
            is_full = queue_bit_count > 32 - 2 * (PULSES_PER_ITERATION + HAS_OBSERVER)
            status = tl.max(tl.where(is_full, _QUEUE_FULL, has_pending_events.to(tl.int32)))

        event_bits |= queue
        state, visit_count, draw_count = _drain_queues(
            operands, coordinates, state, queue, visit_count, draw_count, noise_stream, TRACE
        )
    TRACE.store_state(operands, coordinates, state, event_bits != 0)
