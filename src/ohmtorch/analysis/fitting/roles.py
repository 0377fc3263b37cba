"""Infers the role of a column from its name. docs/fitting.md lists the names."""

import enum
import functools
import re

from ohmtorch.analysis.fitting.quantities import Unit, parse_unit


class Role(enum.Enum):
    """The meaning of a column."""

    DEVICE = enum.auto()
    TIME = enum.auto()
    CYCLE = enum.auto()
    INDEX = enum.auto()
    #: How many pulses the device has had so far.
    PULSE_NUMBER = enum.auto()
    #: Directions, counts or both.
    PULSES = enum.auto()
    AMPLITUDE = enum.auto()
    READ_VOLTAGE = enum.auto()
    #: Another property of the pulses, such as their width, which must be constant.
    PULSE_SETTING = enum.auto()
    TEMPERATURE = enum.auto()
    #: The unit of each row's response.
    UNIT = enum.auto()
    #: Remarks, and quantities that follow from the response.
    IGNORED = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()
    CONDUCTANCE = enum.auto()
    RESISTANCE = enum.auto()
    CURRENT = enum.auto()
    WEIGHT = enum.auto()
    UNKNOWN = enum.auto()


NAMED_RESPONSE_ROLES = Role.CONDUCTANCE, Role.RESISTANCE, Role.CURRENT, Role.WEIGHT
#: By decreasing priority. Only the columns with the first role that a sheet has are fitted.
RESPONSE_ROLES = *NAMED_RESPONSE_ROLES, Role.UNKNOWN
IDENTIFIERS = (
    "device|dev|cell|sample|dut|wafer|die|chip|lot|array|site|channel|address|addr|"
    "col|column|wl|bl|word ?line|bit ?line"
)

_UP = r"up|\+|set|pot\w*|ltp|p"
_DOWN = r"down|-|reset|dep\w*|ltd|d"
_DIRECTIONS = {1: re.compile(_UP), -1: re.compile(_DOWN), 0: re.compile(r"read|init\w*|start")}
_NUMBER = "index|idx|number|num|no|nr"
_WRITE = r"pulse|write|prog\w*|applied"
_DRIVE = r"(pulse|write|prog\w*|set|reset|gate|wl|bl|sl)"
_RESPONSE = "conductance|g|resistance|r|current|i|weight|w"
_STATISTIC = (
    r"std\w*|sd|sigma|var|variance|err|error|uncertainty|noise|min|max|target|fit\w*|delta|δ|"
    r"diff\w*|change|step|log|ln|db|before|pre|prev\w*|initial"
)
#: Matched in order against `get_words(name)`. The first match determines the role.
_PATTERNS = {
    Role.DEVICE: rf"({IDENTIFIERS})( ?(id|name|label|{_NUMBER}))?|id|name|label",
    Role.PULSE_NUMBER: rf"pulses? ?({_NUMBER}|id)|(total|cumulative) pulses?( count)?",
    Role.CYCLE: rf"(cycle|loop)( ?({_NUMBER}|id))?",
    Role.TIME: r"(elapsed |rel\w* )?time( ?stamp)?|t|elapsed|date( ?time)?|seconds",
    Role.INDEX: rf"|{_NUMBER}|n|unnamed|(step|row|point|read|measurement)( ?({_NUMBER}|id))?",
    Role.PULSES: (
        r"(pulse ?)?(direction|dir|polarity|sign|operation|mode|type)|"
        r"((n|num|no|number)( of)? ?)?pulses?( ?count| applied| per \w+)?|count|repeats|repetitions"
    ),
    Role.AMPLITUDE: rf"(({_WRITE}) ?)?(voltage|amplitude|amp|height|v)( ?({_WRITE}))?|vp",
    Role.READ_VOLTAGE: r"(read\w*|sense) ?(voltage|bias|v)|(voltage|v) ?(read|rd|r|ds|bias)|bias",
    Role.PULSE_SETTING: (
        rf"(?!({_RESPONSE}) (at|after) )"
        r"(.* )?(pulse ?)?(width|duration|length|compliance|limit|icc|pw|voltage|amplitude)( .*)?|"
        rf"{_DRIVE} ?(time|current|i|v|t)|(current|i|v|t) ?{_DRIVE}|vgs?"
    ),
    Role.TEMPERATURE: r"(.* )?temp(erature)?( .*)?",
    Role.UNIT: r"(.* )?units?",
    Role.IGNORED: (
        r"notes?|remarks?|comments?|operator|user|humidity|energy|power|charge|"
        rf"(.* )?({_STATISTIC}) ?({_RESPONSE})( .*)?|(.* )?({_RESPONSE}) (.* )?({_STATISTIC})|"
        rf"(.* )?({_STATISTIC}) (of|in) .*|{_STATISTIC}|d[gr]|[gr](min|max|std|err)"
    ),
    Role.UP: rf"(g |conductance )?({_UP})( data| conductance)?",
    Role.DOWN: rf"(g |conductance )?({_DOWN})( data| conductance)?",
    Role.CONDUCTANCE: r"(.* )?(conductance|cond|g(read|cell|dut|ds|meas)?)( .*)?",
    Role.RESISTANCE: r"(.* )?(resistance|res|r(read|cell|dut|ds|meas)?)( .*)?",
    Role.CURRENT: r"(.* )?(current|i(read|cell|dut|ds|meas)?)( .*)?",
    Role.WEIGHT: r"weight|w|response|value",
}
#: The roles whose names may have digits. Other numbered names, such as "cell 2", are responses.
_NUMBERED_ROLES = *RESPONSE_ROLES, Role.IGNORED, Role.TEMPERATURE, Role.PULSE_SETTING
_ROLES_BY_UNIT = {
    "S": Role.CONDUCTANCE,
    "Ω": Role.RESISTANCE,
    "A": Role.CURRENT,
    "V": Role.PULSE_SETTING,
}
_UNIT_IN_NAME = re.compile(r"[(\[]([^()\[\]]*)[)\]]|(?:\sin\s|/)\s*([^\s/]+)$|[\s_]([^\W_]{2,})$")


def parse_direction(text: str) -> int | None:
    """Return 1, -1 or 0 for a word such as "up", "reset" or "read", and None for other text."""
    word = text.lower()
    return next((sign for sign, pattern in _DIRECTIONS.items() if pattern.fullmatch(word)), None)


def get_words(name: str) -> str:
    """Return a column's name in lower case, without units, digits and punctuation."""
    return re.sub(r"[\W\d_]+", " ", _remove_unit(name).replace("#", " no")).strip()


def _remove_unit(name: str) -> str:
    suffix = re.search(r"[\s_]([^\s_]{2,}|(?<=_)[sV])$", name)
    if suffix and not re.search(r"\sin\s", name) and parse_unit(suffix[1]):
        name = name[: suffix.start()]
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    name = re.sub(r"^(log|ln|std|delta)\d* ?\(", r"\1 ", name)
    return re.sub(r"[(\[].*?[)\]]|\s(in|/)\s.*|/.*", "", name)


def get_digits(name: str) -> list[str]:
    return re.findall(r"\d+", _remove_unit(name))


def find_unit(name: str) -> Unit | None:
    """Return the unit in a column's name, as in "G (µS)", "R / kOhm" or "I_nA"."""
    if match := re.search(r"1 ?/ ?(\w*(?:Ω|ohms?))|(\w*(?:Ω|ohms?))\^?[-−]1", name, re.IGNORECASE):
        unit = parse_unit(match[1] or match[2])
        return Unit("S", 1 / unit.scale) if unit else None
    for match in _UNIT_IN_NAME.finditer(name):
        if unit := parse_unit(match[1] or match[2] or match[3] or ""):
            return unit
    if match := re.search(r"[^\W_]*(ohms?\b|Ω)", name, re.IGNORECASE):
        return parse_unit(match[0]) or Unit("Ω", 1.0)
    return None


@functools.lru_cache(maxsize=4096)
def find_role(name: str) -> Role:
    """Return the role that a column's name and unit indicate."""
    words = get_words(name)
    unit = find_unit(name)
    if re.match(r"1 ?/ ?r", name, re.IGNORECASE):
        return Role.CONDUCTANCE
    if words == "t" and re.search(r"[(\[/]\s*(°|deg|[CK]\b)", name):
        return Role.TEMPERATURE
    matches = (role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, words))
    role = next(matches, Role.UNKNOWN)
    if get_digits(name) and words != "unnamed" and role not in _NUMBERED_ROLES:
        role = role if role in (Role.PULSES, Role.AMPLITUDE) else Role.UNKNOWN
    if unit and role in (Role.UNKNOWN, Role.DEVICE, Role.INDEX):
        is_named_index = role is Role.INDEX and words
        return role if is_named_index else _ROLES_BY_UNIT.get(unit.base, role)
    return role
