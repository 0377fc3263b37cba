"""Human-readable summaries of an `RPUConfig`."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ohmtorch.algorithms.agad import DynamicTransferCompound
from ohmtorch.algorithms.buffered import BufferedTransferCompound, PulseTransferCompound
from ohmtorch.algorithms.compound import UnitCell
from ohmtorch.algorithms.mixed_precision import MixedPrecisionCompound
from ohmtorch.algorithms.one_sided import OneSidedUnitCell
from ohmtorch.algorithms.tiki_taka import TransferCompound
from ohmtorch.algorithms.ttv2 import ChoppedTransferCompound
from ohmtorch.algorithms.update import PulseType
from ohmtorch.algorithms.vector import VectorUnitCell
from ohmtorch.config.base import Settings, is_preset_class
from ohmtorch.config.docstrings import format_value, get_default
from ohmtorch.devices.ideal import Device
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.readout.parameters import IOParameters, is_finite_bound, to_bin_width

#: A subclass precedes its bases.
_ALGORITHM_NAMES: dict[type, str] = {
    DynamicTransferCompound: "AGAD",
    ChoppedTransferCompound: "chopped TTv2",
    BufferedTransferCompound: "buffered Tiki-Taka",
    PulseTransferCompound: "custom transfer rule",
    TransferCompound: "Tiki-Taka",
    MixedPrecisionCompound: "mixed precision",
    OneSidedUnitCell: "pulsed SGD on a pair of one-sided devices",
    VectorUnitCell: "pulsed SGD on several devices",
    PulsedDevice: "pulsed SGD",
}


def format_summary(config: Any) -> str:
    """Return the main settings, and then all fields that differ from their defaults.

    A preset is compared with the class that it derives from, so its settings are listed too.
    """
    noise_model = config.noise_model
    main_settings = {
        "device": describe_device(config.device),
        "algorithm": _describe_algorithm(config),
        "forward": describe_readout(config.forward),
        "backward": describe_readout(config.backward),
        "tile size": _describe_tile_size(config),
        "noise model": "none" if noise_model is None else type(noise_model).__name__,
    }
    lines = [type(config).__name__]
    lines += [f"  {label + ':':<13}{text}" for label, text in main_settings.items()]
    baseline_class = next(cls for cls in type(config).__mro__ if not is_preset_class(cls))
    if changes := list(_iterate_changed_fields(config, _get_defaults(baseline_class), prefix="")):
        lines.append(f"  differences from the defaults of {baseline_class.__name__}:")
        lines += [f"    {change}" for change in changes]
    return "\n".join(lines)


def describe_device(device: Settings) -> str:
    """Return the class name of `device`, and for a compound the classes of its devices."""
    name = type(device).__name__
    if isinstance(device, MixedPrecisionCompound):
        return f"{name}({describe_device(device.device)})"
    if isinstance(device, UnitCell):
        device_names = dict.fromkeys(map(describe_device, device.unit_cell_devices))
        return f"{name}({', '.join(device_names)})"
    return name


def describe_readout(io: IOParameters) -> str:
    """Return the resolutions of the converters and the output noise."""
    if io.is_exact:
        return "perfect readout"
    dac = _describe_resolution(io.inp_res, io.inp_bound)
    if io.adc is None:
        adc = _describe_resolution(io.out_res, io.out_bound)
    elif hasattr(io.adc, "bits"):
        adc = f"{io.adc.bits} bit ({type(io.adc).__name__})"
    else:
        adc = type(io.adc).__name__
    return f"DAC {dac}, ADC {adc}, out_noise={io.out_noise:g}"


def _describe_resolution(resolution: float, bound: float) -> str:
    bin_width = to_bin_width(resolution)
    if not (bin_width and is_finite_bound(bound)):
        return "unquantized"
    bits = math.log2(1 / bin_width + 2)  # A symmetric n-bit converter has 2**n - 2 steps.
    return f"{round(bits, 1):g} bit"


def _describe_algorithm(config: Any) -> str:
    device = config.device
    if isinstance(device, Device) and not isinstance(device, PulsedDevice):
        return "hardware-aware training" if config.hardware_aware else "exact updates"
    if config.has_pulsed_device_with_pulse_type(PulseType.NONE):
        return "exact updates"
    if config.has_pulsed_device_with_pulse_type(PulseType.NONE_WITH_DEVICE):
        return "exact updates within the device's bounds"
    if type(device) is ChoppedTransferCompound and not (
        device.in_chop_prob or device.out_chop_prob
    ):
        return "TTv2"
    names = (name for cls, name in _ALGORITHM_NAMES.items() if isinstance(device, cls))
    return next(names, type(device).__name__)


def _describe_tile_size(config: Any) -> str:
    sizes = {"inputs": config.mapping.max_input_size, "outputs": config.mapping.max_output_size}
    return " x ".join(f"{size if size > 0 else 'unlimited'} {axis}" for axis, size in sizes.items())


def _get_defaults(cls: type) -> dict[str, object]:
    return {field.name: get_default(field) for field in dataclasses.fields(cls)}


def _iterate_changed_fields(
    settings: Settings, defaults: dict[str, object], prefix: str
) -> Iterator[str]:
    for field in dataclasses.fields(settings):
        if field.init:
            value = getattr(settings, field.name, dataclasses.MISSING)
            default = defaults.get(field.name, dataclasses.MISSING)
            yield from _iterate_changes(value, default, prefix + field.name)


def _iterate_changes(value: object, default: object, path: str) -> Iterator[str]:
    """Yield `path = value` for each difference, with one line for each nested field."""
    if isinstance(value, Settings):
        if type(value) is type(default):
            defaults = _get_defaults(type(value)) | vars(default)
        else:
            yield f"{path} = {type(value).__name__}"
            defaults = _get_defaults(type(value))
        yield from _iterate_changed_fields(value, defaults, prefix=f"{path}.")
    elif isinstance(value, list) and any(isinstance(item, Settings) for item in value):
        if value != default:
            for index, item in enumerate(value):
                yield from _iterate_changes(item, None, f"{path}.{index}")
    elif format_value(value) != format_value(default):  # `!=` is ambiguous for a user's tensor.
        yield f"{path} = {format_value(value)}"
