"""Layers that share a weight share one array of devices."""

import copy

import pytest
import torch
from kinds import assert_exactly_equal, copy_state_dict, make_config_for_kind
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_perfect_read_config,
    run_optimizer_step,
)
from torch import nn, optim

import ohmtorch as om

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.filterwarnings("ignore::ohmtorch.OhmtorchWarning"),
]


def make_tied_model(config=None):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    model[2].weight = model[0].weight
    return model if config is None else om.convert_to_analog(model, config)


def make_gaussian_clip():
    return om.WeightClipParameter(sigma=1.0, type=om.WeightClipType.LAYER_GAUSSIAN)


def make_config_with_remap():
    config = make_inference_config()
    config.remap.type = om.WeightRemapType.CHANNELWISE_SYMMETRIC
    config.mapping.weight_scaling_omega = 1.0
    config.mapping.learn_out_scaling = True
    return config


CONFIGS = {
    **{kind: make_config_for_kind(kind) for kind in ("sgd", "ttv2", "agad", "mp", "one-sided")},
    "pulsed decay": make_perfect_read_config(make_noiseless_device(dw_min=0.01, lifetime=10)),
    "ideal decay": make_perfect_read_config(om.FloatingPointDevice(lifetime=10)),
    "hardware-aware clip": make_inference_config(clip=make_gaussian_clip()),
    "hardware-aware decay": make_inference_config(device=om.IdealDevice(lifetime=10)),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_tied_layers_train_as_one_layer_that_is_called_twice(device, name):
    tied = make_tied_model(CONFIGS[name])
    inputs = torch.randn(8, 4)
    tied(inputs)  # Each layer clips the weight to the bounds of its devices.
    layer = copy.deepcopy(tied[0])
    shared = nn.Sequential(layer, nn.Tanh(), layer)
    for model in tied, shared:
        torch.manual_seed(1)
        optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.5)
        for _ in range(4):
            run_optimizer_step(
                model, optimizer, inputs, lambda outputs: (outputs - 1).square().mean()
            )
    per_layer_state = {"analog_module.modifier_key": 0}
    assert_exactly_equal(
        copy_state_dict(tied[2]) | per_layer_state, copy_state_dict(tied[0]) | per_layer_state
    )
    torch.testing.assert_close(copy_state_dict(tied[0]), copy_state_dict(layer))


def test_remap_keeps_the_function_of_tied_layers_with_learned_scales(device):
    model = make_tied_model(make_config_with_remap())
    inputs = torch.randn(8, 4)
    reference = copy.deepcopy(model)
    for index in 0, 2:
        reference[index].rpu_config.remap.type = om.WeightRemapType.NONE
    for trained_model in model, reference:
        optimizer = optim.SGD(trained_model.parameters(), 0.05)
        for _ in range(3):
            run_optimizer_step(trained_model, optimizer, inputs)
    assert_near(model(inputs), reference(inputs))
    for index in 0, 2:
        assert_near(model[index].get_weights(apply_weight_scaling=False)[0].abs().amax(1), 1)


def test_weight_tied_to_an_embedding_keeps_algorithm_state(device):
    digital = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    digital[0].weight = digital[1].weight
    model = om.convert_to_analog(digital, make_config_for_kind("ttv2"))
    untied_layer = copy.deepcopy(model[1])
    optimizer = optim.SGD(model.parameters(), 0.1)
    untied_optimizer = optim.SGD(untied_layer.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.arange(4)).sum().backward()
        untied_optimizer.zero_grad()
        untied_layer(torch.ones(4, 4)).sum().backward()
        untied_layer.weight.grad = model[1].weight.grad.clone()
        optimizer.step()
        untied_optimizer.step()
    assert model[0].weight is model[1].weight
    assert_exactly_equal(copy_state_dict(model[1]), copy_state_dict(untied_layer))


def test_remap_leaves_a_tied_embedding_unchanged(device):
    digital = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    digital[0].weight = digital[1].weight
    model = om.convert_to_analog(digital, make_config_with_remap())
    run_optimizer_step(model, optim.SGD(model.parameters(), 0.1), torch.arange(4))
    run_optimizer_step(digital, optim.SGD(digital.parameters(), 0.1), torch.arange(4))
    assert_near(model[0].weight, digital[0].weight)


@pytest.mark.parametrize("config", [make_inference_config(), om.FloatingPointRPUConfig()])
def test_ideal_layer_reads_the_pulsed_devices_of_its_tied_layer(device, config):
    model = make_tied_model(config)
    model[0].weight.data.zero_()
    model[2].replace_rpu_config(make_perfect_read_config(make_noiseless_device(dw_min=0.125)))
    for layer in model[0], model[2]:
        layer(torch.ones(4)).sum().backward()
    optim.Adam(model.parameters(), 0.25).step()
    assert_near(model[0](torch.eye(4)), -0.25)
    assert_near(model[2](torch.eye(4)), -0.25)


def test_tie_between_different_pulsed_devices_raises(device):
    model = make_tied_model(make_config_for_kind("ttv2"))
    model[2].replace_rpu_config(make_config_for_kind("sgd"))
    with pytest.raises(om.ModuleError, match="share a weight"):
        run_optimizer_step(model, optim.SGD(model.parameters()), torch.ones(4))


def test_tie_between_devices_with_write_noise_raises():
    with pytest.raises(om.ModuleError, match="write_noise_std"):
        make_tied_model(make_config_for_kind("averaging"))


def test_shared_analog_bias_raises():
    config = make_config_for_kind("sgd")
    config.mapping.digital_bias = False
    model = nn.Sequential(om.AnalogLinear(4, 4, True, config), om.AnalogLinear(4, 4, True, config))
    model[1].bias = model[0].bias
    with pytest.raises(om.ModuleError, match="shares an analog bias"):
        run_optimizer_step(model, optim.SGD(model.parameters()), torch.ones(4))
