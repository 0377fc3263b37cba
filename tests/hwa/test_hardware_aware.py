"""Weight modifiers, clipping, remapping and gradients under inference configs."""

import math

import pytest
import torch
from support import (
    REFERENCE_INPUT,
    REFERENCE_OUTPUT_GRADIENT,
    REFERENCE_WEIGHTS,
    assert_mean,
    assert_moments,
    assert_near,
    get_weight_matrix,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_device,
    make_noiseless_io,
    run_optimizer_step,
    to_float_tensor,
)
from torch import nn

import ohmtorch as om
from ohmtorch import WeightClipType, WeightModifierType, WeightRemapType


def compute_modified_weights(weights, training=True, mapping=None, **modifier_fields):
    """Return the weights after the modifier, from a perfect forward pass of the identity."""
    config = make_inference_config(modifier=om.WeightModifierParameter(**modifier_fields))
    config.mapping = mapping or om.MappingParameter(max_input_size=0, max_output_size=0)
    layer = make_linear_with_weights(weights, config).train(training)
    return layer(torch.eye(layer.in_features)).detach().T


def make_layer_with_weight_noise(**modifier_fields):
    modifier = om.WeightModifierParameter(
        type=WeightModifierType.ADD_NORMAL, std_dev=0.3, **modifier_fields
    )
    return make_linear_with_weights(REFERENCE_WEIGHTS, make_inference_config(modifier=modifier))


def make_stepped_layer(config, weights=REFERENCE_WEIGHTS, output_scale=None):
    """Return a layer after one step with a learning rate of 0, which only clips and remaps."""
    layer = make_linear_with_weights(weights, config)
    if output_scale is not None:
        layer.analog_module.out_scaling_alpha.data.fill_(output_scale)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    run_optimizer_step(layer, optimizer, to_float_tensor([REFERENCE_INPUT]))
    return layer


def make_learned_clip_config():
    clip = om.WeightClipParameter(type=WeightClipType.LEARNABLE_PER_CHANNEL)
    return make_inference_config(clip=clip)


@pytest.mark.parametrize(
    "modifier_type, expected",
    [
        (WeightModifierType.DISCRETIZE, [[0.45, -0.45, 0.9, 0], [-0.45, 0.45, 0, -0.9]]),
        (
            WeightModifierType.DISCRETIZE_PER_CHANNEL,
            [[0.375, -0.375, 0.75, 0], [-0.45, 0.45, 0, -0.9]],
        ),
        (WeightModifierType.DOREFA, [[0.5, -0.25, 0.5, 0], [-0.5, 0.25, 0.25, -0.5]]),
    ],
)
def test_rounding_modifier_applies_only_in_training(backend, modifier_type, expected):
    fields = {"type": modifier_type, "res": 0.25}
    assert_near(compute_modified_weights(REFERENCE_WEIGHTS, **fields), expected)
    eval_weights = compute_modified_weights(REFERENCE_WEIGHTS, training=False, **fields)
    assert_near(eval_weights, REFERENCE_WEIGHTS)


@pytest.mark.parametrize(
    "modifier_type, expected_std",
    [
        (WeightModifierType.ADD_NORMAL, 0.05),
        (WeightModifierType.ADD_NORMAL_PER_CHANNEL, 0.025),
        (WeightModifierType.MULT_NORMAL, 0.025),
        (WeightModifierType.POLY, 0.00186),
        (WeightModifierType.PROG_NOISE, 7.44e-5),
    ],
)
def test_noise_modifier_has_expected_moments(
    backend, scale_sample_count, modifier_type, expected_std
):
    weights = torch.full((scale_sample_count(640), 16), 0.25)
    weights[0, 0] = 0.5
    noisy_weights = compute_modified_weights(weights, type=modifier_type, std_dev=0.1)
    assert_moments(noisy_weights[1:].flatten(), 0.25, expected_std)


def test_noise_is_relative_to_abs_max_of_each_tile():
    weights = torch.cat([torch.full((400, 8), 0.1), torch.full((400, 8), -0.8)], 1)
    mapping = om.MappingParameter(max_input_size=8, weight_scaling_omega=0.5)
    fields = {"type": WeightModifierType.ADD_NORMAL, "std_dev": 0.1}
    noisy_weights = compute_modified_weights(weights, mapping=mapping, **fields)
    assert_moments(noisy_weights[:, :8].flatten(), 0.1, 0.01)
    assert_moments(noisy_weights[:, 8:].flatten(), -0.8, 0.08)
    noisy_weights = compute_modified_weights(
        weights, rel_to_actual_wmax=False, assumed_wmax=2.0, **fields
    )
    assert_moments(noisy_weights[:, 0], 0.1, 0.2)


def test_dropout_stochastic_rounding_and_copy_last_column():
    weights = torch.full((1000, 4), 0.3)
    weights[:, -1] = 5.0
    is_dropped = compute_modified_weights(weights, pdrop=0.2) == 0
    assert_mean(is_dropped.flatten(), 0.2)
    weights[0, 0] = 1.0
    rounded = compute_modified_weights(
        weights, type=WeightModifierType.DISCRETIZE, res=4, sto_round=True, copy_last_column=True
    )
    assert set(rounded[1:, :-1].unique().tolist()) == {0.0, 0.5}
    assert_mean(rounded[1:, :-1].flatten(), 0.3)
    assert_near(rounded[:, -1], 5.0)


def test_pcm_noise_combines_programming_noise_read_noise_and_faults(device):
    weights = torch.full((500, 16), -0.5)
    weights[0, 0] = 1.0

    def draw_samples(**fields):
        modified = compute_modified_weights(weights, type=WeightModifierType.PCM_NOISE, **fields)
        return modified[1:].flatten()

    assert_moments(draw_samples(std_dev=0.5), -0.5, 0.5 * math.hypot(0.952705, 0.722164) / 25)
    faulty_weights = draw_samples(pcm_prob_at_reset=0.1, pcm_prob_at_gmax=0.2)
    assert_mean(faulty_weights == 0, 0.1 * 0.8)
    assert_mean((faulty_weights + 1).abs() < 1e-4, 0.2 * (0.1 + 0.9 / 2))
    assert_moments(draw_samples(pcm_prob_at_random=1.0), -0.5, 12**-0.5)


def test_weight_noise_is_new_per_call_and_reused_in_backward(backend):
    layer = make_layer_with_weight_noise()
    inputs = torch.eye(4, requires_grad=True)
    first_outputs = layer(inputs)
    second_outputs = layer(inputs)
    first_outputs.backward(torch.ones(4, 2))
    assert not torch.equal(first_outputs, second_outputs)
    assert_near(inputs.grad, first_outputs.sum(1).expand(4, 4))
    assert_near(layer.weight.grad, 1.0)


def test_per_batch_sample_draws_noise_for_each_sample():
    inputs = torch.ones(3, 2, 4, requires_grad=True)
    outputs = make_layer_with_weight_noise(per_batch_sample=True)(inputs)
    outputs.sum().backward()
    assert torch.equal(outputs[:, 0], outputs[:, 1])
    assert len(outputs[:, 0, 0].unique()) == 3
    assert_near(inputs.grad.sum(2), outputs.sum(2))


def test_enable_during_test_reuses_last_training_noise(device):
    layer = make_layer_with_weight_noise(enable_during_test=True)
    inputs = torch.eye(4)
    training_outputs = [layer(inputs) for _ in range(3)]
    assert torch.equal(layer.eval()(inputs), training_outputs[-1])


def test_quantization_type_applies_in_eval_mode_and_can_be_made_permanent():
    modifier = om.WeightModifierParameter(
        res=0.25,
        std_dev=0.5,
        quantization_type=om.WeightQuantizationType.DISCRETIZE,
        noise_type=om.WeightNoiseInjectionType.ADD_NORMAL,
    )
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, make_inference_config(modifier=modifier))
    expected = to_float_tensor([0.45, -0.45, 0.9, 0])
    assert (layer(torch.eye(4))[:, 0] - expected).abs().max() > 0.05
    assert_near(layer.eval()(torch.eye(4))[:, 0], expected)
    layer.quantize_weights()
    assert_near(layer.weight[0], expected)


@pytest.mark.parametrize("weight_scaling_omega", [0.0, 0.45])
@pytest.mark.parametrize(
    "clip_fields, row_limits",
    [
        ({"type": WeightClipType.FIXED_VALUE, "fixed_value": -1}, [9, 9]),
        ({"type": WeightClipType.LAYER_GAUSSIAN, "sigma": 1}, [0.566947] * 2),
        ({"type": WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL, "sigma": 1}, [0.440643, 0.623832]),
        ({"type": WeightClipType.AVERAGE_CHANNEL_MAX}, [0.825] * 2),
    ],
)
def test_step_clips_weights(backend, clip_fields, row_limits, weight_scaling_omega):
    config = make_inference_config(clip=om.WeightClipParameter(**clip_fields))
    config.mapping.weight_scaling_omega = weight_scaling_omega
    limits = to_float_tensor(row_limits)[:, None]
    expected = to_float_tensor(REFERENCE_WEIGHTS).clamp(-limits, limits)
    assert_near(make_stepped_layer(config).weight, expected)


@pytest.mark.parametrize("device_config", [om.IdealDevice(), make_noiseless_device()])
def test_fixed_value_limits_stored_weights(device_config):
    clip = om.WeightClipParameter(fixed_value=0.3, type=WeightClipType.AVERAGE_CHANNEL_MAX)
    config = make_inference_config(clip=clip, device=device_config)
    config.mapping.weight_scaling_omega = 0.45
    expected = to_float_tensor(REFERENCE_WEIGHTS).clamp(-0.6, 0.6)
    assert_near(get_weight_matrix(make_stepped_layer(config)), expected)


def test_gaussian_clip_leaves_constant_weights_unchanged():
    config = make_inference_config(clip=om.WeightClipParameter(type=WeightClipType.LAYER_GAUSSIAN))
    assert_near(make_stepped_layer(config, torch.full((7, 4), 0.3)).weight, 0.3)


@pytest.mark.parametrize("device_config", [om.IdealDevice(), make_noiseless_device()])
@pytest.mark.parametrize(
    "remap_fields, output_scale, mapping_scales",
    [
        ({"type": WeightRemapType.LAYERWISE_SYMMETRIC}, 1, [0.9, 0.9]),
        ({"type": WeightRemapType.LAYERWISE_SYMMETRIC, "remapped_wmax": 0.5}, 1, [1.8, 1.8]),
        ({"type": WeightRemapType.CHANNELWISE_SYMMETRIC}, 1, [0.75, 0.9]),
        ({"type": WeightRemapType.CHANNELWISE_SYMMETRIC}, 2, [1.5, 1.8]),
    ],
)
def test_step_remaps_weights(backend, device_config, remap_fields, output_scale, mapping_scales):
    remap = om.WeightRemapParameter(**remap_fields)
    config = make_inference_config(remap=remap, device=device_config)
    config.mapping.learn_out_scaling = True
    layer = make_stepped_layer(config, output_scale=output_scale)
    expected_weights = output_scale * to_float_tensor(REFERENCE_WEIGHTS)
    assert_near(get_weight_matrix(layer), expected_weights)
    stored_weights, _ = layer.get_weights(apply_weight_scaling=False)
    assert_near(stored_weights, expected_weights / to_float_tensor(mapping_scales)[:, None])
    assert_near(layer.analog_module.out_scaling_alpha, 1.0)


def test_max_scale_range_limits_mapping_scales():
    remap = om.WeightRemapParameter(max_scale_range=0.8, type=WeightRemapType.CHANNELWISE_SYMMETRIC)
    layer = make_stepped_layer(make_inference_config(remap=remap))
    stored_weights, _ = layer.get_weights(apply_weight_scaling=False)
    assert_near(stored_weights.abs().amax(1), [1.0, 0.9 / 0.8])


def test_learned_bound_clips_weights_and_receives_their_gradient(backend):
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, make_learned_clip_config())
    bounds = layer.analog_module.clip_bounds
    inputs = to_float_tensor([REFERENCE_INPUT])
    output_gradient = to_float_tensor([REFERENCE_OUTPUT_GRADIENT])
    assert_near(bounds, [0.75, 0.9])
    bounds.data.fill_(0.55)
    outputs = layer(inputs)
    outputs.backward(output_gradient)
    weights = to_float_tensor(REFERENCE_WEIGHTS)
    is_clipped = weights.abs() > 0.55
    unclipped_gradient = output_gradient.T @ inputs
    assert_near(outputs, inputs @ weights.clamp(-0.55, 0.55).T)
    assert_near(layer.weight.grad, unclipped_gradient * ~is_clipped)
    assert_near(bounds.grad, (unclipped_gradient * weights.sign() * is_clipped).sum(1) / 8**0.5)


def test_rounding_error_contributes_to_gradient_of_learned_bound():
    config = make_learned_clip_config()
    config.modifier.type = WeightModifierType.DISCRETIZE_PER_CHANNEL
    config.modifier.res = 0.25
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    layer(torch.ones(1, 4)).sum().backward()
    rounding_errors = layer(torch.eye(4)).T - layer.weight
    expected = rounding_errors.sum(1) / to_float_tensor([0.75, 0.9]) / 8**0.5
    assert_near(layer.analog_module.clip_bounds.grad, expected)


def test_clipped_inputs_and_outputs_have_zero_gradient(backend):
    config = make_inference_config(make_noiseless_io(out_bound=1.0))
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    inputs = to_float_tensor([REFERENCE_INPUT]).requires_grad_()
    layer(inputs).backward(to_float_tensor([REFERENCE_OUTPUT_GRADIENT]))
    assert_near(inputs.grad, [0.5, -0.25, 0.75, 0])
    assert_near(layer.weight.grad, [[0.3, -0.8, 0.55, 1], [0, 0, 0, 0]])


def test_output_matches_aihwkit_lightning_reference_value(backend):
    config = make_inference_config(make_noiseless_io(inp_res=8, out_bound=2.0, out_res=16))
    config.mapping.weight_scaling_omega = 1.0
    config.pre_post.input_range = om.InputRangeParameter(
        enable=True, init_value=1.5, init_from_data=0
    )
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    assert_near(layer(to_float_tensor([REFERENCE_INPUT])), [0.675, -1.6875])


@pytest.mark.slow_to_compile
def test_weight_gradient_uses_noisy_inputs_of_forward_pass(backend):
    forward = make_noiseless_io(inp_noise=0.2, inp_res=20, inp_sto_round=True, out_bound=0.6)
    forward.noise_management = om.NoiseManagementType.ABS_MAX
    forward.bound_management = om.BoundManagementType.ITERATIVE
    forward.max_bm_res = 4.0
    layer = make_linear_with_weights(torch.eye(5), make_inference_config(forward))
    output_gradient = torch.randn(30, 5)
    noisy_inputs = layer(torch.randn(30, 5))  # the weight is the identity
    noisy_inputs.backward(output_gradient)
    assert_near(layer.weight.grad, output_gradient.T @ noisy_inputs, 1e-3)


@pytest.mark.slow_to_compile
def test_recomputed_output_records_give_same_gradients_as_saved_ones(backend, monkeypatch):
    def compute_gradients():
        torch.manual_seed(0)
        config = om.StandardHWATrainingPreset()
        config.forward.out_bound = 1.0
        config.mapping.max_input_size = 7
        config.modifier.type = WeightModifierType.ADD_NORMAL
        config.modifier.std_dev = 0.1
        layer = om.AnalogLinear(20, 6, rpu_config=config)
        inputs = torch.randn(9, 20, requires_grad=True)
        return torch.autograd.grad(layer(inputs).square().sum(), [inputs, *layer.parameters()])

    expected = compute_gradients()
    monkeypatch.setattr("ohmtorch.crossbar.forward_pass._MAX_SAVED_BYTES", 0)
    torch.testing.assert_close(compute_gradients(), expected)


def test_direct_write_recomputes_mapping_scales_but_step_does_not(backend):
    config = make_inference_config()
    config.mapping = om.MappingParameter(weight_scaling_omega=0.5, learn_out_scaling=True)
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, config)
    inputs = to_float_tensor([REFERENCE_INPUT])
    crossbar = layer.analog_module
    for _ in range(3):
        run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.01), inputs)
        layer(inputs)
    assert_near(crossbar.mapping_scales, 1.8)
    assert crossbar.out_scaling_alpha.item() != 1
    layer.weight.data[0, 0] = 4.0
    assert_near(layer(inputs), crossbar.out_scaling_alpha * inputs @ layer.weight.T)
    assert_near(crossbar.mapping_scales, 8.0)


def test_modifier_combines_with_pulsed_updates():
    config = make_inference_config(device=make_noiseless_device(dw_min=0.25))
    config.modifier.type = WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.1
    layer = make_linear_with_weights(torch.full((40, 30), 0.5), config)
    assert_moments(layer(torch.eye(30)).flatten(), 0.5, 0.05)
    run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.1), torch.ones(1, 30))
    assert set(get_weight_matrix(layer).unique().tolist()) == {0.25, 0.5}


def test_inference_layer_neither_copies_nor_modifies_tied_weight():
    digital = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64, bias=False))
    digital[1].weight = digital[0].weight
    with pytest.warns(om.OhmtorchWarning, match="Embedding"):
        analog = om.convert_to_analog(digital, om.StandardHWATrainingPreset())
    assert max(buffer.numel() for buffer in analog.buffers()) == 64
    analog.eval().drift_analog_weights(1e5)
    assert analog.double()[1].weight is analog[0].weight
    assert torch.equal(analog[0].weight.float(), digital[0].weight)
    assert next(analog.analog_tiles()).alpha.item() > 1.1


@pytest.mark.parametrize(
    "group_name, fields, message",
    [
        ("modifier", {"std_dev": 0.1}, "std_dev"),
        ("modifier", {"res": 0.1, "type": WeightModifierType.ADD_NORMAL}, "res"),
        ("modifier", {"pcm_prob_at_reset": 0.1}, "pcm_"),
        ("modifier", {"type": WeightModifierType.POLY, "noise_type": "AddNormal"}, "noise_type"),
        ("clip", {"fixed_value": 1.0}, "fixed_value"),
        ("remap", {"max_scale_range": 2.0}, "max_scale_range"),
    ],
)
def test_setting_without_effect_raises(group_name, fields, message):
    config = om.InferenceRPUConfig()
    group_class = type(getattr(config, group_name))
    setattr(config, group_name, group_class(**fields))
    with pytest.raises(om.ConfigError, match=message):
        om.AnalogLinear(2, 2, rpu_config=config)
