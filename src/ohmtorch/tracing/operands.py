"""The operands of a kernel: a crossbar's buffers, and typed groups of other values.

A group is a `NamedTuple` under `@operand_group`. Kernel functions load its fields by name, and a
field that is None switches off the feature that uses it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

_declared_names: set[str] = set()


class OperandGroup(Protocol):
    def _asdict(self) -> Mapping[str, object]: ...


def operand_group[T: type](cls: T) -> T:
    """Declare the fields of a `NamedTuple` as operand names."""
    _declared_names.update(cls._fields)  # type: ignore[attr-defined]
    return cls


def check_operand_name(name: str) -> None:
    """Raise `KeyError` unless a group declares `name`, so that a typo switches nothing off."""
    if name not in _declared_names:
        raise KeyError(f"no operand group declares a field {name!r}")


@operand_group
class RandomKey(NamedTuple):
    """Selects the random numbers of one launch. The key is `rng_offset + rng_key[0]`."""

    rng_offset: int = 0
    #: A part of the key that stays on the device, so that a CUDA graph can advance it.
    rng_key: Tensor | None = None

    def advance(self, distance: int) -> "RandomKey":
        return RandomKey(self.rng_offset + distance, self.rng_key)


class Operands(dict[str, Any]):
    """Maps operand names to tensors and numbers.

    Args:
        buffers: Tensors whose names depend on the config, such as a crossbar's state.
        groups: The other operands.
    """

    def __init__(self, buffers: Mapping[str, Any] | None = None, *groups: OperandGroup) -> None:
        super().__init__(buffers or {})
        for group in groups:
            for name, value in group._asdict().items():
                if value is None:
                    self.pop(name, None)
                else:
                    self[name] = value

    def extend(self, *groups: OperandGroup) -> Self:
        """Return a copy with these groups. Each replaces all earlier values of its fields."""
        return type(self)(self, *groups)

    def extend_buffers(self, buffers: Mapping[str, Tensor]) -> Self:
        """Return a copy with these tensors too."""
        return type(self)({**self, **buffers})

    def get_group[G: OperandGroup](self, group_type: type[G]) -> G:
        """Return the present values of a group's fields."""
        names = group_type._fields  # type: ignore[attr-defined]
        return group_type(**{name: self[name] for name in names if name in self})

    def advance_rng(self, distance: int) -> Self:
        """Return a copy whose random numbers are those of a key this far ahead."""
        return self.extend(self.get_group(RandomKey).advance(distance))
