"""The identity and the lifetime of a layer's tiles."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import assert_near, make_inference_config, make_linear_with_weights

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")


def make_config(max_input_size=2):
    config = make_inference_config()
    config.mapping.max_input_size = max_input_size
    return config


def make_layer(max_input_size=2):
    return om.AnalogLinear(4, 3, rpu_config=make_config(max_input_size))


@pytest.mark.parametrize("max_input_size", [2, 4])
def test_analog_tiles_yields_the_same_objects(max_input_size):
    layer = make_layer(max_input_size)
    tiles = list(layer.analog_tiles())
    assert all(old is new for old, new in zip(tiles, layer.analog_tiles(), strict=True))
    assert om.Tile(layer, (0, 0)) is tiles[0]
    assert (om.Tile(layer, None) is tiles[0]) == (len(tiles) == 1)


def test_tile_index_outside_the_grid_raises():
    with pytest.raises(om.ArgumentError, match=r"outside the grid \(1, 2\)"):
        om.Tile(make_layer(), (1, 0))


def test_attributes_outlive_the_tile_object():
    layer = make_layer()
    for index, tile in enumerate(layer.analog_tiles()):
        tile.label = index
    reference = weakref.ref(tile)
    del tile
    assert reference() is None
    assert [tile.label for tile in layer.analog_tiles()] == [0, 1]


def test_layer_is_released_without_the_garbage_collector():
    gc.disable()
    try:
        layer = make_layer()
        reference = weakref.ref(layer)
        tile = next(layer.analog_tiles())
        tile.label = "first"
        tile.weight.data.zero_()
        tile.mapping_scales.mul_(2)
        del layer
        assert not tile.get_weights()[0].any()
        del tile
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "copy_object",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)
def test_copy_has_separate_tiles_with_the_same_attributes(copy_object):
    layer = make_layer()
    tile = next(layer.analog_tiles())
    tile.labels = ["first"]
    layer.first_tile = tile
    for copied_layer in copy_object(layer), copy_object(tile).layer:
        copied_tile = next(copied_layer.analog_tiles())
        assert copied_tile is copied_layer.first_tile
        assert copied_tile.layer is copied_layer is not layer
        assert copied_tile.labels == tile.labels
        assert copied_tile.labels is not tile.labels


def test_tile_stays_valid_across_casts_loads_and_config_changes(device):
    layer = make_layer()
    tile = next(layer.analog_tiles())
    source = make_layer()
    layer.double()
    layer.load_state_dict(source.state_dict())
    layer.rpu_config.drift_compensation = None
    assert_near(tile.get_weights()[0], source.weight[:, :2])
    layer.replace_rpu_config(make_config())
    assert tile is next(layer.analog_tiles())
    assert tile.weight.dtype == torch.float64


@pytest.mark.parametrize("old_size, new_size", [(2, 4), (4, 2), (2, 1)])
def test_tile_of_a_replaced_tiling_raises(old_size, new_size):
    layer = make_layer(old_size)
    tile = next(layer.analog_tiles())
    tile.label = "first"
    layer.replace_rpu_config(make_config(new_size))
    for operation in tile.get_weights, tile.reset, lambda: tile.weight, lambda: tile.in_size:
        with pytest.raises(om.TileError, match="new tiling"):
            operation()
    assert "removed" in repr(tile)
    assert not hasattr(next(layer.analog_tiles()), "label")


def test_post_update_step_keeps_output_scales_out_of_a_tied_weight():
    config = make_config(max_input_size=4)
    config.mapping.learn_out_scaling = True
    config.remap.type = om.WeightRemapType.LAYERWISE_SYMMETRIC
    model = torch.nn.Sequential(torch.nn.Embedding(3, 4), torch.nn.Linear(4, 3))
    model[1].weight = model[0].weight
    model = om.convert_to_analog(model, config)
    expected = model[0].weight.detach().clone()
    (tile,) = model.analog_tiles()
    tile.out_scaling_alpha = 2.0
    tile.post_update_step()
    assert_near(model[0].weight, expected)


def test_tiles_of_a_split_layer_sum_to_its_product(device):
    layer = make_linear_with_weights(torch.randn(3, 4), make_config())
    x = torch.randn(5, 4)
    first, second = layer.analog_tiles()
    assert_near(first(x[:, :2]) + second(x[:, 2:]), layer(x))
