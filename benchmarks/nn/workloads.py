"""The workloads of `benchmarks.nn.steps`. docs/performance.md describes them."""

import os
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aihwkit.simulator import configs, presets
from torch import nn

from benchmarks.configs import make_algorithm_factory, make_unit_cell_factory
from benchmarks.networks import Transformer, build_lenet, build_mlp, build_vgg

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


class Workload(NamedTuple):
    """A network on one kind of hardware.

    Attributes:
        network_factory: Returns the digital network.
        config_factory: Returns the analog config.
        batch_size: The images in one step.
        default_devices: The devices on which the workload runs if no workload is named.
        learning_rate: The rate of SGD, or None for inference after an hour of drift.
    """

    network_factory: Callable[[], nn.Module]
    config_factory: Callable[[], object]
    batch_size: int
    default_devices: tuple[str, ...]
    learning_rate: float | None = 0.05


def build_custom_rule_config():
    """Return Residual Learning v2 from the examples, with AGAD's train length. ohmtorch only."""
    example = runpy.run_path(str(EXAMPLES_DIRECTORY / "residual_learning.py"))
    config = make_unit_cell_factory(example["ResidualLearningV2"])()
    config.update.desired_bl = 5
    return config


def build_pcm_config():
    """With the environment variable TORCH_TILE set, aihwkit uses its PyTorch engine."""
    if "TORCH_TILE" in os.environ:
        config = configs.TorchInferenceRPUConfig()
    else:
        config = configs.InferenceRPUConfig()
    config.mapping.weight_scaling_omega = 1.0
    config.mapping.max_output_size = 0
    return config


def build_hwa_config():
    """Return the PCM config with weight noise in training, and without bound management."""
    config = build_pcm_config()
    config.forward.bound_management = configs.BoundManagementType.NONE
    config.modifier.type = configs.WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.05
    return config


SMALL_MLP = partial(build_mlp, 256, 128)
WIDE_1K_MLP = partial(build_mlp, 1024, 1024, 1024, activation=nn.ReLU)
WIDE_4K_MLP = partial(build_mlp, 4096, 4096, 4096, activation=nn.ReLU)
SMALL_TRANSFORMER = partial(Transformer, width=256, depth=2)
LARGE_TRANSFORMER = partial(Transformer, width=1024, depth=4)

SGD = make_algorithm_factory("sgd")
TTV2 = make_algorithm_factory("ttv2")
AGAD = make_algorithm_factory("agad")
STANDARD = presets.StandardHWATrainingPreset
OTHER_ALGORITHMS = {
    "vector": make_unit_cell_factory(configs.VectorUnitCell),
    "random": make_unit_cell_factory(
        configs.VectorUnitCell, update_policy=configs.VectorUnitCellUpdatePolicy.SINGLE_RANDOM
    ),
    "reference": make_unit_cell_factory(configs.ReferenceUnitCell),
    "one-sided": presets.PCMPreset,
    "tiki-taka": make_algorithm_factory("tiki-taka"),
    "buffered": make_unit_cell_factory(configs.BufferedTransferCompound),
}

CPU = ("cpu",)
GPU = ("cuda",)
WORKLOADS = {
    "mlp-sgd": Workload(SMALL_MLP, configs.SingleRPUConfig, 64, CPU + GPU),
    "mlp-ttv2": Workload(SMALL_MLP, TTV2, 64, CPU + GPU),
    "mlp-hwa": Workload(SMALL_MLP, build_hwa_config, 64, default_devices=()),
    "lenet-sgd": Workload(build_lenet, presets.ReRamSBPreset, 8, CPU + GPU, learning_rate=0.01),
    "lenet-ttv2": Workload(build_lenet, TTV2, 64, CPU + GPU),
    "mlp-agad-b10": Workload(SMALL_MLP, AGAD, 10, CPU + GPU),
    **{
        f"lenet-{name}": Workload(build_lenet, make_algorithm_factory(name), 64, CPU + GPU)
        for name in ("c-ttv2", "agad", "mp")
    },
    **{
        f"lenet-{name}": Workload(build_lenet, config_factory, 64, CPU)
        for name, config_factory in OTHER_ALGORITHMS.items()
    },
    "lenet-custom-rule": Workload(build_lenet, build_custom_rule_config, 64, default_devices=()),
    "wide1k-sgd": Workload(WIDE_1K_MLP, SGD, 256, CPU),
    "wide4k-sgd": Workload(WIDE_4K_MLP, SGD, 1024, GPU),
    "wide4k-ttv2": Workload(WIDE_4K_MLP, TTV2, 1024, GPU),
    "vgg-sgd-b8": Workload(build_vgg, SGD, 8, CPU),
    "vgg-sgd": Workload(build_vgg, SGD, 128, GPU),
    "vgg-ttv2": Workload(build_vgg, TTV2, 128, GPU),
    "vgg-agad": Workload(build_vgg, AGAD, 128, GPU),
    "vgg-infer-b16": Workload(build_vgg, build_pcm_config, 16, CPU, learning_rate=None),
    "vgg-infer": Workload(build_vgg, build_pcm_config, 512, GPU, learning_rate=None),
    "vgg-hwa-b16": Workload(build_vgg, build_hwa_config, 16, CPU, learning_rate=0.01),
    "vgg-hwa": Workload(build_vgg, build_hwa_config, 128, GPU, learning_rate=0.01),
    "vgg-standard-b16": Workload(build_vgg, STANDARD, 16, CPU, learning_rate=0.01),
    "vgg-standard": Workload(build_vgg, STANDARD, 128, GPU, learning_rate=0.01),
    "former-infer-256": Workload(SMALL_TRANSFORMER, STANDARD, 16, CPU, learning_rate=None),
    "former-infer": Workload(LARGE_TRANSFORMER, STANDARD, 256, GPU, learning_rate=None),
    "former-hwa-256": Workload(SMALL_TRANSFORMER, build_hwa_config, 16, CPU, learning_rate=0.01),
    "former-hwa": Workload(LARGE_TRANSFORMER, build_hwa_config, 256, GPU, learning_rate=0.01),
    "former-standard-256": Workload(SMALL_TRANSFORMER, STANDARD, 16, CPU, learning_rate=0.01),
    "former-standard": Workload(LARGE_TRANSFORMER, STANDARD, 256, GPU, learning_rate=0.01),
}
