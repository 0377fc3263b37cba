"""Tiki-Taka, and the settings that all transfer algorithms share."""

import math
from typing import Annotated, ClassVar

from annotated_types import Ge

from ohmtorch.algorithms.base import Algorithm
from ohmtorch.algorithms.compound import UnitCell
from ohmtorch.algorithms.transfer.engine import Transfer
from ohmtorch.algorithms.transfer.schedule import NEVER
from ohmtorch.algorithms.transfer.visit import TransferVisit
from ohmtorch.algorithms.update import EXACT_PULSE_TYPES, UpdateParameters
from ohmtorch.config.base import NonNegative, Probability
from ohmtorch.config.dependencies import (
    Dependency,
    declare_dependencies,
    forbid_fields,
    require_magnitude,
)
from ohmtorch.layout.tiling import Tiling
from ohmtorch.readout.parameters import IOParameters
from ohmtorch.tracing.context import Cell
from ohmtorch.tracing.ops import Quantity


class TransferCompound(UnitCell):
    """Tiki-Taka: accumulates gradients on a fast array, and transfers them to a slow one.

    Gradients are pulsed into the first array, A. At regular intervals one line (a column or a
    row) of A is read, and the noisy result y is pulsed into the same line of the next array, C,
    at the transfer rate η_T:

        C ← C + η_T·y

    With more than two devices, each array transfers to the next one in the same way.

    To define another rule, override `transfer`, and list the names of its digital per-cell values
    in the class attribute `state`.

    Gokmen and Haensch, Front. Neurosci. 14:103, 2020.

    Attributes:
        gamma: Of n devices, device k contributes to the weight with the factor
            `gamma ** (n - 1 - k)`. With 0, only the last device contributes. Unit: none.
            Default: 0.0.
        gamma_vec: The factor of each device, which replaces `gamma`. Unit: none. Default: [].
        transfer_every: The period of the first array's transfers; 0 disables them. Each later
            array's period is longer by the factor line length / `n_reads_per_transfer`. Unit:
            batches or samples. Default: 1.0.
        no_self_transfer: Must be True, because the last device is never read. Unit: none.
            Default: True.
        transfer_every_vec: The period of each device, which replaces `transfer_every`. Unit:
            batches or samples. Default: [].
        units_in_mbatch: Whether periods count batches instead of samples. Unit: none.
            Default: True.
        n_reads_per_transfer: The number of consecutive lines of each tile that one transfer
            reads and writes. Unit: none. Default: 1.
        transfer_columns: Whether the lines are columns instead of rows. Unit: none.
            Default: True.
        with_reset_prob: The probability that a transfer resets the columns that it has read.
            Unit: probability. Default: 0.0.
        random_selection: Whether each transfer starts at a random line instead of the next one.
            Unit: none. Default: False.
        fast_lr: The learning rate of the fast array; 0 selects the optimizer's. Unit: none.
            Default: 1.0.
        transfer_lr: The transfer rate η_T. Unit: none. Default: 1.0.
        transfer_lr_vec: The transfer rate of each device, which replaces `transfer_lr`. Unit:
            none. Default: [].
        scale_transfer_lr: Whether the transfer rate is multiplied by the optimizer's learning
            rate. Unit: none. Default: True.
        scale_fast_lr: Whether `fast_lr` is multiplied by the optimizer's learning rate. Unit:
            none. Default: True.
        transfer_forward: How lines are read. Noise management and bound management are always
            off. Unit: none. Default: IOParameters().
        transfer_update: How lines are written. Unit: none. Default: UpdateParameters().

    Example:
        >>> devices = [ohmtorch.SoftBoundsDevice()] * 2
        >>> cell = ohmtorch.TransferCompound(unit_cell_devices=devices, gamma=0.5)
        >>> config = ohmtorch.RPUConfig(cell)
        >>> cell.get_gammas()
        [0.5, 1.0]
    """

    gamma: NonNegative = 0.0
    gamma_vec: list[float] = []
    transfer_every: float = 1.0
    no_self_transfer: bool = True
    transfer_every_vec: list[NonNegative] = []
    units_in_mbatch: bool = True
    n_reads_per_transfer: Annotated[int, Ge(1)] = 1
    transfer_columns: bool = True
    with_reset_prob: Probability = 0.0
    random_selection: bool = False
    fast_lr: NonNegative = 1.0
    transfer_lr: NonNegative = 1.0
    transfer_lr_vec: list[NonNegative] = []
    scale_transfer_lr: bool = True
    scale_fast_lr: bool = True
    transfer_forward: IOParameters = IOParameters()
    transfer_update: UpdateParameters = UpdateParameters()

    #: The names of the rule's digital per-cell values, which start at 0.
    state: ClassVar[tuple[str, ...]] = ()

    field_dependencies = declare_dependencies(
        Dependency("gamma", "gamma_vec", lambda cell: not cell.gamma_vec, "edit gamma_vec"),
        Dependency(
            "transfer_every",
            "transfer_every_vec",
            lambda cell: not cell.transfer_every_vec or getattr(cell, "auto_granularity", 0),
            "edit transfer_every_vec",
            replaces_value=True,
        ),
        Dependency(
            "transfer_lr",
            "transfer_lr_vec",
            lambda cell: not cell.transfer_lr_vec,
            "edit transfer_lr_vec",
            replaces_value=True,
        ),
        require_magnitude("scale_fast_lr", "fast_lr"),
        forbid_fields(
            "transfer_forward.*_management transfer_forward.nm_thres transfer_forward.*bm_*",
            "a transfer reads without management, so set a management to NONE",
        ),
        Dependency(
            "transfer_update.desired_bl",
            "transfer_update.pulse_type",
            lambda cell: cell.uses_train_length(),
            "choose a pulse_type other than NONE and NONE_WITH_DEVICE",
        ),
    )

    def transfer(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity:
        """Turn one read of one cell into a write. Subclasses override this rule.

        The method is traced and compiled, so use the functions of `ohmtorch.vocabulary` in it.

        Args:
            read: The noisy read of the cell's fast device.
            state: The cell's digital values, as attributes that can be assigned. The class
                attribute `state` lists their names.
            visit: The rates, granularities and random numbers of this transfer.

        Returns:
            The amount to write. The slow device changes by about `write_rate(visit)` times it.
        """
        return read

    def compute_amount(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity:
        """Call `transfer`, and limit its result to what can be written.

        Args:
            read: The noisy read of the cell's fast device.
            state: The cell's digital values.
            visit: The description of this transfer.

        Returns:
            The amount that is written.
        """
        return self.transfer(read, state, visit)

    def write_rate(self, visit: TransferVisit) -> Quantity:
        """Define the factor from the result of `transfer` to the slow device's weight change.

        Args:
            visit: The description of this transfer.

        Returns:
            The factor; for Tiki-Taka the transfer rate.
        """
        return visit.rate

    def uses_train_length(self) -> bool:
        """Return whether `transfer_update.desired_bl` affects a transfer."""
        return self.transfer_update.pulse_type not in EXACT_PULSE_TYPES

    def needs_line_abs_max(self) -> bool:
        """Return whether a cell's write depends on the largest amount on its line."""
        return self.transfer_update.is_managed

    def writes_single_pulses(self) -> bool:
        """Return whether each nonzero amount results in exactly one pulse."""
        return False

    def get_hidden_name(self, name: str, stage_index: int) -> str:
        """Name a digital value for `get_hidden_parameters`.

        Args:
            name: An entry of `state`.
            stage_index: The index of the device that is read.

        Returns:
            The key of the value among the hidden parameters.
        """
        return f"{name}_{stage_index}"

    def get_gammas(self) -> list[float]:
        """Return each device's factor in the weight, from `gamma_vec` or `gamma`."""
        last_index = len(self.unit_cell_devices) - 1
        powers = [self.gamma ** (last_index - index) for index in range(last_index + 1)]
        return self.gamma_vec or powers

    def compute_fast_rate(self, learning_rate: Quantity) -> Quantity:
        """Apply `fast_lr` and `scale_fast_lr`.

        Args:
            learning_rate: The optimizer's learning rate.

        Returns:
            The learning rate of the fast array; 0 if `learning_rate` is 0.
        """
        if not self.fast_lr:
            return learning_rate
        return self.fast_lr * (learning_rate if self.scale_fast_lr else learning_rate > 0.0)

    def compute_transfer_rate(self, learning_rate: Quantity, stage_index: int) -> Quantity:
        """Apply `transfer_lr`, `transfer_lr_vec` and `scale_transfer_lr`.

        Args:
            learning_rate: The optimizer's learning rate.
            stage_index: The index of the device that is read.

        Returns:
            The transfer rate; 0 if `learning_rate` is 0.
        """
        factor = self.transfer_lr_vec[stage_index] if self.transfer_lr_vec else self.transfer_lr
        return factor * (learning_rate if self.scale_transfer_lr else learning_rate > 0.0)

    def compute_period(
        self, stage_index: int, line_count: int, line_length: int, batch_size: int
    ) -> int:
        """Convert `transfer_every` or `transfer_every_vec` to samples, for one tile.

        Args:
            stage_index: The index of the device that is read.
            line_count: The number of lines in the tile.
            line_length: The number of cells in one line.
            batch_size: The number of samples in one optimizer step.

        Returns:
            The number of samples between two transfers; 2**30 if there are no transfers.
        """
        if self.transfer_every_vec:
            interval = self.transfer_every_vec[stage_index]
        else:
            stage_factor = line_length / min(self.n_reads_per_transfer, line_count)
            interval = self.transfer_every * stage_factor**stage_index
        if self.units_in_mbatch:
            period = math.ceil(interval * batch_size - 1e-9)
        else:
            period = math.floor(interval + 0.5)
        return min(period, NEVER) if period > 0 else NEVER

    def build(self, update: UpdateParameters, tiling: Tiling, has_bias_column: bool) -> Algorithm:
        self._require_pulses(update)
        return Transfer(self, update, tiling, has_bias_column)

    def check(self) -> None:
        count = len(self.unit_cell_devices)
        self.require(count >= 2, f"unit_cell_devices should have at least 2 devices, not {count}")
        for name in ("gamma_vec", "transfer_every_vec", "transfer_lr_vec"):
            length = len(getattr(self, name))
            self.require(length in (0, count), f"{name} should have {count} entries, not {length}")
        self.require(self.get_gammas()[-1], "the last entry of gamma_vec should not be 0")
        for interval in (self.transfer_every, *self.transfer_every_vec):
            self.require(
                self.units_in_mbatch or not 0 < interval < 0.5,
                f"transfer_every is {interval} samples, which rounds to 0",
            )
        self._check_period_sign()
        self.require(self.no_self_transfer, "no_self_transfer=False is not supported")
        self.require(
            self.transfer_columns or not self.with_reset_prob,
            "with_reset_prob needs transfer_columns",
        )
        self.require(
            all(device == self.unit_cell_devices[1] for device in self.unit_cell_devices[2:]),
            "all unit_cell_devices after the first should be equal",
        )

    def _check_period_sign(self) -> None:
        self.require(self.transfer_every >= 0, "transfer_every should not be negative")
