"""With perfect reads, a converted model has the outputs and gradients of the digital model."""

import pickle
import warnings

import pytest
import torch
import torchvision
import transformers
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_perfect_io,
    run_optimizer_step,
)
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves

import ohmtorch as om


def make_scaled_config():
    mapping = om.MappingParameter(weight_scaling_omega=0.8, max_input_size=200)
    return make_inference_config(mapping=mapping)


def is_float_tensor(value):
    return torch.is_tensor(value) and value.is_floating_point()


def compute_float_outputs(model, *args):
    """Call `model`, and return the floating-point tensors in its possibly nested result."""
    return [leaf for leaf in tree_leaves(model(*args)) if is_float_tensor(leaf)]


def compute_first_output(model, *args):
    return compute_float_outputs(model, *args)[0]


def cast_to_double(value):
    """Cast the floating-point tensors in a nested tuple of arguments."""
    if isinstance(value, PackedSequence) or is_float_tensor(value):
        return value.double()
    if isinstance(value, tuple):
        return tuple(map(cast_to_double, value))
    return value


def assert_same_outputs_and_gradients(digital, analog, *args, tolerance=2e-5):
    """`tolerance` is relative to the largest magnitude of each tensor, if that exceeds 1."""

    def compute_outputs_and_gradients(model):
        outputs = compute_float_outputs(model, *args)
        parameters = [model.get_parameter(name) for name, _ in digital.named_parameters()]
        loss = sum(
            (output * torch.arange(output.numel()).view_as(output).sin()).sum()
            for output in outputs
        )
        return [*outputs, *torch.autograd.grad(loss, parameters, materialize_grads=True)]

    expected_tensors = compute_outputs_and_gradients(digital)
    actual_tensors = compute_outputs_and_gradients(analog)
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert_near(actual, expected, tolerance * max(1, expected.abs().max().item()))


class FunctionalConv2d(nn.Conv2d):
    def forward(self, x):
        x = nn.functional.pad(x, (0, 1, 0, 1))
        return nn.functional.conv2d(x, self.weight, self.bias, stride=2, dilation=(1, 2))


class ScaledLinear(nn.Linear):
    def forward(self, x, factor=2):
        return factor * super().forward(x)


class LinearSubclass(nn.Linear):
    pass


def draw_tensors(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


# Each case returns a digital layer and the positional arguments of one call.


def make_self_attention_case():
    layer = nn.MultiheadAttention(8, 2)
    inputs = torch.randn(3, 2, 8)
    return layer, (inputs, inputs, inputs)


def make_cross_attention_case():
    layer = nn.MultiheadAttention(
        8, 2, add_bias_kv=True, add_zero_attn=True, kdim=5, vdim=6, batch_first=True
    )
    query, key, value = draw_tensors((2, 3, 8), (2, 4, 5), (2, 4, 6))
    key_padding_mask = torch.tensor([[False, False, True, False], [False] * 4])
    need_weights = True
    attn_mask = torch.rand(4, 3, 4) < 0.3
    average_weights = False
    return layer, (query, key, value, key_padding_mask, need_weights, attn_mask, average_weights)


def make_transformer_case():
    model = nn.Transformer(
        d_model=8,
        nhead=2,
        num_encoder_layers=1,
        num_decoder_layers=1,
        dim_feedforward=16,
        dropout=0,
        batch_first=True,
    )
    source, target = draw_tensors((2, 3, 8), (2, 4, 8))
    source_mask = None
    target_mask = nn.Transformer.generate_square_subsequent_mask(4)
    return model, (source, target, source_mask, target_mask)


def make_packed_lstm_case():
    layer = nn.LSTM(5, 6, num_layers=2, bidirectional=True, proj_size=3)
    sequences = pack_padded_sequence(torch.randn(4, 3, 5), [2, 4, 3], enforce_sorted=False)
    initial_state = draw_tensors((4, 3, 3), (4, 3, 6))
    return layer, (sequences, initial_state)


LAYER_CASES = {
    "transposed 1-D": lambda: (
        nn.ConvTranspose1d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2, dilation=2),
        draw_tensors((4, 5)),
    ),
    "transposed 2-D": lambda: (
        nn.ConvTranspose2d(3, 2, (2, 3), stride=3),
        (torch.randn(2, 3, 2, 4), [7, 13]),
    ),
    "transposed 3-D": lambda: (
        nn.ConvTranspose3d(2, 2, 2, bias=False),
        draw_tensors((1, 2, 2, 3, 2)),
    ),
    "self-attention": make_self_attention_case,
    "unbatched attention": lambda: (
        nn.MultiheadAttention(8, 4, bias=False),
        draw_tensors((3, 8), (5, 8), (5, 8)),
    ),
    "cross-attention": make_cross_attention_case,
    "transformer": make_transformer_case,
    "lstm": make_packed_lstm_case,
    "gru": lambda: (
        nn.GRU(5, 6, num_layers=2, batch_first=True, bidirectional=True),
        draw_tensors((3, 4, 5)),
    ),
    "rnn": lambda: (nn.RNN(5, 6, nonlinearity="relu", bias=False), draw_tensors((4, 5), (1, 6))),
    "lstm cell": lambda: (nn.LSTMCell(5, 6), draw_tensors((3, 5))),
    "gru cell": lambda: (nn.GRUCell(5, 6), draw_tensors((3, 5), (3, 6))),
    "rnn cell": lambda: (nn.RNNCell(5, 6), draw_tensors((5,))),
    "hugging face": lambda: (transformers.Conv1D(3, 5), draw_tensors((2, 5))),
    "subclass": lambda: (LinearSubclass(5, 3), draw_tensors((2, 5))),
    "subclass with a forward": lambda: (ScaledLinear(5, 3), (torch.randn(2, 5), 3)),
    "subclass with a convolution": lambda: (FunctionalConv2d(2, 3, 2), draw_tensors((1, 2, 5, 6))),
}


@pytest.mark.filterwarnings("error::ohmtorch.OhmtorchWarning", "ignore:LSTM with projections")
@pytest.mark.parametrize("case_name", LAYER_CASES)
def test_layer_converts_to_analog_and_back(device, case_name):
    digital, args = LAYER_CASES[case_name]()
    for parameter in digital.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    analog = pickle.loads(pickle.dumps(om.convert_to_analog(digital, make_scaled_config())))
    assert_same_outputs_and_gradients(digital, analog, *args)

    cell_count = sum(tile.in_size * tile.out_size for tile in analog.analog_tiles())
    weight_count = sum(
        parameter.numel()
        for name, parameter in digital.named_parameters()
        if parameter.dim() > 1 and "weight" in name
    )
    assert cell_count == weight_count

    analog.eval().drift_analog_weights(1e4)
    new_digital, _ = LAYER_CASES[case_name]()
    restored = om.convert_to_analog(new_digital, make_scaled_config()).eval()
    restored.load_state_dict(analog.state_dict())
    drifted_digital = om.convert_to_digital(restored)
    assert type(drifted_digital) is type(digital)
    assert drifted_digital.state_dict().keys() == digital.state_dict().keys()
    drifted_output = compute_first_output(analog, *args)
    exact_output = compute_first_output(digital, *args)
    assert (drifted_output - exact_output).abs().max() > 1e-3
    assert_near(compute_first_output(drifted_digital, *args), drifted_output, 2e-5)

    restored.load_state_dict(digital.state_dict())
    assert_near(compute_first_output(restored.double(), *cast_to_double(args)), exact_output, 2e-5)


@pytest.mark.filterwarnings("error::ohmtorch.OhmtorchWarning", "ignore:LSTM with projections")
@pytest.mark.parametrize("case_name", ["transposed 1-D", "cross-attention", "lstm", "hugging face"])
def test_step_on_pulsed_devices_matches_digital_step(case_name):
    digital, args = LAYER_CASES[case_name]()
    config = om.SingleRPUConfig(
        device=make_noiseless_device(dw_min=1e-3),
        forward=make_perfect_io(),
        backward=make_perfect_io(),
    )
    config.update.pulse_type = om.PulseType.NONE_WITH_DEVICE
    analog = om.convert_to_analog(digital, config)
    for model in digital, analog:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run_optimizer_step(
            lambda args, model=model: compute_first_output(model, *args), optimizer, args
        )
    torch.testing.assert_close(om.convert_to_digital(analog).state_dict(), digital.state_dict())


SMALL_TRANSFORMER_FIELDS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
VOCABULARY_SIZE = 50


def make_vit_case():
    config = transformers.ViTConfig(image_size=32, **SMALL_TRANSFORMER_FIELDS)
    return transformers.ViTModel(config), torch.randn(2, 3, 32, 32)


def make_bert_case():
    config = transformers.BertConfig(vocab_size=VOCABULARY_SIZE, **SMALL_TRANSFORMER_FIELDS)
    return transformers.BertForMaskedLM(config), torch.randint(VOCABULARY_SIZE, (2, 7))


def make_gpt2_case():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE, n_embd=32, n_layer=2, n_head=4, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config), torch.randint(VOCABULARY_SIZE, (2, 7))


#: Each case returns a digital model and its input.
MODEL_CASES = {
    "resnet-50": lambda: (torchvision.models.resnet50(), torch.randn(1, 3, 32, 32)),
    "mobilenet": lambda: (
        torchvision.models.mobilenet_v2(width_mult=0.25),
        torch.randn(1, 3, 32, 32),
    ),
    "vit": make_vit_case,
    "bert": make_bert_case,
    "gpt-2": make_gpt2_case,
}


def convert_and_check_warnings(digital):
    """Convert a model, and assert that each matrix is analog or named in a warning."""
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        analog = om.convert_to_analog(digital, make_scaled_config())
    warning_text = "".join(str(record.message) for record in records)
    analog_weight_ids = {id(layer.weight) for layer in analog.analog_layers()}
    for name, parameter in analog.named_parameters():
        if parameter.dim() > 1 and id(parameter) not in analog_weight_ids:
            assert name.removesuffix(".weight") + " (" in warning_text
    return analog


@pytest.mark.filterwarnings("error::ohmtorch.OhmtorchWarning")
@pytest.mark.parametrize("case_name", MODEL_CASES)
def test_converted_architecture_matches_digital_model(case_name):
    digital, inputs = MODEL_CASES[case_name]()
    analog = convert_and_check_warnings(digital.eval())
    assert_same_outputs_and_gradients(
        digital.double(), analog.double(), cast_to_double(inputs), tolerance=1e-9
    )
    with torch.no_grad():
        expected = compute_first_output(digital.float(), inputs)
        actual = compute_first_output(analog.float(), inputs)
    assert_near(actual, expected, 1e-5 * expected.abs().max().item())


@torch.no_grad()
def test_converted_mask_rcnn_matches_digital_model():
    resnet = torchvision.models.resnet18().eval()
    backbone = nn.Sequential(*list(resnet.children())[:5])
    backbone.out_channels = 64
    anchor_generator = torchvision.models.detection.rpn.AnchorGenerator(
        sizes=((16, 32),), aspect_ratios=((1.0,),)
    )
    digital = torchvision.models.detection.MaskRCNN(
        backbone,
        num_classes=3,
        rpn_anchor_generator=anchor_generator,
        min_size=64,
        max_size=64,
        rpn_post_nms_top_n_test=4,
        box_score_thresh=0.0,
    ).eval()
    images = torch.rand(1, 3, 64, 64)
    actual = convert_and_check_warnings(digital)(images)
    expected = digital(images)
    assert len(expected[0]["masks"]) > 0
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_convert_to_digital_unties_weight_only_after_drift():
    digital, tokens = make_gpt2_case()
    analog = convert_and_check_warnings(digital.eval())
    undrifted = om.convert_to_digital(analog)
    assert undrifted.lm_head.weight is undrifted.transformer.wte.weight
    analog.drift_analog_weights(1e6)
    drifted = om.convert_to_digital(analog)
    assert torch.equal(drifted.transformer.wte.weight, digital.transformer.wte.weight)
    assert_near(drifted(tokens).logits, analog(tokens).logits)


def test_new_config_preserves_outputs_and_parameter_objects():
    layer = om.AnalogLinear(4, 3, rpu_config=om.StandardHWATrainingPreset())
    inputs = torch.rand(4)
    layer.rpu_config.forward.is_perfect = True
    layer.analog_module.out_scaling_alpha.data.uniform_(0.5, 2)
    expected_outputs = layer.eval()(inputs)
    old_parameters = list(layer.parameters())
    layer.replace_rpu_config(layer.rpu_config)
    assert all(new is old for new, old in zip(layer.parameters(), old_parameters, strict=True))
    assert_near(layer(inputs), expected_outputs)
    pulsed_config = om.SingleRPUConfig(make_noiseless_device(), make_perfect_io())
    pulsed_layer = om.convert_to_analog(layer, pulsed_config)
    assert isinstance(pulsed_layer.rpu_config, om.SingleRPUConfig)
    assert_near(pulsed_layer(inputs), expected_outputs)
