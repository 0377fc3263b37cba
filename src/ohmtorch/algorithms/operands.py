"""Operand groups that a crossbar passes to its algorithm, or that several algorithms share."""

from typing import NamedTuple

from torch import Tensor

from ohmtorch.tracing.operands import operand_group


@operand_group
class MappingScales(NamedTuple):
    #: The factor from stored weights to the layer's, (column tiles, rows); None if all are 1.
    scales: Tensor | None = None


@operand_group
class DigitalScales(NamedTuple):
    """The learned factors around the analog product, as a forward pass has used them."""

    #: On the outputs, drift compensation included; (column tiles, rows).
    output_scales: Tensor | None = None
    #: The limit of the inputs, which also divides them; (row tiles, column tiles).
    input_range: Tensor | None = None


@operand_group
class LearningRate(NamedTuple):
    """In an update, exactly one of `rate` and `rate_tensor` is set."""

    #: The learning rate as a host number.
    rate: float | None = None
    #: The learning rate as one float32 element on the crossbar's device.
    rate_tensor: Tensor | None = None
    #: Under `weight_scaling_lr_compensation`: each tile's mean mapping scale.
    mean_scale: Tensor | None = None


@operand_group
class SampleCount(NamedTuple):
    #: The number of samples that the present call processes.
    sample_count: int


@operand_group
class WeightMirror(NamedTuple):
    #: The layer's weight as a matrix, if pulses are to write it too.
    layer_weight: Tensor | None = None


@operand_group
class ChangeFlag(NamedTuple):
    #: If set, a kernel exits early unless its first element is 1, which avoids a synchronization.
    changed: Tensor | None = None


@operand_group
class WeightTarget(NamedTuple):
    """For `Algorithm.set_weights`."""

    #: In the layer's units. Under a `ChangeFlag` it receives the resulting effective weights.
    target: Tensor | None = None
    #: Receives the final value of `target`.
    target_copy: Tensor | None = None


@operand_group
class RescaleFactors(NamedTuple):
    """For `Algorithm.rescale`; both are (column tiles, rows)."""

    #: Weights are clipped to this magnitude first.
    limits: Tensor
    #: Multiplies the clipped weights.
    factors: Tensor


@operand_group
class DecayFactor(NamedTuple):
    #: Multiplies each cell's decay rate in one step of decay.
    alpha: float | None = None


@operand_group
class ResetRange(NamedTuple):
    """For `Algorithm.reset`."""

    #: The index of the first column within each tile.
    start: int
    #: The number of columns, which wrap around at the tile's edge; infinity selects all.
    column_count: float
    #: The probability that a cell in these columns is reset.
    probability: float
