"""Reads single lines of an array with one-hot vectors."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.backends import get_backend
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Layout, Vectors
from ohmtorch.readout.parameters import (
    BoundManagementType,
    IOParameters,
    disable_management,
    is_finite_bound,
)
from ohmtorch.readout.periphery import Periphery, draw_periphery, get_variation_granularity
from ohmtorch.readout.product import compute_analog_product
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, minimum, to_float
from ohmtorch.tracing.random import SeededStream, compute_rng_offset
from ohmtorch.tracing.specs import MVMContext, MVMSpec, Precision, Tolerance

#: Output noise is assumed to stay within this many standard deviations.
_MAX_NOISE_DEVIATIONS = 8


@operand_group
class _ReadResults(NamedTuple):
    #: Receives the outputs of `read_matrix`; (tiles on `Lines.axis`, vectors, line length).
    read_results: Tensor


@operand_group
class _OneHotCount(NamedTuple):
    #: The number of one-hot vectors that `read_matrix` has applied.
    one_hot_count: int


class _OneHotReductions:
    """Implements `Reductions` for a one-hot input, where each sum has a single term."""

    def reduce_max(self, value: Quantity) -> Quantity:
        return value

    def reduce_sum(self, value: Quantity) -> Quantity:
        return value

    def dot(
        self,
        weight: Quantity,
        value: Quantity,
        precision: Precision,
        leeway: Tolerance | None = None,
    ) -> Quantity:
        return weight * value


class LineReader:
    """Simulates the analog read of a line.

    Usually the result for a cell depends on that cell alone, and `read_cell` computes it inside a
    cellwise kernel. Input noise and bound management couple the cells of a tile. Then
    `read_matrix` computes a full matrix-vector product first, and `read_cell` loads its result.

    Args:
        prefix: The prefix of the buffer names.
        io: The settings of the read.
        lines: The lines that are read.
        load_vector_index: Returns the index of the one-hot vector that reads a line.
        max_weight: A bound on the weights. If no output can saturate, bound management is skipped.
    """

    def __init__(
        self,
        prefix: str,
        io: IOParameters,
        lines: Lines,
        load_vector_index: Callable[[ElementContext], Quantity],
        max_weight: float = 0.0,
    ) -> None:
        self.prefix = prefix
        self.lines = lines
        self.load_vector_index = load_vector_index
        max_output = max_weight + _MAX_NOISE_DEVIATIONS * io.out_noise
        may_saturate = is_finite_bound(io.out_bound) and io.out_bound < max_output
        may_repeat = may_saturate and io.bound_management is not BoundManagementType.NONE
        self.io = io if may_repeat else disable_management(io, noise=False)
        self.is_coupled = not io.is_exact and (bool(io.inp_noise) or may_repeat)
        self._mvm_spec = MVMSpec(self._read_line, transposed=not lines.are_columns)
        self._ungrouped_tiling = Tiling(lines.tiling.rows, lines.tiling.columns)
        self._input_layout = Layout(lines.axis.size)
        self._output_layout = Layout(lines.cross_axis.size)

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        """Return the fixed variation of the read periphery."""

        def make_stream(name: str, shape: tuple[int, ...]) -> SeededStream:
            return SeededStream(seed, self.prefix + name, shape)

        transposed = not self.lines.are_columns
        variation = draw_periphery(self.io, self.lines.tiling, transposed, make_stream)
        return {
            self.prefix + name: StateTensor(get_variation_granularity(name, transposed), value)
            for name, value in variation.items()
        }

    def read_matrix(
        self, operands: Operands, matrix: Tensor, vector_count: int, result_name: str
    ) -> Operands:
        """If the cells are coupled, read `matrix` with `vector_count` one-hot vectors.

        Returns:
            The operands for `read_cell`, with the results under `result_name`.
        """
        if not self.is_coupled:
            return operands
        line_count = self.lines.axis.size
        line_length = self.lines.cross_axis.size
        results = matrix.new_empty(self.lines.axis.tile_count, vector_count, line_length)
        # Both stay unused: `_read_line` generates its inputs, and stores each tile's outputs.
        x = Vectors(matrix.new_empty(vector_count, line_count), self._input_layout, vector_count)
        y = Vectors(matrix.new_empty(vector_count, line_length), self._output_layout, vector_count)
        mvm_operands = operands.extend(_ReadResults(results))
        mvm_operands = mvm_operands.advance_rng(compute_rng_offset(result_name))
        backend = get_backend(matrix)
        backend.compute_mvm(self._mvm_spec, self._ungrouped_tiling, matrix, x, y, mvm_operands)
        return operands.extend_buffers({result_name: results}).extend(_OneHotCount(vector_count))

    # Kernel functions

    def read_cell(self, ctx: ElementContext, weight: Quantity, result_name: str) -> Quantity:
        """Return this cell's output in the read of its line, given its apparent `weight`."""
        ctx.transposed = not self.lines.are_columns
        if self.is_coupled:
            vector_index = minimum(self.load_vector_index(ctx), ctx.load("one_hot_count") - 1)
            return ctx.load(result_name, ctx.input_tile, vector_index, ctx.output)
        line_stream = self.lines.get_stream(ctx)
        cell_stream = ctx.get_element_stream()
        mvm = MVMContext(ctx, _OneHotReductions(), 1.0, weight, 0, line_stream, cell_stream)
        return compute_analog_product(self.io, mvm, 1.0, Periphery(ctx, self.prefix)).value

    def _read_line(self, mvm: MVMContext) -> tuple[Quantity, Quantity]:
        ctx = mvm.ctx
        x = to_float(self.load_vector_index(ctx) == ctx.step)
        periphery = Periphery(ctx, self.prefix)
        output, _, should_repeat, _ = compute_analog_product(self.io, mvm, x, periphery)
        ctx.store("read_results", (ctx.input_tile, ctx.step, ctx.output), output)
        return output, should_repeat
