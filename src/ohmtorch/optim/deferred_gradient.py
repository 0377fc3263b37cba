"""Sampled gradients under `torch.compile`.

A compiled backward pass can return only plain tensors. So it returns zeros and stashes the samples,
and a hook on the parameter replaces the zeros by the sampled gradient.
"""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from ohmtorch._torch_private import disable_compiler, queue_backward_callback, register_first_hook
from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.plan import Plan
from ohmtorch.optim.sampled_gradient import make_bias_gradient, make_weight_gradient

#: Takes a parameter, and returns one term of its gradient.
type _GradientFactory = Callable[[Tensor], Tensor]

#: Maps each parameter to the list of its gradient factories in the present backward pass.
_pending_factories = WeakIdKeyDictionary()


def register_stash_hook(weight: Tensor) -> None:
    """Register the hook that builds the gradient of `weight` from stashed samples, once."""
    if weight.is_leaf and weight not in _pending_factories:
        hook = functools.partial(_collect_gradient, weakref.ref(weight))
        # It runs first, so that the user's hooks receive the complete gradient.
        register_first_hook(weight, unserializable_hook(hook))
    _pending_factories.setdefault(weight, [])


def stash_samples(crossbar: Crossbar, plan: Plan, weight: Tensor, samples: list[Samples]) -> Tensor:
    """Stash `samples` for the hook on `weight`, and return zeros.

    A computed weight is not a leaf and has no hook, so its dense gradient is returned instead.
    """
    if not weight.is_leaf:
        return make_weight_gradient(crossbar, plan, weight, samples).dense()
    return _defer_gradient(weight, lambda leaf: make_weight_gradient(crossbar, plan, leaf, samples))


def stash_bias_gradient(
    crossbar: Crossbar, plan: Plan, bias: Tensor, gradient: Tensor, samples: list[Samples]
) -> Tensor:
    """As `stash_samples`, for an analog `bias` and its dense `gradient`."""
    if not bias.is_leaf:
        return gradient
    register_stash_hook(bias)
    return _defer_gradient(
        bias, lambda leaf: make_bias_gradient(crossbar, plan, leaf, gradient, samples)
    )


def _defer_gradient(leaf: Tensor, make_gradient: _GradientFactory) -> Tensor:
    factories = _pending_factories[leaf]
    factories.append(make_gradient)
    # The hook does not run if the backward pass was not asked for the gradient of `leaf`.
    queue_backward_callback(factories.clear)
    return torch.zeros_like(leaf)


@disable_compiler
def _collect_gradient(parameter_reference: weakref.ref[Tensor], other_terms: Tensor) -> Tensor:
    """Return the stashed terms plus `other_terms`, the gradient of the parameter's other uses."""
    parameter = parameter_reference()
    factories = _pending_factories[parameter]
    if not factories:
        return other_terms
    first_term, *later_terms = (make_gradient(parameter) for make_gradient in factories)
    total: Tensor = sum(later_terms, first_term)
    factories.clear()
    # Adding a plain tensor discards the samples, so plain zeros are not added.
    is_plain_zero = type(other_terms) is Tensor and not other_terms.any()
    return total if is_plain_zero else total + other_terms
