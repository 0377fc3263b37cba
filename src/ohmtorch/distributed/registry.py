"""Finds the analog layers that use a parameter.

Optimizers and data-parallel wrappers hold parameters, which have no reference to their modules.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

type _Registry = dict[int, dict[int, weakref.ref[Any]]]

#: Weak references to layers, by `id(parameter)` and then by `id(layer)`, in the order of
#: registration. An entry may be stale, because it remains when a layer's parameter is replaced.
layers_by_parameter: _Registry = {}


def register_layer(layer: nn.Module, parameter: Tensor) -> None:
    """Record that `layer` uses `parameter`, until the layer is unregistered or collected."""
    on_collected = functools.partial(_remove_entry, layers_by_parameter, id(parameter), id(layer))
    references = layers_by_parameter.setdefault(id(parameter), {})
    references[id(layer)] = weakref.ref(layer, on_collected)


def unregister_layer(layer: nn.Module) -> None:
    for parameter_id, references in list(layers_by_parameter.items()):
        if id(layer) in references:
            _remove_entry(layers_by_parameter, parameter_id, id(layer), None)


def _remove_entry(registry: _Registry, parameter_id: int, layer_id: int, _: object) -> None:
    """`registry` is an argument, because module globals may be gone at interpreter shutdown."""
    del registry[parameter_id][layer_id]
    if not registry[parameter_id]:
        del registry[parameter_id]


def find_layers(parameters: Iterable[Tensor]) -> list[Any]:
    """Return the analog layers that use any of `parameters`, each once, in parameter order."""
    layers = {}
    for parameter in parameters:
        # Iterate over a copy, because the garbage collector may remove entries.
        for reference in list(layers_by_parameter.get(id(parameter), {}).values()):
            layer = reference()
            if layer is not None and any(parameter is other for other in layer.parameters()):
                layers[id(layer)] = layer
    return list(layers.values())
