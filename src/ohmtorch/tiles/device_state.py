"""The per-cell state of a tile's devices: hidden parameters, the update index and faults."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import make_state_tensor
from ohmtorch.circuit.faults import unpack_faults
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ownership import MEASURED_FAULTS, PROGRAMMED_FAULTS
from ohmtorch.errors import ArgumentError, ShapeError
from ohmtorch.layout.tiling import Granularity
from ohmtorch.programming.programmed_devices import validate_faults
from ohmtorch.programming.programmed_state import get_conductances
from ohmtorch.tiles.access import TilePosition, open_tile


def copy_hidden_parameters(crossbar: Crossbar) -> OrderedDict[str, Tensor]:
    parameters = crossbar.plan.algorithm.get_hidden_parameters(crossbar.get_operands())
    return OrderedDict(
        (name, values.to("cpu", copy=True).contiguous()) for name, values in parameters.items()
    )


def write_hidden_parameters(crossbar: Crossbar, parameters: Mapping[str, Tensor]) -> None:
    algorithm = crossbar.plan.algorithm
    operands = crossbar.get_operands()
    old_parameters = algorithm.get_hidden_parameters(operands)
    mismatched_names = old_parameters.keys() ^ parameters.keys()
    if mismatched_names:
        raise ArgumentError(
            f"missing or unknown hidden parameters: {', '.join(sorted(mismatched_names))}"
        )
    new_parameters = {}
    for name, old_values in old_parameters.items():
        values = torch.as_tensor(parameters[name]).to(old_values)
        if values.shape != old_values.shape:
            raise ShapeError(
                f"expected {name} of shape {tuple(old_values.shape)}, got {tuple(values.shape)}"
            )
        new_parameters[name] = values
    algorithm.set_hidden_parameters(operands, new_parameters)
    algorithm.update_effective_weights(operands)


def get_update_index(crossbar: Crossbar) -> int:
    indices = crossbar._buffers.get("update_index")
    return 0 if indices is None else int(indices.flatten()[0])


def set_update_index(crossbar: Crossbar, index: int) -> None:
    indices = crossbar._buffers.get("update_index")
    device_count = 1 if indices is None else len(crossbar.plan.algorithm.arrays)
    if index not in range(device_count):
        raise ArgumentError(
            f"this tile's update index should be from 0 to {device_count - 1}, not {index}"
        )
    if indices is not None:
        indices.fill_(index)


def get_fault_map(crossbar: Crossbar) -> Tensor:
    """Return the measured and the randomly drawn faults as (devices, rows, columns)."""
    conductances = get_conductances(crossbar, crossbar.analog_weight)
    packed_faults = torch.zeros_like(conductances[0], dtype=torch.long)
    for name in MEASURED_FAULTS, PROGRAMMED_FAULTS:
        packed_faults |= crossbar._buffers.get(name, 0)
    return torch.stack(unpack_faults(packed_faults, len(conductances)))


def set_fault_map(tile: TilePosition, faults: object) -> None:
    """Store the tile's measured faults, and discard the programmed state of its whole layer."""
    with open_tile(tile) as tile_state:
        shape = get_conductances(tile_state, tile_state.analog_weight).shape
    packed_faults = validate_faults(faults, shape, tile.rpu_config)
    crossbar = tile.layer.get_synced_crossbar()
    crossbar.clear_programmed_state()
    if MEASURED_FAULTS not in crossbar._buffers:
        no_faults = make_state_tensor(Granularity.CELL, crossbar.plan.tiling, 0)
        crossbar.add_buffers({MEASURED_FAULTS: no_faults})
    layer_faults = crossbar.get_buffer(MEASURED_FAULTS)
    tile.get_block(layer_faults, Granularity.CELL).copy_(packed_faults)
    if not (packed_faults.any() or layer_faults.any()):
        crossbar.remove_buffers([MEASURED_FAULTS])
    crossbar.mark_state_changed()
