import copy
import dataclasses
import pickle
import sys
import types

import numpy as np
import pytest

import ohmtorch as om


def test_misspelled_field_raises_with_a_suggestion():
    with pytest.raises(om.ConfigError, match="out_nosie.*'out_noise'"):
        om.IOParameters().out_nosie = 0.1
    with pytest.raises(om.ConfigError, match="dw_mni.*'dw_min'"):
        om.ConstantStepDevice(dw_mni=0.1)


@pytest.mark.parametrize(
    "settings, field, value",
    [
        (om.ConstantStepDevice, "dw_min", 0.0),
        (om.ConstantStepDevice, "dw_min", float("nan")),
        (om.ConstantStepDevice, "w_min", 0.1),
        (om.ConstantStepDevice, "corrupt_devices_prob", 1.5),
        (om.ReRamSBPresetDevice, "dw_min", -0.001),
        (om.PiecewiseStepDevice, "piecewise_up", [1.0, float("inf")]),
        (om.UpdateParameters, "desired_bl", 0),
        (om.UpdateParameters, "desired_bl", 10**6),
        (om.UpdateParameters, "pulse_type", "fast"),
        (om.IOParameters, "out_noise", -1.0),
        (om.IOParameters, "out_bound", float("nan")),
        (om.SingleRPUConfig, "forward", om.UpdateParameters()),
        (om.TransferCompound, "unit_cell_devices", [om.IdealDevice()]),
    ],
)
def test_invalid_value_raises_and_leaves_the_field_unchanged(settings, field, value):
    instance = settings()
    with pytest.raises(om.ConfigError, match=field):
        setattr(instance, field, value)
    assert instance == settings()


@pytest.mark.parametrize(
    "group, fields, expected_message",
    [
        ("device", {"lifetime": 0.5}, "lifetime"),
        ("forward", {"w_noise": 0.1}, "w_noise_type"),
        ("forward", {"w_read_asymmetry_dtod": 0.1}, "mv_type"),
        ("forward", {"inp_bound": 2.0}, "inp_bound"),
        ("forward", {"bound_management": om.BoundManagementType.SHIFT}, "SHIFT"),
        ("backward", {"mv_type": om.AnalogMVType.BIT_WISE}, "BIT_WISE"),
        ("mapping", {"digital_bias": False, "max_input_size": 2}, "digital_bias"),
    ],
)
def test_invalid_combination_raises_when_a_layer_is_built(group, fields, expected_message):
    config = om.SingleRPUConfig()
    for name, value in fields.items():
        setattr(getattr(config, group), name, value)
    with pytest.raises(om.ConfigError, match=expected_message):
        om.AnalogLinear(4, 3, rpu_config=config)


def test_instances_share_no_default():
    first = om.build_config("ttv2", om.PiecewiseStepDevice)
    first.device.unit_cell_devices[0].piecewise_up.append(2.0)
    first.mapping.max_input_size = 3
    assert first.device.unit_cell_devices[1] == om.PiecewiseStepDevice()
    assert om.UnitCellRPUConfig().mapping.max_input_size == 512


def test_numpy_scalars_and_enum_values_are_accepted():
    update = om.UpdateParameters(np.int64(5), pulse_type="MeanCount", res=np.float32(0.5))
    assert (update.desired_bl, update.pulse_type, update.res) == (5, om.PulseType.MEAN_COUNT, 0.5)


def test_settings_are_dataclasses_that_users_may_derive_from():
    @dataclasses.dataclass
    class CustomConfig(om.SingleRPUConfig):
        device: om.PulsedDevice = dataclasses.field(default_factory=om.ExpStepDevice)
        label: str = "custom"

    config = dataclasses.replace(CustomConfig(), label="other")
    assert (config.device, config.label) == (om.ExpStepDevice(), "other")
    with pytest.raises(om.ConfigError, match="label"):
        config.label = 3


def test_copies_are_equal_and_repr_shows_what_was_changed():
    config = om.build_config("ttv2", om.ReRamSBPresetDevice)
    assert pickle.loads(pickle.dumps(config)) == copy.deepcopy(config) == config
    assert repr(om.IOParameters(out_noise=0)) == "IOParameters(out_noise=0.0)"


def test_is_assigned_covers_arguments_and_assignments_of_default_values():
    mapping = om.MappingParameter(True, max_input_size=512)
    mapping.weight_scaling_omega = 0.0
    expected = {"digital_bias", "max_input_size", "weight_scaling_omega"}
    assert set(filter(mapping.is_assigned, vars(mapping))) == expected
    assert mapping == om.MappingParameter()
    assert om.IOParameters(out_noise=0.06).to_json() == om.IOParameters().to_json()
    with pytest.raises(om.ConfigError, match="max_input_size"):
        mapping.is_assigned("max_input_sise")


@pytest.mark.parametrize(
    "copy_settings", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_copy_has_an_independent_assignment_log(copy_settings):
    original = om.IOParameters(out_noise=0.06)
    duplicate = copy_settings(original)
    duplicate.inp_noise = 0.1
    assert set(filter(duplicate.is_assigned, vars(duplicate))) == {"out_noise", "inp_noise"}
    assert set(filter(original.is_assigned, vars(original))) == {"out_noise"}
    assert original.inp_noise == 0


def test_clear_assigned_fields_covers_nested_settings():
    config = om.RPUConfig(om.VectorUnitCell(unit_cell_devices=[om.ConstantStepDevice(dw_min=0.1)]))
    config.clear_assigned_fields()
    assert not config.is_assigned("device")
    assert not config.device.unit_cell_devices[0].is_assigned("dw_min")


FORWARD_REFERENCE_SOURCE = """
import ohmtorch

class Config(ohmtorch.SingleRPUConfig):
    schedule: Schedule | None = None
    untyped: NeverDefined | None = None
    count: int = 1

early = Config()

class Schedule(ohmtorch.MappingParameter):
    pass
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_subclass_may_have_forward_references(header, monkeypatch):
    if not header and sys.version_info < (3, 14):
        pytest.skip("annotations are evaluated eagerly before Python 3.14")
    module = types.ModuleType("forward_references")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(header + FORWARD_REFERENCE_SOURCE, vars(module))
    config = module.Config(schedule=module.Schedule(), untyped="any value")
    assert (config.schedule, config.untyped) == (module.Schedule(), "any value")
    for name in "schedule", "count", "forward":
        with pytest.raises(om.ConfigError, match=name):
            setattr(config, name, "invalid")
