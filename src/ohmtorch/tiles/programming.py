"""Programs a tile, lets it drift, and estimates its weights through the analog readout."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.config import get_noise_model
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import get_output_scales, get_working_matrix
from ohmtorch.crossbar.weight_storage import update_checksum
from ohmtorch.crossbar.weight_writes import write_stored_weights
from ohmtorch.errors import ArgumentError, ShapeError, validate_range
from ohmtorch.programming.closed_loop import (
    ClosedLoopOptions,
    estimate_weights,
    get_programming_target,
    program_closed_loop,
)
from ohmtorch.programming.programmed_state import (
    drift_crossbar,
    get_programmed_tiles,
    program_crossbar,
)
from ohmtorch.tiles.access import TilePosition, get_physical_tiles, join_tiles, open_tile
from ohmtorch.tiles.products import convert_inputs, convert_vectors, multiply_vectors
from ohmtorch.tiles.weights import get_weights


def program_with_pulses(
    tile: TilePosition,
    from_reference: bool,
    x_values: Tensor | None,
    w_init: float | Tensor,
    options: ClosedLoopOptions,
) -> None:
    """Program each physical tile in a closed loop; see `Tile.program_weights`."""
    for name, value in options._asdict().items():
        validate_range(name, value)
    physical_tiles = get_physical_tiles(tile)
    if len(physical_tiles) > 1 and (x_values is not None or isinstance(w_init, Tensor)):
        raise ArgumentError(
            "x_values and a tensor w_init apply to a single tile, but the layer has "
            f"{len(physical_tiles)}"
        )
    for physical_tile in physical_tiles:
        with open_tile(physical_tile, writes=True) as crossbar:
            target = get_programming_target(crossbar, from_reference)
            if x_values is None:
                probes = torch.eye(target.shape[1], dtype=target.dtype, device=target.device)
            else:
                probes = convert_inputs(physical_tile, crossbar, x_values.to(target.device))
            write_stored_weights(crossbar, _get_initial_weights(w_init, target))
            program_closed_loop(crossbar, target, probes, options)


def _get_initial_weights(w_init: float | Tensor, target: Tensor) -> Tensor:
    if not isinstance(w_init, Tensor):
        return torch.empty_like(target).uniform_(-validate_range("w_init", w_init), w_init)
    if w_init.shape != target.shape:
        raise ShapeError(
            f"expected w_init of shape {tuple(target.shape)}, got {tuple(w_init.shape)}"
        )
    return w_init


def program_with_noise_model(tile: TilePosition, from_reference: bool) -> None:
    """Draw new programmed state. Without `from_reference`, the old one becomes the target."""
    layer_crossbar = tile.layer.get_synced_crossbar(reprograms=False)
    if PROGRAMMED_WEIGHT in layer_crossbar._buffers and not from_reference:
        with open_tile(tile, writes=True, is_synced=True) as crossbar:
            write_stored_weights(crossbar, crossbar.get_buffer(PROGRAMMED_WEIGHT))
    _program_synced_tile(tile, layer_crossbar)


def _program_synced_tile(tile: TilePosition, layer_crossbar: Crossbar) -> None:
    if tile.tile_index is not None and not get_programmed_tiles(layer_crossbar).any():
        layer_crossbar.clear_programmed_state()  # it may have the buffers of another noise model
    with _open_programmed_state(tile) as (crossbar, matrix):
        program_crossbar(crossbar, matrix)


def drift_with_noise_model(tile: TilePosition, t_inference: float) -> None:
    """Drift the tile to `t_inference` seconds, after programming what is not yet programmed."""
    get_noise_model(tile.rpu_config).check_time(t_inference)
    layer_crossbar = tile.layer.get_synced_crossbar(reprograms=False)
    is_programmed = get_programmed_tiles(layer_crossbar)
    if not is_programmed.any():
        _program_synced_tile(tile, layer_crossbar)
    elif not is_programmed.all():
        for physical_tile in get_physical_tiles(tile):
            if not is_programmed[physical_tile.tile_index or (0, 0)]:
                _program_synced_tile(physical_tile, layer_crossbar)
    with _open_programmed_state(tile) as (crossbar, _):
        drift_crossbar(crossbar, float(t_inference))


@contextlib.contextmanager
def _open_programmed_state(tile: TilePosition) -> Iterator[tuple[Crossbar, Tensor]]:
    """Yield a synchronized tile's crossbar and matrix, for changes that keep the target weights."""
    if tile.tile_index is not None:
        with open_tile(tile, writes=True, is_synced=True) as crossbar:
            yield crossbar, crossbar.analog_weight
        return
    layer = tile.layer
    crossbar = layer.analog_module
    with torch.no_grad():
        matrix = get_working_matrix(crossbar, layer.weight, layer.bias)
        yield crossbar, matrix
        if crossbar.plan.uses_layer_weight:
            update_checksum(crossbar, matrix)


def read_weights(
    tile: TilePosition, apply_weight_scaling: bool, x_values: Tensor | None, over_sampling: int
) -> tuple[Tensor, Tensor | None]:
    """Return least-squares estimates of the weight and of an analog bias, on the CPU."""
    physical_tiles = get_physical_tiles(tile)
    if len(physical_tiles) > 1 and x_values is not None:
        raise ArgumentError(
            f"x_values applies to a single tile, but the layer has {len(physical_tiles)}"
        )
    blocks = [
        _estimate_matrix(physical_tile, apply_weight_scaling, x_values, over_sampling)
        for physical_tile in physical_tiles
    ]
    plan = tile.layer.analog_module.plan
    matrix = join_tiles(blocks, plan.tiling) if len(blocks) > 1 else blocks[0]
    if plan.has_bias_column:
        return matrix[:, :-1].clone(), matrix[:, -1].clone()
    if tile.digital_bias_parameter is None:
        return matrix, None
    return matrix, get_weights(tile, apply_weight_scaling=True)[1]


def _estimate_matrix(
    tile: TilePosition, apply_weight_scaling: bool, x_values: Tensor | None, over_sampling: int
) -> Tensor:
    """Return the estimate for one physical tile, with an analog bias as its last column."""
    layer = tile.layer
    device = layer.weight.device
    with open_tile(tile) as crossbar:
        has_analog_bias = crossbar.plan.has_bias_column
        column_count = tile.in_size + has_analog_bias
        if x_values is None:
            probe_count = max(0, over_sampling) * column_count
            x_values = torch.randn(probe_count, tile.in_size, device=device)
        probes = convert_vectors(tile, x_values.to(device), tile.in_size)
        if len(probes) < column_count:
            raise ArgumentError(f"{len(probes)} probes cannot determine {column_count} columns")
        outputs = multiply_vectors(tile, crossbar, convert_inputs(tile, crossbar, probes))
        matrix = estimate_weights(probes, outputs, has_analog_bias)
        if not apply_weight_scaling:
            for scales in crossbar.mapping_scales, get_output_scales(crossbar):
                if scales is not None:
                    matrix = matrix / scales.T.cpu()
    return matrix.to(layer.weight.dtype)
