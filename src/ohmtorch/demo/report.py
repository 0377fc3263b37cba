"""Runs the demo, and reports its results as a table and a plot."""

import math
import warnings
from pathlib import Path

import torch
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from tqdm import tqdm

from ohmtorch.demo import fashion_mnist
from ohmtorch.demo.training import BATCH_SIZE, TrainingRun, build_runs, train_model
from ohmtorch.errors import ArgumentError, CudaError, OhmtorchWarning

#: By default each run processes about this many training images, in at most this many epochs.
_DEFAULT_IMAGE_COUNT = 132_000
_MAX_DEFAULT_EPOCHS = 24
_LINE_COLORS = ("0.4", "tab:orange", "tab:blue")
_EXPLANATION = """
Each cell has about 20 states, and its up and down steps differ. Under pulsed SGD this
asymmetry biases the weights toward each cell's symmetry point. TTv2 accumulates gradients
on a second array, filters its reads digitally, and pulses the weights far less often.
"""


def run_demo(
    data_directory: Path | None, epochs: int | None, device: str, seed: int, plot_path: Path
) -> None:
    """Train the three runs, print their test accuracies and save their learning curves.

    Args:
        data_directory: The directory of the Fashion-MNIST files, or None for the bundled sample.
        epochs: The epochs of each run, or None to derive them from the size of the data set.
        device: "cpu" or "cuda".
        seed: The seed of PyTorch's generator at the start of each run.
        plot_path: The image file to write.

    Raises:
        ArgumentError: If `epochs`, `plot_path` or the data is invalid.
        CudaError: If `device` is "cuda" and no GPU is available.
    """
    _validate_options(epochs, device, plot_path)
    train_set, test_set = fashion_mnist.load(data_directory or fashion_mnist.SAMPLE)
    train_set = train_set.to(device)
    test_set = test_set.to(device)
    train_count = len(train_set.labels)
    test_count = len(test_set.labels)
    if epochs is None:
        epochs = max(1, min(_MAX_DEFAULT_EPOCHS, round(_DEFAULT_IMAGE_COUNT / train_count)))
    print(
        f"Fashion-MNIST: {train_count:,} training and {test_count:,} test images, {epochs} epochs."
    )
    print("The first run also compiles kernels, which are then cached on disk.", flush=True)

    runs = build_runs()
    step_count = len(runs) * epochs * math.ceil(train_count / BATCH_SIZE)
    with (
        tqdm(total=step_count, unit="step", mininterval=0.5) as progress_bar,
        # A few cells have bounds narrow enough to clip their initial weights, which warns.
        warnings.catch_warnings(action="ignore", category=OhmtorchWarning),
    ):
        for run in runs:
            torch.manual_seed(seed)
            progress_bar.set_description(run.name)
            train_model(run, train_set, test_set, epochs, progress_bar)

    print(f"\n{'training':<14}{'test accuracy':>14}{'seconds':>10}")
    for run in runs:
        print(f"{run.name:<14}{run.accuracy_by_epoch[epochs]:>14.1%}{run.seconds:>10.1f}")
    _plot_learning_curves(runs).savefig(plot_path, dpi=150)
    print(f"{_EXPLANATION}\nSaved the learning curves as {plot_path}")


def _validate_options(epochs: int | None, device: str, plot_path: Path) -> None:
    """Reject invalid options before training, so that no finished run is lost to them."""
    if epochs is not None and epochs < 1:
        raise ArgumentError(f"--epochs must be at least 1, got {epochs}")
    if device == "cuda" and not torch.cuda.is_available():
        raise CudaError("--device cuda needs a GPU, but torch.cuda.is_available() is False")
    if not plot_path.parent.is_dir() or plot_path.is_dir():
        raise ArgumentError(f"--plot must name a file in an existing directory, got {plot_path}")
    if plot_path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ArgumentError(
            f"--plot must have an image extension such as .png or .pdf, got {plot_path}"
        )


def _plot_learning_curves(runs: list[TrainingRun]) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for run, color in zip(runs, _LINE_COLORS, strict=True):
        epochs = list(run.accuracy_by_epoch)
        percentages = [100 * accuracy for accuracy in run.accuracy_by_epoch.values()]
        axes.plot(epochs, percentages, color=color, label=f"{run.name}: {percentages[-1]:.1f} %")
    axes.set(xlabel="epoch", ylabel="test accuracy (%)", ylim=(0, 100))
    axes.set_title("Fashion-MNIST on asymmetric ReRAM with about 20 states")
    axes.margins(x=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure
