"""One-sided unit cells and their refresh."""

import pytest
import torch
from algorithms.helpers import DW_MIN, apply_constant_samples, get_hidden_steps, make_one_sided_cell
from support import (
    DETERMINISTIC_PULSES,
    assert_near,
    make_noiseless_device,
    make_perfect_io,
    make_perfect_read_config,
    make_tile_with_weights,
    run_optimizer_step,
    to_float_tensor,
)

import ohmtorch as om


@pytest.mark.parametrize("pulse_type", [DETERMINISTIC_PULSES, om.PulseType.STOCHASTIC])
@pytest.mark.parametrize("sign", [1, -1])
def test_refresh_rewrites_the_difference_of_a_saturated_pair(backend, pulse_type, sign):
    refresh_update = om.UpdateParameters(pulse_type=pulse_type)
    cell = make_one_sided_cell(refresh_every=1, refresh_update=refresh_update)
    config = make_perfect_read_config(cell, pulse_type=DETERMINISTIC_PULSES)
    tile = make_tile_with_weights([[13 * DW_MIN * sign]], config, DW_MIN)
    history = []
    for _ in range(5):
        apply_constant_samples(tile, 1, error=float(sign))
        negative, positive = get_hidden_steps(tile).flatten().tolist()
        history.append([positive, negative] if sign > 0 else [negative, positive])
    assert_near(history, [(13, 1), (13, 2), (13, 3), (13, 4), (8, 0)])


@pytest.mark.parametrize(
    "refresh_forward",
    [make_perfect_io(), om.IOParameters(out_noise=0, out_res=-1, out_bound=0.6, inp_res=-1)],
)
def test_refresh_inside_a_batch_affects_the_later_samples(backend, refresh_forward):
    cell = make_one_sided_cell(
        refresh_every=3, units_in_mbatch=False, refresh_forward=refresh_forward
    )
    config = make_perfect_read_config(cell)
    layer = om.AnalogConv1d(2, 2, 1, groups=2, bias=False, rpu_config=config)
    layer.set_weights(torch.full((2, 1), 13 * DW_MIN))
    for length in 1, 7:
        x = to_float_tensor([[1], [0]]).expand(2, length)
        run_optimizer_step(layer, om.AnalogSGD(layer.parameters(), lr=DW_MIN), x)
    assert_near(get_hidden_steps(om.Tile(layer, None)), [[2, 0], [7, 13]])


def test_copy_inverted_mirrors_the_positive_device():
    device = make_noiseless_device(om.LinearStepDevice, up_down=0.5, gamma_up=0.5, w_min=-0.25)
    cell = om.OneSidedUnitCell(unit_cell_devices=[device], copy_inverted=True)
    hidden = om.AnalogTile(1, 1, make_perfect_read_config(cell)).get_hidden_parameters()
    actual = [hidden[f"{name}_1"] for name in ("max_bound", "min_bound", "dwmin_up", "slope_down")]
    assert_near(actual, [0.25, -1, 0.0005, 0.0005], 1e-8)


def test_different_second_device_is_rejected_unless_it_was_stored():
    devices = [make_noiseless_device(), make_noiseless_device(dw_min=0.1)]
    cell = om.OneSidedUnitCell(unit_cell_devices=devices)
    with pytest.raises(om.ConfigError, match="unit_cell_devices.*first entry"):
        om.AnalogTile(1, 1, make_perfect_read_config(cell))
    cell.clear_assigned_fields()
    with pytest.warns(om.OhmtorchWarning, match="first"):
        om.AnalogTile(1, 1, make_perfect_read_config(cell))
