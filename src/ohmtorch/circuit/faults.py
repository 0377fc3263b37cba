"""Stuck devices. The faults of a cell are packed into one int64, with two bits for each device."""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from ohmtorch.config.base import Probability, Settings
from ohmtorch.tracing.ops import Quantity, where
from ohmtorch.tracing.random import RandomStream

#: Two bits for each device and one sentinel bit fill a non-negative int64.
MAX_DEVICES_PER_CELL = 31


class Fault(enum.IntEnum):
    """The state of one device in the fault map of `Tile.set_faults` and `Tile.get_faults`.

    Attributes:
        NONE: The device works.
        LOW: The device is stuck at `g_min`.
        HIGH: The device is stuck at `g_max`.
        OPEN: The device carries no current.

    Example:
        >>> faults = torch.zeros(2, 4, 8, dtype=torch.long)  # (devices, outputs, inputs)
        >>> faults[0, 3, 5] = ohmtorch.Fault.OPEN
    """

    NONE = 0
    LOW = 1
    HIGH = 2
    OPEN = 3


class FaultParameter(Settings):
    """The probabilities of random faults, which are independent between devices.

    A stuck device has no noise and does not drift. Faults are drawn at each programming, and in
    training mode at each call. The probabilities must add up to at most 1.

    Attributes:
        stuck_low: Probability that a device is stuck at `g_min`. Unit: none. Default: 0.0.
        stuck_high: Probability that a device is stuck at `g_max`. Unit: none. Default: 0.0.
        stuck_open: Probability that a device carries no current. Unit: none. Default: 0.0.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig(faults=ohmtorch.FaultParameter(stuck_low=0.01))
        >>> config.faults.is_enabled
        True
    """

    stuck_low: Probability = 0.0
    stuck_high: Probability = 0.0
    stuck_open: Probability = 0.0

    @property
    def is_enabled(self) -> bool:
        """Whether any probability is above 0."""
        return any(vars(self).values())

    def check(self) -> None:
        total = sum(vars(self).values())
        self.require(
            total <= 1 + 1e-9,
            f"stuck_low, stuck_high and stuck_open add up to {total}, which is above 1",
        )

    def draw_faults(
        self, device_count: int, existing_faults: Quantity, draw: RandomStream
    ) -> Quantity:
        """Draw the faults of one cell, inside a kernel function.

        Args:
            device_count: Number of devices in the cell.
            existing_faults: Packed faults, which take precedence over the random ones.
            draw: Source of one uniform sample for each device.

        Returns:
            The packed faults, with two bits for each device.
        """
        probabilities = self.stuck_low, self.stuck_high, self.stuck_open
        faults = existing_faults
        for shift in range(0, 2 * device_count, 2):
            sample = draw.uniform()
            fault = 0
            cumulative = 0.0
            for fault_code, probability in enumerate(probabilities, start=1):
                is_selected = (sample >= cumulative) & (sample < cumulative + probability)
                fault = where(is_selected, fault_code, fault)
                cumulative += probability
            is_working = (existing_faults >> shift) & 3 == 0
            faults = faults | where(is_working, fault << shift, 0)
        return faults


def pack_faults(device_faults: Tensor) -> Tensor:
    """Pack a map of shape (devices, outputs, inputs) into one integer for each cell.

    A cell with any fault gets a sentinel bit above its last device, which records the device count.
    """
    device_count = len(device_faults)
    shifts = 2 * torch.arange(device_count, device=device_faults.device)
    faults = (device_faults.long() << shifts[:, None, None]).sum(0)
    sentinel = (faults != 0).long() << (2 * device_count)
    return faults | sentinel


def matches_device_count(faults: Tensor, device_count: int) -> bool:
    """Whether the sentinel bits of packed `faults` agree with `device_count`."""
    return bool(((faults == 0) | (faults >> (2 * device_count) == 1)).all())


def unpack_faults(faults: Tensor, device_count: int) -> list[Tensor]:
    """Return one matrix of `Fault` values for each device."""
    return [(faults >> (2 * index)) & 3 for index in range(device_count)]


def apply_faults(
    conductances: Sequence[Tensor], faults: Tensor, g_min: float, g_max: float
) -> list[Tensor]:
    """Return copies of `conductances` in which each faulty device has its stuck value."""
    device_faults = unpack_faults(faults, len(conductances))
    return [
        conductance.masked_fill(fault == Fault.LOW, g_min)
        .masked_fill_(fault == Fault.HIGH, g_max)
        .masked_fill_(fault == Fault.OPEN, 0)
        for conductance, fault in zip(conductances, device_faults, strict=True)
    ]
