"""Exports and imports conductances in the CSV format of IBM's Fusion chip service.

The file has six header rows, with one column per analog layer: its index among the model's
modules, class name, device count, output count, input count and name. One row of conductances per
layer follows.
"""

import csv
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ohmtorch.analysis.table import escape_formula
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import add_blank_programmed_state
from ohmtorch.errors import OhmtorchError, TileError
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    FusionConductanceConverter,
)
from ohmtorch.tiles.tile import Tile

__all__ = ["FusionExportError", "fusion_export", "fusion_import"]

#: What a converter needs to invert the conversion of one tile.
type ConverterParameters = dict[str, Tensor]

_HEADER_ROW_COUNT = 6


class FusionExportError(OhmtorchError, ValueError):
    """The conductances, or their file, do not match the model."""


def fusion_export(
    analog_model: nn.Module,
    g_converter: BaseConductanceConverter | None = None,
    file_name: str | Path | None = None,
) -> tuple[dict[str, list[float]], dict[str, list[ConverterParameters]], dict[str, Tensor]]:
    """Convert a model's stored weights to conductances.

    Args:
        analog_model: A model whose analog layers all have an inference config.
        g_converter: The converter; by default a `FusionConductanceConverter`.
        file_name: The CSV file to write, if any.

    Returns:
        Each layer's conductances as one list, tile after tile; each layer's converter parameters,
        one entry per tile; and a copy of the state dict. `fusion_import` takes all three.

    Raises:
        TileError: If the model has no analog layer, or one without an inference config.
    """
    converter = g_converter or FusionConductanceConverter()
    conductances: dict[str, list[float]] = OrderedDict()
    converter_parameters: dict[str, list[ConverterParameters]] = OrderedDict()
    for name, layer in _get_inference_layers(analog_model).items():
        device_vectors = []
        converter_parameters[name] = []
        for tile in layer.analog_tiles():
            weights, _ = tile.get_weights(apply_weight_scaling=False)
            device_matrices, parameters = converter.convert_to_conductances(weights)
            device_vectors += [matrix.flatten() for matrix in device_matrices]
            converter_parameters[name].append(parameters)
        conductances[name] = torch.cat(device_vectors).tolist()
    if file_name is not None:
        header = _build_header(analog_model, [len(row) for row in conductances.values()])
        with Path(file_name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([*header, *conductances.values()])
    state_dict = OrderedDict(
        (key, tensor.clone()) for key, tensor in analog_model.state_dict().items()
    )
    return conductances, converter_parameters, state_dict


def fusion_import(
    conductance_data: Mapping[str, Sequence[float]] | str | Path,
    analog_model: nn.Module,
    params: Mapping[str, Sequence[ConverterParameters]],
    state_dict: Mapping[str, Tensor] | None = None,
    g_converter: BaseConductanceConverter | None = None,
) -> nn.Module:
    """Make measured conductances the model's programmed state. `weight` stays the target.

    Args:
        conductance_data: The conductances by layer name, or the path of a CSV file.
        analog_model: The model that was exported.
        params: The converter parameters from `fusion_export`.
        state_dict: A state dict to load first, if any.
        g_converter: The converter of the export.

    Returns:
        `analog_model`, in evaluation mode.

    Raises:
        FusionExportError: If the data does not match the model, or if a layer has slicing, faults
            or wire resistance. The model is then unchanged.
    """
    converter = g_converter or FusionConductanceConverter()
    if isinstance(conductance_data, str | Path):
        conductance_data = _read_conductances(conductance_data, analog_model)
    tile_weights = []
    for name, layer in _get_inference_layers(analog_model).items():
        if layer.get_synced_crossbar().has_circuit():
            raise FusionExportError(
                f"layer {name!r} simulates slicing, faults or wires, which measured conductances "
                "cannot be combined with"
            )
        tiles = list(layer.analog_tiles())
        conductances = torch.tensor(conductance_data.get(name, []))
        tile_conductances = _split_conductances(name, conductances, tiles, converter)
        for tile, matrices, parameters in zip(tiles, tile_conductances, params[name], strict=True):
            tile_weights.append((tile, converter.convert_back_to_weights(matrices, parameters)))
    if state_dict is not None:
        analog_model.load_state_dict(state_dict)
    for tile, weights in tile_weights:
        with tile.open_crossbar(writes=True) as crossbar:
            add_blank_programmed_state(crossbar)
            crossbar.get_buffer(PROGRAMMED_WEIGHT)[:, : tile.in_size] = weights
    return analog_model.eval()


def _get_inference_layers(model: nn.Module) -> dict[str, AnalogLayer]:
    layers = dict(AnalogLayerBase.named_analog_layers(model))
    if not layers or not all(layer.rpu_config.hardware_aware for layer in layers.values()):
        raise TileError("the Fusion chip needs analog layers that all have an inference config")
    return layers


def _build_header(model: nn.Module, device_counts: list[int]) -> list[list[str]]:
    modules = [module for module in model.modules() if not isinstance(module, Crossbar)]
    layers = _get_inference_layers(model)
    columns = []
    for (name, layer), device_count in zip(layers.items(), device_counts, strict=True):
        out_size, in_size = layer.analog_module.weight_layout[:2]
        class_name = type(layer).__name__
        columns.append((modules.index(layer), class_name, device_count, out_size, in_size, name))
    return [[str(escape_formula(value)) for value in row] for row in zip(*columns, strict=True)]


def _read_conductances(path: str | Path, model: nn.Module) -> dict[str, list[float]]:
    """Parse a CSV file and check its header, except for the module indices."""
    rows = []
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        for row in csv.reader(file):
            if cells := [cell.strip() for cell in row if cell.strip()]:
                rows.append(cells)
    layer_names = list(_get_inference_layers(model))
    header_length = _HEADER_ROW_COUNT
    if layer_names == [""]:  # the model is a single layer, so the row of names is empty
        header_length -= 1
    if len(rows) != header_length + len(layer_names):
        raise FusionExportError(
            f"{path} should have a header and {len(layer_names)} rows of values"
        )
    header = rows[:header_length]
    value_rows = rows[header_length:]
    expected_header = _build_header(model, [len(row) for row in value_rows])
    if header[1:] != expected_header[1:header_length]:
        raise FusionExportError(
            f"the header of {path} is {header}; the model's is {expected_header}"
        )
    return {
        name: [float(cell) for cell in row]
        for name, row in zip(layer_names, value_rows, strict=True)
    }


def _split_conductances(
    layer_name: str, conductances: Tensor, tiles: list[Tile], converter: BaseConductanceConverter
) -> list[list[Tensor]]:
    """Return, for each tile, one conductance matrix per device of a cell."""
    devices_per_cell = len(converter.convert_to_conductances(torch.eye(2))[0])
    device_counts = [devices_per_cell * tile.out_size * tile.in_size for tile in tiles]
    if len(conductances) != sum(device_counts) or not conductances.isfinite().all():
        raise FusionExportError(
            f"layer {layer_name!r} needs {sum(device_counts)} finite conductances"
        )
    return [
        list(chunk.view(devices_per_cell, tile.out_size, tile.in_size))
        for tile, chunk in zip(tiles, conductances.split(device_counts), strict=True)
    ]
