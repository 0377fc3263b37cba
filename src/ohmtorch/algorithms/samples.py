"""The samples of an update, and the scaling between the layer's vectors and the tiles'."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.operands import DigitalScales, LearningRate, MappingScales
from ohmtorch.backends import get_backend
from ohmtorch.errors import ShapeError
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Geometry, Vectors, get_matrix_geometry
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, clamp, is_finite, where
from ohmtorch.tracing.random import compute_rng_offset
from ohmtorch.tracing.specs import AbsMaxSpec, InputTransformSpec

type Rate = float | Tensor
#: `merge_batches` does not copy a batch that is larger.
_MAX_MERGED_BATCH_BYTES = 2**20


@operand_group
class SampleMatrices(NamedTuple):
    """Consecutive samples as dense matrices, for cellwise kernels."""

    #: (groups, samples, columns)
    input_matrices: Tensor
    #: (samples, rows)
    error_matrix: Tensor
    #: The index of the first of these samples among all samples of the call.
    first_sample: int
    #: The number of samples in the matrices.
    matrix_sample_count: int
    #: The number of row tiles that share one input matrix, in a grouped convolution.
    row_tiles_per_group: int


@operand_group
class SampleAbsMax(NamedTuple):
    """The largest finite magnitudes that each tile receives; (row tiles, column tiles, samples)."""

    #: Of the scaled inputs.
    x_abs_max: Tensor
    #: Of the scaled errors.
    d_abs_max: Tensor


class Samples(NamedTuple):
    """A layer's inputs `x` and the gradients `d` at its outputs, from one backward pass."""

    x: Vectors
    d: Vectors
    geometry: Geometry
    #: The fields of `DigitalScales` that the forward pass has set.
    scales: dict[str, Tensor]

    @staticmethod
    def from_matrices(x: Tensor, d: Tensor, scales: dict[str, Tensor]) -> "Samples":
        """Return one sample for each row of `x` and `d`."""
        sample_count, column_count = x.shape
        error_count, row_count = d.shape
        if sample_count != error_count:
            raise ShapeError(
                f"expected as many errors as inputs, got {error_count} and {sample_count}"
            )
        geometry = get_matrix_geometry(column_count, row_count)
        inputs = Vectors(x, geometry.inputs, sample_count)
        errors = Vectors(d, geometry.outputs, sample_count)
        return Samples(inputs, errors, geometry, scales)

    def scale_errors(self, factor: Rate) -> "Samples":
        """Return these samples with `d` multiplied by `factor`."""
        if isinstance(factor, float) and factor == 1:
            return self
        return self._replace(d=self.d._replace(data=self.d.data * factor))

    def to(self, dtype: torch.dtype) -> "Samples":
        if self.x.data.dtype == dtype:
            return self
        x = self.x._replace(data=self.x.data.to(dtype))
        d = self.d._replace(data=self.d.data.to(dtype))
        scales = {name: scale.to(dtype) for name, scale in self.scales.items()}
        return Samples(x, d, self.geometry, scales)

    def select_range(self, start: int, stop: int, tiling: Tiling) -> "Samples":
        """Return the samples with indices in `range(start, stop)`."""
        count = stop - start
        if count == self.x.vector_count:
            return self
        if self.x.layout.offsets is None:  # views need no host step in a launch list
            x = _narrow_vectors(self.x, start, count)
            return self._replace(x=x, d=_narrow_vectors(self.d, start, count))
        geometry = get_matrix_geometry(tiling.columns.size, tiling.rows.size, tiling.groups)
        input_matrices, error_matrix = _gather_matrices(self, start, stop, tiling)
        x = Vectors(_put_samples_first(input_matrices), geometry.inputs, count)
        return Samples(x, Vectors(error_matrix, geometry.outputs, count), geometry, self.scales)

    def gather_matrices(self, start: int, stop: int, tiling: Tiling) -> SampleMatrices:
        """Return the samples with indices in `range(start, stop)` as dense matrices."""
        input_matrices, error_matrix = _gather_matrices(self, start, stop, tiling)
        return SampleMatrices(
            input_matrices=input_matrices,
            error_matrix=error_matrix,
            first_sample=start,
            matrix_sample_count=stop - start,
            row_tiles_per_group=tiling.rows.tile_count // tiling.groups,
        )

    def compute_outer_product(self, tiling: Tiling, per_input_range: bool = False) -> Tensor:
        """Return the weight gradient: the sum of `(output_scales * d) @ clip(x, input_range).T`.

        Args:
            per_input_range: Whether to divide the clipped inputs by `input_range`.
        """
        x = self.x
        d = self.d
        window = self.geometry.window
        with torch.autocast(x.data.device.type, enabled=False):
            if "input_range" in self.scales or (window and x.layout.has_bias_line):
                input_spec = _SCALED_INPUT_SPEC if per_input_range else _CLIPPED_INPUT_SPEC
                product = get_backend(x.data).compute_outer_product(
                    (input_spec, _UNSCALED_ERROR_SPEC), tiling, x, d, Operands(self.scales)
                )
            elif window:
                product = window.compute_weight_gradient(x.data, d.data, tiling.groups).flatten(1)
            else:
                product = d.to_matrix(slice(None)).T @ x.to_matrix(slice(None))
        if "output_scales" in self.scales:
            product *= tiling.columns.expand_tiles(self.scales["output_scales"].T, 1)
        return product


def _narrow_vectors(vectors: Vectors, start: int, count: int) -> Vectors:
    matrix = vectors.data.view(-1, vectors.layout.image_stride)
    return Vectors(matrix.narrow(0, start, count), vectors.layout, count)


@host_step
def _gather_matrices(
    samples: Samples, start: int, stop: int, tiling: Tiling
) -> tuple[Tensor, Tensor]:
    """Return x as (groups, samples, columns), and d as (samples, rows)."""
    rows = slice(0, tiling.rows.size)
    columns = slice(0, tiling.columns.size)
    inputs = [samples.x.to_matrix(columns, group, start, stop) for group in range(tiling.groups)]
    return torch.stack(inputs), samples.d.to_matrix(rows, 0, start, stop)


@host_step
def _put_samples_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


def merge_batches(batches: Sequence[Samples]) -> Iterator[Samples]:
    """Concatenate consecutive small batches of equal geometry, to save kernel launches."""
    for _, group in itertools.groupby(batches, _get_merge_key):
        parts = list(group)
        if len(parts) == 1:
            yield parts[0]
        else:
            x = _concatenate_vectors([samples.x for samples in parts])
            d = _concatenate_vectors([samples.d for samples in parts])
            yield parts[0]._replace(x=x, d=d)


def _get_merge_key(samples: Samples) -> object:
    """Return the geometry, or a unique object for a batch that has to stay separate."""
    is_large = samples.x.data.nbytes + samples.d.data.nbytes > _MAX_MERGED_BATCH_BYTES
    return object() if is_large or samples.scales else samples.geometry


def _concatenate_vectors(parts: Sequence[Vectors]) -> Vectors:
    layout = parts[0].layout
    shape = (layout.image_stride,) if layout.offsets is None else parts[0].data.shape[1:]
    data = torch.cat([part.data.view(-1, *shape) for part in parts])
    return Vectors(data, layout, sum(part.vector_count for part in parts))


def advance_rng_to_sample(operands: Operands, start: int) -> Operands:
    """Return operands with a separate random stream for the samples from index `start` on.

    Without it each range of samples would repeat the draws, because `ctx.step` restarts at 0.
    """
    return operands.advance_rng(compute_rng_offset(f"from {start}") if start else 0)


def get_learning_rate(operands: Operands) -> Rate:
    """Return whichever of `LearningRate.rate` and `LearningRate.rate_tensor` is set."""
    rate, rate_tensor, _ = operands.get_group(LearningRate)
    if rate_tensor is not None:
        return rate_tensor
    assert rate is not None
    return rate


def select_scale_operands(operands: Operands) -> Operands:
    """Return only the operands that `scale_input` and `scale_error` read."""
    mean_scale = LearningRate(mean_scale=operands.get_group(LearningRate).mean_scale)
    digital_scales = operands.get_group(DigitalScales)
    return Operands(None, digital_scales, operands.get_group(MappingScales), mean_scale)


def compute_sample_abs_max(operands: Operands, samples: Samples, tiling: Tiling) -> SampleAbsMax:
    backend = get_backend(samples.x.data)
    scales = select_scale_operands(operands)
    return SampleAbsMax(
        x_abs_max=backend.compute_abs_max(_INPUT_ABS_MAX_SPEC, tiling, samples.x, scales),
        d_abs_max=backend.compute_abs_max(_ERROR_ABS_MAX_SPEC, tiling, samples.d, scales),
    )


def add_gradient(
    total: Tensor, operands: Operands, samples: Samples, tiling: Tiling, sign: int
) -> None:
    """Add `sign` times the learning rate times the gradient in stored units to `total`."""
    mapping_scales = operands.get_group(MappingScales).scales
    _add_gradient(total, samples, tiling, sign, get_learning_rate(operands), mapping_scales)


@host_step
def _add_gradient(
    total: Tensor,
    samples: Samples,
    tiling: Tiling,
    sign: int,
    rate: Rate,
    mapping_scales: Tensor | None,
) -> None:
    is_matrix_product = mapping_scales is None and not (samples.scales or samples.geometry.window)
    if is_matrix_product and not isinstance(rate, Tensor):
        x = samples.x.to_matrix(slice(None))
        d = samples.d.to_matrix(slice(None))
        total.addmm_(d.T, x, alpha=sign * rate)
        return
    gradient = samples.compute_outer_product(tiling, per_input_range=True)
    if mapping_scales is not None:
        gradient /= tiling.columns.expand_tiles(mapping_scales.T, 1)
    total.add_(gradient.mul_(rate), alpha=sign)


# Kernel functions


def load_learning_rate(ctx: ElementContext) -> Quantity:
    """Return the learning rate, divided by the tile's `mean_scale` if that is set."""
    rate = ctx.load("rate") if ctx.has("rate") else ctx.load("rate_tensor", 0)
    return rate / ctx.load("mean_scale", *ctx.tile) if ctx.has("mean_scale") else rate


def scale_input(ctx: ElementContext, x: Quantity) -> Quantity:
    """Return `clip(x, input_range) / input_range`. The division also scales the update."""
    if not ctx.has("input_range"):
        return x
    return _clip_input(ctx, x) / ctx.load("input_range", *ctx.tile)


def scale_error(ctx: ElementContext, d: Quantity) -> Quantity:
    """Return `d * output_scales / scales * mean_scale`; a factor that is not set counts as 1.

    The division makes the update of the layer's weight independent of the mapping scales.
    """
    if ctx.has("output_scales"):
        d = d * ctx.load("output_scales", ctx.column_tile, ctx.row)
    if ctx.has("scales"):
        d = d / ctx.load("scales", ctx.column_tile, ctx.row)
    return d * ctx.load("mean_scale", *ctx.tile) if ctx.has("mean_scale") else d


def load_scaled_input(ctx: ElementContext, sample_index: Quantity) -> Quantity:
    """Return this column's scaled input from `SampleMatrices`."""
    group = ctx.row_tile // ctx.load("row_tiles_per_group")
    return scale_input(ctx, ctx.load("input_matrices", group, sample_index, ctx.column))


def load_scaled_error(ctx: ElementContext, sample_index: Quantity) -> Quantity:
    """Return this row's scaled error from `SampleMatrices`."""
    return scale_error(ctx, ctx.load("error_matrix", sample_index, ctx.row))


def compute_finite_abs(value: Quantity) -> Quantity:
    """Return `abs(value)`, or 0 for NaN and infinity."""
    return where(is_finite(value), abs(value), 0.0)


def _clip_input(ctx: ElementContext, x: Quantity) -> Quantity:
    limit = ctx.load("input_range", *ctx.tile) if ctx.has("input_range") else math.inf
    return clamp(x, -limit, limit)


_CLIPPED_INPUT_SPEC = InputTransformSpec(_clip_input, transposed=False)
_SCALED_INPUT_SPEC = InputTransformSpec(scale_input, transposed=False)
_UNSCALED_ERROR_SPEC = InputTransformSpec(lambda ctx, d: d, transposed=True)
_INPUT_ABS_MAX_SPEC = AbsMaxSpec(
    lambda ctx, x: compute_finite_abs(scale_input(ctx, x)), transposed=False
)
_ERROR_ABS_MAX_SPEC = AbsMaxSpec(
    lambda ctx, d: compute_finite_abs(scale_error(ctx, d)), transposed=True
)
