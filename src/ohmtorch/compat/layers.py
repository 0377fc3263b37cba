"""aihwkit's mapped layers, its container mixin and `AnalogWrapper`."""

import copy
import math
from typing import Any

from torch import nn

from ohmtorch.crossbar.config import RPUConfig, SingleRPUConfig
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.nn.conv import AnalogConv1d, AnalogConv2d, AnalogConv3d
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.linear import AnalogLinear
from ohmtorch.nn.model import AnalogLayerBase, add_model_methods

__all__ = [
    "AnalogContainerBase",
    "AnalogConv1dMapped",
    "AnalogConv2dMapped",
    "AnalogConv3dMapped",
    "AnalogLinearMapped",
    "AnalogWrapper",
]


class _MappedLayer(AnalogLayer):
    """A mixin that forces a digital bias, and splits convolutions only between input channels."""

    def get_weight_layout(self: Any) -> WeightLayout:
        columns_per_channel = math.prod(getattr(self, "kernel_size", ()))
        return super().get_weight_layout()._replace(column_alignment=columns_per_channel)  # type: ignore[misc]

    def attach(self, config: RPUConfig | None, matrix: WeightLayout) -> None:
        config = copy.deepcopy(config or SingleRPUConfig())
        config.mapping.digital_bias = True
        super().attach(config, matrix)


class AnalogLinearMapped(_MappedLayer, AnalogLinear):
    """`AnalogLinear` with a digital bias."""


class AnalogConv1dMapped(_MappedLayer, AnalogConv1d):
    """`AnalogConv1d` with a digital bias. No input channel is split across tiles."""


class AnalogConv2dMapped(_MappedLayer, AnalogConv2d):
    """`AnalogConv2d` with a digital bias. No input channel is split across tiles."""


class AnalogConv3dMapped(_MappedLayer, AnalogConv3d):
    """`AnalogConv3d` with a digital bias. No input channel is split across tiles."""


MAPPED_CONV_CLASSES: dict[type, type] = {
    AnalogConv1d: AnalogConv1dMapped,
    AnalogConv2d: AnalogConv2dMapped,
    AnalogConv3d: AnalogConv3dMapped,
}


class AnalogContainerBase(AnalogLayerBase):
    """A mixin for modules that contain analog layers."""


def AnalogWrapper(module: nn.Module) -> nn.Module:
    """Add the methods of `AnalogLayerBase` to `module` in place, and return it."""
    add_model_methods(module)
    return module
