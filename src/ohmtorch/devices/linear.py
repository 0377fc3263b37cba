"""A device whose step changes linearly with the weight."""

from ohmtorch.config.base import NonNegative
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.soft_bounds import SoftBoundsDevice
from ohmtorch.tracing.random import RandomStream


class LinearStepDevice(SoftBoundsDevice):
    """A device whose step changes linearly with the weight, with a slope for each direction.

    The response f of `PulsedDevice`, for a cell in state w, is:

        f_up = 1 - gamma_up * w / w_max
        f_down = 1 - gamma_down * w / w_min

    f is not clipped, so it may become negative. The gammas vary between cells by default, so the
    default device does not have constant steps.

    Attributes:
        gamma_up: Mean decrease of the up step from weight 0 to the upper bound. Unit: fraction
            of the step. Default: 0.0.
        gamma_down: Mean decrease of the down step from weight 0 to the lower bound. Unit:
            fraction of the step. Default: 0.0.
        gamma_up_dtod: Absolute device-to-device standard deviation of `gamma_up`. Unit: fraction
            of the step. Default: 0.05.
        gamma_down_dtod: Absolute device-to-device standard deviation of `gamma_down`. Unit:
            fraction of the step. Default: 0.05.
        allow_increasing: Allow negative gammas, whose steps grow toward the bound; otherwise
            their absolute values apply. Unit: none. Default: False.
        mean_bound_reference: If True, the slopes refer to `w_max` and `w_min`; otherwise to the
            bounds of each cell. Unit: none. Default: True.

    Example:
        >>> ohmtorch.LinearStepDevice(gamma_up=0.5, gamma_down=0.25)
        LinearStepDevice(gamma_up=0.5, gamma_down=0.25)
    """

    gamma_up: float = 0.0
    gamma_down: float = 0.0
    gamma_up_dtod: NonNegative = 0.05
    gamma_down_dtod: NonNegative = 0.05
    allow_increasing: bool = False
    mean_bound_reference: bool = True

    def draw_cells(self, cell: CellValues, draw: RandomStream) -> None:
        gamma_up = self.gamma_up + self.gamma_up_dtod * draw.normal()
        gamma_down = self.gamma_down + self.gamma_down_dtod * draw.normal()
        if not self.allow_increasing:
            gamma_up = abs(gamma_up)
            gamma_down = abs(gamma_down)
        max_bound = self.w_max if self.mean_bound_reference else cell.max_bound
        min_bound = self.w_min if self.mean_bound_reference else cell.min_bound
        self._set_slopes(cell, gamma_up, gamma_down, max_bound, min_bound)
