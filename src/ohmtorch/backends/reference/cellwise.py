"""Runs a `CellwiseSpec`, one step and one pulse at a time. Tensors have the matrix's shape."""

import torch

from ohmtorch.backends.reference.context import create_matrix_context
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import CellwiseSpec


@host_step
def run_cellwise(
    spec: CellwiseSpec, tiling: Tiling, device: torch.device, operands: Operands
) -> None:
    """Implement `Backend.run_cellwise`."""
    ctx = create_matrix_context(operands, tiling, device)
    if spec.transposed:
        ctx.transposed = True
        ctx.row, ctx.column = ctx.column, ctx.row
        ctx.row_tile, ctx.column_tile = ctx.column_tile, ctx.row_tile
    step_counts = ctx.to_tensor(spec.steps(ctx)).expand(tiling.shape)
    pulse_stream = ctx.get_bulk_stream(tiling.shape, ctx.create_generator())

    for step in range(int(step_counts.max())):
        ctx.step = ctx.to_tensor(step)
        is_active = step < step_counts
        count, *values = spec.step(ctx) or (0,)
        ctx.commit_effects(is_active)
        pulse_counts = torch.where(is_active, ctx.to_tensor(count), 0)
        values = [ctx.to_tensor(value).float() for value in values]
        if spec.count_round_pulses:
            round_counts = pulse_counts
            pulse_counts = torch.zeros_like(round_counts)
            for round_index in range(int(round_counts.max())):
                round_pulses = spec.count_round_pulses(ctx, ctx.to_tensor(round_index), *values)
                pulse_counts = pulse_counts + round_pulses.where(round_index < round_counts, 0)
        for pulse in range(int(pulse_counts.max())):
            assert spec.pulse
            spec.pulse(ctx, pulse_stream, *values)
            ctx.commit_effects(pulse < pulse_counts)
