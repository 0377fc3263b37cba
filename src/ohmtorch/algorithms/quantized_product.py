"""The sum of outer products of vectors that are each rounded to a few levels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.samples import (
    Samples,
    advance_rng_to_sample,
    compute_sample_abs_max,
    load_scaled_error,
    load_scaled_input,
)
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, clamp, is_finite, rint, where

#: Samples are processed in chunks whose `_QuantizedVectors` have at most this many elements.
_MAX_CHUNK_ELEMENTS = 2**22


@operand_group
class _QuantizedVectors(NamedTuple):
    #: (row tiles, samples, columns)
    quantized_inputs: Tensor
    #: (column tiles, samples, rows)
    quantized_errors: Tensor


class Quantizer(NamedTuple):
    """Rounds the part of a vector that one tile receives.

    The step is the part's largest magnitude divided by `bin_count // 2`.
    """

    #: 0 disables rounding.
    bin_count: int
    is_stochastic: bool

    def quantize_value(
        self, ctx: ElementContext, value: Quantity, lines: Lines, abs_max_name: str
    ) -> Quantity:
        """Round one element; `abs_max_name` is its vector's field of `SampleAbsMax`."""
        if not self.bin_count:
            return value
        max_level = float(self.bin_count // 2)
        step = ctx.load(abs_max_name, *ctx.tile, ctx.load("first_sample") + ctx.step) / max_level
        dither = lines.get_stream(ctx).uniform() - 0.5 if self.is_stochastic else 0.0
        rounded = step * clamp(rint(value / step + dither), -max_level, max_level)
        return where((step > 0.0) & is_finite(value), rounded, value)


class QuantizedProduct:
    """The weight gradient of mixed precision under `n_x_bins` or `n_d_bins`."""

    def __init__(
        self, tiling: Tiling, input_quantizer: Quantizer, error_quantizer: Quantizer
    ) -> None:
        self.tiling = tiling
        self.input_quantizer = input_quantizer
        self.error_quantizer = error_quantizer
        self._columns = Lines(tiling, are_columns=True)
        self._rows = Lines(tiling, are_columns=False)
        self._input_kernel = self._columns.make_kernel("x", self._quantize_input, _count_samples)
        self._error_kernel = self._rows.make_kernel("d", self._quantize_error, _count_samples)

    def compute_gradient(self, operands: Operands, samples: Samples) -> Tensor:
        """Return the sum of the outer products. `operands` needs the scales and a `RandomKey`."""
        rows = self.tiling.rows
        columns = self.tiling.columns
        x = samples.x.data
        sample_count = samples.x.vector_count
        operands = operands.extend(compute_sample_abs_max(operands, samples, self.tiling))
        elements_per_sample = rows.tile_count * columns.size + columns.tile_count * rows.size
        chunk_size = max(1, _MAX_CHUNK_ELEMENTS // elements_per_sample)
        total = x.new_zeros(())
        for start in range(0, sample_count, chunk_size):
            stop = min(start + chunk_size, sample_count)
            inputs = x.new_empty(rows.tile_count, stop - start, columns.size)
            errors = x.new_empty(columns.tile_count, stop - start, rows.size)
            chunk_operands = advance_rng_to_sample(operands, start).extend(
                samples.gather_matrices(start, stop, self.tiling), _QuantizedVectors(inputs, errors)
            )
            self._input_kernel(chunk_operands, backend_tensor=x)
            self._error_kernel(chunk_operands, backend_tensor=x)
            errors_by_tile = rows.pad_tiles(errors, 2, repeat=False)
            inputs_by_tile = columns.pad_tiles(inputs, 2, repeat=False)
            # r, c: row and column tile; i, j: row and column within the tile; s: sample
            total = total + torch.einsum("csri,rscj->ricj", errors_by_tile, inputs_by_tile)
        return columns.unpad_tiles(rows.unpad_tiles(total, 0), 1)

    def _quantize_input(self, ctx: ElementContext) -> None:
        x = load_scaled_input(ctx, ctx.step)
        x = self.input_quantizer.quantize_value(ctx, x, self._columns, "x_abs_max")
        ctx.store("quantized_inputs", (ctx.row_tile, ctx.step, ctx.column), x)

    def _quantize_error(self, ctx: ElementContext) -> None:
        d = load_scaled_error(ctx, ctx.step)
        d = self.error_quantizer.quantize_value(ctx, d, self._rows, "d_abs_max")
        ctx.store("quantized_errors", (ctx.column_tile, ctx.step, ctx.row), d)


def _count_samples(ctx: ElementContext) -> Quantity:
    return ctx.load("matrix_sample_count")
