"""Layers whose `weight` is pruned, parametrised, tied or substituted by `functional_call`."""

from typing import Any

from torch import Tensor, nn

from ohmtorch._torch_private import find_reparametrization_hook
from ohmtorch.crossbar.reparametrization import compute_tensor
from ohmtorch.errors import ModuleError

#: A layer has this attribute if it shared its weight with another module at conversion.
TIE_ATTRIBUTE = "_has_tied_weight"


def has_computed_weight(layer: nn.Module) -> bool:
    """Return whether pruning or a parametrisation computes `weight` from other tensors."""
    return "weight" not in layer._parameters


def has_exclusive_weight(layer: nn.Module) -> bool:
    """Return whether `weight` is a parameter that no other module shared at conversion."""
    return not (has_computed_weight(layer) or TIE_ATTRIBUTE in vars(layer))


def materialize_computed_parameters(layer: nn.Module) -> None:
    """Remove pruning and parametrisations, and register their results as plain parameters."""
    parametrizations: Any = layer._modules.get("parametrizations")
    if parametrizations:
        # `remove_parametrizations` would edit the class, which deep copies of the layer share.
        values = {name: compute_tensor(layer, name) for name in parametrizations}
        requires_grad = any(source.requires_grad for source in parametrizations.parameters())
        del layer._modules["parametrizations"]
        layer.__class__ = type(layer).__bases__[0]
        for name, value in values.items():
            layer._parameters[name] = nn.Parameter(value, requires_grad)
    for name in "weight", "bias":
        hook = find_reparametrization_hook(layer, name)
        if hook is not None:
            hook.remove(layer)
            hooks = layer._forward_pre_hooks
            hook_id = next(key for key, other in hooks.items() if other is hook)
            del hooks[hook_id]


def refresh_computed_parameters(layer: nn.Module) -> None:
    """Recompute the tensors that PyTorch's forward pre-hooks would otherwise leave stale."""
    for name in "weight", "bias":
        if find_reparametrization_hook(layer, name) is not None:
            setattr(layer, name, compute_tensor(layer, name))


def check_weight_is_writable(layer: nn.Module, action: str) -> None:
    """Raise `ModuleError` if a write to `weight` would be overwritten at the next call."""
    if has_computed_weight(layer):
        raise ModuleError(
            f"{action} cannot write a weight that pruning or a parametrisation computes; write "
            "the parameters that it is computed from, or call prune.remove or "
            "parametrize.remove_parametrizations first"
        )


def is_substituted(layer: Any, weight: Tensor) -> bool:
    """Return whether `weight` replaces the layer's weight for one call, as in `functional_call`.

    `weight` must be a different object from the one that the crossbar last synchronized with.
    """
    if not has_computed_weight(layer):
        return not layer.analog_module.host_state.shards
    sources = list(layer._parameters.values())
    if parametrizations := layer._modules.get("parametrizations"):
        sources += parametrizations.parameters()
    return not all(source is None or isinstance(source, nn.Parameter) for source in sources)
