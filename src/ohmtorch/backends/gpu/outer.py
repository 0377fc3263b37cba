"""Outer products. The vectors are packed as bfloat16 terms, and one `torch.bmm` sums them all.

Memory: x and d are each packed as (tile, term pair, vector, line) by `packed_operands.py`. The
product contracts the term pairs together with the vectors.
"""

import torch
from torch import Tensor

from ohmtorch.backends.arguments import describe_axis
from ohmtorch.backends.gpu.addressing import get_alignment, get_layout_kind
from ohmtorch.backends.gpu.mvm_arguments import create_mvm_arguments
from ohmtorch.backends.gpu.packed_operands import (
    Plane,
    describe_packed_operand,
    describe_planes,
    pack_inputs,
)
from ohmtorch.backends.gpu.runtime import get_launcher
from ohmtorch.backends.outer import sum_outer_products
from ohmtorch.layout.rounding import round_up
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.graph import Trace
from ohmtorch.tracing.lowering import trace_input_transform
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import InputTransformSpec

#: The pairs (x term, d term) whose products are summed. The first three leave a relative error
#: of 3e-6.
_TERM_PAIRS = ((0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0))
#: Matrices with fewer cells use all pairs, because their cost is negligible.
_SMALL_MATRIX_CELL_COUNT = 2**14


def compute_outer_product(
    specs: tuple[InputTransformSpec, InputTransformSpec],
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
    operands: Operands,
) -> Tensor:
    """Implement `Backend.compute_outer_product`."""
    x_spec, d_spec = specs
    pair_count = 6 if tiling.rows.size * tiling.columns.size < _SMALL_MATRIX_CELL_COUNT else 3

    def pack_chunk(first_vector: int, end_vector: int) -> tuple[Tensor, Tensor]:
        vector_range = range(first_vector, end_vector)
        packed_x = _pack_vectors(x_spec, tiling, x, d, vector_range, pair_count, operands)
        packed_d = _pack_vectors(d_spec, tiling, d, x, vector_range, pair_count, operands)
        return packed_x, packed_d

    lines_per_tile = tiling.rows.max_tile_size + tiling.columns.max_tile_size
    bytes_per_vector = 2 * pair_count * tiling.tile_count * lines_per_tile
    return sum_outer_products(pack_chunk, bytes_per_vector, tiling, x, d)


def _pack_vectors(
    spec: InputTransformSpec,
    tiling: Tiling,
    vectors: Vectors,
    other_factor: Vectors,
    vector_range: range,
    pair_count: int,
    operands: Operands,
) -> Tensor:
    """Return `vectors[vector_range]` after the spec's transform, packed for each tile."""
    transposed = spec.transposed

    def create_trace() -> Trace:
        trace = trace_input_transform(spec, operands)
        terms = [d_term if transposed else x_term for x_term, d_term in _TERM_PAIRS[:pair_count]]
        planes = describe_planes("input", [Plane(factor=0, term=term) for term in terms])
        return Trace(trace.programs, **trace.constexprs, **planes, has_shared_inputs=False)

    launcher = get_launcher(spec, vectors.data.device, operands, create_trace, variant=pair_count)
    line_count = (tiling.rows if transposed else tiling.columns).max_tile_size
    shape = (tiling.tile_count, pair_count, len(vector_range), round_up(line_count, 8))
    buffer = vectors.data.new_empty(shape, dtype=torch.bfloat16)
    input_axis = describe_axis(vectors, tiling, transposed)
    output_axis = describe_axis(other_factor, tiling, not transposed)
    unused_address = buffer.data_ptr()  # the kernel reads neither vector state nor weights
    arguments = create_mvm_arguments(tiling, vectors.vector_count, unused_address, unused_address)
    layout_kind = get_layout_kind(vectors.layout)
    pack_inputs(
        launcher,
        launcher.bind_operands(operands),
        input_axis,
        output_axis,
        arguments._replace(first_vector=vector_range.start, end_vector=vector_range.stop),
        describe_packed_operand(buffer),
        layout_kind,
        get_alignment(tiling, layout_kind, input_axis.data),
    )
    return buffer
