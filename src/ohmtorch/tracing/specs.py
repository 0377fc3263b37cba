"""Kernel specs: the kernel functions (the physics) that each type of kernel is specialized with.

A kernel function is plain Python in the operations of `ops.py`, for one element. The reference back
end calls it on tensors. The compiled back ends trace it, and cache the result on the spec.
"""

import enum
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ohmtorch.launch.builder import thread_state
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.guards import Guard, create_guard
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import RandomStream


class Precision(enum.IntEnum):
    """The assumptions that let a matrix product use narrower arithmetic.

    Attributes:
        FULL: No assumption.
        CODES: The inputs are integers of magnitude at most 256.
        NOISY_CODES: As `CODES`, and noise hides a relative error of 1e-5 in each weight.
        ROUGH: Three decimal digits suffice, as in a product that only scales a noise term.
    """

    FULL = 0
    CODES = 1
    NOISY_CODES = 2
    ROUGH = 3


class Tolerance(NamedTuple):
    """The bounds that let a `NOISY_CODES` or `ROUGH` product use integer arithmetic."""

    #: The largest magnitude of an input.
    max_input: float
    #: The rounding error that noise hides, as an L2 norm over the weights of one output.
    max_error: float = math.inf


class Reductions(Protocol):
    """Reductions over the inputs of one tile, for one vector."""

    def reduce_max(self, value: Quantity, /) -> Quantity:
        """Return the maximum of the values and 0."""

    def reduce_sum(self, value: Quantity, /) -> Quantity:
        """Return the sum of the values."""

    def dot(
        self,
        weight: Quantity,
        value: Quantity,
        precision: Precision,
        tolerance: Tolerance | None = None,
        /,
    ) -> Quantity:
        """Return the sum of `weight * value`, for each output."""


@dataclass(frozen=True)
class MVMContext:
    """The argument of an MVM's kernel function: one attempt of one vector on one tile."""

    ctx: ElementContext
    reductions: Reductions
    #: An element of the input vector.
    value: Quantity
    weight: Quantity
    #: 0 at first, and incremented by each repeat.
    attempt: Quantity
    #: Random numbers for each input, and for each output.
    input_stream: RandomStream
    output_stream: RandomStream


@dataclass(eq=False)
class KernelSpec:
    """The base class of specs, which holds the cache of their compiled kernels."""

    #: A slot keeps the cache out of `vars(spec)`, which guards search for user-defined code.
    __slots__ = ("__dict__", "_compiled")

    def __post_init__(self) -> None:
        self._compiled: dict[Hashable, tuple[Any, Guard | None]] = {}

    def get_compiled[T](self, key: Hashable, compile_spec: Callable[[], T]) -> T:
        """Return `compile_spec()`, cached under `key` until a value read by user code changes."""
        compiled, guard = self._compiled.get(key, (None, None))
        if compiled is None or (guard and not guard.is_valid()):
            compiled = compile_spec()
            guard = create_guard(self)
            self._compiled[key] = (compiled, guard)
        if guard and thread_state.builder:
            thread_state.builder.add_condition(guard)
        return compiled


@dataclass(eq=False)
class MVMSpec(KernelSpec):
    """A matrix-vector product, summed over the input tiles."""

    #: Returns one output of a tile, and whether the tile must repeat the vector.
    compute_output: Callable[[MVMContext], tuple[Quantity, Quantity]]
    #: Whether the inputs are on the rows, as in a backward pass.
    transposed: bool


@dataclass(eq=False)
class AbsMaxSpec(KernelSpec):
    """A maximum or a sum over the inputs of each tile, for each vector."""

    #: Maps an element of a vector to the value that is reduced.
    compute_magnitude: Callable[[ElementContext, Quantity], Quantity]
    transposed: bool
    #: Whether the reduction is the sum. Otherwise it is the maximum.
    is_sum: bool = False

    def reduce_vector(
        self, reductions: Reductions, ctx: ElementContext, value: Quantity
    ) -> Quantity:
        magnitude = self.compute_magnitude(ctx, value)
        return reductions.reduce_sum(magnitude) if self.is_sum else reductions.reduce_max(magnitude)


@dataclass(eq=False)
class InputTransformSpec(KernelSpec):
    """An elementwise function, per tile, of one factor of an outer product."""

    transform_input: Callable[[ElementContext, Quantity], Quantity]
    #: False for x, which is on the columns, and true for d, which is on the rows.
    transposed: bool


@dataclass(eq=False)
class LineObserver:
    """Visits the cells of a column or a row between the samples of a pulsed update.

    In both functions `ctx.step` is the index of the visit, counted separately for each line.
    """

    #: Whether the lines are columns.
    columns: bool
    #: Returns the sample that a visit follows. It must not decrease from one visit to the next,
    #: and must reach the sample count, which ends the visits.
    get_due_sample: Callable[[ElementContext], Quantity]
    observe: Callable[[ElementContext, RandomStream], None]


@dataclass(eq=False)
class PulseUpdateSpec(KernelSpec):
    """A pulsed update: a cell gets a pulse in each time slot in which its row and column fire."""

    #: Map an element of a sample to the value that its column (x) or its row (d) receives.
    scale_x: Callable[[ElementContext, Quantity], Quantity]
    scale_d: Callable[[ElementContext, Quantity], Quantity]
    #: Maps the largest finite |x| and |d| to the train length, the x gain and the d gain.
    plan_train: Callable[[ElementContext, Quantity, Quantity], tuple[Quantity, Quantity, Quantity]]
    #: Map a line's value and gain to its probability to fire in a slot, with the value's sign.
    compute_x_probability: Callable[[ElementContext, Quantity, Quantity], Quantity]
    compute_d_probability: Callable[[ElementContext, Quantity, Quantity], Quantity]
    #: Applies one pulse. The last argument is true (up) if the signs of row and column differ.
    pulse: Callable[[ElementContext, RandomStream, Quantity], None]
    #: Runs on every cell of a line that receives a NaN or an infinity.
    propagate_nan: Callable[[ElementContext], None]
    observer: LineObserver | None = None


@dataclass(eq=False)
class CellwiseSpec(KernelSpec):
    """A sequence of steps on each cell of a grid. Cells are independent of each other."""

    #: Runs one step, and may return `(count, *values)`.
    step: Callable[[ElementContext], tuple[Quantity, ...] | None]
    #: Runs `count` times after each step, with the arguments `(ctx, stream, *values)`.
    pulse: Callable[..., None] | None = None
    #: Returns a cell's step count.
    steps: Callable[[ElementContext], Quantity] = lambda ctx: 1
    #: Whether the grid's rows are the crossbar's columns.
    transposed: bool = False
    #: Whether `count` is guaranteed to be at most 1.
    single_pulses: bool = False
    #: Whether a GPU may use a chain kernel, which suits many steps on few cells. No step may then
    #: read a value that a pulse, or another step's `ctx.store`, has written.
    chain: bool = False
    #: If set, `count` is a number of rounds, and the pulse count is the sum over the rounds of this
    #: function of `(ctx, round_index, *values)`.
    count_round_pulses: Callable[..., Quantity] | None = None
