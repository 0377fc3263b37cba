"""Noiseless unit cells, shared by the algorithm tests."""

import torch
from support import (
    DETERMINISTIC_PULSES,
    make_noiseless_device,
    make_perfect_io,
    make_perfect_read_config,
)

import ohmtorch as om

DW_MIN = 1 / 16


def get_hidden_steps(tile):
    """Return the tile's arrays, and then its accumulator if it has one, in units of `DW_MIN`."""
    hidden = tile.get_hidden_parameters()
    arrays = [value for name, value in hidden.items() if name.startswith("hidden_weights")]
    return torch.stack(arrays) / DW_MIN


def apply_constant_samples(tile, sample_count, error=-1.0):
    """Update `tile` with one batch whose inputs are all 1."""
    x = torch.ones(sample_count, tile.in_size)
    tile.update(x, torch.full((sample_count, tile.out_size), error))


def make_vector_config(
    cell_class=om.VectorUnitCell, device_count=2, pulse_type=DETERMINISTIC_PULSES, **fields
):
    devices = [make_noiseless_device(dw_min=DW_MIN)] * device_count
    cell = cell_class(unit_cell_devices=devices, **fields)
    return make_perfect_read_config(cell, pulse_type=pulse_type)


def make_one_sided_cell(**fields):
    device = make_noiseless_device(dw_min=DW_MIN, w_min=0.0, reset_std=0.0)
    fields.setdefault("refresh_forward", make_perfect_io())
    return om.OneSidedUnitCell(unit_cell_devices=[device], **fields)


def make_mixed_precision_config(device=None, **fields):
    if device is None:
        device = make_noiseless_device(dw_min=DW_MIN)
    cell = om.MixedPrecisionCompound(device=device, **fields)
    return make_perfect_read_config(cell, pulse_type=DETERMINISTIC_PULSES)
