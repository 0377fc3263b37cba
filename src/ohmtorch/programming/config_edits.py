"""Makes a programmed layer follow an edit of its `noise_model` or its `drift_compensation`."""

from typing import Any

import torch

from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.config import get_noise_model
from ohmtorch.crossbar.matrices import get_working_matrix
from ohmtorch.crossbar.ownership import DRIFT_TIME, NOT_DRIFTED
from ohmtorch.errors import ConfigError
from ohmtorch.programming.programmed_state import MODEL_DIGESTS, recompute_compensation


@torch.no_grad()
def apply_aging_edits(layer: Any, reprograms: bool = True) -> None:
    """Bring the programmed state up to date with the layer's config.

    Another compensation is measured on the same devices. Under another noise model, the tiles
    are programmed anew and drifted for the same time.

    Args:
        reprograms: If False, the tiles are only marked as unprogrammed, for a caller that is
            about to program them.
    """
    crossbar = layer.analog_module
    record = crossbar.host_state.programming
    old_fingerprints = record.aging_fingerprints
    new_fingerprints = crossbar.compute_aging_fingerprints()
    record.is_aging_check_due = False
    if PROGRAMMED_WEIGHT not in crossbar._buffers or new_fingerprints == old_fingerprints:
        return
    record.aging_fingerprints = new_fingerprints
    has_same_noise_model = new_fingerprints[0] == old_fingerprints[0]
    try:
        if has_same_noise_model:
            recompute_compensation(crossbar, get_working_matrix(crossbar, layer.weight, layer.bias))
        elif crossbar.rpu_config.noise_model is None:
            crossbar.clear_programmed_state()
        elif reprograms:
            _reprogram_tiles(layer)
        else:
            crossbar.get_buffer(MODEL_DIGESTS).zero_()
    except BaseException:
        record.aging_fingerprints = old_fingerprints
        record.is_aging_check_due = True
        raise


def _reprogram_tiles(layer: Any) -> None:
    """Program each programmed tile again, and drift it to the time that it had."""
    crossbar = layer.analog_module
    is_programmed = crossbar.get_buffer(MODEL_DIGESTS).cpu() != 0
    unknown_times = torch.full(is_programmed.shape, torch.nan, device="cpu")
    times = crossbar._buffers.get(DRIFT_TIME, unknown_times).cpu().clone()
    if times[is_programmed].isnan().any():
        raise ConfigError(
            "rpu_config.noise_model was edited, and the loaded state does not record its drift "
            "time; call drift_analog_weights or program_analog_weights"
        )
    if is_programmed.any():
        latest_time = max(0.0, float(times[is_programmed].max()))
        get_noise_model(crossbar.rpu_config).check_time(latest_time)
    crossbar.get_buffer(MODEL_DIGESTS).zero_()
    is_uniform = bool(is_programmed.all()) and len(times.unique()) == 1
    tiles = [layer.get_whole_tile()] if is_uniform else [*layer.analog_tiles()]
    for tile in tiles:
        index = tile.tile_index or (0, 0)
        if is_programmed[index]:
            tile.program_weights()
            if times[index] != NOT_DRIFTED:
                tile.drift_weights(float(times[index]))
