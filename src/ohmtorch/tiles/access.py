"""Gives an operation the state of one tile, and writes its changes back to the layer.

Kernels need contiguous tensors, so an operation on a tile of a split layer runs on a copy of that
tile. A tile whose `tile_index` is None covers the whole crossbar, and is not copied.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ohmtorch._torch_private import get_version
from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.computed_weights import check_weight_is_writable, has_computed_weight
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.copies import copy_tile, write_back_tile
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import add_blank_programmed_state
from ohmtorch.crossbar.mapping_scales import get_omega
from ohmtorch.crossbar.matrices import compute_scaled_weights, get_working_matrix, to_stored_units
from ohmtorch.crossbar.weight_storage import update_checksum
from ohmtorch.crossbar.weight_sync import materialize_weights
from ohmtorch.devices.ideal import Device
from ohmtorch.errors import ShapeError
from ohmtorch.layout.tiling import Granularity, Tiling

#: The row and the column of a tile in its layer's grid of tiles.
type TileIndex = tuple[int, int]


class TilePosition(Protocol):
    """The position of a tile in its layer: what the functions of this package need of a `Tile`."""

    @property
    def layer(self) -> Any: ...

    @property
    def tile_index(self) -> TileIndex | None: ...

    @property
    def rpu_config(self) -> RPUConfig: ...

    @property
    def in_size(self) -> int: ...

    @property
    def out_size(self) -> int: ...

    @property
    def digital_bias_parameter(self) -> Tensor | None: ...

    def get_block(self, tensor: Tensor, granularity: Granularity) -> Tensor: ...

    def validate_weights(self, weight: Any, bias: Any = None) -> tuple[Tensor, Tensor | None]: ...


def check_input(x: Tensor, weight: Tensor) -> None:
    """Raise `ShapeError` unless `x` is a floating-point tensor on the device of `weight`."""
    if not x.is_floating_point() or x.device != weight.device:
        raise ShapeError(
            f"expected a floating-point input on {weight.device}, got {x.dtype} on {x.device}"
        )


def join_tiles(blocks: Sequence[Tensor], tiling: Tiling) -> Tensor:
    """Return the matrix of these blocks, which are in the order of `analog_tiles`."""
    columns = itertools.batched(blocks, tiling.rows.tile_count)
    return torch.cat([torch.cat(column) for column in columns], 1)


def get_physical_tiles(tile: TilePosition) -> list[TilePosition]:
    """Return the physical tiles that `tile` covers, in the order of `analog_tiles`."""
    if tile.tile_index is not None:
        return [tile]
    return [physical_tile for _, physical_tile in tile.layer.iterate_tiles()]


def view_weight_matrix(layer: Any, weight: Tensor) -> Tensor | None:
    """Return a view of `weight` as the layer's matrix, or None if its strides allow none."""
    layout = layer.analog_module.weight_layout
    try:
        return layout.view_in_matrix_order(weight).view(layout.rows, layout.columns)
    except RuntimeError:
        return None


def view_weight_block(tile: TilePosition) -> Tensor | None:
    """Return the tile's block of `weight`, unseen by autograd, or None if it has no such view."""
    layer = tile.layer
    if has_computed_weight(layer):
        return None
    matrix = view_weight_matrix(layer, layer.weight.data)
    return None if matrix is None else tile.get_block(matrix, Granularity.CELL)


def to_working_precision(weights: Tensor) -> Tensor:
    """Return `weights` in at least float32."""
    return weights.to(torch.promote_types(weights.dtype, torch.float32))


def sync_tile(tile: TilePosition) -> Crossbar:
    """Return the layer's crossbar, after the weight writes and config edits that affect `tile`."""
    layer = tile.layer
    crossbar = layer.analog_module
    if tile.tile_index is not None and _has_independent_tiles(crossbar) and _is_in_sync(tile):
        return crossbar
    return layer.get_synced_crossbar()


def _has_independent_tiles(crossbar: Crossbar) -> bool:
    """Return whether a pending write to one block of `weight` leaves the other tiles as they are.

    The layer loads such a write into all tiles. That discards programmed state, clears a compound's
    state, redraws write noise and chooses new mapping scales, so if any of these exist, the write
    has to be detected before an operation on any tile.
    """
    plan = crossbar.plan
    return (
        not plan.uses_layer_weight
        and PROGRAMMED_WEIGHT not in crossbar._buffers
        and isinstance(plan.config.device, Device)
        and not plan.algorithm.draws_when_set
        and get_omega(crossbar) == 0
    )


def _is_in_sync(tile: TilePosition) -> bool:
    """Return whether the config is unedited, and the tile's block of `weight` equals its record."""
    crossbar = tile.layer.analog_module
    sync = crossbar.host_state.sync
    if crossbar.is_edited() or crossbar.host_state.programming.is_aging_check_due:
        return False
    if get_version(crossbar.mapping_scales) != sync.scales_version:
        return False
    block = view_weight_block(tile)
    record = crossbar.analog_weight if sync.last_synced_weight is None else sync.last_synced_weight
    # On a GPU this comparison would synchronize with the host, and that of the layer does not.
    if block is None or not (block.is_cpu and record.is_cpu) or block.dtype != record.dtype:
        return False
    return block.equal(tile.get_block(record, Granularity.CELL))


@contextlib.contextmanager
def open_tile(
    tile: TilePosition, writes: bool = False, is_synced: bool = False
) -> Iterator[Crossbar]:
    """Yield a crossbar with the state of `tile`, whose stored weights are `analog_weight`.

    Args:
        writes: Whether to write the state back to the layer afterwards.
        is_synced: Whether the caller holds `lock_parameters` and has synchronized the layer.
    """
    layer = tile.layer
    with torch.no_grad(), layer.lock_parameters():
        crossbar = layer.analog_module if is_synced else sync_tile(tile)
        weight_block = None if tile.tile_index is None else view_weight_block(tile)
        if weight_block is None:
            yield from _open_through_matrix(tile, crossbar, writes)
        else:
            yield from _open_block(tile, crossbar, weight_block, writes)


def _open_through_matrix(
    tile: TilePosition, crossbar: Crossbar, writes: bool
) -> Iterator[Crossbar]:
    """Materialize the layer's whole matrix, and afterwards copy all of it to the parameters."""
    layer = tile.layer
    tile_index = tile.tile_index
    with materialize_weights(crossbar, layer.weight, layer.bias, writes):
        tile_state = crossbar if tile_index is None else copy_tile(crossbar, *tile_index)
        yield tile_state
        if not writes:
            return
        if tile_index is not None:
            _match_programmed_state(layer, tile_state)
            write_back_tile(crossbar, tile_state, *tile_index)
        if has_computed_weight(layer) and _differs_from_weight(crossbar, layer):
            check_weight_is_writable(layer, "a tile operation")
        layer.sync_to_parameters()


def _open_block(
    tile: TilePosition, crossbar: Crossbar, weight_block: Tensor, writes: bool
) -> Iterator[Crossbar]:
    """Copy only the tile's blocks, in both directions."""
    layer = tile.layer
    assert tile.tile_index is not None
    uses_layer_weight = crossbar.plan.uses_layer_weight
    tile_state = copy_tile(crossbar, *tile.tile_index)
    if uses_layer_weight:
        stored = to_stored_units(tile_state, to_working_precision(weight_block))
        tile_state._buffers[EFFECTIVE_WEIGHT] = stored.clone(memory_format=torch.contiguous_format)
        tile_state.granularities[EFFECTIVE_WEIGHT] = Granularity.CELL
    yield tile_state
    if not writes:
        return

    _match_programmed_state(layer, tile_state)
    scaled_weights = compute_scaled_weights(tile_state)
    if uses_layer_weight:
        stored = tile_state._buffers.pop(EFFECTIVE_WEIGHT)
        del tile_state.granularities[EFFECTIVE_WEIGHT]
        old_weights = to_working_precision(weight_block)
        # Weights that have not changed are spared a rounding error.
        is_unchanged = to_stored_units(tile_state, old_weights) == stored
        scaled_weights = old_weights.where(is_unchanged, scaled_weights)
    write_back_tile(crossbar, tile_state, *tile.tile_index)
    weight_block.copy_(scaled_weights)
    _record_block(tile, crossbar, weight_block)
    crossbar.record_programmed_buffers()
    torch.autograd.graph.increment_version(layer.weight)


def _record_block(tile: TilePosition, crossbar: Crossbar, weight_block: Tensor) -> None:
    """Record that the crossbar agrees with `weight_block`, so that it counts as no weight write."""
    layer = tile.layer
    sync = crossbar.host_state.sync
    if crossbar.plan.uses_layer_weight:
        if crossbar.watches_weight():
            update_checksum(crossbar, get_working_matrix(crossbar, layer.weight, layer.bias))
        return
    sync.scales_version = get_version(crossbar.mapping_scales)
    if sync.last_synced_weight is None and crossbar.is_scaled:
        # This is the first tile with scales, so the others' stored weights are still their record.
        with torch.inference_mode(False):
            sync.last_synced_weight = crossbar.analog_weight.clone()
    if sync.last_synced_weight is not None:
        tile.get_block(sync.last_synced_weight, Granularity.CELL).copy_(weight_block)


def _match_programmed_state(layer: Any, tile_state: Crossbar) -> None:
    """If only one of the layer and the tile's copy has programmed state, add it to the other."""
    crossbar = layer.analog_module
    is_layer_programmed = PROGRAMMED_WEIGHT in crossbar._buffers
    is_tile_programmed = PROGRAMMED_WEIGHT in tile_state._buffers
    if is_layer_programmed and not is_tile_programmed:
        add_blank_programmed_state(tile_state)
    elif is_tile_programmed and not is_layer_programmed:
        with materialize_weights(crossbar, layer.weight, layer.bias, writes=False):
            add_blank_programmed_state(crossbar)


def _differs_from_weight(crossbar: Crossbar, layer: Any) -> bool:
    matrix = get_working_matrix(crossbar, layer.weight, layer.bias)
    scaled_weights = compute_scaled_weights(crossbar).to(matrix)
    return not matrix.allclose(scaled_weights, rtol=1e-6, atol=0, equal_nan=True)
