"""The outputs of a programmed layer in training mode, and after edits of its config."""

import copy

import pytest
import torch
from kinds import assert_exactly_equal
from support import (
    assert_moments,
    assert_near,
    make_inference_config,
    make_noiseless_io,
)

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")
YEAR_SECONDS = 3e7
CIRCUITS = {
    "plain": {},
    "faults": {"faults": om.FaultParameter(stuck_low=0.2)},
    "slices": {"slicing": om.SlicingParameter(bits=7, slices=2)},
}


def make_drifted_layer(circuit="plain", **fields):
    config = make_inference_config(make_noiseless_io(), **CIRCUITS[circuit], **fields)
    config.mapping.max_output_size = 4
    layer = om.AnalogLinear(40, 8, False, config).eval()
    layer.drift_analog_weights(YEAR_SECONDS)
    return layer


def read_matrix(layer):
    return layer(torch.eye(layer.in_features)).T.detach()


@pytest.mark.parametrize("circuit", CIRCUITS)
def test_training_mode_reads_the_same_devices_and_compensation(device, circuit):
    modifier = om.WeightModifierParameter(res=8, quantization_type="DiscretizePerChannel")
    layer = make_drifted_layer(circuit, modifier=modifier)
    expected = read_matrix(layer)
    assert_near(read_matrix(layer.train()), expected, 0)
    assert_near(next(layer.analog_tiles()).forward(torch.eye(40)).T, expected[:4])
    inputs = torch.ones(40, requires_grad=True)
    assert_near(torch.autograd.grad(layer(inputs).sum(), inputs)[0], expected.sum(0))


@pytest.mark.parametrize("circuit", CIRCUITS)
def test_a_modifier_adds_its_noise_to_the_programmed_weights(device, circuit):
    modifier = om.WeightModifierParameter(1e-3, type="AddNormal", rel_to_actual_wmax=False)
    layer = make_drifted_layer(circuit, modifier=modifier, drift_compensation=None)
    expected = read_matrix(layer)
    assert_moments((read_matrix(layer.train()) - expected).flatten(), 0.0, 1e-3)


@pytest.mark.parametrize("circuit", CIRCUITS)
def test_an_edit_of_the_compensation_applies_to_the_same_devices(device, circuit):
    layer = make_drifted_layer(circuit)
    compensated = read_matrix(layer)
    drifted, _ = layer.get_weights()
    layer.rpu_config.drift_compensation = None
    assert_near(read_matrix(layer), drifted)
    layer.rpu_config.drift_compensation = om.GlobalDriftCompensation()
    assert_near(read_matrix(layer), compensated)
    exponents = next(layer.analog_tiles()).drift_noise_parameters
    layer.rpu_config.drift_compensation = om.PerColumnDriftCompensation()
    layer.drift_analog_weights(YEAR_SECONDS)
    assert next(layer.analog_tiles()).alpha.shape == (4,)
    assert_exactly_equal(next(layer.analog_tiles()).drift_noise_parameters, exponents)


def test_a_loaded_state_follows_the_configs_compensation():
    compensated = make_drifted_layer()
    uncompensated = make_drifted_layer(drift_compensation=None)
    expected = read_matrix(compensated)
    uncompensated.load_state_dict(compensated.state_dict())
    assert_near(read_matrix(uncompensated), compensated.get_weights()[0])
    compensated.load_state_dict(uncompensated.state_dict())
    assert_near(read_matrix(compensated), expected)


def make_fixed_exponent_model(exponent):
    return om.StateIndependentNoiseModel(
        prog_noise_scale=0, read_noise_scale=0, drift_nu_mean=exponent, drift_nu_std=0
    )


def test_an_edit_of_the_noise_model_applies_at_the_same_time(device):
    layer = make_drifted_layer(drift_compensation=None)
    next(layer.analog_tiles()).drift_weights(0.0)
    layer = copy.deepcopy(layer)
    layer.rpu_config.noise_model = make_fixed_exponent_model(0.1)
    decays = torch.tensor([1.0, (1 + YEAR_SECONDS / 20) ** -0.1]).repeat_interleave(4)
    assert_near(read_matrix(layer), decays[:, None] * layer.weight)
    layer.rpu_config.noise_model = None
    assert_near(read_matrix(layer), layer.weight)


def test_a_noise_model_that_cannot_reach_the_time_raises_until_the_next_drift():
    layer = make_drifted_layer()
    layer.rpu_config.noise_model = om.ReRamWan2022NoiseModel()
    for _ in range(2):
        with pytest.raises(om.OhmtorchError, match="t_inference"):
            read_matrix(layer)
    layer.drift_analog_weights(1.0)
    assert (read_matrix(layer) - layer.weight).abs().max() < 0.1
