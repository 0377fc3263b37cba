"""An operation on one tile of a split layer accesses that tile only, and misses no write."""

import pytest
import torch
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_perfect_io,
    make_perfect_read_config,
)
from torch.overrides import TorchFunctionMode

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")
TILE_SIZE = 4
COUNTED_OPERATIONS = {
    "clone",
    "copy",
    "equal",
    "eq",
    "where",
    "mul",
    "div",
    "to",
    "sum",
    "contiguous",
}
CONFIG_BUILDERS = {
    "pulsed": lambda: make_perfect_read_config(make_noiseless_device()),
    "inference": make_inference_config,
    "ttv2": lambda: om.build_config("ttv2", make_noiseless_device(), make_perfect_io()),
}


def make_split_layer(config_name, omega=0.0, size=2 * TILE_SIZE):
    config = CONFIG_BUILDERS[config_name]()
    config.mapping.max_input_size = TILE_SIZE
    config.mapping.max_output_size = TILE_SIZE
    config.mapping.weight_scaling_omega = omega
    return om.AnalogLinear(size, size, bias=False, rpu_config=config).eval()


class ElementCounter(TorchFunctionMode):
    """Sums the sizes of the tensor arguments of all operations that copy, compare or compute."""

    def __init__(self):
        super().__init__()
        self.element_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__.strip("_") in COUNTED_OPERATIONS:
            self.element_count += sum(arg.numel() for arg in args if torch.is_tensor(arg))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("config_name", ["pulsed", "inference"])
def test_work_of_a_tile_operation_does_not_grow_with_the_layer(config_name, dtype):
    element_counts = []
    for size in 2 * TILE_SIZE, 8 * TILE_SIZE:
        tile = next(make_split_layer(config_name, size=size).to(dtype).analog_tiles())
        vectors = torch.ones(1, TILE_SIZE)
        for _ in range(2):  # the first iteration builds kernels
            torch.manual_seed(0)
            with ElementCounter() as counter:
                tile.set_weights(tile.get_weights()[0] / 2)
                tile.update(vectors, vectors)
                tile.backward(tile.forward(vectors))
        element_counts.append(counter.element_count)
    assert element_counts[0] == element_counts[1] > 0


@pytest.mark.parametrize("omega", [0.0, 0.5])
@pytest.mark.parametrize("config_name", CONFIG_BUILDERS)
def test_tile_write_keeps_pending_data_writes(device, config_name, omega):
    layer = make_split_layer(config_name, omega)
    first, second, *_ = layer.analog_tiles()
    expected = layer.weight.detach().clone()
    expected[:TILE_SIZE, :TILE_SIZE] = 0.125
    expected[TILE_SIZE:, :TILE_SIZE] = 0.25
    layer.weight.data[TILE_SIZE:, :TILE_SIZE] = 0.25
    first.set_weights(torch.full((TILE_SIZE, TILE_SIZE), 0.125), weight_scaling_omega=1.0)
    assert_near(second.get_weights()[0], 0.25)
    assert_near(layer(torch.eye(2 * TILE_SIZE)).T, expected)
    assert_near(layer.weight, expected)


@pytest.mark.parametrize("config_name", CONFIG_BUILDERS)
def test_earlier_data_write_to_another_tile_does_not_discard_programming(device, config_name):
    layer = make_split_layer(config_name)
    tile = next(layer.analog_tiles())
    layer.weight.data[-1, -1] = 0.25
    tile.program_weights(noise_model=om.PCMLikeNoiseModel())
    programmed, _ = tile.get_weights()
    assert_near(layer(torch.eye(2 * TILE_SIZE))[:TILE_SIZE, :TILE_SIZE].T, programmed)
    assert not programmed.equal(tile.weight.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("omega", [0.0, 0.5])
def test_tile_write_does_not_clear_the_algorithm_state_of_other_tiles(device, omega, dtype):
    layer = make_split_layer("ttv2", omega).to(dtype)
    first, second, *_ = layer.analog_tiles()
    first.update(torch.ones(3, TILE_SIZE), torch.ones(3, TILE_SIZE))
    expected = first.get_hidden_parameters()
    assert expected["hidden_weights_0"].any()
    second.set_weights(torch.rand(TILE_SIZE, TILE_SIZE), weight_scaling_omega=0.7)
    layer(torch.ones(2 * TILE_SIZE, dtype=dtype))
    torch.testing.assert_close(first.get_hidden_parameters(), expected, rtol=0, atol=0)


def test_operations_on_one_tile_use_its_learned_parameters(device):
    config = make_inference_config()
    config.mapping.max_input_size = 2
    config.mapping.learn_out_scaling = True
    config.clip.type = om.WeightClipType.LEARNABLE_PER_CHANNEL
    config.remap.type = om.WeightRemapType.LAYERWISE_SYMMETRIC
    _, tile = om.AnalogLinear(4, 1, rpu_config=config).eval().analog_tiles()
    tile.set_weights([[0.5, -0.125]])
    tile.clip_bounds = 0.25
    tile.out_scaling_alpha = 2.0
    assert_near(tile.forward(torch.eye(2)), [0.5, -0.25])
    tile.post_update_step()
    assert tile.out_scaling_alpha.item() == 1
    assert_near(tile.forward(torch.eye(2)), [0.5, -0.25])
