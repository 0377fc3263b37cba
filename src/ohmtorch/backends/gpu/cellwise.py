"""Runs a `CellwiseSpec`: each cell goes through its steps, with its state in registers.

Grid: (tile, program of the tile), with the last index varying fastest. A program is one warp.

Loops: a grid-stride loop over the tile's cells in row-major order; inside it the steps; inside each
step its pulses. Normally a lane handles one cell. With `IS_CHAIN` a warp handles one cell, and each
lane one step (see `chains.py`).

Memory: the traced programs address the operands themselves. A cell's state is loaded once before
its first step, and stored once after its last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ohmtorch.backends.arguments import Int64Pointer
from ohmtorch.backends.gpu import chains
from ohmtorch.backends.gpu.chains import count_lanes, gather_state, get_state_after
from ohmtorch.backends.gpu.device_functions import draw_normals, replace_step
from ohmtorch.backends.gpu.runtime import LaunchOptions, get_launcher
from ohmtorch.layout.rounding import divide_up
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.lowering import trace_cellwise
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import CellwiseSpec

_MAX_PROGRAM_COUNT = 2**13


class _CellwiseArguments(NamedTuple):
    row_edges: Int64Pointer
    column_edges: Int64Pointer
    column_tile_count: int
    programs_per_tile: int


@triton.jit
def _draw_step_noise(
    operands: tl.tuple, coordinates: tl.tuple, mask: tl.tensor, TRACE: tl.constexpr
) -> tl.tuple:
    """Return the normals of a step, and those of its pulse if it has at most one."""
    normals = ()
    for call in tl.static_range((TRACE.step_normal_count + TRACE.normal_count + 3) // 4):
        key = TRACE.get_rng_key(operands, mask)
        normals = normals + draw_normals(key, coordinates[0], coordinates[1], coordinates[4], call)
    step_noise = ()
    for index in tl.static_range(TRACE.step_normal_count):
        step_noise = step_noise + (normals[index],)
    pulse_noise = ()
    for index in tl.static_range(TRACE.normal_count):
        pulse_noise = pulse_noise + (normals[TRACE.step_normal_count + index],)
    return step_noise, pulse_noise


@triton.jit
def _count_pulses(
    operands: tl.tuple,
    coordinates: tl.tuple,
    counts: tl.tensor,
    values: tl.tuple,
    mask: tl.tensor,
    TRACE: tl.constexpr,
) -> tl.tensor:
    """Return the number of pulses that follow a step whose results are `counts` and `values`."""
    pulse_counts = tl.where(mask, tl.where(counts > 0, counts, 0.0), 0.0).to(tl.int32)
    if TRACE.has_rounds:
        round_counts = pulse_counts
        pulse_counts = tl.zeros_like(pulse_counts)
        for round_index in range(tl.max(round_counts)):
            round_pulses = TRACE.count_round_pulses(
                operands, coordinates, round_index, values, round_index < round_counts
            )
            pulse_counts += tl.where(round_index < round_counts, round_pulses, 0.0).to(tl.int32)
    return pulse_counts


@triton.jit
def _run_steps(
    operands: tl.tuple,
    cell_coordinates: tl.tuple,
    state: tl.tuple,
    step_counts: tl.tensor,
    TRACE: tl.constexpr,
) -> tl.tuple:
    """Return the state after all steps, with one cell in each lane."""
    # Without an inner loop, unrolling overlaps the parts of the steps that do not use the state.
    for step in tl.range(tl.max(step_counts), loop_unroll_factor=1 if TRACE.pulse_mode else 4):
        coordinates = replace_step(cell_coordinates, step)
        is_active = step < step_counts
        step_noise, pulse_noise = _draw_step_noise(operands, coordinates, is_active, TRACE)
        state, counts, values = TRACE.step(operands, coordinates, step_noise, state, is_active)
        pulse_counts = _count_pulses(operands, coordinates, counts, values, is_active, TRACE)
        if TRACE.pulse_mode == 1:
            state = TRACE.pulse(
                operands, coordinates, 0, values, pulse_noise, state, pulse_counts > 0
            )
        elif TRACE.pulse_mode > 1:
            for pulse in range(tl.max(pulse_counts)):
                state = TRACE.pulse(
                    operands, coordinates, pulse, values, (), state, pulse < pulse_counts
                )
    return state


@triton.jit
def _run_steps_as_chain(
    operands: tl.tuple,
    cell_coordinates: tl.tuple,
    state: tl.tuple,
    step_counts: tl.tensor,
    TRACE: tl.constexpr,
) -> tl.tuple:
    """Return the state after all steps. Runs 32 steps, one in each lane, and then their pulses."""
    lane = tl.zeros_like(step_counts) + tl.arange(0, 32)[None, :]
    for first_step in range(0, tl.max(step_counts), 32):
        is_active = first_step + lane < step_counts
        lane_states = state
        clamped_steps = tl.maximum(tl.minimum(first_step + lane, step_counts - 1), 0)
        coordinates = replace_step(cell_coordinates, clamped_steps)
        step_noise, pulse_noise = _draw_step_noise(operands, coordinates, is_active, TRACE)
        active_count = count_lanes(is_active)
        # After iteration k, the first k lanes hold their final state.
        for _ in range(1, tl.max(active_count)):
            previous_states = get_state_after(state, lane_states, lane, TRACE.changed_by_step)
            lane_states = TRACE.advance_state(
                operands, coordinates, step_noise, previous_states, is_active
            )
        previous_states = get_state_after(state, lane_states, lane, TRACE.changed_by_step)
        lane_states, counts, values = TRACE.step(
            operands, coordinates, step_noise, previous_states, is_active
        )
        state = get_state_after(state, lane_states, active_count, TRACE.changed_by_step)

        if TRACE.pulse_mode:
            pulse_counts = _count_pulses(operands, coordinates, counts, values, is_active, TRACE)
            applied_counts = tl.zeros_like(lane)
            for _ in range(tl.max(tl.sum(pulse_counts, 1))):
                pending_lanes = tl.where(applied_counts < pulse_counts, lane, 31)
                next_lane = tl.min(pending_lanes, 1, keep_dims=True) + 0 * lane
                is_pulsed = (lane == next_lane) & (applied_counts < pulse_counts)
                lane_states = TRACE.pulse(
                    operands, coordinates, applied_counts, values, pulse_noise, state, is_pulsed
                )
                state = gather_state(lane_states, next_lane, TRACE.changed_by_pulse)
                applied_counts += is_pulsed.to(tl.int32)
    return state


@triton.jit
def _cellwise_kernel(
    operands: tl.tuple,
    arguments: _CellwiseArguments,
    TRACE: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
    IS_CHAIN: tl.constexpr,
) -> None:
    """For each step of each cell: state, n = step(state), and then n times state = pulse(state)."""
    tile = tl.program_id(0) // arguments.programs_per_tile
    block = tl.program_id(0) % arguments.programs_per_tile
    row_tile = tile // arguments.column_tile_count
    column_tile = tile % arguments.column_tile_count
    first_row = tl.load(arguments.row_edges + row_tile)
    first_column = tl.load(arguments.column_edges + column_tile)
    column_count = (tl.load(arguments.column_edges + column_tile + 1) - first_column).to(tl.int32)
    row_count = (tl.load(arguments.row_edges + row_tile + 1) - first_row).to(tl.int32)
    cell_count = row_count * column_count

    for first_cell in range(
        block * BLOCK_CELLS, cell_count, arguments.programs_per_tile * BLOCK_CELLS
    ):
        cells = first_cell + tl.arange(0, BLOCK_CELLS)
        if IS_CHAIN:
            cells = cells[:, None] + tl.zeros([BLOCK_CELLS, 32], tl.int32)
        mask = cells < cell_count
        cells = tl.minimum(cells, cell_count - 1)
        rows = first_row + cells // column_count
        columns = first_column + cells % column_count
        coordinates = (rows, columns, row_tile, column_tile, 0)
        step_counts = tl.where(mask, TRACE.count_steps(operands, coordinates, mask), 0.0).to(
            tl.int32
        )
        if tl.max(step_counts) > 0:
            state = TRACE.load_state(operands, coordinates, mask)
            if IS_CHAIN:
                state = _run_steps_as_chain(operands, coordinates, state, step_counts, TRACE)
            else:
                state = _run_steps(operands, coordinates, state, step_counts, TRACE)
            TRACE.store_state(operands, coordinates, state, step_counts > 0)


def run_cellwise(
    spec: CellwiseSpec, tiling: Tiling, device: torch.device, operands: Operands
) -> None:
    """Implement `Backend.run_cellwise`."""
    launcher = get_launcher(
        spec, device, operands, lambda: trace_cellwise(spec, operands, carried=True)
    )
    rows = tiling.rows
    columns = tiling.columns
    is_chain = spec.chain and rows.size * columns.size <= chains.MAX_CHAIN_CELL_COUNT
    block_cells = chains.CELLS_PER_PROGRAM if is_chain else 32
    programs_per_tile = min(
        divide_up(rows.max_tile_size * columns.max_tile_size, block_cells),
        divide_up(_MAX_PROGRAM_COUNT, tiling.tile_count),
    )
    arguments = _CellwiseArguments(
        row_edges=rows.get_edges(device).data_ptr(),
        column_edges=columns.get_edges(device).data_ptr(),
        column_tile_count=columns.tile_count,
        programs_per_tile=programs_per_tile,
    )
    launcher.launch(
        _cellwise_kernel,
        tiling.tile_count * programs_per_tile,
        LaunchOptions(warp_count=1),
        (launcher.bind_operands(operands), arguments),
        block_cells,
        is_chain,
    )
