"""The crossbars' part in one call of an optimizer's `step`."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ohmtorch._torch_private import disable_compiler, has_step_post_hooks
from ohmtorch.crossbar.weight_sync import register_graph_step
from ohmtorch.distributed import manual, replicas
from ohmtorch.distributed.registry import layers_by_parameter
from ohmtorch.optim.computed import ComputedWeightUpdate
from ohmtorch.optim.graph_lifetime import keep_alive
from ohmtorch.optim.layer_update import LayerUpdate
from ohmtorch.optim.streams import run_on_streams
from ohmtorch.optim.ties import merge_tied_updates
from ohmtorch.tracing.random import is_capturing


class _ThreadState(threading.local):
    #: The steps that are running in this thread, outermost first.
    steps: tuple["Step", ...] = ()


_thread_state = _ThreadState()


class Step:
    """Call `start`, the optimizer's function and `finish`; after an exception, `abort`."""

    def __init__(self, optimizer: Optimizer, is_sgd: bool, is_builtin: bool) -> None:
        self.optimizer = optimizer
        self.updates: list[LayerUpdate] = []
        self.is_sgd = is_sgd
        #: PyTorch's optimizers change no weight before they call the closure or without a gradient.
        self.is_builtin = is_builtin
        self.is_in_closure = False
        self.outer_steps = _thread_state.steps

    @disable_compiler
    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the arguments for the optimizer's `step`, with any closure wrapped."""
        self.updates = _collect_updates(self.optimizer, self.outer_steps)
        if not self.updates:
            return args, kwargs
        _thread_state.steps = (*self.outer_steps, self)
        if args and callable(args[0]):
            args = (self._wrap_closure(args[0]), *args[1:])
        elif kwargs.get("closure"):
            kwargs = {**kwargs, "closure": self._wrap_closure(kwargs["closure"])}
        else:
            self._select_routes()
            return args, kwargs
        self._monitor_weights()
        return args, kwargs

    @disable_compiler
    def finish(self) -> None:
        if self.updates:
            if (weight := self.updates[0].weight).is_cuda and is_capturing(weight.device):
                self._register_capture()
            self._apply_updates(is_last=True)
            _thread_state.steps = self.outer_steps
        for outer_step in self.outer_steps:
            outer_step.prepare_post_hooks(self.optimizer)

    @disable_compiler
    def abort(self) -> None:
        """After an exception: leave no layer with hidden gradients or with an unwritten step."""
        _thread_state.steps = self.outer_steps
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for update in self.updates:
                stack.callback(update.abort)

    def prepare_post_hooks(self, inner_optimizer: Optimizer) -> None:
        """Write the step so far, as the post-hooks of a base class or wrapped optimizer follow."""
        is_same_step = inner_optimizer.param_groups is self.optimizer.param_groups
        if is_same_step and not self.is_in_closure and has_step_post_hooks(inner_optimizer):
            self._apply_updates(is_last=False)
            self._monitor_weights()

    def _wrap_closure(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """An optimizer such as L-BFGS moves the weights between calls of its closure."""

        def run_closure(*args: Any, **kwargs: Any) -> Any:
            self._enter_closure()
            loss = closure(*args, **kwargs)
            self._exit_closure()
            return loss

        return run_closure

    @disable_compiler
    def _enter_closure(self) -> None:
        self._apply_updates(is_last=False)
        self.is_in_closure = True

    @disable_compiler
    def _exit_closure(self) -> None:
        self.is_in_closure = False
        self._select_routes()

    @torch.no_grad()
    def _select_routes(self) -> None:
        run_on_streams(
            self.updates, lambda update: update.select_route(self.optimizer, self.is_sgd)
        )
        if replicas.pending_synchronizers:
            _exchange_samples(self.updates)
        if manual.process_groups:
            _synchronize_manual_replicas(self.updates)
        for update in self.updates:
            update.detach_gradients()
            if not (update.is_stepped or self.is_builtin):
                update.monitor_weight()

    def _monitor_weights(self) -> None:
        if not self.is_builtin:
            with torch.no_grad():
                for update in self.updates:
                    update.monitor_weight()

    @torch.no_grad()
    def _apply_updates(self, is_last: bool) -> None:
        # A fused optimizer learns of an overflow inside its step.
        overflowed = getattr(self.optimizer, "found_inf", None)
        is_skipped = overflowed is not None and bool(overflowed)
        run_on_streams(self.updates, lambda update: update.finish(is_last, is_skipped))

    def _register_capture(self) -> None:
        keep_alive(self.optimizer)
        for update in self.updates:
            for layer in update.get_layers():
                keep_alive(layer)
                register_graph_step(layer.analog_module)


def _collect_updates(optimizer: Optimizer, outer_steps: tuple[Step, ...]) -> list[LayerUpdate]:
    """One write for each analog weight that the optimizer holds."""
    updates: dict[int, LayerUpdate] = {}
    has_ties = False
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if not (references := layers_by_parameter.get(id(parameter))):
                continue
            has_ties |= len(references) > 1
            for reference in [*references.values()]:
                if (layer := reference()) is not None:
                    update = updates.get(id(layer)) or _make_update(layer)
                    if update.holds_parameter(parameter):
                        updates.setdefault(id(layer), update).groups.append(group)
    if outer_steps:
        _remove_claimed_layers(updates, outer_steps)
    return merge_tied_updates([*updates.values()]) if has_ties else [*updates.values()]


def _make_update(layer: Any) -> LayerUpdate:
    parameters = layer._parameters
    has_analog_bias = layer._modules["analog_module"].plan.has_bias_column
    if "weight" in parameters and (not has_analog_bias or "bias" in parameters):
        return LayerUpdate(
            layer, parameters["weight"], parameters["bias"] if has_analog_bias else None
        )
    return ComputedWeightUpdate(layer)


def _remove_claimed_layers(updates: dict[int, LayerUpdate], outer_steps: tuple[Step, ...]) -> None:
    """The step of a base class or of a wrapped optimizer is a part of the step that calls it."""
    for step in outer_steps:
        for update in () if step.is_in_closure else step.updates:
            for layer in update.get_layers():
                updates.pop(id(layer), None)


def _exchange_samples(updates: list[LayerUpdate]) -> None:
    by_model: dict[replicas.ReplicaSynchronizer, list[LayerUpdate]] = {}
    for update in updates:
        if (model := replicas.pending_synchronizers.get(update.crossbar)) is not None:
            by_model.setdefault(model, []).append(update)
        for layer in update.get_layers():
            replicas.pending_synchronizers.pop(layer.analog_module, None)
    for model, model_updates in by_model.items():
        model.synchronize_running_state()
        if device_updates := [
            update for update in model_updates if not update.crossbar.plan.uses_layer_weight
        ]:
            gathered_batches = model.gather_samples(
                [w.crossbar for w in device_updates], [w.batches for w in device_updates]
            )
            for update, batches in zip(device_updates, gathered_batches, strict=True):
                update.batches = batches


def _synchronize_manual_replicas(updates: list[LayerUpdate]) -> None:
    by_group: dict[Any, list[LayerUpdate]] = {}
    for update in updates:
        if (process_group := manual.process_groups.pop(update.crossbar, None)) is not None:
            by_group.setdefault(process_group, []).append(update)
            update.keeps_gradient_type = True
    for process_group, group_updates in by_group.items():
        manual.synchronize_sample_counts(
            [update.crossbar for update in group_updates], process_group
        )
