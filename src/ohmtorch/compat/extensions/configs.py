"""Members of aihwkit's configs that select tile classes, and former names of fields."""

from typing import Any

from ohmtorch.compat.extensions import add_members
from ohmtorch.compat.simulator_tile import TorchSimulatorTile
from ohmtorch.compat.tile_classes import TILE_CLASSES, check_tile_class, get_tile_class
from ohmtorch.crossbar.config import RPUConfig, TorchInferenceRPUConfig
from ohmtorch.errors import ConfigError
from ohmtorch.nn.linear import AnalogTile
from ohmtorch.readout.ir_drop import IOParametersIRDropT


@add_members(RPUConfig)
class _ConfigMembers:
    """The tile classes follow from the config's type, so an assignment is only validated."""

    @property
    def tile_class(self: Any) -> type[AnalogTile]:
        return get_tile_class(self)

    @tile_class.setter
    def tile_class(self, value: type | None) -> None:
        check_tile_class("tile_class", value)

    @property
    def tile_array_class(self) -> type:
        return TILE_CLASSES["TileModuleArray"]

    @tile_array_class.setter
    def tile_array_class(self, value: type | None) -> None:
        check_tile_class("tile_array_class", value)

    def get_default_tile_module_class(
        self: Any, out_size: int = 0, in_size: int = 0
    ) -> type[AnalogTile]:
        """Return `tile_class`, for any size."""
        return get_tile_class(self)

    def create_tile(
        self: Any, out_size: int, in_size: int, *args: Any, **kwargs: Any
    ) -> AnalogTile:
        """Return a tile with this config. Further arguments go to the tile's constructor."""
        return get_tile_class(self)(out_size, in_size, self, *args, **kwargs)


@add_members(TorchInferenceRPUConfig)
class _TorchConfigMembers:
    @property
    def simulator_tile_class(self) -> type[TorchSimulatorTile]:
        """The class that computes each tile's product; see `TorchSimulatorTile`."""
        return vars(self).get("simulator_tile_class", TorchSimulatorTile)

    @simulator_tile_class.setter
    def simulator_tile_class(self, value: object) -> None:
        if not (isinstance(value, type) and issubclass(value, TorchSimulatorTile)):
            raise ConfigError(
                f"simulator_tile_class should derive from TorchSimulatorTile, got {value!r}"
            )
        vars(self)["simulator_tile_class"] = value


def _make_field_alias(field_name: str) -> property:
    return property(
        lambda settings: getattr(settings, field_name),
        lambda settings, value: setattr(settings, field_name, value),
    )


@add_members(IOParametersIRDropT)
class _FormerFieldNames:
    ir_drop_bit_shift = _make_field_alias("split_mode_bit_shift")
    split_mode_pwm = _make_field_alias("mv_type")
