"""Fits one law to many devices, whose parameters are draws from one normal distribution.

`vectors` is an array with one parameter vector (see `likelihood`) for each device. `is_per_device`
marks the entries that vary between devices; all devices share the others.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ohmtorch.analysis.fitting.arrays import BoolArray, FloatArray
from ohmtorch.analysis.fitting.candidates import Candidate
from ohmtorch.analysis.fitting.likelihood import (
    MAX_NOISE_FRACTION,
    MIN_NOISE_FRACTION,
    Likelihood,
    Prior,
)
from ohmtorch.analysis.fitting.traces import PulseTrace
from ohmtorch.devices.pulsed import PulsedDevice

#: The shared entries are estimated from at most this many devices, to bound the run time.
_SUBSET_SIZE = 12
#: How often the distribution is estimated and the devices are refitted with it as their prior.
_REFIT_COUNT = 3
_EM_ITERATION_COUNT = 100


class LawFit(NamedTuple):
    """The result of fitting one law to all traces.

    Attributes:
        law: The name of the law, as in the `laws` argument of `fit_device`.
        device: The fitted device, with its cycle-to-cycle and device-to-device variation.
        score: The Bayesian information criterion. Lower is better.
        read_noise: The standard deviation of a read, in units of the weight. It is not part of
            `device`.
        trace_devices: One device for each trace, with the parameters of that trace and no
            device-to-device variation.
    """

    law: str
    device: PulsedDevice
    score: float
    read_noise: float
    trace_devices: list[PulsedDevice]


def fit_law(name: str, candidate: Candidate, traces: Sequence[PulseTrace]) -> LawFit:
    """Fit each device separately, and then jointly with the distribution of all devices."""
    changes = np.concatenate([np.diff(trace.values[~np.isnan(trace.values)]) for trace in traces])
    read_noise_scale = math.sqrt(np.square(changes).mean())
    likelihoods = [Likelihood(candidate, trace, read_noise_scale) for trace in traces]
    # The last entry, the step noise fraction, is shared.
    is_per_device = np.array([*(entry.is_per_device for entry in candidate.entries), False])

    vectors = _fit_separately(likelihoods, is_per_device)
    mean = vectors[0]
    dtod_fields: dict[str, float] = {}
    if len(traces) > 1:
        vectors, mean, covariance = _fit_jointly(likelihoods, vectors, is_per_device)
        for parameter, entries in candidate.get_parameter_slices():
            dtod_fields |= parameter.compute_dtod_fields(
                covariance[entries, entries], mean[entries]
            )

    errors, stds = np.concatenate(
        list(map(Likelihood.compute_errors, likelihoods, vectors)), axis=1
    )
    # The maximum-likelihood estimate of the factor that is common to step noise and read noise.
    noise_factor = max(1e-9, math.sqrt(np.square(errors).mean()))
    parameter_count = (
        is_per_device.sum() * len(traces) + (~is_per_device).sum() + candidate.prefitted_count
    )
    score = 2 * np.log(noise_factor * stds).sum() + parameter_count * math.log(len(errors))
    noise_fraction = mean[-1]
    dw_min_std = float(noise_factor * noise_fraction)
    device = candidate.build_device(mean, dw_min_std=dw_min_std, **dtod_fields)
    return LawFit(
        law=name,
        device=dataclasses.replace(device),  # validates the fields
        score=float(score),
        read_noise=float(noise_factor * read_noise_scale * (1 - noise_fraction)),
        trace_devices=[candidate.build_device(vector, dw_min_std=dw_min_std) for vector in vectors],
    )


def _fit_separately(likelihoods: Sequence[Likelihood], is_per_device: BoolArray) -> FloatArray:
    """Estimate the shared entries from a subset, and then fit each device under a weak prior."""
    subset = likelihoods[:_SUBSET_SIZE]
    all_entries = np.ones_like(is_per_device)
    subset_vectors = [
        likelihood.maximize_posterior(
            likelihood.find_initial_vector(), all_entries, likelihood.build_weak_prior()
        )
        for likelihood in subset
    ]
    other_vectors = [likelihood.find_initial_vector() for likelihood in likelihoods[_SUBSET_SIZE:]]
    shared_values = np.median(subset_vectors, axis=0)
    initial_vectors = np.where(is_per_device, subset_vectors + other_vectors, shared_values)
    vectors = np.array(
        [
            likelihood.maximize_posterior(vector, is_per_device, likelihood.build_weak_prior())
            for likelihood, vector in zip(likelihoods, initial_vectors, strict=True)
        ]
    )
    vectors[:, -1] = _estimate_noise_fraction(subset, vectors[:_SUBSET_SIZE], is_per_device)
    return vectors


def _fit_jointly(
    likelihoods: Sequence[Likelihood], vectors: FloatArray, is_per_device: BoolArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Alternately estimate the distribution and refit the devices with it as their prior.

    Returns:
        The refitted vectors, and the mean and the covariance of their distribution.
    """
    mean = vectors[0].copy()
    covariance = np.diag(np.square(abs(np.median(vectors, axis=0)).clip(1e-4)))
    per_device_block = np.ix_(is_per_device, is_per_device)
    for _ in range(_REFIT_COUNT):
        mean[is_per_device], covariance[per_device_block] = _estimate_distribution(
            likelihoods, vectors, is_per_device, covariance[per_device_block]
        )
        prior = Prior(mean, np.linalg.inv(np.linalg.cholesky(covariance))[is_per_device])
        vectors = np.array(
            [
                likelihood.maximize_posterior(vector, is_per_device, prior)
                for likelihood, vector in zip(likelihoods, vectors, strict=True)
            ]
        )
        mean[is_per_device] = vectors.mean(0)[is_per_device]
    return vectors, mean, covariance


def _estimate_noise_fraction(
    likelihoods: Sequence[Likelihood], vectors: FloatArray, is_per_device: BoolArray
) -> float:
    """Refine the step noise fraction by restricted maximum likelihood (REML).

    Plain maximum likelihood underestimates it, as the per-device entries absorb some step noise.
    """
    from scipy.optimize import minimize_scalar  # slow to import

    def compute_deviance(logit: float) -> float:
        log_determinant = 0.0
        residual_sum_of_squares = 0.0
        degrees_of_freedom = 0.0
        for likelihood, vector in zip(likelihoods, vectors, strict=True):
            trial_vector = np.append(vector[:-1], _to_noise_fraction(logit))
            errors, stds, jacobian = likelihood.linearize(trial_vector, is_per_device)
            basis, singular_values, _ = np.linalg.svd(jacobian, full_matrices=False)
            is_identifiable = singular_values > 1e-6 * singular_values[0]
            explained_sum_of_squares = np.square(errors @ basis[:, is_identifiable]).sum()
            residual_sum_of_squares += errors @ errors - explained_sum_of_squares
            log_determinant += 2 * (
                np.log(stds).sum() + np.log(singular_values[is_identifiable]).sum()
            )
            degrees_of_freedom += len(errors) - is_identifiable.sum()
        return log_determinant + degrees_of_freedom * math.log(max(residual_sum_of_squares, 1e-18))

    initial_fraction = vectors[0, -1]
    initial_logit = math.log(initial_fraction / (1 - initial_fraction))
    solution = minimize_scalar(
        compute_deviance,
        bounds=(initial_logit - 0.5, initial_logit + 0.5),
        options={"xatol": 0.01},
    )
    return _to_noise_fraction(solution.x)


def _to_noise_fraction(logit: float) -> float:
    return float(np.clip(1 / (1 + math.exp(-logit)), MIN_NOISE_FRACTION, MAX_NOISE_FRACTION))


def _estimate_distribution(
    likelihoods: Sequence[Likelihood],
    vectors: FloatArray,
    is_per_device: BoolArray,
    covariance: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the covariance of the per-device entries, starting from `covariance`.

    Expectation-maximisation (EM) on the linearised likelihoods separates the variation between
    devices from the estimation error of each device's fit.
    """
    models = [
        likelihood.linearize(vector, is_per_device)
        for likelihood, vector in zip(likelihoods, vectors, strict=True)
    ]
    all_errors = np.concatenate([model.errors for model in models])
    error_variance = max(1e-18, np.square(all_errors).mean())
    information = np.array([model.jacobian.T @ model.jacobian for model in models]) / error_variance
    gradients = np.array([model.jacobian.T @ model.errors for model in models]) / error_variance

    # Only the up and the down entry of the same parameter may be correlated.
    entries = [entry for entry in likelihoods[0].candidate.entries if entry.is_per_device]
    field_names = np.array([entry.field for entry in entries])
    is_same_parameter = field_names[:, None] == field_names

    estimates = vectors[:, is_per_device]
    mean = np.median(estimates, axis=0)
    for _ in range(_EM_ITERATION_COUNT):
        # Expectation: the posterior of each device.
        precision = np.linalg.inv(covariance)
        posterior_covariances = np.linalg.inv(information + precision)
        ascent_directions = (mean - estimates) @ precision - gradients
        corrections = np.einsum("dij,dj->di", posterior_covariances, ascent_directions)
        posterior_means = estimates + corrections
        # Maximisation. The small diagonal term keeps the covariance invertible.
        mean = posterior_means.mean(0)
        covariance = np.cov(posterior_means.T) + posterior_covariances.mean(0)
        covariance = covariance * is_same_parameter + np.diag(1e-8 * mean**2 + 1e-20)
    return mean, covariance
