"""A differential pair of devices that can only be pulsed upward."""

import functools
import warnings
from typing import Annotated, NamedTuple

from annotated_types import Ge
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, PulsedArray, StateTensor
from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.compound import UnitCell
from ohmtorch.algorithms.gradient_writer import GradientWriter
from ohmtorch.algorithms.multi_array import MultiArrayAlgorithm
from ohmtorch.algorithms.samples import Samples, advance_rng_to_sample
from ohmtorch.algorithms.transfer.line_reader import LineReader
from ohmtorch.algorithms.transfer.line_writer import LineWriter, PulseRequest
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.algorithms.transfer.schedule import ALL_LINES, Schedule
from ohmtorch.algorithms.update import UpdateParameters, require_pulse_trains
from ohmtorch.config.base import Probability
from ohmtorch.config.dependencies import Dependency, declare_dependencies, require_magnitude
from ohmtorch.errors import OhmtorchWarning
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.readout.parameters import IOParameters, NoiseManagementType
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, maximum, minimum, where
from ohmtorch.tracing.random import RandomStream
from ohmtorch.tracing.specs import CellwiseSpec

#: A device's bounds are assumed to stay within this many standard deviations of their means.
_MAX_BOUND_DEVIATIONS = 6


class OneSidedUnitCell(UnitCell):
    """A pair of devices that only receive upward pulses, as phase-change memory does.

    The weight is G⁺ − G⁻, where G⁻ is device 0 and G⁺ is device 1. An upward pulse on the weight
    raises G⁺, and a downward pulse raises G⁻, so both eventually saturate. A refresh reads both,
    and where both are high, resets them and writes their difference back.

    Both devices use the settings of `unit_cell_devices[0]`.

    Nandakumar et al., Front. Neurosci. 14:406, 2020.

    Attributes:
        refresh_every: The period of the refreshes; 0 disables them. Unit: batches or samples.
            Default: 0.
        units_in_mbatch: Whether `refresh_every` counts batches instead of samples. Unit: none.
            Default: True.
        refresh_upper_thres: A cell is refreshed only if its larger device exceeds this value.
            Unit: fraction of w_max. Default: 0.75.
        refresh_lower_thres: A cell is refreshed only if its smaller device exceeds this value.
            Unit: fraction of w_max. Default: 0.25.
        refresh_forward: How a refresh reads the devices. Unit: none. Default: IOParameters().
        refresh_update: How a refresh writes the difference back. Unit: none.
            Default: UpdateParameters().
        copy_inverted: Whether the up and down parameters of G⁺ are swapped, and its bounds
            mirrored. Unit: none. Default: False.

    Example:
        >>> device = ohmtorch.ConstantStepDevice(w_min=0.0)
        >>> cell = ohmtorch.OneSidedUnitCell(unit_cell_devices=[device], refresh_every=10)
        >>> ohmtorch.RPUConfig(cell).device.has_equal_devices
        True
    """

    refresh_every: Annotated[int, Ge(0)] = 0
    units_in_mbatch: bool = True
    refresh_upper_thres: Probability = 0.75
    refresh_lower_thres: Probability = 0.25
    refresh_forward: IOParameters = IOParameters()
    refresh_update: UpdateParameters = UpdateParameters()
    copy_inverted: bool = False

    field_dependencies = declare_dependencies(
        require_magnitude("refresh_* units_in_mbatch", "refresh_every"),
        require_pulse_trains("refresh_update.desired_bl", "refresh_update."),
        Dependency(
            "unit_cell_devices unit_cell_devices.[1-9]*",
            "",
            lambda cell: cell.has_equal_devices,
            "both devices of the pair follow the first entry, so list one device or equal ones",
            replaces_value=True,
        ),
    )

    @property
    def has_equal_devices(self) -> bool:
        """Whether all entries of `unit_cell_devices` equal the first."""
        return all(device == self.unit_cell_devices[0] for device in self.unit_cell_devices)

    def build(
        self, update: UpdateParameters, tiling: Tiling, has_bias_column: bool
    ) -> "OneSidedSGD":
        self._require_pulses(update)
        if not self.has_equal_devices:
            message = "OneSidedUnitCell uses only the first of its unit_cell_devices"
            warnings.warn(message, OhmtorchWarning, stacklevel=2)
        return OneSidedSGD(self, update, tiling, has_bias_column)

    def check(self) -> None:
        super().check()
        if self.refresh_every:
            write_noise_std = getattr(self.unit_cell_devices[0], "write_noise_std", 0)
            self.require(
                not write_noise_std, "refresh_every cannot be combined with write_noise_std"
            )
            self.require(
                self.refresh_forward.noise_management is not NoiseManagementType.AVERAGE_ABS_MAX,
                "refresh_forward.noise_management cannot be AVERAGE_ABS_MAX",
            )


@operand_group
class _RefreshTargets(NamedTuple):
    #: What a refresh writes to each device after the reset; (2, rows, columns), negative first.
    refresh_targets: Tensor


class OneSidedSGD(MultiArrayAlgorithm):
    """Pulsed SGD on a `OneSidedUnitCell`. Array 0 is the negative one."""

    def __init__(
        self,
        settings: OneSidedUnitCell,
        update: UpdateParameters,
        tiling: Tiling,
        has_bias_column: bool,
    ) -> None:
        device = settings.unit_cell_devices[0]
        super().__init__([device, device], [-1.0, 1.0], tiling, has_bias_column)
        self.arrays[1].is_inverted = settings.copy_inverted
        self.settings = settings
        self.w_max = device.w_max
        self.columns = Lines(tiling, are_columns=True)
        self.writer = GradientWriter(
            name="pair",
            tiling=tiling,
            update=update,
            apply_pulse=self.apply_pulse,
            propagate_nan=self.propagate_nan,
            load_granularity=self.load_granularity,
        )
        self.schedule = Schedule(
            prefix="refresh_",
            lines=self.columns,
            compute_period=self._compute_period,
            lines_per_event=ALL_LINES,
            counts_batches=settings.units_in_mbatch,
        )
        bound_variation = _MAX_BOUND_DEVIATIONS * max(device.w_max_dtod, device.w_min_dtod)
        self.refresh_reader = LineReader(
            prefix="refresh_",
            io=settings.refresh_forward,
            lines=self.columns,
            load_vector_index=self.schedule.load_read_offset,
            max_weight=max(device.w_max, -device.w_min) * (1 + bound_variation),
        )
        self.refresh_writer = LineWriter(
            self, settings.refresh_update, self.columns, self._apply_exact_change
        )

    def _compute_period(self, line_count: int, line_length: int, batch_size: int) -> int:
        return self.settings.refresh_every * (batch_size if self.settings.units_in_mbatch else 1)

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        tensors = super().draw_state(seed)
        return tensors | self.schedule.draw_state() | self.refresh_reader.draw_state(seed)

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        sample_count = samples.x.vector_count
        if self.settings.refresh_every and not self.settings.units_in_mbatch and sample_count > 1:
            self._update_between_refreshes(operands, samples, batch_size)
        else:
            self.writer.write_samples(operands, samples)
            self.finish_pulses(operands, sample_count, batch_size)

    @host_step
    def _update_between_refreshes(
        self, operands: Operands, samples: Samples, batch_size: int
    ) -> None:
        """Split the samples at each refresh, because a refresh affects the later pulses.

        The boundaries depend on the values of the schedule's counters.
        """
        sample_count = samples.x.vector_count
        period = self.settings.refresh_every
        first_boundary = self.schedule.count_samples_to_event(operands, period)
        boundaries = range(first_boundary, sample_count, period)
        for start, stop in zip([0, *boundaries], [*boundaries, sample_count], strict=True):
            segment_operands = advance_rng_to_sample(operands, start)
            segment = samples.select_range(start, stop, self.tiling)
            self.writer.write_samples(segment_operands, segment)
            self.finish_pulses(segment_operands, stop - start, batch_size)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        self.writer.write_step(operands, change, sample_count)
        self.finish_pulses(operands, sample_count, batch_size=sample_count)

    def finish_pulses(self, operands: Operands, sample_count: int, batch_size: int) -> None:
        """Refresh the cells, if a refresh falls due within these samples."""
        if not self.settings.refresh_every:
            return
        operands = self.schedule.advance(operands, sample_count, batch_size)
        for array in self.arrays:
            operands = self.refresh_reader.read_matrix(
                operands,
                matrix=operands[array.apparent_name],
                vector_count=self.columns.axis.max_tile_size,
                result_name=array.prefix + "readings",
            )
        targets = operands[EFFECTIVE_WEIGHT].new_empty(2, *self.tiling.shape)
        operands = operands.extend(_RefreshTargets(targets))
        self._reset_kernel(operands)
        self._rewrite_kernel(operands.extend(self.columns.compute_abs_max(targets)))

    @functools.cached_property
    def _reset_kernel(self) -> CellwiseKernel:
        """Fills `_RefreshTargets`, and resets both devices of each saturated cell."""
        spec = CellwiseSpec(
            self._store_targets, self._reset_pair, steps=self._count_refreshes, single_pulses=True
        )
        return CellwiseKernel("refresh", self.tiling, spec)

    @functools.cached_property
    def _rewrite_kernel(self) -> CellwiseKernel:
        """Writes each column's targets: to the negative devices, and then to the positive ones."""
        spec = self.refresh_writer.make_spec(self._request_rewrite, self._count_rewrite_steps)
        return CellwiseKernel("rewrite", self.tiling, spec)

    # Kernel functions

    def program_cell(self, ctx: ElementContext, weight: Quantity) -> None:
        draw = ctx.get_element_stream()
        for array, signed_weight in zip(self.arrays, (-weight, weight), strict=True):
            array.program_weight(ctx, maximum(signed_weight, 0.0), draw)
        self.schedule.clear_state(ctx)
        self.sum_contributions(ctx)

    def apply_pulse(
        self, ctx: ElementContext, draw: RandomStream, up: Quantity, device_index: Quantity = None
    ) -> None:
        """`up` selects the device, so `device_index` is ignored."""
        for array, is_selected in zip(self.arrays, (~up, up), strict=True):
            with ctx.only_if(is_selected):
                array.apply_pulse(ctx, draw, up=True)

    def _apply_exact_change(
        self, ctx: ElementContext, draw: RandomStream, change: Quantity
    ) -> None:
        for array, signed_change in zip(self.arrays, (-change, change), strict=True):
            array.apply_exact_change(ctx, draw, maximum(signed_change, 0.0))

    def _count_refreshes(self, ctx: ElementContext) -> Quantity:
        return minimum(self.schedule.count_visits(ctx), 1)

    def _read_device(self, ctx: ElementContext, array: PulsedArray) -> Quantity:
        weight = ctx.get_cell(array.fields).apparent
        return self.refresh_reader.read_cell(ctx, weight, array.prefix + "readings")

    def _store_targets(self, ctx: ElementContext) -> tuple[Quantity]:
        """Store the cell's refresh targets, and return whether it has to be reset."""
        negative = self._read_device(ctx, self.arrays[0])
        positive = self._read_device(ctx, self.arrays[1])
        exceeds_upper = maximum(positive, negative) > self.settings.refresh_upper_thres * self.w_max
        exceeds_lower = minimum(positive, negative) > self.settings.refresh_lower_thres * self.w_max
        is_saturated = exceeds_upper & exceeds_lower
        for array_index, difference in enumerate((negative - positive, positive - negative)):
            target = where(is_saturated, maximum(difference, 0.0), 0.0)
            ctx.store("refresh_targets", (array_index, ctx.row, ctx.column), target)
        return (is_saturated,)

    def _reset_pair(self, ctx: ElementContext, draw: RandomStream) -> None:
        for array in self.arrays:
            array.reset_cell(ctx, draw, is_selected=True)

    def _request_rewrite(self, ctx: ElementContext) -> PulseRequest:
        """`ctx.step` is the index of the array."""
        target = ctx.load("refresh_targets", ctx.step, ctx.row, ctx.column)
        amount = where(ctx.step == 0, -target, target)
        column_abs_max = self.columns.load_abs_max(ctx)
        return self.refresh_writer.request_pulses(ctx, amount, column_abs_max, rate=1.0)

    def _count_rewrite_steps(self, ctx: ElementContext) -> Quantity:
        negative = ctx.load("refresh_targets", 0, ctx.row, ctx.column)
        positive = ctx.load("refresh_targets", 1, ctx.row, ctx.column)
        return where(negative + positive != 0.0, 2 * self._count_refreshes(ctx), 0)
