"""Builds a config from the name of a training algorithm."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from ohmtorch.algorithms.agad import DynamicTransferCompound
from ohmtorch.algorithms.compound import Compound, UnitCell
from ohmtorch.algorithms.mixed_precision import MixedPrecisionCompound
from ohmtorch.algorithms.tiki_taka import TransferCompound
from ohmtorch.algorithms.ttv2 import ChoppedTransferCompound
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.algorithms.vector import VectorUnitCell, VectorUnitCellUpdatePolicy
from ohmtorch.config.assignments import INHERITED
from ohmtorch.config.base import Settings
from ohmtorch.crossbar.config import (
    DigitalRankUpdateRPUConfig,
    RPUConfig,
    SingleRPUConfig,
    UnitCellRPUConfig,
)
from ohmtorch.devices.ideal import Device
from ohmtorch.errors import ArgumentError
from ohmtorch.readout.parameters import IOParameters, disable_management

_ALIASES = {
    "tt": "tiki-taka",
    "ttv1": "tiki-taka",
    "ttv3": "c-ttv2",
    "chopped-ttv2": "c-ttv2",
    "ttv4": "agad",
    "mixed-precision": "mp",
}
_BUFFERED_ALGORITHMS = "ttv2", "c-ttv2", "agad"
_BUFFERED_TRAIN_LENGTH = 5

#: A settings object to copy, or a class or a function that creates one.
type _SettingsSource[T] = T | Callable[[], T]


class _TransferRecipe(NamedTuple):
    """How `build_config` configures one of the transfer algorithms."""

    compound_class: Callable[..., TransferCompound]
    compound_fields: dict[str, object]
    transfer_update_fields: dict[str, object]


def _make_single_pulse_fields(is_managed: bool) -> dict[str, object]:
    return {"desired_bl": 1, "update_bl_management": is_managed, "update_management": is_managed}


_TRANSFER_RECIPES = {
    "tiki-taka": _TransferRecipe(TransferCompound, compound_fields={}, transfer_update_fields={}),
    "ttv2": _TransferRecipe(
        ChoppedTransferCompound,
        compound_fields={"in_chop_prob": 0.0},
        transfer_update_fields=_make_single_pulse_fields(is_managed=False),
    ),
    "c-ttv2": _TransferRecipe(
        ChoppedTransferCompound,
        compound_fields={"fast_lr": 0.1, "auto_scale": True},
        transfer_update_fields=_make_single_pulse_fields(is_managed=False),
    ),
    "agad": _TransferRecipe(
        DynamicTransferCompound,
        compound_fields={"fast_lr": 0.1, "auto_scale": True},
        transfer_update_fields=_make_single_pulse_fields(is_managed=True),
    ),
}
_ALGORITHMS = "sgd", "mp", *_TRANSFER_RECIPES


def build_config(
    algorithm: str,
    device: _SettingsSource[Device | Compound],
    io_parameters: _SettingsSource[IOParameters] = IOParameters,
    up_parameters: _SettingsSource[UpdateParameters] = UpdateParameters,
    n_devices: int = 1,
    construction_seed: int = 0,
    **kwargs: Any,
) -> RPUConfig:
    """Build the standard config of an in-memory training algorithm for a device.

    `device`, `io_parameters` and `up_parameters` are instances, which are copied, or classes or
    functions that create an instance.

    Args:
        algorithm: "sgd", "tiki-taka", "ttv2", "c-ttv2", "agad" or "mp", in any case. The aliases
            "tt", "ttv1", "ttv3", "chopped-ttv2", "ttv4" and "mixed-precision" are accepted too.
        device: The device of all arrays that the algorithm uses.
        io_parameters: The readout of the forward pass, the backward pass and the transfer.
        up_parameters: The pulse trains of the update and the transfer. Unless it assigns
            `desired_bl`, "ttv2", "c-ttv2" and "agad" update with trains of 5 slots.
        n_devices: The number of devices for each weight under "sgd". Each update pulses a
            randomly chosen one.
        construction_seed: The seed of the device-to-device variations. If 0, the seed of `device`
            applies.
        **kwargs: Further fields of the config.

    Returns:
        A `SingleRPUConfig`, a `UnitCellRPUConfig` or a `DigitalRankUpdateRPUConfig`.

    Raises:
        ArgumentError: If `algorithm` is unknown, or does not support `n_devices`.
        ConfigError: If an argument is invalid for its field.

    Example:
        >>> config = ohmtorch.build_config("ttv2", ohmtorch.SoftBoundsDevice(dw_min=0.01))
        >>> config.describe_briefly()
        'ChoppedTransferCompound(SoftBoundsDevice), DAC 7 bit, ADC 9 bit, out_noise=0.06'
    """
    name = _ALIASES.get(algorithm.lower(), algorithm.lower())
    if name not in _ALGORITHMS:
        choices = ", ".join([*_ALGORITHMS, *_ALIASES])
        raise ArgumentError(f"no algorithm {algorithm!r}; choose from {choices}")
    if n_devices < 1 or (n_devices > 1 and name != "sgd"):
        raise ArgumentError(f"n_devices should be 1, or more for sgd, not {n_devices} for {name}")

    forward = _instantiate(io_parameters)
    backward = _instantiate(io_parameters)
    update = _instantiate(up_parameters)
    if name in _BUFFERED_ALGORITHMS and update.get_assignment_index("desired_bl") == INHERITED:
        update.desired_bl = _BUFFERED_TRAIN_LENGTH

    config_class: type[RPUConfig] = UnitCellRPUConfig
    cell: Any
    if name == "mp":
        config_class = DigitalRankUpdateRPUConfig
        cell = MixedPrecisionCompound(device=_instantiate(device))
    elif name != "sgd":
        recipe = _TRANSFER_RECIPES[name]
        transfer_forward = _instantiate(io_parameters)
        if name != "agad":
            transfer_forward = disable_management(transfer_forward)
        cell = recipe.compound_class(
            unit_cell_devices=[_instantiate(device), _instantiate(device)],
            transfer_forward=transfer_forward,
            transfer_update=_instantiate(up_parameters, **recipe.transfer_update_fields),
            **recipe.compound_fields,
        )
    elif n_devices > 1:
        cell = VectorUnitCell(unit_cell_devices=[_instantiate(device) for _ in range(n_devices)])
        cell.update_policy = VectorUnitCellUpdatePolicy.SINGLE_RANDOM
    else:
        config_class = SingleRPUConfig
        cell = _instantiate(device)

    if isinstance(cell, UnitCell) and not construction_seed:
        construction_seed = cell.unit_cell_devices[0].construction_seed
    if construction_seed:
        cell.construction_seed = construction_seed
    fields = {"forward": forward, "backward": backward, "update": update, "device": cell}
    return config_class(**fields | kwargs)


def _instantiate(source: _SettingsSource[Settings], **field_values: object) -> Any:
    """Return an independent settings object from `source`, with `field_values` assigned."""
    instance = copy.deepcopy(source if isinstance(source, Settings) else source())
    for name, value in field_values.items():
        setattr(instance, name, value)
    return instance
