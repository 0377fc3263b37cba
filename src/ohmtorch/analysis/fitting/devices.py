"""Groups a sheet's rows by device, in the order in which they were measured."""

import contextlib
import datetime
import re

import numpy as np

from ohmtorch.analysis.fitting.arrays import BoolArray, FloatArray, IntArray
from ohmtorch.analysis.fitting.columns import Column
from ohmtorch.analysis.fitting.roles import Role
from ohmtorch.errors import MeasurementError

#: The roles of columns that can order the rows, by decreasing priority.
ORDER_ROLES = Role.TIME, Role.PULSE_NUMBER, Role.INDEX, Role.CYCLE
_CLOCK_TIME = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?")


def get_labels(column: Column) -> list[str]:
    """Return the case-folded label of each row. An empty cell repeats the label above it."""
    labels = []
    label = ""
    for _, text in column.cells:
        label = text.casefold() or label
        labels.append(label)
    return labels


def group_rows(identifiers: list[Column], row_count: int) -> dict[str, IntArray]:
    """Return the row indices of each combination of labels, keyed by the joined labels."""
    if not identifiers:
        return {"": np.arange(row_count)}
    groups: dict[tuple[str, ...], list[int]] = {}
    for index, labels in enumerate(zip(*map(get_labels, identifiers), strict=True)):
        groups.setdefault(labels, []).append(index)
    has_name_collision = len({" ".join(labels) for labels in groups}) < len(groups)
    if has_name_collision:
        return {repr(labels): np.array(indices) for labels, indices in groups.items()}
    return {" ".join(labels): np.array(indices) for labels, indices in groups.items()}


def is_counter(values: FloatArray) -> bool:
    """Return whether more than 80 % of the values are one more than their predecessor."""
    return len(values) > 1 and bool((np.diff(values) == 1).mean() > 0.8)


def read_order_keys(columns: list[Column]) -> dict[Column, FloatArray]:
    """Return the sort keys of the columns with `ORDER_ROLES`. Unparsable cells give NaN."""
    keys = {}
    for role in ORDER_ROLES:
        for column in columns:
            if column.role is role:
                keys[column] = _parse_order_key(column)
    return keys


def _parse_order_key(column: Column) -> FloatArray:
    """Parse numbers, ISO timestamps or clock times. The latter two are converted to seconds."""
    if column.is_numeric:
        with contextlib.suppress(MeasurementError):
            return column.values
    texts = [text for _, text in column.cells]
    with contextlib.suppress(ValueError):
        timestamps = [datetime.datetime.fromisoformat(text) for text in texts]
        epoch = timestamps[0]
        return np.array([(timestamp - epoch).total_seconds() for timestamp in timestamps])
    matches = [_CLOCK_TIME.search(text) for text in texts]
    if not all(matches):
        return np.array([float(text) if text.isdecimal() else np.nan for text in texts])
    parts = np.array([[float(part) for part in match.groups("0")] for match in matches if match])
    is_twelve_hour = re.search(r"[ap]m\b", texts[0], re.IGNORECASE)
    return np.unwrap(parts @ [3600, 60, 1], period=43200 if is_twelve_hour else 86400)


def sort_rows(
    indices: IntArray, keys: dict[Column, FloatArray], signs: IntArray, responses: FloatArray
) -> IntArray:
    """Return one device's row indices in the order of measurement.

    A key may restart where the direction or the cycle changes. A key that is out of order in any
    other way sorts the rows, if it is unique and the responses then follow the pulses.

    Args:
        indices: The indices of the device's rows in the sheet.
        keys: The result of `read_order_keys`.
        signs: The direction of each row's pulses.
        responses: Each row's value in one response column.
    """
    device_keys = {column: values[indices] for column, values in keys.items()}
    cycles = [values for column, values in device_keys.items() if column.role is Role.CYCLE]
    may_restart = _find_run_starts(signs[indices])
    for values in cycles:
        may_restart[1:] |= np.diff(values) > 0
    are_cycles_sorted = not any((np.diff(values) < 0).any() for values in cycles)
    for column, values in device_keys.items():
        has_key = ~np.isnan(values)
        steps = np.diff(values[has_key])
        is_unique = bool(has_key.all()) and len(np.unique(values)) == len(values)
        if (steps >= 0).all():
            if is_unique:
                return indices
            continue
        descents = np.flatnonzero(has_key)[1:][steps < 0]
        can_restart = are_cycles_sorted and may_restart[descents].all()
        if can_restart and not (is_unique and _is_one_sequence(values, descents)):
            continue
        order = _find_order(values, is_unique, cycles)
        if order is None or not _preserves_agreement(responses[indices], signs[indices], order):
            line = column.cells[indices[descents[0]]].line
            raise MeasurementError(
                f"line {line}: the values under {column.name!r} are out of order; sort the rows as "
                "they were measured, or add a column 'device' if they are from several devices"
            )
        return indices[order]
    return indices


def _find_run_starts(signs: IntArray) -> BoolArray:
    """Return a mask of the rows that change the direction or have no pulse."""
    return np.concatenate([[True], np.diff(signs) != 0]) | (signs == 0)


def _is_one_sequence(values: FloatArray, descents: IntArray) -> bool:
    """Return whether unique values continue across runs, unlike a timer that restarts near 0."""
    starts = np.concatenate([[0], descents])
    second_values = values[np.minimum(starts + 1, len(values) - 1)]
    return bool((values == values.round()).all() or values[starts].max() > second_values.min())


def _find_order(values: FloatArray, is_unique: bool, cycles: list[FloatArray]) -> IntArray | None:
    """Return the permutation that sorts by `values` or by (cycle, value), or None if ambiguous."""
    if is_unique:
        return np.argsort(values)
    if cycles and values is not cycles[0]:
        pairs = np.column_stack([cycles[0], values])
        if not np.isnan(pairs).any() and len(np.unique(pairs, axis=0)) == len(values):
            return np.lexsort((values, cycles[0]))
    return None


def compute_agreement(values: FloatArray, signs: IntArray) -> float:
    """Return 1 if all changes follow the pulses or all oppose them, and about 0 if unrelated."""
    is_read = ~np.isnan(values)
    products = np.sign(np.diff(values[is_read])) * signs[is_read][1:]
    return abs(float(products.mean())) if len(products) else 0.0


def _preserves_agreement(responses: FloatArray, signs: IntArray, order: IntArray) -> bool:
    """Return False if `order` lowers the agreement, as sorting by an unrelated column would."""
    sampling_error = 2 / len(order) ** 0.5
    agreement = compute_agreement(responses[order], signs[order])
    return agreement >= compute_agreement(responses, signs) - sampling_error


def check_breaks(
    break_lines: list[int], lines: IntArray, signs: IntArray, keys: dict[Column, FloatArray]
) -> None:
    """Raise if repeated headers or comments may separate devices in a sheet with no labels."""
    starts = np.unique(np.searchsorted(lines, break_lines))
    starts = starts[(starts > 0) & (starts < len(lines))]
    if not len(starts):
        return
    if any((np.diff(values) > 0).all() for values in keys.values()):
        return
    is_inside_run = (signs[starts] == signs[starts - 1]) & (signs[starts] == -signs[0])
    has_both_directions = [part.min() < 0 < part.max() for part in np.split(signs, starts)]
    if all(has_both_directions) and not is_inside_run.any():
        line = next(line for line in break_lines if line > lines[0])
        raise MeasurementError(
            f"line {line} starts a new table, which may be of another device; "
            "add a column 'device', or delete the line"
        )
