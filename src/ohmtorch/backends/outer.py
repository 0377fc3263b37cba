"""The part of an outer product that the compiled back ends share: one `bmm` for all tiles."""

from collections.abc import Callable

import torch
from torch import Tensor

from ohmtorch._torch_private import is_any_autocast_enabled
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors, get_scratch_bytes, split_range


def sum_outer_products(
    pack_chunk: Callable[[int, int], tuple[Tensor, Tensor]],
    bytes_per_vector: int,
    tiling: Tiling,
    x: Vectors,
    d: Vectors,
) -> Tensor:
    """Return the sum of d·xᵀ over all vectors, in chunks that fit into the scratch memory.

    `pack_chunk(start, end)` returns x and d for a range of vectors, possibly with padding lines. On
    a GPU their shape is (tile, term, vector, line), and on a CPU (tile, line, padded vector).
    """
    total = None
    max_chunk_size = get_scratch_bytes(x, d, tiling) // bytes_per_vector
    for start, end in split_range(0, x.vector_count, max_chunk_size, unit=16):
        total = _add_products(total, *pack_chunk(start, end), end - start)
    return _join_tiles(total, x.data, tiling)


@host_step
def _add_products(
    total: Tensor | None, packed_x: Tensor, packed_d: Tensor, vector_count: int
) -> Tensor:
    """Add one chunk's products to `total`, which is (tile, padded row, padded column)."""
    if is_any_autocast_enabled() and torch.is_autocast_enabled(packed_x.device.type):
        with torch.autocast(packed_x.device.type, enabled=False):
            return _add_products(total, packed_x, packed_d, vector_count)
    if packed_x.dim() == 4:
        x = packed_x.flatten(1, 2)
        d = packed_d.flatten(1, 2).mT
    else:
        x = packed_x[..., :vector_count].mT
        d = packed_d[..., :vector_count]
    if x.is_cuda:
        product = torch.bmm(d, x, out_dtype=torch.float32)
        return product if total is None else total.add_(product)
    if total is None:
        return torch.bmm(d.float(), x.float())
    return total.baddbmm_(d.float(), x.float())


@host_step
def _join_tiles(total: Tensor | None, inputs: Tensor, tiling: Tiling) -> Tensor:
    """Return the matrix whose tiles are `total` without padding, or zeros if it is None."""
    if total is None:
        return inputs.new_zeros(tiling.shape)
    tiles = total[:, : tiling.rows.max_tile_size, : tiling.columns.max_tile_size].unflatten(
        0, tiling.grid
    )
    padded_rows = tiling.columns.unpad_tiles(tiles.transpose(1, 2), 2)
    return tiling.rows.unpad_tiles(padded_rows, 0).contiguous()
