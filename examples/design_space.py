"""Accuracy against energy over ADC bits, tile sizes and slices, for a LeNet on PCM."""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import ohmtorch
from ohmtorch.demo import fashion_mnist

BATCH_SIZE = 50
MARKERS = "osD^v"  # one for each slice count


class Design(NamedTuple):
    adc_bits: int
    tile_size: int
    slice_count: int


class Result(NamedTuple):
    design: Design
    accuracy: float  # in %, the mean over programming runs
    energy: float  # in nJ per image


def train_lenet(train_set, epochs):
    model = nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )
    batches = [
        indices
        for _ in range(epochs)
        for indices in torch.randperm(len(train_set.labels)).split(BATCH_SIZE)
    ]
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for indices in batches:
        optimizer.zero_grad()
        logits = model(train_set.pixels[indices])
        nn.functional.cross_entropy(logits, train_set.labels[indices]).backward()
        optimizer.step()
        scheduler.step()
    return model.eval()


@torch.no_grad()
def measure_accuracy(model, test_set):
    predictions = model(test_set.pixels).argmax(1)
    return 100 * (predictions == test_set.labels).float().mean().item()


def build_design_config(design):
    config = ohmtorch.InferenceRPUConfig()
    config.slicing = ohmtorch.SlicingParameter(bits=7, slices=design.slice_count)
    config.wires = ohmtorch.WireParameter(r_row=1.0, r_column=1.0)
    config.mapping.max_input_size = design.tile_size
    config.mapping.max_output_size = design.tile_size
    config.forward.out_res = 2**design.adc_bits - 2  # the number of ADC steps
    config.forward.bound_management = ohmtorch.BoundManagementType.NONE
    return config


def evaluate_design(design, digital_model, train_set, test_set, chip_count):
    """Program the model `chip_count` times, and evaluate it one hour after each programming."""
    model = ohmtorch.convert_to_analog(digital_model, build_design_config(design))
    accuracies = []
    for _ in range(chip_count):
        model.program_analog_weights()
        model.drift_analog_weights(3600.0)
        ohmtorch.calibrate_adc_ranges(model, [train_set.pixels[:100]], quantile=0.999)
        accuracies.append(measure_accuracy(model, test_set))
    images = test_set.pixels[:10]
    picojoules_per_image = ohmtorch.cost(model, images).energy / len(images)
    return Result(design, accuracy=sum(accuracies) / chip_count, energy=picojoules_per_image / 1000)


def find_pareto_front(results):
    """Return the results that no other result dominates, in order of increasing energy."""
    front = []
    for result in sorted(results, key=lambda result: (result.energy, -result.accuracy)):
        if not front or result.accuracy > front[-1].accuracy:
            front.append(result)
    return front


def get_coordinates(results):
    return [result.energy for result in results], [result.accuracy for result in results]


def plot_results(results, digital_accuracy, path):
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    tile_sizes = sorted({result.design.tile_size for result in results})
    slice_counts = sorted({result.design.slice_count for result in results})
    for color_index, tile_size in enumerate(tile_sizes):
        for marker, slice_count in zip(MARKERS, slice_counts, strict=False):
            series = [
                result
                for result in results
                if result.design.tile_size == tile_size and result.design.slice_count == slice_count
            ]
            noun = "slices" if slice_count > 1 else "slice"
            axes.plot(
                *get_coordinates(series),
                marker=marker,
                color=f"C{color_index}",
                linewidth=0.5,
                markersize=5,
                label=f"{tile_size} × {tile_size}, {slice_count} {noun}",
            )
    front = find_pareto_front(results)
    axes.step(
        *get_coordinates(front), where="post", color="black", label="Pareto front, with ADC bits"
    )
    for result in front:
        point = (result.energy, result.accuracy)
        axes.annotate(result.design.adc_bits, point, xytext=(-9, 3), textcoords="offset points")
    axes.axhline(digital_accuracy, color="grey", linestyle=":", label="digital")
    axes.set(xscale="log", xlabel="energy per image (nJ)", ylabel="accuracy (%)")
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=fashion_mnist.SAMPLE, help="directory of the full data set"
    )
    parser.add_argument("--adc-bits", type=int, nargs="+", default=[3, 4, 5, 6, 8])
    parser.add_argument("--tiles", type=int, nargs="+", default=[64, 128, 512], help="tile sizes")
    parser.add_argument("--slices", type=int, nargs="+", default=[1, 2, 3], help="slice counts")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--chips", type=int, default=2, help="programming runs per design")
    parser.add_argument("--plot", type=Path, default=Path("design_space.png"))
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    torch.manual_seed(0)
    train_set, test_set = fashion_mnist.load(options.data)
    digital_model = train_lenet(train_set, options.epochs)
    combinations = itertools.product(options.adc_bits, options.tiles, options.slices)
    designs = [Design(*combination) for combination in combinations]
    results = [
        evaluate_design(design, digital_model, train_set, test_set, options.chips)
        for design in tqdm(designs, "designs")
    ]
    plot_results(results, measure_accuracy(digital_model, test_set), options.plot)
    for design, accuracy, energy in find_pareto_front(results):
        print(
            f"{energy:6.1f} nJ {accuracy:5.1f} %: {design.adc_bits} bits, "
            f"tiles of {design.tile_size}, {design.slice_count} slices"
        )
    return results


if __name__ == "__main__":
    main()
