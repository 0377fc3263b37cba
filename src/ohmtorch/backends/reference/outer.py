"""Outer products, one tile and one chunk of vectors at a time."""

from torch import Tensor

from ohmtorch.backends.reference.blocks import iterate_blocks
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import InputTransformSpec


@host_step
def compute_outer_product(
    specs: tuple[InputTransformSpec, InputTransformSpec],
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    operands: Operands,
) -> Tensor:
    """Implement `Backend.compute_outer_product`."""
    x_spec, d_spec = specs
    result = x.data.new_zeros(tiling.shape)
    x_blocks = iterate_blocks(tiling, x, operands, transposed=False)
    d_blocks = iterate_blocks(tiling, d, operands, transposed=True)
    for x_block, d_block in zip(x_blocks, d_blocks, strict=True):
        d_values = d_spec.transform_input(d_block.ctx, d_block.values)[:, 0]
        x_values = x_spec.transform_input(x_block.ctx, x_block.values)[:, 0]
        result[x_block.rows, x_block.columns].addmm_(d_values.T, x_values)
    return result
