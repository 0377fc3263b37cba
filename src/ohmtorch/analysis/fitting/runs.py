"""Converts a sheet with the columns "up" and "down" to one with a row for each read.

A run is a sequence of pulses in one direction.
"""

import numpy as np

from ohmtorch.analysis.fitting.columns import Column
from ohmtorch.analysis.fitting.devices import group_rows
from ohmtorch.analysis.fitting.quantities import Cell, is_missing
from ohmtorch.analysis.fitting.roles import NAMED_RESPONSE_ROLES, Role
from ohmtorch.errors import MeasurementError


def stack_runs(columns: list[Column], break_lines: list[int]) -> list[Column]:
    """Return columns in which each device and cycle has its up run, followed by its down run."""
    runs = [column for column in columns if column.role in (Role.UP, Role.DOWN)]
    others = [column for column in columns if column not in runs]
    responses = [column for column in others if column.role in NAMED_RESPONSE_ROLES]
    if len(runs) > 2 or responses:
        names = [column.name for column in runs + responses]
        raise MeasurementError(f"of {names}, a sheet may have one column 'up' and one 'down'")
    up = next(column for column in runs if column.role is Role.UP)
    down = next(column for column in runs if column.role is Role.DOWN)
    if up.unit != down.unit:
        raise MeasurementError(f"{up.name!r} and {down.name!r} should have the same unit")
    groups = [column for column in others if column.role in (Role.DEVICE, Role.CYCLE)]
    if break_lines and not groups:
        raise MeasurementError(
            f"line {break_lines[0]} starts a new table; add a column 'device' or 'cycle', "
            "or delete the line"
        )
    groups = [_fill_labels(column) for column in groups]
    others = groups + [column for column in others if column.role not in (Role.DEVICE, Role.CYCLE)]
    for column in others:
        if column.role is Role.CYCLE and len({text for _, text in column.cells}) == len(up.cells):
            groups.remove(column)  # it is only a row index
    reads: list[tuple[int, Column]] = []
    for indices in group_rows(groups, len(up.cells)).values():
        reads += _order_reads(indices.tolist(), up, down)
    values = [column.cells[index] for index, column in reads]
    directions = [
        Cell(column.cells[index].line, "up" if column is up else "down") for index, column in reads
    ]
    return [
        Column("direction", Role.PULSES, directions),
        Column(up.name, Role.WEIGHT, values, up.merged_line or down.merged_line),
        *(column.select_rows([index for index, _ in reads]) for column in others),
    ]


def _fill_labels(column: Column) -> Column:
    """Copy each label into the empty cells below it, so that the rows can be reordered."""
    cells = []
    label = ""
    for line, text in column.cells:
        label = text or label
        cells.append(Cell(line, label))
    return Column(column.name, column.role, cells)


def _order_reads(indices: list[int], up: Column, down: Column) -> list[tuple[int, Column]]:
    """Return the row index and the column of each read of one device and cycle."""
    is_filled = {
        column: np.array([not is_missing(column.cells[index].text) for index in indices])
        for column in (up, down)
    }
    if (is_filled[up] ^ is_filled[down]).all():  # each row has exactly one read
        pairs = zip(indices, is_filled[up], strict=True)
        return [(index, up if is_up else down) for index, is_up in pairs]
    reads = []
    for column in up, down:
        length = 1 + np.flatnonzero(is_filled[column]).max(initial=-1)
        reads += [(index, column) for index in indices[:length]]
    return reads
