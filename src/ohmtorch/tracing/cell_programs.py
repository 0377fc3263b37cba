"""Builds the programs that change a cell's fields, for three ways to hold those fields.

- In memory: each program loads and stores the fields itself.
- Staged (CPU): the kernel copies the fields of adjacent cells into a buffer with one SIMD vector
  for each field. The programs take the buffer's address as their last parameter.
- Carried (GPU): the kernel keeps the fields in registers, as a state tuple. The programs take the
  tuple as their last parameter, and return the new one as their first result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ohmtorch.tracing.context import Field
from ohmtorch.tracing.graph import Nested, Program, Symbol, flatten, make_parameter, to_symbol
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Kind, Quantity
from ohmtorch.tracing.traced_context import TracedContext

#: Loads are prefetched this many steps ahead.
_PREFETCH_DISTANCE = 8


class StagedContext(TracedContext):
    """A context whose fields are in a staging buffer."""

    def __init__(self, operands: Operands, transposed: bool) -> None:
        super().__init__(operands, transposed)
        self.buffer_address = make_parameter(Kind.INT)

    def load_field(self, field: Field) -> Symbol:
        if field not in self.fields:
            kind = self.create_field_load(field).kind
            self.fields[field] = Symbol(
                "staged", kind, self.buffer_address, detail=len(self.fields)
            )
        return self.fields[field]

    def create_staged_store(self, field: Field, value: Quantity) -> Symbol:
        """Return a node that stores `field` to the staging buffer."""
        load = self.load_field(field)
        value = to_symbol(value, load.kind)
        return Symbol("stage", load.kind, self.buffer_address, value, detail=load.detail)


class _TracedFunction(NamedTuple):
    parameters: Sequence[Nested]
    results: Sequence[Nested]
    stores: list[Symbol]
    assignments: dict[Field, Quantity]


class CellProgramBuilder:
    """Collects the traced functions that share the fields of `ctx`.

    Attributes:
        queries: The results of functions without effects, by program name.
        constexprs: Filled by `build_programs` for carried fields. `changed_by_<name>` tells which
            elements of the state tuple the program of that name assigns.
    """

    def __init__(self, ctx: TracedContext) -> None:
        self.ctx = ctx
        self.queries: dict[str, Symbol] = {}
        self.constexprs: dict[str, tuple[bool, ...]] = {}
        self._functions: dict[str, _TracedFunction] = {}

    def add_function(
        self, name: str, parameters: Sequence[Nested], results: Sequence[Nested] = ()
    ) -> None:
        """Record the effects of the kernel function that has just run on `ctx`."""
        stores, assignments = self.ctx.pop_effects()
        self._functions[name] = _TracedFunction(
            [self.ctx.coordinates, *parameters], results, stores, assignments
        )

    def build_programs(self) -> dict[str, Program]:
        if self.ctx.carried:
            return self._build_carried_programs()
        if isinstance(self.ctx, StagedContext):
            return self._build_staged_programs(self.ctx)
        return self._build_memory_programs()

    def _get_assigned_fields(self) -> list[Field]:
        functions = self._functions.values()
        return list(
            dict.fromkeys(field for function in functions for field in function.assignments)
        )

    def _build_memory_programs(self) -> dict[str, Program]:
        ctx = self.ctx
        programs = {
            name: Program([ctx.coordinates], [value]) for name, value in self.queries.items()
        }
        for name, (parameters, results, stores, assignments) in self._functions.items():
            field_stores = [
                ctx.create_field_store(field, value) for field, value in assignments.items()
            ]
            programs[name] = Program(parameters, results, stores + field_stores)
        return programs

    def _build_staged_programs(self, ctx: StagedContext) -> dict[str, Program]:
        """Return each program, with two more that fill the buffer and write it back.

        `load_<name>_fields` must precede the first call of a program, and `store_<name>_fields`
        must follow the last. They copy only the fields that no earlier program uses.
        """
        programs = {}
        first_users: dict[Field, str] = {}
        for name, (parameters, results, stores, assignments) in self._functions.items():
            parameters = [*parameters, ctx.buffer_address]
            stores = stores + [
                ctx.create_staged_store(field, value) for field, value in assignments.items()
            ]
            prefetches = _create_prefetches(Program(parameters, results, stores), ctx.step)
            programs[name] = Program(parameters, results, stores + prefetches)
            nodes = set(programs[name].nodes)
            read_fields = [field for field, load in ctx.fields.items() if load in nodes]
            for field in [*assignments, *read_fields]:
                first_users.setdefault(field, name)

        all_nodes = {node for program in programs.values() for node in program.nodes}
        assigned_fields = self._get_assigned_fields()
        copy_parameters: list[Nested] = [ctx.coordinates, ctx.buffer_address]
        for index, name in enumerate(self._functions):
            fields = [field for field, user in first_users.items() if user == name]
            # The first program runs on all cells, so a field that it only assigns needs no load.
            loads = [
                ctx.create_staged_store(field, ctx.create_field_load(field))
                for field in fields
                if index > 0 or ctx.fields[field] in all_nodes
            ]
            write_backs = [
                ctx.create_field_store(field, ctx.fields[field])
                for field in fields
                if field in assigned_fields
            ]
            programs[f"load_{name}_fields"] = Program(copy_parameters, [], loads)
            programs[f"store_{name}_fields"] = Program(copy_parameters, [], write_backs)
        return programs

    def _build_carried_programs(self) -> dict[str, Program]:
        """Return each program, with `load_state` and `store_state`.

        After the fields, the state tuple holds the loop-invariant values that `load_state` hoists.
        """
        ctx = self.ctx
        for field in self._get_assigned_fields():
            ctx.load_field(field)
        unhoisted_programs = self._build_state_programs(invariants=[])
        del unhoisted_programs["store_state"]
        cell_coordinates = ctx.coordinates[:4]
        invariants = _find_invariants(list(unhoisted_programs.values()), cell_coordinates)
        field_loads = [ctx.create_field_load(field) for field in ctx.fields]
        load_state = Program([ctx.coordinates], [[*field_loads, *invariants]])
        return {"load_state": load_state, **self._build_state_programs(invariants)}

    def _build_state_programs(self, invariants: list[Symbol]) -> dict[str, Program]:
        """Return the programs whose last parameter is the tuple (*fields, *invariants)."""
        ctx = self.ctx
        state = [*ctx.fields.values(), *invariants]
        programs = {
            name: Program([ctx.coordinates, state], [value]) for name, value in self.queries.items()
        }
        write_backs = [
            ctx.create_field_store(field, ctx.fields[field])
            for field in self._get_assigned_fields()
        ]
        programs["store_state"] = Program([ctx.coordinates, state], [], write_backs)
        for name, (parameters, results, stores, assignments) in self._functions.items():
            new_fields = []
            for field, value in ctx.fields.items():
                if field in assignments:
                    assigned_value = to_symbol(assignments[field], value.kind)
                    value = Symbol("masked", value.kind, assigned_value, value)
                new_fields.append(value)
            programs[name] = Program(
                [*parameters, state], [[*new_fields, *invariants], *results], stores
            )
            is_changed = [field in assignments for field in ctx.fields] + [False] * len(invariants)
            self.constexprs[f"changed_by_{name}"] = tuple(is_changed)
        return programs


def _create_prefetches(program: Program, step: Symbol) -> list[Symbol]:
    """Return prefetches for the loads that `program` makes `_PREFETCH_DISTANCE` steps later.

    Hardware prefetchers do not follow large strides. Only addresses that depend on the step
    through additions and multiplications are prefetched.
    """
    future_values = {step: step + _PREFETCH_DISTANCE}
    prefetches = []
    for node in program.nodes:
        if any(operand in future_values for operand in node.operands):
            operands = [future_values.get(operand, operand) for operand in node.operands]
            if node.op == "load":
                prefetches.append(Symbol("prefetch", node.kind, *operands, detail=node.detail))
            elif node.op in ("add", "mul"):
                future_values[node] = Symbol(node.op, node.kind, *operands)
    return prefetches


def _find_invariants(
    programs: list[Program], invariant_parameters: Sequence[Symbol]
) -> list[Symbol]:
    """Return the maximal loop-invariant expressions that contain a load.

    An expression is invariant if it depends only on `invariant_parameters`, on constants and on
    operands that no program stores to.
    """
    nodes = [node for program in programs for node in program.nodes]
    stored_slots = {node.detail for node in nodes if node.op == "store"}
    # The keys are the invariant nodes.
    contains_load = dict.fromkeys(invariant_parameters, False)
    for node in nodes:
        is_load = node.op == "load"
        varies = node.op in ("store", "masked") or (is_load and node.detail in stored_slots)
        if not varies and all(operand in contains_load for operand in node.operands):
            contains_load[node] = is_load or any(
                contains_load[operand] for operand in node.operands
            )
    candidates = [
        operand for node in nodes if node not in contains_load for operand in node.operands
    ]
    candidates += [result for program in programs for result in flatten(program.results)]
    return [node for node in dict.fromkeys(candidates) if contains_load.get(node)]
