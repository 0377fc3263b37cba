"""Parses the `Attributes:` sections of settings classes, and merges them along the MRO.

An entry has this form, and its continuation lines are indented further::

    out_noise: Standard deviation of the noise. Unit: normalized output. Default: 0.06.
"""

import dataclasses
import enum
import inspect
import re
import textwrap
from typing import NamedTuple

_SECTION_HEADER = "Attributes:"
_LINE_WIDTH = 92


class FieldDoc(NamedTuple):
    """One entry of an `Attributes:` section. A part that the entry omits is an empty string."""

    meaning: str = ""
    unit: str = ""
    #: A Python expression in the namespace of `ohmtorch`, plus `inf`.
    default: str = ""


class ParsedDocstring(NamedTuple):
    """A docstring, split at its `Attributes:` section."""

    text_before: str
    entries: dict[str, FieldDoc]
    text_after: str


class SettingsDocstring:
    """The `__doc__` of a settings class: the text as written, plus all inherited fields.

    This is a descriptor, so that the text is built on first access and not during import.
    """

    def __init__(self, written_text: str | None) -> None:
        #: None if the class has no docstring, or under `python -OO`.
        self.written_text = written_text
        self._full_text: str | None = None

    def __get__(self, instance: object, owner: type) -> str:
        if self._full_text is None:
            self._full_text = _build_docstring(owner)
        return self._full_text


def get_written_docstring(cls: type) -> str:
    """Return the docstring in the body of `cls`, without inherited fields."""
    docstring = vars(cls).get("__doc__")
    if isinstance(docstring, SettingsDocstring):
        docstring = docstring.written_text
    return inspect.cleandoc(docstring) if isinstance(docstring, str) else ""


def parse_docstring(docstring: str) -> ParsedDocstring:
    """Split a dedented docstring. Without an `Attributes:` section, split it before `Example:`."""
    section = re.search(rf"^{_SECTION_HEADER}\n((?:(?: +.*)?\n)*)", docstring + "\n", re.MULTILINE)
    if section is None:
        example = re.search(r"^Examples?:$", docstring, re.MULTILINE)
        split_index = example.start() if example else len(docstring)
        return ParsedDocstring(docstring[:split_index].strip(), {}, docstring[split_index:])
    entries = {}
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(section[1]).strip()):
        label, _, description = entry.partition(":")
        name = label.partition(" (")[0]  # Google style allows "name (type): description".
        if name:
            entries[name] = _parse_description(description)
    return ParsedDocstring(
        text_before=docstring[: section.start()].strip(),
        entries=entries,
        text_after=docstring[section.end() :].strip(),
    )


def _parse_description(description: str) -> FieldDoc:
    text = " ".join(description.split())
    text, _, default = text.partition("Default: ")
    meaning, _, unit = text.partition("Unit: ")
    return FieldDoc(
        meaning=meaning.strip(),
        unit=unit.strip().removesuffix("."),
        default=default.removesuffix(".").strip("`"),
    )


def collect_field_docs(cls: type) -> dict[str, FieldDoc]:
    """Return an entry for each field of the settings class `cls`, in declaration order.

    An entry comes from the first class in the MRO that documents the field. Its default is
    generated if the entry omits it, or if a subclass redefines the field without a new entry.
    """
    entries_by_class = {
        base: parse_docstring(get_written_docstring(base)).entries for base in cls.__mro__
    }
    field_docs = {}
    for field in dataclasses.fields(cls):
        documenting_classes = (
            base for base, entries in entries_by_class.items() if field.name in entries
        )
        source = next(documenting_classes, cls)
        entry = entries_by_class[source].get(field.name, FieldDoc())
        source_fields = getattr(source, "__dataclass_fields__", {})
        if not entry.default or source_fields.get(field.name) is not field:
            entry = entry._replace(default=_format_default(field))
        field_docs[field.name] = entry
    return field_docs


def get_default[T](field: dataclasses.Field[T]) -> object:
    """Return a new default value of `field`, or `dataclasses.MISSING` if it has none."""
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()


def format_value(value: object) -> str:
    """Return `repr(value)`, but with enum members as expressions such as `PulseType.NONE`."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return repr(value)


def _format_default[T](field: dataclasses.Field[T]) -> str:
    default = get_default(field)
    return "" if default is dataclasses.MISSING else format_value(default)


def _format_entry(name: str, entry: FieldDoc) -> str:
    parts = [f"{name}:", entry.meaning]
    if entry.unit:
        parts.append(f"Unit: {entry.unit}.")
    if entry.default:
        parts.append(f"Default: {entry.default}.")
    return textwrap.fill(
        " ".join(filter(None, parts)),
        width=_LINE_WIDTH,
        initial_indent=" " * 4,
        subsequent_indent=" " * 8,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _build_docstring(cls: type) -> str:
    """List the entries that `cls` itself documents first, and then the inherited ones."""
    written = parse_docstring(get_written_docstring(cls))
    entries = written.entries | collect_field_docs(cls)
    sections = [written.text_before or f"A subclass of `{cls.__mro__[1].__name__}`."]
    if entries:
        lines = [_format_entry(name, entry) for name, entry in entries.items()]
        sections.append("\n".join([_SECTION_HEADER, *lines]))
    if written.text_after:
        sections.append(written.text_after)
    return "\n\n".join(sections)
