"""aihwkit's import paths, in this process and under `ohmtorch run`."""

import importlib
import subprocess
import sys

import pytest
import torch

import ohmtorch

ECHO_SCRIPT = """
import sys
from aihwkit.nn import AnalogLinear
from aihwkit.simulator.rpu_base import cuda
print(__name__, AnalogLinear.__module__, cuda.is_compiled(), *sys.argv[1:])
sys.exit(3)
"""
SPAWNING_SCRIPT = """
import multiprocessing
from aihwkit.nn import AnalogLinear
if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=int).start()
else:
    print(AnalogLinear.__module__)
"""


@pytest.fixture(autouse=True)
def _install_import_paths():
    ohmtorch.compat.install()


def run_with_ohmtorch(arguments, working_directory):
    command = [sys.executable, "-m", "ohmtorch", "run", *arguments]
    return subprocess.run(command, cwd=working_directory, capture_output=True, text=True)


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]])
def test_run_shadows_installed_aihwkit_and_forwards_arguments_and_exit_code(tmp_path, target):
    (tmp_path / "script.py").write_text(ECHO_SCRIPT)
    (tmp_path / "aihwkit.py").write_text("raise ImportError('the installed aihwkit was imported')")
    process = run_with_ohmtorch([*target, "-m", "x", "--help"], tmp_path)
    expected_output = f"__main__ ohmtorch.nn.linear {torch.cuda.is_available()} -m x --help\n"
    assert process.stdout == expected_output, process.stderr
    assert process.returncode == 3


def test_spawned_process_imports_ohmtorch(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNING_SCRIPT)
    process = run_with_ohmtorch(["script.py"], tmp_path)
    assert process.stdout == "ohmtorch.nn.linear\n", process.stderr


@pytest.mark.parametrize(
    "path, name",
    [
        ("exceptions", "ArgumentError"),
        ("nn", "AnalogLinear"),
        ("optim", "AnalogSGD"),
        ("simulator.configs.devices", "TransferCompound"),
        ("simulator.configs.utils", "PulseType"),
        ("simulator.parameters.io", "IOParameters"),
        ("simulator.presets", "ReRamSBPresetDevice"),
        ("simulator.tiles", "AnalogTile"),
    ],
)
def test_path_exports_native_object(path, name):
    module = importlib.import_module(f"aihwkit.{path}")
    assert getattr(module, name) is getattr(ohmtorch, name)


def test_configs_are_native_instances_without_default_scaling():
    from aihwkit.simulator import configs, presets

    class DerivedConfig(configs.InferenceRPUConfig):
        pass

    config_with_mapping = configs.InferenceRPUConfig()
    config_with_mapping.mapping = configs.MappingParameter(max_input_size=4)
    digital_layer = torch.nn.Linear(8, 3)
    for config in (configs.TorchInferenceRPUConfig(), DerivedConfig(), config_with_mapping):
        assert isinstance(config, configs.InferenceRPUConfig)
        restored_config = ohmtorch.RPUConfig.from_json(config.to_json())
        analog_layer = ohmtorch.convert_to_analog(digital_layer, restored_config)
        stored_weights, _ = analog_layer.get_weights(apply_weight_scaling=False)
        assert torch.equal(stored_weights, digital_layer.weight)
    assert type(presets.ReRamSBPreset()) is ohmtorch.ReRamSBPreset
    assert not isinstance(config_with_mapping, DerivedConfig | configs.SingleRPUConfig)

    digital_layer.weight.data.fill_(5.0)
    pulsed_config = configs.build_config("sgd", configs.SoftBoundsDevice())
    with pytest.warns(ohmtorch.OhmtorchWarning, match="clipped"):
        ohmtorch.convert_to_analog(digital_layer, pulsed_config)


def test_every_module_exports_names():
    from ohmtorch.compat.names import MODULES

    for path in MODULES:
        assert importlib.import_module(path).__all__, path


@pytest.mark.parametrize(
    "statement, message",
    [
        ("import aihwkit.nothing", "does not provide aihwkit.nothing"),
        ("from aihwkit.cloud.client.entities import CloudJobStatus", "LocalRunner"),
        ("from aihwkit.experiments.runners import InferenceCloudRunner", "LocalRunner"),
        ("from aihwkit.nn.low_precision_conversion import convert_to_quantized", "torchao"),
        ("from aihwkit.simulator.configs import QuantizedTorchInferenceRPUConfig", "torchao"),
        ("from aihwkit.inference.calibration import calibrate_quantization_ranges", "torchao"),
    ],
)
def test_unsupported_import_raises_with_explanation(statement, message):
    with pytest.raises(ImportError, match=message):
        exec(statement)
