"""Tiling, scaling, weight writes, config edits, copies and dtypes of single analog layers."""

import copy
import io
import pickle

import pytest
import torch
from support import (
    REFERENCE_WEIGHTS,
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_read_config,
    run_optimizer_step,
    to_float_tensor,
)
from torch import nn

import ohmtorch as om


def make_config_with_mapping(device_config=None, **mapping_fields):
    config = make_perfect_read_config(device_config)
    config.mapping = om.MappingParameter(**mapping_fields)
    return config


def make_fixed_step_layer(weights, dw_min, device_class=om.ConstantStepDevice):
    """Build a linear layer with perfect reads and noiseless devices whose step is `dw_min`."""
    config = make_perfect_read_config(make_noiseless_device(device_class, dw_min=dw_min))
    return make_linear_with_weights(weights, config)


def test_layer_splits_into_fewest_tiles_of_nearly_equal_size():
    sizes = [(tile.in_size, tile.out_size) for tile in om.AnalogLinear(1030, 600).analog_tiles()]
    assert sizes == [(344, 300)] * 2 + [(343, 300)] * 4
    assert [tile.in_size for tile in om.AnalogConv2d(113, 2, 3).analog_tiles()] == [509, 508]
    assert [tile.in_size for tile in om.AnalogTile(2, 1030).analog_tiles()] == [1030]


@pytest.mark.parametrize("columnwise, mapping_scales", [(True, (1.5, 1.8)), (False, (1.8, 1.8))])
def test_weight_scaling_changes_only_stored_weights(backend, columnwise, mapping_scales):
    config = make_config_with_mapping(
        weight_scaling_omega=0.5, weight_scaling_columnwise=columnwise
    )
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    stored_weights, _ = layer.get_weights(apply_weight_scaling=False)
    expected = to_float_tensor(REFERENCE_WEIGHTS) / to_float_tensor(mapping_scales)[:, None]
    assert_near(stored_weights, expected)
    assert_near(layer.weight, REFERENCE_WEIGHTS)
    assert_near(layer(torch.eye(4)).T, REFERENCE_WEIGHTS)


def test_remapping_preserves_weights_and_fills_range_of_each_tile(backend):
    config = make_config_with_mapping(
        make_noiseless_device(), max_input_size=2, learn_out_scaling=True
    )
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    layer.analog_module.out_scaling_alpha.data.fill_(2)
    layer.remap_analog_weights()
    assert_near(get_weight_matrix(layer), 2 * to_float_tensor(REFERENCE_WEIGHTS))
    for tile in layer.analog_tiles():
        stored_weights, _ = tile.get_weights(apply_weight_scaling=False)
        assert_near(stored_weights.abs().max(), 1.0)


@pytest.mark.slow_to_compile
@pytest.mark.parametrize("columnwise", [False, True])
def test_gradients_with_learned_scales_match_autograd(backend, columnwise):
    config = make_config_with_mapping(
        max_input_size=4,
        weight_scaling_omega=0.5,
        learn_out_scaling=True,
        out_scaling_columnwise=columnwise,
    )
    layer = om.AnalogConv1d(4, 3, 2, rpu_config=config)
    inputs = torch.randn(2, 4, 5, requires_grad=True)
    scales = layer.analog_module.out_scaling_alpha
    scales.data.uniform_(0.5, 2)
    scales_by_channel = scales.T.repeat_interleave(2, 1)[..., None]
    outputs = layer(inputs)
    expected_outputs = nn.functional.conv1d(inputs, layer.weight * scales_by_channel, layer.bias)
    leaves = [inputs, scales, layer.weight, layer.bias]
    gradients = torch.autograd.grad(outputs.sin().sum(), leaves)
    expected_gradients = torch.autograd.grad(expected_outputs.sin().sum(), leaves)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_near(actual, expected, 1e-4)


def test_convolution_with_analog_bias_matches_digital_layer(backend):
    digital = nn.Conv2d(2, 3, 2, padding=1)
    inputs = torch.randn(2, 2, 3, 4, requires_grad=True)
    analog = om.convert_to_analog(digital, make_config_with_mapping(digital_bias=False))

    def run_step(layer):
        inputs.grad = None
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        run_optimizer_step(layer, optimizer, inputs, lambda outputs: outputs.sin().sum())
        return [inputs.grad, layer.weight.grad, layer.bias.grad, layer.weight, layer.bias]

    for actual, expected in zip(run_step(analog), run_step(digital), strict=True):
        assert_near(actual, expected, 1e-4)


DIRECT_WRITES = {
    "init": lambda weight: nn.init.constant_(weight, 3.0),
    "data": lambda weight: weight.data.fill_(3.0),
    "new storage": lambda weight: setattr(weight, "data", torch.full_like(weight, 3.0)),
}


@pytest.mark.parametrize("write_name", DIRECT_WRITES)
@pytest.mark.parametrize("weight_scaling_omega, expected", [(0.0, 1.0), (0.5, 3.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_direct_write_acts_as_set_weights(
    backend, write_name, weight_scaling_omega, expected, dtype
):
    config = make_config_with_mapping(
        make_noiseless_device(), weight_scaling_omega=weight_scaling_omega
    )
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config).to(dtype)
    DIRECT_WRITES[write_name](layer.weight)
    for _ in range(2):
        assert_near(layer(torch.eye(4, dtype=dtype)), expected)
        assert_near(layer.weight, expected)


def test_step_starts_from_weights_written_after_backward(backend):
    layer = make_fixed_step_layer([[0.5, 0.5]], dw_min=0.125)
    layer(to_float_tensor([1, 0])).backward()
    layer.weight.data.zero_()
    torch.optim.SGD(layer.parameters(), lr=0.125).step()
    assert_near(layer.weight, [-0.125, 0])


@pytest.mark.parametrize(
    "make_layer, input_shape, output_shape",
    [
        (lambda config: om.AnalogLinear(4, 3, rpu_config=config), (2, 0, 4), (2, 0, 3)),
        (lambda config: om.AnalogConv2d(2, 3, 3, rpu_config=config), (0, 2, 5, 5), (0, 3, 3, 3)),
    ],
)
def test_empty_batch_leaves_state_unchanged(backend, make_layer, input_shape, output_shape):
    layer = make_layer(om.build_config("ttv2", om.ConstantStepDevice))
    inputs = torch.ones(input_shape, requires_grad=True)
    initial_state = copy.deepcopy(layer.state_dict())
    assert layer(inputs).shape == output_shape
    run_optimizer_step(layer, om.AnalogSGD(layer.parameters(), lr=0.1), inputs)
    assert inputs.grad.shape == input_shape
    assert not layer.weight.grad.any()
    torch.testing.assert_close(layer.state_dict(), initial_state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda linear, conv: linear(torch.ones(2, 5)), r"\(\.\.\., 4\).*\(2, 5\)"),
        (lambda linear, conv: linear(torch.ones(4, dtype=torch.long)), "floating-point"),
        (lambda linear, conv: conv(torch.ones(1, 3, 5, 5)), r"2, H, W.*\(1, 3, 5, 5\)"),
        (lambda linear, conv: conv(torch.ones(1, 2, 2, 5)), r"\(3, 3\).*\(2, 5\)"),
        (lambda linear, conv: linear.set_weights(torch.ones(4, 2)), r"\(2, 4\).*\(4, 2\)"),
        (lambda linear, conv: linear.set_weights(torch.ones(2, 4), torch.ones(2)), "no bias"),
        (
            lambda linear, conv: conv.set_weights(torch.ones(3, 18), torch.ones(2)),
            r"\(3,\).*\(2,\)",
        ),
        (
            lambda linear, conv: next(linear.analog_tiles()).update(
                torch.ones(3, 4), torch.ones(2, 2)
            ),
            "2 and 3",
        ),
    ],
)
def test_shape_error_names_shapes_and_leaves_state_unchanged(action, message):
    model = nn.ModuleList([om.AnalogLinear(4, 2, bias=False), om.AnalogConv2d(2, 3, 3)])
    initial_state = copy.deepcopy(model.state_dict())
    with pytest.raises(om.ShapeError, match=message):
        action(*model)
    torch.testing.assert_close(model.state_dict(), initial_state, atol=0, rtol=0)


def test_convolution_accepts_any_memory_layout(backend):
    digital = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    analog = om.convert_to_analog(digital, make_perfect_read_config())
    images = torch.randn(2, 3, 4, 5)
    channels_last = images.to(memory_format=torch.channels_last)
    unbatched = images[0]
    transposed = images.mT
    misaligned = images.flatten()[1:61].view(1, 3, 4, 5)
    for inputs in channels_last, unbatched, transposed, misaligned:
        for layer in analog, digital:
            run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.01), inputs)
        assert_near(analog(inputs), digital(inputs), 1e-4)


def test_tile_of_split_layer_affects_only_its_block(backend):
    config = make_config_with_mapping(
        make_noiseless_device(dw_min=0.125), max_input_size=2, max_output_size=1
    )
    layer = make_linear_with_weights(torch.zeros(2, 4), config, bias=[1, 1])
    tile = dict(layer.named_analog_tiles())["analog_module.array.1.0"]
    tile.set_weights([[0.5, 0.25]])
    tile.set_learning_rate(0.125)
    tile.update(to_float_tensor([1, 0]), to_float_tensor([1]))
    assert_near(layer.weight, [[0, 0, 0.375, 0.25], [0, 0, 0, 0]])
    assert_near(tile(to_float_tensor([1, 2])), 0.875)


def test_edit_of_nested_list_in_config_takes_effect(device, reference_backend):
    table_device = om.TableStepDevice(dw_min_dtod=0, up_down_dtod=0, w_max_dtod=0, w_min_dtod=0)
    layer = om.AnalogLinear(1, 1, bias=False, rpu_config=om.SingleRPUConfig(device=table_device))
    layer(torch.ones(1))
    layer.rpu_config.device.table_up[1][0] = 3.0
    layer(torch.ones(1))
    assert layer.analog_module.plan.config.device.table_up == [[1.0], [3.0]]


def test_config_edits_take_effect_or_raise(backend):
    layer = make_fixed_step_layer(
        REFERENCE_WEIGHTS, dw_min=0.125, device_class=om.PiecewiseStepDevice
    )
    config = layer.rpu_config
    inputs = to_float_tensor([1, 0, 0, 0])
    config.forward.out_scale = 2
    assert_near(layer(inputs), (1, -1.2))
    config.device.w_max = 0.25
    assert_near(layer(inputs), (0.5, -1.2))
    config.device.piecewise_down[0] = 2
    run_optimizer_step(layer, om.AnalogSGD(layer.parameters(), lr=0.125), inputs)
    assert_near(layer.weight[:, 0], (0, -0.85))
    config.mapping.max_input_size = 2
    with pytest.raises(om.ConfigError, match="shape"):
        layer(inputs)
    config.mapping.max_input_size = 512
    assert_near(layer(inputs), (0, -1.7))


def test_layer_copies_config():
    config = make_perfect_read_config()
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    config.forward.out_scale = 2
    assert_near(layer(torch.eye(4)).T, REFERENCE_WEIGHTS)


def make_noisy_model(algorithm="ttv2"):
    config = om.build_config(algorithm, om.ReRamArrayOMPresetDevice)
    config.mapping = om.MappingParameter(
        digital_bias=True, weight_scaling_omega=0.6, learn_out_scaling=True, max_input_size=5
    )
    config.forward.out_noise_std = 0.2
    config.pre_post.input_range = om.InputRangeParameter(enable=True, init_from_data=3)
    return om.AnalogSequential(
        om.AnalogConv1d(2, 3, 3, rpu_config=config), om.AnalogLinear(6, 2, rpu_config=config)
    )


def train_model(model, seed):
    """Run two SGD steps on random inputs, and return the state dict."""
    torch.manual_seed(seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(2):
        inputs = torch.randn(3, 2, 8)
        run_optimizer_step(model, optimizer, inputs, lambda outputs: outputs.square().mean())
    return model.state_dict()


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


def copy_by_state_dict(model):
    buffer = io.BytesIO()
    model_copy = make_noisy_model()
    torch.save(model.state_dict(), buffer)
    buffer.seek(0)
    model_copy.load_state_dict(torch.load(buffer))
    return model_copy


@pytest.mark.parametrize("copy_model", [copy.deepcopy, copy_by_pickle, copy_by_state_dict])
def test_copy_continues_training_bit_identically(device, copy_model):
    model = make_noisy_model()
    state_at_copy = copy.deepcopy(train_model(model, seed=1))
    model_copy = copy_model(model)
    actual = train_model(model_copy, seed=2)
    expected = train_model(model, seed=2)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert not torch.equal(state_at_copy["0.weight"], model[0].weight)


def test_manual_seed_makes_training_reproducible(device):
    def run_training(construction_seed):
        torch.manual_seed(construction_seed)
        return train_model(make_noisy_model("sgd"), seed=5)

    torch.testing.assert_close(run_training(1), run_training(1), atol=0, rtol=0)
    assert not torch.equal(run_training(1)["1.weight"], run_training(2)["1.weight"])


def test_state_dict_of_other_hardware_or_digital_layer_loads_weights():
    source = make_noisy_model()
    train_model(source, seed=1)
    target = om.AnalogSequential(
        om.AnalogConv1d(2, 3, 3, rpu_config=make_perfect_read_config()),
        om.AnalogLinear(6, 2, rpu_config=make_perfect_read_config()),
    )
    target.load_state_dict(source.state_dict())
    assert_near(get_weight_matrix(target[1]), get_weight_matrix(source[1]))
    digital = nn.Linear(6, 2)
    target[1].load_state_dict(digital.state_dict())
    assert_near(target[1](torch.eye(6)), digital(torch.eye(6)))


def test_state_dict_of_other_pulsed_devices_loads_weights_and_warns():
    source = make_fixed_step_layer(REFERENCE_WEIGHTS, dw_min=0.1)
    target = make_fixed_step_layer(REFERENCE_WEIGHTS, dw_min=0.2)
    source.weight.data.mul_(0.5)
    with pytest.warns(om.OhmtorchWarning, match="only weights"):
        target.load_state_dict(source.state_dict())
    assert_near(target.weight, 0.5 * to_float_tensor(REFERENCE_WEIGHTS))
    assert_near(next(target.analog_tiles()).get_hidden_parameters()["dwmin_up"], 0.2)


def test_incomplete_state_dict_raises_and_leaves_weights_unchanged():
    layer = om.AnalogLinear(3, 2)
    state_dict = om.AnalogLinear(3, 2).state_dict()
    del state_dict["analog_module.cells"]
    initial_weights = get_weight_matrix(layer)
    with pytest.raises(RuntimeError, match="cells"):
        layer.load_state_dict(state_dict)
    assert torch.equal(get_weight_matrix(layer), initial_weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_small_steps_accumulate_in_any_dtype(device, dtype):
    layer = make_fixed_step_layer([[0.5]], dw_min=2**-14).to(dtype)
    optimizer = om.AnalogSGD(layer.parameters(), lr=2**-14)
    for _ in range(64):
        run_optimizer_step(layer, optimizer, torch.ones(1, dtype=dtype))
    assert layer(torch.ones(1, dtype=dtype)).dtype == dtype
    assert_near(layer.weight, 0.5 - 2**-8, 0)


def test_floating_point_layer_passes_gradcheck_in_float64(device):
    layer = om.AnalogConv1d(2, 2, 2, rpu_config=om.FloatingPointRPUConfig(), dtype=torch.float64)
    inputs = torch.randn(1, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, inputs)


def test_parametrized_weight_on_pulsed_devices_raises():
    layer = nn.utils.parametrizations.weight_norm(om.AnalogLinear(3, 2))
    with pytest.raises(om.ModuleError, match="bypass"):
        layer(torch.ones(3))
