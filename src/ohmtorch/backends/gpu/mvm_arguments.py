"""The arguments and the per-vector state that the kernels of one MVM share.

Memory: `vector_state` is a float32 tensor (field, tile, vector). Its first fields are the trace's
statistics, such as the largest |input|. If the trace can repeat a vector (bound management), the
three fields below follow them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ohmtorch.backends.arguments import Float32Pointer
from ohmtorch.layout.tiling import Tiling

#: The index of the vector's current attempt, from 0.
ATTEMPT = tl.constexpr(0)
#: 1 if an output of the current attempt has requested a repeat.
REPEAT_REQUEST = tl.constexpr(1)
#: At the first vector of a block: the number of programs that have finished that block.
ARRIVAL_COUNT = tl.constexpr(2)
REPEAT_FIELD_COUNT = 3


class MVMArguments(NamedTuple):
    vector_state: Float32Pointer
    #: (row, column)
    weights: Float32Pointer
    vector_count: int
    #: The range of vectors of this launch.
    first_vector: int
    end_vector: int
    tile_count: int
    column_tile_count: int
    group_count: int
    output_blocks_per_tile: int = 0
    #: The vector whose outputs are stored at index 0 of the output tensor.
    output_origin: int = 0
    #: 1 if an earlier launch has made the first attempts, so that only repeats remain.
    repeats_only: int = 0


def create_mvm_arguments(
    tiling: Tiling, vector_count: int, state_address: int, weights_address: int
) -> MVMArguments:
    """Return the arguments for a launch on all vectors."""
    return MVMArguments(
        vector_state=state_address,
        weights=weights_address,
        vector_count=vector_count,
        first_vector=0,
        end_vector=vector_count,
        tile_count=tiling.tile_count,
        column_tile_count=tiling.columns.tile_count,
        group_count=tiling.groups,
    )


@triton.jit
def get_state_pointers(
    arguments: MVMArguments, field: tl.tensor, tile: tl.tensor, vectors: tl.tensor
) -> tl.tensor:
    """Return the pointers to `vector_state[field, tile, vectors]`."""
    row = tile.to(tl.int64) + field * arguments.tile_count
    return arguments.vector_state + row * arguments.vector_count + vectors


@triton.jit
def load_statistics(
    arguments: MVMArguments, tile: tl.tensor, vectors: tl.tensor, TRACE: tl.constexpr
) -> tl.tuple:
    statistics = ()
    for field in tl.static_range(TRACE.statistic_count):
        statistics = statistics + (tl.load(get_state_pointers(arguments, field, tile, vectors)),)
    return statistics
