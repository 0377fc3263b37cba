"""Transposed convolutions: each input pixel is a vector, and overlapping outputs add digitally."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.layout.vectors import Window
from ohmtorch.nn.conv import check_images
from ohmtorch.nn.layer import AnalogLayer


class _AnalogConvTranspose(AnalogLayer):
    """The matrix has one row for each output channel and kernel tap."""

    _reads_bias = False
    in_channels: int
    out_channels: int
    groups: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def __init__(self, *args: Any, rpu_config: RPUConfig | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.attach(rpu_config, self.get_weight_layout())

    def get_weight_layout(self) -> WeightLayout:
        """Return how `weight` maps to the matrix of the crossbar."""
        return WeightLayout(
            rows=self.out_channels * math.prod(self.kernel_size),
            columns=self.in_channels // self.groups,
            has_bias=False,
            groups=self.groups,
            has_inputs_first=True,
            has_external_bias=self.bias is not None,
        )

    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """Apply the transposed convolution.

        Args:
            input: A tensor of shape ([batch,] in_channels, *spatial_size).
            output_size: The spatial size of the output. None derives it from `output_padding`.

        Returns:
            A tensor of shape ([batch,] out_channels, *output_size).

        Raises:
            ShapeError: If `input` has the wrong number of dimensions or channels.
        """
        dimension_count = len(self.kernel_size)
        check_images(input, self.in_channels, dimension_count)
        output_padding = self._output_padding(
            input,
            output_size,
            stride=self.stride,
            padding=self.padding,
            kernel_size=self.kernel_size,
            num_spatial_dims=dimension_count,
            dilation=self.dilation,
        )
        images = input.reshape(-1, *input.shape[-dimension_count - 1 :])
        ones = (1,) * dimension_count
        tap_outputs = self.apply_crossbar(images, Window(size=ones, stride=ones, dilation=ones))
        output = self._sum_tap_outputs(tap_outputs, output_padding)
        crop = [
            slice(padding, size - padding)
            for padding, size in zip(self.padding, output.shape[2:], strict=True)
        ]
        output = output[:, :, *crop]
        if self.bias is None:
            output = output.contiguous()
        else:
            output = output + self.bias.to(output.dtype).view(-1, *ones)
        is_batched = input.dim() == dimension_count + 2
        return output if is_batched else output[0]

    def _sum_tap_outputs(self, tap_outputs: Tensor, output_padding: Sequence[int]) -> Tensor:
        """Add each kernel tap's output at its offset, and return the uncropped result.

        Args:
            tap_outputs: A tensor of shape (batch, out_channels * tap_count, *input_size).
            output_padding: The number of zeros to append along each spatial dimension.
        """
        output_size = []
        slices_by_axis = []
        for axis, kernel_size in enumerate(self.kernel_size):
            stride = self.stride[axis]
            span = (tap_outputs.shape[2 + axis] - 1) * stride + 1
            offsets = [tap_index * self.dilation[axis] for tap_index in range(kernel_size)]
            output_size.append(offsets[-1] + span + output_padding[axis])
            slices_by_axis.append([slice(offset, offset + span, stride) for offset in offsets])
        output = tap_outputs.new_zeros(len(tap_outputs), self.out_channels, *output_size)
        tap_count = math.prod(self.kernel_size)
        taps = torch.unflatten(tap_outputs, 1, (self.out_channels, tap_count)).unbind(2)
        for slices, tap in zip(itertools.product(*slices_by_axis), taps, strict=True):
            output[:, :, *slices] += tap
        return output


class AnalogConvTranspose1d(_AnalogConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` on a crossbar.

    The channels of each input position form one input vector. The crossbar computes one output
    for each output channel and kernel tap. Overlapping taps and the bias are added digitally.

    Args:
        *args: The positional arguments of `nn.ConvTranspose1d`, starting with `in_channels`,
            `out_channels` and `kernel_size`.
        rpu_config: The hardware, of which the layer keeps a copy. None means `SingleRPUConfig()`.
        **kwargs: The keyword arguments of `nn.ConvTranspose1d`.

    Raises:
        ConfigError: If `rpu_config` cannot be simulated for this layer.

    Example:
        >>> config = ohmtorch.FloatingPointRPUConfig()
        >>> layer = ohmtorch.AnalogConvTranspose1d(2, 3, 2, stride=2, rpu_config=config)
        >>> layer(torch.ones(1, 2, 4)).shape
        torch.Size([1, 3, 8])
    """


class AnalogConvTranspose2d(_AnalogConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` on a crossbar.

    The channels of each input position form one input vector. The crossbar computes one output
    for each output channel and kernel tap. Overlapping taps and the bias are added digitally.

    Args:
        *args: The positional arguments of `nn.ConvTranspose2d`, starting with `in_channels`,
            `out_channels` and `kernel_size`.
        rpu_config: The hardware, of which the layer keeps a copy. None means `SingleRPUConfig()`.
        **kwargs: The keyword arguments of `nn.ConvTranspose2d`.

    Raises:
        ConfigError: If `rpu_config` cannot be simulated for this layer.

    Example:
        >>> config = ohmtorch.FloatingPointRPUConfig()
        >>> layer = ohmtorch.AnalogConvTranspose2d(2, 3, 2, stride=2, rpu_config=config)
        >>> layer(torch.ones(1, 2, 4, 4)).shape
        torch.Size([1, 3, 8, 8])
    """


class AnalogConvTranspose3d(_AnalogConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` on a crossbar.

    The channels of each input position form one input vector. The crossbar computes one output
    for each output channel and kernel tap. Overlapping taps and the bias are added digitally.

    Args:
        *args: The positional arguments of `nn.ConvTranspose3d`, starting with `in_channels`,
            `out_channels` and `kernel_size`.
        rpu_config: The hardware, of which the layer keeps a copy. None means `SingleRPUConfig()`.
        **kwargs: The keyword arguments of `nn.ConvTranspose3d`.

    Raises:
        ConfigError: If `rpu_config` cannot be simulated for this layer.

    Example:
        >>> config = ohmtorch.FloatingPointRPUConfig()
        >>> layer = ohmtorch.AnalogConvTranspose3d(2, 3, 2, stride=2, rpu_config=config)
        >>> layer(torch.ones(1, 2, 4, 4, 4)).shape
        torch.Size([1, 3, 8, 8, 8])
    """
