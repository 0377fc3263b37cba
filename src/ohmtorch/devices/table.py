"""A device whose steps are sampled from a table of measurements."""

import statistics
from typing import Annotated

from annotated_types import Len

from ohmtorch.config.base import NonNegative
from ohmtorch.config.overrides import is_overridden
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.pulsed import WriteNoiseDevice
from ohmtorch.tracing.ops import Quantity, clamp, floor, interpolate, where
from ohmtorch.tracing.random import RandomStream

_Table = Annotated[list[Annotated[list[float], Len(1, 32)]], Len(2, 32)]


class TableStepDevice(WriteNoiseDevice):
    """A device whose steps are sampled from a table, such as one that `fit_device` builds.

    A table's rows are evenly spaced from the cell's lower bound to its upper bound. Each row holds
    equally likely values of the response. A pulse selects a random column and interpolates between
    the rows, which gives f. With f_mean as the mean over all columns, the size of the step is:

        dwmin * (f_mean + dw_min_std * (f - f_mean))

    dwmin is the cell's step in the direction of the pulse; see `PulsedDevice`.

    Attributes:
        table_up: Responses to an up pulse: 2 to 32 rows of equal length, with 1 to 32 columns.
            Unit: fraction of the cell's step. Default: [[1.0], [1.0]].
        table_down: Responses to a down pulse, in the format of `table_up`. Unit: fraction of the
            cell's step. Default: [[1.0], [1.0]].
        dw_min_std: Scale of the pulse-to-pulse noise: 1 reproduces the tables, and 0 gives their
            means. Unit: none. Default: 1.0.

    Example:
        >>> table = [[1.0, 3.0], [0.5, 1.5]]
        >>> ohmtorch.TableStepDevice(dw_min=0.5, table_up=table, table_down=table).granularity()
        0.75
    """

    table_up: _Table = [[1.0], [1.0]]
    table_down: _Table = [[1.0], [1.0]]
    dw_min_std: NonNegative = 1.0

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        position = _compute_position(w, cell)
        up_response = interpolate(_compute_row_means(self.table_up), position)
        down_response = interpolate(_compute_row_means(self.table_down), position)
        return where(up, up_response, down_response)

    def step(self, w: Quantity, up: Quantity, cell: CellValues, draw: RandomStream) -> Quantity:
        mean_response = TableStepDevice.response(self, w, up, cell)
        position = _compute_position(w, cell)
        uniform_sample = draw.uniform()
        sampled_response = where(
            up,
            _sample_table(self.table_up, position, uniform_sample),
            _sample_table(self.table_down, position, uniform_sample),
        )
        step_size = where(up, cell.dwmin_up, -cell.dwmin_down)
        deviation = self.dw_min_std * (sampled_response - mean_response)
        if is_overridden(self, TableStepDevice, "response", "mean_step"):
            return self.mean_step(w, up, cell) + step_size * deviation
        return step_size * (mean_response + deviation)

    def granularity(self) -> float:
        """Return the mean step over both tables."""
        return self.dw_min * statistics.fmean(_compute_row_means(self.table_up + self.table_down))

    def check(self) -> None:
        for name in "table_up", "table_down":
            row_lengths = {len(row) for row in getattr(self, name)}
            self.require(len(row_lengths) == 1, f"the rows of {name} should have one length")
        super().check()


def _compute_row_means(table: list[list[float]]) -> list[float]:
    return [statistics.fmean(row) for row in table]


def _compute_position(w: Quantity, cell: CellValues) -> Quantity:
    """Map the state to 0 at the cell's lower bound and to 1 at its upper bound."""
    return clamp((w - cell.min_bound) / (cell.max_bound - cell.min_bound), 0.0, 1.0)


def _sample_table(
    table: list[list[float]], position: Quantity, uniform_sample: Quantity
) -> Quantity:
    """Interpolate at `position` in the column that `uniform_sample` selects."""
    row_count = len(table)
    column_major_values = [value for column in zip(*table, strict=True) for value in column]
    column_index = floor(uniform_sample * float(len(table[0])))
    flat_index = column_index * float(row_count) + position * float(row_count - 1)
    return interpolate(column_major_values, flat_index * (1 / (len(column_major_values) - 1)))
