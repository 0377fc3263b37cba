"""`Tile`, the interface of one physical tile or of a whole crossbar, and the tiles of a layer."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Concatenate

import torch
from torch import Tensor

from ohmtorch.crossbar import device_aging
from ohmtorch.crossbar.computed_weights import has_exclusive_weight
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.updates import constrain_weights
from ohmtorch.errors import ArgumentError, TileError, validate_range
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.noise_models.base import BaseNoiseModel
from ohmtorch.programming import programmed_state
from ohmtorch.programming.closed_loop import ClosedLoopOptions
from ohmtorch.tiles import attributes, device_state, products, programming, weights
from ohmtorch.tiles.access import TileIndex, open_tile
from ohmtorch.tiles.readout_parameters import get_readout_parameters, set_readout_parameters


def _with_locked_parameters[**P, T](
    method: Callable[Concatenate[Tile, P], T],
) -> Callable[Concatenate[Tile, P], T]:
    """Run a method under the layer's lock, and under FSDP on its gathered parameters."""

    @functools.wraps(method)
    def locked_method(tile: Tile, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with tile.layer.lock_parameters():
            return method(tile, *args, **kwargs)

    return locked_method


class Tile:
    """One physical tile of an analog layer, or the layer's whole crossbar.

    `analog_tiles()` yields the same object for the same tile every time, and attributes that you
    set on it persist. A tile stays valid across `to()`, `load_state_dict` and config edits. After
    `replace_rpu_config` has changed the layer's tiling, using an old tile raises `TileError`.

    The tensor attributes are views of the layer's tensors. An in-place write, an assignment and an
    assignment to `.data` all change the layer, or raise. An assignment takes one number, or one for
    each element. Use `clone()` to keep a value, and get the attribute again after `to()`. Only
    `alpha` keeps its value by itself, and does not follow a later drift.

    Args:
        layer: An analog layer.
        tile_index: The row and the column of the tile in the layer's grid of tiles, or None for
            the whole crossbar.

    Attributes:
        layer: The layer that holds the tile's state.
        weight: The tile's block of the layer's weight, (out_size, in_size). A write to it is a
            write to `layer.weight`, which applies to all tiles; `set_weights` affects only this
            tile. If the weight is sharded, computed or not laid out as a matrix, this is a copy
            that raises `TileError` when it is written in place.

    Raises:
        ArgumentError: If `tile_index` lies outside the grid.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.mapping.max_input_size = 2
        >>> config.pre_post.input_range.enable = True
        >>> config.forward.noise_management = ohmtorch.NoiseManagementType.NONE
        >>> layer = ohmtorch.AnalogLinear(4, 3, rpu_config=config)
        >>> first, second = layer.analog_tiles()
        >>> second.input_range = 2.0
        >>> layer.analog_module.input_range.tolist()
        [[3.0, 2.0]]
        >>> first is next(layer.analog_tiles())
        True
    """

    layer: Any
    weight: Tensor

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return get_tile(*args, **kwargs) if cls is Tile else super().__new__(cls)

    def __init__(self, layer: Any, tile_index: TileIndex | None) -> None:
        """`__new__` has returned the layer's existing tile."""

    def __repr__(self) -> str:
        return f"Tile({self.out_size}, {self.in_size}, {self.rpu_config.device!r})"

    # Position and size

    @property
    def tile_index(self) -> TileIndex | None:
        """The row and the column in the layer's grid, or None if this covers the whole crossbar."""
        return None

    @property
    def rpu_config(self) -> RPUConfig:
        """The layer's config, which all its tiles share."""
        return self.layer.analog_module.rpu_config

    @property
    def out_size(self) -> int:
        """The number of outputs."""
        plan = self.layer._modules["analog_module"].plan
        if self.tile_index is None:
            return plan.weight_layout.rows
        return plan.tiling.rows.sizes[self.tile_index[0]]

    @property
    def in_size(self) -> int:
        """The number of inputs, without a bias column."""
        plan = self.layer._modules["analog_module"].plan
        if self.tile_index is None:
            return plan.weight_layout.columns
        return plan.tiling.columns.sizes[self.tile_index[1]]

    # Views of the layer's tensors

    @property
    def input_range(self) -> Tensor | None:
        """The input range as a tensor of one element, or None if the config has none."""
        return attributes.get_learned_parameter(self, "input_range")

    @input_range.setter
    def input_range(self, values: Tensor | float) -> None:
        attributes.set_learned_parameter(self, "input_range", values)

    @property
    def out_scaling_alpha(self) -> Tensor | None:
        """The learned output scales, one or one for each output, or None if there are none."""
        return attributes.get_learned_parameter(self, "out_scaling_alpha")

    @out_scaling_alpha.setter
    def out_scaling_alpha(self, values: Tensor | float) -> None:
        attributes.set_learned_parameter(self, "out_scaling_alpha", values)

    @property
    def clip_bounds(self) -> Tensor | None:
        """The learned clip bound of each output, or None if the config learns none."""
        return attributes.get_learned_parameter(self, "clip_bounds")

    @clip_bounds.setter
    def clip_bounds(self, values: Tensor | float) -> None:
        attributes.set_learned_parameter(self, "clip_bounds", values)

    @property
    @_with_locked_parameters
    def mapping_scales(self) -> Tensor:
        """The factors from the stored weights to the layer's.

        There is one for each output under `weight_scaling_columnwise` or if they differ, and
        otherwise one. A write keeps the stored weights, so it changes the layer's `weight`.
        """
        return attributes.get_mapping_scales(self)

    @mapping_scales.setter
    def mapping_scales(self, values: Tensor | float) -> None:
        attributes.set_mapping_scales(self, values)

    @property
    @_with_locked_parameters
    def alpha(self) -> Tensor:
        """The factor of drift compensation: a scalar, or one for each output if they differ.

        It is 1, and cannot be written, until the layer is programmed. Each drift overwrites it.
        """
        return attributes.get_drift_factor(self)

    @alpha.setter
    def alpha(self, values: Tensor | float) -> None:
        with self.layer.lock_parameters():
            attributes.set_drift_factor(self, values)

    # Analog operations

    @_with_locked_parameters
    def forward(self, x_input: Tensor) -> Tensor:
        """Compute the analog product with all scales, outside autograd.

        The bias is included, except on a tile of a split layer.

        Args:
            x_input: The inputs, with the shape (..., in_size).

        Returns:
            The outputs, with the shape (..., out_size).

        Raises:
            ShapeError: If `x_input` has another size or device, or is not floating-point.
        """
        return products.run_forward(self, x_input)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward(*args, **kwargs)

    @_with_locked_parameters
    def backward(self, d_input: Tensor) -> Tensor:
        """Compute the analog product with the transposed matrix, outside autograd.

        Args:
            d_input: The output gradients, with the shape (..., out_size).

        Returns:
            The input gradients, with the shape (..., in_size).

        Raises:
            ShapeError: If `d_input` has another size or device, or is not floating-point.
        """
        return products.run_backward(self, d_input)

    @_with_locked_parameters
    def update(self, x_input: Tensor, d_input: Tensor) -> None:
        """Apply `W -= learning_rate * outer(d, x)` through the devices, sample by sample.

        Args:
            x_input: The inputs x, with the shape (..., in_size).
            d_input: The output gradients d, with the shape (..., out_size).

        Raises:
            ShapeError: If an argument has another size or device, or is not floating-point.
        """
        products.run_update(self, x_input, d_input)

    def get_learning_rate(self) -> float:
        """Return the learning rate of `update`."""
        return float(self.layer.analog_module.host_state.learning_rate)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the learning rate of `update` for all tiles of the layer.

        Args:
            learning_rate: The new rate. An optimizer step replaces it with its own.

        Raises:
            ArgumentError: If `learning_rate` is negative or not finite.
        """
        learning_rate = validate_range("learning_rate", learning_rate)
        self.layer.analog_module.host_state.learning_rate = learning_rate

    # Weights

    @_with_locked_parameters
    def get_weights(
        self, apply_weight_scaling: bool = True, realistic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Copy the weights. They include programming noise and drift, but not its compensation.

        Args:
            apply_weight_scaling: Whether to apply the mapping scales and the learned output scales.
                Otherwise the weights are as the devices store them.
            realistic: Whether to estimate the weights with `read_weights`.

        Returns:
            The weight, (out_size, in_size), and the bias, on the CPU. The bias is None if the layer
            has none, and on a tile of a split layer.
        """
        if realistic:
            return self.read_weights(apply_weight_scaling)
        return weights.get_weights(self, apply_weight_scaling)

    @_with_locked_parameters
    def set_weights(
        self,
        weight: Any,
        bias: Any = None,
        apply_weight_scaling: bool = True,
        realistic: bool = False,
        weight_scaling_omega: float | None = None,
    ) -> None:
        """Write the weights without pulses, clipped to the devices' bounds.

        This is the inverse of `get_weights`. It discards the tile's programmed state and clears the
        update algorithm's. The learned output scales stay.

        Args:
            weight: A tensor, array or nested list of the shape (out_size, in_size).
            bias: The new bias, or None to keep the old one.
            apply_weight_scaling: Whether `weight` is in the layer's units. Otherwise it is stored
                as it is.
            realistic: Whether to call `program_weights` afterwards.
            weight_scaling_omega: If positive, new mapping scales make this the largest stored
                weight. None stands for the layer's value.

        Raises:
            ShapeError: If `weight` or `bias` has another shape, or the tile has no bias.
            ModuleError: If the layer's weight is pruned or parametrised.
        """
        weights.set_weights(self, weight, bias, apply_weight_scaling, weight_scaling_omega)
        if realistic:
            self.program_weights()

    @_with_locked_parameters
    def remap_weights(self, weight_scaling_omega: float | None = 1.0) -> None:
        """Store the same weights under new mapping scales.

        Args:
            weight_scaling_omega: The largest stored weight afterwards. 0 resets the scales to 1,
                and None stands for the layer's value.
        """
        weights.remap_weights(self, weight_scaling_omega)

    @_with_locked_parameters
    def quantize_weights(self) -> None:
        """Make the rounding and the learned clip bounds of evaluation mode permanent.

        Raises:
            ModuleError: If the layer's weight is pruned or parametrised.
        """
        weights.quantize_weights(self)

    @_with_locked_parameters
    def read_weights(
        self,
        apply_weight_scaling: bool = False,
        x_values: Tensor | None = None,
        over_sampling: int = 10,
    ) -> tuple[Tensor, Tensor | None]:
        """Estimate the weights by least squares from noisy forward passes.

        Args:
            apply_weight_scaling: As in `get_weights`.
            x_values: The probe vectors, (probes, in_size); by default standard normal ones.
            over_sampling: The number of default probes for each column of the matrix.

        Returns:
            The weight and the bias, as from `get_weights`. A digital bias is exact.

        Raises:
            ArgumentError: If there are fewer probes than columns, or `x_values` is passed for more
                than one physical tile.
        """
        return programming.read_weights(self, apply_weight_scaling, x_values, over_sampling)

    # Programming and drift

    @_with_locked_parameters
    def program_weights(
        self,
        from_reference: bool = True,
        x_values: Tensor | BaseNoiseModel | None = None,
        learning_rate: float = 0.1,
        max_iter: int = 10_000,
        tolerance: float = 0.01,
        w_init: float | Tensor = 0.01,
        noise_model: BaseNoiseModel | None = None,
    ) -> None:
        """Program the weights onto the devices.

        With a noise model, this draws new programming noise and drift coefficients. Without one, it
        writes the weights with pulses, in a closed loop of forward passes and updates.

        Args:
            from_reference: Whether a repeated call has the same target as the previous one.
                Otherwise the target is the previous result.
            x_values: The probe vectors of the closed loop; by default the identity matrix. A noise
                model in this position is taken as `noise_model`, as in aihwkit's inference tiles.
            learning_rate: The learning rate of the closed loop.
            max_iter: The maximum number of iterations.
            tolerance: The loop ends when the mean absolute error of the outputs is below this
                fraction of the largest expected output.
            w_init: The stored weights at the start of the loop, or the bound of a symmetric uniform
                distribution for them.
            noise_model: A copy of it replaces the noise model in the layer's config.

        Raises:
            ArgumentError: If a number is negative, `x_values` is combined with a noise model, or a
                tensor is passed for more than one physical tile.
            ShapeError: If `x_values` or `w_init` has another shape than the tile needs.
        """
        if isinstance(x_values, BaseNoiseModel):
            noise_model = x_values
            x_values = None
        if noise_model is not None:
            self.rpu_config.noise_model = copy.deepcopy(noise_model)
        if self.rpu_config.noise_model is None:
            options = ClosedLoopOptions(learning_rate, max_iter, tolerance)
            programming.program_with_pulses(self, from_reference, x_values, w_init, options)
        elif x_values is None:
            programming.program_with_noise_model(self, from_reference)
        else:
            raise ArgumentError("x_values applies to programming by pulses, not by a noise_model")

    @_with_locked_parameters
    def drift_weights(
        self, t_inference: float | None = None, *, delta_t: float | None = None
    ) -> None:
        """Let the weights drift, by the noise model or by the devices' own `drift`.

        Args:
            t_inference: With a noise model, the seconds since programming, by default 0. The tile
                is programmed first if necessary, and repeated calls do not accumulate. Without a
                noise model, this acts as `delta_t`, by default 1.
            delta_t: The seconds by which the devices' own drift advances.

        Raises:
            ArgumentError: If the time is negative, or outside the noise model's range.
        """
        if delta_t is None:
            if self.rpu_config.noise_model is not None:
                programming.drift_with_noise_model(self, t_inference or 0.0)
                return
            delta_t = 1.0 if t_inference is None else t_inference
        with open_tile(self, writes=True) as crossbar:
            device_aging.advance_drift(crossbar, delta_t)

    @property
    def drift_noise_parameters(self) -> list[Tensor]:
        """Copies of the drift exponents, a matrix for each device of a cell, once programmed."""
        with open_tile(self) as crossbar:
            return [values.clone() for values in programmed_state.get_drift_exponents(crossbar)]

    def get_conductances(self) -> Tensor:
        """Return the present conductances in µS, as (devices, out_size, in_size) on the CPU.

        Raises:
            ConfigError: If the config has no noise model.
        """
        with open_tile(self) as crossbar:
            return programmed_state.get_conductances(crossbar, crossbar.analog_weight).cpu()

    def get_faults(self) -> Tensor:
        """Return the `Fault` value of each device, as (devices, out_size, in_size) on the CPU.

        These are the faults of `set_faults`, and after programming also the randomly drawn ones.

        Raises:
            ConfigError: If the config has no noise model.
        """
        with open_tile(self) as crossbar:
            return device_state.get_fault_map(crossbar).cpu()

    @_with_locked_parameters
    def set_faults(self, faults: Any) -> None:
        """Set a measured fault map. It acts in training too, and discards the programmed state.

        Args:
            faults: `Fault` values in the shape of `get_conductances`, or None to clear the map.

        Raises:
            ShapeError: If `faults` has another shape.
            ArgumentError: If `faults` holds other values than those of `Fault`.
            ConfigError: If the config has no noise model, or does not support faults.
        """
        device_state.set_fault_map(self, faults)

    # Device state

    def get_hidden_parameters(self) -> OrderedDict[str, Tensor]:
        """Return copies of the devices' per-cell values by name, as matrices on the CPU."""
        with open_tile(self) as crossbar:
            return device_state.copy_hidden_parameters(crossbar)

    def set_hidden_parameters(self, ordered_parameters: Mapping[str, Tensor]) -> None:
        """Replace the devices' per-cell values, and clip the weights to the new bounds.

        Args:
            ordered_parameters: All entries of `get_hidden_parameters`.

        Raises:
            ArgumentError: If a name is missing or unknown.
            ShapeError: If a value has another shape.
        """
        with open_tile(self, writes=True) as crossbar:
            device_state.write_hidden_parameters(crossbar, ordered_parameters)

    def get_hidden_update_index(self) -> int:
        """Return the device of a vector cell that `SINGLE_FIXED` updates; 0 for other cells."""
        with open_tile(self) as crossbar:
            return device_state.get_update_index(crossbar)

    def set_hidden_update_index(self, index: int) -> None:
        """Select the device of a vector cell that `SINGLE_FIXED` updates and sets.

        Args:
            index: The device's index in `unit_cell_devices`.

        Raises:
            ArgumentError: If the cell has no such device.
        """
        with open_tile(self, writes=True) as crossbar:
            device_state.set_update_index(crossbar, index)

    def get_pulse_counters(self) -> Tensor:
        """Return the pulse counts, (2 * devices, out_size, in_size): up, then down, by device.

        Raises:
            TileError: If the device's `count_pulses` is not set.
        """
        with open_tile(self) as crossbar:
            counters = crossbar.plan.algorithm.get_pulse_counters(crossbar.get_operands())
            return torch.stack(counters).cpu()

    def decay_weights(self, alpha: float = 1.0) -> None:
        """Apply one step of the decay that the device's `lifetime` sets.

        Args:
            alpha: A factor on the decay rate.
        """
        with open_tile(self, writes=True) as crossbar:
            device_aging.decay_weights(crossbar, alpha)

    def diffuse_weights(self) -> None:
        """Apply one step of the random walk that the device's `diffusion` sets."""
        with open_tile(self, writes=True) as crossbar:
            device_aging.diffuse_weights(crossbar)

    def post_update_step(self) -> None:
        """Apply diffusion, decay, clipping and remapping, as an optimizer step does at its end."""
        with open_tile(self, writes=True) as crossbar:
            device_aging.apply_aging(crossbar)
            if crossbar.plan.constrains_weights:
                constrain_weights(crossbar, folds_output_scales=has_exclusive_weight(self.layer))

    def reset_columns(
        self, start_column_idx: int = 0, num_columns: int = 1, reset_prob: float = 1.0
    ) -> None:
        """Reset the cells of consecutive columns, which wrap around at the last column.

        Args:
            start_column_idx: The index of the first column.
            num_columns: The number of columns, or -1 for all.
            reset_prob: The probability with which each cell is reset.

        Raises:
            ArgumentError: If `start_column_idx` is negative, or `reset_prob` is outside [0, 1].
        """
        with open_tile(self, writes=True) as crossbar:
            device_aging.reset_columns(crossbar, start_column_idx, num_columns, reset_prob)

    def reset(self, reset_prob: float = 1.0) -> None:
        """Reset the cells of all columns.

        Args:
            reset_prob: The probability with which each cell is reset.
        """
        self.reset_columns(start_column_idx=0, num_columns=-1, reset_prob=reset_prob)

    # Readout variations

    def get_forward_parameters(self) -> dict[str, Tensor]:
        """Return copies of the forward readout's fixed variations by name, on the CPU.

        Raises:
            TileError: If the weights are sliced.
        """
        with open_tile(self) as crossbar:
            return get_readout_parameters(crossbar, crossbar.plan.forward)

    def get_backward_parameters(self) -> dict[str, Tensor]:
        """Return copies of the backward readout's fixed variations by name, on the CPU."""
        with open_tile(self) as crossbar:
            return get_readout_parameters(crossbar, crossbar.plan.backward)

    def set_forward_parameters(self, dic: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Replace some of the forward readout's fixed variations.

        Args:
            dic: Some entries of `get_forward_parameters`.
            **values: More entries, which take precedence.

        Raises:
            ArgumentError: If a name is unknown, or a value has another shape, is not finite, or
                would have no effect under the config.
            TileError: If the weights are sliced.
        """
        with open_tile(self, writes=True) as crossbar:
            set_readout_parameters(crossbar, crossbar.plan.forward, {**(dic or {}), **values})

    def set_backward_parameters(self, dic: Mapping[str, Any] | None = None, **values: Any) -> None:
        """Replace some of the backward readout's fixed variations.

        Args:
            dic: Some entries of `get_backward_parameters`.
            **values: More entries, which take precedence.

        Raises:
            ArgumentError: As in `set_forward_parameters`.
        """
        with open_tile(self, writes=True) as crossbar:
            set_readout_parameters(crossbar, crossbar.plan.backward, {**(dic or {}), **values})

    # For the other packages of ohmtorch

    @property
    def digital_bias_parameter(self) -> Tensor | None:
        """The bias that this tile adds digitally. A split layer adds its bias after all tiles."""
        layer = self.layer
        if self.tile_index is not None or layer.analog_module.plan.has_bias_column:
            return None
        return layer.bias

    def get_block(self, tensor: Tensor, granularity: Granularity) -> Tensor:
        """Return the tile's block of a crossbar's `tensor` of this granularity, as a view."""
        if self.tile_index is None:
            return tensor
        tiling = self.layer.analog_module.plan.tiling
        return tensor[granularity.get_block(tiling, *self.tile_index)]

    def open_crossbar(self, writes: bool = False) -> AbstractContextManager[Crossbar]:
        """Return a context with the tile's state as a crossbar, which `writes` stores at exit."""
        return open_tile(self, writes)

    def validate_weights(self, weight: Any, bias: Any = None) -> tuple[Tensor, Tensor | None]:
        """Return a `weight` and a `bias` for `set_weights` as tensors, or raise `ShapeError`."""
        return weights.convert_weights(self, weight, bias)

    def to_vector_matrix(self, vectors: Tensor, size: int) -> Tensor:
        """Return `vectors` as a contiguous matrix (vectors, size), or raise `ShapeError`."""
        return products.convert_vectors(self, vectors, size)

    def to_input_matrix(self, crossbar: Crossbar, x: Tensor) -> Tensor:
        """Return the inputs `x` of `crossbar` as a matrix, with ones for an analog bias."""
        return products.convert_inputs(self, crossbar, x)

    def multiply_rows(
        self,
        crossbar: Crossbar,
        vectors: Tensor,
        transposed: bool = False,
        training: bool = False,
        has_digital_scales: bool = True,
    ) -> Tensor:
        """Return the analog product of an open `crossbar` with each row of `vectors`.

        Args:
            transposed: Whether to multiply by the transposed matrix.
            training: Whether the weight modifier of training mode applies.
            has_digital_scales: Whether output scales and input ranges apply.
        """
        return products.multiply_vectors(
            self, crossbar, vectors, transposed, training, has_digital_scales
        )


#: The first row and the first column of each tile. An analog bias does not change them.
type _TileOffsets = tuple[tuple[int, ...], tuple[int, ...]]
type _TileState = tuple[Any, TileIndex | None, _TileOffsets, dict[str, object]]

#: The layer's attribute that maps (tile offsets, tile index) to each tile's `__dict__`.
_ATTRIBUTE_TABLE = "_tile_attributes"


class LayerTile(Tile):
    """A `Tile` that is a separate object from its layer, unlike an `AnalogTile`.

    The tile refers to its layer, and the layer holds only the tile's `__dict__`. So attributes
    outlive the tile object, and no reference cycle delays the release of the layer's memory. That
    needs slots and a `weight` property, neither of which a module such as `AnalogTile` can inherit.
    """

    __slots__ = ("_layer", "_tile_index", "_tile_offsets")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`get_tile` initializes a tile through `__setstate__`."""

    def __getstate__(self) -> _TileState:
        return self._layer, self._tile_index, self._tile_offsets, vars(self)

    def __setstate__(self, state: _TileState) -> None:
        self._layer, self._tile_index, self._tile_offsets, self.__dict__ = state
        _live_tiles.setdefault((id(self._layer), id(vars(self))), self)

    def __repr__(self) -> str:
        return super().__repr__() if self._is_valid() else "Tile(<removed from its layer>)"

    def _is_valid(self) -> bool:
        crossbar = self._layer._modules.get("analog_module")
        return crossbar is not None and _get_offsets(crossbar.plan.tiling) == self._tile_offsets

    @property
    def layer(self) -> Any:
        if not self._is_valid():
            raise TileError(
                "this tile no longer exists, because its layer has a new tiling, as after "
                "replace_rpu_config; get the new tiles from analog_tiles()"
            )
        return self._layer

    @property
    def tile_index(self) -> TileIndex | None:
        return self._tile_index

    @property
    def weight(self) -> Tensor:
        return attributes.get_weight(self)

    @weight.setter
    def weight(self, values: Tensor | float) -> None:
        attributes.set_weight(self, values)


#: By the IDs of a tile's layer and of its `__dict__`, both of which the tile keeps alive.
_live_tiles = weakref.WeakValueDictionary[tuple[int, int], LayerTile]()


def _get_offsets(tiling: Tiling) -> _TileOffsets:
    return tiling.rows.edges[:-1], tiling.columns.edges[:-1]


def get_tile(layer: Any, tile_index: TileIndex | None) -> Tile:
    """Return the layer's tile at (row, column), or for None the one of its whole crossbar.

    In a layer that is not split, both are the same object.
    """
    crossbar = layer.analog_module
    tiling = crossbar.plan.tiling
    if tile_index is not None:
        row, column = tile_index
        if row not in range(tiling.rows.tile_count) or column not in range(
            tiling.columns.tile_count
        ):
            raise ArgumentError(f"tile_index {tile_index} lies outside the grid {tiling.grid}")
        tile_index = (row, column) if tiling.tile_count > 1 else None
    offsets = _get_offsets(tiling)
    with crossbar.lock:
        attribute_table = vars(layer).setdefault(_ATTRIBUTE_TABLE, {})
        tile_attributes = attribute_table.setdefault((offsets, tile_index), {})
        tile = _live_tiles.get((id(layer), id(tile_attributes)))
        if tile is None:
            tile = LayerTile()
            tile.__setstate__((layer, tile_index, offsets, tile_attributes))
    return tile
