"""`torch.compile` gives the results of the eager model."""

import copy

import pytest
import torch
import torch._dynamo
from kinds import (
    CROSSBAR_KINDS,
    AllLayersModel,
    assert_exactly_equal,
    copy_state_dict,
    make_config_for_kind,
    make_converted_model,
    make_small_model,
    train_on_random_data,
)
from support import (
    DETERMINISTIC_PULSES,
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_noiseless_io,
    make_perfect_read_config,
    run_optimizer_step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import ohmtorch as om

pytestmark = pytest.mark.filterwarnings("error::ohmtorch.OhmtorchWarning")


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def compile_full_graph(function, compiler_backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=compiler_backend)


def make_noiseless_config(kind):
    """Build a deterministic config. `kind` is "pulsed" or "hardware-aware"."""
    if kind == "pulsed":
        device_config = make_noiseless_device(om.SoftBoundsDevice, w_min=-3.0, w_max=3.0)
        return make_perfect_read_config(device_config, pulse_type=DETERMINISTIC_PULSES)
    mapping = make_config_for_kind("hardware-aware").mapping
    config = make_inference_config(make_noiseless_io(out_bound=0.9), mapping=mapping)
    config.pre_post.input_range = om.InputRangeParameter(enable=True, init_from_data=2)
    return config


@pytest.mark.parametrize("kind", ["pulsed", "hardware-aware"])
@pytest.mark.parametrize(
    "make_model, compiler_backend", [(AllLayersModel, "aot_eager"), (make_small_model, "inductor")]
)
def test_compiled_training_matches_eager_training(
    device, reference_backend, kind, make_model, compiler_backend
):
    eager_model = om.convert_to_analog(make_model(), make_noiseless_config(kind))
    model_copy = copy.deepcopy(eager_model)
    initial_state = copy_state_dict(eager_model)
    for model in eager_model, compile_full_graph(model_copy, compiler_backend):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for seed in range(3):
            torch.manual_seed(seed)
            train_on_random_data(model, optimizer)
    tolerance = 2e-3 if kind == "pulsed" else 1e-5  # a pulse count may round differently
    pairs = zip(model_copy.named_parameters(), eager_model.parameters(), strict=True)
    for (name, actual), expected in pairs:
        assert_near(actual, expected, tolerance)
        assert_near(actual.grad, expected.grad, 1e-3)
        if "weight" in name:
            assert not torch.equal(actual.cpu(), initial_state[name])


@pytest.mark.parametrize("kind", CROSSBAR_KINDS)
def test_compiled_training_updates_crossbar_reproducibly(kind):
    def run_training():
        torch.manual_seed(1)
        model = make_converted_model(kind)
        initial_state = copy_state_dict(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        train_on_random_data(compile_full_graph(model), optimizer, steps=2)
        return initial_state, copy_state_dict(model)

    with om.use_backend("torch"):
        initial_state, final_state = run_training()
        _, repeated_final_state = run_training()
    assert_exactly_equal(repeated_final_state, final_state)
    changed_names = [
        name for name in initial_state if not torch.equal(initial_state[name], final_state[name])
    ]
    assert any("bias" not in name and "key" not in name for name in changed_names)


def test_noise_is_new_per_call_and_repeated_in_recomputation(device):
    layer = om.AnalogLinear(5, 5)
    inputs = torch.ones(4, 5, requires_grad=True)
    first_outputs, second_outputs = compile_full_graph(lambda x: (layer(x), layer(x)))(inputs)
    assert not torch.equal(first_outputs, second_outputs)

    def run_checkpointed(x):
        return checkpoint(lambda x: layer(x).exp(), x, use_reentrant=False)

    layer.rpu_config.backward.is_perfect = True
    outputs = compile_full_graph(run_checkpointed)(inputs)
    (input_gradient,) = torch.autograd.grad(outputs.sum(), inputs)
    assert_near(input_gradient, outputs @ layer.weight)


def test_compiled_layer_follows_drift_writes_config_edits_and_new_shapes(device, reference_backend):
    layer = om.AnalogConv1d(2, 3, 2, padding=1, rpu_config=make_inference_config()).eval()
    compiled_layer = compile_full_graph(layer)

    def assert_outputs_match(batch_size):
        inputs = torch.randn(batch_size, 2, batch_size + 1)
        assert_near(compiled_layer(inputs), layer(inputs))

    assert_outputs_match(batch_size=2)
    layer.drift_analog_weights(1e6)
    assert_outputs_match(batch_size=3)
    layer.weight.data.mul_(2)
    assert_outputs_match(batch_size=4)
    layer.rpu_config.forward.out_scale = 3.0
    assert_outputs_match(batch_size=5)


def test_compiled_step_function_matches_eager_step(device):
    eager_model = om.convert_to_analog(make_small_model(), make_noiseless_config("pulsed"))
    model_copy = copy.deepcopy(eager_model)
    inputs = torch.randn(3, 2, 4)
    run_compiled_step = torch.compile(run_optimizer_step, backend="aot_eager")
    for model, run_step in (eager_model, run_optimizer_step), (model_copy, run_compiled_step):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            run_step(model, optimizer, inputs)
    torch.testing.assert_close(copy_state_dict(model_copy), copy_state_dict(eager_model))


@torch._dynamo.config.patch(allow_rnn=True)
def test_recurrent_layer_compiles():
    model = om.convert_to_analog(nn.LSTM(3, 4, bidirectional=True), make_inference_config())
    inputs = torch.randn(2, 2, 3)
    assert_near(compile_full_graph(lambda x: model(x)[0])(inputs), model(inputs)[0])
