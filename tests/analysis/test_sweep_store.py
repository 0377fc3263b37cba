"""Resuming a sweep from its `output_path`."""

import contextlib
import math
import sqlite3

import pytest
import torch
from torch import nn

import ohmtorch as om

#: Two settings, two chips and three times.
EVALUATION_COUNT = 12


class CountingMetric:
    """Evaluates a noisy model on random inputs, and is interrupted after `call_limit` calls."""

    def __init__(self, call_limit=math.inf, modifies_model=False):
        self.call_limit = call_limit
        self.modifies_model = modifies_model
        self.call_count = 0

    def __call__(self, model):
        if self.call_count == self.call_limit:
            raise KeyboardInterrupt
        self.call_count += 1
        if self.modifies_model:
            model[0].bias.add_(1)
        return {"sum": model(torch.randn(3, 4, device=model[0].bias.device)).sum()}


def make_model(fill_value=0.5):
    layer = nn.Linear(4, 2)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, fill_value)
    return nn.Sequential(layer)


def run_sweep(metric, seed=0, **overrides):
    arguments = {
        "model": make_model(),
        "times": [1, 60, 3600],
        "configs": om.InferenceRPUConfig(),
        "vary": {"forward.out_noise": [0.02, 0.1]},
        "chips": 2,
    }
    torch.manual_seed(seed)
    return om.sweep(metric=metric, progress=False, **arguments | overrides)


@pytest.mark.parametrize("call_limit", [0, 2, 3, 7])
@pytest.mark.parametrize("modifies_model", [False, True])
def test_resumed_sweep_equals_an_uninterrupted_one(device, tmp_path, call_limit, modifies_model):
    model = make_model().to(device)
    expected = run_sweep(CountingMetric(modifies_model=modifies_model), model=model)
    options = {"model": model, "output_path": tmp_path / "sweep.db"}
    with pytest.raises(KeyboardInterrupt):
        run_sweep(CountingMetric(call_limit, modifies_model), **options)

    metric = CountingMetric(modifies_model=modifies_model)
    table = run_sweep(metric, seed=1, **options)
    assert table.rows == expected.rows
    assert table.chip_table.rows == expected.chip_table.rows
    # A metric that modifies the model is repeated from the first time of the interrupted chip.
    repeat_count = call_limit % 3 if modifies_model else 0
    assert metric.call_count == EVALUATION_COUNT - call_limit + repeat_count
    assert run_sweep(CountingMetric(call_limit=0), **options).rows == expected.rows


@pytest.mark.parametrize("config_class", [om.InferenceRPUConfig, om.StandardHWATrainingPreset])
def test_sweep_resumes_for_a_model_that_is_converted_again(tmp_path, config_class):
    def convert_and_sweep(metric, **options):
        model = om.convert_to_analog(make_model(), config_class())
        return run_sweep(metric, model=model, configs=None, **options)

    path = tmp_path / "sweep.db"
    expected = convert_and_sweep(CountingMetric())
    with pytest.raises(KeyboardInterrupt):
        convert_and_sweep(CountingMetric(call_limit=2), output_path=path)
    metric = CountingMetric()
    assert convert_and_sweep(metric, seed=1, output_path=path).rows == expected.rows
    assert metric.call_count == EVALUATION_COUNT - 2


@pytest.mark.parametrize(
    ("name", "make_value"),
    [
        ("model", lambda: make_model(0.25)),
        ("model", lambda: make_model().append(nn.ReLU())),
        ("times", lambda: [1, 60]),
        ("chips", lambda: 3),
        ("vary", lambda: {"forward.out_noise": [0.02, 0.2]}),
        ("configs", lambda: om.InferenceRPUConfig(drift_compensation=None)),
        ("metric", lambda: lambda model: 0),
    ],
)
def test_file_from_other_settings_is_refused_and_unchanged(tmp_path, name, make_value):
    path = tmp_path / "sweep.db"
    with pytest.raises(KeyboardInterrupt):
        run_sweep(CountingMetric(call_limit=1), output_path=path)
    content = path.read_bytes()
    with pytest.raises(om.ArgumentError, match=f"differs in .*{name}"):
        run_sweep(**{"metric": CountingMetric(), name: make_value()}, output_path=path)
    assert path.read_bytes() == content


def test_other_files_are_refused_and_unchanged(tmp_path):
    (tmp_path / "results.csv").write_text("time,mean\n1,0.5\n")
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE sweep (value)")
    for path in list(tmp_path.iterdir()):
        content = path.read_bytes()
        with pytest.raises(om.ArgumentError, match=path.name):
            run_sweep(CountingMetric(), output_path=path)
        assert path.read_bytes() == content
