"""Keeps a crossbar and its layer's parameters in agreement.

A layer calls `sync_from_parameters` before it uses its crossbar, and `sync_to_parameters` after it
has written the devices.
"""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ohmtorch.backends import get_backend
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.config_edits import apply_config_edits
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import transform_weights
from ohmtorch.crossbar.mapping_scales import choose_scales, get_omega, get_scaling
from ohmtorch.crossbar.matrices import (
    compute_scaled_weights,
    get_working_matrix,
    is_matrix_layout,
    to_stored_units,
    view_as_matrix,
)
from ohmtorch.crossbar.ownership import PROGRAMMED_CIRCUIT
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.scaling import (
    WeightScaling,
    compute_bound_ratios,
    get_configured_scaling,
    pick_inference_scaling,
    requests_scaling,
)
from ohmtorch.crossbar.weight_storage import copy_to_parameters, get_storage
from ohmtorch.crossbar.weight_writes import write_with_new_scales
from ohmtorch.errors import ModuleError, ShapeError
from ohmtorch.hwa.clipping import WeightRemapType
from ohmtorch.tracing.random import is_capturing


def sync_from_parameters(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
    """Load the parameters if something else has written them, and then apply any config edit."""
    buffers = crossbar._buffers
    host_state = crossbar.host_state
    device = buffers["write_key"].device
    if weight.device != device or not crossbar.weight_layout.fits_shape(weight.shape):
        _raise_weight_mismatch(crossbar, weight)
    host_state.sync.weight_id = id(weight)
    if host_state.is_stepped_by_graph and PROGRAMMED_WEIGHT in buffers:
        _clear_if_graph_has_stepped(crossbar)
    if crossbar.watches_weight():
        _load_if_written(crossbar, weight, bias)
    if crossbar.is_edited():
        with materialize_weights(crossbar, weight, bias):
            _follow_new_plan(crossbar, old_plan=apply_config_edits(crossbar))
            sync_to_parameters(crossbar, weight, bias)


def sync_to_parameters(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
    """Copy the crossbar's weights into the parameters, unseen by autograd."""
    crossbar.host_state.sync.weight_id = id(weight)
    crossbar.record_programmed_buffers()
    get_storage(crossbar).sync_to_parameters(crossbar, weight, bias)


def load_parameters(
    crossbar: Crossbar, weight: Tensor, bias: Tensor | None, omega: float | None = None
) -> None:
    """Treat the parameters' values as a weight write. Devices may clip them, or add write noise."""
    matrix = get_working_matrix(crossbar, weight, bias).detach()
    get_storage(crossbar).load_matrix(crossbar, matrix, omega)
    sync_to_parameters(crossbar, weight, bias)


def load_parameters_checked(
    crossbar: Crossbar, weight: Tensor, bias: Tensor | None, omega: float | None = None
) -> bool:
    """As `load_parameters`; return whether weights lay beyond pulsed devices' nominal bounds."""
    if not crossbar.plan.algorithm.is_pulsed:
        load_parameters(crossbar, weight, bias, omega)
        return False
    requested = get_working_matrix(crossbar, weight, bias).detach().clone()
    load_parameters(crossbar, weight, bias, omega)
    ratios = compute_bound_ratios(crossbar.plan, to_stored_units(crossbar, requested))
    return bool((ratios > 1).any())


def pick_scaling(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
    """Choose the scaling for these parameters, if the config leaves it unset."""
    get_storage(crossbar).pick_scaling(crossbar, weight, bias)


def materialize_weights(
    crossbar: Crossbar, weight: Tensor, bias: Tensor | None, writes: bool = True
) -> AbstractContextManager[None]:
    """Inside this block every crossbar has its stored weights as the buffer `analog_weight`."""
    return get_storage(crossbar).materialize_weights(crossbar, weight, bias, writes)


def accept_step(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
    """Follow an optimizer's step on a `LayerStorage`, which does not count as a weight write."""
    scaling = crossbar.automatic_scaling
    if scaling and crossbar.plan.config.remap.type is WeightRemapType.NONE:
        crossbar.launch(_rescale, scaling, get_working_matrix(crossbar, weight, bias))
    if scaling or crossbar.plan.has_weight_dependent_state:
        sync_to_parameters(crossbar, weight, bias)


def get_weight_mirror(crossbar: Crossbar, weight: Tensor) -> Tensor | None:
    """Return `weight` as a matrix if it is an exact copy, which pulses can then write too."""
    is_exact_copy = crossbar.host_state.sync.last_synced_weight is None
    if (
        is_exact_copy
        and crossbar.plan.algorithm.updates_mirror
        and is_matrix_layout(crossbar, weight)
    ):
        return view_as_matrix(weight)
    return None


def register_graph_step(crossbar: Crossbar) -> None:
    """A step is being captured. Only the write key will tell the host of its replays."""
    crossbar.host_state.is_stepped_by_graph = True
    crossbar.next_rng_offset()


def _clear_if_graph_has_stepped(crossbar: Crossbar) -> None:
    write_key = crossbar.write_key
    if is_capturing(write_key.device):
        return
    if crossbar.host_state.programming.write_key != int(write_key):
        crossbar.clear_programmed_state()


def _rescale(scaling: WeightScaling, crossbar: Crossbar, matrix: Tensor) -> None:
    choose_scales(crossbar, matrix, scaling.omega, moves_bounds=False)


def _load_if_written(crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
    storage = get_storage(crossbar)
    storage.check_buffers(crossbar)
    sync = crossbar.host_state.sync
    rng_offset = crossbar.host_state.write_count
    last_synced = sync.last_synced_weight
    has_circuit = PROGRAMMED_CIRCUIT in crossbar._buffers
    is_plain = weight.dtype == sync.dtype == torch.float32 and is_matrix_layout(crossbar, weight)
    if is_plain and not has_circuit and get_backend(weight).HAS_DEVICE_FLAGS:
        crossbar.launch(_load_on_device, get_scaling(crossbar), weight, rng_offset, last_synced)
        return
    values = weight if is_plain else storage.get_compared_values(crossbar, weight, bias)
    changed = storage.detect_write(crossbar, values, last_synced)
    if changed is False:
        return
    if isinstance(changed, Tensor) and not has_circuit:
        matrix = view_as_matrix(values if is_plain else values.detach().float())
        is_rewritten = _load_under_flag(crossbar, matrix, changed, rng_offset, last_synced)
        if is_rewritten and matrix.data_ptr() != weight.data_ptr():
            copy_to_parameters(crossbar, matrix, weight, bias)
    elif isinstance(changed, Tensor) and is_capturing(weight.device):
        # A graph cannot solve a new circuit, and must not give a stale result.
        crossbar._buffers["chip_factor"].masked_fill_(changed[0] != 0, torch.nan)
    elif changed is True or changed[0]:
        load_parameters(crossbar, weight, bias)


def _load_on_device(
    scaling: WeightScaling,
    crossbar: Crossbar,
    weight: Tensor,
    rng_offset: int,
    last_synced: Tensor | None,
) -> None:
    """The flag stays on the device to avoid a host synchronization. `scaling` keys the plan."""
    changed: Any = get_storage(crossbar).detect_write(crossbar, weight, last_synced)
    _load_under_flag(crossbar, view_as_matrix(weight), changed, rng_offset, last_synced)


def _load_under_flag(
    crossbar: Crossbar, matrix: Tensor, changed: Tensor, rng_offset: int, last_synced: Tensor | None
) -> bool:
    """As `load_parameters`, in kernels that exit early. Return whether they may write `matrix`."""
    choose_scales(crossbar, matrix, get_omega(crossbar), changed)
    storage = get_storage(crossbar)
    is_rewritten = storage.load_if_changed(crossbar, matrix, changed, rng_offset, last_synced)
    programmed = crossbar.get_buffers().get(PROGRAMMED_WEIGHT)
    if programmed is not None:  # the host cannot remove this buffer, so it gets the new weights
        transform_weights(crossbar, matrix, programmed, training=False, changed=changed)
    return is_rewritten


def _follow_new_plan(crossbar: Crossbar, old_plan: Plan) -> None:
    plan = crossbar.plan
    plan.algorithm.update_effective_weights(crossbar.get_operands())
    old_scaling = crossbar.automatic_scaling or get_configured_scaling(old_plan.config)
    if crossbar.automatic_scaling or (plan.uses_layer_weight and requests_scaling(plan.config)):
        crossbar.automatic_scaling = pick_inference_scaling(plan.config)
    if get_scaling(crossbar) != old_scaling:
        write_with_new_scales(crossbar, compute_scaled_weights(crossbar).clone())


def _raise_weight_mismatch(crossbar: Crossbar, weight: Tensor) -> NoReturn:
    if weight.is_meta:
        raise ModuleError(
            "the layer's weight is on the meta device, as under offloading; load it onto a real "
            "device first"
        )
    layout = crossbar.weight_layout
    raise ShapeError(
        f"expected a weight of shape {(layout.rows, layout.columns)} on "
        f"{crossbar.write_key.device}, got {tuple(weight.shape)} on {weight.device}"
    )
