"""Generates the reference of all config fields from the docstrings of the settings classes.

Usage: python -m ohmtorch.config.reference docs/fields.md
"""

import argparse
import dataclasses
import enum
from collections.abc import Iterable, Sequence
from pathlib import Path

import ohmtorch
from ohmtorch.config.base import Settings, is_preset_class
from ohmtorch.config.docstrings import collect_field_docs, get_written_docstring, parse_docstring

_INTRODUCTION = """\
# Config fields

Each field is listed once, under the class that declares it. A subclass has all fields of its
bases. `help(ohmtorch.SoftBoundsDevice)`, for example, shows all fields of one class with the
equations that they appear in. Use it for the defaults of a preset too.

This page is generated from the docstrings. To update it, run:

    python -m ohmtorch.config.reference docs/fields.md"""

#: Section titles by subpackage, in page order. Other subpackages come last.
_SECTION_TITLES = {
    "crossbar": "Configs and mapping",
    "readout": "Readout",
    "devices": "Devices",
    "algorithms": "Update algorithms",
    "hwa": "Hardware-aware training",
    "noise_models": "Noise models",
    "circuit": "Slicing, faults and wires",
}
_LAST_SECTION_TITLE = "Other settings"


def list_settings_classes() -> list[type[Settings]]:
    """Return the public settings classes and their bases, without presets. Bases come first."""
    classes: dict[type[Settings], None] = {}
    for name in sorted(ohmtorch.__all__):
        public_object = getattr(ohmtorch, name)
        if isinstance(public_object, type):
            for base in reversed(public_object.__mro__):
                if issubclass(base, Settings) and base is not Settings:
                    classes[base] = None
    return [cls for cls in classes if not is_preset_class(cls)]


def render_reference() -> str:
    """Return the Markdown text of docs/fields.md."""
    titles = [*_SECTION_TITLES.values(), _LAST_SECTION_TITLE]
    sections: dict[str, list[str]] = {title: [] for title in titles}
    for cls in list_settings_classes():
        subpackage = cls.__module__.split(".")[1]
        sections[_SECTION_TITLES.get(subpackage, _LAST_SECTION_TITLE)] += _render_class(cls)
    sections["Enums"] = _render_enums()
    blocks = [_INTRODUCTION]
    for title, section_blocks in sections.items():
        blocks += [f"## {title}", *section_blocks]
    return "\n\n".join(blocks) + "\n"


def _render_class(cls: type[Settings]) -> list[str]:
    bases = [base for base in cls.__bases__ if issubclass(base, Settings) and base is not Settings]
    inherited_fields = [field for base in bases for field in dataclasses.fields(base)]
    inherited_names = {field.name for field in inherited_fields}
    field_docs = collect_field_docs(cls)
    rows = []
    changed_defaults = []
    for field in dataclasses.fields(cls):
        entry = field_docs[field.name]
        default = f"`{entry.default}`" if entry.default else "required"
        if field.name not in inherited_names:
            rows.append([f"`{field.name}`", entry.meaning, entry.unit, default])
        elif field not in inherited_fields:
            changed_defaults.append(f"`{field.name}` = {default}")

    sentences = [_get_summary(cls)]
    base_names = [base.__name__ for base in bases if dataclasses.fields(base)]
    if base_names:
        links = " and ".join(f"[`{name}`](#{name.lower()})" for name in base_names)
        sentences.append(f"Inherits the fields of {links}.")
    if changed_defaults:
        sentences.append(f"Redefined defaults: {', '.join(changed_defaults)}.")
    blocks = [f"### {cls.__name__}", "\n".join(sentences)]
    if rows:
        blocks.append(_render_table(["Field", "Meaning", "Unit", "Default"], rows))
    return blocks


def _render_enums() -> list[str]:
    blocks = []
    for name in sorted(ohmtorch.__all__):
        cls = getattr(ohmtorch, name)
        if isinstance(cls, enum.EnumType):
            entries = parse_docstring(get_written_docstring(cls)).entries
            rows = [[f"`{member}`", entry.meaning] for member, entry in entries.items()]
            blocks += [f"### {name}", _get_summary(cls), _render_table(["Member", "Meaning"], rows)]
    return blocks


def _get_summary(cls: type) -> str:
    first_paragraph = get_written_docstring(cls).partition("\n\n")[0]
    return " ".join(first_paragraph.split())


def _render_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for row in [headers, ["---"] * len(headers), *rows]:
        escaped_cells = (cell.replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(escaped_cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate the reference of all config fields.")
    parser.add_argument("output_path", type=Path, help="the Markdown file to write")
    parser.parse_args().output_path.write_text(render_reference(), encoding="utf-8")


if __name__ == "__main__":
    main()
