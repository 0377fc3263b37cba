"""Summarises how the layers of a model are mapped to tiles."""

import contextlib
import functools
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ohmtorch._torch_private import flatten_tree
from ohmtorch.analysis.table import Table, TableRow
from ohmtorch.analysis.watching import count_input_vectors
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.nn.conversion import convert_to_analog
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase, unwrap_model


class TileInfo(NamedTuple):
    """The logical and the physical size of one tile. The names are aihwkit's.

    Attributes:
        log_out_size: The number of outputs in use.
        log_in_size: The number of inputs in use, including an analog bias column.
        phy_out_size: The number of outputs that the tile has.
        phy_in_size: The number of inputs that the tile has.
    """

    log_out_size: int
    log_in_size: int
    phy_out_size: int
    phy_in_size: int

    @property
    def used_cell_count(self) -> int:
        """The number of cells that hold a weight or a bias."""
        return self.log_out_size * self.log_in_size

    @property
    def physical_cell_count(self) -> int:
        """The number of cells that the tile has."""
        return self.phy_out_size * self.phy_in_size

    @property
    def utilization(self) -> float:
        """The percentage of the tile's cells that are in use."""
        return 100 * self.used_cell_count / self.physical_cell_count


@dataclass
class LayerInfo:
    """The summary of one module.

    Attributes:
        path: The name of the module in `model.named_modules()`.
        module: The module.
        tiles_info: The size of each tile. It is empty for a digital module.
        reuse_factor: The number of vectors that each tile multiplies in one call of the model.
        input_size: The shape of the module's first input tensor.
        output_size: The shape of the module's first output tensor.

    The last three are None unless `analog_summary` was called with an `input_size`.
    """

    path: str
    module: nn.Module
    tiles_info: list[TileInfo]
    reuse_factor: int | None = None
    input_size: list[int] | None = None
    output_size: list[int] | None = None

    @property
    def name(self) -> str:
        """The name of the module's class."""
        return type(self.module).__name__

    @property
    def isanalog(self) -> bool:
        """Whether the module has tiles."""
        return bool(self.tiles_info)

    @property
    def num_tiles(self) -> int:
        """The number of tiles."""
        return len(self.tiles_info)

    @property
    def kernel_size(self) -> int | tuple[int, ...] | None:
        """The module's `kernel_size`, or None if it has no such attribute."""
        return getattr(self.module, "kernel_size", None)

    def build_row(self) -> TableRow:
        """Return the row of the summary table, with "-" for values that do not apply."""
        row: TableRow = {
            "layer": self.path or "-",
            "class": self.name,
            "input": _format_shape(self.input_size),
            "output": _format_shape(self.output_size),
            "tiles": self.num_tiles or "-",
            "largest tile": "-",
            "cells": "-",
            "use (%)": "-",
            "reuse": "-",
        }
        used_cell_count = sum(tile.used_cell_count for tile in self.tiles_info)
        if used_cell_count:
            physical_cell_count = sum(tile.physical_cell_count for tile in self.tiles_info)
            largest_tile = self.tiles_info[0]
            row["largest tile"] = f"{largest_tile.log_out_size}×{largest_tile.log_in_size}"
            row["cells"] = used_cell_count
            row["use (%)"] = round(100 * used_cell_count / physical_cell_count, 2)
            if self.reuse_factor is not None:
                row["reuse"] = self.reuse_factor
        return row


def _format_shape(shape: list[int] | None) -> str:
    if shape is None:
        return "-"
    return "×".join(map(str, shape)) if shape else "[]"


class AnalogInfo(Table):
    """The result of `analog_summary`: a row for each analog layer and each digital leaf module.

    The columns are "layer", "class", "input" and "output" (shapes), "tiles", "largest tile"
    (outputs × inputs), "cells" (in use), "use (%)" (of the tiles' cells) and "reuse" (vectors per
    tile and call). `info["tiles"]` returns a column, and `info[0]` a row.

    Args:
        layers: The summary of each module.

    Attributes:
        layer_summary: A `LayerInfo` for each row, with the size of every tile in `tiles_info`.
        total_tile_number: The number of tiles in the model.
        total_nb_analog: The number of analog layers in the model.

    Example:
        >>> info = ohmtorch.analog_summary(ohmtorch.AnalogLinear(4, 3))
        >>> info.total_nb_analog, info.total_tile_number
        (1, 1)
    """

    def __init__(self, layers: list[LayerInfo]) -> None:
        super().__init__([layer.build_row() for layer in layers])
        self.layer_summary = layers
        self.total_tile_number = sum(layer.num_tiles for layer in layers)
        self.total_nb_analog = sum(layer.isanalog for layer in layers)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self._format_totals()}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<p>{self._format_totals()}</p>"

    def _format_totals(self) -> str:
        return f"analog layers: {self.total_nb_analog}, tiles: {self.total_tile_number}"


def analog_summary(
    model: nn.Module,
    input_size: Any = None,
    rpu_config: RPUConfig | None = None,
) -> AnalogInfo:
    """List the tiles of each layer and the share of their cells that is in use.

    Args:
        model: A digital or analog model. It is not modified.
        input_size: The shape of an input batch, or an example batch as for `cost`, such as a
            tensor or a dict of keyword arguments. If it is not None, the model is called once, and
            the table also has each layer's shapes and reuse factor.
        rpu_config: If not None, describe the model as it would be after conversion with this
            config.

    Returns:
        An `AnalogInfo` table. Print it to see the summary.

    Example:
        >>> mapping = ohmtorch.MappingParameter(max_input_size=4, max_output_size=4)
        >>> config = ohmtorch.InferenceRPUConfig(mapping=mapping)
        >>> with ohmtorch.use_backend("torch"):
        ...     info = ohmtorch.analog_summary(torch.nn.Linear(8, 3), (5, 8), config)
        >>> info["tiles"], info["use (%)"], info["reuse"]
        ([2], [75.0], [5])
    """
    model = unwrap_model(model)
    if rpu_config:
        model = convert_to_analog(model, rpu_config)
    analog_layers = dict(AnalogLayerBase.named_analog_layers(model))
    layer_infos = []
    for name, module in model.named_modules():
        is_inside_crossbar = "analog_module" in name.split(".")
        if name in analog_layers:
            layer_infos.append(LayerInfo(name, module, _get_tile_infos(analog_layers[name])))
        elif not module._modules and not is_inside_crossbar:
            layer_infos.append(LayerInfo(name, module, []))
    if input_size is not None:
        _record_call(model, input_size, layer_infos)
    return AnalogInfo(layer_infos)


def _get_tile_infos(layer: AnalogLayer) -> list[TileInfo]:
    plan = layer.get_synced_crossbar().plan
    mapping = plan.config.mapping
    return [
        TileInfo(
            log_out_size=row_count,
            log_in_size=column_count,
            phy_out_size=max(row_count, mapping.max_output_size),
            phy_in_size=max(column_count, mapping.max_input_size),
        )
        for column_count in plan.tiling.columns.sizes
        for row_count in plan.tiling.rows.sizes
    ]


def _record_call(model: nn.Module, input_size: Any, layer_infos: list[LayerInfo]) -> None:
    """Call `model` once, and store each layer's shapes and reuse factor in `layer_infos`."""
    example = input_size
    if not isinstance(input_size, Tensor) and all(
        isinstance(size, Integral) for size in input_size
    ):
        first_parameter = next(model.parameters(), torch.zeros(()))
        example = first_parameter.new_zeros(tuple(input_size))
    with contextlib.ExitStack() as hook_handles:
        for info in layer_infos:
            hook = functools.partial(_record_shapes, info)
            hook_handles.enter_context(info.module.register_forward_hook(hook))
        vector_counts = count_input_vectors(model, example)
    for info in layer_infos:
        info.reuse_factor = vector_counts.get(info.path, 0)


def _record_shapes(info: LayerInfo, module: nn.Module, inputs: object, outputs: object) -> None:
    info.input_size = _find_first_shape(inputs)
    info.output_size = _find_first_shape(outputs)


def _find_first_shape(tree: object) -> list[int] | None:
    """Return the shape of the first tensor in nested containers, or None if there is none."""
    leaves, _ = flatten_tree(tree)
    return next((list(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor)), None)
