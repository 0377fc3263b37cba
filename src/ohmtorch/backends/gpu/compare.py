"""Bitwise comparison and checksums of tensors.

The `changed` flag stays on the device to avoid a host synchronization.

Grid: one program for each `_BLOCK_SIZE` elements. Only the last block is loaded with a mask.

Memory: the programs combine their results with atomics in a workspace of three int64 words: the
flag, an arrival counter and a partial checksum. The last program to arrive writes the flag and
resets the other two words to 0 for the next launch.
"""

from collections.abc import Hashable
from types import FunctionType
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ohmtorch.backends.arguments import Int32Pointer, Int64Pointer, UInt16Pointer
from ohmtorch.backends.checksum import compute_word_factor
from ohmtorch.backends.gpu.runtime import (
    NO_OPERANDS,
    LaunchOptions,
    get_launch_context,
    get_plain_launcher,
)
from ohmtorch.launch.placeholders import is_aligned
from ohmtorch.layout.rounding import divide_up

_BLOCK_SIZE = 8192
_WARP_COUNT = 8
#: Indices in the workspace, after the flag.
_ARRIVAL_COUNT = tl.constexpr(1)
_PARTIAL_CHECKSUM = tl.constexpr(2)
#: Triton requires `tl` among a function's globals, so this copy has those of this module.
_compute_word_factor = triton.jit(FunctionType(compute_word_factor.__code__, globals()))
_workspaces: dict[Hashable, tuple[Tensor, Tensor]] = {}


class _CompareArguments(NamedTuple):
    first: UInt16Pointer
    second: UInt16Pointer
    workspace: Int64Pointer
    full_block_count: int
    remainder: int


class _ChecksumArguments(NamedTuple):
    words: Int32Pointer
    checksum: Int64Pointer
    workspace: Int64Pointer
    full_block_count: int
    remainder: int


@triton.jit
def _compare_kernel(
    operands: tl.tuple, arguments: _CompareArguments, TRACE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    """flag = any(first != second), on 16-bit words.

    The counter's low 32 bits count the programs, and its high bits those that found a difference.
    """
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    if tl.program_id(0) < arguments.full_block_count:
        first = tl.load(arguments.first + offsets)
        second = tl.load(arguments.second + offsets)
    else:
        mask = tl.arange(0, BLOCK_SIZE) < arguments.remainder
        first = tl.load(arguments.first + offsets, mask, 0)
        second = tl.load(arguments.second + offsets, mask, 0)
    increment = 1 + (tl.max((first != second).to(tl.int64)) << 32)
    counts = increment + tl.atomic_add(
        arguments.workspace + _ARRIVAL_COUNT, increment, sem="relaxed"
    )
    if counts.to(tl.int32) == tl.num_programs(0):
        tl.store(arguments.workspace, tl.minimum(counts >> 32, 1))
        tl.store(arguments.workspace + _ARRIVAL_COUNT, 0)


@triton.jit
def _checksum_kernel(
    operands: tl.tuple, arguments: _ChecksumArguments, TRACE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    """checksum = sum of words[i]·factor(i) modulo 2**64; flag = whether the checksum changed."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    if tl.program_id(0) < arguments.full_block_count:
        words = tl.load(arguments.words + offsets)
    else:
        words = tl.load(
            arguments.words + offsets, tl.arange(0, BLOCK_SIZE) < arguments.remainder, 0
        )
    factors = _compute_word_factor(offsets.to(tl.int32)).to(tl.int64)
    tl.atomic_add(
        arguments.workspace + _PARTIAL_CHECKSUM, tl.sum(words.to(tl.int64) * factors), sem="relaxed"
    )
    if tl.atomic_add(arguments.workspace + _ARRIVAL_COUNT, 1) == tl.num_programs(0) - 1:
        checksum = tl.atomic_xchg(arguments.workspace + _PARTIAL_CHECKSUM, 0)
        previous_checksum = tl.atomic_xchg(arguments.checksum, checksum)
        tl.store(arguments.workspace, (checksum != previous_checksum).to(tl.int64))
        tl.store(arguments.workspace + _ARRIVAL_COUNT, 0)


def _get_workspace(device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a workspace, and a view of its flag.

    A stream's kernels run in order, so the launches of one thread on one stream share a workspace.
    Without a launch context, as in a CUDA graph capture, each launch gets a new one.
    """
    context = get_launch_context(device)
    cache = {} if context is None else _workspaces
    if (device, context) not in cache:
        with torch.inference_mode(False):
            workspace = torch.zeros(3, dtype=torch.int64, device=device)
        cache[device, context] = (workspace, workspace[:1])
    return cache[device, context]


def compare_bits(first: Tensor, second: Tensor) -> Tensor:
    """Implement `Backend.compare_bits`."""
    element_count = first.nbytes // 2
    workspace, flag = _get_workspace(first.device)
    arguments = _CompareArguments(
        first=first.data_ptr(),
        second=second.data_ptr(),
        workspace=workspace.data_ptr(),
        full_block_count=element_count // _BLOCK_SIZE,
        remainder=element_count % _BLOCK_SIZE,
    )
    options = LaunchOptions(_WARP_COUNT, is_aligned=is_aligned(arguments.first, arguments.second))
    program_count = divide_up(element_count, _BLOCK_SIZE)
    launcher = get_plain_launcher(first.device)
    launcher.launch(_compare_kernel, program_count, options, (NO_OPERANDS, arguments), _BLOCK_SIZE)
    return flag


def update_checksum(values: Tensor, checksum: Tensor) -> Tensor:
    """Implement `Backend.update_checksum`."""
    word_count = values.nbytes // 4
    workspace, flag = _get_workspace(values.device)
    arguments = _ChecksumArguments(
        words=values.data_ptr(),
        checksum=checksum.data_ptr(),
        workspace=workspace.data_ptr(),
        full_block_count=word_count // _BLOCK_SIZE,
        remainder=word_count % _BLOCK_SIZE,
    )
    options = LaunchOptions(_WARP_COUNT, is_aligned=is_aligned(arguments.words))
    program_count = divide_up(word_count, _BLOCK_SIZE)
    launcher = get_plain_launcher(values.device)
    launcher.launch(_checksum_kernel, program_count, options, (NO_OPERANDS, arguments), _BLOCK_SIZE)
    return flag
