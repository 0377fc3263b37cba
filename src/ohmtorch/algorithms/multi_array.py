"""The base of algorithms whose effective weight is a weighted sum of several arrays."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, PulsedArray, StateTensor, make_state_tensor
from ohmtorch.algorithms.base import Algorithm, CellwiseKernel
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.specs import CellwiseSpec

_EFFECTIVE_WEIGHT_FIELDS = {"weight": (EFFECTIVE_WEIGHT, None)}


class MultiArrayAlgorithm(Algorithm):
    """The effective weight is the sum of `gammas[k]` times the apparent weight of array k."""

    arrays: Sequence[PulsedArray]

    def __init__(
        self,
        devices: Sequence[PulsedDevice],
        gammas: Sequence[float],
        tiling: Tiling,
        has_bias_column: bool,
    ) -> None:
        self.gammas = gammas
        #: Whether the sum has a single term with factor 1. That array then uses the buffer itself.
        self.has_single_visible_array = [gamma for gamma in gammas if gamma] == [1]
        self.updates_mirror = self.has_single_visible_array
        arrays = []
        for index, (device, gamma) in enumerate(zip(devices, gammas, strict=True)):
            prefix = f"device_{index}_"
            is_effective_weight = self.has_single_visible_array and gamma
            apparent_name = EFFECTIVE_WEIGHT if is_effective_weight else prefix + "weight"
            arrays.append(PulsedArray(device, tiling, prefix, apparent_name, has_bias_column))
        super().__init__(tiling, arrays)
        #: Maps the hidden parameter name of each digital per-cell value to its buffer name.
        self.digital_buffer_names: dict[str, str] = {}

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        zeros = {
            name: make_state_tensor(Granularity.CELL, self.tiling)
            for name in (EFFECTIVE_WEIGHT, *self.digital_buffer_names.values())
        }
        return zeros | super().draw_state(seed)

    def update_effective_weights(self, operands: Operands) -> None:
        if not self.has_single_visible_array:
            self._sum_kernel(operands)

    @functools.cached_property
    def _sum_kernel(self) -> CellwiseKernel:
        return CellwiseKernel("show", self.tiling, CellwiseSpec(self.sum_contributions))

    def get_persistent_weights(self, buffers: Mapping[str, Tensor]) -> Tensor:
        terms = [
            gamma * array.get_persistent_weights(buffers)
            for gamma, array in zip(self.gammas, self.arrays, strict=True)
        ]
        return torch.stack(terms).sum(0)

    def get_hidden_parameters(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = {}
        for index, array in enumerate(self.arrays):
            for name, value in array.get_hidden_parameters(buffers).items():
                values[f"{name}_{index}"] = value
            values[f"hidden_weights_{index}"] = buffers[array.apparent_name]
        for hidden_name, buffer_name in self.digital_buffer_names.items():
            values[hidden_name] = buffers[buffer_name]
        return values

    def set_hidden_parameters(
        self, buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]
    ) -> None:
        for index, array in enumerate(self.arrays):
            names = array.get_hidden_parameters(buffers)
            array_values = {name: values[f"{name}_{index}"] for name in names}
            array.set_hidden_parameters(buffers, array_values, values[f"hidden_weights_{index}"])
        for hidden_name, buffer_name in self.digital_buffer_names.items():
            buffers[buffer_name].copy_(values[hidden_name])
        self.invalidate_aging_kernels()

    # Kernel functions

    def load_granularity(self, ctx: ElementContext) -> Quantity:
        """Return the arrays' mean granularity. Gradient pulses assume it for every array."""
        return sum(array.load_granularity(ctx) for array in self.arrays) / float(len(self.arrays))

    def propagate_nan(self, ctx: ElementContext) -> None:
        for array in self.arrays:
            array.propagate_nan(ctx)

    def compute_contribution(self, ctx: ElementContext, array_index: int) -> Quantity:
        """Return one array's term of the effective weight."""
        return self.gammas[array_index] * ctx.get_cell(self.arrays[array_index].fields).apparent

    def sum_contributions(self, ctx: ElementContext) -> None:
        """Recompute the effective weight of one cell."""
        if self.has_single_visible_array:
            return
        first_term, *other_terms = [
            self.compute_contribution(ctx, index)
            for index, gamma in enumerate(self.gammas)
            if gamma
        ]
        ctx.get_cell(_EFFECTIVE_WEIGHT_FIELDS).weight = sum(other_terms, first_term)
