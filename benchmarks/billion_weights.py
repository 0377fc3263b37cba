"""Time and GPU memory to convert, train, program and drift a transformer of a billion weights.

python -m benchmarks.billion_weights
"""

import contextlib
import time

import torch

import ohmtorch
from benchmarks.networks import IMAGE_SIZE, Transformer

BATCH_SIZE = 128
STEP_COUNT = 4


@contextlib.contextmanager
def measure_stage(stage_name):
    """Print the duration and the peak GPU memory of the `with` block."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start_time = time.perf_counter()
    yield
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start_time
    peak_gib = torch.cuda.max_memory_allocated() / 2**30
    print(f"{stage_name:<28}{seconds:7.2f} s{peak_gib:7.1f} GiB", flush=True)


def measure_training(model, images, labels, stage_name):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    for step in range(1, STEP_COUNT + 1):
        with measure_stage(f"{stage_name} step {step}"):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    optimizer.zero_grad()


def main():
    with torch.device("cuda"):
        model = Transformer(width=2048, depth=20)
        images = torch.rand(BATCH_SIZE, 1, IMAGE_SIZE, IMAGE_SIZE)
        labels = torch.zeros(BATCH_SIZE, dtype=torch.long)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameter_count:,} parameters, {BATCH_SIZE * IMAGE_SIZE} tokens")
    measure_training(model, images, labels, "digital")

    config = ohmtorch.StandardHWATrainingPreset()
    config.modifier.type = ohmtorch.WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.05
    config.pre_post.input_range.init_from_data = 2
    with measure_stage("convert"):
        ohmtorch.convert_to_analog(model, config, inplace=True)
    measure_training(model, images, labels, "hardware-aware")

    model.eval()
    for ordinal in ("first", "second"):  # The first calls include kernel compilation.
        with measure_stage(f"{ordinal} programming"):
            model.program_analog_weights()
        with measure_stage(f"{ordinal} drift"):
            model.drift_analog_weights(3600.0)
        with measure_stage(f"{ordinal} evaluation"), torch.no_grad():
            loss = torch.nn.functional.cross_entropy(model(images), labels)
    print(f"loss after an hour: {loss:.3f}")


if __name__ == "__main__":
    main()
