"""The lines of a matrix: its columns or its rows, tile by tile."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.samples import compute_finite_abs
from ohmtorch.backends import get_backend
from ohmtorch.layout.tiling import Axis, Granularity, Tiling
from ohmtorch.layout.vectors import Layout, Vectors, get_matrix_geometry
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import RandomStream
from ohmtorch.tracing.specs import AbsMaxSpec, CellwiseSpec


@operand_group
class LineAbsMax(NamedTuple):
    """The result of `Lines.compute_abs_max`."""

    #: The largest finite magnitude on each line of each tile, for one matrix after the other.
    line_abs_max: Tensor
    #: The number of lines in one matrix.
    lines_per_matrix: int


class Lines:
    """Lets kernel functions address columns and rows in the same way.

    Attributes:
        are_columns: Whether the lines are columns.
        axis: The axis that enumerates the lines.
        cross_axis: The axis that enumerates the cells of one line.
        granularity: That of a state tensor with one value per line of each tile.
    """

    def __init__(self, tiling: Tiling, are_columns: bool) -> None:
        self.tiling = tiling
        self.are_columns = are_columns
        if are_columns:
            self.axis = tiling.columns
            self.cross_axis = tiling.rows
            self.granularity = Granularity.COLUMN
            self._abs_max_tiling = Tiling(tiling.rows, Axis((0, 1)))
        else:
            self.axis = tiling.rows
            self.cross_axis = tiling.columns
            self.granularity = Granularity.ROW
            self._abs_max_tiling = Tiling(Axis((0, 1)), tiling.columns)
        self._abs_max_spec = AbsMaxSpec(
            lambda ctx, value: compute_finite_abs(value), transposed=are_columns
        )

    def make_kernel(
        self,
        purpose: str,
        step: Callable[[ElementContext], None],
        count_steps: Callable[[ElementContext], Quantity] = lambda ctx: 1,
        chain: bool = False,
    ) -> CellwiseKernel:
        """Return a kernel that runs `step` for each line of each tile; see `CellwiseSpec`."""
        spec = CellwiseSpec(step, steps=count_steps, transposed=not self.are_columns, chain=chain)
        return CellwiseKernel(purpose, self.tiling.get_line_tiling(self.are_columns), spec)

    def compute_abs_max(self, matrices: Tensor) -> LineAbsMax:
        """Reduce each line of one or more matrices, for `load_abs_max`."""
        row_count, column_count = self.tiling.shape
        if self.are_columns:
            layout = _get_column_layout(row_count, column_count, matrices.device)
        else:
            layout = get_matrix_geometry(column_count, row_count).inputs
        vectors = Vectors(matrices, layout, matrices.numel() // self.cross_axis.size)
        abs_max = get_backend(matrices).compute_abs_max(
            self._abs_max_spec, self._abs_max_tiling, vectors, Operands()
        )
        return LineAbsMax(abs_max, lines_per_matrix=self.axis.size)

    # Kernel functions

    def get_index(self, ctx: ElementContext) -> tuple[Quantity, Quantity]:
        """Return the tile index on `cross_axis` and the line index, for per-line tensors."""
        return (ctx.row_tile, ctx.column) if self.are_columns else (ctx.column_tile, ctx.row)

    def get_first_index(self, ctx: ElementContext) -> tuple[Quantity, Quantity]:
        """Return `get_index` of this tile's first line."""
        cross_tile, _ = self.get_index(ctx)
        first_line, _ = ctx.get_tile_range(self.are_columns)
        return cross_tile, first_line

    def load_line_count(self, ctx: ElementContext) -> Quantity:
        """Return the number of lines in this tile."""
        _, line_count = ctx.get_tile_range(self.are_columns)
        return line_count

    def get_stream(self, ctx: ElementContext, repeat: Quantity = 0) -> RandomStream:
        """Return the random stream that the cells of one line of one tile share at `ctx.step`."""
        return ctx.get_stream(*self.get_index(ctx), ctx.step, repeat)

    def load_abs_max(self, ctx: ElementContext) -> Quantity:
        """Return this line's entry of `LineAbsMax`, for the matrix with index `ctx.step`."""
        cross_tile, line = self.get_index(ctx)
        tile = (cross_tile, 0) if self.are_columns else (0, cross_tile)
        return ctx.load("line_abs_max", *tile, ctx.step * ctx.load("lines_per_matrix") + line)


@functools.cache
@torch.inference_mode(False)
def _get_column_layout(row_count: int, column_count: int, device: torch.device) -> Layout:
    """Return the layout whose vectors are the columns of row-major matrices.

    The index tensors are computed on the host, so that every CUDA stream can use them at once.
    """
    positions = torch.arange(column_count, device="cpu").to(device)
    offsets = (torch.arange(row_count, device="cpu") * column_count).to(device)
    return Layout(row_count * column_count, column_count, 0, positions, offsets)
