"""`fit_device` on simulated measurements, and `read_traces` on common file layouts."""

import numpy as np
import openpyxl
import pytest
from analysis.simulated import format_csv, simulate_traces
from support import (
    apply_pulses,
    assert_moments,
    assert_near,
    get_weight_matrix,
    make_noiseless_device,
    make_single_slot_config,
    make_tile_with_weights,
)

import ohmtorch as om
from ohmtorch.cli import main

COMMON_FIELDS = {
    "w_min": -0.9,
    "w_max": 1.1,
    "w_min_dtod": 0.1,
    "w_max_dtod": 0.15,
    "dw_min_dtod": 0.2,
}
DEVICES = {
    "constant": om.ConstantStepDevice(dw_min=0.05, up_down=0.2, **COMMON_FIELDS),
    "soft-bounds": om.SoftBoundsDevice(dw_min=0.05, up_down=0.2, **COMMON_FIELDS),
    "power": om.PowStepDevice(dw_min=0.1, pow_gamma=1.5, **COMMON_FIELDS),
}


@pytest.mark.parametrize("law", DEVICES)
def test_true_law_ranks_first_and_recovers_parameters_within_ten_percent(law):
    traces, cells = simulate_traces(
        DEVICES[law], device_count=8, pulse_count=100, read_noise=0.01, cycle_count=5
    )
    best_fit = om.fit_device(traces, DEVICES, span=(-1, 1)).laws[0]
    up_steps = cells["dwmin_up"]
    down_steps = cells["dwmin_down"]
    step = max(up_steps.mean(), down_steps.mean())
    expected = {
        "dw_min": step,
        "dw_min_std": 0.3,
        "dw_min_dtod": np.std(up_steps + down_steps, ddof=1) / 2 / step,
    }
    for name, values in ("w_max", cells["max_bound"]), ("w_min", cells["min_bound"]):
        expected |= {name: values.mean(), f"{name}_dtod": values.std(ddof=1) / abs(values.mean())}
    if law == "power":
        expected["pow_gamma"] = cells["gamma_up"].mean()
    actual = {name: getattr(best_fit.device, name) for name in expected}
    assert actual == pytest.approx(expected, rel=0.1)
    assert (best_fit.law, best_fit.read_noise) == (law, pytest.approx(0.01, rel=0.1))


def test_table_ranks_first_when_no_formula_fits():
    nodes = {"piecewise_up": [2, 0.4, 1.5, 0.3, 1], "piecewise_down": [0.4, 2, 0.5, 0.5, 3]}
    device = make_noiseless_device(om.PiecewiseStepDevice, dw_min=0.03, **nodes)
    traces, _ = simulate_traces(device, device_count=1, pulse_count=100, read_noise=0.002)
    fit = om.fit_device(traces)
    errors = fit.ranking()["rms error"]
    assert fit.laws[0].law == "table"
    assert errors[0] < 0.04 < min(errors[1:])


def test_a_table_device_draws_a_column_and_interpolates_the_rows(backend, scale_sample_count):
    device = make_noiseless_device(om.TableStepDevice, dw_min=0.1, dw_min_std=1.0)
    device.table_up = [[0, 0, 4], [0, 0, 2]]
    device.table_down = [[1], [3], [1]]
    tile = make_tile_with_weights(
        np.zeros((scale_sample_count(4000), 1)), make_single_slot_config(device)
    )
    apply_pulses(tile, 1)
    assert_near(get_weight_matrix(tile).round(decimals=4).unique(), [0, 0.3])
    assert_moments(get_weight_matrix(tile), 0.1, 0.1 * 2**0.5)
    tile.set_weights(np.full((scale_sample_count(4000), 1), 0.5))
    apply_pulses(tile, -1)
    assert_near(get_weight_matrix(tile), 0.3)


def test_fit_command_writes_a_usable_config_and_a_plot(tmp_path, monkeypatch, capsys):
    traces, _ = simulate_traces(
        DEVICES["soft-bounds"], device_count=2, pulse_count=60, read_noise=0.01
    )
    noise = np.random.default_rng(0).normal(0, 0.01, 360)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab.csv").write_text(
        format_csv([*traces, traces[0]._replace(name="dead", values=noise)])
    )
    main(["fit", "lab.csv", "--law=constant", "--law=soft-bounds", "--span", "20", "80"])
    output = capsys.readouterr().out
    assert "do not follow their pulses: dead" in output
    config = eval(output.splitlines()[-1].removeprefix("config = "), {"ohmtorch": om})
    assert type(config.device) is om.SoftBoundsDevice
    assert 0.03 < config.device.dw_min < 0.07
    assert om.AnalogLinear(3, 2, rpu_config=config)
    assert (tmp_path / "lab-fit.png").exists()
    with pytest.raises(SystemExit, match="three different paths"):
        main(["fit", "lab.csv", "--config=lab.csv"])


PULSES = [1, 1, -1, -1]
VALUES = [2.5, 4.0, 2.0, 1.25]
CSV_TEXTS = {
    "clean": "pulse,conductance\n1,2.5\n1,4\n-1,2\n-1,1.25\n",
    "european": "\ufeffRun 7;\r\n\r\nPulse;G (µS)\r\n+1;2,5\r\n1;4\r\n;\r\n-1;2\r\n−1;1,25\r\n",
    "tabs and words": "time [s]\tDirection\tG\n0\tUP\t2.5\n1\tup\t4\n2\tReset\t2\n3\tdown\t1.25\n",
    "no header": "1 2.5\n1  4\n-1 2\n-1 1.25",
    "resistance": "pulse no.,Voltage (V),R (kΩ)\n1,-1.2,0.4\n2,-1.2,0.25\n3,0.9,0.5\n4,0.9,0.8\n",
    "two runs": "potentiation,depression\n2.5,2\n4,1.25\n",
    "remarks": "pulse,dev 1,remarks\n1,2.5,checked\n1,4,\n-1,2,\n-1,1.25,\n",
    "numbered": "pulse,polarity,note,conductance\n1,+,a,2.5\n2,+,,4\n3,-,,2\n4,-,,1.25\n",
}


@pytest.mark.parametrize("name", CSV_TEXTS)
def test_common_csv_variants_give_the_same_trace(tmp_path, name):
    path = tmp_path / "lab.csv"
    path.write_text(CSV_TEXTS[name], encoding="utf-8")
    ((_, pulses, values),) = om.read_traces(path)
    assert (pulses.tolist(), values.tolist()) == (PULSES, VALUES)


def test_a_workbook_has_devices_in_columns_and_in_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    for sheet in workbook.active, workbook.create_sheet("later"):
        sheet.append(["Wafer 3"])
        for row in [
            ("pulses", "dev 1", "dev 2"),
            *zip(PULSES, VALUES, [1, 2, None, 0], strict=True),
        ]:
            sheet.append(row)
    workbook.save(tmp_path / "lab.xlsx")
    traces = om.read_traces(tmp_path / "lab.xlsx")
    assert [trace.name for trace in traces][1:3] == ["Sheet: dev 2", "later: dev 1"]
    assert traces[2].values.tolist() == VALUES
    assert np.isnan(traces[3].values[2])


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "no rows"),
        ("pulse,g\n1,2\n2,3\n3,4\n", "no column of pulse directions"),
        ("pulse,g\n1,2\n1,3 uS\n", "line 3: '3 uS' under 'g' is not a number"),
        ("pulse,g\n1,2\n1,3,5\n", "line 3 has more cells"),
        ("pulse;g\n1;950\n1;1,050\n", "line 3: the comma"),
        ("0.5,2\n0.7,3\n", "no count of pulses"),
        ("voltage,g\n1,2\n1.5,3\n-1,2\n", "amplitude"),
        ("pulse,g\n1,2\n1,3\n", "has 2 reads"),
        ("pulse,g\n" + "1,2\n" * 20, "both up and down"),
        (
            "pulse,g\n"
            + "".join(f"{-1 if index > 9 else 1},{abs(index - 9)}\n" for index in range(20)),
            "resistances",
        ),
        ("pulse,g\n" + "9999999,2\n-1,1\n" * 20, "limits"),
    ],
)
def test_invalid_file_raises_with_the_reason(tmp_path, text, message):
    path = tmp_path / "lab.csv"
    path.write_text(text)
    with pytest.raises(om.MeasurementError, match=message):
        om.fit_device(path)
