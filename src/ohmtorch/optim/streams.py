"""Lets the layers of one step run concurrently on a GPU.

The update of a small layer is a long chain for each of few cells, which leaves most of a GPU idle.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from ohmtorch.optim.layer_update import LayerUpdate
from ohmtorch.tracing.random import is_capturing

_STREAM_COUNT = 8
#: With fewer samples, the host takes longer over the streams than the GPU over the update.
_MIN_SAMPLE_COUNT = 2**14


def run_on_streams(updates: Sequence[LayerUpdate], action: Callable[[LayerUpdate], None]) -> None:
    """Call `action` on each update, on streams where that is quicker; the current one waits."""
    device = updates[0].weight.device
    if not (updates[0].weight.is_cuda and _should_use_streams(updates, device)):
        for update in updates:
            action(update)
        return
    main = torch.cuda.current_stream(device)
    streams = _get_streams(device)
    used_count = 0
    try:
        for update in updates:
            stream = streams[used_count % _STREAM_COUNT]
            stream.wait_stream(main)
            used_count += 1
            with torch.cuda.stream(stream):
                action(update)
    finally:
        for stream in streams[:used_count]:
            main.wait_stream(stream)


def _should_use_streams(updates: Sequence[LayerUpdate], device: torch.device) -> bool:
    counts = (samples.x.vector_count for update in updates for samples in update.batches or ())
    if not (is_capturing(device) or max(counts, default=0) >= _MIN_SAMPLE_COUNT):
        return False
    return all(update.weight.device == device and update.is_independent() for update in updates)


@functools.cache
def _get_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_STREAM_COUNT)]
