"""aihwkit's per-tile options: transposed layouts, logging and redirected updates.

A tile gets instance-level overrides of `forward`, `backward` and `update` when its first option is
set. Other tiles, and the classes, keep the native methods.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable

from torch import Tensor

from ohmtorch.tiles.tile import Tile

_OPTIONS_ATTRIBUTE = "_aihwkit_options"


@dataclasses.dataclass
class TileOptions:
    """The options of one tile.

    Attributes:
        in_trans: Whether tensors on the input side have their features in the first dimension.
        out_trans: The same for the output side.
        is_verbose: Whether each forward pass, backward pass and update is logged.
        delta_weights: If set, `update` writes `d_input.T @ x_input` here and changes no weight.
    """

    in_trans: bool = False
    out_trans: bool = False
    is_verbose: bool = False
    delta_weights: Tensor | None = None


def get_tile_options(tile: Tile) -> TileOptions:
    """Return the options of `tile`, or the defaults if none was set."""
    return vars(tile).get(_OPTIONS_ATTRIBUTE) or TileOptions()


def enable_tile_options(tile: Tile) -> TileOptions:
    """Return the mutable options of `tile`. The first call overrides the tile's methods."""
    attributes = vars(tile)
    if _OPTIONS_ATTRIBUTE not in attributes:
        attributes[_OPTIONS_ATTRIBUTE] = TileOptions()
        # Unlike closures, partials of module-level functions can be pickled and deep-copied.
        attributes["forward"] = functools.partial(_run_forward, tile)
        attributes["backward"] = functools.partial(_run_backward, tile)
        attributes["update"] = functools.partial(_run_update, tile)
    return attributes[_OPTIONS_ATTRIBUTE]


def call_forward_with_options(
    forward_method: Callable[[Tile, Tensor], Tensor], tile: Tile, x_input: Tensor
) -> Tensor:
    """Return `forward_method(tile, x_input)`, with the tile's layouts and logging."""
    options = get_tile_options(tile)
    _log_operation(tile, "forward", x_input)
    output = forward_method(tile, _to_native_layout(x_input, options.in_trans))
    return _from_native_layout(output, options.out_trans)


def _run_forward(tile: Tile, x_input: Tensor) -> Tensor:
    return call_forward_with_options(type(tile).forward, tile, x_input)


def _run_backward(tile: Tile, d_input: Tensor) -> Tensor:
    options = get_tile_options(tile)
    _log_operation(tile, "backward", d_input)
    output = type(tile).backward(tile, _to_native_layout(d_input, options.out_trans))
    return _from_native_layout(output, options.in_trans)


def _run_update(tile: Tile, x_input: Tensor, d_input: Tensor) -> None:
    options = get_tile_options(tile)
    _log_operation(tile, "update", x_input, d_input)
    x = _to_native_layout(x_input, options.in_trans)
    d = _to_native_layout(d_input, options.out_trans)
    if options.delta_weights is None:
        type(tile).update(tile, x, d)
        return
    x = tile.to_input_matrix(tile.layer.get_synced_crossbar(), x)
    d = tile.to_vector_matrix(d, tile.out_size)
    options.delta_weights.detach().copy_(d.T.to(x.dtype) @ x)


def _to_native_layout(vectors: Tensor, is_transposed: bool) -> Tensor:
    return vectors.movedim(0, -1) if is_transposed else vectors


def _from_native_layout(vectors: Tensor, is_transposed: bool) -> Tensor:
    return vectors.movedim(-1, 0) if is_transposed else vectors


def _log_operation(tile: Tile, operation: str, *operands: Tensor) -> None:
    if get_tile_options(tile).is_verbose:
        shapes = [list(operand.shape) for operand in operands]
        _get_logger().info("%s: %s of %s", Tile.__repr__(tile), operation, shapes)


@functools.cache
def _get_logger() -> logging.Logger:
    """Return a logger that prints to stderr. It is configured only once a tile logs."""
    logger = logging.getLogger("ohmtorch.tiles")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    return logger
