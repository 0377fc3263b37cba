"""AGAD: analog gradient accumulation with a dynamic reference."""

from typing import ClassVar

from ohmtorch.algorithms.transfer.visit import TransferVisit
from ohmtorch.algorithms.ttv2 import ChoppedTransferCompound
from ohmtorch.config.base import NonNegative, Positive
from ohmtorch.tracing.context import Cell
from ohmtorch.tracing.ops import Quantity, clamp, minimum, to_float, where

#: Maps the rule's state to aihwkit's names of the hidden parameters.
_HIDDEN_NAMES = {
    "buffer": "buffered_FP_weight",
    "mean": "running_mean_weight",
    "reference": "past_mean_weight",
}


class DynamicTransferCompound(ChoppedTransferCompound):
    """AGAD: chopped TTv2 with a digitally estimated reference, so none has to be programmed.

    Each read y of the fast array updates the buffer H and a running mean M:

        H ← H + λ·c·o·(y − P),  M ← M + β·(y − M),  β = min(1, `tail_weightening`/K)

    The reference P is the value that M had when the chopper c last flipped, and K is
    `sweeps_per_flip`. The gain λ, the chopper o and the pulses are those of
    `ChoppedTransferCompound`. The slow device receives no pulses in the first K + 1 sweeps.

    Rasch et al., Nat. Commun. 15:7133, 2024.

    Attributes:
        in_chop_random: If False, c flips at regular intervals of K reads. Unit: none.
            Default: False.
        tail_weightening: The number of time constants of M in one chopper period. Unit: none.
            Default: 5.0.
        buffer_cap: If positive, the limit on what remains in H after a pulse. It needs
            `forget_buffer=False`. Unit: trains of transfer_update.desired_bl pulses.
            Default: 0.0.
        experimental_correct_accumulation: Whether λ is divided by the number of sweeps for which
            the fast array has accumulated since the last flip. Unit: none. Default: False.

    Example:
        >>> devices = [ohmtorch.SoftBoundsReferenceDevice()] * 2
        >>> cell = ohmtorch.DynamicTransferCompound(unit_cell_devices=devices)
        >>> ohmtorch.RPUConfig(cell).device.state
        ('buffer', 'mean', 'reference')
    """

    in_chop_random: bool = False
    tail_weightening: Positive = 5.0
    buffer_cap: NonNegative = 0.0
    experimental_correct_accumulation: bool = False

    state: ClassVar[tuple[str, ...]] = tuple(_HIDDEN_NAMES)

    def transfer(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity:
        chopper_period = self.sweeps_per_flip
        gain = self.compute_buffer_gain(visit)
        if self.experimental_correct_accumulation:
            accumulated_sweeps = to_float(visit.sweep % chopper_period + 1)
            gain = gain / minimum(accumulated_sweeps, 1 / visit.fast_granularity)
        state.reference = where(visit.flipped, state.mean, state.reference)
        self.add_to_buffer(state, gain * visit.sign * (read - state.reference))
        pulse_count = self.emit_pulses(state, threshold=1)
        if self.buffer_cap:
            limit = self.buffer_cap * self.transfer_update.desired_bl
            limited_buffer = clamp(state.buffer, -limit, limit)
            state.buffer = where(pulse_count != 0.0, limited_buffer, state.buffer)
        smoothing_factor = min(1.0, self.tail_weightening / chopper_period)
        state.mean = state.mean + smoothing_factor * (read - state.mean)
        # The multiplication by 0 preserves NaN.
        return where(visit.sweep <= chopper_period, 0.0 * pulse_count, pulse_count)

    def get_hidden_name(self, name: str, stage_index: int) -> str:
        return _HIDDEN_NAMES.get(name, name)

    def check(self) -> None:
        super().check()
        self.require(self.in_chop_prob, "in_chop_prob should be positive")
        self.require(
            not (self.buffer_cap and self.forget_buffer), "buffer_cap needs forget_buffer=False"
        )
