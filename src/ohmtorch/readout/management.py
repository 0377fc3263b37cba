"""Noise and bound management (Gokmen, Onen and Haensch, Front. Neurosci. 11:538, 2017).

Noise management scales an input vector to the DAC's range. Bound management halves the vector and
repeats the multiplication while an output saturates the ADC.
"""

from typing import NamedTuple

from ohmtorch.readout.dac_adc import get_dac
from ohmtorch.readout.parameters import BoundManagementType, IOParameters, NoiseManagementType
from ohmtorch.readout.periphery import Periphery
from ohmtorch.tracing.ops import Quantity, maximum, minimum, to_float, where
from ohmtorch.tracing.specs import MVMContext, Reductions

#: The weight that `ABS_MAX_NP_SUM` assumes in its estimate of the largest output.
_ASSUMED_MAX_WEIGHT = 0.6
#: Weight of a new batch in the running mean of `AVERAGE_ABS_MAX`.
AVERAGE_DECAY = 0.001


class AttemptScales(NamedTuple):
    """The two divisors of an input vector in one attempt, and whether another may follow."""

    input_scale: Quantity
    halving_factor: Quantity
    may_repeat: Quantity


def compute_input_scale(
    io: IOParameters,
    management: NoiseManagementType,
    x: Quantity,
    reductions: Reductions,
    periphery: Periphery,
) -> Quantity:
    """Return the divisor of noise management. One that depends on `x` is 0 for a zero vector."""

    def apply_threshold(scale: Quantity) -> Quantity:
        return minimum(scale, io.nm_thres) if io.nm_thres > 0 else scale

    if management is NoiseManagementType.NONE:
        return 1.0
    if management is NoiseManagementType.CONSTANT:
        return io.nm_thres if io.nm_thres > 0 else 1.0
    abs_max = reductions.reduce_max(abs(x))
    if management is NoiseManagementType.ABS_MAX:
        return apply_threshold(abs_max)
    if management is NoiseManagementType.MAX:
        signed_max = reductions.reduce_max(x)
        return where(signed_max > 0.0, apply_threshold(signed_max), to_float(abs_max > 0.0))
    if management is NoiseManagementType.AVERAGE_ABS_MAX:
        average = periphery.load_tile_value("average_peak")
        return where(average > 0.0, average, abs_max)  # The average is 0 before any training.
    positive_sum = reductions.reduce_sum(maximum(x, 0.0))
    negative_sum = reductions.reduce_sum(maximum(-x, 0.0))
    worst_case = maximum(positive_sum, negative_sum) * (_ASSUMED_MAX_WEIGHT / io.output_range)
    dac_step = get_dac(io).step
    if dac_step:
        worst_case = minimum(worst_case, apply_threshold(abs_max) * (io.max_bm_res / dac_step))
    return maximum(apply_threshold(abs_max), worst_case)


def compute_attempt_scales(
    io: IOParameters, x: Quantity, mvm: MVMContext, periphery: Periphery
) -> AttemptScales:
    """Return the scales of noise and bound management for attempt `mvm.attempt`."""
    input_scale = compute_input_scale(io, io.noise_management, x, mvm.reductions, periphery)
    if io.bound_management is BoundManagementType.NONE:
        return AttemptScales(input_scale, halving_factor=1.0, may_repeat=False)
    halving_count = mvm.attempt
    worst_case = NoiseManagementType.ABS_MAX_NP_SUM
    tries_worst_case = io.bound_management is BoundManagementType.ITERATIVE_WORST_CASE
    if tries_worst_case and io.noise_management not in (NoiseManagementType.NONE, worst_case):
        # The first repeat changes the input scale instead of halving.
        is_repeat = mvm.attempt > 0
        worst_case_scale = compute_input_scale(io, worst_case, x, mvm.reductions, periphery)
        input_scale = where(is_repeat, worst_case_scale, input_scale)
        halving_count = maximum(mvm.attempt - 1, 0)
    max_factor = float(io.max_bm_factor)
    dac_step = get_dac(io).step
    if dac_step:
        max_factor = min(max_factor, io.max_bm_res / dac_step)
    halving_factor = to_float(1 << halving_count)
    return AttemptScales(input_scale, halving_factor, may_repeat=halving_factor <= max_factor)
