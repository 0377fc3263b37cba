"""The two ways in which a crossbar's stored weights relate to its layer's `weight`.

A write through `.data` leaves no trace but the values. So each storage keeps a record of the
values that it last agreed with, and compares the weight with that before each use.
"""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from ohmtorch._torch_private import get_version
from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.backends import get_backend
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.mapping_scales import (
    choose_scales,
    fit_into_bounds,
    get_omega,
    set_mapping_scales,
)
from ohmtorch.crossbar.matrices import (
    compute_scaled_weights,
    get_parameter_matrix,
    get_working_matrix,
    to_stored_units,
    write_parameters,
)
from ohmtorch.crossbar.scaling import pick_inference_scaling
from ohmtorch.crossbar.weight_writes import set_devices, write_weights
from ohmtorch.layout.tiling import Granularity
from ohmtorch.tracing.random import is_capturing


class WeightStorage(Protocol):
    """A storage holds no state of its own. `bias` matters only if it is a column of the matrix."""

    def pick_scaling(self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
        """Choose the scaling for these parameters, if the config leaves it unset."""

    def load_matrix(self, crossbar: Crossbar, matrix: Tensor, omega: float | None) -> None:
        """Make the crossbar's state follow a write of the layer's weight."""

    def sync_to_parameters(self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
        """Copy the stored weights into the parameters, and record that both agree."""

    def check_buffers(self, crossbar: Crossbar) -> None:
        """Follow any overwrite of the buffers from outside, as by DDP or a moving average."""

    def get_compared_values(
        self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Return the parameters as the contiguous matrix that `detect_write` takes."""

    def detect_write(
        self, crossbar: Crossbar, values: Tensor, last_synced: Tensor | None
    ) -> bool | Tensor:
        """Return whether `values` differ from the record; on a GPU, as a `ChangeFlag` tensor."""

    def load_if_changed(
        self,
        crossbar: Crossbar,
        matrix: Tensor,
        changed: Tensor,
        rng_offset: int,
        last_synced: Tensor | None,
    ) -> bool:
        """Set the devices under a `ChangeFlag`. Return whether that may have written `matrix`."""

    def materialize_weights(
        self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None, writes: bool
    ) -> AbstractContextManager[None]:
        """Inside this block the stored weights are the buffer `analog_weight`."""


class DeviceStorage:
    """The devices hold the weights, and the layer's `weight` is a copy of them."""

    def pick_scaling(self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
        if not weight.is_meta:
            fit_into_bounds(crossbar, get_working_matrix(crossbar, weight, bias))

    def load_matrix(self, crossbar: Crossbar, matrix: Tensor, omega: float | None) -> None:
        write_weights(crossbar, matrix, omega)

    def sync_to_parameters(self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
        copy_to_parameters(crossbar, compute_scaled_weights(crossbar), weight, bias)

    def check_buffers(self, crossbar: Crossbar) -> None:
        scales = crossbar._buffers["mapping_scales"]
        is_overwritten = get_version(scales) != crossbar.host_state.sync.scales_version
        if is_overwritten and not is_capturing(scales.device):
            follow_overwritten_buffers(crossbar)

    def get_compared_values(
        self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        return get_parameter_matrix(crossbar, weight, bias)

    def detect_write(
        self, crossbar: Crossbar, values: Tensor, last_synced: Tensor | None
    ) -> bool | Tensor:
        record = crossbar.get_buffers()[EFFECTIVE_WEIGHT] if last_synced is None else last_synced
        return record.dtype != values.dtype or get_backend(record).compare_bits(record, values)

    def load_if_changed(
        self,
        crossbar: Crossbar,
        matrix: Tensor,
        changed: Tensor,
        rng_offset: int,
        last_synced: Tensor | None,
    ) -> bool:
        is_float = last_synced is not None and last_synced.dtype == torch.float32
        set_devices(crossbar, matrix, rng_offset, changed, last_synced if is_float else None)
        return True

    def materialize_weights(
        self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None, writes: bool
    ) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


class LayerStorage:
    """The layer's `weight` is the only copy, and the crossbar keeps a checksum of it.

    This serves ideal devices under an inference config, whose weight an optimizer writes freely.
    """

    def pick_scaling(self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
        crossbar.automatic_scaling = pick_inference_scaling(crossbar.plan.config)

    def load_matrix(self, crossbar: Crossbar, matrix: Tensor, omega: float | None) -> None:
        crossbar.clear_programmed_state()
        choose_scales(crossbar, matrix, get_omega(crossbar, omega))

    def sync_to_parameters(self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None) -> None:
        if EFFECTIVE_WEIGHT in crossbar._buffers:
            old_matrix = get_working_matrix(crossbar, weight, bias).detach()
            # Weights that have not changed are spared a rounding error.
            is_unchanged = to_stored_units(crossbar, old_matrix) == crossbar.analog_weight
            new_matrix = old_matrix.where(is_unchanged, compute_scaled_weights(crossbar))
            write_parameters(crossbar, new_matrix, weight, bias)
        crossbar.host_state.sync.dtype = weight.dtype
        update_checksum(crossbar, get_working_matrix(crossbar, weight, bias))

    def check_buffers(self, crossbar: Crossbar) -> None:
        """The checksum is a buffer too, and is overwritten with the others."""

    def get_compared_values(
        self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        return get_working_matrix(crossbar, weight, bias)

    def detect_write(
        self, crossbar: Crossbar, values: Tensor, last_synced: Tensor | None
    ) -> bool | Tensor:
        return update_checksum(crossbar, values)

    def load_if_changed(
        self,
        crossbar: Crossbar,
        matrix: Tensor,
        changed: Tensor,
        rng_offset: int,
        last_synced: Tensor | None,
    ) -> bool:
        return False

    @contextlib.contextmanager
    def materialize_weights(
        self, crossbar: Crossbar, weight: Tensor, bias: Tensor | None, writes: bool
    ) -> Iterator[None]:
        buffers = crossbar._buffers
        if EFFECTIVE_WEIGHT in buffers:
            yield
            return
        stored = to_stored_units(crossbar, get_working_matrix(crossbar, weight, bias))
        may_alias_weight = not crossbar.is_scaled
        # The state version stays, because nothing outlives the block.
        buffers[EFFECTIVE_WEIGHT] = stored.clone() if writes and may_alias_weight else stored
        crossbar.granularities[EFFECTIVE_WEIGHT] = Granularity.CELL
        try:
            yield
        finally:
            del buffers[EFFECTIVE_WEIGHT]


_DEVICE_STORAGE = DeviceStorage()
_LAYER_STORAGE = LayerStorage()


def get_storage(crossbar: Crossbar) -> WeightStorage:
    return _LAYER_STORAGE if crossbar.plan.uses_layer_weight else _DEVICE_STORAGE


def update_checksum(crossbar: Crossbar, matrix: Tensor) -> bool | Tensor:
    """Store the checksum of a working matrix, and return whether it differs from the last one."""
    return get_backend(matrix).update_checksum(matrix, crossbar.get_buffers()["checksum"])


def copy_to_parameters(
    crossbar: Crossbar, matrix: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    """Write what the devices hold, in the layer's units, to the parameters, and record it."""
    write_parameters(crossbar, matrix, weight, bias)
    crossbar.host_state.sync.dtype = weight.dtype
    _record_synced_weight(crossbar, matrix)


def follow_overwritten_buffers(crossbar: Crossbar) -> None:
    """Derive the host's state from buffers that DDP or a moving average has overwritten."""
    set_mapping_scales(crossbar, crossbar.mapping_scales)
    if not crossbar.plan.uses_layer_weight:
        _record_synced_weight(crossbar, compute_scaled_weights(crossbar))


def _record_synced_weight(crossbar: Crossbar, matrix: Tensor) -> None:
    sync = crossbar.host_state.sync
    sync.scales_version = get_version(crossbar.mapping_scales)
    if not crossbar.is_scaled and sync.dtype == crossbar.analog_weight.dtype:
        sync.last_synced_weight = None  # the effective weights have the same bits
    elif sync.last_synced_weight is not None and sync.last_synced_weight.dtype == sync.dtype:
        sync.last_synced_weight.copy_(matrix)
    else:
        with torch.inference_mode(False):
            sync.last_synced_weight = matrix.to(sync.dtype, copy=True)
