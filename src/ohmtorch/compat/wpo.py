"""Weight programming optimization (Mackin et al., Nat. Commun. 13:3765, 2022)."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import differential_evolution
from torch import Tensor, nn

from ohmtorch.crossbar.config import RPUConfig, get_noise_model
from ohmtorch.errors import ArgumentError
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    CustomPairConductanceConverter,
)

__all__ = ["WeightProgrammingOptimizer", "downsample_weight_distribution", "loss_weights"]

type FloatArray = NDArray[np.float64]

#: The number of evenly spaced weights in each conductance table.
_TABLE_LENGTH = 11
#: The search interval of a pair's significance factor.
_FACTOR_BOUNDS = (0.1, 5.0)
#: The search interval of the fraction of the representable range that the largest weight uses.
_RANGE_FRACTION_BOUNDS = (0.05, 1.0)
_BASELINE_SAMPLE_COUNT = 100
_VALIDATION_SAMPLE_COUNT = 5
_DEFAULT_SEARCH_OPTIONS: Mapping[str, Any] = {
    "popsize": 100,
    "mutation": 0.1,
    "recombination": 0.3,
    "maxiter": 200,
    "seed": 100,
}


def downsample_weight_distribution(weights: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor of this shape with evenly spaced quantiles of `weights`, in random order."""
    levels = np.linspace(0, 1, int(np.prod(shape)))
    sorted_weights = weights.detach().flatten().cpu().double().sort().values.numpy()
    sorted_levels = np.linspace(0, 1, len(sorted_weights))
    quantiles = torch.tensor(np.interp(levels, sorted_levels, sorted_weights))
    permutation = torch.randperm(len(quantiles), device="cpu")
    return quantiles[permutation].view(*shape).to(weights)


def _compute_weight_loss(actual: Tensor, target: Tensor, max_abs_weight: Tensor | float) -> float:
    return float((10 * (actual - target) / max_abs_weight).square().mean())


def loss_weights(
    model: nn.Module,
    t_steps: Sequence[float],
    test_weights: Tensor,
    max_abs_weight_unitless: Tensor | float,
    loss_baseline: float,
    loss_margin: float,
    get_baseline: bool = False,
) -> float:
    """Measure the weight error of a layer, which is programmed again for each time.

    The loss is the mean of (10 * (W(t) - W) / M)**2, where W is `test_weights`, W(t) is the
    drift-compensated weight at time t, and M is `max_abs_weight_unitless`.

    Args:
        model: A model with exactly one analog layer, whose weights are overwritten.
        t_steps: The times after programming, in seconds.
        test_weights: The target weights, of shape (inputs, outputs).
        max_abs_weight_unitless: The weight by which the errors are normalized.
        loss_baseline: The loss to improve on.
        loss_margin: The required improvement, as a fraction of `loss_baseline`.
        get_baseline: Whether to return the loss itself.

    Returns:
        The loss, or its excess over `loss_baseline * (1 - loss_margin)`.
    """
    (layer,) = AnalogLayerBase.analog_layers(model.eval())
    layer.set_weights(test_weights.T)
    losses = []
    for time in t_steps:
        layer.program_analog_weights()
        layer.drift_analog_weights(time)
        actual = layer.compute_evaluated_weights()[:, : len(test_weights)].T.to(test_weights)
        losses.append(_compute_weight_loss(actual, test_weights, max_abs_weight_unitless))
    loss = float(np.mean(losses))
    return loss if get_baseline else loss - loss_baseline * (1 - loss_margin)


class WeightProgrammingOptimizer:
    """Searches for the conductance tables that minimize the weight error over time.

    A candidate is a vector of: the factors that are None in `f_lst`; the range fraction; and for
    each pair of devices its allocation and then its common-mode level at each table entry.
    `_build_converter` defines them.

    Args:
        weights: Samples of the weight distribution.
        f_lst: The significance factor of each pair of devices. None means that it is optimized.
        rpu_config: A config with the noise model and the drift compensation.
        t_steps: The times after programming, in seconds.
        g_converter_baseline: The converter to improve on. It also sets `g_min` and `g_max`.
        symmetric: Whether the tables of negative weights mirror those of positive weights.
        loss_margin: The search stops when the loss is this fraction below the baseline's.
        use_max_kw: Whether the largest weight uses the full representable range.
        test_out_features: The number of outputs of the simulated weight matrix.
        **kwargs: Further arguments of SciPy's `differential_evolution`.

    Raises:
        ArgumentError: If `f_lst` or `t_steps` is empty, or if all weights are 0.
    """

    def __init__(
        self,
        weights: Tensor,
        f_lst: Sequence[float | None],
        rpu_config: RPUConfig,
        t_steps: Sequence[float],
        g_converter_baseline: BaseConductanceConverter,
        symmetric: bool = True,
        *,
        loss_margin: float = 0.125,
        use_max_kw: bool = False,
        test_out_features: int = 20,
        **kwargs: Any,
    ) -> None:
        self.f_lst = list(f_lst)
        self.rpu_config = copy.deepcopy(rpu_config)
        self.t_steps = list(t_steps)
        self.g_converter_baseline = g_converter_baseline
        self.symmetric = symmetric
        self.loss_margin = loss_margin
        self.use_max_kw = use_max_kw
        shape = (test_out_features, rpu_config.mapping.max_input_size or 512)
        self.weights = downsample_weight_distribution(weights, shape).cpu().float()
        self.search_options = {**_DEFAULT_SEARCH_OPTIONS, **kwargs}
        if not (self.f_lst and self.t_steps and self.weights.any()):
            raise ArgumentError(
                "f_lst and t_steps should not be empty, and weights should not be all 0"
            )

    def measure_loss(self, converter: BaseConductanceConverter) -> float:
        """Return one sample of the loss of `loss_weights`, with exact drift compensation reads."""
        noise_model = copy.copy(get_noise_model(self.rpu_config))
        noise_model.g_converter = converter
        compensation = self.rpu_config.drift_compensation
        losses = []
        for time in self.t_steps:
            programmed, drift_state = noise_model.apply_programming_noise(self.weights)
            drifted = noise_model.apply_drift_noise(programmed, drift_state, time).T
            if compensation is not None:
                drifted = drifted * compensation.apply(drifted, compensation.readout(programmed.T))
            losses.append(_compute_weight_loss(drifted.T, self.weights, self.weights.abs().max()))
        return float(np.mean(losses))

    def get_loss_baseline(self) -> float:
        """Return the mean loss of `g_converter_baseline`."""
        losses = [
            self.measure_loss(self.g_converter_baseline) for _ in range(_BASELINE_SAMPLE_COUNT)
        ]
        return float(np.mean(losses))

    def run_optimizer(self) -> tuple[CustomPairConductanceConverter, bool]:
        """Return the best converter, and whether it reaches the margin when measured again."""
        target_loss = self.get_loss_baseline() * (1 - self.loss_margin)

        def measure_candidate(candidate: FloatArray) -> float:
            return self.measure_loss(self._build_converter(candidate))

        def reaches_target(candidate: FloatArray, convergence: float = 0.0) -> bool:
            losses = [measure_candidate(candidate) for _ in range(_VALIDATION_SAMPLE_COUNT)]
            return bool(np.mean(losses) < target_loss)

        bounds = self._get_bounds()
        options = {
            "callback": reaches_target,  # SciPy stops when it returns True
            "init": self._draw_initial_population(bounds),
            "polish": False,
            "tol": 0.0,
            **self.search_options,
        }
        best_candidate = differential_evolution(measure_candidate, bounds, **options).x
        return self._build_converter(best_candidate), reaches_target(best_candidate)

    @property
    def _free_entry_count(self) -> int:
        """The number of table entries that are searched. Symmetric tables mirror the others."""
        return _TABLE_LENGTH // 2 + 1 if self.symmetric else _TABLE_LENGTH

    def _get_bounds(self) -> list[tuple[float, float]]:
        factor_bounds = [_FACTOR_BOUNDS] * self.f_lst.count(None)
        table_bounds = [(0.0, 1.0)] * (2 * len(self.f_lst) * self._free_entry_count)
        return [*factor_bounds, _RANGE_FRACTION_BOUNDS, *table_bounds]

    def _draw_initial_population(self, bounds: list[tuple[float, float]]) -> FloatArray:
        """Return increasingly large perturbations of the built-in converters' candidate."""
        factors = [1.0] * self.f_lst.count(None)
        pair_values = [0.5] * self._free_entry_count + [0.0] * self._free_entry_count
        center = np.array([*factors, 1.0, *pair_values * len(self.f_lst)])
        population_size = self.search_options["popsize"] * len(bounds)
        noise = np.random.default_rng(0).normal(size=(population_size, len(bounds)))
        noise_scales = np.linspace(0, 0.3, population_size)[:, None]
        low, high = np.transpose(bounds)
        return (center + noise * noise_scales * (high - low)).clip(low, high)

    def _build_converter(self, candidate: FloatArray) -> CustomPairConductanceConverter:
        """Decode a candidate into tables that represent each weight exactly.

        The pairs take turns to represent the remainder of the weight. A pair's allocation selects
        its conductance difference from the interval for which the later pairs can represent the
        rest: 0 is the lower end, 1 the upper end, and 0.5 as much of the remainder as fits, as in
        the built-in converters. Its common-mode level raises both conductances equally, from
        `g_min` at 0 until one reaches `g_max` at 1.
        """
        baseline: Any = self.g_converter_baseline
        g_range = baseline.g_max - baseline.g_min
        values = iter(candidate.tolist())
        factors = [next(values) if factor is None else factor for factor in self.f_lst]
        range_fraction = next(values)
        pair_values = np.reshape(list(values), (len(factors), 2, -1))
        weights = np.linspace(-1, 1, _TABLE_LENGTH)[-self._free_entry_count :]
        remainder = weights * g_range * sum(factors)
        if not self.use_max_kw:
            remainder = remainder * range_fraction
        tables = []
        for pair_index, (allocation, common_mode) in enumerate(pair_values):
            factor = factors[pair_index]
            later_capacity = g_range * sum(factors[pair_index + 1 :])
            low = np.clip((remainder - later_capacity) / factor, -g_range, g_range)
            high = np.clip((remainder + later_capacity) / factor, -g_range, g_range)
            greedy = np.clip(remainder / factor, low, high)
            interval_end = np.where(allocation > 0.5, high, low)
            difference = greedy + abs(2 * allocation - 1) * (interval_end - greedy)
            remainder = remainder - factor * difference
            g_common = baseline.g_min + common_mode**2 * (g_range - abs(difference))
            g_plus = g_common + difference.clip(0)
            g_minus = g_common - difference.clip(None, 0)
            plus_table = g_plus.tolist()
            minus_table = g_minus.tolist()
            if self.symmetric:  # a negative weight swaps the two devices
                plus_table = np.flip(g_minus[1:]).tolist() + plus_table
                minus_table = np.flip(g_plus[1:]).tolist() + minus_table
            tables += [plus_table, minus_table]
        return CustomPairConductanceConverter(
            factors, tables, baseline.g_max, baseline.g_min, invertibility_test=False
        )
