"""Calibrates each tile's input range from data."""

import contextlib
import copy
import enum
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ohmtorch.analysis.modes import use_eval_mode
from ohmtorch.analysis.watching import run_batch
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.weight_sync import sync_from_parameters
from ohmtorch.errors import ArgumentError, ConfigError, ModuleError, OhmtorchWarning, validate_range
from ohmtorch.layout.vectors import Vectors
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.readout.parameters import NoiseManagementType

#: A convolution's group and a column tile. All tiles with the same pair receive the same inputs.
type _InputBlock = tuple[int, int]


class InputRangeCalibrationType(enum.Enum):
    """The statistic that `calibrate_input_ranges` takes as a tile's input range.

    Quantiles are those of the signed inputs.

    Attributes:
        NONE: No calibration.
        MOVING_STD: The running mean over batches of `init_std_alpha` standard deviations. The
            layers compute with their configured non-idealities meanwhile.
        MOVING_QUANTILE: The running mean of each batch's quantile. The layers compute with their
            configured non-idealities meanwhile.
        CACHE_QUANTILE: The quantile of a random sample of input vectors. The layers compute
            exactly meanwhile.
        MAX: The largest absolute input. The layers compute exactly meanwhile.

    Example:
        >>> ohmtorch.InputRangeCalibrationType("CacheQuantile").name
        'CACHE_QUANTILE'
    """

    NONE = "None"
    MOVING_STD = "MovingStd"
    MOVING_QUANTILE = "MovingQuantile"
    CACHE_QUANTILE = "CacheQuantile"
    MAX = "Max"


#: The types under which layers compute exactly, and whose ranges are set after the last batch.
_EXACT_TYPES = InputRangeCalibrationType.MAX, InputRangeCalibrationType.CACHE_QUANTILE


@dataclass
class _RangeObserver:
    """Observes one layer's inputs, and writes input ranges to a trial copy of its crossbar."""

    layer_name: str
    crossbar: Crossbar
    calibration_type: InputRangeCalibrationType
    quantile: float
    max_samples: int
    #: The sampled vectors under `CACHE_QUANTILE`, and otherwise the largest absolute input.
    statistics: dict[_InputBlock, Tensor] = field(default_factory=dict)

    def __call__(self, x: Vectors) -> bool:
        tiling = self.crossbar.plan.tiling
        for group in range(tiling.groups):
            for column_tile in range(tiling.columns.tile_count):
                vectors = self._collect_nonzero_vectors(x, group, column_tile)
                if len(vectors):
                    self._add_vectors((group, column_tile), vectors.float())
        return self.calibration_type in _EXACT_TYPES

    def _collect_nonzero_vectors(self, x: Vectors, group: int, column_tile: int) -> Tensor:
        tiling = self.crossbar.plan.tiling
        columns = tiling.columns.get_slice(column_tile)
        chunks = (
            x.to_matrix(columns, group, start, stop) for start, stop in x.split_into_chunks(tiling)
        )
        nonzero_chunks = [chunk[chunk.any(1)] for chunk in chunks]
        vectors = torch.cat(nonzero_chunks) if nonzero_chunks else x.data.new_empty(0)
        if not vectors.isfinite().all():
            raise ArgumentError(
                f"cannot calibrate input_range of layer {self.layer_name!r}: "
                "its input is not finite"
            )
        return vectors

    def _add_vectors(self, block: _InputBlock, vectors: Tensor) -> None:
        previous = self.statistics.get(block, vectors[:0])
        if self.calibration_type is InputRangeCalibrationType.CACHE_QUANTILE:
            candidates = torch.cat([previous, vectors])
            order = torch.randperm(len(candidates), device=candidates.device)
            self.statistics[block] = candidates[order[: self.max_samples]]
            return
        self.statistics[block] = torch.cat([previous.flatten(), vectors.abs().max()[None]]).max()
        if self.calibration_type is not InputRangeCalibrationType.MAX:
            self._update_running_mean(block, vectors)

    def _update_running_mean(self, block: _InputBlock, vectors: Tensor) -> None:
        ranges = self._view_tile_values("input_range", block)
        batch_counts = self._view_tile_values("input_range_update_idx", block)
        if self.calibration_type is InputRangeCalibrationType.MOVING_STD:
            std_alpha = self.crossbar.rpu_config.pre_post.input_range.init_std_alpha
            batch_range = std_alpha * vectors.std()
            is_updated = batch_counts < self.max_samples
        else:
            if self.quantile == 1:
                batch_range = vectors.abs().max()
            else:
                batch_range = compute_quantile(vectors, self.quantile)
            is_updated = batch_counts >= 0
        is_updated &= batch_range > 0
        means = (batch_counts * ranges + batch_range) / (batch_counts + 1)
        ranges.copy_(means.where(is_updated, ranges))
        batch_counts += is_updated

    def _view_tile_values(self, name: str, block: _InputBlock) -> Tensor:
        """Return a view of the crossbar's per-tile tensor `name`, for the tiles of `block`."""
        group, column_tile = block
        by_group = getattr(self.crossbar, name).data.unflatten(
            0, (self.crossbar.plan.tiling.groups, -1)
        )
        return by_group[group, :, column_tile]

    def finalize_ranges(self) -> None:
        """Set the ranges of `_EXACT_TYPES`. The largest magnitude replaces a quantile ≤ 0."""
        if self.calibration_type not in _EXACT_TYPES:
            return
        for block, values in self.statistics.items():
            if self.calibration_type is InputRangeCalibrationType.MAX:
                input_range = values
            else:
                input_range = compute_quantile(values, self.quantile)
            if not input_range > 0:
                input_range = values.abs().max()
            self._view_tile_values("input_range", block).copy_(input_range)


def compute_quantile(values: Tensor, quantile: float) -> Tensor:
    """Return a quantile with linear interpolation. `torch.quantile` rejects large inputs."""
    rank_from_top = (1 - quantile) * (values.numel() - 1)
    largest = values.flatten().topk(min(values.numel(), int(rank_from_top) + 2)).values
    return largest[int(rank_from_top)].lerp(largest[-1], rank_from_top % 1)


def calibrate_input_ranges(
    model: nn.Module,
    calibration_type: InputRangeCalibrationType,
    dataloader: Iterable[object],
    quantile: float = 0.99995,
    max_samples: int = 1000,
    std_alpha: float | None = None,
    force_all_layers: bool = True,
    verbose: bool = False,
) -> None:
    """Run batches in evaluation mode, and set each tile's input range from its inputs.

    Layers without an input range get one that is not learned, and noise management is turned off.
    Input vectors that are all zero are ignored. A layer that receives no other input is left
    unchanged, with an `OhmtorchWarning`. An error leaves the model as it was.

    Args:
        model: A model with analog layers, which is changed in place.
        calibration_type: The statistic that becomes the range.
        dataloader: Yields an input tensor, (input, target), (args, kwargs), or keyword arguments.
        quantile: The quantile of `CACHE_QUANTILE` and `MOVING_QUANTILE`, from 0 to 1.
        max_samples: The number of vectors that `CACHE_QUANTILE` keeps, and the number of batches
            that `MOVING_STD` averages.
        std_alpha: Replaces the configs' `init_std_alpha`, unless it is None.
        force_all_layers: If False, layers without an input range are skipped.
        verbose: Whether to show a progress bar.

    Raises:
        ArgumentError: If an argument is out of range, an input is not finite, or no layer receives
            a nonzero input.
        ConfigError: If `force_all_layers` is False, and a layer with an input range has noise
            management.
        ModuleError: If the model has no layer to calibrate.

    Example:
        >>> layer = ohmtorch.AnalogLinear(2, 3, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> batches = [torch.tensor([[1.0, -4.0]])]
        >>> ohmtorch.calibrate_input_ranges(layer, ohmtorch.InputRangeCalibrationType.MAX, batches)
        >>> next(layer.analog_tiles()).input_range.item()
        4.0
    """
    if not isinstance(calibration_type, InputRangeCalibrationType):
        raise ArgumentError(f"expected an InputRangeCalibrationType, got {calibration_type!r}")
    if max_samples < 1:
        raise ArgumentError(f"max_samples should be at least 1, got {max_samples}")
    quantile = validate_range("quantile", quantile, 1)
    if calibration_type is InputRangeCalibrationType.NONE:
        return
    layers = _select_layers(model, force_all_layers)
    observers = {}
    with use_eval_mode(model), torch.no_grad(), contextlib.ExitStack() as restore_stack:
        for name, layer in layers.items():
            restore_stack.callback(setattr, layer, "analog_module", layer.get_synced_crossbar())
            trial = _make_trial_crossbar(layer, std_alpha)
            observers[name] = _RangeObserver(name, trial, calibration_type, quantile, max_samples)
            trial.host_state.input_observer = observers[name]
            layer.analog_module = trial
        for batch in tqdm(dataloader, "calibrating", disable=not verbose):
            run_batch(model, batch)

    unused_names = [name for name, observer in observers.items() if not observer.statistics]
    if len(unused_names) == len(observers):
        raise ArgumentError("dataloader gave no analog layer an input that is not zero")
    for name, observer in observers.items():
        if observer.statistics:
            observer.finalize_ranges()
            _store_ranges(layers[name], observer, std_alpha)
    warn_of_uncalibrated_layers(unused_names)


def warn_of_uncalibrated_layers(layer_names: Iterable[str]) -> None:
    """Warn the caller of a calibration function about these layers, if there are any."""
    names = ", ".join(name or "the model" for name in layer_names)
    if names:
        message = f"these layers received no input, and are not calibrated: {names}"
        warnings.warn(message, OhmtorchWarning, stacklevel=3)


def _select_layers(model: nn.Module, force_all_layers: bool) -> dict[str, AnalogLayer]:
    layers = {}
    for name, layer in AnalogLayerBase.named_analog_layers(model):
        config = layer.rpu_config
        if not force_all_layers:
            if not config.pre_post.input_range.enable:
                continue
            if config.forward.noise_management is not NoiseManagementType.NONE:
                raise ConfigError(f"{name}: an input range needs noise_management NONE")
        layers[name] = layer
    if not layers:
        raise ModuleError("the model has no analog layer whose input range could be calibrated")
    return layers


def _enable_static_range(config: RPUConfig, std_alpha: float | None) -> None:
    """Give `config` an input range that is not initialized from data, and no noise management."""
    settings = config.pre_post.input_range
    settings.learn_input_range &= settings.enable
    settings.enable = True
    settings.init_from_data = 0
    if std_alpha is not None:
        settings.init_std_alpha = std_alpha
    config.forward.noise_management = NoiseManagementType.NONE


def _make_trial_crossbar(layer: AnalogLayer, std_alpha: float | None) -> Crossbar:
    """Return a copy of the crossbar with a static input range. It shares the per-cell buffers."""
    crossbar = layer.analog_module
    shared_buffers = {
        id(buffer): buffer
        for name, buffer in crossbar.named_buffers()
        if buffer.shape[:2] == crossbar.plan.tiling.shape and name != "input_range_update_idx"
    }
    trial = copy.deepcopy(crossbar, memo=shared_buffers)
    if trial.rpu_config.pre_post.input_range.calibration_info and trial.input_range is not None:
        trial.input_range_update_idx.zero_()  # a new calibration replaces the previous one
    _enable_static_range(trial.rpu_config, std_alpha)
    sync_from_parameters(trial, layer.weight, layer.bias)
    return trial


def _store_ranges(layer: AnalogLayer, observer: _RangeObserver, std_alpha: float | None) -> None:
    """Copy the ranges of the observer's trial crossbar to the layer, and edit its config."""
    trial = observer.crossbar
    ranges = trial.get_parameter("input_range").detach()
    settings = layer.rpu_config.pre_post.input_range
    startup_batch_count = settings.init_from_data if settings.enable else 0
    _enable_static_range(layer.rpu_config, std_alpha)
    settings.init_value = float(ranges.max())
    settings.calibration_info = observer.calibration_type.value
    crossbar = layer.get_synced_crossbar()
    crossbar.get_parameter("input_range").data.copy_(ranges)
    crossbar.input_range_update_idx.copy_(trial.input_range_update_idx)
    # A model that loads this state under the original config must not start its ranges again.
    crossbar.input_range_update_idx.clamp_(min=startup_batch_count)
