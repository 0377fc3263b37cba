"""Parses the numbers and the units in cells."""

import math
import re
from typing import NamedTuple

from ohmtorch.errors import MeasurementError

_PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, "u": 1e-6, "μ": 1e-6, "m": 1e-3, "": 1.0}
_PREFIXES |= {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "U": 1e-6, "N": 1e-9, "Μ": 1e-6}
_PREFIXES |= {"micro": 1e-6, "nano": 1e-9, "milli": 1e-3, "kilo": 1e3, "mega": 1e6, "meg": 1e6}
#: A µ that was not saved as UTF-8 is decoded as the replacement character.
_PREFIXES["\ufffd"] = 1e-6
_BASES = {"S": "S", "siemens": "S", "mho": "S", "A": "A", "V": "V", "s": "s", "sec": "s"}
_BASES |= {"Ω": "Ω", "ω": "Ω", "ohm": "Ω", "ohms": "Ω", "amp": "A", "amps": "A"}
_UNIT = re.compile(rf"(.*?)[ -]?({'|'.join(_BASES)})", re.IGNORECASE)

_QUANTITY = re.compile(r"([-+]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][-+]?\d+)?)\s*(\D*)")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))|(?<=^[-+])\s+")
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
#: SCPI instruments report an overflow as 9.9e37, and NaN as 9.91e37.
_INSTRUMENT_CODES = 9.9e37, 9.91e37


class Unit(NamedTuple):
    #: "S", "Ω", "A", "V" or "s".
    base: str
    #: The factor of the prefix, such as 1e-6 for µS.
    scale: float


class Cell(NamedTuple):
    line: int
    text: str


def parse_unit(text: str) -> Unit | None:
    """Parse a unit such as "µS" or "kOhm". Return None for other text."""
    if not (match := _UNIT.fullmatch(text.strip())):
        return None
    prefix, base = match.groups()
    scale = _PREFIXES.get(prefix if len(prefix) == 1 else prefix.lower())
    base = _BASES.get(base) or _BASES.get(base.lower()) or _BASES[base.upper()]
    return None if scale is None else Unit(base, scale)


def _split_quantity(text: str) -> tuple[str, Unit | None] | None:
    """Return the digits and the unit, or None if the text is not a number."""
    if not (match := _QUANTITY.fullmatch(_GROUP_SEPARATOR.sub("", text.replace("−", "-")))):
        return None
    if not match[2]:
        return match[1], None
    return (match[1], unit) if (unit := parse_unit(match[2])) else None


def is_number(text: str) -> bool:
    """Return whether `text` is a number, with or without a unit."""
    return _split_quantity(text) is not None


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def parse_numbers(name: str, cells: list[Cell]) -> tuple[list[float], Unit | None]:
    """Return the values of the column `name` and their unit, which is that of the first number.

    Missing values are NaN. A column has one decimal mark, and either all of its numbers have a
    unit or none has.
    """
    digits: dict[int, Cell] = {}
    units: list[Unit | None] = []
    for index, (line, text) in enumerate(cells):
        if is_missing(text):
            continue
        if (quantity := _split_quantity(text)) is None:
            raise MeasurementError(f"line {line}: {text!r} under {name!r} is not a number")
        digits[index] = Cell(line, quantity[0])
        units.append(quantity[1])
        if (units[-1] and units[-1].base) != (units[0] and units[0].base):
            raise MeasurementError(
                f"line {line}: {text!r} under {name!r} is not a number in the unit of those above"
            )
    decimal_mark = _find_decimal_mark(name, list(digits.values()))
    values = [math.nan] * len(cells)
    for (index, (line, text)), unit in zip(digits.items(), units, strict=True):
        value = _parse_digits(text, decimal_mark)
        if math.isinf(value):
            raise MeasurementError(f"line {line}: {text!r} under {name!r} is not a number")
        if abs(value) not in _INSTRUMENT_CODES:
            values[index] = value * (unit.scale / units[0].scale) if unit and units[0] else value
    return values, units[0] if units else None


def _parse_digits(text: str, decimal_mark: str) -> float:
    """Parse a number with optional thousands separators. Return infinity if it is malformed."""
    integer, _, fraction = text.partition(decimal_mark)
    if _GROUPED_INTEGER.fullmatch(integer):
        integer = re.sub("[.,]", "", integer)
    try:
        return float(f"{integer}.{fraction}" if fraction else integer)
    except ValueError:
        return math.inf


def _get_other_mark(mark: str) -> str:
    return "," if mark == "." else "."


def _find_decimal_mark(name: str, cells: list[Cell]) -> str:
    """Return "." or ",". Raise if a number such as 1,050 can be read in two ways."""
    # Each dict maps a decimal mark to the first cell that proves it, or that permits it.
    certain: dict[str, Cell] = {}
    ambiguous: dict[str, Cell] = {}
    has_grouping = False
    for cell in cells:
        marks = re.findall("[.,]", cell.text)
        if len(marks) > 1:
            has_grouping = True
            is_integer = len(set(marks)) == 1
            certain.setdefault(_get_other_mark(marks[0]) if is_integer else marks[-1], cell)
        elif marks:
            evidence = ambiguous if _GROUPED_INTEGER.fullmatch(cell.text) else certain
            evidence.setdefault(marks[0], cell)
    integers = [abs(float(text)) for _, text in cells if text.lstrip("-+").isdigit()]
    conflict = None
    if len(certain) > 1:
        conflict = certain[","]
    elif certain:
        conflict = None if has_grouping else ambiguous.get(_get_other_mark(next(iter(certain))))
    elif "," in ambiguous and (integers or "." in ambiguous):
        conflict = ambiguous[","]
    elif "." in ambiguous and max(integers, default=0) >= 100:
        max_decimal = max(abs(float(text)) for _, text in cells if "." in text)
        conflict = ambiguous["."] if max(integers) > 2 * max_decimal else None
    if conflict:
        mark = "comma" if "," in conflict.text else "point"
        raise MeasurementError(
            f"line {conflict.line}: the {mark} in {conflict.text!r} under {name!r} may be a "
            "decimal mark or group thousands; save the numbers with one decimal mark and no "
            "grouping"
        )
    return next(iter(certain or ambiguous), ".")
