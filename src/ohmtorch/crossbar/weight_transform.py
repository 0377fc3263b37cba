"""Computes the effective weights: clipped to learned bounds, scaled, and modified."""

from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.crossbar.scale_kernels import ScaleKernels, WeightAbsMax, get_step_count
from ohmtorch.hwa.modifier import Modifier
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import clamp
from ohmtorch.tracing.specs import CellwiseSpec

#: Keeps a clip bound finite in float32.
_MAX_BOUND = 3e38


@operand_group
class TransformMatrices(NamedTuple):
    #: The weights to transform.
    source: Tensor
    #: Receives the result.
    transformed: Tensor
    #: Receives the weights after the modifier's rounding and before its noise.
    rounded: Tensor | None = None


class WeightTransform:
    """Computes `transformed = modifier(clamp(source, -bounds, bounds) / scales)`.

    The operands are `TransformMatrices`, and optionally `ClipBounds` and `MappingScales`.
    """

    def __init__(self, modifier: Modifier, tiling: Tiling, scale_kernels: ScaleKernels) -> None:
        self.modifier = modifier
        self._scale_kernels = scale_kernels
        spec = CellwiseSpec(self._transform_cell, steps=get_step_count)
        self._kernel = CellwiseKernel("present", tiling, spec)

    def __call__(self, operands: Operands) -> None:
        if self.modifier.needs_abs_max:
            row_abs_max = self._compute_row_abs_max(operands)
            tile_abs_max = self._scale_kernels.compute_tile_abs_max(row_abs_max)
            operands = operands.extend(WeightAbsMax(row_abs_max, tile_abs_max))
        self._kernel(operands, backend_tensor=operands["source"])

    def _compute_row_abs_max(self, operands: Operands) -> Tensor:
        scales = operands.get("scales")
        if "bounds" in operands:
            return _scale_bounds(operands["bounds"], scales)
        skips_last_column = self.modifier.settings.copy_last_column
        return self._scale_kernels.compute_row_abs_max(
            operands["source"], scales, skips_last_column
        )

    def _transform_cell(self, ctx: ElementContext) -> None:
        row_index = ctx.column_tile, ctx.row
        cell_index = ctx.row, ctx.column
        weight = ctx.load("source", *cell_index)
        if ctx.has("bounds"):
            bound = clamp(ctx.load("bounds", *row_index), 0.0, _MAX_BOUND)
            weight = clamp(weight, -bound, bound)
        if ctx.has("scales"):
            weight = weight / ctx.load("scales", *row_index)
        if self.modifier.is_enabled:
            weight = self.modifier(ctx, weight)
        ctx.store("transformed", cell_index, weight)
        if ctx.has("changed"):
            # The layer's weight was written: reset the drift compensation, and mark the tile as
            # not programmed.
            ctx.store("chip_factor", row_index, 1.0)
            ctx.store("chip_maker", ctx.tile, 0)


@host_step
def _scale_bounds(bounds: Tensor, scales: Tensor | None) -> Tensor:
    """Return the bounds in stored units, in the shape of `compute_row_abs_max`."""
    bounds = bounds.clamp(min=0)
    return (bounds if scales is None else bounds / scales)[None]
