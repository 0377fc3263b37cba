"""Random faults and measured fault maps."""

import pytest
import torch
from support import (
    assert_mean,
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_zero_noise_model,
)

import ohmtorch as om
from ohmtorch import Fault


def test_random_faults_match_their_probabilities_and_change_at_each_programming(backend):
    config = make_inference_config(faults=om.FaultParameter(0.1, 0.2, 0.3))
    config.noise_model.g_converter = om.SinglePairConductanceConverter(25, 1)
    layer = make_linear_with_weights(torch.rand(30, 40), config).eval()
    layer.drift_analog_weights(1e6)
    tile = next(layer.analog_tiles())
    faults = tile.get_faults()
    conductances = tile.get_conductances()
    assert_mean(torch.nn.functional.one_hot(faults.flatten()), [0.4, 0.1, 0.2, 0.3])
    assert_mean((faults[0] == faults[1]).flatten(), 0.3)
    for fault, microsiemens in (Fault.LOW, 1), (Fault.HIGH, 25), (Fault.OPEN, 0):
        assert (conductances[faults == fault] == microsiemens).all()
    layer.drift_analog_weights(1.0)
    assert tile.get_faults().equal(faults)
    layer.program_analog_weights()
    assert not tile.get_faults().equal(faults)


def test_fault_map_applies_to_its_tile_until_it_is_cleared(device, reference_backend):
    model = make_zero_noise_model(g_converter=om.SinglePairConductanceConverter(25, 5))
    config = make_inference_config(noise_model=model, drift_compensation=None)
    config.mapping.max_input_size = 4
    layer = make_linear_with_weights([[0.5, 0.5, 0.5, 1.0] * 2], config)
    x = torch.eye(8)
    tile = list(layer.analog_tiles())[1]
    faults = [[[Fault.LOW, Fault.OPEN, 0, 0]], [[0, 0, Fault.HIGH, 0]]]
    tile.set_faults(faults)
    expected = [0.5, 0.5, 0.5, 1, 0, -0.25, -0.5, 1]
    assert_near(layer(x), expected)
    layer.eval().drift_analog_weights(1e3)
    assert_near(layer(x), expected)
    assert tile.get_faults().tolist() == faults
    tile.set_faults(None)
    assert_near(layer(x), layer.weight)


def test_training_draws_faults_per_call_and_reuses_them_in_backward(reference_backend):
    layer = make_linear_with_weights(
        torch.rand(6, 6) + 1, make_inference_config(faults=om.FaultParameter(0.3))
    )
    x = torch.eye(6, requires_grad=True)
    y = layer(x)
    y.backward(torch.eye(6))
    assert_near(x.grad, y.T)
    assert (y == 0).any()
    assert not layer(x).equal(y)
    assert_near(layer.eval()(x), layer.weight.T)


@pytest.mark.parametrize(
    "faults, message",
    [
        (torch.zeros(2, 3), r"shape \(2, 2, 3\)"),
        (torch.full((2, 2, 3), 4), "values of Fault"),
        (torch.ones(2, 2, 3, dtype=torch.bool), "values of Fault"),
    ],
)
def test_invalid_fault_map_is_rejected(reference_backend, faults, message):
    with pytest.raises(om.ArgumentError, match=message):
        om.InferenceTile(2, 3).set_faults(faults)


def test_fault_map_is_rejected_after_the_device_count_changes(reference_backend):
    tile = om.InferenceTile(2, 3)
    tile.set_faults(torch.ones(2, 2, 3))
    tile.rpu_config.slicing = om.SlicingParameter(8, 2)
    with pytest.raises(om.ConfigError, match="set_faults"):
        tile(torch.ones(3))
