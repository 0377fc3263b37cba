"""Records aihwkit's statistics and defaults, so that the tests need no aihwkit.

Run `python -m fidelity.record` in `tests`, with aihwkit 1.2.0 installed. A scenario that is in
statistics.json already is not run again; delete its line to record it again.
"""

import dataclasses
import enum
import json
from pathlib import Path

TRIAL_COUNT = 1000
STATISTICS_PATH = Path(__file__).with_name("statistics.json")
DEFAULTS_PATH = Path(__file__).with_name("defaults.json")
#: Fields that only configure aihwkit's engine, and are not compared.
ENGINE_FIELDS = {"tile_class", "tile_array_class", "runtime", "simulator_tile_class"}


def serialize_settings(value):
    """Convert settings to JSON values. A noise model or a compensation becomes its class name."""
    class_name = type(value).__name__
    if class_name.endswith(("NoiseModel", "Compensation")):
        return class_name
    if dataclasses.is_dataclass(value):
        return {
            field.name: serialize_settings(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if field.name not in ENGINE_FIELDS
        }
    if isinstance(value, list):
        return [serialize_settings(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def round_floats(value):
    """Round every float in a JSON value to six significant digits."""
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}"))


def write_json(path, entries):
    """Write a JSON object with one entry per line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    import aihwkit
    from fidelity import scenarios

    # The `aihwkit` module that ohmtorch provides has no `__file__`.
    assert aihwkit.__version__ == "1.2.0" and aihwkit.__file__, "recording needs aihwkit 1.2.0"
    defaults = {
        name: serialize_settings(factory()) for name, factory in scenarios.DEFAULT_FACTORIES.items()
    }
    write_json(DEFAULTS_PATH, defaults)
    recorded = json.loads(STATISTICS_PATH.read_text())
    statistics = {
        name: recorded.get(name) or scenarios.estimate_statistics(name, TRIAL_COUNT)
        for name in scenarios.SCENARIOS
    }
    write_json(STATISTICS_PATH, round_floats(statistics))


if __name__ == "__main__":
    main()
