"""Plots fitted laws together with the measurements."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ohmtorch.analysis.fitting.arrays import FloatArray
from ohmtorch.analysis.fitting.population import LawFit
from ohmtorch.analysis.fitting.prediction import tabulate_steps
from ohmtorch.analysis.fitting.traces import PulseTrace
from ohmtorch.analysis.table import escape_mathtext

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_TRACES = 3
_LINE_STYLES = "-", "--", ":"


def draw_fit(
    traces: Sequence[PulseTrace], fits: Sequence[tuple[LawFit, list[FloatArray]]]
) -> "Figure":
    """Draw a row for each of the first traces: the response, and the step against the weight.

    Args:
        traces: The measurements, in units of the weight.
        fits: Up to three fits, best first, each with its noise-free response for every trace.
    """
    from matplotlib.figure import Figure  # slow to import

    traces = traces[:_MAX_PLOTTED_TRACES]
    figure = Figure(figsize=(11, 1 + 2.7 * len(traces)), layout="constrained")
    grid = figure.subplots(len(traces), 2, squeeze=False, width_ratios=(2, 1))
    for trace_index, (name, pulses, values) in enumerate(traces):
        response_axes, step_axes = grid[trace_index]
        pulse_totals = abs(pulses).cumsum()
        response_axes.plot(pulse_totals, values, ".", color="0.6", markersize=3, label="measured")
        has_pulses = pulses[1:] != 0
        measured_steps = np.diff(values)[has_pulses] / abs(pulses[1:][has_pulses])
        step_axes.plot(values[:-1][has_pulses], measured_steps, ".", color="0.75", markersize=2)
        for rank, ((fit, responses), style) in enumerate(zip(fits, _LINE_STYLES, strict=False)):
            color = f"C{rank}"
            label = f"{rank + 1}. {fit.law}"
            response = responses[trace_index]
            response_axes.plot(pulse_totals, response, style, color=color, label=label)
            steps = tabulate_steps(fit.trace_devices[trace_index])
            weights = np.linspace(steps.min_weight, steps.max_weight, steps.means.shape[1])
            step_axes.plot(weights, steps.means.T, style, color=color)
        response_axes.set(xlabel="pulses", ylabel="weight", title=escape_mathtext(name))
        step_axes.set(xlabel="weight", ylabel="step")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=4)
    return figure
