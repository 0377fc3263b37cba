"""Devices whose step is a power of the distance to the bound."""

from ohmtorch.config.base import NonNegative
from ohmtorch.config.dependencies import declare_dependencies, require_flag
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.pulsed import Asymmetry, PulsedDevice, WriteNoiseDevice, split_directions
from ohmtorch.devices.reference import ReferencedDevice
from ohmtorch.tracing.ops import Quantity, maximum, where
from ohmtorch.tracing.random import RandomStream


class PowStepBase(PulsedDevice):
    """The response that `PowStepDevice` and `PowStepReferenceDevice` share.

    Attributes:
        pow_gamma: Mean exponent of the response. Unit: none. Default: 1.0.
        pow_gamma_dtod: Device-to-device standard deviation of the exponent. Unit: fraction of
            `pow_gamma`. Default: 0.1.
        pow_up_down: Asymmetry of the exponent: a positive value reduces it for down pulses, and
            a negative value for up pulses. Unit: fraction of `pow_gamma`. Default: 0.0.
        pow_up_down_dtod: Device-to-device standard deviation of the asymmetry of the exponent.
            Unit: fraction of `pow_gamma`. Default: 0.0.
    """

    pow_gamma: NonNegative = 1.0
    pow_gamma_dtod: NonNegative = 0.1
    pow_up_down: Asymmetry = 0.0
    pow_up_down_dtod: NonNegative = 0.0

    def draw_cells(self, cell: CellValues, draw: RandomStream) -> None:
        gain = 1 + self.pow_gamma_dtod * draw.normal()
        imbalance = self.pow_up_down_dtod * draw.normal()
        up_gain, down_gain = split_directions(gain, imbalance, self.pow_up_down)
        if self.enforce_consistency:
            up_gain = abs(up_gain)
            down_gain = abs(down_gain)
        cell.gamma_up = self.pow_gamma * up_gain
        cell.gamma_down = self.pow_gamma * down_gain

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        distance = where(up, cell.max_bound - w, w - cell.min_bound)
        relative_distance = distance / (cell.max_bound - cell.min_bound)
        return maximum(relative_distance, 0.0) ** where(up, cell.gamma_up, cell.gamma_down)

    def granularity(self) -> float:
        """Return the step at the center of the range."""
        return self.dw_min * 2**-self.pow_gamma


class PowStepDevice(PowStepBase, WriteNoiseDevice):
    """A device whose step is a power of the distance to the bound.

    The response f of `PulsedDevice`, for a cell in state w, is:

        f_up = ((max_bound - w) / (max_bound - min_bound)) ** gamma_up
        f_down = ((w - min_bound) / (max_bound - min_bound)) ** gamma_down

    gamma_up and gamma_down are drawn for each cell around `pow_gamma`. See Fusi and Abbott,
    Nat. Neurosci. 2007, and Frascaroli et al., Sci. Rep. 2018.

    Example:
        >>> ohmtorch.PowStepDevice(dw_min=0.1, pow_gamma=2.0).granularity()
        0.025
    """


class PowStepReferenceDevice(PowStepBase, ReferencedDevice):
    """A device with the response of `PowStepDevice`, read against a reference device.

    The weight is the cell's state minus a fixed reference. Steps and bounds apply to the state.

    Attributes:
        n_estimation_steps: Number of noise-free up and down pulse pairs that locate the symmetry
            point. If not positive, ten times the cell's number of states, up to 10,000. Unit:
            pulse pairs. Default: -1.

    Example:
        >>> config = ohmtorch.SingleRPUConfig(ohmtorch.PowStepReferenceDevice(reference_mean=0.25))
        >>> ohmtorch.AnalogTile(1, 1, config).get_hidden_parameters()["reference"].item()
        0.25
    """

    n_estimation_steps: int = -1

    limit_fields = ("n_estimation_steps",)
    field_dependencies = declare_dependencies(
        require_flag("n_estimation_steps", "subtract_symmetry_point")
    )

    def draw_cells(self, cell: CellValues, draw: RandomStream) -> None:
        super().draw_cells(cell, draw)
        self.draw_reference(cell, draw)

    def compute_symmetry_point(self, cell: CellValues) -> Quantity:
        return self.estimate_symmetry_point(cell, self.n_estimation_steps)
