"""A GPU's architecture, and its limits on the on-chip memory of one kernel.

Triton checks these limits in its launcher, which a launch through CUDA's driver bypasses.
"""

from typing import NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from ohmtorch.backends.gpu.compiler import KernelBinary
from ohmtorch.backends.gpu.device_functions import INTERPRETED
from ohmtorch.errors import CudaError

TENSOR_MEMORY_COLUMNS = 512
_H100_SHARED_BYTES = 227 * 1024


class ResourceLimitError(CudaError):
    """`kernel` exceeds a memory limit when compiled with these `constants`."""

    def __init__(
        self, message: str, kernel: object = None, constants: tuple[int, ...] = ()
    ) -> None:
        super().__init__(message)
        self.kernel = kernel
        self.constants = constants


class DeviceLimits(NamedTuple):
    #: None in Triton's interpreter.
    target: GPUTarget | None
    shared_bytes: int

    def describe_excess(self, binary: KernelBinary) -> str | None:
        """Return an error message if `binary` exceeds a limit, and otherwise None."""
        for unit, required, limit in (
            ("bytes of shared memory", binary.shared_bytes, self.shared_bytes),
            ("columns of tensor memory", binary.tensor_memory_columns, TENSOR_MEMORY_COLUMNS),
        ):
            if required > limit:
                return f"{binary.name} requires {required} {unit}; the GPU's limit is {limit}"
        return None


def get_device_limits(device: torch.device) -> DeviceLimits:
    """Return the limits of `device`. The interpreter has those of an H100."""
    if device.type != ("cpu" if INTERPRETED else "cuda"):
        raise CudaError(f"the Triton back end cannot run on {device}")
    if INTERPRETED:
        return DeviceLimits(None, _H100_SHARED_BYTES)
    properties = torch.cuda.get_device_properties(device)
    target = GPUTarget("cuda", 10 * properties.major + properties.minor, 32)
    shared_bytes = getattr(properties, "shared_memory_per_block_optin", _H100_SHARED_BYTES)
    return DeviceLimits(target, shared_bytes)
