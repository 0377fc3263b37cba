"""Gets and sets the tensor attributes of a tile, which are views of its layer's tensors."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from ohmtorch.crossbar.computed_weights import check_weight_is_writable
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import get_compensation
from ohmtorch.errors import ArgumentError, ShapeError, TileError
from ohmtorch.layout.tiling import Granularity
from ohmtorch.tiles.access import (
    TilePosition,
    open_tile,
    sync_tile,
    view_weight_block,
    view_weight_matrix,
)
from ohmtorch.tiles.tensors import ParameterView, WriteThroughView

#: For each learned parameter, the setting that creates it.
_ENABLING_SETTINGS = {
    "input_range": "pre_post.input_range.enable",
    "out_scaling_alpha": "mapping.learn_out_scaling",
    "clip_bounds": "clip.type LEARNABLE_PER_CHANNEL",
}


def get_weight(tile: TilePosition) -> Tensor:
    """Return the tile's block of `weight`: a view if there is one, else a read-only copy."""
    layer = tile.layer
    is_sharded = bool(layer.analog_module.host_state.shards)

    def select_block(weight: Tensor) -> Tensor:
        layout = layer.analog_module.weight_layout
        matrix = layout.view_in_matrix_order(weight).reshape(layout.rows, layout.columns)
        return tile.get_block(matrix, Granularity.CELL)

    with layer.lock_parameters():
        _sync_if_edited(tile)
        if is_sharded or view_weight_block(tile) is None:
            return _copy_as_read_only("weight", select_block(layer.weight))
        return ParameterView.create(layer.weight, select_block, functools.partial(set_weight, tile))


@torch.no_grad()
def set_weight(tile: TilePosition, values: object) -> None:
    """Write the tile's block of `weight`. The layer loads it before its next operation."""
    layer = tile.layer
    check_weight_is_writable(layer, "an assignment to a tile's weight")
    with layer.lock_parameters():
        layout = layer.analog_module.weight_layout
        view = view_weight_matrix(layer, layer.weight)
        matrix = layout.to_matrix(layer.weight) if view is None else view
        block = tile.get_block(matrix, Granularity.CELL)
        block.copy_(_convert_values("weight", values, block))
        if view is None:
            layout.copy_to_parameters(matrix, layer.weight)
            torch.autograd.graph.increment_version(layer.weight)


def get_learned_parameter(tile: TilePosition, name: str) -> Tensor | None:
    """Return the tile's block of a parameter of the crossbar as a vector, or None without one."""
    is_sharded = bool(tile.layer.analog_module.host_state.shards)
    with tile.layer.lock_parameters():
        crossbar = _sync_learned_parameter(tile, name)
        parameter = getattr(crossbar, name)
        if parameter is None:
            return None
        select_block = functools.partial(_select_vector, tile, crossbar.granularities[name])
        if is_sharded:
            return _copy_as_read_only(name, select_block(parameter))
        write = functools.partial(set_learned_parameter, tile, name)
        return ParameterView.create(parameter, select_block, write)


@torch.no_grad()
def set_learned_parameter(tile: TilePosition, name: str, values: object) -> None:
    with tile.layer.lock_parameters():
        crossbar = _sync_learned_parameter(tile, name)
        parameter = getattr(crossbar, name)
        if parameter is None:
            raise TileError(f"this tile has no {name}; it needs {_ENABLING_SETTINGS[name]}")
        block = _select_vector(tile, crossbar.granularities[name], parameter)
        block.copy_(_convert_finite_values(name, values, block))


def get_mapping_scales(tile: TilePosition) -> Tensor:
    """Return one scale for each output, or a single one if the tile's outputs share it."""
    scales = _select_vector(tile, Granularity.ROW, sync_tile(tile).mapping_scales)
    if not tile.rpu_config.mapping.weight_scaling_columnwise and _is_uniform(scales):
        scales = scales[:1]
    return WriteThroughView.create(scales, functools.partial(set_mapping_scales, tile))


def set_mapping_scales(tile: TilePosition, values: object) -> None:
    """Replace the scales. The stored weights stay, so the layer's `weight` changes."""
    layer = tile.layer
    check_weight_is_writable(layer, "a write to mapping_scales")
    with open_tile(tile, writes=True) as crossbar:
        scales = crossbar.mapping_scales.view(-1)
        new_scales = _convert_finite_values("mapping_scales", values, scales)
        if not new_scales.all():
            raise ArgumentError("mapping_scales should not contain 0")
        scales.copy_(new_scales)
        was_scaled = crossbar.is_scaled
        crossbar.is_scaled = True
    if not was_scaled:
        layer.analog_module.mark_state_changed()  # a CUDA graph would not read the scales


def get_drift_factor(tile: TilePosition) -> Tensor:
    """Return the factor of drift compensation: a scalar if all outputs have the same.

    It is a copy, so that a list of the factors at several times keeps them. Writes still act.
    """
    crossbar = sync_tile(tile)
    compensation = get_compensation(crossbar)
    if compensation is None:
        factors = crossbar.mapping_scales.new_ones(1)
    else:
        factors = _select_vector(tile, Granularity.ROW, compensation).clone()
    write = functools.partial(set_drift_factor, tile)
    return WriteThroughView.create(factors[0] if _is_uniform(factors) else factors, write)


def set_drift_factor(tile: TilePosition, values: object) -> None:
    compensation = get_compensation(sync_tile(tile))
    if compensation is None:
        raise TileError(
            "alpha cannot be set, because the layer is not programmed; call "
            "program_analog_weights or drift_analog_weights first"
        )
    factors = _select_vector(tile, Granularity.ROW, compensation)
    factors.copy_(_convert_finite_values("alpha", values, factors))


def _sync_learned_parameter(tile: TilePosition, name: str) -> Crossbar:
    """Of the learned parameters, only the clip bounds can follow a weight write."""
    if name == "clip_bounds" and tile.layer.analog_module.clip_bounds is not None:
        return sync_tile(tile)
    return _sync_if_edited(tile)


def _sync_if_edited(tile: TilePosition) -> Crossbar:
    layer = tile.layer
    crossbar = layer.analog_module
    return layer.get_synced_crossbar() if crossbar.is_edited() else crossbar


def _is_uniform(vector: Tensor) -> bool:
    return bool((vector == vector[0]).all())


def _select_vector(tile: TilePosition, granularity: Granularity, tensor: Tensor) -> Tensor:
    return tile.get_block(tensor, granularity).view(-1)


def _copy_as_read_only(name: str, values: Tensor) -> Tensor:
    def reject_write(new_values: Tensor) -> NoReturn:
        raise TileError(
            f"this tile's {name} is a copy, because the layer's is sharded, computed or not laid "
            f"out as a matrix; assign tile.{name} instead of writing it in place"
        )

    return WriteThroughView.create(values.detach().clone(), reject_write)


def _convert_values(name: str, values: Any, destination: Tensor) -> Tensor:
    """Return a copy of `values` for `destination`: one number, or as many as it has elements."""
    tensor = torch.as_tensor(values, dtype=destination.dtype).detach()
    tensor = tensor.to(destination.device, copy=True)
    if tensor.numel() == 1:
        return tensor.reshape(())
    if tensor.squeeze().shape != destination.squeeze().shape:
        raise ShapeError(
            f"expected one number or {name} of shape {tuple(destination.shape)}, "
            f"got {tuple(tensor.shape)}"
        )
    return tensor.reshape(destination.shape)


def _convert_finite_values(name: str, values: object, destination: Tensor) -> Tensor:
    tensor = _convert_values(name, values, destination)
    if not tensor.isfinite().all():
        raise ArgumentError(f"{name} should be finite, but contains NaN or infinity")
    return tensor
