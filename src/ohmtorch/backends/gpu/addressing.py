"""Address computations for blocks of shape (vectors, lines).

The constexpr `LAYOUT` specializes the general formula of `layout.vectors.Layout`. Without the group
offset, element j of vector v is at:

    MATRIX           v·image_stride + j
    CHANNELS_FIRST   (v // period)·image_stride + v % period + j·period
    PATCHES          (v // period)·image_stride + positions[v % period] + offsets[j]
"""

import triton
import triton.language as tl

from ohmtorch.backends.arguments import AxisDescriptor
from ohmtorch.launch.placeholders import is_aligned
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Layout

#: The rows of a matrix.
MATRIX = tl.constexpr(0)
#: One channel for each line, as in the output of a convolution.
CHANNELS_FIRST = tl.constexpr(1)
#: The patches of an image, as in the input of a convolution.
PATCHES = tl.constexpr(2)


def get_layout_kind(layout: Layout) -> int:
    """Return the value of `MATRIX`, `CHANNELS_FIRST` or `PATCHES`."""
    if layout.offsets is None:
        return MATRIX.value
    return CHANNELS_FIRST.value if layout.patch_positions is None else PATCHES.value


def get_alignment(tiling: Tiling, layout_kind: int, *addresses: int) -> int:
    """Return 4 if each tile's part of each vector starts at a multiple of 16 bytes, else 1."""
    if layout_kind == MATRIX.value and is_aligned(*addresses) and tiling.alignment % 4 == 0:
        return 4
    return 1


@triton.jit
def assume_multiple(value: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """Return `value`, a multiple of `DIVISOR`, in a form that permits vectorized loads."""
    return value // DIVISOR * DIVISOR


@triton.jit
def load_tile_bounds(axis: AxisDescriptor, tile: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tuple:
    """Return the first line of a tile on this axis, and the line after its last."""
    start = tl.load(axis.edges + tile)
    end = tl.load(axis.edges + tile + 1)
    return assume_multiple(start.to(tl.int32), ALIGNMENT), assume_multiple(
        end.to(tl.int32), ALIGNMENT
    )


@triton.jit
def get_vector_pointers(
    axis: AxisDescriptor,
    group: tl.tensor,
    vectors: tl.tensor,
    LAYOUT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tensor:
    """Return the base pointers of `vectors`, whose indices must all be in range."""
    if LAYOUT == MATRIX:
        offsets = vectors.to(tl.int64) * assume_multiple(axis.image_stride, ALIGNMENT)
        offsets += assume_multiple(group * axis.group_stride, ALIGNMENT)
    else:
        positions = vectors % axis.period
        if LAYOUT == PATCHES:
            positions = tl.load(axis.positions + positions).to(tl.int32)
        offsets = (vectors // axis.period).to(tl.int64) * axis.image_stride
        offsets += positions + group * axis.group_stride
    return axis.data + offsets


@triton.jit
def get_line_offsets(axis: AxisDescriptor, lines: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Return the offsets of these elements from a vector's base pointer."""
    if LAYOUT == PATCHES:
        lines = tl.load(axis.offsets + lines).to(tl.int32)
    elif LAYOUT == CHANNELS_FIRST:
        lines = lines * axis.period
    return lines


@triton.jit
def load_lines(
    axis: AxisDescriptor,
    vector_pointers: tl.tensor,
    lines: tl.tensor,
    end: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Load vector elements. Lines >= `end` give 0 in a matrix, and otherwise line `end - 1`."""
    if LAYOUT == MATRIX:
        values = tl.load(vector_pointers + lines, lines < end, 0.0)
    else:
        offsets = get_line_offsets(axis, tl.minimum(lines, end - 1), LAYOUT)
        values = tl.load(vector_pointers + offsets)
    return values
