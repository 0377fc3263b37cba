"""Support for scripts that select a model's analog parameters by `"analog" in name`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ohmtorch.nn.model import AnalogLayerBase


class _AnalogParameterName(str):
    """A parameter name that also claims to contain "analog" and "analog_module".

    It equals the digital name, which state dicts and trainers use, and pickles as a plain `str`.
    """

    def __contains__(self, substring: Any) -> bool:
        return substring in ("analog", "analog_module") or super().__contains__(substring)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def mark_analog_names(model: nn.Module) -> None:
    """Override `named_parameters` on this model instance, to mark the analog layers' parameters."""
    vars(model)["named_parameters"] = functools.partial(_iterate_named_parameters, model)


def _iterate_named_parameters(
    model: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[tuple[str, nn.Parameter]]:
    named_parameters = type(model).named_parameters(model, *args, **kwargs)
    if torch.compiler.is_compiling():
        return named_parameters
    analog_parameter_ids = {
        id(parameter)
        for layer in AnalogLayerBase.analog_layers(model)
        for parameter in layer._parameters.values()
    }
    return (
        (_AnalogParameterName(name) if id(parameter) in analog_parameter_ids else name, parameter)
        for name, parameter in named_parameters
    )
