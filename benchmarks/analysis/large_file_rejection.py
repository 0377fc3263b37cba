"""Seconds until `fit_device` rejects a file with too many devices; linear in the device count.

python -m benchmarks.analysis.large_file_rejection
"""

import contextlib
import tempfile
import timeit
from pathlib import Path

import ohmtorch

PULSES_PER_DEVICE = 20


def time_rejection(device_count, output_directory):
    path = Path(output_directory) / "pulses.csv"
    rows = [
        f"d{device_index},{1 if pulse_index < 10 else -1},{30 - abs(pulse_index - 10)}"
        for device_index in range(device_count)
        for pulse_index in range(PULSES_PER_DEVICE)
    ]
    path.write_text("\n".join(["device,pulse,conductance", *rows]))

    def fit_file():
        with contextlib.suppress(ohmtorch.MeasurementError):
            ohmtorch.fit_device(path, progress=False)
            raise AssertionError(f"a file with {device_count} devices was accepted")

    return min(timeit.repeat(fit_file, number=1, repeat=3))


def main():
    with tempfile.TemporaryDirectory() as output_directory:
        for device_count in (2500, 10_000):
            seconds = time_rejection(device_count, output_directory)
            print(f"fit_device, {device_count} devices: {seconds:.3f} s")


if __name__ == "__main__":
    main()
