"""Fully connected layers, and the tile that stands alone."""

from typing import Any

import torch
from torch import Tensor, nn

from ohmtorch.crossbar.config import FloatingPointRPUConfig, InferenceRPUConfig, RPUConfig
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.errors import ShapeError
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.tiles.tile import Tile


class AnalogLinear(AnalogLayer, nn.Linear):
    """`nn.Linear` on a crossbar: y = x·Wᵀ + b, with the product computed by the analog hardware.

    The weight is split among tiles as `rpu_config.mapping` says. Any PyTorch optimizer trains it.

    Args:
        in_features: The size of each input vector.
        out_features: The size of each output vector.
        bias: Whether the layer adds a bias.
        rpu_config: The hardware, by default `SingleRPUConfig()`. The layer keeps its own copy.
        device: The PyTorch device of the parameters.
        dtype: Their dtype.

    Raises:
        ConfigError: If settings of `rpu_config` contradict each other or the layer's shape.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 3, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> layer(torch.randn(2, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        rpu_config: RPUConfig | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.attach(rpu_config, self.get_weight_layout())

    def get_weight_layout(self) -> WeightLayout:
        """Return how the parameters form the crossbar's matrix."""
        return WeightLayout(self.out_features, self.in_features, self.bias is not None)

    def forward(self, input: Tensor) -> Tensor:
        """Return the outputs, (..., out_features), for an `input` of shape (..., in_features).

        Raises:
            ShapeError: If the input has another last size, or no floating-point dtype.
        """
        return apply_linear(self, input)


def apply_linear(layer: AnalogLayer, x: Tensor, adds_bias: bool = True) -> Tensor:
    """Return the analog product with the vectors along the last dimension of `x`."""
    plan = layer._modules["analog_module"].plan
    size = plan.weight_layout.columns
    if x.shape[-1:] != (size,):
        raise ShapeError(f"expected an input of shape (..., {size}), got {tuple(x.shape)}")
    if plan.has_bias_column:
        x = nn.functional.pad(x, (0, 1), value=1)
    return layer.apply_crossbar(x, None, (), adds_bias)


class AnalogTile(AnalogLinear, Tile):
    """One tile of any size that stands alone: a layer that also has all methods of `Tile`.

    Its weights start uniform in [-0.1, 0.1], and its bias at 0.

    Args:
        out_size: The number of outputs. Unlike in `AnalogLinear`, it comes first.
        in_size: The number of inputs.
        rpu_config: The hardware, by default `SingleRPUConfig()`. Its tile size is ignored.
        bias: Whether the tile adds a bias.

    Example:
        >>> tile = ohmtorch.AnalogTile(3, 4)
        >>> tile.update(torch.randn(8, 4), torch.randn(8, 3))
        >>> tile.get_weights()[0].shape
        torch.Size([3, 4])
    """

    tile_index = None

    def __init__(
        self, out_size: int, in_size: int, rpu_config: RPUConfig | None = None, bias: bool = False
    ) -> None:
        nn.Linear.__init__(self, in_size, out_size, bias)
        with torch.no_grad():
            self.weight.uniform_(-0.1, 0.1)
            if bias:
                self.bias.zero_()
        self.attach(rpu_config, self.get_weight_layout()._replace(is_splittable=False))

    @property
    def layer(self) -> "AnalogTile":
        return self


class FloatingPointTile(AnalogTile):
    """An `AnalogTile` whose products and updates are exact by default.

    Args:
        out_size: The number of outputs.
        in_size: The number of inputs.
        rpu_config: The hardware, by default `FloatingPointRPUConfig()`.
        bias: Whether the tile adds a bias.

    Example:
        >>> tile = ohmtorch.FloatingPointTile(1, 2)
        >>> tile.set_weights([[1.0, 2.0]])
        >>> tile(torch.tensor([3.0, 4.0])).item()
        11.0
    """

    def __init__(
        self, out_size: int, in_size: int, rpu_config: RPUConfig | None = None, bias: bool = False
    ) -> None:
        super().__init__(out_size, in_size, rpu_config or FloatingPointRPUConfig(), bias)


class InferenceTile(AnalogTile):
    """An `AnalogTile` that by default is programmed with noise, and drifts.

    Args:
        out_size: The number of outputs.
        in_size: The number of inputs.
        rpu_config: The hardware, by default `InferenceRPUConfig()`.
        bias: Whether the tile adds a bias.

    Example:
        >>> tile = ohmtorch.InferenceTile(3, 4).eval()
        >>> tile.drift_weights(3600.0)
        >>> tile(torch.randn(2, 4)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self, out_size: int, in_size: int, rpu_config: RPUConfig | None = None, bias: bool = False
    ) -> None:
        super().__init__(out_size, in_size, rpu_config or InferenceRPUConfig(), bias)
