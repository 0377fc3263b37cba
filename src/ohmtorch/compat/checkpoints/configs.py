"""Converts the config in a checkpoint of aihwkit to an `RPUConfig`."""

import dataclasses
import enum

from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.compat.checkpoints.pickles import find_public_object
from ohmtorch.config.base import Settings
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ConfigError
from ohmtorch.hwa.modifier import WeightModifierParameter
from ohmtorch.readout.parameters import AnalogMVType, IOParameters, WeightNoiseType

_RENAMED_CLASSES = {"DifferenceUnitCell": "OneSidedUnitCell"}


def convert_saved_config(saved_config: object) -> RPUConfig:
    """Return the equivalent of an unpickled config, which is a `Record` or a `Settings` object.

    Raises:
        ConfigError: If it is no config, or has a class or a value that ohmtorch lacks.
    """
    config = _convert_value(saved_config)
    if not isinstance(config, RPUConfig):
        raise ConfigError(f"expected a config, got {type(config).__name__}")
    if config.hardware_aware:
        # aihwkit stores pulse_type NONE for ideal devices; ohmtorch's default means the same.
        config.update = UpdateParameters()
    # The assignment stops conversion from choosing a scaling, also if the value is 0.
    config.mapping.weight_scaling_omega = config.mapping.weight_scaling_omega
    config.clear_assigned_fields()
    return config


def _convert_value(value: object) -> object:
    """Convert a field's value recursively. Attributes that are no fields here are dropped."""
    if isinstance(value, list | tuple):
        return [_convert_value(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "tolist"):  # a tensor, a NumPy array or a NumPy scalar
        return value.tolist()
    if not hasattr(value, "__dict__"):
        return value
    settings_class = _find_settings_class(value)
    field_names = {field.name for field in dataclasses.fields(settings_class) if field.init}
    arguments = {
        name: _convert_value(item) for name, item in vars(value).items() if name in field_names
    }
    settings = settings_class(**arguments)
    _clear_inactive_fields(settings)
    return settings


def _find_settings_class(value: object) -> type[Settings]:
    if isinstance(value, Settings):
        return type(value)
    class_name = type(value).__name__
    settings_class = find_public_object(_RENAMED_CLASSES.get(class_name, class_name))
    if not (isinstance(settings_class, type) and issubclass(settings_class, Settings)):
        raise ConfigError(f"{class_name} has no counterpart in ohmtorch")
    return settings_class


def _clear_inactive_fields(settings: Settings) -> None:
    """Zero the magnitudes of disabled features, which aihwkit ignores and ohmtorch rejects."""
    if isinstance(settings, IOParameters):
        if settings.w_noise_type is WeightNoiseType.NONE:
            settings.w_noise = 0.0
        if settings.mv_type is AnalogMVType.ONE_PASS:
            settings.w_read_asymmetry_dtod = 0.0
    if isinstance(settings, WeightModifierParameter):
        if not settings.get_noise_name():
            settings.std_dev = 0.0
        if not settings.get_rounding_name():
            settings.res = 0.0
