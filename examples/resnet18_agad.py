"""Trains a ResNet-18 from scratch on Fashion-MNIST, in memory with AGAD.

Every convolution and the classifier use soft-bounds devices; batch norms and biases are digital.
AGAD is from Rasch et al., Nat. Commun. 15:7133, 2024.
"""

import argparse
import itertools
import math
import time
from pathlib import Path

import torch
from torch import nn

import ohmtorch
from ohmtorch.demo import fashion_mnist

STAGE_RESOLUTIONS = (28, 14, 7, 4)  # the height and width of each stage's output


def build_layer_config(options, samples_per_image):
    """Return the config of a layer that has `samples_per_image` output positions."""
    device = ohmtorch.SoftBoundsReferenceDevice(
        dw_min=2 / options.states, w_min=-1, w_max=1, w_min_dtod=0.1, w_max_dtod=0.1
    )
    config = ohmtorch.build_config("agad", device)
    config.mapping.weight_scaling_omega = 0.3  # Initial weights use 30 % of the device range.
    config.device.fast_lr = options.fast_lr
    # `auto_scale` normalizes every sample, so their sum over an image grows with the square root
    # of their count, as in a random walk.
    config.device.auto_granularity = options.granularity * math.sqrt(samples_per_image)
    return config


def build_conv_norm(in_channels, out_channels, config, kernel_size=3, stride=1):
    """Return an analog convolution followed by a digital batch norm."""
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )
    return nn.Sequential(
        ohmtorch.convert_to_analog(convolution, config), nn.BatchNorm2d(out_channels)
    )


class ResidualBlock(nn.Module):
    """A basic block. It halves the resolution if it doubles the channels."""

    def __init__(self, in_channels, out_channels, config):
        super().__init__()
        stride = out_channels // in_channels
        self.first = build_conv_norm(in_channels, out_channels, config, stride=stride)
        self.second = build_conv_norm(out_channels, out_channels, config)
        if stride > 1:
            self.skip = build_conv_norm(
                in_channels, out_channels, config, kernel_size=1, stride=stride
            )
        else:
            self.skip = nn.Identity()

    def forward(self, x):
        residual = self.second(self.first(x).relu())
        return (residual + self.skip(x)).relu()


def build_resnet18(options):
    """Return the variant for small images, with a 3 × 3 stem and no initial pooling."""
    in_channels = options.width
    stem_config = build_layer_config(options, samples_per_image=28**2)
    model = nn.Sequential(build_conv_norm(1, in_channels, stem_config), nn.ReLU())
    for stage_index, resolution in enumerate(STAGE_RESOLUTIONS):
        out_channels = options.width * 2**stage_index
        config = build_layer_config(options, samples_per_image=resolution**2)
        model.append(ResidualBlock(in_channels, out_channels, config))
        model.append(ResidualBlock(out_channels, out_channels, config))
        in_channels = out_channels
    classifier = ohmtorch.convert_to_analog(
        nn.Linear(in_channels, 10), build_layer_config(options, samples_per_image=1)
    )
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), classifier])


@torch.no_grad()
def measure_accuracy(model, train_set, test_set):
    """Return the test accuracy in %."""
    # The running batch-norm statistics lag behind pulsed weights, so they are recomputed first.
    torch.optim.swa_utils.update_bn(train_set.pixels[:2000].split(500), model)
    model.eval()
    predictions = torch.cat([model(pixels).argmax(1) for pixels in test_set.pixels.split(500)])
    model.train()
    return 100 * (predictions == test_set.labels).float().mean().item()


def train_model(model, train_set, test_set, options):
    """Train for `options.epochs`, or else `options.seconds`, and return the last test accuracy."""
    device = train_set.labels.device
    # A CUDA graph reads a tensor at each replay, whereas a float would be frozen at capture.
    learning_rate = torch.tensor(options.rate, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate, fused=True)

    @ohmtorch.captured
    def run_step(indices):
        optimizer.zero_grad()
        logits = model(train_set.pixels[indices])
        loss = nn.functional.cross_entropy(logits, train_set.labels[indices])
        loss.backward()
        optimizer.step()
        return loss.detach()

    # The last partial batch is dropped, so that one CUDA graph serves every step.
    steps_per_epoch = len(train_set.labels) // options.batch
    start_time = time.perf_counter()

    def get_progress(step_count):
        if options.epochs:
            return step_count / (steps_per_epoch * options.epochs)
        return (time.perf_counter() - start_time) / options.seconds

    for epoch in itertools.count(1):
        epoch_start_time = time.perf_counter()
        losses = []
        permutation = torch.randperm(len(train_set.labels), device=device)
        for indices in permutation.split(options.batch)[:steps_per_epoch]:
            # `item()` synchronizes with the GPU, which keeps the time-based progress accurate.
            losses.append(run_step(indices).item())
            progress = get_progress((epoch - 1) * steps_per_epoch + len(losses))
            if progress >= 1:
                break
            learning_rate.fill_(options.rate * (1 + math.cos(math.pi * progress)) / 2)
        mean_loss = sum(losses) / len(losses)
        accuracy = measure_accuracy(model, train_set, test_set)
        seconds = time.perf_counter() - epoch_start_time
        print(
            f"epoch {epoch}: loss {mean_loss:.3f}, test accuracy {accuracy:.1f} %, {seconds:.1f} s",
            flush=True,
        )
        if progress >= 1:
            break
    return accuracy


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data", type=Path, default=fashion_mnist.SAMPLE, help="directory of the full data set"
    )
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument(
        "--seconds", type=float, default=300, help="training time, compilation included"
    )
    duration.add_argument("--epochs", type=int)
    parser.add_argument("--width", type=int, default=64, help="channels of the first stage")
    parser.add_argument("--batch", type=int, default=128, help="batch size")
    parser.add_argument(
        "--rate", type=float, default=0.1, help="initial learning rate of the cosine schedule"
    )
    parser.add_argument(
        "--fast-lr", type=float, default=0.1, help="learning rate of the fast array"
    )
    parser.add_argument(
        "--granularity", type=float, default=200, help="divisor of the transfer rate"
    )
    parser.add_argument("--states", type=int, default=200, help="states of one device")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    train_set, test_set = fashion_mnist.load(options.data)
    model = build_resnet18(options).to(device)
    return train_model(model, train_set.to(device), test_set.to(device), options)


if __name__ == "__main__":
    main()
