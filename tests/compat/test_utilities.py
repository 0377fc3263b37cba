"""aihwkit's utilities: linear operators, optimization, export, experiments and plots."""

import copy
import importlib

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from support import assert_near, make_inference_config

import ohmtorch as om

om.compat.install()
aihwkit = importlib.import_module("aihwkit")
scripts = importlib.import_module("compat.scripts")
pytestmark = pytest.mark.usefixtures("reference_backend")


def test_scipy_solvers_accept_analog_matrix():
    matrix = np.eye(6) + 0.1 * np.random.default_rng(0).normal(size=(6, 6))
    expected = np.arange(6.0)
    operator = aihwkit.linalg.AnalogMatrix(matrix, om.FloatingPointRPUConfig())
    assert_near(scipy.sparse.linalg.gmres(operator, matrix @ expected)[0], expected, 1e-3)
    assert_near(scipy.sparse.linalg.lsqr(operator, matrix @ expected)[0], expected, 1e-3)
    assert_near(operator.matmat(np.eye(6)), matrix)


def test_optimized_converter_has_lower_loss_than_baseline_on_a_layer():
    wpo = aihwkit.inference.converter.wpo
    config = make_inference_config()
    config.mapping.max_input_size = 128
    weights = 0.2 * torch.randn(128, 20)
    times = [1.0, 86400.0]
    baseline_converter = om.DualPairConductanceConverter([3.0, 1.0])
    optimizer = wpo.WeightProgrammingOptimizer(
        weights, [None, None], config, times, baseline_converter, popsize=3
    )
    optimized_converter, has_reached_margin = optimizer.run_optimizer()

    def measure_layer_loss(converter):
        config.noise_model.g_converter = converter
        layer = om.AnalogLinear(128, 20, rpu_config=config)
        max_abs_weight = weights.abs().max()
        return wpo.loss_weights(layer, 5 * times, weights, max_abs_weight, 0, 0, get_baseline=True)

    baseline_loss = measure_layer_loss(baseline_converter)
    optimized_loss = measure_layer_loss(optimized_converter)
    assert has_reached_margin
    assert optimized_loss < 0.93 * baseline_loss
    conductances, parameters = optimized_converter.convert_to_conductances(weights)
    assert_near(optimized_converter.convert_back_to_weights(conductances, parameters), weights)


def test_fusion_import_restores_exported_conductances(tmp_path):
    export = aihwkit.utils.export
    config = make_inference_config()
    config.mapping.max_input_size = 3
    model = om.AnalogSequential(om.AnalogLinear(6, 2, rpu_config=config))
    layer = model[0]
    path = tmp_path / "conductances.csv"
    conductances, parameters, state_dict = export.fusion_export(model, file_name=path)
    target_weight = layer.weight.detach().clone()
    imported_model = export.fusion_import(path, model, parameters, state_dict)
    assert_near(imported_model[0].get_weights()[0], target_weight)

    conductances["0"][0] = 0.0
    export.fusion_import(conductances, model, parameters)
    assert layer.get_weights()[0][0, 0] == 0
    assert torch.equal(layer.weight, target_weight)

    path.write_text(path.read_text().replace("AnalogLinear", "AnalogConv2d"))
    with pytest.raises(aihwkit.exceptions.FusionExportError, match="header"):
        export.fusion_import(path, model, parameters)


def test_inference_experiment_reports_metrics_for_each_time():
    model = om.convert_to_analog(scripts.make_digital_model(), om.InferenceRPUConfig())
    experiment = aihwkit.experiments.BasicInferencing(
        scripts.SineDataset, model, inference_time=100
    )
    report = aihwkit.experiments.runners.InferenceLocalRunner().run(experiment)["inference_runs"]
    rows = report["inference_results"]
    assert report["inference_repeat"] == 2
    assert len(rows) == 10
    assert rows[-1]["t_inference"] == 100
    assert rows[0]["avg_accuracy"] + rows[0]["avg_error"] == 100
    assert rows[0]["avg_loss"] != rows[-1]["avg_loss"]


def test_neutral_simulator_tile_matches_fused_forward_pass():
    config = scripts.LeakyConfig(mapping=om.StandardHWATrainingPreset().mapping)
    config.forward.is_perfect = True
    config.mapping.max_input_size = 5
    config.pre_post.input_range = om.InputRangeParameter(True, init_value=0.3)
    model = om.convert_to_analog(scripts.make_digital_model(), config).eval()
    model.drift_analog_weights(1e6)
    native_fields = {name: value for name, value in vars(config).items() if name != "leak"}
    fused_model = om.convert_to_analog(model, om.TorchInferenceRPUConfig(**native_fields))
    fused_model.load_state_dict(model.state_dict())
    x = scripts.make_sine_tensor(3, 2, 3, 3)
    assert_near(copy.deepcopy(model)(x), fused_model(x))


@pytest.mark.parametrize(
    "function_name, arguments, line_count",
    [
        ("plot_device", (om.PCMPresetUnitCell(),), 5),
        ("plot_device_compact", (om.SoftBoundsDevice(dw_min=0.1), 0.01), 3),
        ("plot_device_symmetry", (om.SoftBoundsDevice(dw_min=0.1), 0.0, 50), 3),
        ("plot_weight_drift", (), 9),
        ("plot_programming_error", (om.InferenceRPUConfig(),), 1),
    ],
)
def test_plot_draws_finite_non_constant_lines(function_name, arguments, line_count):
    getattr(aihwkit.utils.visualization, function_name)(*arguments)
    lines = [line.get_ydata() for line in plt.gcf().axes[0].lines]
    plt.close("all")
    assert len(lines) == line_count
    for y_values in lines:
        assert np.isfinite(y_values).all()
        assert np.ptp(y_values) > 0


def test_analog_parameter_names_contain_analog_and_equal_digital_names():
    digital_model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LayerNorm(2))
    converted_model = aihwkit.nn.conversion.convert_to_analog(
        digital_model, om.InferenceRPUConfig()
    )
    model = copy.deepcopy(converted_model)
    parameters = dict(model.named_parameters())
    assert [name for name in parameters if "analog" in name and "weight" in name] == ["0.weight"]
    assert list(parameters) == list(digital_model.state_dict())
    assert parameters["0.weight"] is model[0].weight
