"""Deep copies of models that hold non-leaf tensors."""

import copy
from typing import Any

from torch import Tensor, nn

from ohmtorch._torch_private import flatten_tree


def copy_model[Model: nn.Module](model: Model) -> Model:
    """Return a deep copy of `model`, in which each non-leaf tensor is a detached clone.

    `copy.deepcopy` rejects non-leaf tensors, such as a pruned weight or a cached activation.
    """
    memo: dict[int, Any] = {}
    for module in model.modules():
        values, _ = flatten_tree(vars(module))
        for value in values:
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)
