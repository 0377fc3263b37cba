"""Kernels for the largest weight magnitude of each row and tile, and for the mapping scales."""

from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.operands import MappingScales
from ohmtorch.backends import get_backend
from ohmtorch.crossbar.ownership import INITIAL_CLIP_BOUNDS
from ohmtorch.hwa.modifier import is_last_column
from ohmtorch.layout.tiling import Axis, Tiling
from ohmtorch.layout.vectors import Vectors, get_matrix_geometry
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, is_finite, where
from ohmtorch.tracing.specs import AbsMaxSpec, CellwiseSpec

#: Up to this magnitude the mapping scale is 1. Unused channels of trained networks have weights
#: whose reciprocal would overflow.
_MIN_ABS_MAX = 1e-30


@operand_group
class WeightAbsMax(NamedTuple):
    """The results of `compute_row_abs_max` and `compute_tile_abs_max`."""

    row_peaks: Tensor | None = None
    tile_peaks: Tensor | None = None


@operand_group
class ClipBounds(NamedTuple):
    #: The learned limit of each row's weights, as (column tiles, rows).
    bounds: Tensor | None = None


@operand_group
class ScalingTarget(NamedTuple):
    #: The largest stored weight. If it is None, the mapping scales are not changed.
    omega: float | None = None


@operand_group
class _LastColumn(NamedTuple):
    #: Is present if the last column of each tile is excluded from the maximum.
    skips_last_column: int | None = None


def _compute_magnitude(ctx: ElementContext, value: Quantity) -> Quantity:
    """Return |value / scale|, or 0 for an excluded value. Each vector is a row of the matrix."""
    if ctx.has("scales"):
        value = value * (1.0 / ctx.load("scales", ctx.column_tile, ctx.step))
    is_included = is_finite(value)
    if ctx.has("skips_last_column"):
        is_included = is_included & ~is_last_column(ctx)
    return where(is_included, abs(value), 0.0)


def _update_row_scales(ctx: ElementContext) -> None:
    """Set a row's mapping scale to max|weight| / omega, and an untrained bound to max|weight|."""
    row_index = ctx.column_tile, ctx.row
    row_abs_max = ctx.load("row_peaks", 0, *row_index)
    if ctx.has("omega"):
        abs_max = ctx.load("tile_peaks", 0, *ctx.tile) if ctx.has("tile_peaks") else row_abs_max
        scale = where(abs_max > _MIN_ABS_MAX, abs_max / ctx.load("omega"), 1.0)
        ctx.store("mapping_scales", row_index, scale)
    if ctx.has("bounds"):
        bound = ctx.load("bounds", *row_index)
        initial_bound = ctx.load(INITIAL_CLIP_BOUNDS, *row_index)
        is_untrained = bound == initial_bound
        ctx.store("bounds", row_index, where(is_untrained, row_abs_max, bound))
        ctx.store(INITIAL_CLIP_BOUNDS, row_index, where(is_untrained, row_abs_max, initial_bound))


def get_step_count(ctx: ElementContext) -> Quantity:
    """Return the step count of a cellwise kernel that exits early if the operand "changed" is 0.

    On CUDA that flag stays on the device, to avoid a host synchronization.
    """
    return ctx.load("changed", 0) if ctx.has("changed") else 1


_MAGNITUDE_SPEC = AbsMaxSpec(_compute_magnitude, transposed=False)
_ROW_SCALES_SPEC = CellwiseSpec(_update_row_scales, steps=get_step_count, transposed=True)


class ScaleKernels:
    """The kernels that find weight magnitudes and mapping scales for one tiling.

    Attributes:
        update_scales: Takes `WeightAbsMax`. With a `ScalingTarget` it sets the mapping scales,
            and with `ClipBounds` it sets the untrained bounds.
    """

    def __init__(self, tiling: Tiling) -> None:
        single_row = Axis((0, 1))
        self._column_tiling = Tiling(single_row, tiling.columns)
        self._row_tiling = Tiling(single_row, tiling.rows)
        self._column_tile_count = tiling.columns.tile_count
        self.update_scales = CellwiseKernel(
            "scales", tiling.get_line_tiling(columns=False), _ROW_SCALES_SPEC
        )

    def compute_row_abs_max(
        self, matrix: Tensor, scales: Tensor | None = None, skips_last_column: bool = False
    ) -> Tensor:
        """Return the largest finite |weight / scale|, as (1, column tiles, rows)."""
        tiling = self._column_tiling
        edges = tiling.get_edges(matrix.device) if skips_last_column else None
        last_column = _LastColumn(1 if skips_last_column else None)
        operands = Operands(edges, MappingScales(scales), last_column)
        return _reduce_abs_max(tiling, matrix, matrix.shape[0], operands)

    def compute_tile_abs_max(self, row_abs_max: Tensor) -> Tensor:
        """Return the largest value of each tile, as (1, row tiles, column tiles)."""
        return _reduce_abs_max(self._row_tiling, row_abs_max, self._column_tile_count, Operands())


def _reduce_abs_max(
    tiling: Tiling, values: Tensor, vector_count: int, operands: Operands
) -> Tensor:
    """Return the largest magnitude of each vector of `values` within each column tile."""
    vectors = Vectors(values, get_matrix_geometry(tiling.columns.size, 1).inputs, vector_count)
    return get_backend(values).compute_abs_max(_MAGNITUDE_SPEC, tiling, vectors, operands)
