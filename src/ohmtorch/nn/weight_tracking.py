"""Tracks the weights of analog layers through the PyTorch calls in a model's `forward`.

A product that equals the layer's is routed to its crossbar. Any other use is recorded, so that the
caller can raise for a layer that is reported as analog but computes digitally.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ohmtorch.nn.exact_products import PRODUCT_ROUTERS, WeightAlias
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import has_crossbar
from ohmtorch.nn.projections import MultiProjectionModule

# PyTorch functions, by their `__name__`.
_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
_RESHAPES = {"reshape", "view", "squeeze", "unsqueeze", "flatten", "unflatten"}
_TRANSPOSITIONS = {"T", "numpy_T", "mT", "H", "mH", "t", "adjoint"}
_PERMUTATIONS = {"transpose", "swapaxes", "permute"}
_PRODUCTS = {
    *PRODUCT_ROUTERS,
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convolution", "bilinear"),
    *("bmm", "baddbmm", "addbmm", "addmv", "dot", "inner", "tensordot", "__rmatmul__"),
    *("multi_head_attention_forward", "linalg_multi_dot"),
}
#: These read no values of their arguments.
_TEMPLATE_FUNCTIONS = {
    *(f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "tensor")),
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")),
    *("new", "grad"),
}
#: These read only the values of their first argument.
_FIRST_ARGUMENT_FUNCTIONS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
#: These pass the values to code that no `TorchFunctionMode` intercepts.
_EXPORTS = {"numpy", "tolist", "__array__", "__dlpack__"}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class DigitalUse(NamedTuple):
    """A digital operation that combined a layer's weight with an activation, or exported it."""

    layer: AnalogLayer
    function_name: str
    #: Whether it is a matrix product with an unshared weight. That is an error even if the model
    #: also calls the layer.
    is_product: bool


class _DerivedTensor(NamedTuple):
    """A tensor that was computed from the weights of `layers`, and from no activation."""

    tensor: Tensor
    layers: tuple[AnalogLayer, ...]
    #: None unless the tensor is the weight itself, apart from casts and either a transposition or
    #: a change of shape.
    is_transposed: bool | None

    def is_alias(self) -> bool:
        """Return whether the tensor is the weight or its transpose, and has not been reshaped."""
        if self.is_transposed is None:
            return False
        return self.is_transposed or self.tensor.shape == self.layers[0].weight.shape


class WeightTracker(TorchFunctionMode):
    """Tracks the weights of some layers while it is active. `torch.compile` can trace it.

    Args:
        model: The module that holds `layers` and all modules that may share their weights.
        layers: The layers to track.

    Attributes:
        digital_uses: The uses of tracked weights that were not routed, in call order.
        routed_layers: The layer of each routed product, in call order.
    """

    def __init__(self, model: nn.Module, layers: Iterable[AnalogLayer]) -> None:
        super().__init__()
        self._is_traced = torch.compiler.is_compiling()
        #: The key is the tensor's `id`, which stays unique because the entry references the tensor.
        #: Under `torch.compile` the key is a running index.
        self._derived: dict[int, _DerivedTensor] = {}
        modules = [] if self._is_traced else [*model.modules()]
        self._buffer_ids = {id(buffer) for module in modules for buffer in module._buffers.values()}
        self._digital_holders = _find_digital_holders(modules)
        self.digital_uses: list[DigitalUse] = []
        self.routed_layers: list[AnalogLayer] = []
        for layer in layers:
            self.track_layer(layer)

    def track_layer(self, layer: AnalogLayer) -> None:
        """Track the current weight of `layer`, unless each access recomputes it."""
        if "parametrizations" in layer._modules:
            return
        weight = layer.weight
        entry = self._find_entry(weight)
        layers = () if entry is None else entry.layers
        if not any(other is layer for other in layers):
            holder = self._get_digital_holder(layer)
            is_routable = holder is None or isinstance(holder, nn.Embedding)
            is_transposed = False if is_routable else None
            self._add_entry(_DerivedTensor(weight, (*layers, layer), is_transposed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _get_function_name(func)
        operands = _collect_operands(name, [*args, *kwargs.values()])
        derived = [entry for entry in map(self._find_entry, operands) if entry is not None]
        layers = tuple(layer for entry in derived for layer in entry.layers)
        if not layers or self._is_inside_layer(layers):
            return func(*args, **kwargs)
        source = derived[0]
        if name in PRODUCT_ROUTERS and len(derived) == 1 and source.is_alias():
            alias = WeightAlias(source.tensor, source.layers, bool(source.is_transposed))
            if (routed := PRODUCT_ROUTERS[name](alias, args, kwargs)) is not None:
                self.routed_layers.append(routed.layer)
                return routed.output
        result = func(*args, **kwargs)
        if _is_in_place(name):
            self._invalidate_copies(source)
        if any(self._is_activation(tensor) for tensor in operands) or name in _EXPORTS:
            self._record_use(name, layers)
            if name not in _PRODUCTS and _has_weight_shape(result, source):
                self._add_entry(_DerivedTensor(result, source.layers, is_transposed=None))
        else:
            self._track_result(name, derived, result)
        return result

    def _find_entry(self, tensor: Tensor) -> _DerivedTensor | None:
        if not self._is_traced:
            return self._derived.get(id(tensor))
        matches = [entry for entry in self._derived.values() if entry.tensor is tensor]
        return matches[-1] if matches else self._find_transposed_entry(tensor)

    def _find_transposed_entry(self, tensor: Tensor) -> _DerivedTensor | None:
        """Recognize results of `T` and `mT`, which PyTorch 2.11's compiler hides from modes."""
        for entry in self._derived.values():
            if _is_transposed_view(tensor, entry.tensor):
                return _DerivedTensor(
                    tensor, entry.layers, _infer_transposition("T", entry, tensor)
                )
        return None

    def _add_entry(self, entry: _DerivedTensor) -> None:
        key = len(self._derived) if self._is_traced else id(entry.tensor)
        self._derived[key] = entry

    def _get_digital_holder(self, layer: AnalogLayer) -> nn.Module | None:
        """Return a digital module that shares the layer's weight."""
        return None if self._is_traced else self._digital_holders.get(id(layer.weight))

    def _is_inside_layer(self, layers: Sequence[AnalogLayer]) -> bool:
        """Return whether the call comes from one of `layers`, which then holds its lock."""
        if self._is_traced:
            return False
        return any(layer.analog_module.lock._is_owned() for layer in layers)  # type: ignore[attr-defined]

    def _is_activation(self, tensor: Tensor) -> bool:
        if isinstance(tensor, nn.Parameter) or tensor.dim() == 0:
            return False
        is_buffer = not self._is_traced and id(tensor) in self._buffer_ids
        return not is_buffer and self._find_entry(tensor) is None

    def _record_use(self, name: str, layers: Sequence[AnalogLayer]) -> None:
        """Record a digital use. For a shared weight, such as a tied embedding's, only products."""
        is_product = name in _PRODUCTS
        for layer in layers:
            is_shared = self._get_digital_holder(layer) is not None
            if is_product or not is_shared:
                self.digital_uses.append(DigitalUse(layer, name, is_product and not is_shared))

    def _invalidate_copies(self, source: _DerivedTensor) -> None:
        """Stop routing the weight's copies, which may differ after an in-place operation."""
        for key, entry in [*self._derived.items()]:
            layer = entry.layers[0]
            if layer is source.layers[0] and entry.tensor is not layer.weight:
                self._derived[key] = _DerivedTensor(entry.tensor, entry.layers, is_transposed=None)

    def _track_result(self, name: str, derived: list[_DerivedTensor], result: object) -> None:
        """Track the tensors in `result`, which the function `name` computed from `derived`."""
        layers: list[AnalogLayer] = []
        for entry in derived:
            layers += [new for new in entry.layers if not any(new is old for old in layers)]
        for tensor in _collect_tensors([result]):
            if tensor.dim() > 0 and self._find_entry(tensor) is None:
                is_transposed = None
                if len(derived) == 1:
                    is_transposed = _infer_transposition(name, derived[0], tensor)
                self._add_entry(_DerivedTensor(tensor, tuple(layers), is_transposed))


def _find_digital_holders(modules: Sequence[nn.Module]) -> dict[int, nn.Module]:
    """Map the `id` of each parameter of a digital module to that module.

    If a parameter has several holders, any other module takes precedence over an embedding.
    """
    embeddings_first = sorted(modules, key=lambda module: not isinstance(module, nn.Embedding))
    return {
        id(parameter): module
        for module in embeddings_first
        if not has_crossbar(module) and not isinstance(module, MultiProjectionModule)
        for parameter in module._parameters.values()
    }


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _infer_transposition(name: str, source: _DerivedTensor, result: Tensor) -> bool | None:
    """Return `is_transposed` for the result of a function of `source` alone."""
    tensor = source.tensor
    if source.is_transposed is None or not result.is_floating_point():
        return None
    if name in _CASTS:
        return source.is_transposed
    if name in _RESHAPES:
        return False if result.dtype == tensor.dtype and not source.is_transposed else None
    if tensor.dim() != 2 or not source.is_alias():
        return None
    if name in _TRANSPOSITIONS:
        return not source.is_transposed
    if name in _PERMUTATIONS:
        is_swapped = result.shape != tensor.shape or result.stride() != tensor.stride()
        return source.is_transposed != is_swapped
    return None


def _is_transposed_view(tensor: Tensor, source: Tensor) -> bool:
    if tensor.dim() != 2 or source.dim() != 2 or tensor.shape != source.shape[::-1]:
        return False
    base = source if source._base is None else source._base
    return tensor._base is base and tensor.stride() == source.stride()[::-1]


def _has_weight_shape(result: object, source: _DerivedTensor) -> bool:
    """Return whether `result` is still a weight, as after a random mask or added noise."""
    if not isinstance(result, Tensor) or result.shape != source.tensor.shape:
        return False
    layout = source.layers[0].analog_module.weight_layout
    return result.numel() >= layout.rows * layout.columns


def _get_function_name(func: Any) -> str:
    """Return the name of a function, or of the property whose `__get__` method it is."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def _collect_operands(name: str, arguments: Sequence[object]) -> list[Tensor]:
    """Return the tensors whose values the function reads."""
    if name in _TEMPLATE_FUNCTIONS:
        return []
    return _collect_tensors(arguments[:1] if name in _FIRST_ARGUMENT_FUNCTIONS else arguments)


def _collect_tensors(values: Iterable[object]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _collect_tensors(value)
    return tensors
