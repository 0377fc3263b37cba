"""Per-vector statistics over the inputs of each tile, such as the absolute maximum.

    result[tile, vector] = max (or sum) over the tile's inputs j of f(x[vector, j])

The spec supplies f. One item is one tile and up to 64 vectors. Each lane holds one vector, so the
reduction is a loop over lines with no horizontal operation. The MVM kernel shares that loop.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ohmtorch.backends.arguments import AxisDescriptor, Float32Pointer, Int64Pointer, describe_axis
from ohmtorch.backends.cpu.blocks import RUN_TABLE_SIZE, load_block
from ohmtorch.backends.cpu.device_functions import device_function
from ohmtorch.backends.cpu.runtime import Kernel, ceil_divide
from ohmtorch.backends.cpu.simd.lanes import load, make_index_range, make_prefix_mask, store_masked
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.backends.cpu.tile_view import TileView
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.lowering import trace_abs_max
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import AbsMaxSpec

_VECTORS_PER_ITEM = 4 * LANES


class _Scratch(NamedTuple):
    input_block: Float32Pointer
    runs: Int64Pointer


class _Arguments(NamedTuple):
    #: (tile, vector)
    result: Float32Pointer
    vector_count: int
    tile_count: int
    column_tile_count: int
    group_count: int
    is_transposed: int


@device_function
def compute_statistics(
    programs: Any,
    operand_words: Int64Pointer,
    tile: TileView,
    first_vector: int,
    block: Float32Pointer,
    mask: int,
) -> Any:
    """Reduce the lines of `block`, and return a tuple with 16 lanes per statistic."""
    statistics = programs.make_zero_statistics()
    for line in range(tile.input_count):
        vectors = make_index_range(first_vector)
        coordinates = (0, tile.first_input + line, tile.output_tile, tile.input_tile, vectors)
        values = load(block, line * LANES)
        statistics = programs.update_statistics(
            operand_words, coordinates, values, statistics, mask
        )
    return statistics


def _abs_max_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: _Scratch,
    source: AxisDescriptor,
    arguments: _Arguments,
) -> None:
    tile_index = item % arguments.tile_count
    start = item // arguments.tile_count * _VECTORS_PER_ITEM
    output_tile = tile_index // arguments.column_tile_count
    input_tile = tile_index % arguments.column_tile_count
    if arguments.is_transposed:
        output_tile, input_tile = input_tile, output_tile
    first_input = source.edges[input_tile]
    group = tile_index * arguments.group_count // arguments.tile_count
    input_count = source.edges[input_tile + 1] - first_input
    tile = TileView(
        flat_index=tile_index,
        output_tile=output_tile,
        input_tile=input_tile,
        first_output=0,
        first_input=first_input,
        output_count=0,
        input_count=input_count,
        first_vector=0,
        vector_count=0,
        group=group,
    )
    block = scratch.input_block
    for vector in range(start, min(start + _VECTORS_PER_ITEM, arguments.vector_count), LANES):
        lane_count = min(LANES, arguments.vector_count - vector)
        load_block(source, group, vector, lane_count, first_input, input_count, block, scratch.runs)
        mask = make_prefix_mask(lane_count)
        statistic = compute_statistics(programs, operand_words, tile, vector, block, mask)[0]
        offset = tile_index * arguments.vector_count + vector
        store_masked(arguments.result, offset, statistic, mask)


def compute_abs_max(
    spec: AbsMaxSpec, tiling: Tiling, inputs: Vectors, operands: Operands
) -> Tensor:
    """Return the statistic of `spec`, with the shape (row tiles, column tiles, vectors)."""

    def compile_kernel() -> Kernel:
        return Kernel(_abs_max_kernel, trace_abs_max(spec, operands))

    kernel = spec.get_compiled(("numba", *operands), compile_kernel)
    result = inputs.data.new_empty(*tiling.grid, inputs.vector_count)
    arguments = _Arguments(
        result=result.data_ptr(),
        vector_count=inputs.vector_count,
        tile_count=tiling.tile_count,
        column_tile_count=tiling.columns.tile_count,
        group_count=tiling.groups,
        is_transposed=spec.transposed,
    )
    input_axis = tiling.rows if spec.transposed else tiling.columns
    scratch_sizes = _Scratch(input_block=input_axis.max_tile_size * LANES, runs=RUN_TABLE_SIZE)
    source = describe_axis(inputs, tiling, rows=spec.transposed)
    item_count = tiling.tile_count * ceil_divide(inputs.vector_count, _VECTORS_PER_ITEM)
    kernel.run(item_count, scratch_sizes, (*source, *arguments), operands)
    return result
