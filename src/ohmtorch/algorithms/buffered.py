"""Transfer rules in which a digital buffer filters the reads before they become pulses."""

from typing import ClassVar

from ohmtorch.algorithms.tiki_taka import TransferCompound
from ohmtorch.algorithms.transfer.visit import TransferVisit
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.config.base import Positive, Probability
from ohmtorch.config.overrides import is_overridden
from ohmtorch.tracing.context import Cell
from ohmtorch.tracing.ops import Quantity, clamp, trunc, where


class PulseTransferCompound(TransferCompound):
    """The base of transfer rules whose `transfer` returns a signed number of pulses.

    The result is truncated to an integer, and limited to `transfer_update.desired_bl` pulses. By
    default `state` has one value, `buffer`, on which `emit_pulses` operates. The transfer rate is
    multiplied by the ratio of the two devices' gamma factors, if both are positive.

    Attributes:
        step: The weight change that is requested for each pulse. Unit: granularity of the slow
            device. Default: 1.0.
        momentum: The fraction of the buffer that remains after a pulse. Unit: none. Default: 0.1.
        forget_buffer: If True, a pulse multiplies the whole buffer by `momentum`. If False, it
            subtracts `1 - momentum` times the emitted amount. Unit: none. Default: True.
        transfer_update: How lines are written. Unit: none. Default:
            UpdateParameters(desired_bl=1, update_bl_management=False, update_management=False).

    Example:
        >>> class ThresholdRule(ohmtorch.PulseTransferCompound):
        ...     def transfer(self, read, state, visit):
        ...         state.buffer = state.buffer + read
        ...         return self.emit_pulses(state, threshold=0.5)
        >>> cell = ThresholdRule(unit_cell_devices=[ohmtorch.SoftBoundsDevice()] * 2)
        >>> cell.writes_single_pulses()
        True
    """

    step: Positive = 1.0
    momentum: Probability = 0.1
    forget_buffer: bool = True
    transfer_update: UpdateParameters = UpdateParameters(
        desired_bl=1, update_bl_management=False, update_management=False
    )

    state: ClassVar[tuple[str, ...]] = ("buffer",)

    def emit_pulses(self, state: Cell, threshold: Quantity) -> Quantity:
        """Convert `state.buffer` to pulses, and reduce it as `forget_buffer` and `momentum` say.

        Args:
            state: The cell's digital values.
            threshold: The buffer value that corresponds to one pulse.

        Returns:
            `trunc(state.buffer / threshold)`, limited to `transfer_update.desired_bl` pulses.
        """
        pulse_count = self._limit_pulse_count(state.buffer / threshold)
        if self.forget_buffer:
            state.buffer = where(pulse_count != 0.0, self.momentum * state.buffer, state.buffer)
        else:
            state.buffer = state.buffer - (1 - self.momentum) * pulse_count * threshold
        return pulse_count

    def _limit_pulse_count(self, pulse_count: Quantity) -> Quantity:
        max_pulse_count = float(self.transfer_update.desired_bl)
        return clamp(trunc(pulse_count), -max_pulse_count, max_pulse_count)

    def compute_amount(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity:
        return self._limit_pulse_count(self.transfer(read, state, visit))

    def compute_transfer_rate(self, learning_rate: Quantity, stage_index: int) -> Quantity:
        source_gamma, target_gamma = self.get_gammas()[stage_index : stage_index + 2]
        ratio = source_gamma / target_gamma if source_gamma > 0 and target_gamma > 0 else 1.0
        return super().compute_transfer_rate(learning_rate, stage_index) * ratio

    def write_rate(self, visit: TransferVisit) -> Quantity:
        return self.step * visit.slow_granularity

    def needs_line_abs_max(self) -> bool:
        # With trains of one slot, each nonzero amount has magnitude 1, which is the maximum.
        has_custom_amount = is_overridden(self, PulseTransferCompound, "compute_amount")
        amounts_vary = self.transfer_update.desired_bl > 1 or has_custom_amount
        return super().needs_line_abs_max() and amounts_vary

    def uses_train_length(self) -> bool:
        return True

    def writes_single_pulses(self) -> bool:
        update = self.transfer_update
        if is_overridden(self, PulseTransferCompound, "compute_amount", "write_rate"):
            return False
        update_methods = "plan_train", "compute_probability", "count_pulses"
        if is_overridden(update, UpdateParameters, *update_methods):
            return False
        single_slot = UpdateParameters(desired_bl=1, pulse_type=update.pulse_type)
        differing_fields = {
            name for name, value in vars(single_slot).items() if value != getattr(update, name)
        }
        return self.step >= 1 and differing_fields <= {"update_management", "update_bl_management"}

    def get_hidden_name(self, name: str, stage_index: int) -> str:
        aihwkit_name = "buffered_FP_weight" if name == "buffer" else name
        return super().get_hidden_name(aihwkit_name, stage_index)

    def check(self) -> None:
        super().check()
        self.require(not self.with_reset_prob, "with_reset_prob cannot be combined with a buffer")


class BufferedTransferCompound(PulseTransferCompound):
    """Tiki-Taka with a digital buffer, which filters the noise of the fast array.

    Each read y of the fast array is added to the buffer H at the transfer rate η_T:

        H ← H + η_T·y

    Where |H| reaches `thres_scale` times the slow device's granularity, that device receives a
    pulse, and H is reduced.

    Gokmen, Front. Artif. Intell. 4:699148, 2021.

    Attributes:
        thres_scale: The threshold of the buffer. Unit: granularity of the slow device.
            Default: 1.0.

    Example:
        >>> devices = [ohmtorch.SoftBoundsDevice()] * 2
        >>> cell = ohmtorch.BufferedTransferCompound(unit_cell_devices=devices, thres_scale=2.0)
        >>> ohmtorch.RPUConfig(cell).device.state
        ('buffer',)
    """

    thres_scale: Positive = 1.0

    def transfer(self, read: Quantity, state: Cell, visit: TransferVisit) -> Quantity:
        state.buffer = state.buffer + visit.rate * read
        return self.emit_pulses(state, threshold=self.thres_scale * visit.slow_granularity)
