"""One stage of a transfer algorithm: from the recorded lines of one array to pulses on the next."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, PulsedArray, StateTensor
from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.transfer.line_reader import LineReader
from ohmtorch.algorithms.transfer.line_writer import LineWriter, PulseRequest
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.algorithms.transfer.rule import TransferRule
from ohmtorch.algorithms.transfer.schedule import Schedule
from ohmtorch.algorithms.transfer.visit import FastArrayInputs, TransferVisit
from ohmtorch.readout.parameters import disable_management
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, maximum, minimum, to_int, where
from ohmtorch.tracing.random import RandomStream
from ohmtorch.tracing.specs import CellwiseSpec, LineObserver


@operand_group
class _WriteCounts(NamedTuple):
    #: If a stage follows: scratch for each cell's completed writes; (rows, columns).
    write_counts: Tensor | None = None


class Stage:
    """Transfers from `source` to `target`.

    While `source` is being updated, `observer` records a cell's apparent weight at each visit.
    `apply_transfers` then passes each cell's records through the rule, in order.

    Args:
        index: The index of `source` among the arrays.
        next_stage: The stage that reads `target`, if any.
    """

    def __init__(
        self,
        index: int,
        settings: TransferRule,
        source: PulsedArray,
        target: PulsedArray,
        lines: Lines,
        fast_inputs: FastArrayInputs,
        next_stage: "Stage | None",
    ) -> None:
        self.index = index
        self.settings = settings
        self.source = source
        self.target = target
        self.lines = lines
        self.fast_inputs = fast_inputs
        self.next_stage = next_stage
        self.prefix = f"stage_{index}_"
        self.schedule = Schedule(
            prefix=self.prefix,
            lines=lines,
            compute_period=functools.partial(settings.compute_period, index),
            lines_per_event=settings.n_reads_per_transfer,
            counts_batches=settings.units_in_mbatch,
            has_random_start=settings.random_selection,
        )
        io = disable_management(settings.transfer_forward)
        self.reader = LineReader(self.prefix, io, lines, self.schedule.load_read_offset)
        self.writer = LineWriter(
            target,
            settings.transfer_update,
            lines,
            apply_exact_change=target.apply_exact_change,
            writes_single_pulses=settings.writes_single_pulses(),
        )
        #: The fields of the rule's `state` argument.
        self.rule_fields = {name: (self.prefix + "rule_" + name, None) for name in settings.state}
        #: False if the transfer rate is 0.
        self.is_enabled = bool(settings.compute_transfer_rate(1.0, index))
        # A coupled read depends on the whole tile, so every cell is recorded at every event.
        if self.reader.is_coupled:
            self._find_record_sample = self.schedule.find_event_sample
            self._count_records = self.schedule.count_events
        else:
            self._find_record_sample = self.schedule.find_visit_sample
            self._count_records = self.schedule.count_visits
        self.observer = LineObserver(lines.are_columns, self._find_record_sample, self._record_cell)
        self._records_name = self.prefix + "records"
        self._readings_name = self.prefix + "readings"

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        return self.schedule.draw_state() | self.reader.draw_state(seed)

    def schedule_visits(self, operands: Operands, sample_count: int, batch_size: int) -> Operands:
        """Advance the schedule, and return `operands` with its plan and memory for the records."""
        operands = self.schedule.advance(operands, sample_count, batch_size)
        max_visits = self.schedule.compute_max_visits(sample_count, batch_size)
        records = operands[EFFECTIVE_WEIGHT].new_empty(max_visits, *self.lines.tiling.shape)
        return operands.extend_buffers({self._records_name: records})

    def record_all_visits(self, operands: Operands) -> None:
        """Make all records now, for a source that receives no further pulses in this call."""
        self._record_kernel(operands)

    def apply_transfers(self, operands: Operands) -> None:
        """Apply the rule to the records and pulse `target`, recording it for the next stage."""
        if not self.is_enabled:
            if self.next_stage:
                self.next_stage.record_all_visits(operands)
            return
        records = operands[self._records_name]
        vector_count = min(self.settings.n_reads_per_transfer, self.lines.axis.max_tile_size)
        operands = self.reader.read_matrix(operands, records, vector_count, self._readings_name)
        if not (self.next_stage or self.settings.needs_line_abs_max()):
            self._fused_kernel(operands)
            return
        self._rule_kernel(operands)
        write_counts = records.new_empty(records.shape[1:]) if self.next_stage else None
        line_abs_max = self.lines.compute_abs_max(records)
        self._write_kernel(operands.extend(line_abs_max, _WriteCounts(write_counts)))

    @functools.cached_property
    def _record_kernel(self) -> CellwiseKernel:
        def record_if_due(ctx: ElementContext) -> None:
            with ctx.only_if(self._find_record_sample(ctx) < ctx.load("sample_count")):
                self._record_cell(ctx, ctx.get_element_stream())

        spec = CellwiseSpec(record_if_due, steps=self._count_records)
        return CellwiseKernel(self.prefix + "record", self.lines.tiling, spec)

    @functools.cached_property
    def _fused_kernel(self) -> CellwiseKernel:
        """The rule and the write in one pass, for writes that do not depend on other cells."""

        def transfer_record(ctx: ElementContext) -> PulseRequest:
            amount = self._compute_amount(ctx)
            return self._request_pulses(ctx, amount, abs(amount))

        return self._make_pulse_kernel("transfer", transfer_record, self.schedule.count_visits)

    @functools.cached_property
    def _rule_kernel(self) -> CellwiseKernel:
        def replace_record_by_amount(ctx: ElementContext) -> None:
            amount = self._compute_amount(ctx)
            ctx.store(self._records_name, (ctx.step, ctx.row, ctx.column), amount)

        spec = CellwiseSpec(replace_record_by_amount, steps=self.schedule.count_visits, chain=True)
        return CellwiseKernel(self.prefix + "rule", self.lines.tiling, spec)

    @functools.cached_property
    def _write_kernel(self) -> CellwiseKernel:
        """Writes the amounts that `_rule_kernel` has stored."""
        next_stage = self.next_stage
        if not next_stage:
            return self._make_pulse_kernel("write", self._write_amount, self.schedule.count_visits)

        def count_steps(ctx: ElementContext) -> Quantity:
            return self.schedule.count_visits(ctx) + next_stage._count_records(ctx)

        step = functools.partial(self._write_or_record, next_stage)
        return self._make_pulse_kernel("write", step, count_steps, chain=False)

    def _make_pulse_kernel(
        self,
        purpose: str,
        step: Callable[[ElementContext], PulseRequest],
        count_steps: Callable[[ElementContext], Quantity],
        chain: bool = True,
    ) -> CellwiseKernel:
        spec = self.writer.make_spec(step, count_steps, chain)
        return CellwiseKernel(self.prefix + purpose, self.lines.tiling, spec)

    # Kernel functions

    def clear_state(self, ctx: ElementContext) -> None:
        self.schedule.clear_state(ctx)
        for name in self.rule_fields:
            setattr(ctx.get_cell(self.rule_fields), name, 0.0)

    def compute_transfer_rate(self, learning_rate: Quantity) -> Quantity:
        return self.settings.compute_transfer_rate(learning_rate, self.index)

    def _record_cell(self, ctx: ElementContext, draw: RandomStream) -> None:
        """Store record `ctx.step`, and then apply `with_reset_prob`, with one draw per event."""
        weight = ctx.get_cell(self.source.fields).apparent
        ctx.store(self._records_name, (ctx.step, ctx.row, ctx.column), weight)
        if reset_probability := self.settings.with_reset_prob:
            is_read = ctx.step < self.schedule.count_visits(ctx)
            event_stream = ctx.get_stream(*ctx.tile, self.schedule.find_visit_sample(ctx))
            with ctx.only_if(is_read & (event_stream.uniform() < reset_probability)):
                self.source.reset_cell(ctx, draw, is_selected=True)

    def _load_record(self, ctx: ElementContext) -> Quantity:
        return ctx.load(self._records_name, ctx.step, ctx.row, ctx.column)

    def _compute_amount(self, ctx: ElementContext) -> Quantity:
        read = self.reader.read_cell(ctx, self._load_record(ctx), self._readings_name)
        visit = TransferVisit(self, ctx)
        return self.settings.compute_amount(read, ctx.get_cell(self.rule_fields), visit)

    def _request_pulses(
        self, ctx: ElementContext, amount: Quantity, line_abs_max: Quantity
    ) -> PulseRequest:
        rate = self.settings.write_rate(TransferVisit(self, ctx))
        return self.writer.request_pulses(ctx, amount, line_abs_max, rate)

    def _write_amount(self, ctx: ElementContext) -> PulseRequest:
        return self._request_pulses(ctx, self._load_record(ctx), self.lines.load_abs_max(ctx))

    def _write_or_record(self, next_stage: "Stage", ctx: ElementContext) -> PulseRequest:
        """Make this stage's next write or the next stage's next record, whichever is due first."""
        cell = ctx.get_cell({"write_count": ("write_counts", None)})
        write_count = where(ctx.step == 0, 0, to_int(cell.write_count))
        with ctx.at_step(write_count):
            write_sample = self.schedule.find_visit_sample(ctx)
        with ctx.at_step(ctx.step - write_count):
            is_write = write_sample <= next_stage._find_record_sample(ctx)
            with ctx.only_if(~is_write):
                next_stage._record_cell(ctx, ctx.get_element_stream())
        cell.write_count = write_count + is_write
        last_visit = self.schedule.count_visits(ctx) - 1
        with ctx.at_step(maximum(minimum(write_count, last_visit), 0)):
            request = self._write_amount(ctx)
        return request._replace(repeat_count=where(is_write, request.repeat_count, 0))
