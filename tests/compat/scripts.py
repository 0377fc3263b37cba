"""Scripts written against aihwkit's interface. Each runs on both packages and returns numbers."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from aihwkit.experiments import BasicTraining
from aihwkit.experiments.runners import LocalRunner
from aihwkit.linalg import AnalogMatrix
from aihwkit.nn import AnalogConv2dMapped, AnalogLinear, AnalogSequential
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import configs
from aihwkit.simulator.tiles import AnalogTile, FloatingPointTile
from aihwkit.simulator.tiles.torch_tile import TorchSimulatorTile
from aihwkit.utils import visualization
from aihwkit.utils.analog_info import analog_summary
from aihwkit.utils.export import fusion_export
from aihwkit.utils.fitting import fit_measurements
from torch import nn


def make_sine_tensor(*shape, phase=0.0):
    """Return varied values that do not depend on a random generator."""
    angles = 1.7 * torch.arange(float(np.prod(shape))) + phase
    return 0.5 * angles.sin().view(shape)


def make_digital_model():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = make_sine_tensor(*parameter.shape, phase=index)
    return model


def train_model(model):
    """Return the loss of each step."""
    optimizer = AnalogSGD(model.parameters(), lr=0.1)
    optimizer.regroup_param_groups(model)
    losses = []
    for step in range(5):
        optimizer.zero_grad()
        outputs = model(make_sine_tensor(4, 2, 3, 3, phase=step))
        loss = (outputs - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run_mapped_conversion():
    config = configs.FloatingPointRPUConfig(mapping=configs.MappingParameter(max_input_size=5))
    model = convert_to_analog(make_digital_model(), config, None, {nn.Conv2d: AnalogConv2dMapped})
    info = analog_summary(model, (4, 2, 3, 3))
    tile_sizes = [size for tile in model.analog_tiles() for size in (tile.out_size, tile.in_size)]
    totals = [info.total_tile_number, info.total_nb_analog, info.layer_summary[0].reuse_factor]
    return [*tile_sizes, *totals, *train_model(model)]


class LeakyTile(TorchSimulatorTile):
    """Scales the contribution of negative inputs by the config's `leak`."""

    def __init__(self, x_size, d_size, rpu_config, bias=False):
        super().__init__(x_size, d_size, rpu_config, bias)
        self.leak = rpu_config.leak

    def forward(self, x_input, *args, **kwargs):
        positive_part = super().forward(x_input.clamp(min=0), *args, **kwargs)
        negative_part = super().forward(-x_input.clamp(max=0), *args, **kwargs)
        return positive_part - self.leak * negative_part


@dataclass
class LeakyConfig(configs.TorchInferenceRPUConfig):
    simulator_tile_class: ClassVar[type] = LeakyTile
    leak: float = 1.0


def run_custom_simulator_tile():
    config = LeakyConfig(leak=0.5, mapping=configs.MappingParameter(max_input_size=5))
    config.forward.is_perfect = True
    model = convert_to_analog(make_digital_model(), config)
    losses = train_model(model)
    model.remap_analog_weights(0.7)
    outputs = model.eval()(make_sine_tensor(1, 2, 3, 3))
    return losses + outputs.flatten().tolist()


def run_low_level_tile():
    x = make_sine_tensor(4, 3, phase=1)
    d = make_sine_tensor(4, 2, phase=2)
    tile = FloatingPointTile(2, 3, configs.FloatingPointRPUConfig(), bias=False)
    tile.set_weights(make_sine_tensor(2, 3))
    tile.tile.set_learning_rate(0.5)
    tile.update(x, d)
    results = [tile.tile.get_weights(), tile.forward(x), tile.backward(d), tile.tile.forward(x)]

    config = configs.SingleRPUConfig(mapping=configs.MappingParameter(weight_scaling_omega=0.25))
    config.forward.out_scale = 2.0
    config.device.w_max_dtod = 0.0
    config.device.w_min_dtod = 0.0
    scaled_tile = AnalogTile(2, 3, config)
    scaled_tile.set_weights(make_sine_tensor(2, 3))
    results += [scaled_tile.get_scales().clone(), scaled_tile.tile.get_weights()]
    scaled_tile.set_mapping_scales(torch.tensor([3.0]))
    results += [scaled_tile.get_weights()[0], torch.tensor(scaled_tile.get_forward_out_bound())]
    return torch.cat([result.flatten() for result in results]).tolist()


def run_analog_matrix():
    operator = AnalogMatrix(make_sine_tensor(3, 5), configs.FloatingPointRPUConfig())
    operator.ger(make_sine_tensor(2, 5, phase=1), make_sine_tensor(2, 3, phase=2), 0.3)
    forward_product = operator @ make_sine_tensor(2, 5)
    backward_product = make_sine_tensor(2, 3) @ operator
    return torch.cat([forward_product, backward_product], 1).flatten().tolist()


class SineDataset(torch.utils.data.Dataset):
    def __init__(self, root, transform, train):
        self.images = make_sine_tensor(8, 2, 3, 3, phase=train)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], index % 2


def run_training_experiment():
    model = convert_to_analog(make_digital_model(), configs.FloatingPointRPUConfig())
    experiment = BasicTraining(SineDataset, model, 8, nn.CrossEntropyLoss, 3, 0.5)
    metric_names = ("epoch", "accuracy", "train_loss", "valid_loss")
    return [metrics[name] for metrics in LocalRunner().run(experiment) for name in metric_names]


def run_fusion_export():
    config = configs.InferenceRPUConfig(mapping=configs.MappingParameter(max_input_size=2))
    model = AnalogSequential(nn.Flatten(), AnalogLinear(3, 2, rpu_config=config))
    model[1].set_weights(make_sine_tensor(2, 3, phase=1))
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory, "conductances.csv")
        fusion_export(model, file_name=str(path))
        cells = [cell for line in path.read_text().split() for cell in line.split(",")]
    return [float(cell) for cell in cells if cell != "AnalogLinear"]


def run_pulse_response_fit():
    device = configs.SoftBoundsDevice(dw_min=0.08, up_down=0.3, w_min=-1.0, w_max=0.7)
    for name in ("dw_min_dtod", "w_min_dtod", "w_max_dtod", "up_down_dtod"):
        setattr(device, name, 0.0)
    config = configs.SingleRPUConfig(device=device)
    directions = np.repeat([1.0, -1.0], 30)
    tile = visualization.get_tile_for_plotting(config, 1, noise_free=True, w_init=0.0)
    weights_after_pulses = visualization.compute_pulse_response(tile, directions)[:, 0, 0]
    trace = np.append(0, weights_after_pulses[:-1])
    parameters = {"dw_min": (0.03, 0.005, 0.3), "w_max": (1.0, 0.2, 2.0), "up_down": 0.3}
    result, fitted_device, response = fit_measurements(parameters, directions, trace, device)
    assert result.params.valuesdict()["dw_min"] == fitted_device.dw_min
    return [*trace[::10], *response[::10, 0].tolist(), fitted_device.dw_min, fitted_device.w_max]


#: By their keys in recorded/scripts.json.
SCRIPTS = {
    "mapped_conversion": run_mapped_conversion,
    "own_simulator_tile": run_custom_simulator_tile,
    "low_level_tile": run_low_level_tile,
    "matrix": run_analog_matrix,
    "experiment": run_training_experiment,
    "fusion": run_fusion_export,
    "pulses_and_fit": run_pulse_response_fit,
}
