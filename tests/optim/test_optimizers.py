"""PyTorch training patterns: on exact devices against the digital model, and with pulses."""

import copy
import functools
import warnings

import pytest
import torch
from support import (
    DETERMINISTIC_PULSES,
    assert_mean,
    assert_near,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_io,
    make_perfect_read_config,
    run_optimizer_step,
    to_float_tensor,
)
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import ohmtorch as om
from ohmtorch.algorithms.samples import Samples

make_sgd = functools.partial(optim.SGD, lr=0.05)


def compute_loss(model, inputs):
    return model(inputs).sin().mean()


def run_plain_step(model, optimizer, inputs):
    optimizer.zero_grad()
    compute_loss(model, inputs).backward()
    optimizer.step()


def accumulate_in_one_buffer(model, optimizer, inputs):
    optimizer.zero_grad(set_to_none=False)
    buffer = torch.empty_like(inputs)
    for factor in 1, -2:
        compute_loss(model, buffer.copy_(factor * inputs)).backward()
    compute_loss(model, inputs[:1]).backward()
    buffer.zero_()
    optimizer.step()


def discard_gradient_and_probe_inputs(model, optimizer, inputs):
    compute_loss(model, 5 * inputs).backward()
    optimizer.zero_grad()
    probe = inputs.clone().requires_grad_()
    torch.autograd.grad(compute_loss(model, probe), probe)
    (compute_loss(model, inputs) + compute_loss(model, -2 * inputs)).backward()
    optimizer.step()


def make_step_with_edit(edit_gradients):
    """Return a step that calls `edit_gradients(parameters)` before the optimizer."""

    def run_step(model, optimizer, inputs):
        optimizer.zero_grad()
        compute_loss(model, inputs).backward()
        edit_gradients(list(model.parameters()))
        optimizer.step()

    return run_step


def run_step_with_scaler(model, optimizer, inputs):
    scaler = torch.amp.GradScaler(inputs.device.type)
    for factor in torch.inf, 1:
        optimizer.zero_grad()
        scaler.scale(factor * compute_loss(model, inputs)).backward()
        scaler.step(optimizer)
        scaler.update()


def run_step_with_closure(model, optimizer, inputs):
    def evaluate_loss():
        optimizer.zero_grad()
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        return loss

    optimizer.step(evaluate_loss)


def run_step_with_checkpoint(model, optimizer, inputs):
    run_plain_step(lambda inputs: checkpoint(model, inputs, use_reentrant=False), optimizer, inputs)


def run_step_with_penalty(model, optimizer, inputs):
    optimizer.zero_grad()
    loss = compute_loss(model, inputs)
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    (loss + penalty).backward()
    optimizer.step()


class HalvingSGD(optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.5)


def compute_norms_of_views(parameters):
    for parameter in parameters:
        parameter.grad.view(-1).norm()


def zero_first_rows(parameters):
    for parameter in parameters:
        parameter.grad[0].zero_()


def add_offset(parameters):
    for parameter in parameters:
        parameter.grad.data.add_(0.1)


#: Pairs of an optimizer factory and a step function, by the route that pulsed devices take.
IN_MEMORY_CASES = [
    (make_sgd, run_plain_step),
    (functools.partial(om.AnalogSGD, lr=0.05), accumulate_in_one_buffer),
    (make_sgd, discard_gradient_and_probe_inputs),
    (make_sgd, make_step_with_edit(lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01))),
    (make_sgd, make_step_with_edit(compute_norms_of_views)),
    (make_sgd, run_step_with_scaler),
    (functools.partial(make_sgd, fused=True), run_step_with_scaler),
    (make_sgd, run_step_with_closure),
    (make_sgd, run_step_with_checkpoint),
]
DIGITAL_CASES = [
    (functools.partial(make_sgd, momentum=0.9, weight_decay=0.5), run_plain_step),
    (functools.partial(make_sgd, maximize=True), run_plain_step),
    (functools.partial(om.AnalogAdam, lr=0.01), run_plain_step),
    (functools.partial(om.AnalogOptimizer, optim.RMSprop), run_plain_step),
    (functools.partial(optim.LBFGS, lr=0.1, max_iter=2), run_step_with_closure),
    (functools.partial(HalvingSGD, lr=0.05), run_plain_step),
    (
        make_sgd,
        make_step_with_edit(lambda parameters: nn.utils.clip_grad_value_(parameters, 0.001)),
    ),
    (make_sgd, make_step_with_edit(zero_first_rows)),
    (make_sgd, make_step_with_edit(add_offset)),
    (make_sgd, run_step_with_penalty),
]


@pytest.mark.parametrize(
    "device_model",
    [om.IdealDevice(), make_noiseless_device(w_min=-9, w_max=9)],
    ids=["ideal", "bounded"],
)
@pytest.mark.parametrize("make_optimizer, run_step", IN_MEMORY_CASES + DIGITAL_CASES)
def test_training_equals_that_of_the_digital_model(device, device_model, make_optimizer, run_step):
    digital = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Linear(4, 2))
    config = make_perfect_read_config(device_model, pulse_type=om.PulseType.NONE_WITH_DEVICE)
    analog = om.convert_to_analog(digital, config)
    inputs = torch.randn(3, 2, 5)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        for model in analog, digital:
            optimizer = make_optimizer(model.parameters())
            for _ in range(3):
                run_step(model, optimizer, inputs)
    assert_near(analog(inputs), digital(inputs), 1e-4)
    for actual, expected in zip(analog.parameters(), digital.parameters(), strict=True):
        assert_near(actual, expected, 1e-4)
        assert_near(actual.grad, expected.grad, 1e-4)
    # Each of the two layers warns once if plain SGD cannot use the in-memory update.
    is_rerouted = make_optimizer is make_sgd and (make_sgd, run_step) in DIGITAL_CASES
    expected_count = 2 if is_rerouted and isinstance(device_model, om.PulsedDevice) else 0
    assert (
        sum(warning.category is om.OhmtorchWarning for warning in caught_warnings) == expected_count
    )


def test_bare_sgd_never_forms_the_dense_gradient(device, monkeypatch):
    monkeypatch.delattr(Samples, "compute_outer_product")
    layer = make_linear_with_weights(
        [[0.875]], make_perfect_read_config(make_noiseless_device(dw_min=0.125))
    )
    optimizer = optim.SGD(layer.parameters(), lr=1.0)
    for output_gradient in -0.5, 0.5:
        layer(torch.ones(1)).backward(to_float_tensor([output_gradient]))
    optimizer.step()
    assert_near(layer.weight, 0.5)


def test_frozen_layers_and_group_rates(device):
    config = make_perfect_read_config(make_noiseless_device(dw_min=2**-6))
    model = nn.Sequential(*(make_linear_with_weights([[0.5]], config) for _ in range(3)))
    model[2].requires_grad_(False)
    groups = [
        {"params": layer.parameters(), "lr": 0.25 / (1 + index)}
        for index, layer in enumerate(model)
    ]
    optimizer = om.AnalogSGD(groups)
    optimizer.regroup_param_groups(model)
    run_optimizer_step(model, optimizer, torch.ones(1))
    assert_near([layer.weight.item() for layer in model], [0.4375, 0.46875, 0.5])


def test_digital_route_rounds_stochastically_up_to_a_full_train(backend, scale_sample_count):
    layer = make_linear_with_weights(
        torch.zeros(scale_sample_count(4000), 3),
        make_perfect_read_config(make_noiseless_device(dw_min=0.125), desired_bl=2),
    )
    run_optimizer_step(
        layer,
        optim.SGD(layer.parameters(), lr=0.125, momentum=0.5),
        to_float_tensor([[0.3, -2.5, 50], [0, 0, 0]]),
    )
    pulse_counts = layer.weight / 0.125
    assert_near(pulse_counts, pulse_counts.round())
    assert_mean(pulse_counts, [-0.3, 2.5, -4])


def test_digital_route_updates_the_fast_array(backend):
    compound = om.BufferedTransferCompound(
        unit_cell_devices=[make_noiseless_device(dw_min=0.125)] * 2,
        transfer_forward=make_perfect_io(),
        fast_lr=2,
        transfer_lr=2,
    )
    layer = make_linear_with_weights(
        [[0.0, 0.0]], make_perfect_read_config(compound, pulse_type=DETERMINISTIC_PULSES)
    )
    run_optimizer_step(
        layer, optim.SGD(layer.parameters(), lr=0.125, momentum=0.5), to_float_tensor([-2, 1])
    )
    assert_near(
        next(layer.analog_tiles()).get_hidden_parameters()["hidden_weights_0"], [0.5, -0.25]
    )
    assert_near(layer.weight, [0.125, 0])


@pytest.mark.parametrize("make_optimizer", [make_sgd, optim.Adam])
def test_nan_in_a_gradient_reaches_the_weights(backend, make_optimizer):
    layer = om.AnalogLinear(3, 2)
    run_optimizer_step(
        layer,
        make_optimizer(layer.parameters()),
        torch.ones(3),
        lambda outputs: outputs[0] * torch.nan + outputs[1],
    )
    assert layer.weight.isnan().tolist() == [[True] * 3, [False] * 3]


def test_checkpointing_replays_the_noise(device):
    layer = om.AnalogLinear(5, 5)

    def compute_squares(inputs):
        return layer(inputs).square()

    gradients = []
    for is_checkpointed in False, True:
        torch.manual_seed(1)
        inputs = torch.ones(4, 5, requires_grad=True)
        if is_checkpointed:
            squares = checkpoint(compute_squares, inputs, use_reentrant=False)
        else:
            squares = compute_squares(inputs)
        gradients += torch.autograd.grad(squares.sum(), inputs)
    assert_near(*gradients, 0)


def test_sampled_gradient_behaves_as_a_tensor():
    layer = make_linear_with_weights(
        [[0.0, 0.0]], make_perfect_read_config(make_noiseless_device())
    )
    layer(to_float_tensor([1, 2])).backward()
    gradient = layer.weight.grad
    assert gradient.tolist() == [[1, 2]]
    assert gradient.numpy().tolist() == [[1, 2]]
    assert copy.deepcopy(gradient).tolist() == [[1, 2]]
    assert repr(gradient) == repr(to_float_tensor([[1, 2]]))
    assert_near(copy.deepcopy(layer).weight, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("algorithm, rate", [("sgd", 0.05), ("ttv2", 0.002)])
def test_captured_step_trains_with_new_noise_and_detects_direct_writes(algorithm, rate):
    config = om.build_config(algorithm, om.SoftBoundsReferenceDevice(dw_min=0.01))
    layer = om.AnalogConv1d(2, 3, 2, bias=False, rpu_config=config).cuda()
    inputs = torch.randn(64, 2, 9, device="cuda")
    optimizer = make_sgd(layer.parameters(), lr=rate)
    target = nn.functional.conv1d(inputs, torch.full_like(layer.weight, 0.2))

    def run_step():
        optimizer.zero_grad()
        loss = (layer(inputs) - target).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    run_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = run_step()
    layer.weight.data.fill_(-0.2)
    layer = optimizer = None  # The graph holds references to both.
    replay_losses = []
    for _ in range(300):
        graph.replay()
        replay_losses.append(loss.clone())
    losses = torch.stack(replay_losses)
    assert losses[0] > 0.4
    assert losses[-50:].mean() < 0.1
    assert len(losses.unique()) > 290
