"""Matrix-vector products, one tile and one chunk of vectors at a time."""

import torch
from torch import Tensor

from ohmtorch.backends.reference.blocks import Block, TensorReductions, iterate_blocks
from ohmtorch.backends.reference.context import TensorContext
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import MVMContext, MVMSpec


@host_step
def compute_mvm(
    spec: MVMSpec,
    tiling: Tiling,
    weights: Tensor,
    inputs: Vectors,
    outputs: Vectors,
    operands: Operands,
) -> None:
    """Implement `Backend.compute_mvm`."""
    outputs.data.zero_()
    generator = TensorContext(operands, weights.device).create_generator()
    for block in iterate_blocks(tiling, inputs, operands, spec.transposed):
        tile_weights = weights.view(tiling.shape)[block.rows, block.columns]
        if spec.transposed:
            tile_weights = tile_weights.T
        result = _compute_block(spec, block, tile_weights, generator)
        lines = block.columns if spec.transposed else block.rows
        indices = outputs.layout.compute_indices(
            block.first_vector, block.end_vector, lines, block.group, result.device
        )
        outputs.data.view(-1).index_add_(0, indices.flatten(), result.flatten())


def _compute_block(
    spec: MVMSpec, block: Block, weights: Tensor, generator: torch.Generator
) -> Tensor:
    """Return each vector's outputs from its first attempt that requests no repeat."""
    ctx = block.ctx
    result = block.values.new_zeros(block.end_vector - block.first_vector, len(weights), 1)
    is_pending = torch.ones_like(ctx.step, dtype=torch.bool)
    attempt = ctx.to_tensor(0)
    while is_pending.any():
        input_stream = ctx.get_input_stream(attempt)
        output_stream = ctx.get_bulk_stream(result.shape, generator)
        mvm = MVMContext(
            ctx,
            TensorReductions(),
            block.values,
            weights[None],
            attempt,
            input_stream,
            output_stream,
        )
        output, needs_repeat = spec.compute_output(mvm)
        ctx.commit_effects(is_pending)
        result = torch.where(is_pending, output, result)
        is_pending = (is_pending & needs_repeat).any(1, keepdim=True)
        attempt = attempt + 1
    return result
