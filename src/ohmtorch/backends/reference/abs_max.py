"""Reduces each vector over the inputs of each tile, to a maximum or a sum."""

from torch import Tensor

from ohmtorch.backends.reference.blocks import TensorReductions, iterate_blocks
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import AbsMaxSpec


@host_step
def compute_abs_max(
    spec: AbsMaxSpec, tiling: Tiling, inputs: Vectors, operands: Operands
) -> Tensor:
    """Implement `Backend.compute_abs_max`."""
    result = inputs.data.new_empty(*tiling.grid, inputs.vector_count)
    for block in iterate_blocks(tiling, inputs, operands, spec.transposed):
        statistic = spec.reduce_vector(TensorReductions(), block.ctx, block.values)
        result[block.tile][block.first_vector : block.end_vector] = statistic.flatten()
    return result
