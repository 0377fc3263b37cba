"""A device whose step changes exponentially with the weight."""

from ohmtorch.config.base import NonNegative
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.pulsed import WriteNoiseDevice
from ohmtorch.tracing.ops import Quantity, exp, maximum, where
from ohmtorch.tracing.random import RandomStream


class ExpStepDevice(WriteNoiseDevice):
    """A device whose step changes exponentially with the weight (Gong et al., 2018).

    The response f of `PulsedDevice`, for a cell in state w, is:

        z = 2 * a * w / (max_bound - min_bound) + b
        f_up = max(0, 1 - A_up * exp(gamma_up * z))
        f_down = max(0, 1 - A_down * exp(-gamma_down * z))

    The noise of a step with the mean m has the standard deviation
    dw_min_std * (|m| + dw_min_std_add + dw_min_std_slope * |w|).

    Attributes:
        A_up: Amplitude of the exponential term for up pulses. Unit: none. Default: 0.00081.
        A_down: Amplitude of the exponential term for down pulses. Unit: none. Default: 0.36833.
        gamma_up: Rate of the exponential term for up pulses. Unit: none. Default: 12.44625.
        gamma_down: Rate of the exponential term for down pulses. Unit: none. Default: 12.78785.
        a: Scale of the weight in the exponent. Unit: none. Default: 0.244.
        b: Offset of the scaled weight in the exponent. Unit: none. Default: 0.2425.
        dw_min_std_add: Constant term of the step noise, which `dw_min_std` multiplies. Unit:
            normalized weight. Default: 0.0.
        dw_min_std_slope: Coefficient of the weight's magnitude in the step noise, which
            `dw_min_std` multiplies. Unit: none. Default: 0.0.

    Example:
        >>> device = ohmtorch.ExpStepDevice(dw_min=0.1)
        >>> round(device.granularity(), 4)
        0.0983
    """

    A_up: float = 0.00081
    A_down: float = 0.36833
    gamma_up: float = 12.44625
    gamma_down: float = 12.78785
    a: float = 0.244
    b: float = 0.2425
    dw_min_std_add: NonNegative = 0.0
    dw_min_std_slope: NonNegative = 0.0

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        scaled_weight = 2 * self.a * w / (cell.max_bound - cell.min_bound) + self.b
        exponential = exp(where(up, self.gamma_up, -self.gamma_down) * scaled_weight)
        return maximum(1 - where(up, self.A_up, self.A_down) * exponential, 0.0)

    def step(self, w: Quantity, up: Quantity, cell: CellValues, draw: RandomStream) -> Quantity:
        if not (self.dw_min_std_add or self.dw_min_std_slope):
            return super().step(w, up, cell, draw)
        mean = self.mean_step(w, up, cell)
        noise_scale = abs(mean) + self.dw_min_std_add + self.dw_min_std_slope * abs(w)
        return mean + self.dw_min_std * noise_scale * draw.normal()

    def granularity(self) -> float:
        """Return the down step at w = 0, even for a device that only receives up pulses."""
        factor = (1 - max(self.up_down, 0)) * (1 - self.A_down * exp(-self.gamma_down * self.b))
        return self.dw_min * factor if factor > 0 else self.dw_min
