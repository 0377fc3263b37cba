"""PEFT's adapters over a frozen, programmed model."""

import copy

import pytest
import torch
from support import assert_near, make_inference_config
from torch import nn

import ohmtorch as om

peft = pytest.importorskip("peft")


def make_digital_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def add_adapters(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["0", "2"]))


def get_analog_names(model):
    return [name for name, _ in om.AnalogLayerBase.named_analog_layers(model)]


def copy_crossbar_state(model):
    state = model.state_dict()
    return {name: copy.deepcopy(value) for name, value in state.items() if "base_layer" in name}


@pytest.mark.parametrize("wraps_first", [False, True])
def test_adapters_train_digitally_over_programmed_layers(device, wraps_first):
    config = make_inference_config(noise_model=om.PCMLikeNoiseModel())
    if wraps_first:
        model = om.convert_to_analog(add_adapters(make_digital_model()), config)
    else:
        model = add_adapters(om.convert_to_analog(make_digital_model(), config))
    assert get_analog_names(model) == [f"base_model.model.{index}.base_layer" for index in (0, 2)]

    inputs = torch.randn(8, 4)
    om.drift_analog_weights(model.eval(), 3600)
    with model.disable_adapter():
        base_outputs = model(inputs).detach()
    assert_near(model(inputs), base_outputs)
    programmed_state = copy_crossbar_state(model)

    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    assert model.eval()(inputs).square().mean() < base_outputs.square().mean()
    torch.testing.assert_close(copy_crossbar_state(model), programmed_state, rtol=0, atol=0)
    with model.disable_adapter():
        assert_near(model(inputs), base_outputs)


def test_sweep_keeps_adapters_digital():
    table = om.sweep(
        add_adapters(make_digital_model()),
        lambda model: len(get_analog_names(model)),
        [1],
        configs=om.InferenceRPUConfig(),
        progress=False,
    )
    assert table["mean"] == [2]


def test_adapters_that_are_converted_themselves_save_and_load(tmp_path):
    config = make_inference_config()
    model = om.convert_to_analog(add_adapters(make_digital_model()), config)
    om.convert_to_analog(model.base_model.model[0].lora_A, config, inplace=True)
    assert len(get_analog_names(model)) == 3
    om.save(model, tmp_path / "model.safetensors")

    loaded = om.convert_to_analog(add_adapters(make_digital_model()), config)
    om.load(loaded, tmp_path / "model.safetensors")
    assert get_analog_names(loaded) == get_analog_names(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
