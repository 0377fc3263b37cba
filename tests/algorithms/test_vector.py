"""Vector and reference unit cells."""

import pytest
import torch
from algorithms.helpers import DW_MIN, apply_constant_samples, get_hidden_steps, make_vector_config
from support import (
    DETERMINISTIC_PULSES,
    assert_mean,
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_tile_with_weights,
    run_optimizer_step,
)

import ohmtorch as om

Policy = om.VectorUnitCellUpdatePolicy


@pytest.mark.parametrize("pulse_type", [DETERMINISTIC_PULSES, om.PulseType.STOCHASTIC])
@pytest.mark.parametrize(
    "policy, initial_steps, expected",
    [
        (Policy.ALL, 8, (11, 11)),
        (Policy.SINGLE_SEQUENTIAL, 8, (9, 10)),
        (Policy.SINGLE_FIXED, 4, (11, 0)),
    ],
)
def test_update_policy_selects_the_devices(backend, pulse_type, policy, initial_steps, expected):
    config = make_vector_config(update_policy=policy, pulse_type=pulse_type)
    tile = make_tile_with_weights([[initial_steps * DW_MIN]], config, DW_MIN)
    assert_near(get_weight_matrix(tile), initial_steps * DW_MIN)
    apply_constant_samples(tile, 3)
    assert_near(get_hidden_steps(tile), expected)
    assert_near(get_weight_matrix(tile) / DW_MIN, sum(expected) / 2)


@pytest.mark.slow_to_compile
def test_random_policy_draws_one_device_per_sample_and_tile(backend, scale_sample_count):
    config = make_vector_config(
        device_count=3, update_policy=Policy.SINGLE_RANDOM, pulse_type="Stochastic"
    )
    config.mapping.max_output_size = 2
    layer = make_linear_with_weights(torch.zeros(2 * scale_sample_count(320), 2), config)
    optimizer = om.AnalogSGD(layer.parameters(), lr=DW_MIN)
    run_optimizer_step(layer, optimizer, torch.ones(9, 2), lambda y: -y.sum())
    pulse_counts = get_hidden_steps(om.Tile(layer, None)).view(3, -1, 4)  # device, tile, cell
    assert_near(pulse_counts.sum(0), 9)
    assert_near(pulse_counts, pulse_counts[..., :1])
    assert_mean((pulse_counts[..., 0].T - 3) ** 2, 2.0)


def test_set_weights_round_trips_with_custom_gammas(backend):
    tile = make_tile_with_weights([[0.5]], make_vector_config(gamma_vec=[1, 0.5]))
    assert_near(get_weight_matrix(tile), 0.5)


def test_reference_is_programmed_through_the_update_index(backend):
    config = make_vector_config(om.ReferenceUnitCell, device_count=1)
    tile = make_tile_with_weights([[0.5]], config, DW_MIN)
    tile.set_hidden_update_index(1)
    tile.set_weights([[0.125]])
    tile.set_hidden_update_index(0)
    apply_constant_samples(tile, 1)
    assert_near(get_hidden_steps(tile), [9, 2])
    assert_near(get_weight_matrix(tile) / DW_MIN, 7)
    assert tile.get_hidden_update_index() == 0
    with pytest.raises(om.ArgumentError, match="0 to 1"):
        tile.set_hidden_update_index(2)
