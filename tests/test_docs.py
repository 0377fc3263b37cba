"""The code in the manual runs, and its reference pages are current."""

import contextlib
import re
from pathlib import Path

import pytest

import ohmtorch
from ohmtorch.config.reference import render_reference

ROOT = Path(__file__).parent.parent
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
CODE_BLOCKS = {
    name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()
}
#: Each of these pages would compile several kernels.
REFERENCE_BACKEND_PAGES = "hardware.md", "cost.md"


@pytest.mark.parametrize("name", sorted(name for name in CODE_BLOCKS if CODE_BLOCKS[name]))
def test_code_blocks_run_without_warnings(name, recwarn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    is_compiled = name not in REFERENCE_BACKEND_PAGES
    with contextlib.nullcontext() if is_compiled else ohmtorch.use_backend("torch"):
        exec("\n".join(CODE_BLOCKS[name]), {"__name__": __name__})
    messages = [
        str(warning.message) for warning in recwarn if "Ohmtorch" in warning.category.__name__
    ]
    assert messages == []


def test_api_reference_lists_every_public_name_except_presets():
    listed_names = set(re.findall(r"`(\w+)", PAGES["reference.md"]))
    missing_names = set(ohmtorch.__all__) - listed_names
    assert [name for name in missing_names if not name.endswith(("Preset", "PresetDevice"))] == []


def test_field_reference_is_current():
    is_current = PAGES["fields.md"] == render_reference()
    assert is_current, "run: python -m ohmtorch.config.reference docs/fields.md"
