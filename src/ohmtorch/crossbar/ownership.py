"""Declares each kind of crossbar state once: its owner, its granularity and its lifetime.

Weight writes, `load_state_dict`, `replace_rpu_config`, sweeps and `reset_parameters` all follow
this table. A new tensor that no row matches belongs to the hardware.
"""

import enum
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT, get_matrix_granularity
from ohmtorch.layout.tiling import Granularity
from ohmtorch.readout.periphery import ADC_TABLE_KEYS, VARIATION_KEYS, get_variation_granularity

_READOUT_PREFIX = r"(forward|backward)_(?:slice\d+_)?"
_READOUT_KEYS = "|".join([*VARIATION_KEYS, *ADC_TABLE_KEYS, "average_peak", "adc_range"])
#: Matches the name of a readout buffer. The groups are the direction and the key.
READOUT_NAME = re.compile(rf"{_READOUT_PREFIX}({_READOUT_KEYS})$")

#: The name prefix of the buffers with the drift parameters.
DRIFT_EXPONENTS = "chip_exponents_"
#: The buffers that every programmed crossbar has.
PROGRAMMED_GRANULARITIES = {
    PROGRAMMED_WEIGHT: Granularity.CELL,
    "chip_programmed": Granularity.CELL,
    "chip_baseline": Granularity.ROW,
    "chip_factor": Granularity.ROW,
    "chip_maker": Granularity.TILE,
}
#: Each tile's drift time in seconds, or `NOT_DRIFTED`. Format 1 did not store it.
DRIFT_TIME = "chip_time"
NOT_DRIFTED = -1.0

# The additional buffers of a programmed crossbar with slices, faults or wires.
#: The name prefix of the conductances just after programming, one buffer for each device of a cell.
PROGRAMMED_DEVICES = "chip_programmed_"
#: The name prefix of the conductances after drift and faults.
PRESENT_DEVICES = "chip_present_"
#: The packed map of the measured and the random faults.
PROGRAMMED_FAULTS = "chip_faults"
#: The digest of the slicing, fault and wire settings at the time of programming.
PROGRAMMED_CIRCUIT = "chip_circuit"

#: The packed map of the faults that were passed to `set_faults`.
MEASURED_FAULTS = "known_faults"
#: The crossbar's parameters.
LEARNED_PARAMETERS = "out_scaling_alpha", "input_range", "clip_bounds"
#: The clip bounds as a weight write last set them. A bound that still equals this is untrained.
INITIAL_CLIP_BOUNDS = "initial_clip_bounds"


class Owner(enum.Enum):
    """What a tensor of state derives from, which determines the events that invalidate it."""

    #: Derives from `weight`, and every weight write recomputes it.
    WEIGHTS = enum.auto()
    #: Drawn by programming. A weight write or new hardware deletes it.
    PROGRAMMING = enum.auto()
    #: Drawn with the devices and converters, or accumulated on them. New hardware replaces it,
    #: and a weight write clears the update algorithm's part.
    HARDWARE = enum.auto()
    #: Learned, calibrated or measured. It survives weight writes, and moves to new hardware; if
    #: the new hardware cannot hold it, the move raises.
    USER = enum.auto()


class Resampling(enum.Enum):
    """How a tile's value follows from those of the tiles that it overlaps in another tiling."""

    #: The largest value, so that no input or weight is clipped that was not clipped before.
    MAXIMUM = enum.auto()
    #: The root sum of squares over input blocks, whose partial sums add up independently.
    QUADRATURE = enum.auto()
    #: Only equal values merge. Unequal ones are multiplied into the weights instead.
    EXACT = enum.auto()


class StateDeclaration(NamedTuple):
    """The properties of one kind of state tensor."""

    #: A regular expression for the tensors' names.
    pattern: str
    #: A plural noun phrase for error messages.
    description: str
    owner: Owner
    #: Whether a crossbar may lack the tensor, so that a state dict may lack it too.
    is_optional: bool = False
    #: None for `USER` state that does not depend on the tiling.
    resampling: Resampling | None = None


#: The first declaration whose pattern matches a name applies.
_DECLARATIONS = (
    StateDeclaration(
        pattern="chip_.*",
        description="programmed values",
        owner=Owner.PROGRAMMING,
        is_optional=True,
    ),
    StateDeclaration(
        pattern="programming_target|programmed_weight",
        description="closed-loop targets",
        owner=Owner.HARDWARE,
        is_optional=True,
    ),
    StateDeclaration(
        pattern="mapping_scales",
        description="mapping scales",
        owner=Owner.WEIGHTS,
        resampling=Resampling.MAXIMUM,
    ),
    StateDeclaration(
        pattern=f"checksum|{INITIAL_CLIP_BOUNDS}",
        description="write detection",
        owner=Owner.WEIGHTS,
    ),
    StateDeclaration(
        pattern="out_scaling_alpha",
        description="learned output scales",
        owner=Owner.USER,
        resampling=Resampling.EXACT,
    ),
    StateDeclaration(
        pattern="clip_bounds",
        description="learned clip bounds",
        owner=Owner.USER,
        resampling=Resampling.MAXIMUM,
    ),
    StateDeclaration(
        pattern="input_range(_update_idx)?",
        description="input ranges",
        owner=Owner.USER,
        resampling=Resampling.MAXIMUM,
    ),
    StateDeclaration(
        pattern=f"{_READOUT_PREFIX}average_peak",
        description="average peaks",
        owner=Owner.USER,
        is_optional=True,
        resampling=Resampling.MAXIMUM,
    ),
    StateDeclaration(
        pattern=f"{_READOUT_PREFIX}adc_range",
        description="ADC ranges",
        owner=Owner.USER,
        is_optional=True,
        resampling=Resampling.QUADRATURE,
    ),
    StateDeclaration(
        pattern=MEASURED_FAULTS,
        description="measured faults",
        owner=Owner.USER,
        is_optional=True,
    ),
    StateDeclaration(
        pattern=READOUT_NAME.pattern,
        description="readout variations",
        owner=Owner.HARDWARE,
        is_optional=True,
    ),
    StateDeclaration(
        pattern=".*",
        description="device and algorithm state",
        owner=Owner.HARDWARE,
    ),
)


@functools.cache
def get_declaration(name: str) -> StateDeclaration:
    """Return the declaration of the crossbar tensor with this name."""
    return next(entry for entry in _DECLARATIONS if re.fullmatch(entry.pattern, name))


def select_owned(names: Iterable[str], owner: Owner) -> list[str]:
    """Return the tensor names that belong to `owner`."""
    return [name for name in names if get_declaration(name).owner is owner]


def get_optional_granularity(name: str) -> Granularity | None:
    """Return the granularity of an optional buffer, or None if the buffer is not optional."""
    if not get_declaration(name).is_optional:
        return None
    if readout_match := READOUT_NAME.fullmatch(name):
        direction, key = readout_match.groups()
        return get_variation_granularity(key, direction == "backward")
    return get_programmed_granularity(name)


def get_programmed_granularity(name: str) -> Granularity:
    """Return the granularity of a buffer of the programmed state."""
    if name in (PROGRAMMED_CIRCUIT, DRIFT_TIME):
        return Granularity.TILE
    return PROGRAMMED_GRANULARITIES.get(name, get_matrix_granularity(name))
