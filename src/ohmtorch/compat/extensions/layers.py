"""Members and arguments of aihwkit's layers and models that ohmtorch's lack."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ohmtorch.compat.checkpoints.layers import find_saved_layer, restore_layer
from ohmtorch.compat.extensions import add_members, wrap_method
from ohmtorch.compat.simulator_tile import use_simulator_tiles
from ohmtorch.compat.tile_classes import check_tile_class
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.nn.conv import _AnalogConv
from ohmtorch.nn.conversion import convert_to_digital
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.linear import AnalogLinear
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.tiles.tile import Tile


@add_members(AnalogLayerBase)
class _ModelMembers:
    def named_analog_modules(self: Any) -> Iterator[tuple[str, AnalogLayerBase]]:
        """Iterate over the analog layers and the analog containers, with their names."""
        return (
            (name, module)
            for name, module in self.named_modules()
            if isinstance(module, AnalogLayerBase)
        )

    def analog_modules(self: Any) -> Iterator[AnalogLayerBase]:
        """Iterate over the analog layers and the analog containers."""
        return (module for _, module in _ModelMembers.named_analog_modules(self))

    def apply_to_analog_layers(self: Any, fn: Callable[[AnalogLayer], object]) -> nn.Module:
        """Call `fn` on each analog layer, and return the model."""
        for layer in AnalogLayerBase.analog_layers(self):
            fn(layer)
        return self

    def apply_to_analog_tiles(self: Any, fn: Callable[[Tile], object]) -> nn.Module:
        """Call `fn` on each tile, and return the model."""
        for tile in AnalogLayerBase.analog_tiles(self):
            fn(tile)
        return self

    def get_analog_tile_devices(self: Any) -> list[torch.device]:
        """Return the PyTorch device of each tile."""
        return [tile.layer.weight.device for tile in AnalogLayerBase.analog_tiles(self)]


@add_members(AnalogLayer)
class _LayerMembers:
    @classmethod
    def from_digital(
        cls: Any, module: nn.Module, rpu_config: RPUConfig, tile_module_class: type | None = None
    ) -> AnalogLayer:
        """Return a copy of the digital layer `module` as an instance of this class."""
        check_tile_class("tile_module_class", tile_module_class)
        layer: Any = copy.deepcopy(module)
        layer.__class__ = cls
        layer.attach(rpu_config, layer.get_weight_layout())
        return layer

    @classmethod
    def to_digital(cls, module: nn.Module, realistic: bool = False) -> nn.Module:
        """Return a digital copy of `module`; see `ohmtorch.convert_to_digital`."""
        return convert_to_digital(module, realistic)


def _initialize_layer(
    native_init: Callable[..., None], *args: Any, native_argument_count: int, **kwargs: Any
) -> None:
    """Validate and drop `tile_module_class`, and drop a positional `use_indexed` after it.

    Args:
        native_init: The layer's constructor.
        *args: The positional arguments, starting with the layer.
        native_argument_count: The number of those up to and including `rpu_config`.
        **kwargs: The keyword arguments.
    """
    check_tile_class("tile_module_class", kwargs.pop("tile_module_class", None))
    if len(args) > native_argument_count:
        check_tile_class("tile_module_class", args[native_argument_count])
    native_init(*args[:native_argument_count], **kwargs)


def _attach_with_simulator_tiles(
    native_method: Callable[..., bool], layer: AnalogLayer, *args: Any, **kwargs: Any
) -> bool:
    """Call a method that gives `layer` a new crossbar, and then apply `simulator_tile_class`."""
    is_clipped = native_method(layer, *args, **kwargs)
    use_simulator_tiles(layer)
    return is_clipped


def _load_state_in_either_format(
    native_method: Callable[..., None],
    layer: AnalogLayer,
    state_dict: dict[str, object],
    prefix: str,
    *args: Any,
) -> None:
    """Extend `_load_from_state_dict` to the entries of a state dict that aihwkit saved."""
    saved_layer = find_saved_layer(state_dict, prefix)
    if saved_layer is None:
        native_method(layer, state_dict, prefix, *args)
        return
    for key in list(state_dict):
        if key.startswith(prefix):
            del state_dict[key]  # otherwise PyTorch passes it on to the layer's submodules
    try:
        restore_layer(layer, saved_layer, warn_if_config_differs=True)
    except ValueError as error:
        error_messages = args[-1]
        error_messages.append(f"{prefix or 'the layer'}: {error}")


wrap_method(
    AnalogLinear,
    AnalogLinear.__init__,
    functools.partial(_initialize_layer, native_argument_count=5),
)
wrap_method(
    _AnalogConv,
    _AnalogConv.__init__,
    functools.partial(_initialize_layer, native_argument_count=11),
)
wrap_method(AnalogLayer, AnalogLayer.attach_planned, _attach_with_simulator_tiles)
wrap_method(AnalogLayer, AnalogLayer.rebuild, _attach_with_simulator_tiles)
wrap_method(AnalogLayer, AnalogLayer._load_from_state_dict, _load_state_in_either_format)
