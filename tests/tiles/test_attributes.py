"""Writes to a tile's tensor attributes change the layer, or raise."""

import copy
import io

import pytest
import torch
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_noiseless_io,
    make_perfect_read_config,
    make_zero_noise_model,
)
from torch.nn.utils import prune

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")
ATTRIBUTE_NAMES = [
    "weight",
    "input_range",
    "out_scaling_alpha",
    "clip_bounds",
    "mapping_scales",
    "alpha",
]


def make_programmed_layer(is_split=True):
    """Build a layer that has all the attributes, on 2 × 2 tiles or on one."""
    config = make_inference_config(make_noiseless_io(), noise_model=make_zero_noise_model())
    config.pre_post.input_range.enable = True
    config.mapping.learn_out_scaling = True
    config.mapping.out_scaling_columnwise = True
    config.mapping.weight_scaling_omega = 1.0
    config.clip.type = om.WeightClipType.LEARNABLE_PER_CHANNEL
    config.mapping.max_input_size = 3 if is_split else 6
    config.mapping.max_output_size = 2 if is_split else 4
    layer = om.AnalogLinear(6, 4, rpu_config=config).eval()
    layer.drift_analog_weights(100.0)
    return layer


def assign_number(tile, name):
    setattr(tile, name, 0.25)


def assign_data(tile, name):
    getattr(tile, name).data = torch.full(getattr(tile, name).shape, 0.25)


def fill_data(tile, name):
    getattr(tile, name).data.fill_(0.25)


@torch.no_grad()
def write_through_view(tile, name):
    getattr(tile, name).view(*getattr(tile, name).shape, 1)[...] = 0.25


@torch.no_grad()
def write_as_output(tile, name):
    view = getattr(tile, name)
    torch.add(torch.zeros(view.shape), 0.25, out=view.detach())


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("name", ATTRIBUTE_NAMES)
@pytest.mark.parametrize(
    "write", [assign_number, assign_data, fill_data, write_through_view, write_as_output]
)
def test_write_changes_only_the_tiles_block_of_the_layer(device, write, name, is_split):
    layer = make_programmed_layer(is_split)
    *other_tiles, tile = layer.analog_tiles()
    expected = [getattr(other, name).clone() for other in other_tiles]
    write(tile, name)
    layer(torch.ones(6))
    loaded_layer = make_programmed_layer(is_split)
    loaded_layer.load_state_dict(layer.state_dict())
    *other_tiles, tile = loaded_layer.analog_tiles()
    assert_near(getattr(tile, name), 0.25, 0)
    for other, values in zip(other_tiles, expected, strict=True):
        assert_near(getattr(other, name), values, 0)


@pytest.mark.parametrize("name", ["out_scaling_alpha", "mapping_scales", "alpha"])
def test_scale_write_multiplies_the_tiles_outputs(device, name):
    layer = make_programmed_layer()
    layer.bias.data.zero_()
    expected = layer(torch.eye(6)).detach()
    expected[3:, 2:] *= 2
    *_, tile = layer.analog_tiles()
    getattr(tile, name).data.mul_(2)
    assert_near(layer(torch.eye(6)), expected)


def test_alpha_keeps_its_value_through_a_later_drift():
    tile = om.InferenceTile(4, 6).eval()
    factors = []
    for seconds in 1e2, 1e7:
        tile.drift_weights(seconds)
        factors.append(tile.alpha)
    assert factors[0] < factors[1] == tile.alpha


@pytest.mark.parametrize("max_input_size", [2, 4])
def test_mapping_scales_write_keeps_the_stored_weights_of_pulsed_devices(device, max_input_size):
    config = make_perfect_read_config(make_noiseless_device())
    config.mapping.max_input_size = max_input_size
    layer = om.AnalogLinear(4, 2, bias=False, rpu_config=config)
    stored_weights = layer(torch.eye(4)).detach().T
    expected = stored_weights.clone()
    expected[1, :max_input_size] *= 3
    next(layer.analog_tiles()).mapping_scales = [1.0, 2.0]
    next(layer.analog_tiles()).mapping_scales[1] = 3.0
    assert_near(layer.weight, expected)
    assert_near(layer(torch.eye(4)).T, expected)
    assert_near(layer.get_weights(apply_weight_scaling=False)[0], stored_weights, 0)


@pytest.mark.parametrize("name", ATTRIBUTE_NAMES)
def test_view_follows_the_layer_and_its_copies_do_not(name):
    tile = next(make_programmed_layer().analog_tiles())
    view = getattr(tile, name)
    expected = view.detach().clone()
    file = io.BytesIO()
    torch.save(view, file)
    copies = view.clone(), view + 0, copy.deepcopy(view), torch.load(io.BytesIO(file.getvalue()))
    setattr(tile, name, 0.25)
    assert_near(view, expected if name == "alpha" else 0.25, 0)  # alpha keeps its value
    assert repr(view).startswith("tensor(")
    for values in copies:
        assert type(values) is torch.Tensor
        assert_near(values, expected, 0)


def test_parameter_view_is_differentiable():
    layer = make_programmed_layer()
    *_, tile = layer.analog_tiles()
    assert tile.input_range.grad is None
    (5 * tile.input_range).sum().backward()
    assert layer.analog_module.input_range.grad.tolist() == [[0, 0], [0, 5]]
    assert tile.input_range.grad.tolist() == [5]
    with pytest.raises(RuntimeError, match="in-place"):
        tile.input_range.mul_(2)


def test_requires_grad_can_be_set_only_for_a_whole_parameter():
    layer = make_programmed_layer(is_split=False)
    next(layer.analog_tiles()).input_range.requires_grad = False
    assert not layer.analog_module.input_range.requires_grad
    with pytest.raises(om.TileError, match="requires_grad"):
        next(make_programmed_layer().analog_tiles()).input_range.requires_grad_(False)


@pytest.mark.parametrize(
    "name, values, message",
    [
        ("weight", torch.zeros(3, 2), r"shape \(2, 3\), got \(3, 2\)"),
        ("input_range", [1.0, 2.0], r"shape \(1,\), got \(2,\)"),
        ("clip_bounds", torch.nan, "finite"),
        ("mapping_scales", [1.0, 0.0], "not contain 0"),
        ("alpha", torch.inf, "finite"),
    ],
)
def test_invalid_assignment_leaves_the_layer_unchanged(name, values, message):
    layer = make_programmed_layer()
    expected = copy.deepcopy(layer.state_dict())
    with pytest.raises(om.ArgumentError, match=message):
        setattr(next(layer.analog_tiles()), name, values)
    torch.testing.assert_close(layer.state_dict(), expected, rtol=0, atol=0, equal_nan=True)


def test_rejected_in_place_write_is_undone():
    tile = next(make_programmed_layer().analog_tiles())
    expected = tile.mapping_scales.clone()
    with pytest.raises(om.ArgumentError, match="not contain 0"):
        tile.mapping_scales.zero_()
    with pytest.raises(ValueError, match="read-only"):
        tile.mapping_scales.numpy()[0] = 0
    assert_near(tile.mapping_scales, expected, 0)


def test_write_to_absent_state_raises():
    tile = next(om.AnalogLinear(2, 2, rpu_config=make_inference_config()).analog_tiles())
    for name in "input_range", "out_scaling_alpha", "clip_bounds":
        assert getattr(tile, name) is None
        with pytest.raises(om.TileError, match=f"has no {name}"):
            setattr(tile, name, 1.0)
    with pytest.raises(om.TileError, match="not programmed"):
        tile.alpha.mul_(2)
    assert tile.alpha == 1


def test_weight_without_a_matrix_view_can_only_be_assigned():
    config = make_inference_config()
    config.mapping.max_input_size = 8
    layer = om.AnalogConv2d(4, 3, 2, rpu_config=config).to(memory_format=torch.channels_last)
    expected = layer.weight.detach().clone()
    expected[:, 2:] = torch.arange(24.0).view(3, 2, 2, 2)
    _, tile = layer.analog_tiles()
    with pytest.raises(om.TileError, match="assign tile.weight"):
        tile.weight.data.zero_()
    tile.weight = torch.arange(24.0).view(3, 8)
    assert_near(layer.weight, expected, 0)


def test_pruned_weight_is_read_only():
    layer = om.AnalogLinear(4, 2, rpu_config=make_inference_config())
    prune.l1_unstructured(layer, "weight", amount=0.5)
    (tile,) = layer.analog_tiles()
    assert_near(tile.weight, layer.weight, 0)
    with pytest.raises(om.TileError, match="computed"):
        tile.weight.zero_()
    with pytest.raises(om.ModuleError, match="pruning"):
        tile.weight = 0.0


def test_standalone_tile_has_the_same_attributes():
    config = make_inference_config(make_noiseless_io())
    config.pre_post.input_range.enable = True
    tile = om.AnalogTile(2, 3, config)
    expected = 2 * tile.weight.detach()
    tile.input_range = 2.0
    tile.mapping_scales *= 2
    assert isinstance(tile.weight, torch.nn.Parameter)
    assert_near(tile.weight, expected)
    assert tile.analog_module.input_range.item() == 2
