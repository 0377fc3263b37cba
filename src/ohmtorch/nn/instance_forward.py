"""Layers whose `forward` is an instance attribute, as under accelerate's `device_map` hooks."""

import types

import torch
from torch import nn


def change_class(module: nn.Module, new_class: type) -> None:
    """Set the class of `module`, and rebind the attributes that are bound to its old `forward`."""
    old_forward = type(module).forward
    module.__class__ = new_class
    attributes = vars(module)
    for name, value in list(attributes.items()):
        is_bound_method = isinstance(value, types.MethodType) and value.__self__ is module
        if not is_bound_method or value.__func__ is not old_forward:
            continue
        if name == "forward":
            del attributes[name]
        else:
            attributes[name] = types.MethodType(type(module).forward, module)


def get_execution_device(layer: nn.Module) -> torch.device | str | int | None:
    """Return the device to which accelerate moves an offloaded weight for each call, or None."""
    root_hook = getattr(layer, "_hf_hook", None)
    for hook in getattr(root_hook, "hooks", [root_hook]):  # a `SequentialHook` has several
        if getattr(hook, "offload", False):
            return hook.execution_device
    return None
