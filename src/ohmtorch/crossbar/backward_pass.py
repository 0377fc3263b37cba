"""The backward pass of a crossbar, as a planning function.

PyTorch differentiates nothing here. The input gradient is the hardware's own product with the
transposed matrix, and the converters of the forward pass count by their straight-through slopes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.circuit import ProductMatrices
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_effective_weights
from ohmtorch.crossbar.forward_pass import (
    ForwardOptions,
    SavedContext,
    allocate_records,
    convert_tensor,
    get_record_dtypes,
    run_forward_product,
    should_save_records,
)
from ohmtorch.crossbar.input_range import compute_range_gradient
from ohmtorch.crossbar.learned_bounds import extract_bounds_gradient
from ohmtorch.crossbar.matrices import get_compensation, get_working_matrix
from ohmtorch.crossbar.mvm import OutputRecords
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.products import run_mvm
from ohmtorch.crossbar.straight_through import RangeSums
from ohmtorch.launch.builder import host_step
from ohmtorch.layout.vectors import Vectors
from ohmtorch.precision import get_accumulator_dtype
from ohmtorch.tracing.operands import Operands, RandomKey


class BackwardOptions(NamedTuple):
    forward: ForwardOptions
    #: The fraction of the layer's batch that this pass covers.
    batch_share: float = 1.0


class Gradients(NamedTuple):
    """In the order of `GradientFlags`; None where no gradient is needed."""

    x: Tensor | None
    #: For a `DeviceStorage`, the samples of the in-memory update in place of a dense gradient.
    weight: Tensor | list[Samples] | None
    bias: Tensor | None
    output_scales: Tensor | None
    input_range: Tensor | None
    clip_bounds: Tensor | None


def compute_backward(
    backward_options: BackwardOptions,
    crossbar: Crossbar,
    x: Tensor,
    d: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rng_offset: int,
    clipped: Tensor | None,
    attenuated: Tensor | None,
    tile_outputs: Tensor | None,
    *saved_context: Any,
) -> Gradients:
    """Return the gradients of one forward pass.

    Args:
        x: The input of the forward pass.
        d: The gradient of its output.
        weight: With `bias`, as in `compute_effective_weights`.
        rng_offset: Replaces that of the forward pass, for the noise of the transposed product.
        clipped: With `attenuated` and `tile_outputs`, from its `ForwardResult`.
        saved_context: The fields of its `SavedContext`.
    """
    options = backward_options.forward
    plan = options.plan
    needs = options.needs_gradient
    context = SavedContext(*saved_context)
    inputs = options.to_vectors(x)
    errors = Vectors(
        convert_tensor(d, options.precision), options.geometry.outputs, inputs.vector_count
    )
    records = OutputRecords(clipped, attenuated, tile_outputs)
    repeats_forward = bool(get_record_dtypes(options)) and not should_save_records(options, inputs)
    needs_product = needs.x or needs.input_range
    matrices: ProductMatrices = {}
    if repeats_forward:
        matrices = _recompute_weights(options, crossbar, weight, bias, context)
        records = allocate_records(options, inputs)
        operands = context.get_operands().extend_buffers(matrices).extend(records)
        run_forward_product(options._replace(advances=False), crossbar, inputs, operands)

    scales_gradient = None
    if records.tile_outputs is not None:
        scales_gradient = _compute_scales_gradient(
            crossbar, plan, records.tile_outputs, errors, repeats_forward
        )
        records = records._replace(tile_outputs=None)
    operands = context.get_operands().extend(records)

    weight_gradient: Tensor | list[Samples] | None = None
    bias_gradient = bounds_gradient = None
    if needs.bias:
        column_scales = context.output_scales if plan.has_bias_column else None
        bias_gradient = _sum_errors(
            errors.data, plan.tiling.rows.size, errors.layout.period, column_scales
        )
    needs_dense = needs.weight or needs.clip_bounds or (needs.bias and plan.has_bias_column)
    if plan.uses_layer_weight and needs_dense:
        assert weight is not None
        dense = plan.straight_through.compute_weight_gradient(inputs, errors, operands)
        weight_gradient, column_gradient, bounds_gradient = _split_dense_gradient(
            crossbar, options, dense, weight, bias, context.get_modifier_key()
        )
        bias_gradient = column_gradient if plan.has_bias_column else bias_gradient

    x_gradient = range_gradient = None
    if needs_product:
        if not repeats_forward:
            matrices = _recompute_weights(options, crossbar, weight, bias, context)
        if plan.forward.io.is_exact:  # the forward pass has drawn no key, so this product draws one
            operands = Operands(None, context.get_scales(), records)
        else:
            operands = operands.extend(RandomKey(rng_offset, context.rng_key))
        x_gradient, range_gradient = _run_transposed_product(
            backward_options, crossbar, inputs, errors, operands.extend_buffers(matrices)
        )

    if needs.weight and not plan.uses_layer_weight:
        scales = dict(Operands(None, context.get_scales()))
        samples = Samples(
            _copy_if_shared(inputs, x), _copy_if_shared(errors, d), options.geometry, scales
        )
        weight_gradient = [samples]
    return Gradients(
        x_gradient, weight_gradient, bias_gradient, scales_gradient, range_gradient, bounds_gradient
    )


def _recompute_weights(
    options: ForwardOptions,
    crossbar: Crossbar,
    weight: Tensor | None,
    bias: Tensor | None,
    context: SavedContext,
) -> ProductMatrices:
    """The same key gives the same weight noise, so no modified matrix has to be saved."""
    return compute_effective_weights(
        crossbar, weight, bias, options.training, context.get_modifier_key(), options.is_perfect
    )


def _copy_if_shared(vectors: Vectors, tensor: Tensor) -> Vectors:
    """The caller may overwrite its `tensor` before the update."""
    return vectors._replace(data=_clone_tensor(tensor)) if vectors.data is tensor else vectors


_clone_tensor = host_step(Tensor.clone)


@host_step
def _sum_errors(d: Tensor, row_count: int, period: int, output_scales: Tensor | None) -> Tensor:
    """Return the gradient of a bias; that of an analog bias passes through `output_scales`."""
    if period > 1:  # one sum over images and positions would keep few threads busy
        d = d.view(-1, row_count, period).sum(2)
    elif d.dim() != 2:
        d = d.view(-1, row_count)
    gradient = d.sum(0)
    return gradient if output_scales is None else gradient.mul_(output_scales[0])


@host_step
def _compute_scales_gradient(
    crossbar: Crossbar, plan: Plan, tile_outputs: Tensor, errors: Vectors, may_overwrite: bool
) -> Tensor:
    rows = plan.tiling.rows
    errors_by_row = errors.data.view(-1, rows.size, errors.layout.period).transpose(0, 1)
    outputs = tile_outputs.view(len(tile_outputs), *errors_by_row.shape)
    products = outputs.mul_(errors_by_row) if may_overwrite else outputs * errors_by_row
    gradient = products.sum((2, 3))
    compensation = get_compensation(crossbar)
    if compensation is not None:
        gradient *= compensation
    return gradient if plan.config.mapping.out_scaling_columnwise else rows.sum(gradient, 1)


@host_step
def _split_dense_gradient(
    crossbar: Crossbar,
    options: ForwardOptions,
    dense: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    modifier_key: RandomKey | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the gradients of the weight, of an analog bias and of the clip bounds."""
    plan = options.plan
    bounds_gradient = None
    if crossbar._parameters["clip_bounds"] is not None:
        matrix = get_working_matrix(crossbar, weight, bias)
        bounds_gradient = extract_bounds_gradient(
            crossbar, matrix, dense, options.training, modifier_key
        )
    column_gradient = dense[:, -1].clone() if plan.has_bias_column else None
    return plan.weight_layout.to_weight_shape(weight, dense), column_gradient, bounds_gradient


def _run_transposed_product(
    backward_options: BackwardOptions,
    crossbar: Crossbar,
    inputs: Vectors,
    errors: Vectors,
    operands: Operands,
) -> tuple[Tensor, Tensor | None]:
    """Return the gradients of the input and of the input ranges."""
    options = backward_options.forward
    plan = options.plan
    learns_range = options.needs_gradient.input_range
    has_clipped_inputs = plan.uses_layer_weight and "input_range" in operands
    reads_inputs = learns_range or plan.straight_through.needs_inputs or has_clipped_inputs
    if reads_inputs:
        operands = operands.extend(inputs.get_lookup(plan.tiling))
    if learns_range:
        sums, outward, outside = _allocate_range_sums(plan, inputs.data)
        operands = operands.extend(RangeSums(outward, outside))
    # A padded input is this pass's own copy. Unless it is needed again, it takes the gradient.
    reuses_input = plan.uses_layer_weight and options.margins and not reads_inputs
    gradient = inputs.data if reuses_input else inputs.data.new_empty(inputs.data.shape)
    outputs = inputs._replace(data=gradient)
    run_mvm(crossbar, plan.backward, errors, outputs, operands, options.advances)
    if options.margins:
        gradient = _crop_margins(gradient, options.margins)
    if not learns_range:
        return gradient, None
    range_gradient = compute_range_gradient(
        plan.config.pre_post.input_range,
        operands["input_range"],
        sums,
        inputs.vector_count,
        operands.get("clipped"),
        plan.tiling,
        backward_options.batch_share,
    )
    return gradient, range_gradient


@host_step
def _allocate_range_sums(plan: Plan, x: Tensor) -> tuple[Tensor, ...]:
    """Return zeros for both fields of `RangeSums`, stacked and one by one."""
    shape = 2, plan.tiling.rows.tile_count, plan.tiling.columns.size
    sums = x.new_zeros(shape, dtype=get_accumulator_dtype(x.device))
    return sums, *sums


@host_step
def _crop_margins(images: Tensor, margins: tuple[int, ...]) -> Tensor:
    return torch.constant_pad_nd(images, [-margin for margin in margins])
