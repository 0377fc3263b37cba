"""Scenarios of programming, drift and hardware-aware training. See `scenarios` for the protocol."""

from functools import partial

import aihwkit
import torch
from aihwkit import inference
from aihwkit.inference.compensation import drift
from aihwkit.nn import AnalogLinear
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import configs, presets
from aihwkit.simulator.configs import WeightModifierType
from aihwkit.simulator.presets import web
from fidelity.measures import compute_moments, make_fixed_normal

DRIFT_TABLES = {
    "g_lst": [0.0, 10.0, 25.0],
    "nu_mean_lst": [0.08, 0.05, 0.03],
    "nu_std_lst": [0.03, 0.02, 0.01],
}


def make_pcm_factory(converter_class, *args, **kwargs):
    """Return a factory of PCM noise models with this conductance converter."""
    return lambda: inference.PCMLikeNoiseModel(g_converter=converter_class(*args, **kwargs))


NOISE_MODEL_FACTORIES = {
    "pcm": inference.PCMLikeNoiseModel,
    "custom drift": lambda: inference.CustomDriftPCMLikeNoiseModel(DRIFT_TABLES),
    "hermes": inference.HermesNoiseModel,
    "hermes, one device": lambda: inference.HermesNoiseModel(num_devices=1, g_max=8.0),
    "state independent": inference.StateIndependentNoiseModel,
    "wan": inference.ReRamWan2022NoiseModel,
    "cmo": lambda: inference.ReRamCMONoiseModel(acceptance_range=2),
    "three pairs": make_pcm_factory(
        inference.NPairConductanceConverter, [1.0, 2.0, 3.0], g_min=0.5
    ),
    "custom pair": make_pcm_factory(
        inference.CustomPairConductanceConverter,
        [1.0],
        [[0.0, 6.0, 12.0, 18.0, 24.0], [24.0, 18.0, 12.0, 6.0, 0.0]],
    ),
    "single device": make_pcm_factory(inference.SingleDeviceConductanceConverter, 25.0, 2.0),
}
COMPENSATION_CLASSES = (
    drift.GlobalDriftCompensationWithExactReference,
    drift.PerColumnDriftCompensation,
)
# For the same `res`, the rounding step of aihwkit's C++ tile is half that of its PyTorch tile and
# of ohmtorch. Only the real aihwkit has a `__file__`.
RESOLUTION_FACTOR = 2 if getattr(aihwkit, "__file__", None) else 1
MODIFIER_FIELDS = {
    "add": {"type": WeightModifierType.ADD_NORMAL, "std_dev": 0.1},
    "add, assumed size": {
        "type": WeightModifierType.ADD_NORMAL,
        "std_dev": 0.1,
        "rel_to_actual_wmax": False,
    },
    "multiply": {"type": WeightModifierType.MULT_NORMAL, "std_dev": 0.2},
    "round": {
        "type": WeightModifierType.DISCRETIZE,
        "res": 0.1 * RESOLUTION_FACTOR,
        "sto_round": True,
    },
    "round and add": {
        "type": WeightModifierType.DISCRETIZE_ADD_NORMAL,
        "res": 0.1 * RESOLUTION_FACTOR,
        "std_dev": 0.02,
    },
    "dorefa": {"type": WeightModifierType.DOREFA, "res": 0.2, "sto_round": True},
    "polynomial": {"type": WeightModifierType.POLY, "std_dev": 2.0},
    "programming": {
        "type": WeightModifierType.PROG_NOISE,
        "std_dev": 2.0,
        "coeffs": [0.26, 1.96, -1.17],
    },
    "drop": {"type": WeightModifierType.DROP_CONNECT, "pdrop": 0.2, "copy_last_column": True},
}


def build_layer(weights, config, torch_device):
    out_features, in_features = weights.shape
    layer = AnalogLinear(in_features, out_features, bias=False, rpu_config=config)
    layer.set_weights(weights)
    return layer.to(torch_device)


def measure_drift(noise_model_factory, compensation_class, torch_device):
    """Return the weight errors after programming and after a day, and the final output errors."""
    config = configs.InferenceRPUConfig(
        noise_model=noise_model_factory(), drift_compensation=compensation_class()
    )
    config.mapping.weight_scaling_omega = 1.0
    config.mapping.max_input_size = 16
    # Under this noise model aihwkit's drifted weights are too large by a factor that only the
    # compensation removes, so neither they nor a saturating readout can be compared.
    has_inflated_weights = noise_model_factory is inference.ReRamWan2022NoiseModel
    config.forward.is_perfect = has_inflated_weights
    weights = 0.25 * make_fixed_normal(24, 31) + 0.05
    inputs = make_fixed_normal(16, 31)
    layer = build_layer(weights, config, torch_device).eval()
    layer.program_analog_weights()
    statistics = compute_moments("programmed", layer.get_weights()[0] - weights)
    layer.drift_analog_weights(86400.0)
    if not has_inflated_weights:
        statistics |= compute_moments("drifted", layer.get_weights()[0] - weights)
    expected = inputs @ weights.T
    error = layer(inputs.to(torch_device)).detach().cpu() - expected
    return statistics | compute_moments("output", error) | {"gain": (error * expected).mean()}


def measure_modifier(modifier_fields, torch_device):
    """Return the errors of the weights that a forward pass in training mode reads."""
    config = configs.InferenceRPUConfig(modifier=configs.WeightModifierParameter(**modifier_fields))
    config.forward.is_perfect = True
    weights = 0.25 * make_fixed_normal(24, 32)
    if modifier_fields["type"] is WeightModifierType.MULT_NORMAL:
        # aihwkit has an additional factor, which is 1 if the largest magnitude is 1.
        weights /= weights.abs().max()
    layer = build_layer(weights, config, torch_device)
    identity = torch.eye(32, device=torch_device)
    optimizer = AnalogSGD(layer.parameters(), lr=1e-9)
    layer(identity).sum().backward()
    optimizer.step()  # aihwkit applies the modifier only after the first step.
    error = layer(identity).detach().cpu().T - weights
    return compute_moments("error", error) | {"gain": (error * weights).mean()}


def measure_hardware_aware_training(torch_device):
    """Return losses and final weights of a regression with noise, clipping and learned scales."""
    config = configs.TorchInferenceRPUConfig(mapping=presets.StandardHWATrainingPreset().mapping)
    config.forward.bound_management = configs.BoundManagementType.NONE
    config.modifier.type = WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.1
    config.clip.type = configs.WeightClipType.LAYER_GAUSSIAN
    config.clip.sigma = 1.8
    config.remap.type = configs.WeightRemapType.CHANNELWISE_SYMMETRIC
    # The shape selects the seed, so a ninth column makes these differ from the target.
    initial_weights = 0.3 * make_fixed_normal(6, 9)[:, :8]
    target_weights = 0.2 * make_fixed_normal(6, 8).to(torch_device)
    layer = build_layer(initial_weights, config, torch_device)
    optimizer = AnalogSGD(layer.parameters(), lr=0.3)
    statistics = {}
    for step, inputs in enumerate(make_fixed_normal(12, 12, 8).to(torch_device), start=1):
        optimizer.zero_grad()
        loss = (layer(inputs) - inputs @ target_weights.T).square().mean()
        loss.backward()
        optimizer.step()
        if step % 4 == 0:
            statistics[f"loss {step}"] = loss.detach().cpu()
    return statistics | compute_moments("weights", layer.get_weights()[0])


def measure_standard_mvm_error(torch_device):
    """Return the mean norm of a 512 × 512 tile's output error, over that of the exact output.

    This is the standard MVM error of Rasch et al., Nat. Commun. 14:5282, 2023.
    """
    config = presets.StandardHWATrainingPreset()
    config.pre_post.input_range.enable = False
    weights = 0.246 * make_fixed_normal(512, 512)
    inputs = torch.special.erf(make_fixed_normal(200, 512) / 2**0.5)  # uniform from -1 to 1
    layer = build_layer(weights, config, torch_device).eval()
    expected = inputs @ weights.T
    statistics = {}
    for name, drift_time in [("not programmed", None), ("1 s", 1.0), ("1 h", 3600.0)]:
        if drift_time is not None:
            layer.drift_analog_weights(drift_time)
        error = layer(inputs.to(torch_device)).detach().cpu() - expected
        statistics[name] = error.norm(dim=1).mean() / expected.norm(dim=1).mean()
    return statistics


SCENARIOS = {
    **{
        f"aging: {name}": partial(measure_drift, factory, inference.GlobalDriftCompensation)
        for name, factory in NOISE_MODEL_FACTORIES.items()
    },
    **{
        f"aging: {cls.__name__}": partial(measure_drift, NOISE_MODEL_FACTORIES["pcm"], cls)
        for cls in COMPENSATION_CLASSES
    },
    **{
        f"modifier: {name}": partial(measure_modifier, fields)
        for name, fields in MODIFIER_FIELDS.items()
    },
    "hardware-aware training": measure_hardware_aware_training,
    "standard error": measure_standard_mvm_error,
}
_CONFIG_CLASSES = (
    configs.InferenceRPUConfig,
    configs.TorchInferenceRPUConfig,
    configs.TorchInferenceRPUConfigIRDropT,
    presets.StandardHWATrainingPreset,
    presets.FloatingPointPreset,
    web.WebComposerInferenceRPUConfig,
    web.OldWebComposerInferenceRPUConfig,
)
DEFAULT_FACTORIES = {cls.__name__: cls for cls in _CONFIG_CLASSES}
