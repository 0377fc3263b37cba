"""An extended Kalman filter whose state is the weight of one device.

Step noise (process noise) accumulates in the weight and read noise (measurement noise) does not,
so the filter can separate them. It interpolates a table of steps and works for any device model.
"""

import math

import numba
import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray, IntArray


@numba.njit(cache=True, nogil=True, error_model="numpy")
def run_kalman_filter(
    min_weight: float,
    max_weight: float,
    step_means: FloatArray,
    step_variances: FloatArray,
    pulses: IntArray,
    values: FloatArray,
    read_variance: float,
) -> FloatArray:
    """Predict each read from the earlier ones. The first read is the initial weight.

    Args:
        min_weight: The lower bound of the device.
        max_weight: The upper bound of the device.
        step_means: The mean step, of shape (2, nodes). Row 0 is for down pulses and row 1 for up
            pulses. The nodes are evenly spaced between the bounds.
        step_variances: The variance of the step, in the same layout.
        pulses: The signed number of pulses before each read.
        values: The reads. NaN marks a missing read.
        read_variance: The variance of the read noise. If infinite, reads cause no correction.

    Returns:
        An array of shape (2, reads): the mean and the variance of each prediction.
    """
    predictions = np.empty((2, len(values)))
    interval_count = step_means.shape[1] - 1
    nodes_per_weight = interval_count / max(max_weight - min_weight, 1e-30)
    weight = min(max(values[0], min_weight), max_weight)
    variance = read_variance
    predictions[0, 0] = weight
    predictions[1, 0] = read_variance
    for read_index in range(1, len(values)):
        # Prediction: propagate the weight and its variance through each pulse.
        row = int(pulses[read_index] > 0)
        for _ in range(abs(pulses[read_index])):
            position = (weight - min_weight) * nodes_per_weight
            node = min(int(position), interval_count - 1) if position > 0 else 0
            fraction = position - node
            mean_difference = step_means[row, node + 1] - step_means[row, node]
            variance_difference = step_variances[row, node + 1] - step_variances[row, node]
            weight += step_means[row, node] + fraction * mean_difference
            variance *= (1 + mean_difference * nodes_per_weight) ** 2
            variance += step_variances[row, node] + fraction * variance_difference
            if not min_weight <= weight <= max_weight:
                # Clipping at a bound also removes variance, the more the larger the overshoot.
                overshoot = max(min_weight - weight, weight - max_weight)
                weight = min(max(weight, min_weight), max_weight)
                if variance < math.inf:
                    variance *= variance / (variance + 4 * overshoot**2)
        predictions[0, read_index] = weight
        predictions[1, read_index] = variance + read_variance

        # Correction: move the estimate towards the read.
        if read_variance < math.inf and not math.isnan(values[read_index]):
            gain = variance / (variance + read_variance)
            weight += gain * (values[read_index] - weight)
            weight = min(max(weight, min_weight), max_weight)
            variance *= 1 - gain
    return predictions
