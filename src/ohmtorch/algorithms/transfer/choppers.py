"""Choppers: per-line signs that flip from time to time, so that an offset in the reads cancels."""

from collections.abc import Callable

from ohmtorch.algorithms.arrays import StateTensor, make_state_tensor
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Quantity, where


class Chopper:
    """One sign for each line, which may flip at each tick: a visit, or the end of a sweep.

    The signs after all ticks of a call are tabulated before its samples are applied.

    Args:
        name: The name of the buffer that holds the signs.
        lines: The lines that the signs apply to.
        count_ticks: Returns a line's number of ticks in the present call.
        should_flip: Returns whether the sign flips at tick `ctx.step`.
    """

    def __init__(
        self,
        name: str,
        lines: Lines,
        count_ticks: Callable[[ElementContext], Quantity],
        should_flip: Callable[[ElementContext], Quantity],
    ) -> None:
        self.name = name
        self.lines = lines
        self.count_ticks = count_ticks
        self.should_flip = should_flip
        #: The buffer with the signs before the last tick.
        self._previous_name = name + "_before"
        #: Entry k + 1 holds the signs after k ticks, and entry 0 the previous signs.
        self._table_name = name + "_table"
        self._table_kernel = lines.make_kernel(
            name, self._tabulate_sign, count_steps=lambda ctx: count_ticks(ctx) + 1, chain=True
        )

    def draw_state(self) -> dict[str, StateTensor]:
        return {
            name: make_state_tensor(self.lines.granularity, self.lines.tiling, 1.0)
            for name in (self.name, self._previous_name)
        }

    def advance(self, operands: Operands, max_tick_count: int) -> Operands:
        """Apply the ticks of this call, and return `operands` with the table of signs."""
        signs = operands[self.name]
        table = signs.new_empty(max_tick_count + 2, *signs.shape)
        operands = operands.extend_buffers({self._table_name: table})
        self._table_kernel(operands)
        return operands

    # Kernel functions

    def clear_state(self, ctx: ElementContext) -> None:
        ctx.store(self.name, self.lines.get_index(ctx), 1.0)
        ctx.store(self._previous_name, self.lines.get_index(ctx), 1.0)

    def load_sign(self, ctx: ElementContext) -> Quantity:
        """Return the stored sign, which is the one after all ticks."""
        return ctx.load(self.name, *self.lines.get_index(ctx))

    def load_sign_after(self, ctx: ElementContext, tick_count: Quantity) -> Quantity:
        """Return the sign after `tick_count` ticks of this call; -1 is one tick before the call."""
        return ctx.load(self._table_name, tick_count + 1, *self.lines.get_index(ctx))

    def _tabulate_sign(self, ctx: ElementContext) -> None:
        sign = ctx.get_cell({"current": (self.name, None), "previous": (self._previous_name, None)})
        line_index = self.lines.get_index(ctx)
        ctx.store(self._table_name, (ctx.step + 1, *line_index), sign.current)
        with ctx.only_if(ctx.step == 0):
            ctx.store(self._table_name, (0, *line_index), sign.previous)
        with ctx.only_if(ctx.step < self.count_ticks(ctx)):
            sign.previous = sign.current
            sign.current = where(self.should_flip(ctx), -sign.current, sign.current)
