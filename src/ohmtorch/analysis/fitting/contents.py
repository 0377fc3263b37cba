"""Infers a column's role from its cells, and checks that unused columns are safe to ignore."""

import re

import numpy as np
from numpy.typing import NDArray

from ohmtorch.analysis.fitting.arrays import FloatArray, IntArray
from ohmtorch.analysis.fitting.columns import Column
from ohmtorch.analysis.fitting.devices import compute_agreement, is_counter
from ohmtorch.analysis.fitting.pulses import check_equal_pulses, has_running_totals
from ohmtorch.analysis.fitting.quantities import is_missing, is_number
from ohmtorch.analysis.fitting.roles import NAMED_RESPONSE_ROLES, Role, get_words, parse_direction
from ohmtorch.errors import MeasurementError

#: In kelvins. A logged temperature fluctuates by less, and one that is stepped changes by more.
_MAX_TEMPERATURE_RANGE = 5.0


def refine_roles(columns: list[Column]) -> None:
    """Correct the roles of the columns whose names have several meanings."""
    for column in columns:
        if column.role is Role.UNKNOWN and _has_direction_words(column):
            column.role = Role.PULSES
    words = {get_words(column.name) for column in columns}
    roles = [column.role for column in columns]
    has_runs = Role.UP in roles and Role.DOWN in roles
    has_directions = has_runs or roles.count(Role.PULSES) + roles.count(Role.AMPLITUDE) > 1
    has_named_response = has_runs or bool(set(roles) & set(NAMED_RESPONSE_ROLES))
    for column in columns:
        name = get_words(column.name)
        is_row = name.startswith("row") and any(word.startswith("col") for word in words - {name})
        is_coordinate = name in ("x", "y") and words >= {"x", "y"} and has_named_response
        if is_row or is_coordinate:
            column.role = Role.DEVICE
        elif column.role in (Role.UP, Role.DOWN) and not has_runs:
            column.role = Role.UNKNOWN
        elif column.role is Role.PULSES:
            column.role = _refine_pulse_role(column, has_directions)
        elif column.role is Role.PULSE_NUMBER:
            is_count = len({text for _, text in column.cells}) <= 2 and len(column.cells) > 4
            if is_count:
                column.role = Role.PULSES
        elif column.is_numeric:
            column.role = _refine_numeric_role(column, name, has_named_response)


def _has_direction_words(column: Column) -> bool:
    texts = {text for _, text in column.cells if text}
    return len(texts) < 20 and {parse_direction(text) for text in texts} - {0} == {1, -1}


def _refine_pulse_role(column: Column, has_directions: bool) -> Role:
    """Return the role of a column whose name suggests pulse directions or counts."""
    if has_running_totals(column, has_directions):
        return Role.PULSE_NUMBER
    texts = {text for _, text in column.cells}
    has_pulses = any(is_number(text) or parse_direction(text) is not None for text in texts)
    return Role.UNKNOWN if has_directions and not has_pulses else Role.PULSES


def _refine_numeric_role(column: Column, name: str, has_named_response: bool) -> Role:
    """Return the role of a numeric column with no name or an ambiguous one, such as "t" or "n"."""
    is_unnamed = column.role is Role.INDEX and re.fullmatch(r"column \d+", column.name)
    if not (is_unnamed or name in ("sample", "id", "i", "n", "num", "number", "t", "row")):
        return column.role
    try:
        values = column.values
    except MeasurementError:
        return column.role
    is_integer = (values == values.round()).all()
    is_unique = len(np.unique(values)) == len(values) > 2
    if name in ("sample", "id"):
        return Role.INDEX if is_integer and is_unique else column.role
    if name == "i":
        return Role.INDEX if is_counter(values) else column.role
    if name == "t":
        if column.role is not Role.TIME:
            return column.role
        is_time = column.unit or column.name[0] == "t" or (np.diff(values) >= 0).mean() > 0.9
        return Role.TIME if is_time else Role.TEMPERATURE
    if is_integer and (is_unique or is_counter(values) or (np.diff(values) > 0).mean() > 0.8):
        return Role.PULSE_NUMBER if name == "n" and has_named_response else Role.INDEX
    if name == "row":
        return Role.DEVICE
    is_count = name in ("n", "num", "number") and is_integer and has_named_response
    return Role.PULSES if is_count else Role.UNKNOWN


def check_unused_column(
    column: Column, rows_by_device: dict[str, IntArray], counts: IntArray
) -> None:
    """Raise if a column that the traces do not use changes their meaning."""
    if column.role is Role.PULSE_SETTING and column.is_numeric:
        check_equal_pulses(column, column.values, counts)
    elif column.role is Role.TEMPERATURE and column.is_numeric:
        if np.nanmax(column.values) - np.nanmin(column.values) > _MAX_TEMPERATURE_RANGE:
            raise MeasurementError(
                f"{column.name!r} varies by more than {_MAX_TEMPERATURE_RANGE:g} K, and the laws "
                "are for one temperature; fit each temperature separately"
            )
    elif column.role in (Role.UNKNOWN, Role.PULSE_SETTING, Role.TEMPERATURE):
        texts = np.array([text.casefold() for _, text in column.cells], dtype=object)
        numbers = _parse_leniently(column)
        for indices in rows_by_device.values():
            signs = np.sign(counts[indices])
            if _divides_rows(texts[indices], signs) or _follows_pulses(numbers[indices], signs):
                raise MeasurementError(
                    f"{column.name!r} is not a recognised column name, and its values look like "
                    "a label, a setting or a response; rename it, for example to 'device' or "
                    "'note', or delete it"
                )


def _parse_leniently(column: Column) -> FloatArray:
    """Return the column's values, or all NaN if it cannot be parsed."""
    try:
        return column.values
    except MeasurementError:
        return np.full(len(column.cells), np.nan)


def _divides_rows(texts: NDArray[np.object_], signs: IntArray) -> bool:
    """Return whether `texts` split the rows of one direction into a few groups, as labels do."""
    filled = [(text, sign) for text, sign in zip(texts, signs, strict=True) if not is_missing(text)]
    pairs = {(text, sign) for text, sign in filled if sign}
    if 2 * len(filled) < len(texts) or len(pairs) == len({sign for _, sign in pairs}):
        return False
    return 5 * len({text for text, _ in pairs}) <= len(filled)


def _follows_pulses(values: FloatArray, signs: IntArray) -> bool:
    """Return whether the values rise in one direction and fall in the other, as a device's do."""
    read_count = int(np.count_nonzero(~np.isnan(values)))
    return read_count >= 10 and compute_agreement(values, signs) > max(0.5, 4 / read_count**0.5)
