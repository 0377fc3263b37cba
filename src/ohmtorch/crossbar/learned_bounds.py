"""The gradient of learned clipping bounds (Büchel et al., NeurIPS MLNCP workshop, 2024)."""

import torch
from torch import Tensor

from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import transform_weights
from ohmtorch.crossbar.matrices import broadcast_to_cells
from ohmtorch.tracing.operands import RandomKey


def extract_bounds_gradient(
    crossbar: Crossbar, matrix: Tensor, gradient: Tensor, training: bool, key: RandomKey | None
) -> Tensor:
    """Return the gradient of the clip bounds, and zero `gradient` in place at clipped weights.

    The gradient of one bound is sum(slope · gradient) / sqrt(cell count of the tile). The slope is
    sign(weight) for a clipped weight. For other weights it is (rounded weight − weight) / bound if
    the modifier rounds per channel (Esser et al., ICLR 2020), and otherwise 0.

    Args:
        crossbar: A crossbar with `clip_bounds`.
        matrix: The unclipped weights.
        gradient: The gradient with respect to the clipped weights.
        training: Whether the forward pass was in training mode.
        key: The random key of the modifier in the forward pass.
    """
    tiling = crossbar.plan.tiling
    matrix = matrix.detach()
    row_bounds = crossbar.get_parameter("clip_bounds").detach().to(matrix.dtype)
    bounds = broadcast_to_cells(crossbar, row_bounds)
    is_clipped = matrix.abs() > bounds
    if crossbar.plan.weight_transforms[training].modifier.rounding_name.endswith("PER_CHANNEL"):
        rounded = torch.zeros_like(matrix)
        discarded_output = torch.empty_like(matrix)
        transform_weights(crossbar, matrix, discarded_output, training, key, rounded=rounded)
        mapping_scales = broadcast_to_cells(crossbar, crossbar.mapping_scales)
        rounding_slopes = (rounded * mapping_scales - matrix) / bounds
    else:
        rounding_slopes = torch.zeros_like(matrix)
    slopes = matrix.sign().where(is_clipped, rounding_slopes.where(bounds > 0, 0))
    row_sums = tiling.columns.sum(slopes * gradient, 1)
    gradient.masked_fill_(is_clipped, 0)
    cell_counts = tiling.rows.expand_tiles(tiling.count_cells(row_sums.device), 0)
    return (row_sums / cell_counts.sqrt()).T
