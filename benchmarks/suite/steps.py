"""Builders of the steps that cases time. Networks and configs are passed as factories."""

import itertools
from functools import partial

import torch
from aihwkit.nn.conversion import convert_to_analog
from aihwkit.optim import AnalogAdam, AnalogSGD
from aihwkit.simulator import configs, presets
from aihwkit.simulator.tiles import AnalogTile
from torch import nn

from benchmarks.configs import make_algorithm_factory, override_fields

# Together, these two give about 0.03 pulses per cell and sample on the default device.
LEARNING_RATE = 0.05
OUTPUT_GRADIENT_STD = 1e-3
DEFAULT_DW_MIN = 0.001
#: The mean of |x·d| for independent standard normal x and d.
MEAN_ABS_PRODUCT = 0.64

PULSED = configs.SingleRPUConfig
TTV2 = make_algorithm_factory("ttv2")
STANDARD = presets.StandardHWATrainingPreset
PCM = override_fields(configs.InferenceRPUConfig, mapping={"weight_scaling_omega": 1.0})


def make_linear_factory(in_features, out_features):
    return partial(nn.Linear, in_features, out_features)


def make_mlp_factory(*sizes):
    def build_mlp():
        model = nn.Sequential()
        for in_features, out_features in itertools.pairwise(sizes):
            model.extend([nn.Linear(in_features, out_features), nn.Tanh()])
        return model

    return build_mlp


def build_model(context, network_factory, config_factory):
    """Return the network on the context's device, converted unless the context is digital."""
    model = nn.Sequential(network_factory())
    if not context.is_digital:
        model = convert_to_analog(model, config_factory())
    return model.to(context.device)


def build_inference_step(context, network_factory, config_factory, input_shape, dtype=None):
    """Return a forward pass. Under an inference config, the model has drifted for an hour."""
    model = build_model(context, network_factory, config_factory).eval()
    inference_classes = (configs.InferenceRPUConfig, configs.TorchInferenceRPUConfig)
    if not context.is_digital and isinstance(config_factory(), inference_classes):
        model.drift_analog_weights(3600.0)
    inputs = torch.randn(input_shape).to(context.device, dtype)
    if dtype:
        model = model.to(dtype)
    return torch.no_grad()(partial(model, inputs))


def build_training_step(
    context, network_factory, config_factory, input_shape, dtype=None, **options
):
    """Return a training step of a new model. `options` go to `build_step_for_model`."""
    model = build_model(context, network_factory, config_factory)
    inputs = torch.randn(input_shape).to(context.device, dtype)
    if dtype:
        model = model.to(dtype)
    return build_step_for_model(context, model, inputs, **options)


def build_step_for_model(
    context, model, inputs, use_adam=False, clip_norm=False, autocast=False, **optimizer_options
):
    """Return a function that runs the forward pass, the backward pass and the update."""
    if context.is_digital:
        optimizer_class = torch.optim.Adam if use_adam else torch.optim.SGD
    else:
        # aihwkit updates its tiles only under its analog optimizers.
        optimizer_class = AnalogAdam if use_adam else AnalogSGD
    optimizer = optimizer_class(model.parameters(), **({"lr": LEARNING_RATE} | optimizer_options))

    def run_forward():
        with torch.autocast(context.device, torch.bfloat16, enabled=autocast):
            outputs = model(inputs)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    inputs.requires_grad_()  # Otherwise the first layer could skip its backward read.
    with torch.no_grad():
        output_gradients = alternate_sign(OUTPUT_GRADIENT_STD * torch.randn_like(run_forward()))

    def run_step():
        optimizer.zero_grad()
        inputs.grad = None
        run_forward().backward(next(output_gradients))
        if clip_norm:
            # The limit is too high to reduce the number of pulses.
            nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()

    return run_step


def alternate_sign(gradient):
    """Cycle through ±`gradient`. Steps then cancel, so their cost is independent of their count."""
    return itertools.cycle([gradient, -gradient])


def build_tile_step(context, operation, size, batch_size, config_factory=PULSED, mean_pulses=0.03):
    """Return one "forward", "backward" or "update" call of a standalone `size` × `size` tile.

    An update requests about `mean_pulses` pulses per cell and sample.
    """
    inputs = torch.randn(batch_size, size).to(context.device)
    output_gradients = alternate_sign(torch.randn(batch_size, size).to(context.device))
    weight = torch.randn(size, size).to(context.device)
    learning_rate = mean_pulses * DEFAULT_DW_MIN / MEAN_ABS_PRODUCT
    if context.is_digital:
        if operation == "update":
            return lambda: weight.addmm_(next(output_gradients).T, inputs, alpha=-learning_rate)
        return partial(torch.mm, inputs, weight)
    tile = AnalogTile(size, size, config_factory())
    tile.set_weights(0.1 * weight.cpu())
    if context.device == "cuda":
        tile = tile.cuda()
    tile.set_learning_rate(learning_rate)
    if operation == "update":
        return lambda: tile.update(inputs, next(output_gradients))
    return torch.no_grad()(partial(getattr(tile, operation), inputs))
