"""The three analog operations of a tile, outside autograd: forward, backward and update."""

import contextlib

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_effective_weights, draw_modifier_key
from ohmtorch.crossbar.forward_pass import (
    ForwardOptions,
    compute_forward,
    copy_digital_scales,
    select_precision,
)
from ohmtorch.crossbar.products import run_mvm
from ohmtorch.crossbar.updates import apply_samples
from ohmtorch.crossbar.weight_sync import get_weight_mirror
from ohmtorch.errors import ShapeError
from ohmtorch.layout.vectors import Vectors, get_matrix_geometry
from ohmtorch.tiles.access import TilePosition, check_input, open_tile
from ohmtorch.tracing.operands import Operands


def convert_vectors(tile: TilePosition, vectors: Tensor, size: int) -> Tensor:
    """Return `vectors` as a detached, contiguous matrix (vectors, size) in working precision."""
    layer = tile.layer
    check_input(vectors, layer.weight)
    if vectors.shape[-1:] != (size,):
        raise ShapeError(f"expected vectors of shape (..., {size}), got {tuple(vectors.shape)}")
    if vectors.dtype != torch.float32:
        vectors = vectors.to(select_precision(layer.analog_module.plan, vectors.dtype))
    if vectors.requires_grad:
        vectors = vectors.detach()
    if vectors.dim() != 2:
        vectors = vectors.reshape(-1, size)
    return vectors.contiguous()


def convert_inputs(tile: TilePosition, crossbar: Crossbar, x: Tensor) -> Tensor:
    """As `convert_vectors`, with a last column of ones for an analog bias."""
    x = convert_vectors(tile, x, tile.in_size)
    return torch.nn.functional.pad(x, (0, 1), value=1) if crossbar.plan.has_bias_column else x


def multiply_vectors(
    tile: TilePosition,
    crossbar: Crossbar,
    vectors: Tensor,
    transposed: bool = False,
    training: bool = False,
    has_digital_scales: bool = True,
) -> Tensor:
    """Return the analog product with each row of `vectors`, without a digital bias."""
    plan = crossbar.plan
    options = ForwardOptions(
        plan=plan,
        geometry=get_matrix_geometry(plan.tiling.columns.size, plan.tiling.rows.size),
        margins=(),
        precision=vectors.dtype,
        dtype=vectors.dtype,
        training=training,
        has_digital_scales=has_digital_scales,
    )
    weight = None
    bias = None
    if EFFECTIVE_WEIGHT not in crossbar._buffers:
        weight = tile.layer.weight
        bias = tile.layer.bias if plan.has_bias_column else None
    if transposed:
        return crossbar.launch(_multiply_transposed, options, vectors, weight, bias)
    return crossbar.launch(compute_forward, options, vectors, weight, bias).output


def _multiply_transposed(
    options: ForwardOptions,
    crossbar: Crossbar,
    d: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """Unlike a layer's backward pass, this has no forward pass whose clipping could count."""
    geometry = options.geometry
    result = d.new_empty(len(d), options.plan.tiling.columns.size)
    modifier_key = draw_modifier_key(crossbar, options.training)
    matrices = compute_effective_weights(crossbar, weight, bias, options.training, modifier_key)
    operands = Operands(matrices, copy_digital_scales(options, crossbar))
    output_gradients = Vectors(d, geometry.outputs, len(d))
    input_gradients = Vectors(result, geometry.inputs, len(d))
    run_mvm(crossbar, options.plan.backward, output_gradients, input_gradients, operands)
    return result


@torch.no_grad()
def run_forward(tile: TilePosition, x: Tensor) -> Tensor:
    layer = tile.layer
    with _open_for_product(tile) as crossbar:
        inputs = convert_inputs(tile, crossbar, x)
        outputs = multiply_vectors(tile, crossbar, inputs, training=layer.training)
    if tile.digital_bias_parameter is not None and layer.crossbar_bias is not None:
        outputs = outputs + layer.bias
    return _restore_batch_shape(outputs, x)


@torch.no_grad()
def run_backward(tile: TilePosition, d: Tensor) -> Tensor:
    with _open_for_product(tile) as crossbar:
        gradients = convert_vectors(tile, d, tile.out_size)
        result = multiply_vectors(
            tile, crossbar, gradients, transposed=True, training=tile.layer.training
        )
    return _restore_batch_shape(result[:, : tile.in_size], d)


def _open_for_product(tile: TilePosition) -> contextlib.AbstractContextManager[Crossbar]:
    """A product on the whole crossbar reads the layer's weight without materializing it."""
    if tile.tile_index is None:
        return contextlib.nullcontext(tile.layer.get_synced_crossbar())
    return open_tile(tile)


def _restore_batch_shape(result: Tensor, vectors: Tensor) -> Tensor:
    return result.reshape(*vectors.shape[:-1], result.shape[1]).to(vectors.dtype)


@torch.no_grad()
def run_update(tile: TilePosition, x: Tensor, d: Tensor) -> None:
    layer = tile.layer
    covers_crossbar = tile.tile_index is None
    if covers_crossbar:
        crossbar = layer.get_synced_crossbar()
        mirror = get_weight_mirror(crossbar, layer.weight)
        if mirror is not None:  # the pulses write the layer's weight too
            _apply_update(tile, crossbar, x, d, mirror)
            torch.autograd.graph.increment_version(layer.weight)
            return
    with open_tile(tile, writes=True, is_synced=covers_crossbar) as crossbar:
        _apply_update(tile, crossbar, x, d, mirror=None)


def _apply_update(
    tile: TilePosition, crossbar: Crossbar, x: Tensor, d: Tensor, mirror: Tensor | None
) -> None:
    x = convert_inputs(tile, crossbar, x)
    d = convert_vectors(tile, d, tile.out_size)
    if d.dtype != x.dtype:
        d = d.to(x.dtype)
    _, input_ranges, _ = crossbar.get_learned_parameters()
    scales = {} if input_ranges is None else {"input_range": input_ranges.detach().float().clone()}
    samples = Samples.from_matrices(x, d, scales)
    apply_samples(crossbar, [samples], crossbar.host_state.learning_rate, mirror)
