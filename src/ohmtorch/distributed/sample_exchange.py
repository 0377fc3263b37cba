"""Gathers the samples of an in-memory update from all ranks.

The ranks first exchange a header with the shapes of their samples. Each rank then sends the values
as one flat tensor, padded to the length of the longest one.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.layout.vectors import Vectors, Window, get_geometry


class _BatchLayout(NamedTuple):
    """What is needed to rebuild one `Samples` from its values."""

    window: Window | None
    #: By the names of `_get_tensors`.
    shapes: dict[str, tuple[int, ...]]


class _Header(NamedTuple):
    """What one rank is going to send for one crossbar."""

    sample_count: int
    #: None if the rank has no samples for an in-memory update.
    layouts: list[_BatchLayout] | None


class SampleExchange:
    """The exchange of samples within one process group.

    Attributes:
        gathered_bytes: The size of all samples gathered so far, padding included.
    """

    def __init__(self, process_group: "dist.ProcessGroup") -> None:
        self._process_group = process_group
        self._world_size = dist.get_world_size(process_group)
        self.gathered_bytes = 0

    def gather_samples(
        self, crossbars: Sequence[Crossbar], local_batches: Sequence[list[Samples] | None]
    ) -> list[list[Samples] | None]:
        """Gather the samples of each crossbar, and sum its sample count over the ranks.

        Args:
            crossbars: The same crossbars on every rank.
            local_batches: For each crossbar, this rank's samples, or None if it has none.

        Returns:
            For each crossbar, the samples of all ranks in rank order, or None if any rank has none.
        """
        local_headers = [
            _make_header(crossbar, batches)
            for crossbar, batches in zip(crossbars, local_batches, strict=True)
        ]
        headers_by_rank: list[Any] = [None] * self._world_size
        dist.all_gather_object(headers_by_rank, local_headers, self._process_group)
        headers_by_crossbar = zip(*headers_by_rank, strict=True)
        gathered_batches: list[list[Samples] | None] = []
        for crossbar, batches, headers in zip(
            crossbars, local_batches, headers_by_crossbar, strict=True
        ):
            crossbar.host_state.samples_in_gradient = sum(header.sample_count for header in headers)
            layouts_by_rank = [header.layouts for header in headers]
            if batches is None or None in layouts_by_rank:
                gathered_batches.append(None)
            else:
                gathered_batches.append(self._gather_batches(crossbar, batches, layouts_by_rank))
        return gathered_batches

    def _gather_batches(
        self,
        crossbar: Crossbar,
        local_batches: list[Samples],
        layouts_by_rank: list[list[_BatchLayout]],
    ) -> list[Samples]:
        sizes_by_rank = [
            [math.prod(shape) for layout in layouts for shape in layout.shapes.values()]
            for layouts in layouts_by_rank
        ]
        max_length = max(map(sum, sizes_by_rank))
        weight = crossbar.analog_weight  # Determines the device and the dtype.
        local_tensors = [
            tensor.flatten().to(weight)
            for samples in local_batches
            for tensor in _get_tensors(samples).values()
        ]
        padding = weight.new_zeros(max_length - sum(map(len, local_tensors)))
        received = weight.new_empty(self._world_size, max_length)
        dist.all_gather(list(received), torch.cat([*local_tensors, padding]), self._process_group)
        self.gathered_bytes += received.nbytes

        batches = []
        for values, sizes, layouts in zip(received, sizes_by_rank, layouts_by_rank, strict=True):
            chunks = iter(values[: sum(sizes)].split(sizes))
            for layout in layouts:
                tensors = {name: next(chunks).view(shape) for name, shape in layout.shapes.items()}
                batches.append(self._rebuild_samples(crossbar, layout.window, tensors))
        return batches

    def _rebuild_samples(
        self, crossbar: Crossbar, window: Window | None, tensors: dict[str, Tensor]
    ) -> Samples:
        """Invert `_get_tensors`. The errors are divided so that the update is the ranks' mean."""
        inputs = tensors.pop("x")
        errors = tensors.pop("d") / self._world_size
        geometry = get_geometry(inputs, window, crossbar.plan.tiling)
        vector_count = geometry.count_vectors(inputs)
        input_vectors = Vectors(inputs, geometry.inputs, vector_count)
        error_vectors = Vectors(errors, geometry.outputs, vector_count)
        return Samples(input_vectors, error_vectors, geometry, tensors)


def _get_tensors(samples: Samples) -> dict[str, Tensor]:
    return {"x": samples.x.data, "d": samples.d.data, **samples.scales}


def _make_header(crossbar: Crossbar, batches: list[Samples] | None) -> _Header:
    layouts = None if batches is None else [_get_layout(samples) for samples in batches]
    return _Header(crossbar.host_state.samples_in_gradient, layouts)


def _get_layout(samples: Samples) -> _BatchLayout:
    shapes = {name: tuple(tensor.shape) for name, tensor in _get_tensors(samples).items()}
    return _BatchLayout(samples.geometry.window, shapes)
