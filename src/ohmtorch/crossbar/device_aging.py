"""What changes training devices without a gradient: decay, diffusion, drift and resets."""

import math

from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.operands import DecayFactor, ResetRange
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.weight_writes import get_write_operands
from ohmtorch.errors import ArgumentError, validate_range

_DIFFUSION = "diffusion_rates"
_DECAY = "decay_scales"


def has_aging(crossbar: Crossbar) -> bool:
    """Return whether the devices decay or diffuse."""
    get_kernel = crossbar.plan.algorithm.get_aging_kernel
    return bool(get_kernel(_DIFFUSION, crossbar._buffers) or get_kernel(_DECAY, crossbar._buffers))


def apply_aging(crossbar: Crossbar) -> None:
    """Apply the diffusion and the decay that follow each optimizer step."""
    diffuse_weights(crossbar)
    decay_weights(crossbar, 1.0)


def diffuse_weights(crossbar: Crossbar) -> None:
    _run_aging_kernel(crossbar, _DIFFUSION, None)


def decay_weights(crossbar: Crossbar, alpha: float) -> None:
    _run_aging_kernel(crossbar, _DECAY, validate_range("alpha", alpha))


def _run_aging_kernel(crossbar: Crossbar, name: str, alpha: float | None) -> None:
    kernel = crossbar.plan.algorithm.get_aging_kernel(name, crossbar._buffers)
    if kernel is not None:
        crossbar.clear_programmed_state()
        crossbar.launch(_age, kernel, alpha, crossbar.next_rng_offset())


def _age(kernel: CellwiseKernel, crossbar: Crossbar, alpha: float | None, rng_offset: int) -> None:
    operands = get_write_operands(crossbar, rng_offset)
    kernel(operands.extend(DecayFactor(alpha)))
    crossbar.plan.algorithm.update_effective_weights(operands)


def advance_drift(crossbar: Crossbar, delta_t: float) -> None:
    """Advance the devices' own drift by `delta_t` seconds."""
    delta_t = validate_range("delta_t", delta_t)
    crossbar.clear_programmed_state()
    operands = get_write_operands(crossbar, crossbar.next_rng_offset())
    crossbar.plan.algorithm.drift(operands, delta_t)
    crossbar.plan.algorithm.update_effective_weights(operands)


def reset_columns(crossbar: Crossbar, start: int, column_count: int, probability: float) -> None:
    """Reset columns of each tile from index `start` on. A negative `column_count` means all."""
    if start < 0:
        raise ArgumentError(f"start_column_idx should not be negative, got {start}")
    reset_range = ResetRange(
        start=int(start),
        column_count=math.inf if column_count < 0 else float(column_count),
        probability=validate_range("reset_prob", probability, 1),
    )
    operands = get_write_operands(crossbar, crossbar.next_rng_offset())
    crossbar.clear_programmed_state()
    crossbar.plan.algorithm.reset(operands.extend(reset_range))
    crossbar.plan.algorithm.update_effective_weights(operands)
