"""Reads a class's annotations, and defers names that are not defined yet."""

import inspect
import sys
import typing
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib


def get_deferred_annotations(cls: type) -> dict[str, object]:
    """Return the annotations in the body of `cls`. An undefined name stays a forward reference."""
    if sys.version_info >= (3, 14):
        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)


def resolve_annotation(cls: type, name: str) -> Any:
    """Return the type that `cls` itself declares for `name`, or `Any` if it declares none.

    Raises `NameError` while that annotation contains an undefined name.
    """
    annotation = get_deferred_annotations(cls).get(name, Any)
    # `get_type_hints` evaluates all annotations of a class, so it gets a class with only this one.
    namespace = {"__annotations__": {name: annotation}, "__module__": cls.__module__}
    local_names = {key: value for key, value in vars(cls).items() if isinstance(value, type)}
    local_names[cls.__name__] = cls
    holder = type(cls.__name__, (), namespace)
    return typing.get_type_hints(holder, localns=local_names, include_extras=True)[name]
