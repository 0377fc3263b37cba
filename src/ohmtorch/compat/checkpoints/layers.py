"""Finds the entries of one layer in a checkpoint of aihwkit, and restores the layer from them."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ohmtorch.compat.checkpoints.configs import convert_saved_config
from ohmtorch.compat.checkpoints.tiles import TILE_STATE_KEY, SavedTile
from ohmtorch.config.serialization import find_first_difference
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.effective_weights import add_blank_programmed_state
from ohmtorch.crossbar.state_transfer import (
    UserState,
    check_transfer,
    collect_saved_user_state,
    restore_user_state,
)
from ohmtorch.errors import ConfigError, OhmtorchWarning, ShapeError
from ohmtorch.nn.layer import AnalogLayer

#: (row, column) in a layer's grid of tiles. Rows are blocks of outputs.
type TileIndex = tuple[int, int]

#: The key of a tile's state, relative to its layer.
_TILE_KEY_PATTERN = re.compile(
    rf"(?P<prefix>(?:analog_module\.)?(?:array\.(?P<column>\d+)\.(?P<row>\d+)\.)?){TILE_STATE_KEY}"
)


class SavedLayer(NamedTuple):
    """One analog layer of a checkpoint.

    Attributes:
        tiles: Its tiles.
        bias: Its digital bias.
        is_mapped: Whether one of aihwkit's mapped layers saved it.
    """

    tiles: dict[TileIndex, SavedTile]
    bias: Tensor | None
    is_mapped: bool

    def collect_user_state(self) -> UserState:
        """Return the tiles' input ranges. Their learned scales are part of their weights."""
        tensors = {}
        for name in ("input_range", "input_range_update_idx"):
            if isinstance(self.tiles[0, 0].entries.get(name), Tensor):
                tensors[name] = _join_blocks(
                    {index: tile.entries[name].reshape(1, 1) for index, tile in self.tiles.items()}
                )
        return collect_saved_user_state(tensors)

    def build_config(self) -> RPUConfig:
        """Return the first tile's config, with `digital_bias` set if the layer needs it."""
        config = convert_saved_config(self.tiles[0, 0].config)
        config.mapping.digital_bias |= self.bias is not None or len(self.tiles) > 1
        return config


def find_saved_layer(state_dict: Mapping[str, object], prefix: str) -> SavedLayer | None:
    """Return the layer that aihwkit saved under `prefix`, or None if there is none."""
    entries = _select_entries(state_dict, prefix)
    tiles = {}
    is_mapped = False
    for key in entries:
        match = _TILE_KEY_PATTERN.fullmatch(key)
        if match:
            tile_index = (int(match["row"] or 0), int(match["column"] or 0))
            tiles[tile_index] = SavedTile(_select_entries(entries, match["prefix"]))
            is_mapped = match["prefix"].startswith("array")
    if not tiles:
        return None
    bias = entries.get("analog_module.bias", entries.get("bias"))
    return SavedLayer(tiles, bias, is_mapped)


@torch.no_grad()
def restore_layer(
    layer: AnalogLayer, saved_layer: SavedLayer, warn_if_config_differs: bool = False
) -> None:
    """Restore `layer`, and warn about any state that it cannot hold.

    If the tile sizes match, all state is restored tile by tile. Otherwise only the weights and the
    input ranges are.

    Raises:
        ShapeError: If the weight or the bias has another shape. The layer is then unchanged.
    """
    crossbar = layer.get_synced_crossbar()
    weights, bias = _assemble_parameters(layer, saved_layer)
    user_state = saved_layer.collect_user_state()
    check_transfer(user_state, crossbar.plan)
    tiling = crossbar.plan.tiling
    tile_shapes = {
        (row, column): (tiling.rows.sizes[row], tiling.columns.sizes[column])
        for (row, column), _ in tiling.list_blocks()
    }
    saved_shapes = {index: tile.stored_weights.shape for index, tile in saved_layer.tiles.items()}
    if tile_shapes == saved_shapes:
        dropped_state = _restore_tiles(layer, saved_layer)
    else:
        _restore_compensated_weights(layer, saved_layer, weights, bias)
        restore_user_state(user_state, crossbar)
        dropped_state = ["all but the weights and the input ranges, as the tiles differ"]
    if dropped_state:
        listing = ", ".join(dict.fromkeys(dropped_state))
        message = f"this state of aihwkit's layer is not loaded: {listing}"
        warnings.warn(message, OhmtorchWarning, stacklevel=2)
    elif warn_if_config_differs and (difference := _find_config_difference(layer, saved_layer)):
        message = (
            f"the model keeps its config, and the checkpoint's differs in {difference}; "
            "use ohmtorch.load_aihwkit to load the config too"
        )
        warnings.warn(message, OhmtorchWarning, stacklevel=2)


def _select_entries(entries: Mapping[str, object], prefix: str) -> Mapping[str, Any]:
    """Return the entries whose keys start with `prefix`, without that prefix."""
    return {
        key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)
    }


def _join_blocks(blocks: Mapping[TileIndex, Tensor]) -> Tensor:
    row_count = 1 + max(row for row, _ in blocks)
    column_count = 1 + max(column for _, column in blocks)
    block_columns = [
        torch.cat([blocks[row, column] for row in range(row_count)])
        for column in range(column_count)
    ]
    return torch.cat(block_columns, 1)


def _assemble_parameters(
    layer: AnalogLayer, saved_layer: SavedLayer
) -> tuple[Tensor, Tensor | None]:
    """Return the saved weight matrix and bias, or raise `ShapeError` if they do not fit `layer`."""
    weights = _join_blocks(
        {index: tile.compute_scaled_weights() for index, tile in saved_layer.tiles.items()}
    )
    bias = saved_layer.bias
    row_count, column_count = layer.analog_module.weight_layout[:2]
    if bias is None and layer.bias is not None and weights.shape == (row_count, column_count + 1):
        bias = weights[:, -1]  # an analog bias is the last column
        weights = weights[:, :-1]
    expected = ((row_count, column_count), _get_optional_shape(layer.bias))
    actual = (tuple(weights.shape), _get_optional_shape(bias))
    if actual != expected:
        raise ShapeError(f"expected a weight and a bias of shapes {expected}, got {actual}")
    return weights, bias


def _get_optional_shape(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tuple(tensor.shape)


def _restore_compensated_weights(
    layer: AnalogLayer, saved_layer: SavedLayer, weights: Tensor, bias: Tensor | None
) -> None:
    """Write the weights, multiplied by the saved tiles' drift compensation factors."""
    compensation = _join_blocks(
        {
            index: tile.get_row_factors("alpha")[:, None].expand_as(tile.stored_weights)
            for index, tile in saved_layer.tiles.items()
        }
    )
    if saved_layer.bias is None and bias is not None:  # an analog bias is compensated too
        bias = bias * compensation[:, -1]
    layer.set_weights(weights * compensation[:, : weights.shape[1]], bias)


def _restore_tiles(layer: AnalogLayer, saved_layer: SavedLayer) -> list[str]:
    """Restore tiles of matching sizes, and return the kinds of state that were dropped."""
    tiles = {tile.tile_index or (0, 0): tile for tile in layer.analog_tiles()}
    dropped_state = []
    for index, saved_tile in saved_layer.tiles.items():
        dropped_state += saved_tile.restore_tile(tiles[index])
    if saved_layer.bias is not None:
        layer.bias.copy_(saved_layer.bias)
    compensation = {
        index: saved_tile.get_row_factors("alpha")[:, None]
        for index, saved_tile in saved_layer.tiles.items()
    }
    if any((factors != 1).any() for factors in compensation.values()):  # saved after a drift
        with layer.get_whole_tile().open_crossbar(writes=True) as crossbar:
            add_blank_programmed_state(crossbar)
            crossbar.get_buffer("chip_factor").copy_(_join_blocks(compensation).T)
    layer.analog_module.host_state.range_batch_count = 0
    return dropped_state


def _find_config_difference(layer: AnalogLayer, saved_layer: SavedLayer) -> str:
    """Return the first field that differs, or why the saved config is invalid, or ""."""
    try:
        return find_first_difference(layer.rpu_config, saved_layer.build_config())
    except ConfigError as error:
        return str(error)
