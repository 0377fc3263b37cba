"""Devices that are read against a fixed reference."""

from types import SimpleNamespace

import torch

from ohmtorch.config.base import NonNegative
from ohmtorch.config.overrides import is_overridden
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.pulsed import PulsedDevice, WriteNoiseDevice
from ohmtorch.tracing.ops import Quantity, where
from ohmtorch.tracing.random import RandomStream

_MAX_ESTIMATION_STEPS = 10_000
#: Converged cells are removed from the iteration after this many steps.
_STEPS_PER_ROUND = 64


class ReferencedDevice(PulsedDevice):
    """The base class of devices whose weight is the cell's state minus a fixed reference.

    Steps and bounds apply to the state.

    Attributes:
        reference_mean: Mean of the reference that is subtracted from the state. Unit: normalized
            weight. Default: 0.0.
        reference_std: Device-to-device standard deviation of the reference. Unit: normalized
            weight. Default: 0.0.
        subtract_symmetry_point: Add each cell's symmetry point, the state at which its mean up
            and down steps are equal, to its reference. Unit: none. Default: False.
    """

    reference_mean: float = 0.0
    reference_std: NonNegative = 0.0
    subtract_symmetry_point: bool = False

    def compute_symmetry_point(self, cell: CellValues) -> Quantity:
        """Return the state at which the mean up and down steps of each `cell` are equal."""
        return self.estimate_symmetry_point(cell)

    def estimate_symmetry_point(self, cell: CellValues, step_count: int = -1) -> Quantity:
        """Find the symmetry point by applying pairs of mean up and down steps, from state 0.

        Args:
            cell: The per-cell values, as tensors.
            step_count: The number of pairs. If not positive, ten times the cell's number of
                states, up to 10,000.

        Returns:
            The final state of each cell.
        """
        min_step = cell.dwmin_up.abs().minimum(cell.dwmin_down.abs())
        state_counts = (cell.max_bound - cell.min_bound) / min_step
        step_counts = (10 * state_counts).nan_to_num(0).round().clamp(max=_MAX_ESTIMATION_STEPS)
        if step_count > 0:
            step_counts = torch.full_like(step_counts, step_count)
        states = torch.zeros_like(step_counts).flatten()
        active_indices = torch.arange(step_counts.numel(), device="cpu")
        up = torch.tensor(True, device="cpu")
        for first_step in range(0, int(step_counts.max()), _STEPS_PER_ROUND):
            active_cells = SimpleNamespace(
                **{name: value.flatten()[active_indices] for name, value in vars(cell).items()}
            )
            state = states[active_indices]
            step_limits = step_counts.flatten()[active_indices]
            for step_index in range(first_step, first_step + _STEPS_PER_ROUND):
                previous_state = state
                up_step = self.mean_step(state, up, active_cells)
                down_step = self.mean_step(state, ~up, active_cells)
                state = (state + (up_step + down_step)).where(step_index < step_limits, state)
            states[active_indices] = state
            active_indices = active_indices[(state - previous_state).abs() > 0]
            if len(active_indices) == 0:
                break
        return states.view_as(step_counts)

    def check_cells(self, cell: CellValues) -> None:
        has_reference = self.reference_mean or self.reference_std or self.subtract_symmetry_point
        self.require(
            hasattr(cell, "reference") or not has_reference,
            "reference_mean, reference_std and subtract_symmetry_point have no effect, because "
            "draw_cells assigns no cell.reference; call super().draw_cells(cell, draw)",
        )

    def draw_reference(self, cell: CellValues, draw: RandomStream) -> None:
        """Assign `cell.reference`, with random numbers from `draw`. Called by `draw_cells`."""
        cell.reference = self.reference_mean + self.reference_std * draw.normal()
        if self.subtract_symmetry_point:
            symmetry_point = self.compute_symmetry_point(cell).nan_to_num(0, 0, 0)
            cell.reference += where(_bounds_enclose_zero(cell), symmetry_point, 0.0)


def _bounds_enclose_zero(cell: CellValues) -> Quantity:
    return (cell.min_bound < 0) & (cell.max_bound > 0)


class SoftBoundsReferenceDevice(ReferencedDevice, WriteNoiseDevice):
    """A soft-bounds device that is read against a reference device (Rasch et al., 2024).

    The weight is the cell's state w minus a fixed reference. The response f of `PulsedDevice` is:

        f_up = 1 - w / max_bound
        f_down = 1 - w / min_bound

    Attributes:
        mult_noise: If True, the step noise is proportional to the step in the current state;
            otherwise to the step in state 0. Unit: none. Default: False.
        slope_up_dtod: Device-to-device standard deviation of the slope of the up response. It
            rescales the upper bound. Unit: fraction of the slope. Default: 0.0.
        slope_down_dtod: Device-to-device standard deviation of the slope of the down response.
            It rescales the lower bound. Unit: fraction of the slope. Default: 0.0.

    Example:
        >>> device = ohmtorch.SoftBoundsReferenceDevice(up_down=0.2, subtract_symmetry_point=True)
        >>> tile = ohmtorch.AnalogTile(2, 3, ohmtorch.SingleRPUConfig(device))
        >>> tile.get_hidden_parameters()["reference"].shape
        torch.Size([2, 3])
    """

    mult_noise: bool = False
    slope_up_dtod: NonNegative = 0.0
    slope_down_dtod: NonNegative = 0.0

    def draw_cells(self, cell: CellValues, draw: RandomStream) -> None:
        encloses_zero = _bounds_enclose_zero(cell)
        cell.max_bound /= where(encloses_zero, abs(1 + self.slope_up_dtod * draw.normal()), 1.0)
        cell.min_bound /= where(encloses_zero, abs(1 + self.slope_down_dtod * draw.normal()), 1.0)
        self.draw_reference(cell, draw)

    def compute_symmetry_point(self, cell: CellValues) -> Quantity:
        if is_overridden(self, SoftBoundsReferenceDevice, "response", "mean_step"):
            return super().compute_symmetry_point(cell)
        slope_sum = cell.dwmin_up / cell.max_bound - cell.dwmin_down / cell.min_bound
        return (cell.dwmin_up - cell.dwmin_down) / slope_sum

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        bound_magnitude = where(up, cell.max_bound, -cell.min_bound)
        return 1 - where(bound_magnitude > 0, where(up, w, -w) / bound_magnitude, 0.0)
