"""Decides whether a layer's gradients still equal the samples that they were summed from."""

import torch
from torch import Tensor

from ohmtorch.algorithms.samples import Rate, Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.distributed import replicas
from ohmtorch.optim.sampled_gradient import SampledGradient
from ohmtorch.tracing.random import is_capturing


def get_intact_terms(
    crossbar: Crossbar, weight_gradient: Tensor | None, bias_gradient: Tensor | None
) -> list[tuple[Samples, Rate]] | None:
    """The `(samples, factor)` terms whose in-memory update applies both gradients, if any."""
    if not isinstance(weight_gradient, SampledGradient):
        return None
    if (terms := weight_gradient.terms()) is None:
        return None
    state = weight_gradient.gradient_state
    if state.is_reduced and crossbar not in replicas.pending_synchronizers:
        return None  # the other ranks' samples will not be gathered
    if state.crossbar is not crossbar and not _is_transferable(weight_gradient, crossbar):
        return None
    if crossbar.plan.has_bias_column and not _matches_bias(weight_gradient, bias_gradient):
        return None
    return terms


def _is_transferable(gradient: SampledGradient, crossbar: Crossbar) -> bool:
    """Whether the samples of another layer mean the same on this crossbar."""
    source, target = gradient.gradient_state.plan, crossbar.plan
    if (source.weight_layout, source.tiling) != (target.weight_layout, target.tiling):
        return False
    return not any(samples.scales for samples, _ in gradient.gradient_state.terms or ())


def _matches_bias(weight_gradient: SampledGradient, bias_gradient: Tensor | None) -> bool:
    """Whether the gradient of an analog bias has the same samples and factors as the weight's."""
    if not isinstance(bias_gradient, SampledGradient):
        return False
    weight_terms, bias_terms = weight_gradient.gradient_state.terms, bias_gradient.terms()
    if weight_terms is None or bias_terms is None or len(weight_terms) != len(bias_terms):
        return False
    term_pairs = [*zip(weight_terms, bias_terms, strict=True)]
    if any(weight_term[0] is not bias_term[0] for weight_term, bias_term in term_pairs):
        return False
    # Scalings by the same operands give equal factors, which spares a wait for the GPU.
    if _identify_scalings(weight_gradient) == _identify_scalings(bias_gradient):
        return True
    if is_capturing(weight_gradient.device):
        return False
    return all(weight_term[1] == bias_term[1] for weight_term, bias_term in term_pairs)


def _identify_scalings(gradient: SampledGradient) -> list[tuple[int, bool, object]]:
    return [
        (term_count, multiplies, id(operand) if torch.is_tensor(operand) else operand)
        for term_count, multiplies, operand in gradient.gradient_state.scalings
    ]
