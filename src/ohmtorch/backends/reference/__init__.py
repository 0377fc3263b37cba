"""The PyTorch back end: the definition of every kernel, and the fallback for any device."""

import torch

from ohmtorch.backends.reference.abs_max import compute_abs_max
from ohmtorch.backends.reference.cellwise import run_cellwise
from ohmtorch.backends.reference.compare import compare_bits, update_checksum
from ohmtorch.backends.reference.mvm import compute_mvm
from ohmtorch.backends.reference.outer import compute_outer_product
from ohmtorch.backends.reference.pulse_update import apply_pulses
from ohmtorch.tracing.random import is_capturing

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


def get_launch_context(device: torch.device) -> str | None:
    """Implement `Backend.get_launch_context`."""
    return None if is_capturing(device) else "torch"
