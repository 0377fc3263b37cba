"""The interface between the transfer engine and the settings that define a rule."""

from typing import ClassVar, Protocol

from ohmtorch.algorithms.transfer.visit import TransferVisit
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.readout.parameters import IOParameters
from ohmtorch.tracing.context import Cell
from ohmtorch.tracing.ops import Quantity


class TransferRule(Protocol):
    """What the engine uses of a `TransferCompound`, where all members are documented."""

    state: ClassVar[tuple[str, ...]]
    unit_cell_devices: list[PulsedDevice]
    units_in_mbatch: bool
    n_reads_per_transfer: int
    transfer_columns: bool
    with_reset_prob: float
    random_selection: bool
    transfer_forward: IOParameters
    transfer_update: UpdateParameters

    def compute_amount(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity: ...

    def write_rate(self, visit: TransferVisit) -> Quantity: ...

    def compute_fast_rate(self, learning_rate: Quantity) -> Quantity: ...

    def compute_transfer_rate(self, learning_rate: Quantity, stage_index: int) -> Quantity: ...

    def compute_period(
        self, stage_index: int, line_count: int, line_length: int, batch_size: int
    ) -> int: ...

    def get_gammas(self) -> list[float]: ...

    def get_hidden_name(self, name: str, stage_index: int) -> str: ...

    def needs_line_abs_max(self) -> bool: ...

    def writes_single_pulses(self) -> bool: ...
