"""Saving, loading and resuming a run, and the errors for invalid files."""

import copy
import os
import signal
import sys

import pytest
import torch
from kinds import (
    CROSSBAR_KINDS,
    AllLayersModel,
    assert_exactly_equal,
    copy_state_dict,
    make_converted_model,
    make_small_model,
    train_on_random_data,
)
from safetensors.torch import load_file, save_file
from torch import nn

import ohmtorch as om
from ohmtorch.storage import file

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def make_training_objects(model, momentum):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=momentum)
    return {
        "optimizer": optimizer,
        "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]),
    }


def continue_training(model, optimizer, schedule):
    for _ in range(2):
        train_on_random_data(model, optimizer)
        schedule.step()


@pytest.mark.parametrize(
    "kind, model_factory, momentum",
    [(kind, make_small_model, momentum) for kind in CROSSBAR_KINDS for momentum in (0.0, 0.9)]
    + [("ttv2", AllLayersModel, 0.0), ("hardware-aware", AllLayersModel, 0.9)],
)
def test_a_resumed_run_equals_the_uninterrupted_one(device, path, kind, model_factory, momentum):
    model = make_converted_model(kind, model_factory)
    training_objects = make_training_objects(model, momentum)
    continue_training(model, **training_objects)
    om.save(model, path, **training_objects, epoch=7)
    checkpoint_state = copy_state_dict(model)
    continue_training(model, **training_objects)
    resumed = make_converted_model(kind, model_factory)
    resumed_objects = make_training_objects(resumed, momentum)
    assert om.load(resumed, path, **resumed_objects) == {"epoch": 7}
    continue_training(resumed, **resumed_objects)
    assert_exactly_equal(copy_state_dict(resumed), copy_state_dict(model))
    assert any(
        not torch.equal(value, checkpoint_state[name])
        for name, value in copy_state_dict(model).items()
    )


@pytest.mark.parametrize("model_factory", [make_small_model, AllLayersModel])
def test_digital_model_gets_the_saved_config_and_programmed_state(device, path, model_factory):
    model = make_converted_model("hardware-aware", model_factory).eval()
    inputs = torch.randn(3, 2, 4)
    model.drift_analog_weights(3600.0)
    om.save(model, path)
    loaded = model_factory().eval()
    om.load(loaded, path)
    outputs = []
    for network in model, loaded:
        torch.manual_seed(1)
        output_after_hour = network(inputs)
        network.drift_analog_weights(86400.0)
        outputs.append((output_after_hour, network(inputs)))
    assert_exactly_equal(*outputs)


def test_config_mismatch_requires_the_hardware_argument(path):
    source = make_converted_model("inference")
    om.save(source, path)
    model = make_converted_model("inference")
    model[3].rpu_config.forward.out_noise = 0.5
    initial_state = copy_state_dict(model)
    weight = model[3].weight
    with pytest.raises(om.CheckpointError, match="3 differs in forward.out_noise"):
        om.load(model, path)
    assert_exactly_equal(copy_state_dict(model), initial_state)
    for hardware, noise in ("model", 0.5), ("file", 0.06):
        om.load(model, path, hardware)
        assert model[3].rpu_config.forward.out_noise == noise
        assert model[3].weight is weight
        assert_exactly_equal(weight, source[3].weight)


def test_tied_weights_are_stored_once_and_stay_tied(path):
    def make_tied_model():
        model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
        model[1].weight = model[0].weight
        return model

    model = make_converted_model("inference", make_tied_model)
    om.save(model, path)
    assert "0.weight" in load_file(path)
    assert "1.weight" not in load_file(path)
    loaded = make_tied_model()
    om.load(loaded, path)
    assert loaded[0].weight is loaded[1].weight
    assert_exactly_equal(copy_state_dict(loaded), copy_state_dict(model))


def replace_metadata(path, **metadata):
    save_file(load_file(path), path, metadata)


def save_run(path, model, momentum=0):
    om.save(model, path, **make_training_objects(model, momentum))


def save_with_optimizer_of_first_layer(path):
    model = make_converted_model("agad")
    om.save(model, path, **make_training_objects(model[0], 0))


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-2] + b"xy"), "damaged"),
        (lambda path: torch.save({}, path), "no safetensors file"),
        (replace_metadata, "not written by ohmtorch.save"),
        (lambda path: replace_metadata(path, ohmtorch_format="3"), "newer ohmtorch"),
        (lambda path: om.save(make_converted_model("agad"), path), "holds no optimizer"),
        (lambda path: save_run(path, make_converted_model("agad")[:1], 0.9), "digital in"),
        (lambda path: save_run(path, make_converted_model("agad", AllLayersModel)), "fit"),
        (save_with_optimizer_of_first_layer, "parameter group"),
    ],
)
def test_invalid_file_raises_and_changes_no_state(path, damage, message):
    model = make_converted_model("agad")
    training_objects = make_training_objects(model, 0.9)
    om.save(model, path, **training_objects)
    damage(path)
    continue_training(model, **training_objects)

    def get_full_state():
        return (
            copy_state_dict(model),
            training_objects["optimizer"].state_dict()["state"],
            torch.get_rng_state(),
        )

    initial_state = copy.deepcopy(get_full_state())
    with pytest.raises(om.CheckpointError, match=message):
        om.load(model, path, **training_objects)
    assert_exactly_equal(get_full_state(), initial_state)


def test_shape_mismatch_leaves_earlier_layers_unchanged(path):
    om.save(make_converted_model("sgd"), path)
    model = make_converted_model(
        "sgd", lambda: nn.Sequential(*make_small_model()[:3], nn.Linear(6, 5))
    )
    initial_state = copy_state_dict(model)
    with pytest.raises(om.CheckpointError, match=r"3.weight should have shape \(5, 6\)"):
        om.load(model, path)
    assert_exactly_equal(copy_state_dict(model), initial_state)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_process_killed_during_save_preserves_the_existing_file(path, monkeypatch):
    first = make_converted_model("sgd")
    om.save(first, path)
    second = make_converted_model("sgd")

    def write_half_and_kill(tensors, temporary_path, metadata):
        save_file(tensors, temporary_path, metadata)
        os.truncate(temporary_path, temporary_path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    child_pid = os.fork()
    if child_pid == 0:
        try:
            monkeypatch.setattr(file, "save_file", write_half_and_kill)
            om.save(second, path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL
    om.load(second, path)
    assert_exactly_equal(copy_state_dict(second), copy_state_dict(first))


def test_unsupported_value_raises_before_the_file_is_modified(path):
    model = make_converted_model("sgd")
    om.save(model, path, note="first")
    with pytest.raises(om.OhmtorchError, match="function cannot be stored"):
        om.save(model, path, note=make_small_model)
    assert om.load(model, path) == {"note": "first"}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kind", CROSSBAR_KINDS)
def test_state_dict_round_trips_through_safetensors(path, kind):
    model = make_converted_model(kind, AllLayersModel)
    train_on_random_data(model, om.AnalogAdam(model.parameters()))
    save_file(model.state_dict(), path)
    loaded = make_converted_model(kind, AllLayersModel)
    loaded.load_state_dict(load_file(path))
    assert_exactly_equal(copy_state_dict(loaded), copy_state_dict(model))
