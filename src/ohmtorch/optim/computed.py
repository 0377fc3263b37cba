"""The update of a pruned or parametrised layer, whose weight is computed from source parameters.

The optimizer updates the source parameters digitally. Decay, diffusion, clip and remap then apply
to the computed weight, and the result is written back to the source parameters.
"""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ohmtorch._torch_private import get_version
from ohmtorch.crossbar import reparametrization
from ohmtorch.crossbar.device_aging import apply_aging, has_aging
from ohmtorch.crossbar.matrices import get_working_matrix, write_parameters
from ohmtorch.crossbar.updates import constrain_weights
from ohmtorch.crossbar.weight_sync import (
    accept_step,
    materialize_weights,
    sync_from_parameters,
    sync_to_parameters,
)
from ohmtorch.distributed.shards import is_sharded
from ohmtorch.errors import ModuleError
from ohmtorch.hwa.clipping import WeightClipType
from ohmtorch.optim.layer_update import LayerUpdate


class ComputedWeightUpdate(LayerUpdate):
    """A `LayerUpdate` whose `parameters` are the sources of the weight and of an analog bias."""

    def __init__(self, layer: Any) -> None:
        sources: list[Any] = reparametrization.find_source_parameters(layer)
        # Only the device of the `weight` argument is used here.
        super().__init__(layer, sources[0] if sources else layer.weight, None)
        self.parameters = sources
        self._tensor_names = reparametrization.get_analog_tensor_names(layer)

    def holds_parameter(self, parameter: Tensor) -> bool:
        return any(parameter is source for source in self.parameters)

    def is_independent(self) -> bool:
        return False  # The computed tensors outlive the step, so they need the current stream.

    def select_route(self, optimizer: Optimizer, is_sgd: bool) -> None:
        self.is_stepped = any(parameter.grad is not None for parameter in self.parameters)
        if self.crossbar.is_edited():
            sync_from_parameters(self.crossbar, *self._compute_tensors())
        self._check_support()

    def detach_gradients(self) -> None:
        """Do nothing: the optimizer receives dense gradients, and its result is not replaced."""

    def monitor_weight(self) -> None:
        self.monitored_version = self._sum_versions()

    def finish(self, is_last: bool, is_skipped: bool) -> None:
        if self.monitored_version is not None:
            self.is_stepped |= self._sum_versions() != self.monitored_version
            self.monitored_version = None
            self._check_support()
        if not is_skipped:
            self.accept_weight(ages=is_last, constrains=is_last)
        self.is_stepped &= not is_last

    def abort(self) -> None:
        """Leave the constraints to the next step, because they may have raised the exception."""
        if self.is_stepped:
            self.crossbar.clear_programmed_state()

    def accept_weight(self, ages: bool, constrains: bool) -> None:
        """Age and constrain the computed weight, and write it back to the source parameters."""
        crossbar = self.crossbar
        plan = crossbar.plan
        ages = ages and has_aging(crossbar)
        constrains = constrains and self.is_stepped and plan.constrains_weights
        if self.is_stepped:
            crossbar.clear_programmed_state()
        if not (ages or constrains or (self.is_stepped and plan.config.clip.is_learned)):
            return

        weight, bias = self._compute_tensors()
        if not plan.uses_layer_weight:
            sync_from_parameters(crossbar, weight, bias)
        if ages:
            with materialize_weights(crossbar, weight, bias):
                apply_aging(crossbar)
                sync_to_parameters(crossbar, weight, bias)
        if constrains:
            self._constrain_tensors(weight, bias)
        if ages or self._has_unlearned_clip():
            for name, value in zip(self._tensor_names, (weight, bias), strict=False):
                reparametrization.write_tensor(self.layer, name, value)

        weight, bias = self._compute_tensors()
        for name, value in zip(self._tensor_names, (weight, bias), strict=False):
            reparametrization.update_cached_tensor(self.layer, name, value)
        if plan.uses_layer_weight:  # Otherwise the next call treats the step as a `set_weights`.
            accept_step(crossbar, weight, bias)

    def _constrain_tensors(self, weight: Tensor, bias: Tensor | None) -> None:
        """Apply the clip and the remap to `weight` and `bias` in place."""
        crossbar = self.crossbar
        if crossbar.plan.uses_layer_weight:
            matrix = get_working_matrix(crossbar, weight, bias)
            constrain_weights(crossbar, matrix, folds_output_scales=False)
            write_parameters(crossbar, matrix, weight, bias)
        else:
            constrain_weights(crossbar, None, folds_output_scales=False)
            sync_to_parameters(crossbar, weight, bias)

    def _compute_tensors(self) -> tuple[Tensor, Any]:
        """Return the weight, and the analog bias or None."""
        weight = reparametrization.compute_tensor(self.layer, "weight")
        if "bias" not in self._tensor_names:
            return weight, None
        return weight, reparametrization.compute_tensor(self.layer, "bias")

    def _sum_versions(self) -> int:
        return sum(map(get_version, self.parameters))

    def _has_unlearned_clip(self) -> bool:
        """Return whether a clip modifies the weight. Learned bounds apply in the forward pass."""
        clip = self.crossbar.plan.config.clip
        return clip.type is not WeightClipType.NONE and not clip.is_learned

    def _check_support(self) -> None:
        """Raise `ModuleError` if the step cannot be applied through the source parameters."""
        crossbar = self.crossbar
        ages = has_aging(crossbar)
        if crossbar.plan.algorithm.is_pulsed and (self.is_stepped or ages):
            raise ModuleError(
                f"the weight or the analog bias of {type(self.layer).__name__} is computed from "
                "other tensors, as by a parametrisation or by pruning, so a step would bypass the "
                "pulsed devices"
            )
        if (ages or crossbar.plan.constrains_weights) and any(map(is_sharded, self.parameters)):
            raise ModuleError(
                "clip, remap, lifetime and diffusion cannot apply to a pruned or parametrised "
                "weight under FSDP; use DistributedDataParallel"
            )
        if ages or (self.is_stepped and self._has_unlearned_clip()):
            for name in self._tensor_names:
                reparametrization.check_writable(self.layer, name)
