"""Time and peak memory of complete training or inference steps on Fashion-MNIST images.

ohmtorch run -m benchmarks.nn.steps [--device cuda] [--graph] [--memory] [--growth] [NAME ...]
ohmtorch run -m benchmarks.nn.steps --digital [...]    # plain PyTorch
python -m benchmarks.nn.steps [NAME ...]               # on aihwkit, which must be installed
"""

import argparse
import itertools
import resource
import statistics
import time
import warnings
from functools import partial

import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.optim import AnalogSGD

from benchmarks.nn.workloads import WORKLOADS
from benchmarks.timing import measure_peak_bytes
from ohmtorch.demo import fashion_mnist

ROUND_COUNT = 5
STEPS_PER_ROUND = 10
WARMUP_STEPS = {"cpu": 5, "cuda": 40}
MIB = 2**20


def build_step(workload, device, is_digital):
    """Return the model, and a function of (pixels, labels) that runs one step on it."""
    is_training = workload.learning_rate is not None
    model = workload.network_factory()
    if not is_digital:
        model = convert_to_analog(model, workload.config_factory())
    model.to(device)
    optimizer = AnalogSGD(model.parameters(), lr=workload.learning_rate or 0)
    if not is_training and not is_digital:
        model.eval().drift_analog_weights(3600.0)
    model.train(is_training)

    def run_inference_step(pixels, labels):
        with torch.no_grad():
            model(pixels)

    def run_training_step(pixels, labels):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()

    return model, run_training_step if is_training else run_inference_step


def build_batches(images, batch_size, device):
    """Return one full batch for each timed step, repeating the images if they run out."""
    usable_count = len(images.labels) // batch_size * batch_size
    index_batches = itertools.cycle(torch.arange(usable_count).split(batch_size))
    return [
        (images.pixels[indices].to(device), images.labels[indices].to(device))
        for indices in itertools.islice(index_batches, ROUND_COUNT * STEPS_PER_ROUND)
    ]


def capture_graph(run_step, example_batch):
    """Return a function that replays `run_step` as a CUDA graph."""
    static_pixels = example_batch[0].clone()
    static_labels = example_batch[1].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step(static_pixels, static_labels)

    def replay_step(pixels, labels):
        static_pixels.copy_(pixels)
        static_labels.copy_(labels)
        graph.replay()

    return replay_step


def measure_step_seconds(run_step, batches, device):
    """Return the median over the rounds of the mean step time."""
    synchronize = getattr(torch, device).synchronize
    round_means = []
    for round_batches in itertools.batched(batches, STEPS_PER_ROUND):
        synchronize()
        start_time = time.perf_counter()
        for batch in round_batches:
            run_step(*batch)
        synchronize()
        round_means.append((time.perf_counter() - start_time) / STEPS_PER_ROUND)
    return statistics.median(round_means)


def measure_step_bytes(model, run_step, batch, device):
    """Return the bytes of the parameters plus one step's peak. Device state is not counted."""
    model.zero_grad()
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return parameter_bytes + measure_peak_bytes(partial(run_step, *batch), device)


def measure_memory_growth(run_step, batches, device):
    """Return the bytes by which the process grows in 10,000 steps, after 1,000 warm-up steps."""

    def measure_bytes_after(step_count):
        for batch in itertools.islice(itertools.cycle(batches), step_count):
            run_step(*batch)
        host_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gpu_bytes = torch.cuda.memory_reserved() if device == "cuda" else 0
        return host_bytes + gpu_bytes

    initial_bytes = measure_bytes_after(1000)
    return measure_bytes_after(10_000) - initial_bytes


def measure_workload(workload, images, options):
    """Return the measurement that `options` selects, formatted with its unit."""
    device = options.device
    torch.manual_seed(0)
    model, run_step = build_step(workload, device, is_digital=options.digital)
    batches = build_batches(images, workload.batch_size, device)
    for batch in batches[: WARMUP_STEPS[device]]:
        run_step(*batch)
    if options.growth:
        return f"{measure_memory_growth(run_step, batches, device) / MIB:9.1f} MiB"
    if options.memory:
        return f"{measure_step_bytes(model, run_step, batches[0], device) / MIB:9.1f} MiB"
    timed_step = capture_graph(run_step, batches[0]) if options.graph else run_step
    return f"{1e3 * measure_step_seconds(timed_step, batches, device):9.2f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--digital", action="store_true", help="run the unconverted network")
    parser.add_argument("--graph", action="store_true", help="replay the step as a CUDA graph")
    parser.add_argument("--memory", action="store_true", help="report one step's peak memory")
    parser.add_argument("--growth", action="store_true", help="report growth over 10,000 steps")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    train_set, _ = fashion_mnist.load(fashion_mnist.SAMPLE)
    names = options.names or [
        name for name, workload in WORKLOADS.items() if options.device in workload.default_devices
    ]
    for name in names:
        print(f"{name:<20}{measure_workload(WORKLOADS[name], train_set, options)}", flush=True)


if __name__ == "__main__":
    main()
