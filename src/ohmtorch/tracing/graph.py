"""Expression graphs: a kernel function runs on `Symbol`s, and yields straight-line programs.

Python floats become run-time arguments, so a new value of a setting needs no new kernel.
"""

import ctypes
import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ohmtorch.errors import LawError
from ohmtorch.launch.builder import thread_state
from ohmtorch.launch.placeholders import NumberPlaceholder
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Kind, Quantity, Value, cast_to_kind


@dataclass(frozen=True, eq=False)
class ArgumentSlot:
    """One run-time argument: an operand, one of an operand's strides, or a fixed value."""

    #: The element type of a pointer, or the kind of a scalar.
    type: torch.dtype | Kind
    operand: str | None = None
    #: The dimension whose stride is the argument.
    stride_dim: int | None = None
    #: Without an operand: a constant, or a lookup table.
    value: float | Tensor | None = None


class Symbol(Value):
    """A node of an expression graph.

    Attributes:
        op: The name of the operation.
        kind: The type of the result.
        operands: The nodes that the operation reads.
        detail: The value of a literal, the index of a staged field, or the `ArgumentSlot` of an
            argument or a memory access.
    """

    def __init__(self, op: str, kind: Kind, *operands: "Symbol", detail: Any = None) -> None:
        self.op = op
        self.kind = kind
        self.operands = operands
        self.detail = detail

    def apply(self, op: str, kind: Kind, *operands: Any) -> "Symbol":
        return Symbol(op, kind, *operands)

    def constant(self, value: float, kind: Kind) -> "Symbol":
        if isinstance(value, int):
            python_type = {Kind.BOOL: bool, Kind.INT: int, Kind.FLOAT: float}[kind]
            return Symbol("literal", kind, detail=python_type(value))
        return Symbol("argument", kind, detail=ArgumentSlot(kind, value=float(value)))

    def look_up(self, table: Sequence[float]) -> "Symbol":
        values = torch.tensor(table, dtype=torch.float32, device="cpu")
        return Symbol("load", Kind.FLOAT, self, detail=ArgumentSlot(torch.float32, value=values))


def make_parameter(kind: Kind = Kind.FLOAT) -> Symbol:
    """Return a symbol for a value that the kernel passes to a program."""
    return Symbol("parameter", kind)


def to_symbol(quantity: Quantity, kind: Kind = Kind.FLOAT) -> Symbol:
    """Convert a Python number or a symbol to a symbol of this kind."""
    return cast_to_kind(quantity, kind, make_parameter())  # type: ignore[return-value]


#: A parameter or a result of a program: one value, or a tuple of values.
Nested = Symbol | Sequence[Symbol]


def flatten(nested: Sequence[Nested]) -> Iterator[Symbol]:
    for item in nested:
        if isinstance(item, Sequence):
            yield from item
        else:
            yield item


@dataclass
class Program:
    """A function of (run-time arguments, *parameters, mask).

    Attributes:
        parameters: The symbols that the kernel passes.
        results: The symbols that the program returns.
        stores: The memory writes. They run last, and only where the mask is true.
        nodes: All operations in topological order, ending with the stores.
    """

    parameters: Sequence[Nested]
    results: Sequence[Nested]
    stores: Sequence[Symbol] = ()
    nodes: list[Symbol] = field(init=False)

    def __post_init__(self) -> None:
        roots = [*flatten(self.results)]
        roots += [operand for store in self.stores for operand in store.operands]
        visited = set(flatten(self.parameters))
        self.nodes = []
        stack = roots[::-1]
        while stack:  # a post-order traversal; graphs can exceed Python's recursion limit
            node = stack[-1]
            if node in visited:
                stack.pop()
            elif unvisited := [operand for operand in node.operands if operand not in visited]:
                stack += reversed(unvisited)
            else:
                visited.add(node)
                self.nodes.append(stack.pop())
        self.nodes += self.stores

    def uses(self, parameter: Symbol) -> bool:
        """Return whether any operation reads `parameter`."""
        return any(operand is parameter for node in self.nodes for operand in node.operands)


class Trace:
    """The programs of one kernel spec, one for each stage of the kernel.

    Attributes:
        programs: The programs by name.
        constexprs: The compile-time constants that a kernel needs to call the programs.
        slots: The index of each run-time argument.
        digest: A hash of all of the above, without the arguments' values.

    Raises:
        LawError: If a program reads a value that the kernel passes only to another program.
    """

    def __init__(self, programs: dict[str, Program], **constexprs: Any) -> None:
        self.programs = programs
        self.constexprs = constexprs
        self.slots: dict[ArgumentSlot, int] = {}
        for name, program in programs.items():
            for node in program.nodes:
                if node.op == "parameter":
                    raise LawError(
                        f"kernel stage {name!r} uses a value that exists only in another stage"
                    )
                if isinstance(node.detail, ArgumentSlot):
                    self.slots.setdefault(node.detail, len(self.slots))
        description = repr((constexprs, list(self._describe_programs())))
        self.digest = hashlib.sha256(description.encode()).hexdigest()

    def _describe_programs(self) -> Iterator[tuple[object, ...]]:
        """Yield the structure of the programs, with indices in place of symbols and slots."""
        for name, program in self.programs.items():
            symbols = [*flatten(program.parameters), *program.nodes]
            indices = {symbol: index for index, symbol in enumerate(symbols)}
            for node in program.nodes:
                detail = node.detail
                if isinstance(detail, ArgumentSlot):
                    detail = (self.slots[detail], detail.type)
                yield node.op, node.kind, [indices[operand] for operand in node.operands], detail
            for item in (*program.parameters, *program.results):
                item_indices = [indices[symbol] for symbol in flatten([item])]
                yield name, isinstance(item, Symbol), item_indices

    def create_binder(self, device: torch.device) -> Callable[[Operands], list[int]]:
        """Return a function from operands to the run-time arguments, each as a 64-bit word."""
        tables = {
            slot: slot.value.to(device) for slot in self.slots if isinstance(slot.value, Tensor)
        }
        constant_words = [
            0 if slot.operand else _to_word(slot, tables.get(slot, slot.value))
            for slot in self.slots
        ]
        operand_slots = [
            (index, slot, slot.operand) for slot, index in self.slots.items() if slot.operand
        ]

        def bind_operands(operands: Operands, _keep_alive: object = tables) -> list[int]:
            words = constant_words.copy()
            for index, slot, name in operand_slots:
                words[index] = _to_word(slot, operands[name])
            return words

        return bind_operands


def _to_word(slot: ArgumentSlot, value: Any) -> int:
    """Return the argument word for a number, a tensor, or a placeholder for either."""
    if slot.stride_dim is not None:
        return value.stride(slot.stride_dim)
    if slot.type is Kind.INT:
        return value
    if slot.type is Kind.FLOAT:
        if thread_state.builder and isinstance(value, NumberPlaceholder):
            return thread_state.builder.convert_number(_get_float_bits, value)
        return _get_float_bits(value)
    if thread_state.builder and isinstance(value, Tensor):
        thread_state.builder.add_constant(value)  # the launch list holds its address
    return value.data_ptr()


def _get_float_bits(value: float) -> int:
    return int.from_bytes(ctypes.c_float(value), sys.byteorder, signed=True)
