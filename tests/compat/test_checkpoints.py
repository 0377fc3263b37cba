"""Checkpoints that aihwkit 1.2.0 saved, together with its weights and its noise-free outputs."""

import enum
import importlib
import os
import pickle
import threading
import types

import numpy as np
import pytest
import torch
from compat.record import RECORDING_DIRECTORY
from kinds import assert_exactly_equal, copy_state_dict
from support import assert_near
from torch import nn

import ohmtorch as om
from ohmtorch.compat.checkpoints import pickles

om.compat.install()
layouts = importlib.import_module("compat.layouts")
pytestmark = [pytest.mark.usefixtures("reference_backend"), pytest.mark.filterwarnings("error")]


def get_checkpoint_path(name):
    return RECORDING_DIRECTORY / f"{name}.pt"


def load_recording(name):
    return torch.load(get_checkpoint_path(name), weights_only=False)


def load_extra_state(name, tile_prefix="1.analog_module."):
    return load_recording(name)["state"][f"{tile_prefix}analog_tile_state"]["state_extra"]


def make_digital_model(name):
    return om.convert_to_digital(layouts.make_model(name))


def assert_matches_recording(model, recording):
    layers = list(model.analog_layers())
    for layer, expected in zip(layers, recording["weights"], strict=True):
        torch.testing.assert_close(layer.get_weights(), tuple(expected), atol=1e-6, rtol=0)
        layouts.disable_forward_noise(layer.rpu_config)
    assert_near(model.eval()(layouts.INPUT.to(layers[0].weight)), recording["outputs"], 2e-5)
    for tile, expected in zip(model.analog_tiles(), recording["hidden"], strict=False):
        torch.testing.assert_close(dict(tile.get_hidden_parameters()), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", layouts.MODEL_FACTORIES)
def test_digital_model_loads_checkpoint_and_continues_training(device, name):
    model = make_digital_model(name)
    expected_model = layouts.make_model(name)
    recording = om.load_aihwkit(model, get_checkpoint_path(name))
    for actual, expected in zip(model.analog_layers(), expected_model.analog_layers(), strict=True):
        assert actual.rpu_config == expected.rpu_config
    assert_matches_recording(model, recording)
    model.train()(layouts.INPUT.to(device)).sin().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("name", layouts.MODEL_FACTORIES)
def test_load_state_dict_accepts_aihwkit_state(name):
    model = layouts.make_model(name)
    recording = load_recording(name)
    model.load_state_dict(recording["state"])
    assert_matches_recording(model, recording)


def test_different_tiling_keeps_input_ranges_and_drift_compensation():
    config = layouts.make_model("drifted")[1].rpu_config
    config.mapping.max_output_size = 0
    model = om.convert_to_analog(make_digital_model("drifted"), config)
    with pytest.warns(om.OhmtorchWarning, match="tiles differ"):
        recording = om.load_aihwkit(model, get_checkpoint_path("drifted"), hardware="model")
    layouts.disable_forward_noise(model[1].rpu_config)
    assert_near(model.eval()(layouts.INPUT), recording["outputs"], 2e-5)


def test_config_without_input_ranges_rejects_checkpoint_with_them():
    model = om.convert_to_analog(make_digital_model("drifted"), om.InferenceRPUConfig())
    with pytest.raises(om.CheckpointError, match="input ranges cannot be carried over"):
        om.load_aihwkit(model, get_checkpoint_path("drifted"), hardware="model")


def test_counters_readout_variations_and_choppers_are_restored():
    model = make_digital_model("agad")
    om.load_aihwkit(model, get_checkpoint_path("agad"))
    crossbar = model[1].analog_module
    assert (crossbar.stage_0_reads == 12 * 4).all()  # 12 steps with batches of 4
    assert_near(crossbar.running_x_peak, load_extra_state("agad")["rpu.rpu_device.m_x"])

    om.load_aihwkit(model, get_checkpoint_path("periphery"))
    actual_noise = next(model.analog_tiles()).get_forward_parameters()["out_noise_values"]
    expected_noise = load_extra_state("periphery")["rpu.fb_pass.fwd.out_noise_values"]
    assert_near(actual_noise, expected_noise, 1e-7)

    om.load_aihwkit(model, get_checkpoint_path("array"))
    extra_state = load_extra_state("array", tile_prefix="1.analog_module.array.0.0.")
    expected_flags = extra_state["rpu.rpu_device.in_chopper"]
    assert any(expected_flags)
    assert (model[1].analog_module.in_chopper[0, :7] < 0).tolist() == expected_flags


def test_different_hardware_loads_weights_and_warns():
    model = layouts.make_model("floating-point")
    with pytest.warns(om.OhmtorchWarning, match="all but the weights"):
        recording = om.load_aihwkit(model, get_checkpoint_path("array"), hardware="model")
    assert_near(model[1].weight, recording["weights"][0][0])


def test_load_state_dict_warns_if_config_differs():
    model = layouts.make_model("sgd")
    with pytest.warns(om.OhmtorchWarning, match="differs in forward"):
        model.load_state_dict(load_recording("periphery")["state"])


def test_nested_ddp_state_in_legacy_layout_loads_with_numpy_scalars(tmp_path):
    recording = load_recording("floating-point")
    tile_state = recording["state"].pop("1.analog_module.analog_tile_state")
    config_class = type("FloatingPointRPUConfig", (), {"__module__": "aihwkit.simulator.configs"})
    legacy_state = {
        key.replace("analog_module.", ""): value for key, value in recording["state"].items()
    }
    legacy_state["1.analog_tile_state_0_0"] = tile_state | {
        "rpu_config": config_class(),
        "analog_alpha_scale": 2.0,
    }
    ddp_state = {f"module.{key}": value for key, value in legacy_state.items()}
    path = tmp_path / "legacy.pt"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("aihwkit.simulator.configs.FloatingPointRPUConfig", config_class)
        torch.save({"best": np.float64(0.5), "net": ddp_state}, path)
    model = make_digital_model("sgd")
    assert om.load_aihwkit(model, path) == {"best": 0.5}
    assert_near(model[1].weight, 2 * recording["weights"][0][0])


class DirectoryCreator:
    """Creates a directory if it is unpickled without restrictions."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def write_empty_file(path):
    path.write_bytes(b"")


def write_truncated_checkpoint(path):
    content = get_checkpoint_path("sgd").read_bytes()
    path.write_bytes(content[: len(content) // 2])


def write_executable_pickle(path):
    torch.save({"x": DirectoryCreator(path.with_name("side_effect"))}, path)


def write_digital_checkpoint(path):
    torch.save(nn.Linear(2, 2).state_dict(), path)


def write_conv_checkpoint(path):
    path.write_bytes(get_checkpoint_path("convolution").read_bytes())


def write_checkpoint_without_last_layer(path):
    path.write_bytes(get_checkpoint_path("sgd").read_bytes())


@pytest.mark.parametrize(
    "write_file, message",
    [
        (write_empty_file, "truncated"),
        (write_truncated_checkpoint, "truncated"),
        (write_executable_pickle, "mkdir"),
        (write_digital_checkpoint, "one state dict"),
        (write_conv_checkpoint, "Flatten"),
        (write_checkpoint_without_last_layer, "missing or unknown: 3.weight"),
    ],
)
def test_invalid_file_raises_and_leaves_model_unchanged(tmp_path, write_file, message):
    model = layouts.make_model("ttv2").append(nn.Linear(3, 3))
    path = tmp_path / "invalid.pt"
    write_file(path)
    state_before = copy_state_dict(model)
    config_before = model[1].rpu_config
    with pytest.raises(om.CheckpointError, match=message):
        om.load_aihwkit(model, path)
    assert_exactly_equal(copy_state_dict(model), state_before)
    assert model[1].rpu_config is config_before
    assert list(tmp_path.iterdir()) == [path]


class AihwkitPickler(pickle._Pickler):
    """Writes records and enums under aihwkit's module name."""

    def save_global(self, obj, name=None):
        if isinstance(obj, type) and issubclass(obj, pickles.Record | enum.Enum):
            self.write(pickle.GLOBAL + f"aihwkit.simulator.configs\n{obj.__name__}\n".encode())
            self.memoize(obj)
        else:
            super().save_global(obj, name)


def resave_sgd_checkpoint(path, extra=None, **save_options):
    """Save the recorded state together with `extra`, and return the recorded weight."""
    recording = pickles.load_restricted(get_checkpoint_path("sgd"))
    pickle_module = types.SimpleNamespace(
        __name__="pickle", Pickler=AihwkitPickler, dump=pickle.dump
    )
    torch.save({"state": recording["state"], "extra": extra}, path, pickle_module, **save_options)
    return recording["weights"][0][0]


def test_enum_members_pickled_by_name_and_numpy_arrays_load(tmp_path, monkeypatch):
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", enum.pickle_by_enum_name)
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros(0, np.int8)]
    path = tmp_path / "checkpoint.pt"
    expected_weight = resave_sgd_checkpoint(path, arrays)
    assert b"getattr" in path.read_bytes()
    model = make_digital_model("sgd")
    loaded_arrays = om.load_aihwkit(model, path)["extra"]
    assert_near(model[1].weight, expected_weight)
    assert model[1].rpu_config == layouts.make_model("sgd")[1].rpu_config
    for actual, expected in zip(loaded_arrays, arrays, strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_array_equal(actual, expected, strict=True)


class AttributeReference:
    """Pickles as a `getattr` of an enum's attribute that is not a member."""

    def __reduce__(self):
        return getattr, (om.PulseType, "__members__")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"pickle_protocol": 4}, "has pickle protocol 4"),
        ({"_use_new_zipfile_serialization": False}, "has the non-zip format"),
        ({"extra": np.array([None])}, "dtype object"),
        ({"extra": AttributeReference()}, "'__members__', which is no member"),
    ],
)
def test_unsupported_pickle_raises_with_its_cause(tmp_path, options, message):
    path = tmp_path / "checkpoint.pt"
    resave_sgd_checkpoint(path, **options)
    with pytest.raises(om.CheckpointError, match=message):
        om.load_aihwkit(make_digital_model("sgd"), path)


def test_model_that_cannot_be_deep_copied_loads():
    model = make_digital_model("sgd")
    model.lock = threading.Lock()
    recording = om.load_aihwkit(model, get_checkpoint_path("sgd"))
    assert_matches_recording(model, recording)
