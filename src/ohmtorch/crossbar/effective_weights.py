"""The matrices that an analog product uses: programmed, modified, or seen through a circuit."""

import math

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, make_state_tensor
from ohmtorch.algorithms.operands import ChangeFlag, MappingScales
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT, ProductMatrices
from ohmtorch.crossbar.config import get_noise_model
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import get_working_matrix
from ohmtorch.crossbar.ownership import (
    MEASURED_FAULTS,
    PROGRAMMED_CIRCUIT,
    PROGRAMMED_GRANULARITIES,
    get_programmed_granularity,
)
from ohmtorch.crossbar.scale_kernels import ClipBounds
from ohmtorch.crossbar.weight_transform import TransformMatrices
from ohmtorch.launch.builder import host_step
from ohmtorch.readout.product import SLICE_PREFIX, SLICE_SCALES
from ohmtorch.tracing.operands import RandomKey
from ohmtorch.tracing.random import draw_rng_key


def draw_modifier_key(
    crossbar: Crossbar, training: bool, key: RandomKey | None = None
) -> RandomKey | None:
    """Return the key of one call's weight noise and faults, or None if the call draws none.

    Evaluation under `enable_during_test` repeats the noise of the last key.

    Args:
        key: Is used in place of one from PyTorch's generator.
    """
    modifier = crossbar.plan.weight_transforms[training].modifier
    if not (training and (modifier.is_enabled or crossbar.plan.circuit.faults.is_enabled)):
        return None
    key = key or draw_rng_key(crossbar.write_key.device)
    if modifier.settings.enable_during_test:
        _store_modifier_key(crossbar, key)
    return key


@host_step
def _store_modifier_key(crossbar: Crossbar, key: RandomKey) -> None:
    stored_key = crossbar._buffers["modifier_key"].fill_(key.rng_offset)
    if key.rng_key is not None:
        stored_key.add_(key.rng_key)


def compute_effective_weights(
    crossbar: Crossbar,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    modifier_key: RandomKey | None = None,
    is_perfect: bool = False,
) -> ProductMatrices:
    """Return the matrices of one call, in stored units. None are needed for the buffer itself.

    Args:
        weight: The layer's weight. Only a `LayerStorage` that is not materialized needs it.
        bias: The layer's bias, likewise.
        training: Whether the layer is in training mode.
        modifier_key: The result of `draw_modifier_key`.
        is_perfect: Whether to skip slices, faults and wires, unless they are programmed.
    """
    buffers = crossbar.get_buffers()
    if PROGRAMMED_WEIGHT in buffers:
        if training and crossbar.plan.programmed_transform.modifier.is_enabled:
            return _modify_programmed(crossbar, modifier_key)
        return get_programmed_matrices(crossbar)
    matrices = _modify_unprogrammed(crossbar, weight, bias, training, modifier_key)
    if is_perfect or not crossbar.has_circuit():
        return matrices
    matrix = (matrices or buffers)[EFFECTIVE_WEIGHT]
    return _apply_circuit(crossbar, matrix, training, modifier_key)


def get_programmed_matrices(crossbar: Crossbar) -> ProductMatrices:
    buffers = crossbar.get_buffers()
    return {
        name: buffers[stored]
        for name, stored in crossbar.plan.circuit.programmed_buffer_names.items()
    }


def _modify_programmed(crossbar: Crossbar, modifier_key: RandomKey | None) -> ProductMatrices:
    """Return the programmed matrices with the training modifier on top."""
    plan = crossbar.plan
    matrices = get_programmed_matrices(crossbar)
    programmed = matrices[EFFECTIVE_WEIGHT]
    modified = matrices[EFFECTIVE_WEIGHT] = programmed.new_empty(programmed.shape)
    operands = crossbar.get_operands().extend(
        MappingScales(None), modifier_key or RandomKey(), TransformMatrices(programmed, modified)
    )
    plan.programmed_transform(operands)
    if SLICE_SCALES in matrices:
        name = f"{SLICE_PREFIX}{len(plan.config.slicing.slice_significances) - 1}"
        matrices[name] = _add_change_to_slice(
            crossbar, matrices[name], matrices[SLICE_SCALES], programmed, modified
        )
    return matrices


@host_step
def _add_change_to_slice(
    crossbar: Crossbar, top_slice: Tensor, scales: Tensor, programmed: Tensor, modified: Tensor
) -> Tensor:
    """The most significant slice takes the whole change."""
    plan = crossbar.plan
    unit = plan.tiling.expand_tiles(scales) * plan.config.slicing.slice_significances[-1]
    return top_slice + (modified - programmed) / unit


def _modify_unprogrammed(
    crossbar: Crossbar,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    modifier_key: RandomKey | None,
) -> ProductMatrices:
    has_modifier = crossbar.plan.weight_transforms[training].modifier.is_enabled
    is_transformed = has_modifier or crossbar._parameters["clip_bounds"] is not None
    source = crossbar.get_buffers().get(EFFECTIVE_WEIGHT)
    if source is None:
        assert weight is not None
        source = get_working_matrix(crossbar, weight, bias)
        if not (is_transformed or crossbar.is_scaled):
            return {EFFECTIVE_WEIGHT: source}
    elif not is_transformed:
        return {}
    result = source.new_empty(source.shape)
    transform_weights(crossbar, source, result, training, modifier_key)
    return {EFFECTIVE_WEIGHT: result}


@host_step
def _apply_circuit(
    crossbar: Crossbar, matrix: Tensor, training: bool, modifier_key: RandomKey | None
) -> ProductMatrices:
    """A host step, also because the converter may be edited without a new plan."""
    converter = get_noise_model(crossbar.rpu_config).g_converter
    faults = crossbar._buffers.get(MEASURED_FAULTS)
    circuit = crossbar.plan.circuit
    return circuit.compute_unprogrammed_matrices(
        matrix, converter, faults, modifier_key, use_cache=not training
    )


def transform_weights(
    crossbar: Crossbar,
    matrix: Tensor,
    result: Tensor,
    training: bool,
    modifier_key: RandomKey | None = None,
    changed: Tensor | None = None,
    rounded: Tensor | None = None,
) -> None:
    """Fill `result` with the unprogrammed weights: in stored units, clipped and modified.

    Args:
        matrix: The working matrix. It is ignored if the crossbar has its stored weights.
        modifier_key: By default, the key of the last training call.
        changed: As in `ChangeFlag`.
        rounded: Receives the weights after rounding and before noise.
    """
    operands = crossbar.get_operands()
    is_stored = EFFECTIVE_WEIGHT in operands
    if is_stored:
        matrix = operands[EFFECTIVE_WEIGHT]
        operands = operands.extend(MappingScales(None))
    has_bounds = crossbar._parameters["clip_bounds"] is not None
    bounds = _convert_bounds(crossbar, matrix.dtype, is_stored) if has_bounds else None
    operands = operands.extend(
        TransformMatrices(matrix, result, rounded),
        ClipBounds(bounds),
        ChangeFlag(changed),
        modifier_key or RandomKey(0, operands["modifier_key"]),
    )
    crossbar.plan.weight_transforms[training](operands)


@host_step
def _convert_bounds(crossbar: Crossbar, dtype: torch.dtype, to_stored_units: bool) -> Tensor:
    bounds = crossbar.get_parameter("clip_bounds").detach().to(dtype)
    if to_stored_units and crossbar.is_scaled:
        bounds = bounds / crossbar.mapping_scales
    return bounds.contiguous()


def compute_target_weights(crossbar: Crossbar, matrix: Tensor) -> Tensor:
    """Return what an unprogrammed crossbar uses in evaluation mode, in float32."""
    target = torch.empty_like(crossbar._buffers.get(EFFECTIVE_WEIGHT, matrix))
    transform_weights(crossbar, matrix.detach(), target, training=False)
    return target.float()


def add_blank_programmed_state(crossbar: Crossbar) -> None:
    """Give each tile the state of one that is not programmed, so that single tiles can be."""
    target = compute_target_weights(crossbar, crossbar.analog_weight)
    values: dict[str, Tensor | float] = dict.fromkeys(PROGRAMMED_GRANULARITIES, math.nan)
    values |= {PROGRAMMED_WEIGHT: target, "chip_factor": 1.0, "chip_maker": 0}
    if crossbar.has_circuit():
        values |= name_programmed_matrices(crossbar, _apply_circuit(crossbar, target, False, None))
    tiling = crossbar.plan.tiling
    crossbar.store_programmed_state(
        {
            name: make_state_tensor(get_programmed_granularity(name), tiling, value)
            for name, value in values.items()
        }
    )


def name_programmed_matrices(crossbar: Crossbar, matrices: ProductMatrices) -> dict[str, Tensor]:
    """Return a circuit's matrices, and its digest, under the names of their buffers."""
    plan = crossbar.plan
    buffers = {
        plan.circuit.programmed_buffer_names[name]: matrix for name, matrix in matrices.items()
    }
    buffers[PROGRAMMED_CIRCUIT] = matrices[EFFECTIVE_WEIGHT].new_full(
        plan.tiling.grid, plan.circuit_digest, dtype=torch.long
    )
    return buffers
