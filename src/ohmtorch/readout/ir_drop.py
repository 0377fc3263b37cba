"""Time-stepped IR drop, for inputs that are encoded as pulse widths.

An active row drives g⁺ at 0.4 + 0.2·sign V and g⁻ at 0.4 − 0.2·sign V. An inactive row holds both
at 0.4 V. The resistor ladder of an output wire therefore has the same conductances at all times,
the charge is linear in the pulse widths, and one effective matrix serves all time steps.
"""

import math
from typing import Annotated

import torch
from annotated_types import Ge, Le
from torch import Tensor

from ohmtorch.config.base import NonNegative, Positive
from ohmtorch.config.dependencies import (
    Dependency,
    declare_dependencies,
    require_flag,
    require_magnitude,
)
from ohmtorch.precision import cast_like, cast_to_float64
from ohmtorch.readout.dac_adc import EncodedInput, extract_pass_codes, get_dac
from ohmtorch.readout.parameters import AnalogMVType, InputPass, IOParameters
from ohmtorch.tracing.ops import Quantity, ceil, minimum, polynomial, sign, to_float, trunc
from ohmtorch.tracing.specs import MVMContext, Precision

_IDLE_VOLTAGE = 0.4
_SWING_VOLTAGE = 0.2
#: Ascending polynomial coefficients; see `add_read_noise`.
_READ_NOISE_SLOPE = 0.02578764, -0.0146159, 0.00655714, -0.00187352, 0.00021926
_READ_NOISE_OFFSET = 0.117763144, -0.0677079241, 0.0307015063, -0.00908576764, 0.00111906167
#: Fields of `IOParameters` that must keep their defaults.
_UNSUPPORTED_FIELDS = (
    "w_noise",
    "w_noise_type",
    "w_read_asymmetry_dtod",
    "v_offset_std",
    "v_offset_w_min",
    "r_series",
    "inp_slice_bits",
)


class IOParametersIRDropT(IOParameters):
    """Readout settings with time-stepped IR drop, for inputs that are encoded as pulse widths.

    Each output wire is a resistor ladder, and the output is the charge that reaches its sensing
    node during all time steps. The model applies in evaluation mode; in training mode the array
    computes the exact product. It needs a DAC that rounds, and does not support weight noise,
    weight asymmetry, voltage offsets, `r_series` or `inp_slice_bits`.

    Attributes:
        ir_drop: Factor on the wire resistance; 0 disables the model. Unit: none. Default: 1.0.
        ir_drop_rs: Resistance of the wire along one cell. Unit: Ω. Default: 0.15.
        ir_drop_segments: Number of ladder segments per wire. The rows of a segment are merged
            into one source. Unit: none. Default: 8.
        ir_drop_time_step_resolution_scale: Time steps per DAC step. Unit: none. Default: 1.0.
        ir_drop_v_read: Voltage of the sensing node. Unit: V. Default: 0.4005.
        apply_xdep_pcm_read_noise: Add PCM read noise that depends on the batch mean of each
            input's code magnitude. Unit: none. Default: False.
        xdep_pcm_read_noise_scale: Factor on that read noise. Unit: none. Default: 1.0.
        adc_quantization: Truncate the charge to an integer number of periods of the ADC's
            oscillator. Unit: none. Default: True.
        adc_frequency: Frequency of that oscillator. Unit: GHz. Default: 6.24.
        ir_drop_integration_sum: If True, the charge is the sum over the time steps. If False, the
            trapezoidal rule adds half a step to every nonzero input. Unit: none. Default: False.
        split_mode_bit_shift: Number of low bits that `AnalogMVType.SPLIT_MODE` sends in a
            separate pass. Unit: bits. Default: 3.

    Example:
        >>> io = ohmtorch.IOParametersIRDropT(ir_drop_rs=0.35, inp_res=254)
        >>> config = ohmtorch.InferenceRPUConfig(forward=io)
    """

    ir_drop = 1.0
    ir_drop_rs: NonNegative = 0.15
    ir_drop_segments: Annotated[int, Ge(1), Le(4096)] = 8
    ir_drop_time_step_resolution_scale: Positive = 1.0
    ir_drop_v_read: float = 0.4005
    apply_xdep_pcm_read_noise: bool = False
    xdep_pcm_read_noise_scale: NonNegative = 1.0
    adc_quantization: bool = True
    adc_frequency: Positive = 6.24
    ir_drop_integration_sum: bool = False
    split_mode_bit_shift: Annotated[int, Ge(1)] = 3

    field_dependencies = declare_dependencies(
        require_magnitude("adc_quantization adc_frequency", "ir_drop"),
        require_flag("adc_frequency", "adc_quantization"),
        require_flag("xdep_pcm_read_noise_scale", "apply_xdep_pcm_read_noise"),
        Dependency(
            "split_mode_bit_shift",
            "mv_type",
            lambda io: io.mv_type is AnalogMVType.SPLIT_MODE,
            "set mv_type = SPLIT_MODE",
        ),
    )

    def get_supported_mv_types(self) -> tuple[AnalogMVType, ...]:
        return AnalogMVType.ONE_PASS, AnalogMVType.SPLIT_MODE, AnalogMVType.BIT_WISE

    def check(self) -> None:
        super().check()
        if self.is_exact:
            return
        self.require(
            get_dac(self).step,
            "inp_res and inp_bound should be positive and finite, to define the time steps",
        )
        for name in _UNSUPPORTED_FIELDS:
            value = getattr(self, name)
            default = getattr(IOParameters, name)
            self.require(
                math.isclose(value, default) if isinstance(value, float) else value is default,
                f"{name} = {value} is not supported by the time-stepped model",
            )
        self.require(
            math.isclose(self.ir_drop_g_ratio, IOParameters.ir_drop_g_ratio)
            or self.ir_drop_rs != IOParametersIRDropT.ir_drop_rs,
            "the time-stepped model takes its wires from ir_drop_rs, not from ir_drop_g_ratio",
        )
        self.require(
            not self.apply_xdep_pcm_read_noise or self.ir_drop,
            "apply_xdep_pcm_read_noise needs an ir_drop above 0",
        )
        if self.mv_type is not AnalogMVType.ONE_PASS:
            bit_count = int(get_dac(self).max_level).bit_length()
            self.require(
                self.mv_type is AnalogMVType.BIT_WISE or self.split_mode_bit_shift < bit_count,
                f"split_mode_bit_shift should be below the {bit_count} bits of a code's magnitude",
            )

    def get_input_passes(self) -> list[InputPass]:
        max_code = get_dac(self).max_level
        if self.mv_type is AnalogMVType.BIT_WISE:
            return [InputPass(2.0**bit, 1.0) for bit in range(int(max_code).bit_length())]
        if self.mv_type is AnalogMVType.SPLIT_MODE:
            base = 2.0**self.split_mode_bit_shift
            return [InputPass(1.0, base - 1), InputPass(base, max_code // base)]
        return [InputPass(1.0, max_code)]


def compute_time_stepped_current(
    io: IOParametersIRDropT, mvm: MVMContext, encoded: EncodedInput, pass_index: int
) -> Quantity:
    """Return the output of one pass, from the operands of `compute_effective_currents`.

    Without those operands, as in training mode, return the exact product.
    """
    ctx = mvm.ctx
    codes = extract_pass_codes(io, encoded.levels, pass_index)
    if not ctx.has_buffer("stepped_gain_0"):
        return mvm.reductions.dot(mvm.weight, codes, encoded.precision) * encoded.unit
    max_code = io.get_input_passes()[pass_index].max_code
    step_count = max(1.0, float(round(max_code * io.ir_drop_time_step_resolution_scale)))
    pulse_width = minimum(ceil(abs(codes) * (step_count / max_code) - 1e-4), step_count + 1)
    if not io.ir_drop_integration_sum:
        end_correction = to_float(pulse_width > 0.0) - to_float(pulse_width > step_count)
        pulse_width = pulse_width + 0.5 * end_correction
    # With read noise, each pass has a separate matrix.
    matrix_index = pass_index if io.apply_xdep_pcm_read_noise else 0
    output = 0.0
    pair_index = 0
    while ctx.has_buffer(f"stepped_gain_{pair_index}"):
        cell_current = ctx.load(f"stepped_currents_{pair_index}", matrix_index, ctx.row, ctx.column)
        idle_current = ctx.load(
            f"stepped_rest_{pair_index}", matrix_index, ctx.column_tile, ctx.row
        )
        signal_charge = mvm.reductions.dot(cell_current, sign(codes) * pulse_width, Precision.FULL)
        charge = signal_charge + idle_current * (step_count + 1)
        if io.adc_quantization:
            charge = trunc(charge * (io.adc_frequency / 100)) * (100 / io.adc_frequency)
        output = output + charge * ctx.load(f"stepped_gain_{pair_index}", *ctx.tile)
        pair_index += 1
    return output * (encoded.unit * max_code / step_count / _SWING_VOLTAGE)


def add_read_noise(
    io: IOParametersIRDropT, g_plus: Tensor, g_minus: Tensor, mean_codes: Tensor
) -> tuple[Tensor, Tensor]:
    """Add Gaussian noise to the larger conductance of each pair, and return the pair.

    The standard deviation is slope·|g_plus − g_minus| + offset, in µS. The slope and the offset
    are polynomials in log₁₀(`mean_codes`).
    """
    log_mean_codes = mean_codes.where(mean_codes > 0, 1).log10()
    magnitude = (g_plus - g_minus).abs()
    slope = polynomial(_READ_NOISE_SLOPE, log_mean_codes)
    std = slope * magnitude + polynomial(_READ_NOISE_OFFSET, log_mean_codes)
    noise = io.xdep_pcm_read_noise_scale * std * torch.randn_like(magnitude)
    return g_plus + noise * (g_plus >= g_minus), g_minus + noise * (g_plus < g_minus)


def compute_effective_currents(
    io: IOParametersIRDropT, g_plus: Tensor, g_minus: Tensor, wire_length: int
) -> tuple[Tensor, Tensor]:
    """Solve the resistor ladders of one tile.

    The inputs are centered on a wire of `wire_length` cells. Even outputs are sensed at the end
    of the wire, and odd outputs at its start.

    Returns:
        The current that each cell adds while its input is active, and the current of each output
        while all inputs are inactive, both in µA.
    """
    output_count, input_count = g_plus.shape
    segment_count = io.ir_drop_segments
    rows_per_segment = math.ceil(max(wire_length, input_count) / segment_count)
    first_row = (rows_per_segment * segment_count - input_count) // 2
    rows = torch.arange(first_row, first_row + input_count, device=g_plus.device)
    segment_indices = rows // rows_per_segment
    loads = g_plus.new_zeros(output_count, segment_count)
    loads = cast_to_float64(loads.index_add_(1, segment_indices, g_plus + g_minus))
    loads[1::2] = loads[1::2].flip(1)
    segment_megohms = 1e-6 * io.ir_drop * io.ir_drop_rs * rows_per_segment
    # Reduce the ladder toward the sensing node. `equivalent_load` is the conductance of all
    # segments so far, and a transmission is the fraction of the current that passes a resistor.
    equivalent_load = torch.zeros_like(loads[:, 0])
    transmissions = []
    for segment in range(segment_count):
        megohms = segment_megohms if segment < segment_count - 1 else segment_megohms / 2
        equivalent_load = equivalent_load + loads[:, segment] + 1e-12
        transmissions.append(1 / (1 + equivalent_load * megohms))
        equivalent_load = equivalent_load * transmissions[-1]
    sensed_fractions = torch.stack(transmissions[::-1], 1).cumprod(1).flip(1)
    idle_currents = (
        _IDLE_VOLTAGE * (sensed_fractions * loads).sum(1) - io.ir_drop_v_read * equivalent_load
    )
    sensed_fractions[1::2] = sensed_fractions[1::2].flip(1)
    cell_fractions = cast_like(sensed_fractions, g_plus)[:, segment_indices]
    cell_currents = _SWING_VOLTAGE * (g_plus - g_minus) * cell_fractions
    return cell_currents, cast_like(idle_currents, g_plus)
