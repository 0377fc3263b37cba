"""Reads and writes a `weight` or `bias` that pruning or a parametrisation computes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ohmtorch._torch_private import (
    SpectralNormParametrization,
    WeightNormParametrization,
    find_reparametrization_hook,
)
from ohmtorch.errors import ModuleError
from ohmtorch.tracing.random import is_capturing


def get_analog_tensor_names(layer: Any) -> tuple[str, ...]:
    """Return the names of the layer's tensors that its crossbar stores."""
    return ("weight", "bias") if layer.analog_module.plan.has_bias_column else ("weight",)


def find_source_parameters(layer: Any) -> list[nn.Parameter]:
    """Return the parameters that the weight and an analog bias are, or are computed from."""
    names = get_analog_tensor_names(layer)
    sources = [source for name in names for source in _find_sources(layer, name)]
    # `functional_call` substitutes plain tensors.
    return [source for source in sources if isinstance(source, nn.Parameter)]


def _find_sources(layer: Any, name: str) -> list[nn.Parameter]:
    if parametrize.is_parametrized(layer, name):
        return list(layer.parametrizations[name].parameters())
    parameters = dict(layer.named_parameters(recurse=False))
    if name in parameters:
        return [parameters[name]]
    return [parameter for key, parameter in parameters.items() if key.startswith(f"{name}_")]


def compute_tensor(layer: Any, name: str) -> Tensor:
    """Return a copy of the tensor `name` in evaluation mode, without power iteration or dropout."""
    if parametrize.is_parametrized(layer, name):
        chain = layer.parametrizations[name]
        training_flags = {module: module.training for module in chain.modules()}
        try:
            chain.eval()
            return chain().clone()
        finally:
            for module, is_training in training_flags.items():
                module.training = is_training
    hook = find_reparametrization_hook(layer, name)
    if isinstance(hook, prune.BasePruningMethod):
        return hook.apply_mask(layer)
    if isinstance(hook, WeightNorm):
        return hook.compute_weight(layer)
    if isinstance(hook, SpectralNorm):
        return hook.compute_weight(layer, do_power_iteration=False)
    value = getattr(layer, name)
    if isinstance(value, nn.Parameter):
        return value.clone()
    raise _make_write_error(layer, name, "the model's own code")


def check_writable(layer: Any, name: str) -> None:
    """Raise `ModuleError` for a spectral norm, which undoes any change of the weight's scale."""
    chain = layer.parametrizations[name] if parametrize.is_parametrized(layer, name) else ()
    has_hook = isinstance(find_reparametrization_hook(layer, name), SpectralNorm)
    if has_hook or any(isinstance(module, SpectralNormParametrization) for module in chain):
        raise _make_write_error(layer, name, "spectral_norm")


def write_tensor(layer: Any, name: str, value: Tensor) -> None:
    """Change the source parameters so that they yield `value`. Pruned elements stay zero."""
    hook = find_reparametrization_hook(layer, name)
    if isinstance(hook, prune.BasePruningMethod):
        original = getattr(layer, f"{name}_orig")
        mask = getattr(layer, f"{name}_mask")
        original.copy_((value / mask).where(mask != 0, original))
    elif isinstance(hook, WeightNorm):
        magnitude = getattr(layer, f"{name}_g")
        direction = getattr(layer, f"{name}_v")
        _write_weight_norm(magnitude, direction, hook.dim, value)
    elif not parametrize.is_parametrized(layer, name):
        getattr(layer, name).copy_(value)
    else:
        chain = layer.parametrizations[name]
        if len(chain) == 1 and type(chain[0]) is WeightNormParametrization:
            _write_weight_norm(chain.original0, chain.original1, chain[0].dim, value)
        else:
            _write_parametrization(layer, name, value)


def update_cached_tensor(layer: Any, name: str, value: Tensor) -> None:
    """Replace the attribute that a forward pre-hook sets, which is stale until the next call."""
    if find_reparametrization_hook(layer, name) is not None:
        setattr(layer, name, value)


def _write_weight_norm(magnitude: Tensor, direction: Tensor, dim: int, value: Tensor) -> None:
    """Preserve the norm of `direction` and the sign of `magnitude`, which affect later steps."""
    new_magnitude = torch.norm_except_dim(value, 2, dim).copysign(magnitude)
    new_direction = value * (torch.norm_except_dim(direction, 2, dim) / new_magnitude)
    direction.copy_(new_direction.where(new_magnitude != 0, direction))
    magnitude.copy_(new_magnitude)


def _write_parametrization(layer: Any, name: str, value: Tensor) -> None:
    """Invert the parametrisations, and verify the result. A missing inverse is the identity."""
    chain = layer.parametrizations[name]
    description = ", ".join(type(module).__name__ for module in chain)
    old_value = compute_tensor(layer, name)
    can_compare = not is_capturing(value.device)
    if can_compare and value.allclose(old_value, rtol=0, atol=0, equal_nan=True):
        return
    saved_state = [(tensor, tensor.clone()) for tensor in (*chain.parameters(), *chain.buffers())]
    originals = list(chain.parameters(recurse=False))
    if all(hasattr(module, "right_inverse") for module in chain):
        inverse: Any = value
        for module in reversed(chain):
            inverse = module.right_inverse(inverse)
        new_originals = [inverse] if isinstance(inverse, Tensor) else inverse
        for original, new_original in zip(originals, new_originals, strict=True):
            original.copy_(new_original)
    elif [original.shape for original in originals] == [value.shape]:
        originals[0].copy_(value.where(value != old_value, originals[0]))
    else:
        raise _make_write_error(layer, name, description)
    if can_compare and not _is_close(compute_tensor(layer, name), value):
        for tensor, saved_tensor in saved_state:
            tensor.copy_(saved_tensor)
        raise _make_write_error(layer, name, description)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether both are equal up to 8 rounding errors of the largest element."""
    tolerance = 8 * torch.finfo(expected.dtype).eps * float(expected.nan_to_num().abs().max())
    return actual.allclose(expected, rtol=0, atol=tolerance, equal_nan=True)


def _make_write_error(layer: Any, name: str, source: str) -> ModuleError:
    return ModuleError(
        f"the {name} of {type(layer).__name__} is computed by {source}, which cannot represent the "
        "result of rpu_config's clip, lifetime or diffusion; turn those off for this layer, or "
        f"make {name} a Parameter"
    )
