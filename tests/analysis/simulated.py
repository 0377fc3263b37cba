"""Simulates pulse response measurements for the fitting tests."""

import torch

import ohmtorch as om
from ohmtorch.analysis.pulsing import (
    make_cycle_directions,
    make_pulsed_tile,
    simulate_pulse_response,
)


def simulate_traces(device, device_count, pulse_count, read_noise, cycle_count=3):
    """Return traces in units of the weight, and the hidden parameters of the simulated cells.

    Each cycle has `pulse_count` up pulses, followed by as many down pulses.
    """
    directions = make_cycle_directions(cycle_count, pulse_count).astype(int)
    with om.use_backend("torch"):
        tile = make_pulsed_tile(device, device_count)
        weights = simulate_pulse_response(tile, directions)[..., 0]
    weights += read_noise * torch.randn(weights.shape).numpy()
    traces = [
        om.PulseTrace(f"d{index}", directions, values) for index, values in enumerate(weights.T)
    ]
    hidden_parameters = {
        name: values.flatten().numpy() for name, values in tile.get_hidden_parameters().items()
    }
    return traces, hidden_parameters


def format_csv(traces):
    """Return CSV text in which the weights -1 and 1 are the conductances 20 and 80."""
    lines = ["device,pulse,conductance\n"]
    for trace in traces:
        for pulse, weight in zip(trace.pulses, trace.values, strict=True):
            lines.append(f"{trace.name},{pulse},{50 + 30 * weight:.4f}\n")
    return "".join(lines)
