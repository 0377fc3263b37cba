"""Config factories, which are functions without arguments that return a new config.

They use aihwkit's import paths, so they work with both packages.
"""

from aihwkit.simulator import configs


def make_algorithm_factory(algorithm):
    """Return a factory of `build_config(algorithm, ...)` on the default soft-bounds device."""
    return lambda: configs.build_config(algorithm, configs.SoftBoundsReferenceDevice())


def make_unit_cell_factory(cls, device_count=2, **fields):
    """Return a factory of configs with a unit cell `cls` of default soft-bounds devices."""

    def build_config():
        devices = [configs.SoftBoundsReferenceDevice() for _ in range(device_count)]
        return configs.UnitCellRPUConfig(device=cls(unit_cell_devices=devices, **fields))

    return build_config


def override_fields(config_factory, **fields_by_group):
    """Return a factory that also sets fields: `override_fields(f, forward={"ir_drop": 1.0})`."""

    def build_config():
        config = config_factory()
        for group_name, fields in fields_by_group.items():
            group = getattr(config, group_name)
            for name, value in fields.items():
                if not hasattr(group, name):  # aihwkit would accept a misspelt name.
                    raise AttributeError(f"config.{group_name} has no field {name!r}")
                setattr(group, name, value)
        return config

    return build_config
