"""Cases outside the training loop: construction, programming, checkpoints and process startup."""

import io
import os
import subprocess
import sys
import tempfile
from functools import partial

import torch
from aihwkit import inference
from aihwkit.inference.calibration import InputRangeCalibrationType, calibrate_input_ranges
from aihwkit.nn import AnalogLinear
from aihwkit.simulator import presets
from aihwkit.simulator.tiles import AnalogTile

from benchmarks.suite.steps import PCM, PULSED, STANDARD, TTV2, build_model, make_mlp_factory
from benchmarks.timing import make_timed_case

LARGE_MLP = make_mlp_factory(700, 1400, 700)
DEEP_MLP = make_mlp_factory(*[40] * 31)  # 30 layers of 40 × 40
CONFIGS = {"sgd": PULSED, "ttv2": TTV2, "pcm": PCM}
NOISE_MODELS = {
    "pcm": inference.PCMLikeNoiseModel,
    "hermes": inference.HermesNoiseModel,
    "state-independent": inference.StateIndependentNoiseModel,
    "reram-wan": inference.ReRamWan2022NoiseModel,
    "reram-cmo": inference.ReRamCMONoiseModel,
}
SECONDS_PER_DAY = 86400.0


def build_construction_step(context, config_factory, size):
    if context.is_digital:
        return lambda: torch.nn.Linear(size, size).to(context.device)
    return lambda: AnalogLinear(size, size, rpu_config=config_factory()).to(context.device)


def build_conversion_step(context, network_factory, config_factory):
    context.require_analog()
    digital_model = network_factory()
    return partial(build_model, context, lambda: digital_model, config_factory)


def build_programming_step(
    context, network_factory, config_factory, drift_time=None, noise_model_class=None
):
    """Return a step that drifts the model to `drift_time`, or reprograms it if that is None."""
    context.require_analog()
    config = config_factory()
    if noise_model_class:
        config.noise_model = noise_model_class()
    model = build_model(context, network_factory, lambda: config).eval()
    model.program_analog_weights()
    if drift_time is None:
        return model.program_analog_weights
    return partial(model.drift_analog_weights, drift_time)


def build_closed_loop_step(context, config_factory, size):
    context.require_analog()
    tile = AnalogTile(size, size, config_factory())
    target = 0.2 * torch.randn(size, size)
    if context.device == "cuda":
        tile = tile.cuda()

    def run_step():
        tile.set_weights(target)
        # The tolerance is unreachable, so both packages run all iterations.
        tile.program_weights(max_iter=50, tolerance=1e-9)

    return run_step


def build_calibration_step(context, calibration_type):
    context.require_analog()
    model = build_model(context, make_mlp_factory(300, 600, 100), STANDARD).eval()
    batches = [([inputs], {}) for inputs in torch.randn(6, 80, 300).to(context.device)]
    return partial(calibrate_input_ranges, model, calibration_type, batches)


def build_checkpoint_step(context, config_factory, operation):
    """`operation` is "save" or "load". The checkpoint is an in-memory file."""
    model = build_model(context, LARGE_MLP, config_factory)
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)

    def run_step():
        buffer.seek(0)
        if operation == "load":
            model.load_state_dict(torch.load(buffer, weights_only=False))
        else:
            torch.save(model.state_dict(), buffer)

    return run_step


IMPORT_STATEMENTS = {
    "ohmtorch": "import ohmtorch",
    "aihwkit": "import aihwkit.nn.conversion, aihwkit.optim, aihwkit.simulator.presets",
}
IMPORT_SCRIPT = """
import time, torch
start_time = time.perf_counter()
{import_statement}
print(time.perf_counter() - start_time)
"""
FIRST_STEP_SCRIPT = """
import torch
from benchmarks import timing
from benchmarks.suite import worker
worker.load_cases({context.package!r})
from benchmarks.suite import steps
context = timing.{context!r}
torch.optim.SGD([torch.zeros(1, device=context.device)])  # triggers PyTorch's lazy imports
layers = torch.nn.Conv2d(1, 6, 5), torch.nn.Flatten(), torch.nn.Linear(384, 10)

def run_first_step():
    network_factory = lambda: torch.nn.Sequential(*layers)
    step = steps.build_training_step(context, network_factory, steps.TTV2, (20, 1, 12, 12))
    step()

print(context.measure_seconds(run_first_step))
"""


def run_timing_script(source, **environment):
    """Run `source` in a new process. It must print a duration in seconds as its last word."""
    command = [sys.executable, "-W", "ignore", "-c", source]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)
    return {"ms": 1e3 * float(process.stdout.split()[-1])}


def measure_import(context):
    context.require_analog()
    source = IMPORT_SCRIPT.format(import_statement=IMPORT_STATEMENTS[context.package])
    return run_timing_script(source)


def measure_first_step_with_empty_cache(context):
    source = FIRST_STEP_SCRIPT.format(context=context)
    with tempfile.TemporaryDirectory() as cache_directory:
        return run_timing_script(
            source, NUMBA_CACHE_DIR=cache_directory, TRITON_CACHE_DIR=cache_directory
        )


def measure_first_step_with_filled_cache(context):
    source = FIRST_STEP_SCRIPT.format(context=context)
    if context.package == "ohmtorch":
        run_timing_script(source)  # fills the kernel cache
    return run_timing_script(source)


def make_build_cases():
    cases = {}
    for name, factory in CONFIGS.items():
        cases[f"construct-small-{name}"] = make_timed_case(build_construction_step, factory, 30)
        cases[f"construct-large-{name}"] = make_timed_case(build_construction_step, factory, 900)
        cases[f"convert-many-{name}"] = make_timed_case(build_conversion_step, DEEP_MLP, factory)
        cases[f"convert-large-{name}"] = make_timed_case(build_conversion_step, LARGE_MLP, factory)
    return cases


GROUPS = {
    "build": make_build_cases(),
    "programming": {
        **{
            f"{operation}-{name}": make_timed_case(
                build_programming_step, LARGE_MLP, PCM, drift_time, noise_model_class
            )
            for operation, drift_time in [("program", None), ("drift", SECONDS_PER_DAY)]
            for name, noise_model_class in NOISE_MODELS.items()
        },
        "program-many": make_timed_case(build_programming_step, DEEP_MLP, STANDARD),
        "drift-many": make_timed_case(build_programming_step, DEEP_MLP, STANDARD, SECONDS_PER_DAY),
        "closed-loop-sgd": make_timed_case(build_closed_loop_step, PULSED, size=200),
        "closed-loop-mp": make_timed_case(
            build_closed_loop_step, presets.MixedPrecisionPCMPreset, size=90
        ),
        "calibrate-quantile": make_timed_case(
            build_calibration_step, InputRangeCalibrationType.CACHE_QUANTILE
        ),
        "calibrate-moving-std": make_timed_case(
            build_calibration_step, InputRangeCalibrationType.MOVING_STD
        ),
    },
    "file": {
        f"{operation}-{name}": make_timed_case(build_checkpoint_step, config_factory, operation)
        for operation in ("save", "load")
        for name, config_factory in CONFIGS.items()
    },
    "start": {
        "import": measure_import,
        "first-step-empty-cache": measure_first_step_with_empty_cache,
        "first-step-filled-cache": measure_first_step_with_filled_cache,
    },
}
