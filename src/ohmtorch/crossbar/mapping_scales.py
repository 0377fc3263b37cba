"""Chooses the mapping scales: the factors from a crossbar's stored weights to its layer's."""

import torch
from torch import Tensor

from ohmtorch.algorithms.operands import ChangeFlag
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ownership import INITIAL_CLIP_BOUNDS
from ohmtorch.crossbar.scale_kernels import ClipBounds, ScalingTarget, WeightAbsMax
from ohmtorch.crossbar.scaling import (
    WeightScaling,
    compute_fitting_scales,
    get_configured_scaling,
    is_scaling_unset,
)
from ohmtorch.errors import validate_range
from ohmtorch.hwa.clipping import WeightRemapType
from ohmtorch.launch.builder import host_step


def get_scaling(crossbar: Crossbar) -> WeightScaling:
    """Return the scaling that conversion picked, or else the config's."""
    return crossbar.automatic_scaling or get_configured_scaling(crossbar.plan.config)


def get_omega(crossbar: Crossbar, omega: float | None = None) -> float:
    """Return `omega` after a check, or for None the crossbar's own `weight_scaling_omega`."""
    if omega is None:
        return get_scaling(crossbar).omega
    return validate_range("weight_scaling_omega", omega)


def set_mapping_scales(crossbar: Crossbar, scales: Tensor) -> None:
    """Replace the scales by values that broadcast to (column tiles, rows). Stored weights stay."""
    crossbar.mapping_scales.copy_(scales)
    remaps = crossbar.plan.config.remap.type is not WeightRemapType.NONE
    crossbar.is_scaled = (
        remaps or get_omega(crossbar) > 0 or bool((crossbar.mapping_scales != 1).any())
    )


def fit_into_bounds(crossbar: Crossbar, matrix: Tensor) -> None:
    """Choose scales with which pulsed devices can hold `matrix`, if the config sets no scaling."""
    if crossbar.plan.algorithm.is_pulsed and is_scaling_unset(crossbar.plan.config):
        set_mapping_scales(crossbar, compute_fitting_scales(crossbar.plan, matrix))


def choose_scales(
    crossbar: Crossbar,
    matrix: Tensor,
    omega: float,
    changed: Tensor | None = None,
    moves_bounds: bool = True,
) -> None:
    """Choose the scales under which the largest stored weight is `omega`, if that is positive.

    Args:
        matrix: The weights, in the layer's units.
        changed: As in `ChangeFlag`.
        moves_bounds: Whether untrained clip bounds move to each row's largest weight too.
    """
    has_bounds = moves_bounds and crossbar._parameters["clip_bounds"] is not None
    if omega <= 0 and not has_bounds:
        return
    if omega > 0 and not crossbar.is_scaled:
        crossbar.is_scaled = True
    kernels = crossbar.plan.scale_kernels
    row_abs_max = kernels.compute_row_abs_max(matrix)
    bounds = _get_float_bounds(crossbar) if has_bounds else None
    is_per_tile = omega > 0 and not get_scaling(crossbar).is_per_output
    tile_abs_max = kernels.compute_tile_abs_max(row_abs_max) if is_per_tile else None
    operands = crossbar.get_operands().extend(
        ChangeFlag(changed),
        WeightAbsMax(row_abs_max, tile_abs_max),
        ClipBounds(bounds),
        ScalingTarget(omega if omega > 0 else None),
    )
    kernels.update_scales(operands, backend_tensor=matrix)
    if bounds is not None:
        _store_bounds(crossbar, bounds)


@host_step
def _get_float_bounds(crossbar: Crossbar) -> Tensor:
    return crossbar.get_parameter("clip_bounds").data.float()


@host_step
def _store_bounds(crossbar: Crossbar, float_bounds: Tensor) -> None:
    """The kernel has written float32 bounds in place."""
    bounds = crossbar.get_parameter("clip_bounds")
    if bounds.dtype != torch.float32:
        bounds.data.copy_(float_bounds)
        initial_bounds = crossbar._buffers[INITIAL_CLIP_BOUNDS]
        initial_bounds.copy_(initial_bounds.to(bounds.dtype))
