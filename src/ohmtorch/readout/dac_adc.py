"""The DAC that encodes a tile's inputs, and the ADC that converts its output currents."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ohmtorch.readout.parameters import IOParameters, is_finite_bound, to_bin_width
from ohmtorch.readout.periphery import Periphery
from ohmtorch.tracing.ops import Quantity, clamp, floor, maximum, minimum, rint, sign, where
from ohmtorch.tracing.random import RandomStream
from ohmtorch.tracing.specs import Precision


def round_to_steps(value: Quantity, step: float, draw: RandomStream | None = None) -> Quantity:
    """Round `value / step` to an integer: stochastically with `draw`, otherwise ties to even."""
    # Multiply by the float32 reciprocal as aihwkit does. Its rounding error decides ties, such as
    # half of the largest input.
    step_count = value * float(np.float32(1) / np.float32(step))
    if draw:
        step_count = step_count + (draw.uniform() - 0.5)
    return rint(step_count)


@dataclass(frozen=True)
class UniformQuantizer:
    """A DAC or ADC that rounds to equally spaced levels, zero included, and then clips."""

    bound: float
    resolution: float
    stochastic: bool

    @property
    def step(self) -> float:
        """The distance between levels; 0 if rounding is disabled."""
        if not is_finite_bound(self.bound):
            return 0.0
        return 2 * self.bound * to_bin_width(self.resolution)

    @property
    def unit(self) -> float:
        """The value of level 1: `step`, or 1 if rounding is disabled."""
        return self.step or 1.0

    @property
    def max_level(self) -> float:
        """The level at `bound`, snapped to an integer if it is within rounding error of one."""
        level = self.bound / self.unit
        if self.step and abs(level - round(level)) < 1e-6 * level:
            return float(round(level))
        return level

    def round_to_levels(self, value: Quantity, draw: RandomStream) -> Quantity:
        if not self.step:
            return value
        return round_to_steps(value, self.step, draw if self.stochastic else None)

    def clip_levels(self, levels: Quantity) -> Quantity:
        return (
            clamp(levels, -self.max_level, self.max_level)
            if is_finite_bound(self.bound)
            else levels
        )


def get_dac(io: IOParameters) -> UniformQuantizer:
    return UniformQuantizer(io.inp_bound, io.inp_res, io.inp_sto_round)


class EncodedInput(NamedTuple):
    """The input `levels * unit` that is applied to the array."""

    levels: Quantity
    unit: float
    #: The precision that a product with these levels needs.
    precision: Precision
    #: The largest magnitude of `levels` if they are small integers, and otherwise 0.
    max_level: float = 0.0


def compute_dac_codes(io: IOParameters, scaled_input: Quantity, draw: RandomStream) -> Quantity:
    """Round and clip an input. The result is in units of the DAC's step."""
    dac = get_dac(io)
    return dac.clip_levels(dac.round_to_levels(scaled_input, draw))


def extract_pass_codes(io: IOParameters, codes: Quantity, pass_index: int) -> Quantity:
    """Return the digit of each code's magnitude that this pass sends, with the code's sign."""
    input_passes = io.get_input_passes()
    if len(input_passes) == 1:
        return codes
    significance, max_digit = input_passes[pass_index]
    base = max_digit + 1
    shifted = floor(minimum(abs(codes), get_dac(io).max_level) * (1 / significance))
    return sign(codes) * (shifted - floor(shifted * (1 / base)) * base)


def apply_dac(
    io: IOParameters, codes: Quantity, draw: RandomStream
) -> list[tuple[float, EncodedInput]]:
    """Return `(scale, encoded input)` for each pass; the scaled passes add up to the input.

    Passes that are summed linearly before the ADC are merged into one.
    """
    dac = get_dac(io)
    sums_linearly = io.inp_analog_sum and not (io.has_array_nonidealities or io.inp_noise)
    if not io.inp_slice_bits or sums_linearly:
        max_level = dac.max_level if dac.step else 0.0
        return [(1.0, _encode_input(io, codes, dac.unit, max_level, draw))]
    encoded_passes = []
    for pass_index, (significance, max_digit) in enumerate(io.get_input_passes()):
        digits = extract_pass_codes(io, codes, pass_index)
        encoded = _encode_input(io, digits, io.inp_bound / max_digit, max_digit, draw)
        encoded_passes.append((significance * dac.unit / encoded.unit, encoded))
    return encoded_passes


def are_small_codes(max_level: float) -> bool:
    """Whether levels up to `max_level` are integers that bfloat16 represents exactly."""
    return 0 < max_level <= 256 and max_level.is_integer()


def _encode_input(
    io: IOParameters, levels: Quantity, unit: float, max_level: float, draw: RandomStream
) -> EncodedInput:
    """Apply `inp_noise` and `inp_asymmetry`, and select the precision of the product."""
    if io.inp_noise:
        levels = levels + io.inp_noise / unit * draw.normal()
    if io.inp_asymmetry:
        levels = _attenuate_negative(levels, io.inp_asymmetry)
    if not are_small_codes(max_level) or io.inp_noise or io.inp_asymmetry:
        return EncodedInput(levels, unit, Precision.FULL)
    noise_dominates = is_finite_bound(io.out_bound) and io.out_noise >= 1e-3 * io.out_bound
    precision = Precision.NOISY_CODES if noise_dominates else Precision.CODES
    return EncodedInput(levels, unit, precision, max_level)


class Current(NamedTuple):
    """The current `amount * unit`. The separate unit keeps products of integers exact."""

    amount: Quantity
    unit: float = 1


class Conversion(NamedTuple):
    """The result of an ADC conversion."""

    value: Quantity
    clipped: Quantity
    #: Clipped in a direction that triggers bound management.
    saturated: Quantity
    #: The largest magnitude at the ADC's input.
    abs_max: Quantity


def add_conversions(first: Conversion, second: Conversion) -> Conversion:
    """Return the digital sum of two conversions."""
    clipped = first.clipped | second.clipped
    saturated = first.saturated | second.saturated
    return Conversion(
        value=first.value + second.value,
        clipped=clipped,
        saturated=saturated,
        abs_max=maximum(first.abs_max, second.abs_max),
    )


def apply_adc(
    io: IOParameters,
    current: Current,
    periphery: Periphery,
    draw: RandomStream,
    significance: float = 1,
) -> Conversion:
    """Sense, round and clip a current, and multiply the result by `significance`.

    A calibrated "adc_range" shrinks the ADC's range to that fraction of `out_bound`.
    """
    array_output = current.amount * current.unit
    sensed = _apply_sense_amplifier(io, array_output, periphery, draw)
    if not is_finite_bound(io.out_bound):
        if sensed is array_output:  # One multiplication keeps integer products exact.
            value = current.amount * (current.unit * significance)
        else:
            value = sensed * significance
        return Conversion(value, clipped=False, saturated=False, abs_max=abs(sensed))
    range_fraction = None
    adc_input = sensed
    if periphery.has_buffer("adc_range"):
        range_fraction = periphery.load_tile_value("adc_range")
        adc_input = sensed * (1.0 / range_fraction)
    if io.adc:
        levels = adc_input * (1 / io.out_bound)
        max_level = 1.0
        table_value = _look_up_adc_value(periphery, levels, io.adc.table_size)
        value = table_value * (io.out_bound * significance)
    else:
        adc = UniformQuantizer(io.out_bound, io.out_res, io.out_sto_round)
        levels = adc.round_to_levels(adc_input, draw)
        max_level = adc.max_level
        value = adc.clip_levels(levels) * (adc.unit * significance)
    clipped = abs(levels) > max_level
    saturated = clipped if io.bm_test_negative_bound else levels > max_level
    if range_fraction is not None:
        value = value * range_fraction
    return Conversion(value, clipped, saturated, abs_max=abs(sensed))


def _apply_sense_amplifier(
    io: IOParameters, current: Quantity, periphery: Periphery, draw: RandomStream
) -> Quantity:
    """Apply the output nonlinearity, its slope calibration, `out_asymmetry` and `out_noise`."""
    if periphery.has_buffer("out_nonlinearity"):
        current = current / (1 + periphery.load_output_value("out_nonlinearity") * abs(current))
    if periphery.has_buffer("out_nonlinearity_factor"):
        current = current * periphery.load_tile_value("out_nonlinearity_factor")
    if io.out_asymmetry:
        current = _attenuate_negative(current, io.out_asymmetry)
    if periphery.has_buffer("out_noise_values"):
        return current + periphery.load_output_value("out_noise_values") * draw.normal()
    return current + io.out_noise * draw.normal() if io.out_noise else current


def _look_up_adc_value(periphery: Periphery, voltage: Quantity, table_size: int) -> Quantity:
    """Find `voltage` in this output's lookup table by binary search."""
    index: Quantity = 0
    for bit in reversed(range(table_size.bit_length() - 1)):
        edge = periphery.load_output_value("adc_edges", index + (2**bit - 1))
        index = where(voltage >= edge, index + 2**bit, index)
    # `voltage - voltage` is NaN for a voltage that is not finite, and otherwise 0.
    return periphery.load_output_value("adc_values", index) + (voltage - voltage)


def _attenuate_negative(value: Quantity, attenuation: float) -> Quantity:
    return where(value < 0.0, value * (1 - attenuation), value)
