"""The values that a planning function sees in place of tensors and run-time numbers."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

#: GPU kernels use vector loads if their addresses are multiples of this many bytes.
VECTOR_ALIGNMENT = 16


class PlaceholderSource(Protocol):
    """What a placeholder needs of the builder that created it."""

    def add_allocation(self, tensor: Tensor) -> "TensorPlaceholder": ...

    def add_call(self, function: Callable[..., object], arguments: tuple[object, ...]) -> int: ...


class NumberPlaceholder:
    """The number, or the address of the tensor, in a slot of the launch list, plus a constant.

    Attributes:
        value: The sum in the call that is being planned.
        slot: The index of the base among the run-time values.
        offset: The constant.
        is_address: Whether the slot holds a tensor, whose address is the base.
    """

    __slots__ = ("is_address", "offset", "slot", "value")

    def __init__(self, value: Any, slot: int, offset: int = 0, is_address: bool = False) -> None:
        self.value = value
        self.slot = slot
        self.offset = offset
        self.is_address = is_address

    def __add__(self, constant: int) -> "NumberPlaceholder":
        if not (isinstance(constant, int) and isinstance(self.value, int)):
            return NotImplemented
        return NumberPlaceholder(
            self.value + constant, self.slot, self.offset + constant, self.is_address
        )

    __radd__ = __add__

    def _reject_test(self, *_: object) -> NoReturn:
        raise TypeError("a run-time number cannot decide a branch of a plan; use a host step")

    __bool__ = __eq__ = __ne__ = _reject_test
    __hash__ = None  # type: ignore[assignment]


class TensorPlaceholder:
    """A tensor that a launch list receives, allocates or computes in each run.

    Attributes:
        value: The tensor in the call that is being planned.
    """

    __slots__ = ("_address", "_builder", "_slot", "value")

    def __init__(
        self,
        builder: PlaceholderSource,
        value: Tensor,
        slot: int | Callable[[], int],
        address: NumberPlaceholder | None = None,
    ) -> None:
        """A callable `slot` adds the step that produces the tensor, when that is first needed."""
        self.value = value
        self._builder = builder
        self._slot = slot
        self._address = address

    def get_slot(self) -> int:
        if not isinstance(self._slot, int):
            self._slot = self._slot()
        return self._slot

    def data_ptr(self) -> NumberPlaceholder:
        if self._address is None:
            address = self.value.data_ptr()
            self._address = NumberPlaceholder(address, self.get_slot(), is_address=True)
        return self._address

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "TensorPlaceholder":
        return self._builder.add_allocation(self.value.new_empty(*shape, dtype=dtype))

    def view(self, *shape: Any) -> "TensorPlaceholder":
        return self._make_view(Tensor.view, *shape)

    def narrow(self, dim: int, start: int, length: int) -> "TensorPlaceholder":
        return self._make_view(Tensor.narrow, dim, start, length)

    def detach(self) -> "TensorPlaceholder":
        return self._make_view(Tensor.detach)

    def _make_view(self, method: Callable[..., Tensor], *arguments: Any) -> "TensorPlaceholder":
        """A view that only kernels use costs no step, because its address follows from ours."""
        view = method(self.value, *arguments)
        address = self.data_ptr() + (view.data_ptr() - self.value.data_ptr())

        def add_step() -> int:
            return self._builder.add_call(method, (self, *arguments))

        return TensorPlaceholder(self._builder, view, add_step, address)

    def __getattr__(self, name: str) -> Any:
        if name not in _METADATA:
            raise TypeError(f"Tensor.{name} is not available in a plan; use it in a host step")
        return getattr(self.value, name)

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> NoReturn:
        raise TypeError("a tensor's value cannot decide a branch of a plan; use a host step")


_METADATA = frozenset(
    ["device", "dim", "dtype", "is_contiguous", "is_cuda", "nbytes", "numel", "shape", "stride"]
)


def get_value(operand: Any) -> Any:
    """Return what a placeholder stands for in the call being planned, or else `operand`."""
    is_placeholder = isinstance(operand, NumberPlaceholder | TensorPlaceholder)
    return operand.value if is_placeholder else operand


def is_aligned(*addresses: int) -> bool:
    """Return whether all addresses are multiples of `VECTOR_ALIGNMENT`.

    The answer holds for every run of a launch list, because alignment is part of a signature.
    """
    return all(get_value(address) % VECTOR_ALIGNMENT == 0 for address in addresses)
