"""Reads measured pulse responses from a file. docs/fitting.md describes the layouts."""

import csv
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray, IntArray
from ohmtorch.analysis.fitting.columns import Column, ColumnSet, is_data_row, split_columns
from ohmtorch.analysis.fitting.contents import check_unused_column, refine_roles
from ohmtorch.analysis.fitting.devices import check_breaks, group_rows, read_order_keys, sort_rows
from ohmtorch.analysis.fitting.pulses import apply_pulse_numbers, read_pulses
from ohmtorch.analysis.fitting.responses import (
    Response,
    compute_unit_factors,
    correct_sign,
    read_response,
    select_responses,
)
from ohmtorch.analysis.fitting.roles import Role
from ohmtorch.analysis.fitting.runs import stack_runs
from ohmtorch.analysis.fitting.sheets import read_sheets
from ohmtorch.errors import MeasurementError


class PulseTrace(NamedTuple):
    """The measured response of one device to a sequence of programming pulses.

    Attributes:
        name: The name of the device, for reports and plots.
        pulses: The number of pulses that were applied before each read: positive for up, negative
            for down, and 0 for none. `fit_device` also accepts a list.
        values: The result of each read, in any unit that is proportional to the conductance. NaN
            marks a missing read. It has the same length as `pulses`.

    Example:
        >>> trace = ohmtorch.PulseTrace("a", pulses=[0, 1, 1, -2], values=[20.0, 24.0, 27.0, 21.0])
        >>> trace.pulses[-1], trace.values[-1]
        (-2, 21.0)
    """

    name: str
    pulses: IntArray
    values: FloatArray


def read_traces(path: str | Path) -> list[PulseTrace]:
    """Read measured pulse responses from a CSV file, or from all sheets of an xlsx workbook.

    The simplest layout has the header `pulse,conductance`, and in each row +1 or -1 and the value
    that was read after that pulse. docs/fitting.md lists the other layouts and column names.

    Args:
        path: The file. It is read as a workbook if its suffix is .xlsx or .xlsm, and as UTF-8
            text otherwise.

    Returns:
        One `PulseTrace` for each device, with NumPy arrays. The values are in the unit of the
        first column that states one. Resistances are inverted.

    Raises:
        MeasurementError: If the contents are invalid or ambiguous, or exceed 50 MB or a million
            rows. The message names the column or the line.
        OSError: If the file cannot be opened.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "pulses.csv")
        ...     with path.open("w") as file:
        ...         print("pulse,conductance", "1,2.5", "1,4.0", "-1,3.0", sep="\\n", file=file)
        ...     (trace,) = ohmtorch.read_traces(path)
        >>> trace.pulses.tolist(), trace.values.tolist()
        ([1, 1, -1], [2.5, 4.0, 3.0])
    """
    traces: list[PulseTrace] = []
    responses: list[Response] = []
    location = str(path)
    try:
        sheets = read_sheets(Path(path))
        sheets = {
            title: sheet for title, sheet in sheets.items() if any(map(is_data_row, sheet.rows))
        }
        if not sheets:
            raise MeasurementError("there are no rows with a pulse and a number")
        for title, sheet in sheets.items():
            prefix = f"{title}: " if len(sheets) > 1 else ""
            location = f"{path}, sheet {title}" if prefix else location
            for trace, response in _build_traces(split_columns(sheet)):
                traces.append(trace._replace(name=prefix + trace.name))
                responses.append(response)
        location = str(path)
        factors = compute_unit_factors(responses)
    except (MeasurementError, csv.Error) as error:
        raise MeasurementError(f"{location}: {error}") from None
    pairs = zip(traces, factors, strict=True)
    return [trace._replace(values=trace.values * factor) for trace, factor in pairs]


def _build_traces(column_set: ColumnSet) -> list[tuple[PulseTrace, Response]]:
    """Return the trace of each device in one sheet, with the response that it came from."""
    columns, break_lines = column_set
    refine_roles(columns)
    has_runs = any(column.role is Role.UP for column in columns)
    if has_runs:
        columns = stack_runs(columns, break_lines)
        break_lines = []
    pulses = read_pulses(columns)
    response_columns = select_responses(columns)
    if pulses is None or not response_columns:
        missing_quantity = "pulse directions" if pulses is None else "conductances"
        raise MeasurementError(
            f"no column of {missing_quantity} among {[column.name for column in columns]}; "
            "use the header 'pulse,conductance' with +1 or -1 in each row, or 'up,down'"
        )
    identifiers = [column for column in columns if column.role is Role.DEVICE]
    rows_by_device = group_rows(identifiers, len(pulses.counts))
    used_columns = set(response_columns)
    for column in columns:
        if column not in used_columns:
            check_unused_column(column, rows_by_device, pulses.counts)
    responses = [read_response(column, columns, pulses.counts) for column in response_columns]
    order_keys = read_order_keys(columns)
    signs = np.sign(pulses.counts)
    if len(rows_by_device) == 1:
        lines = np.array([cell.line for cell in columns[0].cells])
        check_breaks(break_lines, lines, signs, order_keys)
    total_column = _find_pulse_numbers(columns, pulses.counts)
    device_counts = {}
    for label, indices in rows_by_device.items():
        indices = sort_rows(indices, order_keys, signs, responses[0].values)
        rows_by_device[label] = indices
        counts = pulses.counts[indices]
        if total_column:
            counts = apply_pulse_numbers(total_column, indices, counts)
        device_counts[label] = counts
    results = []
    for response, label in itertools.product(responses, rows_by_device):
        if len(responses) == 1:
            name = label or ("device" if has_runs else response.name)
        else:
            name = f"{label} {response.name}".strip()
        values = correct_sign(response, response.values[rows_by_device[label]], pulses.is_polarity)
        results.append((PulseTrace(name, device_counts[label], values), response))
    if pulses.is_polarity and compute_signed_change([trace for trace, _ in results]) < 0:
        # Negative voltages raise the conductance of these devices.
        return [(trace._replace(pulses=-trace.pulses), response) for trace, response in results]
    return results


def _find_pulse_numbers(columns: list[Column], counts: IntArray) -> Column | None:
    """Return the column of running totals, unless rows have counts or it is only a row index."""
    if np.abs(counts).max() > 1:
        return None
    for column in columns:
        if column.role is Role.PULSE_NUMBER and column.is_numeric:
            return None if (np.diff(np.sort(column.values)) == 1).all() else column
    return None


def compute_signed_change(traces: list[PulseTrace]) -> float:
    """Return the sum of sign(pulses) × change. It is positive if the values follow the pulses."""
    changes = []
    for trace in traces:
        is_read = ~np.isnan(trace.values)
        signs = np.sign(trace.pulses[is_read][1:])
        changes.append(float(signs @ np.diff(trace.values[is_read])))
    return sum(changes)
