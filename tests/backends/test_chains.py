"""Compares the GPU's chain kernels (one cell per warp) with those that have one cell per lane."""

import pytest
import torch
from support import run_optimizer_step

import ohmtorch as om


def train_small_convolution(algorithm, learning_rate, input_length):
    """Return the state after many samples on few cells.

    The device has no pulse noise, and the trains and the MVM noise depend only on the RNG keys.
    """
    torch.manual_seed(0)
    device = om.SoftBoundsReferenceDevice(dw_min=0.02, dw_min_std=0, count_pulses=True)
    config = om.build_config(algorithm, device)
    config.mapping.max_output_size = 2
    if algorithm == "tiki-taka":
        config.device.units_in_mbatch = False
    layer = om.AnalogConv1d(1, 3, 2, rpu_config=config)
    optimizer = torch.optim.SGD(layer.parameters(), lr=learning_rate)
    run_optimizer_step(layer, optimizer, torch.randn(2, 1, input_length))
    return layer.state_dict()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "algorithm, learning_rate, input_length, scratch_bytes",
    [
        ("agad", 1.0, 18, 2**25),
        pytest.param("agad", 1.0, 50, 200, marks=pytest.mark.slow_to_interpret),
        pytest.param("ttv2", 0.3, 50, 200, marks=pytest.mark.slow_to_interpret),
        pytest.param("sgd", 1.0, 50, 2**25, marks=pytest.mark.slow_to_interpret),
        pytest.param("tiki-taka", 0.2, 50, 2**25, marks=pytest.mark.slow_to_interpret),
    ],
)
def test_chain_kernels_match_kernels_with_one_cell_per_lane(
    backend, monkeypatch, algorithm, learning_rate, input_length, scratch_bytes
):
    monkeypatch.setattr(
        "ohmtorch.backends.gpu.pulse_update.get_scratch_bytes", lambda *_: scratch_bytes
    )
    actual = train_small_convolution(algorithm, learning_rate, input_length)
    assert all(counts.any() for name, counts in actual.items() if name.endswith("_pulses"))
    monkeypatch.setattr("ohmtorch.backends.gpu.chains.MAX_CHAIN_CELL_COUNT", 0)
    expected = train_small_convolution(algorithm, learning_rate, input_length)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
