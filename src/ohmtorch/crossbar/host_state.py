"""What the host records about one crossbar. None of it is in a state dict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ohmtorch.algorithms.samples import Rate
from ohmtorch.layout.vectors import Vectors


@dataclass
class SyncRecord:
    """The layer's weight as it was when it last agreed with the crossbar."""

    #: Its `id`, which tells it from a weight that `functional_call` substitutes.
    weight_id: int = 0
    dtype: torch.dtype = torch.float32
    #: Its values, unless the effective weights have the same bits. This is no buffer, because DDP
    #: and moving averages pair the buffers of two models by position.
    last_synced_weight: Tensor | None = None
    #: The version counter of the mapping scales. Only a copy from outside changes it afterwards.
    scales_version: int = -1


@dataclass
class ProgrammingRecord:
    """The circumstances under which the programmed state was made."""

    #: The write key at that time. Only a CUDA graph that steps the crossbar advances it unseen.
    write_key: int = 0
    #: The programmed weights' buffer, and the buffer that tells which weights they belong to.
    buffers: tuple[Tensor, Tensor] | None = None
    #: Those of the noise model and of the drift compensation.
    aging_fingerprints: tuple[object, object] = (None, None)
    #: Whether any config was edited since the fingerprints were last compared.
    is_aging_check_due: bool = False


@dataclass
class HostState:
    """A plain object, because assigning to a module's attributes is slow."""

    sync: SyncRecord = field(default_factory=SyncRecord)
    programming: ProgrammingRecord = field(default_factory=ProgrammingRecord)

    #: Writes so far. It is added to the write key, which spares each write a kernel.
    write_count: int = 0
    #: Calls of the layer so far.
    call_count: int = 0
    #: The fewest batches that any tile's input range is known to have seen.
    range_batch_count: int = 0

    #: The rate of `Tile.update`.
    learning_rate: Rate = 0.1
    #: The number of samples that the layer's present gradient was summed from.
    samples_in_gradient: int = 0
    #: The ID of the backward pass in which samples were last counted.
    counted_backward_id: int = -1
    has_warned_of_digital_route: bool = False
    #: Whether a CUDA graph steps this crossbar.
    is_stepped_by_graph: bool = False
    #: The aging fingerprints of the present config, or None if they have to be computed.
    config_fingerprints: tuple[object, object] | None = None

    #: Receives each call's inputs, and returns whether the call is to be computed exactly.
    input_observer: Callable[[Vectors], bool] | None = None
    #: Is called in place of `launch_mvm`, with the same arguments.
    mvm_observer: Callable[..., None] | None = None

    #: Under FSDP: the sharded parameters, and what is known of this rank's part of the weight.
    shards: dict[str, Any] = field(default_factory=dict)
    shard_checksum: Tensor | None = None
    are_shards_synced: bool = False
