"""Programming, drift and compensation of layers, and the writes that discard them."""

import copy
import math

import pytest
import torch
from support import (
    REFERENCE_INPUT,
    REFERENCE_WEIGHTS,
    assert_near,
    get_weight_matrix,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_device,
    make_noiseless_io,
    make_perfect_io,
    run_optimizer_step,
    to_float_tensor,
)
from torch import nn

import ohmtorch as om

DECAY = 0.630957


def make_uniform_drift_model():
    """Build a noise model without noise, under which all devices decay by `DECAY` in 1980 s."""
    return om.StateIndependentNoiseModel(drift_nu_std=0, prog_noise_scale=0, read_noise_scale=0)


def make_drifted_layer(weights=REFERENCE_WEIGHTS, mapping=None, **fields):
    config = make_inference_config(**{"noise_model": make_uniform_drift_model(), **fields})
    config.mapping = mapping or om.MappingParameter(weight_scaling_omega=1.0)
    layer = make_linear_with_weights(weights, config).eval()
    layer.drift_analog_weights(1980.0)
    return layer


def test_drift_never_accumulates_and_is_compensated_in_both_modes(backend):
    layer = make_drifted_layer(mapping=om.MappingParameter(), forward=make_noiseless_io())
    (tile,) = layer.analog_tiles()
    for time, decay in (1980, DECAY), (180, 0.794328), (0, 1.0):
        layer.drift_analog_weights(time)
        assert_near(get_weight_matrix(layer), decay * to_float_tensor(REFERENCE_WEIGHTS))
        assert_near(tile.get_conductances().amax(), 25 * decay, 1e-4)
        assert_near(tile.alpha, 1 / decay)
        assert_near(layer(to_float_tensor([REFERENCE_INPUT])), [0.8625, -1.29])
        assert_near(layer.train()(to_float_tensor([REFERENCE_INPUT])), [0.8625, -1.29])
        layer.eval()
    assert_near(layer.weight, REFERENCE_WEIGHTS, 0)
    layer.drift_analog_weights(1980)
    assert_near(
        layer.get_weights(realistic=True)[0], 0.68 * to_float_tensor(REFERENCE_WEIGHTS), 0.25
    )
    layer.program_analog_weights()
    assert_near(tile.alpha, 1.0)


def test_output_noise_pulls_the_compensation_toward_one(device):
    layer = make_drifted_layer(
        torch.full((256, 256), 0.05), om.MappingParameter(), forward=om.IOParameters()
    )
    factors = []
    for _ in range(10):
        layer.program_analog_weights()
        layer.drift_analog_weights(1980.0)
        factors.append(next(layer.analog_tiles()).alpha.item())
    assert_near(sum(factors) / len(factors), 1.19, 0.015)


def test_pcm_weight_errors_match_reference_values(device):
    weights = torch.rand(256, 256) * 2 - 1
    layer = make_linear_with_weights(weights, make_inference_config(make_noiseless_io())).eval()
    statistics = []
    for operation in layer.program_analog_weights, lambda: layer.drift_analog_weights(3600):
        operation()
        actual = get_weight_matrix(layer).to(weights.device)
        slope = (actual * weights).sum() / weights.square().sum()
        statistics += [slope, (actual - slope * weights).std()]
    statistics.append(next(layer.analog_tiles()).alpha)
    expected = to_float_tensor([0.994, 0.0365, 0.771, 0.044, 1.29])
    assert_near(torch.stack(statistics) / expected, 1.0, 0.03)


class FirstRowDriftModel(om.BaseNoiseModel):
    """Each tile's first output halves, and its others keep their weights."""

    def apply_programming_noise_to_conductance(self, g_target):
        return 0.9 * g_target

    def apply_drift_noise_to_conductance(self, g_prog, drift_noise_param, t_inference):
        return torch.cat([g_prog[:1] / 2, g_prog[1:]])


class SingleProbeCompensation(om.BaseDriftCompensation):
    def get_readout_tensor(self, in_size):
        return torch.ones(1, in_size)

    def readout(self, out_tensor):
        return out_tensor.abs().max()


class OverriddenPerColumnCompensation(om.PerColumnDriftCompensation):
    """It overrides `readout`, so it is run tile by tile."""

    def readout(self, out_tensor):
        return super().readout(out_tensor)


@pytest.mark.parametrize(
    "compensation, gains",
    [
        (None, [0.45, 0.9]),
        (om.GlobalDriftCompensation(), [0.6, 1.2]),
        (om.GlobalDriftCompensationWithExactReference(), [2 / 3, 4 / 3]),
        (om.PerColumnDriftCompensation(), [0.9, 0.9]),
        (OverriddenPerColumnCompensation(), [0.9, 0.9]),
        (SingleProbeCompensation(), [0.45, 0.9]),
    ],
)
def test_compensations_act_on_each_tile_of_a_grouped_convolution(backend, compensation, gains):
    config = make_inference_config(
        noise_model=FirstRowDriftModel(), drift_compensation=compensation
    )
    config.mapping.max_input_size = 2
    layer = om.AnalogConv1d(6, 4, 1, groups=2, bias=False, rpu_config=config).eval()
    layer.set_weights(torch.full((4, 3), 0.5))
    layer.drift_analog_weights(1.0)
    assert_near(layer(torch.ones(6, 1)), 1.5 * to_float_tensor(gains * 2))


def write_through_data(layer):
    layer.weight.data.mul_(-1)


def write_by_optimizer_step(layer):
    layer.weight.grad = 2 * layer.weight.detach()
    torch.optim.SGD([layer.weight], lr=1.0).step()


WEIGHT_WRITES = {
    "data": write_through_data,
    "step": write_by_optimizer_step,
    "set": lambda layer: layer.set_weights(-to_float_tensor(REFERENCE_WEIGHTS)),
    "load": lambda layer: layer.load_state_dict({"weight": -to_float_tensor(REFERENCE_WEIGHTS)}),
    "edited checkpoint": lambda layer: layer.load_state_dict(
        layer.state_dict() | {"weight": -to_float_tensor(REFERENCE_WEIGHTS)}
    ),
}


@pytest.mark.parametrize("omega", [0.0, 0.7])
@pytest.mark.parametrize("write", WEIGHT_WRITES)
def test_weight_write_discards_programmed_state(backend, write, omega):
    layer = make_drifted_layer(mapping=om.MappingParameter(weight_scaling_omega=omega))
    for _ in range(3):
        layer(torch.eye(4))
    WEIGHT_WRITES[write](layer)
    assert_near(layer(torch.eye(4)).T, -to_float_tensor(REFERENCE_WEIGHTS))
    assert_near(get_weight_matrix(layer), -to_float_tensor(REFERENCE_WEIGHTS))
    layer.drift_analog_weights(1980)
    assert_near(get_weight_matrix(layer), -DECAY * to_float_tensor(REFERENCE_WEIGHTS))


@pytest.mark.slow_to_compile
def test_a_network_trained_with_pulses_drifts_and_keeps_its_devices(backend):
    config = om.build_config("ttv2", make_noiseless_device(), make_perfect_io())
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config).eval()
    with pytest.raises(om.ConfigError, match="noise_model"):
        layer.drift_analog_weights(1980)
    (tile,) = layer.analog_tiles()
    hidden_parameters = tile.get_hidden_parameters()
    layer.program_analog_weights(make_uniform_drift_model())
    layer.drift_analog_weights(1980)
    assert_near(get_weight_matrix(layer), DECAY * to_float_tensor(REFERENCE_WEIGHTS))
    assert_near(layer(torch.eye(4)).T, REFERENCE_WEIGHTS)
    torch.testing.assert_close(tile.get_hidden_parameters(), hidden_parameters)
    write_through_data(layer)
    assert_near(get_weight_matrix(layer), -to_float_tensor(REFERENCE_WEIGHTS))
    layer.drift_analog_weights(1980)
    run_optimizer_step(
        layer.train(), torch.optim.SGD(layer.parameters(), lr=1e-6), torch.ones(1, 4)
    )
    assert_near(get_weight_matrix(layer), -to_float_tensor(REFERENCE_WEIGHTS), 0.01)


def test_tiles_of_a_split_layer_drift_independently():
    config = make_inference_config(
        noise_model=make_uniform_drift_model(), mapping=om.MappingParameter(max_input_size=2)
    )
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config).eval()
    weights = to_float_tensor(REFERENCE_WEIGHTS)
    left, right = layer.analog_tiles()
    right.drift_weights(1980)
    assert_near(get_weight_matrix(layer), weights * to_float_tensor([1, 1, DECAY, DECAY]))
    layer.drift_analog_weights(1980)
    right.set_weights(weights[:, 2:])
    assert_near(get_weight_matrix(layer), weights * to_float_tensor([DECAY, DECAY, 1, 1]))
    assert_near(layer(torch.eye(4)).T, weights)
    left.program_weights(from_reference=False)
    assert_near(layer.weight, weights * to_float_tensor([DECAY, DECAY, 1, 1]))


def test_drift_reprograms_only_after_noise_model_edit():
    layer = make_drifted_layer(noise_model=om.PCMLikeNoiseModel(read_noise_scale=0))
    first = get_weight_matrix(layer)
    layer.drift_analog_weights(1980)
    assert torch.equal(get_weight_matrix(layer), first)
    layer.rpu_config.noise_model.prog_noise_scale = 0
    layer.rpu_config.noise_model.drift_scale = 0
    layer.drift_analog_weights(1980)
    assert_near(get_weight_matrix(layer), REFERENCE_WEIGHTS)


@pytest.mark.parametrize("copy_method", ["state_dict", "deepcopy", "inference mode"])
def test_copy_of_programmed_layer_drifts_identically(device, copy_method):
    layer = om.AnalogLinear(6, 5, rpu_config=om.StandardHWATrainingPreset()).eval()
    with torch.inference_mode(copy_method == "inference mode"):
        layer.drift_analog_weights(60)
    duplicate = copy.deepcopy(layer)
    if copy_method == "state_dict":
        duplicate = om.AnalogLinear(6, 5, rpu_config=om.StandardHWATrainingPreset()).eval()
        duplicate.load_state_dict(layer.state_dict())
    results = []
    for model in layer, duplicate:
        torch.manual_seed(1)
        before = model(torch.ones(6))
        model.drift_analog_weights(1e6)
        results.append([before, model(torch.ones(6))])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    "time, training, message",
    [
        (-1, False, "t_inference"),
        (math.nan, False, "nan"),
        (2e5, False, "1 to 172800 s"),
        (1, True, "eval"),
    ],
)
def test_rejected_drift_leaves_state_unchanged(time, training, message):
    noise_models = om.PCMLikeNoiseModel(), om.ReRamWan2022NoiseModel()
    configs = [make_inference_config(noise_model=noise_model) for noise_model in noise_models]
    model = om.AnalogSequential(*(om.AnalogLinear(3, 3, True, config) for config in configs))
    model.eval()[1].train(training)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(om.OhmtorchError, match=message):
        model.drift_analog_weights(time)
    torch.testing.assert_close(model.state_dict(), before)


def test_layer_without_noise_model_is_skipped():
    exact_layer = make_linear_with_weights(REFERENCE_WEIGHTS, om.FloatingPointRPUConfig())
    config = make_inference_config(noise_model=make_uniform_drift_model())
    model = nn.Sequential(exact_layer, make_linear_with_weights([[1.0, 1.0]], config)).eval()
    om.program_analog_weights(model)
    om.drift_analog_weights(model, 1980)
    assert_near(get_weight_matrix(exact_layer), REFERENCE_WEIGHTS, 0)
    assert_near(get_weight_matrix(model[1]), DECAY)


def test_rounding_comes_before_programming():
    modifier = om.WeightModifierParameter(res=0.25, enable_during_test=True, type="Discretize")
    layer = make_drifted_layer(modifier=modifier, drift_compensation=None)
    assert_near(layer(torch.eye(4))[:, 0], DECAY * to_float_tensor([0.45, -0.45, 0.9, 0]))
