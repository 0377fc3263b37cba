"""aihwkit's optimizer classes. Any `torch.optim` optimizer updates crossbars in the same way."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


class _AnalogMethods:
    """The methods that aihwkit adds to an optimizer."""

    param_groups: list[dict[str, Any]]  # As `Optimizer` declares it.

    def regroup_param_groups(self, model: nn.Module | None = None) -> None:
        """Do nothing. This method exists for scripts written for aihwkit.

        Each crossbar uses the settings of the parameter group that contains its weight.

        Args:
            model: Ignored.
        """

    def set_learning_rate(self, learning_rate: float = 0.1) -> None:
        """Set the learning rate of every parameter group.

        Args:
            learning_rate: The new value of each group's `"lr"`.
        """
        for group in self.param_groups:
            group["lr"] = learning_rate


class AnalogSGD(_AnalogMethods, torch.optim.SGD):
    """`torch.optim.SGD` with aihwkit's methods `set_learning_rate` and `regroup_param_groups`.

    Without `momentum`, `weight_decay` and `maximize`, pulsed devices receive the in-memory update:
    one pulsed outer product for each sample. Otherwise the step is computed digitally, and then
    written as pulses. `torch.optim.SGD` behaves in the same way.

    Args:
        params: The parameters, or dictionaries that define parameter groups.
        lr: The learning rate. All other arguments are also those of `torch.optim.SGD`.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2)
        >>> optimizer = ohmtorch.AnalogSGD(layer.parameters(), lr=0.1)
        >>> optimizer.set_learning_rate(0.05)
        >>> optimizer.param_groups[0]["lr"]
        0.05
    """


class AnalogAdam(_AnalogMethods, torch.optim.Adam):
    """`torch.optim.Adam` with aihwkit's methods `set_learning_rate` and `regroup_param_groups`.

    The step is computed digitally, and written to pulsed devices as pulses. `torch.optim.Adam`
    behaves in the same way.

    Args:
        params: The parameters, or dictionaries that define parameter groups.
        lr: The learning rate. All other arguments are also those of `torch.optim.Adam`.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2)
        >>> optimizer = ohmtorch.AnalogAdam(layer.parameters(), lr=0.01)
        >>> isinstance(optimizer, torch.optim.Adam)
        True
    """


def AnalogOptimizer(optimizer_cls: type[Optimizer], *args: Any, **kwargs: Any) -> Optimizer:
    """Create an optimizer with aihwkit's methods `set_learning_rate` and `regroup_param_groups`.

    Args:
        optimizer_cls: Any subclass of `torch.optim.Optimizer`.
        *args: Positional arguments of `optimizer_cls`.
        **kwargs: Keyword arguments of `optimizer_cls`.

    Returns:
        An instance of `optimizer_cls`, to which the two methods are bound.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2)
        >>> optimizer = ohmtorch.AnalogOptimizer(torch.optim.RMSprop, layer.parameters(), lr=0.01)
        >>> optimizer.set_learning_rate(0.005)
        >>> type(optimizer).__name__, optimizer.param_groups[0]["lr"]
        ('RMSprop', 0.005)
    """
    optimizer = optimizer_cls(*args, **kwargs)
    for name in "regroup_param_groups", "set_learning_rate":
        bound_method = getattr(_AnalogMethods, name).__get__(optimizer)
        setattr(optimizer, name, bound_method)
    return optimizer
