"""`captured` replays a step as a CUDA graph, and on the CPU calls it directly."""

import copy

import pytest
import torch
from kinds import (
    AllLayersModel,
    assert_exactly_equal,
    copy_state_dict,
    make_converted_model,
    make_small_model,
)
from support import (
    DETERMINISTIC_PULSES,
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_perfect_read_config,
)

import ohmtorch as om
from ohmtorch._torch_private import renew_accumulator

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_training_step(model, optimizer, python_calls=None):
    """Return a regression step. It appends to `python_calls` in each call that is not a replay."""

    def run_step(inputs):
        if python_calls is not None:
            python_calls.append(1)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[..., 0]).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return run_step


OPTIMIZER_FACTORIES = {
    "sgd": lambda parameters, lr: torch.optim.SGD(parameters, lr, fused=True),
    "adam": lambda parameters, lr: torch.optim.Adam(
        parameters, lr, fused=True, capturable=lr.is_cuda
    ),
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZER_FACTORIES)
@pytest.mark.parametrize("kind", ["pulsed", "hardware-aware"])
def test_replays_follow_a_schedule_and_new_shapes(device, kind, optimizer_name):
    if kind == "pulsed":
        config = make_perfect_read_config(
            make_noiseless_device(dw_min=1e-4), pulse_type=DETERMINISTIC_PULSES, desired_bl=1000
        )
    else:
        config = make_inference_config()
    eager_model = om.convert_to_analog(make_small_model(), config)
    batches = [torch.randn(4 if index == 6 else 3, 2, 4) for index in range(12)]
    python_calls = []

    def train_model(model, is_captured):
        optimizer = OPTIMIZER_FACTORIES[optimizer_name](model.parameters(), torch.tensor(0.05))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        step = make_training_step(model, optimizer, python_calls)
        if is_captured:
            step = om.captured(step)
        losses = []
        for inputs in batches:
            losses.append(step(inputs).detach())
            scheduler.step()
        return torch.stack(losses), model[0].weight, model[3].weight.grad

    captured_results = train_model(copy.deepcopy(eager_model), is_captured=True)
    eager_results = train_model(eager_model, is_captured=False)
    for actual, expected in zip(captured_results, eager_results, strict=True):
        assert_near(actual, expected, 3e-3)  # Steps are rounded to pulses at random.
    assert len(python_calls) == 12 + (12 if device == "cpu" else 5)


@needs_gpu
def test_config_edit_recaptures_only_the_step_of_the_edited_model():
    inputs = torch.randn(8, 2, 4, device="cuda")

    def make_captured_step(model, python_calls):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        return om.captured(make_training_step(model, optimizer, python_calls))

    def count_python_calls(step, python_calls):
        """Call `step` often enough to capture it, and count the calls that were not replays."""
        python_calls.clear()
        for _ in range(8):
            step(inputs)
        return len(python_calls)

    edited_calls = []
    other_calls = []
    edited_model = make_converted_model("sgd").cuda()
    edited_step = make_captured_step(edited_model, edited_calls)
    other_step = make_captured_step(make_converted_model("sgd").cuda(), other_calls)
    for step, python_calls in (edited_step, edited_calls), (other_step, other_calls):
        assert count_python_calls(step, python_calls) > 0
        assert count_python_calls(step, python_calls) == 0

    edited_model[0].rpu_config.forward.out_noise += 0.01
    assert count_python_calls(other_step, other_calls) == 0
    assert count_python_calls(edited_step, edited_calls) > 0
    assert count_python_calls(edited_step, edited_calls) == 0
    assert count_python_calls(other_step, other_calls) == 0


@needs_gpu
@pytest.mark.parametrize("kind", ["sgd", "agad", "mp", "averaging", "hardware-aware"])
def test_each_kind_learns_in_replays_and_can_be_resumed_after_them(kind, tmp_path):
    model = make_converted_model(kind).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    python_calls = []
    step = om.captured(make_training_step(model, optimizer, python_calls))
    losses = torch.stack([step(torch.randn(32, 2, 4, device="cuda")).detach() for _ in range(300)])
    assert len(python_calls) <= 5
    assert losses[-50:].mean() < 0.6 * losses[:3].mean()
    om.save(model, tmp_path / "checkpoint")
    loaded_model = make_small_model().cuda()
    om.load(loaded_model, tmp_path / "checkpoint")
    assert_exactly_equal(copy_state_dict(loaded_model), copy_state_dict(model))


@needs_gpu
def test_drift_between_replays_starts_from_the_trained_weights():
    model = om.convert_to_analog(AllLayersModel().cuda(), make_inference_config())
    step = om.captured(make_training_step(model, torch.optim.SGD(model.parameters(), 0.3)))
    inputs = torch.ones(3, 2, 4)
    for input_scale in 1, -5:
        for _ in range(8):
            model.train()
            step(input_scale * inputs.cuda())
        assert_near(model.head.get_weights()[0], model.head.weight)
        model.eval().drift_analog_weights(0.0)
        error = model.head.get_weights()[0].cuda() - model.head.weight
        assert 0 < error.abs().max() < 0.3 * model.head.weight.abs().max()


@needs_gpu
def test_captured_evaluation_has_new_noise_and_reflects_drift():
    model = make_converted_model("inference").cuda().eval()
    inputs = torch.randn(500, 2, 4, device="cuda")
    for layer in model.analog_layers():
        layer.rpu_config.drift_compensation = None

    @om.captured
    @torch.no_grad()
    def evaluate_model(batch):
        return model(batch)

    for drift_time in 0.0, 1e9:
        model.drift_analog_weights(drift_time)
        outputs = [evaluate_model(inputs) for _ in range(6)]
        assert not torch.equal(outputs[-2], outputs[-1])
        assert_near(outputs[-1].std(0), model(inputs).std(0), 0.03)


def test_parameter_gets_a_new_accumulator_while_an_old_graph_exists():
    weight = torch.ones(2, requires_grad=True)
    old_loss = (2 * weight).sum()
    address = weight.data_ptr()
    old_accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    renew_accumulator(weight)
    assert torch.autograd.graph.get_gradient_edge(weight).node is not old_accumulator
    (old_loss + (3 * weight).sum()).backward()
    assert weight.grad.tolist() == [5, 5]
    assert weight.data_ptr() == address
