"""Which assignments to a disabled field raise, and which are accepted."""

import copy
import dataclasses
import functools
import json
import pickle

import pytest
import torch
from kinds import CROSSBAR_KINDS, make_config_for_kind

import ohmtorch as om
from ohmtorch.analysis.pulsing import make_pulsed_tile
from ohmtorch.config import assignments
from ohmtorch.presets import configs

pytestmark = pytest.mark.usefixtures("reference_backend")

TRAINING_PRESETS = [
    getattr(configs, name)
    for name in vars(configs)
    if name in om.__all__ and name.endswith("Preset")
]


def build_layer(config):
    return om.AnalogLinear(3, 2, rpu_config=config)


def assign_path(config, path, value):
    *parents, name = path.split(".")
    owner = functools.reduce(
        lambda node, key: node[int(key)] if key.isdigit() else getattr(node, key), parents, config
    )
    setattr(owner, name, value)


def make_adc_config():
    return om.InferenceRPUConfig(forward=om.IOParameters(adc=om.SARADC()))


def make_sliced_config():
    model = om.PCMLikeNoiseModel(g_converter=om.NPairConductanceConverter([1.0, 2.0]))
    config = om.InferenceRPUConfig(noise_model=model, slicing=om.SlicingParameter(4))
    config.clear_assigned_fields()
    return config


def make_cmo_config():
    return om.InferenceRPUConfig(noise_model=om.ReRamCMONoiseModel())


@pytest.mark.parametrize(
    "make_config, path, value, expected",
    [
        (om.InferenceRPUConfig, "backward.out_noise", 0.2, "backward.is_perfect = True"),
        (om.InferenceRPUConfig, "update.desired_bl", 3, "device = IdealDevice"),
        (om.InferenceRPUConfig, "modifier.dorefa_clip", 0.3, "modifier.type = NONE"),
        (om.InferenceRPUConfig, "mapping.out_scaling_columnwise", True, "learn_out_scaling"),
        (om.StandardHWATrainingPreset, "forward.max_bm_factor", 4, "bound_management = NONE"),
        (om.StandardHWATrainingPreset, "clip.sigma", 1.0, "clip.type = FIXED_VALUE"),
        (make_adc_config, "forward.out_res", 0.1, "forward.adc = SARADC"),
        (make_sliced_config, "noise_model.g_converter.f_lst", [1.0, 4.0], "slicing.bits = 4"),
        (make_cmo_config, "noise_model.acceptance_range", 1.0, "a key of coeff_dict"),
        (om.SingleRPUConfig, "drift_compensation", om.PerColumnDriftCompensation(), "noise_model"),
        (om.SingleRPUConfig, "update.update_management", False, "update_bl_management = True"),
        (om.SingleRPUConfig, "backward.max_bm_factor", 4, "only forward reads"),
        (om.MixedPrecisionEcRamPreset, "update.update_bl_management", False, "mixed precision"),
        (om.TTv2EcRamPreset, "device.transfer_forward.nm_thres", 0.5, "a transfer reads"),
        (om.TTv2EcRamPreset, "device.unit_cell_devices.1.construction_seed", 7, "the compound"),
        (om.TTv2EcRamPreset, "device.unit_cell_devices.0.perfect_bias", True, "digital_bias"),
        (om.EcRam2Preset, "device.first_update_idx", 1, "update_policy = SINGLE_RANDOM"),
        (om.PCMPreset, "device.unit_cell_devices.1.dw_min", 0.1, "first entry"),
    ],
)
def test_error_names_the_field_and_its_switch(make_config, path, value, expected):
    config = make_config()
    assign_path(config, path, value)
    with pytest.raises(om.ConfigError, match=f"{path} = .* has no effect.*{expected}"):
        build_layer(config)
    config.clear_assigned_fields()
    build_layer(config)


def test_edit_of_a_built_layer_raises_until_the_switch_is_set():
    layer = build_layer(om.InferenceRPUConfig())
    inputs = torch.ones(1, 3)
    layer.rpu_config.backward.out_noise = 0.2
    for _ in range(2):
        with pytest.raises(om.ConfigError, match="set is_perfect = False"):
            layer(inputs)
    layer.rpu_config.backward.is_perfect = False
    layer(inputs)


@pytest.mark.parametrize("copy_config", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_switch_is_accepted_only_if_it_was_assigned_last(copy_config, monkeypatch):
    config = om.InferenceRPUConfig()
    config.forward.out_noise = 0.1
    config.forward.is_perfect = True
    config = copy_config(config)
    build_layer(config)
    serialized = pickle.dumps(config)
    monkeypatch.setattr(assignments, "_last_index", assignments.INHERITED)  # as in a new process
    config = pickle.loads(serialized)
    config.forward.inp_noise = 0.1
    with pytest.raises(om.ConfigError, match="forward.inp_noise"):
        build_layer(config)


def test_constructor_arguments_that_contradict_each_other_raise():
    mapping = om.MappingParameter(out_scaling_columnwise=True, learn_out_scaling=False)
    with pytest.raises(om.ConfigError, match="out_scaling_columnwise"):
        build_layer(om.RPUConfig(mapping=mapping))
    update = om.UpdateParameters(desired_bl=3)
    with pytest.raises(om.ConfigError, match="desired_bl"):
        build_layer(om.InferenceRPUConfig(update=update))
    build_layer(om.RPUConfig(om.IdealDevice(), update=update))


def test_dataclasses_replace_assigns_only_the_changed_fields():
    forward = om.StandardHWATrainingPreset().forward
    perfect = dataclasses.replace(forward, is_perfect=True)
    build_layer(om.RPUConfig(forward=perfect))
    with pytest.raises(om.ConfigError, match="forward.inp_noise"):
        build_layer(om.RPUConfig(forward=dataclasses.replace(perfect, inp_noise=0.1)))


def test_neutral_values_and_zero_magnitudes_are_accepted():
    config = om.InferenceRPUConfig()
    config.backward.out_noise = 0.0
    config.backward.inp_res = -1
    config.backward.bound_management = om.BoundManagementType.NONE
    config.modifier.std_dev = 0.0
    config.modifier.type = om.WeightModifierType.ADD_NORMAL
    build_layer(config)


def test_noise_free_pulse_response_accepts_fields_that_shape_the_noise():
    device = om.ExpStepDevice(dw_min_std_add=0.1)
    assert make_pulsed_tile(device, 2, noise_free=True).rpu_config.device.dw_min_std == 0


def test_assignment_is_accepted_if_one_of_its_copies_has_an_effect():
    io = om.IOParameters(max_bm_factor=4, nm_thres=0.5)
    build_layer(om.build_config("agad", om.SoftBoundsDevice, io))
    build_layer(om.RPUConfig(forward=io, backward=om.IOParameters(max_bm_factor=4)))
    with pytest.raises(om.ConfigError, match="backward.max_bm_factor"):
        build_layer(om.RPUConfig(backward=io))


def test_each_preset_accepts_switching_a_group_off():
    for config in [
        *(cls() for cls in TRAINING_PRESETS),
        *map(make_config_for_kind, CROSSBAR_KINDS),
    ]:
        config.forward.is_perfect = config.backward.is_perfect = True
        config.pre_post.input_range.enable = False
        if isinstance(config.device, om.PulsedDevice):
            config.update.pulse_type = om.PulseType.NONE
        build_layer(config)


def test_build_config_keeps_the_train_length_and_the_seed_of_its_arguments():
    device = om.SoftBoundsDevice(construction_seed=5)
    config = om.build_config("ttv2", device, up_parameters=om.UpdateParameters(desired_bl=9))
    assert (config.update.desired_bl, config.device.transfer_update.desired_bl) == (9, 1)
    assert config.device.construction_seed == 5
    build_layer(config)


def test_g_max_argument_applies_or_raises():
    assert dataclasses.replace(om.PCMLikeNoiseModel(), g_max=40.0).g_converter.g_max == 40
    with pytest.raises(om.ConfigError, match="g_max = 40.0 contradicts"):
        om.PCMLikeNoiseModel(g_max=40.0, g_converter=om.SinglePairConductanceConverter())


def test_stored_config_with_a_disabled_field_builds():
    config = om.InferenceRPUConfig()
    config.backward.out_noise = 0.2
    stored = json.dumps(json.loads(config.to_json()), sort_keys=True)
    decoded = om.RPUConfig.from_json(stored)
    assert decoded == config
    assert not decoded.backward.is_assigned("out_noise")
    build_layer(decoded)
