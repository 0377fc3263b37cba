"""Cases over batch sizes, layer sizes and types, precisions and optimizers, and their scaling."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from aihwkit.nn import AnalogLSTMCell, AnalogRNN
from aihwkit.simulator.configs import TorchInferenceRPUConfig
from torch import nn

from benchmarks.configs import override_fields
from benchmarks.suite.steps import (
    PCM,
    PULSED,
    TTV2,
    build_inference_step,
    build_step_for_model,
    build_tile_step,
    build_training_step,
    make_linear_factory,
    make_mlp_factory,
)
from benchmarks.timing import make_timed_case, measure_peak_bytes


class Mode(NamedTuple):
    """The kind of step, and the hardware that it runs on."""

    build_step: Callable[..., Callable[[], object]]
    config_factory: Callable[[], object]


class Problem(NamedTuple):
    """A network and the shape of its input."""

    network_factory: Callable[[], nn.Module]
    input_shape: tuple[int, ...]


SMALL_MLP = make_mlp_factory(300, 200, 50)
MODES = {
    "sgd": Mode(build_training_step, PULSED),
    "ttv2": Mode(build_training_step, TTV2),
    "infer": Mode(build_inference_step, PCM),
}


def make_mode_cases(problems, mode_names=("sgd", "infer"), **fields_by_group):
    """Return a case for each problem and mode. `fields_by_group` overrides config fields."""
    cases = {}
    for name, problem in problems.items():
        for mode_name in mode_names:
            mode = MODES[mode_name]
            config_factory = override_fields(mode.config_factory, **fields_by_group)
            cases[f"{name}-{mode_name}"] = make_timed_case(
                mode.build_step, problem.network_factory, config_factory, problem.input_shape
            )
    return cases


def build_lstm_step(context, config_factory, width, length, batch_size, is_training=True):
    """aihwkit does not convert `nn.LSTM`, so both analog packages use its `AnalogRNN`."""
    if context.is_digital:
        model = nn.LSTM(width, width)
    else:
        model = AnalogRNN(AnalogLSTMCell, width, width, rpu_config=config_factory())
    model = model.to(context.device)
    inputs = torch.randn(length, batch_size, width).to(context.device)
    if is_training:
        return build_step_for_model(context, model, inputs)
    return torch.no_grad()(partial(model.eval(), inputs))


class Decoder(nn.Module):
    """A transformer block that generates tokens autoregressively, with a key-value cache."""

    def __init__(self, width):
        super().__init__()
        self.qkv_projection = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.feed_forward = make_mlp_factory(width, 4 * width, width)()
        self.norm = nn.LayerNorm(width)

    def forward(self, token, token_count=12):
        keys = values = token[:, :0]
        for _ in range(token_count):
            query, key, value = self.qkv_projection(token).chunk(3, dim=2)
            keys = torch.cat([keys, key], dim=1)
            values = torch.cat([values, value], dim=1)
            attention_output = nn.functional.scaled_dot_product_attention(query, keys, values)
            token = token + self.output_projection(attention_output)
            token = self.norm(token + self.feed_forward(token))
        return token


def make_generation_case(width, batch_size):
    return make_timed_case(
        build_inference_step, partial(Decoder, width), PCM, (batch_size, 1, width)
    )


def make_scaling_case(mode, small_problem, large_problem):
    """Return a case that measures the large problem, also relative to the small one."""

    def measure_problem(context, problem):
        step = mode.build_step(
            context, problem.network_factory, mode.config_factory, problem.input_shape
        )
        parameters = problem.network_factory().parameters()
        parameter_bytes = sum(parameter.nbytes for parameter in parameters)
        milliseconds = context.measure_median_ms(step)
        return milliseconds, parameter_bytes + measure_peak_bytes(step, context.device)

    def run_case(context):
        small_ms, small_bytes = measure_problem(context, small_problem)
        large_ms, large_bytes = measure_problem(context, large_problem)
        return {
            "ms": large_ms,
            "peak": large_bytes,
            "time growth": large_ms / small_ms,
            "memory growth": large_bytes / small_bytes,
        }

    return run_case


def make_linear_problem(batch_size=100, width=500):
    return Problem(make_linear_factory(width, width), (batch_size, width))


def make_conv_problem(batch_size=3, channels=24):
    network_factory = partial(nn.Conv2d, channels, channels, 3, padding=1)
    return Problem(network_factory, (batch_size, channels, 18, 18))


def make_tiling_cases():
    cases = {}
    problem = make_linear_problem(batch_size=40, width=1100)
    for tile_size in (64, 128, 256, 1024):
        mapping = {"max_input_size": tile_size, "max_output_size": tile_size}
        cases |= make_mode_cases({tile_size: problem}, mapping=mapping)
    return cases


BATCH_PROBLEMS = {
    batch_size: Problem(SMALL_MLP, (batch_size, 300)) for batch_size in (1, 7, 100, 1000, 4096)
}
SIZE_PROBLEMS = {
    f"{in_size}x{out_size}": Problem(make_linear_factory(in_size, out_size), (50, in_size))
    for in_size, out_size in [(9, 5), (513, 257), (3001, 11), (11, 3001), (1999, 1501)]
}
CONV_PROBLEMS = {
    "3x3": Problem(partial(nn.Conv2d, 40, 56, 3, padding=1), (6, 40, 15, 15)),
    "3x3-split": Problem(partial(nn.Conv2d, 160, 160, 3, padding=1), (6, 160, 7, 7)),
    "1x1": Problem(partial(nn.Conv2d, 96, 192, 1), (6, 96, 14, 14)),
    "strided": Problem(partial(nn.Conv2d, 3, 40, 7, stride=2, padding=3), (2, 3, 90, 90)),
    "dilated": Problem(partial(nn.Conv2d, 24, 24, 3, dilation=2), (6, 24, 21, 21)),
    "depthwise": Problem(partial(nn.Conv2d, 72, 72, 3, padding=1, groups=72), (6, 72, 14, 14)),
    "1d": Problem(partial(nn.Conv1d, 48, 80, 5), (6, 48, 250)),
    "3d": Problem(partial(nn.Conv3d, 10, 20, 3), (2, 10, 11, 11, 11)),
}
#: The second problem of each pair has ten times the batch size or ten times the weights.
SCALING_PROBLEMS = {
    "linear-batch": (make_linear_problem(), make_linear_problem(batch_size=1000)),
    "linear-weights": (make_linear_problem(), make_linear_problem(width=1581)),
    "conv-batch": (make_conv_problem(), make_conv_problem(batch_size=30)),
    "conv-weights": (make_conv_problem(), make_conv_problem(channels=76)),
}
HALF_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
#: Of aihwkit's two engines, only the PyTorch one supports half precision.
HALF_PRECISION_MODES = {
    "sgd": Mode(build_training_step, PULSED),
    "hardware-aware": Mode(build_training_step, TorchInferenceRPUConfig),
    "infer": Mode(build_inference_step, TorchInferenceRPUConfig),
}
#: aihwkit applies none of these to its pulsed weights, but they are common in training scripts.
OPTIMIZER_OPTIONS = {
    "adam": {"use_adam": True, "lr": 1e-3},
    "momentum": {"momentum": 0.9, "weight_decay": 1e-4},
    "clipping": {"clip_norm": True},
}
#: (tile method, config factory) by name.
TILE_OPERATIONS = {
    "forward": ("forward", PULSED),
    "backward": ("backward", PULSED),
    "update": ("update", PULSED),
    "update-ttv2": ("update", TTV2),
}

GROUPS = {
    "batch": make_mode_cases(BATCH_PROBLEMS, MODES),
    "size": make_mode_cases(SIZE_PROBLEMS),
    "tiling": make_tiling_cases(),
    "conv": make_mode_cases(CONV_PROBLEMS, MODES),
    "sequence": {
        "lstm-small-sgd": make_timed_case(
            build_lstm_step, PULSED, width=48, length=30, batch_size=4
        ),
        "lstm-large-sgd": make_timed_case(
            build_lstm_step, PULSED, width=320, length=20, batch_size=24
        ),
        "lstm-ttv2": make_timed_case(build_lstm_step, TTV2, width=120, length=20, batch_size=12),
        "lstm-infer": make_timed_case(
            build_lstm_step, PCM, width=120, length=20, batch_size=12, is_training=False
        ),
        "generate-small": make_generation_case(width=96, batch_size=1),
        "generate-large": make_generation_case(width=640, batch_size=1),
        "generate-batch": make_generation_case(width=320, batch_size=8),
    },
    "precision": {
        **{
            f"{dtype_name}-{mode_name}": make_timed_case(
                mode.build_step, SMALL_MLP, mode.config_factory, (200, 300), dtype
            )
            for dtype_name, dtype in HALF_DTYPES.items()
            for mode_name, mode in HALF_PRECISION_MODES.items()
        },
        "autocast": make_timed_case(
            build_training_step, SMALL_MLP, TorchInferenceRPUConfig, (200, 300), autocast=True
        ),
    },
    "optimizer": {
        f"{name}-{mode_name}": make_timed_case(
            build_training_step, SMALL_MLP, MODES[mode_name].config_factory, (100, 300), **options
        )
        for name, options in OPTIMIZER_OPTIONS.items()
        for mode_name in ("sgd", "ttv2")
    },
    "tile": {
        f"{name}-{size}-batch-{batch_size}": make_timed_case(
            build_tile_step, operation, size, batch_size, config_factory
        )
        for name, (operation, config_factory) in TILE_OPERATIONS.items()
        for size, batch_size in [(24, 1), (500, 1), (1000, 40)]
    },
    "scaling": {
        f"{name}-{mode_name}": make_scaling_case(MODES[mode_name], small_problem, large_problem)
        for name, (small_problem, large_problem) in SCALING_PROBLEMS.items()
        for mode_name in ("sgd", "infer")
    },
}
