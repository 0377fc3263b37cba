"""The straight-through estimator of the forward product.

Rounding and noise have the derivative 1, and a clipped value has the derivative 0.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ohmtorch.algorithms.samples import scale_input
from ohmtorch.backends import get_backend
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors, load_input
from ohmtorch.readout.dac_adc import (
    EncodedInput,
    apply_dac,
    compute_dac_codes,
    extract_pass_codes,
    get_dac,
    round_to_steps,
)
from ohmtorch.readout.parameters import IOParameters, NoiseManagementType, is_finite_bound
from ohmtorch.readout.product import divide_by_gain
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, minimum, sign, to_float, to_int, where
from ohmtorch.tracing.specs import InputTransformSpec


@operand_group
class RangeSums(NamedTuple):
    """A transposed product adds to these for each input, as (row tiles, columns)."""

    #: The sum of gradient · sign(input) over the clipped inputs for which it is negative.
    outward: Tensor | None = None
    #: The number of clipped inputs.
    outside: Tensor | None = None


def scale_by_row(ctx: ElementContext, value: Quantity, name: str) -> Quantity:
    """Multiply `value` by the (column tiles, rows) operand `name`, if that is present."""
    return value * ctx.load(name, ctx.column_tile, ctx.row) if ctx.has(name) else value


def accumulate_range_gradient(ctx: ElementContext, gradient: Quantity) -> None:
    """Add one input and its `gradient` to the `RangeSums`."""
    value = load_input(ctx)
    is_inside = abs(value) < ctx.load("input_range", *ctx.tile)
    ctx.accumulate("outward", where(is_inside, 0.0, minimum(gradient * sign(value), 0.0)))
    ctx.accumulate("outside", to_float(~is_inside))


class StraightThroughGradient:
    """The derivatives of a forward product, from its `OutputRecords` and its `GainRecord`.

    Args:
        io: The settings of the forward direction.
        tiling: The tiling of the matrix.
        is_hardware_aware: Whether the DAC, the asymmetries and `io.out_scale` are differentiated.
            If False, as in in-memory training, the ADC's clip is the only such effect.

    Attributes:
        uses_dac: Whether the gradients depend on the DAC conversion of the inputs.
        needs_inputs: Whether the input gradient depends on the inputs, even without an input range.
    """

    def __init__(self, io: IOParameters, tiling: Tiling, is_hardware_aware: bool) -> None:
        self.io = io
        self.tiling = tiling
        self.is_hardware_aware = is_hardware_aware
        self.uses_dac = is_hardware_aware and not io.is_exact
        abs_max_types = NoiseManagementType.ABS_MAX, NoiseManagementType.ABS_MAX_NP_SUM
        is_normalized = io.noise_management in abs_max_types and io.nm_thres <= 0
        self._dac_may_clip = self.uses_dac and is_finite_bound(io.inp_bound) and not is_normalized
        self.needs_inputs = self._dac_may_clip or bool(self.uses_dac and io.inp_asymmetry)
        self._weight_gradient_specs = (
            InputTransformSpec(self._reconstruct_input, transposed=False),
            InputTransformSpec(self.backpropagate_output, transposed=True),
        )

    def backpropagate_output(self, ctx: ElementContext, error: Quantity) -> Quantity:
        """Propagate an output gradient through the output scales, the asymmetry and the ADC."""
        index = ctx.column_tile, ctx.row, ctx.step
        error = scale_by_row(ctx, error, "output_scales")
        if self.is_hardware_aware and self.io.out_scale != 1:
            error = error * self.io.out_scale
        if ctx.has("attenuated"):
            error = where(
                ctx.load("attenuated", *index), error * (1 - self.io.out_asymmetry), error
            )
        if ctx.has("clipped"):
            error = where(ctx.load("clipped", *index), 0.0, error)
        return error

    def backpropagate_input(self, ctx: ElementContext, gradient: Quantity) -> Quantity:
        """Propagate an input gradient through the input range, the DAC and the asymmetry."""
        if not (self.is_hardware_aware and ctx.has("inputs")):
            return gradient
        value = load_input(ctx)
        dac = get_dac(self.io)
        if ctx.has("input_range"):
            gradient = where(abs(value) > ctx.load("input_range", *ctx.tile), 0.0, gradient)
        if self._dac_may_clip:
            normalized = divide_by_gain(scale_input(ctx, value), self._load_gain(ctx))
            levels = round_to_steps(normalized, dac.step) if dac.step else normalized
            gradient = where(abs(levels) > dac.max_level, 0.0, gradient)
        if self.uses_dac and self.io.inp_asymmetry:
            gradient = where(value < 0.0, gradient * (1 - self.io.inp_asymmetry), gradient)
        return gradient

    def compute_weight_gradient(
        self, inputs: Vectors, errors: Vectors, operands: Operands
    ) -> Tensor:
        """Return the sum of the outer products of the propagated errors and the converted inputs.

        `operands` includes the key of the forward product, so the inputs get the same noise.
        """
        return get_backend(inputs.data).compute_outer_product(
            self._weight_gradient_specs, self.tiling, inputs, errors, operands
        )

    def compute_code_sums(
        self, pass_index: int, inputs: Vectors, outputs: Vectors, operands: Operands
    ) -> Tensor:
        """Return each cell's sum of input code magnitudes in one pass of a time-stepped product.

        It is computed as an outer product with ones, for which `outputs` provides the shape.
        """
        return get_backend(inputs.data).compute_outer_product(
            self._code_sum_specs[pass_index], self.tiling, inputs, outputs, operands
        )

    @functools.cached_property
    def _code_sum_specs(self: Any) -> list[tuple[InputTransformSpec, InputTransformSpec]]:
        def compute_magnitude(pass_index: int, ctx: ElementContext, value: Quantity) -> Quantity:
            _, encoded = self._encode_input(ctx, value)[0]
            return abs(extract_pass_codes(self.io, encoded.levels, pass_index))

        ones_spec = InputTransformSpec(lambda ctx, output: output * 0.0 + 1.0, transposed=True)
        magnitude_specs = [
            InputTransformSpec(functools.partial(compute_magnitude, index), transposed=False)
            for index in range(len(self.io.get_input_passes()))
        ]
        return [(magnitude_spec, ones_spec) for magnitude_spec in magnitude_specs]

    def _load_gain(self, ctx: ElementContext) -> Quantity:
        return ctx.load("gains", 0, *ctx.tile, ctx.step)

    def _encode_input(
        self, ctx: ElementContext, value: Quantity
    ) -> list[tuple[float, EncodedInput]]:
        """Repeat the DAC conversion of the forward product's last attempt, with the same noise."""
        attempt = to_int(ctx.load("gains", 1, *ctx.tile, ctx.step))
        stream = ctx.get_input_stream(attempt)
        normalized = divide_by_gain(scale_input(ctx, value), self._load_gain(ctx))
        codes = compute_dac_codes(self.io, normalized, stream)
        return apply_dac(self.io, codes, stream)

    def _reconstruct_input(self, ctx: ElementContext, value: Quantity) -> Quantity:
        """Return the input as the array received it, in the units of the layer's input."""
        if self.uses_dac:
            converted = value * 0.0
            for significance, encoded in self._encode_input(ctx, value):
                level_scale = significance * encoded.unit * self._load_gain(ctx)
                converted = converted + encoded.levels * level_scale
        else:
            converted = scale_input(ctx, value)
        if ctx.has("input_range"):
            converted = converted * ctx.load("input_range", *ctx.tile)
        return converted
