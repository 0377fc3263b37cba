"""Splits a sheet into its header and its named columns."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray
from ohmtorch.analysis.fitting.quantities import (
    Cell,
    Unit,
    is_missing,
    is_number,
    parse_numbers,
    parse_unit,
)
from ohmtorch.analysis.fitting.roles import (
    IDENTIFIERS,
    RESPONSE_ROLES,
    Role,
    find_role,
    find_unit,
    parse_direction,
)
from ohmtorch.analysis.fitting.sheets import UNCALCULATED, Row, Sheet
from ohmtorch.errors import MeasurementError

#: A spreadsheet's error values, such as #N/A, start no comment.
_COMMENT = re.compile(r"(#(?!N/A$|[A-Z/0]+[!?]$)|%|//)+\s*")
_SUMMARY = re.compile(r"(totals?|sum|mean|average|avg|median|std|stdev|min|max)\W*", re.IGNORECASE)
_DEVICE_HEADING = re.compile(rf"\W*({IDENTIFIERS})\b\W*\w+\W*", re.IGNORECASE)


@dataclasses.dataclass(eq=False)
class Column:
    """One column of a sheet. Columns are compared and hashed by identity."""

    name: str
    role: Role
    cells: list[Cell]
    #: The first line whose cell is merged with the one above it, or 0.
    merged_line: int = 0

    @functools.cached_property
    def _quantities(self) -> tuple[FloatArray, Unit | None]:
        for line, text in self.cells:
            if text == UNCALCULATED:
                raise MeasurementError(
                    f"line {line}: the formula under {self.name!r} has no stored result; "
                    "open the workbook in a spreadsheet program and save it"
                )
        values, unit = parse_numbers(self.name, self.cells)
        return np.array(values), unit or find_unit(self.name)

    @property
    def values(self) -> FloatArray:
        """The number in each cell, or NaN if it is empty. Other text raises an error."""
        return self._quantities[0]

    @property
    def unit(self) -> Unit | None:
        """The unit in the cells, or else the unit in the column's name."""
        return self._quantities[1]

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether most cells that are not empty hold numbers."""
        texts = [text for _, text in self.cells if not is_missing(text)]
        return 2 * sum(text == UNCALCULATED or is_number(text) for text in texts) > len(texts)

    def select_rows(self, indices: Sequence[int]) -> Self:
        return dataclasses.replace(self, cells=[self.cells[index] for index in indices])


class ColumnSet(NamedTuple):
    columns: list[Column]
    #: Lines inside the data that repeat the header, or name a device in a comment.
    break_lines: list[int]


def is_data_row(row: Row) -> bool:
    """Return whether the row has at least two numbers, or a number and a direction word."""
    texts = [text for text in row.cells if text]
    words = [text for text in texts if text != UNCALCULATED and not is_number(text)]
    number_count = len(texts) - len(words)
    if number_count == 1:
        return any(parse_direction(word) is not None for word in words)
    return number_count > 1


def split_columns(sheet: Sheet) -> ColumnSet:
    """Return the columns that are not empty, with the roles that their names indicate."""
    rows = sheet.rows
    header_index, body_index = _find_header(rows)
    header = [] if header_index is None else _clean_header(rows[header_index].cells, sheet)
    body = []
    break_lines = []
    for row in rows[body_index:]:
        if header_index is not None and row.cells == rows[header_index].cells:
            break_lines.append(row.line)
        elif not _repeats_units(row, rows[header_index or 0 : body_index]):
            body.append(row)
    body, heading_lines = _remove_comments(body, header)
    while body and _SUMMARY.fullmatch(next(filter(None, body[-1].cells), "")):
        body.pop()
    if not body:
        raise MeasurementError("all rows with a pulse and a number are comments or totals")
    if header_index is not None:
        header = _add_units(header, rows[header_index + 1 : body_index])
        header = _qualify_duplicates(header, rows[header_index - 1].cells if header_index else [])
        if _has_pulse_heading(rows[header_index]):
            _check_row_lengths(header, body, sheet.is_space_separated)
    if hidden_line := next((row.line for row in body if row.is_hidden), None):
        raise MeasurementError(
            f"line {hidden_line} is a hidden row; unhide it if it is a measurement, or delete it"
        )
    return ColumnSet(_build_columns(header, body), sorted(break_lines + heading_lines))


def _find_header(rows: list[Row]) -> tuple[int | None, int]:
    """Return the index of the header (None if there is none) and of the first data row.

    The header is the last row above the data that names a pulse, or else the nearest one.
    """
    first_named = next((index for index, row in enumerate(rows) if _has_pulse_heading(row)), -1)
    data_indices = (
        index for index in range(first_named + 1, len(rows)) if is_data_row(rows[index])
    )
    if (body_index := next(data_indices, None)) is None:
        raise MeasurementError(
            f"there is no data below the header in line {rows[first_named].line}"
        )
    if first_named < 0:
        header_index = body_index - 1
    else:
        later_headers = (
            index
            for index in range(first_named, body_index)
            if _has_pulse_heading(rows[index]) and not _holds_units(rows[index])
        )
        header_index = max(later_headers, default=first_named)
    data_width = sum(map(bool, rows[body_index].cells))
    while body_index - 1 > header_index and any(map(is_number, rows[body_index - 1].cells)):
        body_index -= 1  # a first read has no pulse
    if first_named < 0:
        header_width = sum(map(bool, rows[header_index].cells)) if body_index else 0
        if header_width < max(2, data_width - 1):  # a title
            return None, body_index
    return header_index, body_index


def _has_pulse_heading(row: Row) -> bool:
    """Return whether the row looks like a header with a column of pulses."""
    texts = [text for text in row.cells if text]
    words = [text for text in texts if not is_number(text)]
    if len(texts) < 2 or not words:
        return False
    roles = {find_role(_strip_comment_mark(word)) for word in words}
    if roles >= {Role.UP, Role.DOWN}:
        return True
    if len(texts) == 2 and len(words) == 1:  # metadata, such as "Voltage,1.5"
        return False
    has_direction = any(parse_direction(word) is not None for word in words if len(word) > 1)
    return bool(roles & {Role.PULSES, Role.AMPLITUDE}) and not has_direction


def _holds_units(row: Row) -> bool:
    return all(is_missing(text) or parse_unit(text.strip("()[]")) for text in row.cells)


def _strip_comment_mark(text: str) -> str:
    match = _COMMENT.match(text)
    if match and match.end() < len(text):
        return text[match.end() :]
    return text


def _clean_header(cells: list[str], sheet: Sheet) -> list[str]:
    """Return the column names without the comment mark that `numpy.savetxt` puts before them."""
    if not sheet.is_space_separated:
        return [_strip_comment_mark(cells[0]), *cells[1:]]
    names: list[str] = []
    for text in " ".join(cells).lstrip("#%/ ").split(" "):
        if names and text.startswith(("(", "[")):
            names[-1] += f" {text}"
        else:
            names.append(text)
    return names if len(names) <= len(cells) else cells


def _repeats_units(row: Row, header_rows: list[Row]) -> bool:
    """Return whether `row` repeats one of the two rows below the header, such as its units."""
    return any(row.cells == header_row.cells for header_row in header_rows[1:3])


def _add_units(header: list[str], unit_rows: list[Row]) -> list[str]:
    """Extend the names with the units or missing names in the rows between header and data."""
    header = list(header)
    for row in unit_rows:
        if _COMMENT.match(row.cells[0]) and len(row.cells) == 1:
            continue
        header += [""] * (len(row.cells) - len(header))
        for index, text in enumerate(row.cells):
            text = text.strip("()[]")
            if text and not header[index]:
                header[index] = text
            elif parse_unit(text) or re.fullmatch("°?[CK]", text):
                header[index] += f" ({text})"
    return header


def _qualify_duplicates(header: list[str], row_above: list[str]) -> list[str]:
    """Append the cell in `row_above` to each duplicate name, if that makes the names distinct."""
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(header):
        indices_by_name.setdefault(name.casefold(), []).append(index)
    header = list(header)
    for name, indices in indices_by_name.items():
        labels = ["".join(row_above[index : index + 1]) for index in indices]
        if name and len(indices) > 1 and all(labels) and len(set(labels)) == len(labels):
            for index, label in zip(indices, labels, strict=True):
                header[index] += f" [{label}]"
    return header


def _remove_comments(body: list[Row], header: list[str]) -> tuple[list[Row], list[int]]:
    """Return the rows that are not comments, and the lines of comments that name a device.

    In a column of labels, "#2" is a label, and "#A" is a disabled row of the device "A".
    """
    marks = [_COMMENT.match(row.cells[0]) for row in body]
    plain_labels = {row.cells[0] for row, mark in zip(body, marks, strict=True) if not mark}
    role = find_role(header[0]) if header else Role.PULSES
    has_labels = role in (Role.DEVICE, Role.UNKNOWN)
    has_numbered_labels = any(map(str.isdecimal, plain_labels))
    rows = []
    heading_lines = []
    for row, mark in zip(body, marks, strict=True):
        label = row.cells[0][mark.end() :] if mark else ""
        if not mark:
            rows.append(row)
        elif not is_data_row(row._replace(cells=[label, *row.cells[1:]])) or len(row.cells) < 2:
            if _DEVICE_HEADING.fullmatch(" ".join(row.cells)):
                heading_lines.append(row.line)
        elif not any(plain_labels) and role is not Role.PULSES:
            rows.append(row if has_labels else row._replace(cells=[label, *row.cells[1:]]))
        elif has_labels and mark[1] == "#" and label and label not in plain_labels:
            if label.isdecimal() and not has_numbered_labels:
                rows.append(row)
            elif role is Role.DEVICE or not is_number(label):
                raise MeasurementError(
                    f"line {row.line}: {row.cells[0]!r} under {header[0]!r} may be a label or "
                    "start a comment; remove the mark, or delete the row"
                )
    return rows, heading_lines


def _check_row_lengths(header: list[str], body: list[Row], is_space_separated: bool) -> None:
    for row in body:
        if len(row.cells) > len(header):
            raise MeasurementError(f"line {row.line} has more cells than the header")
    if is_space_separated and len(header) > 2 and max(len(row.cells) for row in body) > 2:
        for row in body:
            if len(row.cells) < len(header):
                raise MeasurementError(
                    f"line {row.line} has fewer cells than the header {header}, and spaces do not "
                    "show which is empty; separate the columns with commas"
                )


def _build_columns(header: list[str], body: list[Row]) -> list[Column]:
    used_indices = {index for row in body for index, text in enumerate(row.cells) if text}
    merged_lines = {index: row.line for row in reversed(body) for index in row.merged_indices}
    columns: list[Column] = []
    for index in sorted(used_indices):
        cells = [Cell(row.line, row.cells[index] if index < len(row.cells) else "") for row in body]
        name = "".join(header[index : index + 1])
        if header:
            role = find_role(name)
        elif columns:
            role = Role.UNKNOWN
        else:
            role = Role.PULSES  # without a header, the first column holds the pulses
        columns.append(
            Column(name or f"column {index + 1}", role, cells, merged_lines.get(index, 0))
        )
    return _remove_duplicates(columns)


def _remove_duplicates(columns: list[Column]) -> list[Column]:
    """Remove each column that has the same name and cells as an earlier one."""
    columns_by_name: dict[str, list[Column]] = {}
    for column in columns:
        same_name = columns_by_name.setdefault(column.name.casefold(), [])
        if same_name and same_name[0].cells == column.cells:
            continue
        # A sheet may have "pulse" twice, for the number and for the direction.
        if same_name and column.role in (*RESPONSE_ROLES, Role.UP, Role.DOWN) and column.is_numeric:
            raise MeasurementError(
                f"several columns are named {column.name!r}; give each device a distinct name"
            )
        same_name.append(column)
    remaining = set(itertools.chain.from_iterable(columns_by_name.values()))
    return [column for column in columns if column in remaining]
