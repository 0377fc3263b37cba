"""Checkpoints of aihwkit's early releases, which store tile state directly under the layer."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from ohmtorch.compat.checkpoints.configs import convert_saved_config
from ohmtorch.compat.checkpoints.tiles import TILE_STATE_KEY
from ohmtorch.crossbar.config import RPUConfig

__all__ = ["convert_legacy_checkpoint"]

#: For example "fc.analog_tile_state_1_0". The suffixes are the tile's column and row in the layer.
_LEGACY_KEY_PATTERN = re.compile(
    r"(?P<layer_prefix>.*?)"
    rf"(?P<name>{TILE_STATE_KEY}|analog_ctx|analog_shared_weights|analog_out_scaling_alpha"
    r"|analog_input_range)"
    r"(?:_(?P<column>\d+))?(?:_(?P<row>\d+))?"
)


def to_current_layout(state: Mapping[str, object]) -> dict[str, object]:
    """Return a copy of a state dict with its legacy keys renamed to those of aihwkit 1.2.0."""
    return OrderedDict((_upgrade_key(key, state), value) for key, value in state.items())


def _upgrade_key(key: str, state_dict: Mapping[str, object]) -> str:
    match = _LEGACY_KEY_PATTERN.fullmatch(key)
    if match is None:
        return key
    layer_prefix, name, column, row = match.groups()
    if column is None and name in (TILE_STATE_KEY, "analog_ctx"):
        return key  # current releases have these names too
    is_in_array = column is not None and layer_prefix + TILE_STATE_KEY not in state_dict
    tile_prefix = f"analog_module.array.{column}.{row or 0}." if is_in_array else ""
    if name != TILE_STATE_KEY:
        name = name.removeprefix("analog_")
    return layer_prefix + tile_prefix + name


def convert_legacy_checkpoint(
    legacy_chkpt: Mapping[str, object], model: nn.Module | None = None
) -> tuple[dict[str, object], RPUConfig | None]:
    """Convert a state dict of an early release of aihwkit.

    Args:
        legacy_chkpt: The state dict.
        model: Unused.

    Returns:
        A state dict for `load_state_dict`, and the config of its first tile if it has one.
    """
    state_dict = to_current_layout(legacy_chkpt)
    for key in state_dict:
        if key.endswith(TILE_STATE_KEY):
            tile_state: Any = state_dict[key]
            return state_dict, convert_saved_config(tile_state["rpu_config"])
    return state_dict, None
