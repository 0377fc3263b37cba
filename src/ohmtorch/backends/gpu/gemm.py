"""Float32 matrix products on tensor cores, as sums of products of lower precision."""

import triton
import triton.language as tl

from ohmtorch.backends.gpu.device_functions import INTERPRETED
from ohmtorch.tracing.specs import Precision

_FULL = tl.constexpr(int(Precision.FULL))
_CODES = tl.constexpr(int(Precision.CODES))
_NOISY_CODES = tl.constexpr(int(Precision.NOISY_CODES))


@triton.jit
def _round_to_bfloat16(value: tl.tensor) -> tl.tensor:
    return value.to(tl.bfloat16).to(tl.float32) if INTERPRETED else value.to(tl.bfloat16)


@triton.jit
def multiply_add(
    total: tl.tensor, inputs: tl.tensor, weights: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Return total + inputs @ weights, for float32 factors.

    `Precision.FULL` uses three TF32 products. Otherwise the inputs are rounded to bfloat16, which
    is exact for DAC codes, and the weights are split into bfloat16 terms of 8 bits each.
    """
    if PRECISION == _FULL:
        total = tl.dot(inputs, weights, total, input_precision="tf32x3")
    else:
        TERM_COUNT: tl.constexpr = (
            3 if PRECISION == _CODES else 2 if PRECISION == _NOISY_CODES else 1
        )
        codes = _round_to_bfloat16(inputs)
        for _ in tl.static_range(TERM_COUNT):
            term = _round_to_bfloat16(weights)
            total = tl.dot(codes, term, total)
            weights -= term.to(tl.float32)
    return total


@triton.jit
def multiply_add_packed(
    sums: tl.tuple, input_planes: tl.tuple, weight_planes: tl.tuple, TRACE: tl.constexpr
) -> tl.tuple:
    """Return `sums` plus the products of planes that `add_packing_constexprs` has listed."""
    new_sums = ()
    for product in tl.static_range(TRACE.product_count):
        total = sums[product]
        for dot_index in tl.static_range(TRACE.dot_count):
            if TRACE.product_by_dot[dot_index] == product:
                inputs = input_planes[TRACE.input_plane_by_dot[dot_index]]
                weights = weight_planes[TRACE.weight_plane_by_dot[dot_index]]
                total = tl.dot(_round_to_bfloat16(inputs), _round_to_bfloat16(weights), total)
        new_sums = new_sums + (total,)
    return new_sums
