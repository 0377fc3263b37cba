"""aihwkit's low-level tile interface."""

import copy
import importlib
import pickle

import pytest
import torch
from support import (
    DETERMINISTIC_PULSES,
    assert_near,
    make_noiseless_device,
    make_perfect_read_config,
)

import ohmtorch as om

om.compat.install()
importlib.import_module("aihwkit")
pytestmark = pytest.mark.usefixtures("reference_backend")

WEIGHTS = [[0.5, -0.25, 0.125], [0.0, 0.25, -0.5]]
LEARNING_RATE = 2**-4
#: A lifetime of 2 halves the weights in each decay step.
CONFIG_FACTORIES = {
    "pulsed": lambda: make_perfect_read_config(
        make_noiseless_device(dw_min=2**-6, lifetime=2.0, reset_std=0.0),
        pulse_type=DETERMINISTIC_PULSES,
    ),
    "floating-point": lambda: om.FloatingPointRPUConfig(om.FloatingPointDevice(lifetime=2.0)),
    "inference": lambda: om.InferenceRPUConfig(
        om.IdealDevice(lifetime=2.0), make_perfect_read_config().forward
    ),
}


def make_tile(kind="floating-point", *args, **kwargs):
    config = CONFIG_FACTORIES[kind]()
    config.update.update_bl_management = False
    config.update.update_management = False
    if kind == "pulsed":
        config.update.desired_bl = 4
    tile = config.tile_class(2, 3, config, *args, **kwargs)
    tile.set_weights(WEIGHTS)
    tile.set_learning_rate(LEARNING_RATE)
    return tile


def transpose_if(condition, matrix):
    return matrix.T if condition else matrix


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double])
@pytest.mark.parametrize("kind", CONFIG_FACTORIES)
def test_forward_backward_update_and_decay_are_exact_in_each_dtype(device, kind, dtype):
    tile = make_tile(kind).to(dtype)
    weights = torch.tensor(WEIGHTS, dtype=dtype)
    x = torch.tensor([[1, 0, -1], [1, 1, 0]], dtype=dtype)
    d = torch.eye(2, dtype=dtype)
    torch.testing.assert_close(tile.forward(x), x @ weights.T, atol=0, rtol=0)
    torch.testing.assert_close(tile.backward(d), d @ weights, atol=0, rtol=0)
    tile.update(x, d)
    tile.decay_weights()
    expected = ((weights - LEARNING_RATE * d.T @ x) / 2).cpu()
    torch.testing.assert_close(tile.tile.get_weights(), expected, atol=0, rtol=0)
    assert tile.get_dtype() == dtype
    assert tile.is_cuda == (device == "cuda")
    assert_near(tile.cpu().get_weights()[0], expected, 0)


def test_floating_point_tile_updates_in_double_precision():
    tile = make_tile().double()
    x = torch.full((1, 3), 1 + 1e-10, dtype=torch.double)
    tile.update(x, torch.ones(1, 2))
    assert_near(tile.weight, torch.tensor(WEIGHTS).double() - LEARNING_RATE * x, 1e-15)


@pytest.mark.parametrize("in_trans, out_trans", [(True, False), (False, True), (True, True)])
def test_transposed_layouts_match_default_layout(device, in_trans, out_trans):
    reference_tile = make_tile()
    tile = make_tile("floating-point", False, in_trans, out_trans)
    x = torch.randn(5, 3)
    d = torch.randn(5, 2)
    x_input = transpose_if(in_trans, x)
    d_input = transpose_if(out_trans, d)
    expected_output = transpose_if(out_trans, reference_tile(x))
    torch.testing.assert_close(tile(x_input), expected_output)
    torch.testing.assert_close(tile.joint_forward(x_input), expected_output)
    expected_gradient = transpose_if(in_trans, reference_tile.backward(d))
    torch.testing.assert_close(tile.backward(d_input), expected_gradient)
    tile.update(x_input, d_input)
    reference_tile.update(x, d)
    assert_near(tile.weight, reference_tile.weight)


@pytest.mark.parametrize(
    "copy_tile", [copy.deepcopy, lambda tile: pickle.loads(pickle.dumps(tile))]
)
def test_copy_keeps_options_and_updates_only_its_own_weights(copy_tile):
    original = make_tile(in_trans=True)
    duplicate = copy_tile(original)
    duplicate.update(torch.ones(3, 1), torch.ones(1, 2))
    assert_near(duplicate.weight, torch.tensor(WEIGHTS) - LEARNING_RATE)
    assert_near(original.weight, WEIGHTS, 0)


@pytest.mark.parametrize("has_analog_bias", [False, True])
@pytest.mark.parametrize("kind", CONFIG_FACTORIES)
def test_shared_weights_propagate_writes_in_both_directions(device, kind, has_analog_bias):
    config = CONFIG_FACTORIES[kind]()
    config.mapping.digital_bias = not has_analog_bias
    tile = om.AnalogTile(2, 3, config, bias=True)
    shared_weights = torch.zeros(2, 3 + has_analog_bias)
    tile.ensure_shared_weights(shared_weights)
    assert shared_weights.any()
    shared_weights.fill_(0.25)
    assert_near(tile.tile.get_weights(), 0.25)
    tile.update(torch.ones(1, 3), torch.ones(1, 2))
    assert_near(shared_weights, tile.tile.get_weights(), 0)
    assert (shared_weights < 0.2).all()


def test_update_is_redirected_into_delta_weights(device):
    tile = make_tile("pulsed")
    delta_weights = torch.ones(2, 3)
    x = torch.randn(4, 3)
    d = torch.randn(4, 2)
    tile.set_delta_weights(delta_weights)
    tile.update(x, d)
    assert_near(delta_weights, d.T @ x)
    assert_near(tile.weight, WEIGHTS, 0)
    tile.reset_delta_weights()
    tile.update(x, d)
    assert tile.weight.tolist() != WEIGHTS


def test_options_of_a_layers_tile_persist_between_lookups():
    layer = om.AnalogLinear(3, 2, rpu_config=om.FloatingPointRPUConfig())
    delta_weights = torch.zeros(2, 3)
    layer.analog_module.set_delta_weights(delta_weights)
    next(layer.analog_tiles()).update(torch.ones(1, 3), torch.ones(1, 2))
    assert_near(delta_weights, 1.0)


def test_raw_tile_operates_on_unscaled_weights(device):
    config = make_perfect_read_config(
        make_noiseless_device(dw_min=2**-6, count_pulses=True), pulse_type=DETERMINISTIC_PULSES
    )
    config.mapping.weight_scaling_omega = 0.5
    raw_tile = om.AnalogTile(2, 3, config).tile
    raw_tile.set_weights_uniform_random(0.25, 0.5)
    initial_weights = raw_tile.get_weights()
    assert 0.25 <= initial_weights.min() < initial_weights.max() <= 0.5

    raw_tile.set_learning_rate(LEARNING_RATE)
    raw_tile.update(torch.ones(1, 3), torch.ones(1, 2))
    assert_near(raw_tile.get_weights(), initial_weights - LEARNING_RATE)
    assert_near(raw_tile.backward(torch.eye(2)), initial_weights - LEARNING_RATE)
    assert raw_tile.get_pulse_counters().sum((1, 2)).tolist() == [0, 24]

    hidden_parameters = raw_tile.get_hidden_parameters()
    hidden_parameters[raw_tile.get_hidden_parameter_names().index("max_bound")] = 0.125
    raw_tile.set_hidden_parameters(hidden_parameters)
    assert_near(raw_tile.get_weights(), 0.125)


def test_tiles_of_a_split_layer_have_separate_scales_and_ranges():
    config = om.StandardHWATrainingPreset()
    config.mapping.max_input_size = 2
    layer = om.AnalogLinear(4, 2, True, config, om.InferenceTile)
    first_tile, second_tile = layer.analog_module.analog_tiles()
    initial_weights, _ = layer.get_weights()
    second_tile.set_learned_out_scales([2.0, 3.0])
    second_tile.set_input_range(0.5)
    assert first_tile.input_range.item() == 3.0
    assert second_tile.input_range.item() == 0.5
    weights, _ = layer.analog_module.get_weights()
    assert_near(weights / initial_weights, [[1, 1, 2, 2], [1, 1, 3, 3]])
    assert not second_tile.eval().layer.training
    with pytest.raises(om.TileError, match="use the layer's weight"):
        first_tile.shared_weights.zero_()


def test_positive_verbosity_logs_each_operation(caplog):
    tile = make_tile()
    for level in (0, 1):
        tile.set_verbosity_level(level)
        tile.backward(torch.ones(4, 2))
    (record,) = caplog.records
    assert "backward of [[4, 2]]" in record.getMessage()


def test_custom_tile_class_raises():
    with pytest.raises(om.ConfigError, match="tile_class cannot be"):
        om.SingleRPUConfig(tile_class=dict)
    with pytest.raises(om.ConfigError, match="tile_module_class cannot be"):
        om.AnalogConv1d(1, 1, 1, tile_module_class=dict)
