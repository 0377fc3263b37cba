"""The automatic weight scaling that conversion selects if the config leaves it unset."""

import copy
import dataclasses
import pickle

import pytest
import torch
from kinds import assert_exactly_equal, copy_state_dict, make_config_for_kind
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_perfect_io,
    run_optimizer_step,
)
from torch import nn

import ohmtorch as om
from ohmtorch.crossbar.scaling import compute_nominal_bounds

pytestmark = pytest.mark.filterwarnings("error::ohmtorch.OhmtorchWarning")


def make_digital_layer(row_abs_max, input_count=6):
    """Build a linear layer whose row i has the largest magnitude `row_abs_max[i]`."""
    layer = nn.Linear(input_count, len(row_abs_max))
    with torch.no_grad():
        initial_abs_max = layer.weight.abs().amax(1, keepdim=True)
        layer.weight.mul_(torch.tensor(row_abs_max)[:, None] / initial_abs_max)
    return layer


def get_stored_abs_max(layer):
    return layer.get_weights(apply_weight_scaling=False)[0].abs().amax(1)


def make_pulsed_config(**device_fields):
    return om.SingleRPUConfig(
        device=make_noiseless_device(**device_fields),
        forward=make_perfect_io(),
        backward=make_perfect_io(),
    )


def test_each_output_fills_weight_range_after_conversion_steps_and_writes(backend):
    digital = make_digital_layer([1e-4, 0.1, 30.0])
    inputs = torch.randn(5, 6)
    layer = om.convert_to_analog(digital, make_inference_config())
    assert_near(get_stored_abs_max(layer), 1.0)
    for model in digital, layer:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            run_optimizer_step(model, optimizer, inputs)
    assert_near(get_stored_abs_max(layer), 1.0)
    assert_near(layer(inputs), digital(inputs), 1e-4)
    layer.weight.data[0] *= 7
    assert_near(get_stored_abs_max(layer), 1.0)
    assert layer.rpu_config == make_inference_config()


def test_zero_or_subnormal_channel_gives_finite_outputs(backend):
    digital = make_digital_layer([0.0, 1e-42, 1.0])
    inputs = torch.randn(5, 6)
    layer = om.convert_to_analog(digital, make_inference_config()).eval()
    assert_near(layer(inputs), digital(inputs))
    layer.drift_analog_weights(1.0)
    assert layer(inputs).isfinite().all()


def make_config_with_field(path, value):
    config = make_inference_config()
    group_name, field_name = path.split(".")
    setattr(getattr(config, group_name), field_name, value)
    return config


def copy_by_json(config):
    return om.RPUConfig.from_json(config.to_json())


def copy_by_pickle(config):
    return pickle.loads(pickle.dumps(config))


@pytest.mark.parametrize("copy_config", [copy.deepcopy, copy_by_json, copy_by_pickle])
@pytest.mark.parametrize(
    "config, expected",
    [
        (make_inference_config(), [1.0, 1.0]),
        (make_config_with_field("mapping.max_input_size", 64), [1.0, 1.0]),
        (
            make_inference_config(
                mapping=dataclasses.replace(om.MappingParameter(), max_input_size=9)
            ),
            [1, 1],
        ),
        (make_config_with_field("mapping.weight_scaling_omega", 0.0), [0.1, 0.4]),
        (make_config_with_field("mapping.weight_scaling_omega", 0.8), [0.2, 0.8]),
        (make_config_with_field("mapping.weight_scaling_columnwise", False), [0.25, 1.0]),
        (make_config_with_field("remap.type", om.WeightRemapType.LAYERWISE_SYMMETRIC), [0.25, 1.0]),
        (
            make_inference_config(
                clip=om.WeightClipParameter(fixed_value=1.0, type=om.WeightClipType.FIXED_VALUE)
            ),
            [0.1, 0.4],
        ),
    ],
)
def test_explicit_settings_override_automatic_scaling(
    reference_backend, config, expected, copy_config
):
    layer = om.convert_to_analog(make_digital_layer([0.1, 0.4]), copy_config(config))
    assert_near(get_stored_abs_max(layer), expected)


def test_config_edit_or_remap_replaces_automatic_scaling(reference_backend):
    layer = om.convert_to_analog(make_digital_layer([0.1, 0.4]), make_inference_config())
    remapped = copy.deepcopy(layer)
    layer.rpu_config.mapping.weight_scaling_omega = 0.0
    assert_near(get_stored_abs_max(layer), [0.1, 0.4])
    remapped.remap_analog_weights(0.5)
    run_optimizer_step(remapped, torch.optim.SGD(remapped.parameters(), lr=0.0), torch.ones(6))
    assert_near(get_stored_abs_max(remapped), 0.5)


def test_directly_constructed_layer_is_scaled_only_on_request(reference_backend):
    weights = make_digital_layer([0.1, 0.4]).weight
    layer = om.AnalogLinear(6, 2, rpu_config=make_inference_config())
    layer.set_weights(weights)
    layer.replace_rpu_config(make_inference_config())
    assert_near(get_stored_abs_max(layer), [0.1, 0.4])
    layer.rpu_config.mapping.weight_scaling_columnwise = True
    assert_near(get_stored_abs_max(layer), 1.0)
    assert_near(get_stored_abs_max(om.AnalogLinear(6, 2, rpu_config=layer.rpu_config)), 1.0)


@pytest.mark.parametrize("source_is_converted", [False, True])
def test_checkpoint_restores_scaling_and_drift(reference_backend, tmp_path, source_is_converted):
    def make_layer(is_converted):
        if is_converted:
            return om.convert_to_analog(nn.Linear(6, 2), om.InferenceRPUConfig()).eval()
        return om.AnalogLinear(6, 2, rpu_config=om.InferenceRPUConfig()).eval()

    source = make_layer(source_is_converted)
    source.drift_analog_weights(1e5)
    path = tmp_path / "layer.safetensors"
    om.save(source, path)
    targets = [make_layer(not source_is_converted) for _ in range(2)] + [nn.Linear(6, 2)]
    targets[0].load_state_dict(source.state_dict())
    for target in targets[1:]:
        om.load(target, path)
    for target in targets:
        assert_exactly_equal(copy_state_dict(target), copy_state_dict(source))


def test_load_distinguishes_automatic_scaling_from_explicit_zero(reference_backend, tmp_path):
    source = om.convert_to_analog(make_digital_layer([0.1, 0.4]), make_inference_config())
    path = tmp_path / "layer.safetensors"
    om.save(source, path)
    target = om.convert_to_analog(
        source, make_config_with_field("mapping.weight_scaling_omega", 0.0)
    )
    with pytest.raises(om.CheckpointError, match="weight_scaling_omega"):
        om.load(target, path)
    om.load(target, path, hardware="file")
    assert_exactly_equal(copy_state_dict(target), copy_state_dict(source))


def test_pulsed_weights_are_scaled_into_bounds_per_tile(backend):
    digital = make_digital_layer([0.3, 4.0])
    inputs = torch.randn(5, 6)
    config = make_pulsed_config(w_min=-0.5, w_max=0.5)
    config.mapping.max_output_size = 1
    layer = om.convert_to_analog(digital, config)
    assert_near(get_stored_abs_max(layer), [0.3, 0.5])
    assert_near(layer(inputs), digital(inputs))
    constructed_layer = om.AnalogLinear(6, 2, rpu_config=config)
    constructed_layer.load_state_dict(digital.state_dict())
    assert_near(constructed_layer(inputs), digital(inputs))
    layer.replace_rpu_config(make_pulsed_config(w_min=-2.0, w_max=2.0))
    assert_near(get_stored_abs_max(layer), [0.15, 2.0])


def test_layer_uses_scales_copied_into_its_buffers(device):
    """DDP copies the parameters and the buffers of rank 0 in this way."""
    source = om.convert_to_analog(make_digital_layer([4]), make_pulsed_config())
    target = om.convert_to_analog(make_digital_layer([0.1]), make_pulsed_config())
    for get_tensors in nn.Module.parameters, nn.Module.buffers:
        for values, tensor in zip(get_tensors(source), get_tensors(target), strict=True):
            tensor.detach().copy_(values)
    assert_exactly_equal(copy_state_dict(target), copy_state_dict(source))


def test_only_weights_beyond_nominal_bounds_cause_warning(reference_backend):
    config = om.SingleRPUConfig(mapping=om.MappingParameter(weight_scaling_omega=0.0))
    digital = nn.Linear(30, 30)
    nn.init.constant_(digital.weight, 0.59)
    layer = om.convert_to_analog(digital, config)
    assert layer.weight.min() < 0.5  # device-to-device variation clips some, without a warning
    nn.init.constant_(digital.weight, 0.61)
    with pytest.warns(om.OhmtorchWarning, match="clipped"):
        om.convert_to_analog(digital, config)
    with pytest.warns(om.OhmtorchWarning, match="clipped"):
        layer.load_state_dict(digital.state_dict())
    with pytest.warns(om.OhmtorchWarning, match="scaled into them; cells"):
        om.AnalogLinear(30, 30).load_state_dict(digital.state_dict())
    with pytest.warns(om.OhmtorchWarning, match="clipped"):
        om.convert_to_analog(digital, make_inference_config()).replace_rpu_config(config)


@pytest.mark.parametrize("kind", ["sgd", "ttv2", "agad", "mp", "reference", "one-sided", "vector"])
def test_nominal_bounds_of_compounds_are_those_of_their_devices(kind):
    assert compute_nominal_bounds(make_config_for_kind(kind)) == pytest.approx((-0.6, 0.6))


def test_nominal_bounds_follow_the_weighting_of_a_vector_cell():
    devices = [om.ConstantStepDevice(w_min=-0.2, w_max=0.4) for _ in range(2)]
    config = om.UnitCellRPUConfig(
        om.VectorUnitCell(unit_cell_devices=devices, gamma_vec=[1.0, 2.0])
    )
    assert compute_nominal_bounds(config) == pytest.approx((-0.6, 1.2))
