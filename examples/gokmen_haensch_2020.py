"""Tiki-Taka against SGD on asymmetric devices, with a 784-256-128-10 network.

Gokmen and Haensch, "Algorithm for training neural networks on resistive device arrays", Front.
Neurosci. 14:103, 2020. The paper trains on MNIST; pass its four idx files with --data. Its figures
and settings are quoted here from secondary sources, and were not checked against the paper.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import ohmtorch
from ohmtorch.demo import fashion_mnist

QUOTED_ERRORS = {"digital": "2 %", "sgd": "about 15 %", "tiki-taka": "about 2 %"}
BATCH_SIZE = 10


def build_algorithm_config(algorithm):
    """Return a config whose steps are 0.001·(1 ∓ 1.66·w), with w = 0 at the symmetry point."""
    device = ohmtorch.SoftBoundsReferenceDevice(mult_noise=True, subtract_symmetry_point=True)
    config = ohmtorch.build_config(algorithm, device)
    config.update.desired_bl = 10
    if algorithm == "tiki-taka":
        config.device.gamma = 1
        config.device.transfer_lr = 0.02
        config.device.scale_transfer_lr = False
        config.device.units_in_mbatch = False
    return config


def measure_test_error(algorithm, train_set, test_set, epochs):
    """Train a new network with `algorithm`, and return its test error in %."""
    model = nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, 256),
        nn.Sigmoid(),
        nn.Linear(256, 128),
        nn.Sigmoid(),
        nn.Linear(128, 10),
    )
    if algorithm != "digital":
        model = ohmtorch.convert_to_analog(model, build_algorithm_config(algorithm))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for indices in torch.randperm(len(train_set.labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            logits = model(train_set.pixels[indices])
            # The loss is summed, so that each sample is applied with the full learning rate.
            loss = nn.functional.cross_entropy(logits, train_set.labels[indices], reduction="sum")
            loss.backward()
            optimizer.step()
    with torch.no_grad():
        predictions = model(test_set.pixels).argmax(1)
    return 100 * (predictions != test_set.labels).float().mean().item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data", type=Path, default=fashion_mnist.SAMPLE, help="directory of the idx files"
    )
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args(arguments)
    train_set, test_set = fashion_mnist.load(options.data)
    if options.data == fashion_mnist.SAMPLE:
        print("The data is a sample of Fashion-MNIST: compare only the gaps to digital training.")
    print(f"{'test error':12}{'ohmtorch':>8}   quoted for MNIST")
    errors = {}
    for algorithm, quoted_error in QUOTED_ERRORS.items():
        torch.manual_seed(0)
        errors[algorithm] = measure_test_error(algorithm, train_set, test_set, options.epochs)
        print(f"{algorithm:12}{errors[algorithm]:6.1f} %   {quoted_error}", flush=True)
    claims = {
        "SGD is at least 10 points behind digital": errors["sgd"] > errors["digital"] + 10,
        "Tiki-Taka is within 1 point of digital": errors["tiki-taka"] < errors["digital"] + 1,
    }
    for claim, is_reproduced in claims.items():
        print(f"{claim}: {'reproduced' if is_reproduced else 'MISSED'}")
    return errors


if __name__ == "__main__":
    main()
