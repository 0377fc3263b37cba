"""Gets and sets the states of PyTorch's default generators, on the CPU and on accelerators."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def find_devices(objects: Iterable[object]) -> set[torch.device]:
    """Return the CPU and each accelerator that holds a tensor of a module among `objects`."""
    devices = set()
    for module in objects:
        if isinstance(module, nn.Module):
            tensors = itertools.chain(module.parameters(), module.buffers())
            devices |= {tensor.device for tensor in tensors}
    accelerators = {
        device for device in devices if hasattr(getattr(torch, device.type, None), "get_rng_state")
    }
    return accelerators | {torch.device("cpu")}


def get_generator_states(devices: Iterable[torch.device]) -> dict[str, Tensor]:
    """Return the state of each device's generator, by device name."""
    states = {}
    for device in devices:
        if device.type == "cpu":
            states["cpu"] = torch.get_rng_state()
        else:
            states[str(device)] = getattr(torch, device.type).get_rng_state(device)
    return states


def set_generator_states(devices: Iterable[torch.device], states: dict[str, Tensor]) -> None:
    """Set each device's generator.

    A device that is not in `states` gets the state of another device of its type, if there is one.
    """
    for device in devices:
        same_type_names = [name for name in states if name.partition(":")[0] == device.type]
        if not same_type_names:
            continue
        state = states.get(str(device), states[same_type_names[0]])
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            getattr(torch, device.type).set_rng_state(state, device)
