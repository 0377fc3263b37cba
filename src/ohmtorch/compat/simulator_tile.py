"""User-defined analog products in plain PyTorch. A layer that has one computes tile by tile."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.crossbar.config import RPUConfig, TorchInferenceRPUConfig
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_effective_weights, draw_modifier_key
from ohmtorch.crossbar.forward_pass import ForwardOptions
from ohmtorch.crossbar.matrices import broadcast_to_cells, get_output_scales
from ohmtorch.errors import ArgumentError, ConfigError
from ohmtorch.layout.vectors import Window
from ohmtorch.nn.executable import get_executable
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.linear import AnalogTile

__all__ = ["TorchSimulatorTile"]


class TorchSimulatorTile(nn.Module):
    """The base class of a config's `simulator_tile_class`. Subclasses override `forward`.

    The layer divides the inputs by their range before `forward`, and scales the result after it.

    Args:
        x_size: The number of inputs.
        d_size: The number of outputs.
        rpu_config: A copy of the layer's config.
        bias: Unused; the layer adds the bias.

    Attributes:
        weight: The stored weights, with any modifier or drift. It exists only during `forward`.
    """

    weight: Tensor
    _native_tile: AnalogTile

    def __init__(self, x_size: int, d_size: int, rpu_config: RPUConfig, bias: bool = False) -> None:
        super().__init__()
        self.x_size = x_size
        self.d_size = d_size
        readout_config = TorchInferenceRPUConfig(
            forward=rpu_config.forward, backward=rpu_config.backward
        )
        readout_config.noise_model = rpu_config.noise_model
        # Not registered as a submodule, so it is absent from the model's parameters and state.
        vars(self)["_native_tile"] = AnalogTile(d_size, x_size, readout_config)

    def forward(
        self,
        x_input: Tensor,
        bias: bool = False,
        in_trans: bool = False,
        out_trans: bool = False,
        is_test: bool = False,
        non_blocking: bool = False,
    ) -> Tensor:
        """Return the product with `weight` through the configured readout.

        Raises:
            ArgumentError: If `bias`, `in_trans` or `out_trans` is set.
        """
        if bias or in_trans or out_trans:
            raise ArgumentError(
                "a simulator tile needs bias, in_trans and out_trans to be False, "
                f"got {bias}, {in_trans} and {out_trans}"
            )
        native_tile = self._native_tile.train(not is_test)
        if native_tile.weight.device != x_input.device:
            native_tile.to(x_input.device)
        return torch.func.functional_call(native_tile, {"weight": self.weight}, x_input)


def use_simulator_tiles(layer: Any) -> None:
    """Create or remove the simulator tiles of a layer that has just got a new crossbar.

    If the config has a custom `simulator_tile_class`, the layer gets one instance per tile in
    `simulator_tiles`, and an instance-level override of `apply_crossbar` that calls them.

    Raises:
        ConfigError: If the config also has non-ideal devices or learned clipping bounds.
    """
    if getattr(vars(layer).get("apply_crossbar"), "func", None) is _apply_simulator_tiles:
        del layer.apply_crossbar
        layer._modules.pop("simulator_tiles", None)
    crossbar = layer.analog_module
    tile_class = getattr(crossbar.rpu_config, "simulator_tile_class", TorchSimulatorTile)
    if tile_class is TorchSimulatorTile:
        return
    if not crossbar.plan.uses_layer_weight or crossbar.clip_bounds is not None:
        raise ConfigError("simulator_tile_class needs ideal devices, and no learned clipping")
    tiling = crossbar.plan.tiling
    config = copy.deepcopy(crossbar.rpu_config)
    layer.simulator_tiles = nn.ModuleList(
        tile_class(tiling.columns.sizes[column_index], tiling.rows.sizes[row_index], config, False)
        for (row_index, column_index), _ in tiling.list_blocks()
    )
    layer.simulator_tiles.to(layer.weight.device).train(layer.training)
    layer.apply_crossbar = functools.partial(_apply_simulator_tiles, layer)


def _apply_simulator_tiles(
    layer: AnalogLayer,
    x: Tensor,
    window: Window | None = None,
    margins: tuple[int, ...] = (),
    adds_bias: bool = True,
) -> Tensor:
    """The replacement for `AnalogLayer.apply_crossbar`."""
    with layer.analog_module.lock:
        crossbar = layer.prepare_crossbar(
            layer.weight, layer.crossbar_bias, torch.is_grad_enabled()
        )
        inputs = (x, layer.weight, layer.crossbar_bias)
        options = get_executable(crossbar, layer.training, inputs, window, margins, x.dtype).options
        output = _sum_tile_outputs(layer, crossbar, options, x)
        if adds_bias and layer.crossbar_bias is not None and not options.plan.has_bias_column:
            output = output + layer.bias
    if window is None:
        return output.view(*x.shape[:-1], output.shape[1]).to(x.dtype)
    channel_count, *spatial_shape = options.geometry.output_shape
    images = output.view(len(x), *spatial_shape, channel_count).movedim(-1, 1)
    return images.contiguous().to(x.dtype)


def _sum_tile_outputs(layer: Any, crossbar: Crossbar, options: ForwardOptions, x: Tensor) -> Tensor:
    """Return the scaled outputs, summed over the input blocks, as a (vectors, outputs) matrix."""
    tiling = options.plan.tiling
    vectors = options.to_vectors(x)
    tiles = layer.simulator_tiles
    if tiles[0]._native_tile.rpu_config.forward != crossbar.rpu_config.forward:
        for tile in tiles:
            tile._native_tile.rpu_config.forward = copy.deepcopy(crossbar.rpu_config.forward)
    weights = _compute_differentiable_weights(layer)
    scales = crossbar.mapping_scales
    output_scales = get_output_scales(crossbar, compensated=True)
    if output_scales is not None:
        scales = scales * output_scales
    block_outputs: list[Any] = [0] * tiling.rows.tile_count
    for tile, (tile_index, (rows, columns)) in zip(tiles, tiling.list_blocks(), strict=True):
        row_index, column_index = tile_index
        inputs = vectors.to_matrix(columns, tiling.get_group_index(row_index))
        input_range = torch.as_tensor(1.0)
        if crossbar.input_range is not None and not options.is_perfect:
            input_range = crossbar.input_range[row_index, column_index]
            inputs = inputs.clamp(-input_range, input_range) / input_range.detach()
        if options.is_perfect:
            output = inputs @ weights[rows, columns].T
        else:
            output = _call_tile(tile, weights[rows, columns], inputs, is_test=not layer.training)
        block_outputs[row_index] += output * (scales[column_index, rows] * input_range.detach())
    return torch.cat(block_outputs, 1)


def _call_tile(tile: TorchSimulatorTile, weight: Tensor, inputs: Tensor, is_test: bool) -> Tensor:
    tile.weight = weight
    try:
        # Positional, because an override may name its parameters differently. The flags are
        # bias, in_trans, out_trans, is_test and non_blocking.
        return tile(inputs, False, False, False, is_test, False)
    finally:
        del tile.weight


def _compute_differentiable_weights(layer: AnalogLayer) -> Tensor:
    """Return the effective stored weights, with a straight-through gradient to the parameters."""
    crossbar = layer.analog_module
    bias: Any = layer.crossbar_bias
    matrix = crossbar.weight_layout.view_in_matrix_order(layer.weight).reshape(
        crossbar.weight_layout[:2]
    )
    if crossbar.plan.has_bias_column:
        matrix = torch.column_stack([matrix, bias])
    stored_weights = matrix.float() / broadcast_to_cells(crossbar, crossbar.mapping_scales)
    with torch.no_grad():
        modifier_key = draw_modifier_key(crossbar, layer.training)
        matrices = compute_effective_weights(
            crossbar, layer.weight, bias, layer.training, modifier_key
        )
        perturbation = matrices[EFFECTIVE_WEIGHT].float() - stored_weights
    return stored_weights + perturbation
