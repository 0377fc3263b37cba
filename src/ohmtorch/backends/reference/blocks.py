"""Iteration over tiles and chunks of vectors. Tensors are indexed (vector, output, input)."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.backends.reference.context import TensorContext
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import Precision, Tolerance

_OUTPUT_SHAPE = (1, -1, 1)
_INPUT_SHAPE = (1, 1, -1)


class TensorReductions:
    """Implements `Reductions` over the last dimension, always at full precision."""

    def reduce_max(self, value: Tensor) -> Tensor:
        return value.amax(-1, keepdim=True).clamp(min=0)

    def reduce_sum(self, value: Tensor) -> Tensor:
        return value.sum(-1, keepdim=True)

    def dot(
        self,
        weight: Tensor | float,
        value: Tensor,
        precision: Precision,
        tolerance: Tolerance | None = None,
    ) -> Tensor:
        if not isinstance(weight, Tensor):
            return weight * self.reduce_sum(value)
        with torch.autocast(value.device.type, enabled=False):
            return (value[:, 0] @ weight[0].T.to(value.dtype))[..., None]


class Block(NamedTuple):
    """One chunk of vectors on one tile."""

    ctx: TensorContext
    #: The tile's part of the vectors, (vector, 1, input).
    values: Tensor
    tile: tuple[int, int]
    group: int
    rows: slice
    columns: slice
    first_vector: int
    end_vector: int


def iterate_blocks(
    tiling: Tiling, inputs: Vectors, operands: Operands, transposed: bool
) -> Iterator[Block]:
    """Yield the blocks of each chunk, with the tiles in row-major order."""
    device = inputs.data.device
    row_shape = _INPUT_SHAPE if transposed else _OUTPUT_SHAPE
    column_shape = _OUTPUT_SHAPE if transposed else _INPUT_SHAPE
    for first_vector, end_vector in inputs.split_into_chunks(tiling):
        for (row_tile, column_tile), (rows, columns) in tiling.list_blocks():
            ctx = TensorContext(operands, device, transposed)
            ctx.row_tile = ctx.to_tensor(row_tile)
            ctx.column_tile = ctx.to_tensor(column_tile)
            ctx.step = torch.arange(first_vector, end_vector, device=device).view(-1, 1, 1)
            ctx.row = torch.arange(rows.start, rows.stop, device=device).view(row_shape)
            ctx.column = torch.arange(columns.start, columns.stop, device=device).view(column_shape)
            group = tiling.get_group_index(row_tile)
            values = inputs.to_matrix(
                rows if transposed else columns, group, first_vector, end_vector
            )
            yield Block(
                ctx=ctx,
                values=values[:, None, :],
                tile=(row_tile, column_tile),
                group=group,
                rows=rows,
                columns=columns,
                first_vector=first_vector,
                end_vector=end_vector,
            )
