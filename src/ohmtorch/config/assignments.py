"""Assignment logs: which fields of a settings object were assigned, and in which order.

A log maps a field name to a sequence index. A later assignment has a larger index, and the
arguments of one constructor call share an index.
"""

import itertools
from collections.abc import Mapping, Sequence

#: The index of a value that a class default, a preset or a copy of all fields supplied.
INHERITED = 0

_last_index = INHERITED


def allocate_index() -> int:
    """Return an index above all earlier ones."""
    global _last_index
    _last_index += 1
    return _last_index


def advance_index_past(log: Mapping[str, int]) -> None:
    """Order later assignments after those of `log`, which another process may have written."""
    global _last_index
    _last_index = max([_last_index, *log.values()])


def inherit_log(log: Mapping[str, int]) -> dict[str, int]:
    """Return the log of an object that serves as a class default."""
    return dict.fromkeys(log, INHERITED)


def log_arguments(
    field_names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, int]:
    """Return the log of one constructor call.

    `dataclasses.replace` passes every field by keyword: first the changed ones, and then the
    copied ones in declaration order. The copied ones are `INHERITED`.
    """
    log = dict.fromkeys([*field_names[: len(args)], *kwargs], allocate_index())
    if kwargs and kwargs.keys() == set(field_names):
        names = list(kwargs)
        log[names[-1]] = INHERITED
        for later, earlier in itertools.pairwise(reversed(names)):
            if field_names.index(earlier) > field_names.index(later):
                break
            log[earlier] = INHERITED
    return log
