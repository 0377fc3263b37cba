"""Programming and drift under slices, faults or wires, which need each device's conductance."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ohmtorch.circuit.faults import MAX_DEVICES_PER_CELL, Fault, pack_faults
from ohmtorch.crossbar.circuit import DeviceMapping, ProductMatrices, apply_fault_map
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import name_programmed_matrices
from ohmtorch.crossbar.ownership import (
    MEASURED_FAULTS,
    PRESENT_DEVICES,
    PROGRAMMED_DEVICES,
    PROGRAMMED_FAULTS,
)
from ohmtorch.errors import ArgumentError, ConfigError, ShapeError
from ohmtorch.noise_models.base import BaseNoiseModel, supports_fused_kernels
from ohmtorch.noise_models.conductance_mapping import BaseConductanceConverter
from ohmtorch.readout.ir_drop import IOParametersIRDropT
from ohmtorch.tracing.random import draw_rng_key

#: The buffer from which drift starts: the weights after programming noise, or the target weights
#: if the programmed state holds each device's conductance.
DRIFT_SOURCE = "chip_programmed"


class DeviceState(NamedTuple):
    """The result of programming or of drift."""

    #: The new values of programmed buffers, by name.
    buffers: dict[str, Tensor]
    #: The matrices that the analog product then uses.
    matrices: ProductMatrices


def program_devices(
    crossbar: Crossbar, model: BaseNoiseModel, target: Tensor
) -> tuple[DeviceState, list[Tensor]]:
    """Return the state after programming the `target` weights, and the drift exponents."""
    for name in "apply_programming_noise", "apply_drift_noise":
        if getattr(type(model), name) is not getattr(BaseNoiseModel, name):
            raise ConfigError(
                f"{type(model).__name__}.{name} works on weights, but slicing, faults and wires "
                "need the methods on conductances"
            )
    circuit = crossbar.plan.circuit
    circuit.clear_cache()
    mapping = circuit.map_weights(target, model.g_converter)
    programmed = [
        _apply_by_tile(crossbar, model, model.apply_programming_noise_to_conductance, conductances)
        for conductances in mapping.targets
    ]
    exponents = [
        _apply_by_tile(crossbar, model, model.generate_drift_coefficients, conductances)
        for conductances in mapping.targets
    ]
    measured_faults = crossbar._buffers.get(MEASURED_FAULTS)
    faults = circuit.draw_fault_map(programmed, measured_faults, draw_rng_key(target.device))
    state = _compute_state(crossbar, model, mapping, programmed, faults)
    for index, conductances in enumerate(programmed):
        state.buffers[f"{PROGRAMMED_DEVICES}{index}"] = conductances.clone()
    state.buffers[DRIFT_SOURCE] = target
    if faults is not None:
        state.buffers[PROGRAMMED_FAULTS] = faults.clone()
    return state, [values for values in exponents if values is not None]


def drift_devices(
    crossbar: Crossbar, model: BaseNoiseModel, exponents: Sequence[Tensor], time: float
) -> DeviceState:
    """Return the state `time` seconds after programming."""
    mapping = _map_target(crossbar, model)
    programmed = crossbar.get_numbered_buffers(PROGRAMMED_DEVICES)
    if model.drifts_from_target:
        programmed = mapping.targets
        exponents = mapping.targets

    def apply_drift(conductances: Tensor, device_exponents: Tensor | None) -> Tensor:
        return model.apply_drift_noise_to_conductance(conductances, device_exponents, time)

    optional_exponents: Sequence[Tensor | None] = exponents or [None] * len(programmed)
    drifted = [
        _apply_by_tile(crossbar, model, apply_drift, conductances, device_exponents)
        for conductances, device_exponents in zip(programmed, optional_exponents, strict=True)
    ]
    faults = crossbar._buffers.get(PROGRAMMED_FAULTS)
    return _compute_state(crossbar, model, mapping, drifted, faults)


def compute_programmed_matrices(crossbar: Crossbar, model: BaseNoiseModel) -> ProductMatrices:
    """Return the matrices that the analog product used directly after programming."""
    mapping = _map_target(crossbar, model)
    programmed = crossbar.get_numbered_buffers(PROGRAMMED_DEVICES)
    faults = crossbar._buffers.get(PROGRAMMED_FAULTS)
    return _compute_state(crossbar, model, mapping, programmed, faults).matrices


def _map_target(crossbar: Crossbar, model: BaseNoiseModel) -> DeviceMapping:
    return crossbar.plan.circuit.map_weights(crossbar.get_buffer(DRIFT_SOURCE), model.g_converter)


def _compute_state(
    crossbar: Crossbar,
    model: BaseNoiseModel,
    mapping: DeviceMapping,
    conductances: list[Tensor],
    faults: Tensor | None,
) -> DeviceState:
    """Apply the faults to `conductances`, and solve the circuit for the result."""
    conductances = apply_fault_map(conductances, faults, model.g_converter)
    matrices = crossbar.plan.circuit.compute_matrices(mapping, conductances)
    buffers = {f"{PRESENT_DEVICES}{index}": values for index, values in enumerate(conductances)}
    return DeviceState(buffers | name_programmed_matrices(crossbar, matrices), matrices)


def _apply_by_tile(
    crossbar: Crossbar,
    model: BaseNoiseModel,
    method: Callable[..., Tensor | None],
    conductances: Tensor,
    *other_matrices: Tensor | None,
) -> Any:
    """Return the result of `method` on copies of the matrices: a matrix, or None if it gives None.

    A user's model may compute statistics of its argument, so it receives one tile at a time.
    """
    if supports_fused_kernels(model):
        blocks = [(slice(None), slice(None))]
    else:
        blocks = [block for _, block in crossbar.plan.tiling.list_blocks()]
    matrices = conductances, *other_matrices
    result = torch.empty_like(conductances)
    for block in blocks:
        values = method(*(None if matrix is None else matrix[block].clone() for matrix in matrices))
        if values is None:
            return None
        result[block] = values
    return result


def compute_device_conductances(
    crossbar: Crossbar, converter: BaseConductanceConverter, target: Tensor
) -> Tensor:
    """Return (devices, rows, columns) in µS. Tiles that are not programmed have their targets."""
    circuit = crossbar.plan.circuit
    targets = circuit.map_weights(target, converter).targets
    measured_faults = circuit.draw_fault_map(targets, crossbar._buffers.get(MEASURED_FAULTS), None)
    unprogrammed = torch.stack(apply_fault_map(targets, measured_faults, converter))
    present_buffers = crossbar.get_numbered_buffers(PRESENT_DEVICES)
    if not present_buffers:
        return unprogrammed
    programmed = torch.stack(present_buffers)
    return unprogrammed.where(programmed.isnan(), programmed)


def validate_faults(faults: object, shape: torch.Size, config: RPUConfig) -> Tensor:
    """Return a user's fault map of this shape, or None for no faults, packed into one matrix."""
    fault_map = torch.zeros(shape) if faults is None else torch.as_tensor(faults)
    if fault_map.shape != shape:
        raise ShapeError(f"expected faults of shape {tuple(shape)}, got {tuple(fault_map.shape)}")
    is_boolean = fault_map.dtype == torch.bool
    if is_boolean or not torch.isin(fault_map, fault_map.new_tensor([*Fault])).all():
        raise ArgumentError("faults should hold values of Fault: 0 none, 1 low, 2 high, 3 open")
    if len(fault_map) > MAX_DEVICES_PER_CELL or isinstance(config.forward, IOParametersIRDropT):
        raise ConfigError(
            f"faults need at most {MAX_DEVICES_PER_CELL} devices per weight, and no time-stepped "
            "forward"
        )
    return pack_faults(fault_map)
