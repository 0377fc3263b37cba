"""A changed field affects a result or raises in the context where the user changed it.

A new field that another setting disables fails here until it has a `field_dependencies` entry.
"""

import copy
import enum
import functools
import warnings

import pytest
from config.contexts import ALTERNATIVE_VALUES, EXEMPT_FIELDS, make_coarse_device, make_contexts
from config.test_field_effects import (
    TESTED_CLASSES,
    apply_edits,
    iterate_results,
    list_alternative_values,
)

import ohmtorch as om
from ohmtorch.config.dependencies import check_dependencies, is_neutral

#: No setting disables these, but their effect needs inputs, draws or durations that
#: `iterate_results` lacks in some contexts. `test_field_effects` provides those.
DATA_DEPENDENT_FIELDS = {
    "construction_seed",
    "bound_management",
    "max_bm_factor",
    "max_bm_res",
    "ir_drop",
    "ir_drop_segments",
    "init_std_alpha",
    "wg_ratio",
    "invertibility_test",
    "parasitic_capacitance",
    "with_reset_prob",
    "transfer_update",
}
#: Conversion or `set_scales` may scale the weights later, and cost estimates read the last one.
DEFERRED_FIELDS = {"weight_scaling_columnwise", "weight_scaling_lr_compensation", "columns_per_adc"}
#: The classes that test in a few seconds.
SMALL_CLASSES = (
    om.IOParameters,
    om.UpdateParameters,
    om.MappingParameter,
    om.InputRangeParameter,
    om.WeightModifierParameter,
    om.WeightClipParameter,
    om.WeightRemapParameter,
)


@pytest.fixture(autouse=True)
def use_torch_backend():
    with om.use_backend("torch"), warnings.catch_warnings(action="ignore"):
        yield


def get_settings(config, path):
    return functools.reduce(getattr, path.split("."), config)


def is_field_ignored(config, path, name, expected):
    """Whether the field has non-neutral values, and none of them changes a result or raises."""
    is_ignored = False
    for value in ALTERNATIVE_VALUES.get(name) or list_alternative_values(
        getattr(get_settings(config, path), name)
    ):
        changed = copy.deepcopy(config)
        settings = get_settings(changed, path)
        try:
            setattr(settings, name, value)
        except om.ConfigError:
            continue
        if is_neutral(settings, name) or settings.has_default_value(name):
            continue
        try:
            if any(a != b for a, b in zip(iterate_results(changed), expected, strict=True)):
                return False
        except om.OhmtorchError:
            return False
        is_ignored = True
    return is_ignored


def find_ignored_fields(config, path, switch_values):
    config = apply_edits(config, path, switch_values)
    try:
        expected = [*iterate_results(config)]
    except om.ConfigError:
        return []
    names = vars(get_settings(config, path)).keys() - switch_values.keys()
    names -= EXEMPT_FIELDS | DATA_DEPENDENT_FIELDS | DEFERRED_FIELDS
    if switch_values.get("mv_type") is om.AnalogMVType.IDEAL:
        names.remove("is_perfect")  # a synonym of the switch
    return [name for name in sorted(names) if is_field_ignored(config, path, name, expected)]


def iterate_switch_values(settings):
    for name, value in vars(settings).items():
        if isinstance(value, bool | enum.Enum):
            yield from ({name: other} for other in list_alternative_values(value))


@pytest.mark.parametrize(
    "cls",
    [
        pytest.param(cls, marks=() if cls in SMALL_CLASSES else pytest.mark.thorough)
        for cls in TESTED_CLASSES
    ],
    ids=lambda cls: cls.__name__,
)
def test_no_field_is_ignored_in_the_default_context(cls):
    config, path = make_contexts(cls)[0]
    if cls is om.TableStepDevice:  # dw_min_std scales the scatter, and the default table has none
        config.device.table_up = [[0.5, 1.5], [0.5, 1.5]]
    assert not find_ignored_fields(config, path, {})


@pytest.mark.thorough
@pytest.mark.parametrize("cls", SMALL_CLASSES, ids=lambda cls: cls.__name__)
def test_no_field_is_ignored_under_a_switch_of_its_class(cls):
    config, path = make_contexts(cls)[0]
    for switch_values in iterate_switch_values(get_settings(config, path)):
        assert not find_ignored_fields(config, path, switch_values), switch_values


def make_pulse_type_config(pulse_type, device_class):
    return om.RPUConfig(
        make_coarse_device(device_class), update=om.UpdateParameters(pulse_type=pulse_type)
    )


CROSS_GROUP_CONTEXTS = {
    "inference backward": (om.InferenceRPUConfig(), "backward"),
    "inference update": (om.InferenceRPUConfig(), "update"),
    "inference input range": (om.InferenceRPUConfig(), "pre_post.input_range"),
    "floating-point forward": (om.FloatingPointRPUConfig(), "forward"),
    "floating-point drift": (om.FloatingPointRPUConfig(), "device.drift"),
    "pulsed drift": (om.RPUConfig(make_coarse_device()), "device.drift"),
    "pulsed backward": (om.RPUConfig(make_coarse_device()), "backward"),
    "mixed-precision update": (om.build_config("mp", make_coarse_device()), "update"),
    "no refresh": (
        om.RPUConfig(om.OneSidedUnitCell(0, [make_coarse_device()])),
        "device.refresh_forward",
    ),
    "no pulses": (make_pulse_type_config(om.PulseType.NONE, om.LinearStepDevice), "device"),
    "exact steps": (
        make_pulse_type_config(om.PulseType.NONE_WITH_DEVICE, om.ExpStepDevice),
        "device",
    ),
}


@pytest.mark.parametrize("name", CROSS_GROUP_CONTEXTS)
def test_no_field_is_ignored_under_a_switch_of_another_group(name):
    assert not find_ignored_fields(*CROSS_GROUP_CONTEXTS[name], {})


@pytest.mark.parametrize("name", CROSS_GROUP_CONTEXTS)
def test_rejected_fields_have_no_effect_in_a_stored_config(name):
    config, path = CROSS_GROUP_CONTEXTS[name]
    config = apply_edits(config, path, {})
    rejected_values = {}
    for field, value in vars(get_settings(config, path)).items():
        changed = copy.deepcopy(config)
        new_value = (
            (ALTERNATIVE_VALUES.get(field) or list_alternative_values(value))[0]
            if field not in EXEMPT_FIELDS
            else value
        )
        setattr(get_settings(changed, path), field, new_value)
        try:
            check_dependencies(changed)
        except om.ConfigError:
            rejected_values[field] = new_value
    # `check` rejects these in a stored config too.
    for field in "w_noise", "w_read_asymmetry_dtod", "inp_analog_sum", "inp_bound", "out_sto_round":
        rejected_values.pop(field, None)
    assert rejected_values
    assert [*iterate_results(apply_edits(config, path, rejected_values))] == [
        *iterate_results(config)
    ]
