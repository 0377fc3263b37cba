"""The likelihood of one device's trace under one law, and its maximisation.

A parameter vector holds the candidate's entries, followed by the step noise fraction. With a
fraction f, the step noise `dw_min_std` is proportional to f, and the read noise to 1 - f. Their
common scale is not in the vector, because its optimum has a closed form.
"""

from typing import NamedTuple

import numpy as np

from ohmtorch.analysis.fitting.arrays import BoolArray, FloatArray
from ohmtorch.analysis.fitting.candidates import BOUND_ENTRIES, STEP_ENTRIES, Candidate
from ohmtorch.analysis.fitting.prediction import (
    FINITE_DIFFERENCE_STEP,
    predict_reads,
    tabulate_steps,
)
from ohmtorch.analysis.fitting.traces import PulseTrace

MIN_NOISE_FRACTION = 1e-4
MAX_NOISE_FRACTION = 0.9999
#: The prior standard deviation of `w_max` and `w_min` around the extremes of the trace. It
#: determines bounds that the trace never approaches.
_BOUND_PRIOR_STD = 0.5


class Prior(NamedTuple):
    """A normal prior, under which `whitening_matrix @ (vector - mean)` has unit covariance."""

    mean: FloatArray
    whitening_matrix: FloatArray


class Linearization(NamedTuple):
    """A first-order model of the prediction errors around one parameter vector."""

    #: The prediction errors divided by `stds`.
    errors: FloatArray
    #: The predicted standard deviation of each read.
    stds: FloatArray
    #: The derivatives of `errors` at constant `stds`, of shape (reads, free entries).
    jacobian: FloatArray


class Likelihood(NamedTuple):
    """The likelihood of `trace` as a function of the parameter vector of `candidate`."""

    candidate: Candidate
    trace: PulseTrace
    #: The read noise at a step noise fraction of 0.
    read_noise_scale: float

    def compute_errors(self, vector: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the standardised prediction errors and the predicted standard deviations.

        The first read and missing reads are omitted.
        """
        values = self.trace.values
        noise_fraction = vector[-1]
        steps = tabulate_steps(self.candidate.build_device(vector, dw_min_std=noise_fraction))
        read_noise = self.read_noise_scale * (1 - noise_fraction)
        means, variances = predict_reads(steps, self.trace.pulses, values, read_noise)
        read_indices = np.flatnonzero(~np.isnan(values))[1:]
        stds = np.sqrt(variances[read_indices])
        return np.nan_to_num((values - means)[read_indices] / stds, nan=1e6), stds

    def linearize(self, vector: FloatArray, is_free: BoolArray) -> Linearization:
        """Differentiate the errors by the entries where `is_free`, with finite differences."""
        errors, stds = self.compute_errors(vector)
        derivatives = []
        for offset in np.diag(FINITE_DIFFERENCE_STEP * np.maximum(abs(vector), 1e-3))[is_free]:
            shifted_errors, shifted_stds = self.compute_errors(vector + offset)
            derivatives.append((shifted_errors * shifted_stds / stds - errors) / offset.max())
        return Linearization(errors, stds, np.transpose(derivatives))

    def build_weak_prior(self) -> Prior:
        """Return a prior that only pulls the bounds towards the extremes of the trace."""
        mean = np.array([*(entry.initial_value for entry in self.candidate.entries), 0.5])
        w_max = max(np.nanmax(self.trace.values), 0.02)
        w_min = min(np.nanmin(self.trace.values), -0.02)
        mean[BOUND_ENTRIES] = w_max, w_min
        return Prior(mean, np.eye(len(mean))[BOUND_ENTRIES] / _BOUND_PRIOR_STD)

    def find_initial_vector(self) -> FloatArray:
        """Return the mean of the weak prior, with the best step size of a logarithmic grid."""
        prior = self.build_weak_prior()
        vectors = []
        for step_size in np.geomspace(1e-5, 1, 16):
            vector = prior.mean.copy()
            vector[STEP_ENTRIES] = step_size
            vectors.append(vector)
        return min(vectors, key=lambda v: np.square(self._compute_residuals(v, prior)).sum())

    def _compute_residuals(self, vector: FloatArray, prior: Prior) -> FloatArray:
        """Return residuals whose sum of squares decreases as the posterior density increases."""
        errors, stds = self.compute_errors(vector)
        rms_error = np.sqrt(np.square(errors).mean())
        prior_residuals = prior.whitening_matrix @ (vector - prior.mean) * rms_error
        geometric_mean_std = np.exp(np.log(stds).mean())
        residuals = np.concatenate([errors, prior_residuals])
        return residuals * geometric_mean_std / self.read_noise_scale

    def maximize_posterior(
        self, initial_vector: FloatArray, is_free: BoolArray, prior: Prior
    ) -> FloatArray:
        """Return the most probable vector. Only the entries where `is_free` are optimised."""
        from scipy.optimize import least_squares  # slow to import

        entries = self.candidate.entries
        lower_bounds = np.array([*(entry.lower_bound for entry in entries), MIN_NOISE_FRACTION])
        upper_bounds = np.array([*(entry.upper_bound for entry in entries), MAX_NOISE_FRACTION])
        vector = initial_vector.clip(lower_bounds, upper_bounds)

        def compute_residuals(free_values: FloatArray) -> FloatArray:
            vector[is_free] = free_values
            return self._compute_residuals(vector, prior)

        solution = least_squares(
            compute_residuals,
            vector[is_free],
            bounds=(lower_bounds[is_free], upper_bounds[is_free]),
            max_nfev=50,
            diff_step=FINITE_DIFFERENCE_STEP,
            x_scale=abs(vector[is_free]).clip(1e-3),
            ftol=0.01 / len(self.trace.values),
        )
        vector[is_free] = solution.x
        return vector
