"""Loads the checkpoints that aihwkit saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import nn

from ohmtorch.compat.checkpoints.layers import SavedLayer, find_saved_layer, restore_layer
from ohmtorch.compat.checkpoints.legacy import to_current_layout
from ohmtorch.compat.checkpoints.pickles import load_restricted, unwrap_arrays
from ohmtorch.compat.checkpoints.tiles import TILE_STATE_KEY
from ohmtorch.compat.layers import MAPPED_CONV_CLASSES
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ArgumentError, CheckpointError
from ohmtorch.nn.conversion import convert_layers
from ohmtorch.nn.model import AnalogLayerBase, unwrap_model
from ohmtorch.storage.rollback import roll_back_on_error

_MAX_REPORTED_KEYS = 10


def load_aihwkit(
    model: nn.Module, path: str | Path, hardware: Literal["file", "model"] = "file"
) -> dict[str, object]:
    """Load a `state_dict` that aihwkit saved into a model of the same architecture.

    Digital layers that are analog in the file are converted in place. aihwkit need not be
    installed, no code from the file runs, and an error leaves the model unchanged. State that a
    layer cannot hold is reported by an `OhmtorchWarning`.

    Args:
        model: A digital or an analog model.
        path: A file of `torch.save` that holds the state dict, or a dictionary with exactly one
            such state dict among its values.
        hardware: "file" gives every analog layer the checkpoint's config. With "model", layers
            that are already analog keep theirs.

    Returns:
        The other entries of the file's dictionary, such as an epoch count. It is empty if the file
        holds only the state dict.

    Raises:
        ArgumentError: If `hardware` has another value.
        CheckpointError: If the file is truncated, has an unsupported pickle format, names a class
            that is not aihwkit's or does not fit the model, or if the model is on the meta device.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> extras = ohmtorch.load_aihwkit(model, "aihwkit_model.pt")  # doctest: +SKIP
        >>> isinstance(model[0], ohmtorch.AnalogLinear)  # doctest: +SKIP
        True
    """
    if hardware not in ("file", "model"):
        raise ArgumentError(f"hardware should be 'file' or 'model', not {hardware!r}")
    model = unwrap_model(model)
    state_dict, extras = _split_checkpoint(load_restricted(Path(path)), path)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise CheckpointError(
            f"{path} does not fit a model on the meta device; call to_empty first"
        )
    extras = unwrap_arrays(extras)
    with roll_back_on_error(path, [model]) as snapshot:
        state_dict = _remove_ddp_prefix(to_current_layout(state_dict), model)
        _load_state_dict(model, state_dict, keeps_configs=hardware == "model")
        snapshot.restore_generators()  # creating a crossbar consumes random numbers
    return extras


def _is_aihwkit_state_dict(value: object) -> bool:
    return isinstance(value, Mapping) and any(TILE_STATE_KEY in str(key) for key in value)


def _split_checkpoint(
    content: Any, path: str | Path
) -> tuple[dict[str, object], dict[str, object]]:
    """Return aihwkit's state dict and the file's other entries."""
    if _is_aihwkit_state_dict(content):
        return content, {}
    extras = dict(content) if isinstance(content, Mapping) else {}
    keys = [key for key, value in extras.items() if _is_aihwkit_state_dict(value)]
    if len(keys) != 1:
        raise CheckpointError(f"{path} should hold one state dict of aihwkit, not {len(keys)}")
    state_dict = extras.pop(keys[0])
    return state_dict, extras


def _remove_ddp_prefix(state_dict: dict[str, object], model: nn.Module) -> dict[str, object]:
    if "module" in model._modules or not all(key.startswith("module.") for key in state_dict):
        return state_dict
    return {key.removeprefix("module."): value for key, value in state_dict.items()}


def _get_key_prefix(module_name: str) -> str:
    return f"{module_name}." if module_name else ""


def _load_state_dict(model: nn.Module, state_dict: dict[str, object], keeps_configs: bool) -> None:
    """Convert and restore the analog layers, and then load the digital state.

    Raises:
        ValueError: If the state dict does not fit the model.
    """
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    saved_layers: dict[str, SavedLayer] = {}
    for name in modules:
        saved_layer = find_saved_layer(state_dict, _get_key_prefix(name))
        if saved_layer is not None and not name.endswith("analog_module"):
            saved_layers[name] = saved_layer
    names_to_convert = set(saved_layers)
    if keeps_configs:
        names_to_convert -= {name for name, _ in AnalogLayerBase.named_analog_layers(model)}

    def select_config(_module_name: str, name: str, _layer: nn.Module) -> RPUConfig | None:
        return saved_layers[name].build_config() if name in names_to_convert else None

    convert_layers(model, select_config)
    for name, saved_layer in saved_layers.items():
        layer = modules[name]
        if not getattr(layer, "IS_ANALOG_LAYER", False):
            raise ValueError(f"{name} is a {type(layer).__name__}, and analog in the file")
        if name in names_to_convert and saved_layer.is_mapped:
            _convert_to_mapped(layer)
        try:
            restore_layer(layer, saved_layer)
        except ValueError as error:
            raise ValueError(f"{name or 'the layer'}: {error}") from None
    _load_digital_state(model, state_dict, tuple(map(_get_key_prefix, saved_layers)))


def _convert_to_mapped(layer: Any) -> None:
    """Split a convolution into tiles as aihwkit's mapped layers do. Other layers are unchanged."""
    if type(layer) in MAPPED_CONV_CLASSES:
        layer.__class__ = MAPPED_CONV_CLASSES[type(layer)]
        layer.analog_module.weight_layout = layer.get_weight_layout()
        layer.rebuild(layer.rpu_config)


def _load_digital_state(
    model: nn.Module, state_dict: dict[str, object], analog_prefixes: tuple[str, ...]
) -> None:
    digital_state = {
        key: value for key, value in state_dict.items() if not key.startswith(analog_prefixes)
    }
    missing_keys, unexpected_keys = nn.Module.load_state_dict(model, digital_state, strict=False)
    mismatched_keys = unexpected_keys + [
        key for key in missing_keys if not key.startswith(analog_prefixes)
    ]
    if mismatched_keys:
        listing = ", ".join(mismatched_keys[:_MAX_REPORTED_KEYS])
        raise ValueError(f"these keys are missing or unknown: {listing}")
