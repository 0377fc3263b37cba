"""Exact updates of ideal devices."""

from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, IdealArray
from ohmtorch.algorithms.base import Algorithm
from ohmtorch.algorithms.samples import Samples, add_gradient
from ohmtorch.devices.ideal import Device
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.operands import Operands

_add_in_place = host_step(Tensor.add_)


class IdealUpdate(Algorithm):
    """Floating-point SGD: subtracts the learning rate times the gradient from the weights."""

    is_pulsed = False
    updates_mirror = False

    def __init__(self, device: Device, tiling: Tiling) -> None:
        array = IdealArray(device, tiling, prefix="", apparent_name=EFFECTIVE_WEIGHT)
        super().__init__(tiling, [array])

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        add_gradient(operands[EFFECTIVE_WEIGHT], operands, samples, self.tiling, sign=-1)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        _add_in_place(operands[EFFECTIVE_WEIGHT], change)
