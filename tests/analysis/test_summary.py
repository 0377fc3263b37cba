"""`analog_summary` and `plot_device`."""

import numpy as np
import torch
from kinds import assert_exactly_equal, copy_state_dict, make_converted_model, make_small_model
from support import assert_near, make_noiseless_device
from torch import nn

import ohmtorch as om


def test_summary_counts_tiles_cells_and_reuse(reference_backend):
    config = om.InferenceRPUConfig(mapping=om.MappingParameter(max_input_size=4, max_output_size=4))
    info = om.analog_summary(make_small_model(), (5, 2, 4), config)
    assert (info.total_nb_analog, info.total_tile_number) == (2, 4)
    assert info["reuse"] == [10, "-", "-", 5]
    assert info["cells"] == [18, "-", "-", 12]
    assert info["use (%)"][::3] == [56.25, 37.5]
    assert info["output"][0] == "5×3×2"
    assert om.analog_summary(nn.LSTM(2, 3), (7, 5, 2), config)["reuse"] == [35, 35]


def test_summary_takes_keyword_inputs(reference_backend):
    layer = om.AnalogLinear(4, 2)
    assert om.analog_summary(nn.Sequential(layer), {"input": torch.ones(7, 4)})["reuse"] == [7]


def test_summary_displays_as_html_with_escaped_names():
    page = om.analog_summary(nn.ModuleDict({"<b>": om.AnalogLinear(4, 2)}))._repr_html_()
    assert "<tr><th>layer</th>" in page
    assert "<tr><td>&lt;b&gt;</td>" in page
    assert "tiles: 1" in page


def test_summary_does_not_modify_the_model(reference_backend):
    model = make_converted_model("hardware-aware").append(nn.BatchNorm1d(2))
    initial_state = copy_state_dict(model)
    om.analog_summary(model, torch.randn(5, 2, 4))
    assert_exactly_equal(copy_state_dict(model), initial_state)
    assert model.training


def test_device_plot_shows_response_steps_and_symmetry_point(reference_backend, tmp_path):
    device = make_noiseless_device(om.SoftBoundsDevice, dw_min=0.05, up_down=0.5)
    response_axes, step_axes, symmetry_axes = om.plot_device(
        device, tmp_path / "plot.png", cells=2
    ).axes
    assert_near(response_axes.lines[0].get_ydata()[:80], 1 - 2 * 0.95 ** np.arange(1, 81))
    weights, up_steps = (values[3:-3] for values in step_axes.lines[0].get_data())
    assert_near(up_steps, 0.05 * (1 - weights), 2e-3)
    assert_near([line.get_ydata()[-2:].mean() for line in symmetry_axes.lines], 1 / 3, 0.01)
    assert (tmp_path / "plot.png").stat().st_size > 10_000
