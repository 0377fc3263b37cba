"""Double precision for intermediate results, on devices with and without float64."""

import torch
from torch import Tensor


def supports_float64(device: torch.device) -> bool:
    """Return whether `device` has float64 tensors. Apple's MPS does not."""
    return device.type != "mps"


def get_accumulator_dtype(device: torch.device) -> torch.dtype:
    """Return the widest floating-point dtype that `device` supports."""
    return torch.float64 if supports_float64(device) else torch.float32


def cast_to_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` in float64, on the CPU if its device has no float64."""
    return (tensor if supports_float64(tensor.device) else tensor.cpu()).double()


def cast_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Return `tensor` with the dtype and device of `reference`. The cast precedes the transfer."""
    return tensor.to(reference.dtype).to(reference.device)
