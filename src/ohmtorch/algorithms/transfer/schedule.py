"""Determines when each line is read for a transfer.

An event occurs once per period of samples, and reads the next lines of a tile in cyclic order. The
events depend only on counters, so a whole batch is scheduled before any of it runs.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor, make_state_tensor
from ohmtorch.algorithms.operands import SampleCount
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.errors import CudaError
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, maximum, minimum, to_float, to_int
from ohmtorch.tracing.random import is_capturing

#: The period of a stage that never transfers.
NEVER = 2**30
#: The value of `lines_per_event` with which each event reads the whole tile.
ALL_LINES = 2**31
_MAX_INT32 = 2**31 - 1
#: Stored state: the reads so far, the samples since the last event, and the last batch size. Each
#: line has a copy of its tile's counters, so that one kernel can read and advance them.
_COUNTERS = "reads", "progress", "batch"


class _LinePlan(NamedTuple):
    """The schedule of one line in one call. The fields index the plan tensor's first dimension."""

    #: How often the line is read.
    visit_count: Quantity
    #: How many of the tile's reads precede the line's first.
    read_offset: Quantity
    #: The index of the sample that the tile's first event follows.
    first_event_sample: Quantity
    period: Quantity
    #: The tile's reads before this call.
    previous_read_count: Quantity
    #: The tile's completed sweeps at the line's first visit.
    first_sweep: Quantity


@operand_group
class _ScheduleInputs(NamedTuple):
    #: The number of samples in the whole optimizer step.
    batch_size: int
    #: The samples between two events, if that is equal for all tiles.
    period: int | None = None
    #: Otherwise the period of each tile; (tiles on `Lines.cross_axis`, tiles on `Lines.axis`).
    period_table: Tensor | None = None


class Schedule:
    """Counts samples, and plans the reads that fall due.

    Args:
        prefix: The prefix of the buffer names.
        lines: The lines that are read.
        compute_period: Returns the samples between two events, given a tile's line count, its
            line length and the batch size.
        lines_per_event: The number of lines that one event reads.
        counts_batches: Whether the period is defined in batches, so that the progress through it
            is rescaled when the batch size changes.
        has_random_start: Whether each event starts at a random line. A call to `advance` may
            then contain at most one event.
    """

    def __init__(
        self,
        prefix: str,
        lines: Lines,
        compute_period: Callable[[int, int, int], int],
        lines_per_event: int,
        counts_batches: bool,
        has_random_start: bool = False,
    ) -> None:
        self.prefix = prefix
        self.lines = lines
        self.compute_period = compute_period
        self.lines_per_event = lines_per_event
        self.counts_batches = counts_batches
        self.has_random_start = has_random_start
        self._plan_name = prefix + "plan"
        self._plan_kernel = lines.make_kernel(prefix + "schedule", self._plan_line)

    def draw_state(self) -> dict[str, StateTensor]:
        return {
            self.prefix + name: make_state_tensor(self.lines.granularity, self.lines.tiling, 0)
            for name in _COUNTERS
        }

    def advance(self, operands: Operands, sample_count: int, batch_size: int) -> Operands:
        """Count the next samples of a batch, and return `operands` with their plan and count."""
        counters = operands[self.prefix + "reads"]
        plan = counters.new_empty(len(_LinePlan._fields), *counters.shape)
        operands = operands.extend_buffers({self._plan_name: plan})
        operands = operands.extend(SampleCount(sample_count))
        periods = self._tabulate_periods(batch_size)
        if len({period for row in periods for period in row}) == 1:
            inputs = _ScheduleInputs(batch_size, period=periods[0][0])
        else:
            period_table = _get_period_tensor(periods, counters.device)
            inputs = _ScheduleInputs(batch_size, period_table=period_table)
        self._plan_kernel(operands.extend(inputs))
        return operands

    def compute_max_visits(self, sample_count: int, batch_size: int) -> int:
        """Return an upper bound on the visits of any line within `sample_count` samples."""
        max_event_count = math.ceil(sample_count / self.compute_min_period(batch_size))
        min_line_count = min(self.lines.axis.sizes)
        max_read_count = max_event_count * min(self.lines_per_event, min_line_count)
        return math.ceil(max_read_count / min_line_count)

    def compute_min_period(self, batch_size: int) -> int:
        return min(map(min, self._tabulate_periods(batch_size)))

    def count_samples_to_event(self, buffers: Mapping[str, Tensor], period: int) -> int:
        """Return the samples until the next event, for a `period` that all tiles share.

        This reads a counter, and so synchronizes with a GPU.
        """
        progress = buffers[self.prefix + "progress"]
        if is_capturing(progress.device):
            raise CudaError(
                f"{self.prefix}every in samples cannot be captured; count it in batches"
            )
        return period - min(int(progress.max()), period - 1)

    def _tabulate_periods(self, batch_size: int) -> tuple[tuple[int, ...], ...]:
        line_counts = self.lines.axis.sizes
        return tuple(
            tuple(self.compute_period(count, line_length, batch_size) for count in line_counts)
            for line_length in self.lines.cross_axis.sizes
        )

    # Kernel functions that change the counters

    def clear_state(self, ctx: ElementContext) -> None:
        for name in _COUNTERS:
            ctx.store(self.prefix + name, self.lines.get_index(ctx), 0)

    def _plan_line(self, ctx: ElementContext) -> None:
        counters = ctx.get_cell({name: (self.prefix + name, None) for name in _COUNTERS})
        cross_tile, line = self.lines.get_index(ctx)
        first_line, line_count = ctx.get_tile_range(self.lines.are_columns)
        if ctx.has("period"):
            period = ctx.load("period")
        else:
            period = ctx.load("period_table", cross_tile, ctx.input_tile)
        progress = counters.progress
        if self.counts_batches:
            progress = progress * ctx.load("batch_size") // maximum(counters.batch, 1)
        progress = minimum(progress, period - 1)
        elapsed = progress + ctx.load("sample_count")
        previous_read_count = counters.reads
        read_count = elapsed // period * self._count_lines_per_event(ctx)
        cursor = previous_read_count
        if self.has_random_start:
            cursor = to_int(ctx.get_stream(*ctx.tile, 0).uniform() * to_float(line_count))
        read_offset = (line - first_line + line_count - cursor % line_count) % line_count
        plan = _LinePlan(
            visit_count=read_count // line_count + (read_offset < read_count % line_count),
            read_offset=read_offset,
            first_event_sample=period - 1 - progress,
            period=period,
            previous_read_count=previous_read_count,
            first_sweep=(previous_read_count + read_offset) // line_count,
        )
        for field_index, value in enumerate(plan):
            ctx.store(self._plan_name, (field_index, cross_tile, line), value)
        counters.reads = previous_read_count + read_count
        counters.progress = elapsed % period
        counters.batch = ctx.load("batch_size")

    # Kernel functions that read the plan of the present call

    def count_visits(self, ctx: ElementContext) -> Quantity:
        """Return how often this line is read."""
        return self._load_line_value(ctx, "visit_count")

    def count_events(self, ctx: ElementContext) -> Quantity:
        """Return the number of this tile's events."""
        read_count = self._count_reads_before(ctx, ctx.load("sample_count"))
        return read_count // self._count_lines_per_event(ctx)

    def load_read_offset(self, ctx: ElementContext) -> Quantity:
        """Return how many of the tile's reads precede this line's first."""
        return self._load_line_value(ctx, "read_offset")

    def find_visit_sample(self, ctx: ElementContext) -> Quantity:
        """Return the index of the sample that this line's visit `ctx.step` follows."""
        event_index = self.load_read_offset(ctx) + ctx.step * self.lines.load_line_count(ctx)
        if self.lines_per_event > 1:
            event_index = event_index // self._count_lines_per_event(ctx)
        with ctx.at_step(event_index):
            return self.find_event_sample(ctx)

    def find_event_sample(self, ctx: ElementContext) -> Quantity:
        """Return the index of the sample that this tile's event `ctx.step` follows."""
        first_sample = self._load_tile_value(ctx, "first_event_sample")
        return minimum(first_sample + ctx.step * self._load_tile_value(ctx, "period"), _MAX_INT32)

    def count_total_sweeps(self, ctx: ElementContext) -> Quantity:
        """Return the sweeps completed between `set_weights` and this line's visit `ctx.step`."""
        return self._load_line_value(ctx, "first_sweep") + ctx.step

    def count_previous_sweeps(self, ctx: ElementContext) -> Quantity:
        """Return the sweeps completed between `set_weights` and the start of this call."""
        return self._load_tile_value(ctx, "previous_read_count") // self.lines.load_line_count(ctx)

    def count_visits_before(self, ctx: ElementContext, sample_index: Quantity) -> Quantity:
        """Return this line's visits in this call before sample `sample_index`."""
        read_count = self._count_reads_before(ctx, sample_index)
        line_count = self.lines.load_line_count(ctx)
        return read_count // line_count + (self.load_read_offset(ctx) < read_count % line_count)

    def count_sweeps_before(self, ctx: ElementContext, sample_index: Quantity) -> Quantity:
        """Return the sweeps that end in this call before sample `sample_index`."""
        line_count = self.lines.load_line_count(ctx)
        cursor = self._load_tile_value(ctx, "previous_read_count") % line_count
        return (cursor + self._count_reads_before(ctx, sample_index)) // line_count

    def _count_reads_before(self, ctx: ElementContext, sample_index: Quantity) -> Quantity:
        period = self._load_tile_value(ctx, "period")
        first_sample = self._load_tile_value(ctx, "first_event_sample")
        event_count = (sample_index + period - 1 - first_sample) // period
        return event_count * self._count_lines_per_event(ctx)

    def _count_lines_per_event(self, ctx: ElementContext) -> Quantity:
        if self.lines_per_event == 1:
            return 1
        return minimum(self.lines.load_line_count(ctx), self.lines_per_event)

    def _load_line_value(self, ctx: ElementContext, name: str) -> Quantity:
        return ctx.load(self._plan_name, _LinePlan._fields.index(name), *self.lines.get_index(ctx))

    def _load_tile_value(self, ctx: ElementContext, name: str) -> Quantity:
        """Load a value that all lines of a tile share from its first line, as a uniform load."""
        field_index = _LinePlan._fields.index(name)
        return ctx.load(self._plan_name, field_index, *self.lines.get_first_index(ctx))


@functools.cache  # never evicted, because a captured CUDA graph keeps the address
@torch.inference_mode(False)
def _get_period_tensor(periods: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    return torch.tensor(periods, device=device)
