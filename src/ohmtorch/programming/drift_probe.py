"""Measures drift as hardware does: by sending probe vectors through the analog product."""

import functools
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.config.overrides import is_overridden
from ohmtorch.crossbar.circuit import ProductMatrices, get_matrix_granularity
from ohmtorch.crossbar.copies import copy_tile
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import disable_scaling
from ohmtorch.crossbar.products import run_forward_mvm
from ohmtorch.errors import TileError
from ohmtorch.layout.vectors import Vectors, get_matrix_geometry
from ohmtorch.noise_models.drift_compensation import (
    BaseDriftCompensation,
    GlobalDriftCompensation,
    ProbedTile,
)
from ohmtorch.tracing.operands import Operands

#: The methods of `GlobalDriftCompensation` that the measurement of all tiles at once replaces.
_INLINED_METHODS = "get_readout_tensor", "readout", "init_baseline", "apply", "pool_magnitudes"


def measure_baseline(crossbar: Crossbar, programmed: ProductMatrices, target: Tensor) -> Tensor:
    """Return the reference magnitudes of drift compensation, as (column tiles, rows).

    If a user's compensation gives one number for a tile, the tile's other rows are NaN.

    Args:
        programmed: The matrices directly after programming.
        target: The stored weights that were programmed.
    """
    compensation = crossbar.rpu_config.drift_compensation
    tiling = crossbar.plan.tiling
    out_scale = crossbar.plan.forward.io.out_scale
    if _probes_all_tiles_at_once(compensation):
        if compensation.exact_reference:
            magnitudes = _average_over_inputs(crossbar, (out_scale * target).abs_())
        else:
            magnitudes = _measure_magnitudes(crossbar, programmed)
        return compensation.pool_magnitudes(magnitudes, tiling.rows)
    baseline = torch.full_like(crossbar.mapping_scales, torch.nan)
    if compensation is None:
        return baseline
    for (row_tile, column_tile), (rows, columns) in tiling.list_blocks():
        tile_target = out_scale * target[rows, columns]
        tile = ProbedTile(
            in_size=tile_target.shape[1],
            out_size=tile_target.shape[0],
            read=_make_tile_product(crossbar, programmed, row_tile, column_tile),
            read_exactly=functools.partial(_multiply_exactly, tile_target),
        )
        values = _validate_readout(compensation, compensation.init_baseline(tile), tile.out_size)
        baseline[column_tile, rows][: len(values)] = values
    return baseline


def compute_compensation(crossbar: Crossbar, drifted: ProductMatrices, baseline: Tensor) -> Tensor:
    """Return the factors that compensate the `drifted` matrices, as (column tiles, rows)."""
    compensation = crossbar.rpu_config.drift_compensation
    tiling = crossbar.plan.tiling
    if _probes_all_tiles_at_once(compensation):
        magnitudes = _measure_magnitudes(crossbar, drifted)
        return baseline / compensation.pool_magnitudes(magnitudes, tiling.rows)
    factors = torch.ones_like(baseline)
    if compensation is None:
        return factors
    for (row_tile, column_tile), (rows, columns) in tiling.list_blocks():
        probes = compensation.get_readout_tensor(columns.stop - columns.start)
        outputs = _make_tile_product(crossbar, drifted, row_tile, column_tile)(probes)
        tile_baseline = baseline[column_tile, rows]
        is_scalar = tile_baseline[1:].isnan().all()
        result = compensation.apply(outputs, tile_baseline[0] if is_scalar else tile_baseline)
        factors[column_tile, rows] = _validate_readout(compensation, result, len(tile_baseline))
    return factors


def _probes_all_tiles_at_once(compensation: object) -> TypeGuard[GlobalDriftCompensation]:
    return isinstance(compensation, GlobalDriftCompensation) and not is_overridden(
        compensation, GlobalDriftCompensation, *_INLINED_METHODS
    )


def _validate_readout(
    compensation: BaseDriftCompensation, result: Tensor | float, output_count: int
) -> Tensor:
    """Return the `result` of a user's method as a vector of 1 or `output_count` elements."""
    values = torch.as_tensor(result).flatten()
    if len(values) not in (1, output_count):
        raise TileError(
            f"{type(compensation).__name__} should give one number, or one for each of the "
            f"{output_count} outputs, not {len(values)}"
        )
    return values


def _multiply_exactly(weights: Tensor, x: Tensor) -> Tensor:
    return x.to(weights) @ weights.T


def _make_tile_product(
    crossbar: Crossbar, matrices: ProductMatrices, row_tile: int, column_tile: int
) -> Callable[[Tensor], Tensor]:
    """Return a function that multiplies vectors by one tile's blocks of `matrices`."""
    tile = copy_tile(crossbar, row_tile, column_tile)
    tile_matrices = {}
    for name, matrix in matrices.items():
        block = get_matrix_granularity(name).get_block(crossbar.plan.tiling, row_tile, column_tile)
        tile_matrices[name] = matrix[block].contiguous()

    def multiply(x: Tensor) -> Tensor:
        probes = x.to(tile_matrices[EFFECTIVE_WEIGHT]).contiguous()
        return _run_probes(tile, tile_matrices, probes)

    return multiply


def _run_probes(crossbar: Crossbar, operands: dict[str, Tensor], probes: Tensor) -> Tensor:
    """Return the analog product with each row of `probes`, without any digital scale."""
    tiling = crossbar.plan.tiling
    outputs = probes.new_empty(len(probes), tiling.rows.size)
    geometry = get_matrix_geometry(tiling.columns.size, tiling.rows.size, tiling.groups)
    x = Vectors(probes, geometry.inputs, len(probes))
    y = Vectors(outputs, geometry.outputs, len(probes))
    with disable_scaling(crossbar):
        run_forward_mvm(crossbar, x, y, Operands(operands), training=False)
    return outputs


def _measure_magnitudes(crossbar: Crossbar, matrices: ProductMatrices) -> Tensor:
    """Return each output's mean magnitude for one-hot inputs, as (column tiles, rows).

    Probe i activates input i of every tile, so one batch measures all tiles.
    """
    tiling = crossbar.plan.tiling
    columns = tiling.columns
    weights = matrices[EFFECTIVE_WEIGHT]
    device = weights.device
    edges = columns.get_edges(device)
    probe_indices = torch.arange(columns.max_tile_size, device=device)
    indices_in_tile = torch.arange(columns.size, device=device) - columns.expand_tiles(
        edges[:-1], 0
    )
    probes = (probe_indices[:, None] == indices_in_tile).to(weights.dtype).repeat(1, tiling.groups)
    tile_outputs = weights.new_empty(columns.tile_count, tiling.rows.size, len(probes))
    _run_probes(crossbar, matrices | {"tile_outputs": tile_outputs}, probes)
    input_counts = edges.diff()[:, None]
    # A tile with fewer inputs than the largest receives zeros from the last probes.
    averaging_weights = ((probe_indices < input_counts) / input_counts).to(tile_outputs.dtype)
    with torch.autocast(device.type, enabled=False):
        return (tile_outputs.abs_() @ averaging_weights[..., None])[..., 0].float()


def _average_over_inputs(crossbar: Crossbar, per_cell: Tensor) -> Tensor:
    """Return the mean over each tile's inputs, as (column tiles, rows)."""
    columns = crossbar.plan.tiling.columns
    input_counts = columns.get_edges(per_cell.device).diff()
    return (columns.sum(per_cell, 1) / input_counts).T.contiguous()
