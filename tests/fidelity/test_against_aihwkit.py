"""Compares ohmtorch with the statistics and defaults that `record.py` measured on aihwkit 1.2.0."""

import contextlib
import importlib
import json
import math

import pytest
from fidelity.record import DEFAULTS_PATH, STATISTICS_PATH, serialize_settings

import ohmtorch

ohmtorch.compat.install()
scenarios = importlib.import_module("fidelity.scenarios")  # imports `aihwkit`

RECORDED_STATISTICS = json.loads(STATISTICS_PATH.read_text())
RECORDED_DEFAULTS = json.loads(DEFAULTS_PATH.read_text())
TRIAL_COUNT = 100
MAX_Z_SCORE = 4.5
#: Field paths with these prefixes are compared only if aihwkit's config has them too.
OPTIONAL_FIELD_PREFIXES = (
    # Every ohmtorch config has these groups, and its modifier also has aihwkit-lightning's fields.
    ".modifier",
    ".clip",
    ".remap",
    ".noise_model",
    ".drift_compensation",
    ".slicing",
    ".faults",
    ".wires",
    # This is a class attribute in aihwkit.
    ".forward.split_mode_bit_shift",
)
#: Readout fields that aihwkit lacks.
OHMTORCH_ONLY_FIELD_SUFFIXES = (".inp_slice_bits", ".inp_analog_sum", ".adc")
#: These scenarios are too slow on the reference back end.
COMPILED_ONLY_PREFIXES = ("linear", "convolution", "standard error")
#: Of those, these run without --thorough.
QUICK_SUFFIXES = (": sgd", ": tiki-taka", ": ttv2", ": agad", ": mp", "standard error")


def generate_cases():
    """Yield (scenario name, use_compiled_backend).

    Compilation dominates the time of a small scenario, so by default it runs only on the
    reference back end.
    """
    for name in scenarios.SCENARIOS:
        is_compiled_only = name.startswith(COMPILED_ONLY_PREFIXES)
        if not is_compiled_only:
            marks = pytest.mark.thorough if name.endswith("power, reference") else ()
            yield pytest.param(name, False, id=f"{name}, reference back end", marks=marks)
        is_quick = (
            is_compiled_only
            and name.endswith(QUICK_SUFFIXES)
            and not name.startswith("convolution: mp")
        )
        yield pytest.param(name, True, id=name, marks=() if is_quick else pytest.mark.thorough)


def compute_z_score(actual, expected):
    """Return the distance of two (mean, standard error) pairs, in combined standard errors."""
    actual_mean, actual_error = actual
    expected_mean, expected_error = expected
    # The last two terms cover the rounding of recorded values, and statistics without noise.
    scale = math.hypot(actual_error, expected_error) + 1e-5 * abs(expected_mean) + 1e-12
    return abs(actual_mean - expected_mean) / scale


@pytest.mark.parametrize("name, use_compiled_backend", list(generate_cases()))
def test_statistics_agree_within_sampling_error(device, name, use_compiled_backend):
    with contextlib.nullcontext() if use_compiled_backend else ohmtorch.use_backend("torch"):
        actual = scenarios.estimate_statistics(name, TRIAL_COUNT, device)
    expected = RECORDED_STATISTICS[name]
    assert actual.keys() == expected.keys()
    z_scores = {key: compute_z_score(actual[key], expected[key]) for key in expected}
    # The negated comparison also selects NaN.
    outliers = {key: z_score for key, z_score in z_scores.items() if not z_score < MAX_Z_SCORE}
    assert outliers == {}


def flatten_json(value, path=""):
    """Return {dotted path: leaf value}, with floats rounded to nine decimals."""
    if not isinstance(value, dict | list):
        return {path: round(value, 9) if isinstance(value, float) else value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    leaves = {}
    for key, child in children:
        leaves |= flatten_json(child, f"{path}.{key}")
    return leaves


@pytest.mark.parametrize("name", RECORDED_DEFAULTS)
def test_defaults_match_aihwkit(name):
    expected = flatten_json(RECORDED_DEFAULTS[name])
    if ".noise_model" in expected:
        # An intended difference: a pulsed device on an inference config is trained with pulses.
        expected[".update.pulse_type"] = "StochasticCompressed"
    settings = scenarios.DEFAULT_FACTORIES[name]()
    actual = {
        path: value
        for path, value in flatten_json(serialize_settings(settings)).items()
        if not path.endswith(OHMTORCH_ONLY_FIELD_SUFFIXES)
        and (path in expected or not path.startswith(OPTIONAL_FIELD_PREFIXES))
    }
    assert actual == expected
