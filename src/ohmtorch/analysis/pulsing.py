"""Simulates a device's response to single pulses."""

import copy
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ohmtorch.algorithms.mixed_precision import MixedPrecisionCompound
from ohmtorch.algorithms.samples import Samples
from ohmtorch.algorithms.update import PulseType, UpdateParameters
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.matrices import compute_scaled_weights
from ohmtorch.crossbar.updates import apply_samples
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.errors import ArgumentError
from ohmtorch.nn.linear import AnalogTile
from ohmtorch.readout.parameters import IOParameters
from ohmtorch.tiles.tile import Tile

#: A learning rate of this many steps makes every line fire in a pulse train of one slot.
_SATURATING_STEP_COUNT = 1000
#: A node has statistics only if the Gaussian weights of its steps sum to more than this.
_MIN_WEIGHT_SUM = 0.1


def get_pulsed_devices(device: object) -> list[PulsedDevice]:
    """Return the devices of a compound, or else `device` itself. All have to be pulsed."""
    devices: list[Any] = getattr(device, "unit_cell_devices", [])
    if not devices:
        devices = [getattr(device, "device", device)]
    if not all(isinstance(inner_device, PulsedDevice) for inner_device in devices):
        raise ArgumentError(f"{type(device).__name__} takes no pulses")
    return devices


def estimate_state_count(device: object) -> int:
    """Return the approximate number of pulses that take a cell across its range."""
    last_device = get_pulsed_devices(device)[-1]
    weight_range = last_device.w_max - last_device.w_min
    return max(2, math.ceil(weight_range / last_device.granularity() - 1e-6))


def make_pulsed_tile(
    device: Any,
    cell_count: int,
    initial_weight: float | None = None,
    noise_free: bool = False,
    forward: IOParameters | None = None,
) -> AnalogTile:
    """Return a tile of one column, on which each update is one pulse.

    Args:
        device: A pulsed device or a compound. The tile gets a copy.
        cell_count: The number of cells.
        initial_weight: The weight of all cells; by default the lower bound.
        noise_free: Whether to remove the cycle-to-cycle noise. Device-to-device variation stays.
        forward: The readout; by default a perfect one.
    """
    device = copy.deepcopy(device)
    device.clear_assigned_fields()  # this tile does not provide every field's context
    if noise_free:
        for pulsed_device in get_pulsed_devices(device):
            fields = vars(pulsed_device)
            fields.update({name: 0.0 for name in fields if name.endswith("_std")})
    config = RPUConfig(
        device=device,
        forward=forward or IOParameters(is_perfect=True),
        update=UpdateParameters(desired_bl=1, pulse_type=PulseType.STOCHASTIC_COMPRESSED),
    )
    tile = AnalogTile(out_size=cell_count, in_size=1, rpu_config=config)
    last_device = get_pulsed_devices(device)[-1]
    if initial_weight is None:
        initial_weight = min(last_device.w_min, -last_device.w_max)
    tile.set_weights(torch.full((cell_count, 1), initial_weight))
    # Mixed precision accumulates the update, so a higher rate would cause more than one pulse.
    step_count = 1 if isinstance(device, MixedPrecisionCompound) else _SATURATING_STEP_COUNT
    tile.set_learning_rate(last_device.granularity() * step_count)
    return tile


def simulate_pulse_response(
    tile: Tile, directions: ArrayLike, read: bool = False
) -> NDArray[np.float64]:
    """Pulse all cells of `tile`, and return the weights after each pulse, (pulses, out, in).

    Args:
        directions: For each pulse, a positive number for up or a negative one for down.
        read: Whether to measure the weights through the forward pass.
    """
    signs = np.sign(directions).tolist()
    weight = tile.layer.weight
    trace = []
    with tile.open_crossbar(writes=True) as crossbar:  # once, because it costs more than a pulse
        x = tile.to_input_matrix(crossbar, weight.new_ones(1, tile.in_size))
        batches = {
            sign: [Samples.from_matrices(x, -sign * x.new_ones(1, tile.out_size), {})]
            for sign in (-1, 0, 1)
        }
        probes = tile.to_input_matrix(crossbar, weight.new_ones(tile.in_size).diag())
        for sign in signs:
            apply_samples(crossbar, batches[sign], crossbar.host_state.learning_rate)
            if read:
                trace.append(tile.multiply_rows(crossbar, probes).T)
            else:
                trace.append(compute_scaled_weights(crossbar).clone())
    return torch.stack(trace)[..., : tile.in_size].cpu().double().numpy()


def make_cycle_directions(cycle_count: int, pulse_count: int) -> NDArray[np.float64]:
    """Return the directions of cycles that have `pulse_count` pulses up, then as many down."""
    return np.tile(np.repeat([1.0, -1.0], pulse_count), cycle_count)


def compute_step_statistics(
    nodes: NDArray[np.float64],
    trace: NDArray[np.float64],
    directions: ArrayLike,
    is_up: bool,
    width: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and the standard deviation of each cell's step size near each node.

    Each step is weighted by a Gaussian of the distance between its initial weight and the node.
    Both results are (nodes, out, in), and NaN where a cell has no step near a node.

    Args:
        nodes: Equally spaced weights.
        trace: The weights after each pulse, (pulses, out, in).
        directions: The direction of each pulse.
        is_up: Whether to take the upward steps or the downward ones.
        width: The Gaussian's standard deviation, in units of the nodes' spacing.
    """
    is_selected = np.asarray(directions)[1:] * (1 if is_up else -1) > 0
    initial_weights = trace[:-1][is_selected]
    steps = np.diff(trace, axis=0)[is_selected]
    bandwidth = width * (nodes[1] - nodes[0])
    means = []
    deviations = []
    for node in nodes:
        kernel = np.exp(-0.5 * ((initial_weights - node) / bandwidth) ** 2)
        kernel_sum = np.where(kernel.sum(0) > _MIN_WEIGHT_SUM, kernel.sum(0), np.nan)
        mean = (kernel * steps).sum(0) / kernel_sum
        means.append(mean)
        deviations.append(np.sqrt((kernel * (steps - mean) ** 2).sum(0) / kernel_sum))
    return np.array(means), np.array(deviations)
