"""`convert_to_analog` and `convert_to_digital` with aihwkit's signatures."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ohmtorch.compat.parameter_names import mark_analog_names
from ohmtorch.compat.tile_classes import check_tile_class
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ArgumentError
from ohmtorch.nn import conversion
from ohmtorch.nn.model import AnalogLayerBase, add_model_methods
from ohmtorch.nn.selection import find_digital_adapters, find_named_modules

__all__ = ["convert_to_analog", "convert_to_digital", "specific_rpu_config_id"]

#: Returns a layer's config, given its name, the digital layer and a copy of the common config.
type ConfigSelector = Callable[[str, nn.Module, RPUConfig], RPUConfig]


def specific_rpu_config_id(module_name: str, module: nn.Module, rpu_config: RPUConfig) -> RPUConfig:
    """Return `rpu_config`. This is the default `specific_rpu_config_fun`."""
    return rpu_config


def convert_to_analog(
    module: nn.Module,
    rpu_config: RPUConfig,
    tile_module_class: type | None = None,
    conversion_map: Mapping[type, type] | None = None,
    specific_rpu_config_fun: ConfigSelector | None = None,
    module_name: str = "",
    ensure_analog_root: bool = True,
    exclude_modules: Iterable[str] | None = None,
    inplace: bool = False,
    verbose: bool = False,
) -> nn.Module:
    """Convert a digital model to an analog one; see `ohmtorch.convert_to_analog`.

    Args:
        module: The digital model.
        rpu_config: The config of the analog layers.
        tile_module_class: None or one of aihwkit's tile classes. It has no effect.
        conversion_map: Maps digital classes to classes with a `from_digital` method. If it is
            passed, only layers of exactly these classes are converted.
        specific_rpu_config_fun: Returns the config of each layer.
        module_name: A prefix of the layer names that `specific_rpu_config_fun` receives and that
            `exclude_modules` may use.
        ensure_analog_root: Unused; the result always has the methods of `AnalogLayerBase`.
        exclude_modules: The names of modules that stay digital.
        inplace: Whether to modify `module` and not a copy.
        verbose: Whether to print each converted layer.

    Returns:
        The analog model.

    Raises:
        ConfigError: If `tile_module_class` is a custom class.
    """
    check_tile_class("tile_module_class", tile_module_class)
    if isinstance(exclude_modules, str):
        exclude_modules = [exclude_modules]
    prefix = f"{module_name}." if module_name else ""
    excluded_names = [name.removeprefix(prefix) for name in exclude_modules or ()]

    def select_config(name: str, layer: nn.Module, config: RPUConfig) -> RPUConfig:
        selector = specific_rpu_config_fun or specific_rpu_config_id
        return selector(f"{module_name}.{name}".strip("."), layer, config)

    if conversion_map is None:
        model = conversion.convert_to_analog(
            module,
            rpu_config,
            inplace=inplace,
            specific_rpu_config_fun=select_config,
            exclude_modules=excluded_names,
        )
    else:
        model = module if inplace else copy.deepcopy(module)
        model = _apply_conversion_map(
            model, conversion_map, rpu_config, select_config, excluded_names
        )
    mark_analog_names(model)
    if verbose:
        for name, layer in AnalogLayerBase.named_analog_layers(model):
            print(f"Converted {name or 'the model'} to {type(layer).__name__}.")
    return model


def _apply_conversion_map(
    model: nn.Module,
    conversion_map: Mapping[type, Any],
    rpu_config: RPUConfig,
    select_config: ConfigSelector,
    excluded_names: list[str],
) -> nn.Module:
    """Replace layers in place, and return the root, which is new if it was converted itself."""
    excluded_modules = find_named_modules(model, excluded_names) | find_digital_adapters(model)
    replacements: dict[nn.Module, nn.Module] = {}  # a layer with several names is converted once
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if type(layer) not in conversion_map or layer in excluded_modules:
            continue
        if layer not in replacements:
            config = select_config(name, layer, copy.deepcopy(rpu_config))
            replacements[layer] = conversion_map[type(layer)].from_digital(layer, config, None)
        if name:
            model.set_submodule(name, replacements[layer])
    root = replacements.get(model, model)
    add_model_methods(root)
    return root


def convert_to_digital(
    module: nn.Module,
    conversion_set: Collection[type] | None = None,
    module_name: str = "",
    inplace: bool = False,
) -> nn.Module:
    """Convert all analog layers to digital ones; see `ohmtorch.convert_to_digital`.

    Args:
        module: The analog model.
        conversion_set: If passed, it must contain the class of every analog layer.
        module_name: Unused.
        inplace: Whether to modify `module` and not a copy.

    Returns:
        The digital model.

    Raises:
        ArgumentError: If `conversion_set` lacks the class of an analog layer.
    """
    if conversion_set is not None:
        layer_classes = {type(layer) for layer in AnalogLayerBase.analog_layers(module)}
        missing_names = [cls.__name__ for cls in layer_classes - set(conversion_set)]
        if missing_names:
            raise ArgumentError(f"conversion_set lacks {', '.join(missing_names)}")
    digital_model = conversion.convert_to_digital(module, inplace=inplace)
    vars(digital_model).pop("named_parameters", None)  # undoes `mark_analog_names`
    return digital_model
