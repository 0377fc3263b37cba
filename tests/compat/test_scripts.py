"""Complete scripts, compared with the results that they returned on aihwkit 1.2.0."""

import importlib
import json

import pytest
from compat.record import RECORDING_DIRECTORY

import ohmtorch as om

om.compat.install()
scripts = importlib.import_module("compat.scripts")
RECORDED_RESULTS = json.loads((RECORDING_DIRECTORY / "scripts.json").read_text())


@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_script_matches_recorded_results(reference_backend, name):
    # aihwkit's fit stops about 1e-3 away from the minimum.
    tolerance = 1e-3 if name == "pulses_and_fit" else 1e-5
    assert scripts.SCRIPTS[name]() == pytest.approx(RECORDED_RESULTS[name], abs=tolerance)
