"""Noise models and converters, on tensors and in kernels. Expected values: aihwkit 1.2.0."""

import math

import pytest
import torch
from support import (
    assert_moments,
    assert_near,
    get_weight_matrix,
    make_inference_config,
    make_linear_with_weights,
    to_float_tensor,
)

import ohmtorch as om

DRIFT_TABLE = {
    "g_lst": [0, 10, 25],
    "nu_mean_lst": [0.08, 0.05, 0.03],
    "nu_std_lst": [0.03, 0.02, 0.01],
}
WEIGHTS = to_float_tensor([[-1, -0.4, 0, 0.1, 0.5]])


def measure_noise_response(method, *arguments):
    """Return the result when all normal samples are 0, and its change when they are all 1."""
    results = []
    for normal in 0.0, 1.0:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "randn_like", lambda g, normal=normal: torch.full_like(g, normal))
            results.append(method(*arguments).item())
    return results[0], results[1] - results[0]


@pytest.mark.parametrize(
    "model, g, expected",
    [
        (om.PCMLikeNoiseModel(), 2.5, (0.448249, 0.06009, 0.022882, 1.829262, 0.342609)),
        (om.PCMLikeNoiseModel(), 12.5, (0.952705, 0.049, 0.008, 9.689107, 0.637495)),
        (om.PCMLikeNoiseModel(g_max=50), 25, (1.90541, 0.049, 0.008, 19.378214, 1.274989)),
        (
            om.CustomDriftPCMLikeNoiseModel(DRIFT_TABLE),
            5,
            (0.609556, 0.065, 0.025, 3.566325, 0.425672),
        ),
        (om.HermesNoiseModel(), 1.035, (0.381319, 0.097735, 0.02935, 0.805507, 0.106502)),
        (om.HermesNoiseModel(), 10.35, (0.991013, 0.0564, 0.009, 8.955997, 0.703013)),
        (
            om.HermesNoiseModel(num_devices=1),
            0.5175,
            (0.268718, 0.097735, 0.033649, 0.388089, 0.04949),
        ),
        (
            om.HermesNoiseModel(num_devices=1),
            5.175,
            (0.865313, 0.0564, 0.012075, 4.383174, 0.446478),
        ),
        (om.StateIndependentNoiseModel(), 12.5, (0.2, 0.1, 0.05, 7.432624, 1.416585)),
    ],
)
def test_power_law_models_match_aihwkit(model, g, expected):
    g = torch.tensor(g, dtype=torch.float64)
    exponent_mean, exponent_std = measure_noise_response(model.generate_drift_coefficients, g)
    drifted, read_std = measure_noise_response(
        model.apply_drift_noise_to_conductance, g, to_float_tensor(exponent_mean), 3600
    )
    _, programming_std = measure_noise_response(model.apply_programming_noise_to_conductance, g)
    assert_near([programming_std, exponent_mean, exponent_std, drifted, read_std], expected)


def measure_programming_std(model, g):
    g = torch.tensor(g, dtype=torch.float64)
    return measure_noise_response(model.apply_programming_noise_to_conductance, g)[1]


def measure_drift(model, g, time):
    """Return the mean and the standard deviation of the conductance at `time`."""
    g = torch.tensor(g, dtype=torch.float64)
    return measure_noise_response(model.apply_drift_noise_to_conductance, g, g, time)


def test_wan_model_matches_aihwkit():
    model = om.ReRamWan2022NoiseModel()
    assert_near(measure_programming_std(model, 12.5), 2.022938)
    assert_near(measure_drift(model, 12.5, 0)[1], 2.022938)
    assert_near(measure_drift(model, 12.5, 86400)[1], 3.909)
    assert_near(measure_drift(model, 12.5, 172800)[1], 3.929125)
    assert_near(measure_drift(model, 12.5, 86400**0.5)[1], (2.022938 + 3.909) / 2)


def test_cmo_model_matches_aihwkit():
    model_class = om.ReRamCMONoiseModel
    assert_near(measure_programming_std(model_class(), 50), 0.054251)
    assert_near(measure_programming_std(model_class(acceptance_range=2), 50), 0.575732)
    assert_near(measure_drift(model_class(read_noise_scale=0), 50, 3600), [49.27119, 0.755851])
    assert_near(measure_drift(model_class(drift_scale=0), 50, 3600), [50, 0.217502])
    assert measure_drift(model_class(), 50, 0) == (50, 0)


CONVERTERS = {
    "single pair": (
        om.SinglePairConductanceConverter(g_min=1),
        [[1, 1, 1, 3.4, 13], [25, 10.6, 1, 1, 1]],
    ),
    "dual pair": (
        om.DualPairConductanceConverter([1, 3]),
        [[0, 0, 0, 10, 25], [25, 25, 0, 0, 0], [0, 0, 0, 0, 8.333333], [25, 5, 0, 0, 0]],
    ),
    "custom pair": (
        om.CustomPairConductanceConverter([2], [[0, 10, 20], [20, 10, 0]]),
        [[0, 6, 10, 11, 15], [20, 14, 10, 9, 5]],
    ),
    "single device": (om.SingleDeviceConductanceConverter(), [[9, 40.68, 61.8, 67.08, 88.2]]),
    "fusion": (om.FusionConductanceConverter(), [[40, 16, 0, 4, 20]]),
}


@pytest.mark.parametrize("name", CONVERTERS)
def test_conductances_match_aihwkit_and_round_trip(backend, name):
    converter, expected = CONVERTERS[name]
    zero_scales = {"prog_noise_scale": 0, "read_noise_scale": 0, "drift_scale": 0}
    config = make_inference_config(
        noise_model=om.PCMLikeNoiseModel(g_converter=converter, **zero_scales)
    )
    layer = make_linear_with_weights(WEIGHTS, config).eval()
    layer.drift_analog_weights(100.0)
    assert_near(next(layer.analog_tiles()).get_conductances(), expected, 2e-5)
    assert_near(get_weight_matrix(layer), WEIGHTS)
    for constant_weights in torch.zeros(2, 3), torch.full((2, 3), 0.7):
        assert_near(
            converter.convert_back_to_weights(*converter.convert_to_conductances(constant_weights)),
            constant_weights,
        )


class UserNoiseModel(om.PCMLikeNoiseModel):
    """A user-defined subclass, which runs on tensors tile by tile instead of in a kernel."""

    def __init__(self, label):
        super().__init__()
        self.label = label


MODELS = {
    "pcm": om.PCMLikeNoiseModel(g_converter=om.NPairConductanceConverter([1, 2], g_min=0.5)),
    "custom": om.CustomDriftPCMLikeNoiseModel(DRIFT_TABLE),
    "hermes": om.HermesNoiseModel(),
    "independent": om.StateIndependentNoiseModel(),
    "wan": om.ReRamWan2022NoiseModel(),
    "cmo": om.ReRamCMONoiseModel(),
    "subclass": UserNoiseModel("any attribute"),
}


@pytest.mark.parametrize("name", MODELS)
def test_layer_drift_matches_the_model_on_tensors(backend, scale_sample_count, name):
    model = MODELS[name]
    weights = to_float_tensor([-0.1, 0.02, 0.5]).repeat(scale_sample_count(1600), 1)
    weights[0, :2] = to_float_tensor([2.0, -2.0])
    layer = make_linear_with_weights(
        weights, make_inference_config(noise_model=model, drift_compensation=None)
    )
    layer.replace_rpu_config(
        make_inference_config(noise_model=model, mapping=om.MappingParameter(max_output_size=0))
    )
    layer.eval().program_analog_weights()
    programmed = get_weight_matrix(layer).to(weights.device)
    layer.drift_analog_weights(5000.0)

    def repeat_rows(matrix):
        return torch.cat([matrix, matrix[1:].repeat(20, 1)])

    drift_parameters = next(layer.analog_tiles()).drift_noise_parameters
    pairs = (
        (programmed, model.apply_programming_noise(repeat_rows(weights))[0]),
        (
            get_weight_matrix(layer),
            model.apply_drift_noise(
                repeat_rows(programmed), [*map(repeat_rows, drift_parameters)], 5000
            ),
        ),
    )
    for actual, reference in pairs:
        assert_moments(actual[1:], reference[1:].mean(0), reference[1:].std(0))


def test_apply_noise_at_time_zero_only_programs():
    model = om.StateIndependentNoiseModel()
    weights = torch.ones(4000, 1)
    # The device with the target 0 gets a normal error that is clamped at 0.
    reset_mean = 0.2 / math.sqrt(2 * math.pi)
    reset_variance = 0.04 * (0.5 - 1 / (2 * math.pi))
    expected_std = math.sqrt(0.04 + reset_variance) / 25
    assert_moments(model.apply_noise(weights, 0), 1 - reset_mean / 25, expected_std)
    assert model.apply_noise(weights, 1980).mean() < 0.7


def test_g_max_of_model_and_converter_stay_equal():
    model = om.PCMLikeNoiseModel(g_converter=om.SinglePairConductanceConverter(50))
    assert model.g_max == 50
    model.g_max = 30
    assert model.g_converter.g_max == 30


@pytest.mark.parametrize(
    "create_settings, message",
    [
        (lambda: om.PCMLikeNoiseModel(drift_scal=1), "drift_scale"),
        (lambda: om.PCMLikeNoiseModel(t_0=0), "t_0"),
        (lambda: om.HermesNoiseModel(g_max=25), "20.7"),
        (lambda: om.CustomDriftPCMLikeNoiseModel(DRIFT_TABLE, g_max=30), "cover"),
        (lambda: om.ReRamCMONoiseModel(g_min=100), "g_min"),
        (lambda: om.DualPairConductanceConverter([1]), "two factors"),
        (lambda: om.CustomPairConductanceConverter([1], [[0, 9, 20], [20, 0, 0]]), "misses"),
    ],
)
def test_invalid_settings_are_rejected(create_settings, message):
    with pytest.raises(om.ConfigError, match=message):
        create_settings()
