"""aihwkit's tile classes. There they select an engine; here they are names for the native tiles."""

from ohmtorch.crossbar.config import FloatingPointRPUConfig, RPUConfig
from ohmtorch.errors import ConfigError
from ohmtorch.nn.linear import AnalogTile, FloatingPointTile, InferenceTile
from ohmtorch.tiles.tile import Tile

TILE_CLASSES: dict[str, type] = {
    "AnalogTile": AnalogTile,
    "AnalogTileWithoutPeriphery": AnalogTile,
    "TorchTransferTile": AnalogTile,
    "InferenceTile": InferenceTile,
    "TorchInferenceTile": InferenceTile,
    "FloatingPointTile": FloatingPointTile,
    "BaseTile": Tile,
    "TileModuleBase": Tile,
    "TileModule": Tile,
    "TileModuleArray": Tile,
    "TileWithPeriphery": Tile,
    "InferenceTileWithPeriphery": Tile,
}


def get_tile_class(config: RPUConfig) -> type[AnalogTile]:
    """Return the class of a standalone tile with this config."""
    if isinstance(config, FloatingPointRPUConfig):
        return FloatingPointTile
    return InferenceTile if config.hardware_aware else AnalogTile


def check_tile_class(parameter_name: str, tile_class: object) -> None:
    """Raise `ConfigError` unless `tile_class` is None or one of `TILE_CLASSES`."""
    if tile_class is not None and tile_class not in TILE_CLASSES.values():
        raise ConfigError(
            f"{parameter_name} cannot be {tile_class!r}: custom tile classes are not supported, "
            "because a layer simulates all its tiles in one crossbar. Write a device, a transfer "
            "rule or a TorchSimulatorTile instead"
        )
