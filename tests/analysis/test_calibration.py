"""Calibration of input ranges."""

import copy

import pytest
import torch
from support import (
    assert_near,
    get_weight_matrix,
    make_inference_config,
    make_linear_with_weights,
    to_float_tensor,
)
from torch import nn

import ohmtorch as om
from ohmtorch import InputRangeCalibrationType


def make_batches():
    return [((to_float_tensor(x),), {}) for x in ([[1, -4, 2, 0.5], [0, 0, 0, 0]], [[3, -6, 1, 0]])]


def get_input_ranges(model):
    return torch.cat([tile.input_range for tile in model.analog_tiles()])


@pytest.mark.parametrize(
    "calibration_type, expected",
    [
        (InputRangeCalibrationType.MAX, 6),
        (InputRangeCalibrationType.CACHE_QUANTILE, 2.3),
        (InputRangeCalibrationType.MOVING_QUANTILE, 2.05),
        (InputRangeCalibrationType.MOVING_STD, 9.79578),
    ],
)
def test_calibrated_range_matches_reference_value(backend, calibration_type, expected):
    layer = om.AnalogLinear(4, 2, rpu_config=om.InferenceRPUConfig())
    om.calibrate_input_ranges(layer, calibration_type, make_batches(), quantile=0.9)
    settings = layer.rpu_config.pre_post.input_range
    assert layer.training
    assert settings.calibration_info == calibration_type.value
    layer(torch.randn(9, 4))
    assert_near([get_input_ranges(layer).item(), settings.init_value], expected)
    assert layer.rpu_config.forward.noise_management is om.NoiseManagementType.NONE
    assert not layer.analog_module.input_range.requires_grad


def test_each_tile_is_calibrated_on_its_block_of_the_exact_inputs():
    config = om.StandardHWATrainingPreset()
    config.mapping.max_input_size = 2
    model = om.AnalogSequential(*(make_linear_with_weights(torch.eye(4), config) for _ in range(2)))
    parameter = model[1].analog_module.input_range
    om.calibrate_input_ranges(
        model, InputRangeCalibrationType.MAX, [(to_float_tensor([[1, -10, 2, 0]]), "a label")]
    )
    assert_near(get_input_ranges(model), [10, 2, 10, 2])
    assert model[1].analog_module.input_range is parameter
    assert parameter.requires_grad


def test_grouped_convolution_keeps_its_programmed_state():
    layer = om.AnalogConv1d(2, 2, 2, groups=2, rpu_config=om.InferenceRPUConfig()).eval()
    layer.drift_analog_weights(1e5)
    expected = get_weight_matrix(layer)
    om.calibrate_input_ranges(
        layer, InputRangeCalibrationType.MAX, [to_float_tensor([[[1, 2, 3], [-5, 0, 1]]])]
    )
    assert_near(get_input_ranges(layer), [3, 5])
    assert torch.equal(get_weight_matrix(layer), expected)


class ModelWithUnusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Linear(4, 2)
        self.unused = nn.Linear(4, 2)

    def forward(self, x):
        return self.used(x)


def test_a_layer_without_inputs_is_named_and_unchanged():
    model = om.convert_to_analog(ModelWithUnusedLayer(), make_inference_config())
    with pytest.warns(om.OhmtorchWarning, match="unused"):
        om.calibrate_input_ranges(model, InputRangeCalibrationType.MAX, [{"x": torch.ones(4)}])
    assert model.unused.rpu_config == make_inference_config() != model.used.rpu_config


@pytest.mark.parametrize(
    "data, options, message",
    [
        ([], {}, "no analog layer an input"),
        ([torch.ones(4), torch.ones(3)], {}, "shape"),
        ([torch.full((4,), torch.nan)], {}, "not finite"),
        ([torch.ones(4)], {"quantile": 2}, "quantile"),
        ([torch.ones(4)], {"force_all_layers": False}, "noise_management"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(data, options, message):
    config = om.StandardHWATrainingPreset()
    layer = om.AnalogLinear(4, 2, rpu_config=config)
    expected = copy.deepcopy(layer.state_dict())
    with pytest.raises(om.OhmtorchError, match=message):
        om.calibrate_input_ranges(layer, InputRangeCalibrationType.MOVING_QUANTILE, data, **options)
    torch.testing.assert_close(layer.state_dict(), expected)
    assert layer.rpu_config == config
    assert layer.analog_module.host_state.input_observer is None
