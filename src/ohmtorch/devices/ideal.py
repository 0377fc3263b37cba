"""Devices that apply any update exactly and have no bounds."""

from ohmtorch.config.base import NonNegative, Seed, Settings
from ohmtorch.config.dependencies import Dependency, declare_dependencies
from ohmtorch.config.overrides import is_user_defined
from ohmtorch.devices.drift import SimpleDriftParameter


class Device(Settings):
    """The base class of all single devices, ideal or pulsed.

    Attributes:
        diffusion: Standard deviation of the Gaussian noise that each optimizer step adds to a
            weight. Unit: normalized weight. Default: 0.0.
        lifetime: Time constant of decay: each optimizer step removes 1 / `lifetime` of the
            weight. It must exceed 1, or be 0 to disable decay. Unit: optimizer steps. Default: 0.0.
    """

    diffusion: NonNegative = 0.0
    lifetime: NonNegative = 0.0

    field_dependencies = declare_dependencies(
        Dependency(
            "drift",
            "drift.nu",
            lambda device: device.drift.nu or not is_user_defined(device.drift, "drifted", "noise"),
            "set drift.nu above 0, without which drifted and noise are not called",
            has_magnitude_switches=True,
        ),
    )

    def check(self) -> None:
        self.require(
            not 0 < self.lifetime <= 1, f"lifetime should be 0 or above 1, not {self.lifetime}"
        )


class FloatingPointDevice(Device):
    """An unbounded floating-point weight with exact updates, for digital baselines.

    Attributes:
        drift: Power-law drift, which `drift_weights` applies. Unit: none. Default:
            SimpleDriftParameter().

    Example:
        >>> ohmtorch.FloatingPointRPUConfig(device=ohmtorch.FloatingPointDevice(lifetime=1000))
        FloatingPointRPUConfig(device=FloatingPointDevice(lifetime=1000.0))
    """

    drift: SimpleDriftParameter = SimpleDriftParameter()


class IdealDevice(Device):
    """An unbounded weight with exact updates, for studies of the analog readout alone.

    Attributes:
        reset_std: Standard deviation of the weight after a reset. Unit: normalized weight.
            Default: 0.01.
        construction_seed: Seed of the readout's fixed variations between lines; 0 draws a seed
            from PyTorch's generator. Unit: none. Default: 0.

    Example:
        >>> ohmtorch.RPUConfig(device=ohmtorch.IdealDevice()).describe_briefly()
        'IdealDevice, DAC 7 bit, ADC 9 bit, out_noise=0.06'
    """

    reset_std: NonNegative = 0.01
    construction_seed: Seed = 0
