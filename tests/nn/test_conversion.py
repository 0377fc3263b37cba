"""The structure, the options, the warnings and the errors of `convert_to_analog`."""

import pickle

import pytest
import torch
from support import assert_near, make_noiseless_device, make_perfect_read_config
from torch import nn

import ohmtorch as om


class Network(nn.Module):
    """Has one layer under two names, and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 2, 3)
        self.hidden = nn.Linear(4, 4)
        self.hidden_alias = self.hidden
        self.head = nn.Linear(4, 2).requires_grad_(False)

    def forward(self, x):
        x = self.hidden(self.conv(x)).tanh()
        return self.head(self.hidden_alias(x))


def test_conversion_preserves_structure_and_outputs(device):
    digital = Network().double().eval()
    inputs = torch.randn(2, 1, 6, 6).double()
    digital.head.register_forward_hook(lambda module, args, output: 2 * output)
    analog = om.convert_to_analog(digital, make_perfect_read_config())
    assert_near(analog(inputs), digital(inputs), 1e-12)
    assert type(analog) is Network
    assert type(digital.conv) is nn.Conv2d
    assert [name for name, _ in analog.named_analog_layers()] == ["conv", "hidden", "head"]
    assert analog.hidden_alias is analog.hidden
    assert not analog.head.weight.requires_grad
    assert not any(module.training for module in analog.modules())


def test_unpickled_model_has_methods_bound_to_itself():
    analog = om.convert_to_analog(Network(), make_perfect_read_config())
    unpickled = pickle.loads(pickle.dumps(analog))
    zero_weights = {
        name: (0 * weight, bias) for name, (weight, bias) in unpickled.get_weights().items()
    }
    unpickled.set_weights(zero_weights)
    assert not unpickled.conv.weight.any()
    assert analog.conv.weight.all()


def test_per_layer_configs_and_excluded_modules():
    def select_config(name, module, config):
        config.forward.out_scale = 2 if name == "head" else 1
        return config

    analog = om.convert_to_analog(
        Network(),
        make_perfect_read_config(),
        specific_rpu_config_fun=select_config,
        exclude_modules=["hidden_alias"],
    )
    assert type(analog.hidden) is nn.Linear
    assert [layer.rpu_config.forward.out_scale for layer in analog.analog_layers()] == [1, 2]
    with pytest.raises(om.ModuleError, match="haed"):
        om.convert_to_analog(Network(), make_perfect_read_config(), exclude_modules=["haed"])


@pytest.mark.parametrize(
    ("patterns", "analog_names"),
    [
        (["*.mlp"], ["a.attention", "b.attention", "head[0]", "head0"]),
        ("a.*", ["b.attention", "b.mlp.0", "head[0]", "head0"]),
        (["*.mlp.*", "?.attention", "head[0]"], ["head0"]),
    ],
)
def test_excluded_modules_match_glob_patterns(patterns, analog_names):
    def make_block():
        return nn.ModuleDict({"attention": nn.Linear(2, 2), "mlp": nn.Sequential(nn.Linear(2, 2))})

    heads = {"head[0]": nn.Linear(2, 2), "head0": nn.Linear(2, 2)}
    digital = nn.ModuleDict({"a": make_block(), "b": make_block(), **heads})
    analog = om.convert_to_analog(digital, make_perfect_read_config(), exclude_modules=patterns)
    assert list(dict(analog.named_analog_layers())) == analog_names
    with pytest.raises(om.ModuleError, match=r"\*\.MLP"):
        om.convert_to_analog(digital, make_perfect_read_config(), exclude_modules=["*.MLP"])


def test_warnings_name_digital_and_clipped_layers():
    model = nn.ModuleDict(
        {"small": nn.Linear(9, 2), "large": nn.Linear(2, 2), "pairs": nn.Bilinear(2, 2, 2)}
    )
    nn.init.constant_(model["large"].weight, 2.0)
    config = make_perfect_read_config(make_noiseless_device(om.SoftBoundsDevice, write_noise_std=5))
    config.mapping.weight_scaling_omega = 0.0
    with pytest.warns(om.OhmtorchWarning) as records:
        om.convert_to_analog(model, config)
    digital_message, clipping_message = (str(record.message) for record in records)
    assert "pairs (Bilinear)" in digital_message
    assert "weights of large;" in clipping_message


def test_invalid_config_leaves_model_unchanged():
    model = Network()
    config = make_perfect_read_config()
    config.mapping = om.MappingParameter(digital_bias=False, max_output_size=3)
    with pytest.raises(om.ConfigError, match="hidden: digital_bias"):
        om.convert_to_analog(model, config, inplace=True)
    assert type(model.conv) is nn.Conv2d


def test_transformer_encoder_uses_crossbars_in_eval_mode():
    digital = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    analog = om.convert_to_analog(digital, om.RPUConfig(om.IdealDevice())).eval()
    inputs = torch.randn(2, 3, 8)
    padding_mask = torch.tensor([[False, False, True]] * 2)
    with torch.no_grad():
        first_outputs = analog(inputs, src_key_padding_mask=padding_mask)
        second_outputs = analog(inputs, src_key_padding_mask=padding_mask)
    assert not torch.equal(first_outputs, second_outputs)  # only a crossbar adds output noise
