"""Keeps a converted model from using a layer's `weight` without its crossbar.

Conversion wraps the `forward` of each module whose code could do so. The first call with each
signature (see `_get_call_signature`) is audited: it runs under a `WeightTracker`. A module in which
a product was routed to a crossbar is tracked at every later call. All other modules are unwrapped,
except the outermost one, which has to detect new signatures.
"""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ohmtorch._torch_private import disable_compiler, no_torch_function_modes
from ohmtorch.errors import ModuleError
from ohmtorch.nn.exact_products import Arguments, Keywords
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase, has_crossbar
from ohmtorch.nn.weight_tracking import WeightTracker


@dataclass
class _AuditState:
    """The audit state of one module."""

    #: The instance attribute `forward` that the wrapper replaced, if there was one.
    inner_forward: Callable[..., Any] | None
    #: The child layers that the code of `forward` names, if it also names `weight`. These are
    #: tracked if the first call is compiled.
    suspected_layers: tuple[str, ...]
    #: The layers, by name, that products of this module are routed to.
    routed_layers: tuple[str, ...] = ()
    audited_signatures: set[Hashable] = field(default_factory=set)


class _ThreadState(threading.local):
    tracker: WeightTracker | None = None
    is_auditing = False


_thread_state = _ThreadState()


class _AuditedForward(functools.partial[Any]):
    """The instance attribute `forward` of an audited module, with the wrapped signature."""

    @staticmethod
    def wrap_forward(module: nn.Module, audit_state: _AuditState) -> "_AuditedForward":
        return _AuditedForward(
            _copy_forward_function(type(module).__qualname__), module, audit_state
        )

    @property
    def __wrapped__(self) -> Any:
        return _get_inner_forward(*self.args)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return _AuditedForward.wrap_forward, self.args


@functools.cache
def _copy_forward_function(class_name: str) -> Callable[..., Any]:
    """Copy `_run_forward` for one class: `torch.compile` limits recompiles per code object."""
    code = _run_forward.__code__.replace(co_name=f"run_{class_name}_forward")
    return types.FunctionType(code, globals())


def _get_inner_forward(module: nn.Module, audit_state: _AuditState) -> Callable[..., Any]:
    return audit_state.inner_forward or types.MethodType(type(module).forward, module)


def _run_forward(module: nn.Module, audit_state: _AuditState, /, *args: Any, **kwargs: Any) -> Any:
    """Call the wrapped `forward`, under a `WeightTracker` if the call needs one."""
    if torch.compiler.is_compiling():
        names = audit_state.routed_layers or audit_state.suspected_layers
        layers: list[Any] = [module.get_submodule(name) for name in names]
        if audit_state.inner_forward is None:
            return _run_traced(module, layers, type(module).forward, (module, *args), kwargs)
        return _run_traced(module, layers, audit_state.inner_forward, args, kwargs)
    signature = _get_call_signature(module, args, kwargs)
    is_audited = signature in audit_state.audited_signatures
    if _thread_state.is_auditing or audit_state.routed_layers or not is_audited:
        # `torch.compile` may have fallen back to eager mode here. It must not compile the callees.
        run_audit = disable_compiler(_run_audit) if "torch._dynamo" in sys.modules else _run_audit
        return run_audit(module, audit_state, signature, args, kwargs)
    return _get_inner_forward(module, audit_state)(*args, **kwargs)


def _get_call_signature(module: nn.Module, args: Arguments, kwargs: Keywords) -> Hashable:
    """Return what commonly selects a branch of `forward`: the mode, and the optional arguments."""
    flags = [value if isinstance(value, bool) else value is None for value in args]
    names = [name for name, value in kwargs.items() if value is not None and value is not False]
    return module.training, torch.is_grad_enabled(), *flags, *names


def _run_audit(
    module: nn.Module,
    audit_state: _AuditState,
    signature: Hashable,
    args: Arguments,
    kwargs: Keywords,
) -> Any:
    """Call the wrapped `forward` under a `WeightTracker`, and record the routed layers."""
    is_first_call = (
        signature not in audit_state.audited_signatures and not _thread_state.is_auditing
    )
    initial_call_count = _get_call_count(module) if has_crossbar(module) else None
    with (
        _audit_inner_modules(module) if is_first_call else contextlib.nullcontext(),
        _track_weights(module) as tracker,
    ):
        first_index = len(tracker.routed_layers)
        output = _get_inner_forward(module, audit_state)(*args, **kwargs)
        _claim_routed_layers(module, audit_state, tracker.routed_layers, first_index)
    if initial_call_count is not None and initial_call_count == _get_call_count(module):
        raise ModuleError(
            f"the forward attribute of this {type(module).__name__} never reads its crossbar; "
            "remove it before conversion, or name the layer in exclude_modules"
        )
    if is_first_call:
        audit_state.audited_signatures.add(signature)
    return output


def _claim_routed_layers(
    module: nn.Module, audit_state: _AuditState, routed_layers: list[AnalogLayer], first_index: int
) -> None:
    """Move the entries of `routed_layers[first_index:]` that `module` contains into its state.

    The innermost module that contains a layer thus does the routing in later calls. The other
    entries remain for the callers of `module`.
    """
    if recent_layers := routed_layers[first_index:]:
        names = {layer: name for name, layer in AnalogLayerBase.named_analog_layers(module)}
        claimed_names = [names[layer] for layer in recent_layers if layer in names]
        audit_state.routed_layers = tuple(
            dict.fromkeys([*audit_state.routed_layers, *claimed_names])
        )
        routed_layers[first_index:] = [layer for layer in recent_layers if layer not in names]


@contextlib.contextmanager
def _audit_inner_modules(module: nn.Module) -> Iterator[None]:
    """Wrap the inner modules during the block, to learn which of them make routed products."""
    wrap_audited_modules(module)
    _thread_state.is_auditing = True
    try:
        yield
    finally:
        _thread_state.is_auditing = False
    for submodule in module.modules():
        audit_state = _get_audit_state(submodule)
        if submodule is not module and audit_state is not None and not audit_state.routed_layers:
            unwrap_module(submodule)


@contextlib.contextmanager
def _track_weights(module: nn.Module) -> Iterator[WeightTracker]:
    """Track the module's layers. The outermost block raises if a weight was used digitally."""
    layers = dict(AnalogLayerBase.named_analog_layers(module))
    if (tracker := _thread_state.tracker) is not None:
        for layer in layers.values():
            tracker.track_layer(layer)
        yield tracker
        return
    initial_call_counts = {layer: _get_call_count(layer) for layer in layers.values()}
    tracker = WeightTracker(module, layers.values())
    try:
        _thread_state.tracker = tracker
        with tracker:
            yield tracker
    finally:
        _thread_state.tracker = None
    names = {layer: name for name, layer in layers.items()}
    function_names = {}
    for use in reversed(tracker.digital_uses):  # the first use of each layer is reported
        is_uncalled = _get_call_count(use.layer) == initial_call_counts.get(use.layer)
        if use.is_product or is_uncalled:
            layer_name = names.get(use.layer) or type(use.layer).__name__
            function_names[layer_name] = use.function_name
    if function_names:
        raise _make_bypass_error(function_names)


def _run_traced(
    module: nn.Module,
    layers: list[AnalogLayer],
    forward: Callable[..., Any],
    args: Arguments,
    kwargs: Keywords,
) -> Any:
    """Call `forward` with tracking inside `torch.compile`. Only digital products raise there."""
    if not layers:
        return forward(*args, **kwargs)
    tracker = WeightTracker(module, layers)
    with tracker:
        output = forward(*args, **kwargs)
    for use in tracker.digital_uses:
        if use.is_product:
            raise _make_bypass_error({type(use.layer).__name__: use.function_name})
    return output


def _make_bypass_error(function_names: Mapping[str, str]) -> ModuleError:
    """`function_names` maps each layer's name to the function that used its weight."""
    uses = ", ".join(f"{name} (in {function})" for name, function in function_names.items())
    return ModuleError(
        f"the model computes digitally with the weight of {uses}, in a form that cannot be routed "
        "to the crossbar; call the layer instead, or name it in exclude_modules"
    )


def _get_call_count(layer: Any) -> int:
    return layer.analog_module.host_state.call_count


def _get_audit_state(module: nn.Module) -> _AuditState | None:
    forward = vars(module).get("forward")
    return forward.args[1] if isinstance(forward, _AuditedForward) else None


def wrap_audited_modules(model: nn.Module) -> None:
    """Wrap each module that holds analog layers and runs code that may use their weights."""
    for module in model.modules():
        if _get_audit_state(module) is None and _needs_audit(module):
            audit_state = _AuditState(
                inner_forward=vars(module).get("forward"),
                suspected_layers=_find_suspected_layers(module),
            )
            vars(module)["forward"] = _AuditedForward.wrap_forward(module, audit_state)


def unwrap_module(module: nn.Module) -> None:
    """Remove the wrapper, unless another library has since wrapped it in turn."""
    if (audit_state := _get_audit_state(module)) is None:
        return
    if audit_state.inner_forward is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = audit_state.inner_forward


def _needs_audit(module: nn.Module) -> bool:
    if has_crossbar(module):
        return "forward" in vars(module)
    if type(module).forward is nn.Module.forward or not any(map(has_crossbar, module.modules())):
        return False
    return not all(map(_has_standard_forward, module.modules()))


def _has_standard_forward(module: nn.Module) -> bool:
    """Return whether the module is known to use its children only by calling them."""
    forward = type(module).forward
    if "forward" in vars(module):
        return False
    if forward is nn.Sequential.forward or isinstance(module, CustomForwardMixin):
        return True
    defining_module = getattr(forward, "__module__", "")
    is_torch_leaf = defining_module.startswith("torch.nn.") and not module._modules
    return is_torch_leaf or defining_module.startswith("ohmtorch.")


def _find_suspected_layers(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the layers whose `weight` the code of `forward` appears to access."""
    if has_crossbar(module):
        return ("",)
    forward = inspect.unwrap(type(module).forward)
    names = getattr(getattr(forward, "__code__", None), "co_names", ())
    if "weight" not in names:
        return ()
    return tuple(
        name for name, child in module.named_children() if has_crossbar(child) and name in names
    )


class CustomForwardMixin:
    """Tracks the weight of a layer whose digital class overrides the forward pass."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if torch.compiler.is_compiling():
            return _run_traced(self, [self], forward, args, kwargs)
        with _track_weights(self) as tracker:
            first_index = len(tracker.routed_layers)
            output = forward(*args, **kwargs)
            # This method always tracks, so no caller has to route for this layer.
            recent_layers = tracker.routed_layers[first_index:]
            tracker.routed_layers[first_index:] = [
                layer for layer in recent_layers if layer is not self
            ]
        return output

    def apply_crossbar(self: Any, *args: Any) -> Tensor:
        with no_torch_function_modes():
            return super().apply_crossbar(*args)  # type: ignore[misc]
