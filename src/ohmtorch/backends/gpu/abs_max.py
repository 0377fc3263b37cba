"""Reduces each vector over the inputs of each tile, to a maximum or a sum.

This is both `compute_abs_max` and the first pass of an MVM, which needs such statistics to scale
its inputs.

Grid: (block of vectors, tile), with the last index varying fastest.

Loop: over the tile's input lines, `BLOCK_LINES` at a time, with the statistics in registers.

Memory: the results go to `vector_state`; see `mvm_arguments.py`.
"""

import triton
import triton.language as tl
from torch import Tensor

from ohmtorch.backends.arguments import AxisDescriptor, describe_axis
from ohmtorch.backends.gpu.addressing import (
    MATRIX,
    get_layout_kind,
    get_vector_pointers,
    load_lines,
    load_tile_bounds,
)
from ohmtorch.backends.gpu.mvm_arguments import (
    MVMArguments,
    create_mvm_arguments,
    get_state_pointers,
)
from ohmtorch.backends.gpu.runtime import Launcher, LaunchOptions, get_launcher
from ohmtorch.layout.rounding import divide_up
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.lowering import trace_abs_max
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import AbsMaxSpec

#: Block shapes (vectors, lines). Each is long in the dimension that is contiguous in memory.
_MATRIX_BLOCK_SHAPE = (8, 256)
_IMAGE_BLOCK_SHAPE = (128, 16)


@triton.jit
def _statistics_kernel(
    operands: tl.tuple,
    input_axis: AxisDescriptor,
    arguments: MVMArguments,
    TRACE: tl.constexpr,
    LAYOUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ZEROED_FIELD_COUNT: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """vector_state[s, tile, v] = max or sum over the tile's inputs j of f_s(x[v, j]).

    The trace defines f_s and the reduction. The next `ZEROED_FIELD_COUNT` fields are set to 0.
    """
    tile = tl.program_id(0) % arguments.tile_count
    first_vector = tl.program_id(0) // arguments.tile_count * BLOCK_VECTORS
    vectors = first_vector + tl.arange(0, BLOCK_VECTORS)[:, None]
    clamped_vectors = tl.minimum(vectors, arguments.vector_count - 1)
    output_tile = tile // arguments.column_tile_count
    input_tile = tile % arguments.column_tile_count
    if TRANSPOSED:
        output_tile, input_tile = input_tile, output_tile
    start, end = load_tile_bounds(input_axis, input_tile, 1)
    group = tile // (arguments.tile_count // arguments.group_count)
    vector_pointers = get_vector_pointers(input_axis, group, clamped_vectors, LAYOUT, 1)

    statistics = ()
    for _ in tl.static_range(TRACE.statistic_count):
        statistics = statistics + (tl.zeros([BLOCK_VECTORS, 1], tl.float32),)
    for first_line in range(start, end, BLOCK_LINES):
        lines = first_line + tl.arange(0, BLOCK_LINES)[None, :]
        coordinates = (0, tl.minimum(lines, end - 1), output_tile, input_tile, clamped_vectors)
        values = load_lines(input_axis, vector_pointers, lines, end, LAYOUT)
        statistics = TRACE.update_statistics(operands, coordinates, values, statistics, lines < end)

    for field in tl.static_range(TRACE.statistic_count):
        pointers = get_state_pointers(arguments, field, tile, vectors)
        tl.store(pointers, statistics[field], vectors < arguments.vector_count)
    for field in tl.static_range(ZEROED_FIELD_COUNT):
        pointers = get_state_pointers(arguments, TRACE.statistic_count + field, tile, vectors)
        tl.store(pointers, 0.0, vectors < arguments.vector_count)


def compute_statistics(
    launcher: Launcher,
    operand_words: tuple[int, ...],
    input_axis: AxisDescriptor,
    arguments: MVMArguments,
    layout_kind: int,
    transposed: bool,
    zeroed_field_count: int = 0,
) -> None:
    """Fill the statistics in `arguments.vector_state`, and zero the fields that follow them."""
    is_matrix = layout_kind == MATRIX.value
    block_vectors, block_lines = _MATRIX_BLOCK_SHAPE if is_matrix else _IMAGE_BLOCK_SHAPE
    launcher.launch(
        _statistics_kernel,
        divide_up(arguments.vector_count, block_vectors) * arguments.tile_count,
        LaunchOptions(warp_count=4),
        (operand_words, input_axis, arguments),
        layout_kind,
        transposed,
        zeroed_field_count,
        block_vectors,
        block_lines,
    )


def compute_abs_max(
    spec: AbsMaxSpec, tiling: Tiling, inputs: Vectors, operands: Operands
) -> Tensor:
    """Implement `Backend.compute_abs_max`."""
    launcher = get_launcher(
        spec, inputs.data.device, operands, lambda: trace_abs_max(spec, operands)
    )
    result = inputs.data.new_empty(*tiling.grid, inputs.vector_count)
    address = result.data_ptr()  # also the address of the weights, which are not read
    compute_statistics(
        launcher,
        launcher.bind_operands(operands),
        describe_axis(inputs, tiling, spec.transposed),
        create_mvm_arguments(tiling, inputs.vector_count, address, address),
        get_layout_kind(inputs.layout),
        spec.transposed,
    )
    return result
