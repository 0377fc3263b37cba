"""The Triton back end, for NVIDIA GPUs. No function here synchronizes with the GPU.

Every kernel has a one-dimensional grid and the signature

    kernel(operands, *named tuples, TRACE, *constants)

`TRACE` holds the traced programs and the constexprs of one kernel spec (see `tracing/lowering.py`),
and `operands` holds the run-time arguments of those programs as 64-bit words. A traced program is
called as `TRACE.name(operands, coordinates, ..., mask)`. The loads in it are unmasked, so a kernel
clamps the coordinates of inactive lanes to valid ones.

A line is a row or a column of the crossbar. A "program" of a grid is a CUDA thread block.
"""

from ohmtorch.backends.gpu.abs_max import compute_abs_max
from ohmtorch.backends.gpu.cellwise import run_cellwise
from ohmtorch.backends.gpu.compare import compare_bits, update_checksum
from ohmtorch.backends.gpu.mvm import compute_mvm
from ohmtorch.backends.gpu.outer import compute_outer_product
from ohmtorch.backends.gpu.pulse_update import apply_pulses
from ohmtorch.backends.gpu.runtime import get_launch_context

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

HAS_DEVICE_FLAGS = True
