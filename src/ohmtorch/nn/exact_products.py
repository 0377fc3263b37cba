"""Routes PyTorch calls on a layer's `weight` to its crossbar, where both compute the same product.

Each `_route_*` function takes an alias of a weight and the arguments of a call. It returns the
analog result, or None if the call computes something that the crossbar does not.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ohmtorch.nn.conv import _AnalogConv
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.linear import apply_linear


class WeightAlias(NamedTuple):
    """A tensor that is the weight of `layers`, apart from casts and a transposition."""

    tensor: Tensor
    layers: tuple[AnalogLayer, ...]
    is_transposed: bool


class RoutedProduct(NamedTuple):
    """The analog result of a call, and the layer that computed it."""

    layer: AnalogLayer
    output: Tensor


# The arguments of an arbitrary PyTorch function.
type Arguments = tuple[Any, ...]
type Keywords = Mapping[str, Any]


def _bind_arguments(names: tuple[str, ...], args: Arguments, kwargs: Keywords) -> Keywords:
    """Return all arguments by name. `names` are those of the positional parameters."""
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _select_layer(alias: WeightAlias, bias: Tensor | None) -> tuple[AnalogLayer, bool] | None:
    """Return the layer that computes the product, and whether `bias` is that layer's bias.

    Returns None if the crossbar has a bias column that the call does not ask for.
    """
    for layer in alias.layers:
        if bias is layer.bias:
            return layer, True
    layer = alias.layers[0]
    return None if layer.analog_module.plan.has_bias_column else (layer, False)


def _compute_linear(
    alias: WeightAlias,
    inputs: Tensor,
    bias: Tensor | None = None,
    *,
    has_inputs_first: bool = False,
) -> RoutedProduct | None:
    """Compute a linear product. `has_inputs_first` means that `alias` is used as (in, out)."""
    selection = _select_layer(alias, bias)
    if selection is None or alias.tensor.dim() != 2:
        return None
    layer, adds_bias = selection
    is_alias_inputs_first = (
        alias.is_transposed != layer.analog_module.weight_layout.has_inputs_first
    )
    if has_inputs_first != is_alias_inputs_first:  # the call multiplies in the other direction
        return None
    output = apply_linear(layer, inputs, adds_bias)
    if not adds_bias and bias is not None:
        output = output + bias
    return RoutedProduct(layer, output)


def _route_linear(alias: WeightAlias, args: Arguments, kwargs: Keywords) -> RoutedProduct | None:
    arguments = _bind_arguments(("input", "weight", "bias"), args, kwargs)
    if arguments["weight"] is not alias.tensor:
        return None
    return _compute_linear(alias, arguments["input"], arguments.get("bias"))


def _route_matmul(alias: WeightAlias, args: Arguments, kwargs: Keywords) -> RoutedProduct | None:
    if kwargs or len(args) != 2:
        return None
    left, right = args
    if right is alias.tensor:
        return _compute_linear(alias, left, has_inputs_first=True)
    if right.dim() == 1:
        return _compute_linear(alias, right)
    routed = _compute_linear(alias, right.mT)
    return None if routed is None else RoutedProduct(routed.layer, routed.output.mT)


def _route_addmm(alias: WeightAlias, args: Arguments, kwargs: Keywords) -> RoutedProduct | None:
    if kwargs or len(args) != 3 or args[2] is not alias.tensor:
        return None
    bias, inputs, _ = args
    return _compute_linear(alias, inputs, bias, has_inputs_first=True)


def _route_einsum(alias: WeightAlias, args: Arguments, kwargs: Keywords) -> RoutedProduct | None:
    """Route equations such as "...i,oi->...o", with the operands in either order."""
    equation, *operands = args
    if not isinstance(equation, str) or len(operands) != 2 or "->" not in equation:
        return None
    left_side, output_labels = equation.replace(" ", "").split("->")
    operand_labels = left_side.split(",")
    weight_index = 0 if operands[0] is alias.tensor else 1
    input_index = 1 - weight_index
    weight_labels = operand_labels[weight_index]
    input_labels = operand_labels[input_index]
    batch_labels = input_labels[:-1]
    matrix_labels = input_labels[-1:] + output_labels[-1:]
    is_matrix = weight_labels in (matrix_labels, matrix_labels[::-1])
    if output_labels[:-1] != batch_labels or not is_matrix:
        return None
    labels = batch_labels.replace("...", "") + matrix_labels
    if len(set(labels)) != len(labels) or "." in labels:
        return None
    has_inputs_first = weight_labels == matrix_labels
    return _compute_linear(alias, operands[input_index], has_inputs_first=has_inputs_first)


def _route_linear_cross_entropy(
    alias: WeightAlias, args: Arguments, kwargs: Keywords
) -> RoutedProduct | None:
    arguments = _bind_arguments(("input", "linear_weight", "target"), args, kwargs)
    if arguments["linear_weight"] is not alias.tensor:
        return None
    routed = _compute_linear(alias, arguments["input"], arguments.get("linear_bias"))
    if routed is None:
        return None
    names = ("target", "weight", "reduction", "ignore_index", "label_smoothing")
    options = {name: arguments[name] for name in names if arguments.get(name) is not None}
    return RoutedProduct(routed.layer, nn.functional.cross_entropy(routed.output, **options))


def _route_convolution(
    dimension_count: int, alias: WeightAlias, args: Arguments, kwargs: Keywords
) -> RoutedProduct | None:
    names = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
    arguments = _bind_arguments(names, args, kwargs)
    bias = arguments.get("bias")
    if arguments["weight"] is not alias.tensor or (selection := _select_layer(alias, bias)) is None:
        return None
    layer, adds_bias = selection
    if not isinstance(layer, _AnalogConv) or len(layer.kernel_size) != dimension_count:
        return None
    if arguments.get("groups", 1) != layer.groups:
        return None
    stride = _expand_size(arguments.get("stride", 1), dimension_count)
    padding = _expand_size(arguments.get("padding", 0), dimension_count)
    dilation = _expand_size(arguments.get("dilation", 1), dimension_count)
    output = layer.convolve(arguments["input"], stride, padding, dilation, "zeros", adds_bias)
    if not adds_bias and bias is not None:
        output = output + bias.view(-1, *[1] * dimension_count)
    return RoutedProduct(layer, output)


def _expand_size(size: str | int | Sequence[int], dimension_count: int) -> str | tuple[int, ...]:
    """Return one value for each dimension. A padding such as "same" stays a string."""
    if isinstance(size, str):
        return size
    sizes = (size,) if isinstance(size, int) else tuple(size)
    return sizes * dimension_count if len(sizes) == 1 else sizes


#: The routing function for each PyTorch function, by its `__name__`.
PRODUCT_ROUTERS: dict[str, Callable[[WeightAlias, Arguments, Keywords], RoutedProduct | None]] = {
    "linear": _route_linear,
    **dict.fromkeys(["matmul", "__matmul__", "linalg_matmul", "mm", "mv"], _route_matmul),
    "addmm": _route_addmm,
    "einsum": _route_einsum,
    "linear_cross_entropy": _route_linear_cross_entropy,
    **{f"conv{count}d": functools.partial(_route_convolution, count) for count in (1, 2, 3)},
}
