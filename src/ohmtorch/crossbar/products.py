"""Runs one analog matrix-vector product on a crossbar's state."""

from typing import NamedTuple

from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.ir_drop import compute_ir_drop_operands
from ohmtorch.crossbar.mvm import AnalogMVM, GainRecord
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.vectors import Layout, Vectors
from ohmtorch.readout.ir_drop import IOParametersIRDropT
from ohmtorch.tracing.operands import Operands


class _ProductShape(NamedTuple):
    mvm: AnalogMVM
    input_layout: Layout
    output_layout: Layout
    vector_count: int
    advances: bool
    operand_names: tuple[str, ...]


def run_mvm(
    crossbar: Crossbar,
    mvm: AnalogMVM,
    x: Vectors,
    y: Vectors,
    operands: Operands,
    advances: bool = False,
) -> None:
    """Fill `y` with the product of `x`.

    Args:
        mvm: The direction and its readout.
        operands: Those beside the crossbar's own. Without a `RandomKey`, one is drawn.
        advances: Whether running state, such as an average input scale, may advance.
    """
    run = crossbar.host_state.mvm_observer or launch_mvm
    run(crossbar, mvm, x, y, operands, advances)


def launch_mvm(
    crossbar: Crossbar, mvm: AnalogMVM, x: Vectors, y: Vectors, operands: Operands, advances: bool
) -> None:
    """As `run_mvm`, unseen by `HostState.mvm_observer`."""
    if x.vector_count:
        shape = _ProductShape(mvm, x.layout, y.layout, x.vector_count, advances, (*operands,))
        crossbar.launch(_compute_mvm, shape, x.data, y.data, *operands.values())


def _compute_mvm(
    shape: _ProductShape, crossbar: Crossbar, x: Tensor, y: Tensor, *operand_values: Tensor
) -> None:
    arguments = dict(zip(shape.operand_names, operand_values, strict=True))
    operands = _add_key(shape.mvm, crossbar.get_operands().extend_buffers(arguments), x)
    inputs = Vectors(x, shape.input_layout, shape.vector_count)
    outputs = Vectors(y, shape.output_layout, shape.vector_count)
    shape.mvm.compute_product(inputs, outputs, operands, shape.advances)


def _add_key(mvm: AnalogMVM, operands: Operands, x: Tensor) -> Operands:
    return operands if "rng_offset" in operands else operands.extend(mvm.draw_key(x.device))


def run_forward_mvm(
    crossbar: Crossbar,
    x: Vectors,
    y: Vectors,
    operands: Operands,
    training: bool,
    advances: bool = False,
    mvm: AnalogMVM | None = None,
) -> None:
    """As `run_mvm`, by default with the forward readout, and with any time-stepped IR drop."""
    mvm = mvm or crossbar.plan.forward
    io = mvm.io
    if not training and isinstance(io, IOParametersIRDropT) and io.ir_drop and not io.is_exact:
        _run_with_ir_drop(crossbar, mvm, x, y, operands, advances)
    else:
        run_mvm(crossbar, mvm, x, y, operands, advances)


@host_step
def _run_with_ir_drop(
    crossbar: Crossbar, mvm: AnalogMVM, x: Vectors, y: Vectors, operands: Operands, advances: bool
) -> None:
    """A host step, also because the converter may be edited without a new plan."""
    io = mvm.io
    config = crossbar.rpu_config
    assert isinstance(io, IOParametersIRDropT)
    operands = _add_key(mvm, operands, x.data)
    gains = GainRecord(x.data.new_empty(2, *mvm.tiling.grid, x.vector_count))
    if io.apply_xdep_pcm_read_noise:  # a trial product finds each vector's gain
        run_mvm(crossbar, mvm, x, y, operands.extend(gains))
    all_operands = crossbar.get_operands().extend_buffers(operands).extend(gains)

    def compute_mean_codes(pass_index: int) -> Tensor:
        sums = crossbar.plan.straight_through.compute_code_sums(pass_index, x, y, all_operands)
        return sums / max(1, x.vector_count)

    currents = compute_ir_drop_operands(
        io,
        config.noise_model.g_converter,  # type: ignore[union-attr]
        all_operands[EFFECTIVE_WEIGHT].detach().float(),
        mvm.tiling,
        config.mapping.max_input_size,
        compute_mean_codes,
    )
    run_mvm(crossbar, mvm, x, y, operands.extend_buffers(currents), advances)
