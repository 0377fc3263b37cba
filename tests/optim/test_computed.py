"""Steps of pruned and parametrised layers."""

import pytest
import torch
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_perfect_read_config,
    run_optimizer_step,
)
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune

import ohmtorch as om

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning"),
]


class Triangular(nn.Module):
    def forward(self, weight):
        return weight.triu()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


def parametrize_with(module_class):
    return lambda layer: parametrize.register_parametrization(layer, "weight", module_class())


#: Reparametrizations whose sources can be changed to yield a clipped or decayed weight.
WRITABLE = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm hook": nn.utils.weight_norm,
    "weight_norm": parametrizations.weight_norm,
    "weight_norm of the entire matrix": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "mask": parametrize_with(Triangular),
    "invertible": parametrize_with(Doubled),
}
UNWRITABLE = {
    "spectral_norm hook": nn.utils.spectral_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "tanh": parametrize_with(nn.Tanh),
}
REPARAMETRIZATIONS = WRITABLE | UNWRITABLE


def make_clip_config():
    return make_inference_config(
        clip=om.WeightClipParameter(0.1, type=om.WeightClipType.FIXED_VALUE)
    )


def train_layer_pair(name, config, step_count=1):
    """Return an analog and a digital layer with reparametrization `name`, after the same steps."""
    digital = nn.Linear(4, 3)
    layers = om.convert_to_analog(digital, config), digital
    inputs = torch.randn(5, 4)
    for layer in layers:
        torch.manual_seed(1)
        REPARAMETRIZATIONS[name](layer)
        optimizer = optim.SGD(layer.parameters(), 0.05)
        for _ in range(step_count):
            run_optimizer_step(layer, optimizer, inputs)
    return layers


def read_weight(layer):
    """Return the weight that the forward pass applies."""
    return (layer.eval()(torch.eye(4)) - layer.bias).T


@pytest.mark.parametrize("config", [make_inference_config(), om.FloatingPointRPUConfig()])
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
def test_ideal_layer_trains_like_digital_layer(device, name, config):
    analog, digital = train_layer_pair(name, config, step_count=3)
    assert_near(read_weight(analog), read_weight(digital))


@pytest.mark.parametrize("name", WRITABLE)
def test_clip_applies_to_computed_weight(device, name):
    analog, digital = train_layer_pair(name, make_clip_config())
    expected = read_weight(digital).clamp(-0.1, 0.1)
    assert_near(analog.get_weights()[0], expected)
    assert_near(read_weight(analog), expected)


@pytest.mark.parametrize(
    "make_config", [lambda device: make_inference_config(device=device), make_perfect_read_config]
)
@pytest.mark.parametrize("name", WRITABLE)
def test_decay_applies_to_computed_weight(device, name, make_config):
    analog, digital = train_layer_pair(name, make_config(om.IdealDevice(lifetime=4)))
    assert_near(read_weight(analog), 0.75 * read_weight(digital))


def test_diffusion_leaves_pruned_weights_at_zero(device):
    analog, digital = train_layer_pair(
        "prune", make_inference_config(device=om.IdealDevice(diffusion=0.1))
    )
    has_diffused = (read_weight(analog) - read_weight(digital)).abs() > 1e-5
    assert has_diffused.equal(digital.weight_mask.bool())


@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
def test_remap_fills_the_range_and_keeps_the_function(device, name):
    config = make_inference_config()
    config.remap.type = om.WeightRemapType.LAYERWISE_SYMMETRIC
    analog, digital = train_layer_pair(name, config, step_count=2)
    expected = read_weight(digital)
    assert_near(read_weight(analog), expected)
    assert_near(analog.analog_module.mapping_scales, expected.abs().max())


@pytest.mark.parametrize("name", UNWRITABLE)
def test_clip_that_cannot_be_written_back_raises(device, name):
    with pytest.raises(om.ModuleError, match="cannot represent"):
        train_layer_pair(name, make_clip_config())


def test_clip_applies_to_pruned_analog_bias(device):
    config = make_clip_config()
    config.mapping.digital_bias = False
    layer = om.AnalogLinear(4, 2, rpu_config=config)
    prune.custom_from_mask(layer, "bias", torch.tensor([1.0, 0.0]))
    run_optimizer_step(layer, optim.SGD(layer.parameters(), 1.0), torch.ones(4))
    assert_near(layer(torch.zeros(4)), [-0.1, 0])
    assert_near(layer.weight, -0.1)


def test_learned_clip_bounds_survive_a_step(device):
    config = make_inference_config(
        clip=om.WeightClipParameter(type=om.WeightClipType.LEARNABLE_PER_CHANNEL)
    )
    layer = om.AnalogLinear(4, 3, rpu_config=config)
    WRITABLE["prune"](layer)
    layer(torch.ones(4))
    layer.analog_module.clip_bounds.data.fill_(0.01)
    run_optimizer_step(layer, optim.SGD([layer.weight_orig], 1.0), torch.ones(4))
    layer.weight_orig.grad.fill_(1)
    optim.SGD([layer.weight_orig], 1.0).step()
    assert_near(read_weight(layer), -0.01 * layer.weight_mask)


@pytest.mark.parametrize("name", ["prune", "weight_norm"])
def test_step_discards_programmed_state(device, name):
    layer = om.AnalogLinear(4, 3, rpu_config=make_inference_config())
    REPARAMETRIZATIONS[name](layer)
    expected = read_weight(layer).detach()
    layer.drift_analog_weights(3600.0)
    assert not read_weight(layer).allclose(expected, atol=1e-4)
    run_optimizer_step(layer, optim.SGD(layer.parameters(), 0.0), torch.ones(4))
    assert_near(read_weight(layer), expected)


@pytest.mark.parametrize("name", ["prune", "weight_norm", "spectral_norm hook"])
def test_step_of_pulsed_layer_raises_after_call_without_gradients(device, name):
    layer = om.AnalogLinear(4, 3, rpu_config=make_perfect_read_config(make_noiseless_device()))
    REPARAMETRIZATIONS[name](layer)
    for parameter in layer.parameters():
        parameter.grad = torch.ones_like(parameter)
    with torch.no_grad():
        layer(torch.ones(4))
    with pytest.raises(om.ModuleError, match="bypass the pulsed devices"):
        optim.SGD(layer.parameters()).step()
