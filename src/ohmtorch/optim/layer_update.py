"""One layer's part in an optimizer's step.

Bare SGD on a gradient that still has its samples becomes the in-memory update. Any other step is
computed digitally by the optimizer, undone, and written as pulses: the digital route. A weight
in a `LayerStorage` stays as the optimizer leaves it.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ohmtorch._torch_private import get_version
from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.computed_weights import TIE_ATTRIBUTE
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.device_aging import apply_aging, has_aging
from ohmtorch.crossbar.matrices import (
    compute_scaled_weights,
    get_parameter_matrix,
    get_working_matrix,
    write_parameters,
)
from ohmtorch.crossbar.updates import apply_digital_step, apply_samples, constrain_weights
from ohmtorch.crossbar.weight_sync import (
    accept_step,
    get_weight_mirror,
    materialize_weights,
    sync_from_parameters,
)
from ohmtorch.distributed.shards import accept_shards
from ohmtorch.errors import ModuleError, OhmtorchWarning
from ohmtorch.optim.sampled_gradient import SampledGradient, to_factor
from ohmtorch.optim.terms import get_intact_terms
from ohmtorch.tracing.random import is_capturing

type ParameterGroup = dict[str, Any]


def _is_bare(group: ParameterGroup) -> bool:
    """Return whether an SGD group steps by exactly the rate times the gradient."""
    return not (group["momentum"] or group["weight_decay"] or group["maximize"])


class LayerUpdate:
    """One layer's share of one step.

    The step calls `select_route`, `detach_gradients`, the optimizer's own function, and `finish`.
    After an exception it calls `abort`.

    Args:
        layer: The analog layer.
        weight: Its weight.
        analog_bias: Its bias, if that is a column of the matrix.
    """

    #: Whether the optimizer may have changed the weight.
    is_stepped = False
    is_bare_sgd = False
    #: Whether the crossbar and the weight may disagree until `finish` returns.
    is_open = False
    #: Whether a sampled gradient is put back after the digital route, to see the next all_reduce.
    keeps_gradient_type = False
    #: The samples for the in-memory update, if that is the route.
    batches: list[Samples] | None = None
    #: What a fused optimizer would divide the gradients by.
    gradient_scale: Tensor | None = None
    #: On the digital route: the matrix before the optimizer steps, and the layer's call count then.
    saved_matrix: Tensor | None = None
    saved_call_count = 0
    #: The weight's version when `monitor_weight` was called.
    monitored_version: int | None = None

    def __init__(self, layer: Any, weight: Tensor, analog_bias: Tensor | None) -> None:
        self.crossbar: Crossbar = layer._modules["analog_module"]
        self.layer = layer
        self.weight = weight
        self.bias = analog_bias
        self.parameters = [weight] if analog_bias is None else [weight, analog_bias]
        #: The optimizer's group of each parameter that it holds.
        self.groups: list[ParameterGroup] = []
        #: Pairs of a parameter and its gradient, which the optimizer must not see.
        self.detached_gradients: list[tuple[Tensor, Any]] = []

    def holds_parameter(self, parameter: Tensor) -> bool:
        return parameter is self.weight or parameter is self.bias

    def get_layers(self) -> list[Any]:
        return [self.layer]

    def is_independent(self) -> bool:
        """Whether this update may run on a CUDA stream of its own."""
        return not self.crossbar.host_state.shards

    def select_route(self, optimizer: Optimizer, is_sgd: bool) -> None:
        """Find out whether this process has the samples for an in-memory update."""
        groups = self.groups
        gradients = [parameter.grad for parameter in self.parameters]
        if not self.crossbar.host_state.shards:
            sync_from_parameters(self.crossbar, self.weight, self.bias)
        self.is_stepped = gradients[0] is not None or gradients[-1] is not None
        self.is_bare_sgd = is_sgd and all(map(_is_bare, groups))
        self.batches = None
        if not self.is_bare_sgd or len(groups) != len(gradients):
            return
        if len(groups) > 1 and groups[0]["lr"] != groups[1]["lr"]:
            return  # one update writes the weight and the analog bias at one rate
        if (terms := get_intact_terms(self.crossbar, gradients[0], gradients[-1])) is None:
            return
        # A fused optimizer leaves unscaling to its step.
        self.gradient_scale = getattr(optimizer, "grad_scale", None)
        if self.gradient_scale is not None:
            inverse_scale = to_factor(1 / self.gradient_scale, self.weight.device)
            terms = [(samples, factor * inverse_scale) for samples, factor in terms]
        self.batches = [samples.scale_errors(factor) for samples, factor in terms]

    def detach_gradients(self) -> None:
        """Hide the gradients of an in-memory update from the optimizer; make any others dense."""
        if not self.is_stepped or self.crossbar.plan.uses_layer_weight:
            return
        if self.batches is not None:
            for parameter in self.parameters:
                self.detached_gradients.append((parameter, parameter.grad))
                parameter.grad = None
            return
        if self.is_bare_sgd and self.crossbar.plan.algorithm.is_pulsed:
            self._warn_of_digital_route()
        for parameter in self.parameters:
            if isinstance(gradient := parameter.grad, SampledGradient):
                if self.keeps_gradient_type:
                    gradient.discard_terms()
                    self.detached_gradients.append((parameter, gradient))
                parameter.grad = gradient.dense()
        self._save_weights()

    def _warn_of_digital_route(self) -> None:
        host_state = self.crossbar.host_state
        if not host_state.has_warned_of_digital_route:
            host_state.has_warned_of_digital_route = True
            warnings.warn(
                f"the gradient of {type(self.layer).__name__}{tuple(self.weight.shape)} is no "
                "plain sum of samples (it was edited, penalised or shared), so its steps are "
                "computed digitally and then written as pulses",
                OhmtorchWarning,
                stacklevel=3,
            )

    def monitor_weight(self) -> None:
        """The optimizer may move the weight without a gradient. `finish` writes any such move."""
        crossbar = self.crossbar
        self.monitored_version = get_version(self.weight)
        if not crossbar.plan.uses_layer_weight:
            sync_from_parameters(crossbar, self.weight, self.bias)
            self._save_weights()

    def _save_weights(self) -> None:
        self.saved_matrix = get_parameter_matrix(self.crossbar, self.weight, self.bias).clone()
        self.saved_call_count = self.crossbar.host_state.call_count
        self.is_open = True

    def _detect_move(self) -> None:
        """End what `monitor_weight` began. Graph capture cannot compare values, only versions."""
        has_moved = get_version(self.weight) != self.monitored_version
        self.monitored_version = None
        if self.saved_matrix is not None and not is_capturing(self.weight.device):
            matrix = get_parameter_matrix(self.crossbar, self.weight, self.bias)
            has_moved = not self.saved_matrix.equal(matrix)
        self.is_stepped |= has_moved
        if not has_moved:
            self.saved_matrix = None

    def _restore_gradients(self) -> None:
        for parameter, gradient in self.detached_gradients:
            parameter.grad = gradient
        self.detached_gradients = []

    def finish(self, is_last: bool, is_skipped: bool) -> None:
        """Write the optimizer's move to the crossbar.

        Args:
            last: Whether this move ends the step. Decay, diffusion, clip and remap then follow.
            skipped: Whether a gradient scaler has cancelled the step.
        """
        crossbar = self.crossbar
        if self.monitored_version is not None:
            self._detect_move()
        has_pulses = bool(self.detached_gradients) and self.batches is not None
        self._restore_gradients()
        if has_pulses and self.gradient_scale is not None:
            for parameter in self.parameters:
                parameter.grad.div_(self.gradient_scale)  # type: ignore[union-attr]
        if not is_skipped:
            if crossbar.plan.uses_layer_weight:
                self.accept_weight(ages=is_last, constrains=is_last)
            else:
                self._write_devices(has_pulses, is_last)
        self.saved_matrix = None
        self.is_open = False
        self.is_stepped &= not is_last

    def _write_devices(self, has_pulses: bool, is_last: bool) -> None:
        crossbar = self.crossbar
        is_weight_stale = False
        self.is_open = True
        if has_pulses:
            rate = crossbar.host_state.learning_rate = self.groups[0]["lr"]
            mirror = get_weight_mirror(crossbar, self.weight)
            apply_samples(crossbar, self.batches or [], rate, mirror)
            is_weight_stale = mirror is None
        elif self.saved_matrix is not None:
            self._write_change(self.saved_matrix)
            is_weight_stale = True
        if is_last:  # a gradient that is zeroed in place starts a new count too
            crossbar.host_state.samples_in_gradient = 0
        if is_last and has_aging(crossbar):
            apply_aging(crossbar)
            is_weight_stale = True
        if is_last and self.is_stepped and crossbar.plan.constrains_weights:
            self.apply_constraints(None)
            is_weight_stale = True
        if is_weight_stale:
            self.layer.sync_to_parameters()
        elif has_pulses:
            torch.autograd.graph.increment_version(self.weight)

    def _write_change(self, old_matrix: Tensor) -> None:
        crossbar = self.crossbar
        if crossbar.host_state.call_count != self.saved_call_count and not is_capturing(
            old_matrix.device
        ):
            old_matrix = self._rebase_on_crossbar(old_matrix)
        change = get_parameter_matrix(crossbar, self.weight, self.bias) - old_matrix
        if (rate := self.groups[0].get("lr")) is None:  # the optimizer chooses its own step size
            rate = 1.0
        apply_digital_step(crossbar, change, max(1, crossbar.host_state.samples_in_gradient), rate)

    def _rebase_on_crossbar(self, old_matrix: Tensor) -> Tensor:
        """A call of the layer during the step has taken any move so far for a `set_weights`."""
        crossbar_matrix = compute_scaled_weights(self.crossbar).to(old_matrix.dtype)
        if self.crossbar.plan.algorithm.is_pulsed and not crossbar_matrix.allclose(
            old_matrix, 0, 0, True
        ):
            raise ModuleError(
                "the optimizer's step changed a weight and then called its layer, which wrote the "
                "pulsed devices directly; evaluate the model in a closure: step(closure)"
            )
        return crossbar_matrix

    def abort(self) -> None:
        """Discard a move that has not reached the devices. Ideal devices keep it, constrained."""
        crossbar = self.crossbar
        self._restore_gradients()
        if crossbar.plan.uses_layer_weight:
            # Under FSDP a constraint needs all ranks, so it is left to the next step.
            self.accept_weight(ages=False, constrains=not crossbar.host_state.shards)
        elif self.is_open:
            crossbar.plan.algorithm.update_effective_weights(crossbar.get_operands())
            self.layer.sync_to_parameters()

    def apply_constraints(self, matrix: Tensor | None) -> None:
        """Clip and remap. Folding output scales into a tied weight would change other modules."""
        is_shared = len(self.get_layers()) > 1 or TIE_ATTRIBUTE in vars(self.layer)
        constrain_weights(self.crossbar, matrix, folds_output_scales=not is_shared)

    def accept_weight(self, ages: bool, constrains: bool) -> None:
        """Keep the optimizer's result in a `LayerStorage`, and age or constrain it if asked to."""
        crossbar = self.crossbar
        layer = self.layer
        ages = ages and has_aging(crossbar)
        constrains = constrains and self.is_stepped and crossbar.plan.constrains_weights
        if self.is_stepped:
            crossbar.clear_programmed_state()
            if crossbar.host_state.shards:
                accept_shards(layer)
        rescales = self.is_stepped and crossbar.automatic_scaling is not None
        if crossbar.host_state.shards and not (ages or constrains or rescales):
            return
        with layer.lock_parameters():
            weight = layer.weight
            bias = layer.bias
            if ages:
                with materialize_weights(crossbar, weight, bias):
                    apply_aging(crossbar)
                    layer.sync_to_parameters()
            if constrains:
                matrix = get_working_matrix(crossbar, weight, bias)
                self.apply_constraints(matrix)
                write_parameters(crossbar, matrix, weight, bias)
            if self.is_stepped:
                accept_step(crossbar, weight, bias)
