"""Reads the text of each cell of a CSV file or an xlsx workbook."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from ohmtorch.analysis.fitting.quantities import is_number
from ohmtorch.errors import MeasurementError

_MAX_FILE_BYTES = 50 * 2**20
_MAX_ROW_COUNT = 10**6
#: The text of a formula cell for which the workbook stores no result.
UNCALCULATED = "=uncalculated formula"


class Row(NamedTuple):
    #: The line number in the file, starting at 1.
    line: int
    #: The text of each cell, without trailing empty cells.
    cells: list[str]
    is_hidden: bool = False
    #: The indices of the cells that repeat the one above, because they are merged with it.
    merged_indices: tuple[int, ...] = ()


class Sheet(NamedTuple):
    #: The rows that are not empty.
    rows: list[Row]
    #: With spaces as separators, an empty cell shifts the following cells to the left.
    is_space_separated: bool = False


def read_sheets(path: Path) -> dict[str, Sheet]:
    """Return the sheets by title. A CSV file has one sheet with the title ""."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise MeasurementError(f"the file is larger than the limit of {_MAX_FILE_BYTES >> 20} MB")
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return {"": _read_csv(path.read_text("utf-8-sig", errors="replace"))}
    from openpyxl import load_workbook  # slow to import

    try:
        with path.open("rb") as file:
            workbook = load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: _read_worksheet(sheet) for sheet in workbook}
    except (zipfile.BadZipFile, KeyError, ElementTree.ParseError) as error:
        raise MeasurementError(f"the file is not an xlsx workbook: {error}") from None


def _read_csv(text: str) -> Sheet:
    sample = text.split("\n", 1000)[:1000]
    if any("\0" in line for line in sample[:9]):
        raise MeasurementError("the file is not UTF-8 text; save it as CSV UTF-8 or as xlsx")
    separator = _find_separator([line.strip() for line in sample if line.strip()])
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)

    def iterate_records() -> Iterator[tuple[int, list[str]]]:
        line = 1
        for cells in reader:
            if reader.line_num > line and any(_contains_rows(cell, separator) for cell in cells):
                raise MeasurementError(f"line {line} has a quotation mark that is not closed")
            yield line, cells
            line = reader.line_num + 1

    return Sheet(_build_rows(iterate_records()), separator == " ")


def _contains_rows(text: str, separator: str) -> bool:
    """Return whether a quoted cell contains data rows, as after an unclosed quotation mark."""
    rows = (line.split(separator) for line in text.split("\n")[1:])
    return any(len(cells) > 1 and any(map(is_number, cells)) for cells in rows)


def _find_separator(lines: list[str]) -> str:
    """Return the first separator that occurs in most lines.

    A comma may be a decimal mark and a space may be padding, so those two are tried last.
    """
    counts = {separator: sum(separator in line for line in lines) for separator in "\t;|, "}
    counts[","] -= sum(map(_is_space_separated, lines))
    return next((separator for separator, count in counts.items() if 2 * count > len(lines)), ",")


def _is_space_separated(line: str) -> bool:
    """Return whether spaces separate the fields, and all commas are decimal marks."""
    fields = line.split()
    has_decimal_commas = all("," not in field or _is_decimal(field) for field in fields)
    return len(fields) > 1 and "," in line and has_decimal_commas and is_number(fields[-1])


def _is_decimal(field: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", field))


def _build_rows(records: Iterable[tuple[int, Iterable[object]]]) -> list[Row]:
    rows = []
    for line, values in records:
        cells = ["" if value is None else _normalize_text(str(value)) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells and line > _MAX_ROW_COUNT:
            raise MeasurementError(f"the file has more than the limit of {_MAX_ROW_COUNT} rows")
        if cells:
            rows.append(Row(line, cells))
    return rows


def _normalize_text(text: str) -> str:
    """Unify the code points for micro and ohm with NFKC, unless it would turn 10³ into 103."""
    has_superscript = not text.isascii() and re.search(r"\d[⁰¹²³⁴-⁹]", text)
    return (text if has_superscript else unicodedata.normalize("NFKC", text)).strip()


def _read_worksheet(worksheet: Any) -> Sheet:
    from openpyxl.utils import coordinate_to_tuple, range_boundaries  # slow to import

    worksheet.reset_dimensions()  # the declared ones may be stale
    records = enumerate(worksheet.iter_rows(values_only=True), 1)
    rows = {row.line: row for row in _build_rows(records)}
    last_line = max(rows, default=0)

    def set_cell(line: int, index: int, text: str) -> None:
        cells = rows.setdefault(line, Row(line, [])).cells
        cells += [""] * (index + 1 - len(cells))
        cells[index] = text

    for tag, element in _iterate_elements(worksheet):
        if tag == "c" and element.get("r") and _is_uncalculated(element):
            line, column = coordinate_to_tuple(element.get("r"))
            set_cell(line, column - 1, UNCALCULATED)
        elif tag == "row" and element.get("hidden") in ("1", "true"):
            if (line := int(element.get("r", 0))) in rows:
                rows[line] = rows[line]._replace(is_hidden=True)
        elif tag == "mergeCell":
            column, top_line, _, bottom_line = range_boundaries(element.get("ref"))
            text = "".join(rows[top_line].cells[column - 1 : column]) if top_line in rows else ""
            for line in range(top_line + 1, min(bottom_line, last_line) + 1):
                if text:
                    set_cell(line, column - 1, text)
                    indices = (*rows[line].merged_indices, column - 1)
                    rows[line] = rows[line]._replace(merged_indices=indices)
    return Sheet([rows[line] for line in sorted(rows)])


def _iterate_elements(worksheet: Any) -> Iterator[tuple[str, Any]]:
    """Yield the tag and the element of each node of the sheet's XML.

    In read-only mode openpyxl does not report hidden rows, merged cells or formulas.
    """
    with worksheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            yield tag, element
            if tag == "row":
                element.clear()


def _is_uncalculated(cell: ElementTree.Element) -> bool:
    """Return whether `cell` is a formula with no stored result. An empty string is a result."""
    has_formula = len(cell) > 0 and cell[0].tag.endswith("}f")
    return has_formula and cell.get("t") != "str" and not cell.findtext("{*}v")
