"""Keeps what a captured CUDA graph works on alive for as long as the graph.

A replay works by address, on device state and on digital buffers such as a batch norm's. PyTorch
2.11 does not tell which graph is being captured, so `CUDAGraph.capture_begin` and `capture_end`
are wrapped, from the creation of the first analog layer on.
"""

import contextlib
import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer


class _Capture(NamedTuple):
    graph: Any
    #: The modules that have been called so far. A layer does not know the model around it.
    modules: set[nn.Module]
    #: Removes the hook that records them.
    cleanup: contextlib.ExitStack


#: The running captures, by the `id` of their graphs.
_captures: dict[int, _Capture] = {}


def keep_alive(part: nn.Module | Optimizer) -> None:
    """Attach `part`, and every module that the capture calls, to the graph being captured."""
    for capture in [*_captures.values()]:
        vars(capture.graph).setdefault("_analog_parts", set()).add(part)


@functools.cache
def track_graph_captures() -> None:
    """Wrap the two methods of `torch.cuda.CUDAGraph`, once."""
    wrap_graph_class(torch.cuda.CUDAGraph)


def wrap_graph_class(graph_class: Any) -> None:
    """Make each capture by this class record the modules that it calls."""
    begin_capture = graph_class.capture_begin
    end_capture = graph_class.capture_end

    @functools.wraps(begin_capture)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        begin_capture(graph, *args, **kwargs)
        modules: set[nn.Module] = set()
        cleanup = contextlib.ExitStack()
        cleanup.enter_context(register_module_forward_pre_hook(lambda m, _: modules.add(m)))
        # A compiled module warns that it calls global hooks twice, which does not matter here.
        cleanup.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".* when there are global hooks on modules")
        _captures[id(graph)] = _Capture(graph, modules, cleanup)

    @functools.wraps(end_capture)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        if capture := _captures.pop(id(graph), None):
            capture.cleanup.close()
            if parts := vars(graph).get("_analog_parts"):
                parts.update(capture.modules)
        end_capture(graph, *args, **kwargs)

    graph_class.capture_begin = capture_begin
    graph_class.capture_end = capture_end
