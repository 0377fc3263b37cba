"""One array of devices: its state tensors, and the kernel functions that change them.

A cell's persistent weight is the value that its device stores. Its apparent weight is what a read
sees: the persistent weight plus write noise.
"""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.devices.drift import SimpleDriftParameter
from ohmtorch.devices.ideal import Device
from ohmtorch.devices.pulsed import PulsedDevice, invert_cell_values
from ohmtorch.errors import ConfigError, LawError, TileError
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.tracing.context import Cell, ElementContext, Field
from ohmtorch.tracing.ops import Quantity, clamp, where
from ohmtorch.tracing.random import RandomStream, SeededStream

#: The name of the matrix that reads see, before mapping scales.
EFFECTIVE_WEIGHT = "analog_weight"
PULSE_COUNTERS = "up_pulses", "down_pulses"
#: The field of `WeightMirror`.
_MIRROR = "layer_weight"
_RETENTION_PARAMETERS = "decay_scales", "diffusion_rates", "reset_bias", "drift_nu"
_DRIFT_STATE = "drift_anchor", "drift_anchor_time", "drift_previous"
#: The parameters of every pulsed device start with two bounds and two step sizes.
_COMMON_PARAMETER_COUNT = 4


class StateTensor(NamedTuple):
    """A tensor of a crossbar's state, and whether it has a value per cell, line or tile."""

    granularity: Granularity
    value: Tensor


def make_state_tensor(
    granularity: Granularity, tiling: Tiling, value: Quantity = 0.0
) -> StateTensor:
    """Return CPU state filled with `value`: int64 for an integer value, float32 otherwise."""
    is_integer = isinstance(value, int) or getattr(value, "dtype", None) == torch.int64
    dtype = torch.int64 if is_integer else torch.float32
    tensor = torch.empty(granularity.get_shape(tiling), dtype=dtype, device="cpu")
    if isinstance(value, Tensor):
        tensor.copy_(value)
    else:
        tensor.fill_(value)
    return StateTensor(granularity, tensor)


class IdealArray:
    """Cells that can store any value.

    Args:
        device: The settings of the devices.
        tiling: The division of the matrix into tiles.
        prefix: The prefix of this array's buffer names.
        apparent_name: The name of the buffer that holds the apparent weights.
    """

    def __init__(self, device: Device, tiling: Tiling, prefix: str, apparent_name: str) -> None:
        self.device = device
        self.tiling = tiling
        self.prefix = prefix
        self.apparent_name = apparent_name
        self.drift_settings: SimpleDriftParameter = getattr(device, "drift", SimpleDriftParameter())
        self.write_noise_std = 0.0
        #: Maps each attribute of a `Cell` to its location in the buffers.
        self.fields: dict[str, Field] = {"apparent": (apparent_name, None)}
        self.fields |= {name: (prefix + name, None) for name in _DRIFT_STATE}

    # Host functions

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        """Return the initial buffers by name, with device-to-device variation from `seed`."""
        tensors = {self.apparent_name: make_state_tensor(Granularity.CELL, self.tiling)}
        if self.drift_settings.nu:
            for name in _DRIFT_STATE:
                tensors[self.prefix + name] = make_state_tensor(Granularity.CELL, self.tiling)
            tensors[self.prefix + "drift_clock"] = make_state_tensor(Granularity.TILE, self.tiling)
        return tensors

    def get_hidden_parameters(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the per-cell parameters under aihwkit's names."""
        return {}

    def set_hidden_parameters(
        self, buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]
    ) -> None:
        """Do nothing, because an ideal array has no hidden parameters."""

    def get_persistent_weights(self, buffers: Mapping[str, Tensor]) -> Tensor:
        """Return the persistent weights."""
        return buffers[self.apparent_name]

    def restore_weights(self, buffers: Mapping[str, Tensor], weight: Tensor) -> None:
        """Do nothing, because no parameter of an ideal array affects its weights."""

    def get_pulse_counters(self, buffers: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the counts of upward and of downward pulses."""
        raise TileError(f"{type(self.device).__name__} takes no pulses")

    def has_aging(self, name: str, buffers: Mapping[str, Tensor]) -> bool:
        """Return whether decay ("decay_scales") or diffusion ("diffusion_rates") is enabled."""
        return bool(self.device.lifetime if name == "decay_scales" else self.device.diffusion)

    # Kernel functions

    def load_persistent_weight(self, cell: Cell) -> Quantity:
        return cell.apparent

    def load_retention_parameter(self, cell: Cell, name: str) -> Quantity:
        """Return the cell's value of one of `_RETENTION_PARAMETERS`."""
        lifetime = self.device.lifetime
        values = {
            "decay_scales": 1 - 1 / lifetime if lifetime else 1.0,
            "diffusion_rates": self.device.diffusion,
            "reset_bias": 0.0,
            "drift_nu": self.drift_settings.nu,
        }
        return values[name]

    def set_persistent_weight(
        self, ctx: ElementContext, weight: Quantity, draw: RandomStream | None
    ) -> None:
        """Store `weight` in the cell. Write noise is drawn anew unless `draw` is None."""
        ctx.get_cell(self.fields).apparent = weight

    def program_weight(self, ctx: ElementContext, weight: Quantity, draw: RandomStream) -> None:
        """Store `weight` for `set_weights`, with write noise under `apply_write_noise_on_set`."""
        is_noisy = getattr(self.device, "apply_write_noise_on_set", True)
        self.set_persistent_weight(ctx, weight, draw if is_noisy else None)

    def apply_decay(self, ctx: ElementContext, draw: RandomStream) -> None:
        """Move the weight toward `reset_bias`, by `alpha * (1 - decay_scales)` of the distance."""
        cell = ctx.get_cell(self.fields)
        bias = self.load_retention_parameter(cell, "reset_bias")
        decay_rate = 1 - self.load_retention_parameter(cell, "decay_scales")
        distance = self.load_persistent_weight(cell) - bias
        weight = bias + distance * (1 - ctx.load("alpha") * decay_rate)
        self.set_persistent_weight(ctx, weight, draw)

    def apply_diffusion(self, ctx: ElementContext, draw: RandomStream) -> None:
        """Add Gaussian noise whose standard deviation is the cell's diffusion rate."""
        cell = ctx.get_cell(self.fields)
        noise = self.load_retention_parameter(cell, "diffusion_rates") * draw.normal()
        self.set_persistent_weight(ctx, self.load_persistent_weight(cell) + noise, draw)

    def reset_cell(self, ctx: ElementContext, draw: RandomStream, is_selected: Quantity) -> None:
        """Where `is_selected`, set the weight to `reset_bias` plus noise of `reset_std`."""
        if not hasattr(self.device, "reset_std"):
            raise TileError(f"{type(self.device).__name__} cannot be reset")
        cell = ctx.get_cell(self.fields)
        bias = self.load_retention_parameter(cell, "reset_bias")
        reset_weight = bias + self.device.reset_std * draw.normal()
        weight = where(is_selected, reset_weight, self.load_persistent_weight(cell))
        self.set_persistent_weight(ctx, weight, draw)

    def apply_drift(self, ctx: ElementContext, draw: RandomStream) -> None:
        """Advance the drift by `delta_t`. It restarts if the weight changed since the last call."""
        cell = ctx.get_cell(self.fields)
        drift = self.drift_settings
        previous_time = ctx.load(self.prefix + "drift_clock", *ctx.tile)
        weight = self.load_persistent_weight(cell)
        time = previous_time + ctx.load("delta_t") / drift.t_0
        is_first_call = previous_time == 0.0
        was_written = ~is_first_call & (abs(weight - cell.drift_previous) > drift.reset_tol)
        cell.drift_anchor = where(is_first_call | was_written, weight, cell.drift_anchor)
        cell.drift_anchor_time = where(was_written, time, cell.drift_anchor_time)
        age = time - cell.drift_anchor_time
        exponent = self.load_retention_parameter(cell, "drift_nu")
        drifted_weight = drift.drifted(weight, age, exponent, cell, draw) + drift.noise(draw)
        self.set_persistent_weight(ctx, drifted_weight, draw)
        cell.drift_previous = self.load_persistent_weight(cell)


class PulsedArray(IdealArray):
    """Bounded cells that change by pulses.

    A cell's state and the parameters that a pulse reads are adjacent in the "cells" buffer, so
    that a pulse touches one cache line.

    Args:
        has_bias_column: Whether the last column is an analog bias.
    """

    device: PulsedDevice
    #: Whether each cell's up and down parameters are swapped, and its bounds mirrored.
    is_inverted = False

    def __init__(
        self,
        device: PulsedDevice,
        tiling: Tiling,
        prefix: str,
        apparent_name: str,
        has_bias_column: bool,
    ) -> None:
        super().__init__(device, tiling, prefix, apparent_name)
        self.has_bias_column = has_bias_column
        self.write_noise_std = getattr(device, "write_noise_std", 0.0)
        self.parameter_names = list(self._draw_parameters(seed=0, shape=(1, 1)))
        separate_names = *_RETENTION_PARAMETERS, *PULSE_COUNTERS
        for name in {*self.parameter_names} & {"state", *self.fields, *separate_names}:
            raise ConfigError(f"{type(device).__name__}.draw_cells may not assign cell.{name}")
        self.fields |= {name: (prefix + name, None) for name in separate_names}
        for index, name in enumerate(["state", *self.parameter_names]):
            self.fields[name] = prefix + "cells", index

    # Host functions

    def _draw_parameters(self, seed: int, shape: tuple[int, int]) -> dict[str, Tensor]:
        make_stream = functools.partial(self._make_stream, seed, shape)
        cell = self.device.draw_bounds_and_steps(make_stream, self.has_bias_column)
        self.device.draw_cells(cell, make_stream("model"))
        self.device.check_cells(cell)
        if self.is_inverted:
            invert_cell_values(cell)
        return {
            name: torch.as_tensor(value, dtype=torch.float32, device="cpu").expand(shape)
            for name, value in vars(cell).items()
        }

    def _make_stream(self, seed: int, shape: tuple[int, int], purpose: str) -> RandomStream:
        return SeededStream(seed, self.prefix + purpose, shape)

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        tiling = self.tiling
        parameters = self._draw_parameters(seed, tiling.shape)
        cells = torch.stack([torch.zeros_like(parameters["max_bound"]), *parameters.values()], -1)
        make_stream = functools.partial(self._make_stream, seed, tiling.shape)
        retention = self.device.draw_retention(make_stream)
        counters = dict.fromkeys(PULSE_COUNTERS if self.device.count_pulses else (), 0)
        tensors = super().draw_state(seed)
        for name, value in (retention | counters).items():
            tensors[self.prefix + name] = make_state_tensor(Granularity.CELL, tiling, value)
        tensors[self.prefix + "cells"] = StateTensor(Granularity.CELL, cells)
        dw_min = make_state_tensor(Granularity.TILE, tiling, self.device.dw_min)
        tensors[self.prefix + "dw_min"] = dw_min
        return tensors

    def _get_field_view(self, buffers: Mapping[str, Tensor], name: str) -> Tensor:
        buffer_name, index = self.fields[name]
        return buffers[buffer_name] if index is None else buffers[buffer_name][..., index]

    def get_hidden_parameters(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        common_names = *self.parameter_names[:_COMMON_PARAMETER_COUNT], *_RETENTION_PARAMETERS
        values = {name: self._get_field_view(buffers, name) for name in common_names}
        if self.write_noise_std:
            values["persistent_weights"] = self.get_persistent_weights(buffers)
        for name in self.parameter_names[_COMMON_PARAMETER_COUNT:]:
            values[name] = self._get_field_view(buffers, name)
        return values

    def set_hidden_parameters(
        self,
        buffers: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        new_apparent: Tensor | None = None,
    ) -> None:
        """Replace the per-cell parameters, and clip the weights to the new bounds.

        The write noise is preserved, unless both `values["persistent_weights"]` and the apparent
        weights `new_apparent` are passed.
        """
        apparent = self._get_field_view(buffers, "apparent")
        old_weight = self.get_persistent_weights(buffers)
        if new_apparent is None:
            new_weight = values.get("persistent_weights", old_weight)
            new_apparent = apparent + (new_weight - old_weight)
        else:
            new_weight = values.get("persistent_weights", old_weight + (new_apparent - apparent))
        apparent.copy_(new_apparent)
        for name in (*self.parameter_names, *_RETENTION_PARAMETERS):
            self._get_field_view(buffers, name).copy_(values[name])
        self.restore_weights(buffers, new_weight)
        self._update_nominal_step(buffers, values)

    def _update_nominal_step(
        self, buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]
    ) -> None:
        """Set a tile's `dw_min` to its mean step, if `dw_min_dtod` cannot explain the gap."""
        step_sizes = (values["dwmin_up"].abs() + values["dwmin_down"].abs()) / 2
        mean_step = self.tiling.mean(step_sizes)
        nominal_step = buffers[self.prefix + "dw_min"]
        tolerance = max(2 * self.device.dw_min_dtod, 1e-6) * nominal_step
        is_outdated = (mean_step - nominal_step).abs() > tolerance
        nominal_step.copy_(mean_step.where(is_outdated & (mean_step > 0), nominal_step))

    def get_persistent_weights(self, buffers: Mapping[str, Tensor]) -> Tensor:
        return self._get_field_view(buffers, "state") - self._get_reference(buffers)

    def restore_weights(self, buffers: Mapping[str, Tensor], weight: Tensor) -> None:
        """Set the persistent weights to `weight`, within the bounds, after parameters changed."""
        device_state = self._get_field_view(buffers, "state")
        is_unchanged = (
            self.get_persistent_weights(buffers) == weight
        )  # avoids a rounding error in these cells
        new_state = device_state.where(is_unchanged, weight + self._get_reference(buffers))
        min_bound = self._get_field_view(buffers, "min_bound")
        max_bound = self._get_field_view(buffers, "max_bound")
        device_state.copy_(new_state.clamp(min_bound, max_bound))
        self._get_field_view(buffers, "apparent").add_(
            self.get_persistent_weights(buffers) - weight
        )

    def _get_reference(self, buffers: Mapping[str, Tensor]) -> Tensor:
        if "reference" in self.fields:
            return self._get_field_view(buffers, "reference")
        return buffers[self.apparent_name].new_zeros(())

    def get_pulse_counters(self, buffers: Mapping[str, Tensor]) -> list[Tensor]:
        if not self.device.count_pulses:
            raise TileError(f"{type(self.device).__name__}.count_pulses is off")
        return [self._get_field_view(buffers, name) for name in PULSE_COUNTERS]

    def has_aging(self, name: str, buffers: Mapping[str, Tensor]) -> bool:
        if super().has_aging(name, buffers):
            return True
        identity = 1 if name == "decay_scales" else 0
        return bool((self._get_field_view(buffers, name) != identity).any())

    # Kernel functions

    def load_granularity(self, ctx: ElementContext) -> Quantity:
        """Return the nominal weight change of one pulse in this tile."""
        nominal_step = ctx.load(self.prefix + "dw_min", *ctx.tile)
        return nominal_step * (self.device.granularity() / self.device.dw_min)

    def load_persistent_weight(self, cell: Cell) -> Quantity:
        return cell.state - cell.reference if "reference" in cell else cell.state

    def load_retention_parameter(self, cell: Cell, name: str) -> Quantity:
        return getattr(cell, name)

    def set_persistent_weight(
        self, ctx: ElementContext, weight: Quantity, draw: RandomStream | None
    ) -> None:
        cell = ctx.get_cell(self.fields)
        device_state = weight + cell.reference if "reference" in cell else weight
        self._set_device_state(ctx, clamp(device_state, cell.min_bound, cell.max_bound), draw)

    def _set_device_state(
        self, ctx: ElementContext, device_state: Quantity, draw: RandomStream | None
    ) -> None:
        cell = ctx.get_cell(self.fields)
        cell.state = device_state
        apparent = self.load_persistent_weight(cell)
        if self.write_noise_std and draw:
            nominal_step = ctx.load(self.prefix + "dw_min", *ctx.tile)
            apparent = apparent + self.write_noise_std * nominal_step * draw.normal()
        self._set_apparent_weight(ctx, apparent)

    def _set_apparent_weight(self, ctx: ElementContext, apparent: Quantity) -> None:
        ctx.get_cell(self.fields).apparent = apparent
        if self.apparent_name == EFFECTIVE_WEIGHT and ctx.has(_MIRROR):
            ctx.get_cell({"weight": (_MIRROR, None)}).weight = apparent

    def apply_pulse(self, ctx: ElementContext, draw: RandomStream, up: Quantity) -> None:
        """Apply one pulse. A cell whose bounds coincide is stuck, and does not change."""
        cell = ctx.get_cell(self.fields)
        change = self.device.step(cell.state, up, cell, draw)
        if change is None:
            raise LawError(f"{type(self.device).__name__}.step returned nothing")
        new_state = clamp(cell.state + change, cell.min_bound, cell.max_bound)
        has_range = cell.min_bound < cell.max_bound
        self._set_device_state(ctx, where(has_range, new_state, cell.state), draw)
        if self.device.count_pulses:
            cell.up_pulses = cell.up_pulses + up
            cell.down_pulses = cell.down_pulses + where(up, 0, 1)

    def apply_exact_change(self, ctx: ElementContext, draw: RandomStream, change: Quantity) -> None:
        """Add `change` without pulses, and clip the result to the bounds."""
        cell = ctx.get_cell(self.fields)
        new_state = clamp(cell.state + change, cell.min_bound, cell.max_bound)
        self._set_device_state(ctx, new_state, draw)

    def propagate_nan(self, ctx: ElementContext) -> None:
        ctx.get_cell(self.fields).state = math.nan
        self._set_apparent_weight(ctx, math.nan)
