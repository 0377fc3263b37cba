"""aihwkit's local experiments: training and inference runs that report through hooks."""

import enum
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from ohmtorch.compat.checkpoints import load_aihwkit
from ohmtorch.errors import ArgumentError
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.optim.optimizers import AnalogSGD

__all__ = ["BasicInferencing", "BasicTraining", "Experiment", "Signals"]

#: Batches of (images, labels).
type Batches = Iterable[Sequence[Tensor]]
type LossFunction = Callable[[Tensor, Tensor], Tensor]
type Device = torch.device | str | None
#: Figures by name, as a hook returns them.
type Metrics = dict[str, object]
type Hook = Callable[..., Metrics | None]
#: Maps a data set's class name to the mean and the standard deviation of each channel.
type ChannelStatistics = dict[str, tuple[list[float], list[float]]]


class Signals(enum.Enum):
    """The events for which `Experiment.add_hook` registers a hook."""

    EXPERIMENT_START = 1
    EXPERIMENT_END = 2
    EPOCH_START = 10
    EPOCH_END = 11
    TRAIN_EPOCH_START = 20
    TRAIN_EPOCH_END = 21
    TRAIN_EPOCH_BATCH_START = 22
    TRAIN_EPOCH_BATCH_END = 23
    VALIDATION_EPOCH_START = 30
    VALIDATION_EPOCH_END = 31
    VALIDATION_EPOCH_BATCH_START = 32
    VALIDATION_EPOCH_BATCH_END = 33
    INFERENCE_START = 40
    INFERENCE_END = 41
    INFERENCE_REPEAT_START = 50
    INFERENCE_REPEAT_END = 51


class _BatchResult(NamedTuple):
    sample_count: int
    correct_count: Tensor
    mean_loss: Tensor


def _evaluate_batch(
    model: nn.Module, batch: Sequence[Tensor], loss_function: LossFunction, device: Device
) -> _BatchResult:
    images, labels = (tensor.to(device) for tensor in batch)
    outputs = model(images)
    return _BatchResult(
        sample_count=len(labels),
        correct_count=(outputs.argmax(1) == labels).sum(),
        mean_loss=loss_function(outputs, labels),
    )


class Experiment:
    """The base class of experiments on a data set class with torchvision's interface."""

    channel_statistics: ChannelStatistics = {
        "SVHN": ([0.4377, 0.4438, 0.4728], [0.1980, 0.2010, 0.1970])
    }
    dataset: type

    def __init__(self) -> None:
        self.hooks: dict[Signals, Hook] = {}
        self.results: object = None

    def add_hook(self, key: Signals, hook: Hook) -> None:
        """Register `hook` for the signal `key`, replacing any earlier one."""
        self.hooks[key] = hook

    def clear_hooks(self) -> None:
        """Remove all hooks."""
        self.hooks = {}

    def get_dataset_arguments(self, dataset: type) -> tuple[dict[str, object], dict[str, object]]:
        """Return the keyword arguments that select the training split and the test split."""
        if dataset.__name__ == "SVHN":
            return {"split": "train"}, {"split": "test"}
        return {"train": True}, {"train": False}

    def get_dataset_transform(self, dataset: type) -> Callable[..., Tensor]:
        """Return a transform to tensors, which normalizes data sets in `channel_statistics`."""
        from torchvision import transforms  # an optional dependency

        steps = [transforms.ToTensor()]
        if statistics := self.channel_statistics.get(dataset.__name__):
            steps.append(transforms.Normalize(*statistics))
        return transforms.Compose(steps)

    def _call_hook(self, key: Signals, *args: object) -> Metrics:
        if key not in self.hooks:
            return {}
        return self.hooks[key](*args) or {}

    def _make_loader(
        self, dataset: type, root: str, batch_size: int, max_sample_count: int, is_training: bool
    ) -> Batches:
        """Return a loader for one split. A `max_sample_count` of 0 means all samples."""
        training_arguments, test_arguments = self.get_dataset_arguments(dataset)
        arguments = training_arguments if is_training else test_arguments
        samples = dataset(root, transform=self.get_dataset_transform(dataset), **arguments)
        if max_sample_count:
            samples = Subset(samples, range(min(max_sample_count, len(samples))))
        return DataLoader(samples, batch_size, shuffle=is_training)


class BasicTraining(Experiment):
    """Trains a classifier with `AnalogSGD`. A subclass may override any of the steps.

    Args:
        dataset: A data set class, such as `torchvision.datasets.FashionMNIST`.
        model: The classifier.
        batch_size: The number of samples per batch.
        loss_function: A loss class, which is instantiated without arguments.
        epochs: The number of epochs.
        learning_rate: The optimizer's learning rate.
    """

    channel_statistics = Experiment.channel_statistics | {"FashionMNIST": ([0.2860], [0.3205])}

    def __init__(
        self,
        dataset: type,
        model: nn.Module,
        batch_size: int = 64,
        loss_function: type = nn.NLLLoss,
        epochs: int = 30,
        learning_rate: float = 0.05,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.model = model
        self.batch_size = batch_size
        self.loss_function = loss_function
        self.epochs = epochs
        self.learning_rate = learning_rate

    def get_data_loaders(
        self,
        dataset: type,
        batch_size: int,
        max_elements_train: int = 0,
        dataset_root: str = "/tmp/datasets",
    ) -> tuple[Batches, Batches]:
        """Return the training and validation loaders. A `max_elements_train` of 0 means all."""
        training_loader = self._make_loader(
            dataset, dataset_root, batch_size, max_elements_train, is_training=True
        )
        validation_loader = self._make_loader(
            dataset, dataset_root, batch_size, max_sample_count=0, is_training=False
        )
        return training_loader, validation_loader

    def get_optimizer(self, learning_rate: float, model: nn.Module) -> torch.optim.Optimizer:
        """Return the optimizer for `model`."""
        return AnalogSGD(model.parameters(), lr=learning_rate)

    def training_step(
        self,
        training_loader: Batches,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: LossFunction,
        device: Device,
    ) -> None:
        """Train for one epoch."""
        model.train()
        for batch in training_loader:
            optimizer.zero_grad()
            result = _evaluate_batch(model, batch, loss_function, device)
            result.mean_loss.backward()
            optimizer.step()
            total_loss = result.sample_count * result.mean_loss.item()
            self._call_hook(Signals.TRAIN_EPOCH_BATCH_END, result.sample_count, total_loss)

    @torch.no_grad()
    def validation_step(
        self,
        validation_loader: Batches,
        model: nn.Module,
        loss_function: LossFunction,
        device: Device,
    ) -> None:
        """Evaluate the model on all validation batches."""
        for batch in validation_loader:
            result = _evaluate_batch(model.eval(), batch, loss_function, device)
            self._call_hook(
                Signals.VALIDATION_EPOCH_BATCH_END,
                result.sample_count,
                int(result.correct_count),
                result.sample_count * result.mean_loss.item(),
            )

    def train(
        self,
        training_loader: Batches,
        validation_loader: Batches,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_function: LossFunction,
        epochs: int,
        device: Device,
    ) -> list[Metrics]:
        """Train and validate, and return each epoch's index and `EPOCH_END` hook result."""
        results = []
        for epoch in range(epochs):
            self._call_hook(Signals.EPOCH_START, epoch)
            self._call_hook(Signals.TRAIN_EPOCH_START, epoch)
            self.training_step(training_loader, model, optimizer, loss_function, device)
            self._call_hook(Signals.TRAIN_EPOCH_END)
            self._call_hook(Signals.VALIDATION_EPOCH_START, epoch)
            self.validation_step(validation_loader, model, loss_function, device)
            self._call_hook(Signals.VALIDATION_EPOCH_END)
            results.append({"epoch": epoch, **self._call_hook(Signals.EPOCH_END)})
        return results

    def run(
        self, max_elements: int = 0, dataset_root: str = "/tmp/data", device: Device = None
    ) -> list[Metrics]:
        """Run `train` on the first `max_elements` samples (0 for all); store its results."""
        training_loader, validation_loader = self.get_data_loaders(
            self.dataset, self.batch_size, max_elements, dataset_root
        )
        model = self.model.to(device)
        optimizer = self.get_optimizer(self.learning_rate, model)
        self.results = self.train(
            training_loader,
            validation_loader,
            model,
            optimizer,
            self.loss_function(),
            self.epochs,
            device,
        )
        return self.results


class BasicInferencing(Experiment):
    """Measures a classifier's accuracy against the time since programming.

    Args:
        dataset: A data set class, such as `torchvision.datasets.FashionMNIST`.
        model: The analog classifier.
        batch_size: The number of samples per batch.
        loss_function: A loss class, which is instantiated without arguments.
        weight_template_id: The path of a checkpoint of aihwkit, or "" to keep the weights.
        inference_repeats: The number of times that the model is programmed.
        inference_time: The longest time since programming, in seconds.
        remap_weights: Whether to call `remap_analog_weights` first.
    """

    def __init__(
        self,
        dataset: type,
        model: nn.Module,
        batch_size: int = 10,
        loss_function: type = nn.CrossEntropyLoss,
        weight_template_id: str = "",
        inference_repeats: int = 2,
        inference_time: float = 86400,
        remap_weights: bool = True,
    ) -> None:
        super().__init__()
        self.dataset = dataset
        self.model = model
        self.batch_size = batch_size
        self.loss_function = loss_function
        self.weight_template_id = weight_template_id
        self.inference_repeats = inference_repeats
        self.inference_time = inference_time
        self.remap_weights = remap_weights

    def get_data_loader(
        self,
        dataset: type,
        batch_size: int,
        max_elements: int = 0,
        dataset_root: str = "/tmp/datasets",
    ) -> Batches:
        """Return the loader of the test split. A `max_elements` of 0 means all samples."""
        return self._make_loader(dataset, dataset_root, batch_size, max_elements, is_training=False)

    def get_model(self, weight_template_id: str, device: Device) -> nn.Module:
        """Return the model on `device`, after loading any checkpoint. Nothing is downloaded."""
        if weight_template_id:
            if not Path(weight_template_id).is_file():
                raise ArgumentError(
                    f"weight_template_id {weight_template_id!r} is not a file; IBM's templates "
                    "are available only from its cloud service"
                )
            load_aihwkit(self.model, weight_template_id, hardware="model")
        if self.remap_weights:
            AnalogLayerBase.remap_analog_weights(self.model)
        return self.model.to(device)

    @torch.no_grad()
    def inferencing_step(
        self,
        validation_loader: Batches,
        model: nn.Module,
        loss_function: LossFunction,
        t_inference_list: Sequence[float],
        device: Device,
    ) -> dict[str, list[float]]:
        """Program the model once. Return "accuracy" and "error" in percent, and "loss", by time."""
        AnalogLayerBase.program_analog_weights(model.eval())
        metrics: dict[str, list[float]] = {"accuracy": [], "error": [], "loss": []}
        for time in t_inference_list:
            AnalogLayerBase.drift_analog_weights(model, time)
            batch_totals = []
            for batch in validation_loader:
                result = _evaluate_batch(model, batch, loss_function, device)
                batch_loss = result.sample_count * float(result.mean_loss)
                batch_totals.append((result.sample_count, int(result.correct_count), batch_loss))
            sample_count, correct_count, total_loss = np.sum(batch_totals, 0)
            metrics["accuracy"].append(100 * correct_count / sample_count)
            metrics["error"].append(100 * (1 - correct_count / sample_count))
            metrics["loss"].append(total_loss / sample_count)
        return metrics

    def inference(
        self,
        validation_loader: Batches,
        model: nn.Module,
        loss_function: LossFunction,
        inference_repeats: int,
        inference_time: float,
        device: Device,
        n_inference_times: int = 10,
    ) -> Metrics:
        """Repeat `inferencing_step`, and return the last `INFERENCE_REPEAT_END` hook result.

        The times are 0, and then geometrically spaced from 1 to `inference_time` seconds.
        """
        times = [0.0, *np.geomspace(1, inference_time, n_inference_times - 1).tolist()]
        repeats = []
        results: Metrics = {}
        for repeat_index in range(inference_repeats):
            self._call_hook(Signals.INFERENCE_REPEAT_START, repeat_index)
            repeats.append(
                self.inferencing_step(validation_loader, model, loss_function, times, device)
            )
            accuracy, error, loss = (
                np.array([metrics[name] for metrics in repeats]) for name in repeats[0]
            )
            results = self._call_hook(
                Signals.INFERENCE_REPEAT_END,
                np.array(times),
                accuracy.mean(0),
                accuracy.std(0),
                error.mean(0),
                loss.mean(0),
                inference_repeats,
            )
        return results

    def run(
        self, max_elements: int = 0, dataset_root: str = "/tmp/data", device: Device = None
    ) -> Metrics:
        """Run `inference` on the first `max_elements` samples (0 for all); store its results."""
        loader = self.get_data_loader(self.dataset, self.batch_size, max_elements, dataset_root)
        model = self.get_model(self.weight_template_id, device)
        self.results = self.inference(
            loader, model, self.loss_function(), self.inference_repeats, self.inference_time, device
        )
        return self.results
