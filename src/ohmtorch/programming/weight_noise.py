"""Applies a noise model's programming noise and drift to a matrix of weights.

A built-in model is traced into one kernel for all tiles. A user's model is called tile by tile.
"""

import copy
import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.crossbar.plan import compute_digest
from ohmtorch.errors import TileError
from ohmtorch.layout.tiling import Tiling
from ohmtorch.noise_models.base import BaseNoiseModel, supports_fused_kernels
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.random import RandomStream, draw_rng_key
from ohmtorch.tracing.specs import CellwiseSpec


@dataclass(frozen=True)
class _ModelKey:
    """A cache key that is equal for equal models, so that all layers share one traced kernel."""

    digest: int
    #: A `TraceableNoiseModel` with a `CellwiseConverter`.
    model: Any = field(compare=False)


def apply_programming_noise(
    model: BaseNoiseModel, target: Tensor, tiling: Tiling
) -> tuple[Tensor, list[Tensor]]:
    """Return the programmed weights, and a matrix of drift exponents for each device of a cell."""
    if not supports_fused_kernels(model):
        return _program_by_tile(model, target, tiling)
    key = _ModelKey(compute_digest(model), model)
    exponents = [torch.empty_like(target) for _ in range(_count_exponents_per_cell(key))]
    programmed = _run_kernel(_build_kernel_spec(key, None), target, exponents, tiling)
    return programmed, [target.clone()] if model.drifts_from_target else exponents


def apply_drift_noise(
    model: BaseNoiseModel, programmed: Tensor, exponents: list[Tensor], time: float, tiling: Tiling
) -> Tensor:
    """Return the weights `time` seconds after `apply_programming_noise` gave these results."""
    if not supports_fused_kernels(model):
        return _drift_by_tile(model, programmed, exponents, time, tiling)
    spec = _build_kernel_spec(_ModelKey(compute_digest(model), model), time)
    if model.drifts_from_target:  # the target is stored in place of the exponents
        return _run_kernel(spec, exponents[0], [], tiling)
    return _run_kernel(spec, programmed, exponents, tiling)


def _program_by_tile(
    model: BaseNoiseModel, target: Tensor, tiling: Tiling
) -> tuple[Tensor, list[Tensor]]:
    programmed = torch.empty_like(target)
    exponents: list[Tensor] = []
    for _, block in tiling.list_blocks():
        programmed[block], coefficients = model.apply_programming_noise(target[block].clone())
        tile_exponents = [values for values in coefficients if values is not None]
        for index, values in enumerate(tile_exponents):
            shape = torch.as_tensor(values).shape
            if shape not in ((), (1,), target[block].shape):
                raise TileError(
                    f"{type(model).__name__}.generate_drift_coefficients should give one number, "
                    f"or one for each device, not a tensor of shape {tuple(shape)}"
                )
            if index == len(exponents):
                exponents.append(torch.empty_like(target))
            exponents[index][block] = values
    return programmed, exponents


def _drift_by_tile(
    model: BaseNoiseModel, programmed: Tensor, exponents: list[Tensor], time: float, tiling: Tiling
) -> Tensor:
    drifted = torch.empty_like(programmed)
    for _, block in tiling.list_blocks():
        tile_exponents = [values[block].clone() for values in exponents]
        drifted[block] = model.apply_drift_noise(programmed[block].clone(), tile_exponents, time)
    return drifted


def _run_kernel(
    spec: CellwiseSpec, source: Tensor, exponents: list[Tensor], tiling: Tiling
) -> Tensor:
    min_weights, max_weights = tiling.compute_min_max(source)
    result = torch.empty_like(source)
    buffers = {"source": source, "lowest": min_weights, "highest": max_weights, "result": result}
    buffers |= {f"exponents_{index}": values for index, values in enumerate(exponents)}
    kernel = CellwiseKernel("chip", tiling, spec)
    kernel(Operands(buffers, draw_rng_key(source.device)), backend_tensor=source)
    return result


@functools.lru_cache(maxsize=16)
def _count_exponents_per_cell(key: _ModelKey) -> int:
    if key.model.exponent(1.0, RandomStream(lambda: 0.0)) is None:
        return 0
    converter = key.model.g_converter
    return len(converter.split(0.0, converter.scaling(0.0, 1.0)))


@functools.lru_cache(maxsize=16)
def _build_kernel_spec(key: _ModelKey, time: float | None) -> CellwiseSpec:
    """Return the kernel of the drift to `time` seconds, or for None that of programming."""
    model = copy.deepcopy(key.model)
    converter = model.g_converter

    def step(ctx: ElementContext) -> None:
        cell = ctx.row, ctx.column
        draw = ctx.get_element_stream()
        scaling = converter.scaling(ctx.load("lowest", *ctx.tile), ctx.load("highest", *ctx.tile))
        conductances = converter.split(ctx.load("source", *cell), scaling)
        for index, conductance in enumerate(conductances):
            exponent_name = f"exponents_{index}"
            has_exponent = ctx.has_buffer(exponent_name)
            if time is None:
                conductances[index] = model.programmed(conductance, draw)
                if has_exponent:
                    ctx.store(exponent_name, cell, model.exponent(conductance, draw))
            else:
                exponent = ctx.load(exponent_name, *cell) if has_exponent else None
                conductances[index] = model.drifted(conductance, exponent, time, draw)
        ctx.store("result", cell, converter.convert_back_to_weights(conductances, scaling))

    return CellwiseSpec(step)
