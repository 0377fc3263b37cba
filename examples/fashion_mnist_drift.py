"""A pretrained ResNet-18's accuracy on Fashion-MNIST, on PCM over a year.

ImageNet weights from the Hugging Face hub are fine-tuned digitally. The last epoch is run twice,
digitally and hardware-aware, and both results are calibrated, programmed and drifted.
"""

import argparse
from pathlib import Path

import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from tqdm import tqdm

import ohmtorch
from ohmtorch.demo import fashion_mnist

BATCH_SIZE = 50
DRIFT_TIMES = [1, 3600, 86400, 31_536_000]  # a second, an hour, a day and a year


def preprocess_images(pixels):
    """Normalize the images, resize them to 56 × 56 and repeat them over three channels."""
    normalized = (pixels - 0.3) / 0.35
    resized = nn.functional.interpolate(normalized, 56, mode="bilinear")
    return resized.repeat(1, 3, 1, 1)


def train_model(model, train_set, epochs, learning_rate):
    """Train the model in place, and leave it in evaluation mode."""
    batches = [
        indices
        for _ in range(epochs)
        for indices in torch.randperm(len(train_set.labels)).split(BATCH_SIZE)
    ]
    model.train()
    optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for indices in tqdm(batches, "training"):
        optimizer.zero_grad()
        logits = model(preprocess_images(train_set.pixels[indices]))
        nn.functional.cross_entropy(logits, train_set.labels[indices]).backward()
        optimizer.step()
        scheduler.step()
    model.eval()


def convert_and_calibrate(model, train_set):
    """Return an analog copy whose input ranges are calibrated on 200 training images."""
    config = ohmtorch.StandardHWATrainingPreset()
    config.modifier.type = ohmtorch.WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.06
    config.pre_post.input_range.learn_input_range = False
    analog_model = ohmtorch.convert_to_analog(model, config)
    batches = map(preprocess_images, train_set.pixels[:200].split(BATCH_SIZE))
    ohmtorch.calibrate_input_ranges(
        analog_model, ohmtorch.InputRangeCalibrationType.CACHE_QUANTILE, batches
    )
    return analog_model


def compare_models(model, train_set, test_set, chip_count):
    """Return the table of accuracy over time, for a digital and a hardware-aware last epoch."""

    @torch.no_grad()
    def measure_accuracy(model):
        batches = map(preprocess_images, test_set.pixels.split(100))
        predictions = torch.cat([model(batch).argmax(1) for batch in batches])
        return 100 * (predictions == test_set.labels).float().mean()

    train_model(model, train_set, epochs=2, learning_rate=1e-3)
    hardware_aware_model = convert_and_calibrate(model, train_set)
    train_model(hardware_aware_model, train_set, epochs=1, learning_rate=2e-4)
    train_model(model, train_set, epochs=1, learning_rate=2e-4)
    print(f"digital: {measure_accuracy(model):.1f} %")
    models = {
        "trained digitally": convert_and_calibrate(model, train_set),
        "trained hardware-aware": hardware_aware_model,
    }
    return ohmtorch.sweep(models, measure_accuracy, DRIFT_TIMES, chips=chip_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data", type=Path, default=fashion_mnist.SAMPLE, help="directory of the full data set"
    )
    parser.add_argument("--chips", type=int, default=3, help="programming runs per model")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    model.fc = nn.Linear(512, 10)
    train_set, test_set = fashion_mnist.load(options.data)
    table = compare_models(
        model.to(device), train_set.to(device), test_set.to(device), options.chips
    )
    print(table)
    table.to_csv("fashion_mnist_drift.csv")
    table.plot("fashion_mnist_drift.png")


if __name__ == "__main__":
    main()
