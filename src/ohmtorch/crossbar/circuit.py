"""Maps weights to device conductances, and conductances to the matrices of the analog product.

The second mapping includes bit slicing, stuck devices and wire resistance.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.circuit.faults import MAX_DEVICES_PER_CELL, apply_faults, matches_device_count
from ohmtorch.circuit.wires import MAX_TILE_LINES, solve_effective_conductances
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ConfigError, CudaError
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    CellwiseConverter,
    is_cellwise,
)
from ohmtorch.readout.product import SLICE_OFFSETS, SLICE_PREFIX, SLICE_SCALES
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, RandomKey
from ohmtorch.tracing.random import is_capturing
from ohmtorch.tracing.specs import CellwiseSpec

#: The name of the buffer with the effective weights of a programmed crossbar.
PROGRAMMED_WEIGHT = "chip_weight"
#: The operands of a product, by name: the effective weights, and any slices with their scales.
ProductMatrices = dict[str, Tensor]


def get_matrix_granularity(name: str) -> Granularity:
    """Return the granularity of an entry of `ProductMatrices`, or of the buffer that stores it."""
    return Granularity.TILE if name.endswith((SLICE_SCALES, SLICE_OFFSETS)) else Granularity.CELL


class DeviceMapping(NamedTuple):
    """The mapping of one weight matrix to devices, and its inverse."""

    #: The target conductances in µS, as one matrix for each device of a cell.
    targets: list[Tensor]
    #: Takes the actual conductances, and returns the operands of a product.
    convert_to_matrices: Callable[[list[Tensor]], ProductMatrices]


class _CacheEntry(NamedTuple):
    arguments: tuple[object, ...]
    matrices: ProductMatrices


class Circuit:
    """The bit slicing, the faults and the wires of one crossbar.

    The methods take the noise model's conductance converter. It defines the conductance range,
    and without bit slicing also the mapping of the weights.

    Attributes:
        is_enabled: Whether the config has bit slicing, random faults or wire resistance.
        programmed_buffer_names: The buffer name of each operand after programming.
    """

    def __init__(self, config: RPUConfig, tiling: Tiling) -> None:
        self.slicing = config.slicing
        self.faults = config.faults
        self.wires = config.wires
        self.tiling = tiling
        self.is_enabled = config.has_circuit
        max_line_count = max(tiling.rows.max_tile_size, tiling.columns.max_tile_size)
        if self.wires.is_enabled and max_line_count > MAX_TILE_LINES:
            raise ConfigError(
                f"wires are solved on tiles of up to {MAX_TILE_LINES} inputs and outputs; "
                "set mapping.max_input_size and max_output_size"
            )
        self.programmed_buffer_names = {EFFECTIVE_WEIGHT: PROGRAMMED_WEIGHT}
        self.programmed_buffer_names |= {
            name: "chip_" + name for name in self._get_slice_operand_names()
        }
        self._cache_entry: _CacheEntry | None = None
        self._get_fault_kernel = functools.cache(self._make_fault_kernel)

    def _get_slice_operand_names(self) -> list[str]:
        if not self.slicing.bits:
            return []
        slice_count = len(self.slicing.slice_significances)
        names = [f"{SLICE_PREFIX}{index}" for index in range(slice_count)]
        names.append(SLICE_SCALES)
        if not self.slicing.is_paired:
            names.append(SLICE_OFFSETS)
        return names

    def map_weights(self, weights: Tensor, converter: BaseConductanceConverter) -> DeviceMapping:
        """Map `weights` to target conductances, with separate scales for each tile."""
        if self.slicing.bits:
            return self._map_slices(weights, *get_conductance_range(converter))
        if is_cellwise(converter):
            return self._map_cellwise(weights, converter)
        if self.wires.is_enabled:
            raise ConfigError(
                f"wires need weights that are sums of currents, which {type(converter).__name__} "
                "does not guarantee"
            )
        return self._map_each_tile(weights, converter)

    def _map_slices(self, weights: Tensor, g_min: float, g_max: float) -> DeviceMapping:
        """Quantize `weights` to integer codes, and map each digit of a code to one device."""
        slicing = self.slicing
        tiling = self.tiling
        tile_abs_max = tiling.rows.amax(tiling.columns.amax(weights.abs(), 1), 0)
        tile_scales = (tile_abs_max / slicing.largest_code).clamp_(min=1e-30).contiguous()
        cell_scales = tiling.expand_tiles(tile_scales)
        conductance_step = (g_max - g_min) / slicing.largest_digit
        digits = slicing.compute_digits((weights / cell_scales).round_())
        targets = [g_min + conductance_step * digit for digit in digits]

        def convert_to_matrices(conductances: list[Tensor]) -> ProductMatrices:
            # The error is added to each digit, so that exact devices yield exact integers.
            actual_digits = [
                digit if actual is target else (actual - target).div_(conductance_step).add_(digit)
                for digit, actual, target in zip(digits, conductances, targets, strict=True)
            ]
            g_min_in_steps = g_min / conductance_step
            slices = slicing.combine_devices(actual_digits, g_min_in_steps)
            slices = [matrix.contiguous() for matrix in slices]
            offset = slicing.compute_offset(g_min_in_steps)
            codes = torch.full_like(weights, -offset)
            for significance, matrix in zip(slicing.slice_significances, slices, strict=True):
                codes.add_(matrix, alpha=significance)
            matrices = {EFFECTIVE_WEIGHT: codes.mul_(cell_scales), SLICE_SCALES: tile_scales}
            if not slicing.is_paired:
                matrices[SLICE_OFFSETS] = torch.full_like(tile_scales, offset)
            for index, matrix in enumerate(slices):
                matrices[f"{SLICE_PREFIX}{index}"] = matrix
            return matrices

        return DeviceMapping(targets, convert_to_matrices)

    def _map_cellwise(self, weights: Tensor, converter: CellwiseConverter) -> DeviceMapping:
        """Map all tiles at once, with each tile's weight range broadcast to its cells."""
        min_weights, max_weights = map(
            self.tiling.expand_tiles, self.tiling.compute_min_max(weights)
        )
        params = converter.scaling(min_weights, max_weights)

        def convert_to_matrices(conductances: list[Tensor]) -> ProductMatrices:
            return {EFFECTIVE_WEIGHT: converter.convert_back_to_weights(conductances, params)}

        return DeviceMapping(converter.split(weights, params), convert_to_matrices)

    def _map_each_tile(self, weights: Tensor, converter: BaseConductanceConverter) -> DeviceMapping:
        """Call `converter` once for each tile."""
        targets: list[Tensor] = []
        tile_mappings = []
        for _, cells in self.tiling.list_blocks():
            tile_targets, params = converter.convert_to_conductances(weights[cells].clone())
            if not targets:
                targets = [torch.empty_like(weights) for _ in tile_targets]
            for target, tile_target in zip(targets, tile_targets, strict=True):
                target[cells] = tile_target
            tile_mappings.append((cells, params))

        def convert_to_matrices(conductances: list[Tensor]) -> ProductMatrices:
            effective = torch.empty_like(weights)
            for cells, params in tile_mappings:
                tile_conductances = [matrix[cells] for matrix in conductances]
                effective[cells] = converter.convert_back_to_weights(tile_conductances, params)
            return {EFFECTIVE_WEIGHT: effective}

        return DeviceMapping(targets, convert_to_matrices)

    def draw_fault_map(
        self, conductances: list[Tensor], measured_faults: Tensor | None, key: RandomKey | None
    ) -> Tensor | None:
        """Return the packed fault map, or None if there are no faults.

        Args:
            conductances: One matrix for each device of a cell. The values are not used.
            measured_faults: The packed map that was passed to `set_faults`, if any.
            key: Seeds random faults on the other devices. If it is None, none are drawn.
        """
        device_count = len(conductances)
        if device_count > MAX_DEVICES_PER_CELL:
            raise ConfigError(f"faults need at most {MAX_DEVICES_PER_CELL} devices for each weight")
        if (
            measured_faults is not None
            and not is_capturing(measured_faults.device)
            and not matches_device_count(measured_faults, device_count)
        ):
            raise ConfigError(
                f"the fault map is not for the {device_count} devices that a weight has now; "
                "call set_faults again"
            )
        if key is None or not self.faults.is_enabled:
            return measured_faults
        if measured_faults is None:
            faults = torch.zeros_like(conductances[0], dtype=torch.long)
        else:
            faults = measured_faults.clone()
        kernel = self._get_fault_kernel(device_count)
        kernel(Operands({"faults": faults}, key), backend_tensor=conductances[0].float())
        return faults

    def _make_fault_kernel(self, device_count: int) -> CellwiseKernel:
        def draw_cell_faults(ctx: ElementContext) -> None:
            cell = ctx.get_cell({"faults": ("faults", None)})
            cell.faults = self.faults.draw_faults(
                device_count, cell.faults, ctx.get_element_stream()
            )

        return CellwiseKernel("faults", self.tiling, CellwiseSpec(draw_cell_faults))

    def compute_matrices(
        self, mapping: DeviceMapping, conductances: list[Tensor]
    ) -> ProductMatrices:
        """Return the operands of a product for these conductances, with any wire resistance."""
        if self.wires.is_enabled:
            stacked = torch.stack(conductances)
            if is_capturing(stacked.device):
                raise CudaError("wires cannot be solved in a CUDA graph; program the model first")
            if (stacked < 0).any():
                raise ConfigError(
                    "the noise model gives negative conductances, so wires have no solution"
                )
            conductances = list(solve_effective_conductances(self.wires, stacked, self.tiling))
        matrices = mapping.convert_to_matrices(conductances)
        return {name: matrix.contiguous() for name, matrix in matrices.items()}

    def compute_unprogrammed_matrices(
        self,
        weights: Tensor,
        converter: BaseConductanceConverter,
        measured_faults: Tensor | None,
        key: RandomKey | None,
        use_cache: bool,
    ) -> ProductMatrices:
        """Return the operands of a product if all devices but the stuck ones are on target.

        Args:
            weights: The matrix to map.
            converter: The noise model's conductance converter.
            measured_faults: As in `draw_fault_map`.
            key: As in `draw_fault_map`.
            use_cache: Whether to cache the result until the other arguments change. With wires
                it is always cached, and during CUDA graph capture never.
        """
        is_cached = (use_cache or self.wires.is_enabled) and not is_capturing(weights.device)
        weights = weights.detach()
        fault_key = key if self.faults.is_enabled else None
        arguments = weights, converter, measured_faults, fault_key
        entry = self._cache_entry
        if is_cached and entry is not None and _are_equal(entry.arguments, arguments):
            return dict(entry.matrices)
        mapping = self.map_weights(weights, converter)
        faults = self.draw_fault_map(mapping.targets, measured_faults, key)
        matrices = self.compute_matrices(
            mapping, apply_fault_map(mapping.targets, faults, converter)
        )
        if is_cached:
            self._cache_entry = _CacheEntry(copy.deepcopy(arguments), dict(matrices))
        else:
            self._cache_entry = None
        return matrices

    def clear_cache(self) -> None:
        """Release the cached result of `compute_unprogrammed_matrices`."""
        self._cache_entry = None


def get_conductance_range(converter: Any) -> tuple[float, float]:
    """Return `g_min` and `g_max` in µS. A user-defined converter may lack `g_min`."""
    return float(getattr(converter, "g_min", 0.0)), float(converter.g_max)


def apply_fault_map(
    conductances: list[Tensor], faults: Tensor | None, converter: BaseConductanceConverter
) -> list[Tensor]:
    """Return `conductances` with the stuck devices of the packed map `faults` applied."""
    if faults is None:
        return conductances
    return apply_faults(conductances, faults, *get_conductance_range(converter))


def _are_equal(first: object, second: object) -> bool:
    """Compare by value, also within tuples. Equal tensors have the same device and dtype."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.device == second.device and first.dtype == second.dtype and first.equal(second)
    return type(first) is type(second) and first == second
