"""The time that slices, wires and circuit ADCs add to a read, and the time to solve the wires.

python -m benchmarks.circuit.read_overhead [cpu|cuda] [VARIANT ...]
"""

import argparse
import math
import statistics
from functools import partial

import torch

import ohmtorch
from benchmarks.timing import BenchmarkContext
from ohmtorch.circuit.wires import solve_effective_conductances
from ohmtorch.layout.tiling import Axis, Tiling

#: (layer size, batch size) for each device.
SHAPES = {"cpu": [(300, 16), (1000, 500)], "cuda": [(300, 16), (2048, 8192)]}
ROUND_COUNT = 8
CALLS_PER_ROUND = 5
DAC_MAGNITUDE_BITS = 6  # of the default DAC
WIRES = ohmtorch.WireParameter(r_row=1, r_column=1)
#: Keyword arguments of `InferenceRPUConfig`. Times are relative to the first selected variant.
VARIANTS = {
    "plain": {},
    "wires": {"wires": WIRES},
    **{
        f"{count} slices": {"slicing": ohmtorch.SlicingParameter(bits=9, slices=count)}
        for count in (2, 4, 8)
    },
    "2 offset slices": {"slicing": ohmtorch.SlicingParameter(8, 2, "Offset")},
    **{
        f"{math.ceil(DAC_MAGNITUDE_BITS / bits)} input slices": {
            "forward": ohmtorch.IOParameters(inp_slice_bits=bits)
        }
        for bits in (3, 1)
    },
    "SAR ADC": {"forward": ohmtorch.IOParameters(adc=ohmtorch.SARADC(8, 0.01))},
}


def build_read(device, layer_size, batch_size, config_fields):
    """Return a function that runs the forward pass of a programmed layer."""
    config = ohmtorch.InferenceRPUConfig(**config_fields)
    config.mapping.weight_scaling_omega = 1.0
    # The number of repeated reads under bound management would depend on the data.
    config.forward.bound_management = ohmtorch.BoundManagementType.NONE
    layer = ohmtorch.AnalogLinear(layer_size, layer_size, rpu_config=config).to(device).eval()
    layer.program_analog_weights()
    return partial(layer, torch.randn(batch_size, layer_size, device=device))


def time_reads(context, reads):
    """Return the median milliseconds of each read. The reads alternate within each round."""
    samples = {name: [] for name in reads}
    for _ in range(ROUND_COUNT):
        for name, read in reads.items():
            samples[name].append(1e3 * context.measure_seconds(read, CALLS_PER_ROUND))
    # The first round includes kernel compilation.
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def time_wire_solver(context):
    """Return the seconds to solve the wires of both arrays of a 512 × 512 tile."""
    conductances = 25 * torch.rand(2, 512, 512, device=context.device)
    axis = Axis((0, 512))

    def solve_wires():
        solve_effective_conductances(WIRES, conductances, Tiling(axis, axis))

    solve_wires()
    return context.measure_seconds(solve_wires, call_count=2)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", default="cpu", choices=list(SHAPES))
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    options = parser.parse_args()
    context = BenchmarkContext("ohmtorch", options.device)
    variant_names = options.variants or list(VARIANTS)
    for layer_size, batch_size in SHAPES[options.device]:
        reads = {
            name: build_read(options.device, layer_size, batch_size, VARIANTS[name])
            for name in variant_names
        }
        times = time_reads(context, reads)
        for name, milliseconds in times.items():
            ratio = milliseconds / times[variant_names[0]]
            print(
                f"{layer_size} × {layer_size}, batch {batch_size}, {name}: "
                f"{milliseconds:.3f} ms, {ratio:.2f}"
            )
    print(f"both arrays of a 512 × 512 tile: {time_wire_solver(context):.3f} s")


if __name__ == "__main__":
    main()
