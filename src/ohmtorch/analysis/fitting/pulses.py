"""Computes each row's signed pulse count from the columns that describe the pulses."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray, IntArray
from ohmtorch.analysis.fitting.columns import Column
from ohmtorch.analysis.fitting.devices import is_counter
from ohmtorch.analysis.fitting.quantities import Cell, is_number
from ohmtorch.analysis.fitting.roles import Role, get_words, parse_direction
from ohmtorch.errors import MeasurementError

_MAX_COUNT = 2**40
#: The largest ratio between amplitudes, or other settings, of pulses that count as equal.
_MAX_SETTING_RATIO = 1.05


class Pulses(NamedTuple):
    """The pulses of all rows of a sheet."""

    #: The number of pulses before each read: positive for up, negative for down.
    counts: IntArray
    #: Whether the signs are those of voltages, either of which may raise the conductance.
    is_polarity: bool


def parse_pulse_cells(column: Column) -> FloatArray:
    """Parse numbers, and direction words as 1, -1 or 0. An empty first cell means no pulse."""
    cells = []
    for line, text in column.cells:
        sign = parse_direction(text)
        if sign is None and text and not is_number(text) and not text.startswith("="):
            raise MeasurementError(f"line {line}: {text!r} under {column.name!r} is no direction")
        cells.append(Cell(line, text if sign is None else str(sign)))
    values = dataclasses.replace(column, cells=cells).values.copy()
    values[0] = np.nan_to_num(values[0])
    return values


def read_pulses(columns: list[Column]) -> Pulses | None:
    """Return direction × count for each row, or None if no column has directions."""
    sources = {
        column: parse_pulse_cells(column)
        for role in (Role.PULSES, Role.AMPLITUDE)
        for column in columns
        if column.role is role
    }
    if not sources:
        return None
    signed_columns = [
        column for column, values in sources.items() if (values < 0).any() and (values > 0).any()
    ]
    signed_columns.sort(key=lambda column: "dir" not in get_words(column.name))
    primary = next(iter(signed_columns or sources))
    signs = np.sign(sources[primary])
    _check_integers(primary, signs)
    sizes = np.ones(len(signs))
    size_column = None
    for column, values in sources.items():
        if column in signed_columns[1:]:
            _check_agreement(primary, signs, column, values)
        if column.role is Role.AMPLITUDE:
            continue
        values = np.where(signs == 0, 0, values)
        _check_integers(column, values)
        if (np.abs(values) > 1).any():
            _check_not_cumulative(column, values)
            if size_column and (np.abs(values) != sizes).any():
                raise MeasurementError(
                    f"{size_column.name!r} and {column.name!r} give different numbers of pulses; "
                    "delete one of the columns"
                )
            sizes = np.abs(values)
            size_column = column
        elif values[signs > 0].any() and values[signs < 0].any():  # not a flag for one direction
            signs = signs * np.abs(values)
    counts = (signs * sizes).clip(-_MAX_COUNT, _MAX_COUNT).astype(np.int64)
    for column, values in sources.items():
        if column.role is Role.AMPLITUDE:
            check_equal_pulses(column, values, counts)
    return Pulses(counts, is_polarity=primary.role is Role.AMPLITUDE)


def _check_integers(column: Column, values: FloatArray) -> None:
    if (is_invalid := values != values.round()).any():
        line, text = column.cells[is_invalid.argmax()]
        raise MeasurementError(f"line {line}: {text!r} under {column.name!r} is no count of pulses")


def _check_agreement(
    primary: Column, signs: FloatArray, column: Column, values: FloatArray
) -> None:
    """Raise if two direction columns disagree. A polarity may be opposite in every row."""
    products = np.nan_to_num(signs * np.sign(values))
    may_be_opposite = get_words(primary.name) != get_words(column.name)
    if products.min() < 0 and (products.max() > 0 or not may_be_opposite):
        index = max(products.argmin(), products.argmax())
        raise MeasurementError(
            f"line {column.cells[index].line}: {primary.name!r} and {column.name!r} give different "
            "directions; keep one column of pulses for each sheet"
        )


def _check_not_cumulative(column: Column, values: FloatArray) -> None:
    """Raise if the counts change by a constant amount from row to row, as running totals do."""
    steps = np.abs(np.diff(values))
    if len(steps) >= 5 and np.median(steps) > 0 and (steps == np.median(steps)).mean() > 0.7:
        is_alternating = (values[2:] == values[:-2]).mean() > 0.7
        if not is_alternating:
            raise MeasurementError(
                f"the values under {column.name!r} may be running totals; give each row's "
                "number of pulses, or name the column 'pulse number' and add a column 'direction'"
            )


def check_equal_pulses(column: Column, values: FloatArray, counts: IntArray) -> None:
    """Raise if a setting differs between pulses of one direction."""
    for is_selected in counts > 0, counts < 0:
        sizes = np.abs(values[is_selected & ~np.isnan(values)])
        if len(sizes) and sizes.max() > _MAX_SETTING_RATIO * sizes.min():
            quantity = "amplitude" if column.role is Role.AMPLITUDE else "setting"
            raise MeasurementError(
                f"the {quantity} under {column.name!r} varies, and the laws are for equal pulses"
            )


def has_running_totals(column: Column, has_other_directions: bool) -> bool:
    """Return whether a column such as "pulse" holds running totals, not directions or counts."""
    if not column.is_numeric or any(parse_direction(text) is not None for _, text in column.cells):
        return False
    values = column.values
    if (values < 0).any():
        return False
    if is_counter(values):
        return True
    is_singular = get_words(column.name) == "pulse"
    distinct = np.unique(values)
    if has_other_directions and len(distinct) == len(values) > 2 and is_counter(distinct):
        return True
    return has_other_directions and is_singular and len(distinct) > 2 and _is_regular(values)


def _is_regular(values: FloatArray) -> bool:
    """Return whether the values mostly increase, or are evenly spaced when sorted."""
    steps = np.diff(np.unique(values))
    return bool((np.diff(values) > 0).mean() > 0.8 or (len(steps) > 5 and np.ptp(steps) == 0))


def apply_pulse_numbers(column: Column, indices: IntArray, counts: IntArray) -> IntArray:
    """Return one device's `counts` (-1, 0 or 1) times the increments of its running total."""
    totals = column.values[indices]
    steps = np.diff(totals)
    is_reread = (steps == 0) & (counts[1:] == counts[:-1])
    if not (steps > 1).any():
        return counts * np.concatenate([[True], ~is_reread])
    if (steps != steps.round()).any():
        raise MeasurementError(f"the values under {column.name!r} should all be integers")
    stride = steps[steps > 0].min()
    is_ambiguous = (steps > stride) & (counts[1:] * counts[:-1] < 0)
    if is_ambiguous.any():
        line = column.cells[indices[1 + is_ambiguous.argmax()]].line
        raise MeasurementError(
            f"line {line}: {column.name!r} skips pulses where the direction changes; "
            "add their rows, with empty cells for the reads"
        )
    is_zero_based = totals[1:].min() == 0 and stride == 1
    restart_sizes = totals[1:] + is_zero_based
    sizes = np.concatenate([[stride], np.where(steps > 0, steps, restart_sizes * ~is_reread)])
    return counts * sizes.clip(max=_MAX_COUNT).astype(np.int64)
