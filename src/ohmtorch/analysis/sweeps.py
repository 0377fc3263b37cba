"""Evaluates a metric over drift times, hardware settings and simulated chips."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from ohmtorch.analysis.metrics import Metric, compute_statistics, evaluate_metric
from ohmtorch.analysis.sweep_store import (
    SweepStore,
    capture_evaluation,
    compute_config_digest,
    compute_model_digest,
)
from ohmtorch.analysis.table import Table, TableRow, escape_mathtext
from ohmtorch.analysis.trials import build_trial, check_trial
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.distributed.jobs import run_jobs
from ohmtorch.errors import ArgumentError, validate_range
from ohmtorch.nn.model import AnalogLayerBase, unwrap_model
from ohmtorch.programming.device_drift import check_drift

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The tick labels of the time axis, by time in seconds.
_TIME_TICK_LABELS = {
    1: "1 s",
    60: "1 min",
    3600: "1 h",
    86400: "1 day",
    2_592_000: "1 month",
    31_536_000: "1 year",
}


class SweepTable(Table):
    """The result of `sweep`: one row for each setting, time and metric.

    Attributes:
        chip_table: The values behind the statistics, with one row for each setting, time, chip and
            metric.
    """

    def __init__(self, rows: list[TableRow], chip_table: Table) -> None:
        super().__init__(rows)
        self.chip_table = chip_table

    def _draw_panel(self, axes: "Axes", metric_table: Table, metric_label: str) -> None:
        # The x axis is the time. If there is only one time, it is the last setting column.
        legend_columns = self.columns[: self.columns.index("time")]
        has_time_axis = len(set(self["time"])) > 1 or not legend_columns
        x_column = "time" if has_time_axis else legend_columns.pop()

        def get_legend_label(row: TableRow) -> str:
            parts = [
                str(row[name]) if name in ("model", "config") else f"{name} = {row[name]}"
                for name in legend_columns
            ]
            return escape_mathtext(", ".join(parts))

        handles = []
        labels = []
        groups = itertools.groupby(metric_table, lambda row: [row[name] for name in legend_columns])
        for _, rows in groups:
            curve = Table(list(rows))
            x_values = curve[x_column]
            if not all(isinstance(value, int | float) for value in x_values):
                x_values = [escape_mathtext(value) for value in x_values]
            handle = axes.errorbar(x_values, curve["mean"], curve["std"], marker="o", capsize=3)
            handles.append(handle)
            labels.append(get_legend_label(curve[0]))
        if has_time_axis:
            _format_time_axis(axes, self["time"])
        x_label = "time after programming" if has_time_axis else escape_mathtext(x_column)
        axes.set(xlabel=x_label, ylabel=metric_label)
        if legend_columns:
            axes.legend(handles, labels)


def _format_time_axis(axes: "Axes", times: list[float]) -> None:
    if min(times) > 0:
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=1)
    tick_times = [time for time in _TIME_TICK_LABELS if min(times) <= time <= max(times)]
    if len(tick_times) > 1:
        axes.set_xticks(tick_times, [_TIME_TICK_LABELS[time] for time in tick_times])
        axes.minorticks_off()


class _SweepSetting(NamedTuple):
    """One combination of a model, a config and values from `vary`."""

    model: nn.Module
    config: RPUConfig | None
    #: Config values by field path.
    overrides: dict[str, object]
    #: The table columns that identify this setting.
    labels: TableRow
    #: The result of `check_trial`.
    layer_configs: list[RPUConfig]


def sweep(
    model: nn.Module | Mapping[str, nn.Module],
    metric: Metric,
    times: Iterable[float] = (1.0, 3600.0, 86400.0, 2_592_000.0, 31_536_000.0),
    *,
    configs: RPUConfig | Mapping[str, RPUConfig] | None = None,
    vary: Mapping[str, Iterable[object]] | None = None,
    chips: int = 3,
    progress: bool = True,
    shard: bool = True,
    output_path: str | Path | None = None,
) -> SweepTable:
    """Evaluate a metric on several simulated chips, for each drift time and hardware setting.

    A chip is a copy of the model with independent random draws. It is programmed once and then
    evaluated at all times, in evaluation mode and without gradients. `model` is not modified. All
    settings are validated before the first evaluation.

    Args:
        model: A digital or analog model, or a mapping from names to models.
        metric: A function that takes the model and returns a number or a dict of numbers.
        times: The times after programming, in seconds. The default is 1 second, 1 hour, 1 day,
            30 days and 1 year.
        configs: A config, or a mapping from names to configs. A digital model is converted with
            it, and the layers of an analog model are rebuilt with it. If None, the model must be
            analog, and each layer keeps its config.
        vary: Lists of values by field path, such as `{"forward.out_noise": [0.0, 0.1]}`. Every
            combination is evaluated.
        chips: The number of chips for each setting.
        progress: Whether to show a progress bar.
        shard: Whether to divide the chips among the ranks of `torch.distributed`, if it is
            initialised. All ranks must then call this function, and all get the full result.
        output_path: An SQLite file that keeps each finished evaluation. If it exists, the sweep
            resumes with the stored seeds, and returns the result of an uninterrupted run. The
            file identifies `metric` by its name only; after a change of its code or data, give
            another path.

    Returns:
        A table with one row for each setting, time and metric. Its columns are "model" and
        "config" (if those were passed by name), each path in `vary`, "time", "metric", the
        statistics "mean", "std", "min" and "max" over the chips, and "chips". "std" is NaN for
        one chip. The table has the methods `to_csv(path)` and `plot(path)`, and its
        `chip_table` has the value of each chip.

    Raises:
        ArgumentError: If a time is negative or not finite, `chips` is less than 1, a collection is
            empty, a value of `vary` is not a list, `metric` does not return numbers, or
            `output_path` holds anything but a sweep with the same arguments.
        ConfigError: If a path or a value in `vary` is invalid, no layer drifts, or a noise model
            does not support one of the times.
        ModuleError: If a model has no analog layers and `configs` is None.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> def mean_output(model):
        ...     return model(torch.ones(1, 4)).mean()
        >>> with ohmtorch.use_backend("torch"):
        ...     table = ohmtorch.sweep(
        ...         model,
        ...         mean_output,
        ...         times=[1.0, 3600.0],
        ...         configs=ohmtorch.InferenceRPUConfig(),
        ...         vary={"forward.out_noise": [0.0, 0.1]},
        ...         progress=False,
        ...     )
        >>> table.columns
        ['forward.out_noise', 'time', 'metric', 'mean', 'std', 'min', 'max', 'chips']
        >>> table["time"]
        [1.0, 3600.0, 1.0, 3600.0]
    """
    if isinstance(times, int | float):
        times = [times]
    times = [validate_range("a time", float(time)) for time in times]
    values_by_path = {path: _parse_values(path, values) for path, values in (vary or {}).items()}
    models_by_name = _to_mapping(model)
    configs_by_name = _to_mapping(configs)
    if not (times and models_by_name and configs_by_name) or chips < 1:
        raise ArgumentError("a sweep needs at least one model, one time, one config and one chip")

    override_combinations = [
        dict(zip(values_by_path, values, strict=True))
        for values in itertools.product(*values_by_path.values())
    ]
    settings = []
    for model_name, source_model in models_by_name.items():
        source_model = unwrap_model(source_model)
        combinations = itertools.product(configs_by_name.items(), override_combinations)
        for (config_name, config), overrides in combinations:
            layer_configs = check_trial(source_model, config, overrides)
            check_drift(layer_configs, max(times))
            labels = _build_labels(model_name, config_name, overrides)
            settings.append(_SweepSetting(source_model, config, overrides, labels, layer_configs))

    store = None
    if output_path is not None:
        store = SweepStore(output_path, _describe_sweep(settings, metric, times, chips))
    chip_settings = [setting for setting in settings for _ in range(chips)]
    jobs = [
        functools.partial(_evaluate_chip, setting, metric, times, store, chip_index)
        for chip_index, setting in enumerate(chip_settings)
    ]
    resolve_seeds = store.resolve_seeds if store else None
    results = run_jobs(jobs, len(times), "sweep", progress, shard, resolve_seeds)

    rows: list[TableRow] = []
    chip_rows: list[TableRow] = []
    for setting, chip_results in zip(settings, itertools.batched(results, chips), strict=True):
        for time_index, time in enumerate(times):
            labels = {**setting.labels, "time": time}
            chip_values = [result[time_index] for result in chip_results]
            rows += [{**labels, **statistics} for statistics in compute_statistics(chip_values)]
            chip_rows += [
                {**labels, "chip": chip_index, "metric": name, "value": value}
                for chip_index, values in enumerate(chip_values)
                for name, value in values.items()
            ]
    return SweepTable(rows, Table(chip_rows))


def _describe_sweep(
    settings: list[_SweepSetting], metric: Metric, times: list[float], chips: int
) -> dict[str, object]:
    """Return JSON values that differ between sweeps with different arguments."""
    models = dict.fromkeys(setting.model for setting in settings)
    layer_configs = [config for setting in settings for config in setting.layer_configs]
    return {
        "model": [compute_model_digest(model, skips_random_keys=True) for model in models],
        "metric": getattr(metric, "__name__", type(metric).__name__),
        "times": times,
        "configs or vary": [
            repr([setting.labels for setting in settings]),
            compute_config_digest(layer_configs),
        ],
        "chips": chips,
    }


def _evaluate_chip(
    setting: _SweepSetting,
    metric: Metric,
    times: list[float],
    store: SweepStore | None,
    chip_index: int,
    advance_progress: Callable[[], object],
) -> list[dict[str, float]]:
    """Program one copy of the model, and return its metric values at each time."""
    stored_evaluations = store.read_evaluations(chip_index) if store else {}
    if len(stored_evaluations) == len(times):
        for _ in times:
            advance_progress()
        return [stored_evaluations[index].metric_values for index in range(len(times))]

    trial = build_trial(setting.model, setting.config, setting.overrides)
    results = []
    for time_index, time in enumerate(times):
        AnalogLayerBase.drift_analog_weights(trial, time)
        stored = stored_evaluations.get(time_index)
        # A metric that has changed the model is called again, because later times need the change.
        if stored and stored.state_digest == compute_model_digest(trial):
            stored.restore_generators()
            results.append(stored.metric_values)
        else:
            results.append(evaluate_metric(metric, trial))
            if store:
                evaluation = capture_evaluation(results[-1], trial)
                store.write_evaluation(chip_index, time_index, evaluation)
        advance_progress()
    return results


def _to_mapping[T](argument: T | Mapping[str, T]) -> dict[str | None, T]:
    """Return the items of a mapping. A single value gets the key None."""
    if isinstance(argument, Mapping):
        return dict(argument.items())
    return {None: argument}


def _parse_values(path: str, values: object) -> list[object]:
    """Return `vary[path]` as a list, with tensor and NumPy scalars as Python numbers."""
    value_list = []
    if isinstance(values, Iterable) and not isinstance(values, str):
        value_list = list(values)
    if not value_list:
        raise ArgumentError(f"vary[{path!r}] should be a list of values, not {values!r}")
    return [value.item() if hasattr(value, "item") else value for value in value_list]


def _build_labels(
    model_name: str | None, config_name: str | None, overrides: Mapping[str, object]
) -> TableRow:
    labels: TableRow = {}
    if model_name is not None:
        labels["model"] = model_name
    if config_name is not None:
        labels["config"] = config_name
    for path, value in overrides.items():
        if isinstance(value, enum.Enum):
            labels[path] = value.name
        elif isinstance(value, int | float | str):
            labels[path] = value
        else:
            labels[path] = repr(value)
    return labels
