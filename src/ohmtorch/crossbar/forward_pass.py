"""The forward pass of a crossbar, as a planning function. Layers and tiles share it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.operands import DigitalScales
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_effective_weights, draw_modifier_key
from ohmtorch.crossbar.matrices import get_compensation, get_output_scales
from ohmtorch.crossbar.mvm import GainRecord, OutputBias, OutputRecords
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.products import run_forward_mvm, run_mvm
from ohmtorch.errors import ShapeError
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.vectors import Geometry, Vectors
from ohmtorch.tracing.operands import Operands, RandomKey

#: Output records are saved if they are this small beside the inputs and outputs, or in bytes.
#: Otherwise the backward pass repeats the forward product, with the same noise.
_MAX_SAVED_SHARE = 0.4
_MAX_SAVED_BYTES = 2**18
_MIN_INPUT_RANGE = 1e-30


class GradientFlags(NamedTuple):
    """Which inputs of a pass need a gradient, in the order of the autograd function."""

    x: bool = False
    weight: bool = False
    bias: bool = False
    output_scales: bool = False
    input_range: bool = False
    clip_bounds: bool = False


class ForwardOptions(NamedTuple):
    """All that a forward pass and its backward pass depend on, beside tensors."""

    plan: Plan
    geometry: Geometry
    #: Zeros around an image. Each pass adds them, so that no padded copy is saved.
    margins: tuple[int, ...]
    #: The dtype of the computation, and that of the output.
    precision: torch.dtype
    dtype: torch.dtype
    training: bool
    #: Whether running state may advance. It may not while a checkpoint is recomputed.
    advances: bool = False
    #: Whether the product is exact and unclipped, whatever the config says.
    is_perfect: bool = False
    #: Whether the output scales, the drift compensation and the input ranges apply.
    has_digital_scales: bool = True
    needs_gradient: GradientFlags = GradientFlags()

    def to_vectors(self, x: Tensor) -> Vectors:
        """Return the layer's input as padded, contiguous vectors; if possible, in place."""
        x = _pad_input(x, self.precision, self.margins) if self.margins else x
        x = convert_tensor(x, self.precision)
        return Vectors(x, self.geometry.inputs, self.geometry.count_vectors(x))


class SavedContext(NamedTuple):
    """What the backward pass needs of a forward pass, beside the inputs and output records.

    It is flat, because the arguments of a launch list are.
    """

    rng_offset: int
    rng_key: Tensor | None
    modifier_offset: int | None
    modifier_key: Tensor | None
    output_scales: Tensor | None
    input_range: Tensor | None
    gains: Tensor | None

    def get_modifier_key(self) -> RandomKey | None:
        if self.modifier_offset is None:
            return None
        return RandomKey(self.modifier_offset, self.modifier_key)

    def get_scales(self) -> DigitalScales:
        return DigitalScales(self.output_scales, self.input_range)

    def get_operands(self) -> Operands:
        """Return the operands with which the forward product repeats, noise included."""
        key = RandomKey(self.rng_offset, self.rng_key)
        return Operands(None, key, self.get_scales(), GainRecord(self.gains))


class ForwardResult(NamedTuple):
    output: Tensor
    #: None if no input needs a gradient.
    context: SavedContext | None
    #: The fields of `OutputRecords`.
    clipped: Tensor | None
    attenuated: Tensor | None
    tile_outputs: Tensor | None


def compute_forward(
    options: ForwardOptions,
    crossbar: Crossbar,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rng_offset: int | None = None,
    rng_key: Tensor | None = None,
) -> ForwardResult:
    """Return the layer's output, and what its backward pass needs.

    Args:
        weight: As in `compute_effective_weights`.
        bias: A digital bias is added to the output.
        rng_offset: With `rng_key`, the key of the call. It and the next offset are used in place
            of keys from PyTorch's generator.
    """
    plan = options.plan
    inputs = options.to_vectors(x)
    call_key = None if rng_offset is None else RandomKey(rng_offset, rng_key)
    modifier_key = draw_modifier_key(crossbar, options.training, call_key)
    product_key = call_key.advance(1) if call_key else plan.forward.draw_key(x.device)
    scales = copy_digital_scales(options, crossbar)
    is_tracked = any(options.needs_gradient)
    gains = None
    if is_tracked and plan.straight_through.uses_dac:
        gains = inputs.data.new_empty(2, *plan.tiling.grid, inputs.vector_count)
    context = SavedContext(
        rng_offset=product_key.rng_offset,
        rng_key=product_key.rng_key,
        modifier_offset=modifier_key.rng_offset if modifier_key else None,
        modifier_key=modifier_key.rng_key if modifier_key else None,
        output_scales=scales.output_scales,
        input_range=scales.input_range,
        gains=gains,
    )

    matrices = compute_effective_weights(
        crossbar, weight, bias, options.training, modifier_key, options.is_perfect
    )
    operands = context.get_operands().extend_buffers(matrices)
    if bias is not None and not plan.has_bias_column:
        _check_bias(bias, plan.weight_layout.rows)
        operands = operands.extend(OutputBias(convert_tensor(bias, options.precision)))
    records = OutputRecords()
    if is_tracked and should_save_records(options, inputs):
        records = allocate_records(options, inputs)
    output = run_forward_product(options, crossbar, inputs, operands.extend(records))
    output = convert_tensor(output, options.dtype)
    return ForwardResult(output, context if is_tracked else None, *records)


def run_forward_product(
    options: ForwardOptions, crossbar: Crossbar, inputs: Vectors, operands: Operands
) -> Tensor:
    """Return the product in the shape of the layer's output."""
    output_shape = options.geometry.output_shape
    output = inputs.data.new_empty(*inputs.data.shape[: -len(output_shape)], *output_shape)
    outputs = Vectors(output, options.geometry.outputs, inputs.vector_count)
    if options.is_perfect:
        run_mvm(crossbar, options.plan.exact_forward, inputs, outputs, operands)
    else:
        run_forward_mvm(crossbar, inputs, outputs, operands, options.training, options.advances)
    return output


def select_precision(plan: Plan, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which inputs of `dtype` are computed: only exact products use float64."""
    is_exact = plan.forward.io.is_exact and plan.backward.io.is_exact
    return dtype if dtype == torch.float64 and is_exact else torch.float32


def copy_digital_scales(options: ForwardOptions, crossbar: Crossbar) -> DigitalScales:
    """Return the scales as they are now; an optimizer may change them before the update."""
    if not options.has_digital_scales:
        return DigitalScales()
    dtype = options.precision
    learned_scales, ranges, _ = crossbar.get_learned_parameters()
    has_output_scales = learned_scales is not None or get_compensation(crossbar) is not None
    has_ranges = ranges is not None and not options.is_perfect
    return DigitalScales(
        output_scales=_copy_output_scales(crossbar, dtype) if has_output_scales else None,
        input_range=_copy_input_ranges(crossbar, dtype) if has_ranges else None,
    )


@host_step
def _copy_output_scales(crossbar: Crossbar, dtype: torch.dtype) -> Tensor:
    scales = get_output_scales(crossbar, compensated=True)
    assert scales is not None
    is_parameter = scales is crossbar._parameters["out_scaling_alpha"]
    return convert_tensor(scales.clone() if is_parameter else scales, dtype)


@host_step
def _copy_input_ranges(crossbar: Crossbar, dtype: torch.dtype) -> Tensor:
    ranges = crossbar.get_learned_parameters()[1]
    return convert_tensor(ranges, dtype).clamp(min=_MIN_INPUT_RANGE)


def get_record_dtypes(options: ForwardOptions) -> dict[str, torch.dtype]:
    """Return the dtype of each field of `OutputRecords` that the backward pass needs."""
    plan = options.plan
    needs = options.needs_gradient
    dtypes = {}
    if (needs.x or needs.input_range or plan.uses_layer_weight) and plan.forward.may_clip:
        dtypes["clipped"] = torch.bool
    if plan.straight_through.uses_dac and plan.forward.io.out_asymmetry:
        dtypes["attenuated"] = torch.bool
    if needs.output_scales:
        dtypes["tile_outputs"] = options.precision
    return dtypes


def should_save_records(options: ForwardOptions, inputs: Vectors) -> bool:
    """Return whether the forward pass fills the output records, or else the backward pass."""
    tiling = options.plan.tiling
    output_count = inputs.vector_count * tiling.rows.size
    item_bytes = sum(dtype.itemsize for dtype in get_record_dtypes(options).values())
    record_bytes = item_bytes * output_count * tiling.columns.tile_count
    activation_bytes = inputs.data.nbytes + 4 * output_count
    is_small = record_bytes <= max(_MAX_SAVED_BYTES, _MAX_SAVED_SHARE * activation_bytes)
    return (
        is_small or options.plan.forward.has_running_average
    )  # a running average cannot be repeated


def allocate_records(options: ForwardOptions, inputs: Vectors) -> OutputRecords:
    tiling = options.plan.tiling
    shape = tiling.columns.tile_count, tiling.rows.size, inputs.vector_count
    dtypes = get_record_dtypes(options)
    return OutputRecords(
        **{name: inputs.data.new_empty(shape, dtype=dtype) for name, dtype in dtypes.items()}
    )


def convert_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` itself if it is contiguous and of `dtype`, and otherwise such a copy."""
    if tensor.dtype == dtype and tensor.is_contiguous():
        return tensor
    return _copy_tensor(tensor, dtype)


@host_step
def _copy_tensor(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous()


@host_step
def _pad_input(x: Tensor, dtype: torch.dtype, margins: tuple[int, ...]) -> Tensor:
    return torch.constant_pad_nd(x if x.dtype == dtype else x.to(dtype), margins)


def _check_bias(bias: Tensor, row_count: int) -> None:
    if bias.shape != (row_count,):
        raise ShapeError(f"expected a bias of shape {(row_count,)}, got {tuple(bias.shape)}")
