"""Seconds to convert, program and drift BERT-base.

ohmtorch run -m benchmarks.bert    # on ohmtorch
python -m benchmarks.bert          # on aihwkit, which must be installed
"""

import time

from aihwkit.nn.conversion import convert_to_analog
from aihwkit.simulator.configs import InferenceRPUConfig
from aihwkit.simulator.presets import StandardHWATrainingPreset
from transformers import AutoModel


def time_stages(digital_model, config):
    """Return the seconds of conversion, of programming and of drift."""
    start_time = time.perf_counter()
    model = convert_to_analog(digital_model, config).eval()
    converted_time = time.perf_counter()
    model.program_analog_weights()
    programmed_time = time.perf_counter()
    model.drift_analog_weights(3600.0)
    drifted_time = time.perf_counter()
    return (
        converted_time - start_time,
        programmed_time - converted_time,
        drifted_time - programmed_time,
    )


def main():
    digital_model = AutoModel.from_pretrained("google-bert/bert-base-uncased")
    for config in (InferenceRPUConfig(), StandardHWATrainingPreset()):
        durations = time_stages(digital_model, config)
        terms = " + ".join(f"{seconds:.1f}" for seconds in durations)
        print(f"{type(config).__name__}: {terms} = {sum(durations):.1f} s", flush=True)


if __name__ == "__main__":
    main()
