"""TTv2, with and without choppers."""

import math

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.algorithms.base import Algorithm
from ohmtorch.algorithms.buffered import PulseTransferCompound
from ohmtorch.algorithms.samples import (
    Rate,
    SampleAbsMax,
    Samples,
    compute_sample_abs_max,
    get_learning_rate,
)
from ohmtorch.algorithms.transfer.auto_scale import RunningAbsMax
from ohmtorch.algorithms.transfer.choppers import Chopper
from ohmtorch.algorithms.transfer.engine import Transfer
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.algorithms.transfer.visit import TransferVisit
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.config.base import NonNegative, Probability
from ohmtorch.config.dependencies import declare_dependencies, require_flag, require_magnitude
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import Cell, ElementContext
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Quantity


class ChoppedTransferCompound(PulseTransferCompound):
    """Chopped TTv2, which tolerates an offset in the fast array's reference.

    A chopper is a sign that flips from time to time. Each line that is read has one, c, and each
    line that crosses it has one, o. Gradients reach the fast array A multiplied by c·o. Each
    read y of A is multiplied by the same signs, so that a constant offset in y averages out:

        H ← H + λ·c·o·y,  λ = η_T/(`buffer_granularity`·g_A)

    H is a digital buffer, η_T the transfer rate, and g_A the granularity of A. Where |H| ≥ 1,
    a pulse goes to the slow array C. Without choppers this is TTv2.

    It needs exactly two devices, `n_reads_per_transfer=1` and `random_selection=False`. A negative
    `transfer_every` sets the period so that a sweep over all lines takes that many samples per
    state of the fast device.

    Rasch et al., Nat. Commun. 15:7133, 2024.

    Attributes:
        in_chop_prob: The probability that c flips after a read of its line; 0 disables these
            choppers. Unit: probability. Default: 0.1.
        in_chop_random: If False, c flips at regular intervals of `sweeps_per_flip` reads. Unit:
            none. Default: True.
        out_chop_prob: The probability that o flips after a sweep over all lines. Unit:
            probability. Default: 0.0.
        buffer_granularity: Divides λ. A value that is not positive counts as 1. Unit: none.
            Default: 1.0.
        auto_granularity: If positive, λ is multiplied by the tile's line count times
            `abs(transfer_every) / auto_granularity`, so that learning speed is independent of
            both. Unit: the same as transfer_every. Default: 0.0.
        auto_scale: Whether the fast array's rate is divided by running averages of the largest
            input and error, so that a typical sample's largest update is `fast_lr` times a full
            train. Unit: none. Default: False.
        auto_momentum: The momentum of these averages, per batch. Unit: none. Default: 0.99.
        correct_gradient_magnitudes: Whether λ is multiplied by g_A/(g_C·η_A), with g_C the
            granularity of C and η_A the rate of A. That makes η_T the effective learning rate.
            Unit: none. Default: False.
        no_buffer: Whether H is cleared before each read. Unit: none. Default: False.
        momentum: The fraction of H that remains after a pulse. Unit: none. Default: 0.0.
        units_in_mbatch: Whether periods count batches instead of samples. Unit: none.
            Default: False.
        scale_fast_lr: Whether `fast_lr` is multiplied by the optimizer's learning rate. Unit:
            none. Default: False.

    Example:
        >>> devices = [ohmtorch.SoftBoundsReferenceDevice()] * 2
        >>> cell = ohmtorch.ChoppedTransferCompound(unit_cell_devices=devices, in_chop_prob=0.25)
        >>> config = ohmtorch.RPUConfig(cell)
        >>> cell.sweeps_per_flip
        4
    """

    in_chop_prob: Probability = 0.1
    in_chop_random: bool = True
    out_chop_prob: Probability = 0.0
    buffer_granularity: float = 1.0
    auto_granularity: NonNegative = 0.0
    auto_scale: bool = False
    auto_momentum: Probability = 0.99
    correct_gradient_magnitudes: bool = False
    no_buffer: bool = False
    momentum: float = 0.0
    units_in_mbatch: bool = False
    scale_fast_lr: bool = False

    field_dependencies = declare_dependencies(
        require_magnitude("in_chop_random", "in_chop_prob"),
        require_flag("auto_momentum", "auto_scale"),
        require_flag("momentum forget_buffer buffer_cap", "no_buffer", False),
    )

    def transfer(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity:
        self.add_to_buffer(state, self.compute_buffer_gain(visit) * visit.sign * read)
        return self.emit_pulses(state, threshold=1)

    def add_to_buffer(self, state: Cell, change: Quantity) -> None:
        """Add to `state.buffer`, or replace it under `no_buffer`.

        Args:
            state: The cell's digital values.
            change: The value to add.
        """
        state.buffer = change if self.no_buffer else state.buffer + change

    def compute_buffer_gain(self, visit: TransferVisit) -> Quantity:
        """Compute the factor from a read to the change of the buffer.

        Args:
            visit: The description of this transfer.

        Returns:
            The gain λ that the class docstring defines.
        """
        buffer_granularity = self.buffer_granularity if self.buffer_granularity > 0 else 1.0
        gain = visit.rate / (buffer_granularity * visit.fast_granularity)
        if self.auto_granularity:
            gain = gain * visit.lines * (abs(self.transfer_every) / self.auto_granularity)
        if self.correct_gradient_magnitudes:
            gain = gain * visit.fast_granularity / (visit.slow_granularity * visit.fast_rate)
        return gain

    @property
    def sweeps_per_flip(self) -> int:
        """The period of regular chopping: `ceil(1 / in_chop_prob)` sweeps, and at least 2."""
        return max(2, math.ceil(1 / self.in_chop_prob - 1e-6))

    def compute_period(
        self, stage_index: int, line_count: int, line_length: int, batch_size: int
    ) -> int:
        if self.transfer_every >= 0 or self.transfer_every_vec:
            return super().compute_period(stage_index, line_count, line_length, batch_size)
        fast_device = self.unit_cell_devices[0]
        state_count = (fast_device.w_max - fast_device.w_min) / fast_device.granularity()
        return max(1, math.floor(-self.transfer_every * state_count / line_count + 0.5))

    def build(self, update: UpdateParameters, tiling: Tiling, has_bias_column: bool) -> Algorithm:
        self._require_pulses(update)
        return ChoppedTransfer(self, update, tiling, has_bias_column)

    def check(self) -> None:
        super().check()
        count = len(self.unit_cell_devices)
        self.require(count == 2, f"unit_cell_devices should have 2 devices, not {count}")
        self.require(not self.random_selection, "random_selection cannot be combined with choppers")
        self.require(self.n_reads_per_transfer == 1, "n_reads_per_transfer should be 1")
        self.require(self.fast_lr or not self.auto_scale, "auto_scale needs a positive fast_lr")

    def _check_period_sign(self) -> None:
        self.require(
            self.transfer_every >= 0 or not self.units_in_mbatch,
            "a negative transfer_every gives a period in samples; turn units_in_mbatch off",
        )


class ChoppedTransfer(Transfer):
    """Adds choppers and `auto_scale` to a transfer engine with a single stage."""

    settings: ChoppedTransferCompound

    def __init__(
        self,
        settings: ChoppedTransferCompound,
        update: UpdateParameters,
        tiling: Tiling,
        has_bias_column: bool,
    ) -> None:
        super().__init__(settings, update, tiling, has_bias_column)
        (stage,) = self.stages
        self.schedule = stage.schedule
        self.cross_lines = Lines(tiling, are_columns=not self.lines.are_columns)
        self.running_abs_max = None
        if settings.auto_scale:
            self.running_abs_max = RunningAbsMax(tiling, settings.auto_momentum)
        load_line_sign = None
        load_cross_sign = None
        if settings.in_chop_prob and stage.is_enabled:
            self.line_chopper = Chopper(
                "in_chopper", self.lines, self.schedule.count_visits, self._should_flip_line
            )
            load_line_sign = self._load_line_sign
        if settings.out_chop_prob and stage.is_enabled:
            self.cross_chopper = Chopper(
                "out_chopper", self.cross_lines, self._count_sweeps, self._should_flip_cross_line
            )
            load_cross_sign = self._load_cross_sign
        self.writer.load_column_sign = load_line_sign if self.lines.are_columns else load_cross_sign
        self.writer.load_row_sign = load_cross_sign if self.lines.are_columns else load_line_sign
        self.choppers = [chopper for chopper in (self.line_chopper, self.cross_chopper) if chopper]

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        tensors = super().draw_state(seed)
        for chopper in self.choppers:
            tensors |= chopper.draw_state()
        if self.running_abs_max:
            tensors |= self.running_abs_max.draw_state()
        return tensors

    def prepare_segment(
        self, operands: Operands, gradient: Samples | Tensor, sample_count: int, batch_size: int
    ) -> Operands:
        operands = super().prepare_segment(operands, gradient, sample_count, batch_size)
        max_visits = self.schedule.compute_max_visits(sample_count, batch_size)
        for chopper in self.choppers:
            operands = chopper.advance(operands, max_visits)
        if not self.running_abs_max:
            return operands
        if isinstance(gradient, Samples):
            abs_max = compute_sample_abs_max(operands, gradient, self.tiling)
        else:
            abs_max = self._estimate_abs_max(gradient, get_learning_rate(operands), sample_count)
        return self.running_abs_max.advance(operands, abs_max, batch_size)

    @host_step
    def _estimate_abs_max(self, change: Tensor, rate: Rate, sample_count: int) -> SampleAbsMax:
        """Treat a digital step as samples with max|x| = 1 and max|d| = max|change| / rate."""
        tile_abs_max = self.tiling.rows.amax(self.tiling.columns.amax(change.abs(), 1), 0)
        tile_abs_max /= rate
        tile_abs_max = tile_abs_max.nan_to_num(nan=0, posinf=0)
        d_abs_max = tile_abs_max[..., None].expand(-1, -1, sample_count).contiguous()
        return SampleAbsMax(x_abs_max=torch.ones_like(d_abs_max), d_abs_max=d_abs_max)

    # Kernel functions

    def program_cell(self, ctx: ElementContext, weight: Quantity) -> None:
        for chopper in self.choppers:
            chopper.clear_state(ctx)
        if self.running_abs_max:
            self.running_abs_max.clear_state(ctx)
        super().program_cell(ctx, weight)

    def compute_contribution(self, ctx: ElementContext, array_index: int) -> Quantity:
        contribution = super().compute_contribution(ctx, array_index)
        # The kernel of `set_weights`, which has a "target", resets all signs to +1.
        if array_index == 0 and not ctx.has("target"):
            for chopper in self.choppers:
                contribution = contribution * chopper.load_sign(ctx)
        return contribution

    def load_fast_rate(self, ctx: ElementContext) -> Quantity:
        rate = super().load_fast_rate(ctx)
        if not self.running_abs_max:
            return rate
        train_length = float(self.writer.update.desired_bl)
        full_train_change = train_length * self.fast_array.load_granularity(ctx)
        return rate * full_train_change / self.running_abs_max.load_product(ctx)

    def _should_flip_line(self, ctx: ElementContext) -> Quantity:
        if self.settings.in_chop_random:
            return self.lines.get_stream(ctx).uniform() < self.settings.in_chop_prob
        return (self.schedule.count_total_sweeps(ctx) + 1) % self.settings.sweeps_per_flip == 0

    def _should_flip_cross_line(self, ctx: ElementContext) -> Quantity:
        return self.cross_lines.get_stream(ctx).uniform() < self.settings.out_chop_prob

    def _count_sweeps(self, ctx: ElementContext) -> Quantity:
        return self.schedule.count_sweeps_before(ctx, ctx.load("sample_count"))

    def _load_line_sign(self, ctx: ElementContext) -> Quantity:
        """Return the sign of the line chopper at sample `ctx.step`."""
        assert self.line_chopper
        visit_count = self.schedule.count_visits_before(ctx, ctx.step)
        return self.line_chopper.load_sign_after(ctx, visit_count)

    def _load_cross_sign(self, ctx: ElementContext) -> Quantity:
        """Return the sign of the cross chopper at sample `ctx.step`."""
        assert self.cross_chopper
        sweep_count = self.schedule.count_sweeps_before(ctx, ctx.step)
        return self.cross_chopper.load_sign_after(ctx, sweep_count)
