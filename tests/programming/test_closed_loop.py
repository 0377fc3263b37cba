"""Closed-loop programming with pulses, and weight estimation by least squares."""

import pytest
import torch
from support import (
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_read_config,
)

import ohmtorch as om


def compute_mean_error(layer, target):
    return (get_weight_matrix(layer) - target.cpu()).abs().mean().item()


def test_programming_stops_at_the_tolerance_and_keeps_its_target(device):
    config = make_perfect_read_config(make_noiseless_device(dw_min=0.002, dw_min_std=0.3))
    config.mapping = om.MappingParameter(weight_scaling_omega=0.5, max_input_size=4)
    target = 4 * torch.rand(5, 7) - 2
    layer = make_linear_with_weights(target, config).eval()
    results = []
    for _ in range(4):
        layer.program_analog_weights()
        results.append(get_weight_matrix(layer))
        assert 0.012 < compute_mean_error(layer, target) < 0.02
    assert not torch.equal(*results[:2])
    layer.set_weights(-target)
    layer.program_analog_weights()
    assert compute_mean_error(layer, -target) < 0.02


def test_programming_uses_x_values_w_init_and_max_iter(device):
    tile = om.AnalogTile(1, 2, make_perfect_read_config(make_noiseless_device(dw_min=0.125)))
    tile.set_weights([[0.5, 0.5]])
    options = {"x_values": torch.eye(2)[:1], "w_init": torch.tensor([[0.0, -1.0]])}
    tile.program_weights(learning_rate=0.5, max_iter=1, **options)
    assert_near(get_weight_matrix(tile), [0.25, -1])
    assert tile.get_learning_rate() == 0.1


def test_realistic_weights_pass_through_noisy_reads(device):
    config = om.RPUConfig(make_noiseless_device(dw_min=0.005))
    config.mapping = om.MappingParameter(digital_bias=False, weight_scaling_omega=0.5)
    target = 4 * torch.rand(6, 9) - 2
    bias = torch.rand(6)
    layer = om.AnalogLinear(9, 6, rpu_config=config)
    layer.set_weights(target, bias, realistic=True)
    assert 0.01 < compute_mean_error(layer, target) < 0.1
    estimates = layer.get_weights(realistic=True)
    for estimated, stored in zip(estimates, layer.get_weights(), strict=True):
        assert 0.005 < (estimated - stored).abs().mean() < 0.08


@pytest.mark.parametrize("apply_weight_scaling", [False, True])
def test_read_weights_of_a_split_layer_is_exact_without_noise(device, apply_weight_scaling):
    config = make_perfect_read_config()
    config.mapping = om.MappingParameter(True, 0.5, max_input_size=2, max_output_size=2)
    layer = make_linear_with_weights(torch.randn(3, 5), config, torch.randn(3))
    torch.testing.assert_close(
        om.Tile(layer, None).read_weights(apply_weight_scaling),
        layer.get_weights(apply_weight_scaling),
    )


def test_invalid_arguments_leave_the_weights_unchanged():
    tile = om.AnalogTile(2, 3)
    expected = get_weight_matrix(tile)
    for call, message in (
        (lambda: tile.program_weights(w_init=torch.zeros(3, 2)), "w_init"),
        (lambda: tile.program_weights(learning_rate=-1), "learning_rate"),
        (lambda: tile.read_weights(x_values=torch.ones(2, 3)), "2 probes"),
        (tile.program_analog_weights, "eval"),
    ):
        with pytest.raises(om.OhmtorchError, match=message):
            call()
    assert torch.equal(get_weight_matrix(tile), expected)
