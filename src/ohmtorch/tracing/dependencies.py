"""Finds the mutable Python state that the user-defined code in a kernel spec can read.

The search is static and conservative. It starts from each instance of a user-defined class and each
user-defined function in the spec, and follows closure cells, defaults, container items, and every
global or attribute whose name occurs in a function that it has reached.
"""

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_LIBRARIES = {*sys.stdlib_module_names, "ohmtorch", "numpy", "pandas", "scipy", "torch"}
_SCALAR_TYPES = {bool, int, float, str, bytes, type(None)}
_COLLECTION_TYPES = list, tuple, set, frozenset, collections.deque
_MISSING = object()
#: Py_TPFLAGS_HEAPTYPE, which classes defined in Python have.
_HEAP_TYPE_FLAG = 1 << 9


class Dependencies:
    """Accessors for the current state of everything that the user-defined code in `root` reads."""

    def __init__(self, root: object) -> None:
        #: Each returns the object that a variable or an attribute is bound to.
        self.bindings: list[Callable[[], object]] = []
        self.containers: list[Iterable[object]] = []
        self.arrays: list[Tensor | np.ndarray] = []
        self._names = {"__call__", "__getattr__", "__getitem__", "__wrapped__"}
        #: Each namespace, with the names that were already looked up in it.
        self._namespaces: list[tuple[Mapping[str, object], set[str]]] = []
        self._visited: dict[int, object] = {}
        self._pending: list[object] = []
        for value in _find_user_objects(root):
            self._pending.append(value)
            self._add_class_attributes(type(value))
        while self._pending:
            self._visit_pending_values()
            self._look_up_new_names()
        for namespace, _ in self._namespaces:
            self._require_absent(namespace, self._names)

    def _add_class_attributes(self, cls: type) -> None:
        """ohmtorch may read any attribute of a user's subclass, including one added later."""
        for base in filter(_is_user_class, cls.__mro__):
            if id(base) not in self._visited:
                self._visited[id(base)] = base
                namespace = vars(base)
                names = {name for name in namespace if not name.startswith("__")}
                self._add_bindings(namespace, names)
                self._namespaces.append((namespace, names))
                self._add_binding(functools.partial(operator.eq, namespace.keys(), {*namespace}))

    def _visit_pending_values(self) -> None:
        while self._pending:
            value = self._pending.pop()
            if type(value) not in _SCALAR_TYPES and id(value) not in self._visited:
                self._visited[id(value)] = value
                self._visit_value(value)

    def _visit_value(self, value: Any) -> None:
        if isinstance(value, type):
            self._pending += value.__mro__[1:]
            if _is_user_class(value):
                self._namespaces.append((vars(value), set()))
            return
        if isinstance(value, ModuleType):
            if _is_user_module(value.__name__):
                self._namespaces.append((vars(value), set()))
            return
        if isinstance(value, Tensor | np.ndarray):
            self.arrays.append(value)
            return
        if isinstance(value, (Mapping, *_COLLECTION_TYPES)):
            if not isinstance(value, tuple | frozenset):
                self.containers.append(value)
            self._pending += get_items(value)
        if _is_user_function(value):
            self._visit_function(value)
        self._pending += _get_wrapped_values(value)
        self._visit_attributes(value)

    def _visit_function(self, function: FunctionType) -> None:
        names = set(_get_referenced_names(function.__code__))
        self._names |= names
        self._add_bindings(function.__globals__, names & function.__globals__.keys())
        self._require_absent(function.__globals__, names)
        for cell in function.__closure__ or ():
            self._add_binding(functools.partial(_read_cell, cell))
        for name in "__code__", "__defaults__", "__kwdefaults__":
            self._add_binding(functools.partial(getattr, function, name))
        self._pending += [sys.modules[name] for name in names & sys.modules.keys()]  # local imports

    def _visit_attributes(self, value: Any) -> None:
        cls: type = type(value)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._namespaces.append((attributes, set()))
        if isinstance(value, nn.Module):
            registries = value._parameters, value._buffers, value._modules
            self._namespaces += [(registry, set()) for registry in registries]
        if _is_user_class(cls):
            self._pending.append(cls)
            for name in dir(cls):
                if isinstance(getattr(cls, name, None), MemberDescriptorType):  # __slots__
                    self._add_binding(functools.partial(getattr, value, name, _MISSING))

    def _look_up_new_names(self) -> None:
        for namespace, searched_names in self._namespaces:
            new_names = (self._names & namespace.keys()) - searched_names
            searched_names |= new_names
            self._add_bindings(namespace, new_names)

    def _require_absent(self, namespace: Mapping[str, object], names: set[str]) -> None:
        """A name that is defined later may shadow a class attribute, a builtin or a default."""
        keys = namespace.keys()
        self._add_binding(functools.partial(keys.isdisjoint, names - keys))

    def _add_bindings(self, namespace: Mapping[str, object], names: Iterable[str]) -> None:
        for name in names:
            self._add_binding(functools.partial(namespace.get, name, _MISSING))

    def _add_binding(self, accessor: Callable[[], object]) -> None:
        self.bindings.append(accessor)
        self._pending.append(accessor())


def get_items(container: Iterable[object]) -> list[object]:
    """Return the elements of a collection, or the keys and values of a mapping."""
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _find_user_objects(root: object) -> Iterator[object]:
    """Yield the user-defined objects in `root`. ohmtorch's objects are traversed as constants."""
    pending: list[Any] = [root]
    visited = set[int]()
    while pending:
        value = pending.pop()
        cls: type = type(value)
        if cls in _SCALAR_TYPES or id(value) in visited:
            continue
        visited.add(id(value))
        if _is_user_class(cls) or _is_user_function(value):
            yield value
        if cls is FunctionType and not _is_user_function(value):
            pending += map(_read_cell, value.__closure__ or ())
            pending += value.__defaults__ or ()
        elif isinstance(value, (dict, *_COLLECTION_TYPES)):
            pending += get_items(value)
        elif _derives_from_ohmtorch(cls):
            pending += getattr(value, "__dict__", {}).values()
        else:
            pending += _get_wrapped_values(value)


def _get_wrapped_values(value: object) -> Iterable[object]:
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial | functools.partialmethod):
        return value.func, value.args, value.keywords
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    return (value.fget,) if isinstance(value, property) else ()


def _get_referenced_names(code: CodeType) -> Iterator[str]:
    """String constants count as names, because they may be arguments of `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _get_referenced_names(constant)
        elif isinstance(constant, str):
            yield constant


def _read_cell(cell: CellType) -> object:
    with contextlib.suppress(ValueError):  # the variable is unbound
        return cell.cell_contents
    return _MISSING


def _is_user_module(name: str) -> bool:
    return name.partition(".")[0] not in _LIBRARIES


def _is_user_function(value: object) -> bool:
    return type(value) is FunctionType and _is_user_module(value.__globals__.get("__name__", ""))


@functools.lru_cache(maxsize=1024)
def _is_user_class(cls: type) -> bool:
    if cls.__module__ == "builtins":  # also the module of a class defined in a bare `exec`
        return bool(cls.__flags__ & _HEAP_TYPE_FLAG)
    return _is_user_module(cls.__module__)


@functools.lru_cache(maxsize=1024)
def _derives_from_ohmtorch(cls: type) -> bool:
    return any(base.__module__.startswith("ohmtorch.") for base in cls.__mro__)
