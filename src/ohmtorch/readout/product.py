"""The kernel function that multiplies one vector by the weights of one tile."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ohmtorch.readout.array import compute_array_current
from ohmtorch.readout.dac_adc import (
    Current,
    EncodedInput,
    add_conversions,
    apply_adc,
    apply_dac,
    are_small_codes,
    compute_dac_codes,
    get_dac,
)
from ohmtorch.readout.ir_drop import IOParametersIRDropT, compute_time_stepped_current
from ohmtorch.readout.management import compute_attempt_scales
from ohmtorch.readout.parameters import AnalogMVType, IOParameters
from ohmtorch.readout.periphery import Periphery
from ohmtorch.tracing.ops import Quantity, maximum, minimum, where
from ohmtorch.tracing.specs import MVMContext, Precision

#: The smallest normal float32, whose reciprocal is finite.
_MIN_GAIN = 2.0**-126
#: With an array's index appended, the name of the operand that holds its digits.
SLICE_PREFIX = "slice_"
#: The operand that holds, for each tile, the weight that the integer 1 represents.
SLICE_SCALES = "slice_scales"
#: The operand that holds, for each tile, the integer offset of `SignedMapping.OFFSET`.
SLICE_OFFSETS = "slice_offsets"


class MVMResult(NamedTuple):
    """One output of one attempt."""

    value: Quantity
    #: Whether the ADC clipped the output.
    clipped: Quantity
    #: Whether bound management needs another attempt.
    needs_repeat: Quantity
    #: The divisor of the input: the scale of noise management times the halving factor.
    gain: Quantity = 1.0


class WeightSlices(NamedTuple):
    """The weight arrays that have separate ADCs. The first one is `MVMContext.weight`."""

    #: The factor on each array's result in the digital sum.
    slice_significances: Sequence[float] = (1,)
    #: The stored value of a device at full scale.
    max_digit: int = 1


UNSLICED = WeightSlices()


def divide_by_gain(x: Quantity, gain: Quantity) -> Quantity:
    """Return `x / gain`. A zero vector, whose gain is 0, stays zero."""
    return x * (1.0 / maximum(gain, _MIN_GAIN))


def compute_analog_product(
    io: IOParameters,
    mvm: MVMContext,
    x: Quantity,
    periphery: Periphery,
    slices: WeightSlices = UNSLICED,
) -> MVMResult:
    """Compute out_scale·gain·Σ significance·ADC(array(W, DAC(x/gain))).

    The sum runs over the slices of the weights W and of the input. If the operand "adc_peaks"
    exists, it receives the largest magnitude at the ADC of each weight slice.
    """
    if io.is_exact:
        value = io.out_scale * mvm.reductions.dot(mvm.weight, x, Precision.FULL)
        return MVMResult(value, clipped=False, needs_repeat=False)
    ctx = mvm.ctx
    input_scale, halving_factor, may_repeat = compute_attempt_scales(io, x, mvm, periphery)
    if io.inp_noise and not ctx.transposed:  # Forward input noise also applies to a zero vector.
        input_scale = where(input_scale == 0.0, 1.0, input_scale)
    gain = input_scale * halving_factor
    codes = compute_dac_codes(io, divide_by_gain(x, gain), mvm.input_stream)
    phases = _split_into_phases(io, apply_dac(io, codes, mvm.input_stream))
    slice_outputs = []
    for slice_index, significance in enumerate(slices.slice_significances):
        slice_periphery = periphery.select_slice(slice_index)
        if slice_index:
            weight = ctx.load(f"{SLICE_PREFIX}{slice_index}", ctx.row, ctx.column)
        else:
            weight = mvm.weight
        weight_unit = 1 / slices.max_digit
        currents = _compute_adc_inputs(io, mvm, weight, weight_unit, phases, slice_periphery)
        conversions = (
            apply_adc(
                io,
                current,
                slice_periphery,
                mvm.output_stream,
                significance=pass_scale * significance * slices.max_digit,
            )
            for pass_scale, current in currents
        )
        slice_output = functools.reduce(add_conversions, conversions)
        slice_outputs.append(slice_output)
        if ctx.has("adc_peaks"):
            index = (slice_index, ctx.input_tile, ctx.output, ctx.step)
            ctx.store("adc_peaks", index, slice_output.abs_max)
    total = functools.reduce(add_conversions, slice_outputs)
    value = total.value
    if slices is not UNSLICED:
        value = _dequantize_output(io, mvm, value, codes)
    # A Python False, unlike a traced one, lets the back end omit the repeat loop.
    never_repeats = may_repeat is False or total.saturated is False
    needs_repeat = False if never_repeats else total.saturated & may_repeat
    return MVMResult(value * (io.out_scale * gain), total.clipped, needs_repeat, gain)


class _Phase(NamedTuple):
    """One application of an input to the array."""

    encoded: EncodedInput
    #: The factor on this phase in the sum over the passes.
    pass_scale: float
    is_negative: bool
    #: Phases with equal keys are summed before the ADC.
    conversion_key: tuple[int, bool]


def _split_into_phases(
    io: IOParameters, encoded_passes: list[tuple[float, EncodedInput]]
) -> list[_Phase]:
    """Return one phase for each pass, or two if `mv_type` separates the signs."""
    converts_each_sign = io.mv_type is AnalogMVType.POS_NEG_SEPARATE_DIGITAL_SUM
    separates_signs = converts_each_sign or io.mv_type is AnalogMVType.POS_NEG_SEPARATE
    phases = []
    for pass_index, (pass_scale, encoded) in enumerate(encoded_passes):
        if separates_signs:
            parts = [(False, maximum(encoded.levels, 0.0)), (True, minimum(encoded.levels, 0.0))]
        else:
            parts = [(False, encoded.levels)]
        conversion_index = 0 if io.inp_analog_sum else pass_index
        for is_negative, levels in parts:
            phases.append(
                _Phase(
                    encoded=encoded._replace(levels=levels),
                    pass_scale=pass_scale,
                    is_negative=is_negative,
                    conversion_key=(conversion_index, is_negative and converts_each_sign),
                )
            )
    return phases


def _compute_adc_inputs(
    io: IOParameters,
    mvm: MVMContext,
    weight: Quantity,
    weight_unit: float,
    phases: list[_Phase],
    periphery: Periphery,
) -> list[tuple[float, Current]]:
    """Return `(factor in the digital sum, current)` for each conversion of one array's output."""
    if isinstance(io, IOParametersIRDropT):
        encoded = phases[0].encoded
        return [
            (significance, Current(compute_time_stepped_current(io, mvm, encoded, pass_index)))
            for pass_index, (significance, _) in enumerate(io.get_input_passes())
        ]
    currents: dict[tuple[int, bool], tuple[float, Current]] = {}
    for encoded, pass_scale, is_negative, conversion_key in phases:
        phase_weight = weight
        if is_negative and periphery.has_buffer("w_asymmetry"):
            phase_weight = weight * periphery.load_cell_value("w_asymmetry")
        current = compute_array_current(io, mvm, phase_weight, weight_unit, encoded, periphery)
        if io.inp_analog_sum:  # The scale applies before the ADC.
            current = current._replace(unit=current.unit * pass_scale)
            pass_scale = 1
        if conversion_key in currents:
            _, previous = currents[conversion_key]
            total = previous.amount + current.amount * (current.unit / previous.unit)
            current = previous._replace(amount=total)
        currents[conversion_key] = pass_scale, current
    return list(currents.values())


def _dequantize_output(
    io: IOParameters, mvm: MVMContext, value: Quantity, codes: Quantity
) -> Quantity:
    """Convert a product with integer weights to weight units, after subtracting any offset."""
    ctx = mvm.ctx
    if ctx.has_buffer(SLICE_OFFSETS):
        dac = get_dac(io)
        # A sum of small integers is exact at any precision.
        precision = (
            Precision.ROUGH if dac.step and are_small_codes(dac.max_level) else Precision.FULL
        )
        code_sum = mvm.reductions.dot(1.0, codes, precision)
        value = value - code_sum * dac.unit * ctx.load(SLICE_OFFSETS, *ctx.tile)
    return value * ctx.load(SLICE_SCALES, *ctx.tile)
