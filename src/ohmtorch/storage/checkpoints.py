"""Saves and loads a model with its configs, and the other state that resuming a run needs."""

from pathlib import Path
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ohmtorch._torch_private import replace_instances
from ohmtorch.config.serialization import find_first_difference
from ohmtorch.crossbar.crossbar import AUTOMATIC_SCALING_DIGEST
from ohmtorch.crossbar.scaling import is_scaling_unset
from ohmtorch.distributed.shards import gather_tensor, is_sharded, shard_like
from ohmtorch.errors import ArgumentError, CheckpointError
from ohmtorch.nn.conversion import convert_layers
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase, unwrap_model
from ohmtorch.storage.file import Checkpoint, ModuleDetails, read_checkpoint, write_checkpoint
from ohmtorch.storage.generators import find_devices, get_generator_states, set_generator_states
from ohmtorch.storage.modules import get_module_state, load_module_state, materialize_tensors
from ohmtorch.storage.rollback import Snapshot, roll_back_on_error


def save(model: nn.Module, path: str | Path, **others: Any) -> None:
    """Save a model, its configs and PyTorch's generator states to one safetensors file.

    An existing file is replaced only when the new one is complete and on the disk. Under FSDP, all
    ranks must call this function, and rank 0 writes the file. docs/files.md describes the format.

    Args:
        model: A digital or analog model.
        path: The output file.
        **others: Further state to save, by name: objects with a `state_dict` method, such as
            optimizers and schedulers, or plain values, such as the epoch. Plain values may be
            numbers, strings, bytes, tensors, NumPy arrays, dtypes, devices and configs, also in
            lists, tuples, sets, deques and dicts.

    Raises:
        CheckpointError: If a value cannot be stored, such as a function or a meta tensor, or if
            the values other than tensors and arrays exceed 100 MB. An existing file is unchanged.
        OSError: If the file cannot be created.

    Example:
        >>> import os, tempfile
        >>> model = ohmtorch.AnalogLinear(4, 3, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ohmtorch.save(model, f"{directory}/run.safetensors", optimizer=optimizer, epoch=7)
        ...     os.listdir(directory)
        ['run.safetensors']
    """
    model = unwrap_model(model)
    states: dict[str, Any] = {}
    module_details = {}
    for name, value in {"model": model, **others}.items():
        if isinstance(value, nn.Module):
            states[name], module_details[name] = get_module_state(value)
        elif hasattr(value, "state_dict"):
            states[name] = value.state_dict()
        else:
            states[name] = value
    has_shards = any(map(is_sharded, states["model"].values()))
    states = replace_instances(Tensor, gather_tensor, states)
    model_state = states.pop("model")
    analog_layers = AnalogLayerBase.named_analog_layers(model)
    checkpoint = Checkpoint(
        model=model_state,
        configs={name: layer.rpu_config for name, layer in analog_layers},
        others=states,
        modules=module_details,
        generators=get_generator_states(find_devices([model, *others.values()])),
    )
    if not has_shards or dist.get_rank() == 0:
        write_checkpoint(Path(path), checkpoint)
    if has_shards:
        dist.barrier()


def load(
    model: nn.Module,
    path: str | Path,
    hardware: Literal["same", "file", "model"] = "same",
    **others: Any,
) -> dict[str, Any]:
    """Load a file that `save` wrote into a model of the same architecture, in place.

    Layers that are analog in the file and digital in the model are converted. No code from the
    file is executed. After any exception, the model, `others` and the generators are unchanged.

    Args:
        model: The model to load into.
        path: The checkpoint file.
        hardware: What to do if an analog layer's config differs from the saved one. "same" raises
            an error. "file" rebuilds the layer with the saved config. "model" keeps the layer's
            config, and loads what `load_state_dict` would.
        **others: Objects with a `load_state_dict` method to restore, under the names that were
            passed to `save`. If there are any, PyTorch's generators are restored too, so that the
            run resumes bit for bit.

    Returns:
        The saved values that are not named in `others`, by name. An object with a `state_dict`
        method is returned as its state dict.

    Raises:
        ArgumentError: If `hardware` is invalid, or an object has no `load_state_dict` method.
        CheckpointError: If the file is damaged, has a newer format, lacks a name in `others`, or
            does not match the model.
        OSError: If the file cannot be opened.

    Example:
        >>> import tempfile
        >>> source = ohmtorch.AnalogLinear(4, 3, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> model = torch.nn.Linear(4, 3)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     ohmtorch.save(source, f"{directory}/run.safetensors", epoch=7)
        ...     ohmtorch.load(model, f"{directory}/run.safetensors")
        {'epoch': 7}
        >>> type(model).__name__
        'AnalogLinear'
    """
    if hardware not in ("same", "file", "model"):
        raise ArgumentError(f"hardware should be 'same', 'file' or 'model', not {hardware!r}")
    for name, other in others.items():
        if not hasattr(other, "load_state_dict"):
            raise ArgumentError(f"{name} has no load_state_dict; load returns plain values")
    model = unwrap_model(model)
    checkpoint = read_checkpoint(Path(path))
    missing_names = sorted(others.keys() - checkpoint.others.keys())
    if missing_names:
        raise CheckpointError(f"{path} holds no {', '.join(missing_names)}")
    mismatch = _find_config_mismatch(model, checkpoint, hardware)
    if not mismatch:
        mismatch = _find_shard_mismatch(model, checkpoint)
    if mismatch:
        raise CheckpointError(f"{path} does not fit: {mismatch}")

    objects = [model, *others.values()]
    with roll_back_on_error(path, objects) as snapshot:
        # An optimizer puts its state on its parameters' device, which must not be meta.
        materialize_tensors(model, checkpoint.model, checkpoint.configs, snapshot)
        for name, other in others.items():
            _load_other(other, checkpoint.others[name], checkpoint.modules.get(name), snapshot)
        _load_model(model, checkpoint, hardware)
        snapshot.restore_generators()  # building crossbars has consumed random numbers
        if others:
            set_generator_states(find_devices(objects), checkpoint.generators)
    return {name: value for name, value in checkpoint.others.items() if name not in others}


def _get_hardware_key(layer_name: str) -> str:
    """Return the state dict key of the tensor with the digests of a layer's config."""
    return f"{layer_name}.analog_module.hardware".lstrip(".")


def _get_saved_digests(checkpoint: Checkpoint, layer_name: str) -> Tensor | None:
    return cast(Tensor | None, checkpoint.model.get(_get_hardware_key(layer_name)))


def _find_differing_field(layer: AnalogLayer, name: str, checkpoint: Checkpoint) -> str:
    """Return the path of the first config field that differs from the saved one, or ""."""
    digests = _get_saved_digests(checkpoint, name)
    has_automatic_scaling = digests is not None and digests[-1] == AUTOMATIC_SCALING_DIGEST
    if has_automatic_scaling and not is_scaling_unset(layer.rpu_config):
        return "mapping.weight_scaling_omega"
    return find_first_difference(layer.rpu_config, checkpoint.configs[name])


def _find_config_mismatch(model: nn.Module, checkpoint: Checkpoint, hardware: str) -> str:
    """Describe the first config difference that `hardware` does not allow, or return ""."""
    if hardware == "model":
        return ""
    for name, layer in AnalogLayerBase.named_analog_layers(model):
        if name not in checkpoint.configs:
            return f"{name or 'the layer'} is digital in the file, and analog in the model"
        if hardware == "same" and (field_path := _find_differing_field(layer, name, checkpoint)):
            return (
                f"the config of {name or 'the layer'} differs in {field_path}; "
                "choose one with hardware='file' or hardware='model'"
            )
    return ""


def _find_shard_mismatch(model: nn.Module, checkpoint: Checkpoint) -> str:
    """Describe the sharded tensors that the file lacks or has in another shape, or return "".

    Under FSDP, all ranks have to fail before the first collective operation of the load.
    """
    if not any(map(is_sharded, model.parameters())):
        return ""
    state = model.state_dict()  # also makes FSDP reshard, which has to precede the snapshot
    mismatched_keys = [
        key
        for key, value in state.items()
        if is_sharded(value) and getattr(checkpoint.model.get(key), "shape", None) != value.shape
    ]
    if mismatched_keys:
        return f"these are missing or of another shape: {', '.join(mismatched_keys)}"
    return ""


def _load_model(model: nn.Module, checkpoint: Checkpoint, hardware: str) -> None:
    """Convert or rebuild the layers that need a saved config, and then load the model's state."""
    analog_layers = dict(AnalogLayerBase.named_analog_layers(model))
    new_configs = {
        name: config
        for name, config in checkpoint.configs.items()
        if name not in analog_layers
        or (hardware == "file" and _find_differing_field(analog_layers[name], name, checkpoint))
    }
    if new_configs:
        convert_layers(model, lambda name, label, layer: new_configs.get(label))

    analog_layers = dict(AnalogLayerBase.named_analog_layers(model))
    state = dict(checkpoint.model)
    for name, config in checkpoint.configs.items():
        layer = analog_layers.get(name)
        saved_digests = _get_saved_digests(checkpoint, name)
        if (
            layer is None
            or saved_digests is None
            or find_first_difference(layer.rpu_config, config)
        ):
            continue
        # Another release may compute other digests for an equal config, so use the current ones.
        # The last digest records the automatic weight scaling, which is state and is loaded.
        digests = torch.tensor(layer.analog_module.get_hardware_digests(), device="cpu")
        state[_get_hardware_key(name)] = torch.cat([digests[:-1], saved_digests[-1:].cpu()])
    load_module_state(model, state, checkpoint.modules.get("model"))


def _load_other(other: Any, state: Any, details: ModuleDetails | None, snapshot: Snapshot) -> None:
    """Restore one of the objects that `load` received as a keyword argument."""
    if isinstance(other, nn.Module):
        materialize_tensors(other, state, (), snapshot)
        load_module_state(other, state, details)
        return
    if isinstance(other, torch.optim.Optimizer):
        _shard_optimizer_state(other, state["state"])
    other.load_state_dict(state)


def _shard_optimizer_state(
    optimizer: torch.optim.Optimizer, states_by_index: dict[int, dict[str, object]]
) -> None:
    """Shard each saved tensor, in place, in the same way as the parameter that it belongs to."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter_state in states_by_index.items():
        parameter = parameters[index] if index < len(parameters) else None
        for name, value in parameter_state.items():
            parameter_state[name] = shard_like(parameter, value)
