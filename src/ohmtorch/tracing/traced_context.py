"""An `ElementContext` that records loads, stores and random draws as symbols."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ohmtorch.errors import LawError
from ohmtorch.launch.placeholders import get_value
from ohmtorch.tracing.context import ElementContext, Field
from ohmtorch.tracing.graph import ArgumentSlot, Symbol, make_parameter, to_symbol
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Kind, Quantity
from ohmtorch.tracing.random import RandomStream


class ParameterStream(RandomStream):
    """A stream whose normals are program parameters, which the kernel generates in bulk."""

    def __init__(self) -> None:
        self.parameters: list[Symbol] = []

    def normal(self) -> Symbol:
        self.parameters.append(make_parameter())
        return self.parameters[-1]


class TracedContext(ElementContext):
    """The context of a kernel function that is being traced.

    Attributes:
        coordinates: The parameters (output, input, output tile, input tile, step).
        carried: Whether the kernel keeps a cell's fields in registers and passes them to each
            program. Otherwise the programs access them in memory.
        fields: The symbol for the initial value of each field that has been read.
        bulk_stream: If set, the source of the normals of `get_element_stream`.
    """

    def __init__(self, operands: Operands, transposed: bool = False, carried: bool = False) -> None:
        super().__init__(operands, transposed)
        self.coordinates = tuple(make_parameter(Kind.INT) for _ in range(5))
        if transposed:
            self.column, self.row, self.column_tile, self.row_tile, self.step = self.coordinates
        else:
            self.row, self.column, self.row_tile, self.column_tile, self.step = self.coordinates
        self.carried = carried
        self.fields: dict[Field, Symbol] = {}
        self.bulk_stream: ParameterStream | None = None
        self._stores: list[Symbol] = []
        self._slots: dict[tuple[str, int | None], ArgumentSlot] = {}

    def get_element_stream(self) -> RandomStream:
        stream = super().get_element_stream()
        if self.bulk_stream:
            stream.normal = self.bulk_stream.normal  # type: ignore[method-assign]
        return stream

    def load(self, name: str, *index: Quantity) -> Symbol:
        operand = get_value(self.operands[name])
        if not isinstance(operand, Tensor):
            kind = Kind.INT if isinstance(operand, int) else Kind.FLOAT
            return Symbol("argument", kind, detail=self._get_slot(kind, name))
        slot = self._get_slot(operand.dtype, name)
        return Symbol(
            "load", _get_kind(operand.dtype), self._compute_offset(name, index), detail=slot
        )

    def store(self, name: str, index: tuple[Quantity, ...], value: Quantity) -> None:
        offset = self._compute_offset(name, index)
        self._stores.append(self._create_store(name, offset, value, self.condition))

    def accumulate(self, name: str, value: Quantity) -> None:
        offset = self._compute_offset(name, (self.input_tile, self.output))
        slot = self._get_slot(self.operands[name].dtype, name)
        self._stores.append(Symbol("accumulate", Kind.FLOAT, offset, to_symbol(value), detail=slot))

    def load_field(self, field: Field) -> Symbol:
        if field not in self.fields:
            load = self.create_field_load(field)
            self.fields[field] = make_parameter(load.kind) if self.carried else load
        return self.fields[field]

    def create_field_load(self, field: Field) -> Symbol:
        """Return a node that loads this cell's `field` from its operand."""
        name, _ = field
        dtype = self.operands[name].dtype
        slot = self._get_slot(dtype, name)
        return Symbol("load", _get_kind(dtype), self._compute_field_offset(field), detail=slot)

    def create_field_store(self, field: Field, value: Quantity) -> Symbol:
        """Return a node that stores this cell's `field` to its operand."""
        name, _ = field
        return self._create_store(name, self._compute_field_offset(field), value, condition=True)

    def pop_effects(self) -> tuple[list[Symbol], dict[Field, Quantity]]:
        """Return the stores and the field assignments that were made since the last call."""
        effects = (self._stores, self.assignments)
        self._stores = []
        self.assignments = {}
        return effects

    def _create_store(
        self, name: str, offset: Symbol, value: Quantity, condition: Quantity
    ) -> Symbol:
        dtype = self.operands[name].dtype
        value = to_symbol(value, _get_kind(dtype))
        condition = to_symbol(condition, Kind.BOOL)
        slot = self._get_slot(dtype, name)
        return Symbol("store", value.kind, offset, value, condition, detail=slot)

    def _get_slot(
        self, type_: torch.dtype | Kind, name: str, stride_dim: int | None = None
    ) -> ArgumentSlot:
        return self._slots.setdefault((name, stride_dim), ArgumentSlot(type_, name, stride_dim))

    def _get_stride(self, name: str, dim: int) -> Symbol:
        return Symbol("argument", Kind.INT, detail=self._get_slot(Kind.INT, name, dim))

    def _compute_offset(self, name: str, index: Sequence[Quantity]) -> Symbol:
        """Return the flat index of an element. Operands are contiguous, so the last stride is 1."""
        dim_count = self.operands[name].dim()
        if len(index) != dim_count:
            raise LawError(f"{name!r} needs {dim_count} indices, not {len(index)}")
        terms = [value * self._get_stride(name, dim) for dim, value in enumerate(index[:-1])]
        terms.append(index[-1])
        return to_symbol(sum(terms[1:], start=terms[0]), Kind.INT)

    def _compute_field_offset(self, field: Field) -> Symbol:
        name, component = field
        row, column = self.coordinates[:2]
        if component is None:
            return self._compute_offset(name, (row, column))
        component_count = self.operands[name].shape[2]
        return row * self._get_stride(name, 0) + column * component_count + component


def _get_kind(dtype: torch.dtype) -> Kind:
    if dtype.is_floating_point:
        return Kind.FLOAT
    return Kind.BOOL if dtype == torch.bool else Kind.INT
