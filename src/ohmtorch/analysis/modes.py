"""A context manager that temporarily puts a model into evaluation mode."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Call `model.eval()`, and restore the `training` flag of each submodule on exit."""
    training_flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in training_flags:
            module.training = was_training
