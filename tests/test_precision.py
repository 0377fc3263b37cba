"""Devices without float64, such as Apple's MPS, accumulate in float32."""

import torch

import ohmtorch as om
from ohmtorch import precision


def compute_range_and_gradient():
    torch.manual_seed(0)
    layer = om.AnalogLinear(20, 6, rpu_config=om.StandardHWATrainingPreset())
    layer(5 * torch.randn(200, 20)).square().sum().backward()
    input_range = layer.analog_module.input_range
    return input_range.detach(), input_range.grad


def test_mps_gets_float32_accumulators():
    assert precision.get_accumulator_dtype(torch.device("mps")) == torch.float32
    assert precision.get_accumulator_dtype(torch.device("cpu")) == torch.float64


def test_float32_accumulators_give_the_same_input_range(reference_backend, monkeypatch):
    expected = compute_range_and_gradient()
    monkeypatch.setattr(precision, "supports_float64", lambda device: False)
    torch.testing.assert_close(compute_range_and_gradient(), expected)
