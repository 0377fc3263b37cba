"""The functions that kernel functions may call, in addition to arithmetic and `abs`.

A kernel function is a hook that ohmtorch compiles, such as a device's `response` or an algorithm's
`transfer`. Each function here is elementwise, and accepts Python numbers, tensors, and the traced
values that a hook receives during compilation.
"""

from ohmtorch.tracing.ops import (
    ceil,
    clamp,
    exp,
    floor,
    interpolate,
    log,
    look_up,
    maximum,
    minimum,
    rint,
    sign,
    sqrt,
    tanh,
    trunc,
    where,
)

__all__ = [
    "ceil",
    "clamp",
    "exp",
    "floor",
    "interpolate",
    "log",
    "look_up",
    "maximum",
    "minimum",
    "rint",
    "sign",
    "sqrt",
    "tanh",
    "trunc",
    "where",
]
