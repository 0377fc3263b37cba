"""The outer product of inputs and output gradients, as each tile receives them.

    result[i, j] = sum over vectors v of f_d(d[v, i]) * f_x(x[v, j])

The transforms f_x and f_d come from two specs and may differ from tile to tile. The kernel applies
one of them and writes a buffer with the layout (tile, line, vector). `backends.outer` multiplies
the two buffers with `torch.bmm`. One item is one tile and up to 64 vectors, one vector per lane.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ohmtorch.backends.arguments import AxisDescriptor, Float32Pointer, Int64Pointer, describe_axis
from ohmtorch.backends.cpu.blocks import RUN_TABLE_SIZE, load_block
from ohmtorch.backends.cpu.runtime import Kernel, ceil_divide
from ohmtorch.backends.cpu.simd.lanes import (
    load,
    make_index_range,
    make_prefix_mask,
    offset_pointer,
    store_masked,
)
from ohmtorch.backends.cpu.simd.llvm import LANES
from ohmtorch.backends.outer import sum_outer_products
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.lowering import trace_input_transform
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import InputTransformSpec

_VECTORS_PER_ITEM = 4 * LANES


class _Scratch(NamedTuple):
    input_block: Float32Pointer
    runs: Int64Pointer


class _Arguments(NamedTuple):
    #: Its shape is (tile_count, max_line_count, line_stride).
    result: Float32Pointer
    max_line_count: int
    line_stride: int
    first_vector: int
    end_vector: int
    tile_count: int
    column_tile_count: int
    group_count: int
    is_transposed: int


def _transform_kernel(
    programs: Any,
    operand_words: Int64Pointer,
    item: int,
    scratch: _Scratch,
    source: AxisDescriptor,
    arguments: _Arguments,
) -> None:
    """result[tile, line, v - first_vector] = f(element `line` of the tile's part of vector v)."""
    tile_index = item % arguments.tile_count
    start = arguments.first_vector + item // arguments.tile_count * _VECTORS_PER_ITEM
    output_tile = tile_index // arguments.column_tile_count
    input_tile = tile_index % arguments.column_tile_count
    if arguments.is_transposed:
        output_tile, input_tile = input_tile, output_tile
    first_input = source.edges[input_tile]
    group = tile_index * arguments.group_count // arguments.tile_count
    input_count = source.edges[input_tile + 1] - first_input
    block = scratch.input_block
    for vector in range(start, min(start + _VECTORS_PER_ITEM, arguments.end_vector), LANES):
        lane_count = min(LANES, arguments.end_vector - vector)
        tile_offset = tile_index * arguments.max_line_count * arguments.line_stride
        target = offset_pointer(arguments.result, tile_offset + vector - arguments.first_vector)
        load_block(source, group, vector, lane_count, first_input, input_count, block, scratch.runs)
        for line in range(input_count):
            coordinates = (0, first_input + line, output_tile, input_tile, make_index_range(vector))
            values = load(block, line * LANES)
            statistics = programs.make_zero_statistics()
            mask = make_prefix_mask(lane_count)
            (values,) = programs.encode_input(
                operand_words, coordinates, values, statistics, 0, mask
            )
            store_masked(target, line * arguments.line_stride, values, mask)


def _transform_vectors(
    spec: InputTransformSpec,
    tiling: Tiling,
    vectors: Vectors,
    first_vector: int,
    end_vector: int,
    operands: Operands,
) -> Tensor:
    """Return a range of transformed vectors as (tile, line, vector), with uninitialized padding."""

    def compile_kernel() -> Kernel:
        return Kernel(_transform_kernel, trace_input_transform(spec, operands))

    kernel = spec.get_compiled(("numba", *operands), compile_kernel)
    max_line_count = (tiling.rows if spec.transposed else tiling.columns).max_tile_size
    vector_count = end_vector - first_vector
    # A stride of an odd number of cache lines maps consecutive lines to different cache sets.
    line_stride = (ceil_divide(vector_count, LANES) | 1) * LANES
    result = vectors.data.new_empty(tiling.tile_count, max_line_count, line_stride)
    arguments = _Arguments(
        result=result.data_ptr(),
        max_line_count=max_line_count,
        line_stride=line_stride,
        first_vector=first_vector,
        end_vector=end_vector,
        tile_count=tiling.tile_count,
        column_tile_count=tiling.columns.tile_count,
        group_count=tiling.groups,
        is_transposed=spec.transposed,
    )
    scratch_sizes = _Scratch(input_block=max_line_count * LANES, runs=RUN_TABLE_SIZE)
    source = describe_axis(vectors, tiling, rows=spec.transposed)
    item_count = tiling.tile_count * ceil_divide(vector_count, _VECTORS_PER_ITEM)
    kernel.run(item_count, scratch_sizes, (*source, *arguments), operands)
    return result


def compute_outer_product(
    specs: tuple[InputTransformSpec, InputTransformSpec],
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    operands: Operands,
) -> Tensor:
    """Return the sum of outer products, with the shape of the weights. `specs` is (f_x, f_d)."""
    x_spec, d_spec = specs

    def transform_range(first_vector: int, end_vector: int) -> tuple[Tensor, Tensor]:
        return (
            _transform_vectors(x_spec, tiling, x, first_vector, end_vector, operands),
            _transform_vectors(d_spec, tiling, d, first_vector, end_vector, operands),
        )

    bytes_per_vector = (
        4 * tiling.tile_count * (tiling.rows.max_tile_size + tiling.columns.max_tile_size)
    )
    return sum_outer_products(transform_range, bytes_per_vector, tiling, x, d)
