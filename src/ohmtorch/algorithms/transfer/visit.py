"""The `visit` argument of a transfer rule."""

from typing import Protocol

from ohmtorch.algorithms.arrays import PulsedArray
from ohmtorch.algorithms.samples import load_learning_rate
from ohmtorch.algorithms.transfer.choppers import Chopper
from ohmtorch.algorithms.transfer.schedule import Schedule
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.ops import Quantity, minimum, to_float
from ohmtorch.tracing.random import RandomStream


class FastArrayInputs(Protocol):
    """The rate and the signs with which the fast array receives gradients."""

    #: The signs of the lines that are read, and of the lines that cross them.
    line_chopper: Chopper | None
    cross_chopper: Chopper | None

    def load_fast_rate(self, ctx: ElementContext) -> Quantity: ...


class VisitedStage(Protocol):
    """The parts of a `Stage` that a visit exposes."""

    source: PulsedArray
    target: PulsedArray
    schedule: Schedule
    fast_inputs: FastArrayInputs

    def compute_transfer_rate(self, learning_rate: Quantity) -> Quantity: ...


class TransferVisit:
    """Describes the read that a call of `TransferCompound.transfer` processes.

    The properties are lazy: a kernel computes only those that the rule uses.

    Attributes:
        draw: Random numbers for this cell and visit.
    """

    def __init__(self, stage: VisitedStage, ctx: ElementContext) -> None:
        self._stage = stage
        self._ctx = ctx
        self.draw: RandomStream = ctx.get_element_stream()

    @property
    def rate(self) -> Quantity:
        """The transfer rate, from `transfer_lr` and the optimizer's learning rate."""
        return self._stage.compute_transfer_rate(load_learning_rate(self._ctx))

    @property
    def fast_rate(self) -> Quantity:
        """The rate at which the fast array received the last sample before the read."""
        ctx = self._ctx
        last_sample = ctx.load("sample_count") - 1
        with ctx.at_step(minimum(self._stage.schedule.find_visit_sample(ctx), last_sample)):
            return self._stage.fast_inputs.load_fast_rate(ctx)

    @property
    def fast_granularity(self) -> Quantity:
        """The weight change of one pulse on the device that was read."""
        return self._stage.source.load_granularity(self._ctx)

    @property
    def slow_granularity(self) -> Quantity:
        """The weight change of one pulse on the device that will be written."""
        return self._stage.target.load_granularity(self._ctx)

    @property
    def lines(self) -> Quantity:
        """The number of lines that this tile's transfers cycle through, as a float."""
        return to_float(self._stage.schedule.lines.load_line_count(self._ctx))

    @property
    def sweep(self) -> Quantity:
        """The number of completed sweeps over all lines since the weights were set."""
        return self._stage.schedule.count_total_sweeps(self._ctx)

    @property
    def sign(self) -> Quantity:
        """The product of the cell's chopper signs before the read; 1 without choppers."""
        ctx = self._ctx
        fast_inputs = self._stage.fast_inputs
        sign = 1.0
        if fast_inputs.line_chopper:
            sign = fast_inputs.line_chopper.load_sign_after(ctx, ctx.step)
        if fast_inputs.cross_chopper:
            sweep_count = self.sweep - self._stage.schedule.count_previous_sweeps(ctx)
            sign = sign * fast_inputs.cross_chopper.load_sign_after(ctx, sweep_count)
        return sign

    @property
    def flipped(self) -> Quantity:
        """Whether the line's chopper flipped at its previous visit; False without a chopper."""
        ctx = self._ctx
        chopper = self._stage.fast_inputs.line_chopper
        if not chopper:
            return False
        return chopper.load_sign_after(ctx, ctx.step) != chopper.load_sign_after(ctx, ctx.step - 1)
