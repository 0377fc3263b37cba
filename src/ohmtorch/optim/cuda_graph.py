"""A step that runs as a CUDA graph."""

import collections
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ohmtorch._torch_private import flatten_tree, renew_accumulator, replace_instances
from ohmtorch.distributed.registry import find_layers
from ohmtorch.errors import OhmtorchWarning
from ohmtorch.optim.sampled_gradient import clear_dense_gradient
from ohmtorch.tracing.guards import count_invalidated_guards

#: Calls with one key that run eagerly before it is captured.
_WARMUP_CALL_COUNT = 2
_MAX_GRAPH_COUNT = 8
_EAGER_CALL_WARNING_THRESHOLD = 16


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: Any
    #: The gradients that a replay fills.
    gradients: list[tuple[Tensor, Any]]


class CapturedStep:
    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._graphs: dict[Any, _Graph] = {}
        self._call_counts: collections.Counter[Any] = collections.Counter()
        self._optimizers: dict[Optimizer, None] = {}
        self._modules: dict[nn.Module, None] = {}
        self._analog_layers: list[Any] = []
        self._consecutive_eager_count = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten_tree((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not (torch.cuda.is_initialized() and all(tensor.is_cuda for tensor in tensors)):
            return self._step(*args, **kwargs)
        shapes = [(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else t for t in leaves]
        key = structure, *shapes, *self._get_constants()
        if key not in self._graphs:
            self._call_counts[key] += 1
            if self._call_counts[key] <= _WARMUP_CALL_COUNT:
                return self._run_eagerly(args, kwargs)
            self._capture(key, args, kwargs)
        graph, inputs, outputs, gradients = self._graphs[key]
        self._consecutive_eager_count = 0
        with torch.no_grad():
            for static, argument in zip(inputs, tensors, strict=True):
                static.copy_(argument)
        graph.replay()
        for parameter, gradient in gradients:
            parameter.grad = clear_dense_gradient(gradient)
        return replace_instances(Tensor, lambda tensor: tensor.detach().clone(), outputs)

    def _get_constants(self) -> list[Any]:
        """Return all that a graph treats as constant."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        values = [leaf for group in groups for leaf in flatten_tree([*group.values()])[0]]
        return [
            *(layer._modules["analog_module"].get_graph_key() for layer in self._get_layers()),
            count_invalidated_guards(),
            torch.is_grad_enabled(),
            *(module.training for module in self._modules),
            *((v.data_ptr(), v.requires_grad) if isinstance(v, Tensor) else v for v in values),
        ]

    def _get_layers(self) -> list[Any]:
        """Return the step's analog layers. One that was made digital since then drops out."""
        return [layer for layer in self._analog_layers if "analog_module" in layer._modules]

    def _find_layers(self) -> None:
        """A module may use a layer without calling it, and an optimizer may step any layer."""
        parameters = (
            parameter
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
        modules = [inner for module in self._modules for inner in module.modules()]
        layers = [module for module in modules if "analog_module" in module._modules]
        self._analog_layers = [*dict.fromkeys([*layers, *find_layers(parameters)])]

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        """Run the step, and record which optimizers and modules take part in it."""
        self._consecutive_eager_count += 1
        if self._consecutive_eager_count == _EAGER_CALL_WARNING_THRESHOLD:
            message = (
                "the step is not captured, as its shapes or settings keep changing; "
                "for a schedule, give a fused optimizer its rate as a tensor on the GPU"
            )
            warnings.warn(message, OhmtorchWarning, stacklevel=3)
        if len(self._call_counts) > 8 * _MAX_GRAPH_COUNT:
            self._call_counts.clear()
        with (
            register_optimizer_step_pre_hook(lambda o, *_: self._optimizers.setdefault(o)),
            nn.modules.module.register_module_forward_pre_hook(
                lambda m, _: self._modules.setdefault(m)
            ),
        ):
            outputs = self._step(*args, **kwargs)
        self._find_layers()
        return replace_instances(Tensor, Tensor.detach, outputs)

    def _capture(self, key: Any, args: Any, kwargs: Any) -> None:
        if len(self._graphs) == _MAX_GRAPH_COUNT:
            del self._graphs[next(iter(self._graphs))]
        modules = self._modules
        if not any(isinstance(module, nn.parallel.DistributedDataParallel) for module in modules):
            for parameter in {p for module in modules for p in module.parameters(recurse=False)}:
                renew_accumulator(parameter)
        static = replace_instances(Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = replace_instances(Tensor, Tensor.detach, self._step(*static[0], **static[1]))
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        gradients = [(p, p.grad) for group in groups for p in group["params"]]
        inputs = [leaf for leaf in flatten_tree(static)[0] if isinstance(leaf, Tensor)]
        self._graphs[key] = _Graph(graph, inputs, outputs, gradients)


def captured(step: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs `step` as a CUDA graph, from its third or fourth call on.

    Every call is one real step, with fresh noise. New shapes, modes, configs or optimizer settings
    get a graph of their own. On a CPU the step just runs.

    Args:
        step: A function of tensors, such as one forward pass, backward pass and optimizer step.
            It may not wait for the GPU, and its other Python runs only until it is captured.

    Returns:
        A function with the same arguments, whose results are detached copies.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 3)
        >>> optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        >>> @ohmtorch.captured
        ... def train_step(x):
        ...     optimizer.zero_grad()
        ...     loss = layer(x).square().mean()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> train_step(torch.randn(2, 4)).shape
        torch.Size([])
    """
    return CapturedStep(step)
