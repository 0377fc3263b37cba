"""The pulsed update. The expected pulse counts were observed on aihwkit 1.2.0."""

import math

import pytest
import torch
from support import (
    DETERMINISTIC_PULSES,
    assert_mean,
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_read_config,
    make_tile_with_weights,
    run_optimizer_step,
    to_float_tensor,
)

import ohmtorch as om

DW_MIN = 2**-7
INPUTS = 1, -0.4, 0.2
ERRORS = 0.8, -0.1
UNMANAGED = {"update_management": False, "update_bl_management": False}
BOUNDED_PULSE_TYPES = [
    om.PulseType.STOCHASTIC_COMPRESSED,
    DETERMINISTIC_PULSES,
    om.PulseType.NONE_WITH_DEVICE,
]


@pytest.mark.parametrize(
    "rate, fields, x, d, expected",
    [
        (0.1, {}, INPUTS, ERRORS, ((-10, 4, -2), (1, -1, 0))),
        (0.1, {"pulse_type": "MeanCount"}, INPUTS, ERRORS, ((-11, 4, -2), (1, 0, 0))),
        (1.0, {}, INPUTS, ERRORS, ((-31, 12, -6), (13, -5, 3))),
        (1.0, UNMANAGED, INPUTS, ERRORS, ((-31, 25, -13), (6, -5, 3))),
        (0.1, {"um_grad_scale": 0.5}, INPUTS, ERRORS, ((-6, 2, -1), (1, -1, 0))),
        (1.0, {**UNMANAGED, "fixed_bl": False}, INPUTS, ERRORS, ((-102, 41, -20), (13, -5, 3))),
        (0.003, {}, (1, -0.5, 0.2), (0.8, -0.3), 0),
        (
            0.1,
            {"x_res_implicit": 0.25, "d_res_implicit": 0.3},
            INPUTS,
            ERRORS,
            ((-10, 5, -2), (0, 0, 0)),
        ),
        (
            0.1,
            {"x_res_implicit": 4, "d_res_implicit": 0.3},
            INPUTS,
            ERRORS,
            ((-10, 5, -2), (0, 0, 0)),
        ),
        (0.1, {}, INPUTS, (0, 0), 0),
    ],
)
def test_deterministic_pulse_counts(backend, rate, fields, x, d, expected):
    config = make_perfect_read_config(
        make_noiseless_device(dw_min=DW_MIN), **{"pulse_type": DETERMINISTIC_PULSES} | fields
    )
    tile = make_tile_with_weights(torch.zeros(2, 3), config, rate)
    tile.update(to_float_tensor(x), to_float_tensor(d))
    assert_near(get_weight_matrix(tile) / DW_MIN, expected)


@pytest.mark.parametrize(
    "pulse_type, expected",
    [*((pulse_type, 0.5) for pulse_type in BOUNDED_PULSE_TYPES), (om.PulseType.NONE, 0.875)],
)
def test_opposite_pulses_are_applied_in_order(backend, pulse_type, expected):
    tile = make_tile_with_weights(
        [[0.875]],
        make_perfect_read_config(make_noiseless_device(dw_min=0.125), pulse_type=pulse_type),
        1.0,
    )
    tile.update(torch.ones(2, 1), to_float_tensor([[-0.5], [0.5]]))
    assert_near(get_weight_matrix(tile), expected)


def sample_pulse_counts(x, d, rate, grid_size, **fields):
    """Apply one sample to `grid_size ** 2` tiles; return the counts as (tiles, rows, columns)."""
    config = make_perfect_read_config(make_noiseless_device(dw_min=DW_MIN), **fields)
    config.mapping.max_input_size = len(x)
    config.mapping.max_output_size = len(d)
    layer = make_linear_with_weights(torch.zeros(grid_size * len(d), grid_size * len(x)), config)
    optimizer = om.AnalogSGD(layer.parameters(), lr=rate)
    layer(to_float_tensor(x).repeat(grid_size)).backward(to_float_tensor(d).repeat(grid_size))
    optimizer.step()
    blocks = (get_weight_matrix(layer) / DW_MIN).view(grid_size, len(d), grid_size, len(x))
    return blocks.transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize(
    "fields, length",
    [({}, 11), ({"pulse_type": "Stochastic"}, 11), ({"update_bl_management": False}, 31)],
)
def test_trains_are_binomial_and_shared_along_lines(backend, scale_sample_count, fields, length):
    x = 1, -0.5, 0.2
    d = 0.8, -0.3
    grid_size = math.isqrt(scale_sample_count(1600))
    counts = sample_pulse_counts(x, d, 0.1, grid_size, **fields)
    max_probability = math.sqrt(0.1 * 0.8 / DW_MIN / length)
    p = max_probability * to_float_tensor(x).cpu()  # signed, for each column
    q = max_probability * to_float_tensor(d).cpu()[:, None] / 0.8  # signed, for each row
    mean = -length * p * q
    assert_mean(counts, mean)
    residual = counts - mean
    assert_mean(residual**2, mean.abs() * (1 - (p * q).abs()))

    # Two cells on one line are correlated, because they share that line's train.
    row_probability = 0.375 * max_probability
    row_covariance = length * p[0] * p[1] * row_probability * (1 - row_probability)
    assert_mean(residual[:, 1, 0] * residual[:, 1, 1], row_covariance)
    column_probability = 0.5 * max_probability
    column_covariance = length * q[0] * q[1] * column_probability * (1 - column_probability)
    assert_mean(residual[:, 0, 1] * residual[:, 1, 1], column_covariance)

    # Adjacent tiles are independent.
    for tile_distance in 1, grid_size:
        assert_mean(residual[tile_distance:] * residual[:-tile_distance], 0.0)


@pytest.mark.parametrize("sto_round, expected", [(False, (-2, 0)), (True, (-1.6, -0.8))])
def test_probabilities_are_rounded_to_bins(backend, scale_sample_count, sto_round, expected):
    fields = {"desired_bl": 4, "res": 0.5, "sto_round": sto_round, **UNMANAGED}
    counts = sample_pulse_counts(
        (0.4, 0.2), (1,), 4 * DW_MIN, math.isqrt(scale_sample_count(1600)), **fields
    )
    assert_mean(counts[:, 0], expected)


def test_sparse_trains_are_unbiased_and_independent_between_samples(backend, scale_sample_count):
    sample_count = scale_sample_count(3200)
    tile = make_tile_with_weights(
        torch.zeros(20, 20),
        make_perfect_read_config(make_noiseless_device(dw_min=2**-12)),
        2**-12 / 10,
    )
    tile.update(torch.ones(sample_count, 20), -torch.ones(sample_count, 20))
    counts = get_weight_matrix(tile).diag() * 2**12
    assert_mean(counts, 0.1 * sample_count)
    assert_mean((counts - 0.1 * sample_count) ** 2, 0.09 * sample_count)


@pytest.mark.parametrize("pulse_type", BOUNDED_PULSE_TYPES)
def test_non_finite_value_propagates_nan_only_to_its_line(backend, pulse_type):
    tile = make_tile_with_weights(
        torch.zeros(2, 3),
        make_perfect_read_config(make_noiseless_device(dw_min=0.125), pulse_type=pulse_type),
        0.125,
    )
    tile.update(
        to_float_tensor([[1, 1, math.inf], [1, 1, 1]]), to_float_tensor([[math.nan, 1], [1, 1]])
    )
    assert get_weight_matrix(tile).isnan().tolist() == [[True] * 3, [False, False, True]]
    assert_near(get_weight_matrix(tile)[1, :2], -0.25)


def test_exact_update_changes_the_persistent_weight_under_write_noise(backend):
    device = make_noiseless_device(om.SoftBoundsDevice, write_noise_std=1.0)
    tile = make_tile_with_weights(
        [[0.0]], make_perfect_read_config(device, pulse_type=om.PulseType.NONE_WITH_DEVICE)
    )
    tile.update(torch.ones(1), torch.ones(1))
    assert_near(tile.get_hidden_parameters()["persistent_weights"], -0.1)


def test_out_of_range_learning_rate_raises():
    tile = make_tile_with_weights(
        [[0.0]], make_perfect_read_config(make_noiseless_device(), fixed_bl=False, **UNMANAGED), 1e6
    )
    with pytest.raises(om.ConfigError, match="limit is 10000"):
        tile.update(torch.ones(1), torch.ones(1))
    with pytest.raises(om.ArgumentError, match="learning_rate"):
        tile.set_learning_rate(-0.1)
    assert not get_weight_matrix(tile).any()


ANALOG_DEVICES = [om.IdealDevice(), make_noiseless_device(dw_min=0.0125)]


def train_one_step(config, bias=None, prepare_layer=lambda layer: None):
    layer = make_linear_with_weights([[0.25]], config, bias)
    prepare_layer(layer)
    run_optimizer_step(
        layer, om.AnalogSGD(layer.get_crossbar_parameters(), lr=0.1), torch.ones(1, 1)
    )
    return layer


@pytest.mark.parametrize("analog_device", ANALOG_DEVICES)
@pytest.mark.parametrize("omega, compensation", [(0, False), (0.5, False), (0.5, True)])
@pytest.mark.slow_to_compile
def test_mapping_scales_do_not_change_the_step(backend, analog_device, omega, compensation):
    config = make_perfect_read_config(analog_device, pulse_type=DETERMINISTIC_PULSES)
    config.mapping.weight_scaling_omega = omega
    config.mapping.weight_scaling_lr_compensation = compensation
    assert_near(get_weight_matrix(train_one_step(config)), 0.15)


@pytest.mark.slow_to_compile
@pytest.mark.parametrize("analog_device", ANALOG_DEVICES)
def test_input_range_divides_the_step(backend, analog_device):
    config = make_perfect_read_config(analog_device, pulse_type=DETERMINISTIC_PULSES)
    config.pre_post.input_range = om.InputRangeParameter(True, init_value=2, init_from_data=0)
    assert_near(get_weight_matrix(train_one_step(config)), 0.2)


@pytest.mark.parametrize("analog_device", ANALOG_DEVICES)
def test_learned_output_scale_multiplies_the_step(backend, analog_device):
    config = make_perfect_read_config(analog_device, pulse_type=DETERMINISTIC_PULSES)
    config.mapping.learn_out_scaling = True
    layer = train_one_step(
        config, prepare_layer=lambda layer: layer.analog_module.out_scaling_alpha.data.fill_(2)
    )
    assert_near([layer.get_weights(False)[0], get_weight_matrix(layer)], [0.05, 0.1])


@pytest.mark.parametrize("analog_device", ANALOG_DEVICES)
def test_analog_bias_is_pulsed(backend, analog_device):
    config = make_perfect_read_config(analog_device, pulse_type=DETERMINISTIC_PULSES)
    config.mapping.digital_bias = False
    layer = train_one_step(config, bias=[0.1])
    assert_near([layer.weight.item(), layer.bias.item()], [0.15, 0.0])


def test_step_with_zero_learning_rate_applies_decay(backend):
    layer = make_linear_with_weights(
        [[0.5]], make_perfect_read_config(make_noiseless_device(lifetime=10))
    )
    run_optimizer_step(layer, om.AnalogSGD(layer.parameters(), lr=0.0), torch.ones(1, 1))
    assert_near(layer.weight, 0.45)
