"""After any edit or replacement of a gradient, a step yields the weights of the digital layer."""

import copy
import ctypes
import functools
import warnings

import pytest
import torch
from support import (
    assert_near,
    make_linear_with_weights,
    make_noiseless_device,
    make_perfect_read_config,
)
from torch import nn, optim

import ohmtorch as om

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.filterwarnings("ignore::ohmtorch.OhmtorchWarning"),
]


def assign_data(gradient, value):
    gradient.data = value


def divide_data(gradient):
    gradient.data /= 4


def edit_assigned_tensor(gradient):
    value = torch.ones(gradient.shape, device=gradient.device)
    gradient.data = value
    value.mul_(3)


def edit_detached_alias(gradient):
    alias = gradient.detach()
    gradient.data = torch.ones(gradient.shape, device=gradient.device)
    alias.zero_()


def edit_view_after_scaling(gradient):
    view = gradient[0]
    gradient.mul_(2)
    view.zero_()


def write_address(gradient):
    ctypes.memset(gradient.data_ptr(), 0, 4)


#: Functions that modify a gradient in place.
EDITS = {
    "data assignment": lambda grad: assign_data(grad, torch.ones(grad.shape, device=grad.device)),
    "data assignment of a product": lambda grad: assign_data(grad, grad.data * 3),
    "data quotient": divide_data,
    "data method": lambda grad: grad.data.clamp_(-0.01, 0.01),
    "data view": lambda grad: grad.data[0].zero_(),
    "edit of the assigned tensor": edit_assigned_tensor,
    "edit of an old alias": edit_detached_alias,
    "scaling": lambda grad: grad.mul_(3),
    "scaling by a tensor": lambda grad: grad.div_(torch.tensor(3.0)),
    "zero": lambda grad: grad.zero_(),
    "copy": lambda grad: grad.copy_(torch.ones(grad.shape, device=grad.device)),
    "view": lambda grad: grad.view(-1)[:2].add_(1),
    "view after scaling": edit_view_after_scaling,
    "unsafe split": lambda grad: grad.unsafe_split(1)[0].zero_(),
    "set": lambda grad: grad.set_(torch.ones(grad.shape, device=grad.device)),
    "set as the source": lambda grad: torch.empty(0, device=grad.device).set_(grad).fill_(1),
    "index": lambda grad: grad.__setitem__(0, 1.0),
    "mask": lambda grad: grad.__setitem__(grad > 0, 0.0),
    "out": lambda grad: torch.mul(grad, 3, out=grad),
    "factory with out": lambda grad: torch.ones(grad.shape, out=grad),
    "initializer": lambda grad: nn.init.constant_(grad, 0.5),
    "foreach sum": lambda grad: torch._foreach_add_([grad], 1.0),
    "foreach copy": lambda grad: torch._foreach_copy_([grad], [torch.ones(grad.shape)]),
    "foreach scaling": lambda grad: torch._foreach_mul_([grad], 3.0),
    "foreach scaling by a list": lambda grad: torch._foreach_mul_([grad], [3.0]),
    "foreach zero": lambda grad: torch._foreach_zero_([grad]),
    "dlpack": lambda grad: torch.from_dlpack(grad).fill_(1),
    "storage": lambda grad: grad.untyped_storage().fill_(0),
    "numpy": lambda grad: grad.numpy().fill(1),
    "numpy of data": lambda grad: grad.data.numpy().fill(1),
    "address": write_address,
    "apply": lambda grad: grad.apply_(abs),
    "map": lambda grad: grad.map_(torch.ones(grad.shape), max),
}
CPU_EDITS = "numpy", "numpy of data", "address", "apply", "map"


def make_layers(digital_bias=True):
    config = om.FloatingPointRPUConfig()
    config.mapping.digital_bias = digital_bias
    digital = nn.Linear(4, 3)
    return om.convert_to_analog(digital, config), digital


def run_backward(layer):
    layer(torch.linspace(-1, 2, 8).view(2, 4)).sin().sum().backward()


def assert_equal_training(train_layer, digital_bias=True):
    analog, digital = make_layers(digital_bias)
    for layer in analog, digital:
        train_layer(layer, optim.SGD(layer.parameters(), 0.1))
    assert_near(analog.get_weights()[0], digital.weight)
    assert_near(analog.get_weights()[1], digital.bias)


@pytest.mark.parametrize("name", EDITS)
def test_edit_of_a_gradient_applies(device, name):
    if device == "cuda" and name in CPU_EDITS:
        pytest.skip("needs host memory")

    def train_layer(parameter_name, is_in_hook, layer, optimizer):
        parameter = getattr(layer, parameter_name)

        def edit_gradient(_=None):
            EDITS[name](parameter.grad)

        if is_in_hook:
            parameter.register_post_accumulate_grad_hook(edit_gradient)
        for _ in range(2):
            optimizer.zero_grad()
            run_backward(layer)
            if not is_in_hook:
                edit_gradient()
            optimizer.step()

    for is_in_hook in False, True:
        assert_equal_training(functools.partial(train_layer, "weight", is_in_hook))
        for parameter_name in "weight", "bias":
            train_with_edit = functools.partial(train_layer, parameter_name, is_in_hook)
            assert_equal_training(train_with_edit, digital_bias=False)


def train_with_tensor_hook(hook, parameter_name, layer, optimizer):
    getattr(layer, parameter_name).register_hook(hook)
    run_backward(layer)
    optimizer.step()


def train_in_backward(layer, _):
    def apply_gradient(optimizer, _parameter):
        optimizer.step()
        optimizer.zero_grad()

    for parameter in layer.parameters():
        optimizer = optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(functools.partial(apply_gradient, optimizer))
    run_backward(layer)
    run_backward(layer)


def train_with_persistent_view(layer, optimizer):
    run_backward(layer)
    view = layer.weight.grad[0]
    for _ in range(3):
        view.fill_(1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        run_backward(layer)


def train_with_bias_penalty(layer, optimizer):
    (layer(torch.ones(4)).sum() + layer.bias.square().sum()).backward()
    optimizer.step()


def train_after_discarding_bias_gradient(layer, optimizer):
    run_backward(layer)
    layer.bias.grad = None
    run_backward(layer)
    optimizer.step()


def train_with_scaled_weight_between_passes(layer, optimizer):
    run_backward(layer)
    layer.weight.grad.mul_(2)
    run_backward(layer)
    layer.bias.grad.mul_(2)
    optimizer.step()


def train_with_clip(clip, layer, optimizer):
    run_backward(layer)
    clip(layer)
    optimizer.step()


def train_with_scaler_and_clip(layer, _):
    optimizer = optim.SGD(layer.parameters(), 0.1, fused=True)
    scaler = torch.amp.GradScaler(layer.weight.device.type)
    scaler.scale(layer(torch.ones(4)).sum()).backward()
    layer.bias.grad.clamp_(max=1000)
    scaler.step(optimizer)


def train_with_gradients_of(source_config, layer, optimizer):
    source = nn.Linear(4, 3)
    source.load_state_dict({"weight": torch.ones(3, 4) / 8, "bias": torch.zeros(3)})
    source = om.convert_to_analog(source, source_config)
    run_backward(source)
    layer.weight.grad = source.weight.grad
    layer.bias.grad = source.bias.grad
    optimizer.step()


def make_config_with_analog_bias():
    config = om.FloatingPointRPUConfig()
    config.mapping.digital_bias = False
    return config


def make_config_with_input_range():
    config = make_perfect_read_config()
    config.pre_post.input_range.enable = True
    config.pre_post.input_range.init_from_data = 0
    return config


TRAINING_LOOPS = {
    **{
        f"{description} hook on {name}": functools.partial(train_with_tensor_hook, hook, name)
        for description, hook in {
            "new": lambda grad: grad.sign(),
            "scaling": lambda grad: grad.mul_(2),
        }.items()
        for name in ("weight", "bias")
    },
    "optimizer in backward": train_in_backward,
    "persistent view": train_with_persistent_view,
    "bias penalty": train_with_bias_penalty,
    "discarded bias gradient": train_after_discarding_bias_gradient,
    "scalings at different times": train_with_scaled_weight_between_passes,
    "scaler and clip": train_with_scaler_and_clip,
    **{
        name: functools.partial(train_with_clip, clip)
        for name, clip in {
            "norm": lambda layer: nn.utils.clip_grad_norm_(layer.parameters(), 0.1),
            "norm of weight": lambda layer: nn.utils.clip_grad_norm_(layer.weight, 0.1),
            "norm of bias": lambda layer: nn.utils.clip_grad_norm_(layer.bias, 0.1),
            "value": lambda layer: nn.utils.clip_grad_value_(layer.parameters(), 0.1),
        }.items()
    },
    **{
        f"moved from {name}": functools.partial(train_with_gradients_of, config)
        for name, config in {
            "a digital bias": om.FloatingPointRPUConfig(),
            "an analog bias": make_config_with_analog_bias(),
            "an input range": make_config_with_input_range(),
        }.items()
    },
}


@pytest.mark.parametrize("digital_bias", [True, False])
@pytest.mark.parametrize("name", TRAINING_LOOPS)
def test_training_loop_equals_digital_layer(device, name, digital_bias):
    assert_equal_training(TRAINING_LOOPS[name], digital_bias)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_analog_bias_keeps_in_memory_update_under_equal_scalings(device, is_compiled):
    config = make_perfect_read_config(
        make_noiseless_device(w_min=-9, w_max=9), pulse_type=om.PulseType.NONE_WITH_DEVICE
    )
    config.mapping.digital_bias = False
    digital = nn.Linear(4, 3)
    analog = om.convert_to_analog(digital, config)
    model = torch.compile(analog, backend="aot_eager") if is_compiled else analog
    for layer in model, digital:
        optimizer = optim.SGD(layer.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            run_backward(layer)
            run_backward(layer)
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
            for parameter in layer.parameters():
                parameter.grad.div_(torch.tensor(2.0))
            with warnings.catch_warnings(action="error", category=om.OhmtorchWarning):
                optimizer.step()  # The digital route would warn.
    assert_near(analog.weight, digital.weight)
    assert_near(analog.bias, digital.bias)


def test_tensor_hook_applies_to_compiled_layer(device):
    analog, digital = make_layers()
    for layer in torch.compile(analog, backend="aot_eager"), digital:
        train_with_tensor_hook(torch.sign, "weight", layer, optim.SGD(layer.parameters(), 0.1))
    assert_near(analog.weight, digital.weight)


def test_division_of_a_gradient_by_zero_gives_infinity():
    layer = make_linear_with_weights([[0.0]], make_perfect_read_config())
    layer(torch.ones(1)).backward()
    assert copy.deepcopy(layer.weight.grad.div_(0)).item() == torch.inf


def test_dlpack_capsule_of_a_sampled_gradient_raises():
    layer = make_linear_with_weights([[0.0]], make_perfect_read_config())
    layer(torch.ones(1)).backward()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(layer.weight.grad)
