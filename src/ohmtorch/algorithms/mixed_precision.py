"""Mixed precision: the gradient is accumulated digitally, and written in whole pulses."""

import copy
import functools
from collections.abc import Mapping
from typing import Annotated

from annotated_types import Ge
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor, make_state_tensor
from ohmtorch.algorithms.base import Algorithm, CellwiseKernel
from ohmtorch.algorithms.compound import Compound
from ohmtorch.algorithms.one_sided import OneSidedSGD, OneSidedUnitCell
from ohmtorch.algorithms.operands import LearningRate
from ohmtorch.algorithms.quantized_product import QuantizedProduct, Quantizer
from ohmtorch.algorithms.samples import (
    Samples,
    add_gradient,
    get_learning_rate,
    select_scale_operands,
)
from ohmtorch.algorithms.sgd import PulsedSGD
from ohmtorch.algorithms.transfer.line_writer import LineWriter
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.algorithms.transfer.schedule import ALL_LINES, Schedule
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.algorithms.vector import VectorSGD, VectorUnitCell
from ohmtorch.config.base import NonNegative, Positive
from ohmtorch.config.dependencies import Dependency, declare_dependencies, require_magnitude
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, RandomKey
from ohmtorch.tracing.ops import Quantity, trunc

#: The accumulator's name as a buffer, and as a hidden parameter.
_ACCUMULATOR = "chi"
_HIDDEN_ACCUMULATOR = "hidden_weights_chi"
_ACCUMULATOR_FIELDS = {"accumulator": (_ACCUMULATOR, None)}

_subtract_in_place = host_step(Tensor.sub_)


class MixedPrecisionCompound(Compound):
    """Mixed precision: accumulates the gradient digitally, and writes it in whole pulses.

    Each sample with input x and error d adds to a digital accumulator χ, at learning rate η.
    A transfer then removes the multiples of the threshold ε from χ, and pulses them into the
    weights W row by row:

        χ ← χ + η·d·xᵀ,  n = trunc(χ/ε),  χ ← χ − n·ε,  W ← W − `transfer_lr`·n·ε

    If a row needs more than `update.desired_bl` pulses in a cell, the whole row is scaled down,
    and the remainder is lost. Both management options of `update` are always on.

    Nandakumar et al., Front. Neurosci. 14:406, 2020.

    Attributes:
        device: The device or unit cell that stores the weights. Unit: none.
            Default: VectorUnitCell().
        transfer_every: The period of the transfers. Unit: batches. Default: 1.
        n_rows_per_transfer: The number of consecutive rows of each tile that a transfer writes;
            -1 writes all rows, and 0 disables transfers. Unit: none. Default: -1.
        random_row: Whether each transfer starts at a random row instead of the next one. Unit:
            none. Default: False.
        granularity: The threshold ε; 0 selects the granularity of the device. Unit: normalized
            weight. Default: 0.0.
        transfer_lr: Factor on the change that a transfer writes. Unit: none. Default: 1.0.
        n_x_bins: The number of levels to which each input vector is rounded before it is
            accumulated; 0 disables rounding. Unit: none. Default: 0.
        n_d_bins: The same for each error vector. Unit: none. Default: 0.
        stoc_round_x: Whether inputs are rounded stochastically. Unit: none. Default: True.
        stoc_round_d: Whether errors are rounded stochastically. Unit: none. Default: True.

    Example:
        >>> cell = ohmtorch.MixedPrecisionCompound(device=ohmtorch.SoftBoundsDevice(), n_x_bins=5)
        >>> config = ohmtorch.RPUConfig(cell)
        >>> config.device.transfer_every
        1
    """

    device: PulsedDevice | VectorUnitCell | OneSidedUnitCell = VectorUnitCell()
    transfer_every: Annotated[int, Ge(1)] = 1
    n_rows_per_transfer: Annotated[int, Ge(-1)] = -1
    random_row: bool = False
    granularity: NonNegative = 0.0
    transfer_lr: Positive = 1.0
    n_x_bins: Annotated[int, Ge(0)] = 0
    n_d_bins: Annotated[int, Ge(0)] = 0
    stoc_round_x: bool = True
    stoc_round_d: bool = True

    field_dependencies = declare_dependencies(
        require_magnitude("stoc_round_x", "n_x_bins"),
        require_magnitude("stoc_round_d", "n_d_bins"),
        Dependency(
            "random_row",
            "n_rows_per_transfer",
            lambda cell: cell.n_rows_per_transfer > 0 or cell.has_row_dependent_receiver,
            "set n_rows_per_transfer above 0",
        ),
        Dependency(
            "device.construction_seed",
            "construction_seed",
            lambda cell: cell.construction_seed in (0, cell.device.construction_seed),
            "set only one of the two seeds",
        ),
    )

    @property
    def has_row_dependent_receiver(self) -> bool:
        """Whether the order of the rows determines which device of a cell receives pulses."""
        return isinstance(self.device, VectorUnitCell) and self.n_rows_per_transfer != 0

    def build(self, update: UpdateParameters, tiling: Tiling, has_bias_column: bool) -> Algorithm:
        self._require_pulses(update)
        update = copy.deepcopy(update)
        # An assignment would count as an edit of the config.
        vars(update).update(update_management=True, update_bl_management=True)
        if isinstance(self.device, PulsedDevice):
            return MixedPrecision(
                self, PulsedSGD(self.device, update, tiling, has_bias_column), update
            )
        return MixedPrecision(self, self.device.build(update, tiling, has_bias_column), update)

    def check(self) -> None:
        for name in "n_x_bins", "n_d_bins":
            self.require(getattr(self, name) != 1, f"{name} should be 0 or at least 2")


class MixedPrecision(Algorithm):
    """Wraps `inner`, the algorithm of `settings.device`, which provides the arrays and pulses."""

    def __init__(
        self,
        settings: MixedPrecisionCompound,
        inner: PulsedSGD | VectorSGD | OneSidedSGD,
        update: UpdateParameters,
    ) -> None:
        super().__init__(inner.tiling, inner.arrays)
        self.settings = settings
        self.inner = inner
        self.updates_mirror = inner.updates_mirror
        self.rows = Lines(self.tiling, are_columns=False)
        self.row_writer = LineWriter(inner, update, self.rows)
        row_count = settings.n_rows_per_transfer
        self.schedule = Schedule(
            prefix="rows_",
            lines=self.rows,
            compute_period=self._compute_period,
            lines_per_event=ALL_LINES if row_count < 0 else max(row_count, 1),
            counts_batches=True,
            has_random_start=settings.random_row,
        )
        self.quantized_product = None
        if settings.n_x_bins or settings.n_d_bins:
            self.quantized_product = QuantizedProduct(
                self.tiling,
                input_quantizer=Quantizer(settings.n_x_bins, settings.stoc_round_x),
                error_quantizer=Quantizer(settings.n_d_bins, settings.stoc_round_d),
            )

    def _compute_period(self, line_count: int, line_length: int, batch_size: int) -> int:
        return self.settings.transfer_every * batch_size

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        accumulator = {_ACCUMULATOR: make_state_tensor(Granularity.CELL, self.tiling)}
        return self.inner.draw_state(seed) | accumulator | self.schedule.draw_state()

    def update_effective_weights(self, operands: Operands) -> None:
        self.inner.update_effective_weights(operands)

    def get_persistent_weights(self, buffers: Mapping[str, Tensor]) -> Tensor:
        return self.inner.get_persistent_weights(buffers)

    def get_hidden_parameters(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.inner.get_hidden_parameters(buffers) | {
            _HIDDEN_ACCUMULATOR: buffers[_ACCUMULATOR]
        }

    def set_hidden_parameters(
        self, buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]
    ) -> None:
        self.inner.set_hidden_parameters(buffers, values)
        buffers[_ACCUMULATOR].copy_(values[_HIDDEN_ACCUMULATOR])
        self.invalidate_aging_kernels()

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        accumulator = operands[_ACCUMULATOR]
        if self.quantized_product:
            # A launch list rebuilds a host step's arguments in each run, so they exclude buffers.
            groups = operands.get_group(LearningRate), operands.get_group(RandomKey)
            product_operands = select_scale_operands(operands).extend(*groups)
            _add_quantized_gradient(accumulator, self.quantized_product, product_operands, samples)
        else:
            add_gradient(accumulator, operands, samples, self.tiling, sign=1)
        self._transfer_rows(operands, samples.x.vector_count, batch_size)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        _subtract_in_place(operands[_ACCUMULATOR], change)
        self._transfer_rows(operands, sample_count, batch_size=sample_count)

    def _transfer_rows(self, operands: Operands, sample_count: int, batch_size: int) -> None:
        """Write the rows that fall due within these samples."""
        row_count = self.settings.n_rows_per_transfer
        if row_count:
            operands = self.schedule.advance(operands, sample_count, batch_size)
            self._write_kernel(operands.extend(self.rows.compute_abs_max(operands[_ACCUMULATOR])))
        if isinstance(self.inner, VectorSGD):  # its update index advances once for each row
            sample_count = batch_size = self.rows.axis.max_tile_size if row_count < 0 else row_count
        self.inner.finish_pulses(operands, sample_count, batch_size)

    @functools.cached_property
    def _write_kernel(self) -> CellwiseKernel:
        spec = self.row_writer.make_spec(self._request_pulses, self.schedule.count_visits)
        return CellwiseKernel("rows", self.tiling, spec)

    # Kernel functions

    def program_cell(self, ctx: ElementContext, weight: Quantity) -> None:
        self.inner.program_cell(ctx, weight)
        ctx.get_cell(_ACCUMULATOR_FIELDS).accumulator = 0.0
        self.schedule.clear_state(ctx)

    def _request_pulses(self, ctx: ElementContext) -> tuple[Quantity, ...]:
        """Remove whole pulses from the accumulator; return a `PulseRequest` and a device index."""
        cell = ctx.get_cell(_ACCUMULATOR_FIELDS)
        threshold = self.settings.granularity or self.inner.load_granularity(ctx)
        pulse_count = trunc(cell.accumulator / threshold)
        max_pulse_count = trunc(self.rows.load_abs_max(ctx) / threshold)
        cell.accumulator = cell.accumulator - pulse_count * threshold
        with ctx.at_step(self.schedule.load_read_offset(ctx)):
            device_index = self.inner.select_device(ctx)
        rate = threshold * self.settings.transfer_lr
        request = self.row_writer.request_pulses(ctx, -pulse_count, max_pulse_count, rate)
        return *request, device_index


@host_step
def _add_quantized_gradient(
    accumulator: Tensor, product: QuantizedProduct, operands: Operands, samples: Samples
) -> None:
    gradient = product.compute_gradient(operands, samples)
    mean_scale = operands.get_group(LearningRate).mean_scale
    if mean_scale is not None:
        gradient /= product.tiling.expand_tiles(mean_scale)
    accumulator.add_(gradient * get_learning_rate(operands))
