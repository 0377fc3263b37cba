"""Maps digital module classes to analog ones and back.

A subclass of a supported PyTorch class gets a generated class, which derives from both the
subclass and the analog class.
"""

from typing import Any

from torch import Tensor, nn

from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.nn import conv, conv_transpose, recurrent
from ohmtorch.nn.attention import AnalogMultiheadAttention
from ohmtorch.nn.bypass import CustomForwardMixin
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.linear import AnalogLinear, apply_linear

_ANALOG_CLASSES: dict[type, type] = {
    nn.Linear: AnalogLinear,
    nn.Conv1d: conv.AnalogConv1d,
    nn.Conv2d: conv.AnalogConv2d,
    nn.Conv3d: conv.AnalogConv3d,
    nn.ConvTranspose1d: conv_transpose.AnalogConvTranspose1d,
    nn.ConvTranspose2d: conv_transpose.AnalogConvTranspose2d,
    nn.ConvTranspose3d: conv_transpose.AnalogConvTranspose3d,
    nn.MultiheadAttention: AnalogMultiheadAttention,
    nn.RNN: recurrent.ConvertedRNN,
    nn.LSTM: recurrent.ConvertedLSTM,
    nn.GRU: recurrent.ConvertedGRU,
    nn.RNNCell: recurrent.ConvertedRNNCell,
    nn.LSTMCell: recurrent.ConvertedLSTMCell,
    nn.GRUCell: recurrent.ConvertedGRUCell,
}
#: The generated analog class of each digital subclass that has been converted.
_generated_classes: dict[type, type] = {}


class _HuggingFaceConv1D(AnalogLayer):
    """An analog `transformers.Conv1D`: a linear layer whose weight is (inputs, outputs)."""

    def get_weight_layout(self) -> WeightLayout:
        input_count, output_count = self.weight.shape
        return WeightLayout(
            rows=output_count,
            columns=input_count,
            has_bias=self.bias is not None,
            has_inputs_first=True,
        )

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(self, x)


class _GeneratedClassMixin:
    """Makes the instances of a generated class picklable, although it cannot be imported."""

    digital_class: type

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _create_uninitialized_instance, (self.digital_class,), self.__getstate__()


def _create_uninitialized_instance(digital_class: type) -> object:
    return object.__new__(get_analog_class(digital_class))


def get_analog_class(module_class: type) -> Any:
    """Return the analog class for `module_class`, or None if it cannot be converted.

    A subclass of `AnalogLayer` maps to itself.
    """
    if issubclass(module_class, AnalogLayer):
        return module_class
    if module_class in _ANALOG_CLASSES:
        return _ANALOG_CLASSES[module_class]
    if module_class in _generated_classes:
        return _generated_classes[module_class]
    for digital_base in module_class.__mro__:
        if _is_hugging_face_conv1d(digital_base):
            return _generate_class(module_class, digital_base, _HuggingFaceConv1D)
        if digital_base in _ANALOG_CLASSES:
            return _generate_class(module_class, digital_base, _ANALOG_CLASSES[digital_base])
    return None


def get_digital_class(analog_class: type) -> type:
    """Return the class that `convert_to_digital` gives an instance of `analog_class`."""
    if issubclass(analog_class, _GeneratedClassMixin):
        return analog_class.digital_class
    return next(base for base in analog_class.__mro__ if base in _ANALOG_CLASSES)


def _is_hugging_face_conv1d(cls: type) -> bool:
    """The class is recognized by name, because `transformers` is not a dependency."""
    return cls.__name__ == "Conv1D" and cls.__module__.partition(".")[0] == "transformers"


def _generate_class(digital_class: type, digital_base: type, analog_base: type) -> type | None:
    """Return the analog class for a subclass of `digital_base`, or None if it cannot have one.

    Only subclasses of PyTorch's linear and convolutional layers may override the forward pass.
    """
    overrides_forward = any(
        getattr(digital_class, name, None) is not getattr(digital_base, name, None)
        for name in ("forward", "_conv_forward")
    )
    bases: tuple[type, ...]
    if not overrides_forward:
        bases = (analog_base, digital_class)
    elif digital_base in _ANALOG_CLASSES and issubclass(analog_base, AnalogLayer):
        # In this order, `super().forward` in `digital_class` resolves to `analog_base`.
        bases = (CustomForwardMixin, digital_class, analog_base)
    else:
        return None
    namespace = {"digital_class": digital_class, "__module__": __name__}
    analog_class = type(
        f"Analog{digital_class.__name__}", (_GeneratedClassMixin, *bases), namespace
    )
    return _generated_classes.setdefault(digital_class, analog_class)
