"""Pulsed SGD on one device per weight."""

from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, PulsedArray
from ohmtorch.algorithms.base import Algorithm
from ohmtorch.algorithms.gradient_writer import GradientWriter
from ohmtorch.algorithms.samples import Samples
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import RandomStream


class PulsedSGD(Algorithm):
    """Applies the gradient's pulses directly to the array that holds the weights."""

    def __init__(
        self, device: PulsedDevice, update: UpdateParameters, tiling: Tiling, has_bias_column: bool
    ) -> None:
        self.array = PulsedArray(device, tiling, "", EFFECTIVE_WEIGHT, has_bias_column)
        super().__init__(tiling, [self.array])
        self.writer = GradientWriter(
            name="sgd",
            tiling=tiling,
            update=update,
            apply_pulse=self.array.apply_pulse,
            propagate_nan=self.array.propagate_nan,
            load_granularity=self.array.load_granularity,
            apply_exact_change=self.array.apply_exact_change,
        )

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        self.writer.write_samples(operands, samples)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        self.writer.write_step(operands, change, sample_count)

    # The `PulseTarget` protocol, through which mixed precision writes

    def load_granularity(self, ctx: ElementContext) -> Quantity:
        return self.array.load_granularity(ctx)

    def apply_pulse(
        self, ctx: ElementContext, draw: RandomStream, up: Quantity, device_index: Quantity = None
    ) -> None:
        self.array.apply_pulse(ctx, draw, up)

    def propagate_nan(self, ctx: ElementContext) -> None:
        self.array.propagate_nan(ctx)
