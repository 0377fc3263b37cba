"""Time and relative errors of `fit_measurements` for four fields of a soft-bounds device.

ohmtorch run -m benchmarks.analysis.fitting    # on ohmtorch
python -m benchmarks.analysis.fitting          # on aihwkit, which must be installed with lmfit
"""

import time

import numpy as np
from aihwkit.simulator.configs import SoftBoundsDevice
from aihwkit.utils.fitting import fit_measurements

TRUE_VALUES = {"dw_min": 0.02, "up_down": 0.2, "w_max": 0.8, "w_min": -1.1}
#: (initial value, minimum, maximum) of each fitted field.
SEARCH_RANGES = {
    "dw_min": (0.05, 0.001, 0.5),
    "up_down": (0.0, -0.9, 0.9),
    "w_max": (1.0, 0.1, 3.0),
    "w_min": (-1.0, -3.0, -0.1),
}


def simulate_responses(pulses):
    """Return the noisy read of a soft-bounds device before each pulse."""
    generator = np.random.default_rng(0)
    weights = [0.0]
    for pulse in pulses[:-1]:
        if pulse > 0:
            relative_step = 1
            bound = TRUE_VALUES["w_max"]
        else:
            relative_step = TRUE_VALUES["up_down"] - 1
            bound = TRUE_VALUES["w_min"]
        step = TRUE_VALUES["dw_min"] * relative_step * (1 - weights[-1] / bound)
        weights.append(weights[-1] + step * generator.normal(1, 0.3))
    return np.array(weights) + generator.normal(0, 0.02, len(weights))


def main():
    pulses = np.tile(np.repeat([1.0, -1.0], 250), 2)  # two cycles of 250 up and 250 down
    responses = simulate_responses(pulses)
    for ordinal in ("first", "second"):
        start_time = time.perf_counter()
        device = fit_measurements(SEARCH_RANGES, pulses, responses, SoftBoundsDevice())[1]
        seconds = time.perf_counter() - start_time
        relative_errors = {
            name: f"{getattr(device, name) / true_value - 1:+.1%}"
            for name, true_value in TRUE_VALUES.items()
        }
        print(f"{ordinal} call: {seconds:.3f} s", relative_errors)


if __name__ == "__main__":
    main()
