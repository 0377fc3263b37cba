"""Calibrates the range of each tile's ADCs from data."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ohmtorch.algorithms.arrays import StateTensor
from ohmtorch.algorithms.operands import DigitalScales
from ohmtorch.analysis.calibration import compute_quantile, warn_of_uncalibrated_layers
from ohmtorch.analysis.modes import use_eval_mode
from ohmtorch.analysis.watching import observe_inputs, run_batch
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_effective_weights
from ohmtorch.crossbar.mvm import ADCPeaks, AnalogMVM
from ohmtorch.crossbar.products import run_forward_mvm
from ohmtorch.errors import ArgumentError, ModuleError, validate_range
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.layout.vectors import Vectors, get_matrix_geometry
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.readout.parameters import disable_management
from ohmtorch.tracing.operands import Operands


class _ReservoirSampler:
    """Keeps a uniform random sample of a layer's nonzero input vectors.

    Each vector gets a random priority, and those with the highest priorities stay.
    """

    def __init__(self, layer_name: str, tiling: Tiling, max_samples: int) -> None:
        self.layer_name = layer_name
        self.tiling = tiling
        self.max_samples = max_samples
        self.vectors: Tensor | None = None
        self._priorities = torch.empty(0, device="cpu")

    def __call__(self, x: Vectors) -> bool:
        columns = slice(0, self.tiling.columns.size)
        for start, stop in x.split_into_chunks(self.tiling):
            groups = [
                x.to_matrix(columns, group, start, stop) for group in range(self.tiling.groups)
            ]
            vectors = torch.cat(groups, 1).float()
            if not vectors.isfinite().all():
                raise ArgumentError(
                    f"cannot calibrate the ADCs of layer {self.layer_name!r}: "
                    "its input is not finite"
                )
            self._add_vectors(vectors[vectors.any(1)])
        return True

    def _add_vectors(self, vectors: Tensor) -> None:
        priorities = torch.cat([self._priorities, torch.rand(len(vectors), device="cpu")])
        self._priorities, indices = priorities.topk(min(self.max_samples, len(priorities)))
        candidates = vectors if self.vectors is None else torch.cat([self.vectors, vectors])
        self.vectors = candidates[indices]


def calibrate_adc_ranges(
    model: nn.Module,
    dataloader: Iterable[object],
    quantile: float = 0.9999,
    max_samples: int = 1000,
    powers_of_two: bool = True,
) -> None:
    """Set the range of each tile's ADCs to a quantile of the magnitudes that reach them.

    Each layer is measured on the inputs of the exact model, with its tiles in their present state,
    programmed or not. The output noise stays as it is. A layer that receives no nonzero input is
    left unchanged, with an `OhmtorchWarning`. An error leaves the model as it was.

    Args:
        model: A model with analog layers, which is changed in place.
        dataloader: Yields an input tensor, (input, target), (args, kwargs), or keyword arguments.
        quantile: The fraction of the ADC inputs that lie within the range, from 0 to 1.
        max_samples: The number of input vectors that are sampled for each layer.
        powers_of_two: Whether to widen the ranges of a tile's weight slices until their ratios are
            powers of two, so that bit shifts can combine the slices.

    Raises:
        ArgumentError: If an argument is out of range, an input or a weight is not finite, or no
            layer receives a nonzero input.
        ModuleError: If no analog layer has a forward pass with an `out_bound`.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> ohmtorch.calibrate_adc_ranges(layer, [torch.randn(16, 4)])
        >>> "analog_module.forward_adc_range" in layer.state_dict()
        True
    """
    quantile = validate_range("quantile", quantile, 1)
    if max_samples < 1:
        raise ArgumentError(f"max_samples should be at least 1, got {max_samples}")
    layers = dict(AnalogLayerBase.named_analog_layers(model))
    samplers = {}
    for name, layer in layers.items():
        plan = layer.get_synced_crossbar().plan
        if plan.forward.may_clip:
            samplers[name] = _ReservoirSampler(name, plan.tiling, max_samples)
    if not samplers:
        raise ModuleError("the model has no analog layer whose forward read has an out_bound")

    with use_eval_mode(model), torch.no_grad():
        with observe_inputs({layers[name]: sampler for name, sampler in samplers.items()}):
            for batch in dataloader:
                run_batch(model, batch)
        layer_ranges = {
            name: _measure_ranges(name, layers[name], sampler.vectors, quantile)
            for name, sampler in samplers.items()
            if sampler.vectors is not None and len(sampler.vectors)
        }
    if not layer_ranges:
        raise ArgumentError("dataloader gave no analog layer an input that is not zero")
    for name, ranges in layer_ranges.items():
        _store_ranges(layers[name].analog_module, ranges, powers_of_two)
    warn_of_uncalibrated_layers(sorted(samplers.keys() - layer_ranges.keys()))


def _measure_ranges(layer_name: str, layer: AnalogLayer, x: Tensor, quantile: float) -> Tensor:
    """Return the quantile of the ADC input magnitudes, as (slices, row tiles, column tiles)."""
    magnitudes = _measure_adc_inputs(layer, x)
    if not magnitudes.isfinite().all():
        raise ArgumentError(
            f"cannot calibrate the ADCs of layer {layer_name!r}: its weights are not finite"
        )
    tiling = layer.analog_module.plan.tiling
    ranges = x.new_empty(len(magnitudes), *tiling.grid)
    for (row_tile, column_tile), (rows, _) in tiling.list_blocks():
        for slice_index, values in enumerate(magnitudes[:, column_tile, rows]):
            ranges[slice_index, row_tile, column_tile] = compute_quantile(values, quantile)
    return ranges


def _measure_adc_inputs(layer: AnalogLayer, x: Tensor) -> Tensor:
    """Return (slices, column tiles, rows, vectors) magnitudes, without bound management."""
    with layer.lock_parameters():
        crossbar = layer.get_synced_crossbar()
        plan = crossbar.plan
        tiling = plan.tiling
        slices = plan.forward.slices
        slice_count = len(slices.slice_significances)
        magnitudes = x.new_empty(slice_count, tiling.columns.tile_count, tiling.rows.size, len(x))
        matrices = compute_effective_weights(
            crossbar, layer.weight, layer.crossbar_bias, training=False
        )
        input_ranges = crossbar.input_range
        scales = DigitalScales(
            input_range=None if input_ranges is None else input_ranges.float().contiguous()
        )
        geometry = get_matrix_geometry(tiling.columns.size, tiling.rows.size, tiling.groups)
        io = disable_management(plan.forward.io, noise=False)
        run_forward_mvm(
            crossbar,
            Vectors(x, geometry.inputs, len(x)),
            Vectors(x.new_empty(len(x), tiling.rows.size), geometry.outputs, len(x)),
            Operands(matrices, scales, ADCPeaks(magnitudes)),
            training=False,
            mvm=AnalogMVM(io, tiling, plan.straight_through, transposed=False, slices=slices),
        )
    return magnitudes


def _store_ranges(crossbar: Crossbar, ranges: Tensor, powers_of_two: bool) -> None:
    """Store each slice's ranges as fractions of `out_bound`. A range of 0 becomes `out_bound`."""
    mvm = crossbar.plan.forward
    if powers_of_two:
        max_ranges = ranges.amax(0)
        ranges = max_ranges * (ranges / max_ranges).log2().ceil().exp2()
    fractions = (ranges / mvm.io.out_bound).where(ranges > 0, 1.0)
    for prefix, slice_fractions in zip(mvm.prefixes, fractions, strict=True):
        buffer = StateTensor(Granularity.TILE, slice_fractions.clone())
        crossbar.add_buffers({prefix + "adc_range": buffer})
