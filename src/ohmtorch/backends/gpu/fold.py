"""Sums overlapping patches into images (col2im), for the input gradient of a convolution.

Grid: (image, block of `_BLOCK_SIZE` image elements), with the last index varying fastest.

Loop: over the taps of the convolution kernel. Each image element gathers its own terms, so there
are no atomics and the order of summation is fixed.

Memory: `patches` is (image, channel, tap, position) and `images` is (image, channel, pixel).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ohmtorch.backends.arguments import Float32Pointer, Int32Pointer
from ohmtorch.backends.gpu.runtime import NO_OPERANDS, LaunchOptions, get_plain_launcher
from ohmtorch.layout.rounding import divide_up
from ohmtorch.layout.vectors import Vectors

_BLOCK_SIZE = 256


class _FoldArguments(NamedTuple):
    patches: Float32Pointer
    images: Float32Pointer
    #: (tap, pixel): the position of the patch whose tap covers the pixel, or -1.
    patch_positions: Int32Pointer
    #: The index in `images` of the first image in `patches`.
    first_image: int
    #: The number of elements in one image, and in all patches of one image.
    image_stride: int
    patch_stride: int
    tap_count: int
    pixel_count: int
    position_count: int


@triton.jit
def _fold_kernel(
    operands: tl.tuple, arguments: _FoldArguments, TRACE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    """images[n, c, p] = sum over taps t of patches[n, c, t, patch_positions[t, p]]."""
    blocks_per_image = tl.cdiv(arguments.image_stride, BLOCK_SIZE)
    image = (tl.program_id(0) // blocks_per_image).to(tl.int64)
    elements = tl.program_id(0) % blocks_per_image * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    channels = elements // arguments.pixel_count
    pixels = elements % arguments.pixel_count
    total = tl.zeros([BLOCK_SIZE], tl.float32)
    patch_pointer = arguments.patches + image * arguments.patch_stride
    for tap in range(arguments.tap_count):
        positions = tl.load(arguments.patch_positions + tap * arguments.pixel_count + pixels)
        offsets = (channels * arguments.tap_count + tap) * arguments.position_count + positions
        total += tl.load(
            patch_pointer + offsets, (positions >= 0) & (offsets < arguments.patch_stride), 0.0
        )
    image_pointer = arguments.images + (arguments.first_image + image) * arguments.image_stride
    tl.store(image_pointer + elements, total, elements < arguments.image_stride)


def fold_patches(patches: Tensor, images: Vectors, first_image: int, end_image: int) -> None:
    """Write `images[first_image:end_image]` from `patches` of shape (image, line × position)."""
    layout = images.layout
    assert layout.patch_positions is not None
    tap_count, pixel_count = layout.patch_positions.shape
    arguments = _FoldArguments(
        patches=patches.data_ptr(),
        images=images.data.data_ptr(),
        patch_positions=layout.patch_positions.data_ptr(),
        first_image=first_image,
        image_stride=layout.image_stride,
        patch_stride=patches.shape[1],
        tap_count=tap_count,
        pixel_count=pixel_count,
        position_count=layout.period,
    )
    program_count = (end_image - first_image) * divide_up(layout.image_stride, _BLOCK_SIZE)
    options = LaunchOptions(warp_count=4)
    launcher = get_plain_launcher(patches.device)
    launcher.launch(_fold_kernel, program_count, options, (NO_OPERANDS, arguments), _BLOCK_SIZE)
