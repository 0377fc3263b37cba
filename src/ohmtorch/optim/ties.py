"""Layers that share one weight Parameter share one array of devices.

A step is written, aged and clipped once, on the crossbar of the primary layer. The crossbars of the
secondary layers then receive a copy of its device state. Their readouts and learned scales remain
separate.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ohmtorch.crossbar.computed_weights import TIE_ATTRIBUTE
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.device_aging import has_aging
from ohmtorch.crossbar.matrices import get_working_matrix, write_parameters
from ohmtorch.crossbar.ownership import READOUT_NAME, Owner, select_owned
from ohmtorch.crossbar.updates import constrain_weights
from ohmtorch.crossbar.weight_sync import sync_from_parameters
from ohmtorch.distributed.registry import find_layers
from ohmtorch.errors import ModuleError
from ohmtorch.optim.layer_update import LayerUpdate

#: The config fields that determine how a step changes the device state.
_UPDATE_FIELDS = "device", "update", "mapping", "clip", "remap"


class TiedUpdate(LayerUpdate):
    """The update of a primary layer, which also updates the other layers that share its weight."""

    def __init__(self, primary: LayerUpdate, secondaries: list[LayerUpdate]) -> None:
        super().__init__(primary.layer, primary.weight, primary.bias)
        self.groups = primary.groups
        self.secondaries = secondaries
        self.has_stale_secondaries = False
        for secondary in secondaries:
            _check_tie(self, secondary)

    def get_layers(self) -> list[Any]:
        return [self.layer, *(secondary.layer for secondary in self.secondaries)]

    def select_route(self, optimizer: Optimizer, is_sgd: bool) -> None:
        for secondary in self.secondaries:
            host_state = secondary.crossbar.host_state
            self.crossbar.host_state.samples_in_gradient += host_state.samples_in_gradient
            host_state.samples_in_gradient = 0
        super().select_route(optimizer, is_sgd)

    def finish(self, is_last: bool, is_skipped: bool) -> None:
        if self.monitored_version is not None:
            self._detect_move()
        has_changed = self.is_stepped or (is_last and has_aging(self.crossbar))
        constrains = is_last and self.is_stepped
        self.has_stale_secondaries = has_changed and not is_skipped
        super().finish(is_last, is_skipped)
        self._update_secondaries(constrains)

    def abort(self) -> None:
        self.has_stale_secondaries |= self.is_stepped
        super().abort()
        self._update_secondaries(constrains=False)

    def _update_secondaries(self, constrains: bool) -> None:
        if not self.has_stale_secondaries:
            return
        for secondary in self.secondaries:
            crossbar = secondary.crossbar
            if _has_same_devices(self, secondary):
                _copy_device_state(self.crossbar, crossbar)
            elif not crossbar.plan.uses_layer_weight:
                sync_from_parameters(crossbar, self.weight.detach(), secondary.bias)
            elif constrains and crossbar.plan.constrains_weights:
                _constrain_layer_weight(secondary)
        # A secondary's clip may have changed the shared weight, which is final only now.
        for update in self, *self.secondaries:
            if update.crossbar.plan.uses_layer_weight:
                update.is_stepped = True
                update.accept_weight(ages=False, constrains=False)
            elif update is not self:
                update.layer.sync_to_parameters()
        self.is_stepped &= not constrains
        self.has_stale_secondaries = False


def merge_tied_updates(updates: Sequence[LayerUpdate]) -> list[LayerUpdate]:
    """Replace the updates of layers that share a weight by one `TiedUpdate`.

    Raises:
        ModuleError: If layers share a parameter that no single update can write for all of them.
    """
    updates_by_weight: dict[int, list[LayerUpdate]] = {}
    merged_updates = []
    for update in updates:
        if type(update) is LayerUpdate:
            updates_by_weight.setdefault(id(update.weight), []).append(update)
        else:
            merged_updates.append(update)
    for tied_updates in updates_by_weight.values():
        primary, *secondaries = sorted(tied_updates, key=_get_priority)
        merged_updates.append(TiedUpdate(primary, secondaries) if secondaries else primary)
    _check_partial_ties(merged_updates)
    return merged_updates


def find_tied_parameters(model: nn.Module) -> set[int]:
    """Return the `id` of each parameter that is registered in several modules of `model`.

    A projection and its parent module count as one module.
    """
    module_counts = Counter(
        id(parameter)
        for module in model.modules()
        if not hasattr(module, "share_parameters")
        for parameter in module.parameters(recurse=False)
    )
    return {parameter_id for parameter_id, count in module_counts.items() if count > 1}


def mark_tied_layers(model: nn.Module) -> None:
    """Mark the analog layers that share their weight with another module, such as an embedding."""
    tied_parameters = find_tied_parameters(model)
    for module in model.modules():
        if "analog_module" in module._modules:
            vars(module).pop(TIE_ATTRIBUTE, None)
            if id(module._parameters.get("weight")) in tied_parameters:
                vars(module)[TIE_ATTRIBUTE] = True


def check_new_tie(layer: Any, parameter: Tensor) -> None:
    """Raise `ModuleError` if `parameter` would be the weight of two layers with write noise.

    Each of them would overwrite the other's noisy values at every call.
    """
    plans = [
        candidate.analog_module.plan
        for candidate in (layer, *find_layers([parameter]))
        if candidate._parameters.get("weight") is parameter
    ]
    if sum(plan.algorithm.draws_when_set for plan in plans) > 1:
        raise ModuleError(
            "layers whose devices have write_noise_std > 0 cannot share a weight; untie them, or "
            "call one layer several times"
        )


def _check_partial_ties(updates: Sequence[LayerUpdate]) -> None:
    """Raise if separate updates share a parameter that one of them changes after the optimizer."""
    updates_by_parameter: dict[int, LayerUpdate] = {}
    for update in updates:
        for parameter in update.parameters:
            other = updates_by_parameter.setdefault(id(parameter), update)
            if other is not update and (_changes_weight(update) or _changes_weight(other)):
                raise ModuleError(
                    f"{type(update.layer).__name__} shares an analog bias or the source of a "
                    "computed weight with another layer, so pulses, clip, remap and decay cannot "
                    "apply to both; share the weight Parameter itself, or untie them"
                )


def _changes_weight(update: LayerUpdate) -> bool:
    plan = update.crossbar.plan
    return plan.algorithm.is_pulsed or plan.constrains_weights or has_aging(update.crossbar)


def _get_priority(update: LayerUpdate) -> tuple[bool, bool]:
    """Return a sort key: pulsed devices first, and crossbars without a copy of the weight last."""
    plan = update.crossbar.plan
    return not plan.algorithm.is_pulsed, plan.uses_layer_weight


def _has_same_devices(primary: LayerUpdate, secondary: LayerUpdate) -> bool:
    """Return whether the device state of `primary` is valid for `secondary`."""
    primary_plan = primary.crossbar.plan
    secondary_plan = secondary.crossbar.plan
    primary_layout = primary_plan.weight_layout._replace(has_bias=False)
    secondary_layout = secondary_plan.weight_layout._replace(has_bias=False)
    return (
        primary_layout == secondary_layout
        and primary_plan.uses_layer_weight == secondary_plan.uses_layer_weight
        and primary.bias is secondary.bias
        and all(
            getattr(primary_plan.config, name) == getattr(secondary_plan.config, name)
            for name in _UPDATE_FIELDS
        )
    )


def _check_tie(primary: LayerUpdate, secondary: LayerUpdate) -> None:
    """Raise unless the secondary layer has the same devices, or can store any value exactly."""
    for update in primary, secondary:
        if update.crossbar.is_edited():
            update.layer.get_synced_crossbar()
    if _has_same_devices(primary, secondary):
        return
    primary_plan = primary.crossbar.plan
    secondary_plan = secondary.crossbar.plan
    has_other_device = primary_plan.config.device != secondary_plan.config.device
    both_use_layer_weight = primary_plan.uses_layer_weight and secondary_plan.uses_layer_weight
    if (
        secondary_plan.algorithm.is_pulsed
        or (has_aging(secondary.crossbar) and has_other_device)
        or (secondary_plan.constrains_weights and not both_use_layer_weight)
        or (secondary.crossbar.is_scaled and not secondary_plan.uses_layer_weight)
    ):
        raise ModuleError(
            f"{type(primary.layer).__name__} and {type(secondary.layer).__name__} share a weight "
            f"of shape {tuple(primary.weight.shape)}, so they need the same matrix layout, the "
            f"same analog bias if any, and equal settings in {', '.join(_UPDATE_FIELDS)}; untie "
            "them, or keep one of them digital"
        )


def _constrain_layer_weight(update: LayerUpdate) -> None:
    """Apply the clip and the remap of a crossbar that has no copy of the weight."""
    crossbar = update.crossbar
    with update.layer.lock_parameters():
        weight = update.layer.weight
        bias = update.layer.bias
        matrix = get_working_matrix(crossbar, weight, bias)
        constrain_weights(crossbar, matrix, folds_output_scales=False)
        write_parameters(crossbar, matrix, weight, bias)


def _copy_device_state(source: Crossbar, target: Crossbar) -> None:
    """Copy in place, because CUDA graphs and launch lists refer to the buffers by address."""
    target.clear_programmed_state()
    target_buffers = dict(target.named_buffers())
    for name in "mapping_scales", *select_owned(source._buffers, Owner.HARDWARE):
        is_per_layer = name == "modifier_key" or READOUT_NAME.fullmatch(name)
        if name in target_buffers and not is_per_layer:
            target_buffers[name].copy_(source.get_buffer(name))
    target.is_scaled = source.is_scaled
    target.host_state.write_count = source.host_state.write_count
