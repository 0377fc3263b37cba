"""A direct use of a layer's `weight` is routed to the crossbar, or raises."""

import copy
import inspect
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import cpu_offload, hooks
from support import assert_near, make_perfect_io
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ohmtorch as om

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.filterwarnings("ignore:these stay digital"),
]
#: The crossbar multiplies its product by this, and a digital product lacks the factor.
GAIN = 3.0

# Each form is a forward pass that uses `layer.weight` directly.
ROUTABLE_FORMS = {
    "linear": lambda x, layer: functional.linear(x, layer.weight),
    "keywords": lambda x, layer: functional.linear(input=x, weight=layer.weight, bias=None),
    "T": lambda x, layer: x @ layer.weight.T,
    "t": lambda x, layer: torch.mm(x, layer.weight.t()),
    "transpose": lambda x, layer: x.matmul(layer.weight.transpose(-1, -2).contiguous()),
    "weight first": lambda x, layer: (layer.weight @ x.T).T,
    "cast": lambda x, layer: functional.linear(x.double(), layer.weight.double()).float(),
    "type_as": lambda x, layer: x @ layer.weight.type_as(x).mT,
    "reshapes": lambda x, layer: functional.linear(x, layer.weight.flatten().view(4, 4)),
    "einsum": lambda x, layer: torch.einsum("...i,oi->...o", x, layer.weight),
    "addmm": lambda x, layer: torch.addmm(x.new_zeros(4), x, layer.weight.T),
    "layer bias": lambda x, layer: functional.linear(x, layer.weight, layer.bias) - layer.bias,
    "other bias": lambda x, layer: functional.linear(x, layer.weight, x) - x,
}
UNROUTABLE_FORMS = {
    "concatenation": lambda x, layer: functional.linear(x, torch.cat([layer.weight] * 2)),
    "mask": lambda x, layer: functional.linear(x, layer.weight.tril()),
    "noise": lambda x, layer: x @ (layer.weight + torch.randn(4, 4, device=x.device)).T,
    "other shape": lambda x, layer: functional.linear(x.repeat(1, 2), layer.weight.view(2, 8)),
    "slice": lambda x, layer: functional.linear(x, layer.weight[:2]),
    "transposed product": lambda x, layer: x @ layer.weight,
    "tied decoder": lambda x, layer: layer(x) @ layer.weight,
    "edited copy": lambda x, layer: functional.linear(x, layer.weight.clone().mul_(2)),
    "detached": lambda x, layer: functional.linear(x, layer.weight.detach()),
    "elementwise": lambda x, layer: (x[:, None] * layer.weight).sum(2),
    "einsum": lambda x, layer: torch.einsum("bi,oi->bio", x, layer.weight),
}
HARMLESS_FORMS = {
    "dtype": lambda x, layer: x.to(layer.weight.dtype).type_as(layer.weight),
    "template": lambda x, layer: x + layer.weight.new_zeros(4),
    "penalty": lambda x, layer: x + 0 * layer.weight.square().sum(),
    "orthogonality": lambda x, layer: x + 0 * (layer.weight @ layer.weight.T).norm(),
}
FORMS = {"routable": ROUTABLE_FORMS, "unroutable": UNROUTABLE_FORMS, "harmless": HARMLESS_FORMS}


class Parent(nn.Module):
    """Applies `FORMS[kind][form]` to a child layer."""

    def __init__(self, kind, form):
        super().__init__()
        self.kind = kind
        self.form = form
        self.projection = nn.Linear(4, 4)

    def forward(self, x):
        return FORMS[self.kind][self.form](x, self.projection)


class Subclass(nn.Linear):
    """Applies `FORMS[kind][form]` to itself."""

    def __init__(self, kind, form):
        super().__init__(4, 4)
        self.kind = kind
        self.form = form

    def forward(self, x):
        return FORMS[self.kind][self.form](x, self)


def convert_with_gain(digital, **options):
    config = om.InferenceRPUConfig(forward=make_perfect_io())
    config.forward.out_scale = GAIN
    return om.convert_to_analog(digital, config, **options)


@pytest.mark.parametrize("model_class", [Parent, Subclass])
@pytest.mark.parametrize("form", ROUTABLE_FORMS)
def test_routable_form_uses_crossbar_in_every_call(device, model_class, form):
    digital = nn.Sequential(model_class("routable", form))
    model = convert_with_gain(digital)
    inputs = torch.randn(3, 4)
    unpickled = pickle.loads(pickle.dumps(model))
    # `model` appears twice, because only its first call is audited.
    for analog in model, model, copy.deepcopy(model), unpickled, model[0]:
        assert_near(analog(inputs), GAIN * digital(inputs))
    (analog_gradient,) = torch.autograd.grad(model(inputs).sum(), next(model.parameters()))
    (digital_gradient,) = torch.autograd.grad(digital(inputs).sum(), next(digital.parameters()))
    assert_near(analog_gradient, GAIN * digital_gradient)


@pytest.mark.parametrize("form", UNROUTABLE_FORMS)
def test_unroutable_form_raises_in_every_call_and_names_layer(device, form):
    model = convert_with_gain(nn.Sequential(Parent("unroutable", form)))
    for _ in range(2):
        with pytest.raises(om.ModuleError, match=r"0\.projection .* exclude_modules"):
            model(torch.randn(3, 4))


def test_unroutable_form_in_subclass_raises():
    with pytest.raises(om.ModuleError, match="AnalogSubclass"):
        convert_with_gain(Subclass("unroutable", "mask"))(torch.randn(3, 4))


@pytest.mark.parametrize("form", HARMLESS_FORMS)
def test_use_that_does_not_combine_weight_and_activation_is_accepted(form):
    model = convert_with_gain(nn.Sequential(Parent("harmless", form)))
    inputs = torch.randn(3, 4)
    assert_near(model(inputs), inputs)
    assert "forward" not in vars(model[0])


def test_call_in_worker_thread_is_audited():
    digital = Parent("routable", "T")
    inputs = torch.randn(3, 4)
    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(convert_with_gain(digital), inputs).result()
        assert_near(outputs, GAIN * digital(inputs))
        with pytest.raises(om.ModuleError, match="projection"):
            pool.submit(convert_with_gain(Parent("unroutable", "mask")), inputs).result()


class BranchingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4, bias=False)

    def forward(self, x, mask=None):
        if mask is not None:
            return functional.linear(x, self.head.weight * mask)
        return self.head(x) if self.training else x @ self.head.weight.T


def test_new_training_mode_or_optional_argument_is_audited():
    digital = BranchingModel()
    inputs = torch.randn(3, 4)
    model = convert_with_gain(digital)
    assert_near(model(inputs), GAIN * digital(inputs))
    assert_near(model.eval()(inputs), GAIN * digital(inputs))
    with pytest.raises(om.ModuleError, match="head"):
        model(inputs, mask=torch.ones(4, 4))
    assert inspect.signature(model.forward) == inspect.signature(digital.forward)
    assert "forward" not in vars(om.convert_to_digital(model))


def test_checkpoint_recomputation_is_routed():
    digital = Parent("routable", "T")
    inputs = torch.randn(3, 4, requires_grad=True)
    model = convert_with_gain(nn.Sequential(digital))
    model(inputs)
    outputs = checkpoint(model[0], inputs, use_reentrant=False)
    expected = GAIN * digital.projection.weight.sum(0)
    assert_near(torch.autograd.grad(outputs.sum(), inputs)[0], expected)


class InterruptingModule(nn.Module):
    def forward(self, x):
        raise KeyboardInterrupt


def test_keyboard_interrupt_leaves_no_torch_function_mode_active():
    model = convert_with_gain(nn.Sequential(nn.Linear(4, 4), InterruptingModule()))
    inputs = torch.randn(3, 4)
    with pytest.raises(KeyboardInterrupt):
        model(inputs)
    assert not torch.overrides.has_torch_function((inputs,))


def test_digital_module_with_tied_weight_stays_digital():
    digital = nn.Sequential(nn.Embedding(4, 4), Parent("harmless", "dtype"), nn.Linear(4, 4))
    digital[0].weight = digital[2].weight = digital[1].projection.weight
    model = convert_with_gain(digital, exclude_modules=["2"])
    model[1].projection(torch.ones(4))
    tokens = torch.tensor([0, 3])
    # The model never calls the analog layer, so the digital product may have been meant for it.
    with pytest.raises(om.ModuleError, match="projection"):
        model(tokens)
    digital[1] = digital[1].projection
    digital[1].bias.data.zero_()
    expected = digital[2](GAIN * digital[:2](tokens))
    model = convert_with_gain(digital.append(Parent("harmless", "dtype")), exclude_modules=["2"])
    assert_near(model(tokens), expected)


def test_product_that_omits_analog_bias_raises():
    config = om.InferenceRPUConfig(mapping=om.MappingParameter(digital_bias=False))
    with pytest.raises(om.ModuleError, match="projection"):
        om.convert_to_analog(Parent("routable", "T"), config)(torch.randn(3, 4))


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="needs a newer PyTorch")
def test_linear_cross_entropy_is_routed():
    digital = nn.LinearCrossEntropyLoss(4, 5, label_smoothing=0.1)
    inputs = torch.randn(3, 4)
    targets = torch.tensor([0, 4, 2])
    assert_near(convert_with_gain(digital)(inputs, targets), digital(GAIN * inputs, targets))


def test_attention_with_custom_forward_stays_digital_including_out_proj():
    class Attention(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    digital = nn.Sequential(Attention(4, 2))
    inputs = torch.randn(3, 4)
    with pytest.warns(om.OhmtorchWarning, match="out_proj"):
        assert_near(convert_with_gain(digital)(inputs), digital(inputs))


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_layer_with_accelerate_hooks_uses_crossbar(device, is_offloaded):
    digital = nn.Sequential(nn.Linear(4, 4, bias=False))
    inputs = torch.randn(3, 4)
    expected = digital(inputs)
    if is_offloaded:
        cpu_offload(digital.cpu(), torch.device(inputs.device))
    else:
        hooks.add_hook_to_module(digital[0], hooks.AlignDevicesHook(inputs.device))
    model = convert_with_gain(digital).eval()
    for _ in range(2):
        assert_near(model(inputs), GAIN * expected)
    if is_offloaded:
        with pytest.raises(om.ModuleError, match="offloading"):
            model.drift_analog_weights(1.0)
    else:
        assert_near(om.convert_to_digital(model)(inputs), GAIN * expected)


def test_forward_instance_attribute_is_routed_or_raises():
    digital = nn.Linear(4, 4, bias=False)
    inputs = torch.randn(3, 4)
    expected = GAIN * digital(inputs)
    digital.forward = types.MethodType(lambda layer, x: x @ layer.weight.T, digital)
    assert_near(convert_with_gain(digital)(inputs), expected)
    digital.forward = lambda x: x @ digital.weight.T  # a copy still refers to the original
    with pytest.raises(om.ModuleError, match="never reads its crossbar"):
        convert_with_gain(digital)(inputs)


class TransposedProductModel(nn.Module):
    def __init__(self, is_masked=False):
        super().__init__()
        self.head = nn.Linear(4, 4)
        self.is_masked = is_masked

    def forward(self, x):
        weight = self.head.weight.tril() if self.is_masked else self.head.weight
        return x @ weight.to(x.dtype).T


@pytest.mark.parametrize("is_called_first", [False, True])
def test_compiled_model_routes_routable_form(is_called_first):
    digital = nn.Sequential(TransposedProductModel(), Subclass("routable", "T"))
    model = convert_with_gain(digital)
    inputs = torch.randn(3, 4)
    if is_called_first:
        model(inputs)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_near(compiled(inputs), GAIN**2 * digital(inputs))


def test_compiled_model_raises_for_unroutable_form():
    compiled = torch.compile(
        convert_with_gain(TransposedProductModel(is_masked=True)), backend="aot_eager"
    )
    with pytest.raises(om.ModuleError, match="exclude_modules"):
        compiled(torch.randn(3, 4))
