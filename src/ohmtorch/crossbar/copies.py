"""Temporary copies of a crossbar's state: of one tile, and for one call with other weights."""

import copy
import math

import torch
from torch import Tensor, nn

from ohmtorch.algorithms.arrays import make_state_tensor
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ownership import INITIAL_CLIP_BOUNDS, READOUT_NAME, Owner, select_owned


def copy_tile(crossbar: Crossbar, row_tile: int, column_tile: int) -> Crossbar:
    """Return one tile as a crossbar with contiguous tensors, which kernels need.

    It shares the write key and the host state with `crossbar`.
    """

    def copy_block(name: str, tensor: Tensor) -> Tensor:
        if name not in crossbar.granularities:
            return tensor
        block = crossbar.granularities[name].get_block(crossbar.plan.tiling, row_tile, column_tile)
        return tensor[block].detach().clone(memory_format=torch.contiguous_format)

    buffers = {name: copy_block(name, buffer) for name, buffer in crossbar._buffers.items()}
    parameters = dict(crossbar._parameters)
    for name, parameter in parameters.items():
        if parameter is not None:
            parameters[name] = nn.Parameter(copy_block(name, parameter), requires_grad=False)
    plan = crossbar.plan.get_tile_plan(row_tile, column_tile)
    tile = _copy_attributes(crossbar, plan=plan, _buffers=buffers, _parameters=parameters)
    tile.plan.algorithm.invalidate_aging_kernels()
    return tile


def write_back_tile(crossbar: Crossbar, tile: Crossbar, row_tile: int, column_tile: int) -> None:
    """Write the state of a `copy_tile` result into its blocks of `crossbar`.

    The tile may have programmed state only if `crossbar` has some.
    """
    tiling = crossbar.plan.tiling
    for name, granularity in tile.granularities.items():
        tile_values = tile._buffers.get(name, tile._parameters.get(name))
        if tile_values is None:
            continue
        if name in tile._buffers and name not in crossbar._buffers:
            initial_value = _get_initial_value(crossbar, name, tile_values)
            crossbar.add_buffers({name: make_state_tensor(granularity, tiling, initial_value)})
        getattr(crossbar, name)[granularity.get_block(tiling, row_tile, column_tile)] = tile_values
    for name in select_owned(crossbar._buffers.keys() - tile._buffers.keys(), Owner.PROGRAMMING):
        block = crossbar.granularities[name].get_block(tiling, row_tile, column_tile)
        values = crossbar._buffers[name][block]  # this tile is no longer programmed
        values.fill_(_get_unset_value(values))
    crossbar.is_scaled = tile.is_scaled
    crossbar.plan.algorithm.invalidate_aging_kernels()


def copy_for_one_call(crossbar: Crossbar) -> Crossbar:
    """Return a copy with separate buffers, which shares the plan and the parameters."""
    buffers = {name: buffer.clone() for name, buffer in crossbar._buffers.items()}
    if INITIAL_CLIP_BOUNDS in buffers:  # the shared bounds must not follow other weights
        buffers[INITIAL_CLIP_BOUNDS].fill_(math.nan)
    host_state = copy.copy(crossbar.host_state)
    host_state.programming = copy.copy(host_state.programming)
    host_state.sync = copy.copy(host_state.sync)
    sync = host_state.sync
    if sync.last_synced_weight is not None:
        sync.last_synced_weight = sync.last_synced_weight.clone()
    duplicate = _copy_attributes(
        crossbar, _buffers=buffers, _parameters={**crossbar._parameters}, host_state=host_state
    )
    if _has_foreign_weight_record(crossbar):
        duplicate.clear_programmed_state()
    return duplicate


def _copy_attributes(crossbar: Crossbar, **replacements: object) -> Crossbar:
    """The copy uses the same launch cache, until either crossbar starts a new state version."""
    duplicate = object.__new__(type(crossbar))
    vars(duplicate).update(vars(crossbar), granularities={**crossbar.granularities}, **replacements)
    return duplicate


def _get_initial_value(crossbar: Crossbar, name: str, tile_values: Tensor) -> Tensor | float:
    """Return what the other tiles hold in a buffer that one tile has added."""
    if READOUT_NAME.fullmatch(name):
        return crossbar.get_readout_variation(name)
    return _get_unset_value(tile_values)


def _get_unset_value(tensor: Tensor) -> float:
    return math.nan if tensor.is_floating_point() else 0


def _has_foreign_weight_record(crossbar: Crossbar) -> bool:
    """Return whether a call substitutes another model's buffers, but no programmed ones."""
    if crossbar.host_state.programming.buffers is None:
        return False
    programmed, record = crossbar.host_state.programming.buffers
    current_record = crossbar.get_weight_record()
    if programmed is not crossbar._buffers.get(PROGRAMMED_WEIGHT) or record is current_record:
        return False
    return not record.equal(current_record)
