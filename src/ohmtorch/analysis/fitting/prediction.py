"""Tabulates the steps of a device model, and predicts the reads of a trace from the table."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.analysis.fitting.arrays import FloatArray, IntArray
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.tracing.random import RandomStream

#: The relative step of finite differences. It is large because devices round fields to float32.
FINITE_DIFFERENCE_STEP = 1e-4

# Steps are evaluated on a grid of shape (noise quantiles, directions, nodes).
_QUANTILE_COUNT = 16
_NODE_COUNT = 129
#: From 0 at the lower bound to 1 at the upper bound.
_NODE_POSITIONS = torch.linspace(0, 1, _NODE_COUNT, dtype=torch.float64, device="cpu")
_IS_UP = torch.tensor([[False], [True]], device="cpu")
_QUANTILE_INDICES = torch.arange(_QUANTILE_COUNT, dtype=torch.float64, device="cpu")
_UNIFORM_QUANTILES = (_QUANTILE_INDICES[:, None, None] + 0.5) / _QUANTILE_COUNT
_UNSCALED_NORMAL_QUANTILES = torch.special.ndtri(_UNIFORM_QUANTILES)
#: Rescaled to a variance of exactly 1.
_NORMAL_QUANTILES = _UNSCALED_NORMAL_QUANTILES / _UNSCALED_NORMAL_QUANTILES.std(correction=0)


class _QuantileStream(RandomStream):
    """Returns fixed quantiles instead of random numbers, so that the table is deterministic."""

    def uniform(self) -> Tensor:
        return _UNIFORM_QUANTILES


class StepTable(NamedTuple):
    """The steps of a nominal cell, at evenly spaced weights between its bounds."""

    min_weight: float
    max_weight: float
    #: Of shape (2, nodes). Row 0 is for down pulses, and row 1 for up pulses.
    means: FloatArray
    #: The cycle-to-cycle variances, in the same layout.
    variances: FloatArray


def tabulate_steps(device: PulsedDevice) -> StepTable:
    """Tabulate the steps of a cell of `device` that has no device-to-device variation."""
    zero_stream = RandomStream(lambda: _NODE_POSITIONS.new_zeros(()))
    cell = device.draw_bounds_and_steps(lambda _: zero_stream, bias_column=False)
    device.draw_cells(cell, zero_stream)
    states = torch.lerp(cell.min_bound, cell.max_bound, _NODE_POSITIONS)
    steps = device.step(states, _IS_UP, cell, _QuantileStream(lambda: _NORMAL_QUANTILES))
    steps = steps.expand(_QUANTILE_COUNT, 2, _NODE_COUNT).numpy()
    min_weight, max_weight = (states[[0, -1]] - getattr(cell, "reference", 0.0)).tolist()
    return StepTable(min_weight, max_weight, means=steps.mean(0), variances=steps.var(0))


def predict_reads(
    steps: StepTable, pulses: IntArray, values: FloatArray, read_noise: float = math.inf
) -> FloatArray:
    """Predict each read of a trace from the earlier ones. The first read is the initial weight.

    Args:
        steps: The steps of the device model.
        pulses: The signed number of pulses before each read.
        values: The reads. NaN marks a missing read.
        read_noise: The standard deviation of a read. If it is infinite, only the first read is
            used, and the means are the noise-free response.

    Returns:
        An array of shape (2, reads): the mean and the variance of each prediction.
    """
    from ohmtorch.analysis.fitting.kalman import run_kalman_filter  # Numba is slow to import

    return run_kalman_filter(*steps, pulses, values, read_noise**2)
