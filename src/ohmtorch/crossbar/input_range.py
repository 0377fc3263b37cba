"""The initialization and the gradient of each tile's input range (Rasch et al., 2023)."""

from typing import NamedTuple

from torch import Tensor

from ohmtorch.backends import get_backend
from ohmtorch.crossbar.config import InputRangeParameter
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.precision import get_accumulator_dtype
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, where
from ohmtorch.tracing.random import is_capturing
from ohmtorch.tracing.specs import AbsMaxSpec

#: A standard deviation below this fraction of the shifted mean is treated as rounding error.
_MIN_RELATIVE_STD = 2e-3


@operand_group
class _Moment(NamedTuple):
    #: One element, which is subtracted from each input.
    origin: Tensor
    #: 1 or 2.
    power: int


def _compute_moment_term(ctx: ElementContext, value: Quantity) -> Quantity:
    shifted = value - ctx.load("origin", 0)
    return where(ctx.load("power") == 2, shifted * shifted, shifted)


_MOMENT_SPEC = AbsMaxSpec(_compute_moment_term, transposed=False, is_sum=True)


def needs_range_initialization(crossbar: Crossbar) -> bool:
    """Return whether any tile's input range may have seen fewer than `init_from_data` batches."""
    settings = crossbar.plan.config.pre_post.input_range
    return settings.enable and crossbar.host_state.range_batch_count < settings.init_from_data


def initialize_ranges(crossbar: Crossbar, inputs: Vectors) -> None:
    """Add a training batch to the running means that initialize the input ranges.

        range = (batch_count · range + init_std_alpha · std(inputs)) / (batch_count + 1)

    A tile is skipped if it has seen `init_from_data` batches, or if its inputs are constant or not
    finite. On CUDA this synchronizes with the host, except during graph capture.
    """
    if not inputs.vector_count:
        return
    settings = crossbar.plan.config.pre_post.input_range
    ranges = crossbar.get_parameter("input_range").data
    batch_counts = crossbar.input_range_update_idx
    shifted_mean, std = _compute_input_statistics(inputs, crossbar.plan.tiling)
    has_variance = std > _MIN_RELATIVE_STD * shifted_mean.abs()  # False for NaN.
    is_updated = has_variance & std.isfinite() & (batch_counts < settings.init_from_data)
    new_ranges = (batch_counts * ranges + settings.init_std_alpha * std) / (batch_counts + 1)
    ranges.copy_(new_ranges.where(is_updated, ranges))
    batch_counts += is_updated
    if not is_capturing(batch_counts.device):
        crossbar.host_state.range_batch_count = int(batch_counts.min())


def _compute_input_statistics(inputs: Vectors, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """Return the shifted mean and the standard deviation of the inputs of each column tile.

    The first input is subtracted from all, so that a large mean causes no cancellation error.
    """
    backend = get_backend(inputs.data)
    origin = inputs.data.view(-1)[:1].nan_to_num(0, 0, 0)
    dtype = get_accumulator_dtype(inputs.data.device)

    def sum_powers(power: int) -> Tensor:
        operands = Operands(None, _Moment(origin, power))
        return backend.compute_abs_max(_MOMENT_SPEC, tiling, inputs, operands).sum(2, dtype=dtype)

    total = sum_powers(1)
    sum_of_squares = sum_powers(2)
    input_counts = tiling.columns.get_edges(inputs.data.device).diff() * inputs.vector_count
    variance = (sum_of_squares - total**2 / input_counts) / (input_counts - 1)
    return total / input_counts, variance.sqrt()


@host_step
def compute_range_gradient(
    settings: InputRangeParameter,
    ranges: Tensor,
    range_sums: Tensor,
    vector_count: int,
    clipped: Tensor | None,
    tiling: Tiling,
    batch_fraction: float,
) -> Tensor:
    """Return the gradient of the input ranges, as (row tiles, column tiles).

    Clipped inputs and, with `manage_output_clipping`, clipped outputs can only widen a range.
    Only `settings.decay` narrows it.

    Args:
        settings: The config's `pre_post.input_range`.
        ranges: The present input ranges.
        range_sums: The two fields of `RangeSums`, as (2, row tiles, columns).
        vector_count: The number of input vectors that `range_sums` covers.
        clipped: Whether the ADC clipped each output, as (column tiles, rows, vectors).
        tiling: The tiling of the crossbar.
        batch_fraction: The fraction of the layer's batch that these vectors are.
    """
    outward_gradients, clipped_counts = tiling.columns.sum(range_sums, 2)
    gradient = outward_gradients.to(ranges.dtype)
    if settings.gradient_relative:
        gradient = gradient * ranges * settings.gradient_scale
    input_counts = tiling.columns.get_edges(ranges.device).diff() * vector_count
    unclipped_fraction = 1 - clipped_counts / input_counts
    is_decayed = unclipped_fraction > settings.input_min_percentage
    gradient += (batch_fraction * settings.decay) * ranges * is_decayed
    if settings.manage_output_clipping and clipped is not None:
        output_counts = tiling.rows.get_edges(ranges.device).diff()[:, None] * vector_count
        clipped_fraction = tiling.rows.sum(clipped.sum(2).T, 0) / output_counts
        is_widened = 1 - clipped_fraction < settings.output_min_percentage
        gradient -= batch_fraction * clipped_fraction * ranges * is_widened
    return gradient
