"""The custom operators that represent a layer's forward and backward pass under `torch.compile`.

Operators exchange only tensors and plain values. The forward operator therefore finds its layer
through a handle tensor. It attaches the Python objects that the backward operator needs to the
storage of a one-element token tensor, which autograd keeps alive as long as the graph.
"""

import itertools
import secrets
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ohmtorch._torch_private import no_torch_function_modes
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.forward_pass import GradientFlags, SavedContext
from ohmtorch.errors import ModuleError
from ohmtorch.layout.vectors import Window, get_padded_shape
from ohmtorch.nn.executable import LayerExecutable, get_executable
from ohmtorch.optim.deferred_gradient import register_stash_hook, stash_bias_gradient, stash_samples

#: The leading arguments of the forward operator that can have a gradient.
_DIFFERENTIABLE_INPUT_COUNT = len(GradientFlags._fields)
#: The remaining arguments, from `handle` to `output_dtype`.
_NON_DIFFERENTIABLE_INPUT_COUNT = 7
_OPERATOR_TAGS = [torch.Tag.cudagraph_unsafe]

_layers_by_handle: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class _SavedCall(NamedTuple):
    """What the backward operator needs from one call of the forward operator."""

    crossbar: Crossbar
    executable: LayerExecutable
    contexts: list[SavedContext]
    records: Sequence[Tensor | None]
    #: Yields 1 for the first backward pass of this call, 2 for the second, and so on.
    backward_counter: Iterator[int]
    #: The layer's parameters themselves; the operators may receive copies.
    weight: Tensor
    bias: Any


def create_layer_handle(layer: Any) -> Tensor:
    """Register `layer`, and return a tensor that identifies it.

    The value is random, so that a graph from another process cannot match a different layer.
    """
    handle = secrets.randbits(62)
    _layers_by_handle[handle] = layer
    with torch.inference_mode(False):
        return torch.tensor([handle], device="cpu")


def find_crossbar_layer(crossbar: Crossbar) -> Any:
    """Return the layer that holds `crossbar`, or None. This is a linear search of all layers."""
    for layer in list(_layers_by_handle.values()):
        if layer._modules.get("analog_module") is crossbar:
            return layer
    return None


def are_parameters(tensors: tuple[Tensor | None, ...]) -> bool:
    """Return whether no tensor is computed or substituted, as by pruning or `functional_call`."""
    return all(tensor is None or isinstance(tensor, torch.nn.Parameter) for tensor in tensors)


def call_compiled_forward(
    handle: Tensor,
    inputs: tuple[Any, ...],
    window: Window | None,
    margins: tuple[int, ...],
    row_count: int,
    dtype: torch.dtype,
) -> Tensor:
    """Call the forward operator from code that `torch.compile` is tracing.

    Args:
        handle: The layer's result of `create_layer_handle`.
        inputs: The differentiable inputs, each a tensor or None, in the order of `GradientFlags`.
        window: As in `AnalogLayer.apply_crossbar`.
        margins: As in `AnalogLayer.apply_crossbar`.
        row_count: The number of rows of the layer's matrix.
        dtype: The dtype of the output.
    """
    x = inputs[0]
    is_grad_enabled = torch.is_grad_enabled()
    needs_gradient = [
        is_grad_enabled and tensor is not None and tensor.requires_grad for tensor in inputs
    ]
    # Drawing the key in the graph keeps the compiler from merging two calls, and gives a
    # recomputation the same noise.
    rng_key = torch.randint(2**62, (1,), device=x.device)
    if window is None:
        output_shape = [*x.shape[:-1], row_count]
        flat_window = []
    else:
        output_size = window.get_output_shape(get_padded_shape(x.shape[2:], margins))
        output_shape = [x.shape[0], row_count, *output_size]
        flat_window = [*window.size, *window.stride, *window.dilation]
    with no_torch_function_modes():  # a `WeightTracker` must not record this as a digital use
        output, _ = _run_forward_operator(
            *inputs, handle, rng_key, flat_window, [*margins], needs_gradient, output_shape, dtype
        )
    return output


def _unflatten_window(flat_window: list[int]) -> Window | None:
    """Rebuild a window from its concatenated size, stride and dilation."""
    if not flat_window:
        return None
    dimension_count = len(flat_window) // len(Window._fields)
    return Window(*itertools.batched(flat_window, dimension_count))


@torch.library.custom_op("ohmtorch::forward", mutates_args=(), tags=_OPERATOR_TAGS)
def _run_forward_operator(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output_scales: Tensor | None,
    input_range: Tensor | None,
    clip_bounds: Tensor | None,
    handle: Tensor,
    rng_key: Tensor,
    flat_window: list[int],
    margins: list[int],
    needs_gradient: list[bool],
    output_shape: list[int],
    output_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return the layer's output and the token for the backward operator."""
    layer = _layers_by_handle.get(int(handle))
    if layer is None:
        raise ModuleError("a compiled or exported graph needs its analog model, in this process")
    window = _unflatten_window(flat_window)
    with torch.no_grad(), layer.analog_module.lock:
        # The compiler may pass copies, which would miss the writes of `prepare_crossbar`.
        weight = layer.weight
        bias = None if bias is None else layer.crossbar_bias
        crossbar = layer.prepare_crossbar(weight, bias, any(needs_gradient))
        executable = get_executable(
            crossbar,
            layer.training,
            (x, weight, bias),
            window,
            tuple(margins),
            output_dtype,
            *needs_gradient,
        )
        output, contexts, records = executable.run_forward(
            crossbar, x, weight, bias, rng_key.clone()
        )
    token = x.new_empty(1)
    if any(needs_gradient):
        token.untyped_storage().saved_call = _SavedCall(  # type: ignore[attr-defined]
            crossbar=crossbar,
            executable=executable,
            contexts=contexts,
            records=records,
            backward_counter=itertools.count(1),
            weight=weight,
            bias=bias,
        )
    if GradientFlags(*needs_gradient).weight and not crossbar.plan.uses_layer_weight:
        register_stash_hook(weight)
    return output, token


@_run_forward_operator.register_fake
def _make_fake_outputs(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, output_shape, output_dtype = args
    return x.new_empty(output_shape, dtype=output_dtype), x.new_empty(1)


@torch.library.custom_op("ohmtorch::backward", mutates_args=(), tags=_OPERATOR_TAGS)
def _run_backward_operator(
    token: Tensor, output_gradient: Tensor, inputs: list[Tensor | None], needs_gradient: list[bool]
) -> list[Tensor]:
    """Return the gradient of each input whose entry in `needs_gradient` is True."""
    call: _SavedCall = token.untyped_storage().saved_call  # type: ignore[attr-defined]
    crossbar = call.crossbar
    plan = call.executable.options.plan
    operands: list[Any] = inputs
    x, weight, bias = operands[:3]
    with torch.no_grad():
        gradients = call.executable.run_backward(
            crossbar,
            call.contexts,
            next(call.backward_counter),
            output_gradient,
            x,
            weight,
            bias,
            *call.records,
        )
        if isinstance(gradients.weight, list):
            # The graph cannot carry sample batches, so they are stashed and tensors replace them.
            batches = gradients.weight
            weight_gradient = stash_samples(crossbar, plan, call.weight, batches)
            bias_gradient = gradients.bias
            if plan.has_bias_column and bias_gradient is not None:
                bias_gradient = stash_bias_gradient(
                    crossbar, plan, call.bias, bias_gradient, batches
                )
            gradients = gradients._replace(weight=weight_gradient, bias=bias_gradient)
        return [
            gradient.to(operand.dtype).contiguous()  # type: ignore[union-attr]
            for gradient, operand, is_needed in zip(
                gradients, operands, needs_gradient, strict=True
            )
            if is_needed
        ]


@_run_backward_operator.register_fake
def _make_fake_gradients(
    token: Tensor, output_gradient: Tensor, inputs: list[Tensor], needs_gradient: list[bool]
) -> list[Tensor]:
    return [
        tensor.new_empty(tensor.shape)
        for tensor, is_needed in zip(inputs, needs_gradient, strict=True)
        if is_needed
    ]


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, token = output
    *_, needs_gradient, _output_shape, _output_dtype = inputs
    ctx.save_for_backward(token, *inputs[:_DIFFERENTIABLE_INPUT_COUNT])
    ctx.mark_non_differentiable(token)
    ctx.needs_gradient = needs_gradient


def _compute_gradients(
    ctx: Any, output_gradient: Tensor, token_gradient: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Return one gradient, or None, for each argument of the forward operator."""
    token, *inputs = ctx.saved_tensors
    computed = iter(_run_backward_operator(token, output_gradient, inputs, ctx.needs_gradient))
    gradients = [next(computed) if is_needed else None for is_needed in ctx.needs_gradient]
    return (*gradients, *[None] * _NON_DIFFERENTIABLE_INPUT_COUNT)


_run_forward_operator.register_autograd(_compute_gradients, setup_context=_set_up_context)
