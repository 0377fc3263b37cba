"""Seconds to program a 150 × 150 tile in a closed loop under `MixedPrecisionPCMPreset`.

ohmtorch run -m benchmarks.programming.closed_loop    # on ohmtorch
python -m benchmarks.programming.closed_loop          # on aihwkit, which must be installed
"""

import time

import torch
from aihwkit.simulator.presets import MixedPrecisionPCMPreset
from aihwkit.simulator.tiles import AnalogTile

TILE_SIZE = 150


def time_programming(target, max_iterations):
    """Return the seconds to program `target` into a new tile, and the mean absolute error."""
    tile = AnalogTile(TILE_SIZE, TILE_SIZE, MixedPrecisionPCMPreset())
    tile.set_weights(target)
    start_time = time.perf_counter()
    tile.program_weights(max_iter=max_iterations)
    seconds = time.perf_counter() - start_time
    return seconds, (tile.get_weights()[0] - target).abs().mean()


def main():
    torch.manual_seed(0)
    target = 0.25 * torch.randn(TILE_SIZE, TILE_SIZE)
    time_programming(target, max_iterations=3)  # compiles the kernels
    seconds, mean_error = time_programming(target, max_iterations=10_000)
    print(f"{seconds:.2f} s, mean error {mean_error:.3f}")


if __name__ == "__main__":
    main()
