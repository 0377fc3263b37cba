"""A direct solver for Kirchhoff's equations of an array with resistive wires.

With linear cells the output currents are linear in the input voltages, so one effective
conductance matrix describes the array. The solver uses nested dissection. It represents a block of
cells by the admittance matrix between its ports, which are the ends of its wires, and merges
adjacent blocks in pairs until one block is left.

In this module a row wire carries one input, and a column wire collects one output.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.config.base import NonNegative, Settings
from ohmtorch.layout.tiling import Tiling
from ohmtorch.precision import cast_like, cast_to_float64

#: The maximum input count, and the maximum output count, of a tile with wire resistance.
MAX_TILE_LINES = 2048
#: Replaces a resistance of 0, and is too small to change a float32 result.
_MIN_OHMS = 1e-12
#: The port types. Drivers and ADCs connect to the near ends of the wires.
_ROW_NEAR, _ROW_FAR, _COLUMN_NEAR, _COLUMN_FAR = range(4)
#: Limits memory: the number of admittance matrix elements in one batch of tiles.
_MAX_BATCH_ELEMENTS = 2**24


class WireParameter(Settings):
    """The resistances of an array's wires, for an exact solution of Kirchhoff's equations.

    A row carries one input, and a column collects one output. The drivers are next to a tile's
    first output, and the ADCs are next to its first input. A tile may have up to 2048 inputs and
    2048 outputs.

    Attributes:
        r_row: Resistance of a row wire along one cell. Unit: Ω. Default: 0.0.
        r_column: Resistance of a column wire along one cell. Unit: Ω. Default: 0.0.
        r_driver: Resistance in series with each row's driver. Unit: Ω. Default: 0.0.
        r_sense: Resistance in series with each column's sense amplifier. Unit: Ω. Default: 0.0.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig(wires=ohmtorch.WireParameter(r_row=1, r_column=1))
        >>> config.wires.is_enabled
        True
    """

    r_row: NonNegative = 0.0
    r_column: NonNegative = 0.0
    r_driver: NonNegative = 0.0
    r_sense: NonNegative = 0.0

    @property
    def is_enabled(self) -> bool:
        """Whether any resistance is above 0."""
        return any(vars(self).values())


class _Blocks(NamedTuple):
    """A grid of equally sized blocks of cells, for a batch of arrays."""

    #: In µS, with the shape (arrays, output blocks, input blocks, ports, ports).
    admittances: Tensor
    #: The type of each port. The ports of one type are in the order of their wires.
    port_types: Tensor

    def get_port_indices(self, mask: Tensor) -> Tensor:
        return mask.nonzero()[:, 0].to(self.admittances.device)

    def count_ports(self, port_type: int) -> int:
        return int((self.port_types == port_type).sum())


def solve_effective_conductances(
    wires: WireParameter, conductances: Tensor, tiling: Tiling
) -> Tensor:
    """Return the current per volt from each input to each output of the same tile.

    `conductances` and the result are in µS, with the shape (arrays, outputs, inputs).
    """
    output_axis = tiling.rows
    input_axis = tiling.columns
    tiles = output_axis.pad_tiles(conductances, 1, repeat=False)
    tiles = input_axis.pad_tiles(tiles, 3, repeat=False)
    tiles = tiles.transpose(2, 3)  # (arrays, output tiles, input tiles, outputs, inputs)
    port_count = 2 * (output_axis.max_tile_size + input_axis.max_tile_size)
    batch_size = max(1, _MAX_BATCH_ELEMENTS // port_count**2)
    solutions = [_solve_tiles(wires, batch) for batch in tiles.flatten(0, 2).split(batch_size)]
    effective = torch.cat(solutions).view_as(tiles).transpose(2, 3)
    return output_axis.unpad_tiles(input_axis.unpad_tiles(effective, 3), 1)


def _solve_tiles(wires: WireParameter, conductances: Tensor) -> Tensor:
    """Return the effective conductances of a batch with the shape (tiles, outputs, inputs)."""
    output_count, input_count = conductances.shape[1:]
    input_padding = _round_up_to_power_of_two(input_count) - input_count
    output_padding = _round_up_to_power_of_two(output_count) - output_count
    padding = (0, input_padding, 0, output_padding)
    blocks = _make_cell_blocks(wires, torch.constant_pad_nd(cast_to_float64(conductances), padding))
    while max(blocks.admittances.shape[1:3]) > 1:
        blocks = _merge_blocks(blocks, _should_merge_along_rows(blocks))
    admittances = blocks.admittances[:, 0, 0]
    port_types = blocks.port_types
    driven = blocks.get_port_indices(port_types == _ROW_NEAR)
    sensed = blocks.get_port_indices(port_types == _COLUMN_NEAR)
    floating = blocks.get_port_indices((port_types == _ROW_FAR) | (port_types == _COLUMN_FAR))
    # Eliminate the far ends, which are not connected to anything.
    floating_rows = admittances[:, floating]
    factor = _factor_schur_update(
        floating_rows[..., floating], floating_rows[..., torch.cat([driven, sensed])]
    )
    schur_update = factor[..., len(driven) :].mT @ factor[..., : len(driven)]
    effective = schur_update - admittances[:, sensed][..., driven]
    return cast_like(effective[:, :output_count, :input_count], conductances)


def _round_up_to_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _make_cell_blocks(wires: WireParameter, conductances: Tensor) -> _Blocks:
    """Make one block per cell: its device joins the far ends of a row and a column segment."""

    def compute_segment_conductances(count: int, ohms: float, terminal_ohms: float) -> Tensor:
        resistances = conductances.new_full((count,), max(ohms, _MIN_OHMS))
        resistances[0] += terminal_ohms
        return 1e6 / resistances

    output_count, input_count = conductances.shape[1:]
    row_segments = compute_segment_conductances(output_count, wires.r_row, wires.r_driver)
    column_segments = compute_segment_conductances(input_count, wires.r_column, wires.r_sense)
    branches = conductances.new_zeros(*conductances.shape, 4, 4)
    branches[..., _ROW_NEAR, _ROW_FAR] = row_segments[:, None]
    branches[..., _COLUMN_NEAR, _COLUMN_FAR] = column_segments
    branches[..., _ROW_FAR, _COLUMN_FAR] = conductances
    return _Blocks(_recompute_diagonal(-(branches + branches.mT)), torch.arange(4, device="cpu"))


def _should_merge_along_rows(blocks: _Blocks) -> bool:
    """Choose the direction that keeps the blocks close to square."""
    output_block_count, input_block_count = blocks.admittances.shape[1:3]
    if input_block_count == 1:
        return True
    outputs_per_block = blocks.count_ports(_COLUMN_NEAR)
    inputs_per_block = blocks.count_ports(_ROW_NEAR)
    return output_block_count > 1 and outputs_per_block <= inputs_per_block


def _merge_blocks(blocks: _Blocks, along_rows: bool) -> _Blocks:
    """Connect the far ends of each even block to the next block's near ends, and eliminate them."""
    dim = 1 if along_rows else 2
    joined_types = (_ROW_FAR, _ROW_NEAR) if along_rows else (_COLUMN_FAR, _COLUMN_NEAR)
    shared_count = blocks.count_ports(joined_types[0])
    outer_count = len(blocks.port_types) - shared_count
    halves = blocks.admittances.unflatten(dim, (-1, 2)).unbind(dim + 1)
    reordered = []  # The shared ports come first.
    for half, port_type in zip(halves, joined_types, strict=True):
        is_shared = blocks.port_types == port_type
        order = torch.cat([blocks.get_port_indices(is_shared), blocks.get_port_indices(~is_shared)])
        reordered.append(half[..., order[:, None], order])
    first, second = reordered
    shared = slice(None, shared_count)
    outer = slice(shared_count, None)
    factor = _factor_schur_update(
        interior=first[..., shared, shared] + second[..., shared, shared],
        coupling=torch.cat([first[..., shared, outer], second[..., shared, outer]], -1),
    )
    merged = factor.mT @ -factor
    merged[..., :outer_count, :outer_count] += first[..., outer, outer]
    merged[..., outer_count:, outer_count:] += second[..., outer, outer]
    outer_types = [blocks.port_types[blocks.port_types != port_type] for port_type in joined_types]
    return _Blocks(_recompute_diagonal(merged), torch.cat(outer_types))


def _factor_schur_update(interior: Tensor, coupling: Tensor) -> Tensor:
    """Return S with SᵀS = couplingᵀ·interior⁻¹·coupling."""
    cholesky_factor = torch.linalg.cholesky_ex(interior).L
    return torch.linalg.solve_triangular(cholesky_factor, coupling, upper=False)


def _recompute_diagonal(admittances: Tensor) -> Tensor:
    """Set the diagonal in place so that each row sums to 0, which conserves current.

    The diagonal of a Schur complement suffers from cancellation if the wires have a low
    resistance, and that error would act as a leakage to ground.
    """
    diagonal = admittances.diagonal(0, -2, -1).zero_()
    diagonal.sub_(admittances.sum(-1))
    return admittances
