"""Transfer algorithms without noise. The expected values were observed on aihwkit 1.2.0."""

import math

import pytest
import torch
from algorithms.helpers import DW_MIN, apply_constant_samples
from support import (
    DETERMINISTIC_PULSES,
    assert_mean,
    assert_moments,
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_io,
    make_perfect_read_config,
    make_tile_with_weights,
    run_optimizer_step,
    to_float_tensor,
)

import ohmtorch as om
from ohmtorch.vocabulary import where

Chopped = om.ChoppedTransferCompound
Dynamic = om.DynamicTransferCompound


def make_transfer_config(
    cell_class, pulse_type=DETERMINISTIC_PULSES, slow_dw_min=DW_MIN, desired_bl=31, **fields
):
    devices = [make_noiseless_device(dw_min=DW_MIN), make_noiseless_device(dw_min=slow_dw_min)]
    cell = cell_class(unit_cell_devices=devices, transfer_forward=make_perfect_io(), **fields)
    cell.transfer_update.pulse_type = pulse_type
    return make_perfect_read_config(cell, pulse_type=pulse_type, desired_bl=desired_bl)


def make_fixed_rate_fields(transfer_lr):
    return {"transfer_lr": transfer_lr, "scale_transfer_lr": False}


def record_history(config, batch_sizes, input_count=1, rate=DW_MIN):
    """Apply batches with x = 1 and d = -1, and record the state after each.

    Returns:
        The fast array and the slow array in units of `DW_MIN`, and the buffer, stacked to the
        shape (3, batches, inputs).
    """
    tile = make_tile_with_weights(torch.zeros(1, input_count), config, rate)
    snapshots = []
    for batch_size in batch_sizes:
        apply_constant_samples(tile, batch_size)
        hidden = tile.get_hidden_parameters()
        fast = hidden["hidden_weights_0"] / DW_MIN
        slow = hidden["hidden_weights_1"] / DW_MIN
        buffer = hidden.get("buffered_FP_weight_0", torch.zeros_like(fast))
        snapshots.append(torch.cat([fast, slow, buffer]))
    return torch.stack(snapshots, 1)


# Every probability in these cases is 0 or 1, so stochastic trains give the same counts.
with_both_pulse_types = pytest.mark.parametrize(
    "pulse_type", [DETERMINISTIC_PULSES, om.PulseType.STOCHASTIC_COMPRESSED]
)


@with_both_pulse_types
def test_one_line_is_transferred_after_each_batch(backend, pulse_type):
    config = make_transfer_config(om.TransferCompound, pulse_type, **make_fixed_rate_fields(1))
    fast, slow, _ = record_history(config, [2] * 3, input_count=2)
    assert_near(fast, [[2], [4], [6]])
    assert_near(slow, [[2, 0], [2, 4], [8, 4]])


@with_both_pulse_types
def test_read_sees_the_fast_array_after_its_sample(backend, pulse_type):
    config = make_transfer_config(
        om.TransferCompound, pulse_type, units_in_mbatch=False, **make_fixed_rate_fields(1)
    )
    assert_near(record_history(config, [4], input_count=2)[:2], [[4, 4], [4, 6]])


def test_period_in_batches_is_independent_of_batch_size(backend):
    config = make_transfer_config(om.TransferCompound, **make_fixed_rate_fields(1))
    assert_near(record_history(config, [1, 4])[1], [1, 6])
    config = make_transfer_config(
        om.TransferCompound, transfer_every=2, **make_fixed_rate_fields(1)
    )
    assert_near(record_history(config, [3, 1, 1, 4])[1], [0, 4, 4, 13])


def test_convolution_counts_each_position_as_a_sample(backend):
    config = make_transfer_config(
        om.TransferCompound, units_in_mbatch=False, transfer_every=5, **make_fixed_rate_fields(1)
    )
    layer = om.AnalogConv2d(1, 1, 2, bias=False, rpu_config=config)
    torch.nn.init.zeros_(layer.weight)
    (-layer(torch.ones(2, 1, 4, 4))).sum().backward()
    om.AnalogSGD(layer.parameters(), lr=DW_MIN).step()
    assert_near(layer.weight / DW_MIN, [5, 10, 15, 0])


@with_both_pulse_types
def test_buffer_emits_single_pulses(backend, pulse_type):
    config = make_transfer_config(
        om.BufferedTransferCompound, pulse_type, **make_fixed_rate_fields(0.25)
    )
    _, slow, buffer = record_history(config, [1] * 5)
    assert_near(slow, [0, 0, 1, 2, 3])
    assert_near(buffer / DW_MIN, [0.25, 0.75, 0.15, 0.115, 0.1365])


@with_both_pulse_types
def test_regular_chopper_flips_after_its_period(backend, pulse_type):
    fields = {
        "fast_lr": DW_MIN,
        "in_chop_random": False,
        "in_chop_prob": 0.25,
        **make_fixed_rate_fields(0.25),
    }
    fast, slow, buffer = record_history(
        make_transfer_config(Chopped, pulse_type, **fields), [1] * 8
    )
    assert_near(fast, [1, 2, 3, 4, 3, 2, 1, 0])
    assert_near(buffer, [0.25, 0.75, 0, 0, -0.75, 0, -0.25, -0.25])
    assert_near(slow, [0, 0, 1, 2, 2, 1, 1, 1])


def test_auto_granularity_scales_the_buffer_gain(backend):
    config = make_transfer_config(
        Chopped, in_chop_prob=0, fast_lr=DW_MIN, transfer_every=2, auto_granularity=100
    )
    assert_near(record_history(config, [2], input_count=4, rate=0.1)[2], [0.016, 0, 0, 0])


@pytest.mark.parametrize("auto_granularity, expected", [(0, 0.16), (10, 0.016)])
def test_correct_gradient_magnitudes_scales_the_buffer_gain(backend, auto_granularity, expected):
    fields = {"correct_gradient_magnitudes": True, "auto_granularity": auto_granularity}
    config = make_transfer_config(Chopped, in_chop_prob=0, fast_lr=0.25, **fields)
    assert_near(record_history(config, [1], rate=0.01), [4, 0, expected])


def test_auto_scale_normalizes_the_fast_rate(backend):
    fields = {"auto_scale": True, "fast_lr": 0.4, "transfer_every": 0, "in_chop_prob": 0}
    tile = make_tile_with_weights(
        [[0.0]], make_transfer_config(Chopped, desired_bl=5, **fields), DW_MIN
    )
    for x, d, expected in ([[2]], [[-0.01]], 2), ([[1], [4]], [[-0.01], [-0.02]], 8):
        tile.update(to_float_tensor(x), to_float_tensor(d))
        assert_near(tile.get_hidden_parameters()["hidden_weights_0"] / DW_MIN, expected)
    crossbar = tile.analog_module
    assert_near(
        [crossbar.running_x_peak.item(), crossbar.running_d_peak.item()], [2.005025, 0.01005]
    )


def test_gradient_pulses_use_the_mean_granularity(backend):
    config = make_transfer_config(om.TransferCompound, slow_dw_min=3 * DW_MIN, transfer_every=0)
    assert_near(record_history(config, [1], rate=4 * DW_MIN), [2, 0, 0])


def test_setting_weights_clears_the_algorithm_state(backend):
    config = make_transfer_config(
        Chopped,
        fast_lr=DW_MIN,
        in_chop_random=False,
        in_chop_prob=0.5,
        **make_fixed_rate_fields(0.2),
    )
    used = make_tile_with_weights(torch.zeros(1, 2), config, DW_MIN)
    fresh = make_tile_with_weights(torch.zeros(1, 2), config, DW_MIN)
    used.update(torch.ones(5, 2), torch.ones(5, 1))
    used.weight.data.fill_(0.25)
    fresh.set_weights(torch.full((1, 2), 0.25))
    for tile in used, fresh:
        tile.update(torch.ones(7, 2), -torch.ones(7, 1))
    torch.testing.assert_close(used.get_hidden_parameters(), fresh.get_hidden_parameters())


def test_nan_error_propagates_without_a_transfer(backend):
    tile = make_tile_with_weights(
        torch.zeros(2, 3), om.build_config("ttv2", om.SoftBoundsReferenceDevice)
    )
    tile.update(torch.ones(3), to_float_tensor([math.nan, 1]))
    assert get_weight_matrix(tile).isnan().tolist() == [[True] * 3, [False] * 3]


@with_both_pulse_types
def test_agad_subtracts_the_estimated_reference(backend, pulse_type):
    fields = {
        "fast_lr": DW_MIN,
        "in_chop_prob": 0.5,
        "tail_weightening": 1,
        **make_fixed_rate_fields(0.5),
    }
    tile = make_tile_with_weights(
        [[0.0]], make_transfer_config(Dynamic, pulse_type, **fields), DW_MIN
    )
    fast = []
    buffer = []
    slow = []
    for _ in range(8):
        tile.update(torch.ones(1), -torch.ones(1))
        hidden = tile.get_hidden_parameters()
        fast.append(hidden["hidden_weights_0"] / DW_MIN)
        buffer.append(hidden["buffered_FP_weight"])
        slow.append(get_weight_matrix(tile) / DW_MIN)
    assert_near(fast, [1, 2, 1, 0, 1, 2, 1, 0])
    assert_near(buffer, [0.5, 0, 0.125, 0.75, 0.9688, 0, 0.1953, 0.8906], 1e-4)
    assert_near(slow, [0] * 5 + [1] * 3)
    assert_near([hidden["running_mean_weight"], hidden["past_mean_weight"]], [0.0374, 0.0869], 1e-4)


@pytest.mark.slow_to_interpret
@pytest.mark.slow_to_compile
def test_running_abs_max_follows_the_recurrence_across_chunks(backend):
    fields = {"auto_scale": True, "auto_momentum": 0.5, "transfer_every": 0, "fast_lr": 1e-6}
    tile = make_tile_with_weights(
        [[0.0]], make_transfer_config(Chopped, om.PulseType.STOCHASTIC, **fields)
    )
    x = torch.rand(600, 1) * (torch.arange(600)[:, None] % 290 > 270)
    expected = 0.0
    for _ in range(2):
        tile.update(x, torch.ones(600, 1))
        for abs_max in x[x > 0].tolist():
            expected = expected + 0.5 / 600 * (abs_max - expected) if expected else abs_max
    assert_near(tile.analog_module.running_x_peak, expected, 1e-6)


def test_random_selection_reads_each_line_equally_often(backend, scale_sample_count):
    fields = {"random_selection": True, "n_reads_per_transfer": 2, "units_in_mbatch": False}
    config = make_transfer_config(om.TransferCompound, **fields, **make_fixed_rate_fields(1))
    config.mapping.max_output_size = 1
    layer = make_linear_with_weights(torch.zeros(scale_sample_count(480), 4), config)
    optimizer = om.AnalogSGD(layer.parameters(), lr=DW_MIN)
    run_optimizer_step(layer, optimizer, to_float_tensor([[1] * 4, [0] * 4]), lambda y: -y.sum())
    read_counts = get_weight_matrix(layer) / DW_MIN
    assert_near(read_counts.sum(1), 4)
    assert_mean(read_counts, 1.0)
    assert_mean((read_counts - 1) ** 2, 0.5)


@pytest.mark.slow_to_interpret
def test_one_draw_resets_all_lines_of_an_event_after_they_are_read(backend, scale_sample_count):
    config = make_transfer_config(
        om.TransferCompound,
        with_reset_prob=0.3,
        n_reads_per_transfer=2,
        **make_fixed_rate_fields(1),
    )
    config.mapping.max_output_size = 1
    config.device.unit_cell_devices[0].reset_std = 0.0
    layer = make_linear_with_weights(torch.zeros(scale_sample_count(960), 3), config)
    run_optimizer_step(
        layer, om.AnalogSGD(layer.parameters(), lr=DW_MIN), torch.ones(3), lambda y: -y.sum()
    )
    fast = om.Tile(layer, None).get_hidden_parameters()["hidden_weights_0"] / DW_MIN
    assert_near(get_weight_matrix(layer) / DW_MIN, [1, 1, 0])
    assert_near(fast[:, 0], fast[:, 1])
    assert_mean(fast, [0.7, 0.7, 1])


@pytest.mark.slow_to_compile
@pytest.mark.parametrize("transfer_columns", [True, False])
def test_input_noise_reads_the_whole_tile_at_the_time_of_the_event(
    backend, scale_sample_count, transfer_columns
):
    fields = {"units_in_mbatch": False, "transfer_every": 2, "transfer_columns": transfer_columns}
    config = make_transfer_config(
        om.BufferedTransferCompound, thres_scale=100, **fields, **make_fixed_rate_fields(1)
    )
    config.device.transfer_forward = om.IOParameters(inp_noise=0.1, out_noise=0, out_res=-1)
    config.mapping.max_input_size = config.mapping.max_output_size = 4
    size = 4 * math.isqrt(scale_sample_count(400))
    layer = make_linear_with_weights(torch.zeros(size, size), config)
    run_optimizer_step(
        layer, om.AnalogSGD(layer.parameters(), lr=DW_MIN), torch.ones(3, size), lambda y: -y.sum()
    )
    buffer = om.Tile(layer, None).get_hidden_parameters()["buffered_FP_weight_0"] / DW_MIN
    buffer = buffer if transfer_columns else buffer.T
    assert_moments(buffer[::4, ::4].flatten(), 2, 2 * 0.1 * 4**0.5)
    assert_near(buffer[1::4, ::4], buffer[::4, ::4])
    assert not buffer[:, 1::4].any()


class LowPassRule(om.PulseTransferCompound):
    smoothing: float = 0.5
    state = ("filtered",)

    def transfer(self, read, state, visit):
        state.filtered += self.smoothing * (read - state.filtered)
        return state.filtered / visit.slow_granularity


def test_custom_rule_has_fields_and_state(backend):
    tile = make_tile_with_weights(
        [[0.0]], make_transfer_config(LowPassRule, smoothing=0.25, units_in_mbatch=False), DW_MIN
    )
    tile.update(torch.ones(4, 1), -torch.ones(4, 1))
    assert_near(tile.get_hidden_parameters()["filtered_0"] / DW_MIN, 1.949219)
    assert_near(get_weight_matrix(tile) / DW_MIN, 2)


class SignReportingRule(om.PulseTransferCompound):
    state = ("sign",)

    def transfer(self, read, state, visit):
        state.sign = where(visit.flipped, 0.0, visit.sign) + 0.0 * read
        return 0.0 * read


def test_visit_without_choppers_has_sign_one_and_never_flips(reference_backend):
    tile = make_tile_with_weights([[0.0]], make_transfer_config(SignReportingRule), DW_MIN)
    apply_constant_samples(tile, 1)
    assert_near(tile.get_hidden_parameters()["sign_0"], 1)


@pytest.mark.parametrize(
    "cell_class, fields, field_name",
    [
        (om.TransferCompound, {"transfer_every": -1}, "transfer_every"),
        (om.TransferCompound, {"no_self_transfer": False}, "no_self_transfer"),
        (om.TransferCompound, {"with_reset_prob": 1, "transfer_columns": False}, "with_reset_prob"),
        (Dynamic, {"in_chop_prob": 0}, "in_chop_prob"),
        (Dynamic, {"buffer_cap": 1}, "buffer_cap"),
        (Chopped, {"transfer_every": 0.2}, "transfer_every"),
        (Chopped, {"n_reads_per_transfer": 2}, "n_reads_per_transfer"),
        (Chopped, {"random_selection": True}, "random_selection"),
        (Chopped, {"with_reset_prob": 0.5}, "with_reset_prob"),
        (Chopped, {"gamma_vec": [1, 0]}, "gamma_vec"),
        (Chopped, {"transfer_lr_vec": [1]}, "transfer_lr_vec"),
        (Chopped, {"pulse_type": om.PulseType.NONE}, "pulse_type"),
    ],
)
def test_invalid_settings_raise(cell_class, fields, field_name):
    with pytest.raises(om.ConfigError, match=field_name):
        om.AnalogLinear(3, 2, rpu_config=make_transfer_config(cell_class, **fields))
