"""Conversions between a layer's parameters, its matrix, and the stored weights.

The layer's matrix is `mapping scales * stored weights`, element by element, with an analog bias
as its last column. The learned output scales multiply the result of the product.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.launch.builder import host_step


def get_parameter_matrix(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the parameters as a contiguous matrix, in their own memory where possible."""
    return crossbar.weight_layout.to_matrix(weight, bias if crossbar.plan.has_bias_column else None)


def get_working_matrix(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the same for kernels, in at least float32. It may still require a gradient."""
    if weight.dtype == torch.float32 and is_matrix_layout(crossbar, weight):
        return view_as_matrix(weight)
    return _convert_to_working_matrix(crossbar, weight, bias)


@host_step
def _convert_to_working_matrix(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> Tensor:
    precision = torch.promote_types(weight.dtype, torch.float32)
    return get_parameter_matrix(crossbar, weight, bias).to(precision)


def is_matrix_layout(crossbar: Crossbar, weight: Tensor) -> bool:
    """Return whether the memory of `weight` holds the whole matrix, row by row."""
    plan = crossbar.plan
    return weight.is_contiguous() and not (
        plan.has_bias_column or plan.weight_layout.has_inputs_first
    )


def view_as_matrix(contiguous: Tensor) -> Tensor:
    """For kernels only: a tensor of two dimensions is not detached, which saves a call."""
    if contiguous.dim() == 2:
        return contiguous
    return contiguous.detach().view(contiguous.shape[0], -1)


def write_parameters(
    crossbar: Crossbar, matrix: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    """Copy `matrix` into the parameters, unseen by autograd."""
    if matrix.data_ptr() != weight.data_ptr():
        crossbar.weight_layout.copy_to_parameters(
            matrix, weight, bias if crossbar.plan.has_bias_column else None
        )


def broadcast_to_cells(crossbar: Crossbar, per_row: Tensor) -> Tensor:
    """Return values of shape (column tiles, rows) in a shape that broadcasts over the matrix."""
    return (
        per_row.T if len(per_row) == 1 else crossbar.plan.tiling.columns.expand_tiles(per_row.T, 1)
    )


def compute_scaled_weights(crossbar: Crossbar) -> Tensor:
    """Return the stored weights in the layer's units. The result may be the buffer itself."""
    if not crossbar.is_scaled:
        return crossbar.analog_weight
    return crossbar.analog_weight * broadcast_to_cells(crossbar, crossbar.mapping_scales)


def to_stored_units(crossbar: Crossbar, matrix: Tensor) -> Tensor:
    """Return `matrix` divided by the mapping scales. The result may share its memory."""
    if not crossbar.is_scaled:
        return matrix.detach()
    return matrix.detach() / broadcast_to_cells(crossbar, crossbar.mapping_scales)


@contextlib.contextmanager
def disable_scaling(crossbar: Crossbar) -> Iterator[None]:
    """Inside this block, products and updates work in stored units."""
    was_scaled = crossbar.is_scaled
    crossbar.is_scaled = False
    try:
        yield
    finally:
        crossbar.is_scaled = was_scaled


def get_output_scales(crossbar: Crossbar, compensated: bool = False) -> Tensor | None:
    """Return the learned output scales as (column tiles, rows), or None if there are none.

    Args:
        compensated: Whether to include the factor of drift compensation.
    """
    scales: Tensor | None = crossbar._parameters["out_scaling_alpha"]
    if scales is not None and not crossbar.plan.config.mapping.out_scaling_columnwise:
        scales = crossbar.plan.tiling.rows.expand_tiles(scales, 1)
    compensation = get_compensation(crossbar) if compensated else None
    if compensation is None:
        return scales
    return compensation if scales is None else scales * compensation


def get_compensation(crossbar: Crossbar) -> Tensor | None:
    """Return the factor of drift compensation, (column tiles, rows), if it is programmed."""
    return crossbar._buffers.get("chip_factor")


def remove_output_scales(crossbar: Crossbar, weights: Tensor) -> Tensor:
    """Return `weights` divided by the output scales. A scale of 0 is first reset to 1."""
    if crossbar.out_scaling_alpha is None:
        return weights
    crossbar.out_scaling_alpha.data.masked_fill_(crossbar.out_scaling_alpha == 0, 1)
    scales = get_output_scales(crossbar)
    assert scales is not None
    return weights / broadcast_to_cells(crossbar, scales)
