"""The time of a small CPU training step outside its kernels, beside that of PyTorch's own share.

python -m benchmarks.launch.call_overhead

The network is the 784-256-128-10 perceptron, with pulsed SGD and batches of 64. The floor is the
same network with an `autograd.Function` for each layer that computes nothing. Rounds of the two
alternate, and each figure is a median.
"""

import itertools
import statistics
import time

import torch
from torch import nn

import ohmtorch
from ohmtorch.backends.cpu import launches

LAYER_SIZES = 784, 256, 128, 10
BATCH_SIZE = 64
ROUND_COUNT = 100
STEPS_PER_ROUND = 20


class KernelClock:
    """Sums the time spent in native kernel calls."""

    seconds = 0.0

    def wrap_function(self, function):
        def call_timed(*arguments):
            start_time = time.perf_counter()
            function(*arguments)
            self.seconds += time.perf_counter() - start_time

        return call_timed

    def install(self):
        run_batch, owner = launches.get_batch_runner()
        launches.get_batch_runner = lambda: (self.wrap_function(run_batch), owner)
        launches.run_in_parallel = self.wrap_function(launches.run_in_parallel)


class EmptyFunction(torch.autograd.Function):
    """Returns zeros. As under an in-memory update, the optimizer gets no weight gradient."""

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return x.new_zeros(len(x), len(weight))

    @staticmethod
    def backward(ctx, d):
        x, weight = ctx.saved_tensors
        x_gradient = torch.zeros_like(x) if ctx.needs_input_grad[0] else None
        return x_gradient, None, d.new_zeros(len(weight))


class EmptyLinear(nn.Linear):
    def forward(self, x):
        return EmptyFunction.apply(x, self.weight, self.bias)


def build_step(layer_class):
    layers = [nn.Flatten()]
    for in_size, out_size in itertools.pairwise(LAYER_SIZES):
        layers += [layer_class(in_size, out_size), nn.Sigmoid()]
    model = nn.Sequential(*layers[:-1])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    images = torch.rand(BATCH_SIZE, 1, 28, 28)
    labels = torch.randint(LAYER_SIZES[-1], (BATCH_SIZE,))

    def run_step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return run_step


def time_round(run_step, clock):
    """Return the milliseconds of one step outside kernels, and inside them."""
    clock.seconds = 0.0
    start_time = time.perf_counter()
    for _ in range(STEPS_PER_ROUND):
        run_step()
    total_seconds = time.perf_counter() - start_time
    scale = 1000 / STEPS_PER_ROUND
    return (total_seconds - clock.seconds) * scale, clock.seconds * scale


def main():
    clock = KernelClock()
    clock.install()
    steps = build_step(ohmtorch.AnalogLinear), build_step(EmptyLinear)
    rounds = [[time_round(step, clock) for step in steps] for _ in range(ROUND_COUNT)]
    outside = statistics.median(analog[0] for analog, _ in rounds)
    inside = statistics.median(analog[1] for analog, _ in rounds)
    floor = statistics.median(empty[0] for _, empty in rounds)
    print(f"in kernels {inside:.3f} ms, outside {outside:.3f} ms, floor {floor:.3f} ms")
    print(f"outside / floor: {outside / floor:.2f}")


if __name__ == "__main__":
    main()
