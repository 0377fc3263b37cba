"""Makes every `torch.optim` optimizer write crossbars through their physics.

A global pre-hook wraps the `step` function of each optimizer class, inside the wrapper by which
PyTorch runs step hooks. So all pre-hooks run before the crossbars' part of a step, all post-hooks
run after it, and an exception in the step can be handled.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ohmtorch._torch_private import disable_compiler, find_step_cells
from ohmtorch.crossbar.computed_weights import TIE_ATTRIBUTE
from ohmtorch.crossbar.reparametrization import find_source_parameters
from ohmtorch.distributed.registry import (
    find_layers,
    layers_by_parameter,
    register_layer,
    unregister_layer,
)
from ohmtorch.errors import ModuleError
from ohmtorch.optim.graph_lifetime import track_graph_captures
from ohmtorch.optim.step import Step
from ohmtorch.optim.ties import check_new_tie

#: By optimizer class: its `step` attribute when the class was last searched for step functions.
_searched_steps: "weakref.WeakKeyDictionary[type, weakref.ref[Any]]" = weakref.WeakKeyDictionary()
_intercepting_steps: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()
_interception_lock = threading.Lock()


def track_parameters(layer: Any, weight: Tensor, analog_bias: Tensor | None = None) -> None:
    """Route all optimizer steps on these tensors, or on their sources, through the crossbar."""
    for tensor in (weight,) if analog_bias is None else (weight, analog_bias):
        if id(layer) in layers_by_parameter.get(id(tensor), ()):
            continue
        is_parameter = isinstance(tensor, nn.Parameter)
        for parameter in [tensor] if is_parameter else find_source_parameters(layer):
            if id(layer) not in layers_by_parameter.get(id(parameter), ()):
                check_new_tie(layer, parameter)
                register_layer(layer, parameter)
                _install()


def untrack_parameters(layer: Any) -> None:
    """The layer is about to become digital."""
    unregister_layer(layer)
    vars(layer).pop(TIE_ATTRIBUTE, None)


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_intercept_optimizer_class)
    track_graph_captures()


@disable_compiler
def _intercept_optimizer_class(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    optimizer_class = type(optimizer)
    searched_step = _searched_steps.get(optimizer_class)
    if searched_step is not None and searched_step() is optimizer_class.step:
        return
    with _interception_lock:
        cells = [*find_step_cells(optimizer_class)]
        for cell in cells:
            if cell.cell_contents not in _intercepting_steps:
                cell.cell_contents = _intercept_step(cell.cell_contents)
    if cells or searched_step is not None:
        _searched_steps[optimizer_class] = weakref.ref(optimizer_class.step)
    elif find_layers(p for group in optimizer.param_groups for p in group["params"]):
        raise ModuleError(
            f"{optimizer_class.__name__}.step was replaced by an object that hides the original "
            "function, so it cannot update crossbars; wrap it with functools.wraps"
        )


def _intercept_step(step_function: Callable[..., Any]) -> Callable[..., Any]:
    original_function = inspect.unwrap(step_function)
    is_sgd = original_function is inspect.unwrap(SGD.step)
    is_builtin = getattr(original_function, "__module__", "").startswith("torch.optim.")

    def run_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        step = Step(optimizer, is_sgd, is_builtin)
        try:
            args, kwargs = step.start(args, kwargs)
            result = step_function(optimizer, *args, **kwargs)
            if step.updates or step.outer_steps:
                step.finish()
        except BaseException:
            step.abort()
            raise
        return result

    # The compiler skips this frame, and still compiles the optimizer's own function.
    intercepting_step = disable_compiler(run_step, recursive=False)
    _intercepting_steps.add(intercepting_step)
    return intercepting_step
