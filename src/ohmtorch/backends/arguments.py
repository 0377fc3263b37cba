"""Argument types of the compiled kernels. A pointer is an address, annotated with its dtype."""

from typing import Annotated, Any, NamedTuple

import torch

from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Layout, Vectors

Float32Pointer = Annotated[Any, torch.float32]
Int64Pointer = Annotated[Any, torch.int64]
Int32Pointer = Annotated[Any, torch.int32]
BFloat16Pointer = Annotated[Any, torch.bfloat16]
UInt16Pointer = Annotated[Any, torch.uint16]


class AxisDescriptor(NamedTuple):
    """The rows or the columns of a crossbar, with the `Layout` of the vectors on them."""

    data: Float32Pointer
    positions: Int64Pointer
    offsets: Int64Pointer
    #: `Axis.edges`
    edges: Int64Pointer
    #: 0 if the vectors are the rows of a matrix. `positions` and `offsets` are then unused.
    period: int
    image_stride: int
    group_stride: int
    #: The number of tiles of one group along this axis.
    tile_count: int
    #: The index on this axis of the first tile of group g is g·group_step.
    group_step: int
    #: The strides along this axis of the row-major indices of tiles and of cells.
    tile_stride: int
    cell_stride: int


def describe_axis(vectors: Vectors, tiling: Tiling, rows: bool) -> AxisDescriptor:
    """Return the descriptor for `vectors` on the rows of `tiling`, or else on its columns."""
    data, layout, _ = vectors
    assert data.dtype == torch.float32 and data.is_contiguous()
    key = (tiling, rows, data.device)
    if key not in layout.descriptor_cache:
        layout.descriptor_cache[key] = _describe_layout(layout, tiling, rows, data.device)[1:]
    return AxisDescriptor._make((data.data_ptr(), *layout.descriptor_cache[key]))


def _describe_layout(
    layout: Layout, tiling: Tiling, rows: bool, device: torch.device
) -> AxisDescriptor:
    """Return a descriptor whose `data` is null."""
    edges = (tiling.rows if rows else tiling.columns).get_edges(device).data_ptr()
    row_tiles_per_group = tiling.rows.tile_count // tiling.groups
    descriptor = AxisDescriptor(
        data=0,
        positions=edges,  # an unused table still needs a valid address
        offsets=edges,
        edges=edges,
        period=0,
        image_stride=layout.image_stride,
        group_stride=layout.group_stride,
        tile_count=row_tiles_per_group if rows else tiling.columns.tile_count,
        group_step=row_tiles_per_group if rows else 0,
        tile_stride=tiling.columns.tile_count if rows else 1,
        cell_stride=tiling.columns.size if rows else 1,
    )
    if layout.positions is None or layout.offsets is None:
        return descriptor
    return descriptor._replace(
        positions=layout.positions.data_ptr(),
        offsets=layout.offsets.data_ptr(),
        period=layout.period,
    )
