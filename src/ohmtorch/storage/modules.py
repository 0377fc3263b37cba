"""Saves and loads one module's state, with the cases that `load_state_dict` alone gets wrong."""

import collections
import warnings
from collections.abc import Container, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.distributed.shards import is_sharded, shard_like
from ohmtorch.errors import OhmtorchWarning
from ohmtorch.storage.file import ModuleDetails
from ohmtorch.storage.rollback import Snapshot
from ohmtorch.storage.tensors import view_bytes

_DEFAULT_METADATA = {"version": 1}


def get_module_state(module: nn.Module) -> tuple[dict[str, object], ModuleDetails]:
    """Return the state dict without uninitialised tensors, and the details that it omits."""
    state = module.state_dict()
    metadata = getattr(state, "_metadata", {})
    details: ModuleDetails = {
        "metadata": {name: entry for name, entry in metadata.items() if entry != _DEFAULT_METADATA},
        "none_buffers": [
            key
            for key, owner, name in _find_resizable_buffers(module)
            if owner._buffers[name] is None
        ],
    }
    return {key: value for key, value in state.items() if not is_lazy(value)}, details


def materialize_tensors(
    module: nn.Module, state: Mapping[str, object], analog_names: Container[str], snapshot: Snapshot
) -> None:
    """Give meta tensors their values, and initialise the lazy layers among `analog_names`.

    Conversion needs both. Each tensor keeps its identity, so ties and optimizers stay valid.
    """
    for key, tensor in _get_tensors(module).items():
        saved_value = state.get(key)
        if not tensor.is_meta or is_lazy(tensor) or not isinstance(saved_value, Tensor):
            continue
        if hasattr(module.get_submodule(key.rpartition(".")[0]), "_hf_hook"):
            raise ValueError(f"accelerate has offloaded {key}; load before dispatching the model")
        if saved_value.shape == tensor.shape and not is_sharded(tensor):
            values = saved_value.to(tensor.dtype, copy=True)
            snapshot.swap_tensors(tensor, values.requires_grad_(tensor.requires_grad))
    for name, layer in module.named_modules():
        if name in analog_names and isinstance(layer, LazyModuleMixin):
            saved_weight = cast(Tensor, state[f"{name}.weight".lstrip(".")])
            _initialize_lazy_layer(layer, saved_weight.shape)


@torch.no_grad()
def _initialize_lazy_layer(layer: Any, weight_shape: torch.Size) -> None:
    """Call the layer on an empty batch, because only a call turns it into its final class."""
    if isinstance(layer, nn.Linear):
        sample_shape = [weight_shape[1]]
    else:
        channel_count = weight_shape[0] if layer.transposed else weight_shape[1] * layer.groups
        padding = 0 if isinstance(layer.padding, str) else max(layer.padding)
        length = max(layer.dilation) * max(layer.kernel_size) + 2 * padding
        sample_shape = [channel_count, *[length] * len(layer.kernel_size)]
    layer(torch.empty(0, *sample_shape, dtype=layer.weight.dtype, device=layer.weight.device))


def load_module_state(
    module: nn.Module, state: Mapping[str, object], details: ModuleDetails | None
) -> None:
    """Load what `get_module_state` returned. `details` is None for a file of format 1."""
    _adapt_buffers(module, state, details["none_buffers"] if details else ())
    tensors = _get_tensors(module)
    _check_tensors(tensors, state)
    entries: Any = collections.OrderedDict()
    for key, value in state.items():
        if isinstance(value, Tensor) and key not in tensors:
            value = value.clone()  # it is memory-mapped, and the module may retain it
        entries[key] = shard_like(tensors.get(key), value)
    for key, tensor in tensors.items():
        if is_lazy(tensor):
            entries.setdefault(key, tensor)
    entries._metadata = {
        name: _DEFAULT_METADATA.copy() if details else {"version": submodule._version}
        for name, submodule in module.named_modules(remove_duplicate=False)
    }
    entries._metadata.update(details["metadata"] if details else {})
    module.load_state_dict(entries)
    meta_keys = [key for key, tensor in _get_tensors(module).items() if tensor.is_meta]
    if unloaded_keys := [key for key in meta_keys if key in state]:
        raise ValueError(f"call to_empty first, as these are meta: {', '.join(unloaded_keys)}")
    if meta_keys:
        message = f"the file has no values for these meta tensors: {', '.join(meta_keys)}"
        warnings.warn(message, OhmtorchWarning, stacklevel=4)


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict(module.named_buffers(remove_duplicate=False)) | dict(parameters)


def _find_resizable_buffers(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the key, owner and name of each persistent buffer that may change its shape.

    That excludes the statistics of normalisation layers and the state of crossbars.
    """
    for prefix, owner in module.named_modules(remove_duplicate=False):
        if isinstance(owner, Crossbar) or hasattr(owner, "track_running_stats"):
            continue
        for name in list(owner._buffers):
            if name not in owner._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), owner, name


def _adapt_buffers(
    module: nn.Module, state: Mapping[str, object], none_keys: Container[str]
) -> None:
    """Replace each buffer into which its saved value cannot be copied."""
    devices = (tensor.device for tensor in _get_tensors(module).values() if not tensor.is_meta)
    default_device = next(devices, torch.device("cpu"))
    replacements: dict[int, Tensor] = {}
    for key, owner, name in _find_resizable_buffers(module):
        buffer = owner._buffers[name]
        value = state.get(key)
        if key in none_keys:
            owner._buffers[name] = None
        elif not isinstance(value, Tensor):
            continue
        elif buffer is None:
            owner._buffers[name] = value.to(default_device, copy=True)
        elif not is_lazy(buffer) and not _can_copy(buffer, value):
            device = default_device if buffer.is_meta else buffer.device
            is_cast = buffer.is_floating_point() and value.is_floating_point()
            replacement = value.to(device, buffer.dtype if is_cast else value.dtype, copy=True)
            owner._buffers[name] = replacements.setdefault(id(buffer), replacement)


def _can_copy(buffer: Tensor, value: Tensor) -> bool:
    if buffer.layout != torch.strided or value.layout != torch.strided or buffer.is_inference():
        return False
    dimensions = zip(buffer.shape, buffer.stride(), strict=True)
    is_expanded = any(size > 1 and stride == 0 for size, stride in dimensions)
    return buffer.shape == value.shape and _is_same_kind(buffer, value) and not is_expanded


def _is_same_kind(first: Tensor, second: Tensor) -> bool:
    """Return whether a cast between the dtypes changes only the precision."""
    both_real = first.dtype.is_floating_point and second.dtype.is_floating_point
    both_complex = first.dtype.is_complex and second.dtype.is_complex
    return both_real or both_complex or first.dtype == second.dtype


def _check_tensors(tensors: dict[str, Tensor], state: Mapping[str, object]) -> None:
    """Raise if a dtype is incompatible, or if tied parameters have different saved values.

    `load_state_dict` would silently cast the dtype, and keep the last of the tied values.
    """
    first_entries: dict[int, tuple[str, Tensor]] = {}
    for key, tensor in tensors.items():
        value = state.get(key)
        if not isinstance(value, Tensor):
            continue
        if not _is_same_kind(tensor, value):
            raise ValueError(f"{key} is {value.dtype} in the file, and {tensor.dtype} in the model")
        first_key, first_value = first_entries.setdefault(id(tensor), (key, value))
        if isinstance(tensor, nn.Parameter) and not _is_equal(first_value, value):
            raise ValueError(f"{first_key} and {key} are tied in the model, and differ in the file")


def _is_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    return torch.equal(view_bytes(first.to_dense()), view_bytes(second.to_dense()))
