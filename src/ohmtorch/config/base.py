"""The base of all configuration classes: mutable dataclasses, validated at every assignment."""

import copy
import dataclasses
import difflib
import enum
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

from annotated_types import Ge, Gt, Le
from pydantic import AllowInfNan, BeforeValidator, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema

from ohmtorch.config import assignments
from ohmtorch.config.annotations import get_deferred_annotations, resolve_annotation
from ohmtorch.config.docstrings import SettingsDocstring, format_value, get_default
from ohmtorch.config.serialization import Storable
from ohmtorch.errors import ConfigError, UnknownFieldError

NonNegative = Annotated[float, Ge(0)]
Positive = Annotated[float, Gt(0)]
Probability = Annotated[float, Ge(0), Le(1)]
Seed = Annotated[int, Ge(0), Le(2**63 - 1)]
#: A limit that is disabled when it is infinite or not positive.
Bound = Annotated[float, AllowInfNan(), Ge(-math.inf)]

_SCALAR_TYPES = {float, int, bool, str, type(None)}

#: The `__dict__` and the assignment log of a settings object.
type _PickleState = tuple[dict[str, object], dict[str, int]]


def none_means(default: float | str) -> BeforeValidator:
    """Return a validator that replaces None by `default`, as aihwkit's callers expect."""
    return BeforeValidator(lambda value: default if value is None else value)


@dataclass_transform()
class Settings(Storable):
    """A mutable dataclass that validates each assignment and rejects unknown field names.

    Annotated class attributes are the fields, and each instance gets a copy of a mutable default.
    A subclass may give a field a new default; the limits that its bases declare still apply.
    A subclass with a custom `__init__` may also have attributes that are not fields.
    The `__doc__` of each subclass is extended by the fields that its bases document.
    """

    #: A slot keeps the assignment log out of `vars`, and so out of equality, JSON and digests.
    __slots__ = ("_assignment_log",)

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    #: Counts edits to any settings object, so that a layer detects "no edit" in one comparison.
    edits: ClassVar[list[int]] = [0]
    has_custom_init: ClassVar[bool] = False
    #: Fields that other settings disable. The entries of all base classes apply too.
    field_dependencies: ClassVar[tuple[Any, ...]] = ()
    #: Fields that are disabled when they are infinite or not positive.
    limit_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls.__annotations__ = _complete_annotations(cls)
        field_specifiers = _install_default_factories(cls)
        cls.has_custom_init |= "__init__" in vars(cls)
        docstring = SettingsDocstring(cls.__doc__)
        # `dataclass` reads `__doc__`, which would evaluate the descriptor, so it is set afterward.
        dataclasses.dataclass(cls, init=not cls.has_custom_init, repr=False, eq=False)
        cls.__doc__ = docstring  # type: ignore[assignment]
        # `dataclass` removes the specifiers, but a user's @dataclass decorator needs them again.
        for name, specifier in field_specifiers.items():
            setattr(cls, name, specifier)
        if not cls.has_custom_init:
            cls.__init__ = _wrap_init(cls.__init__)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _get_field_names(type(self)):
            value = _validate_field(type(self), name, value)
            self._set_assignment_log(
                {**self.get_assignment_log(), name: assignments.allocate_index()}
            )
        elif _has_property_setter(type(self), name):
            object.__setattr__(self, name, value)
            return
        elif not self.has_custom_init:
            raise _make_unknown_field_error(type(self), name)
        if name in self.__dict__:
            Settings.edits[0] += 1
        self.__dict__[name] = _track_lists(value)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Skip `copy.deepcopy` for scalars, because each layer copies its config several times."""
        duplicate = object.__new__(type(self))
        memo[id(self)] = duplicate
        for name, value in vars(self).items():
            is_immutable = type(value) in _SCALAR_TYPES or isinstance(value, enum.Enum)
            duplicate.__dict__[name] = value if is_immutable else copy.deepcopy(value, memo)
        duplicate._set_assignment_log(self.get_assignment_log())
        return duplicate

    def __getstate__(self) -> _PickleState:
        return vars(self), dict(self.get_assignment_log())

    def __setstate__(self, state: _PickleState | dict[str, object]) -> None:
        """Also accept a bare `__dict__`, the state of a pickle without an assignment log."""
        attributes, log = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        self._set_assignment_log(log)
        assignments.advance_index_past(log)

    def __repr__(self) -> str:
        """Return a constructor call with the fields that differ from their defaults."""
        arguments = [
            f"{field.name}={format_value(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if field.init and not self.has_default_value(field.name)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> CoreSchema:
        return core_schema.is_instance_schema(cls)

    def has_default_value(self, name: str) -> bool:
        """Return whether the field `name` equals the default of this class."""
        return bool(getattr(self, name) == get_default(self.__dataclass_fields__[name]))

    def is_assigned(self, name: str) -> bool:
        """Return whether a field was passed to the constructor or assigned, with any value.

        Args:
            name: The name of the field.

        Raises:
            ConfigError: If the class has no such field.
        """
        if name not in _get_field_names(type(self)):
            raise _make_unknown_field_error(type(self), name)
        return name in self.get_assignment_log()

    def get_stored_fields(self) -> dict[str, object]:
        """Return the attributes to store. An unassigned `unsettable_fields` entry is None."""
        unset_names = (
            name
            for name in self.unsettable_fields
            if self.has_default_value(name) and not self.is_assigned(name)
        )
        return vars(self) | dict.fromkeys(unset_names)

    def finish_decoding(self) -> None:
        """Reset the assignment log: JSON lists every field, so only `unsettable_fields` count."""
        log = self.get_assignment_log()
        assigned_names = (name for name in self.unsettable_fields if name in log)
        self._set_assignment_log(dict.fromkeys(assigned_names, assignments.INHERITED))

    def clear_assigned_fields(self) -> None:
        """Treat this object and all nested settings as if they had been loaded from JSON.

        A field that has no effect, because another setting disables it, then raises no error.
        """
        for _, settings in iterate_settings(self):
            settings.finish_decoding()

    def get_assignment_log(self) -> Mapping[str, int]:
        """Return the sequence index of the last assignment to each assigned field."""
        return getattr(self, "_assignment_log", {})

    def get_assignment_index(self, name: str) -> int:
        """Return the sequence index of the field `name`; `INHERITED` if it was not assigned."""
        return self.get_assignment_log().get(name, assignments.INHERITED)

    def _set_assignment_log(self, log: Mapping[str, int]) -> None:
        """Copies share one log, so it is replaced and never mutated."""
        object.__setattr__(self, "_assignment_log", log)

    def apply_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Hook that runs after the constructor. The default does nothing.

        Args:
            arguments: The constructor's arguments by field name, without those that
                `dataclasses.replace` copied unchanged.
        """

    def check(self) -> None:
        """Validate combinations of fields. Runs when a layer is built or its config is edited.

        Raises:
            ConfigError: If fields contradict each other.
        """

    def check_all(self) -> None:
        """Run `check` on all nested settings, and then on this object.

        Raises:
            ConfigError: If a list item is invalid, or if fields contradict each other.
        """
        for name, value in vars(self).items():
            if type(value) in _SCALAR_TYPES:
                continue
            if isinstance(value, list) and name in _get_field_names(type(self)):
                # In-place changes bypass validation. `list.__setitem__` does not count as an edit.
                validated_items = _track_lists(_validate_field(type(self), name, value))
                list.__setitem__(value, slice(None), validated_items)
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Settings):
                    item.check_all()
        self.check()

    def require(self, condition: object, message: str) -> None:
        """Assert a condition on the fields, for use in `check`.

        Args:
            condition: A value that must be true.
            message: The error message, to which the class name is prepended.

        Raises:
            ConfigError: If `condition` is false.
        """
        if not condition:
            raise ConfigError(f"{type(self).__name__}: {message}")


def iterate_settings(value: object, prefix: str = "") -> Iterator[tuple[str, Settings]]:
    """Yield each `Settings` object in `value` with its path prefix, such as `device.drift.`."""
    if isinstance(value, Settings):
        yield prefix, value
        for name, child in vars(value).items():
            if isinstance(child, Settings | list):
                yield from iterate_settings(child, f"{prefix}{name}.")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if isinstance(item, Settings):
                yield from iterate_settings(item, f"{prefix}{index}.")


def is_preset_class(cls: type) -> bool:
    """Return whether `cls` is defined in `ohmtorch.presets`, and so only changes defaults."""
    return cls.__module__.startswith("ohmtorch.presets")


def _count_edits[Result](method: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a mutating method of `list` so that each call increments `Settings.edits`."""

    def call_method(self: list[object], *args: object, **kwargs: object) -> Result:
        Settings.edits[0] += 1
        return method(self, *map(_track_lists, args), **kwargs)

    return call_method


class _TrackedList(list[Any]):
    """A list whose in-place changes count as edits, as do those of the lists inside it."""

    __setitem__ = _count_edits(list.__setitem__)
    __delitem__ = _count_edits(list.__delitem__)
    __iadd__ = _count_edits(list.__iadd__)
    __imul__ = _count_edits(list.__imul__)
    append = _count_edits(list.append)
    clear = _count_edits(list.clear)
    extend = _count_edits(list.extend)
    insert = _count_edits(list.insert)
    pop = _count_edits(list.pop)
    remove = _count_edits(list.remove)
    reverse = _count_edits(list.reverse)
    sort = _count_edits(list.sort)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TrackedList":
        """The default implementation calls `append`, which would count as an edit."""
        return _TrackedList(copy.deepcopy(item, memo) for item in self)


def _track_lists(value: Any) -> Any:
    return _TrackedList(map(_track_lists, value)) if isinstance(value, list) else value


def _complete_annotations(cls: type) -> dict[str, object]:
    """Annotate inherited fields that `cls` assigns a new default, so that `dataclass` sees them."""
    inherited_fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    inherited_names = {field.name for field in inherited_fields}
    annotations = get_deferred_annotations(cls)
    for name in vars(cls):
        if name in inherited_names:
            annotations.setdefault(name, Any)
    return annotations


def _install_default_factories(cls: type) -> dict[str, dataclasses.Field[object]]:
    """Replace mutable defaults by factories of copies, and return all field specifiers of `cls`."""
    annotations = cls.__annotations__
    specifiers = {}
    for name in annotations.keys() & vars(cls).keys():
        default = vars(cls)[name]
        if isinstance(default, Settings | list) and "ClassVar" not in str(annotations[name]):
            default = dataclasses.field(default_factory=functools.partial(copy.deepcopy, default))
            setattr(cls, name, default)
        if isinstance(default, dataclasses.Field):
            specifiers[name] = default
    return specifiers


def _wrap_init(init: Callable[..., None]) -> Callable[..., None]:
    """Add keyword validation and the assignment log to an `__init__` that `dataclass` generated."""

    @functools.wraps(init)
    def initialize(self: Settings, *args: object, **kwargs: object) -> None:
        cls: type = type(self)
        property_values = {name: kwargs.pop(name) for name in kwargs.keys() - _get_field_names(cls)}
        for name in property_values:
            if not _has_property_setter(cls, name):
                raise _make_unknown_field_error(cls, name)

        field_names = _get_init_field_names(cls)
        new_entries = assignments.log_arguments(field_names, args, kwargs)
        log = {**self.get_assignment_log(), **new_entries}
        for name in self.unsettable_fields:  # `dataclasses.replace` also passes unset values.
            if new_entries.get(name) == assignments.INHERITED:
                del log[name]
        init(self, *args, **kwargs)
        self._set_assignment_log(log)
        for name in vars(self).keys() - log.keys():
            for _, default in iterate_settings(vars(self)[name]):
                default._set_assignment_log(assignments.inherit_log(default.get_assignment_log()))

        arguments = dict(zip(field_names, args, strict=False)) | kwargs
        explicit_arguments = {
            name: value
            for name, value in arguments.items()
            if new_entries[name] != assignments.INHERITED
        }
        self.apply_arguments(explicit_arguments)
        for name, value in property_values.items():
            setattr(self, name, value)

    return initialize


#: The keys are the field names of a class, in declaration order.
_get_field_names: Callable[[type], dict[str, None]] = functools.cache(
    lambda cls: dict.fromkeys(field.name for field in dataclasses.fields(cls))
)


@functools.cache
def _get_init_field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls) if field.init)


def _has_property_setter(cls: type, name: str) -> bool:
    return getattr(getattr(cls, name, None), "fset", None) is not None


def _make_unknown_field_error(cls: type, name: str) -> UnknownFieldError:
    field_names = _get_field_names(cls)
    if close_names := difflib.get_close_matches(name, field_names, n=1):
        hint = f"Did you mean {close_names[0]!r}?"
    else:
        hint = f"Its fields are: {', '.join(field_names)}."
    return UnknownFieldError(f"{cls.__name__} has no field {name!r}. {hint}")


def _validate_field(cls: type, name: str, value: object) -> object:
    """Return `value` converted to the type of the field `name`, or raise `ConfigError`."""
    try:
        for adapter in _get_adapters(cls, name):
            (value,) = adapter.validate_python((value,))
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input should", "should")
        raise ConfigError(f"{cls.__name__}.{name} {reason}, not {value!r}") from None
    return value


def _get_adapters(cls: type, name: str) -> list[TypeAdapter[tuple[object]]]:
    """A declaration with an undefined name is skipped, and is resolved again at the next call."""
    try:
        return _build_adapters(cls, name)
    except NameError:
        base = next(base for base in cls.__mro__[1:] if issubclass(base, Settings))
        return _get_adapters(base, name)


@functools.cache
def _build_adapters(cls: type, name: str) -> list[TypeAdapter[tuple[object]]]:
    """One validator per declaration of the field, so that a new default keeps the old limits."""
    hints = [resolve_annotation(base, name) for base in cls.__mro__ if _declares_field(base, name)]
    hints = [hint for hint in dict.fromkeys(hints) if hint is not Any]
    if hints and isinstance(hints[0], type) and issubclass(hints[0], Settings):
        hints = hints[-1:]  # A preset's narrower annotation must not forbid what its base allows.
    return [_build_adapter(hint) for hint in hints]


def _declares_field(cls: type, name: str) -> bool:
    return dataclasses.is_dataclass(cls) and name in get_deferred_annotations(cls)


@functools.cache
def _build_adapter(hint: Any) -> TypeAdapter[tuple[object]]:
    """The adapter validates a 1-tuple, because pydantic takes no config for a bare dataclass."""
    config = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return TypeAdapter(tuple[hint], config=config)
