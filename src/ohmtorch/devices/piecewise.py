"""A device whose step is a piecewise linear function of the weight."""

from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.pulsed import WriteNoiseDevice
from ohmtorch.tracing.ops import Quantity, interpolate, where


class PiecewiseStepDevice(WriteNoiseDevice):
    """A device whose step is a piecewise linear function of the weight.

    The response f of `PulsedDevice` is interpolated between nodes that are evenly spaced from a
    cell's lower bound to its upper bound.

    Attributes:
        piecewise_up: The response to an up pulse at each node. The middle entry must be positive.
            Unit: fraction of the cell's step. Default: [1.0].
        piecewise_down: The response to a down pulse at each node. It has the length of
            `piecewise_up`. Unit: fraction of the cell's step. Default: [1.0].

    Example:
        >>> device = ohmtorch.PiecewiseStepDevice(
        ...     dw_min=0.1, piecewise_up=[3.0, 2.0, 0.5], piecewise_down=[0.5, 2.0, 3.0]
        ... )
        >>> device.granularity()
        0.2
    """

    piecewise_up: list[float] = [1.0]
    piecewise_down: list[float] = [1.0]

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        position = (w - cell.min_bound) / (cell.max_bound - cell.min_bound)
        up_response = interpolate(self.piecewise_up, position)
        down_response = interpolate(self.piecewise_down, position)
        return where(up, up_response, down_response)

    def granularity(self) -> float:
        """Return the up step at the middle node."""
        return self.dw_min * self.piecewise_up[len(self.piecewise_up) // 2]

    def check(self) -> None:
        self.require(
            len(self.piecewise_up) == len(self.piecewise_down) > 0,
            "piecewise_up and piecewise_down should have the same length, of at least 1",
        )
        self.require(self.granularity() > 0, "the middle node of piecewise_up should be positive")
        super().check()
