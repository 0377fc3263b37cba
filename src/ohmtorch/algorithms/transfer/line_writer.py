"""The pulsed update of a single line, whose other operand is a one-hot vector."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.algorithms.update import EXACT_PULSE_TYPES, UpdateParameters
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.ops import Quantity, ceil, is_finite, to_float, where
from ohmtorch.tracing.random import RandomStream
from ohmtorch.tracing.specs import CellwiseSpec

#: A round of time slots uses one call of the random number generator, which gives four uniforms.
_SLOTS_PER_ROUND = 4


class PulseTarget(Protocol):
    """An array, or a cell of several devices, that receives pulses."""

    def load_granularity(self, ctx: ElementContext) -> Quantity: ...

    @property
    def apply_pulse(self) -> Callable[..., None]:
        """Takes `(ctx, draw, up)`, and for a cell of several devices also the device index."""

    def propagate_nan(self, ctx: ElementContext) -> None: ...


class PulseRequest(NamedTuple):
    """One cell's part of a line's write. It is the result of a `CellwiseSpec.step`."""

    #: The number of pulses, or for stochastic trains the number of rounds of time slots.
    repeat_count: Quantity
    train_length: Quantity
    #: The firing probability of the line that is written.
    line_probability: Quantity
    #: The signed firing probability of the crossing line. Without a train, the change itself.
    cell_value: Quantity


class LineWriter:
    """Provides the parts of a cellwise kernel that writes lines.

    Args:
        target: The receiver of the pulses.
        update: The settings of the write.
        lines: The lines that are written.
        apply_exact_change: Replaces the pulses under the exact pulse types.
        writes_single_pulses: A guarantee that each nonzero amount results in exactly one pulse.
    """

    def __init__(
        self,
        target: PulseTarget,
        update: UpdateParameters,
        lines: Lines,
        apply_exact_change: Callable[[ElementContext, RandomStream, Quantity], None] | None = None,
        writes_single_pulses: bool = False,
    ) -> None:
        self.target = target
        self.update = update
        self.lines = lines
        self.apply_exact_change = apply_exact_change
        self.writes_single_pulses = writes_single_pulses
        self.is_exact = update.pulse_type in EXACT_PULSE_TYPES
        self.draws_trains = update.is_stochastic and not writes_single_pulses

    def make_spec(
        self,
        step: Callable[[ElementContext], tuple[Quantity, ...]],
        count_steps: Callable[[ElementContext], Quantity],
        chain: bool = False,
    ) -> CellwiseSpec:
        """`step` returns a `PulseRequest`, optionally followed by a device index."""
        return CellwiseSpec(
            step,
            self._apply_pulse,
            steps=count_steps,
            single_pulses=self.writes_single_pulses,
            chain=chain,
            count_round_pulses=self._count_coincidences if self.draws_trains else None,
        )

    # Kernel functions

    def request_pulses(
        self, ctx: ElementContext, amount: Quantity, line_abs_max: Quantity, rate: Quantity
    ) -> PulseRequest:
        """Request a change of `rate * amount`. `line_abs_max` is the line's largest amount."""
        if self.is_exact or self.writes_single_pulses:
            return PulseRequest(
                repeat_count=amount != 0.0,
                train_length=1.0,
                line_probability=1.0,
                cell_value=rate * amount,
            )
        update = self.update
        is_column = self.lines.are_columns
        granularity = self.target.load_granularity(ctx)
        if is_column:
            length, line_gain, cell_gain = update.plan_train(rate, granularity, 1.0, line_abs_max)
        else:
            length, cell_gain, line_gain = update.plan_train(rate, granularity, line_abs_max, 1.0)
        line_stream = self.lines.get_stream(ctx)
        line_probability = update.compute_probability(1.0, line_gain, is_column, line_stream)
        cell_stream = ctx.get_element_stream()
        cell_probability = update.compute_probability(amount, cell_gain, not is_column, cell_stream)
        if self.draws_trains:
            count = where(cell_probability != 0.0, ceil(length * (1 / _SLOTS_PER_ROUND)), 0.0)
        else:
            count = update.count_pulses(length, line_probability, cell_probability)
        # An amount that is not finite takes one pulse, which propagates NaN.
        is_valid = is_finite(amount)
        return PulseRequest(
            repeat_count=where(is_valid, count, 1.0),
            train_length=length,
            line_probability=line_probability,
            cell_value=where(is_valid, cell_probability, amount),
        )

    def _count_coincidences(
        self,
        ctx: ElementContext,
        round_index: Quantity,
        train_length: Quantity,
        line_probability: Quantity,
        cell_value: Quantity,
        *device_index: Quantity,
    ) -> Quantity:
        """Return the number of slots in this round in which both of the cell's lines fire."""
        line_stream = self.lines.get_stream(ctx, round_index)
        cell_stream = ctx.get_stream(ctx.row, ctx.column, ctx.step, round_index)
        remaining_slots = train_length - to_float(round_index * _SLOTS_PER_ROUND)
        count = 0.0
        for slot in range(_SLOTS_PER_ROUND):
            line_fires = (remaining_slots > slot) & (line_stream.uniform() < line_probability)
            count = count + (line_fires & (cell_stream.uniform() < abs(cell_value)))
        return where(is_finite(cell_value), count, 1.0)

    def _apply_pulse(
        self,
        ctx: ElementContext,
        draw: RandomStream,
        train_length: Quantity,
        line_probability: Quantity,
        cell_value: Quantity,
        *device_index: Quantity,
    ) -> None:
        if self.is_exact:
            assert self.apply_exact_change
            self.apply_exact_change(ctx, draw, cell_value)
        else:
            self.target.apply_pulse(ctx, draw, cell_value > 0.0, *device_index)
        with ctx.only_if(~is_finite(cell_value)):
            self.target.propagate_nan(ctx)
