"""Every back end on irregular shapes, compared with PyTorch's layers and with plain loops."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shapes import convert_with_tile_limits, draw_layer_case
from support import (
    assert_near,
    get_weight_matrix,
    make_inference_config,
    make_noiseless_device,
    make_noiseless_io,
    make_perfect_read_config,
    run_optimizer_step,
)
from torch import nn

import ohmtorch as om
from ohmtorch.backends import get_backend, reference

#: The modules that split their work into chunks by `get_scratch_bytes`.
CHUNKING_MODULES = {
    "torch": [],
    "numba": ["ohmtorch.backends.cpu.pulse_update"],
    "triton": ["ohmtorch.backends.gpu.pulse_update", "ohmtorch.backends.gpu.mvm"],
}


def make_deterministic_io():
    """Return a readout with a DAC, noise management and bound management, but without noise."""
    return om.IOParameters(out_noise=0.0, out_res=-1, out_bound=0.7)


def make_output_gradient(y):
    """Return a gradient for `y` that consumes no random numbers."""
    return torch.arange(y.numel()).view_as(y).sin()


def assert_near_relative(actual, expected, tolerance):
    """`tolerance` is relative to the largest magnitude in `expected`, if that exceeds 1."""
    assert_near(actual, expected, tolerance * max(1, expected.abs().max().item()))


def split_into_groups(layer, activations):
    """Reshape a tensor with the layout of the layer's output to (group, vector, channel)."""
    if isinstance(layer, nn.Linear):
        return activations.reshape(1, -1, activations.shape[-1])
    grouped = activations.flatten(2).unflatten(1, (layer.groups, -1))
    return grouped.permute(1, 0, 3, 2).flatten(1, 2)


def extract_input_vectors(layer, x):
    """Return the vectors that the weight matrix of `layer` multiplies, as (group, vector, line)."""
    if isinstance(layer, nn.Linear):
        return split_into_groups(layer, x)
    unfold = copy.deepcopy(layer)  # a convolution with identity weights returns the patches
    identity = torch.eye(layer.weight[0].numel())
    unfold.weight = nn.Parameter(identity.repeat(layer.groups, 1).view(-1, *layer.weight.shape[1:]))
    unfold.bias = None
    return split_into_groups(layer, unfold(x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(draw_layer_case())
def test_perfect_mvm_equals_the_digital_layer(backend, case):
    digital, x, tile_limits = case
    analog = convert_with_tile_limits(digital, make_perfect_read_config(), tile_limits)

    def compute_output_and_gradients(layer):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    digital_results = compute_output_and_gradients(digital)
    analog_results = compute_output_and_gradients(analog)
    for actual, expected in zip(analog_results, digital_results, strict=True):
        assert_near_relative(actual, expected, 2e-5)


@pytest.mark.slow_to_interpret
@given(draw_layer_case())
def test_quantized_mvm_equals_the_reference_backend(backend, case):
    digital, x, tile_limits = case
    config = om.RPUConfig(om.IdealDevice(), make_deterministic_io(), make_deterministic_io())
    analog = convert_with_tile_limits(digital, config, tile_limits)

    def run_forward_and_backward():
        y = analog(x.requires_grad_())
        return y, *torch.autograd.grad(y, x, make_output_gradient(y))

    with om.use_backend("torch"):
        expected_results = run_forward_and_backward()
    for actual, expected in zip(run_forward_and_backward(), expected_results, strict=True):
        assert_near(actual, expected, 1e-4)


def apply_straight_through(value, forward_value):
    """Return `forward_value` with the gradient of `value`."""
    return value + (forward_value - value).detach()


def compute_differentiable_forward(digital, analog, x):
    """Compute the forward pass of `analog` in plain PyTorch, tile by tile, as (vector, output)."""
    io = analog.rpu_config.forward
    crossbar = analog.analog_module
    tiling = crossbar.plan.tiling
    weights = digital.weight.flatten(1)
    vectors = extract_input_vectors(digital, x)
    outputs_by_row_tile = {}
    for (row_tile, column_tile), (rows, columns) in tiling.list_blocks():
        input_range = crossbar.input_range[row_tile, column_tile].item()
        weight_scale = crossbar.mapping_scales[column_tile, rows]
        inputs = vectors[tiling.get_group_index(row_tile), :, columns]
        voltages = inputs.clamp(-input_range, input_range) / input_range / io.nm_thres
        voltages = apply_straight_through(voltages, (voltages / 0.25).round() * 0.25)
        voltages = voltages.clamp(-1.001, 1.001)
        voltages = apply_straight_through(voltages, voltages.clamp(-1, 1))
        voltages = voltages.where(inputs >= 0, voltages * (1 - io.inp_asymmetry))
        currents = voltages @ (weights[rows, columns].T / weight_scale)
        currents = currents.clamp(-io.out_bound, io.out_bound)
        outputs = currents * (io.out_scale * io.nm_thres * input_range * weight_scale)
        outputs = outputs * crossbar.out_scaling_alpha[column_tile, rows]
        outputs_by_row_tile[row_tile] = outputs_by_row_tile.get(row_tile, 0) + outputs
    bias = 0 if digital.bias is None else digital.bias
    return torch.cat([*outputs_by_row_tile.values()], 1) + bias


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.slow_to_interpret
@given(draw_layer_case())
def test_hardware_aware_gradients_equal_those_of_autograd(backend, case):
    digital, x, tile_limits = case
    io = make_noiseless_io(
        inp_res=8, out_bound=0.9, out_scale=1.5, inp_asymmetry=0.25, nm_thres=0.8
    )
    io.noise_management = om.NoiseManagementType.CONSTANT
    config = make_inference_config(io, mapping=om.StandardHWATrainingPreset().mapping)
    config.pre_post.input_range = om.InputRangeParameter(True, init_value=1.7, init_from_data=0)
    analog = convert_with_tile_limits(digital, config, tile_limits)
    output_scale = analog.analog_module.out_scaling_alpha
    output_scale.data.uniform_(0.5, 2)

    y = analog(x.requires_grad_())
    expected_y = compute_differentiable_forward(digital, analog, x)
    if not isinstance(digital, nn.Linear):
        y = y.movedim(1, -1)
    y = y.flatten(0, -2)
    d = torch.randn_like(y)
    gradients = torch.autograd.grad(y, [x, output_scale, *analog.parameters(recurse=False)], d)
    expected_gradients = torch.autograd.grad(
        expected_y, [x, output_scale, *digital.parameters()], d
    )
    for actual, expected in zip((y, *gradients), (expected_y, *expected_gradients), strict=True):
        assert_near_relative(actual, expected, 3e-5)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("min_output_count", [1, 10**6], ids=["both factors", "weights"])
@pytest.mark.parametrize(
    "nonidealities", [{}, {"ir_drop": 1.0, "ir_drop_g_ratio": 200.0, "inp_noise": 0.1}]
)
@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("is_convolution", [False, True], ids=["linear", "conv"])
def test_mvm_on_packed_operands_equals_the_fused_mvm(
    backend, monkeypatch, min_output_count, nonidealities, is_convolution
):
    if is_convolution:
        digital = nn.Conv2d(6, 10, 3, groups=2)
        x = torch.randn(2, 6, 6, 7, requires_grad=True)
        tile_limits = 20, 0
    else:
        digital = nn.Linear(70, 37)
        x = torch.randn(21, 70, requires_grad=True)
        tile_limits = 20, 20
    io = om.IOParameters(out_res=-1, out_bound=0.8, **nonidealities)
    analog = convert_with_tile_limits(digital, om.RPUConfig(om.IdealDevice(), io, io), tile_limits)

    def run_forward_and_backward():
        torch.manual_seed(0)
        y = analog(x)
        return y, *torch.autograd.grad(y, x, make_output_gradient(y))

    expected = run_forward_and_backward()
    monkeypatch.setattr("ohmtorch.backends.gpu.mvm._MIN_PACKED_VECTOR_COUNT", 1)
    monkeypatch.setattr(
        "ohmtorch.backends.gpu.mvm._MIN_PACKED_TILE_SIZES", (1, 1, min_output_count)
    )
    analog.analog_module.mark_state_changed()  # discards the cached launch lists
    torch.testing.assert_close(run_forward_and_backward(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("vector_count", [1, 5, 12])
def test_gemv_equals_the_first_vectors_of_gemm(vector_count):
    """The first 16 vectors get the same noise, and int16 products err by less than 1 % of it."""
    io = om.IOParameters(
        out_res=-1, ir_drop=1.0, w_noise=0.01, w_noise_type="PCMRead", v_offset_std=0.01
    )
    layer = convert_with_tile_limits(
        nn.Linear(70, 37), om.RPUConfig(om.IdealDevice(), io, io), (40, 20)
    )
    x = torch.rand(40, 70)
    d = torch.rand(40, 37)

    def run_forward_and_backward(batch_size):
        torch.manual_seed(0)
        inputs = x[:batch_size].requires_grad_()
        y = layer(inputs)
        (input_gradient,) = torch.autograd.grad(y, inputs, d[:batch_size])
        return y[:vector_count], input_gradient[:vector_count]

    actual = run_forward_and_backward(vector_count)
    expected = run_forward_and_backward(40)
    torch.testing.assert_close(actual, expected, atol=6e-4, rtol=0)


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)
def test_new_batch_and_image_sizes_compile_no_kernel(backend, monkeypatch):
    config = om.build_config("ttv2", om.SoftBoundsReferenceDevice())
    layer = om.AnalogConv2d(4, 32, 3, rpu_config=config)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
    run_optimizer_step(layer, optimizer, torch.randn(1, 4, 3, 4, requires_grad=True))
    compilers = {
        "numba": "ohmtorch.backends.cpu.runtime.compile_entry_point",
        "triton": "ohmtorch.backends.gpu.runtime.Launcher._load_function",
    }
    monkeypatch.setattr(compilers[backend], lambda *_, **__: pytest.fail("a kernel was compiled"))
    run_optimizer_step(layer, optimizer, torch.randn(2, 4, 19, 18, requires_grad=True))


@pytest.mark.parametrize("element_count", [1, 777, 70_001])
def test_checksum_equals_the_reference_and_detects_changes(backend, element_count):
    values = torch.randn(element_count)
    checksum = torch.zeros(1, dtype=torch.int64)
    update_checksum = get_backend(values).update_checksum
    assert update_checksum(values, checksum)
    assert not reference.update_checksum(values, checksum)
    assert not update_checksum(values, checksum)
    values[-1] = values[-1].nextafter(torch.tensor(9.0))
    assert update_checksum(values, checksum)
    if element_count > 1:
        assert update_checksum(values.flip(0), checksum)


@pytest.mark.slow_to_interpret
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(draw_layer_case(), st.sampled_from([om.PulseType.STOCHASTIC, om.PulseType.MEAN_COUNT]))
def test_pulses_are_applied_in_sample_order(backend, case, pulse_type):
    """Lines of -1, 0 and 1 fire in all slots or in none, and soft bounds make the order matter."""
    digital, x, tile_limits = case
    device = make_noiseless_device(om.SoftBoundsReferenceDevice, dw_min=0.25, w_min=-1.5, w_max=2.0)
    config = make_perfect_read_config(device, desired_bl=2, pulse_type=pulse_type)
    analog = convert_with_tile_limits(digital, config, tile_limits)
    x = x.round().clamp(-1, 1)
    d = torch.randn_like(digital(x)).round().clamp(-1, 1)
    run_optimizer_step(analog, om.AnalogSGD([analog.weight], lr=4.0), x, lambda y: (y * d).sum())

    x_vectors = extract_input_vectors(digital, x).detach()
    d_vectors = split_into_groups(digital, d)
    group_count, sample_count, output_count = d_vectors.shape
    expected = digital.weight.detach().view(group_count, output_count, -1)
    for sample in range(sample_count):
        direction = -d_vectors[:, sample, :, None] * x_vectors[:, sample, None, :]
        bound = torch.where(direction > 0, 2.0, -1.5)
        for _ in range(2):
            expected = expected + 0.25 * direction * (1 - expected / bound)
    assert_near(get_weight_matrix(analog), expected)


@pytest.mark.parametrize("algorithm", ["sgd", "ttv2"])
def test_results_do_not_depend_on_the_thread_count(algorithm):
    def run_training_step(thread_count):
        torch.manual_seed(1)
        torch.set_num_threads(thread_count)
        config = om.build_config(algorithm, om.ReRamSBPresetDevice)
        model = nn.Sequential(
            om.AnalogConv2d(5, 40, 3, bias=False, rpu_config=config),
            om.AnalogLinear(7, 90, bias=False, rpu_config=config),
        )
        x = torch.randn(3, 5, 9, 9, requires_grad=True)
        run_optimizer_step(model, om.AnalogSGD(model.parameters(), lr=0.01), x)
        return [model(x), x.grad, *model.state_dict().values()]

    original_thread_count = torch.get_num_threads()
    try:
        torch.testing.assert_close(run_training_step(1), run_training_step(5), atol=0, rtol=0)
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.slow_to_interpret
def test_results_do_not_depend_on_the_chunk_size(backend, monkeypatch):
    def run_training_step():
        torch.manual_seed(1)
        device = make_noiseless_device(dw_min=0.01)
        config = om.build_config("ttv2", device, make_deterministic_io())
        config.update.desired_bl = 31
        config.device.transfer_every = 3
        layer = om.AnalogConv1d(2, 3, 2, bias=False, rpu_config=config)
        x = torch.randn(4, 2, 13).sign().requires_grad_()
        d = torch.randn(4, 3, 12).sign()
        optimizer = om.AnalogSGD(layer.parameters(), lr=0.01)
        run_optimizer_step(layer, optimizer, x, lambda y: (y * d).sum())
        return x.grad, next(layer.analog_tiles()).get_hidden_parameters()

    expected = run_training_step()
    monkeypatch.setattr("ohmtorch.layout.vectors._MAX_CHUNK_ELEMENTS", 50)
    for module in CHUNKING_MODULES[backend]:
        monkeypatch.setattr(f"{module}.get_scratch_bytes", lambda *_: 270)
    torch.testing.assert_close(run_training_step(), expected)
