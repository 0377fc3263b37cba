"""The output currents of an array: the product, IR drop, offsets, series resistance and noise."""

import math

from ohmtorch.readout.dac_adc import Current, EncodedInput
from ohmtorch.readout.parameters import IOParameters, WeightNoiseType
from ohmtorch.readout.periphery import Periphery
from ohmtorch.tracing.ops import Quantity, sqrt, to_float
from ohmtorch.tracing.specs import MVMContext, Precision, Tolerance

#: The error that a reduced-precision product may have, as a fraction of `out_noise`.
_NOISE_ERROR_BUDGET = 0.01
#: The relative error of a product with `Precision.ROUGH`.
_ROUGH_RELATIVE_ERROR = 1.6e-3


def compute_array_current(
    io: IOParameters,
    mvm: MVMContext,
    weight: Quantity,
    weight_unit: float,
    encoded: EncodedInput,
    periphery: Periphery,
) -> Current:
    """Multiply the matrix `weight * weight_unit` by an input, with all array non-idealities."""
    current_unit = weight_unit * encoded.unit
    max_error = _NOISE_ERROR_BUDGET * io.out_noise / current_unit
    tolerance = _make_tolerance(encoded.max_level, max_error)
    product = mvm.reductions.dot(weight, encoded.levels, encoded.precision, tolerance)
    has_offsets = periphery.has_buffer("v_offset")
    if not (io.has_array_nonidealities or has_offsets):
        return Current(product, current_unit)
    current = product * current_unit
    if weight_unit != 1:
        weight = weight * weight_unit
    if io.ir_drop:
        drop = _compute_ir_drop(io, mvm, weight, encoded, periphery.max_input_count)
        current = current - io.ir_drop * drop
    if io.r_series or has_offsets:
        offset = periphery.load_output_value("v_offset") if has_offsets else 0.0
        level_sum = mvm.reductions.dot(1.0, encoded.levels, encoded.precision)
        reference = -io.v_offset_w_min * encoded.unit * level_sum
        signal_line = (1 - offset) * _apply_series_resistance(io, current + reference)
        reference_line = (1 + offset) * _apply_series_resistance(io, reference)
        current = signal_line - reference_line
    if io.w_noise:
        cell_variance = abs(weight) if io.w_noise_type is WeightNoiseType.PCM_READ else 1.0
        squared_levels = encoded.levels * encoded.levels
        tolerance = _make_tolerance(encoded.max_level**2)
        std = sqrt(mvm.reductions.dot(cell_variance, squared_levels, Precision.ROUGH, tolerance))
        current = current + io.w_noise * encoded.unit * std * mvm.output_stream.normal()
    return Current(current)


def _make_tolerance(max_level: float, max_error: float = math.inf) -> Tolerance | None:
    """Allow `max_error` in a product with integer inputs; None if `max_level` is 0 (unknown)."""
    return Tolerance(max_level, max_error / max_level) if max_level else None


def _compute_ir_drop(
    io: IOParameters, mvm: MVMContext, weight: Quantity, encoded: EncodedInput, max_input_count: int
) -> Quantity:
    """Approximate the current that output i loses to wire resistance:

        c·Σⱼ Wᵢⱼ·(1 − (1 − j/n)²)·uⱼ,  c = a/2 − a²/5 + a³/20,  a = (n/Γ)·Σⱼ|Wᵢⱼ·uⱼ|,

    where W is the weight matrix, u the input, n the tile's input count and Γ is `ir_drop_g_ratio`
    (Rasch et al., Nat. Commun. 14:5282, 2023).
    """
    first_input, input_count = mvm.ctx.get_tile_range(columns=not mvm.ctx.transposed)
    position_factor = 1 - (1 - to_float(mvm.ctx.input - first_input) / to_float(input_count)) ** 2
    if encoded.precision is Precision.NOISY_CODES and _allows_rough_ir_drop(io, max_input_count):
        load_precision = Precision.ROUGH
        drop_precision = Precision.ROUGH
        tolerance = _make_tolerance(encoded.max_level)
    else:
        load_precision = encoded.precision
        drop_precision = Precision.FULL
        tolerance = None
    magnitude = abs(encoded.levels)
    total_current = mvm.reductions.dot(abs(weight), magnitude, load_precision, tolerance)
    load = to_float(input_count) * (encoded.unit / io.ir_drop_g_ratio) * total_current
    weighted_sum = mvm.reductions.dot(
        weight, position_factor * encoded.levels, drop_precision, tolerance
    )
    weighted_current = weighted_sum * encoded.unit
    return load * (0.5 + load * (-0.2 + load * 0.05)) * weighted_current


def _allows_rough_ir_drop(io: IOParameters, input_count: int) -> bool:
    """Whether `Precision.ROUGH` stays in the error budget, for outputs within `out_bound`."""
    typical_output = io.out_bound / 3
    relative_drop = io.ir_drop * 0.5 * input_count**1.5 * typical_output / io.ir_drop_g_ratio
    error = relative_drop * typical_output * _ROUGH_RELATIVE_ERROR
    return 0 < error < _NOISE_ERROR_BUDGET * io.out_noise


def _apply_series_resistance(io: IOParameters, current: Quantity) -> Quantity:
    return current / (1 + io.r_series * abs(current)) if io.r_series else current
