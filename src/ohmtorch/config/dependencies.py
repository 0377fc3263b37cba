"""Rejects an assigned field that has no effect because another setting, its switch, disables it.

Each settings class declares its `field_dependencies`. An assignment to a disabled field is accepted
if any of these holds:

- The value is the class default, or is neutral (0, False, None, `NONE`, a limit that is off).
- A class default, a preset or a stored config supplied the value.
- The switch was assigned later than the field.
- The switch is a magnitude that the user set to 0, as in a parameter sweep.
- The assignment was copied to another part of the config, and has an effect there.
"""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ohmtorch.config.assignments import INHERITED
from ohmtorch.config.base import Settings, iterate_settings
from ohmtorch.errors import ConfigError

_NEUTRAL_MEMBER_NAMES = "NONE", "IDEAL", "COPY"


@dataclass(frozen=True)
class Dependency:
    """`fields` have an effect only if `is_met(settings)`. Paths are relative to those settings."""

    #: Glob patterns, separated by spaces.
    fields: str
    #: The paths that `is_met` reads, separated by spaces; empty if no setting enables `fields`.
    switches: str
    is_met: Callable[[Any], object]
    #: How to enable the fields, for the error message.
    remedy: str
    #: Glob patterns of fields that are exempt.
    excluded_fields: str = ""
    #: The switch replaces the field's value, so a neutral value is ignored too.
    replaces_value: bool = False
    #: The switches are magnitudes, and the fields only shape their effect.
    has_magnitude_switches: bool = False

    def covers_path(self, path: str) -> bool:
        return _matches_any(path, self.fields) and not _matches_any(path, self.excluded_fields)


def declare_dependencies(*dependencies: Dependency) -> tuple[Dependency, ...]:
    """The value of `field_dependencies`, typed so that subclasses may have other lengths."""
    return dependencies


def require_flag(
    fields: str,
    switch: str,
    expected: bool = True,
    *,
    excluded_fields: str = "",
    replaces_value: bool = False,
) -> Dependency:
    """`fields` have an effect only if the boolean at the path `switch` equals `expected`."""
    get_flag = operator.attrgetter(switch)
    return Dependency(
        fields=fields,
        switches=switch,
        is_met=lambda settings: get_flag(settings) == expected,
        remedy=f"set {switch} = {expected}",
        excluded_fields=excluded_fields,
        replaces_value=replaces_value,
    )


def require_magnitude(fields: str, switches: str) -> Dependency:
    """`fields` shape an effect whose magnitude is one of the numbers in `switches`."""
    names = switches.split()
    return Dependency(
        fields=fields,
        switches=switches,
        is_met=lambda settings: not all(is_neutral(settings, name) for name in names),
        remedy=f"set {' or '.join(names)}",
        has_magnitude_switches=True,
    )


def forbid_fields(fields: str, reason: str) -> Dependency:
    """No setting enables `fields`."""
    return Dependency(fields=fields, switches="", is_met=lambda settings: False, remedy=reason)


class _Assignment(NamedTuple):
    """The assigned field `name` of `owner`, which is at the path `prefix` in the config."""

    prefix: str
    name: str
    owner: Settings

    @property
    def path(self) -> str:
        return self.prefix + self.name

    @property
    def value(self) -> object:
        return getattr(self.owner, self.name)


def check_dependencies(config: Settings) -> None:
    """Raise `ConfigError` for an assigned field of `config` that has no effect."""
    settings_by_prefix = dict(iterate_settings(config))
    # Copies of one assignment share its sequence index and its field name.
    copies: dict[tuple[int, str], list[_Assignment]] = {}
    for prefix, owner in settings_by_prefix.items():
        for name, index in owner.get_assignment_log().items():
            if index != INHERITED:
                copies.setdefault((index, name), []).append(_Assignment(prefix, name, owner))
    for first, *others in copies.values():
        message = _describe_violation(first, settings_by_prefix)
        equal_copies = (other for other in others if other.value == first.value)
        if message and all(_describe_violation(copy, settings_by_prefix) for copy in equal_copies):
            raise ConfigError(f"{type(config).__name__}: {message}")


def _describe_violation(assignment: _Assignment, settings_by_prefix: dict[str, Settings]) -> str:
    """An error message, or an empty string if the assignment is accepted."""
    for prefix, settings in settings_by_prefix.items():
        if not assignment.prefix.startswith(prefix):
            continue
        path = assignment.path.removeprefix(prefix)
        cls: type = type(settings)
        for dependency in _find_dependencies(cls, path):
            if dependency.is_met(settings) or _is_value_exempt(assignment, dependency):
                continue
            if not _is_disabled_explicitly(settings, path, dependency):
                return _format_message(assignment, dependency, prefix, settings)
    return ""


@functools.cache
def _find_dependencies(cls: type, path: str) -> list[Dependency]:
    declared = (vars(base).get("field_dependencies", ()) for base in reversed(cls.__mro__))
    return [entry for entry in itertools.chain(*declared) if entry.covers_path(path)]


def _matches_any(path: str, patterns: str) -> bool:
    return any(fnmatchcase(path, pattern) for pattern in patterns.split())


def _is_value_exempt(assignment: _Assignment, dependency: Dependency) -> bool:
    if assignment.owner.has_default_value(assignment.name):
        return True
    return not dependency.replaces_value and is_neutral(assignment.owner, assignment.name)


def is_neutral(settings: Settings, name: str) -> bool:
    """Whether the value of the field `name` turns its feature off."""
    value = getattr(settings, name)
    if isinstance(value, enum.Enum):
        return value.name in _NEUTRAL_MEMBER_NAMES
    if name in settings.limit_fields:
        return not 0 < value < math.inf
    return value is None or (isinstance(value, int | float | list) and not value)


def _is_disabled_explicitly(settings: Settings, path: str, dependency: Dependency) -> bool:
    switches = dependency.switches.split()
    if dependency.has_magnitude_switches:
        return any(_is_customized(settings, switch) for switch in switches)
    return any(_is_assigned_later(settings, switch, path) for switch in switches)


def _is_customized(settings: Settings, path: str) -> bool:
    """Whether the field at `path` was assigned by the user or differs from its class default."""
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, settings)
    return owner.get_assignment_index(name) != INHERITED or not owner.has_default_value(name)


def _is_assigned_later(settings: Settings, switch: str, path: str) -> bool:
    """Whether `switch` was assigned after the field at `path`.

    Assigning an object counts as an assignment of its fields. If one constructor call received two
    objects, the one with the switch counts as the later one.
    """
    is_common = map(operator.eq, switch.split(".")[:-1], path.split(".")[:-1])
    common_depth = sum(itertools.takewhile(bool, is_common))
    switch_indices = _get_indices(settings, switch)[common_depth:]
    field_indices = _get_indices(settings, path)[common_depth:]
    if switch_indices[-1] == INHERITED:
        return False
    return max(switch_indices) > field_indices[-1] and max(switch_indices) >= max(field_indices)


def _get_indices(node: Any, path: str) -> list[int]:
    """The assignment index of each component of `path`."""
    indices = []
    for name in path.split("."):
        is_list = isinstance(node, list)
        indices.append(INHERITED if is_list else node.get_assignment_index(name))
        node = node[int(name)] if is_list else getattr(node, name)
    return indices


def _format_message(
    assignment: _Assignment, dependency: Dependency, prefix: str, settings: Settings
) -> str:
    switches = " and ".join(
        _format_field(prefix + switch, operator.attrgetter(switch)(settings))
        for switch in dependency.switches.split()
    )
    cause = f" while {switches}" if switches else ""
    field = _format_field(assignment.path, assignment.value)
    return f"{field} has no effect{cause}; {dependency.remedy}, or remove the assignment"


def _format_field(path: str, value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{path} = {value.name}"
    if isinstance(value, Settings):
        return f"{path} = {type(value).__name__}"
    return f"{path} = {value!r}"
