"""`repr`, `print` and `describe_briefly` of a config."""

import math

import pytest

import ohmtorch as om

RPU_CONFIG_NAMES = [
    name
    for name in om.__all__
    if isinstance(getattr(om, name), type) and issubclass(getattr(om, name), om.RPUConfig)
]


@pytest.mark.parametrize(
    "config",
    [
        om.RPUConfig(om.SoftBoundsPmaxDevice(p_max=10), om.IOParameters(out_bound=math.inf)),
        om.build_config("agad", om.ReRamSBPresetDevice),
        om.build_config("sgd", om.PiecewiseStepDevice, n_devices=2),
        om.InferenceRPUConfig(noise_model=om.PCMLikeNoiseModel(g_max=40)),
    ],
)
def test_repr_evaluates_to_an_equal_config(config):
    assert eval(repr(config), {**vars(om), "inf": math.inf}) == config


def test_summary_of_a_default_config_has_only_the_main_settings():
    assert str(om.InferenceRPUConfig()).splitlines() == [
        "InferenceRPUConfig",
        "  device:      IdealDevice",
        "  algorithm:   hardware-aware training",
        "  forward:     DAC 7 bit, ADC 9 bit, out_noise=0.06",
        "  backward:    perfect readout",
        "  tile size:   512 inputs x 512 outputs",
        "  noise model: PCMLikeNoiseModel",
    ]


def test_summary_lists_each_changed_field_by_path():
    config = om.InferenceRPUConfig(drift_compensation=None)
    config.backward.is_perfect = False
    config.mapping.max_output_size = 0
    config.clip.type = om.WeightClipType.LAYER_GAUSSIAN
    summary, _, changes = str(config).partition("defaults of InferenceRPUConfig:\n")
    assert "512 inputs x unlimited outputs" in summary
    assert [line.strip() for line in changes.splitlines()] == [
        "backward.is_perfect = False",
        "mapping.max_output_size = 0",
        "clip.type = WeightClipType.LAYER_GAUSSIAN",
        "drift_compensation = None",
    ]


def test_summary_of_a_preset_lists_the_settings_of_the_preset():
    summary = str(om.TTv2ReRamSBPreset())
    assert "device.fast_lr = 0.5" in summary
    assert "device.unit_cell_devices.1.subtract_symmetry_point = True" in summary


def test_summary_of_each_config_class_is_short():
    for name in RPU_CONFIG_NAMES:
        lines = str(getattr(om, name)()).splitlines()
        assert lines[0] == name
        assert len(lines) <= 35, name


@pytest.mark.parametrize(
    "algorithm, expected",
    [
        ("sgd", "pulsed SGD"),
        ("tiki-taka", "Tiki-Taka"),
        ("ttv2", "TTv2"),
        ("c-ttv2", "chopped TTv2"),
        ("agad", "AGAD"),
        ("mp", "mixed precision"),
    ],
)
def test_summary_names_the_algorithm(algorithm, expected):
    assert f"algorithm:   {expected}\n" in str(om.build_config(algorithm, om.SoftBoundsDevice))


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({}, "DAC 7 bit, ADC 9 bit, out_noise=0.06"),
        ({"inp_res": 254, "out_res": 1 / 20}, "DAC 8 bit, ADC 4.5 bit, out_noise=0.06"),
        (
            {"inp_res": -1, "out_bound": 0, "out_noise": 0},
            "DAC unquantized, ADC unquantized, out_noise=0",
        ),
        ({"adc": om.SARADC(bits=6)}, "DAC 7 bit, ADC 6 bit (SARADC), out_noise=0.06"),
        ({"is_perfect": True}, "perfect readout"),
    ],
)
def test_describe_briefly_gives_the_device_and_the_forward_readout(fields, expected):
    config = om.SingleRPUConfig(om.SoftBoundsDevice(), om.IOParameters(**fields))
    assert config.describe_briefly() == f"SoftBoundsDevice, {expected}"
