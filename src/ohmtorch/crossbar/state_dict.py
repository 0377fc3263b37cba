"""Validates a crossbar's entries of a state dict, and loads them."""

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.crossbar.crossbar import AUTOMATIC_SCALING_DIGEST, Crossbar
from ohmtorch.crossbar.mapping_scales import set_mapping_scales
from ohmtorch.crossbar.ownership import (
    PROGRAMMED_CIRCUIT,
    PROGRAMMED_GRANULARITIES,
    get_optional_granularity,
)
from ohmtorch.crossbar.scaling import pick_inference_scaling
from ohmtorch.readout.periphery import ADC_TABLE_KEYS

# The indices within the "hardware" entry; see `Crossbar.get_hardware_digests`.
_DEVICE_DIGEST_INDEX = 0
_READOUT_DIGEST_INDICES = slice(1, 3)
_SCALING_DIGEST_INDEX = 3


def matches_hardware(crossbar: Crossbar, saved: dict[str, Tensor]) -> bool:
    """Return whether `saved` is the state of the same devices on the same tiles.

    The other functions of this module require this.
    """
    if "hardware" not in saved:
        return False
    return saved["hardware"].tolist()[_DEVICE_DIGEST_INDEX] == crossbar.plan.device_digest


def adopt_scaling(crossbar: Crossbar, saved: dict[str, Tensor]) -> bool:
    """Set `crossbar.automatic_scaling` from `saved`, and return whether the scaling rules match.

    If the config leaves the scaling unset, the saved digest shows whether conversion picked one.
    """
    saved_digest = saved["hardware"].tolist()[_SCALING_DIGEST_INDEX]
    if saved_digest == AUTOMATIC_SCALING_DIGEST:
        crossbar.automatic_scaling = pick_inference_scaling(crossbar.plan.config)
    elif saved_digest == crossbar.plan.scaling_digest:
        crossbar.automatic_scaling = None
    return saved_digest == crossbar.get_hardware_digests()[_SCALING_DIGEST_INDEX]


def find_shape_errors(crossbar: Crossbar, saved: dict[str, Tensor]) -> list[str]:
    """Return a message for each tensor of `saved` that is missing or has the wrong shape."""
    messages = []
    for name, shape in _get_expected_shapes(crossbar, saved).items():
        if name not in saved:
            messages.append(f"{name} should have shape {shape}, and is missing")
        elif saved[name].shape != shape:
            messages.append(f"{name} should have shape {shape}, not {tuple(saved[name].shape)}")
    return messages


def _get_expected_shapes(
    crossbar: Crossbar, saved: dict[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    buffer_shapes = {
        name: tuple(buffer.shape)
        for name, buffer in crossbar.named_buffers()
        if name not in crossbar._non_persistent_buffers_set
    }
    shapes = {
        name: shape for name, shape in buffer_shapes.items() if not get_optional_granularity(name)
    }
    shapes.pop("input_range_update_idx", None)
    for name in (*saved, *_get_required_programmed_names(crossbar, saved)):
        granularity = get_optional_granularity(name)
        # The shape of an ADC table depends on the readout's settings, not only on the tiling.
        if granularity and not name.endswith(ADC_TABLE_KEYS):
            shapes[name] = granularity.get_shape(crossbar.plan.tiling)
    mismatched_prefixes = _find_mismatched_readouts(crossbar, saved)
    for name, shape in buffer_shapes.items():
        if name.endswith(ADC_TABLE_KEYS) and not name.startswith(mismatched_prefixes):
            shapes[name] = shape
    return shapes


def _get_required_programmed_names(crossbar: Crossbar, saved: dict[str, Tensor]) -> list[str]:
    """Return the entries that complete the programmed state, if `saved` has a part of it."""
    names: list[str] = []
    if saved.keys() & PROGRAMMED_GRANULARITIES.keys():
        names += PROGRAMMED_GRANULARITIES
    circuit_digest = saved.get(PROGRAMMED_CIRCUIT)
    if circuit_digest is not None and (circuit_digest == crossbar.plan.circuit_digest).all():
        names += crossbar.plan.circuit.programmed_buffer_names.values()
    return names


def _find_mismatched_readouts(crossbar: Crossbar, saved: dict[str, Tensor]) -> tuple[str, ...]:
    """Return the buffer name prefixes of the directions that were saved with other settings."""
    prefixes = "forward_", "backward_"
    saved_digests = saved["hardware"].tolist()[_READOUT_DIGEST_INDICES]
    rows = zip(prefixes, saved_digests, crossbar.plan.readout_digests, strict=True)
    return tuple(prefix for prefix, saved_digest, digest in rows if saved_digest != digest)


def load_state(crossbar: Crossbar, saved: dict[str, Tensor]) -> None:
    """Copy `saved` into the buffers, except into those of a readout with other settings."""
    mismatched_prefixes = _find_mismatched_readouts(crossbar, saved)
    for name in dict.fromkeys([*crossbar._buffers, *saved]):
        if name.startswith(mismatched_prefixes):
            continue
        granularity = get_optional_granularity(name)
        if name in saved and name in crossbar._buffers:
            crossbar.get_buffer(name).copy_(saved[name])
        elif granularity and name in saved:
            dtype = torch.float32 if saved[name].is_floating_point() else torch.int64
            value = saved[name].to(dtype, copy=True)
            crossbar.add_buffers({name: StateTensor(granularity, value)})
        elif granularity:
            crossbar.remove_buffers([name])
    crossbar.clear_incompatible_programmed_state()
    host_state = crossbar.host_state
    host_state.write_count = 0  # The saved write key includes the write count.
    host_state.programming.write_key = int(crossbar.write_key)
    host_state.programming.aging_fingerprints = crossbar.compute_aging_fingerprints()
    set_mapping_scales(crossbar, crossbar.mapping_scales)
    crossbar.plan.algorithm.invalidate_aging_kernels()
