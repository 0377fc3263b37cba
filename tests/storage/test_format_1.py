"""Every release loads the stored files of format 1 completely. Never regenerate those files."""

from pathlib import Path

import pytest
from kinds import CROSSBAR_KINDS, assert_exactly_equal, copy_state_dict, make_converted_model
from storage.stored_runs import assert_run_resumes, read_model_tensors
from torch import nn

import ohmtorch as om

DATA_DIRECTORY = Path(__file__).parent / "format_1"
CHECKPOINT_PATHS = sorted(DATA_DIRECTORY.glob("*.safetensors"))


def test_every_crossbar_kind_has_a_stored_file():
    assert {path.stem for path in CHECKPOINT_PATHS} >= set(CROSSBAR_KINDS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", CHECKPOINT_PATHS, ids=lambda path: path.stem)
def test_stored_run_loads_and_resumes_training(path):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2))
    with om.use_backend("torch"):
        om.load(model, path)
        assert_run_resumes(model, path)


@pytest.mark.parametrize("kind", CROSSBAR_KINDS)
def test_stored_file_loads_into_a_converted_model(reference_backend, kind):
    """Conversion selects a weight scaling automatically, and these files have none."""
    path = DATA_DIRECTORY / f"{kind}.safetensors"
    expected = read_model_tensors(path)
    from_file = make_converted_model(kind)
    from_state_dict = make_converted_model(kind)
    om.load(from_file, path)
    from_state_dict.load_state_dict(expected)
    for model in from_file, from_state_dict:
        assert_exactly_equal(copy_state_dict(model), expected)


def test_stored_config_loads():
    config = om.RPUConfig.from_json((DATA_DIRECTORY / "config.json").read_text())
    assert type(config.device) is om.DynamicTransferCompound
    assert config.update.desired_bl == 5
    assert config.device.unit_cell_devices[1].dw_min == 0.02
