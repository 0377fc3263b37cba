"""Adds the members and arguments that only aihwkit's scripts need to ohmtorch's classes.

The submodules modify the classes in place when `aihwkit` is first imported. Subclasses cannot
replace this: conversion creates the native classes, and scripts compare types by identity.

A call that works without the extensions must return the same result with them, and no method that
runs in a forward pass, a backward pass or an update is wrapped. tests/compat/test_extensions.py
checks both, and lists the wrapped methods.
"""

import functools
from collections.abc import Callable
from typing import Any


def add_members(target: type) -> Callable[[type], type]:
    """Return a class decorator that copies the decorated class's public members to `target`.

    A member that `target` already has is not replaced.
    """

    def copy_members(source: type) -> type:
        for name, member in vars(source).items():
            if not name.startswith("_") and not hasattr(target, name):
                setattr(target, name, member)
        return source

    return copy_members


def wrap_method(
    target: type, native_method: Callable[..., Any], wrapper: Callable[..., Any]
) -> None:
    """Replace a method of `target` by a call of `wrapper(native_method, self, ...)`."""

    @functools.wraps(native_method)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(native_method, *args, **kwargs)

    setattr(target, native_method.__name__, call_wrapper)


class FallbackProperty:
    """A computed attribute that yields to anything of the same name on the instance.

    Unlike `property`, it lets native code assign an attribute, a parameter, a buffer or a submodule
    under that name.
    """

    def __init__(self, name: str, getter: Callable[[Any], object]) -> None:
        self._name = name
        self._getter = getter

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        for registry_name in ("_parameters", "_buffers", "_modules"):
            registry = vars(instance).get(registry_name, ())
            if self._name in registry:
                return registry[self._name]
        return self._getter(instance)
