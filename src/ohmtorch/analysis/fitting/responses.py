"""Converts the columns of reads into values that are proportional to the conductance."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray, IntArray
from ohmtorch.analysis.fitting.columns import Column
from ohmtorch.analysis.fitting.devices import get_labels
from ohmtorch.analysis.fitting.quantities import Cell, is_number
from ohmtorch.analysis.fitting.roles import RESPONSE_ROLES, Role, find_role, get_digits, get_words
from ohmtorch.errors import MeasurementError

_GENERIC_WORDS = {"read", "measured", "mean", "avg", "norm", "normalized", "normalised", "drain"}
_ROLES_BY_BASE = {"Ω": Role.RESISTANCE, "A": Role.CURRENT, "S": Role.CONDUCTANCE}


class Response(NamedTuple):
    """The reads of one column, as values that are proportional to the conductance."""

    name: str
    values: FloatArray
    #: The measured quantity. UNKNOWN or WEIGHT if neither the name nor the unit identifies it.
    role: Role
    #: The factor from `values` to siemens, or to amperes if `is_in_amperes`. None if unknown.
    scale: float | None
    #: True for currents whose read voltage is unknown.
    is_in_amperes: bool = False


def select_responses(columns: list[Column]) -> list[Column]:
    """Return the columns to fit. A resistance or a current beside a conductance is redundant."""
    candidates = [column for column in columns if column.role in RESPONSE_ROLES]
    candidates = [
        column for column in candidates if column.is_numeric or column.role is not Role.UNKNOWN
    ]
    candidate_roles = {column.role for column in candidates}
    role = next((role for role in RESPONSE_ROLES if role in candidate_roles), None)
    selected = [column for column in candidates if column.role is role]
    labels = {_get_device_label(column) for column in selected}
    for column in candidates:
        label = _get_device_label(column)
        names_device = label and (any(labels) or get_digits(column.name))
        if column.role not in (role, Role.UNKNOWN) and names_device and label not in labels:
            raise MeasurementError(
                f"{column.name!r} and {selected[0].name!r} are different quantities of different "
                "devices; give all devices in one quantity"
            )
    unscaled = [column for column in selected if "norm" not in get_words(column.name)]
    return unscaled or selected


def _get_device_label(column: Column) -> tuple[str, ...]:
    """Return the parts of the name that are not the quantity, such as "left" in "G left (µS)"."""
    words = [word for word in get_words(column.name).split() if find_role(word) is Role.UNKNOWN]
    return *(word for word in words if word not in _GENERIC_WORDS), *get_digits(column.name)


def read_response(column: Column, columns: list[Column], counts: IntArray) -> Response:
    """Parse `column`. Resistances are inverted, and currents are scaled to one read voltage."""
    if column.merged_line:
        raise MeasurementError(
            f"line {column.merged_line}: cells under {column.name!r} are merged; "
            "give each row its own read, or an empty cell"
        )
    column = _attach_units(column, [other for other in columns if other.role is Role.UNIT])
    values = column.values
    unit = column.unit
    role = _ROLES_BY_BASE.get(unit.base, column.role) if unit else column.role
    if role is Role.CONDUCTANCE and column.role is Role.RESISTANCE:
        raise MeasurementError(f"{column.name!r} is named as a resistance, but is in siemens")
    scale = unit.scale if unit else None
    if role is Role.RESISTANCE:
        if (values <= 0).any():
            line = column.cells[np.argmax(values <= 0)].line
            raise MeasurementError(
                f"line {line}: a resistance under {column.name!r} should be positive"
            )
        return Response(column.name, 1 / values, role, 1 / scale if scale else None)
    voltages = [other for other in columns if other.role is Role.READ_VOLTAGE]
    if role is Role.CURRENT and voltages:
        return _divide_by_voltage(Response(column.name, values, role, scale), voltages)
    if role is Role.CURRENT:
        _check_fixed_bias(column, counts)
    elif role is not Role.CONDUCTANCE and any(
        _has_distinct_values(voltage.values) for voltage in voltages
    ):
        raise MeasurementError(
            f"{voltages[0].name!r} varies; name {column.name!r} as a current or a conductance"
        )
    return Response(column.name, values, role, scale, is_in_amperes=role is Role.CURRENT)


def _attach_units(column: Column, unit_columns: list[Column]) -> Column:
    """Return `column` with the text of its unit column, if it has one, appended to each number.

    A unit column applies to the response that it names, or to all if its name is only "unit".
    """
    specific_columns = [
        units for units in unit_columns if get_words(column.name) in get_words(units.name).split()
    ]
    generic_columns = [units for units in unit_columns if " " not in get_words(units.name)]
    candidates = specific_columns or generic_columns
    if not candidates:
        return column
    if len(candidates) > 1:
        raise MeasurementError(f"several columns may hold the unit of {column.name!r}")
    unit_column = candidates[0]
    is_constant = len(set(get_labels(unit_column))) == 1
    if is_constant and not is_number(f"1 {unit_column.cells[0].text}"):
        return column  # an arbitrary unit, such as "a.u."
    cells = []
    unit_text = ""
    for (line, text), unit_cell in zip(column.cells, unit_column.cells, strict=True):
        unit_text = unit_cell.text or unit_text
        cells.append(Cell(line, f"{text} {unit_text}" if is_number(text) else text))
    return dataclasses.replace(column, cells=cells)


def _has_distinct_values(values: FloatArray) -> bool:
    return len(np.unique(values[~np.isnan(values)])) > 1


def _divide_by_voltage(currents: Response, voltage_columns: list[Column]) -> Response:
    """Scale the currents to the magnitude of the first read voltage."""
    column = voltage_columns[0]
    if len(voltage_columns) > 1:
        raise MeasurementError(
            f"{column.name!r} and {voltage_columns[1].name!r} may both be the read voltage"
        )
    voltages = column.values
    is_read = ~np.isnan(currents.values)
    if not _has_distinct_values(voltages):
        voltages = np.full_like(voltages, np.nanmax(voltages))
    if (is_invalid := is_read & ~(np.abs(voltages) > 0)).any():
        line = column.cells[is_invalid.argmax()].line
        raise MeasurementError(f"line {line}: the read voltage under {column.name!r} is 0 or empty")
    reference = abs(voltages[is_read.argmax()])
    is_magnitude = not (currents.values < 0).any()
    factors = reference / np.where(is_read, np.abs(voltages) if is_magnitude else voltages, 1)
    volts = reference * (column.unit.scale if column.unit else 1)
    amperes = currents.scale or 1.0
    return currents._replace(values=currents.values * factors, scale=amperes / volts)


def _check_fixed_bias(column: Column, counts: IntArray) -> None:
    """Raise if the currents have the sign of their pulses, so that the read voltage varied."""
    products = (np.sign(column.values) * np.sign(counts))[(counts != 0) & ~np.isnan(column.values)]
    has_both_directions = counts.min() < 0 < counts.max()
    if has_both_directions and len(products) > 2 and abs(products.mean()) > 0.95:
        raise MeasurementError(
            f"the sign under {column.name!r} follows that of the pulses; "
            "add a column 'read voltage' with the voltage at which each current was read"
        )


def correct_sign(response: Response, values: FloatArray, is_polarity: bool) -> FloatArray:
    """Return one device's values, negated if they are currents at a negative read voltage."""
    may_be_current = is_polarity and get_words(response.name) not in ("weight", "w")
    reads = values[~np.isnan(values)]
    if (response.role is Role.CURRENT or may_be_current) and len(reads):
        # An offset can make the smallest currents positive.
        is_negative = reads.min() < 0 and reads.max() < -0.1 * reads.min()
        return -values if is_negative else values
    return values


def compute_unit_factors(responses: list[Response]) -> list[float]:
    """Return the factor that converts each response to the first unit that is stated."""
    with_scale = [response for response in responses if response.scale is not None]
    with_quantity = [response for response in responses if response.role in _ROLES_BY_BASE.values()]
    for response in with_quantity[1:]:
        first = with_quantity[0]
        are_siemens = all(
            item.scale is not None and not item.is_in_amperes for item in (first, response)
        )
        same_quantity = (response.role, response.is_in_amperes) == (first.role, first.is_in_amperes)
        if not (same_quantity or are_siemens):
            raise MeasurementError(
                f"{first.name!r} and {response.name!r} cannot be converted to one unit; "
                "give all devices in one quantity, or state the units"
            )
    reference = (with_scale[0].scale if with_scale else None) or 1.0
    if len({response.scale for response in with_scale}) > 1:
        for response in responses:
            if response.scale is None:
                raise MeasurementError(f"{response.name!r} has no unit, and the others' differ")
    return [(response.scale or reference) / reference for response in responses]
