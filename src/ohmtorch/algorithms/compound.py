"""The base classes of settings that replace a single device and select a training algorithm."""

from ohmtorch.algorithms.base import Algorithm
from ohmtorch.algorithms.update import EXACT_PULSE_TYPES, UpdateParameters
from ohmtorch.config.base import Seed, Settings
from ohmtorch.config.dependencies import Dependency, declare_dependencies
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.layout.tiling import Tiling


class Compound(Settings):
    """A value for `RPUConfig.device` that comes with its training algorithm.

    Attributes:
        construction_seed: Seed of the device-to-device variation of all devices in the cell; 0
            draws a seed for each layer. Unit: none. Default: 0.
    """

    construction_seed: Seed = 0

    def build(self, update: UpdateParameters, tiling: Tiling, has_bias_column: bool) -> Algorithm:
        """Create the algorithm for one crossbar. Layers call this when they are constructed.

        Args:
            update: The settings of the gradient's pulses.
            tiling: The division of the weight matrix into tiles.
            has_bias_column: Whether the last column is an analog bias.

        Returns:
            The algorithm, which holds kernels and no state.

        Raises:
            ConfigError: If `update.pulse_type` is `NONE` or `NONE_WITH_DEVICE`.
        """
        raise NotImplementedError

    def _require_pulses(self, update: UpdateParameters) -> None:
        self.require(
            update.pulse_type not in EXACT_PULSE_TYPES,
            f"update.pulse_type {update.pulse_type.name} would bypass this algorithm",
        )


class UnitCell(Compound):
    """The base of cells that have several pulsed devices at each crosspoint.

    Use a subclass, such as `VectorUnitCell`, `OneSidedUnitCell` or `TransferCompound`.

    Attributes:
        unit_cell_devices: The devices of one cell; at least one is required. Unit: none.
            Default: [].

    Example:
        >>> cell = ohmtorch.VectorUnitCell(unit_cell_devices=[ohmtorch.SoftBoundsDevice()] * 2)
        >>> isinstance(cell, ohmtorch.UnitCell)
        True
    """

    unit_cell_devices: list[PulsedDevice] = []

    field_dependencies = declare_dependencies(
        Dependency(
            "unit_cell_devices.*.construction_seed",
            "construction_seed",
            lambda cell: cell.has_single_seed,
            "set the construction_seed of the compound, which seeds all its devices",
        ),
    )

    @property
    def has_single_seed(self) -> bool:
        """Whether each device's `construction_seed` is 0 or equals that of the cell."""
        seeds = {device.construction_seed for device in self.unit_cell_devices}
        return seeds <= {0, self.construction_seed}

    def check(self) -> None:
        self.require(self.unit_cell_devices, "unit_cell_devices is empty")
