"""Programs a 20 × 20 matrix by gradient descent on 20-state devices with an offset reference.

Rasch et al., "Fast and robust analog in-memory deep neural network training", Nat. Commun.
15:7133, 2024, Fig. 4, which takes its settings from Fig. 3. The sample count, the loss reduction
and the periphery are assumptions. See docs/algorithms.md for the claims that are not reproduced.
"""

import argparse
from statistics import fmean

import torch

import ohmtorch

MATRIX_SIZE = 20
ALGORITHMS = "sgd", "ttv2", "c-ttv2", "agad"
OFFSETS = 0.0, 0.1, 0.5
# Each algorithm's published claims, as predicates on its RMS errors in %, keyed by offset.
CLAIMS = {
    "sgd": {"SGD is over 25 %": lambda errors: errors[0.0] > 25},
    "ttv2": {
        "TTv2 is about 5 % without an offset": lambda errors: abs(errors[0.0] - 5) < 1.5,
        "TTv2 is about 9 % at 0.1": lambda errors: abs(errors[0.1] - 9) < 1.5,
    },
    "c-ttv2": {"c-TTv2 holds up to 0.5": lambda errors: max(errors.values()) < 1.5 * errors[0.0]},
    "agad": {
        "AGAD is independent of the offset": (
            lambda errors: max(errors.values()) < 1.2 * min(errors.values())
        ),
    },
}


def build_device(**fields):
    return ohmtorch.SoftBoundsReferenceDevice(
        dw_min=0.1,
        dw_min_dtod_log_normal=True,
        up_down_dtod=0.1,
        w_min=-1,
        w_max=1,
        subtract_symmetry_point=True,
        **fields,
    )


def build_tile(algorithm, offset, options):
    """`offset` is the standard deviation of the fast array's reference."""
    config = ohmtorch.build_config(algorithm, build_device(w_min_dtod=0, w_max_dtod=0))
    config.update.desired_bl = 5  # the maximum train length, l_max in the paper
    if algorithm != "sgd":
        compound = config.device
        compound.unit_cell_devices[0] = build_device(reference_std=offset)
        compound.fast_lr = 1  # the constant learning rate of the fast array, λ_A in the paper
        compound.auto_scale = False
        compound.auto_granularity = 200  # γ₀ in the paper
        compound.transfer_every = options.transfer_every  # n_s in the paper
    if algorithm == "c-ttv2":
        config.device.in_chop_random = options.random_chopping
    tile = ohmtorch.AnalogTile(MATRIX_SIZE, MATRIX_SIZE, config)
    tile.set_learning_rate(0.1)  # λ in the paper
    return tile


@torch.no_grad()
def measure_weight_error(algorithm, offset, seed, options):
    """The final RMS error in %. `seed` selects devices and noise; target and inputs are fixed."""
    generator = torch.Generator().manual_seed(0)
    target = 0.3 * torch.randn(MATRIX_SIZE, MATRIX_SIZE, generator=generator)
    inputs = torch.randn(options.samples, MATRIX_SIZE, generator=generator)
    torch.manual_seed(seed)
    tile = build_tile(algorithm, offset, options)
    divisor = MATRIX_SIZE if options.loss_reduction == "mean" else 1
    for input_vector in inputs:
        output_gradient = (tile(input_vector) - target @ input_vector) / divisor
        tile.update(input_vector, output_gradient)
    weight_error = tile.get_weights()[0] - target
    return 100 * weight_error.square().mean().sqrt().item()


def measure_mean_errors(algorithm, options):
    """The mean error over seeds, keyed by offset. SGD has no fast array, and so no offset."""
    seeds = range(1, options.seeds + 1)
    return {
        offset: fmean(measure_weight_error(algorithm, offset, seed, options) for seed in seeds)
        for offset in ([0.0] if algorithm == "sgd" else OFFSETS)
    }


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--samples", type=int, default=20_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--transfer-every", type=int, default=5, help="samples per column read")
    parser.add_argument("--random-chopping", action="store_true", help="for c-TTv2")
    parser.add_argument(
        "--loss-reduction", choices=["mean", "sum"], default="mean", help="over the outputs"
    )
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_options(arguments)
    print("RMS weight error in %, by the spread of the fast array's reference")
    print(f"{'':8}{''.join(f'{offset:>7}' for offset in OFFSETS)}")
    errors = {}
    for algorithm in options.algorithms:
        errors[algorithm] = measure_mean_errors(algorithm, options)
        columns = "".join(f"{error:7.1f}" for error in errors[algorithm].values())
        print(f"{algorithm:8}{columns}", flush=True)
    for algorithm in options.algorithms:
        for claim, predicate in CLAIMS[algorithm].items():
            print(f"{claim}: {'reproduced' if predicate(errors[algorithm]) else 'MISSED'}")
    return errors


if __name__ == "__main__":
    main()
