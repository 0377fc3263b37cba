"""Properties that hold for all compounds: validation, checkpoints and NaN propagation."""

import copy
import io
import math

import pytest
import torch
from algorithms.helpers import (
    make_mixed_precision_config,
    make_vector_config,
)
from support import (
    get_weight_matrix,
    make_noiseless_device,
    make_perfect_read_config,
    run_optimizer_step,
    to_float_tensor,
)

import ohmtorch as om


@pytest.mark.parametrize(
    "cell, field_name",
    [
        (om.VectorUnitCell(), "unit_cell_devices"),
        (make_vector_config(gamma_vec=[1]).device, "gamma_vec"),
        (make_vector_config(first_update_idx=2).device, "first_update_idx"),
        (make_mixed_precision_config(n_x_bins=1).device, "n_x_bins"),
        (
            om.OneSidedUnitCell(unit_cell_devices=[om.ReRamESPresetDevice()], refresh_every=1),
            "write_noise_std",
        ),
    ],
)
def test_invalid_settings_raise(cell, field_name):
    with pytest.raises(om.ConfigError, match=field_name):
        om.AnalogLinear(3, 2, rpu_config=make_perfect_read_config(cell))


def make_config_with_both_choppers(algorithm):
    device = make_noiseless_device(om.SoftBoundsDevice, dw_min=0.01, dw_min_std=0.3)
    config = om.build_config(algorithm, device)
    config.device.in_chop_prob = 0.5
    config.device.out_chop_prob = 0.5
    return config


CONFIG_FACTORIES = {
    "vector": lambda: make_vector_config(
        update_policy=om.VectorUnitCellUpdatePolicy.SINGLE_SEQUENTIAL, pulse_type="Stochastic"
    ),
    "pcm": om.PCMPreset,
    "tiki-taka": om.TikiTakaReRamSBPreset,
    "c-ttv2": lambda: make_config_with_both_choppers("c-ttv2"),
    "agad": lambda: make_config_with_both_choppers("agad"),
    "mp": om.MixedPrecisionPCMPreset,
}


@pytest.mark.parametrize("name", CONFIG_FACTORIES)
def test_resumed_run_equals_the_uninterrupted_run(device, reference_backend, name):
    def build_layer():
        config = CONFIG_FACTORIES[name]()
        config.mapping.max_input_size = 4
        return om.AnalogConv1d(2, 3, 3, rpu_config=config)

    def train_layer(layer, optimizer_class):
        torch.manual_seed(1)
        optimizer = optimizer_class(layer.parameters(), lr=0.05)
        for _ in range(3):
            x = torch.randn(5, 2, 7)
            run_optimizer_step(layer, optimizer, x, lambda y: (y - 1).square().mean())

    original = build_layer()
    train_layer(original, torch.optim.SGD)
    checkpoint = io.BytesIO()
    torch.save(original.state_dict(), checkpoint)
    copied = copy.deepcopy(original)
    loaded = build_layer()
    checkpoint_weights = get_weight_matrix(original)
    loaded.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
    for layer in original, copied, loaded:
        train_layer(layer, torch.optim.SGD)
        train_layer(layer, torch.optim.Adam)
        torch.testing.assert_close(layer.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert not torch.equal(get_weight_matrix(original), checkpoint_weights)


@pytest.mark.parametrize("name", ["vector", "pcm", "mp"])
def test_nan_error_propagates_to_its_row(device, name):
    tile = om.AnalogTile(2, 3, CONFIG_FACTORIES[name]())
    tile.update(torch.ones(3), to_float_tensor([math.nan, 1]))
    assert get_weight_matrix(tile).isnan().tolist() == [[True] * 3, [False] * 3]
