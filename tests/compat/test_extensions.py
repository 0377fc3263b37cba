"""Importing aihwkit's modules adds members and arguments, and changes no native behaviour."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ohmtorch.nn.conv import _AnalogConv
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.tiles.tile import Tile

#: These accept more arguments, or more formats. None runs in a forward pass or an update.
WRAPPED_METHODS = {
    "AnalogLinear.__init__",
    f"{_AnalogConv.__name__}.__init__",
    "AnalogTile.__init__",
    "FloatingPointTile.__init__",
    "InferenceTile.__init__",
    "AnalogTile.cuda",
    f"AnalogLayer.{AnalogLayer.attach_planned.__name__}",
    f"AnalogLayer.{AnalogLayer.rebuild.__name__}",
    "AnalogLayer._load_from_state_dict",
    f"Tile.{Tile.validate_weights.__name__}",
}


@pytest.fixture(scope="module")
def probe_report():
    command = [sys.executable, str(Path(__file__).with_name("native_probe.py"))]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_import_changes_no_native_result(probe_report):
    assert probe_report["results_after"] == probe_report["results_before"]


def test_import_replaces_only_the_listed_methods(probe_report):
    assert set(probe_report["replaced_members"]) == WRAPPED_METHODS
