"""The division of a weight matrix into tiles. A line is a row or a column of the matrix."""

import enum
import functools
import itertools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ohmtorch.layout.rounding import divide_up


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a matrix. Tile t has the lines `edges[t]:edges[t + 1]`."""

    edges: tuple[int, ...]
    _edge_tensors: dict[torch.device, Tensor] = field(
        default_factory=dict, compare=False, repr=False
    )

    @staticmethod
    def split_by_limit(size: int, limit: int, unit: int = 1, groups: int = 1) -> "Axis":
        """Split as `split_into_parts` does, into the fewest tiles of at most `limit` lines.

        A `limit` of 0 or less gives one tile for each group.
        """
        part_count = divide_up(size // unit, limit // unit) if limit > 0 else 1
        return Axis.split_into_parts(size, part_count, unit, groups)

    @staticmethod
    def split_into_parts(size: int, part_count: int, unit: int = 1, groups: int = 1) -> "Axis":
        """Split each of `groups` runs of `size` lines into `part_count` tiles.

        The tile sizes are multiples of `unit` and as equal as possible, with the larger ones first.
        """
        units_per_part, remainder = divmod(size // unit, part_count)
        sizes = [unit * (units_per_part + (part < remainder)) for part in range(part_count)]
        return Axis((0, *itertools.accumulate(sizes * groups)))

    @functools.cached_property
    def size(self) -> int:
        """The number of lines."""
        return self.edges[-1]

    @functools.cached_property
    def tile_count(self) -> int:
        return len(self.edges) - 1

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of lines of each tile."""
        return tuple(end - start for start, end in itertools.pairwise(self.edges))

    @functools.cached_property
    def max_tile_size(self) -> int:
        return max(self.sizes)

    @functools.cached_property
    def tile_axis(self) -> "Axis":
        """An axis with one line for each tile of this axis."""
        return Axis(tuple(range(self.tile_count + 1)))

    def get_slice(self, tile: int) -> slice:
        """Return the lines of one tile."""
        return slice(self.edges[tile], self.edges[tile + 1])

    def get_edges(self, device: torch.device) -> Tensor:
        """Return `edges` as a cached int64 tensor."""
        if device not in self._edge_tensors:
            self._edge_tensors[device] = _get_edge_tensor(self.edges, device)
        return self._edge_tensors[device]

    def get_tile_indices(self, device: torch.device) -> Tensor:
        """Return a cached tensor with the tile index of each line."""
        return _get_tile_indices(self.sizes, device)

    def expand_tiles(self, per_tile: Tensor, dim: int) -> Tensor:
        """Repeat each tile's value for all of its lines, along `dim`."""
        return per_tile.index_select(dim, self.get_tile_indices(per_tile.device))

    def amax(self, per_line: Tensor, dim: int) -> Tensor:
        """Return the maximum over each tile's lines, along `dim`."""
        return self.pad_tiles(per_line, dim, repeat=True).amax(dim + 1)

    def sum(self, per_line: Tensor, dim: int) -> Tensor:
        """Return the sum over each tile's lines, along `dim`."""
        return self.pad_tiles(per_line, dim, repeat=False).sum(dim + 1)

    def pad_tiles(self, per_line: Tensor, dim: int, repeat: bool) -> Tensor:
        """Split `dim` into (tile, line), with all tiles padded to the size of the largest.

        The padding is a tile's last line if `repeat` is true, and otherwise zeros.
        """
        shape = (self.tile_count, self.max_tile_size)
        if self.tile_count * self.max_tile_size == self.size:
            return per_line.unflatten(dim, shape)
        edges = self.get_edges(per_line.device)
        lines = edges[:-1, None] + torch.arange(self.max_tile_size, device=per_line.device)
        clamped_lines = lines.minimum(edges[1:, None] - 1)
        result = per_line.index_select(dim, clamped_lines.flatten())
        if not repeat:
            trailing_shape = [1] * (per_line.dim() - dim - 1)
            is_padding = (lines >= edges[1:, None]).view(-1, *trailing_shape)
            result = result.masked_fill(is_padding, 0)
        return result.unflatten(dim, shape)

    def unpad_tiles(self, by_tile: Tensor, dim: int) -> Tensor:
        """Merge the dimensions (tile, line) at `dim`. This is the inverse of `pad_tiles`."""
        flattened = by_tile.flatten(dim, dim + 1)
        if self.tile_count * self.max_tile_size == self.size:
            return flattened
        device = by_tile.device
        tile_indices = self.get_tile_indices(device)
        lines_in_tile = (
            torch.arange(self.size, device=device) - self.get_edges(device)[tile_indices]
        )
        return flattened.index_select(dim, tile_indices * self.max_tile_size + lines_in_tile)


# These two caches never evict, because a captured CUDA graph holds the tensors' addresses.
@functools.cache
@torch.inference_mode(False)
def _get_edge_tensor(edges: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(edges, device=device)


@functools.cache
@torch.inference_mode(False)
def _get_tile_indices(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.repeat_interleave(torch.tensor(sizes, device="cpu")).to(device)


@dataclass(frozen=True)
class Tiling:
    """The grid of tiles of one matrix.

    Attributes:
        rows: The outputs of a forward pass, of all groups.
        columns: The inputs of a forward pass, of one group.
        groups: The number of equal groups of row tiles. Each has separate inputs, as in a grouped
            convolution.
    """

    rows: Axis
    columns: Axis
    groups: int = 1

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.rows, self.columns, self.groups))

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return self.rows.size, self.columns.size

    @functools.cached_property
    def grid(self) -> tuple[int, int]:
        """The number of row tiles and of column tiles."""
        return self.rows.tile_count, self.columns.tile_count

    @functools.cached_property
    def tile_count(self) -> int:
        return self.rows.tile_count * self.columns.tile_count

    @functools.cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """The shape of each tile, in row-major order."""
        return [*itertools.product(self.rows.sizes, self.columns.sizes)]

    @functools.cached_property
    def alignment(self) -> int:
        """The greatest common divisor of all edges."""
        return math.gcd(*self.rows.edges, *self.columns.edges)

    @functools.cached_property
    def per_tile(self) -> "Tiling":
        """A tiling with one cell for each tile."""
        return Tiling(self.rows.tile_axis, self.columns.tile_axis)

    def get_line_tiling(self, columns: bool) -> "Tiling":
        """Return a tiling of shape (row tiles, columns), or else (column tiles, rows)."""
        if columns:
            return Tiling(self.rows.tile_axis, self.columns)
        return Tiling(self.columns.tile_axis, self.rows)

    def expand_tiles(self, per_tile: Tensor) -> Tensor:
        """Expand a tensor with one value for each tile, so that it broadcasts over the matrix."""
        result = per_tile
        for dim, axis in enumerate((self.rows, self.columns)):
            if axis.tile_count > 1:
                result = axis.expand_tiles(result, dim)
        return result

    def mean(self, per_cell: Tensor) -> Tensor:
        """Return the mean over each tile."""
        return self.rows.sum(self.columns.sum(per_cell, 1), 0) / self.count_cells(per_cell.device)

    def count_cells(self, device: torch.device) -> Tensor:
        """Return the number of cells of each tile."""
        return torch.outer(
            self.rows.get_edges(device).diff(), self.columns.get_edges(device).diff()
        )

    def compute_min_max(self, per_cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minimum and the maximum over each tile."""
        by_column_tile = self.columns.pad_tiles(per_cell, 1, repeat=True)
        minimum = -self.rows.amax(-by_column_tile.amin(2), 0)
        maximum = self.rows.amax(by_column_tile.amax(2), 0)
        return minimum, maximum

    def list_blocks(self) -> list[tuple[tuple[int, int], tuple[slice, slice]]]:
        """Return each tile's index in the grid and its slices of the matrix, in row-major order."""
        return [
            (
                (row_tile, column_tile),
                (self.rows.get_slice(row_tile), self.columns.get_slice(column_tile)),
            )
            for row_tile in range(self.rows.tile_count)
            for column_tile in range(self.columns.tile_count)
        ]

    def get_group_index(self, row_tile: int) -> int:
        return row_tile * self.groups // self.rows.tile_count

    def get_edges(self, device: torch.device) -> dict[str, Tensor]:
        """Return the operands from which a kernel function loads the bounds of its tile."""
        return {
            "row_edges": self.rows.get_edges(device),
            "column_edges": self.columns.get_edges(device),
        }


class Granularity(enum.Enum):
    """The unit for which a state tensor has one value. Each tile owns a block of the tensor.

    Attributes:
        CELL: The shape is (rows, columns, ...).
        ROW: The shape is (column tiles, rows).
        COLUMN: The shape is (row tiles, columns).
        TILE: The shape is (row tiles, column tiles).
        ALL_ROWS: The shape is (column tiles, row tiles): as `ROW`, with one value for all rows of
            a tile.
    """

    CELL = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    TILE = enum.auto()
    ALL_ROWS = enum.auto()

    def get_shape(self, tiling: Tiling) -> tuple[int, int]:
        """Return the first two dimensions of a tensor of this granularity."""
        return self._select_dimensions(*tiling.shape, *tiling.grid)

    def get_block(self, tiling: Tiling, row_tile: int, column_tile: int) -> tuple[slice, slice]:
        """Return one tile's slices of a tensor of this granularity."""
        return self._select_dimensions(
            rows=tiling.rows.get_slice(row_tile),
            columns=tiling.columns.get_slice(column_tile),
            row_tiles=slice(row_tile, row_tile + 1),
            column_tiles=slice(column_tile, column_tile + 1),
        )

    def _select_dimensions[T](
        self, rows: T, columns: T, row_tiles: T, column_tiles: T
    ) -> tuple[T, T]:
        return {
            Granularity.CELL: (rows, columns),
            Granularity.ROW: (column_tiles, rows),
            Granularity.COLUMN: (row_tiles, columns),
            Granularity.TILE: (row_tiles, column_tiles),
            Granularity.ALL_ROWS: (column_tiles, row_tiles),
        }[self]
