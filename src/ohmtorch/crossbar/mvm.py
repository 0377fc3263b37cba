"""The matrix-vector product of a crossbar: each tile's analog product, and its digital scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.algorithms.samples import scale_input
from ohmtorch.backends import get_backend
from ohmtorch.crossbar.straight_through import (
    StraightThroughGradient,
    accumulate_range_gradient,
    scale_by_row,
)
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.readout.management import AVERAGE_DECAY
from ohmtorch.readout.parameters import (
    AnalogMVType,
    IOParameters,
    NoiseManagementType,
    disable_management,
    is_finite_bound,
)
from ohmtorch.readout.periphery import Periphery, get_slice_prefix
from ohmtorch.readout.product import SLICE_PREFIX, UNSLICED, WeightSlices, compute_analog_product
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, RandomKey, operand_group
from ohmtorch.tracing.ops import Quantity, to_float, where
from ohmtorch.tracing.random import draw_rng_key
from ohmtorch.tracing.specs import AbsMaxSpec, MVMContext, MVMSpec


@operand_group
class OutputBias(NamedTuple):
    #: A digital bias, which is added to each output after the sum over tiles.
    bias: Tensor | None = None


@operand_group
class OutputRecords(NamedTuple):
    """What a forward product records of each output, as (column tiles, rows, vectors)."""

    #: Whether the ADC clipped it.
    clipped: Tensor | None = None
    #: Whether it was negative, so that `out_asymmetry` has attenuated it.
    attenuated: Tensor | None = None
    #: Its value before the output scales.
    tile_outputs: Tensor | None = None


@operand_group
class GainRecord(NamedTuple):
    #: Each vector's input scale and its number of repeats, as (2, row tiles, column tiles,
    #: vectors). A forward product writes them, and the straight-through gradient reads them.
    gains: Tensor | None = None


@operand_group
class MeteredGains(NamedTuple):
    #: As `GainRecord.gains`, but a product in either direction writes them.
    metered_gains: Tensor | None = None


@operand_group
class ADCPeaks(NamedTuple):
    #: Receives the magnitude at each ADC, as (slices, input tiles, outputs, vectors).
    adc_peaks: Tensor | None = None


class AnalogMVM:
    """The matrix-vector product of a crossbar in one direction, summed over its tiles.

        forward:   y = sum(η · μ · β · MVM(W, clip(x, β) / β)) + bias
        backward:  y = sum(MVM(Wᵀ, χ · μ · η · d))

    W is a tile's stored weights, x the inputs and d the output gradients. η is the learned output
    scales, μ the mapping scales and β the input range; each is 1 if its operand is absent. χ is 0
    for outputs that the ADC clipped in the forward pass, and otherwise 1.

    A forward product also fills any `OutputRecords` and `GainRecord` among its operands.

    Args:
        io: The settings of this direction.
        tiling: The tiling of the matrix.
        straight_through: The derivatives of the forward product.
        transposed: Whether this is the backward direction.
        slices: The bit slices of the weights. An exact product ignores them.

    Attributes:
        prefix: The start of the names of this direction's readout buffers.
        prefixes: The same for each slice.
        may_clip: Whether the ADC has a finite bound.
        has_running_average: Whether inputs are scaled by a running average (`AVERAGE_ABS_MAX`).
        apply_input_scales: The kernel function that applies the digital scales to one input.
    """

    def __init__(
        self,
        io: IOParameters,
        tiling: Tiling,
        straight_through: StraightThroughGradient,
        transposed: bool,
        slices: WeightSlices = UNSLICED,
    ) -> None:
        self.slices = UNSLICED if io.is_exact else slices
        self.io = disable_management(io, noise=False) if transposed else io
        self.tiling = tiling
        self.transposed = transposed
        self.prefix = "backward_" if transposed else "forward_"
        slice_count = len(self.slices.slice_significances)
        self.prefixes = [get_slice_prefix(self.prefix, index) for index in range(slice_count)]
        self.may_clip = not io.is_exact and is_finite_bound(io.out_bound)
        self.has_running_average = (
            not io.is_exact and io.noise_management is NoiseManagementType.AVERAGE_ABS_MAX
        )
        self.apply_input_scales = self._scale_backward_input if transposed else scale_input
        self._straight_through = straight_through
        self._mvm_spec = MVMSpec(self._compute_tile_output, transposed)
        self._abs_max_spec = AbsMaxSpec(
            lambda ctx, value: abs(self.apply_input_scales(ctx, value)), transposed
        )

    def compute_product(
        self, inputs: Vectors, outputs: Vectors, operands: Operands, advances: bool
    ) -> None:
        """Fill `outputs`. If `advances`, first update any running average of the input scales."""
        if advances and self.has_running_average:
            backend = get_backend(inputs.data)
            abs_max = backend.compute_abs_max(self._abs_max_spec, self.tiling, inputs, operands)
            _advance_average(operands[self.prefix + "average_peak"], abs_max)
        weights = operands[EFFECTIVE_WEIGHT if self.slices is UNSLICED else SLICE_PREFIX + "0"]
        if weights.dtype != inputs.data.dtype:
            weights = _cast_tensor(weights, inputs.data.dtype)
        backend = get_backend(weights)
        backend.compute_mvm(self._mvm_spec, self.tiling, weights, inputs, outputs, operands)

    def draw_key(self, device: torch.device) -> RandomKey:
        """Return a new random key. An exact product does not advance PyTorch's generator."""
        return RandomKey() if self.io.is_exact else draw_rng_key(device)

    def uses_variation(self, key: str) -> bool:
        """Return whether the fixed readout variation named `key` affects this product."""
        is_one_pass = self.io.mv_type is AnalogMVType.ONE_PASS
        return not self.io.is_exact and not (key == "w_asymmetry" and is_one_pass)

    def _scale_backward_input(self, ctx: ElementContext, error: Quantity) -> Quantity:
        return scale_by_row(ctx, self._straight_through.backpropagate_output(ctx, error), "scales")

    def _compute_tile_output(self, mvm: MVMContext) -> tuple[Quantity, Quantity]:
        """Return one output of one tile, and whether bound management repeats the product."""
        ctx = mvm.ctx
        input_axis = self.tiling.rows if self.transposed else self.tiling.columns
        scaled_input = self.apply_input_scales(ctx, mvm.value)
        periphery = Periphery(ctx, self.prefix, input_axis.max_tile_size)
        output, is_clipped, needs_repeat, gain = compute_analog_product(
            self.io, mvm, scaled_input, periphery, self.slices
        )
        if not self.io.is_exact or ctx.has("input_range"):
            # This adds NaN if any input is not finite, which clipping would hide, and otherwise 0.
            output = output + mvm.reductions.reduce_sum(mvm.value * 0.0)
        self._record_gain(mvm, gain)
        if self.transposed:
            if ctx.has("outward"):
                accumulate_range_gradient(ctx, output)
            return self._straight_through.backpropagate_input(ctx, output), needs_repeat
        return self._finish_forward_output(ctx, output, is_clipped), needs_repeat

    def _record_gain(self, mvm: MVMContext, gain: Quantity) -> None:
        """Fill any `MeteredGains`, and in the forward direction any `GainRecord`."""
        ctx = mvm.ctx
        names = ("metered_gains",) if self.transposed else ("metered_gains", "gains")
        for name in filter(ctx.has, names):
            ctx.store(name, (0, *ctx.tile, ctx.step), gain)
            ctx.store(name, (1, *ctx.tile, ctx.step), to_float(mvm.attempt))

    def _finish_forward_output(
        self, ctx: ElementContext, output: Quantity, is_clipped: Quantity
    ) -> Quantity:
        """Apply the digital scales and the bias, and fill any `OutputRecords`."""
        is_negative = output * self.io.out_scale < 0.0
        output = scale_by_row(ctx, output, "scales")
        if ctx.has("input_range"):
            output = output * ctx.load("input_range", *ctx.tile)
        records = {"clipped": is_clipped, "attenuated": is_negative, "tile_outputs": output}
        for name, value in records.items():
            if ctx.has(name):
                ctx.store(name, (ctx.column_tile, ctx.row, ctx.step), value)
        output = scale_by_row(ctx, output, "output_scales")
        if ctx.has("bias"):
            output = output + where(ctx.column_tile == 0, ctx.load("bias", ctx.row), 0.0)
        return output


_cast_tensor = host_step(Tensor.to)


@host_step
def _advance_average(average: Tensor, abs_max: Tensor) -> None:
    """Add one batch to the running `average` of `AVERAGE_ABS_MAX`, ignoring non-finite values."""
    batch_mean = abs_max.masked_fill_(~abs_max.isfinite(), torch.nan).nanmean(-1)
    new_average = torch.where(average == 0, batch_mean, average.lerp(batch_mean, AVERAGE_DECAY))
    average.copy_(new_average.where(batch_mean.isfinite(), average))
