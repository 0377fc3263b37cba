"""Strided views of a layer's tensors as the vectors that a crossbar reads and writes.

A convolution's patches are never copied into a matrix: kernels address them through index tables.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import grad

from ohmtorch.errors import ShapeError
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.rounding import divide_up
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import operand_group
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import is_capturing

#: The limit on vectors, time slots and image elements, so that kernels can use 32-bit indices.
MAX_COUNT = 2**31 - 2**16
#: The size limit of a chunk of vectors that is copied into a matrix.
_MAX_CHUNK_ELEMENTS = 2**22
_MIN_CPU_SCRATCH_BYTES = 2**19
#: Larger than on a CPU, because each chunk costs launches, which dominate a small layer's time.
_MIN_GPU_SCRATCH_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class Layout:
    """Maps vectors to a contiguous tensor. Element j of vector v, for group g, has the flat index

        (v // period)·image_stride + positions[v % period] + g·group_stride + offsets[j].

    Without the tables `positions` and `offsets`, the vectors are the rows of a matrix.
    """

    image_stride: int
    #: The number of vectors in one image.
    period: int = 1
    group_stride: int = 0
    positions: Tensor | None = None
    offsets: Tensor | None = None
    #: For patches, (tap, pixel): the position of the patch whose tap covers the pixel, or -1. A tap
    #: is one spatial element of the convolution kernel.
    patch_positions: Tensor | None = None
    #: The cache of `backends.arguments.describe_axis`.
    descriptor_cache: dict[Hashable, tuple[int, ...]] = field(default_factory=dict)

    @property
    def has_bias_line(self) -> bool:
        """Whether each patch ends with one element of an additional channel of ones."""
        assert self.patch_positions is not None and self.offsets is not None
        return len(self.offsets) % len(self.patch_positions) != 0

    def compute_indices(
        self, start: int, end: int, lines: slice, group: int, device: torch.device
    ) -> Tensor:
        """Return the flat indices, (vectors, lines), of `lines` in the vectors `start:end`."""
        vectors = torch.arange(start, end, device=device)[:, None]
        bases = vectors // self.period * self.image_stride + group * self.group_stride
        if self.positions is None or self.offsets is None:
            return bases + torch.arange(lines.start, lines.stop, device=device)
        return bases + self.positions[vectors % self.period] + self.offsets[lines]


class Vectors(NamedTuple):
    """A contiguous tensor, viewed as `vector_count` vectors."""

    data: Tensor
    layout: Layout
    vector_count: int

    def to_matrix(
        self, lines: slice, group: int = 0, start: int = 0, end: int = MAX_COUNT
    ) -> Tensor:
        """Return `lines` of the vectors `start:end` as (vectors, lines): a view or a copy."""
        layout = self.layout
        if layout.offsets is None:
            rows = self.data.view(-1, layout.image_stride)
            return rows[start:end, group * layout.group_stride :][:, lines]
        end = min(end, self.vector_count)
        return self.data.view(-1)[
            layout.compute_indices(start, end, lines, group, self.data.device)
        ]

    def split_into_chunks(self, tiling: Tiling) -> list[tuple[int, int]]:
        """Return ranges (start, end) of vectors that are small enough to copy into a matrix."""
        vector_size = max(tiling.rows.size, tiling.groups * tiling.columns.size)
        return split_range(0, self.vector_count, _MAX_CHUNK_ELEMENTS // vector_size)

    def get_lookup(self, tiling: Tiling) -> "InputLookup":
        """Return the operands with which `load_input` addresses these vectors."""
        layout = self.layout
        lookup = InputLookup(self.data.view(-1), layout.image_stride)
        if tiling.groups > 1:
            lookup = lookup._replace(
                group_tiles=tiling.rows.tile_count // tiling.groups,
                group_stride=layout.group_stride,
            )
        if layout.offsets is not None:
            starts = _compute_vector_starts(self)
            lookup = lookup._replace(input_starts=starts, input_offsets=layout.offsets)
        return lookup


@operand_group
class InputLookup(NamedTuple):
    """A layer's inputs, for a kernel that runs over other vectors."""

    #: The flat tensor, and the distance between two vectors or images in it.
    inputs: Tensor | None = None
    input_stride: int | None = None
    #: With groups: the row tiles of one group, and the distance between two groups' inputs.
    group_tiles: int | None = None
    group_stride: int | None = None
    #: For patches: the index of each patch's first element, and each element's offset from that.
    input_starts: Tensor | None = None
    input_offsets: Tensor | None = None


@host_step
def _compute_vector_starts(vectors: Vectors) -> Tensor:
    indices = vectors.layout.compute_indices(
        0, vectors.vector_count, lines=slice(0, 1), group=0, device=vectors.data.device
    )
    return indices.view(-1)


def load_input(ctx: ElementContext) -> Quantity:
    """Return element `ctx.column` of input vector `ctx.step`; see `InputLookup`."""
    if ctx.has("input_offsets"):
        index = ctx.load("input_starts", ctx.step) + ctx.load("input_offsets", ctx.column)
    else:
        index = ctx.step * ctx.load("input_stride") + ctx.column
    if ctx.has("group_stride"):
        index = index + ctx.row_tile // ctx.load("group_tiles") * ctx.load("group_stride")
    return ctx.load("inputs", index)


def split_range(start: int, end: int, max_length: int, unit: int = 1) -> list[tuple[int, int]]:
    """Split `start:end` into the fewest ranges of about equal length, at most `max_length`.

    All lengths but the last are multiples of `unit`, and at least `unit` whatever `max_length` is.
    """
    unit_count = divide_up(end - start, unit)
    max_units_per_range = max(1, max_length // unit)
    range_count = max(1, divide_up(unit_count, max_units_per_range))
    length = unit * max(1, divide_up(unit_count, range_count))
    return [(first, min(first + length, end)) for first in range(start, end, length)]


def get_scratch_bytes(x: Vectors, d: Vectors, tiling: Tiling) -> int:
    """Return the scratch memory budget of an operation: the size of `x`, `d` and the weights."""
    operand_bytes = x.data.nbytes + d.data.nbytes + 4 * math.prod(tiling.shape)
    return max(operand_bytes, _MIN_GPU_SCRATCH_BYTES if x.data.is_cuda else _MIN_CPU_SCRATCH_BYTES)


class Window(NamedTuple):
    """The sliding window of a convolution whose input is already padded."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def get_extent(self) -> tuple[int, ...]:
        """Return the size of the dilated window."""
        dimensions = zip(self.size, self.dilation, strict=True)
        return tuple(dilation * (size - 1) + 1 for size, dilation in dimensions)

    def get_output_shape(self, input_shape: Sequence[int]) -> list[int]:
        """Return the spatial shape of the output, for the spatial shape of the input."""
        dimensions = zip(input_shape, self.get_extent(), self.stride, strict=True)
        return [(size - extent) // stride + 1 for size, extent, stride in dimensions]

    def compute_weight_gradient(self, x: Tensor, d: Tensor, groups: int) -> Tensor:
        """Return the exact weight gradient for the input `x` and the output gradient `d`."""
        weight_shape = (d.shape[1], x.shape[1] // groups, *self.size)
        compute_gradient = getattr(grad, f"conv{len(self.size)}d_weight")
        return compute_gradient(
            x, weight_shape, d, stride=self.stride, padding=0, dilation=self.dilation, groups=groups
        )


@dataclass(frozen=True, eq=False)
class Geometry:
    """The layouts of a layer's inputs and outputs, for any batch size."""

    inputs: Layout
    outputs: Layout
    #: The shape of the output for one image or one vector.
    output_shape: tuple[int, ...]
    window: Window | None = None

    def count_vectors(self, inputs: Tensor) -> int:
        """Return the number of vectors in `inputs`, or raise `ShapeError` above `MAX_COUNT`."""
        vector_count = inputs.numel() // self.inputs.image_stride * self.inputs.period
        if vector_count > MAX_COUNT:
            raise ShapeError(f"{vector_count} vectors in one call; the limit is {MAX_COUNT}")
        return vector_count


@functools.cache
def get_matrix_geometry(columns: int, rows: int, groups: int = 1) -> Geometry:
    """Return the geometry for vectors that are the rows of matrices."""
    inputs = Layout(groups * columns, group_stride=columns if groups > 1 else 0)
    return Geometry(inputs, Layout(rows), (rows,))


#: Never freed, because a captured CUDA graph holds the addresses of their tables.
_captured_geometries: set[Geometry] = set()


def get_geometry(
    x: Tensor, window: Window | None, tiling: Tiling, margins: tuple[int, ...] = ()
) -> Geometry:
    """Return the geometry for inputs of the shape that `x` has after padding by `margins`.

    In a convolution, an analog bias column reads an additional last channel of ones.
    """
    if window is None:
        return get_matrix_geometry(tiling.columns.size, tiling.rows.size)
    geometry = _get_patch_geometry(x.shape[1:], margins, window, tiling, x.device)
    if x.is_cuda and is_capturing(x.device):
        _captured_geometries.add(geometry)
    return geometry


def get_padded_shape(spatial_shape: Sequence[int], margins: Sequence[int]) -> tuple[int, ...]:
    """Return the shape after padding. `margins` is empty, or in the order of `functional.pad`."""
    if not margins:
        return tuple(spatial_shape)
    paddings = [before + after for before, after in zip(margins[::2], margins[1::2], strict=True)]
    dimensions = zip(spatial_shape, reversed(paddings), strict=True)
    return tuple(size + padding for size, padding in dimensions)


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _get_patch_geometry(
    unpadded_shape: tuple[int, ...],
    margins: tuple[int, ...],
    window: Window,
    tiling: Tiling,
    device: torch.device,
) -> Geometry:
    """Build the index tables for images of shape `unpadded_shape` = (channels, *spatial shape)."""
    spatial_shape = get_padded_shape(unpadded_shape[1:], margins)
    image_shape = (unpadded_shape[0], *spatial_shape)
    output_shape = window.get_output_shape(spatial_shape)
    if min(output_shape) < 1:
        raise ShapeError(
            f"expected a padded input of at least {window.get_extent()}, got {spatial_shape}"
        )
    row_count, column_count = tiling.shape
    pixel_count = math.prod(spatial_shape)
    position_count = math.prod(output_shape)
    if max(math.prod(image_shape), row_count * position_count) > MAX_COUNT:
        raise ShapeError(
            f"an image of shape {image_shape} exceeds the limit of {MAX_COUNT} elements"
        )

    def compute_grid_indices(counts: Sequence[int], steps: Sequence[int]) -> Tensor:
        """Return the flat pixel indices of a regular grid that starts at the first pixel."""
        indices = torch.zeros(1, dtype=torch.long, device=device)
        for count, step, size in zip(counts, steps, spatial_shape, strict=True):
            coordinates = torch.arange(count, device=device) * step
            indices = (indices[:, None] * size + coordinates).flatten()
        return indices

    positions = compute_grid_indices(output_shape, window.stride)
    tap_offsets = compute_grid_indices(window.size, window.dilation)
    tap_count = len(tap_offsets)
    channels = torch.arange(divide_up(column_count, tap_count), device=device)
    offsets = (channels[:, None] * pixel_count + tap_offsets).flatten()[:column_count]
    position_indices = torch.arange(position_count, device=device)
    patch_positions = torch.full((tap_count, pixel_count), -1, dtype=torch.int32, device=device)
    patch_positions.scatter_(
        1, tap_offsets[:, None] + positions, position_indices.int().expand(tap_count, -1)
    )
    inputs = Layout(
        image_stride=math.prod(image_shape),
        period=position_count,
        group_stride=column_count // tap_count * pixel_count,
        positions=positions,
        offsets=offsets,
        patch_positions=patch_positions,
    )
    outputs = Layout(
        image_stride=row_count * position_count,
        period=position_count,
        positions=position_indices,
        offsets=torch.arange(row_count, device=device) * position_count,
    )
    return Geometry(inputs, outputs, (row_count, *output_shape), window)
