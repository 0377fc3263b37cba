"""One model for each checkpoint layout of aihwkit. This module runs on both packages."""

import functools

import torch
from aihwkit import nn as analog_nn
from aihwkit.inference import PCMLikeNoiseModel
from aihwkit.inference.compensation.drift import PerColumnDriftCompensation
from aihwkit.simulator import configs, presets
from aihwkit.simulator.tiles.transfer import TorchTransferTile
from torch import nn

INPUT = torch.arange(80.0, device="cpu").sin().view(4, 5, 2, 2) * 2
SPLIT_MAPPING = {"max_input_size": 20, "max_output_size": 2}
READOUT_VARIATIONS = {"out_noise_std": 0.2, "out_nonlinearity": 0.5, "out_nonlinearity_std": 0.3}
PCM_NOISE_MODEL = PCMLikeNoiseModel(prog_noise_scale=2.0, g_max=20.0)


def edit_config(config, **fields_by_group):
    for group, fields in fields_by_group.items():
        for name, value in fields.items():
            setattr(getattr(config, group), name, value)
    return config


def make_training_config(algorithm, **fields_by_group):
    device = configs.SoftBoundsReferenceDevice(dw_min=0.02, reference_std=0.1, write_noise_std=0.5)
    return edit_config(configs.build_config(algorithm, device), **fields_by_group)


def enable_ranges_and_scales(config, **mapping_fields):
    config.pre_post.input_range.enable = True
    config.pre_post.input_range.init_from_data = 2
    mapping = {"weight_scaling_omega": 0.8, "learn_out_scaling": True, **mapping_fields}
    return edit_config(config, mapping=mapping)


def make_torch_transfer_config(algorithm):
    config = configs.build_config(algorithm, configs.SoftBoundsReferenceDevice(dw_min=0.02))
    config.tile_class = TorchTransferTile
    config.device.units_in_mbatch = True
    return config


def make_linear_model(config, layer_class=analog_nn.AnalogLinear):
    layer = layer_class(20, 3, rpu_config=config)
    return analog_nn.AnalogSequential(nn.Flatten(), layer, nn.BatchNorm1d(3))


def make_training_model(algorithm, **fields_by_group):
    return make_linear_model(make_training_config(algorithm, **fields_by_group))


def make_conv_model(config, layer_class):
    return analog_nn.AnalogSequential(layer_class(5, 3, 3, padding=1, rpu_config=config))


class RecurrentModel(analog_nn.AnalogSequential):
    def __init__(self, cell, **options):
        super().__init__()
        config = configs.FloatingPointRPUConfig()
        self.rnn = analog_nn.AnalogRNN(cell, 2, 2, rpu_config=config, **options)

    def forward(self, x):
        return self.rnn(x.flatten(1, 2))[0]


#: By the name of the recorded checkpoint.
MODEL_FACTORIES = {
    **{
        algorithm: functools.partial(make_training_model, algorithm)
        for algorithm in ("sgd", "tiki-taka", "ttv2", "agad", "mp")
    },
    "one-sided": lambda: make_linear_model(presets.PCMPreset()),
    "floating-point": lambda: make_linear_model(configs.FloatingPointRPUConfig()),
    "periphery": lambda: make_training_model("sgd", forward=READOUT_VARIATIONS),
    "array": lambda: make_linear_model(
        enable_ranges_and_scales(
            make_training_config("c-ttv2"), max_input_size=7, max_output_size=2
        )
    ),
    "mapped-linear": lambda: make_linear_model(
        configs.SingleRPUConfig(), analog_nn.AnalogLinearMapped
    ),
    "analog-bias": lambda: make_training_model(
        "sgd", mapping={"digital_bias": False, "weight_scaling_omega": 0.5}
    ),
    "standard": lambda: make_linear_model(presets.StandardHWATrainingPreset()),
    "drifted": lambda: make_linear_model(
        enable_ranges_and_scales(
            configs.InferenceRPUConfig(noise_model=PCM_NOISE_MODEL), **SPLIT_MAPPING
        )
    ),
    "drifted-by-column": lambda: make_linear_model(
        configs.InferenceRPUConfig(drift_compensation=PerColumnDriftCompensation())
    ),
    "torch-tile": lambda: make_linear_model(
        enable_ranges_and_scales(
            edit_config(configs.TorchInferenceRPUConfig(), forward={"out_noise_std": 0.2}),
            weight_scaling_columnwise=True,
            out_scaling_columnwise=True,
        )
    ),
    "torch-transfer": lambda: make_linear_model(make_torch_transfer_config("c-ttv2")),
    "torch-agad": lambda: make_linear_model(make_torch_transfer_config("agad")),
    "convolution": lambda: make_conv_model(
        make_training_config("sgd", mapping=SPLIT_MAPPING), analog_nn.AnalogConv2d
    ),
    "mapped-convolution": lambda: make_conv_model(
        enable_ranges_and_scales(configs.InferenceRPUConfig(), **SPLIT_MAPPING),
        analog_nn.AnalogConv2dMapped,
    ),
    "lstm": lambda: RecurrentModel(analog_nn.AnalogLSTMCell, num_layers=2, bidir=True),
    "combined-lstm": lambda: RecurrentModel(analog_nn.AnalogLSTMCellCombinedWeight),
    "gru": lambda: RecurrentModel(analog_nn.AnalogGRUCell),
    "vanilla": lambda: RecurrentModel(analog_nn.AnalogVanillaRNNCell),
}


def make_model(layout_name):
    return MODEL_FACTORIES[layout_name]()


def disable_forward_noise(config):
    """Make the outputs deterministic, so that they can be compared between the packages."""
    if hasattr(config, "forward"):
        config.forward.is_perfect = True
