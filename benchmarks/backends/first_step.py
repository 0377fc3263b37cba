"""Seconds from building the demo's network to the end of its first TTv2 step.

    python -m benchmarks.backends.first_step [cpu|cuda]

The step runs in a new process with an empty kernel cache, and then in another with that cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time


def time_first_step(device):
    import torch

    from ohmtorch.demo.training import BATCH_SIZE, build_model, build_runs

    pixels = torch.rand(BATCH_SIZE, 1, 28, 28, device=device)
    labels = torch.zeros(BATCH_SIZE, dtype=torch.long, device=device)
    import_start_time = time.perf_counter()
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer makes PyTorch import its compiler.
    step_start_time = time.perf_counter()
    ttv2_config = build_runs()[-1].config
    model = build_model(ttv2_config).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.nn.functional.cross_entropy(model(pixels), labels).backward()
    optimizer.step()
    getattr(torch, device).synchronize()
    step_seconds = time.perf_counter() - step_start_time
    import_seconds = step_start_time - import_start_time
    print(f"{step_seconds:.1f} s, after {import_seconds:.1f} s of PyTorch's imports")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--in-process", action="store_true", help="time one step here, with the current cache"
    )
    options = parser.parse_args()
    if options.in_process:
        time_first_step(options.device)
        return
    command = [sys.executable, "-W", "ignore", __file__, options.device, "--in-process"]
    with tempfile.TemporaryDirectory() as cache_directory:
        cache_variables = {"NUMBA_CACHE_DIR": cache_directory, "TRITON_CACHE_DIR": cache_directory}
        for cache_state in ("empty", "filled"):
            print(f"{cache_state} cache: ", end="", flush=True)
            subprocess.run(command, env=os.environ | cache_variables, check=True)


if __name__ == "__main__":
    main()
