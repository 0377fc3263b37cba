"""Device functions for chain kernels, which handle few cells with many sequential events each.

A chain kernel works on blocks of shape (cells, 32). A warp handles one cell, and each lane one of
its next 32 events. Everything that does not depend on the cell's state is computed for all 32
events in parallel, and only the state is passed from lane to lane.

A cell's state is a tuple of blocks. `CHANGED[i]` tells whether an event can change element i; the
other elements are equal in all lanes and need no shuffle.
"""

import triton
import triton.language as tl

from ohmtorch.backends.gpu.device_functions import INTERPRETED

#: Chain kernels are used up to this cell count, about the resident warps of a large GPU.
MAX_CHAIN_CELL_COUNT = 2**12
#: The interpreter's time depends on the number of programs, and hardly on their size.
CELLS_PER_PROGRAM = 64 if INTERPRETED else 1


@triton.jit
def gather_state(state: tl.tuple, source_lanes: tl.tensor, CHANGED: tl.constexpr) -> tl.tuple:
    """Return, in each lane, the state of the lane `source_lanes`."""
    gathered = ()
    for index in tl.static_range(len(state)):
        value = tl.gather(state[index], source_lanes, 1) if CHANGED[index] else state[index]
        gathered = gathered + (value,)
    return gathered


@triton.jit
def get_state_after(
    initial_state: tl.tuple, lane_states: tl.tuple, event_count: tl.tensor, CHANGED: tl.constexpr
) -> tl.tuple:
    """Return the state after `event_count` events. `lane_states` follows each lane's event."""
    gathered = gather_state(lane_states, tl.maximum(event_count - 1, 0), CHANGED)
    state = ()
    for index in tl.static_range(len(initial_state)):
        if CHANGED[index]:
            state = state + (tl.where(event_count > 0, gathered[index], initial_state[index]),)
        else:
            state = state + (initial_state[index],)
    return state


@triton.jit
def count_lanes(condition: tl.tensor) -> tl.tensor:
    """Return, in each lane, the number of the cell's lanes in which `condition` is true."""
    return tl.broadcast_to(tl.sum(condition.to(tl.int32), 1, keep_dims=True), condition.shape)
