"""The Numba back end, for CPUs.

A kernel holds only loops and data movement. It calls the physics as `programs.<name>(...)`, which
`codegen` generates from a trace and LLVM inlines.

| Modules                                   | Contents                                       |
|-------------------------------------------|------------------------------------------------|
| `mvm`, `mvm_kernel`, `tile_view`          | The analog matrix-vector multiplication (MVM)  |
| `gemm`, `gemv`, `packed_operands`         | The MVM's dot products                         |
| `pulse_trains`, `pulse_update`            | The pulsed update                              |
| `cellwise`, `abs_max`, `outer`, `compare` | The other operations of `Backend`              |
| `blocks`, `random`, `simd`                | Data movement, random numbers and SIMD types   |
| `codegen`, `device_functions`, `compiler` | Code generation and the kernel cache           |
| `runtime`, `launches`, `threads`          | The calling convention, launches and threading |

These terms are used throughout:

- tile: one physical array of the crossbar.
- vector: one input of an MVM, such as a sample of the batch or a patch of an image.
- line: one row or column of a tile, and so one element of each vector.
- lane: one of the 16 positions of a SIMD value. A lane group is 16 vectors, one per lane.
- block: the elements of a lane group, in the layout (line, lane).
- item: the unit of work that a thread claims.
- coordinates: `(output, input, output tile, input tile, step)`, which tell a program where it runs.
  An MVM passes the vector index as the step. Unused entries are 0.
"""

import torch

from ohmtorch.backends.cpu.abs_max import compute_abs_max
from ohmtorch.backends.cpu.cellwise import run_cellwise
from ohmtorch.backends.cpu.compare import compare_bits, update_checksum
from ohmtorch.backends.cpu.mvm import compute_mvm
from ohmtorch.backends.cpu.outer import compute_outer_product
from ohmtorch.backends.cpu.pulse_update import apply_pulses

__all__ = [
    "apply_pulses",
    "compare_bits",
    "compute_abs_max",
    "compute_mvm",
    "compute_outer_product",
    "get_launch_context",
    "run_cellwise",
    "update_checksum",
]

HAS_DEVICE_FLAGS = False


def get_launch_context(device: torch.device) -> int:
    """Return the thread count, which decides how a launch is divided into items."""
    return torch.get_num_threads()
