"""Test accuracy of LeNet trained with TTv2 on the full Fashion-MNIST, for several seeds.

ohmtorch run -m benchmarks.algorithms.lenet_accuracy DATA_DIRECTORY    # on ohmtorch
python -m benchmarks.algorithms.lenet_accuracy DATA_DIRECTORY          # on an installed aihwkit
"""

import argparse
import time
from pathlib import Path

import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.optim import AnalogSGD
from aihwkit.simulator.configs import SoftBoundsReferenceDevice, build_config
from torch import nn

from benchmarks.networks import build_lenet
from ohmtorch.demo import fashion_mnist

BATCH_SIZE = 64


def time_training(model, train_set, epochs):
    """Train the model in place, and return the seconds that it took."""
    optimizer = AnalogSGD(model.parameters(), lr=0.05)
    start_time = time.perf_counter()
    for _ in range(epochs):
        for indices in torch.randperm(len(train_set.labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            logits = model(train_set.pixels[indices])
            nn.functional.cross_entropy(logits, train_set.labels[indices]).backward()
            optimizer.step()
    return time.perf_counter() - start_time


@torch.no_grad()
def measure_accuracy(model, test_set):
    model.eval()
    predictions = torch.cat([model(pixels).argmax(1) for pixels in test_set.pixels.split(500)])
    return (predictions == test_set.labels).float().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    train_set, test_set = fashion_mnist.load(options.data_directory)
    for seed in options.seeds:
        torch.manual_seed(seed)
        model = convert_to_analog(build_lenet(), build_config("ttv2", SoftBoundsReferenceDevice()))
        seconds = time_training(model, train_set, options.epochs)
        accuracy = measure_accuracy(model, test_set)
        print(f"seed {seed}: {accuracy:.2%} after {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
