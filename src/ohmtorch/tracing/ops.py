"""The elementwise operations that kernel functions are written in.

Each operation accepts Python numbers, tensors, and the traced values (`Value`) through which the
compiled back ends translate a kernel function. Floats are float32 and integers are int64.
`//` and `%` require non-negative integers.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ohmtorch.errors import LawError

#: An operand of a kernel function: a Python number, a tensor or a `Value`.
type Quantity = Any


class Kind(enum.IntEnum):
    """The scalar type of a `Value`, in order of promotion."""

    BOOL = 0
    INT = 1
    FLOAT = 2


_COMPARISON_OPS = {"lt", "le", "gt", "ge", "eq", "ne"}
_BITWISE_OPS = {"and", "or", "xor", "not"}
_INTEGER_PRESERVING_OPS = {"add", "sub", "mul", "neg", "abs", "minimum", "maximum"}
_INTEGER_ONLY_OPS = {"floordiv", "mod", "shl", "shr"}
_OPS_BY_UFUNC_NAME = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_MAX_UNROLLED_EXPONENT = 8
_VOCABULARY_HINT = "use the functions of ohmtorch.vocabulary"


def _make_operators(op: str) -> tuple[Callable[..., Quantity], Callable[..., Quantity]]:
    """Return the operator method for `op`, and the one with reflected operands."""
    return lambda a, b: apply_operation(op, a, b), lambda a, b: apply_operation(op, b, a)


class Value:
    """A traced scalar, whose value is available only when the kernel runs."""

    kind: Kind

    def apply(self, op: str, kind: Kind, *operands: "Value") -> "Value":
        """Apply the primitive `op` to operands of equal kind. The result has the kind `kind`."""
        raise NotImplementedError

    def constant(self, value: float, kind: Kind, /) -> "Value":
        """Return a constant of the same subclass as this value."""
        raise NotImplementedError

    def look_up(self, table: Sequence[float]) -> "Value":
        """Return `table[self]`. The index must be in range."""
        raise NotImplementedError

    __add__, __radd__ = _make_operators("add")
    __sub__, __rsub__ = _make_operators("sub")
    __mul__, __rmul__ = _make_operators("mul")
    __truediv__, __rtruediv__ = _make_operators("div")
    __floordiv__, __rfloordiv__ = _make_operators("floordiv")
    __mod__, __rmod__ = _make_operators("mod")
    __and__, __rand__ = _make_operators("and")
    __or__, __ror__ = _make_operators("or")
    __xor__, __rxor__ = _make_operators("xor")
    __lshift__, __rlshift__ = _make_operators("shl")
    __rshift__, __rrshift__ = _make_operators("shr")
    __lt__, __gt__ = _make_operators("lt")
    __le__, __ge__ = _make_operators("le")
    __eq__ = _make_operators("eq")[0]
    __ne__ = _make_operators("ne")[0]
    __hash__ = object.__hash__

    def __neg__(self) -> Quantity:
        return apply_operation("neg", self)

    def __abs__(self) -> Quantity:
        return apply_operation("abs", self)

    def __invert__(self) -> Quantity:
        return apply_operation("not", self)

    def __pow__(self, exponent: Quantity) -> Quantity:
        if isinstance(exponent, int) and 1 <= exponent <= _MAX_UNROLLED_EXPONENT:
            return self if exponent == 1 else self * self ** (exponent - 1)
        magnitude = where(exponent == 0.0, 1.0, exp(exponent * log(abs(self))))
        is_odd = floor(exponent * 0.5) * 2.0 != exponent
        is_integer = floor(exponent) == exponent
        negative_base_result = where(is_integer, where(is_odd, -magnitude, magnitude), math.nan)
        return where(self < 0.0, negative_base_result, magnitude)

    def __rpow__(self, base: float) -> Quantity:
        return self.constant(base, Kind.FLOAT) ** self

    def __bool__(self) -> bool:
        raise LawError(
            "a kernel function runs on many cells at once and cannot branch on their values: use "
            "where(condition, a, b) for `if`, & | ~ for and/or/not, and minimum/maximum for min/max"
        )

    def __float__(self) -> float:
        raise LawError(f"a kernel function cannot call `math`; {_VOCABULARY_HINT}")

    def __array_ufunc__(
        self, ufunc: Callable[..., object], method: str, *args: Quantity, **kwargs: object
    ) -> Quantity:
        """Support a NumPy scalar as the left operand of an arithmetic operator."""
        if ufunc.__name__ not in _OPS_BY_UFUNC_NAME:
            raise LawError(f"a kernel function cannot call NumPy; {_VOCABULARY_HINT}")
        return apply_operation(_OPS_BY_UFUNC_NAME[ufunc.__name__], *args)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], *args: object, **kwargs: object
    ) -> Quantity:
        raise LawError(
            f"a kernel function cannot call torch.{function.__name__}; {_VOCABULARY_HINT}"
        )


def _get_kind(quantity: Quantity) -> Kind:
    if isinstance(quantity, Value):
        return quantity.kind
    if isinstance(quantity, int):
        return Kind.BOOL if isinstance(quantity, bool) else Kind.INT
    return Kind.FLOAT


def cast_to_kind(quantity: Quantity, kind: Kind, prototype: Value) -> Value:
    """Return `quantity` as a `Value` of the kind `kind` and of the same subclass as `prototype`."""
    if not isinstance(quantity, Value):
        return prototype.constant(quantity, kind)
    return quantity if quantity.kind == kind else quantity.apply("cast", kind, quantity)


def apply_operation(op: str, *operands: Quantity) -> Value:
    """Promote `operands`, at least one of which is a `Value`, to one kind and apply `op`."""
    prototype = next(operand for operand in operands if isinstance(operand, Value))
    if op == "where":
        condition, *choices = operands
        kind = max(map(_get_kind, choices))
        choices = [cast_to_kind(choice, kind, prototype) for choice in choices]
        return prototype.apply(op, kind, cast_to_kind(condition, Kind.BOOL, prototype), *choices)
    if op == "div" and isinstance(operands[1], int) and operands[1] == 1:
        # On a GPU, exact division is a function call, which the compiler does not eliminate.
        return cast_to_kind(prototype, Kind.FLOAT, prototype)
    kind = max(map(_get_kind, operands))
    if kind == Kind.FLOAT and op in _BITWISE_OPS | _INTEGER_ONLY_OPS:
        raise LawError(f"{op!r} is not defined for floats in a kernel function")
    if op in _COMPARISON_OPS | _INTEGER_PRESERVING_OPS | _INTEGER_ONLY_OPS:
        kind = max(kind, Kind.INT)
    elif op not in _BITWISE_OPS:
        kind = Kind.FLOAT
    promoted_operands = [cast_to_kind(operand, kind, prototype) for operand in operands]
    return prototype.apply(op, Kind.BOOL if op in _COMPARISON_OPS else kind, *promoted_operands)


def _dispatch(op: str, torch_fn: Callable[..., torch.Tensor], *operands: Quantity) -> Quantity:
    """Trace `op` if an operand is a `Value`, else call `torch_fn`. Numbers give a number."""
    if any(isinstance(operand, Value) for operand in operands):
        return apply_operation(op, *operands)
    if any(isinstance(operand, torch.Tensor) for operand in operands):
        return torch_fn(*operands)
    return torch_fn(torch.tensor(operands[0], dtype=torch.float64), *operands[1:]).item()


def where(condition: Quantity, if_true: Quantity, if_false: Quantity) -> Quantity:
    """Select elementwise. This replaces `if` in a kernel function; both choices are evaluated.

    Args:
        condition: A boolean.
        if_true: The result where `condition` is true.
        if_false: The result where `condition` is false.

    Returns:
        The selected values.

    Example:
        >>> ohmtorch.vocabulary.where(torch.tensor([True, False]), 1.0, -1.0).tolist()
        [1.0, -1.0]
    """
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return _dispatch("where", torch.where, condition, if_true, if_false)


def minimum(a: Quantity, b: Quantity) -> Quantity:
    """Compute the elementwise minimum.

    Args:
        a: The first operand.
        b: The second operand.

    Returns:
        The smaller operand, or `a` if either is NaN.

    Example:
        >>> ohmtorch.vocabulary.minimum(2.0, 3.0)
        2.0
    """
    return _dispatch("minimum", lambda a, b: torch.where(b < a, b, a), a, b)


def maximum(a: Quantity, b: Quantity) -> Quantity:
    """Compute the elementwise maximum.

    Args:
        a: The first operand.
        b: The second operand.

    Returns:
        The larger operand, or `a` if either is NaN.

    Example:
        >>> ohmtorch.vocabulary.maximum(2.0, 3.0)
        3.0
    """
    return _dispatch("maximum", lambda a, b: torch.where(b > a, b, a), a, b)


def clamp(value: Quantity, low: Quantity, high: Quantity) -> Quantity:
    """Limit a value to an interval.

    Args:
        value: A number, a tensor or a traced value.
        low: The lower limit.
        high: The upper limit.

    Returns:
        `minimum(maximum(value, low), high)`.

    Example:
        >>> ohmtorch.vocabulary.clamp(1.5, -1.0, 1.0)
        1.0
    """
    return minimum(maximum(value, low), high)


def sqrt(value: Quantity) -> Quantity:
    """Compute the square root.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        The square root, or NaN for a negative `value`.

    Example:
        >>> ohmtorch.vocabulary.sqrt(9.0)
        3.0
    """
    return _dispatch("sqrt", torch.sqrt, value)


def exp(value: Quantity) -> Quantity:
    """Compute the exponential function.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        e to the power of `value`.

    Example:
        >>> ohmtorch.vocabulary.exp(0.0)
        1.0
    """
    return _dispatch("exp", torch.exp, value)


def log(value: Quantity) -> Quantity:
    """Compute the natural logarithm.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        The logarithm: -inf for 0, and NaN for a negative `value`.

    Example:
        >>> ohmtorch.vocabulary.log(1.0)
        0.0
    """
    return _dispatch("log", torch.log, value)


def log_of_fraction(value: Quantity) -> Quantity:
    """A faster `log` for values in (0, 1], with an absolute error under 1e-6."""
    return _dispatch("log_of_fraction", torch.log, value)


def cos_turns(value: Quantity) -> Quantity:
    """Return cos(2 * pi * value), for |value| <= 1."""
    return _dispatch("cos_turns", lambda turns: torch.cos(2 * math.pi * turns), value)


def tanh(value: Quantity) -> Quantity:
    """Compute the hyperbolic tangent.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        A value in [-1, 1].

    Example:
        >>> ohmtorch.vocabulary.tanh(100.0)
        1.0
    """
    # Near 0 the closed form suffers from cancellation, so the Taylor series replaces it.
    series = value * (1.0 - value**2 * (1 / 3 - value**2 * (2 / 15)))
    return where(abs(value) < 0.06, series, 1.0 - 2.0 / (exp(minimum(2.0 * value, 80.0)) + 1.0))


def rint(value: Quantity) -> Quantity:
    """Round to the nearest integer, with ties to even.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        The rounded value, as a float.

    Example:
        >>> ohmtorch.vocabulary.rint(2.5)
        2.0
    """
    return _dispatch("rint", torch.round, value)


def floor(value: Quantity) -> Quantity:
    """Round toward negative infinity.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        The rounded value, as a float.

    Example:
        >>> ohmtorch.vocabulary.floor(-1.5)
        -2.0
    """
    return _dispatch("floor", torch.floor, value)


def ceil(value: Quantity) -> Quantity:
    """Round toward positive infinity.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        The rounded value, as a float.

    Example:
        >>> ohmtorch.vocabulary.ceil(1.5)
        2.0
    """
    return _dispatch("ceil", torch.ceil, value)


def trunc(value: Quantity) -> Quantity:
    """Round toward zero.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        The rounded value, as a float.

    Example:
        >>> ohmtorch.vocabulary.trunc(-1.5)
        -1.0
    """
    return _dispatch("trunc", torch.trunc, value)


def sign(value: Quantity) -> Quantity:
    """Compute the sign.

    Args:
        value: A number, a tensor or a traced value.

    Returns:
        1.0 for a positive `value`, -1.0 for a negative one, and 0.0 for zero or NaN.

    Example:
        >>> ohmtorch.vocabulary.sign(-0.3)
        -1.0
    """
    return where(value > 0.0, 1.0, where(value < 0.0, -1.0, 0.0))


def is_finite(value: Quantity) -> Quantity:
    return abs(value) < math.inf


def to_float(value: Quantity) -> Quantity:
    if isinstance(value, Value):
        return cast_to_kind(value, Kind.FLOAT, value)
    return value.float() if isinstance(value, torch.Tensor) else float(value)


def to_int(value: Quantity) -> Quantity:
    """Round toward zero, to an integer."""
    if isinstance(value, Value):
        return cast_to_kind(value, Kind.INT, value)
    return value.long() if isinstance(value, torch.Tensor) else int(value)


def look_up(table: Sequence[float], index: Quantity) -> Quantity:
    """Read an entry of a constant table.

    Args:
        table: A non-empty sequence of Python numbers.
        index: The index. It is rounded toward zero and clamped to the valid range.

    Returns:
        `table[index]`.

    Example:
        >>> ohmtorch.vocabulary.look_up([0.1, 0.2, 0.4], 7)
        0.4
    """
    index = clamp(to_int(index), 0, len(table) - 1)
    if isinstance(index, Value):
        return index.look_up(table)
    if isinstance(index, torch.Tensor):
        return torch.as_tensor(table, dtype=torch.float32, device=index.device)[index]
    return table[int(index)]


def interpolate(table: Sequence[float], position: Quantity) -> Quantity:
    """Interpolate linearly in a constant table.

    Args:
        table: The values at evenly spaced nodes from position 0 to position 1.
        position: The position to evaluate. It is clamped to [0, 1].

    Returns:
        The interpolated value.

    Example:
        >>> ohmtorch.vocabulary.interpolate([0.0, 1.0, 3.0], 0.75)
        2.0
    """
    fractional_index = clamp(position, 0.0, 1.0) * float(len(table) - 1)
    index = floor(fractional_index)
    lower_value = look_up(table, index)
    return lower_value + (fractional_index - index) * (look_up(table, index + 1.0) - lower_value)


def polynomial(coefficients: Sequence[float], value: Quantity) -> Quantity:
    """Evaluate a polynomial by Horner's method. `coefficients` starts with the constant term."""
    result: Quantity = float(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * value + float(coefficient)
    return result
