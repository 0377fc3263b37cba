"""Configs imported from aihwkit's paths have aihwkit's default: conversion scales no weights.

Natively, conversion chooses a scaling if `mapping.weight_scaling_omega` was never assigned.
"""

import functools
import inspect
from typing import Any

from ohmtorch.crossbar.config import MappingParameter, RPUConfig


def _mark_scaling_assigned[T](value: T) -> T:
    """Assign `weight_scaling_omega` its current value, if `value` is a config or a mapping."""
    mapping = value.mapping if isinstance(value, RPUConfig) else value
    if isinstance(mapping, MappingParameter) and not mapping.is_assigned("weight_scaling_omega"):
        mapping.weight_scaling_omega = mapping.weight_scaling_omega
    return value


class _UnscaledMetaclass(type):
    """The metaclass of proxies for native classes.

    Calling a proxy creates an instance of its `native_class`, and `isinstance` and `issubclass`
    test against that class. A user's subclass of a proxy creates its own instances.
    """

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        constructor = vars(cls).get("native_class", super().__call__)
        return _mark_scaling_assigned(constructor(*args, **kwargs))

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return vars(cls).get("native_class", cls) in subclass.__mro__


def make_unscaled(native_object: Any) -> object:
    """Return a proxy for a function, a config class or `MappingParameter`; else the argument."""
    if inspect.isfunction(native_object):

        @functools.wraps(native_object)
        def build_unscaled(*args: Any, **kwargs: Any) -> object:
            return _mark_scaling_assigned(native_object(*args, **kwargs))

        return build_unscaled
    is_class = isinstance(native_object, type)
    if is_class and issubclass(native_object, RPUConfig | MappingParameter):
        return _make_proxy_class(native_object)
    return native_object


@functools.cache
def _make_proxy_class(native_class: type) -> type:
    members = {
        "native_class": native_class,
        "__module__": "aihwkit.simulator.configs",
        "__doc__": native_class.__doc__,
    }
    return _UnscaledMetaclass(native_class.__name__, (native_class,), members)
