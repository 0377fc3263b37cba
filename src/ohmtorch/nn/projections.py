"""Modules with several weight matrices, such as attention and recurrent layers.

Each matrix becomes a child `Projection` with a crossbar. The parameters keep their names in the
parent module, so a digital state dict loads into the converted module.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

from torch import Tensor, nn

from ohmtorch.nn.linear import AnalogLinear
from ohmtorch.nn.model import AnalogLayerBase


class ParameterNames(NamedTuple):
    """The names under which the parent module holds the parameters of one projection."""

    weight: str
    bias: str | None


class Projection(AnalogLinear):
    """A linear layer that shares its parameters with its parent, which saves and loads them."""

    @staticmethod
    def from_parameters(weight: nn.Parameter, bias: nn.Parameter | None) -> "Projection":
        """Create a projection that has no crossbar yet. Conversion attaches one."""
        layer = Projection.__new__(Projection)
        nn.Module.__init__(layer)
        layer.out_features, layer.in_features = weight.shape
        layer.register_parameter("weight", weight)
        layer.register_parameter("bias", bias)
        return layer

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Synchronize the crossbar, but discard the entries: the parent saves the parameters.
        super()._save_to_state_dict({}, prefix, keep_vars)


class MultiProjectionModule(AnalogLayerBase, nn.Module):
    """A mixin for modules with projections. It precedes the PyTorch class among the bases."""

    def describe_projections(self) -> dict[str, ParameterNames]:
        """Return the parameter names of each projection, by the projection's name.

        Conversion also calls this function on the digital module, before it changes the class.
        """
        raise NotImplementedError

    def get_projection(self, name: str) -> Projection:
        return cast(Projection, self._modules[name])

    def apply_projection(self, name: str, x: Tensor) -> Tensor:
        return self.get_projection(name)(x)

    def share_parameters(self) -> None:
        """Point each projection at this module's current parameters, which may be replacements."""
        for projection_name, names in self.describe_projections().items():
            parameters = self.get_projection(projection_name)._parameters
            parameters["weight"] = self._parameters[names.weight]
            parameters["bias"] = None if names.bias is None else self._parameters.get(names.bias)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Also pass the parameter to its projection, so that programming starts from it."""
        super().register_parameter(name, param)
        if not any(isinstance(module, Projection) for module in self._modules.values()):
            return
        for projection_name, names in self.describe_projections().items():
            for role, parameter_name in names._asdict().items():
                if parameter_name == name and projection_name in self._modules:
                    setattr(self.get_projection(projection_name), role, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.share_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.share_parameters()
        super()._load_from_state_dict(state_dict, prefix, *args)
        # PyTorch loads the projections next, and each needs its parameters under its own prefix.
        for projection_name, names in self.describe_projections().items():
            for role, parameter_name in names._asdict().items():
                if parameter_name is not None and prefix + parameter_name in state_dict:
                    values = state_dict[prefix + parameter_name]
                    state_dict[f"{prefix}{projection_name}.{role}"] = values
