"""Data parallelism without DDP: the script calls `all_reduce` on the gradients.

Each rank then writes the same step by the digital route. The replicas stay identical if their
crossbars use the same random numbers and the same sample count.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.errors import ModuleError
from ohmtorch.tracing.random import is_capturing

#: The process group over which a crossbar's gradient was reduced since its last step.
process_groups: "weakref.WeakKeyDictionary[Crossbar, dist.ProcessGroup]" = (
    weakref.WeakKeyDictionary()
)


def record_all_reduce(crossbar: Crossbar, process_group: "dist.ProcessGroup") -> None:
    """Record that the script has reduced a gradient of `crossbar` over `process_group`."""
    if crossbar.plan.algorithm.is_pulsed:
        process_groups[crossbar] = process_group


def synchronize_sample_counts(
    crossbars: Sequence[Crossbar], process_group: "dist.ProcessGroup"
) -> None:
    """Sum each crossbar's sample count over the ranks.

    Raises:
        ModuleError: If the random keys of a crossbar differ between the ranks.
    """
    world_size = dist.get_world_size(process_group)
    if is_capturing(crossbars[0].write_key.device):  # An earlier eager step compared the keys.
        for crossbar in crossbars:
            crossbar.host_state.samples_in_gradient *= world_size
        return
    local_states = [
        (crossbar.host_state.samples_in_gradient, _get_random_keys(crossbar))
        for crossbar in crossbars
    ]
    states_by_rank: list[Any] = [None] * world_size
    dist.all_gather_object(states_by_rank, local_states, process_group)
    states_by_crossbar = zip(*states_by_rank, strict=True)
    for crossbar, states in zip(crossbars, states_by_crossbar, strict=True):
        sample_counts, random_keys = zip(*states, strict=True)
        if len(set(random_keys)) > 1:
            raise ModuleError(
                "a manual all_reduce of gradients needs the same pulsed devices on all ranks, but "
                "their random keys differ; call torch.manual_seed with one seed before building "
                "the model, or use DistributedDataParallel"
            )
        crossbar.host_state.samples_in_gradient = sum(sample_counts)


def _get_random_keys(crossbar: Crossbar) -> tuple[int, int]:
    """Return the key of the device variations, and the present key of the weight writes."""
    write_key = int(crossbar.write_key) + crossbar.host_state.write_count
    return int(crossbar.construction_key), write_key
