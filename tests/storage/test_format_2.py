"""Every release loads the stored files of format 2 completely. Never regenerate those files."""

import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from kinds import assert_exactly_equal, make_small_model
from storage.stored_runs import assert_run_resumes
from torch import nn

import ohmtorch as om

DATA_DIRECTORY = Path(__file__).parent / "format_2"


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("reference_backend")
@pytest.mark.parametrize("kind", ["ttv2", "inference"])
def test_stored_run_loads_and_resumes_training(kind):
    assert_run_resumes(make_small_model(), DATA_DIRECTORY / f"{kind}.safetensors")


@pytest.mark.filterwarnings("ignore:Sparse")
def test_every_stored_value_type_loads():
    model = nn.Module()
    model.register_buffer("cache", torch.ones(1))
    values = om.load(model, DATA_DIRECTORY / "values.safetensors")
    assert model.cache is None
    assert values["plain"] == [
        {1},
        frozenset("a"),
        (1.0, float("inf")),
        collections.deque([2]),
        b"ab",
        1 + 2j,
        torch.int8,
        torch.device("cpu"),
        collections.Counter(a=2),
    ]
    assert_exactly_equal(values["complex"], torch.tensor([1j], dtype=torch.complex128))
    assert_exactly_equal(values["coo"], torch.eye(2).to_sparse())
    assert_exactly_equal(values["csr"], torch.eye(2).to_sparse_csr())
    np.testing.assert_array_equal(values["array"], np.array([[1, 2]], np.int16), strict=True)
    np.testing.assert_array_equal(values["strings"], np.array(["a", "bc"]), strict=True)
