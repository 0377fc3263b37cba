"""Convolutions: each patch of the input, padding included, is one vector of the crossbar."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.errors import ShapeError
from ohmtorch.layout.vectors import Window
from ohmtorch.nn.layer import AnalogLayer


class _AnalogConv(AnalogLayer):
    in_channels: int
    out_channels: int
    groups: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Any
    padding_mode: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        rpu_config: RPUConfig | None = None,
        *,
        use_indexed: bool | None = None,  # steers aihwkit's engine only
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, padding_mode, device, dtype)
        self.attach(rpu_config, self.get_weight_layout())

    def get_weight_layout(self) -> WeightLayout:
        """Return how the parameters form the crossbar's matrix: one row for each output channel."""
        columns = self.in_channels // self.groups * math.prod(self.kernel_size)
        return WeightLayout(self.out_channels, columns, self.bias is not None, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        """Return the convolution of `input`, with or without a batch dimension.

        Raises:
            ShapeError: If the input has other channels, or is smaller than the kernel.
        """
        return self.convolve(input, self.stride, self.padding, self.dilation, self.padding_mode)

    def convolve(
        self, x: Tensor, stride: Any, padding: Any, dilation: Any, mode: str, adds_bias: bool = True
    ) -> Tensor:
        """Convolve `x` with this `stride`, `padding`, `dilation` and padding `mode`.

        The bias is left out unless `adds_bias`.
        """
        window = Window(self.kernel_size, stride, dilation)
        check_images(x, self.in_channels, len(window.size))
        if x.dim() == len(window.size) + 1:
            return self.convolve(x[None], stride, padding, dilation, mode, adds_bias)[0]
        plan = self._modules["analog_module"].plan
        margins = _compute_margins(window, padding)
        if margins and (mode != "zeros" or plan.has_bias_column):
            x = nn.functional.pad(x, margins, "constant" if mode == "zeros" else mode)
            margins = ()
        if plan.has_bias_column:
            x = torch.cat([x, torch.ones_like(x[:, :1])], 1)
        return self.apply_crossbar(x, window, margins, adds_bias)


def check_images(x: Tensor, channels: int, dims: int) -> None:
    if x.dim() not in (dims + 1, dims + 2) or x.shape[-dims - 1] != channels:
        expected = f"([batch,] {channels}, {', '.join('DHW'[-dims:])})"
        raise ShapeError(f"expected an input of shape {expected}, got {tuple(x.shape)}")


def _compute_margins(window: Window, padding: Any) -> tuple[int, ...]:
    """Return the padding as `torch.nn.functional.pad` takes it, or nothing if all is 0."""
    if not any(padding):
        return ()
    if isinstance(padding, str):
        spans = zip(window.size, window.dilation, strict=True)
        totals = [(size - 1) * step * (padding == "same") for size, step in spans]
    else:
        totals = [2 * margin for margin in padding]
    margins = tuple(
        margin for total in reversed(totals) for margin in (total // 2, total - total // 2)
    )
    return margins if any(margins) else ()


class AnalogConv1d(_AnalogConv, nn.Conv1d):
    """`nn.Conv1d` on a crossbar. Each patch of the padded input is one input vector.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels, each of which is a row of the matrix.
        kernel_size: As in PyTorch, like `stride`, `padding`, `dilation` and `padding_mode`.
        groups: The number of independent groups of channels. Each has tiles of its own.
        bias: Whether the layer adds a bias.
        rpu_config: The hardware, by default `SingleRPUConfig()`. The layer keeps its own copy.
        use_indexed: Accepted for aihwkit's scripts. It changes no result there or here.
        device: The PyTorch device of the parameters.
        dtype: Their dtype.

    Raises:
        ConfigError: If settings of `rpu_config` contradict each other or the layer's shape.

    Example:
        >>> layer = ohmtorch.AnalogConv1d(2, 4, kernel_size=3)
        >>> layer(torch.randn(1, 2, 8)).shape
        torch.Size([1, 4, 6])
    """


class AnalogConv2d(_AnalogConv, nn.Conv2d):
    """`nn.Conv2d` on a crossbar. Each patch of the padded input is one input vector.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels, each of which is a row of the matrix.
        kernel_size: As in PyTorch, like `stride`, `padding`, `dilation` and `padding_mode`.
        groups: The number of independent groups of channels. Each has tiles of its own.
        bias: Whether the layer adds a bias.
        rpu_config: The hardware, by default `SingleRPUConfig()`. The layer keeps its own copy.
        use_indexed: Accepted for aihwkit's scripts. It changes no result there or here.
        device: The PyTorch device of the parameters.
        dtype: Their dtype.

    Raises:
        ConfigError: If settings of `rpu_config` contradict each other or the layer's shape.

    Example:
        >>> layer = ohmtorch.AnalogConv2d(2, 4, kernel_size=3)
        >>> layer(torch.randn(1, 2, 8, 8)).shape
        torch.Size([1, 4, 6, 6])
    """


class AnalogConv3d(_AnalogConv, nn.Conv3d):
    """`nn.Conv3d` on a crossbar. Each patch of the padded input is one input vector.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels, each of which is a row of the matrix.
        kernel_size: As in PyTorch, like `stride`, `padding`, `dilation` and `padding_mode`.
        groups: The number of independent groups of channels. Each has tiles of its own.
        bias: Whether the layer adds a bias.
        rpu_config: The hardware, by default `SingleRPUConfig()`. The layer keeps its own copy.
        use_indexed: Accepted for aihwkit's scripts. It changes no result there or here.
        device: The PyTorch device of the parameters.
        dtype: Their dtype.

    Raises:
        ConfigError: If settings of `rpu_config` contradict each other or the layer's shape.

    Example:
        >>> layer = ohmtorch.AnalogConv3d(2, 4, kernel_size=3)
        >>> layer(torch.randn(1, 2, 8, 8, 8)).shape
        torch.Size([1, 4, 6, 6, 6])
    """
