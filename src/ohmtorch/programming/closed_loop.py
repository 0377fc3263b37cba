"""Programs one tile with pulses in a closed loop, and estimates weights from analog outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.matrices import disable_scaling
from ohmtorch.crossbar.products import run_mvm
from ohmtorch.crossbar.updates import apply_samples
from ohmtorch.layout.tiling import Granularity
from ohmtorch.layout.vectors import Vectors, get_matrix_geometry
from ohmtorch.tracing.operands import Operands

#: The buffers with the target and with the result of the last closed loop.
_TARGET_BUFFER = "programming_target"
_RESULT_BUFFER = "programmed_weight"


class ClosedLoopOptions(NamedTuple):
    """The arguments of `Tile.program_weights` that control the loop."""

    learning_rate: float
    max_iter: int
    tolerance: float


def get_programming_target(crossbar: Crossbar, from_reference: bool) -> Tensor:
    """Return a copy of the stored weights, in float32.

    With `from_reference`, weights that are the result of the last loop give that loop's target.
    """
    weights = crossbar.analog_weight
    last_result = crossbar._buffers.get(_RESULT_BUFFER)
    if from_reference and last_result is not None and last_result.equal(weights.float()):
        return crossbar.get_buffer(_TARGET_BUFFER).clone()
    return weights.to(torch.float32, copy=True)


def program_closed_loop(
    crossbar: Crossbar, target: Tensor, probes: Tensor, options: ClosedLoopOptions
) -> None:
    """Measure `errors = mvm(probes) - probes @ target.T` and update with them until they are small.

    Args:
        target: The stored weights to reach.
        probes: The input vectors, as rows.
    """
    row_count, column_count = target.shape
    geometry = get_matrix_geometry(column_count, row_count)
    expected_outputs = probes @ target.T
    errors = torch.empty_like(expected_outputs)
    max_error_sum = options.tolerance * float(expected_outputs.abs().max()) * errors.numel()
    probe_vectors = Vectors(probes, geometry.inputs, len(probes))
    error_vectors = Vectors(errors, geometry.outputs, len(probes))
    batches = [Samples(probe_vectors, error_vectors, geometry, {})]
    with disable_scaling(crossbar):
        for _ in range(options.max_iter):
            run_mvm(crossbar, crossbar.plan.forward, probe_vectors, error_vectors, Operands())
            errors.sub_(expected_outputs)
            if not float(errors.abs().sum()) >= max_error_sum:  # NaN ends the loop too
                break
            apply_samples(crossbar, batches, options.learning_rate)
    result = crossbar.analog_weight.to(torch.float32, copy=True)
    crossbar.add_buffers(
        {
            _TARGET_BUFFER: StateTensor(Granularity.CELL, target),
            _RESULT_BUFFER: StateTensor(Granularity.CELL, result),
        }
    )


def estimate_weights(probes: Tensor, outputs: Tensor, has_bias: bool) -> Tensor:
    """Return the least-squares matrix from `probes` to `outputs`; a bias is its last column."""
    regressors = torch.nn.functional.pad(probes, (0, int(has_bias)), value=1)
    return torch.linalg.lstsq(regressors.cpu().double(), outputs.cpu().double()).solution.T
