"""Loads a layer from a state dict.

If the state dict has the layer's devices and tiles, the complete crossbar state is restored.
Otherwise only the weights and the learned and calibrated state are loaded.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.computed_weights import (
    has_computed_weight,
    has_exclusive_weight,
    refresh_computed_parameters,
)
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.mapping_scales import fit_into_bounds, set_mapping_scales
from ohmtorch.crossbar.matrices import (
    compute_scaled_weights,
    get_working_matrix,
    to_stored_units,
    write_parameters,
)
from ohmtorch.crossbar.ownership import INITIAL_CLIP_BOUNDS
from ohmtorch.crossbar.scaling import warn_of_clipping
from ohmtorch.crossbar.state_dict import (
    adopt_scaling,
    find_shape_errors,
    load_state,
    matches_hardware,
)
from ohmtorch.crossbar.state_transfer import (
    UserState,
    changes_weights,
    collect_saved_user_state,
    find_transfer_errors,
    fold_into_matrix,
    restore_user_state,
)
from ohmtorch.crossbar.weight_storage import update_checksum
from ohmtorch.crossbar.weight_sync import load_parameters, load_parameters_checked
from ohmtorch.crossbar.weight_writes import write_weights
from ohmtorch.errors import OhmtorchWarning
from ohmtorch.programming.programmed_state import recompute_compensation


@torch.no_grad()
def load_layer(
    layer: Any,
    load_digital_state: Callable[..., None],
    state_dict: dict[str, Tensor],
    prefix: str,
    *load_arguments: Any,
) -> None:
    """Load `layer` and its crossbar. A state dict that does not match leaves both unchanged.

    Args:
        layer: An analog layer.
        load_digital_state: The layer's inherited `nn.Module._load_from_state_dict`.
        state_dict: The crossbar's entries are removed from it.
        prefix: The prefix of the layer's keys.
        *load_arguments: The remaining arguments of `load_digital_state`. The last two are the lists
            to which unexpected keys and error messages are appended.
    """
    unexpected_keys, error_messages = load_arguments[-2:]
    crossbar_prefix = prefix + "analog_module."
    crossbar_keys = [key for key in state_dict if key.startswith(crossbar_prefix)]
    crossbar_state = {
        key.removeprefix(crossbar_prefix): state_dict.pop(key) for key in crossbar_keys
    }
    if any("analog_tile_state" in key for key in crossbar_state):
        error_messages.append(
            f"{prefix}analog_module was saved by aihwkit; use ohmtorch.load_aihwkit"
        )
        return
    crossbar = layer.analog_module if layer.weight.is_meta else layer.get_synced_crossbar()
    user_state = collect_saved_user_state(crossbar_state)
    if errors := _find_errors(layer, state_dict, prefix, crossbar_state, user_state):
        error_messages += errors
        return
    unsupported_names = find_transfer_errors(user_state, crossbar.plan)
    unexpected_keys += [crossbar_prefix + name for name in unsupported_names]
    weight = state_dict.get(prefix + "weight")
    load_digital_state(state_dict, prefix, *load_arguments)
    if has_computed_weight(layer):
        _load_parametrizations(layer, state_dict, prefix)
        refresh_computed_parameters(layer)
        source_prefixes = (prefix + "weight", prefix + "parametrizations.weight.")
        has_sources = any(key.startswith(source_prefixes) for key in state_dict)
        weight = layer.weight if has_sources else None
    if layer.weight.is_meta:
        return
    crossbar.to(layer.weight.device)
    if weight is None:  # a partial state dict, such as one of learned parameters alone
        _load_user_state(layer, crossbar_state, user_state)
        return
    bias = state_dict.get(prefix + "bias", layer.bias)
    matrix = get_working_matrix(crossbar, weight, bias).detach().to(layer.weight.device)
    if matches_hardware(crossbar, crossbar_state) and _has_same_parameter_shapes(
        crossbar, crossbar_state
    ):
        _load_complete_state(layer, crossbar_state, matrix, weight.dtype)
    else:
        _load_by_weights(layer, crossbar_state, user_state, matrix)
    restore_user_state(user_state, crossbar)
    layer.sync_to_parameters()


def _find_errors(
    layer: Any,
    state_dict: Mapping[str, Tensor],
    prefix: str,
    crossbar_state: dict[str, Tensor],
    user_state: UserState,
) -> list[str]:
    """Return a message for each entry that cannot be loaded."""
    crossbar = layer.analog_module
    crossbar_name = prefix + "analog_module"
    errors = []
    if matches_hardware(crossbar, crossbar_state):
        errors += [
            f"{crossbar_name}.{message}" for message in find_shape_errors(crossbar, crossbar_state)
        ]
    for name, parameter in layer.named_parameters(recurse=False):
        saved_shape = getattr(state_dict.get(prefix + name), "shape", parameter.shape)
        if saved_shape != parameter.shape:
            errors.append(
                f"size mismatch: {prefix}{name} should have shape {tuple(parameter.shape)}, "
                f"not {tuple(saved_shape)}"
            )
    if errors:
        return errors
    errors = [
        f"{crossbar_name}.{name} has shape {tuple(values.shape)}, which fits no tiling of this "
        "layer"
        for name, values in user_state.tensors.items()
        if values.dim() != 2 or not values.numel()
    ]
    if errors:
        return errors
    if not has_exclusive_weight(layer) and changes_weights(user_state, crossbar.plan):
        errors.append(
            f"{crossbar_name} has learned scales or clip bounds that this config cannot hold, and "
            "they cannot be applied to a tied, pruned or parametrised weight"
        )
    return errors


def _load_parametrizations(layer: Any, state_dict: Mapping[str, Tensor], prefix: str) -> None:
    """Load the parametrisations before PyTorch does, as the crossbar needs the computed weight."""
    if (parametrizations := layer._modules.get("parametrizations")) is None:
        return
    for name, tensor in parametrizations.state_dict(keep_vars=True).items():
        values = state_dict.get(f"{prefix}parametrizations.{name}")
        if values is not None and values.shape == tensor.shape:
            tensor.copy_(values)


def _has_same_parameter_shapes(crossbar: Crossbar, crossbar_state: dict[str, Tensor]) -> bool:
    """Return whether the saved output scales and clip bounds have the crossbar's shapes."""
    return all(
        _get_shape(crossbar_state.get(name)) == _get_shape(getattr(crossbar, name))
        for name in ("out_scaling_alpha", "clip_bounds")
    )


def _get_shape(tensor: Tensor | None) -> torch.Size | None:
    return None if tensor is None else tensor.shape


def _load_user_state(layer: Any, crossbar_state: dict[str, Tensor], user_state: UserState) -> None:
    """Load learned and calibrated state from a state dict that lacks the weight."""
    crossbar = layer.analog_module
    _copy_parameters(crossbar, crossbar_state)
    if changes_weights(user_state, crossbar.plan):
        matrix = get_working_matrix(crossbar, layer.weight, layer.bias)
        matrix = fold_into_matrix(user_state, crossbar.plan, matrix, crossbar.plan)
        write_parameters(crossbar, matrix, layer.weight, layer.bias)
    restore_user_state(user_state, crossbar)


def _copy_parameters(crossbar: Crossbar, crossbar_state: dict[str, Tensor]) -> None:
    """Copy the saved parameters, including the untrained ones that `UserState` omits."""
    for name, parameter in crossbar.named_parameters():
        if _get_shape(crossbar_state.get(name)) == parameter.shape:
            parameter.copy_(crossbar_state[name])


def _load_complete_state(
    layer: Any, crossbar_state: dict[str, Tensor], matrix: Tensor, dtype: torch.dtype
) -> None:
    """Restore all crossbar state. `matrix` holds the saved weights, whose dtype was `dtype`."""
    crossbar = layer.analog_module
    is_same_scaling = adopt_scaling(crossbar, crossbar_state)
    load_state(crossbar, crossbar_state)
    _copy_parameters(crossbar, crossbar_state)
    if crossbar.clip_bounds is not None:
        row_abs_max = crossbar.plan.scale_kernels.compute_row_abs_max(matrix)[0]
        crossbar.get_buffer(INITIAL_CLIP_BOUNDS).copy_(row_abs_max.to(crossbar.clip_bounds.dtype))
    if crossbar.plan.uses_layer_weight and not is_same_scaling:
        crossbar.mapping_scales.fill_(1)
        load_parameters(crossbar, layer.weight, layer.bias)
    elif not _matches_weights(crossbar, matrix, dtype):
        load_parameters(crossbar, layer.weight, layer.bias)
    elif not is_same_scaling:
        weights = compute_scaled_weights(crossbar).clone()
        crossbar.mapping_scales.fill_(1)
        fit_into_bounds(crossbar, weights)
        write_weights(crossbar, weights)
    elif PROGRAMMED_WEIGHT in crossbar._buffers and _has_compensation_mismatch(crossbar):
        recompute_compensation(crossbar, matrix)


def _matches_weights(crossbar: Crossbar, matrix: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the loaded state matches `matrix`, which the user may have edited."""
    if crossbar.plan.uses_layer_weight:
        return not bool(update_checksum(crossbar, matrix))
    device_weights = compute_scaled_weights(crossbar).to(dtype)
    return matrix.to(dtype).allclose(device_weights, rtol=0, atol=0, equal_nan=True)


def _has_compensation_mismatch(crossbar: Crossbar) -> bool:
    """Return whether the loaded state and the config disagree on compensating drift."""
    if not crossbar.get_buffer("chip_maker").any():
        return False
    is_uncompensated = bool(crossbar.get_buffer("chip_baseline").isnan().all())
    return is_uncompensated != (crossbar.rpu_config.drift_compensation is None)


def _load_by_weights(
    layer: Any, crossbar_state: dict[str, Tensor], user_state: UserState, matrix: Tensor
) -> None:
    """Give the layer the checkpoint's function, and keep the ranges that the checkpoint lacks."""
    crossbar = layer.analog_module
    plan = crossbar.plan
    if "hardware" in crossbar_state and plan.algorithm.is_pulsed:
        message = (
            "the checkpoint is from another config of devices or tiles; only weights are taken"
        )
        warnings.warn(message, OhmtorchWarning, stacklevel=1)
    if crossbar.out_scaling_alpha is not None:
        crossbar.out_scaling_alpha.fill_(1)
    crossbar.reset_clip_bounds()
    if changes_weights(user_state, plan):
        matrix = fold_into_matrix(user_state, plan, matrix, plan)
        write_parameters(crossbar, matrix, layer.weight, layer.bias)
    if plan.algorithm.is_pulsed:
        _load_into_pulsed_devices(layer, matrix.clone())
    else:
        set_mapping_scales(crossbar, torch.ones(()))
        load_parameters(crossbar, layer.weight, layer.bias)


def _load_into_pulsed_devices(layer: Any, matrix: Tensor) -> None:
    """Write the weights, and warn if exceeding the nominal bounds has changed any of them."""
    crossbar = layer.analog_module
    layer_name = f"{type(layer).__name__}{tuple(layer.weight.shape)}"
    set_mapping_scales(crossbar, torch.ones(()))
    fit_into_bounds(crossbar, matrix)
    is_rescaled = bool((crossbar.mapping_scales != 1).any())
    if load_parameters_checked(crossbar, layer.weight, layer.bias):
        warn_of_clipping([layer_name])
        return
    if not is_rescaled:
        return
    stored = crossbar.plan.algorithm.get_persistent_weights(crossbar.get_operands())
    expected = to_stored_units(crossbar, matrix).to(stored)
    if not stored.allclose(expected, rtol=1e-5, atol=1e-6, equal_nan=True):
        message = (
            f"the checkpoint's weights of {layer_name} exceed the devices' nominal bounds and "
            "were scaled into them; cells whose individual bounds are smaller clipped their weights"
        )
        warnings.warn(message, OhmtorchWarning, stacklevel=1)
