"""aihwkit's fitting interface: a least-squares fit of selected fields of one pulsed device."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from ohmtorch.analysis.fitting.candidates import clear_dtod_fields
from ohmtorch.analysis.fitting.prediction import (
    FINITE_DIFFERENCE_STEP,
    predict_reads,
    tabulate_steps,
)
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.errors import ArgumentError

__all__ = ["fit_measurements", "model_response"]

type FloatArray = NDArray[np.float64]


@dataclasses.dataclass
class FitParameter:
    """The attributes of `lmfit.Parameter` that scripts use."""

    name: str
    value: Any
    min: float = -math.inf
    max: float = math.inf
    vary: bool = False
    stderr: float | None = None


class FitParameters(dict[str, FitParameter]):
    """The methods of `lmfit.Parameters` that scripts use."""

    def valuesdict(self) -> dict[str, object]:
        """Return each parameter's value by its name."""
        return {name: parameter.value for name, parameter in self.items()}

    def pretty_print(self) -> None:
        """Print one line for each parameter."""
        print(*(f"{name}: {value}" for name, value in self.valuesdict().items()), sep="\n")


@dataclasses.dataclass
class FitResult:
    """The attributes of `lmfit.MinimizerResult` that scripts use.

    Attributes:
        params: The fitted and the fixed parameters.
        residual: The weighted differences between the model and the data.
        chisqr: The sum of the squared residuals.
        redchi: `chisqr` divided by the degrees of freedom.
        success: Whether the solver converged.
        nfev: The number of function evaluations.
        message: The solver's reason for stopping.
    """

    params: FitParameters
    residual: FloatArray
    chisqr: float
    redchi: float
    success: bool
    nfev: int
    message: str


class _Measurement(NamedTuple):
    """One pulse sequence. Both arrays have the shape (devices, reads).

    Attributes:
        pulse_counts: The signed number of pulses before each read.
        reads: The measured weights.
    """

    pulse_counts: NDArray[np.int64]
    reads: FloatArray


def _parse_parameter(name: str, specification: Any) -> FitParameter:
    """Accept a tuple (start, low, high), an `lmfit.Parameter` or a fixed value."""
    if isinstance(specification, tuple):
        start, low, high = specification[:3]
        parameter = FitParameter(name, start, min=low, max=high, vary=True)
    elif hasattr(specification, "vary"):
        parameter = FitParameter(
            name,
            specification.value,
            min=specification.min,
            max=specification.max,
            vary=specification.vary,
        )
    else:
        parameter = FitParameter(name, specification)
    if parameter.vary and not parameter.min < parameter.max:
        raise ArgumentError(
            f"{name} should be (start, low, high) with low below high, got {specification!r}"
        )
    return parameter


def _get_pulsed_device(config: RPUConfig | PulsedDevice) -> PulsedDevice:
    device = config.device if isinstance(config, RPUConfig) else config
    if not isinstance(device, PulsedDevice):
        raise ArgumentError(
            f"only a single pulsed device can be fitted, not {type(device).__name__}"
        )
    return device


def _parse_measurements(
    pulse_data: Any, response_data: Any, max_pulse_count: int
) -> list[_Measurement]:
    """Accept one pair of arrays, or a tuple of pulse arrays and as many response arrays."""
    if not isinstance(pulse_data, tuple):
        return [_parse_measurement(pulse_data, response_data, max_pulse_count)]
    return [
        _parse_measurement(pulses, responses, max_pulse_count)
        for pulses, responses in zip(pulse_data, response_data, strict=True)
    ]


def _parse_measurement(pulse_data: Any, response_data: Any, max_pulse_count: int) -> _Measurement:
    pulses = np.array(pulse_data, np.float64).reshape(len(pulse_data), -1).T
    reads = np.array(response_data, np.float64).reshape(len(response_data), -1).T
    if pulses.shape[1] != reads.shape[1] or len(pulses) not in (1, len(reads)):
        raise ArgumentError(
            f"pulse_data of shape {pulses.T.shape} does not fit response_data of shape "
            f"{reads.T.shape}"
        )
    if not (np.isfinite(pulses).all() and np.isfinite(reads[:, 0]).all()):
        raise ArgumentError("pulse_data and the first row of response_data should be finite")
    pulse_counts = np.sign(pulses) * np.ceil(abs(pulses)).clip(0, max_pulse_count)
    # aihwkit pairs each read with the pulses after it, and `predict_reads` with those before it.
    pulse_counts = np.roll(pulse_counts, 1, axis=1)
    return _Measurement(
        pulse_counts=np.broadcast_to(pulse_counts, reads.shape).astype(np.int64, order="C"),
        reads=reads.copy(),
    )


def _assign_fields(device: PulsedDevice, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        setattr(device, name, value)


def _predict_responses(device: PulsedDevice, measurements: list[_Measurement]) -> list[FloatArray]:
    """Return the noise-free response of shape (reads, devices) for each measurement."""
    step_table = tabulate_steps(device)
    responses = []
    for measurement in measurements:
        traces = [
            predict_reads(step_table, pulse_counts, reads)[0]
            for pulse_counts, reads in zip(measurement.pulse_counts, measurement.reads, strict=True)
        ]
        responses.append(np.stack(traces, 1))
    return responses


def _compute_residuals(
    responses: list[FloatArray], measurements: list[_Measurement], fit_weights: Any
) -> FloatArray:
    """Return all weighted differences as one vector, with 0 for missing reads."""
    if fit_weights is None:
        fit_weights = [1.0] * len(measurements)
    elif (len(measurements) == 1 and np.size(fit_weights) > 1) or np.ndim(fit_weights) == 0:
        fit_weights = [fit_weights]  # these are the weights of a single measurement
    residuals = [
        ((response.T - measurement.reads) * np.ravel(weights)).ravel()
        for response, measurement, weights in zip(responses, measurements, fit_weights, strict=True)
    ]
    return np.nan_to_num(np.concatenate(residuals))


def model_response(
    params: Mapping[str, object],
    pulse_data: Any,
    response_data: Any,
    rpu_config: RPUConfig,
    n_traces: int = 1,
    fit_weights: Any = None,
    verbose: bool = True,
    only_response: bool = False,
) -> FloatArray | list[FloatArray]:
    """Assign `params` to `rpu_config.device` in place, and compare its response with the data.

    Args:
        params: The device's fields; see `parameters` of `fit_measurements`.
        pulse_data: As in `fit_measurements`.
        response_data: As in `fit_measurements`.
        rpu_config: A config with a pulsed device. `update.desired_bl` limits each pulse count.
        n_traces: Unused.
        fit_weights: As in `fit_measurements`.
        verbose: Whether to print the standard deviation of the residuals.
        only_response: Whether to return the noise-free response and not the residuals.

    Returns:
        The vector of weighted residuals, or the response as from `fit_measurements`.
    """
    values = {name: _parse_parameter(name, value).value for name, value in params.items()}
    measurements = _parse_measurements(pulse_data, response_data, rpu_config.update.desired_bl)
    device = _get_pulsed_device(rpu_config)
    _assign_fields(device, values)
    responses = _predict_responses(device, measurements)
    if only_response:
        return responses if isinstance(pulse_data, tuple) else responses[0]
    residuals = _compute_residuals(responses, measurements, fit_weights)
    if verbose:
        print(residuals.std())
    return residuals


def fit_measurements[Config: (RPUConfig, PulsedDevice)](
    parameters: Mapping[str, object],
    pulse_data: Any,
    response_data: Any,
    device_config: Config,
    suppress_device_noise: bool = True,
    max_pulses: int = 1,
    n_traces: int = 1,
    fit_weights: Any = None,
    method: str = "powell",
    verbose: bool = False,
    **fit_kwargs: float,
) -> tuple[FitResult, Config, FloatArray | list[FloatArray]]:
    """Fit fields of a pulsed device to measured pulse responses.

    The mean response is computed and not sampled, and SciPy's `least_squares` minimizes the error.

    Args:
        parameters: Maps each field name to a fixed value or to a tuple (start, low, high).
        pulse_data: The signed number of pulses after each read, of shape (reads,) or
            (reads, devices), or a tuple of such arrays for several measurements.
        response_data: The measured weights, of the same form. NaN marks a missing read.
        device_config: A pulsed device, or a config that has one. It is not modified.
        suppress_device_noise: Whether to zero the device's `*_dtod` and `*_std` fields.
        max_pulses: The limit on the number of pulses between two reads.
        n_traces: Unused.
        fit_weights: The weight of each read, or one such array or number per measurement.
        method: Unused.
        verbose: Whether to print the fitted values.
        **fit_kwargs: `max_nfev` and `tol`, as in lmfit.

    Returns:
        The result, a copy of `device_config` with the fitted values, and its response of shape
        (reads, devices). If `pulse_data` is a tuple, the response is a list of such arrays.

    Raises:
        ArgumentError: If the device is not a single pulsed one, the arrays do not match, no
            parameter is free, or `fit_kwargs` has another option.
    """
    config = copy.deepcopy(device_config)
    device = _get_pulsed_device(config)
    measurements = _parse_measurements(pulse_data, response_data, max_pulses)
    if suppress_device_noise:
        _clear_noise_fields(device)
    params = FitParameters(
        {name: _parse_parameter(name, value) for name, value in parameters.items()}
    )
    free_parameters = [parameter for parameter in params.values() if parameter.vary]
    if not free_parameters:
        raise ArgumentError("parameters should have at least one tuple (start, low, high)")
    if unsupported_options := fit_kwargs.keys() - {"max_nfev", "tol"}:
        raise ArgumentError(
            f"of lmfit's options only max_nfev and tol apply, not {sorted(unsupported_options)}"
        )

    def evaluate_residuals(values: FloatArray) -> FloatArray:
        for parameter, value in zip(free_parameters, values, strict=True):
            parameter.value = float(value)
        _assign_fields(device, params.valuesdict())
        responses = _predict_responses(device, measurements)
        return _compute_residuals(responses, measurements, fit_weights)

    start, low, high = np.array(
        [(parameter.value, parameter.min, parameter.max) for parameter in free_parameters],
        np.float64,
    ).T
    solution = least_squares(
        evaluate_residuals,
        start.clip(low, high),
        bounds=(low, high),
        x_scale="jac",
        diff_step=FINITE_DIFFERENCE_STEP,
        max_nfev=fit_kwargs.get("max_nfev"),
        ftol=fit_kwargs.get("tol", 1e-8),
    )
    residuals = evaluate_residuals(solution.x)  # also assigns the solution to `device`
    inverse_hessian = np.linalg.pinv(solution.jac.T @ solution.jac)
    standard_errors = np.sqrt(np.diag(inverse_hessian) * np.square(residuals).mean())
    for parameter, standard_error in zip(free_parameters, standard_errors.tolist(), strict=True):
        parameter.stderr = standard_error
    if verbose:
        params.pretty_print()
    chi_square = 2 * solution.cost
    result = FitResult(
        params=params,
        residual=residuals,
        chisqr=chi_square,
        redchi=chi_square / max(1, len(residuals) - len(free_parameters)),
        success=solution.success,
        nfev=solution.nfev,
        message=solution.message,
    )
    responses = _predict_responses(device, measurements)
    return result, config, responses if isinstance(pulse_data, tuple) else responses[0]


def _clear_noise_fields(device: PulsedDevice) -> None:
    """Zero the device-to-device and the cycle-to-cycle variation, without logging assignments."""
    clear_dtod_fields(device)
    for field in dataclasses.fields(device):
        if field.name.endswith("_std"):
            vars(device)[field.name] = 0.0
