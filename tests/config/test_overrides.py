"""An override of a hook changes a result or raises, on every built-in class and preset."""

import copy
import warnings

import pytest
import torch
from config.contexts import ABSTRACT_CLASSES, make_contexts
from config.test_field_effects import iterate_results
from support import (
    apply_pulses,
    assert_near,
    get_weight_matrix,
    make_noiseless_device,
    make_single_slot_config,
    make_tile_with_weights,
)

import ohmtorch as om
from ohmtorch.config.base import Settings, is_preset_class, iterate_settings
from ohmtorch.readout.adc_models import Staircase, TableADC

pytestmark = pytest.mark.usefixtures("reference_backend")


def scale_result(method):
    return lambda *arguments: 0.37 * method(*arguments)


def offset_result(method):
    return lambda *arguments: method(*arguments) + 3.0


def scale_steps(method):
    def draw_cells(self, cell, draw):
        method(self, cell, draw)
        cell.dwmin_up = 0.37 * cell.dwmin_up

    return draw_cells


def replace_coefficients(method):
    return lambda self, g_target: torch.full_like(g_target, 0.3)


def scale_conductances(method):
    def convert_to_conductances(self, weights):
        conductances, parameters = method(self, weights)
        return [0.37 * g for g in conductances], parameters

    return convert_to_conductances


def scale_staircase(method):
    def staircase(self, mismatch):
        edges, values = method(self, mismatch)
        return Staircase(edges, 0.37 * values)

    return staircase


#: For each base class: its hooks, and a function that wraps the built-in method.
HOOKS = {
    om.PulsedDevice: {
        **dict.fromkeys(["response", "mean_step", "step", "granularity"], scale_result),
        "draw_cells": scale_steps,
    },
    om.TransferCompound: {"transfer": offset_result, "write_rate": scale_result},
    om.BaseNoiseModel: {
        "apply_programming_noise_to_conductance": scale_result,
        "apply_drift_noise_to_conductance": scale_result,
        "generate_drift_coefficients": replace_coefficients,
        "apply_noise": scale_result,
    },
    om.BaseConductanceConverter: {
        "convert_to_conductances": scale_conductances,
        "convert_back_to_weights": scale_result,
    },
    om.BaseDriftCompensation: {
        "readout": offset_result,
        **dict.fromkeys(["get_readout_tensor", "init_baseline", "apply"], scale_result),
    },
    TableADC: {"staircase": scale_staircase},
    om.SimpleDriftParameter: {"drifted": scale_result, "noise": offset_result},
}
#: No layer reads the results of these hooks, so an override raises.
REJECTED_HOOKS = {
    (om.BaseNoiseModel, "apply_noise"),
    (om.ReRamWan2022NoiseModel, "generate_drift_coefficients"),
    (om.ReRamCMONoiseModel, "generate_drift_coefficients"),
}
CLASSES = [
    cls
    for cls in (getattr(om, name) for name in om.__all__)
    if isinstance(cls, type) and issubclass(cls, Settings) and issubclass(cls, tuple(HOOKS))
    if cls not in ABSTRACT_CLASSES
]


def get_hooks(cls):
    return next(hooks for base, hooks in HOOKS.items() if issubclass(cls, base))


def make_config(cls):
    if issubclass(cls, om.BaseDriftCompensation):
        return om.InferenceRPUConfig(drift_compensation=cls())
    if issubclass(cls, om.PulsedDevice) and is_preset_class(cls):
        return om.RPUConfig(cls())
    config = make_contexts(cls)[0][0]
    if issubclass(cls, om.TransferCompound):
        config.device.transfer_lr = 10.0
        config.device.units_in_mbatch = False
    if cls is om.CustomPairConductanceConverter:
        config.noise_model.g_converter.invertibility_test = False
    return config


def apply_override(config, cls, name, wrap_method):
    """A copy of `config` in which a subclass with the same name replaces each `cls` instance."""
    subclass = type(cls.__name__, (cls,), {name: wrap_method(getattr(cls, name))})
    config = copy.deepcopy(config)
    for _, settings in iterate_settings(config):
        if type(settings) is cls:
            object.__setattr__(settings, "__class__", subclass)
    return config


def assert_override_applies(config, cls, name, wrap_method):
    """The baseline is a subclass too, because a subclass may take another path with other draws."""
    baseline = iterate_results(apply_override(config, cls, name, lambda method: method))
    changed = iterate_results(apply_override(config, cls, name, wrap_method))
    with warnings.catch_warnings(action="ignore"):
        assert any(a != b for a, b in zip(baseline, changed, strict=True)), name


@pytest.mark.parametrize(
    "cls",
    [pytest.param(c, marks=pytest.mark.thorough if is_preset_class(c) else ()) for c in CLASSES],
    ids=lambda cls: cls.__name__,
)
def test_override_applies_or_raises(cls):
    config = make_config(cls)
    for name, wrap_method in get_hooks(cls).items():
        if any(issubclass(cls, base) and name == hook for base, hook in REJECTED_HOOKS):
            with pytest.raises(om.ConfigError, match=name):
                om.AnalogTile(2, 2, apply_override(config, cls, name, wrap_method))
        else:
            assert_override_applies(config, cls, name, wrap_method)


def test_method_assigned_to_a_built_in_instance_raises():
    for cls in CLASSES:
        instance = next(s for _, s in iterate_settings(make_config(cls)) if type(s) is cls)
        for name in get_hooks(cls):
            with pytest.raises(om.ConfigError, match=name):
                setattr(instance, name, lambda *arguments: 0.0)


@pytest.mark.parametrize("algorithm", ["tiki-taka", "ttv2", "mp"])
def test_override_applies_to_devices_in_a_compound(algorithm):
    config = om.build_config(algorithm, om.SoftBoundsDevice(dw_min=0.02))
    assert_override_applies(config, om.SoftBoundsDevice, "response", scale_result)


@pytest.mark.parametrize("base", [om.SoftBoundsDevice, om.LinearStepDevice, om.TableStepDevice])
@pytest.mark.parametrize("is_instance_attribute", [False, True])
def test_response_determines_the_step(base, is_instance_attribute):
    class HalfStepDevice(base):
        if is_instance_attribute:

            def __init__(self, **fields):
                vars(self).update(vars(base(**fields)))
                self.response = lambda w, up, cell: 0.5

        else:

            def response(self, w, up, cell):
                return 0.5

    tile = make_tile_with_weights(
        [[0.5]], make_single_slot_config(make_noiseless_device(HalfStepDevice, dw_min=0.1))
    )
    apply_pulses(tile, 2)
    assert_near(get_weight_matrix(tile), 0.6)


@pytest.mark.slow_to_compile
def test_response_of_soft_bounds_is_available_through_super(backend):
    class HalfStepDevice(om.SoftBoundsDevice):
        def response(self, w, up, cell):
            return 0.5 * super().response(w, up, cell)

    for direction, expected in (1, 0.525), (-1, 0.425):
        tile = make_tile_with_weights(
            [[0.5]], make_single_slot_config(make_noiseless_device(HalfStepDevice, dw_min=0.1))
        )
        apply_pulses(tile, direction)
        assert_near(get_weight_matrix(tile), expected)


def test_symmetry_point_follows_an_overridden_response():
    class ShiftedDevice(om.SoftBoundsReferenceDevice):
        def response(self, w, up, cell):
            return super().response(w - 0.25, up, cell)

    device = make_noiseless_device(ShiftedDevice, dw_min=0.05, subtract_symmetry_point=True)
    hidden_parameters = om.AnalogTile(1, 1, om.RPUConfig(device)).get_hidden_parameters()
    assert_near(hidden_parameters["reference"], 0.25)


def test_overrides_that_cannot_apply_raise():
    class IdealWithResponse(om.IdealDevice):
        def response(self, w, up, cell):
            return 0.5

    class UnreferencedDevice(om.SoftBoundsReferenceDevice):
        def draw_cells(self, cell, draw):
            cell.gain = 1.0

    class NoisyDrift(om.DriftParameter):
        def noise(self, draw):
            return 0.1

    class HalvingConverter(om.SinglePairConductanceConverter):
        convert_back_to_weights = scale_result(
            om.SinglePairConductanceConverter.convert_back_to_weights
        )

    model = om.PCMLikeNoiseModel(g_converter=HalvingConverter())
    configs = {
        "response is never called": om.RPUConfig(IdealWithResponse()),
        "no cell.reference": om.RPUConfig(UnreferencedDevice(reference_std=0.1)),
        "drift.nu = 0": om.RPUConfig(om.ConstantStepDevice(drift=NoisyDrift())),
        "slicing.bits": om.InferenceRPUConfig(noise_model=model, slicing=om.SlicingParameter(4)),
    }
    for expected, config in configs.items():
        with pytest.raises(om.ConfigError, match=expected):
            om.AnalogTile(2, 2, config)


@pytest.mark.parametrize("stuck_probability", [0.0, 1e-9])
def test_conductances_follow_an_overridden_conversion(stuck_probability):
    config = om.InferenceRPUConfig(faults=om.FaultParameter(stuck_probability))
    cls = om.SinglePairConductanceConverter
    config = apply_override(config, cls, "convert_to_conductances", scale_conductances)
    assert_near(make_tile_with_weights([[1.0]], config).get_conductances(), [0.37 * 25, 0.0])
