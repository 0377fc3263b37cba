"""Counter-based random numbers: a draw is a function of its key and its coordinates only."""

import threading
import zlib
from collections.abc import Callable, Sequence

import torch

from ohmtorch.launch.builder import host_step
from ohmtorch.tracing.operands import RandomKey
from ohmtorch.tracing.ops import (
    Quantity,
    cos_turns,
    exp,
    log_of_fraction,
    maximum,
    sqrt,
    to_float,
)

PHILOX_ROUNDS = 7
#: Maps a 32-bit word into [0, 1), although float32 rounds the largest words up to 2**32.
WORD_TO_UNIT = 2.0**-32 * (1 - 2.0**-24)
_WORD_MASK = 0xFFFFFFFF


def philox(key: Quantity, counter: Sequence[Quantity]) -> list[Quantity]:
    """Return the four 32-bit words of Philox4x32-7 (Salmon et al., SC 2011), as 64-bit integers."""
    word_0, word_1, word_2, word_3 = counter
    for round_index in range(PHILOX_ROUNDS):
        product_0 = (word_0 & _WORD_MASK) * 0xD2511F53
        product_2 = (word_2 & _WORD_MASK) * 0xCD9E8D57
        word_0 = (product_2 >> 32) ^ word_1 ^ (key + round_index * 0x9E3779B9)
        word_2 = (product_0 >> 32) ^ word_3 ^ ((key >> 32) + round_index * 0xBB67AE85)
        word_1 = product_2
        word_3 = product_0
    return [word & _WORD_MASK for word in (word_0, word_1, word_2, word_3)]


def _convert_to_normals(radius_uniform: Quantity, angle_uniform: Quantity) -> list[Quantity]:
    """Return two standard normals for two uniforms (Box and Muller, 1958)."""
    radius = sqrt(maximum(-2.0 * log_of_fraction(maximum(radius_uniform, 2.0**-33)), 0.0))
    return [radius * cos_turns(angle_uniform - 0.5), radius * cos_turns(angle_uniform - 0.75)]


class RandomStream:
    """A source of random numbers, passed to kernel functions and to device hooks as `draw`.

    Each call returns a new, independent value for each cell.

    Args:
        normal: A function that returns standard normals.
    """

    def __init__(self, normal: Callable[[], Quantity]) -> None:
        self._draw_normal = normal

    def normal(self) -> Quantity:
        """Return a sample of the normal distribution with mean 0 and standard deviation 1."""
        return self._draw_normal()

    def uniform(self) -> Quantity:
        """Return a sample of the uniform distribution on [0, 1)."""
        # Half the sum of two squared normals has the standard exponential distribution.
        return exp(-0.5 * (self.normal() ** 2 + self.normal() ** 2)) * (1 - 2.0**-24)


class KeyedStream(RandomStream):
    """A stream of Philox words, which is identical for elements with equal counters."""

    def __init__(self, generate_words: Callable[[], list[Quantity]]) -> None:
        self._generate_words = generate_words
        self._unused_words: list[Quantity] = []
        self._unused_normals: list[Quantity] = []

    def uniform(self) -> Quantity:
        if not self._unused_words:
            self._unused_words = self._generate_words()
        return to_float(self._unused_words.pop()) * WORD_TO_UNIT

    def normal(self) -> Quantity:
        if not self._unused_normals:
            self._unused_normals = _convert_to_normals(self.uniform(), self.uniform())
        return self._unused_normals.pop()


class SeededStream(RandomStream):
    """A stream of float32 CPU tensors of one shape, for values that are drawn only once.

    Streams with the same `seed` and different `purpose` are independent.
    """

    def __init__(self, seed: int, purpose: str, shape: tuple[int, ...]) -> None:
        generator_seed = zlib.crc32(f"{seed} {purpose}".encode())  # the generator uses 32 bits
        self._generator = torch.Generator().manual_seed(generator_seed)
        self._shape = shape

    def normal(self) -> Quantity:
        return torch.randn(
            self._shape, generator=self._generator, dtype=torch.float32, device="cpu"
        )

    def uniform(self) -> Quantity:
        return torch.rand(self._shape, generator=self._generator, dtype=torch.float32, device="cpu")


def compute_rng_offset(purpose: str) -> int:
    """Return the offset that separates one kernel's stream from others with the same key."""
    return zlib.crc32(purpose.encode()) << 29


def is_capturing(device: torch.device) -> bool:
    """Return whether work on this device is being captured as a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _ThreadState(threading.local):
    """Holds a reusable tensor, because allocating one takes longer than drawing a key."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.key_buffer = torch.zeros((), dtype=torch.int64, device="cpu")


_thread_state = _ThreadState()


def draw_rng_key(device: torch.device) -> RandomKey:
    """Draw the key of one launch from PyTorch's generator, without a host synchronization."""
    if device.type not in ("cpu", "cuda") or is_capturing(device):
        return RandomKey(0, _draw_key_tensor(device))
    if device.type == "cpu":
        return RandomKey(_draw_cpu_offset())
    return RandomKey(_draw_gpu_offset(torch.cuda.default_generators[device.index]))


@host_step
def _draw_key_tensor(device: torch.device) -> torch.Tensor:
    return torch.randint(2**62, (1,), device=device)


@host_step
def _draw_cpu_offset() -> Quantity:
    return _thread_state.key_buffer.random_(2**62).item()


@host_step
def _draw_gpu_offset(generator: torch.Generator) -> int:
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return (generator.initial_seed() * 0x9E3779B97F4A7C15 + offset) % 2**62
