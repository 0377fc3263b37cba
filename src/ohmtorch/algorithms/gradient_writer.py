"""Writes a gradient to devices as pulses, from samples or from an optimizer's digital step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.operands import SampleCount
from ohmtorch.algorithms.samples import (
    Samples,
    advance_rng_to_sample,
    compute_sample_abs_max,
    load_learning_rate,
    load_scaled_error,
    load_scaled_input,
    scale_error,
    scale_input,
)
from ohmtorch.algorithms.update import PulseType, UpdateParameters
from ohmtorch.backends import get_backend
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, floor, is_finite, minimum, where
from ohmtorch.tracing.random import RandomStream, compute_rng_offset
from ohmtorch.tracing.specs import CellwiseSpec, LineObserver, PulseUpdateSpec


@operand_group
class _DigitalStep(NamedTuple):
    #: The change of each stored weight; (rows, columns).
    weight_change: Tensor
    #: The limit on the pulses of one cell.
    max_pulse_count: float


@operand_group
class _MaxPulseRate(NamedTuple):
    #: Receives each tile's largest ratio of rate to granularity; (row tiles, column tiles).
    max_pulse_rate: Tensor


@operand_group
class _VisitCounts(NamedTuple):
    #: How often the observer has visited each cell in this call; (rows, columns).
    visit_counts: Tensor


@host_step
def _allocate_counters(matrix: Tensor) -> Tensor:
    return torch.zeros_like(matrix, dtype=torch.int32)


@dataclass
class GradientWriter:
    """The pulsed update, parameterized by the kernel functions of an algorithm."""

    #: Selects the random stream.
    name: str
    tiling: Tiling
    update: UpdateParameters
    #: Applies one pulse, upward where the last argument is true.
    apply_pulse: Callable[[ElementContext, RandomStream, Quantity], None]
    propagate_nan: Callable[[ElementContext], None]
    load_granularity: Callable[[ElementContext], Quantity]
    load_rate: Callable[[ElementContext], Quantity] = load_learning_rate
    #: Factors of -1, 0 or 1 on a column and on a row, for sample `ctx.step`.
    load_column_sign: Callable[[ElementContext], Quantity] | None = None
    load_row_sign: Callable[[ElementContext], Quantity] | None = None
    #: Records lines between the samples, for a transfer algorithm.
    observer: LineObserver | None = None
    #: Replaces the pulses under `PulseType.NONE_WITH_DEVICE`.
    apply_exact_change: Callable[[ElementContext, RandomStream, Quantity], None] | None = None

    def write_samples(self, operands: Operands, samples: Samples) -> None:
        """Apply the samples in order. `operands` includes the learning rate and the scales."""
        if self.update.can_extend_trains and not self._is_exact:
            self._write_extended_trains(operands, samples)
        else:
            self._write_trains(operands, samples, self.update.desired_bl)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        """Apply `abs(change) / granularity` pulses to each cell, rounded stochastically.

        A cell receives at most `desired_bl` pulses per sample.
        """
        max_pulse_count = float(sample_count * self.update.desired_bl)
        self._digital_step_kernel(operands.extend(_DigitalStep(change, max_pulse_count)))

    @property
    def _is_exact(self) -> bool:
        return self.update.pulse_type is PulseType.NONE_WITH_DEVICE

    @host_step
    def _write_extended_trains(self, operands: Operands, samples: Samples) -> None:
        """The train length depends on run-time values, so this synchronizes with the device."""
        max_pulse_rate = operands[EFFECTIVE_WEIGHT].new_zeros(self.tiling.grid)
        sample_count = SampleCount(samples.x.vector_count)
        self._pulse_rate_kernel(operands.extend(_MaxPulseRate(max_pulse_rate), sample_count))
        max_train_length = self.update.compute_max_train_length(float(max_pulse_rate.max()))
        self._write_trains(operands, samples, max_train_length)

    def _write_trains(self, operands: Operands, samples: Samples, max_train_length: int) -> None:
        if not self.update.is_stochastic:
            self._write_pulse_counts(operands, samples)
            return
        operands = operands.advance_rng(self._rng_offset)
        get_backend(operands[EFFECTIVE_WEIGHT]).apply_pulses(
            self._pulse_update_spec, self.tiling, samples.x, samples.d, max_train_length, operands
        )

    def _write_pulse_counts(self, operands: Operands, samples: Samples) -> None:
        """For pulse types without trains: each cell computes its pulse count for each sample."""
        operands = operands.extend(compute_sample_abs_max(operands, samples, self.tiling))
        if self.observer:
            visit_counts = _allocate_counters(operands[EFFECTIVE_WEIGHT])
            operands = operands.extend(_VisitCounts(visit_counts))
        for start, stop in samples.x.split_into_chunks(self.tiling):
            matrices = samples.gather_matrices(start, stop, self.tiling)
            self._pulse_count_kernel(advance_rng_to_sample(operands, start).extend(matrices))

    @functools.cached_property
    def _rng_offset(self) -> int:
        return compute_rng_offset(self.name)

    @functools.cached_property
    def _pulse_update_spec(self) -> PulseUpdateSpec:
        return PulseUpdateSpec(
            scale_input,
            scale_error,
            self._plan_train,
            self._compute_column_probability,
            self._compute_row_probability,
            self.apply_pulse,
            self.propagate_nan,
            self.observer,
        )

    @functools.cached_property
    def _pulse_rate_kernel(self) -> CellwiseKernel:
        def update_maximum(ctx: ElementContext) -> None:
            tile = ctx.get_cell({"maximum": ("max_pulse_rate", None)})
            pulse_rate = self.load_rate(ctx) / self.load_granularity(ctx)
            tile.maximum = where(pulse_rate > tile.maximum, pulse_rate, tile.maximum)

        spec = CellwiseSpec(update_maximum, steps=lambda ctx: ctx.load("sample_count"))
        return CellwiseKernel("demand", self.tiling.per_tile, spec)

    @functools.cached_property
    def _pulse_count_kernel(self) -> CellwiseKernel:
        def count_steps(ctx: ElementContext) -> Quantity:
            # The observer needs one more step for the visits that follow the last sample.
            return ctx.load("matrix_sample_count") + (1 if self.observer else 0)

        spec = CellwiseSpec(self._count_sample_pulses, self._apply_change, steps=count_steps)
        return CellwiseKernel(self.name, self.tiling, spec)

    @functools.cached_property
    def _digital_step_kernel(self) -> CellwiseKernel:
        spec = CellwiseSpec(self._count_step_pulses, self._apply_change)
        return CellwiseKernel(self.name + " step", self.tiling, spec)

    # Kernel functions

    def _plan_train(
        self, ctx: ElementContext, x_abs_max: Quantity, d_abs_max: Quantity
    ) -> tuple[Quantity, Quantity, Quantity]:
        rate = self.load_rate(ctx)
        return self.update.plan_train(rate, self.load_granularity(ctx), x_abs_max, d_abs_max)

    def _compute_column_probability(
        self, ctx: ElementContext, x: Quantity, gain: Quantity
    ) -> Quantity:
        draw = ctx.get_stream(ctx.step, ctx.column, ctx.row_tile)
        probability = self.update.compute_probability(x, gain, True, draw)
        return probability * self.load_column_sign(ctx) if self.load_column_sign else probability

    def _compute_row_probability(
        self, ctx: ElementContext, d: Quantity, gain: Quantity
    ) -> Quantity:
        draw = ctx.get_stream(ctx.step, ctx.row, ctx.column_tile)
        probability = self.update.compute_probability(d, gain, False, draw)
        return probability * self.load_row_sign(ctx) if self.load_row_sign else probability

    def _count_sample_pulses(self, ctx: ElementContext) -> tuple[Quantity, Quantity]:
        """Return the pulse count of sample `ctx.step`, and the argument of `_apply_change`."""
        first_sample = ctx.load("first_sample")
        sample_count = ctx.load("matrix_sample_count")
        if self.observer:
            self._observe_if_due(ctx, self.observer, first_sample + ctx.step)
        sample_index = minimum(ctx.step, sample_count - 1)
        x = load_scaled_input(ctx, sample_index)
        d = load_scaled_error(ctx, sample_index)
        is_sample = ctx.step < sample_count
        with ctx.at_step(first_sample + sample_index):
            if self._is_exact:
                pulse_count = x * d != 0.0
                change = -self.load_rate(ctx) * d * x
            else:
                x_abs_max = ctx.load("x_abs_max", *ctx.tile, ctx.step)
                d_abs_max = ctx.load("d_abs_max", *ctx.tile, ctx.step)
                length, x_gain, d_gain = self._plan_train(ctx, x_abs_max, d_abs_max)
                column_probability = self._compute_column_probability(ctx, x, x_gain)
                row_probability = self._compute_row_probability(ctx, d, d_gain)
                pulse_count = self.update.count_pulses(length, column_probability, row_probability)
                change = -column_probability * row_probability
        # A sample that is not finite takes one pulse, which propagates NaN.
        are_finite = is_finite(x) & is_finite(d)
        pulse_count = where(is_sample, where(are_finite, pulse_count, 1.0), 0.0)
        return pulse_count, where(are_finite, change, x * d)

    def _observe_if_due(
        self, ctx: ElementContext, observer: LineObserver, sample_index: Quantity
    ) -> None:
        """Make the cell's next visit, if that is due before sample `sample_index`."""
        cell = ctx.get_cell({"visit_count": ("visit_counts", None)})
        with (
            ctx.at_step(cell.visit_count),
            ctx.only_if(observer.get_due_sample(ctx) < sample_index),
        ):
            observer.observe(ctx, ctx.get_element_stream())
            cell.visit_count = cell.visit_count + 1

    def _count_step_pulses(self, ctx: ElementContext) -> tuple[Quantity, Quantity]:
        """Return the pulse count of a digital step, and the argument of `_apply_change`."""
        change = ctx.load("weight_change", ctx.row, ctx.column)
        if self.load_rate is not load_learning_rate:
            rate_ratio = self.load_rate(ctx) / load_learning_rate(ctx)
            change = change * where(change != 0.0, rate_ratio, 0.0)
        if self.load_column_sign:
            change = change * self.load_column_sign(ctx)
        if self.load_row_sign:
            change = change * self.load_row_sign(ctx)
        if self._is_exact:
            return change != 0.0, change
        mean_pulse_count = abs(change) / self.load_granularity(ctx)
        pulse_count = floor(mean_pulse_count + ctx.get_element_stream().uniform())
        pulse_count = minimum(pulse_count, ctx.load("max_pulse_count"))
        return where(is_finite(change), pulse_count, 1.0), change

    def _apply_change(self, ctx: ElementContext, draw: RandomStream, change: Quantity) -> None:
        """Apply one pulse in the direction of `change`, or `change` itself in an exact update."""
        if self._is_exact:
            assert self.apply_exact_change
            self.apply_exact_change(ctx, draw, change)
        else:
            self.apply_pulse(ctx, draw, change > 0.0)
        with ctx.only_if(~is_finite(change)):
            self.propagate_nan(ctx)
