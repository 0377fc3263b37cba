"""Checks on the stored training runs, which are the same for every file format."""

import torch
from kinds import assert_exactly_equal, copy_state_dict, train_on_random_data
from safetensors.torch import load_file
from support import assert_near

import ohmtorch as om


def read_model_tensors(path):
    """Return the tensors of the model's state dict. The names of all others start with "$"."""
    return {name: tensor for name, tensor in load_file(path).items() if not name.startswith("$")}


def assert_run_resumes(model, path):
    """Load `path` with a new optimizer, compare the state to the file, and continue training."""
    optimizer = torch.optim.SGD(model.parameters())
    plain_values = om.load(model, path, optimizer=optimizer)

    # The "hardware" tensors hold config digests, which may differ between releases.
    expected = {
        name: tensor for name, tensor in read_model_tensors(path).items() if "hardware" not in name
    }
    state = copy_state_dict(model)
    assert_exactly_equal({name: state[name] for name in expected}, expected)
    assert_near(model[3].get_weights()[0], plain_values["weights"], 1e-7)
    assert optimizer.param_groups[0]["lr"] == 0.2
    assert type(model[3]) is om.AnalogLinear

    train_on_random_data(model, optimizer, steps=3)
    assert not torch.equal(model[3].bias, expected["3.bias"])
