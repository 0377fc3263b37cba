"""Bitwise comparison and checksums of tensors."""

from typing import Any

import torch
from torch import Tensor

from ohmtorch.backends.checksum import compute_word_factor


def compare_bits(first: Tensor, second: Tensor) -> bool:
    """Implement `Backend.compare_bits`."""
    return not torch.equal(first.view(-1).view(torch.uint8), second.view(-1).view(torch.uint8))


def update_checksum(values: Tensor, checksum: Tensor) -> bool:
    """Implement `Backend.update_checksum`."""
    words = values.view(-1).view(torch.int32).long()
    indices: Any = torch.arange(len(words), device=words.device)
    new_checksum = (words * compute_word_factor(indices)).sum()
    has_changed = bool(checksum != new_checksum)
    checksum.copy_(new_checksum)
    return has_changed
