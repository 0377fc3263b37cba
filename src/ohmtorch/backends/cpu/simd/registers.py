"""Lowers the operations of `tracing.ops` to LLVM IR, on scalars or on 16 lanes.

`Register` overloads Python's operators, so evaluating an expression on registers emits its IR. An
operation with a scalar and a vector operand broadcasts the scalar.

An integer register also tracks the form of its lanes, which selects the memory instruction:

| Lanes of the index         | Access                                     |
|----------------------------|--------------------------------------------|
| `start + lane`             | One masked vector load or store            |
| `start + lane * stride`    | Scalar accesses, or a gather with AVX-512  |
| Available as scalars       | Scalar accesses, which outperform a gather |
| Any other                  | A gather or a scatter                      |
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32,
    FLOAT32_VECTOR,
    HAS_MASK_REGISTERS,
    INT1,
    INT32,
    INT64,
    INT64_VECTOR,
    LANES,
    call_intrinsic,
    emit_masked_load,
    emit_masked_store,
    is_vector,
    make_vector_type,
    pack_mask,
    splat,
)
from ohmtorch.tracing.ops import Kind, Quantity, Value, clamp, floor, polynomial, rint, where

REGISTER_TYPES = {Kind.BOOL: INT1, Kind.INT: INT64, Kind.FLOAT: FLOAT32}
_MEMORY_TYPES = {
    torch.float32: FLOAT32,
    torch.float64: ir.DoubleType(),
    torch.int64: INT64,
    torch.int32: INT32,
    torch.bool: ir.IntType(8),
}
_COMPARISON_PREDICATES = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
#: Only the operations whose `IRBuilder` method has a different name.
_INTEGER_INSTRUCTIONS = {
    "floordiv": "sdiv",
    "mod": "srem",
    "shr": "ashr",
    "and": "and_",
    "or": "or_",
}
_FLOAT_INTRINSICS = {"abs": "fabs"} | {op: op for op in ("sqrt", "rint", "floor", "ceil", "trunc")}

_FLOAT32_MANTISSA_BITS = 23
_SQRT_HALF_BITS = 0x3F3504F3
#: ln 2 rounded to 9 bits, so that its product with a small integer is exact.
_LN2_HIGH = 0.693359375


class Register(Value):
    """An LLVM scalar or vector on which arithmetic emits instructions.

    Attributes:
        builder: Receives the instructions.
        value: The LLVM value.
        kind: The element type.
        is_vector: Whether `value` has 16 lanes.
        start: If not None, lane i holds `start + i * stride`.
        stride: A compile-time constant; see `start`.
        scalar_lanes: If not empty, the first lanes as scalar integers. The others are undefined.
    """

    def __init__(
        self, builder: ir.IRBuilder, value: ir.Value, kind: Kind, start: ir.Value | None = None
    ) -> None:
        self.builder = builder
        self.value = value
        self.kind = kind
        self.is_vector = is_vector(value)
        self.start = start
        self.stride = 1
        self.scalar_lanes: list[Register] = []

    @staticmethod
    def from_scalars(scalars: "list[Register]") -> "Register":
        """Return the vector whose first lanes are `scalars`."""
        builder = scalars[0].builder
        vector = make_vector_type(scalars[0].value.type)(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            vector = builder.insert_element(vector, scalar.value, INT32(lane))
        register = Register(builder, vector, scalars[0].kind)
        if register.kind == Kind.INT:
            register.scalar_lanes = scalars
        return register

    @staticmethod
    def from_range(builder: ir.IRBuilder, start: ir.Value) -> "Register":
        """Return the vector `start + lane`."""
        vector = builder.add(splat(builder, start), INT64_VECTOR(list(range(LANES))))
        return Register(builder, vector, Kind.INT, start)

    def constant(self, scalar: float, kind: Kind) -> "Register":
        value = FLOAT32(float(scalar)) if kind == Kind.FLOAT else REGISTER_TYPES[kind](int(scalar))
        return Register(self.builder, value, kind)

    def apply(self, op: str, kind: Kind, *operands: Any) -> Quantity:
        if op in _COMPOSITE_OPERATIONS:
            return _COMPOSITE_OPERATIONS[op](*operands)
        builder = self.builder
        vectors = [operand for operand in operands if operand.is_vector]
        if kind == Kind.INT and vectors and all(vector.scalar_lanes for vector in vectors):
            results = [
                self.apply(op, kind, *(operand._get_lane(lane) for operand in operands))
                for lane in range(len(vectors[0].scalar_lanes))
            ]
            return Register.from_scalars(results)

        values = [operand.value for operand in operands]
        if vectors:
            values = [splat(builder, value) for value in values]
        result = Register(builder, self._emit_operation(op, kind, operands[-1].kind, values), kind)

        # `start + lane * stride` keeps its form when a scalar is added or a constant multiplies it.
        if op in ("add", "mul") and len(vectors) == 1 and vectors[0].start is not None:
            scalar = operands[1].value if operands[0].is_vector else operands[0].value
            if op == "add":
                result.start = builder.add(vectors[0].start, scalar)
                result.stride = vectors[0].stride
            elif isinstance(scalar, ir.Constant):
                result.start = builder.mul(vectors[0].start, scalar)
                result.stride = vectors[0].stride * scalar.constant
        return result

    def _get_lane(self, lane: int) -> "Register":
        return self.scalar_lanes[lane] if self.is_vector else self

    def _emit_operation(
        self, op: str, result_kind: Kind, operand_kind: Kind, values: list[ir.Value]
    ) -> ir.Value:
        builder = self.builder
        first = values[0]
        is_float = operand_kind == Kind.FLOAT
        if op == "where":
            return builder.select(*values)
        if op == "cast":
            return self._emit_cast(first, operand_kind, result_kind)
        if op == "ne":
            compare = builder.fcmp_unordered if is_float else builder.icmp_signed
            return compare("!=", *values)
        if op in _COMPARISON_PREDICATES:
            compare = builder.fcmp_ordered if is_float else builder.icmp_signed
            return compare(_COMPARISON_PREDICATES[op], *values)
        if op == "not":
            return builder.xor(first, _make_constant_like(first, first.type, -1))
        if op == "abs" and not is_float:
            return call_intrinsic(builder, "abs", [first.type], first.type, first, INT1(0))
        if op in _FLOAT_INTRINSICS:
            return call_intrinsic(builder, _FLOAT_INTRINSICS[op], [first.type], first.type, first)
        if is_float:
            return getattr(builder, _FLOAT_INSTRUCTIONS[op])(*values, flags=["contract"])
        return getattr(builder, _INTEGER_INSTRUCTIONS.get(op, op))(*values)

    def _emit_cast(self, value: ir.Value, source_kind: Kind, target_kind: Kind) -> ir.Value:
        builder = self.builder
        target_type = REGISTER_TYPES[target_kind]
        if is_vector(value):
            target_type = make_vector_type(target_type)
        if target_kind == Kind.BOOL:
            return self._emit_operation("ne", target_kind, source_kind, [value, value.type(None)])
        if source_kind == Kind.BOOL:
            convert = builder.uitofp if target_kind == Kind.FLOAT else builder.zext
            return convert(value, target_type)
        if target_kind == Kind.INT:
            overload_types = [target_type, value.type]
            return call_intrinsic(builder, "fptosi.sat", overload_types, target_type, value)
        if is_vector(value) and not HAS_MASK_REGISTERS:
            # AVX2 cannot convert int64 lanes. Adding them to the mantissa of the float64
            # 1.5 * 2**52, and subtracting that number again, is exact below 2**51.
            float64_vector = make_vector_type(ir.DoubleType())
            biased_bits = builder.add(value, value.type([0x4338 << 48] * LANES))
            biased = builder.bitcast(biased_bits, float64_vector)
            exact = builder.fsub(biased, float64_vector([1.5 * 2**52] * LANES))
            return builder.fptrunc(exact, target_type)
        return builder.sitofp(value, target_type)

    def compute_exp2(self) -> "Register":
        """Return `2**self`. The value must be an integer from -126 to 127."""
        builder = self.builder
        biased = (self + (127.0 + 2.0**23)).value  # its low bits are the result's exponent field
        shift = _make_constant_like(biased, INT32, _FLOAT32_MANTISSA_BITS)
        bits = builder.shl(builder.bitcast(biased, shift.type), shift)
        return wrap_float(builder, builder.bitcast(bits, biased.type))

    def split_exponent(self) -> tuple["Register", "Register"]:
        """Return `(m, e)` with `self = m * 2**e` and m between sqrt(1/2) and sqrt(2)."""
        builder = self.builder
        float_type = self.value.type
        shift = _make_constant_like(self.value, INT32, _FLOAT32_MANTISSA_BITS)
        sqrt_half = _make_constant_like(self.value, INT32, _SQRT_HALF_BITS)
        bits = builder.bitcast(self.value, shift.type)
        exponent = builder.ashr(builder.sub(bits, sqrt_half), shift)
        mantissa_bits = builder.sub(bits, builder.shl(exponent, shift))
        mantissa = wrap_float(builder, builder.bitcast(mantissa_bits, float_type))
        return mantissa, wrap_float(builder, builder.sitofp(exponent, float_type))

    # In the methods below, `self` indexes an array of `dtype` at the int64 `base_address`.

    def load(
        self, base_address: ir.Value, dtype: torch.dtype, kind: Kind, mask: ir.Value
    ) -> "Register":
        """Return `array[self]`. Scalar indices and `scalar_lanes` ignore `mask`."""
        if self.scalar_lanes:
            return Register.from_scalars(
                [index.load(base_address, dtype, kind, mask) for index in self.scalar_lanes]
            )
        builder = self.builder
        pointer = self._get_pointer(base_address, dtype)
        if self.is_vector:
            lane_pointers = self._get_strided_pointers(base_address, dtype)
            value = emit_masked_load(builder, pointer, mask, lane_pointers=lane_pointers)
        else:
            value = builder.load(pointer)
        if dtype == torch.bool:
            value = builder.icmp_unsigned("!=", value, value.type(None))
        elif dtype == torch.int32:
            value = builder.sext(value, INT64_VECTOR if self.is_vector else INT64)
        return Register(builder, value, kind)

    def store(
        self, base_address: ir.Value, dtype: torch.dtype, value: ir.Value, mask: ir.Value
    ) -> None:
        """Set `array[self] = value` where `mask` is set."""
        builder = self.builder
        if self.scalar_lanes:
            # Reverse order: if several lanes have the same index, the first lane's value remains.
            for lane, index in reversed([*enumerate(self.scalar_lanes)]):
                lane_value = builder.extract_element(splat(builder, value), INT32(lane))
                lane_mask = builder.extract_element(splat(builder, mask), INT32(lane))
                index.store(base_address, dtype, lane_value, lane_mask)
            return
        index = self
        memory_type = _MEMORY_TYPES[dtype]
        if is_vector(mask):
            value = splat(builder, value)
            memory_type = make_vector_type(memory_type)
            if not self.is_vector:
                index = wrap_integer(builder, splat(builder, self.value))
        if value.type != memory_type:
            convert = builder.zext if dtype == torch.bool else builder.trunc
            value = convert(value, memory_type)
        if index.is_vector:
            pointer = index._get_pointer(base_address, dtype)
            lane_pointers = index._get_strided_pointers(base_address, dtype)
            emit_masked_store(builder, pointer, value, mask, lane_pointers)
        else:
            with builder.if_then(mask):
                builder.store(value, index._get_pointer(base_address, dtype))

    def prefetch(self, base_address: ir.Value, dtype: torch.dtype) -> None:
        """Prefetch `array[self]` if the indices are consecutive; they may span two cache lines."""
        if not self._is_consecutive():
            return
        builder = self.builder
        options = INT32(0), INT32(3), INT32(1)  # for reading, into all cache levels, as data
        for lane in 0, LANES - 1:
            pointer = builder.gep(self._get_pointer(base_address, dtype), [INT64(lane)])
            pointer = builder.bitcast(pointer, FLOAT32.as_pointer())
            call_intrinsic(builder, "prefetch", [pointer.type], ir.VoidType(), pointer, *options)

    def add_atomically(self, base_address: ir.Value, values: ir.Value, mask: ir.Value) -> None:
        """Add the sum of `values` under `mask` to the float64 `array[self]`."""
        builder = self.builder
        zeros = FLOAT32_VECTOR(None)
        values = builder.select(mask, splat(builder, values), zeros)
        nonzero_mask = pack_mask(builder, builder.fcmp_unordered("!=", values, zeros))
        with builder.if_then(builder.icmp_unsigned("!=", nonzero_mask, INT64(0))):
            total = call_intrinsic(
                builder, "vector.reduce.fadd", [FLOAT32_VECTOR], FLOAT32, FLOAT32(0), values
            )
            total = builder.fpext(total, _MEMORY_TYPES[torch.float64])
            pointer = self._get_pointer(base_address, torch.float64)
            builder.atomic_rmw("fadd", pointer, total, "monotonic")

    def _is_consecutive(self) -> bool:
        return self.start is not None and self.stride == 1

    def _get_pointer(self, base_address: ir.Value, dtype: torch.dtype) -> ir.Value:
        """Return one pointer for a scalar or consecutive index, else a vector of pointers."""
        builder = self.builder
        pointer_type = _MEMORY_TYPES[dtype].as_pointer()
        if self.is_vector and not self._is_consecutive():
            byte_offsets = (self * dtype.itemsize).value
            addresses = builder.add(splat(builder, base_address), byte_offsets)
            return builder.inttoptr(addresses, make_vector_type(pointer_type))
        index = self.start if self.is_vector else self.value
        return builder.gep(builder.inttoptr(base_address, pointer_type), [index])

    def _get_strided_pointers(self, base_address: ir.Value, dtype: torch.dtype) -> list[ir.Value]:
        """Return a scalar pointer per lane if the lanes have a constant stride other than 1."""
        if self.start is None or self.stride == 1:
            return []
        first = wrap_integer(self.builder, self.start)._get_pointer(base_address, dtype)
        return [self.builder.gep(first, [INT64(lane * self.stride)]) for lane in range(LANES)]


def wrap_integer(builder: ir.IRBuilder, value: ir.Value) -> Register:
    return Register(builder, value, Kind.INT)


def wrap_float(builder: ir.IRBuilder, value: ir.Value) -> Register:
    return Register(builder, value, Kind.FLOAT)


def _make_constant_like(template: ir.Value, type_: ir.Type, scalar: int) -> ir.Constant:
    """Return `scalar` in the element type of `type_`, as a vector if `template` is one."""
    element_type = getattr(type_, "element", type_)
    if is_vector(template):
        return make_vector_type(element_type)([scalar] * LANES)
    return element_type(scalar)


def _emit_exp(x: Register) -> Quantity:
    """exp(x) = exp(r) * 2**k with k = rint(x / ln 2) and r = x - k ln 2, by a Taylor series."""
    x = clamp(x, -105.0, 89.0)
    exponent = rint(x * (1 / math.log(2)))
    remainder = x - exponent * _LN2_HIGH - exponent * (math.log(2) - _LN2_HIGH)
    half_exponent = floor(exponent * 0.5)  # with two factors the result can overflow and underflow
    series = polynomial([1 / math.factorial(order) for order in range(8)], remainder)
    return series * half_exponent.compute_exp2() * (exponent - half_exponent).compute_exp2()


def _emit_log_of_positive(x: Register) -> Quantity:
    """log(m * 2**e) = 2 atanh((m - 1) / (m + 1)) + e ln 2, by the series of atanh."""
    mantissa, exponent = x.split_exponent()
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = polynomial([2 / order for order in (1, 3, 5, 7, 9)], ratio * ratio)
    return ratio * series + exponent * math.log(2)


def _emit_log(x: Register) -> Quantity:
    special_value = where(x == 0.0, -math.inf, where(x > 0.0, x, math.nan))
    return where((x > 0.0) & (x < math.inf), _emit_log_of_positive(x), special_value)


def _emit_cos_turns(turns: Register) -> Quantity:
    """cos(2 pi t) = sin(2 pi (1/4 - |t - rint(t)|)), by the Taylor series of the sine."""
    angle = (0.25 - abs(turns - rint(turns))) * (2 * math.pi)
    coefficients = [(-1) ** index / math.factorial(2 * index + 1) for index in range(6)]
    return angle * polynomial(coefficients, angle * angle)


_COMPOSITE_OPERATIONS: dict[str, Callable[..., Quantity]] = {
    # LLVM's exp, log and cos would call the C library once per lane.
    "exp": _emit_exp,
    "log": _emit_log,
    "log_of_fraction": _emit_log_of_positive,
    "cos_turns": _emit_cos_turns,
    "neg": lambda x: x * -1,
    "minimum": lambda a, b: where(b < a, b, a),
    "maximum": lambda a, b: where(b > a, b, a),
    # A lane holds one input of one vector, so a reduction over a block of inputs is the identity.
    "block_max": lambda x: x,
    "block_sum": lambda x: x,
}
