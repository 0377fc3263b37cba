"""Runs aihwkit's experiments in this process, and collects their metrics."""

import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ohmtorch.compat.experiments import BasicInferencing, BasicTraining, Device, Metrics, Signals

__all__ = ["InferenceLocalMetric", "InferenceLocalRunner", "LocalMetric", "LocalRunner", "Runner"]

_INFERENCE_COLUMNS = ("t_inference", "avg_accuracy", "std_accuracy", "avg_error", "avg_loss")


class LocalMetric:
    """Accumulates the metrics of a training run, and with `stdout` prints them after each epoch.

    `receive_<signal>` is the hook for that member of `Signals`. Losses arrive as sums over a batch.
    """

    def __init__(self, stdout: bool = True) -> None:
        self.stdout = stdout

    def receive_epoch_start(self, epoch: int) -> None:
        self._epoch = epoch
        self._start_time = time.perf_counter()
        self._training_totals = np.zeros(2)
        self._validation_totals = np.zeros(3)

    def receive_train_epoch_batch_end(self, total: int, train_loss: float) -> None:
        self._training_totals += (total, train_loss)

    def receive_validation_epoch_batch_end(
        self, total: int, correct: int, validation_loss: float
    ) -> None:
        self._validation_totals += (total, correct, validation_loss)

    def receive_epoch_end(self) -> dict[str, float]:
        training_count, training_loss = self._training_totals
        validation_count, correct_count, validation_loss = self._validation_totals
        metrics = {
            "epoch": self._epoch,
            "time_epoch": time.perf_counter() - self._start_time,
            "accuracy": float(correct_count / validation_count),
            "train_loss": float(training_loss / training_count),
            "valid_loss": float(validation_loss / validation_count),
        }
        if self.stdout:
            print(", ".join(f"{name}: {value:.5g}" for name, value in metrics.items()))
        return metrics


class InferenceLocalMetric:
    """Tabulates the metrics of an inference run, and with `stdout` prints them per repeat."""

    def __init__(self, stdout: bool = True) -> None:
        self.stdout = stdout
        self._start_time = time.perf_counter()

    def receive_inference_repeat_start(self, repeat: int) -> None:
        self._repeat_count = repeat + 1

    def receive_inference_repeat_end(
        self,
        times: ArrayLike,
        mean_accuracy: ArrayLike,
        accuracy_std: ArrayLike,
        mean_error: ArrayLike,
        mean_loss: ArrayLike,
        total_repeat_count: int,
    ) -> Metrics:
        table = np.array([times, mean_accuracy, accuracy_std, mean_error, mean_loss]).T
        rows = [dict(zip(_INFERENCE_COLUMNS, row, strict=True)) for row in table.tolist()]
        if self.stdout:
            print(f"after {self._repeat_count} chips:", *rows, sep="\n")
        return {
            "inference_runs": {
                "inference_repeat": self._repeat_count,
                "is_partial": self._repeat_count < total_repeat_count,
                "time_elapsed": time.perf_counter() - self._start_time,
                "inference_results": rows,
            }
        }


class Runner:
    """The base class of runners, which run experiments on the PyTorch device `device`."""

    def __init__(self, device: Device = None) -> None:
        self.device = device

    def _run_experiment(
        self,
        experiment: BasicTraining | BasicInferencing,
        metric: LocalMetric | InferenceLocalMetric,
        max_sample_count: int,
        dataset_root: str,
    ) -> Any:
        """Replace the hooks by those of `metric`, download a torchvision data set, and run."""
        experiment.clear_hooks()
        for signal in Signals:
            if hook := getattr(metric, f"receive_{signal.name.lower()}", None):
                experiment.add_hook(signal, hook)
        if experiment.dataset.__module__.startswith("torchvision."):
            for arguments in experiment.get_dataset_arguments(experiment.dataset):
                experiment.dataset(dataset_root, download=True, **arguments)
        return experiment.run(max_sample_count, dataset_root, self.device)


class LocalRunner(Runner):
    """Runs a `BasicTraining`."""

    def run(
        self,
        experiment: BasicTraining,
        max_elements_train: int = 0,
        dataset_root: str = "/tmp/datasets",
        stdout: bool = False,
    ) -> list[Metrics]:
        """Return the metrics of each epoch. A `max_elements_train` of 0 means all samples."""
        metric = LocalMetric(stdout)
        return self._run_experiment(experiment, metric, max_elements_train, dataset_root)


class InferenceLocalRunner(Runner):
    """Runs a `BasicInferencing`."""

    def run(
        self,
        experiment: BasicInferencing,
        max_elements: int = 0,
        dataset_root: str = "/tmp/datasets",
        stdout: bool = False,
    ) -> Metrics:
        """Return the mean metrics of the repeats. A `max_elements` of 0 means all samples."""
        metric = InferenceLocalMetric(stdout)
        return self._run_experiment(experiment, metric, max_elements, dataset_root)
