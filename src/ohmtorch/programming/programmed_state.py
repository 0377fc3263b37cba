"""A crossbar's programmed state: its weights after programming and drift, and the compensation."""

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, StateTensor, make_state_tensor
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.config import get_noise_model
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_target_weights, get_programmed_matrices
from ohmtorch.crossbar.ownership import (
    DRIFT_EXPONENTS,
    DRIFT_TIME,
    NOT_DRIFTED,
    get_programmed_granularity,
)
from ohmtorch.crossbar.plan import compute_digest
from ohmtorch.layout.tiling import Granularity
from ohmtorch.noise_models.conductance_mapping import is_cellwise
from ohmtorch.programming.drift_probe import compute_compensation, measure_baseline
from ohmtorch.programming.programmed_devices import (
    DRIFT_SOURCE,
    compute_device_conductances,
    compute_programmed_matrices,
    drift_devices,
    program_devices,
)
from ohmtorch.programming.weight_noise import apply_drift_noise, apply_programming_noise

#: The buffer with each tile's `_compute_model_digest` at programming, or 0 if it is unprogrammed.
MODEL_DIGESTS = "chip_maker"
#: The buffers with the reference magnitudes and with the factors of drift compensation.
_BASELINE = "chip_baseline"
_COMPENSATION = "chip_factor"


def _compute_model_digest(crossbar: Crossbar) -> int:
    """Return a nonzero digest of the config's noise model and drift compensation."""
    config = crossbar.rpu_config
    return compute_digest(config.noise_model, config.drift_compensation) | 1


def get_programmed_tiles(crossbar: Crossbar) -> Tensor:
    """Return whether each tile was programmed with the config's present models, on the CPU."""
    if PROGRAMMED_WEIGHT not in crossbar._buffers:
        return torch.zeros(crossbar.plan.tiling.grid, dtype=torch.bool, device="cpu")
    return crossbar.get_buffer(MODEL_DIGESTS).cpu() == _compute_model_digest(crossbar)


def program_crossbar(crossbar: Crossbar, matrix: Tensor) -> None:
    """Draw new programmed state for the working matrix. An error leaves the crossbar as it was."""
    model = get_noise_model(crossbar.rpu_config)
    tiling = crossbar.plan.tiling
    target = compute_target_weights(crossbar, matrix)
    if crossbar.has_circuit():
        (buffers, matrices), exponents = program_devices(crossbar, model, target)
    else:
        programmed, exponents = apply_programming_noise(model, target, tiling)
        buffers = {DRIFT_SOURCE: programmed, PROGRAMMED_WEIGHT: programmed.clone()}
        matrices = {EFFECTIVE_WEIGHT: programmed}
    model_digest = _compute_model_digest(crossbar)
    buffers |= {
        _BASELINE: measure_baseline(crossbar, matrices, target),
        _COMPENSATION: torch.ones_like(crossbar.mapping_scales),
        MODEL_DIGESTS: torch.full(tiling.grid, model_digest, device=target.device),
        DRIFT_TIME: target.new_full(tiling.grid, NOT_DRIFTED),
    }
    buffers |= {f"{DRIFT_EXPONENTS}{index}": values for index, values in enumerate(exponents)}
    crossbar.store_programmed_state(
        {
            name: StateTensor(get_programmed_granularity(name), values)
            for name, values in buffers.items()
        }
    )


def drift_crossbar(crossbar: Crossbar, time: float) -> None:
    """Set the programmed state to `time` seconds after programming, with new read noise."""
    model = get_noise_model(crossbar.rpu_config)
    tiling = crossbar.plan.tiling
    buffers = crossbar._buffers
    exponents = get_drift_exponents(crossbar)
    if crossbar.has_circuit():
        new_values, matrices = drift_devices(crossbar, model, exponents, time)
    else:
        drifted = apply_drift_noise(model, buffers[DRIFT_SOURCE], exponents, time, tiling)
        new_values = {PROGRAMMED_WEIGHT: drifted}
        matrices = {EFFECTIVE_WEIGHT: drifted}
    new_values[_COMPENSATION] = compute_compensation(crossbar, matrices, buffers[_BASELINE])
    for name, values in new_values.items():
        buffers[name].copy_(values)
    if DRIFT_TIME in buffers:
        buffers[DRIFT_TIME].fill_(time)
    else:
        crossbar.add_buffers({DRIFT_TIME: make_state_tensor(Granularity.TILE, tiling, time)})


def recompute_compensation(crossbar: Crossbar, matrix: Tensor) -> None:
    """Apply the config's drift compensation to the programmed devices as they are now.

    Tiles whose values were imported have no record of their programming, and keep their factor.
    """
    buffers = crossbar._buffers
    is_programmed = buffers[MODEL_DIGESTS] != 0
    buffers[MODEL_DIGESTS].masked_fill_(is_programmed, _compute_model_digest(crossbar))
    if crossbar.rpu_config.drift_compensation is None:
        buffers[_BASELINE].fill_(torch.nan)
        buffers[_COMPENSATION].fill_(1)
        return
    if not is_programmed.any():
        return
    if crossbar.has_circuit():
        programmed = compute_programmed_matrices(crossbar, get_noise_model(crossbar.rpu_config))
    else:
        programmed = {EFFECTIVE_WEIGHT: buffers[DRIFT_SOURCE]}
    baseline = measure_baseline(crossbar, programmed, compute_target_weights(crossbar, matrix))
    factors = compute_compensation(crossbar, get_programmed_matrices(crossbar), baseline)
    is_tile_drifted = is_programmed & (buffers.get(DRIFT_TIME, 0.0) != NOT_DRIFTED)
    is_row_drifted = crossbar.plan.tiling.rows.expand_tiles(is_tile_drifted.T, 1)
    buffers[_BASELINE].copy_(baseline)
    buffers[_COMPENSATION].copy_(factors.where(is_row_drifted, buffers[_COMPENSATION]))


def get_drift_exponents(crossbar: Crossbar) -> list[Tensor]:
    """Return the buffers with the drift exponents, one for each device of a cell."""
    return crossbar.get_numbered_buffers(DRIFT_EXPONENTS)


def get_conductances(crossbar: Crossbar, matrix: Tensor) -> Tensor:
    """Return the present conductances in µS, as (devices, rows, columns).

    Programmed weights are converted with the scaling of their target, the working `matrix`.
    """
    converter = get_noise_model(crossbar.rpu_config).g_converter
    target = compute_target_weights(crossbar, matrix)
    if crossbar.has_circuit():
        return compute_device_conductances(crossbar, converter, target)
    weights = crossbar._buffers.get(PROGRAMMED_WEIGHT, target)
    result = None
    for _, block in crossbar.plan.tiling.list_blocks():
        if is_cellwise(converter):
            scaling = converter.scaling(*target[block].aminmax())
            conductances = converter.split(weights[block], scaling)
        else:
            conductances, _ = converter.convert_to_conductances(weights[block])
        if result is None:
            result = target.new_empty(len(conductances), *target.shape)
        result[:, *block] = torch.stack(conductances)
    assert result is not None
    return result
