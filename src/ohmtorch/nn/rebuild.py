"""Moves a layer to a new crossbar with another config, and preserves the layer's function."""

from collections.abc import Container
from typing import Any

import torch
from torch import nn

from ohmtorch.crossbar.computed_weights import check_weight_is_writable
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.mapping_scales import get_omega, get_scaling, set_mapping_scales
from ohmtorch.crossbar.matrices import get_working_matrix, write_parameters
from ohmtorch.crossbar.ownership import LEARNED_PARAMETERS, Resampling
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.scaling import is_scaling_unset, pick_inference_scaling, requests_scaling
from ohmtorch.crossbar.state_transfer import (
    UserState,
    changes_weights,
    check_transfer,
    collect_user_state,
    fold_into_matrix,
    resample_values,
    restore_user_state,
)
from ohmtorch.crossbar.weight_sync import load_parameters_checked, pick_scaling
from ohmtorch.errors import ModuleError
from ohmtorch.layout.tiling import Granularity


def check_rebuild(layer: Any, plan: Plan, tied_parameter_ids: Container[int] = ()) -> None:
    """Raise unless `layer` can move to `plan` with all of its learned and calibrated state."""
    if layer.analog_module.host_state.shards:
        raise ModuleError("a layer that FSDP has sharded cannot move to other hardware")
    user_state = collect_user_state(layer.get_synced_crossbar())
    check_transfer(user_state, plan)
    if changes_weights(user_state, plan):
        action = "a config that cannot hold the layer's learned scales or clip bounds"
        check_weight_is_writable(layer, action)
        if id(layer.weight) in tied_parameter_ids:
            raise ModuleError(
                f"{action} has to apply them to the weight, which is tied to another module; "
                "untie the weight first"
            )


def should_pick_scaling(layer: Any, config: RPUConfig) -> bool:
    """Return whether to select a scaling, as conversion does, if the new `config` leaves it unset.

    An inference layer that was constructed without scaling stays unscaled under another inference
    config.
    """
    crossbar = layer.analog_module
    is_unscaled = is_scaling_unset(crossbar.rpu_config) and not crossbar.automatic_scaling
    return not (
        is_unscaled
        and crossbar.plan.uses_layer_weight
        and Plan(config, crossbar.weight_layout).uses_layer_weight
    )


def change_bias_presence(layer: Any, bias: nn.Parameter | None) -> None:
    """Add `bias` to a layer that has none, or if it is None, remove the layer's bias.

    An error leaves the layer unchanged.
    """
    crossbar = layer.analog_module
    layout = crossbar.weight_layout._replace(has_bias=bias is not None)
    if crossbar.rpu_config.mapping.digital_bias:
        crossbar.weight_layout = layout
        crossbar.plan.weight_layout = layout
        nn.Module.register_parameter(layer, "bias", bias)
    else:  # the matrix gains or loses a column
        plan = Plan(crossbar.rpu_config, layout)
        check_rebuild(layer, plan)
        nn.Module.register_parameter(layer, "bias", bias)
        _replace_crossbar(layer, plan, picks_scaling=False)


def rebuild_layer(layer: Any, config: RPUConfig, picks_scaling: bool) -> bool:
    """Replace the crossbar of `layer`. Each parameter that keeps its shape keeps its identity.

    Args:
        layer: An analog layer.
        config: The config of the new crossbar.
        picks_scaling: Whether to select a new weight scaling if `config` leaves it unset, as
            conversion does. Otherwise the layer keeps its current scaling.

    Returns:
        Whether weights exceeded the nominal bounds of the new devices.
    """
    plan = Plan(config, layer.analog_module.weight_layout)
    check_rebuild(layer, plan)
    return _replace_crossbar(layer, plan, picks_scaling)


def _replace_crossbar(layer: Any, plan: Plan, picks_scaling: bool) -> bool:
    """Implement `rebuild_layer` for a `plan` that has passed `check_rebuild`."""
    source = layer.analog_module
    weight = layer.weight
    bias = layer.bias
    user_state = collect_user_state(source)
    target = Crossbar(plan, source.layer_index).train(layer.training)
    target.to(weight.device, weight.dtype).requires_grad_(weight.requires_grad)
    with torch.no_grad():
        if changes_weights(user_state, plan):
            matrix = get_working_matrix(source, weight, bias).detach()
            folded_matrix = fold_into_matrix(user_state, source.plan, matrix, plan)
            write_parameters(source, folded_matrix, weight, bias)
        layer.analog_module = target
        layer.match_precision()
        picks_unset_scaling = picks_scaling and is_scaling_unset(plan.config)
        if picks_unset_scaling or (requests_scaling(plan.config) and plan.uses_layer_weight):
            pick_scaling(target, weight, bias)
            weight_scaling_omega = None
        else:
            weight_scaling_omega = _transfer_scaling(source, target, user_state)
        is_clipped = load_parameters_checked(target, weight, bias, weight_scaling_omega)
        restore_user_state(user_state, target)
        if "input_range" in user_state.tensors and target.input_range is not None:
            _preserve_finished_range_initialization(source, target)
    _reuse_parameter_objects(source, target, weight.requires_grad)
    return is_clipped


def _transfer_scaling(source: Crossbar, target: Crossbar, user_state: UserState) -> float | None:
    """Copy the mapping scales to `target` if both crossbars use the same scaling rule.

    Recomputing them could give other values, because training or a remap has changed the weights
    or the scales since the rule was applied.

    Returns:
        The `weight_scaling_omega` for loading the weights: 0 to keep the copied scales, or None to
        compute new ones.
    """
    plan = target.plan
    if source.automatic_scaling and plan.uses_layer_weight:
        target.automatic_scaling = pick_inference_scaling(plan.config)
    if get_scaling(source) != get_scaling(target) or changes_weights(user_state, plan):
        return None
    if get_omega(target, None) != 0 and source.plan.device_digest != plan.device_digest:
        return None
    scales = resample_values(
        source.mapping_scales, source.plan, Granularity.ROW, plan, Resampling.MAXIMUM
    )
    set_mapping_scales(target, scales)
    return 0.0


def _preserve_finished_range_initialization(source: Crossbar, target: Crossbar) -> None:
    """Keep a larger `init_from_data` from restarting input ranges whose initialization is done."""
    source_limit = source.plan.config.pre_post.input_range.init_from_data
    target_limit = target.plan.config.pre_post.input_range.init_from_data
    batch_counts = target.input_range_update_idx
    is_initializing = batch_counts < source_limit
    batch_counts.copy_(batch_counts.where(is_initializing, batch_counts.clamp(min=target_limit)))


def _reuse_parameter_objects(source: Crossbar, target: Crossbar, requires_grad: bool) -> None:
    """Move each same-shaped parameter object to `target`, because an optimizer may hold it."""
    for name in LEARNED_PARAMETERS:
        old_parameter = getattr(source, name)
        new_parameter = getattr(target, name)
        if old_parameter is None or new_parameter is None:
            continue
        if old_parameter.shape == new_parameter.shape:
            old_parameter.data.copy_(new_parameter)
            setattr(target, name, old_parameter)
    if target.input_range is not None:
        is_learned = target.plan.config.pre_post.input_range.learn_input_range
        target.input_range.requires_grad_(is_learned and requires_grad)
