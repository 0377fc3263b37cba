"""The devices' own `drift`, at a time after the last write instead of step by step."""

from collections.abc import Sequence

from ohmtorch.algorithms.arrays import PulsedArray
from ohmtorch.config.base import iterate_settings
from ohmtorch.crossbar.config import RPUConfig, get_noise_model
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.device_aging import advance_drift
from ohmtorch.devices.drift import SimpleDriftParameter
from ohmtorch.errors import ConfigError, validate_range


def has_device_drift(config: RPUConfig) -> bool:
    """Return whether any device of the config has a positive `drift.nu`."""
    return any(
        isinstance(settings, SimpleDriftParameter) and settings.nu
        for _, settings in iterate_settings(config.device)
    )


def check_drift(configs: Sequence[RPUConfig], t_inference: float) -> list[bool]:
    """Return whether each config drifts.

    Raises:
        ConfigError: If no config drifts, or one has both a noise model and device drift.
        ArgumentError: If `t_inference`, in seconds, is negative or outside a noise model's range.
    """
    drift_flags = []
    for config in configs:
        if has_device_drift(config) and config.noise_model:
            raise ConfigError(
                "device.drift.nu and noise_model both describe drift; set device.drift.nu to 0, "
                "or noise_model to None"
            )
        if config.noise_model:
            get_noise_model(config).check_time(t_inference)
        drift_flags.append(has_device_drift(config) or bool(config.noise_model))
    if not any(drift_flags):
        raise ConfigError(
            "no layer drifts; set a noise_model, such as PCMLikeNoiseModel(), or device.drift.nu"
        )
    validate_range("t_inference", t_inference)
    return drift_flags


def drift_devices_to(crossbar: Crossbar, t_inference: float) -> None:
    """Give each cell the value that it has `t_inference` seconds after its last write.

    A cell that only drift has moved since then restarts from its anchor, so calls do not add up.
    """
    operands = crossbar.get_operands()
    for array in crossbar.plan.algorithm.arrays:
        if not array.drift_settings.nu:
            continue
        weights = array.get_persistent_weights(operands)
        change = (weights - operands[array.prefix + "drift_previous"]).abs()
        is_unwritten = change <= array.drift_settings.reset_tol
        undrifted = operands[array.prefix + "drift_anchor"].where(is_unwritten, weights)
        if isinstance(array, PulsedArray):
            array.restore_weights(operands, undrifted)
        else:
            weights.copy_(undrifted)
        operands[array.prefix + "drift_clock"].zero_()
        operands[array.prefix + "drift_anchor_time"].zero_()
    advance_drift(crossbar, t_inference)
