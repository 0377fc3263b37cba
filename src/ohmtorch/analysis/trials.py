"""Builds a trial: an analog copy of the user's model with one variation of a config."""

import copy
import functools
from collections.abc import Mapping

from torch import nn

from ohmtorch.config.base import Settings
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.scaling import warn_of_clipping
from ohmtorch.errors import ConfigError, ModuleError
from ohmtorch.nn.conversion import convert_layers, plan_conversion, warn_of_digital_matrices
from ohmtorch.nn.copying import copy_model
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.nn.rebuild import check_rebuild, should_pick_scaling
from ohmtorch.nn.selection import find_digital_adapters
from ohmtorch.optim.ties import find_tied_parameters

_INITIAL_RANGE_PATH = "pre_post.input_range.init_value"


def check_trial(
    model: nn.Module, config: RPUConfig | None, overrides: Mapping[str, object]
) -> list[RPUConfig]:
    """Validate the arguments of `build_trial` without copying the model.

    Returns:
        The config that each analog layer would get, or a single config for a digital model.
    """
    layers = list(AnalogLayerBase.analog_layers(model))
    if not layers:
        if config is None:
            raise ModuleError("the model has no analog layers; convert it first, or give a config")
        trial_config = apply_overrides(config, overrides)
        conversion = plan_conversion(model, lambda *_: trial_config, find_digital_adapters(model))
        warn_of_digital_matrices(conversion.digital_names)
        return [trial_config]
    configs = [apply_overrides(config or layer.rpu_config, overrides) for layer in layers]
    for layer, layer_config in zip(layers, configs, strict=True):
        check_rebuild(layer, Plan(layer_config, layer.analog_module.weight_layout))
    return configs


def build_trial(
    model: nn.Module, config: RPUConfig | None, overrides: Mapping[str, object]
) -> nn.Module:
    """Return a copy of `model` with newly built crossbars, in evaluation mode.

    Args:
        model: A digital or analog model. It is not modified.
        config: The config with which a digital model is converted, or which replaces the configs
            of an analog model's layers. If None, the layers keep their configs.
        overrides: Values to set on those configs, by field path such as "forward.out_noise".
    """
    trial = copy_model(model).eval()
    layers = dict(AnalogLayerBase.named_analog_layers(trial))
    if not layers:
        assert config is not None
        trial_config = apply_overrides(config, overrides)
        _, clipped_names = convert_layers(
            trial, lambda *_: trial_config, find_digital_adapters(trial), picks_scaling=True
        )
        warn_of_clipping(clipped_names)
        return trial
    tied_parameters = find_tied_parameters(trial)
    for layer in layers.values():
        if id(layer.weight) in tied_parameters:
            # Rebuilding may multiply learned scales into the weight, so it must not be shared.
            layer.weight = copy.deepcopy(layer.weight)
    replaces_device = config is not None or any(path.startswith("device") for path in overrides)
    clipped_names = []
    for name, layer in layers.items():
        trial_config = apply_overrides(config or layer.rpu_config, overrides)
        picks_scaling = replaces_device and should_pick_scaling(layer, trial_config)
        is_clipped = layer.rebuild(trial_config, picks_scaling)
        if is_clipped:
            clipped_names.append(name or "the model")
        input_ranges = layer.analog_module.input_range
        if _INITIAL_RANGE_PATH in overrides and input_ranges is not None:
            input_ranges.data.fill_(overrides[_INITIAL_RANGE_PATH])
    warn_of_clipping(clipped_names)
    return trial


def apply_overrides(config: RPUConfig, overrides: Mapping[str, object]) -> RPUConfig:
    """Return a copy of `config` in which each field path of `overrides` is set to its value."""
    config = copy.deepcopy(config)
    for path, value in overrides.items():
        *parent_names, name = path.split(".")
        try:
            owner = functools.reduce(getattr, parent_names, config)
            if not isinstance(owner, Settings):
                getattr(owner, name)  # only Settings reject an assignment to an unknown name
        except AttributeError as error:
            raise ConfigError(f"vary names {path!r}, but {error}") from None
        setattr(owner, name, copy.deepcopy(value))
    return config
