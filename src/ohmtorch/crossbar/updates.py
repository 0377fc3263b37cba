"""Changes a crossbar's weights through its algorithm, and constrains them after a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.algorithms.operands import LearningRate, RescaleFactors, WeightMirror
from ohmtorch.algorithms.samples import Rate, Samples, merge_batches
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import broadcast_to_cells, get_output_scales, to_stored_units
from ohmtorch.crossbar.weight_writes import get_write_operands
from ohmtorch.errors import validate_range
from ohmtorch.hwa.clipping import WeightRemapType
from ohmtorch.launch.builder import host_step
from ohmtorch.launch.placeholders import get_value
from ohmtorch.layout.vectors import Geometry, Vectors
from ohmtorch.tracing.operands import Operands


class _UpdateShape(NamedTuple):
    geometry: Geometry
    sample_count: int
    #: The number of samples in the whole step.
    batch_size: int
    #: The keys of `Samples.scales`.
    scale_names: tuple[str, ...]


def apply_samples(
    crossbar: Crossbar, batches: Sequence[Samples], rate: Rate, mirror: Tensor | None = None
) -> None:
    """Carry out the in-memory update, sample by sample.

    Args:
        batches: The inputs and output gradients of one step.
        rate: The learning rate.
        mirror: The result of `get_weight_mirror`.
    """
    if _is_zero(rate):
        return
    batch_size = sum([samples.x.vector_count for samples in batches])
    effective_weight = crossbar._buffers[EFFECTIVE_WEIGHT]
    rate = _convert_rate(rate, effective_weight)
    for samples in merge_batches(batches) if len(batches) > 1 else batches:
        x, d, geometry, scales = samples.to(effective_weight.dtype)
        if x.vector_count:
            crossbar.clear_programmed_state()
            shape = _UpdateShape(geometry, x.vector_count, batch_size, (*scales,))
            rng_offset = crossbar.next_rng_offset()
            crossbar.launch(
                _update, shape, x.data, d.data, rate, rng_offset, mirror, *scales.values()
            )


def _update(
    shape: _UpdateShape,
    crossbar: Crossbar,
    x: Tensor,
    d: Tensor,
    rate: Rate,
    rng_offset: int,
    mirror: Tensor | None,
    *scale_values: Tensor,
) -> None:
    geometry = shape.geometry
    scales = dict(zip(shape.scale_names, scale_values, strict=True))
    inputs = Vectors(x, geometry.inputs, shape.sample_count)
    errors = Vectors(d, geometry.outputs, shape.sample_count)
    operands = _get_update_operands(crossbar, rate, rng_offset)
    operands = operands.extend_buffers(scales).extend(WeightMirror(mirror))
    algorithm = crossbar.plan.algorithm
    algorithm.update(operands, Samples(inputs, errors, geometry, scales), shape.batch_size)
    algorithm.update_effective_weights(operands)


def apply_digital_step(crossbar: Crossbar, change: Tensor, sample_count: int, rate: Rate) -> None:
    """Write a `change` of the layer's matrix that an optimizer has computed from some samples."""
    crossbar.clear_programmed_state()
    rate = _convert_rate(rate, change)
    crossbar.launch(_write_step, sample_count, change, rate, crossbar.next_rng_offset())


def _write_step(
    sample_count: int, crossbar: Crossbar, change: Tensor, rate: Rate, rng_offset: int
) -> None:
    operands = _get_update_operands(crossbar, rate, rng_offset)
    algorithm = crossbar.plan.algorithm
    algorithm.write_step(operands, _convert_change(crossbar, change), sample_count)
    algorithm.update_effective_weights(operands)


@host_step
def _convert_change(crossbar: Crossbar, change: Tensor) -> Tensor:
    change = change.to(crossbar.analog_weight.dtype)
    if crossbar.is_scaled:
        change = change / broadcast_to_cells(crossbar, crossbar.mapping_scales)
    return change.contiguous()


def _get_update_operands(crossbar: Crossbar, rate: Rate, rng_offset: int) -> Operands:
    compensates = crossbar.plan.config.mapping.weight_scaling_lr_compensation
    mean_scale = _compute_mean_scales(crossbar) if compensates and crossbar.is_scaled else None
    if isinstance(get_value(rate), Tensor):
        learning_rate = LearningRate(rate_tensor=rate, mean_scale=mean_scale)  # type: ignore[arg-type]
    else:
        learning_rate = LearningRate(rate=rate, mean_scale=mean_scale)  # type: ignore[arg-type]
    return get_write_operands(crossbar, rng_offset).extend(learning_rate)


@host_step
def _compute_mean_scales(crossbar: Crossbar) -> Tensor:
    rows = crossbar.plan.tiling.rows
    scales = crossbar.mapping_scales
    row_counts = rows.get_edges(scales.device).diff()[:, None]
    return (rows.sum(scales.T, 0) / row_counts).contiguous()


def _convert_rate(rate: Rate, operand: Tensor) -> Rate:
    """Return a float, or one float32 element on the device of `operand`."""
    if isinstance(rate, Tensor):
        return rate.detach().to(operand.device, torch.float32).reshape(1)
    return float(rate)


def _is_zero(rate: Rate) -> bool:
    """A rate on a GPU counts as positive, because reading it would synchronize."""
    if isinstance(rate, Tensor) and not rate.is_cpu:
        return False
    return validate_range("the learning rate", float(rate)) == 0


def constrain_weights(
    crossbar: Crossbar, matrix: Tensor | None = None, folds_output_scales: bool = True
) -> None:
    """Clip and remap the stored weights.

    Args:
        matrix: For a `LayerStorage`, the working matrix, which is changed in their place.
        folds_output_scales: Whether a remap multiplies the learned output scales into the
            weights. That would change other modules that share the weight.
    """
    crossbar.clear_programmed_state()
    if not crossbar.is_scaled and crossbar.plan.config.remap.type is not WeightRemapType.NONE:
        crossbar.is_scaled = True
    crossbar.launch(_constrain, folds_output_scales, matrix, crossbar.next_rng_offset())


def _constrain(
    folds_output_scales: bool, crossbar: Crossbar, matrix: Tensor | None, rng_offset: int
) -> None:
    kernels = crossbar.plan.scale_kernels
    operands = get_write_operands(crossbar, rng_offset)
    is_stored = matrix is None
    if matrix is None:
        matrix = _get_persistent_weights(crossbar)
        row_abs_max = kernels.compute_row_abs_max(matrix)
    else:
        operands = operands.extend_buffers({EFFECTIVE_WEIGHT: matrix})
        row_abs_max = kernels.compute_row_abs_max(matrix, operands["mapping_scales"])
    factors = _update_scales(crossbar, matrix, row_abs_max, is_stored, folds_output_scales)
    crossbar.plan.algorithm.rescale(operands.extend(factors))


@host_step
def _get_persistent_weights(crossbar: Crossbar) -> Tensor:
    return crossbar.plan.algorithm.get_persistent_weights(crossbar.get_operands()).contiguous()


@host_step
def _update_scales(
    crossbar: Crossbar,
    matrix: Tensor,
    row_abs_max: Tensor,
    is_stored: bool,
    folds_output_scales: bool,
) -> RescaleFactors:
    """Remap the scales, and return the limits and factors that the weights then need.

    Args:
        row_abs_max: In stored units.
        is_stored: Whether `matrix`, and so the result, is in stored units or in the layer's.
    """
    config = crossbar.plan.config
    tiling = crossbar.plan.tiling
    scales = crossbar._buffers["mapping_scales"]
    row_abs_max = row_abs_max[0]
    if config.clip.needs_weights and not is_stored:
        matrix = to_stored_units(crossbar, matrix)
    stored_limits = config.clip.compute_limits(matrix, row_abs_max, scales, tiling)
    limits = (stored_limits if is_stored else stored_limits * scales).contiguous()
    factors = torch.ones_like(scales)
    if config.remap.type is WeightRemapType.NONE:
        return RescaleFactors(limits, factors)
    output_scales = get_output_scales(crossbar) if folds_output_scales else None
    if output_scales is not None:
        factors.copy_(output_scales)
        crossbar.get_parameter("out_scaling_alpha").fill_(1)
    old_scales = scales * factors
    clipped_abs_max = row_abs_max.minimum(stored_limits)
    scales.copy_(config.remap.compute_scales(clipped_abs_max, old_scales.abs(), tiling))
    if crossbar.clip_bounds is not None:
        crossbar.clip_bounds.mul_(factors.abs())
    return RescaleFactors(limits, old_scales / scales if is_stored else factors)
