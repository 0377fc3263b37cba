"""Measures how much each analog layer changes a metric while all other layers are exact."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from ohmtorch.analysis.metrics import Metric, compute_statistics, evaluate_metric
from ohmtorch.analysis.table import Table, TableRow, escape_mathtext
from ohmtorch.analysis.trials import build_trial, check_trial
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.distributed.jobs import run_jobs
from ohmtorch.errors import ArgumentError, ModuleError, validate_range
from ohmtorch.nn.copying import copy_model
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.nn.model import AnalogLayerBase, unwrap_model
from ohmtorch.nn.selection import find_named_modules
from ohmtorch.programming.device_drift import check_drift, has_device_drift

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class SensitivityTable(Table):
    """The result of `sensitivity`: one row for each layer and metric."""

    def _get_figure_height(self, panel_count: int) -> float:
        return 1.2 + 0.22 * len(self) / panel_count

    def _draw_panel(self, axes: "Axes", metric_table: Table, metric_label: str) -> None:
        layer_count = len(metric_table)
        axes.barh(
            range(layer_count),
            metric_table["change"],
            xerr=metric_table["std"],
            tick_label=[escape_mathtext(name) for name in metric_table["layer"]],
        )
        # The y axis is inverted, so that the first row is at the top.
        axes.set(xlabel=f"change in {metric_label}", ylim=(layer_count - 0.4, -0.6))


def sensitivity(
    model: nn.Module,
    metric: Metric,
    time: float = 3600.0,
    *,
    config: RPUConfig | None = None,
    groups: Iterable[str] | None = None,
    chips: int = 3,
    progress: bool = True,
    shard: bool = True,
) -> SensitivityTable:
    """Rank the analog layers by how much each one changes a metric.

    One layer at a time is simulated, while all other layers compute exact products. If its config
    has a noise model or device drift, that layer is first programmed and drifted to `time`. The
    metric is evaluated on a copy of `model`, in evaluation mode and without gradients.

    Args:
        model: A digital or analog model.
        metric: A function that takes the model and returns a number or a dict of numbers.
        time: The time after programming, in seconds.
        config: The config with which a digital model is converted, or which replaces the configs
            of an analog model. If None, the model must be analog, and it keeps its devices.
        groups: Module names or glob patterns, such as `["*.attn", "*.mlp"]`. The analog layers in
            the modules that one item matches are simulated together, and get one row. If None,
            each layer has its own row.
        chips: The number of evaluations of each layer, with independent random draws.
        progress: Whether to show a progress bar.
        shard: Whether to divide the evaluations among the ranks of `torch.distributed`, if it is
            initialised. All ranks must then call this function.

    Returns:
        A table with the columns "layer", "change", "metric", "mean", "std", "min", "max" and
        "chips". "change" is the mean minus the metric of the exact model. The rows of each metric
        are sorted by decreasing absolute change, with NaN and infinite changes first. The table
        has the methods `to_csv(path)` and `plot(path)`.

    Raises:
        ArgumentError: If `chips` is less than 1, `time` is negative or not finite, `groups` is
            empty, or `metric` does not return numbers.
        ConfigError: If a noise model does not support `time`.
        ModuleError: If the model has no analog layers and `config` is None, or an item of
            `groups` matches no analog layer.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        >>> def mean_output(model):
        ...     return model(torch.ones(1, 4)).mean()
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> with ohmtorch.use_backend("torch"):
        ...     table = ohmtorch.sensitivity(model, mean_output, config=config, progress=False)
        >>> sorted(table["layer"])
        ['0', '1']
    """
    if chips < 1:
        raise ArgumentError(f"chips should be at least 1, got {chips}")
    time = validate_range("time", time)
    model = unwrap_model(model)
    drifting_configs = list(filter(_has_drift, check_trial(model, config, {})))
    if drifting_configs:
        check_drift(drifting_configs, time)

    # Without a new config the crossbars are copied, so they keep their sampled device parameters.
    trial = copy_model(model).eval() if config is None else build_trial(model, config, {})
    layers = dict(AnalogLayerBase.named_analog_layers(trial))
    layer_groups = _group_layers(trial, layers, groups)
    for layer in layers.values():
        _enable_exact_reads(layer)
    with torch.no_grad():
        exact_values = evaluate_metric(metric, trial)
    jobs = [
        functools.partial(_evaluate_group, trial, group, metric, time)
        for group in layer_groups.values()
        for _ in range(chips)
    ]
    results = run_jobs(jobs, 1, "layers", progress, shard)

    metric_names = list(exact_values)
    rows_with_keys: list[tuple[tuple[int, float], TableRow]] = []
    for layer_name, chip_results in zip(
        layer_groups, itertools.batched(results, chips), strict=True
    ):
        for statistics in compute_statistics(chip_results):
            change = statistics["mean"] - exact_values[statistics["metric"]]
            magnitude = abs(change) if math.isfinite(change) else math.inf
            sort_key = metric_names.index(statistics["metric"]), -magnitude
            rows_with_keys.append((sort_key, {"layer": layer_name, "change": change, **statistics}))
    rows_with_keys.sort(key=lambda pair: pair[0])
    return SensitivityTable([row for _, row in rows_with_keys])


def _group_layers(
    trial: nn.Module, layers: dict[str, AnalogLayer], patterns: Iterable[str] | None
) -> dict[str, list[AnalogLayer]]:
    """Return the layers of each row of the result, by the row's label."""
    if patterns is None:
        return {name: [layer] for name, layer in layers.items()}
    groups = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        modules = find_named_modules(trial, pattern, "groups")
        groups[pattern] = [layer for layer in layers.values() if layer in modules]
        if not groups[pattern]:
            raise ModuleError(f"groups names {pattern}, which contains no analog layer")
    if not groups:
        raise ArgumentError("groups should have at least one name or pattern")
    return groups


def _evaluate_group(
    trial: nn.Module,
    layers: list[AnalogLayer],
    metric: Metric,
    time: float,
    advance_progress: Callable[[], object],
) -> dict[str, float]:
    """Evaluate `metric` on `trial` with only `layers` simulated."""
    with contextlib.ExitStack() as simulated_layers:
        for layer in layers:
            simulated_layers.enter_context(_simulate_layer(layer, time))
        result = evaluate_metric(metric, trial)
    advance_progress()
    return result


@contextlib.contextmanager
def _simulate_layer(layer: AnalogLayer, time: float) -> Iterator[None]:
    """Program and drift `layer`, and afterwards make it exact again."""
    layer.analog_module.host_state.input_observer = None
    modifies_weights = has_device_drift(layer.rpu_config)
    if modifies_weights:
        saved_crossbar = copy.deepcopy(layer.get_synced_crossbar())
        saved_weight = layer.weight.clone()
    if _has_drift(layer.rpu_config):
        layer.drift_analog_weights(time)
    yield
    if modifies_weights:
        layer.analog_module = saved_crossbar
        layer.weight.copy_(saved_weight)
        layer.sync_to_parameters()
    _enable_exact_reads(layer)


def _has_drift(config: RPUConfig) -> bool:
    return bool(config.noise_model) or has_device_drift(config)


def _enable_exact_reads(layer: AnalogLayer) -> None:
    layer.analog_module.clear_programmed_state()
    # An observer that returns True requests the exact product.
    layer.analog_module.host_state.input_observer = lambda vectors: True
