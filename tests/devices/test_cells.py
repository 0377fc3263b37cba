"""Device-to-device variation, and decay, diffusion, drift and reset."""

import math

import pytest
import torch
from support import (
    apply_pulses,
    assert_mean,
    assert_moments,
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_read_config,
    make_single_slot_config,
    make_tile_with_weights,
)

import ohmtorch as om

COMMON_NAMES = ["max_bound", "min_bound", "dwmin_up", "dwmin_down"]
COMMON_NAMES += ["decay_scales", "diffusion_rates", "reset_bias", "drift_nu"]


def draw_hidden_parameters(device, shape=(200, 200)):
    hidden = om.AnalogTile(*shape, make_perfect_read_config(device)).get_hidden_parameters()
    return {name: value.flatten() for name, value in hidden.items()}


def test_default_device_to_device_variation():
    cells = draw_hidden_parameters(om.ConstantStepDevice())
    assert_moments(cells["dwmin_up"], 0.001, 0.0003)
    assert_moments(cells["dwmin_up"] - cells["dwmin_down"], 0.0, 2e-5)
    assert_moments(cells["max_bound"], 0.6, 0.18)
    log_normal = draw_hidden_parameters(om.ConstantStepDevice(dw_min_dtod_log_normal=True))
    assert_mean(log_normal["dwmin_up"], 0.001 * math.exp(0.045))


def test_without_consistency_steps_change_sign_and_crossed_bounds_meet():
    variations = {"dw_min_dtod": 1.0, "w_min_dtod": 2.0, "w_max_dtod": 2.0}
    unconstrained = draw_hidden_parameters(om.PulsedDevice(**variations, enforce_consistency=False))
    consistent = draw_hidden_parameters(om.PulsedDevice(**variations, enforce_consistency=True))
    assert_mean((unconstrained["dwmin_up"] < 0).float(), 0.158655)
    assert_mean((unconstrained["min_bound"] == unconstrained["max_bound"]).float(), 0.239750)
    assert (
        min(
            consistent["dwmin_up"].min(),
            consistent["max_bound"].min(),
            -consistent["min_bound"].max(),
        )
        >= 0
    )


def test_stuck_cells(backend, scale_sample_count):
    tile = make_tile_with_weights(
        torch.full((scale_sample_count(200), 200), 0.5),
        make_perfect_read_config(make_noiseless_device(corrupt_devices_prob=0.1)),
    )
    weights = get_weight_matrix(tile).flatten()
    assert_mean((weights != 0.5).float(), 0.1)
    assert_moments(weights[weights != 0.5], 0.0, 0.1 / 3**0.5)


@pytest.mark.parametrize("digital_bias", [False, True])
def test_perfect_bias_affects_only_a_bias_column(digital_bias):
    config = make_perfect_read_config(make_noiseless_device(perfect_bias=True))
    config.mapping.digital_bias = digital_bias
    hidden = om.AnalogTile(2, 3, config, bias=True).get_hidden_parameters()
    assert hidden["max_bound"][0].tolist() == [1, 1, 1] + [100] * (not digital_bias)


def test_a_construction_seed_fixes_the_draws_but_tiles_and_layers_differ():
    config = om.SingleRPUConfig(om.ConstantStepDevice(construction_seed=5))
    config.mapping.max_input_size = 4
    digital = torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.Linear(8, 2)).requires_grad_(
        False
    )
    for layer in digital:
        layer.weight.zero_()

    def sample_bounds():
        tiles = om.convert_to_analog(digital, config).analog_tiles()
        return torch.stack([tile.get_hidden_parameters()["max_bound"] for tile in tiles])

    assert torch.equal(sample_bounds(), sample_bounds())
    assert len(sample_bounds().unique()) == 32


@pytest.mark.parametrize(
    "device, extra_names",
    [
        (om.ConstantStepDevice(), []),
        (om.ExpStepDevice(write_noise_std=1), ["persistent_weights"]),
        (om.LinearStepDevice(), ["slope_up", "slope_down"]),
        (om.ReRamSBPresetDevice(), ["persistent_weights", "reference"]),
        (om.PowStepReferenceDevice(), ["gamma_up", "gamma_down", "reference"]),
    ],
)
def test_hidden_parameters_round_trip(device, extra_names):
    tile = om.AnalogTile(30, 40, make_perfect_read_config(device))
    weights = get_weight_matrix(tile)
    hidden = tile.get_hidden_parameters()
    assert list(hidden) == COMMON_NAMES + extra_names
    tile.set_hidden_parameters(hidden)
    torch.testing.assert_close(tile.get_hidden_parameters(), hidden, atol=0, rtol=0)
    assert torch.equal(get_weight_matrix(tile), weights)


def test_set_hidden_parameters_clips_and_updates_the_granularity(backend):
    config = make_perfect_read_config(
        make_noiseless_device(dw_min=0.01), pulse_type=om.PulseType.DETERMINISTIC_IMPLICIT
    )
    tile = make_tile_with_weights([[0.5, 0.1]], config, rate=0.1)
    hidden = tile.get_hidden_parameters()
    for name, value in (
        ("max_bound", 0.3),
        ("dwmin_up", 0.05),
        ("dwmin_down", 0.05),
        ("decay_scales", 0.5),
    ):
        hidden[name].fill_(value)
    tile.set_hidden_parameters(hidden)
    tile.update(torch.ones(1, 2), torch.ones(1, 1))
    assert_near(get_weight_matrix(tile), [0.2, 0.0])
    tile.decay_weights()
    assert_near(get_weight_matrix(tile), [0.1, 0.0])


def test_invalid_hidden_parameters_raise_and_leave_the_state_unchanged():
    tile = om.AnalogTile(2, 3, make_perfect_read_config(make_noiseless_device()))
    hidden = tile.get_hidden_parameters()
    for invalid_entry in {"typo": hidden["max_bound"]}, {"drift_nu": torch.ones(3, 2)}:
        with pytest.raises(om.ArgumentError, match=next(iter(invalid_entry))):
            tile.set_hidden_parameters(hidden | {"max_bound": torch.zeros(2, 3)} | invalid_entry)
    assert_near(tile.get_hidden_parameters()["max_bound"], 1.0)


@pytest.mark.parametrize(
    "device, alpha, expected",
    [
        (make_noiseless_device(lifetime=10, reset=0.1), 1, 0.46),
        (make_noiseless_device(lifetime=10, reset=0.1), 2, 0.42),
        (om.IdealDevice(lifetime=10), 1, 0.45),
    ],
)
def test_decay(backend, device, alpha, expected):
    tile = make_tile_with_weights([[0.5]], make_perfect_read_config(device))
    tile.decay_weights(alpha)
    assert_near(get_weight_matrix(tile), expected)


@pytest.mark.parametrize(
    "device", [make_noiseless_device(diffusion=0.01), om.FloatingPointDevice(diffusion=0.01)]
)
def test_diffusion_accumulates_over_steps(backend, scale_sample_count, device):
    layer = make_linear_with_weights(
        torch.zeros(scale_sample_count(64), 100), make_perfect_read_config(device)
    )
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.step()
    assert_moments(layer.weight.flatten(), 0.0, 0.01 * 2**0.5)


@pytest.mark.parametrize(
    "device",
    [
        make_noiseless_device(drift=om.DriftParameter(nu=0.1)),
        om.FloatingPointDevice(drift=om.SimpleDriftParameter(0.1)),
    ],
)
def test_drift_restarts_when_a_weight_moves(backend, device):
    tile = make_tile_with_weights([[0.5]], make_perfect_read_config(device))
    weight_history = []
    for index, delta_t in enumerate([10, 90, 10, 10]):
        if index == 2:
            tile.set_weights([[0.4]])
        tile.drift_weights(delta_t)
        weight_history.append(get_weight_matrix(tile))
    assert_near(weight_history, [0.397164, 0.315479, 0.4, 0.317731])


@pytest.mark.parametrize("nu_k, w", [(0.0, 0.5), (0.02, 0.5)])
def test_drift_is_a_power_law_in_the_conductance(backend, nu_k, w):
    drift = om.DriftParameter(nu=0.1, g_offset=0.2, w_offset=-1, wg_ratio=2, nu_k=nu_k, log_g0=0.5)
    tile = make_tile_with_weights(
        [[w]], make_perfect_read_config(make_noiseless_device(drift=drift))
    )
    tile.drift_weights(10)
    conductance = (w + 1) / 2 + 0.2
    conductance *= 10 ** -(0.1 - nu_k * (math.log(conductance) - 0.5))
    assert_near(get_weight_matrix(tile), (conductance - 0.2) * 2 - 1)


def test_drift_noise(backend, scale_sample_count):
    drift = om.DriftParameter(nu=0.1, nu_dtod=0.1, nu_std=0.1, w_noise_std=0.004)
    tile = make_tile_with_weights(
        torch.full((scale_sample_count(64), 100), 0.5),
        make_perfect_read_config(make_noiseless_device(drift=drift)),
    )
    tile.drift_weights(math.e)
    nu = 0.1 * (1 + 0.1 * torch.randn(2, 10**6)).prod(0)
    expected = 0.5 * (-nu).exp() + 0.004 * torch.randn(10**6)
    assert_moments(get_weight_matrix(tile).flatten(), expected.mean(), expected.std())


def test_reset_columns_wraps_around(backend):
    tile = make_tile_with_weights(
        [[0.5] * 4], make_perfect_read_config(make_noiseless_device(reset=0.1, reset_std=0.0))
    )
    tile.reset_columns(3, 2)
    assert_near(get_weight_matrix(tile), [0.1, 0.5, 0.5, 0.1])


@pytest.mark.parametrize(
    "device, reset_mean", [(make_noiseless_device(reset=0.1), 0.1), (om.IdealDevice(), 0.0)]
)
def test_reset_selects_cells_with_the_requested_probability(
    backend, scale_sample_count, device, reset_mean
):
    tile = make_tile_with_weights(
        torch.full((scale_sample_count(64), 100), 0.5), make_perfect_read_config(device)
    )
    tile.reset(0.3)
    weights = get_weight_matrix(tile).flatten()
    assert_mean((weights != 0.5).float(), 0.3)
    assert_moments(weights[weights != 0.5], reset_mean, 0.01)


def test_reset_returns_to_the_symmetry_point():
    device = make_noiseless_device(
        om.SoftBoundsReferenceDevice, up_down=0.2, subtract_symmetry_point=True, reset_std=0
    )
    tile = make_tile_with_weights([[0.5]], make_single_slot_config(device))
    tile.reset()
    for _ in range(100):
        apply_pulses(tile, 1)
        apply_pulses(tile, -1)
    assert_near(get_weight_matrix(tile), 0.0, 1e-3)


def test_unsupported_reset_and_invalid_drift_time_raise():
    tile = om.FloatingPointTile(2, 2)
    with pytest.raises(om.TileError, match="reset"):
        tile.reset()
    for seconds in -1, math.nan:
        with pytest.raises(om.ArgumentError, match="delta_t"):
            tile.drift_weights(seconds)


def test_granularity_of_presets():
    assert om.ReRamESPresetDevice().granularity() == pytest.approx(0.00199144, rel=1e-5)
    assert om.PCMPresetDevice().granularity() == pytest.approx(0.03235, rel=1e-5)
    assert om.ReRamArrayOMPresetDevice().granularity() == 0.0949
