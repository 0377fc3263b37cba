"""Parses one tile of a checkpoint of aihwkit, and restores a tile from it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.weight_writes import write_stored_weights
from ohmtorch.readout.periphery import VARIATION_KEYS
from ohmtorch.tiles.tile import Tile
from ohmtorch.tracing.operands import Operands

#: The key under which aihwkit stores a tile's state, which is a nested dictionary.
TILE_STATE_KEY = "analog_tile_state"
#: The prefix of the update algorithm's entries in the tile state's "state_extra".
_DEVICE_PREFIX = "rpu.rpu_device."
_LEGACY_ENTRY_NAMES = {"analog_alpha_scale": "mapping_scales"}
#: Maps ohmtorch's buffers to aihwkit's entries below `_DEVICE_PREFIX`.
_COUNTER_ENTRY_NAMES = {
    "running_x_peak": "m_x",
    "running_d_peak": "m_d",
    "update_index": "current_device_idx",
    "rows_reads": "current_row_index",
}
#: These map the buffers of aihwkit's `TorchTransferTile` to hidden parameters.
_TTV2_BUFFER_NAMES = {"hidden_weight": "buffered_FP_weight_0"}
_AGAD_BUFFER_NAMES = {
    "hidden_weight": "buffered_FP_weight",
    "past_mean_weight": "running_mean_weight",
    "reference_weight": "past_mean_weight",
}


class SavedTile:
    """One tile of a checkpoint.

    Args:
        entries: The state dict's entries under the tile's prefix, without that prefix.

    Attributes:
        entries: Those entries, merged with the contents of the nested tile state.
        config: The unpickled config; see `convert_saved_config`.
        stored_weights: The weights without digital scales, of shape (outputs, inputs).
        hidden_parameters: The per-cell values, by name.
        extra_state: Counters, choppers and readout variations, as lists by aihwkit's names.
    """

    def __init__(self, entries: Mapping[str, Any]) -> None:
        tile_state = entries[TILE_STATE_KEY]
        self.entries = {
            _LEGACY_ENTRY_NAMES.get(name, name): value
            for name, value in tile_state.items()
            if value is not None
        }
        self.entries.update(entries)
        self.config: object = tile_state["rpu_config"]
        self.extra_state: dict[str, list[float]] = tile_state.get("state_extra") or {}
        if f"tile.weight_tile.{TILE_STATE_KEY}" in entries:
            self.stored_weights, self.hidden_parameters = _parse_transfer_tile(entries)
            is_flipped = entries["tile.chopper"] < 0
            self.extra_state = {_DEVICE_PREFIX + "in_chopper": is_flipped.tolist()}
        else:
            self.stored_weights, self.hidden_parameters = _parse_tile_state(tile_state)

    def get_row_factors(self, name: str) -> Tensor:
        """Return the scale `name` with one value per output, or ones if the tile lacks it."""
        factors = torch.as_tensor(self.entries.get(name, 1.0), device="cpu").detach().float()
        return factors.flatten().expand(len(self.stored_weights))

    def compute_scaled_weights(self) -> Tensor:
        """Return the stored weights times the mapping scales and the learned output scales."""
        scales = self.get_row_factors("mapping_scales") * self.get_row_factors("out_scaling_alpha")
        return self.stored_weights * scales[:, None]

    def restore_tile(self, tile: Tile) -> list[str]:
        """Restore a tile of the same shape, and return the kinds of state that it cannot hold."""
        dropped_state = []
        names_match = tile.get_hidden_parameters().keys() == self.hidden_parameters.keys()
        if self.hidden_parameters and not names_match:
            dropped_state.append("hidden parameters")
        with tile.open_crossbar(writes=True) as crossbar:
            self._restore_scales(crossbar)
            write_stored_weights(crossbar, self.stored_weights)
            if self.hidden_parameters and names_match:
                self._restore_cells(crossbar)
            if crossbar.input_range is not None and "input_range" in self.entries:
                crossbar.input_range.copy_(self.entries["input_range"])
                crossbar.input_range_update_idx.copy_(self.entries.get("input_range_update_idx", 0))
            elif "input_range" in self.entries:
                dropped_state.append("input ranges")
        self._restore_readout_variations(tile)
        return dropped_state

    def _restore_scales(self, crossbar: Crossbar) -> None:
        """Learned scales that the crossbar cannot hold are multiplied into the mapping scales."""
        mapping_scales = self.get_row_factors("mapping_scales")
        learned_scales = self.get_row_factors("out_scaling_alpha")
        parameter = crossbar.out_scaling_alpha
        if parameter is not None and (learned_scales == learned_scales[: parameter.numel()]).all():
            parameter.copy_(learned_scales[: parameter.numel()])
        else:
            mapping_scales = mapping_scales * learned_scales
            if parameter is not None:
                parameter.fill_(1)
        crossbar.mapping_scales.copy_(mapping_scales)
        crossbar.is_scaled |= bool((mapping_scales != 1).any())

    def _restore_cells(self, crossbar: Crossbar) -> None:
        """Restore the hidden parameters, the weights and the counters, without clipping.

        In aihwkit a cell with a reference can exceed its bounds. The bounds are infinite during the
        writes here, so such a cell keeps its value until its next pulse.
        """
        operands = crossbar.get_operands()
        algorithm = crossbar.plan.algorithm
        parameters = {
            name: values.to(operands[EFFECTIVE_WEIGHT])
            for name, values in self.hidden_parameters.items()
        }
        bounds = {
            name: values
            for name, values in parameters.items()
            if name.startswith(("max_b", "min_b"))
        }
        unbounded_parameters = parameters | {
            name: values + (math.inf if "max" in name else -math.inf)
            for name, values in bounds.items()
        }
        algorithm.set_hidden_parameters(operands, unbounded_parameters)
        write_stored_weights(crossbar, self.stored_weights)
        # The write has cleared the buffers and the fast arrays.
        algorithm.set_hidden_parameters(operands, unbounded_parameters)
        for name, values in bounds.items():
            algorithm.get_hidden_parameters(operands)[name].copy_(values)
        self._restore_counters(operands)
        operands[EFFECTIVE_WEIGHT].copy_(self.stored_weights)

    def _restore_counters(self, operands: Operands) -> None:
        """Restore those counters and choppers for which the algorithm has a buffer that fits."""
        saved = {
            name.removeprefix(_DEVICE_PREFIX): torch.tensor(
                values, dtype=torch.float64, device="cpu"
            )
            for name, values in self.extra_state.items()
            if name.startswith(_DEVICE_PREFIX) and values
        }
        buffers = {
            buffer_name: saved[entry_name]
            for buffer_name, entry_name in _COUNTER_ENTRY_NAMES.items()
            if entry_name in saved
        }
        for name in ("in_chopper", "out_chopper"):
            if name in saved:
                signs = 1 - 2 * (saved[name] != 0).float()  # aihwkit stores flags for -1
                buffers[name] = signs
                buffers[f"{name}_before"] = signs * (1 - 2 * saved.get(f"{name}_switched", 0))
        for stage_index, line_index in enumerate(saved.get("current_slice_indices", ())):
            name = f"stage_{stage_index}_reads"
            read_counts = operands.get(name)
            if read_counts is not None:
                buffers[name] = line_index + read_counts.numel() * saved.get("transfer_counter", 0)
        for name, values in buffers.items():
            if name in operands and values.numel() in (1, operands[name].numel()):
                operands[name].view(-1).copy_(values)

    def _restore_readout_variations(self, tile: Tile) -> None:
        """Restore the fixed per-line variations that the tile's readouts use."""
        for direction, abbreviation in (("forward", "fwd"), ("backward", "bwd")):
            variations = {
                key: self.extra_state.get(f"rpu.fb_pass.{abbreviation}.{key}")
                for key in VARIATION_KEYS
            }
            if direction == "forward" and "tile.out_noise_values" in self.entries:
                noise_values = self.entries["tile.out_noise_values"]
                variations["out_noise_values"] = noise_values.flatten().tolist()
            readout = getattr(tile.layer.analog_module.plan, direction)
            set_parameters = getattr(tile, f"set_{direction}_parameters")
            for key in VARIATION_KEYS:
                if variations[key] and readout.uses_variation(key):
                    set_parameters({key: variations[key]})


def _parse_tile_state(tile_state: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the stored weights and the hidden parameters."""
    stored_weights = torch.as_tensor(tile_state["analog_tile_weights"]).detach().cpu()
    names = tile_state.get("analog_tile_hidden_parameter_names", ())
    values = tile_state["analog_tile_hidden_parameters"] if names else ()
    return stored_weights, dict(zip(names, values, strict=True))


def _parse_transfer_tile(entries: Mapping[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the stored weights and the hidden parameters of a `TorchTransferTile`.

    It has one inner tile for the fast array and one for the weights, and transposed buffers.
    """
    hidden_parameters = {}
    for array_index, tile_name in enumerate(("grad_tile", "weight_tile")):
        weights, parameters = _parse_tile_state(entries[f"tile.{tile_name}.{TILE_STATE_KEY}"])
        parameters["hidden_weights"] = weights
        for name, values in parameters.items():
            hidden_parameters[f"{name}_{array_index}"] = values
    buffer_names = _AGAD_BUFFER_NAMES if "tile.past_mean_weight" in entries else _TTV2_BUFFER_NAMES
    for buffer_name, parameter_name in buffer_names.items():
        hidden_parameters[parameter_name] = entries[f"tile.{buffer_name}"].T
    return hidden_parameters["hidden_weights_1"], hidden_parameters
