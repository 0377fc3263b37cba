"""Mixed precision: digital accumulation, and transfers in whole pulses."""

import pytest
import torch
from algorithms.helpers import (
    DW_MIN,
    apply_constant_samples,
    get_hidden_steps,
    make_mixed_precision_config,
    make_one_sided_cell,
    make_vector_config,
)
from support import (
    assert_near,
    get_weight_matrix,
    make_linear_with_weights,
    make_noiseless_device,
    make_tile_with_weights,
    to_float_tensor,
)

import ohmtorch as om


@pytest.mark.parametrize(
    "batch_size, transfer_every, expected_weights, expected_accumulator",
    [
        (1, 1, (0, 1, 2, 3), (-0.75, -0.5, -0.25, 0)),
        (4, 1, (3, 6, 9), 0),
        (4, 2, (0, 6, 6), (-3, 0, -3)),
    ],
)
def test_transfers_follow_complete_batches(
    backend, batch_size, transfer_every, expected_weights, expected_accumulator
):
    config = make_mixed_precision_config(transfer_every=transfer_every)
    tile = make_tile_with_weights([[0.0]], config, DW_MIN)
    weights = []
    accumulator = []
    for _ in expected_weights:
        apply_constant_samples(tile, batch_size, error=-0.75)
        weights.append(get_weight_matrix(tile).item() / DW_MIN)
        accumulator.append(get_hidden_steps(tile).item())
    assert_near(weights, expected_weights)
    assert_near(accumulator, expected_accumulator)


@pytest.mark.parametrize(
    "n_d_bins, expected",
    [(3, [[0.8, -0.4, 0], [0, 0, 0]]), (0, [[0.8, -0.4, 0], [-0.3, 0.15, 0]])],
)
def test_vectors_are_quantized_per_tile(backend, n_d_bins, expected):
    config = make_mixed_precision_config(
        n_x_bins=5, n_d_bins=n_d_bins, stoc_round_x=False, stoc_round_d=False, n_rows_per_transfer=0
    )
    config.mapping.max_input_size = 3
    layer = make_linear_with_weights(torch.zeros(2, 5), config)
    layer(to_float_tensor([1, -0.6, 0.2, 0.1, 0.04])).backward(to_float_tensor([0.8, -0.3]))
    om.AnalogSGD(layer.parameters(), lr=1).step()
    accumulator = get_hidden_steps(om.Tile(layer, None))[0] * DW_MIN
    assert_near(accumulator[:, :3], expected)
    quantized_errors = to_float_tensor(expected)[:, :1]
    assert_near(accumulator[:, 3:], quantized_errors * to_float_tensor([0.1, 0.05]))


def test_row_that_exceeds_the_train_length_is_scaled_down(backend):
    dw_min = 2**-7
    config = make_mixed_precision_config(make_noiseless_device(dw_min=dw_min))
    tile = make_tile_with_weights([[0.0, 0.0]], config, dw_min)
    tile.update(to_float_tensor([62, 10]), to_float_tensor([-1]))
    assert_near(get_weight_matrix(tile) / dw_min, [31, 5])
    assert not get_hidden_steps(tile).any()


def test_rows_are_written_cyclically_with_granularity_and_transfer_lr(backend):
    config = make_mixed_precision_config(
        n_rows_per_transfer=2, granularity=2 * DW_MIN, transfer_lr=0.5
    )
    tile = make_tile_with_weights(torch.zeros(3, 1), config, DW_MIN)
    for expected in (1, 1, 0), (3, 1, 3):
        apply_constant_samples(tile, 3)
        assert_near(get_weight_matrix(tile) / DW_MIN, expected)


@pytest.mark.parametrize(
    "cell, expected",
    [
        (make_one_sided_cell(refresh_every=0), [[0, 3], [3, 0]]),
        (
            make_vector_config(
                update_policy=om.VectorUnitCellUpdatePolicy.SINGLE_SEQUENTIAL
            ).device,
            [[0, -3], [3, 0]],
        ),
    ],
)
def test_transfers_write_unit_cells(backend, cell, expected):
    tile = make_tile_with_weights(torch.zeros(2, 1), make_mixed_precision_config(cell), DW_MIN)
    tile.update(torch.ones(1), to_float_tensor([-3, 3]))
    assert_near(get_hidden_steps(tile)[:2], expected)
