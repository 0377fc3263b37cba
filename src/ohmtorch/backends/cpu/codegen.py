"""Turns the programs of a trace into Numba intrinsics, which a kernel inlines.

A kernel calls a program in one of two forms:

    programs.name(operand_words, *parameters)          on scalars
    programs.name(operand_words, *parameters, mask)    on 16 lanes

The second form broadcasts scalar parameters, stores only the lanes in `mask`, and returns boolean
results as masks. A parameter that is a sequence takes a tuple, or a pointer to consecutive floats
(scalar form) or to consecutive 16-lane rows (vector form).
"""

import types as python_types
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types

from ohmtorch.backends.cpu.simd.lanes import (
    INDEX_LIST_LENGTH,
    INDEX_LIST_TYPE,
    INDEX_RANGE_TYPE,
    LANES_TYPE,
    Emitter,
    emit_load,
    make_generic_intrinsic,
    make_intrinsic,
)
from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    INT1,
    INT32,
    INT64,
    LANES,
    emit_optimization_barrier,
    make_vector_type,
    pack_mask,
    splat,
    unpack_mask,
)
from ohmtorch.backends.cpu.simd.registers import REGISTER_TYPES, Register, wrap_float, wrap_integer
from ohmtorch.tracing.graph import Nested, Program, Symbol, Trace, flatten
from ohmtorch.tracing.ops import Kind, cast_to_kind

#: The size of one field in a staging buffer, in units of 4 bytes: 16 lanes of up to 64 bits.
STAGED_FIELD_SIZE = 2 * LANES
_NUMBA_SCALAR_TYPES = {Kind.BOOL: types.boolean, Kind.INT: types.int64, Kind.FLOAT: types.float32}


def _emit_program(
    builder: ir.IRBuilder,
    trace: Trace,
    program: Program,
    operand_words: ir.Value,
    parameters: list[Register],
    mask: ir.Value,
) -> dict[Symbol, Register]:
    """Emit the nodes of `program` in order, and return the register of each one."""
    registers = dict(zip(flatten(program.parameters), parameters, strict=True))
    emitter = wrap_integer(builder, INT64(0))  # only its builder is used

    def load_operand_word(node: Symbol) -> ir.Value:
        word = builder.load(builder.gep(operand_words, [INT64(trace.slots[node.detail])]))
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
        return word

    for node in program.nodes:
        inputs = [registers[operand] for operand in node.operands]
        match node.op:
            case "literal":
                registers[node] = emitter.constant(node.detail, node.kind)
            case "argument":
                word = load_operand_word(node)
                if node.kind == Kind.FLOAT:
                    word = builder.bitcast(builder.trunc(word, INT32), FLOAT32)
                registers[node] = Register(builder, word, node.kind)
            case "load":
                index = inputs[0]
                registers[node] = index.load(
                    load_operand_word(node), node.detail.type, node.kind, mask
                )
            case "store":
                index, value, condition = inputs
                store_mask = condition & Register(builder, mask, Kind.BOOL)
                index.store(
                    load_operand_word(node), node.detail.type, value.value, store_mask.value
                )
            case "staged":
                pointer = _get_staged_pointer(node, inputs[0])
                registers[node] = Register(builder, builder.load(pointer, align=1), node.kind)
            case "stage":
                # Load, select and store, which is faster than a masked store.
                pointer = _get_staged_pointer(node, inputs[0])
                new_values = splat(builder, inputs[1].value)
                merged = builder.select(mask, new_values, builder.load(pointer, align=1))
                builder.store(emit_optimization_barrier(builder, merged), pointer, align=1)
            case "prefetch":
                inputs[0].prefetch(load_operand_word(node), node.detail.type)
            case "accumulate":
                inputs[0].add_atomically(load_operand_word(node), inputs[1].value, mask)
            case _:
                registers[node] = emitter.apply(node.op, node.kind, *inputs)
    return registers


def _get_staged_pointer(node: Symbol, buffer_address: Register) -> ir.Value:
    """Return a pointer to the lanes of field `node.detail` in a staging buffer."""
    address = buffer_address + node.detail * 4 * STAGED_FIELD_SIZE
    vector_type = make_vector_type(REGISTER_TYPES[node.kind])
    return buffer_address.builder.inttoptr(address.value, vector_type.as_pointer())


def _convert_argument(
    builder: ir.IRBuilder, numba_type: types.Type, value: ir.Value, kind: Kind
) -> Any:
    """Return one argument of a call as a `Register` of `kind`. A pointer becomes its address."""
    if numba_type == INDEX_RANGE_TYPE:
        return Register.from_range(builder, value)
    if numba_type == INDEX_LIST_TYPE:
        indices = [builder.extract_value(value, lane) for lane in range(INDEX_LIST_LENGTH)]
        return Register.from_scalars([wrap_integer(builder, index) for index in indices])
    if isinstance(numba_type, types.CPointer):
        value = builder.ptrtoint(value, INT64)
    source_kind = {INT1: Kind.BOOL, INT64: Kind.INT}.get(value.type, Kind.FLOAT)
    register = Register(builder, value, source_kind)
    return cast_to_kind(register, kind, register)


def _bind_parameter(
    builder: ir.IRBuilder, parameter: Nested, numba_type: Any, value: Any, is_vector_call: bool
) -> Iterator[Register]:
    """Yield a register for each symbol of `parameter`, from the argument `value`."""
    if isinstance(parameter, Symbol):
        yield _convert_argument(builder, numba_type, value, parameter.kind)
        return
    for index, symbol in enumerate(parameter):
        if not isinstance(numba_type, types.CPointer):
            yield _convert_argument(builder, numba_type[index], value[index], symbol.kind)
        elif is_vector_call:
            yield wrap_float(builder, emit_load(builder, value, INT64(index * LANES)))
        else:
            yield wrap_float(builder, builder.load(builder.gep(value, [INT64(index)])))


def _get_result_type(result: Symbol | Sequence[Nested], is_vector_call: bool) -> types.Type:
    if not isinstance(result, Symbol):
        return types.Tuple([_get_result_type(item, is_vector_call) for item in result])
    if not is_vector_call:
        return _NUMBA_SCALAR_TYPES[result.kind]
    return types.int64 if result.kind == Kind.BOOL else LANES_TYPE


def _get_result_value(
    result: Symbol | Sequence[Nested], registers: dict[Symbol, Register], is_vector_call: bool
) -> object:
    """Return the LLVM value of `result`, in the type that `_get_result_type` declares."""
    if not isinstance(result, Symbol):
        return [_get_result_value(item, registers, is_vector_call) for item in result]
    register = registers[result]
    if not is_vector_call:
        return register.value
    vector = splat(register.builder, register.value)
    return pack_mask(register.builder, vector) if result.kind == Kind.BOOL else vector


def _make_program_intrinsic(trace: Trace, program: Program) -> Any:
    results = program.results[0] if len(program.results) == 1 else program.results

    def resolve(_words_type: types.Type, *argument_types: types.Type) -> tuple[types.Type, Emitter]:
        is_vector_call = len(argument_types) > len(program.parameters)

        def emit(builder: ir.IRBuilder, operand_words: ir.Value, *arguments: Any) -> object:
            parameters: list[Register] = []
            bindings = zip(program.parameters, argument_types, arguments, strict=False)
            for parameter, numba_type, value in bindings:
                parameters += _bind_parameter(builder, parameter, numba_type, value, is_vector_call)
            mask = unpack_mask(builder, arguments[-1]) if is_vector_call else INT1(1)
            registers = _emit_program(builder, trace, program, operand_words, parameters, mask)
            return _get_result_value(results, registers, is_vector_call)

        return _get_result_type(results, is_vector_call), emit

    return make_generic_intrinsic(resolve)


def build_program_module(trace: Trace) -> python_types.ModuleType:
    """Return the `programs` argument of a kernel.

    It is a module because Numba resolves module attributes at compile time, so that a constexpr
    is a constant in the kernel. Besides the programs and constexprs of `trace`, it has two
    intrinsics that return the tuple of per-vector statistics, whose length depends on the trace.
    """
    statistic_count = trace.constexprs.get("statistic_count", 0)
    statistics_type = types.Tuple([LANES_TYPE] * statistic_count)

    @make_intrinsic(statistics_type)
    def make_zero_statistics(builder: ir.IRBuilder) -> list[ir.Value]:
        return [FLOAT32_VECTOR(None)] * statistic_count

    @make_intrinsic(statistics_type)
    def load_statistics(builder: ir.IRBuilder, buffer: ir.Value) -> list[ir.Value]:
        return [emit_load(builder, buffer, INT64(row * LANES)) for row in range(statistic_count)]

    module = python_types.ModuleType(f"programs_{trace.digest}")
    attributes = vars(module)
    attributes.update(trace.constexprs)
    for name, program in trace.programs.items():
        attributes[name] = _make_program_intrinsic(trace, program)
    attributes.update(make_zero_statistics=make_zero_statistics, load_statistics=load_statistics)
    return module
