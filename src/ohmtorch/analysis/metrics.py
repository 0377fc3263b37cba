"""Evaluates a user's metric, and computes its statistics over simulated chips."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import nn

from ohmtorch.errors import ArgumentError

#: Takes a model, and returns a number or a mapping from metric names to numbers.
Metric = Callable[[Any], Any]


class MetricStatistics(TypedDict):
    """The statistics of one metric over chips. The keys are column names of result tables."""

    metric: str
    mean: float
    std: float
    min: float
    max: float
    chips: int


def evaluate_metric(metric: Metric, model: nn.Module) -> dict[str, float]:
    """Return the values of `metric(model)` by name.

    A single number gets the name of the function, or "value" if the function has no name.
    """
    result = metric(model)
    if isinstance(result, Mapping):
        values_by_name = result
    else:
        function_name = getattr(metric, "__name__", "<lambda>")
        values_by_name = {"value" if "<" in function_name else function_name: result}
    try:
        return {str(name): float(value) for name, value in values_by_name.items()}
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentError(
            f"metric should give a number or a dict of numbers, not {result!r}"
        ) from None


def compute_statistics(chip_results: Sequence[dict[str, float]]) -> list[MetricStatistics]:
    """Return the statistics of each metric. "std" is NaN if there is only one chip."""
    chip_count = len(chip_results)
    statistics = []
    for name in chip_results[0]:
        values = torch.tensor(
            [result[name] for result in chip_results], dtype=torch.float64, device="cpu"
        )
        statistics.append(
            MetricStatistics(
                metric=name,
                mean=float(values.mean()),
                std=float(values.std()) if chip_count > 1 else math.nan,
                min=float(values.min()),
                max=float(values.max()),
                chips=chip_count,
            )
        )
    return statistics
