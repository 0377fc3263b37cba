"""The interface of all training algorithms, and the kernels that they share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, IdealArray, StateTensor
from ohmtorch.algorithms.samples import Samples
from ohmtorch.backends import get_backend
from ohmtorch.layout.tiling import Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, clamp, to_float
from ohmtorch.tracing.random import RandomStream, compute_rng_offset
from ohmtorch.tracing.specs import CellwiseSpec

_TARGET_FIELDS = {
    "target": ("target", None),
    "target_copy": ("target_copy", None),
    "effective_weight": (EFFECTIVE_WEIGHT, None),
}


@operand_group
class _DriftInterval(NamedTuple):
    #: The time by which drift advances, in seconds.
    delta_t: float


class CellwiseKernel:
    """Runs `spec` on each cell of `tiling`, with a random stream that `purpose` selects."""

    def __init__(self, purpose: str, tiling: Tiling, spec: CellwiseSpec) -> None:
        self.rng_offset = compute_rng_offset(purpose)
        self.tiling = tiling
        self.spec = spec

    def __call__(self, operands: Operands, backend_tensor: Tensor | None = None) -> None:
        """`backend_tensor`, by default the effective weights, selects back end and device."""
        tensor = operands[EFFECTIVE_WEIGHT] if backend_tensor is None else backend_tensor
        operands = operands.advance_rng(self.rng_offset)
        get_backend(tensor).run_cellwise(self.spec, self.tiling, tensor.device, operands)


class Algorithm:
    """Holds kernels and no state. Its methods change the crossbar's buffers in place.

    A method that draws random numbers needs a fresh `RandomKey` among its operands.
    """

    #: Whether updates are made of pulses.
    is_pulsed = True
    #: Whether `update` keeps a `WeightMirror` equal to the effective weights.
    updates_mirror = True

    def __init__(self, tiling: Tiling, arrays: Sequence[IdealArray]) -> None:
        self.tiling = tiling
        self.arrays = arrays
        #: Whether `set_weights` draws random numbers.
        self.draws_when_set = any(array.write_noise_std for array in arrays)
        self._aging_kernels: dict[str, CellwiseKernel | None] = {}

    # Updates

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        """Subtract each sample's outer product, in order, at the `LearningRate` in `operands`.

        Args:
            samples: Some or all of one optimizer step's samples.
            batch_size: The number of samples in the whole step.
        """
        raise NotImplementedError

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        """Write a `change` that an optimizer has computed digitally from `sample_count` samples."""
        raise NotImplementedError

    def finish_pulses(self, operands: Operands, sample_count: int, batch_size: int) -> None:
        """Do the work that follows the pulses of `sample_count` samples, such as a refresh."""

    def select_device(self, ctx: ElementContext) -> Quantity:
        """Return the index of the cell's device that receives the pulses of sample `ctx.step`."""
        return 0

    def update_effective_weights(self, operands: Operands) -> None:
        """Recompute the effective weights from the arrays."""

    # State

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        """Return the initial buffers by name, with device-to-device variation from `seed`."""
        tensors: dict[str, StateTensor] = {}
        for array in self.arrays:
            tensors |= array.draw_state(seed)
        return tensors

    def get_hidden_parameters(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the per-cell parameters and digital state under aihwkit's names."""
        return self.arrays[0].get_hidden_parameters(buffers)

    def set_hidden_parameters(
        self, buffers: Mapping[str, Tensor], values: Mapping[str, Tensor]
    ) -> None:
        self.arrays[0].set_hidden_parameters(buffers, values)
        self.invalidate_aging_kernels()

    def get_persistent_weights(self, buffers: Mapping[str, Tensor]) -> Tensor:
        """Return the effective weights without write noise. Chopper signs are not applied."""
        return self.arrays[0].get_persistent_weights(buffers)

    def get_pulse_counters(self, buffers: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the counts of upward and of downward pulses of each array in turn."""
        return [counts for array in self.arrays for counts in array.get_pulse_counters(buffers)]

    # Direct writes

    def program_cell(self, ctx: ElementContext, weight: Quantity) -> None:
        """Set one cell for `set_weights`, and clear what the algorithm has accumulated for it."""
        self.arrays[0].program_weight(ctx, weight, ctx.get_element_stream())

    @functools.cached_property
    def set_weights(self) -> CellwiseKernel:
        """Takes a `WeightTarget`, and optionally `MappingScales` and a `ChangeFlag`."""

        def set_weight(ctx: ElementContext) -> None:
            cell = ctx.get_cell(_TARGET_FIELDS)
            scale = ctx.load("scales", ctx.column_tile, ctx.row) if ctx.has("scales") else 1
            self.program_cell(ctx, cell.target / scale)
            if ctx.has("changed"):
                cell.target = cell.effective_weight * scale
            if ctx.has("target_copy"):
                cell.target_copy = cell.target

        def count_steps(ctx: ElementContext) -> Quantity:
            return ctx.load("changed", 0) if ctx.has("changed") else 1

        return CellwiseKernel("set", self.tiling, CellwiseSpec(set_weight, steps=count_steps))

    @functools.cached_property
    def rescale(self) -> CellwiseKernel:
        """Takes `RescaleFactors`. It supports only cells with a single device."""

        def rescale_weight(ctx: ElementContext, draw: RandomStream) -> None:
            array = self.arrays[0]
            old_weight = array.load_persistent_weight(ctx.get_cell(array.fields))
            limit = ctx.load("limits", ctx.column_tile, ctx.row)
            factor = ctx.load("factors", ctx.column_tile, ctx.row)
            new_weight = clamp(old_weight, -limit, limit) * factor
            with ctx.only_if(new_weight != old_weight):
                array.set_persistent_weight(ctx, new_weight, draw)

        return self._make_kernel("rescale", [rescale_weight])

    @functools.cached_property
    def reset(self) -> CellwiseKernel:
        """Takes a `ResetRange`."""

        def reset_cell(array: IdealArray, ctx: ElementContext, draw: RandomStream) -> None:
            first_column, tile_width = ctx.get_tile_range(columns=True)
            start = ctx.load("start") % tile_width
            distance = (ctx.column - first_column + tile_width - start) % tile_width
            is_drawn = draw.uniform() < ctx.load("probability")
            is_in_range = to_float(distance) < ctx.load("column_count")
            array.reset_cell(ctx, draw, is_drawn & is_in_range)

        functions = [functools.partial(reset_cell, array) for array in self.resettable_arrays]
        return self._make_kernel("reset", functions)

    @property
    def resettable_arrays(self) -> Sequence[IdealArray]:
        """The arrays that `reset` affects."""
        return self.arrays

    # Aging

    def get_aging_kernel(self, name: str, buffers: Mapping[str, Tensor]) -> CellwiseKernel | None:
        """Return the kernel of "decay_scales" or "diffusion_rates"; None if it has no effect."""
        if name not in self._aging_kernels:
            functions = [
                array.apply_decay if name == "decay_scales" else array.apply_diffusion
                for array in self.arrays
                if array.has_aging(name, buffers)
            ]
            self._aging_kernels[name] = self._make_kernel(name, functions) if functions else None
        return self._aging_kernels[name]

    def invalidate_aging_kernels(self) -> None:
        """Call after replacing per-cell parameters, which may enable or disable aging."""
        self._aging_kernels.clear()

    def drift(self, operands: Operands, delta_t: float) -> None:
        """Advance the devices' drift by `delta_t` seconds."""
        for array, kernel in self._drift_kernels:
            kernel(operands.extend(_DriftInterval(delta_t)))
            operands[array.prefix + "drift_clock"].add_(delta_t / array.drift_settings.t_0)

    @functools.cached_property
    def _drift_kernels(self) -> list[tuple[IdealArray, CellwiseKernel]]:
        return [
            (array, self._make_kernel(array.prefix + "drift", [array.apply_drift]))
            for array in self.arrays
            if array.drift_settings.nu
        ]

    def _make_kernel(
        self, purpose: str, functions: Sequence[Callable[[ElementContext, RandomStream], None]]
    ) -> CellwiseKernel:
        """Return a kernel that calls `functions` in order, with one random stream per cell."""

        def call_functions(ctx: ElementContext) -> None:
            draw = ctx.get_element_stream()
            for function in functions:
                function(ctx, draw)

        return CellwiseKernel(purpose, self.tiling, CellwiseSpec(call_functions))
