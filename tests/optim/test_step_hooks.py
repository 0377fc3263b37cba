"""Step hooks, optimizer subclasses and wrappers, and exceptions in a step."""

import contextlib
import copy
import inspect

import pytest
import torch
from kinds import assert_exactly_equal, copy_state_dict, make_converted_model, train_on_random_data
from support import (
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_read_config,
    run_optimizer_step,
    to_float_tensor,
)
from torch import nn, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import ohmtorch as om
from ohmtorch.optim import layer_update

pytestmark = pytest.mark.usefixtures("reference_backend")

PULSE_SIZE = 0.125


def make_pulsed_layer():
    return make_linear_with_weights(
        torch.zeros(2, 3), make_perfect_read_config(make_noiseless_device(dw_min=PULSE_SIZE))
    )


def assert_moved_by_pulses(weight):
    pulse_counts = weight.detach() / PULSE_SIZE
    assert_near(pulse_counts, pulse_counts.round())
    assert pulse_counts.abs().min() >= 1


class DelegatingAdam(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


class WrappedAdam(optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)


class ShiftingOptimizer(optim.Optimizer):
    """Needs no gradient, and subtracts `lr` from the weights before it calls any closure."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(self.param_groups[0]["lr"])
        return None if closure is None else closure()


@pytest.mark.parametrize("scope", ["instance", "global"])
@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.Adam, DelegatingAdam, WrappedAdam])
def test_hooks_observe_gradients_and_updated_weights(device, optimizer_class, scope):
    layer = make_pulsed_layer()
    # This makes PyTorch wrap `Adam.step`, so that the step of a subclass runs the hooks twice.
    optim.Adam(layer.parameters())
    optimizer = optimizer_class(layer.parameters(), 0.3)
    gradients = []
    weights = []
    is_global = scope == "global"
    add_pre_hook = (
        register_optimizer_step_pre_hook if is_global else optimizer.register_step_pre_hook
    )
    add_post_hook = (
        register_optimizer_step_post_hook if is_global else optimizer.register_step_post_hook
    )
    with (
        add_pre_hook(lambda *_: gradients.append(layer.weight.grad.clone())),
        add_post_hook(lambda *_: weights.append(layer.get_weights()[0])),
    ):
        run_optimizer_step(
            layer, optimizer, torch.full((3,), 2.0), lambda outputs: 4 * outputs.sum()
        )
    assert_near(torch.stack(gradients), 8)
    assert_near(torch.stack(weights), layer.weight.expand(len(weights), -1, -1))
    assert_moved_by_pulses(layer.weight)


def test_hooks_that_clip_gradients_and_change_the_rate_apply(device):
    digital = nn.Linear(3, 2)
    analog = om.convert_to_analog(digital, om.FloatingPointRPUConfig())

    def clip_gradients(optimizer, *_):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
        optimizer.param_groups[0]["lr"] *= 3

    def decay_rate(optimizer, *_):
        optimizer.param_groups[0]["lr"] /= 5

    for layer in analog, digital:
        optimizer = optim.SGD(layer.parameters(), 0.1)
        optimizer.register_step_pre_hook(clip_gradients)
        optimizer.register_step_post_hook(decay_rate)
        # The scheduler replaces `step` on the optimizer instance.
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for _ in range(3):
            run_optimizer_step(layer, optimizer, torch.ones(3))
            scheduler.step()
    assert_near(analog.weight, digital.weight)


@pytest.mark.parametrize("has_closure", [False, True])
def test_optimizer_without_gradients_writes_pulses(device, has_closure):
    layer = make_pulsed_layer()
    closure = (lambda: layer(torch.ones(3))) if has_closure else None
    ShiftingOptimizer(layer.parameters(), 0.2).step(closure)
    assert_moved_by_pulses(layer.get_weights()[0])


def test_call_of_a_moved_pulsed_layer_outside_a_closure_raises(device):
    layer = make_pulsed_layer()

    class ProbingOptimizer(ShiftingOptimizer):
        def step(self):
            super().step()
            layer(torch.ones(3))

    with pytest.raises(om.ModuleError, match="closure"):
        ProbingOptimizer(layer.parameters(), 0.2).step()


def test_step_of_another_optimizer_inside_a_step_writes_pulses(device):
    outer_layer = make_pulsed_layer()
    inner_layer = make_pulsed_layer()
    inner_optimizer = optim.Adam(inner_layer.parameters(), 0.2)

    class NestingAdam(optim.Adam):
        def step(self):
            run_optimizer_step(inner_layer, inner_optimizer, torch.ones(3))
            super().step()

    run_optimizer_step(outer_layer, NestingAdam(outer_layer.parameters(), 0.2), torch.ones(3))
    assert_moved_by_pulses(inner_layer.weight)
    assert_moved_by_pulses(outer_layer.weight)


def test_decorated_step_without_functools_wraps_writes_pulses(device):
    class DecoratedOptimizer(ShiftingOptimizer):
        def step(self):
            super().step()

    layer = make_pulsed_layer()
    optimizer = DecoratedOptimizer(layer.parameters(), 0.2)
    hooked_step = DecoratedOptimizer.step
    DecoratedOptimizer.step = lambda self: hooked_step(self)
    run_optimizer_step(layer, optimizer, torch.ones(3))
    assert_moved_by_pulses(layer.weight)


def test_compiled_optimizer_step_writes_pulses():
    layer = make_pulsed_layer()
    optimizer = optim.Adam(layer.parameters(), 0.2)
    layer(torch.ones(3)).sum().backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_moved_by_pulses(layer.weight)


@pytest.mark.parametrize("algorithm", ["sgd", "tiki-taka", "ttv2", "agad", "mp"])
def test_optimizer_without_rate_trains_as_with_rate_one(device, algorithm):
    class SignDescent(optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(parameter.grad.sign() / 16)

    config = om.build_config(
        algorithm, make_noiseless_device(om.SoftBoundsReferenceDevice, dw_min=2**-6)
    )
    layers = [make_linear_with_weights(torch.zeros(2, 3), config)]
    layers.append(copy.deepcopy(layers[0]))
    for layer, rate in zip(layers, (None, 1.0), strict=True):
        optimizer = SignDescent(layer.parameters(), {"lr": rate})
        for _ in range(12):
            run_optimizer_step(layer, optimizer, torch.ones(8, 3))
    assert layers[0].weight.abs().max() > 0.01
    assert_near(layers[0].weight, layers[1].weight)


def test_averaged_model_holds_the_mean_of_the_weights(device):
    layer = make_linear_with_weights(torch.zeros(2, 3), om.FloatingPointRPUConfig())
    optimizer = optim.SGD(layer.parameters(), 0.1)
    averaged = optim.swa_utils.AveragedModel(layer)
    scheduler = optim.swa_utils.SWALR(optimizer, 0.1)
    for _ in range(3):
        run_optimizer_step(layer, optimizer, torch.ones(3))
        scheduler.step()
        averaged.update_parameters(layer)
    assert_near(averaged(torch.ones(3)), -0.6)


@contextlib.contextmanager
def expect_interrupt_after(owner, name, monkeypatch):
    """Make `owner.name` raise `KeyboardInterrupt` after it has run, and expect that exception."""
    function = getattr(owner, name)

    def call_and_interrupt(*args, **kwargs):
        function(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patcher, pytest.raises(KeyboardInterrupt):
        patcher.setattr(owner, name, call_and_interrupt)
        yield


def get_crossbar_state(model):
    return {
        name: value for name, value in copy_state_dict(model).items() if not name.endswith("bias")
    }


@pytest.mark.parametrize("momentum", [0.0, 0.9], ids=["in-memory", "digital"])
def test_interrupt_in_the_optimizer_leaves_the_devices_unchanged(device, momentum, monkeypatch):
    model = make_converted_model("ttv2")
    optimizer = optim.SGD(model.parameters(), 0.1, momentum)
    train_on_random_data(model, optimizer, steps=2)
    expected = get_crossbar_state(model)
    with expect_interrupt_after(inspect.getmodule(optim.SGD), "sgd", monkeypatch):
        train_on_random_data(model, optimizer)
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert_exactly_equal(get_crossbar_state(model), expected)
    reference = copy.deepcopy(model)
    for trained_model in model, reference:
        torch.manual_seed(1)
        train_on_random_data(trained_model, optim.SGD(trained_model.parameters(), 0.1, momentum))
    assert_exactly_equal(copy_state_dict(model), copy_state_dict(reference))


@pytest.mark.parametrize(
    "momentum, function_name", [(0.0, "apply_samples"), (0.9, "apply_digital_step")]
)
def test_interrupt_between_layers_keeps_algorithm_state(
    device, momentum, function_name, monkeypatch
):
    model = make_converted_model("ttv2")
    optimizer = optim.SGD(model.parameters(), 0.1, momentum)
    train_on_random_data(model, optimizer, steps=2)
    reference, reference_optimizer = copy.deepcopy((model, optimizer))
    last_layer_state = get_crossbar_state(model[3])
    torch.manual_seed(1)
    with expect_interrupt_after(layer_update, function_name, monkeypatch):
        train_on_random_data(model, optimizer)
    torch.manual_seed(1)
    train_on_random_data(reference, reference_optimizer)
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert_exactly_equal(copy_state_dict(model[0]), copy_state_dict(reference[0]))
    assert_exactly_equal(get_crossbar_state(model[3]), last_layer_state)


@pytest.mark.parametrize("origin", ["closure", "pre-hook", "post-hook"])
def test_step_after_an_exception_writes_pulses(device, origin):
    layer = make_pulsed_layer()
    optimizer = optim.Adam(layer.parameters(), 0.2)

    def raise_error(*_):
        raise ZeroDivisionError

    layer(torch.ones(3)).sum().backward()
    add_hook = {
        "closure": contextlib.nullcontext,
        "pre-hook": optimizer.register_step_pre_hook,
        "post-hook": optimizer.register_step_post_hook,
    }[origin]
    with add_hook(raise_error), pytest.raises(ZeroDivisionError):
        optimizer.step(raise_error if origin == "closure" else None)
    assert_near(layer.weight.grad, 1)
    optimizer.step()
    assert_moved_by_pulses(layer.get_weights()[0])


def test_interrupted_hardware_aware_step_is_clipped(device, monkeypatch):
    clip = om.WeightClipParameter(fixed_value=0.25, type=om.WeightClipType.FIXED_VALUE)
    layer = make_linear_with_weights([[0.0, 0.0]], make_inference_config(clip=clip))
    with expect_interrupt_after(inspect.getmodule(optim.SGD), "sgd", monkeypatch):
        run_optimizer_step(layer, optim.SGD(layer.parameters(), 1.0), to_float_tensor([1, -0.125]))
    assert_near(layer.get_weights()[0], [-0.25, 0.125])
