"""Cached launch lists give the same results as the code that planned them."""

import gc
import sys
import weakref

import pytest
import torch
from support import assert_near, make_inference_config, make_noiseless_io, run_optimizer_step
from torch import nn

import ohmtorch as om
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.launch.launch_list import LaunchList


def make_ttv2_config(management):
    config = om.build_config("ttv2", om.SoftBoundsReferenceDevice(dw_min=0.01))
    config.forward.noise_management = management
    return config


def make_hardware_aware_config(**modifier):
    config = om.StandardHWATrainingPreset()
    config.pre_post.input_range.init_from_data = 2
    for name, value in modifier.items():
        setattr(config.modifier, name, value)
    return config


CONFIGS = {
    "ttv2": lambda: make_ttv2_config("AbsMax"),
    "running peaks": lambda: make_ttv2_config("AverageAbsMax"),
    "mixed precision": lambda: om.build_config("mp", om.SoftBoundsReferenceDevice(dw_min=0.01)),
    "write noise": om.ReRamSBPreset,
    "floating point": om.FloatingPointRPUConfig,
    "hardware-aware": make_hardware_aware_config,
    "by sample": lambda: make_hardware_aware_config(
        type="AddNormal", std_dev=0.05, per_batch_sample=True, enable_during_test=True
    ),
}


def train_model(config, momentum):
    """Rates, addresses, batch sizes, weights, modes and settings all change on the way."""
    torch.manual_seed(1)
    layers = (
        om.AnalogConv1d(2, 2, 2, padding=1, rpu_config=config),
        om.AnalogLinear(5, 2, rpu_config=config),
    )
    model = nn.Sequential(*layers)
    results = []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    for step_index in range(9):
        optimizer.param_groups[0]["lr"] = 0.001 * (1 + step_index)
        if step_index == 5:
            layers[0].weight.data.mul_(0.5)
            layers[1].bias.data = layers[1].bias.data + 1
        if step_index == 8:
            layers[1].rpu_config.forward.out_scale = 2
        x = torch.randn(2 + (step_index == 3), 2, 4, requires_grad=True)
        run_optimizer_step(model.train(), optimizer, x)
        results += x.grad, model.eval()(x).detach()
    return model.state_dict(), results


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize(
    "name, momentum",
    [
        *((name, 0) for name in ("ttv2", "hardware-aware", "floating point")),
        *(
            pytest.param(name, momentum, marks=pytest.mark.slow_to_compile)
            for name, momentum in [
                *(("running peaks", 0), ("mixed precision", 0), ("write noise", 0)),
                *(("by sample", 0), ("ttv2", 0.5), ("mixed precision", 0.5)),
            ]
        ),
    ],
)
def test_cached_runs_equal_uncached_runs(backend, monkeypatch, name, momentum):
    cached_results = train_model(CONFIGS[name](), momentum)
    monkeypatch.setattr(Crossbar, "get_launch_context", lambda crossbar: None)
    uncached_results = train_model(CONFIGS[name](), momentum)
    torch.testing.assert_close(cached_results, uncached_results, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ttv2", "hardware-aware", "mixed precision"])
def test_steady_steps_plan_nothing(monkeypatch, reference_backend, name):
    layer = om.AnalogLinear(5, 2, rpu_config=CONFIGS[name]())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    run_optimizer_step(layer, optimizer, torch.randn(2, 5, requires_grad=True))
    monkeypatch.setattr(LaunchList, "_plan", lambda *_: pytest.fail("planned again"))
    weight = layer.weight.detach().clone()
    optimizer.param_groups[0]["lr"] = 10.0
    om.SingleRPUConfig().forward.out_noise = 0.1
    for _ in range(5):
        run_optimizer_step(layer, optimizer, torch.randn(2, 5, requires_grad=True))
    assert not layer.weight.equal(weight)


def test_launch_list_is_not_reused_for_weights_of_another_precision(device):
    layer = om.AnalogLinear(6, 2, rpu_config=make_inference_config(make_noiseless_io()))
    x = torch.rand(1, 6)
    expected = [layer(x) for _ in range(3)][-1]
    assert_near(layer.double()(x), expected)


def test_removing_a_learned_parameter_takes_effect():
    config = om.FloatingPointRPUConfig()
    config.mapping.learn_out_scaling = True
    layer = om.AnalogLinear(6, 2, bias=False, rpu_config=config)
    layer.analog_module.out_scaling_alpha.data.fill_(2)
    x = torch.rand(1, 6)
    with torch.no_grad():
        doubled = layer(x)
        layer.analog_module.out_scaling_alpha = None
        assert_near(layer(x), doubled / 2)


def test_buffers_may_move_in_memory_between_calls():
    layer = om.AnalogLinear(6, 2, rpu_config=om.FloatingPointRPUConfig())
    x = torch.rand(1, 6)
    expected = layer(x)
    for buffer in layer.buffers():
        old_memory = buffer.data
        buffer.data = old_memory.clone()
        old_memory.zero_()
    assert_near(layer(x), expected)


def test_launch_lists_do_not_keep_a_crossbar_alive(reference_backend):
    layer = om.AnalogLinear(5, 2, rpu_config=make_hardware_aware_config())
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for _ in range(2):
        run_optimizer_step(layer, optimizer, torch.randn(2, 5))
    reference = weakref.ref(layer.analog_module)
    gc.disable()
    try:
        del layer, optimizer
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "layer_class, input_shape", [(om.AnalogLinear, (2, 3)), (om.AnalogConv1d, (2, 3, 4))]
)
def test_cached_forward_call_launches_within_six_frames(layer_class, input_shape):
    layer = layer_class(3, 2, 1)
    x = torch.randn(input_shape)
    layer(x)
    depths = []

    def record_depth(frame, event, _):
        if event == "call" and frame.f_code.co_name == "launch_all":
            depths.append(0)
            while frame.f_code is not layer_class.forward.__code__:
                depths[-1] += "ohmtorch" in frame.f_globals["__name__"]
                frame = frame.f_back

    sys.setprofile(record_depth)
    try:
        layer(x)
    finally:
        sys.setprofile(None)
    assert depths and max(depths) <= 6


def test_editing_a_config_changes_the_graph_key_of_its_layer_only():
    first, second = (om.AnalogLinear(3, 2, rpu_config=om.InferenceRPUConfig()) for _ in range(2))
    other_key = second.analog_module.get_graph_key()
    keys = [first.analog_module.get_graph_key()]
    first.rpu_config.forward.out_noise = 0.1
    keys.append(first.analog_module.get_graph_key())
    first.get_synced_crossbar()
    keys.append(first.analog_module.get_graph_key())
    first.rpu_config.noise_model = om.PCMLikeNoiseModel(g_max=10.0)
    keys.append(first.analog_module.get_graph_key())
    first.eval().program_analog_weights()
    keys.append(first.analog_module.get_graph_key())
    assert len(set(keys)) == len(keys)
    assert second.analog_module.get_graph_key() == other_key
