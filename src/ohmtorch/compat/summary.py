"""aihwkit's `analog_summary`, which also prints its result."""

from typing import Any

from torch import nn

from ohmtorch.analysis import summary
from ohmtorch.crossbar.config import RPUConfig

__all__ = ["analog_summary"]


def analog_summary(
    model: nn.Module, input_size: Any = None, rpu_config: RPUConfig | None = None
) -> summary.AnalogInfo:
    """Print and return the result of `ohmtorch.analog_summary`."""
    info = summary.analog_summary(model, input_size, rpu_config)
    print(info)
    return info
