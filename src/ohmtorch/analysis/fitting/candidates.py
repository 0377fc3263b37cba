"""The candidate laws, their parameters, and the mapping from parameter vectors to devices."""

import copy
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray
from ohmtorch.analysis.fitting.traces import PulseTrace
from ohmtorch.devices.exponential import ExpStepDevice
from ohmtorch.devices.linear import LinearStepDevice
from ohmtorch.devices.power import PowStepDevice
from ohmtorch.devices.pulsed import ConstantStepDevice, PulsedDevice
from ohmtorch.devices.reference import SoftBoundsReferenceDevice
from ohmtorch.devices.soft_bounds import SoftBoundsDevice
from ohmtorch.devices.table import TableStepDevice

#: The table law has a row for each weight bin, and a column for each quantile of the step.
_TABLE_ROW_COUNT = 12
_TABLE_COLUMN_COUNT = 8


class FitParameter(NamedTuple):
    """A device field that is fitted.

    With an `asymmetry_field`, it has two entries in the parameter vector: the values for up and
    for down pulses. The two device fields are computed from those.
    """

    field: str
    initial_value: float
    lower_bound: float
    upper_bound: float
    asymmetry_field: str = ""
    #: Whether the field's `_dtod` value is relative to its mean or absolute. With "shared", all
    #: devices have the same value.
    variation: Literal["relative", "absolute", "shared"] = "relative"

    @property
    def size(self) -> int:
        """The number of entries in the parameter vector."""
        return 2 if self.asymmetry_field else 1

    @property
    def is_per_device(self) -> bool:
        return self.variation != "shared"

    def compute_fields(self, values: FloatArray) -> dict[str, float]:
        """Return the device fields for this parameter's entries of a vector."""
        if not self.asymmetry_field:
            return {self.field: float(values[0])}
        up_value, down_value = values
        max_value = max(values)
        return {
            self.field: float(max_value),
            self.asymmetry_field: float((up_value - down_value) / max_value),
        }

    def compute_dtod_fields(self, covariance: FloatArray, mean: FloatArray) -> dict[str, float]:
        """Return the `_dtod` fields for the distribution of this parameter's entries."""
        if not self.is_per_device:
            return {}
        scale = abs(self.compute_fields(mean)[self.field]) if self.variation == "relative" else 1.0
        if self.asymmetry_field:
            # The fields vary as half the sum and half the difference of the up and down values.
            coefficients_by_field = {self.field: [0.5, 0.5], self.asymmetry_field: [0.5, -0.5]}
        else:
            coefficients_by_field = {self.field: [1.0]}
        fields = {}
        for name, coefficients in coefficients_by_field.items():
            variance = np.array(coefficients) @ covariance @ np.array(coefficients)
            fields[f"{name}_dtod"] = float(np.sqrt(max(0, variance)) / scale)
        return fields


# The positional arguments are the field, the initial value, the lower bound and the upper bound.
_COMMON_PARAMETERS = (
    FitParameter("dw_min", 0.01, 1e-7, 20, asymmetry_field="up_down"),
    FitParameter("w_max", 1, 0.01, 20),
    FitParameter("w_min", -1, -20, -0.01),
)
_LINEAR_PARAMETERS = (
    FitParameter("gamma_up", 0.5, -3, 3, variation="absolute"),
    FitParameter("gamma_down", 0.5, -3, 3, variation="absolute"),
)
_POWER_PARAMETERS = (FitParameter("pow_gamma", 1, 0.02, 8, asymmetry_field="pow_up_down"),)
_EXPONENTIAL_PARAMETERS = (
    FitParameter("A_up", 0.2, 1e-5, 0.99, variation="shared"),
    FitParameter("A_down", 0.2, 1e-5, 0.99, variation="shared"),
    FitParameter("gamma_up", 1.5, 0.01, 15, variation="shared"),
    FitParameter("gamma_down", 1.5, 0.01, 15, variation="shared"),
)

#: The entries of the up and the down step in every parameter vector.
STEP_ENTRIES = slice(0, 2)
#: The entries of `w_max` and `w_min` in every parameter vector.
BOUND_ENTRIES = slice(2, 4)


class Candidate(NamedTuple):
    """A law: a device whose fields are fitted."""

    #: Provides the fields that are not fitted.
    base_device: PulsedDevice
    extra_parameters: tuple[FitParameter, ...] = ()
    #: The number of values in `base_device` that came from the data. The score penalises them.
    prefitted_count: int = 0

    @property
    def parameters(self) -> tuple[FitParameter, ...]:
        return _COMMON_PARAMETERS + self.extra_parameters

    @property
    def entries(self) -> list[FitParameter]:
        """The parameter to which each entry of a parameter vector belongs."""
        return [parameter for parameter in self.parameters for _ in range(parameter.size)]

    def get_parameter_slices(self) -> list[tuple[FitParameter, slice]]:
        """Return each parameter with its slice of a parameter vector."""
        slices = []
        start = 0
        for parameter in self.parameters:
            slices.append((parameter, slice(start, start + parameter.size)))
            start += parameter.size
        return slices

    def build_device(self, vector: FloatArray, **extra_fields: float) -> PulsedDevice:
        """Return a device with the values of a parameter vector and `extra_fields`.

        Validation is skipped because it is slow, and the optimizer keeps the values in bounds.
        """
        device = copy.copy(self.base_device)
        for parameter, entries in self.get_parameter_slices():
            vars(device).update(parameter.compute_fields(vector[entries]))
        vars(device).update(extra_fields)
        return device


def clear_dtod_fields(device: PulsedDevice) -> PulsedDevice:
    """Set every `_dtod` field of `device` to 0 in place, and return `device`."""
    for name in vars(device):
        if name.endswith("_dtod"):
            setattr(device, name, 0.0)
    return device


def build_candidates(traces: Sequence[PulseTrace]) -> dict[str, Candidate]:
    """Return all laws by name. The table law is built from `traces`, in units of the weight."""
    linear_device = LinearStepDevice(allow_increasing=True, mean_bound_reference=False)
    candidates = {
        "constant": Candidate(ConstantStepDevice()),
        "soft-bounds": Candidate(SoftBoundsDevice()),
        "soft-bounds-reference": Candidate(SoftBoundsReferenceDevice()),
        "linear": Candidate(linear_device, _LINEAR_PARAMETERS),
        "power": Candidate(PowStepDevice(), _POWER_PARAMETERS),
        "exponential": Candidate(ExpStepDevice(a=1.0, b=0.0), _EXPONENTIAL_PARAMETERS),
        "table": Candidate(_build_table_device(traces), prefitted_count=4 * _TABLE_ROW_COUNT),
    }
    for candidate in candidates.values():
        clear_dtod_fields(candidate.base_device)
    return candidates


def _build_table_device(traces: Sequence[PulseTrace]) -> TableStepDevice:
    """Return a device whose tables hold the measured steps, normalised to a mean of 1."""
    observations = [_collect_steps(trace) for trace in traces]
    row_indices, pulses, steps = np.concatenate(observations, axis=1)
    tables = []
    for is_selected in pulses > 0, pulses < 0:
        table = []
        for row_index in range(_TABLE_ROW_COUNT):
            if is_selected.any():
                # A row without steps takes those of the nearest rows that have any.
                distances = abs(row_indices[is_selected] - row_index)
                row_steps = np.sort(steps[is_selected][distances == distances.min()])
            else:
                row_steps = steps
            # Each column is the mean of an equal share of the sorted steps.
            shares = np.repeat(row_steps, _TABLE_COLUMN_COUNT).reshape(_TABLE_COLUMN_COUNT, -1)
            table.append(shares.mean(1))
        tables.append(table)
    mean_step = max(abs(np.mean(tables)), 1e-9)
    table_up, table_down = (np.array(tables) / mean_step).round(5).tolist()
    return TableStepDevice(table_up=table_up, table_down=table_down)


def _collect_steps(trace: PulseTrace) -> FloatArray:
    """Return an array of shape (3, steps): the table row, the pulse count and the step per pulse.

    The table row is the weight bin in which the step started.
    """
    last_row = _TABLE_ROW_COUNT - 1
    min_value, max_value = np.nanpercentile(trace.values, [0.5, 99.5])
    positions = (trace.values[:-1] - min_value) / max(max_value - min_value, 1e-9)
    row_indices = np.rint(positions * last_row).clip(0, last_row)
    pulses = trace.pulses[1:]
    changes = np.diff(trace.values)
    is_step = (pulses != 0) & ~np.isnan(changes)
    return np.array([row_indices[is_step], pulses[is_step], changes[is_step] / pulses[is_step]])
