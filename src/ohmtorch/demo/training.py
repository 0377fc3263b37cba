"""The network and the three training runs of the demo."""

import time
from dataclasses import dataclass, field

import torch
from torch import nn
from tqdm import tqdm

from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.demo.fashion_mnist import Images
from ohmtorch.nn.conversion import convert_to_analog
from ohmtorch.presets.build import build_config
from ohmtorch.presets.devices import ReRamArrayOMPresetDevice

BATCH_SIZE = 32
_EVALUATION_BATCH_SIZE = 500
#: The number of evenly spaced evaluations during one run.
_EVALUATION_COUNT = 24


@dataclass
class TrainingRun:
    """The settings of one run, and the results that `train_model` fills in.

    Attributes:
        name: The label in the table and in the plot.
        config: The analog hardware, or None for digital training.
        learning_rate: The initial learning rate of the cosine schedule.
        accuracy_by_epoch: Test accuracy from 0 to 1, keyed by the fractional epoch.
        seconds: The duration of the run, evaluations included.
    """

    name: str
    config: RPUConfig | None
    learning_rate: float
    accuracy_by_epoch: dict[float, float] = field(default_factory=dict)
    seconds: float = 0.0


def build_runs() -> list[TrainingRun]:
    """Return the digital run and two analog runs on a measured ReRAM array of about 20 states."""
    sgd_config = build_config("sgd", ReRamArrayOMPresetDevice)
    sgd_config.mapping.weight_scaling_omega = 0.3
    ttv2_config = build_config("ttv2", ReRamArrayOMPresetDevice)
    ttv2_config.mapping.weight_scaling_omega = 0.3
    # `RPUConfig.device` is typed as the base class, which lacks the fields of TTv2.
    transfer_fields = {"auto_scale": True, "fast_lr": 0.1, "auto_granularity": 700}
    for name, value in transfer_fields.items():
        setattr(ttv2_config.device, name, value)
    return [
        TrainingRun("digital SGD", config=None, learning_rate=0.1),
        TrainingRun("pulsed SGD", config=sgd_config, learning_rate=0.01),
        TrainingRun("TTv2", config=ttv2_config, learning_rate=0.1),
    ]


def build_model(config: RPUConfig | None) -> nn.Module:
    """Return the demo's convolutional network, converted to analog unless `config` is None."""
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2),
        nn.Tanh(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(800, 10),
    )
    return model if config is None else convert_to_analog(model, config)


def train_model(
    run: TrainingRun, train_set: Images, test_set: Images, epochs: int, progress_bar: tqdm
) -> None:
    """Train a new model on the device of `train_set`, and store the results in `run`."""
    start_time = time.perf_counter()
    model = build_model(run.config).to(train_set.pixels.device)
    batches = [
        indices
        for _ in range(epochs)
        for indices in torch.randperm(len(train_set.labels)).split(BATCH_SIZE)
    ]
    step_count = len(batches)
    optimizer = torch.optim.SGD(model.parameters(), lr=run.learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    run.accuracy_by_epoch[0] = _measure_accuracy(model, test_set)
    for step, indices in enumerate(batches, start=1):
        optimizer.zero_grad()
        logits = model(train_set.pixels[indices])
        nn.functional.cross_entropy(logits, train_set.labels[indices]).backward()
        optimizer.step()
        scheduler.step()
        progress_bar.update()
        # True whenever `step * _EVALUATION_COUNT // step_count` increases, so also at the end.
        if step * _EVALUATION_COUNT % step_count < _EVALUATION_COUNT:
            accuracy = _measure_accuracy(model, test_set)
            run.accuracy_by_epoch[epochs * step / step_count] = accuracy
            progress_bar.set_postfix_str(f"{accuracy:.1%}", refresh=False)
    run.seconds = time.perf_counter() - start_time


@torch.no_grad()
def _measure_accuracy(model: nn.Module, test_set: Images) -> float:
    batches = test_set.pixels.split(_EVALUATION_BATCH_SIZE)
    predictions = torch.cat([model(pixels).argmax(1) for pixels in batches])
    return (predictions == test_set.labels).float().mean().item()
