"""The docstring of a settings class includes its inherited fields."""

import dataclasses
import inspect
import pydoc
import subprocess
import sys

import ohmtorch as om
from ohmtorch.config.docstrings import FieldDoc, parse_docstring


def get_entries(cls):
    return parse_docstring(inspect.getdoc(cls)).entries


def test_help_lists_declared_fields_before_inherited_fields_and_the_example():
    text = pydoc.render_doc(om.SoftBoundsDevice, renderer=pydoc.plaintext)
    markers = ["Fusi and Abbott", "reverse_up: Up steps", "dw_min: Mean weight", "Example:"]
    positions = [text.index(marker) for marker in markers]
    assert positions == sorted(positions)
    assert get_entries(om.SoftBoundsDevice)["dw_min"] == FieldDoc(
        meaning="Mean weight change of one pulse, where the response is 1.",
        unit="normalized weight",
        default="0.001",
    )


def test_preset_gets_the_inherited_entry_with_its_new_default():
    inherited_entry = get_entries(om.PulsedDevice)["dw_min"]
    assert get_entries(om.EcRamPresetDevice)["dw_min"] == inherited_entry._replace(default="0.002")
    assert get_entries(om.EcRamPreset)["device"].default == "EcRamPresetDevice()"
    assert "Example:" not in om.EcRamPreset.__doc__


def test_user_class_without_a_docstring_lists_all_fields():
    @dataclasses.dataclass
    class CustomDevice(om.ConstantStepDevice):
        depth: float = 0.5

    assert CustomDevice.__doc__.startswith("A subclass of `ConstantStepDevice`.")
    assert get_entries(CustomDevice)["depth"] == FieldDoc(default="0.5")
    assert get_entries(CustomDevice)["dw_min"].unit == "normalized weight"


def test_free_form_entries_of_a_user_class_are_preserved():
    class CustomDevice(om.ConstantStepDevice):
        """Summary.

        Attributes:
            depth (float): Well depth
            label: Not a field.

        Closing remark.
        """

        depth: float = 0.5

    entries = get_entries(CustomDevice)
    assert entries["depth"] == FieldDoc(meaning="Well depth", default="0.5")
    assert entries["label"] == FieldDoc(meaning="Not a field.")
    assert CustomDevice().__doc__.endswith("\n\nClosing remark.")


def test_class_creation_does_not_build_the_docstring():
    def fail():
        raise AssertionError("the default was evaluated")

    class CustomDevice(om.ConstantStepDevice):
        depth: float = dataclasses.field(default_factory=fail)

    assert CustomDevice(depth=1.0).depth == 1.0


def test_docstring_lists_the_defaults_when_python_strips_docstrings():
    script = "import ohmtorch; print(ohmtorch.EcRamPresetDevice.__doc__)"
    output = subprocess.check_output([sys.executable, "-OO", "-c", script], text=True)
    assert "dw_min: Default: 0.002." in output
