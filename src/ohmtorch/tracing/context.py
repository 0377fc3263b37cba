"""The interface of a kernel function to the crossbar: coordinates, operands and random numbers."""

import contextlib
from collections.abc import Iterator, Mapping

from ohmtorch.errors import LawError
from ohmtorch.tracing.operands import Operands, check_operand_name
from ohmtorch.tracing.ops import Quantity, where
from ohmtorch.tracing.random import KeyedStream, RandomStream, philox

#: One value of each cell: (name, None) for an operand of shape (rows, columns), or (name, index)
#: for one index of an operand's third dimension.
type Field = tuple[str, int | None]


class ElementContext:
    """One cell at one step. A back end evaluates a kernel function on many elements at once.

    A function that serves both the forward and the backward pass uses `input` and `output` in
    place of `column` and `row`.

    Attributes:
        row: The cell's row in the entire matrix.
        column: The cell's column in the entire matrix.
        row_tile: The row of the cell's tile in the grid of tiles.
        column_tile: The column of the cell's tile in the grid of tiles.
        step: The index of an MVM's vector, an update's sample or a cellwise kernel's step.
        transposed: Whether the inputs are on the rows.
        assignments: The new values of the fields that the kernel function has assigned.
        condition: The conjunction of the enclosing `only_if` conditions.
    """

    row: Quantity
    column: Quantity
    row_tile: Quantity
    column_tile: Quantity
    step: Quantity

    def __init__(self, operands: Operands, transposed: bool = False) -> None:
        self.operands = operands
        self.transposed = transposed
        self.assignments: dict[Field, Quantity] = {}
        self.condition: Quantity = True
        self._philox_call_count = 0

    @property
    def tile(self) -> tuple[Quantity, Quantity]:
        return self.row_tile, self.column_tile

    @property
    def input(self) -> Quantity:
        return self.row if self.transposed else self.column

    @property
    def output(self) -> Quantity:
        return self.column if self.transposed else self.row

    @property
    def input_tile(self) -> Quantity:
        return self.row_tile if self.transposed else self.column_tile

    @property
    def output_tile(self) -> Quantity:
        return self.column_tile if self.transposed else self.row_tile

    def get_tile_range(self, columns: bool) -> tuple[Quantity, Quantity]:
        """Return this tile's first column and column count, or its first row and row count."""
        edges_name = "column_edges" if columns else "row_edges"
        tile = self.column_tile if columns else self.row_tile
        first_line = self.load(edges_name, tile)
        return first_line, self.load(edges_name, tile + 1) - first_line

    def has(self, name: str) -> bool:
        """Return whether the field `name` of an operand group is set."""
        check_operand_name(name)
        return name in self.operands

    def has_buffer(self, name: str) -> bool:
        """Return whether there is a tensor `name`, for names that depend on the config."""
        return name in self.operands

    def load(self, name: str, *index: Quantity) -> Quantity:
        """Return a scalar operand, or one element of a tensor operand."""
        raise NotImplementedError

    def store(self, name: str, index: tuple[Quantity, ...], value: Quantity) -> None:
        """Write one element of an operand, after the kernel function has returned."""
        raise NotImplementedError

    def accumulate(self, name: str, value: Quantity) -> None:
        """Add `value`, over all vectors, to a float64 operand of shape (input tiles, outputs).

        This is available only in an MVM without repeats.
        """
        raise NotImplementedError

    def load_field(self, field: Field) -> Quantity:
        """Return this cell's value of `field`, without the pending `assignments`."""
        raise NotImplementedError

    def get_cell(self, fields: Mapping[str, Field]) -> "Cell":
        """Return an object whose attributes read and assign these fields of this cell."""
        return Cell(self, fields)

    @contextlib.contextmanager
    def only_if(self, condition: Quantity) -> Iterator[None]:
        """Restrict the stores and assignments in this block to where `condition` is true."""
        outer_condition = self.condition
        self.condition = condition if outer_condition is True else outer_condition & condition
        yield
        self.condition = outer_condition

    @contextlib.contextmanager
    def at_step(self, step: Quantity) -> Iterator[None]:
        """Set `self.step` to `step` for the duration of this block."""
        outer_step = self.step
        self.step = step
        yield
        self.step = outer_step

    def compute_rng_key(self) -> Quantity:
        """Return the Philox key of this launch; see `RandomKey`."""
        offset = self.load("rng_offset")
        return offset + self.load("rng_key", 0) if self.has("rng_key") else offset

    def get_stream(
        self,
        counter_0: Quantity,
        counter_1: Quantity,
        counter_2: Quantity,
        repeat: Quantity = 0,
        rng_offset: Quantity = 0,
    ) -> RandomStream:
        """Return a stream that is identical for all elements that pass the same arguments.

        The three counters and `repeat` (below 2**16) form the Philox counter, and `rng_offset` is
        added to the key. Each Philox call of a kernel function also has a distinct index.
        """

        def generate_words() -> list[Quantity]:
            self._philox_call_count += 1  # index 0 is reserved for the kernels' bulk noise
            key = self.compute_rng_key() + rng_offset
            counter_3 = repeat + (self._philox_call_count << 16)
            return philox(key, (counter_0, counter_1, counter_2, counter_3))

        return KeyedStream(generate_words)

    def get_element_stream(self) -> RandomStream:
        """Return a stream for this cell and step. Its values may differ between back ends."""
        return self.get_stream(self.row, self.column, self.step)

    def get_input_stream(self, attempt: Quantity) -> RandomStream:
        """Return the stream of one input of an MVM.

        Another kernel function reproduces its values if it draws from no other stream.
        """
        self._philox_call_count = 0
        return self.get_stream(self.step, self.input, self.output_tile, attempt)


class Cell:
    """The fields of one cell, as attributes."""

    def __init__(self, ctx: ElementContext, fields: Mapping[str, Field]) -> None:
        self.__dict__.update(_ctx=ctx, _fields=fields)

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def __getattr__(self, name: str) -> Quantity:
        field = self._get_field(name)
        assignments = self._ctx.assignments
        return assignments[field] if field in assignments else self._ctx.load_field(field)

    def __setattr__(self, name: str, value: Quantity) -> None:
        if self._ctx.condition is not True:
            value = where(self._ctx.condition, value, getattr(self, name))
        self._ctx.assignments[self._get_field(name)] = value

    def _get_field(self, name: str) -> Field:
        if name not in self._fields:
            raise LawError(f"a cell has no value {name!r}; it has {', '.join(self._fields)}")
        return self._fields[name]
