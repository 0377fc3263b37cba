import dataclasses
import functools
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from support import (
    apply_pulses,
    assert_near,
    get_weight_matrix,
    make_noiseless_device,
    make_single_slot_config,
    make_tile_with_weights,
    run_optimizer_step,
)

import ohmtorch as om
from ohmtorch.backends.cpu import pulse_update
from ohmtorch.tracing import guards
from ohmtorch.vocabulary import look_up

STEP_SIZE = 0.01
GLOBAL_GAIN = 1.0


def read_global_gain():
    return GLOBAL_GAIN


def create_device(get_gain):
    class ScaledDevice(om.PulsedDevice):
        def response(self, w, up, cell):
            return get_gain()

    return make_noiseless_device(ScaledDevice, dw_min=STEP_SIZE)


def create_tile(device):
    return make_tile_with_weights(torch.zeros(2, 2), make_single_slot_config(device))


def measure_gain(tile):
    before = get_weight_matrix(tile).clone()
    apply_pulses(tile, 1)
    return (get_weight_matrix(tile) - before) / STEP_SIZE


def assert_gain_is_followed(device, set_gain, warm_up_count=4):
    """Change the gain after updates that plan a launch list, and after updates that reuse one."""
    tile = create_tile(device)
    for gain, update_count in (1.0, warm_up_count), (3.0, 1), (1.0, 4), (2.0, 1):
        set_gain(gain)
        for _ in range(update_count):
            assert_near(measure_gain(tile), gain, 1e-3)


@pytest.mark.parametrize("warm_up_count", [1, 2, 4])
def test_kernel_follows_closure_variable(backend, warm_up_count):
    gain = 1.0

    def set_gain(value):
        nonlocal gain
        gain = value

    assert_gain_is_followed(create_device(lambda: gain), set_gain, warm_up_count)


def test_kernel_follows_global_in_helper_function(monkeypatch):
    set_gain = functools.partial(monkeypatch.setattr, sys.modules[__name__], "GLOBAL_GAIN")
    assert_gain_is_followed(create_device(read_global_gain), set_gain)


def test_kernel_follows_class_attribute():
    class ScaledDevice(om.PulsedDevice):
        gain = 1.0

        def response(self, w, up, cell):
            return self.gain

    set_gain = functools.partial(setattr, ScaledDevice, "gain")
    assert_gain_is_followed(make_noiseless_device(ScaledDevice, dw_min=STEP_SIZE), set_gain)


def test_kernel_follows_method_added_to_class():
    class PlainDevice(om.PulsedDevice):
        pass

    tile = create_tile(make_noiseless_device(PlainDevice, dw_min=STEP_SIZE))
    assert_near(measure_gain(tile), 1.0, 1e-3)
    PlainDevice.response = lambda self, w, up, cell: 2.0
    assert_near(measure_gain(tile), 2.0, 1e-3)


@dataclasses.dataclass(slots=True)
class SlottedOptions:
    gain: float = 1.0


class OptionsWithDefault:
    gain = 1.0

    @property
    def effective_gain(self):
        return self.gain


@pytest.mark.parametrize(
    "create_owner",
    [SlottedOptions, types.SimpleNamespace, lambda: types.ModuleType("options"), torch.nn.Module],
)
def test_kernel_follows_attribute(create_owner):
    owner = create_owner()
    set_gain = functools.partial(setattr, owner, "gain")
    assert_gain_is_followed(create_device(lambda: owner.gain), set_gain)


def test_kernel_follows_instance_attribute_that_shadows_class_attribute():
    options = OptionsWithDefault()
    tile = create_tile(create_device(lambda: options.effective_gain))
    assert_near(measure_gain(tile), 1.0, 1e-3)
    options.gain = 2.0
    assert_near(measure_gain(tile), 2.0, 1e-3)


@pytest.mark.parametrize(
    "create_container",
    [lambda: [1.0], lambda: {0: 1.0}, lambda: np.ones(1), lambda: torch.ones(1)],
    ids=["list", "dict", "array", "tensor"],
)
def test_kernel_follows_item_of_nested_container(create_container):
    options = {"gains": (create_container(),)}
    set_gain = functools.partial(options["gains"][0].__setitem__, 0)
    assert_gain_is_followed(create_device(lambda: float(options["gains"][0][0])), set_gain)


def test_kernel_follows_write_to_parameter_data():
    module = torch.nn.Linear(1, 1)
    assert_gain_is_followed(create_device(lambda: module.bias.item()), module.bias.data.fill_)


def test_kernel_follows_lookup_table(backend):
    table = [1.0, 5.0]

    class TableDevice(om.PulsedDevice):
        def response(self, w, up, cell):
            return look_up(table, w)

    set_gain = functools.partial(table.__setitem__, 0)
    assert_gain_is_followed(make_noiseless_device(TableDevice, dw_min=STEP_SIZE), set_gain)


def test_transfer_rule_follows_closure_variable():
    pulse_count = 0.0

    class ConstantRule(om.PulseTransferCompound):
        def transfer(self, read, state, visit):
            return pulse_count + 0 * read

    rule = ConstantRule(unit_cell_devices=[make_noiseless_device(dw_min=STEP_SIZE)] * 2)
    tile = make_tile_with_weights(torch.zeros(1, 1), make_single_slot_config(rule))
    for pulse_count in 0.0, 1.0, -1.0:  # noqa: B007  the rule reads it
        for _ in range(4):
            assert_near(measure_gain(tile), pulse_count, 1e-3)


def test_unchanged_kernel_function_is_traced_and_planned_once(monkeypatch):
    gains = torch.tensor([2.0, torch.nan])
    tile = create_tile(create_device(lambda: float(gains[0])))
    trace_spy = mock.Mock(wraps=pulse_update.trace_pulse_update)
    describe_spy = mock.Mock(wraps=pulse_update.describe_axis)
    monkeypatch.setattr(pulse_update, "trace_pulse_update", trace_spy)
    monkeypatch.setattr(pulse_update, "describe_axis", describe_spy)
    for _ in range(6):
        assert_near(measure_gain(tile), 2.0, 1e-3)
    assert trace_spy.call_count == 1
    assert describe_spy.call_count == 2  # x and d; a launch list calls neither function


def test_invalidation_count_rises_without_a_launch():
    """A CUDA graph runs no Python, so only this count can tell that it is stale."""
    gains = [1.0]
    tile = create_tile(create_device(lambda: gains[0]))
    apply_pulses(tile, 1)
    count = guards.count_invalidated_guards()
    assert guards.count_invalidated_guards() == count
    gains[0] = 2.0
    assert guards.count_invalidated_guards() > count


@pytest.mark.parametrize(
    "create_config",
    [lambda: om.build_config("ttv2", om.SoftBoundsReferenceDevice()), om.StandardHWATrainingPreset],
)
def test_built_in_kernel_functions_have_no_guard(monkeypatch, create_config):
    monkeypatch.setattr(guards, "Guard", lambda _: pytest.fail("a guard was created"))
    layer = om.AnalogLinear(5, 2, rpu_config=create_config())
    run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.1), torch.randn(2, 5))
