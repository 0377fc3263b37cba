"""Writes weights to a crossbar's devices directly, without pulses."""

import torch
from torch import Tensor

from ohmtorch.algorithms.operands import ChangeFlag, MappingScales, WeightTarget
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.mapping_scales import choose_scales, get_omega
from ohmtorch.crossbar.matrices import (
    broadcast_to_cells,
    compute_scaled_weights,
    get_output_scales,
)
from ohmtorch.launch.builder import host_step
from ohmtorch.tracing.operands import Operands, RandomKey


def get_write_operands(crossbar: Crossbar, rng_offset: int) -> Operands:
    """Return the operands of a write whose offset is from `Crossbar.next_rng_offset`."""
    operands = crossbar.get_operands()
    return operands.extend(RandomKey(rng_offset, operands["write_key"]))


def write_weights(crossbar: Crossbar, weights: Tensor, omega: float | None = None) -> None:
    """Store weights in the layer's units, within the devices' bounds.

    A positive `omega`, by default the crossbar's, first chooses the mapping scales anew.
    """
    crossbar.clear_programmed_state()
    target = weights.detach().to(crossbar.analog_weight).contiguous()
    choose_scales(crossbar, target, get_omega(crossbar, omega))
    set_devices(crossbar, target, crossbar.host_state.write_count)


def write_stored_weights(crossbar: Crossbar, weights: Tensor) -> None:
    """Store these values as they are, whatever the mapping scales."""
    crossbar.clear_programmed_state()
    target = WeightTarget(weights.to(crossbar.analog_weight).contiguous())
    operands = get_write_operands(crossbar, crossbar.next_rng_offset())
    crossbar.plan.algorithm.set_weights(operands.extend(MappingScales(None), target))
    if crossbar.clip_bounds is not None:
        choose_scales(crossbar, compute_scaled_weights(crossbar), omega=0.0)


def write_with_new_scales(crossbar: Crossbar, weights: Tensor, omega: float | None = None) -> None:
    """As `write_weights`, but if `omega` is 0 the mapping scales return to 1."""
    crossbar.mapping_scales.fill_(1)
    write_weights(crossbar, weights, omega)


@torch.no_grad()
def remap_weights(crossbar: Crossbar, omega: float) -> None:
    """Store the same weights, output scales included, under scales chosen for `omega`."""
    weights = compute_scaled_weights(crossbar).clone()
    output_scales = get_output_scales(crossbar)
    if output_scales is not None and crossbar.out_scaling_alpha is not None:
        weights *= broadcast_to_cells(crossbar, output_scales)
        if crossbar.clip_bounds is not None:
            crossbar.clip_bounds.mul_(output_scales.abs())
        crossbar.out_scaling_alpha.fill_(1)
    write_with_new_scales(crossbar, weights, omega)


def set_devices(
    crossbar: Crossbar,
    target: Tensor,
    rng_offset: int,
    changed: Tensor | None = None,
    target_copy: Tensor | None = None,
) -> None:
    """Launch the algorithm's `set_weights`; see `WeightTarget` and `ChangeFlag`."""
    algorithm = crossbar.plan.algorithm
    operands = crossbar.get_operands()
    if algorithm.draws_when_set:
        _advance_write_key(operands["write_key"], changed)
        operands = get_write_operands(crossbar, rng_offset)
    algorithm.set_weights(operands.extend(ChangeFlag(changed), WeightTarget(target, target_copy)))


@host_step
def _advance_write_key(write_key: Tensor, changed: Tensor | None) -> None:
    """The host cannot count a write of which only the GPU knows."""
    write_key.add_(1 if changed is None else changed)
