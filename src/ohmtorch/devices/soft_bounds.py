"""Devices whose step shrinks linearly to zero at the bounds."""

import math
from dataclasses import field
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

from ohmtorch.config.base import NonNegative, Positive
from ohmtorch.config.dependencies import Dependency, declare_dependencies
from ohmtorch.config.overrides import is_overridden
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.pulsed import WriteNoiseDevice
from ohmtorch.tracing.ops import Quantity, where
from ohmtorch.tracing.random import RandomStream

_DERIVED_PMAX_FIELDS = "w_min", "w_max", "dw_min", "up_down"


class SoftBoundsDevice(WriteNoiseDevice):
    """A device whose step shrinks linearly to zero at the bound (Fusi and Abbott, 2007).

    The response f of `PulsedDevice`, for a cell in state w, is:

        f_up = 1 - w / max_bound
        f_down = 1 - w / min_bound

    Attributes:
        mult_noise: If True, the step noise is proportional to the step at the current weight;
            otherwise to the step at weight 0. Unit: none. Default: True.
        reverse_up: Up steps grow toward the upper bound instead of shrinking. Requires
            `mult_noise`. Unit: none. Default: False.
        reverse_down: Down steps grow toward the lower bound instead of shrinking. Requires
            `mult_noise`. Unit: none. Default: False.
        reverse_offset: Distance beyond the opposite bound at which a reversed step would be zero.
            Unit: normalized weight. Default: 0.01.

    Example:
        >>> config = ohmtorch.SingleRPUConfig(device=ohmtorch.SoftBoundsDevice(dw_min=0.01))
        >>> ohmtorch.AnalogTile(2, 3, config).get_hidden_parameters()["slope_up"].shape
        torch.Size([2, 3])
    """

    mult_noise: bool = True
    reverse_up: bool = False
    reverse_down: bool = False
    reverse_offset: NonNegative = 0.01

    field_dependencies = declare_dependencies(
        Dependency(
            "reverse_offset",
            "reverse_up reverse_down",
            lambda device: device.reverse_up or device.reverse_down,
            "enable reverse_up or reverse_down",
        ),
    )

    def draw_cells(self, cell: CellValues, draw: RandomStream) -> None:
        self._set_slopes(
            cell, gamma_up=1.0, gamma_down=1.0, max_bound=cell.max_bound, min_bound=cell.min_bound
        )

    def _set_slopes(
        self,
        cell: CellValues,
        gamma_up: Quantity,
        gamma_down: Quantity,
        max_bound: Quantity,
        min_bound: Quantity,
    ) -> None:
        """Assign the slopes with which a step loses the fraction gamma of its size at the bound."""
        up_bound = min_bound - self.reverse_offset if self.reverse_up else max_bound
        down_bound = max_bound + self.reverse_offset if self.reverse_down else min_bound
        cell.slope_up = _compute_slope(gamma_up * cell.dwmin_up, up_bound)
        cell.slope_down = _compute_slope(gamma_down * cell.dwmin_down, down_bound)

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        step_size = where(up, cell.dwmin_up, cell.dwmin_down)
        slope = where(up, cell.slope_up, cell.slope_down)
        return 1 + where(step_size == 0.0, 0.0, slope * w / step_size)

    def mean_step(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        if is_overridden(self, SoftBoundsDevice, "response"):
            return super().mean_step(w, up, cell)
        # Inlining the built-in `response` saves a division for each pulse.
        up_step = cell.dwmin_up + cell.slope_up * w
        down_step = cell.dwmin_down + cell.slope_down * w
        return where(up, up_step, -down_step)

    def check(self) -> None:
        super().check()
        is_reversed = self.reverse_up or self.reverse_down
        self.require(
            self.mult_noise or not is_reversed, "reverse_up and reverse_down need mult_noise"
        )


def _compute_slope(step_decrease: Quantity, bound: Quantity) -> Quantity:
    return where(bound == 0, 0.0 * step_decrease, -step_decrease / bound)


class SoftBoundsPmaxDevice(SoftBoundsDevice):
    """A soft-bounds device that is parameterized by a pulse count and a weight range.

    Four fields are derived from the others, and cannot be set:

        span = (range_max - range_min) / (1 - exp(-p_max * alpha))
        w_min = range_min
        w_max = range_min + span
        dw_min = alpha * span
        up_down = 1 + 2 * range_min / span

    `p_max` up pulses from `range_min` overshoot `range_max`.

    Attributes:
        p_max: Nominal number of pulses from `range_min` to `range_max`. Unit: pulses. Default:
            1000.
        alpha: Saturation rate of the response. Unit: 1 / pulse. Default: 0.0005.
        range_min: Lower end of the weight range. Unit: normalized weight. Default: -1.0.
        range_max: Upper end of the weight range. Unit: normalized weight. Default: 1.0.
        w_min: Mean lower bound; derived. Unit: normalized weight. Default: -1.0.
        w_max: Mean upper bound; derived. Unit: normalized weight. Default: 4.082988165073597.
        dw_min: Mean step at weight 0; derived. Unit: normalized weight. Default:
            0.0025414940825367986.
        up_down: Asymmetry of the steps; derived. Unit: fraction of `dw_min`. Default:
            0.6065306597126334.

    Example:
        >>> round(ohmtorch.SoftBoundsPmaxDevice(p_max=100, alpha=0.01).w_max, 3)
        2.164
    """

    p_max: Annotated[int, Gt(0)] = 1000
    alpha: Positive = 0.0005
    range_min: Annotated[float, Le(0)] = -1.0
    range_max: Annotated[float, Ge(0)] = 1.0
    w_min: float = field(init=False)
    w_max: float = field(init=False)
    dw_min: float = field(init=False)
    up_down: float = field(init=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DERIVED_PMAX_FIELDS:
            self.require(
                math.isclose(value, getattr(self, name), abs_tol=1e-12),
                f"{name} follows from p_max, alpha, range_min and range_max",
            )
        super().__setattr__(name, value)
        if "range_max" in vars(self) and self.range_max > self.range_min:
            span = (self.range_max - self.range_min) / -math.expm1(-self.p_max * self.alpha)
            vars(self).update(
                w_min=self.range_min,
                w_max=self.range_min + span,
                dw_min=self.alpha * span,
                up_down=1 + 2 * self.range_min / span,
            )

    def check(self) -> None:
        super().check()
        self.require(self.range_max > self.range_min, "range_max should be above range_min")
