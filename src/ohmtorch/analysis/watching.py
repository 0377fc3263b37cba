"""Runs a model to observe the inputs of its crossbars, without changing the model."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ohmtorch.analysis.modes import use_eval_mode
from ohmtorch.layout.vectors import Vectors
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase

#: Receives the inputs of each call of a layer, and returns whether to compute that call exactly.
type InputObserver = Callable[[Vectors], bool]


@contextlib.contextmanager
def observe_inputs(observers: Mapping[AnalogLayer, InputObserver]) -> Iterator[None]:
    """Inside this block, each layer passes its inputs to its observer."""
    try:
        for layer, observer in observers.items():
            layer.analog_module.host_state.input_observer = observer
        yield
    finally:
        for layer in observers:
            layer.analog_module.host_state.input_observer = None


def count_input_vectors(model: nn.Module, example: object) -> dict[str, int]:
    """Return the number of vectors that the batch `example` sends to each analog layer, by name."""
    counts = collections.Counter[str]()

    def add_vectors(layer_name: str, vectors: Vectors) -> bool:
        counts[layer_name] += vectors.vector_count
        return True

    observers = {
        layer: functools.partial(add_vectors, name)
        for name, layer in AnalogLayerBase.named_analog_layers(model)
    }
    with torch.no_grad(), use_eval_mode(model), observe_inputs(observers):
        run_batch(model, example)
    return counts


def run_batch(model: nn.Module, batch: object) -> Any:
    """Call `model` on keyword arguments, an input, (args, kwargs), or (input, target)."""
    if isinstance(batch, Mapping):
        return model(**batch)
    if not isinstance(batch, list | tuple):
        return model(batch)
    if len(batch) == 2 and isinstance(batch[1], Mapping):
        args = batch[0] if isinstance(batch[0], list | tuple) else [batch[0]]
        return model(*args, **batch[1])
    return model(batch[0])
