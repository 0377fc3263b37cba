"""The drift that a device config defines, without a noise model."""

import pytest
import torch
from support import (
    assert_near,
    make_noiseless_device,
    make_perfect_io,
    run_optimizer_step,
)

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")


def read_matrix(layer):
    return layer(torch.eye(layer.in_features)).T.detach()


@pytest.mark.parametrize("algorithm", ["sgd", "ttv2", "floating-point"])
def test_device_drift_is_measured_from_the_last_write(device, algorithm):
    if algorithm == "floating-point":
        config = om.FloatingPointRPUConfig()
        config.device.drift.nu = 0.1
    else:
        config = om.build_config(
            algorithm, make_noiseless_device(drift=om.DriftParameter(nu=0.1), dw_min=0.01)
        )
        config.forward = make_perfect_io()
    layer = om.AnalogLinear(40, 8, False, config).eval()
    weights = read_matrix(layer)
    for time in 1e4, 1e4, 1e6, 10.0, 1.0:
        layer.drift_analog_weights(time)
        assert_near(read_matrix(layer), weights * time**-0.1)
    run_optimizer_step(
        layer, torch.optim.SGD(layer.parameters(), lr=0.5), torch.randn(50, 40), torch.mean
    )
    weights = read_matrix(layer)
    table = om.sweep(layer, lambda trial: read_matrix(trial).norm() / weights.norm(), [100.0])
    assert_near(table["mean"], 100**-0.1)
    layer.drift_analog_weights(100.0)
    assert_near(read_matrix(layer), weights * 100**-0.1)


def test_sensitivity_drifts_one_layer_at_a_time():
    config = om.SingleRPUConfig(
        make_noiseless_device(drift=om.DriftParameter(nu=0.5)), make_perfect_io()
    )
    model = om.AnalogSequential(*(om.AnalogLinear(1, 1, False, config) for _ in range(2)))
    for layer in model:
        layer.set_weights([[1.0]])
    table = om.sensitivity(model, lambda trial: trial(torch.ones(1)), 4.0)
    assert_near(table["mean"], 0.5)


def test_two_drift_models_or_none_raise():
    config = om.SingleRPUConfig(make_noiseless_device(drift=om.DriftParameter(nu=0.1)))
    config.noise_model = om.PCMLikeNoiseModel()
    for layer, cause in (
        (om.AnalogLinear(2, 2, True, config), "both"),
        (om.AnalogLinear(2, 2), "no"),
    ):
        with pytest.raises(om.ConfigError, match=f"{cause} .*noise_model|noise_model {cause}"):
            layer.eval().drift_analog_weights(1.0)
