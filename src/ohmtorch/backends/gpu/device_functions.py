"""Device functions: the operations that need more than one Triton call, and random numbers."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ohmtorch.tracing import random

#: Triton's interpreter has neither libdevice nor arithmetic in bfloat16.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_TWO_PI = tl.constexpr(2 * math.pi)
_PHILOX_ROUNDS = tl.constexpr(random.PHILOX_ROUNDS)
_WORD_TO_UNIT = tl.constexpr(random.WORD_TO_UNIT)
#: Every float32 of at least this magnitude is an integer.
_MIN_INTEGRAL_FLOAT = tl.constexpr(2.0**23)


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """Convert a comparison of scalars to a boolean mask.

    Triton's interpreter broadcasts such a comparison with its operands' dtype.
    """
    return tl.where(condition, True, False) if INTERPRETED else condition


@triton.jit
def replace_step(coordinates: tl.tuple, step: tl.tensor) -> tl.tuple:
    """Return (row, column, row tile, column tile, step) with another step."""
    return coordinates[0], coordinates[1], coordinates[2], coordinates[3], step


@triton.jit
def rint(value: tl.tensor) -> tl.tensor:
    """Round to the nearest integer, ties to even."""
    if INTERPRETED:
        shift = tl.where(value < 0, -_MIN_INTEGRAL_FLOAT, _MIN_INTEGRAL_FLOAT)
        return tl.where(tl.abs(value) < _MIN_INTEGRAL_FLOAT, (value + shift) - shift, value)
    else:  # noqa: RET505  Triton would compile the statements after a return
        return libdevice.rint(value)


@triton.jit
def log_of_fraction(value: tl.tensor) -> tl.tensor:
    """Return a fast approximation of log(value), for values in (0, 1]."""
    return tl.log(value) if INTERPRETED else libdevice.fast_logf(value)


@triton.jit
def cos_turns(turns: tl.tensor) -> tl.tensor:
    """Return a fast approximation of cos(2·pi·turns), for |turns| <= 1."""
    return tl.cos(turns * _TWO_PI) if INTERPRETED else libdevice.fast_cosf(turns * _TWO_PI)


@triton.jit
def add_vector_sums(total_pointers: tl.tensor, values: tl.tensor) -> None:
    """Sum `values` over the vectors (dimension 0), and add the sums atomically in float64."""
    sums = tl.sum(values, 0, keep_dims=True)
    tl.atomic_add(total_pointers, sums.to(tl.float64), sums != 0.0, sem="relaxed")


@triton.jit
def draw_uniforms(
    key: tl.tensor,
    counter_0: tl.tensor,
    counter_1: tl.tensor,
    counter_2: tl.tensor,
    counter_3: tl.tensor,
) -> tl.tuple:
    """Return four uniforms on [0, 1) for each element of the broadcast Philox counters."""
    zeros = ((counter_0 + counter_1 + counter_2 + counter_3) * 0).to(tl.uint32)
    words = tl.philox(
        key,
        tl.cast(counter_0, tl.uint32) + zeros,
        tl.cast(counter_1, tl.uint32) + zeros,
        tl.cast(counter_2, tl.uint32) + zeros,
        tl.cast(counter_3, tl.uint32) + zeros,
        _PHILOX_ROUNDS,
    )
    uniforms = ()
    for index in tl.static_range(4):
        uniforms = uniforms + (words[index].to(tl.float32) * _WORD_TO_UNIT,)
    return uniforms


@triton.jit
def draw_normals(
    key: tl.tensor,
    counter_0: tl.tensor,
    counter_1: tl.tensor,
    counter_2: tl.tensor,
    counter_3: tl.tensor,
) -> tl.tuple:
    """Return four standard normals (Box-Muller) for each element of the broadcast counters."""
    uniforms = draw_uniforms(key, counter_0, counter_1, counter_2, counter_3)
    normals = ()
    for pair in tl.static_range(2):
        radius = tl.sqrt(tl.maximum(-2.0 * log_of_fraction(tl.maximum(uniforms[pair], 1e-10)), 0.0))
        turns = uniforms[2 + pair] - 0.5
        normals = normals + (radius * cos_turns(turns), radius * cos_turns(turns - 0.25))
    return normals
