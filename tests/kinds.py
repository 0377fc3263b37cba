"""One config for each kind of crossbar, and small models that cover each kind of layer."""

import copy
import inspect
import warnings

import torch
from torch import nn

import ohmtorch as om


def _build_device():
    return om.SoftBoundsReferenceDevice(dw_min=0.02, w_min_dtod=0.05, w_max_dtod=0.05)


def _build_unit_cell_config(cls, device_count, **fields):
    devices = [_build_device() for _ in range(device_count)]
    return om.UnitCellRPUConfig(cls(unit_cell_devices=devices, **fields))


def _build_hardware_aware_config():
    config = om.StandardHWATrainingPreset()
    config.pre_post.input_range.init_from_data = 2
    return config


def _build_averaging_config():
    """A pulsed config with a running input scale, write noise, decay and a noise model."""
    config = om.SingleRPUConfig(om.LinearStepDevice(dw_min=0.02, write_noise_std=0.1, lifetime=99))
    config.device.w_min_dtod = 0.05
    config.device.w_max_dtod = 0.05
    config.forward.noise_management = om.NoiseManagementType.AVERAGE_ABS_MAX
    config.mapping.weight_scaling_omega = 0.5
    config.noise_model = om.PCMLikeNoiseModel()
    return config


_ALGORITHMS = ("sgd", "tiki-taka", "ttv2", "c-ttv2", "agad", "mp")
_CONFIGS = {
    **{name: om.build_config(name, _build_device) for name in _ALGORITHMS},
    "vector": om.build_config("sgd", _build_device, n_devices=2),
    "reference": _build_unit_cell_config(om.ReferenceUnitCell, device_count=2),
    "one-sided": _build_unit_cell_config(om.OneSidedUnitCell, device_count=1, refresh_every=2),
    "buffered": _build_unit_cell_config(om.BufferedTransferCompound, device_count=2),
    "averaging": _build_averaging_config(),
    "floating-point": om.FloatingPointRPUConfig(),
    "inference": om.InferenceRPUConfig(),
    "hardware-aware": _build_hardware_aware_config(),
}
CROSSBAR_KINDS = list(_CONFIGS)
#: Values for the settings fields that have no default.
REQUIRED_FIELD_VALUES = {
    "f_lst": [1.0, 3.0],
    "thresholds": [[0.1]],
    "g_lst": [[0.0, 0.0, 25.0], [25.0, 0.0, 0.0], [0.0, 0.0, 25.0], [25.0, 0.0, 0.0]],
    "custom_drift_model": {
        "g_lst": [0, 25],
        "nu_mean_lst": [0.08, 0.04],
        "nu_std_lst": [0.03, 0.01],
    },
}


def instantiate_settings(cls):
    """Instantiate a settings class. Fields without a default come from `REQUIRED_FIELD_VALUES`."""
    arguments = {
        name: REQUIRED_FIELD_VALUES[name]
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.default is parameter.empty
    }
    return cls(**arguments)


def make_config_for_kind(kind):
    """Return a new copy of the config for an entry of `CROSSBAR_KINDS`."""
    return copy.deepcopy(_CONFIGS[kind])


class DoublingLinear(nn.Linear):
    """A subclass of `nn.Linear` that overrides `forward` and uses its weight directly."""

    def forward(self, x):
        return 2 * nn.functional.linear(x, self.weight, self.bias)


class AllLayersModel(nn.Module):
    """A model with one layer of each kind. It maps (batch, 2, length) to (batch, 2)."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(2, 4, kernel_size=3, stride=2, padding=1, groups=2)
        self.up = nn.ConvTranspose1d(4, 4, kernel_size=1)
        self.attention = nn.MultiheadAttention(4, num_heads=2, batch_first=True)
        self.cell = nn.GRUCell(4, 3)
        self.head = DoublingLinear(3, 2)

    def forward(self, x):
        x = self.up(self.down(x).tanh()).mT
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(self.cell(x[:, -1], self.cell(x[:, 0])))


def make_small_model():
    """Build a model of a convolution and a linear layer. It maps (batch, 2, 4) to (batch, 2)."""
    return nn.Sequential(nn.Conv1d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2))


def make_converted_model(kind, make=make_small_model):
    """Convert the model `make()` for an entry of `CROSSBAR_KINDS`, ignoring warnings."""
    with warnings.catch_warnings(action="ignore", category=om.OhmtorchWarning):
        return om.convert_to_analog(make(), make_config_for_kind(kind))


def train_on_random_data(model, optimizer, steps=1, batch=3):
    """Run `steps` regression steps on random batches of size `batch` from PyTorch's generator."""
    parameter = next(model.parameters())
    for _ in range(steps):
        inputs = torch.randn(batch, 2, 4, device=parameter.device).to(parameter.dtype)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[..., 0]).square().mean()
        loss.backward()
        optimizer.step()


def copy_state_dict(model):
    """Return a CPU copy of the model's state dict."""
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def assert_exactly_equal(first, second):
    """Assert exact equality of tensors or of containers of tensors. NaN equals NaN."""
    torch.testing.assert_close(first, second, atol=0, rtol=0, equal_nan=True)
