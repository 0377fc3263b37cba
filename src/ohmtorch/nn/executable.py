"""The launch lists of one layer for one input signature."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ohmtorch._torch_private import is_inside_backward
from ohmtorch.crossbar.backward_pass import BackwardOptions, Gradients, compute_backward
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.forward_pass import (
    ForwardOptions,
    GradientFlags,
    SavedContext,
    compute_forward,
    select_precision,
)
from ohmtorch.crossbar.input_range import initialize_ranges, needs_range_initialization
from ohmtorch.distributed.shards import write_shard
from ohmtorch.launch.launch_list import LaunchList, get_signature
from ohmtorch.layout.vectors import Window, get_geometry

#: The n-th backward pass of one forward pass adds n times this to its RNG offset.
_BACKWARD_RNG_STRIDE = 2**40 + 1
#: The number of tensors in `OutputRecords`.
RECORD_COUNT = 3


class LayerExecutable:
    """Runs the passes of a layer. It is valid for one state version and one input signature.

    Args:
        options: Those of the forward pass.
        is_reusable: As in `LaunchList`.
    """

    __slots__ = ("_backward_lists", "_forward_list", "_splits_batch", "options")

    def __init__(self, options: ForwardOptions, is_reusable: bool) -> None:
        self.options = options
        self._splits_batch = options.training and options.plan.config.modifier.per_batch_sample
        self._forward_list = LaunchList(functools.partial(compute_forward, options), is_reusable)
        self._backward_lists: dict[object, LaunchList] = {}

    def run_forward(
        self,
        crossbar: Crossbar,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rng_key: Tensor | None = None,
    ) -> tuple[Tensor, list[SavedContext], Sequence[Tensor | None]]:
        """Return the output, and for each part of the batch its context and its output records.

        Args:
            rng_key: One int64 element, which replaces draws from PyTorch's generator.
        """
        layer_weight = weight if self.options.plan.uses_layer_weight else None
        if rng_key is None and not self._splits_batch:
            output, context, *records = self._forward_list.run(crossbar, x, layer_weight, bias)
            return output, [context], records
        outputs = []
        contexts: list[Any] = []
        records = []
        for index, part in enumerate(self._split_batch(x)):
            rng_offset = None if rng_key is None else 2 * index
            output, context, *part_records = crossbar.launch(
                compute_forward, self.options, part, layer_weight, bias, rng_offset, rng_key
            )
            outputs.append(output)
            contexts.append(context)
            records += part_records
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0], contexts, records

    def run_backward(
        self,
        crossbar: Crossbar,
        contexts: Sequence[SavedContext],
        pass_number: int,
        d: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *records: Tensor | None,
    ) -> Gradients:
        """Return the gradients of a call of `run_forward`, whose output has the gradient `d`.

        Args:
            pass_number: 1 for the first backward pass of that call, 2 for the second, and so on.
        """
        if not self.options.plan.uses_layer_weight:
            weight = bias = None
        rng_distance = pass_number * _BACKWARD_RNG_STRIDE
        if len(contexts) > 1:
            return self._run_backward_in_parts(
                crossbar, contexts, rng_distance, d, x, weight, bias, records
            )
        context = contexts[0]
        launch_context = crossbar.get_launch_context()
        key = (
            crossbar.state_version,
            launch_context,
            context.rng_key is None,
            *map(get_signature, (x, d, weight, bias)),
        )
        launch_list = self._backward_lists.get(key)
        if launch_list is None:
            function = functools.partial(compute_backward, BackwardOptions(self.options))
            launch_list = LaunchList(function, is_reusable=launch_context is not None)
            self._backward_lists[key] = launch_list
        rng_offset = context.rng_offset + rng_distance
        return launch_list.run(crossbar, x, d, weight, bias, rng_offset, *records, *context)

    def _run_backward_in_parts(
        self,
        crossbar: Crossbar,
        contexts: Sequence[SavedContext],
        rng_distance: int,
        d: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        records: Sequence[Tensor | None],
    ) -> Gradients:
        options = BackwardOptions(self.options, batch_share=1 / len(contexts))
        parts = zip(contexts, self._split_batch(x), self._split_batch(d), strict=True)
        x_gradients: list[Any] = []
        totals: list[Any] = []
        for index, (context, inputs, errors) in enumerate(parts):
            part_records = records[index * RECORD_COUNT : (index + 1) * RECORD_COUNT]
            rng_offset = context.rng_offset + rng_distance
            arguments = inputs, errors, weight, bias, rng_offset, *part_records, *context
            x_gradient, *gradients = crossbar.launch(compute_backward, options, *arguments)
            x_gradients.append(x_gradient)
            if totals:
                pairs = zip(totals, gradients, strict=True)
                gradients = [None if total is None else total + part for total, part in pairs]
            totals = gradients
        return Gradients(torch.cat(x_gradients) if self.options.needs_gradient.x else None, *totals)

    def _split_batch(self, batch: Tensor) -> Sequence[Tensor]:
        """Return the parts that each get weight noise of their own."""
        if self._splits_batch and batch.dim() > 1 and len(batch):
            return batch.split(1)
        return (batch,)


def get_executable(
    crossbar: Crossbar,
    training: bool,
    inputs: Sequence[Any],
    window: Window | None,
    margins: tuple[int, ...],
    dtype: torch.dtype,
    *needs_gradient: bool,
) -> LayerExecutable:
    """Return the executable of one call, and let the crossbar see `x` if it learns from that.

    Args:
        training: Whether the layer is in training mode.
        inputs: They start with `x`, the weight and the bias.
        window: With `margins`, as in `AnalogLayer.apply_crossbar`.
        dtype: That of the output.
        needs_gradient: The fields of `GradientFlags`.
    """
    x, weight, bias = inputs[:3]
    plan = crossbar.plan
    advances = training and not is_inside_backward()
    launch_context = crossbar.get_launch_context()
    key = (
        get_signature(x),
        get_signature(weight) if plan.uses_layer_weight else None,
        get_signature(bias),
        window,
        margins,
        dtype,
        training,
        advances,
        needs_gradient,
        launch_context,
    )
    executable = crossbar.launch_cache.get_entry(key)
    if executable is None:
        options = ForwardOptions(
            plan=plan,
            geometry=get_geometry(x, window, plan.tiling, margins),
            margins=margins,
            precision=select_precision(plan, x.dtype),
            dtype=dtype,
            training=training,
            advances=advances,
            needs_gradient=GradientFlags(*needs_gradient),
        )
        executable = LayerExecutable(options, is_reusable=launch_context is not None)
        if launch_context is not None:
            crossbar.launch_cache.add_entry(key, executable)
    options = executable.options
    observer = crossbar.host_state.input_observer
    if observer is not None:
        is_perfect = observer(options.to_vectors(x.detach()))
        return LayerExecutable(options._replace(is_perfect=is_perfect), is_reusable=False)
    if advances and needs_range_initialization(crossbar):
        initialize_ranges(crossbar, options.to_vectors(x.detach()))
        if shards := crossbar.host_state.shards:
            write_shard(shards["input_range"], crossbar.get_parameter("input_range"))
    return executable
