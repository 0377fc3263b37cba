"""Fits the candidate laws to measurements, and ranks them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm.auto import tqdm

from ohmtorch.analysis.fitting.arrays import FloatArray
from ohmtorch.analysis.fitting.candidates import build_candidates
from ohmtorch.analysis.fitting.plots import draw_fit
from ohmtorch.analysis.fitting.population import LawFit, fit_law
from ohmtorch.analysis.fitting.prediction import predict_reads, tabulate_steps
from ohmtorch.analysis.fitting.traces import PulseTrace, compute_signed_change, read_traces
from ohmtorch.analysis.table import Table, TableRow
from ohmtorch.crossbar.config import SingleRPUConfig
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.errors import ArgumentError, MeasurementError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MIN_READ_COUNT = 10
_MAX_PULSE_COUNT = 5 * 10**6
_MAX_DEVICE_COUNT = 1000


@dataclass
class DeviceFit:
    """The result of `fit_device`. Print it for a report with the ranking and the best device.

    Attributes:
        laws: The fit of each law, best first. Each has the attributes `law` (its name), `device`,
            `score`, `read_noise` and `trace_devices` (one device for each trace).
        traces: The traces that were fitted, converted to units of the weight.
        span: The measured values that correspond to the weights -1 and 1.
        stuck: The names of the traces that were excluded because they do not follow their pulses.

    Example:
        >>> pulses = 2 * ([1] * 10 + [-1] * 10)
        >>> values = torch.tensor(pulses).cumsum(0).tolist()
        >>> trace = ohmtorch.PulseTrace("a", pulses, values)
        >>> fit = ohmtorch.fit_device([trace], laws=["constant"], progress=False)
        >>> fit.span, fit.ranking()["law"]
        ((0.0, 10.0), ['constant'])
    """

    laws: list[LawFit]
    traces: list[PulseTrace]
    span: tuple[float, float]
    stuck: list[str]

    @property
    def device(self) -> PulsedDevice:
        """The fitted device of the best law."""
        return self.laws[0].device

    def config(self) -> SingleRPUConfig:
        """Build a config for in-memory SGD on the best device.

        Returns:
            A `SingleRPUConfig` with `device`, and defaults for all other fields.
        """
        return SingleRPUConfig(device=self.device)

    def responses(self, law: LawFit) -> list[FloatArray]:
        """Compute the noise-free response of a fitted law to the pulses of each trace.

        Args:
            law: An element of `laws`.

        Returns:
            For each trace, an array with the predicted weight at each read. It starts at the
            trace's first read, and uses the parameters that were fitted to that trace.
        """
        responses = []
        for device, trace in zip(law.trace_devices, self.traces, strict=True):
            means, _ = predict_reads(tabulate_steps(device), trace.pulses, trace.values)
            responses.append(means)
        return responses

    def ranking(self) -> Table:
        """Compare the fitted laws.

        Returns:
            A table with one row for each law, best first. Its columns are "law", "score", "rms
            error" (of `responses`), "dw_min_std", "dw_min_dtod" and "read noise". The score is
            the Bayesian information criterion minus that of the best law. A law with a score
            above 10 is clearly worse.
        """
        measured_values = np.concatenate([trace.values for trace in self.traces])
        best_score = self.laws[0].score
        rows: list[TableRow] = []
        for fit in self.laws:
            errors = np.concatenate(self.responses(fit)) - measured_values
            rows.append(
                {
                    "law": fit.law,
                    "score": round(fit.score - best_score),
                    "rms error": round(float(np.sqrt(np.nanmean(errors**2))), 4),
                    "dw_min_std": round(fit.device.dw_min_std, 3),
                    "dw_min_dtod": round(fit.device.dw_min_dtod, 3),
                    "read noise": round(fit.read_noise, 4),
                }
            )
        return Table(rows)

    def __repr__(self) -> str:
        read_count = sum(int((~np.isnan(trace.values)).sum()) for trace in self.traces)
        lines = [f"devices: {len(self.traces)}, reads: {read_count}"]
        if self.stuck:
            lines.append(f"left out, as they do not follow their pulses: {', '.join(self.stuck)}")
        if len(self.traces) == 1:
            lines.append("one device shows no spread between devices, so all _dtod are 0")
        lines.append(f"the weights -1 and 1 stand for {self.span[0]:.4g} and {self.span[1]:.4g}")
        return "\n\n".join(["\n".join(lines), repr(self.ranking()), _format_device(self.device)])

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Plot the first three traces together with the three best laws.

        Args:
            path: The image file to write. If None, the figure is not saved.

        Returns:
            A Matplotlib figure with a row for each trace. The left panel shows the response, and
            the right panel the step against the weight.
        """
        figure = draw_fit(self.traces, [(fit, self.responses(fit)) for fit in self.laws[:3]])
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure


def _format_device(device: PulsedDevice) -> str:
    """Return the class name and the float fields that differ from their defaults."""
    default_device = type(device)()
    fields = [
        f"{name}={value:.3g}"
        for name, value in vars(device).items()
        if isinstance(value, float) and value != getattr(default_device, name)
    ]
    return f"{type(device).__name__}: {', '.join(fields)}"


def fit_device(
    measurements: str | Path | Sequence[PulseTrace],
    laws: Iterable[str] | None = None,
    span: tuple[float, float] | None = None,
    progress: bool = True,
) -> DeviceFit:
    """Fit device models to measured pulse responses, and rank them.

    A law is a device class: a formula for the step size as a function of the weight. For each law,
    the fit estimates the steps, the bounds, the cycle-to-cycle noise, the device-to-device
    variation and the read noise. The laws are ranked by the Bayesian information criterion.
    docs/fitting.md describes the file layouts and the method.

    Args:
        measurements: The path of a CSV or xlsx file, or one `PulseTrace` for each device. Each
            device needs at least 10 reads, and both up and down pulses.
        laws: The laws to fit, from "constant", "soft-bounds", "soft-bounds-reference", "linear",
            "power", "exponential" and "table". The default is all of them.
        span: The measured values that correspond to the weights -1 and 1. The default is the
            median over the devices of the 1st and the 99th percentile of their reads.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        A `DeviceFit`, whose `device` is the best fit.

    Raises:
        ArgumentError: If a name in `laws` is unknown, or `span` is not finite and increasing.
        MeasurementError: If the file cannot be interpreted, a device has too few reads or pulses
            in only one direction, most devices do not follow their pulses, or there are more than
            1,000 devices or 5 million pulses.

    Example:
        >>> pulses = 2 * ([1] * 10 + [-1] * 10)
        >>> conductances = (20 + 2 * torch.tensor(pulses).cumsum(0)).tolist()
        >>> trace = ohmtorch.PulseTrace("a", pulses, conductances)
        >>> fit = ohmtorch.fit_device([trace], laws=["constant"], progress=False)
        >>> round(fit.device.dw_min, 2)  # 10 pulses span the weights from -1 to 1
        0.2
    """
    if isinstance(measurements, str | Path):
        measurements = read_traces(measurements)
    traces, stuck_names = _remove_stuck_traces(_validate_traces(measurements))

    if span:
        min_value, max_value = span
    else:
        percentiles = [np.nanpercentile(trace.values, [1, 99]) for trace in traces]
        min_value, max_value = np.median(percentiles, axis=0)
    value_range = max_value - min_value
    if not 0 < value_range < np.inf:
        raise ArgumentError(
            f"span should go from a low to a high value, not {min_value} to {max_value}"
        )
    traces = [
        trace._replace(values=(2 * trace.values - min_value - max_value) / value_range)
        for trace in traces
    ]

    candidates = build_candidates(traces)
    names = [laws] if isinstance(laws, str) else list(dict.fromkeys(laws or candidates))
    for name in names:
        if name not in candidates:
            raise ArgumentError(f"no law {name!r}; choose from {', '.join(candidates)}")
    progress_bar = tqdm(names, "fitting", leave=False, disable=None if progress else True)
    fits = [fit_law(name, candidates[name], traces) for name in progress_bar]
    fits.sort(key=lambda fit: fit.score)
    return DeviceFit(
        laws=fits, traces=traces, span=(float(min_value), float(max_value)), stuck=stuck_names
    )


def _validate_traces(measurements: Iterable[PulseTrace]) -> list[PulseTrace]:
    """Check the size limits, and return each trace as `_validate_trace` does."""
    limit_message = f"the limits are {_MAX_DEVICE_COUNT} devices and {_MAX_PULSE_COUNT} pulses"
    traces = [PulseTrace(*trace) for trace in measurements]
    if len(traces) > _MAX_DEVICE_COUNT:
        raise MeasurementError(limit_message)
    traces = [_validate_trace(trace) for trace in traces]
    if sum(abs(trace.pulses).sum() for trace in traces) > _MAX_PULSE_COUNT:
        raise MeasurementError(limit_message)
    return traces


def _validate_trace(trace: PulseTrace) -> PulseTrace:
    """Return the trace as arrays, from its first to its last read, with NaN for infinities."""
    pulses = np.asarray(trace.pulses)
    values = np.asarray(trace.values, np.float64)
    if pulses.shape != values.shape or values.ndim != 1 or (pulses != pulses.round()).any():
        raise MeasurementError(f"{trace.name} should have an integer pulse count for each value")
    read_indices = np.flatnonzero(np.isfinite(values))
    if len(read_indices) < _MIN_READ_COUNT:
        raise MeasurementError(
            f"{trace.name} has {len(read_indices)} reads, and needs {_MIN_READ_COUNT}"
        )
    read_range = slice(read_indices[0], read_indices[-1] + 1)
    pulses = pulses[read_range]
    values = values[read_range]
    if not ((pulses[1:] > 0).any() and (pulses[1:] < 0).any()):
        raise MeasurementError(f"{trace.name} needs both up and down pulses")
    values = np.where(np.isinf(values), np.nan, values)
    return PulseTrace(trace.name, pulses.astype(np.int64), values)


def _remove_stuck_traces(traces: list[PulseTrace]) -> tuple[list[PulseTrace], list[str]]:
    """Return the traces that follow their pulses, and the names of the others."""
    responsive_traces = []
    stuck_names = []
    for trace in traces:
        if _follows_pulses(trace):
            responsive_traces.append(trace)
        else:
            stuck_names.append(trace.name)
    if not responsive_traces or len(stuck_names) > len(responsive_traces):
        raise MeasurementError(
            "the values do not rise with up pulses and fall with down pulses; "
            "if they are resistances, name their column 'resistance'"
        )
    return responsive_traces, stuck_names


def _follows_pulses(trace: PulseTrace) -> bool:
    """Return whether the values move in the direction of the pulses, and are not only noise.

    The differences of white noise have twice its variance; those of a response have much less.
    """
    values = trace.values[~np.isnan(trace.values)]
    is_smooth = np.diff(values).var() < 1.5 * values.var()
    return compute_signed_change([trace]) > 0 and bool(is_smooth)
