"""Counter-based random numbers that kernels generate in bulk into scratch buffers.

On x86-64 with AES-NI the generator is ARS-7, which is several times faster there than Philox.
Other CPUs use Philox. Both are from Salmon et al., SC 2011.

The output is a function of a 64-bit key and four 32-bit counter words:

    (16 * block_index + offset, stream_a, stream_b, purpose)

`stream_a` and `stream_b` identify a position in the computation, such as a vector and a tile, and
`purpose` separates different uses of one position. No state is shared between threads.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from ohmtorch.backends.arguments import Float32Pointer
from ohmtorch.backends.cpu.device_functions import device_function, inline_device_function
from ohmtorch.backends.cpu.simd.lanes import emit_load, emit_store, make_intrinsic, offset_pointer
from ohmtorch.backends.cpu.simd.llvm import (
    FLOAT32_VECTOR,
    HAS_MASK_REGISTERS,
    INT32,
    INT32_VECTOR,
    INT64,
    LANES,
    call_intrinsic,
    concatenate_vectors,
)
from ohmtorch.backends.cpu.simd.registers import Register, wrap_float, wrap_integer
from ohmtorch.backends.cpu.simd.target import X86_FEATURES
from ohmtorch.tracing.ops import polynomial, sqrt
from ohmtorch.tracing.random import PHILOX_ROUNDS, philox

UNIFORMS_PER_BLOCK = 4 * LANES
NORMALS_PER_BLOCK = 2 * LANES
#: The number of pulses whose normals `get_pulse_noise` generates at once.
BUFFERED_PULSE_COUNT = 64

#: The Weyl sequence that derives the round keys of ARS.
_ROUND_KEY_INCREMENTS = [0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B]
_HAS_VECTOR_AES = {"vaes", "avx2"} <= X86_FEATURES
#: The number of 128-bit blocks that one AES instruction encrypts.
_AES_BLOCK_COUNT = (4 if HAS_MASK_REGISTERS else 2) if _HAS_VECTOR_AES else 1


def _fit_polynomial(
    function: Callable[[Any], Any], degree: int, low: float, high: float
) -> list[float]:
    """Return the coefficients, lowest order first, of the Chebyshev interpolant on [low, high]."""
    series = Chebyshev.interpolate(function, degree, (low, high))
    return series.convert(kind=Polynomial).coef.tolist()


# The error of each polynomial is below 2e-6. Those of the sine and cosine take the squared angle.
_LOG_COEFFICIENTS = _fit_polynomial(lambda x: -2 * np.log1p(x) / x, 6, 0.5**0.5 - 1, 2**0.5 - 1)
_SINE_COEFFICIENTS = _fit_polynomial(lambda x: np.sin(x**0.5) / x**0.5, 3, 0, math.pi**2 / 4)
_COSINE_COEFFICIENTS = _fit_polynomial(lambda x: np.cos(x**0.5), 4, 0, math.pi**2 / 4)


def _emit_random_bits(
    builder: ir.IRBuilder,
    row_count: int,
    key: ir.Value,
    stream_a: ir.Value,
    stream_b: ir.Value,
    block_index: ir.Value,
    purpose: ir.Value,
) -> list[ir.Value]:
    """Return `row_count` (at most 4) vectors of 16 random int32 values."""
    counter = [builder.mul(block_index, INT64(LANES)), stream_a, stream_b, purpose]
    generate = _emit_ars if "aes" in X86_FEATURES else _emit_philox
    return generate(builder, row_count, key, counter)


def _emit_philox(
    builder: ir.IRBuilder, row_count: int, key: ir.Value, counter: list[ir.Value]
) -> list[ir.Value]:
    """Lane i evaluates the counter whose first word is `counter[0] + i`."""
    first_words = Register.from_range(builder, counter[0])
    other_words = [wrap_integer(builder, word) for word in counter[1:]]
    rows = philox(wrap_integer(builder, key), (first_words, *other_words))
    return [builder.trunc(row.value, INT32_VECTOR) for row in rows[:row_count]]


def _emit_ars(
    builder: ir.IRBuilder, row_count: int, key: ir.Value, counter: list[ir.Value]
) -> list[ir.Value]:
    """AES block i encrypts the counter whose first word is `counter[0] + i`, and fills 4 lanes."""
    state_type = ir.VectorType(INT64, 2 * _AES_BLOCK_COUNT)
    words_type = ir.VectorType(INT32, 4 * _AES_BLOCK_COUNT)

    counter_block = ir.VectorType(INT32, 4)(None)
    for index, word in enumerate(counter):
        word = builder.trunc(word, INT32)
        counter_block = builder.insert_element(counter_block, word, INT32(index))
    repeat_counter = words_type([0, 1, 2, 3] * _AES_BLOCK_COUNT)
    counters = builder.shuffle_vector(counter_block, counter_block, repeat_counter)

    round_keys = builder.insert_element(state_type(None), key, INT32(0))
    repeat_key = ir.VectorType(INT32, state_type.count)([0, 1] * _AES_BLOCK_COUNT)
    round_keys = builder.shuffle_vector(round_keys, round_keys, repeat_key)

    states = []
    for first_block in range(0, 4 * row_count, _AES_BLOCK_COUNT):
        blocks = range(first_block, first_block + _AES_BLOCK_COUNT)
        offsets = words_type([word for block in blocks for word in (block, 0, 0, 0)])
        plaintext = builder.bitcast(builder.or_(counters, offsets), state_type)
        states.append(builder.xor(plaintext, round_keys))

    width_suffix = f".{128 * _AES_BLOCK_COUNT}" if _AES_BLOCK_COUNT > 1 else ""
    for round_index in range(PHILOX_ROUNDS):
        round_keys = builder.add(round_keys, state_type(_ROUND_KEY_INCREMENTS * _AES_BLOCK_COUNT))
        instruction = "aesenclast" if round_index == PHILOX_ROUNDS - 1 else "aesenc"
        name = f"x86.aesni.{instruction}{width_suffix}"
        states = [
            call_intrinsic(builder, name, [], state_type, state, round_keys) for state in states
        ]

    outputs = [builder.bitcast(state, words_type) for state in states]
    outputs_per_row = 4 // _AES_BLOCK_COUNT
    return [
        concatenate_vectors(builder, outputs[start : start + outputs_per_row])
        for start in range(0, len(outputs), outputs_per_row)
    ]


def _convert_to_float(builder: ir.IRBuilder, integers: ir.Value) -> Register:
    return wrap_float(builder, builder.sitofp(integers, FLOAT32_VECTOR))


def _emit_box_muller(
    builder: ir.IRBuilder, radius_bits: ir.Value, angle_bits: ir.Value
) -> list[Register]:
    """Return `r cos(angle)` and `r sin(angle)` with `r = sqrt(-2 ln u)` (Box and Muller, 1958).

    The upper 31 bits of `radius_bits` give u. The angle covers only [-pi/2, pi/2], which shortens
    the polynomials, and the lowest bit of `radius_bits` gives r a random sign.
    """
    ones = INT32_VECTOR([1] * LANES)
    positive_integers = builder.or_(builder.lshr(radius_bits, ones), ones)
    uniform = _convert_to_float(builder, positive_integers) * 2.0**-31
    mantissa, exponent = uniform.split_exponent()
    fraction = mantissa - 1.0
    mantissa_term = fraction * polynomial(_LOG_COEFFICIENTS, fraction)
    magnitude = sqrt(abs(mantissa_term + exponent * (-2 * math.log(2))))
    magnitude_bits = builder.bitcast(magnitude.value, INT32_VECTOR)
    sign_bits = builder.shl(radius_bits, INT32_VECTOR([31] * LANES))
    signed_bits = builder.xor(magnitude_bits, sign_bits)
    radius = wrap_float(builder, builder.bitcast(signed_bits, FLOAT32_VECTOR))
    angle = _convert_to_float(builder, angle_bits) * (math.pi / 2**32)
    squared_angle = angle * angle
    return [
        radius * polynomial(_COSINE_COEFFICIENTS, squared_angle),
        radius * angle * polynomial(_SINE_COEFFICIENTS, squared_angle),
    ]


@make_intrinsic(types.none)
def draw_uniforms(builder: ir.IRBuilder, target: ir.Value, *key_and_counter: ir.Value) -> None:
    """Write `UNIFORMS_PER_BLOCK` samples from [0, 1) to `target`.

    `key_and_counter` is `key, stream_a, stream_b, block_index, purpose`.
    """
    scale = 2.0**-31 * (1 - 2.0**-24)  # the conversion rounds the largest integers up to 2**31
    for row, bits in enumerate(_emit_random_bits(builder, 4, *key_and_counter)):
        integers = builder.lshr(bits, INT32_VECTOR([1] * LANES))
        uniforms = _convert_to_float(builder, integers) * scale
        emit_store(builder, target, INT64(row * LANES), uniforms.value)


@make_intrinsic(types.none)
def _draw_bits(builder: ir.IRBuilder, target: ir.Value, *key_and_counter: ir.Value) -> None:
    """Write `NORMALS_PER_BLOCK` random 32-bit patterns to `target`."""
    for row, bits in enumerate(_emit_random_bits(builder, 2, *key_and_counter)):
        emit_store(builder, target, INT64(row * LANES), builder.bitcast(bits, FLOAT32_VECTOR))


@make_intrinsic(types.none)
def _convert_bits_to_normals(builder: ir.IRBuilder, block: ir.Value) -> None:
    """Transform the output of `_draw_bits` in place."""
    radius_bits = builder.bitcast(emit_load(builder, block, INT64(0)), INT32_VECTOR)
    angle_bits = builder.bitcast(emit_load(builder, block, INT64(LANES)), INT32_VECTOR)
    for row, normals in enumerate(_emit_box_muller(builder, radius_bits, angle_bits)):
        emit_store(builder, block, INT64(row * LANES), normals.value)


@device_function
def draw_normals(
    target: Float32Pointer,
    count: int,
    key: int,
    stream_a: int,
    stream_b: int,
    first_block: int,
    purpose: int,
) -> None:
    """Write `count` standard normals, rounded up to a multiple of `NORMALS_PER_BLOCK`."""
    # Out-of-order execution overlaps the iterations of two short loops better than of one long one.
    for start in range(0, count, NORMALS_PER_BLOCK):
        block = offset_pointer(target, start)
        block_index = first_block + start // NORMALS_PER_BLOCK
        _draw_bits(block, key, stream_a, stream_b, block_index, purpose)
    for start in range(0, count, NORMALS_PER_BLOCK):
        _convert_bits_to_normals(offset_pointer(target, start))


@inline_device_function
def get_pulse_noise(
    programs: Any,
    buffer: Float32Pointer,
    position: int,
    key: int,
    stream_a: int,
    stream_b: int,
    purpose: int,
) -> Float32Pointer:
    """Return a pointer to the normals of the next 8 or 16 pulses of a stream.

    `position` counts the pulses that the stream has supplied. `buffer` has the layout
    (pulse // 16, normal, pulse % 16), and is refilled every `BUFFERED_PULSE_COUNT` pulses.
    """
    if position % BUFFERED_PULSE_COUNT == 0:
        first_block = position * programs.normal_count // NORMALS_PER_BLOCK
        count = programs.normal_count * BUFFERED_PULSE_COUNT
        draw_normals(buffer, count, key, stream_a, stream_b, first_block, purpose)
    lane_group = position % BUFFERED_PULSE_COUNT // LANES
    return offset_pointer(buffer, lane_group * programs.normal_count * LANES + position % LANES)
