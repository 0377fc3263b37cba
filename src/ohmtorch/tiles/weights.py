"""Exact access to the weights of a tile, without pulses and without the analog readout."""

from typing import Any

import torch
from torch import Tensor

from ohmtorch.crossbar import weight_writes
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.computed_weights import check_weight_is_writable, has_exclusive_weight
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_target_weights
from ohmtorch.crossbar.mapping_scales import get_omega
from ohmtorch.crossbar.matrices import (
    broadcast_to_cells,
    compute_scaled_weights,
    get_output_scales,
    get_working_matrix,
    remove_output_scales,
    to_stored_units,
)
from ohmtorch.errors import ShapeError
from ohmtorch.layout.tiling import Granularity
from ohmtorch.tiles.access import (
    TilePosition,
    open_tile,
    sync_tile,
    to_working_precision,
    view_weight_block,
)


@torch.no_grad()
def get_weights(tile: TilePosition, apply_weight_scaling: bool) -> tuple[Tensor, Tensor | None]:
    """Return copies of the weight matrix and the bias, on the CPU and in the layer's dtype."""
    crossbar = sync_tile(tile)

    def get_cell_scales(scales: Tensor) -> Tensor:
        return broadcast_to_cells(crossbar, tile.get_block(scales, Granularity.ROW))

    stored_weights = crossbar._buffers.get(PROGRAMMED_WEIGHT)
    if stored_weights is None and not crossbar.plan.uses_layer_weight:
        stored_weights = crossbar.analog_weight
    if stored_weights is not None:
        weights = tile.get_block(stored_weights, Granularity.CELL)
        if crossbar.is_scaled and apply_weight_scaling:
            weights = weights * get_cell_scales(crossbar.mapping_scales)
    else:
        weights = _get_working_block(tile, crossbar)
        if crossbar.is_scaled and not apply_weight_scaling:
            weights = weights / get_cell_scales(crossbar.mapping_scales)
    output_scales = get_output_scales(crossbar) if apply_weight_scaling else None
    if output_scales is not None:
        weights = weights * get_cell_scales(output_scales)

    bias = tile.digital_bias_parameter
    if crossbar.plan.has_bias_column:
        bias = weights[:, -1]
        weights = weights[:, :-1]
    dtype = tile.layer.weight.dtype
    return _copy_to_cpu(weights, dtype), None if bias is None else _copy_to_cpu(bias, dtype)


def _get_working_block(tile: TilePosition, crossbar: Crossbar) -> Tensor:
    """Return the tile's block of the working matrix, converting only that block if possible."""
    block = None if tile.tile_index is None else view_weight_block(tile)
    if block is not None:
        return to_working_precision(block)
    matrix = get_working_matrix(crossbar, tile.layer.weight, tile.layer.bias)
    return tile.get_block(matrix, Granularity.CELL)


def _copy_to_cpu(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def convert_weights(tile: TilePosition, weight: Any, bias: Any) -> tuple[Tensor, Tensor | None]:
    """Return both as tensors of the tile's shapes on the layer's device, or raise `ShapeError`."""
    layer = tile.layer
    device = layer.weight.device
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)
    shape = tile.out_size, tile.in_size
    weight = torch.as_tensor(weight, dtype=dtype).detach().to(device)
    has_row_count = weight.dim() < 2 or len(weight) == tile.out_size
    if not has_row_count or weight.numel() != tile.out_size * tile.in_size:
        raise ShapeError(f"expected weights of shape {shape}, got {tuple(weight.shape)}")
    if bias is None:
        return weight.reshape(shape), None
    bias = torch.as_tensor(bias, dtype=dtype).detach().to(device)
    if tile.tile_index is not None or layer.bias is None:
        raise ShapeError(f"expected no bias, got one of shape {tuple(bias.shape)}")
    if bias.numel() != len(layer.bias):
        raise ShapeError(f"expected a bias of shape {(len(layer.bias),)}, got {tuple(bias.shape)}")
    return weight.reshape(shape), bias.flatten()


def set_weights(
    tile: TilePosition, weight: Any, bias: Any, apply_weight_scaling: bool, omega: float | None
) -> None:
    """Store `weight`, and `bias` unless it is None; see `Tile.set_weights`."""
    check_weight_is_writable(tile.layer, "set_weights")
    weight, bias = tile.validate_weights(weight, bias)
    with open_tile(tile, writes=True) as crossbar:
        omega = get_omega(crossbar, omega)
        if crossbar.plan.has_bias_column:
            if bias is None:
                _, bias = get_weights(tile, apply_weight_scaling)
            weight = torch.column_stack([weight, bias.to(weight)])
        elif bias is not None:
            tile.layer.bias.copy_(bias)
        if not apply_weight_scaling:
            weight_writes.write_stored_weights(crossbar, weight)
            return
        weight = remove_output_scales(crossbar, weight)
        if omega > 0:
            weight_writes.write_weights(crossbar, weight, omega)
        else:
            weight_writes.write_stored_weights(crossbar, to_stored_units(crossbar, weight))


def quantize_weights(tile: TilePosition) -> None:
    """Store the weights that evaluation mode uses, and keep the clip bounds as they are."""
    check_weight_is_writable(tile.layer, "quantize_weights")
    with open_tile(tile, writes=True) as crossbar:
        bounds = crossbar.clip_bounds
        old_bounds = None if bounds is None else bounds.clone()
        target = compute_target_weights(crossbar, crossbar.analog_weight)
        weight_writes.write_stored_weights(crossbar, target)
        if bounds is not None and old_bounds is not None:
            bounds.copy_(old_bounds)


def remap_weights(tile: TilePosition, omega: float | None) -> None:
    """Store the same weights under the mapping scales for `omega`."""
    with open_tile(tile, writes=True) as crossbar:
        omega = get_omega(crossbar, omega)
        if has_exclusive_weight(tile.layer):
            weight_writes.remap_weights(crossbar, omega)
        else:  # the learned scales cannot be multiplied into this weight
            weights = compute_scaled_weights(crossbar).clone()
            weight_writes.write_with_new_scales(crossbar, weights, omega)
    if omega != get_omega(crossbar):  # the next step must not choose the scales again
        tile.layer.analog_module.automatic_scaling = None
