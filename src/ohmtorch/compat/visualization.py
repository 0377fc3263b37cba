"""aihwkit's plotting functions, which draw into pyplot's figures.

Common arguments:
    device: A pulsed device, a compound of them, or a config that has one.
    direction: The direction of each pulse: positive for up, negative for down.
    n_loops: The number of up-and-down cycles.
    n_steps: The number of pulses per direction and cycle; by default `estimate_n_steps`.
    n_traces: The number of simulated cells.
    w_init: The initial weight; None means the lower bound.
    w_noise: The standard deviation of the read noise, in units of the weight.
    w_trace: The weights after each pulse, of shape (pulses, outputs, inputs).
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from numpy.typing import ArrayLike, NDArray
from torch import nn

from ohmtorch.analysis import pulsing
from ohmtorch.analysis.device_plots import draw_response, draw_steps, draw_symmetry
from ohmtorch.config.base import Settings
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.effective_weights import compute_target_weights
from ohmtorch.crossbar.matrices import broadcast_to_cells, get_working_matrix
from ohmtorch.errors import TileError
from ohmtorch.nn.linear import AnalogTile
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.noise_models.base import BaseNoiseModel
from ohmtorch.noise_models.pcm import PCMLikeNoiseModel
from ohmtorch.readout.parameters import BoundManagementType, IOParameters, WeightNoiseType
from ohmtorch.tiles.tile import Tile

__all__ = [
    "compute_pulse_response",
    "compute_pulse_statistics",
    "estimate_n_steps",
    "get_tile_for_plotting",
    "plot_device",
    "plot_device_compact",
    "plot_device_symmetry",
    "plot_model_programming_error",
    "plot_programming_error",
    "plot_pulse_response",
    "plot_pulse_statistics",
    "plot_response_overview",
    "plot_weight_drift",
]

type FloatArray = NDArray[np.float64]


def estimate_n_steps(rpu_config: RPUConfig) -> int:
    """Return the approximate number of pulses that move a cell across its range."""
    return pulsing.estimate_state_count(rpu_config.device)


def get_tile_for_plotting(
    rpu_config: RPUConfig,
    n_traces: int,
    use_cuda: bool = False,
    noise_free: bool = False,
    w_init: float | None = None,
) -> AnalogTile:
    """Return a tile of shape (n_traces, 1) on which each update applies one pulse.

    `noise_free` removes the cycle-to-cycle noise and makes the forward pass exact.
    """
    forward = None if noise_free else rpu_config.forward
    tile = pulsing.make_pulsed_tile(rpu_config.device, n_traces, w_init, noise_free, forward)
    return tile.cuda() if use_cuda else tile


def compute_pulse_response(
    analog_tile: Tile, direction: ArrayLike, use_forward: bool = False
) -> FloatArray:
    """Apply the pulses and return `w_trace`, read through the forward pass if `use_forward`."""
    return pulsing.simulate_pulse_response(analog_tile, direction, use_forward)


def plot_pulse_response(
    analog_tile: Tile, direction: ArrayLike, use_forward: bool = False
) -> FloatArray:
    """Draw the result of `compute_pulse_response` into the current axes, and return it."""
    axes = plt.gca()
    trace = compute_pulse_response(analog_tile, direction, use_forward)
    draw_response(axes, trace, direction)
    return trace


def compute_pulse_statistics(
    w_nodes: FloatArray,
    w_trace: FloatArray,
    direction: ArrayLike,
    up_direction: bool,
    smoothness: float = 0.5,
) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the standard deviation of each cell's steps near the weights `w_nodes`.

    `smoothness` is the width of the Gaussian averaging window, in units of the node spacing.
    """
    return pulsing.compute_step_statistics(w_nodes, w_trace, direction, up_direction, smoothness)


def plot_pulse_statistics(
    w_trace: FloatArray,
    direction: ArrayLike,
    up_direction: bool,
    num_nodes: int = 100,
    smoothness: float = 0.5,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Draw the step size against the weight. Return the nodes, means and standard deviations."""
    return draw_steps(plt.gca(), w_trace, direction, up_direction, num_nodes, smoothness)


def plot_response_overview(
    rpu_config: RPUConfig,
    n_loops: int = 5,
    n_steps: int | None = None,
    n_traces: int = 5,
    use_cuda: bool = False,
    smoothness: float = 0.1,
) -> None:
    """Draw a new figure with the pulse response, the up steps and the down steps."""
    directions = pulsing.make_cycle_directions(n_loops, n_steps or estimate_n_steps(rpu_config))
    figure = plt.figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplot_mosaic([["response", "response"], ["up", "down"]])
    tile = get_tile_for_plotting(rpu_config, n_traces, use_cuda)
    trace = compute_pulse_response(tile, directions, use_forward=True)
    draw_response(panels["response"], trace, directions)
    panels["response"].set_title(type(rpu_config.device).__name__)
    for name in ("up", "down"):
        draw_steps(panels[name], trace, directions, is_up=name == "up", width=5 * smoothness)
        panels[name].set_title(name)


def _make_plotting_config(device: Any, w_noise: float) -> RPUConfig:
    """Return a config whose forward pass is exact except for the read noise `w_noise`."""
    forward = IOParameters(inp_res=-1, out_res=-1, out_noise=0.0, out_bound=-1, w_noise=w_noise)
    forward.w_noise_type = WeightNoiseType.ADDITIVE_CONSTANT
    forward.bound_management = BoundManagementType.NONE
    return RPUConfig(device.device if isinstance(device, RPUConfig) else device, forward)


def plot_device(device: Settings, w_noise: float = 0.0, **kwargs: Any) -> None:
    """Call `plot_response_overview` for a device, with any further arguments."""
    plot_response_overview(_make_plotting_config(device, w_noise), **kwargs)


def plot_device_compact(
    device: Settings,
    w_noise: float = 0.0,
    n_steps: int | None = None,
    n_traces: int = 3,
    n_loops: int = 2,
    w_init: float | None = None,
    use_cuda: bool = False,
    axes: Axes | None = None,
    **plot_kwargs: Any,
) -> Figure | SubFigure:
    """Draw the pulse response into `axes`, and return the figure.

    Without `axes`, a new figure shows the response in its first axes and the steps in its second.
    """
    config = _make_plotting_config(device, w_noise)
    directions = pulsing.make_cycle_directions(n_loops, n_steps or estimate_n_steps(config))
    tile = get_tile_for_plotting(config, n_traces, use_cuda, w_init=w_init)
    trace = compute_pulse_response(tile, directions, use_forward=True)
    if axes is None:
        _, (axes, step_axes) = plt.subplots(
            1, 2, figsize=(12, 4), width_ratios=(3, 1), layout="constrained"
        )
        draw_steps(step_axes, trace, directions, is_up=True)
        draw_steps(step_axes, trace, directions, is_up=False)
    draw_response(axes, trace, directions, **plot_kwargs)
    axes.set_title(type(config.device).__name__)
    return axes.figure


def plot_device_symmetry(
    device: Settings,
    w_noise: float = 0.0,
    n_pulses: int = 10000,
    n_traces: int = 3,
    use_cuda: bool = False,
    w_init: float = 1.0,
) -> None:
    """Draw a new figure in which alternating pulses move the cells to their symmetry points."""
    config = _make_plotting_config(device, w_noise)
    tile = get_tile_for_plotting(config, n_traces, use_cuda, w_init=w_init)
    draw_symmetry(plt.figure(figsize=(10, 5)).gca(), tile, n_pulses, read=True)


def plot_weight_drift(
    noise_model: BaseNoiseModel | None = None,
    t_inference_list: ArrayLike | None = None,
    w_inits: ArrayLike | None = None,
    n_repeats: int = 25,
) -> None:
    """Draw a new figure with the mean and the standard deviation of drifting weights over time.

    Args:
        noise_model: By default a `PCMLikeNoiseModel`.
        t_inference_list: The times in seconds; by default 15 from 1 to 1e7.
        w_inits: The target weights; by default 9 from -1 to 1.
        n_repeats: The number of cells per target weight.
    """
    noise_model = noise_model or PCMLikeNoiseModel()
    axes = plt.figure().gca()
    times = np.geomspace(1, 1e7, 15) if t_inference_list is None else np.asarray(t_inference_list)
    targets = torch.as_tensor(np.linspace(-1, 1, 9) if w_inits is None else w_inits).flatten()
    programmed, drift_state = noise_model.apply_programming_noise(
        targets.float().repeat(n_repeats, 1)
    )
    drifted = torch.stack(
        [noise_model.apply_drift_noise(programmed, drift_state, float(time)) for time in times]
    )
    for mean, std in zip(drifted.mean(1).T.numpy(), drifted.std(1).T.numpy(), strict=True):
        axes.fill_between(times, mean - std, mean + std, alpha=0.2)
        axes.plot(times, mean)
    axes.set(xscale="log", xlabel="time after programming (s)", ylabel="weight")


def _draw_rms_errors(
    axes: Axes | None, targets: ArrayLike, actual: ArrayLike, bin_count: int, **style: Any
) -> Axes:
    """Draw the root mean square of `actual - targets` for each bin of target weights."""
    axes = axes or plt.gca()
    flat_targets = np.ravel(targets)
    squared_errors = (np.ravel(actual) - flat_targets) ** 2
    counts, edges = np.histogram(flat_targets, bin_count)
    error_sums, _ = np.histogram(flat_targets, edges, weights=squared_errors)
    centers = (edges[1:] + edges[:-1]) / 2
    is_occupied = counts > 0
    axes.plot(centers[is_occupied], np.sqrt(error_sums[is_occupied] / counts[is_occupied]), **style)
    axes.set(xlabel="target weight", ylabel="rms error")
    return axes


def plot_programming_error(
    config: Any,
    w_range: tuple[float, float] = (-1.0, 1.0),
    w_init: float | None = None,
    n_rows: int = 100,
    realistic_read: bool = False,
    n_bins: int = 101,
    use_cuda: bool = False,
    label: str | None = None,
    axes: Axes | None = None,
    t_inference: float | None = None,
    **kwargs: Any,
) -> Axes:
    """Program a tile, and draw the root-mean-square error against the target weight.

    Args:
        config: A config or a device.
        w_range: The lowest and the highest target weight.
        w_init: As in `program_weights`; by default 0.01.
        n_rows: The number of cells per target weight.
        realistic_read: Whether to estimate the weights through the forward pass.
        n_bins: The number of target weights.
        use_cuda: Whether to simulate on the GPU.
        label: The line's label.
        axes: The axes to draw into; by default the current ones.
        t_inference: The time of drift after programming, in seconds, if any.
        **kwargs: Further arguments of `program_weights`.

    Returns:
        The axes.
    """
    rpu_config = config if isinstance(config, RPUConfig) else RPUConfig(config)
    tile = AnalogTile(n_rows, n_bins, rpu_config).to("cuda" if use_cuda else "cpu")
    targets = torch.linspace(*w_range, n_bins).repeat(n_rows, 1)
    tile.set_weights(targets)
    tile.program_weights(w_init=0.01 if w_init is None else w_init, **kwargs)
    if t_inference is not None:
        tile.drift_weights(t_inference)
    actual, _ = tile.eval().get_weights(realistic=realistic_read)
    return _draw_rms_errors(axes, targets.numpy(), actual.numpy(), n_bins, label=label)


@torch.no_grad()
def plot_model_programming_error(
    analog_model: nn.Module,
    n_bins: int = 51,
    apply_weight_scaling: bool = False,
    axes: Axes | None = None,
    **kwargs: Any,
) -> Axes | None:
    """Draw each layer's root-mean-square programming error against the target weight.

    Args:
        analog_model: A model whose analog layers are programmed.
        n_bins: The number of bins of target weights.
        apply_weight_scaling: Whether to multiply the weights by the mapping scales.
        axes: The axes to draw into; by default the current ones.
        **kwargs: Further arguments of `Axes.plot`.

    Returns:
        The axes.

    Raises:
        TileError: If a layer is not programmed.
    """
    for name, layer in AnalogLayerBase.named_analog_layers(analog_model):
        crossbar = layer.get_synced_crossbar()
        operands = crossbar.get_operands()
        if PROGRAMMED_WEIGHT not in operands and "programming_target" not in operands:
            raise TileError(f"{name or 'the layer'} is not programmed")
        matrix = get_working_matrix(crossbar, layer.weight, layer.bias)
        weights = compute_target_weights(crossbar, matrix)
        if PROGRAMMED_WEIGHT in operands:
            targets = weights
            actual = operands[PROGRAMMED_WEIGHT]
        else:  # closed-loop programming changes the weights themselves
            targets = operands["programming_target"]
            actual = weights
        if apply_weight_scaling:
            scales = broadcast_to_cells(crossbar, crossbar.mapping_scales)
            targets = targets * scales
            actual = actual * scales
        style = {"label": name, **kwargs}
        axes = _draw_rms_errors(
            axes, targets.numpy(force=True), actual.numpy(force=True), n_bins, **style
        )
    return axes
