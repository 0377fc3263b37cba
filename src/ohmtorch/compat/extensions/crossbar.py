"""Makes `layer.analog_module` usable as a tile or an array of tiles, which it is in aihwkit."""

import functools

import ohmtorch.compat.extensions.tiles  # noqa: F401  (it adds members to Tile that are forwarded here)
from ohmtorch.compat.extensions import FallbackProperty
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.nn.custom_ops import find_crossbar_layer
from ohmtorch.tiles.tile import Tile

#: Members of the layer that the crossbar forwards.
_LAYER_MEMBERS = ("analog_tiles", "named_analog_tiles")
#: Members of `Tile` that the crossbar does not forward.
_EXCLUDED_TILE_MEMBERS = (
    # Code that tests modules for these attributes would mistake a crossbar for a layer.
    "device",
    "shared_weights",
    "weight",
    # Each crossbar instance has these itself.
    "clip_bounds",
    "input_range",
    "mapping_scales",
    "out_scaling_alpha",
    "rpu_config",
)


def _get_forwarded_member(name: str, crossbar: Crossbar) -> object:
    layer = find_crossbar_layer(crossbar)
    if layer is None:
        raise AttributeError(f"cannot get {name!r} of a crossbar that belongs to no layer")
    return getattr(layer if name in _LAYER_MEMBERS else layer.get_whole_tile(), name)


def _add_forwarded_members() -> None:
    for name in (*dir(Tile), *_LAYER_MEMBERS):
        if name.startswith("_") or name in _EXCLUDED_TILE_MEMBERS or hasattr(Crossbar, name):
            continue
        getter = functools.partial(_get_forwarded_member, name)
        setattr(Crossbar, name, FallbackProperty(name, getter))


_add_forwarded_members()
