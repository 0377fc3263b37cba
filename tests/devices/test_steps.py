"""The pulse response of each device model. The values were observed on aihwkit 1.2.0."""

import pytest
import torch
from support import (
    DETERMINISTIC_PULSES,
    NOISELESS_DEVICE_FIELDS,
    apply_pulses,
    assert_mean,
    assert_moments,
    assert_near,
    get_weight_matrix,
    make_noiseless_device,
    make_perfect_read_config,
    make_single_slot_config,
    make_tile_with_weights,
)

import ohmtorch as om
from ohmtorch.vocabulary import exp, where

ZERO_SHIFTED_FIELDS = {"up_down": 0.2, "subtract_symmetry_point": True}
# After 1 up, 1 down, 10 up and 10 down pulses of 0.1 from 0.2, and the granularity.
STEP_CASES = [
    (om.ConstantStepDevice, {"up_down": 0.2}, (0.3, 0.12, 1, -0.6, 0.1)),
    (
        om.LinearStepDevice,
        {"gamma_up": 0.5, "gamma_down": 0.25},
        (0.29, 0.095, 0.922274, -0.739416, 0.1),
    ),
    (om.SoftBoundsDevice, {"w_min": -0.5}, (0.28, 0.06, 0.721057, -0.424838, 0.1)),
    (
        om.SoftBoundsDevice,
        {"reverse_up": True, "reverse_down": True},
        (0.319802, 0.119802, 1, -1, 0.1),
    ),
    (
        om.SoftBoundsReferenceDevice,
        {"reference_mean": 0.05, **ZERO_SHIFTED_FIELDS},
        (0.263889, 0.091111, 0.616122, -0.569860, 0.1),
    ),
    (om.ExpStepDevice, {}, (0.296959, 0.100888, 1, -0.750794, 0.098342)),
    (
        om.PowStepDevice,
        {"pow_gamma": 2, "pow_up_down": 0.25},
        (0.216, 0.153524, 0.335407, -0.165255, 0.025),
    ),
    (
        om.PowStepReferenceDevice,
        {"pow_gamma": 2, **ZERO_SHIFTED_FIELDS},
        (0.213849, 0.168463, 0.318477, -0.056705, 0.025),
    ),
    (
        om.PiecewiseStepDevice,
        {"piecewise_up": [2, 1.5, 0.5], "piecewise_down": [0.25, 1, 3]},
        (0.33, 0.06, 1, -0.646588, 0.15),
    ),
]


@pytest.mark.parametrize("device_class, fields, expected", STEP_CASES)
def test_pulse_response_matches_aihwkit(backend, device_class, fields, expected):
    device = make_noiseless_device(device_class, dw_min=0.1, **fields)
    tile = make_tile_with_weights([[0.2]] * 4, make_single_slot_config(device))
    tile.set_learning_rate(100.0)
    tile.update(torch.ones(10, 1), torch.tensor([[-1.0, 1, -1, 1]] + [[0, 0, -1, 1]] * 9))
    assert_near([*get_weight_matrix(tile), device.granularity()], expected)


def test_pmax_derives_its_bounds_and_steps(backend):
    zero_variations = {
        name: 0.0 for name in NOISELESS_DEVICE_FIELDS if name.endswith(("_dtod", "_std"))
    }
    device = om.SoftBoundsPmaxDevice(p_max=100, alpha=0.01, **zero_variations)
    tile = make_tile_with_weights([[-1.0]], make_single_slot_config(device))
    hidden = tile.get_hidden_parameters()
    assert_near(
        [hidden[name] for name in ("max_bound", "dwmin_up", "dwmin_down")],
        [2.163953, 0.03164, 0.02],
    )
    for count, expected in (100, 1.438595), (-100, -0.676595):
        apply_pulses(tile, count)
        assert_near(get_weight_matrix(tile), expected)


@pytest.mark.parametrize(
    "device_class, fields, mean, std",
    [
        (om.ConstantStepDevice, {}, 0.01, 0.003),
        (om.SoftBoundsDevice, {}, 0.005, 0.0015),
        (om.SoftBoundsDevice, {"mult_noise": False}, 0.005, 0.003),
        (
            om.ExpStepDevice,
            {"A_up": 0, "dw_min_std_add": 0.02, "dw_min_std_slope": 0.04},
            0.01,
            0.015,
        ),
    ],
)
def test_noise_of_one_pulse(backend, scale_sample_count, device_class, fields, mean, std):
    device = make_noiseless_device(device_class, dw_min=0.01, dw_min_std=0.3, **fields)
    tile = make_tile_with_weights(
        torch.full((scale_sample_count(200), 200), 0.5), make_single_slot_config(device)
    )
    apply_pulses(tile, 1)
    assert_moments(get_weight_matrix(tile).flatten() - 0.5, mean, std)


@pytest.mark.parametrize("pulse_type", [om.PulseType.STOCHASTIC_COMPRESSED, DETERMINISTIC_PULSES])
def test_step_noise_is_independent_between_pulses_cells_and_updates(
    backend, scale_sample_count, pulse_type
):
    config = make_single_slot_config(
        make_noiseless_device(dw_min=0.01, dw_min_std=1.0), pulse_type=pulse_type
    )
    tile = make_tile_with_weights(torch.zeros(scale_sample_count(96), 70), config)
    apply_pulses(tile, 9)
    apply_pulses(tile, -7)
    noise = (get_weight_matrix(tile) - 0.02) / 0.04
    assert_moments(noise.flatten(), 0.0, 1.0)
    assert_mean((noise[1:] * noise[:-1]).flatten(), 0.0)
    assert_mean((noise[:, 1:] * noise[:, :-1]).flatten(), 0.0)


@pytest.mark.parametrize("on_set", [True, False])
def test_write_noise_is_redrawn_only_for_pulsed_cells(backend, scale_sample_count, on_set):
    fields = {"dw_min": 0.01, "write_noise_std": 2, "apply_write_noise_on_set": on_set}
    tile = make_tile_with_weights(
        torch.zeros(2, scale_sample_count(8000)),
        make_single_slot_config(make_noiseless_device(om.SoftBoundsDevice, **fields)),
        9,
    )
    before = get_weight_matrix(tile)
    assert not tile.get_hidden_parameters()["persistent_weights"].any()
    if on_set:
        assert_moments(before.flatten(), 0.0, 0.02)
    else:
        assert_near(before, 0, 0)
    tile.update(torch.ones(1, tile.in_size), torch.tensor([[-1.0, 0]]))
    after = get_weight_matrix(tile)
    assert_near(tile.get_hidden_parameters()["persistent_weights"], [[0.01], [0.0]])
    assert_near(after[1], before[1], 0)
    assert_moments(after[0], 0.01, 0.02)
    assert_mean(after[0] * before[0], 0.0)


def test_a_reference_shifts_the_bounds_for_every_operation(backend):
    tile = make_tile_with_weights(
        [[1.0]],
        make_single_slot_config(
            make_noiseless_device(om.PowStepReferenceDevice, reference_mean=0.2)
        ),
    )
    assert_near(get_weight_matrix(tile), 0.8)
    apply_pulses(tile, 1)
    assert_near(get_weight_matrix(tile), 0.8)


@pytest.mark.parametrize(
    "device_class", [om.ExpStepDevice, om.PowStepDevice, om.PiecewiseStepDevice]
)
def test_stuck_cells_do_not_move(backend, device_class):
    tile = make_tile_with_weights(
        torch.ones(3, 4),
        make_single_slot_config(make_noiseless_device(device_class, corrupt_devices_prob=1.0)),
    )
    before = get_weight_matrix(tile)
    apply_pulses(tile, 3)
    assert before.abs().max() <= 0.1
    assert_near(get_weight_matrix(tile), before, 0)


@pytest.mark.parametrize("pulse_type", [om.PulseType.STOCHASTIC_COMPRESSED, DETERMINISTIC_PULSES])
def test_pulses_are_counted_by_direction(backend, pulse_type):
    tile = make_tile_with_weights(
        torch.zeros(1, 3),
        make_single_slot_config(make_noiseless_device(count_pulses=True), pulse_type=pulse_type),
        9,
    )
    tile.update(torch.tensor([[1.0, -1, 0]] * 3), torch.tensor([[-1.0], [-1], [1]]))
    assert tile.get_pulse_counters().tolist() == [[[2, 1, 0]], [[1, 2, 0]]]
    with pytest.raises(om.TileError, match="count_pulses"):
        om.AnalogTile(1, 3, make_perfect_read_config(make_noiseless_device())).get_pulse_counters()


class SaturatingDevice(om.PulsedDevice):
    sharpness: float = 2.0
    sharpness_dtod: float = 0.1

    def draw_cells(self, cell, draw):
        cell.sharpness = self.sharpness * (1 + self.sharpness_dtod * draw.normal())

    def response(self, w, up, cell):
        return exp(-cell.sharpness * where(up, w, -w))


def test_custom_device_uses_its_fields_and_per_cell_values(backend):
    device = make_noiseless_device(SaturatingDevice, dw_min=0.1, sharpness=3.0, sharpness_dtod=0.2)
    tile = make_tile_with_weights(torch.full((8, 30), 0.2), make_single_slot_config(device))
    sharpness = tile.get_hidden_parameters()["sharpness"]
    assert_moments(sharpness.flatten(), 3.0, 0.6)
    apply_pulses(tile, -1)
    assert_near(get_weight_matrix(tile), 0.2 - 0.1 * (sharpness * 0.2).exp())


class RandomStepDevice(om.PulsedDevice):
    def step(self, w, up, cell, draw):
        return where(draw.uniform() < 0.25, 0.1, 0.0) + 0.01 * (
            draw.normal() + draw.normal() - draw.normal()
        )


def test_custom_step_may_draw_any_number_of_random_values(backend, scale_sample_count):
    tile = make_tile_with_weights(
        torch.zeros(scale_sample_count(64), 100),
        make_single_slot_config(make_noiseless_device(RandomStepDevice)),
    )
    apply_pulses(tile, 2)
    assert_moments(
        get_weight_matrix(tile).flatten(), 0.05, (2 * (0.01 * 0.25 * 0.75 + 3e-4)) ** 0.5
    )
