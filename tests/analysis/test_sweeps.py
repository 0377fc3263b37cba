"""`sweep` and `sensitivity`."""

import copy
import csv

import pytest
import torch
from support import assert_near, make_inference_config, make_linear_with_weights
from torch import nn

import ohmtorch as om


def make_drift_config(drift_exponent=0.1):
    """Return a config with deterministic drift, and no noise or drift compensation."""
    zero_noise = {"drift_nu_std": 0, "prog_noise_scale": 0, "read_noise_scale": 0}
    noise_model = om.StateIndependentNoiseModel(drift_nu_mean=drift_exponent, **zero_noise)
    return make_inference_config(noise_model=noise_model, drift_compensation=None)


def measure_gain(model):
    return model(torch.ones(1))


def test_sweep_evaluates_every_setting_and_time_without_modifying_the_model(capsys):
    model = make_linear_with_weights([[1.0]], make_drift_config())
    initial_state = copy.deepcopy(model.state_dict())
    vary = {"noise_model.drift_nu_mean": [0.5, 1], "forward.out_scale": torch.tensor([1, 2])}
    table = om.sweep(model, measure_gain, [0, 60], vary=vary, chips=2)
    assert table.columns[:4] == [*vary, "time", "metric"]
    assert table[0]["metric"] == "measure_gain"
    assert_near(table["mean"], [1, 0.5, 2, 1, 1, 0.25, 2, 0.5])
    assert "16/16" in capsys.readouterr().err
    torch.testing.assert_close(model.state_dict(), initial_state)
    assert model.training
    assert model.rpu_config == make_drift_config()


def test_chips_differ_and_each_is_programmed_once():
    config = make_inference_config(
        noise_model=om.StateIndependentNoiseModel(read_noise_scale=0, drift_scale=0)
    )
    digital_model = nn.Linear(1, 1, bias=False)
    gains = []
    nn.init.ones_(digital_model.weight)

    def record_gain(model):
        gains.append(measure_gain(model).item())
        return {"gain": gains[-1], "one": 1}

    table = om.sweep(digital_model, record_gain, [1, 1e6], configs=config, chips=5, progress=False)
    gains_by_chip = torch.tensor(gains).view(5, 2)
    assert_near(gains_by_chip[:, 0], gains_by_chip[:, 1])
    assert_near(table["std"], [gains_by_chip[:, 0].std(), 0] * 2, 1e-7)
    assert table[0]["std"] > 0.001


def test_names_are_escaped_in_csv_and_plot(tmp_path):
    configs = {"=1+1": make_drift_config(), "_a $\\frac$, b": make_drift_config(0.2)}
    table = om.sweep(
        nn.Linear(1, 1), measure_gain, [0, 3600], configs=configs, chips=1, progress=False
    )
    table.to_csv(tmp_path / "sweep.csv")
    rows = list(csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines()))
    assert [row["config"] for row in rows[::2]] == ["'=1+1", "_a $\\frac$, b"]
    assert [float(row["mean"]) for row in rows] == table["mean"]
    figure = table.plot(tmp_path / "sweep.png")
    assert len(figure.axes[0].get_legend().get_texts()) == 2
    assert (tmp_path / "sweep.png").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"times": [1, -1]}, "time"),
        ({"chips": 0}, "chip"),
        ({"vary": {"forward.out_nois": [1]}}, "out_noise"),
        ({"vary": {"foward.out_noise": [1]}}, "foward"),
        ({"vary": {"forward.out_noise": [0.1, -1]}}, "out_noise"),
        ({"vary": {"forward.out_noise": 0.1}}, "list"),
        (
            {"vary": {"noise_model": [om.PCMLikeNoiseModel(), om.ReRamWan2022NoiseModel()]}},
            "measured",
        ),
    ],
)
def test_invalid_setting_raises_before_any_evaluation(options, message):
    with pytest.raises(om.OhmtorchError, match=message):
        om.sweep(
            make_linear_with_weights([[1.0]], make_drift_config()),
            lambda model: pytest.fail("it ran"),
            **options,
        )


def test_sensitivity_ranks_layers_by_their_isolated_effect(tmp_path):
    model = om.AnalogSequential(
        *(
            make_linear_with_weights([[1.0]], make_drift_config(exponent))
            for exponent in (0.5, 1, 0)
        )
    )
    model.eval().drift_analog_weights(1e6)
    table = om.sensitivity(model, measure_gain, 60, progress=False)
    assert table["layer"] == ["1", "0", "2"]
    assert_near(table["change"], [-0.75, -0.5, 0])
    assert len(table.plot(tmp_path / "layers.png").axes[0].patches) == 3


def test_sensitivity_simulates_the_layers_of_a_group_together():
    def make_layer(exponent):
        return make_linear_with_weights([[1.0]], make_drift_config(exponent))

    block = nn.Sequential(make_layer(0.5), make_layer(1))
    model = nn.Sequential(block, nn.Identity(), make_layer(0.5))
    table = om.sensitivity(model, measure_gain, 60, groups=["2", "0.*"], progress=False)
    assert table["layer"] == ["0.*", "2"]
    assert_near(table["change"], [0.5 * 0.25 - 1, -0.5])
    with pytest.raises(om.ModuleError, match="groups names 1, which contains no analog layer"):
        om.sensitivity(model, measure_gain, groups=["1"])


def test_chip_table_has_the_value_of_each_chip():
    values = iter(range(4))
    model = make_linear_with_weights([[1.0]], make_drift_config())
    table = om.sweep(model, lambda model: next(values), [1, 60], chips=2, progress=False)
    assert table.chip_table["time"] == [1, 1, 60, 60]
    assert table.chip_table["chip"] == [0, 1, 0, 1]
    assert table.chip_table["value"] == [0, 2, 1, 3]
