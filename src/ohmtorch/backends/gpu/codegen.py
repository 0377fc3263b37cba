"""Generates a Triton function for each program of a trace.

A generated function has the signature `(operands, *parameters, mask)` and one statement for each
node of the program.
"""

import linecache
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import triton

from ohmtorch.backends.fingerprint import compute_fingerprint
from ohmtorch.tracing.graph import ArgumentSlot, Nested, Program, Symbol, Trace, flatten
from ohmtorch.tracing.ops import Kind

_TRITON_TYPES = {Kind.BOOL: "tl.int1", Kind.INT: "tl.int64", Kind.FLOAT: "tl.float32"}
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "floordiv": "//",
    "mod": "%",
    "shl": "<<",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
#: A format string for each operation. The positional fields are the node's operands.
_TEMPLATES = {
    **{op: f"{{0}} {token} {{1}}" for op, token in (_OPERATORS | _COMPARISONS).items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "exp", "log", "floor", "ceil")},
    **{op: f"{op}({{0}})" for op in ("rint", "log_of_fraction", "cos_turns")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
    "neg": "-{0}",
    "not": "~{0}",
    "div": "tl.div_rn({0}, {1})",  # IEEE rounding, so that quantizers break ties as on a CPU
    "approximate_div": "{0} / {1}",
    "sqrt": "tl.sqrt_rn({0})",
    "approximate_sqrt": "tl.sqrt({0})",
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "where": "tl.where({0}, {1}, {2})",
    "masked": "tl.where(mask, {0}, {1})",
    "cast": "{0}.to({type})",
    "block_max": "tl.max(tl.where(mask, {0}, 0.0), 1, keep_dims=True)",
    "block_sum": "tl.sum(tl.where(mask, {0}, 0.0), 1, keep_dims=True)",
    "literal": "tl.full((), {detail}, {type})",
    "argument": "{detail}",
    "load": "tl.load({detail} + {0}).to({type})",
    "store": "tl.store({detail} + tl.broadcast_to({0}, mask.shape), {1}, mask & {2})",
    "accumulate": "add_vector_sums({detail} + {0}, tl.where(mask, {1}, 0.0))",
}
#: Operations that Triton evaluates as a comparison when their result is boolean.
_MASK_SOURCES = {*_COMPARISONS, "cast", "load"}
#: Pairs of (program, operation) that use the approximate instruction. Their last bit does not
#: matter, and IEEE rounding costs a branch.
_APPROXIMATE_OPERATIONS = {("pulse", "div"), ("convert_output", "sqrt")}
#: The functions of `device_functions.py` that generated code calls.
DEVICE_FUNCTION_NAMES = ("add_vector_sums", "as_mask", "cos_turns", "log_of_fraction", "rint")
_HEADER = f"""
import triton.language as tl
from ohmtorch.backends.gpu.device_functions import {", ".join(DEVICE_FUNCTION_NAMES)}
"""


class TritonTrace:
    """A kernel's `TRACE` argument, whose attributes are the programs and constexprs of a trace.

    Triton's cache key contains its `repr`, which is therefore a fingerprint of the trace.
    """

    def __init__(self, trace: Trace) -> None:
        self._name = f"trace_{compute_fingerprint('gpu', trace.digest)}"
        source_lines = [_HEADER]
        for name, program in trace.programs.items():
            source_lines += _generate_function(name, program, trace)
        source = "\n".join(source_lines) + "\n"
        filename = f"<{self._name}>"
        # `triton.jit` reads a function's source with `inspect`, which consults `linecache`.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        namespace: dict[str, Any] = {"__name__": self._name}
        exec(compile(source, filename, "exec"), namespace)
        for name in trace.programs:
            setattr(self, name, triton.jit(namespace[name]))
        for name, value in trace.constexprs.items():
            setattr(self, name, triton.language.constexpr(value))

    def __repr__(self) -> str:
        return self._name


def _generate_function(name: str, program: Program, trace: Trace) -> Iterator[str]:
    """Yield the source lines of one program."""
    symbols = [*flatten(program.parameters), *program.nodes]
    variable_names = {symbol: f"v{index}" for index, symbol in enumerate(symbols)}
    used_symbols = set(flatten(program.results))
    used_symbols.update(operand for node in program.nodes for operand in node.operands)
    parameter_names = [f"p{index}" for index in range(len(program.parameters))]
    yield f"def {name}({', '.join(['operands', *parameter_names, 'mask'])}):"

    for parameter_name, parameter in zip(parameter_names, program.parameters, strict=True):
        is_tuple = not isinstance(parameter, Symbol)
        for index, symbol in enumerate(flatten([parameter])):
            if symbol in used_symbols:
                value = f"{parameter_name}[{index}]" if is_tuple else parameter_name
                triton_type = _TRITON_TYPES[symbol.kind]
                yield f"    {variable_names[symbol]} = tl.cast({value}, {triton_type})"

    for node in program.nodes:
        operand_names = [variable_names[operand] for operand in node.operands]
        detail = node.detail
        if isinstance(detail, ArgumentSlot):
            detail = _format_argument(detail, trace)
        op = f"approximate_{node.op}" if (name, node.op) in _APPROXIMATE_OPERATIONS else node.op
        expression = _TEMPLATES[op].format(
            *operand_names, type=_TRITON_TYPES[node.kind], detail=detail
        )
        if node.kind is Kind.BOOL and node.op in _MASK_SOURCES:
            expression = f"as_mask({expression})"
        if node.op in ("store", "accumulate"):
            yield f"    {expression}"
        else:
            yield f"    {variable_names[node]} = {expression}"

    if program.results:
        results = program.results[0] if len(program.results) == 1 else program.results
        yield f"    return {_format_result(results, variable_names)}"
    else:
        yield "    pass"


def _format_argument(slot: ArgumentSlot, trace: Trace) -> str:
    """Return an expression that converts the slot's 64-bit word to a number or a pointer."""
    word = f"operands[{trace.slots[slot]}].to(tl.int64)"
    if slot.type is Kind.INT:
        return word
    if isinstance(slot.type, Kind):
        return f"{word}.to(tl.int32).to(tl.float32, bitcast=True)"
    element_type = "int1" if slot.type is torch.bool else str(slot.type).removeprefix("torch.")
    return f"{word}.to(tl.pointer_type(tl.{element_type}))"


def _format_result(result: Symbol | Sequence[Nested], variable_names: Mapping[Symbol, str]) -> str:
    if isinstance(result, Symbol):
        return variable_names[result]
    items = "".join(f"{_format_result(item, variable_names)}, " for item in result)
    return f"({items})"
