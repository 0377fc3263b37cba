"""Prints, as JSON, what importing aihwkit's modules changes in ohmtorch.

test_extensions.py runs this in a new process, because the import cannot be undone.
"""

import importlib
import inspect
import json
import logging
import pickle
import sys

import torch
from torch import nn

import ohmtorch as om


class TileWithUserAttributes(om.AnalogTile):
    """Its attributes have the names of members that the extensions add to `Tile`."""

    def __init__(self):
        super().__init__(2, 3)
        self.device = "user-defined"
        self.tile = nn.Identity()


def run_tile_calls():
    tile = om.AnalogTile(2, 3, om.ReRamSBPreset(), bias=True)
    x = torch.randn(4, 3)
    d = torch.randn(4, 2)
    tile.set_learning_rate(0.1)
    tile.update(x_input=x, d_input=d)
    parameter_name = next(iter(inspect.signature(tile.forward).parameters))
    outputs = [tile(x), tile(**{parameter_name: x}), tile.backward(d_input=d), *tile.get_weights()]
    return [output.tolist() for output in outputs], sorted(vars(tile))


def run_training_and_inference():
    config = om.InferenceRPUConfig()
    config.mapping.max_input_size = 5
    digital_model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 2))
    model = om.convert_to_analog(digital_model, config)
    x = torch.randn(4, 2, 3, 3)
    model(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.load_state_dict(model.state_dict())
    model[2].rebuild(config)
    model.eval().drift_analog_weights(1e3)
    tile_outputs = [tile(torch.ones(1, tile.in_size)).tolist() for tile in model.analog_tiles()]
    state = {key: tensor.tolist() for key, tensor in model.state_dict().items()}
    return model(x).tolist(), tile_outputs, state, b"ohmtorch.compat" in pickle.dumps(model)


def run_config_round_trip():
    config = om.RPUConfig.from_json(om.TTv2ReRamSBPreset().to_json())
    return (
        type(config) is om.TTv2ReRamSBPreset,
        config.to_json(),
        om.InferenceRPUConfig().mapping.is_assigned("weight_scaling_omega"),
    )


def run_user_attributes():
    tile = TileWithUserAttributes()
    layer = om.AnalogLinear(3, 2)
    layer.simulator_tiles = nn.Identity()
    layer.replace_rpu_config(om.InferenceRPUConfig())
    return tile.device, type(tile.tile).__name__, type(layer.simulator_tiles).__name__


def get_logger_settings():
    logger = logging.getLogger("ohmtorch.tiles")
    return logger.level, len(logger.handlers)


def run_scenarios():
    scenarios = (
        run_tile_calls,
        run_training_and_inference,
        run_config_round_trip,
        run_user_attributes,
        get_logger_settings,
    )
    results = {}
    for run_scenario in scenarios:
        torch.manual_seed(0)
        with om.use_backend("torch"):
            results[run_scenario.__name__] = run_scenario()
    return results


def collect_native_members():
    """Return each member of ohmtorch's classes, inherited ones included, by (class, name)."""
    classes = {
        value
        for module_name, module in list(sys.modules.items())
        if module_name.startswith("ohmtorch")
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__.startswith("ohmtorch")
    }
    return {
        (cls, name): inspect.getattr_static(cls, name, None) for cls in classes for name in dir(cls)
    }


def import_aihwkit_modules():
    om.compat.install()
    for path in importlib.import_module("ohmtorch.compat.names").MODULES:
        importlib.import_module(path)


def main():
    results_before = run_scenarios()
    members_before = collect_native_members()
    import_aihwkit_modules()
    replaced_members = [
        f"{cls.__name__}.{name}"
        for (cls, name), member in members_before.items()
        if name in vars(cls) and vars(cls)[name] is not member
    ]
    report = {
        "results_before": results_before,
        "results_after": run_scenarios(),
        "replaced_members": replaced_members,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
