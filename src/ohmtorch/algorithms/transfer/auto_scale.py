"""Running averages of the largest input and error, which normalize the fast array's rate."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor, make_state_tensor
from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.operands import SampleCount
from ohmtorch.algorithms.samples import SampleAbsMax
from ohmtorch.layout.tiling import Axis, Granularity, Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, minimum, where
from ohmtorch.tracing.specs import CellwiseSpec

_CHUNK_SIZE = 256
#: The buffers that hold the running averages, for the inputs and for the errors.
_AVERAGE_NAMES = {"x": "running_x_peak", "d": "running_d_peak"}
#: Within a chunk, the running average is `start + (increment - decay * start)`.
_CHUNK_VALUES = "x_start", "x_increment", "x_decay", "d_start", "d_increment", "d_decay"
_CHUNK_FIELDS = {name: ("chunk_values", index) for index, name in enumerate(_CHUNK_VALUES)}


@operand_group
class _AbsMaxProducts(NamedTuple):
    #: The product of both averages after each sample; (row tiles, column tiles, samples).
    abs_max_products: Tensor


@operand_group
class _Chunks(NamedTuple):
    #: Scratch memory; (tiles, chunks, len(_CHUNK_VALUES)).
    chunk_values: Tensor
    chunk_count: int
    column_tile_count: int
    #: The weight of one sample in the running average.
    smoothing_factor: float
    #: 1 once `chunk_values` holds the running averages at which the chunks start.
    has_chunk_starts: int | None = None


class RunningAbsMax:
    """Exponential moving averages of each tile's largest input and largest error.

    Each sample with maximum X updates the average M ← M + τ·(X − M), where τ is
    `(1 - momentum) / batch_size`. A sample with X = 0 is skipped, and M = 0 is initialized to X.

    The recurrence is linear, so chunks of samples run in parallel. A chunk's change is accumulated
    separately from its start value, which also prevents it from being rounded away: in a
    convolution τ is close to the resolution of float32.
    """

    def __init__(self, tiling: Tiling, momentum: float) -> None:
        self.tiling = tiling
        self.momentum = momentum
        self._summary_spec = CellwiseSpec(
            functools.partial(self._add_sample, is_final_pass=False), steps=_count_chunk_samples
        )
        self._final_spec = CellwiseSpec(
            functools.partial(self._add_sample, is_final_pass=True), steps=_count_chunk_samples
        )
        scan_spec = CellwiseSpec(self._scan_chunks, steps=lambda ctx: ctx.load("chunk_count"))
        self._scan_kernel = CellwiseKernel("starts", tiling.per_tile, scan_spec)

    def draw_state(self) -> dict[str, StateTensor]:
        return {
            name: make_state_tensor(Granularity.TILE, self.tiling)
            for name in _AVERAGE_NAMES.values()
        }

    def advance(self, operands: Operands, abs_max: SampleAbsMax, batch_size: int) -> Operands:
        """Update the averages, and return `operands` with the table for `load_product`."""
        chunk_count = math.ceil(operands.get_group(SampleCount).sample_count / _CHUNK_SIZE)
        allocate = abs_max.x_abs_max.new_empty
        operands = operands.extend(_AbsMaxProducts(allocate(abs_max.x_abs_max.shape)))
        chunks = _Chunks(
            chunk_values=allocate(self.tiling.tile_count, chunk_count, len(_CHUNK_VALUES)),
            chunk_count=chunk_count,
            column_tile_count=self.tiling.columns.tile_count,
            smoothing_factor=(1 - self.momentum) / batch_size,
        )
        chunk_operands = operands.extend(abs_max, chunks)
        grid = _get_chunk_grid(self.tiling.tile_count, chunk_count)
        if chunk_count > 1:
            CellwiseKernel("chunks", grid, self._summary_spec)(chunk_operands)
            self._scan_kernel(chunk_operands)
            chunk_operands = chunk_operands.extend(chunks._replace(has_chunk_starts=1))
        CellwiseKernel("peaks", grid, self._final_spec)(chunk_operands)
        return operands

    # Kernel functions

    def clear_state(self, ctx: ElementContext) -> None:
        for name in _AVERAGE_NAMES.values():
            ctx.store(name, ctx.tile, 0.0)

    def load_product(self, ctx: ElementContext) -> Quantity:
        """Return the product of both averages after sample `ctx.step`; 1 while either is 0."""
        return ctx.load("abs_max_products", *ctx.tile, ctx.step)

    def _add_sample(self, ctx: ElementContext, is_final_pass: bool) -> None:
        """Add sample `ctx.step` of chunk `ctx.column` of the tile with flat index `ctx.row`.

        Only the final pass starts from the true average, and stores results.
        """
        chunk = ctx.get_cell(_CHUNK_FIELDS)
        last_sample = ctx.load("sample_count") - 1
        tile = ctx.row // ctx.load("column_tile_count"), ctx.row % ctx.load("column_tile_count")
        sample_index = minimum(ctx.column * _CHUNK_SIZE + ctx.step, last_sample)
        is_first_step = ctx.step == 0
        product = 1.0
        for side, average_name in _AVERAGE_NAMES.items():
            start = getattr(chunk, f"{side}_start")
            increment = getattr(chunk, f"{side}_increment")
            decay = getattr(chunk, f"{side}_decay")
            if not ctx.has("has_chunk_starts"):
                initial_value = ctx.load(average_name, *tile) if is_final_pass else 0.0
                start = where(is_first_step, initial_value, start)
            increment = where(is_first_step, 0.0, increment)
            decay = where(is_first_step, 0.0, decay)
            abs_max = ctx.load(f"{side}_abs_max", *tile, sample_index)
            factor = where(abs_max > 0.0, ctx.load("smoothing_factor"), 0.0)
            start = where(start == 0.0, abs_max, start)
            increment = increment + factor * (abs_max - increment)
            decay = decay + factor * (1 - decay)
            setattr(chunk, f"{side}_start", start)
            setattr(chunk, f"{side}_increment", increment)
            setattr(chunk, f"{side}_decay", decay)
            average = start + (increment - decay * start)
            if is_final_pass:
                with ctx.only_if(sample_index == last_sample):
                    ctx.store(average_name, tile, average)
            product = product * average
        if is_final_pass:
            product = where(product > 0.0, product, 1.0)
            ctx.store("abs_max_products", (*tile, sample_index), product)

    def _scan_chunks(self, ctx: ElementContext) -> None:
        """Replace the first maximum of chunk `ctx.step` by the average at which it starts."""
        chunk_index = ctx.row * ctx.load("column_tile_count") + ctx.column, ctx.step

        def get_address(name: str) -> tuple[Quantity, ...]:
            return *chunk_index, _CHUNK_VALUES.index(name)

        for side, average_name in _AVERAGE_NAMES.items():
            tile = ctx.get_cell({"average": (average_name, None)})
            first_abs_max = ctx.load("chunk_values", *get_address(f"{side}_start"))
            increment = ctx.load("chunk_values", *get_address(f"{side}_increment"))
            decay = ctx.load("chunk_values", *get_address(f"{side}_decay"))
            ctx.store("chunk_values", get_address(f"{side}_start"), tile.average)
            start = where(tile.average == 0.0, first_abs_max, tile.average)
            tile.average = start + (increment - decay * start)


def _count_chunk_samples(ctx: ElementContext) -> Quantity:
    return minimum(ctx.load("sample_count") - ctx.column * _CHUNK_SIZE, _CHUNK_SIZE)


@functools.lru_cache(maxsize=64)
def _get_chunk_grid(tile_count: int, chunk_count: int) -> Tiling:
    return Tiling(Axis((0, tile_count)), Axis((0, chunk_count)))
