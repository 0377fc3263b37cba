"""Hardware-aware layers whose parameters FSDP2 has sharded.

During a forward pass, FSDP replaces the layer's parameters by unsharded copies. Every other
operation that needs unsharded parameters gathers them temporarily, so all ranks have to call it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ohmtorch.backends import get_backend
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ownership import LEARNED_PARAMETERS
from ohmtorch.crossbar.weight_sync import sync_to_parameters


def is_sharded(value: object) -> bool:
    """Return whether `value` is a `DTensor`, without importing that class."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def gather_tensor(value: Any) -> Any:
    """Return the full tensor if `value` is sharded, and otherwise `value`."""
    return value.full_tensor() if is_sharded(value) else value


def shard_like(template: Any, values: Any) -> Any:
    """Shard `values` as `template`, if that is a sharded tensor of the same shape."""
    if not (is_sharded(template) and isinstance(values, Tensor) and values.shape == template.shape):
        return values
    from torch.distributed.tensor import distribute_tensor  # This module is slow to import.

    return distribute_tensor(
        values.detach(), template.device_mesh, template.placements, src_data_rank=None
    )


@torch.no_grad()
def write_shard(sharded: Any, values: Tensor) -> None:
    """Copy this rank's part of the unsharded `values` into `sharded`."""
    sharded.to_local().copy_(shard_like(sharded, values).to_local())


@torch.no_grad()
def _update_shard_checksum(crossbar: Crossbar) -> bool:
    """Update the checksum of this rank's weight and analog bias, and return whether it changed."""
    host_state = crossbar.host_state
    names = ("weight", "bias") if crossbar.plan.has_bias_column else ("weight",)
    local_shards = [host_state.shards[name].to_local().flatten().float() for name in names]
    values = torch.cat(local_shards) if len(local_shards) > 1 else local_shards[0]
    if not values.numel():
        return False
    if host_state.shard_checksum is None:
        host_state.shard_checksum = values.new_zeros(1, dtype=torch.int64)
    return bool(get_backend(values).update_checksum(values, host_state.shard_checksum))


def accept_shards(layer: Any) -> None:
    """Mark the shards as synchronized, after an optimizer or the layer itself has written them."""
    _update_shard_checksum(layer.analog_module)
    layer.analog_module.host_state.are_shards_synced = True


def were_shards_written(layer: Any) -> bool:
    """Return whether any rank's shard may have been written since `accept_shards`."""
    host_state = layer.analog_module.host_state
    mesh = host_state.shards["weight"].device_mesh
    has_changed = _update_shard_checksum(layer.analog_module)
    was_written = has_changed or not host_state.are_shards_synced
    written_flag = torch.tensor([int(was_written)], device=mesh.device_type)
    for process_group in mesh.get_all_groups():
        dist.all_reduce(written_flag, dist.ReduceOp.MAX, process_group)
    host_state.are_shards_synced = not written_flag.item()
    return not host_state.are_shards_synced


@contextlib.contextmanager
def gather_parameters(layer: Any) -> Iterator[None]:
    """Give `layer` unsharded parameters within the block, and then write them to the shards."""
    crossbar = layer.analog_module
    host_state = crossbar.host_state
    was_written = were_shards_written(layer)
    shards = host_state.shards
    host_state.shards = {}
    parameter_dicts: dict[str, Any] = {
        name: (crossbar if name in LEARNED_PARAMETERS else layer)._parameters for name in shards
    }
    previous_parameters = {name: parameter_dicts[name][name] for name in shards}
    with torch.no_grad():
        full_parameters = {
            name: nn.Parameter(sharded.full_tensor(), sharded.requires_grad)
            for name, sharded in shards.items()
        }
    try:
        for name in shards:
            parameter_dicts[name][name] = full_parameters[name]
        if not was_written:
            sync_to_parameters(crossbar, layer.weight, layer.bias)
        yield
    finally:
        host_state.shards = shards
        for name, sharded in shards.items():
            write_shard(sharded, full_parameters[name])
            previous = previous_parameters[name]
            parameter_dicts[name][name] = previous
            if not is_sharded(previous):  # It is the unsharded copy that FSDP computes with.
                previous.data.copy_(full_parameters[name])
        accept_shards(layer)
