"""The engine of all transfer algorithms, which processes a whole batch at a time.

The fast array does not depend on the later arrays. It therefore receives all samples first, and
each line is recorded whenever a visit is due. Then each cell's records pass through the rule, in
order, to the next array. The result equals that of the sample-by-sample recursion.
"""

from collections.abc import Sequence

from torch import Tensor

from ohmtorch.algorithms.arrays import PulsedArray, StateTensor
from ohmtorch.algorithms.gradient_writer import GradientWriter
from ohmtorch.algorithms.multi_array import MultiArrayAlgorithm
from ohmtorch.algorithms.samples import Samples, advance_rng_to_sample, load_learning_rate
from ohmtorch.algorithms.transfer.choppers import Chopper
from ohmtorch.algorithms.transfer.lines import Lines
from ohmtorch.algorithms.transfer.rule import TransferRule
from ohmtorch.algorithms.transfer.stage import Stage
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Quantity


class Transfer(MultiArrayAlgorithm):
    """Pulses gradients into the first array; each stage then transfers to the next array."""

    def __init__(
        self,
        settings: TransferRule,
        update: UpdateParameters,
        tiling: Tiling,
        has_bias_column: bool,
    ) -> None:
        super().__init__(settings.unit_cell_devices, settings.get_gammas(), tiling, has_bias_column)
        self.settings = settings
        self.fast_array = self.arrays[0]
        self.lines = Lines(tiling, are_columns=settings.transfer_columns)
        self.line_chopper: Chopper | None = None
        self.cross_chopper: Chopper | None = None
        self.stages: list[Stage] = []
        for index in reversed(range(len(self.arrays) - 1)):
            stage = Stage(
                index=index,
                settings=settings,
                source=self.arrays[index],
                target=self.arrays[index + 1],
                lines=self.lines,
                fast_inputs=self,
                next_stage=self.stages[0] if self.stages else None,
            )
            self.stages.insert(0, stage)
        self.digital_buffer_names = {
            settings.get_hidden_name(name, stage.index): buffer_name
            for stage in self.stages
            for name, (buffer_name, _) in stage.rule_fields.items()
        }
        self.writer = GradientWriter(
            name="fast",
            tiling=tiling,
            update=update,
            apply_pulse=self.fast_array.apply_pulse,
            propagate_nan=self.propagate_nan,
            load_granularity=self.load_granularity,
            load_rate=self.load_fast_rate,
            observer=self.stages[0].observer,
        )

    @property
    def resettable_arrays(self) -> Sequence[PulsedArray]:
        return [self.fast_array]

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        tensors = super().draw_state(seed)
        for stage in self.stages:
            tensors |= stage.draw_state(seed)
        return tensors

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        for start, stop in self._split_samples(samples.x.vector_count, batch_size):
            segment = samples.select_range(start, stop, self.tiling)
            segment_operands = self.prepare_segment(
                advance_rng_to_sample(operands, start), segment, stop - start, batch_size
            )
            self.writer.write_samples(segment_operands, segment)
            for stage in self.stages:
                stage.apply_transfers(segment_operands)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        """Write all of `change` first, and then make the transfers of `sample_count` samples."""
        for start, stop in self._split_samples(sample_count, batch_size=sample_count):
            segment_operands = self.prepare_segment(
                advance_rng_to_sample(operands, start), change, stop - start, sample_count
            )
            if start == 0:
                self.writer.write_step(segment_operands, change, sample_count)
            self.stages[0].record_all_visits(segment_operands)
            for stage in self.stages:
                stage.apply_transfers(segment_operands)

    def _split_samples(self, sample_count: int, batch_size: int) -> list[tuple[int, int]]:
        """Return `(start, stop)` of each segment of samples that is processed as a whole.

        With random lines or coupled reads, a segment may contain at most one event.
        """
        size = sample_count
        if self.settings.random_selection or self.stages[0].reader.is_coupled:
            size = min(stage.schedule.compute_min_period(batch_size) for stage in self.stages)
        return [(start, min(start + size, sample_count)) for start in range(0, sample_count, size)]

    def prepare_segment(
        self, operands: Operands, gradient: Samples | Tensor, sample_count: int, batch_size: int
    ) -> Operands:
        """Return `operands` with all that depends only on counters and on `gradient`.

        Args:
            gradient: The segment's samples, or the change of a digital step.
        """
        for stage in self.stages:
            operands = stage.schedule_visits(operands, sample_count, batch_size)
        return operands

    # Kernel functions

    def program_cell(self, ctx: ElementContext, weight: Quantity) -> None:
        draw = ctx.get_element_stream()
        for stage in self.stages:
            stage.source.program_weight(ctx, 0.0, draw)
            stage.clear_state(ctx)
        self.arrays[-1].program_weight(ctx, weight / self.gammas[-1], draw)
        self.sum_contributions(ctx)

    def load_fast_rate(self, ctx: ElementContext) -> Quantity:
        """Return the rate at which the fast array receives sample `ctx.step`."""
        return self.settings.compute_fast_rate(load_learning_rate(ctx))
