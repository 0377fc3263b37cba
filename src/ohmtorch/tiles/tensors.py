"""The tensor types of a tile's attributes, through which writes reach the layer.

A plain view loses some writes silently: `view.data = values` rebinds only the view, and a write to
a buffer bypasses the state that derives from it. Results of arithmetic are plain tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from ohmtorch.errors import TileError

type Writer = Callable[[Tensor], None]


class _TileTensor(Tensor):
    """Prints, copies and pickles as a plain tensor."""

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._to_plain_copy())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._to_plain_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._to_plain_copy().__reduce_ex__(protocol)

    def _to_plain_copy(self) -> Tensor:
        return self.detach().clone()


class ParameterView(_TileTensor):
    """A differentiable view of a tile's block of a parameter."""

    __torch_function__ = nn.Parameter.__torch_function__
    _parameter: Tensor
    _select_block: Callable[[Tensor], Tensor]
    _write: Writer

    @classmethod
    def create(
        cls, parameter: Tensor, select_block: Callable[[Tensor], Tensor], write: Writer
    ) -> Self:
        """Return the view `select_block(parameter)`. An assignment to its `data` calls `write`."""
        view = select_block(parameter).as_subclass(cls)
        view._parameter = parameter
        view._select_block = select_block
        view._write = write
        return view

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        self._write(values)

    @property
    def grad(self) -> Tensor | None:
        gradient = self._parameter.grad
        return None if gradient is None else self._select_block(gradient)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self._check_covers_parameter("grad")
        if gradient is not None and gradient.shape != self._parameter.shape:
            raise TileError("a tile's grad can only be set to None; assign the layer's instead")
        self._parameter.grad = gradient

    @property
    def requires_grad(self) -> bool:
        return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, mode: bool = True) -> Self:
        if mode != self._parameter.requires_grad:
            self._check_covers_parameter("requires_grad")
            self._parameter.requires_grad_(mode)
        return self

    def _check_covers_parameter(self, attribute_name: str) -> None:
        if self.numel() != self._parameter.numel():
            raise TileError(
                f"all tiles of a layer share one parameter, so {attribute_name} cannot be set for "
                "one tile; set it on the parameter of the layer or of its analog_module"
            )


class _WriteTarget(NamedTuple):
    """The tensor of which a `WriteThroughView` is a part, and the function that stores it."""

    values: Tensor
    write: Writer


class WriteThroughView(_TileTensor):
    """A view that turns each in-place write, also through a view of it, into a function call.

    The write is undone first, so the function finds the old state and may reject the new values.
    """

    _plain: Tensor
    _target: _WriteTarget

    @classmethod
    def create(cls, values: Tensor, write: Writer) -> Self:
        """Return a view of `values` that calls `write` with all values after each change."""
        return cls._wrap(values, _WriteTarget(values, write))

    @classmethod
    def _wrap(cls, plain: Tensor, target: _WriteTarget) -> Self:
        view = plain.as_subclass(cls)
        view._plain = plain
        view._target = target
        return view

    @property
    def data(self) -> Tensor:
        return self._wrap(self._plain.data, self._target)

    @data.setter
    def data(self, values: Tensor) -> None:
        self.copy_(values.detach())

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        targets: dict[int, _WriteTarget] = {}
        plain_args = [_unwrap(argument, targets) for argument in args]
        plain_kwargs = {name: _unwrap(value, targets) for name, value in (kwargs or {}).items()}
        snapshots = [(target, target.values.clone()) for target in targets.values()]
        result = func(*plain_args, **plain_kwargs)
        _commit_changes(snapshots)
        return cls._wrap_aliases(result, [*targets.values()])

    @classmethod
    def _wrap_aliases(cls, result: Any, targets: Sequence[_WriteTarget]) -> Any:
        """Extend the write-through to each part of `result` that shares a target's memory."""
        if type(result) in (list, tuple):
            return type(result)(cls._wrap_aliases(item, targets) for item in result)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # writes from NumPy cannot be intercepted
        elif type(result) is Tensor and result.layout is torch.strided:
            address = result.untyped_storage().data_ptr()
            for target in targets:
                if address == target.values.untyped_storage().data_ptr():
                    return cls._wrap(result, target)
        return result


def _unwrap(argument: Any, targets: dict[int, _WriteTarget]) -> Any:
    """Replace each `WriteThroughView` by its plain tensor, and add its target to `targets`."""
    if type(argument) in (list, tuple):
        return type(argument)(_unwrap(item, targets) for item in argument)
    if not isinstance(argument, WriteThroughView):
        return argument
    targets[id(argument._target)] = argument._target
    return argument._plain


def _commit_changes(snapshots: Sequence[tuple[_WriteTarget, Tensor]]) -> None:
    """Restore all targets that differ from their snapshots, and then call their `write`."""
    changes = []
    for target, old_values in snapshots:
        if not target.values.allclose(old_values, rtol=0, atol=0, equal_nan=True):
            changes.append((target, target.values.detach().clone()))
            target.values.data.copy_(old_values)
    for target, new_values in changes:
        target.write(new_values)
