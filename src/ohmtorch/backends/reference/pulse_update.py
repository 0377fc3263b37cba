"""Pulsed updates, one sample and one time slot at a time. Tensors have the matrix's shape."""

import torch
from torch import Tensor

from ohmtorch.backends.reference.context import TensorContext, create_matrix_context
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import LineObserver, PulseUpdateSpec


@host_step
def apply_pulses(
    spec: PulseUpdateSpec,
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    max_train_length: int,
    operands: Operands,
) -> None:
    """Implement `Backend.apply_pulses`."""
    row_count, column_count = tiling.shape
    device = x.data.device
    ctx = create_matrix_context(operands, tiling, device)
    generator = ctx.create_generator()
    pulse_stream = ctx.get_bulk_stream(tiling.shape, generator)
    visit_counts = torch.zeros(tiling.shape, dtype=torch.long, device=device)

    def compute_finite_abs_max(values: Tensor) -> Tensor:
        """Return, for each cell, the largest finite magnitude in its tile."""
        magnitudes = values.abs().nan_to_num(0, 0)
        return tiling.rows.amax(tiling.columns.amax(magnitudes, 1), 0)[ctx.tile]

    def draw_uniforms(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=device)

    for sample in range(x.vector_count):
        ctx.step = ctx.to_tensor(sample)
        x_by_group = [
            x.to_matrix(slice(0, column_count), group, sample, sample + 1)
            for group in range(tiling.groups)
        ]
        raw_x = torch.cat(x_by_group).repeat_interleave(row_count // tiling.groups, 0)
        raw_d = d.to_matrix(slice(0, row_count), 0, sample, sample + 1).T.expand(-1, column_count)
        x_values = spec.scale_x(ctx, raw_x)
        d_values = spec.scale_d(ctx, raw_d)
        spec.propagate_nan(ctx)
        ctx.commit_effects(~(x_values.isfinite() & d_values.isfinite()))

        train_length, x_gain, d_gain = spec.plan_train(
            ctx, compute_finite_abs_max(x_values), compute_finite_abs_max(d_values)
        )
        x_probability = spec.compute_x_probability(ctx, x_values, x_gain)
        d_probability = spec.compute_d_probability(ctx, d_values, d_gain)
        for slot in range(int(ctx.to_tensor(train_length).max())):
            # Each line of each tile has one draw, which all of its cells share.
            column_uniforms = tiling.rows.expand_tiles(
                draw_uniforms(tiling.rows.tile_count, column_count), 0
            )
            row_uniforms = tiling.columns.expand_tiles(
                draw_uniforms(row_count, tiling.columns.tile_count), 1
            )
            column_fires = column_uniforms < x_probability.abs()
            row_fires = row_uniforms < d_probability.abs()
            is_pulsed = column_fires & row_fires & (slot < train_length)
            if is_pulsed.any():
                spec.pulse(ctx, pulse_stream, (x_probability < 0) != (d_probability < 0))
                ctx.commit_effects(is_pulsed)
        if spec.observer:
            _run_visits(spec.observer, ctx, visit_counts, sample)


def _run_visits(
    observer: LineObserver, ctx: TensorContext, visit_counts: Tensor, sample: int
) -> None:
    """Run all visits that are due after `sample`, and increment `visit_counts` in place."""
    ctx.step = visit_counts
    while (is_due := observer.get_due_sample(ctx) <= sample).any():
        observer.observe(ctx, ctx.get_stream(ctx.row, ctx.column, visit_counts))
        ctx.commit_effects(is_due)
        visit_counts += is_due
