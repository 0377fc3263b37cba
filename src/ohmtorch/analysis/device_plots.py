"""Plots of a device's response to programming pulses.

A trace is an array of weights whose first axis is the pulse index, and whose other axes index the
cells. `directions` has one entry for each pulse: positive for up, negative for down.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ohmtorch.algorithms.compound import Compound
from ohmtorch.analysis.pulsing import (
    compute_step_statistics,
    estimate_state_count,
    get_pulsed_devices,
    make_cycle_directions,
    make_pulsed_tile,
    simulate_pulse_response,
)
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.devices.ideal import Device
from ohmtorch.errors import ArgumentError
from ohmtorch.tiles.tile import Tile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

#: With this many changes of direction or more, shading the down pulses would hide the curves.
_SHADING_REVERSAL_LIMIT = 40
#: Limits the default number of pulses for devices with very small steps.
_MAX_STATE_COUNT = 5000
_PANEL_TITLES = "Response", "Step against weight", "Approach to the symmetry point"


def draw_response(
    axes: "Axes", trace: NDArray[np.float64], directions: ArrayLike, **style: Any
) -> None:
    """Draw each cell's weight against the pulse index, and shade the down pulses."""
    style = {"linewidth": 1, **style}
    axes.plot(trace.reshape(len(trace), -1), **style)
    is_down = np.asarray(directions) < 0
    if np.count_nonzero(np.diff(is_down)) < _SHADING_REVERSAL_LIMIT:
        axes.fill_between(
            range(len(is_down)),
            0,
            1,
            where=is_down.tolist(),
            color="0.93",
            transform=axes.get_xaxis_transform(),
            zorder=0,
        )
    axes.set(xlabel="pulses", ylabel="weight", xlim=(0, len(trace)))


def draw_steps(
    axes: "Axes",
    trace: NDArray[np.float64],
    directions: ArrayLike,
    is_up: bool,
    node_count: int = 30,
    width: float = 0.5,
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
    """Draw each cell's mean step against its weight, with a band of one standard deviation.

    Args:
        axes: The Matplotlib axes to draw into.
        trace: The weights after each pulse.
        directions: The sign of each pulse.
        is_up: Whether to draw the steps of the up pulses or those of the down pulses.
        node_count: The number of evenly spaced weights at which the statistics are computed.
        width: The width of the Gaussian smoothing window, in units of the node spacing.

    Returns:
        The weights of the nodes, the mean steps and their standard deviations.
    """
    nodes = np.linspace(trace.min(), max(trace.max(), trace.min() + 1e-6), node_count)
    means, deviations = compute_step_statistics(nodes, trace, directions, is_up, width)
    cell_means = means.reshape(node_count, -1).T
    cell_deviations = deviations.reshape(node_count, -1).T
    for cell_index, (mean, deviation) in enumerate(zip(cell_means, cell_deviations, strict=True)):
        color = f"C{cell_index}"
        axes.plot(nodes, mean, color=color, linewidth=1)
        axes.fill_between(
            nodes, mean - deviation, mean + deviation, color=color, alpha=0.12, linewidth=0
        )
    axes.axhline(0, color="0.5", linewidth=0.5)
    axes.set(xlabel="weight", ylabel="step")
    return nodes, means, deviations


def draw_symmetry(axes: "Axes", tile: Tile, pulse_count: int, read: bool = False) -> None:
    """Apply alternating up and down pulses to `tile`, and draw its weights.

    If `read` is True, the weights are measured with the tile's forward pass.
    """
    directions = make_cycle_directions(max(1, pulse_count // 2), 1)
    draw_response(axes, simulate_pulse_response(tile, directions, read), directions)
    axes.set(xlabel="pulses, up and down in turn")


def plot_device(
    device: Device | Compound | RPUConfig,
    path: str | Path | None = None,
    *,
    cells: int = 4,
    pulses: int | None = None,
) -> "Figure":
    """Simulate a few cells of a device, and plot their response to programming pulses.

    The figure has three panels:

    1. The weights during two cycles of up and down pulses. Only this panel shows write noise.
    2. The mean and the standard deviation of the step against the weight, in both directions.
    3. The weights under alternating up and down pulses. They approach the symmetry point, at
       which the up and the down step have the same size.

    Args:
        device: A pulsed device, a unit cell of pulsed devices, or a config that holds one.
        path: The image file to write. If None, the figure is not saved.
        cells: The number of simulated cells.
        pulses: The number of pulses in each direction of a cycle. The default is twice the number
            of nominal steps between the bounds, and at most 10,000.

    Returns:
        The Matplotlib figure.

    Raises:
        ArgumentError: If the device is not pulsed, or `cells` or `pulses` is less than 1.

    Example:
        >>> with ohmtorch.use_backend("torch"):
        ...     figure = ohmtorch.plot_device(ohmtorch.SoftBoundsDevice(), cells=2, pulses=5)
        >>> [axes.get_title() for axes in figure.axes]
        ['Response', 'Step against weight', 'Approach to the symmetry point']
    """
    from matplotlib.figure import Figure  # slow to import

    if isinstance(device, RPUConfig):
        device = device.device
    if pulses is None:
        pulses = 2 * min(estimate_state_count(device), _MAX_STATE_COUNT)
    if min(cells, pulses) < 1:
        raise ArgumentError(f"cells and pulses should be positive, not {cells} and {pulses}")
    figure = Figure(figsize=(13, 4), layout="constrained")
    response_axes, step_axes, symmetry_axes = figure.subplots(1, 3)
    tile = make_pulsed_tile(device, cells)
    directions = make_cycle_directions(2, pulses)

    trace = simulate_pulse_response(tile, directions)
    draw_response(response_axes, trace, directions)

    # Write noise can be much larger than the steps, so the other panels are simulated without it.
    noisy_devices = [
        pulsed_device
        for pulsed_device in get_pulsed_devices(tile.rpu_config.device)
        if vars(pulsed_device).get("write_noise_std")
    ]
    if noisy_devices:
        for noisy_device in noisy_devices:
            noisy_device.write_noise_std = 0.0
        trace = simulate_pulse_response(tile, directions)
    for is_up in True, False:
        draw_steps(step_axes, trace, directions, is_up)

    # Odd cells start at their lowest weight, and even cells at their highest.
    is_odd = np.arange(cells) % 2
    tile.set_weights(np.where(is_odd, trace.min(0)[:, 0], trace.max(0)[:, 0]))
    draw_symmetry(symmetry_axes, tile, 4 * pulses)

    for axes, title in zip(figure.axes, _PANEL_TITLES, strict=True):
        axes.set_title(title)
    figure.suptitle(type(device).__name__)
    if path is not None:
        figure.savefig(path, dpi=150)
    return figure
