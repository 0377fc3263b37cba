"""Which state survives weight writes, loads, substitutions and changes of hardware."""

import copy

import pytest
import torch
from kinds import assert_exactly_equal, copy_state_dict, make_config_for_kind
from support import (
    assert_near,
    make_inference_config,
    make_noiseless_device,
    make_noiseless_io,
    make_perfect_io,
    make_zero_noise_model,
    run_optimizer_step,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")
SECONDS_PER_YEAR = 3e7


def make_learning_config(**mapping_fields):
    """Build a noiseless config with learned output scales, clip bounds and input ranges."""
    config = make_inference_config(
        make_noiseless_io(out_bound=-1), clip=om.WeightClipParameter(type="LearnablePerChannel")
    )
    config.mapping = om.MappingParameter(learn_out_scaling=True, **mapping_fields)
    config.pre_post.input_range = om.InputRangeParameter(enable=True)
    return config


def make_trained_layer(config, prepare_layer=lambda layer: None):
    """Build a layer in evaluation mode whose learned parameters differ from their defaults."""
    layer = om.AnalogLinear(12, 6, rpu_config=config)
    prepare_layer(layer)
    layer(20 * torch.randn(50, 12))
    crossbar = layer.analog_module
    crossbar.out_scaling_alpha.data.uniform_(0.5, 2)
    crossbar.clip_bounds.data.mul_(0.5)
    return layer.eval()


def make_drifted_layer(config=None, prepare_layer=lambda layer: None):
    layer = om.AnalogLinear(12, 6, rpu_config=config or make_inference_config()).eval()
    prepare_layer(layer)
    layer.drift_analog_weights(SECONDS_PER_YEAR)
    return layer


def prune_half_of_weights(layer):
    prune.random_unstructured(layer, "weight", 0.5)


def write_through_data(layer):
    layer.weight.data[0, 0] += 1e-7


def rewrite_same_weights(layer):
    layer.set_weights(*layer.get_weights())


def swap_weights_out_and_back(layer):
    original = layer.weight.detach().clone()
    layer.weight.data.mul_(3)
    layer(torch.ones(12))
    layer.weight.data.copy_(original)


def edit_scaling(layer):
    layer.rpu_config.mapping.weight_scaling_omega = 0.7


@pytest.mark.parametrize("weight_scaling_omega", [0.0, 1.0])
@pytest.mark.parametrize(
    "write", [write_through_data, rewrite_same_weights, swap_weights_out_and_back, edit_scaling]
)
def test_weight_write_preserves_learned_parameters(device, write, weight_scaling_omega):
    config = make_learning_config(weight_scaling_omega=weight_scaling_omega, max_input_size=6)
    layer = make_trained_layer(config)
    inputs = torch.randn(5, 12)
    expected_outputs = layer(inputs)
    expected_parameters = copy.deepcopy(dict(layer.analog_module.named_parameters()))
    write(layer)
    assert_near(layer(inputs), expected_outputs)
    assert_exactly_equal(dict(layer.analog_module.named_parameters()), expected_parameters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weight_write_updates_only_untrained_clip_bounds(backend, dtype):
    layer = om.AnalogLinear(12, 2, rpu_config=make_learning_config()).to(dtype)
    bounds = layer.analog_module.clip_bounds
    bounds.data[0, 0] = 0.125
    for value in 3.3, 2.0:
        layer.weight.data.fill_(value)
        layer.get_weights()
    assert_near(bounds, [0.125, 2.0])


def test_moving_average_preserves_learned_scales(device):
    layer = make_trained_layer(make_learning_config(weight_scaling_omega=1.0))
    average = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    average.update_parameters(layer)
    inputs = torch.randn(5, 12)
    expected = layer(inputs)
    for change in 0.02, -0.03:  # the averages are the weights plus 0.01, and then plus 0
        layer.weight.data += change
        average.update_parameters(layer)
        average(inputs)
    assert_near(average(inputs), expected)


def test_moving_average_copies_remapped_scales():
    config = make_inference_config(remap=om.WeightRemapParameter(type="ChannelwiseSymmetric"))
    layer = om.AnalogLinear(12, 6, rpu_config=config)
    inputs = torch.randn(5, 12)
    average = AveragedModel(layer)
    run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.1), inputs)
    average.update_parameters(layer)
    assert_near(om.convert_to_digital(average.module)(inputs), layer(inputs))


def move_by_replacement(layer, config):
    layer = copy.deepcopy(layer)
    layer.replace_rpu_config(config)
    return layer


def move_by_state_dict(layer, config):
    target = om.AnalogLinear(12, 6, rpu_config=config).eval()
    target.load_state_dict(layer.state_dict())
    return target


def move_by_sweep(layer, config):
    """Return the model that `sweep` evaluates under `config`."""
    trials = []

    def record_trial(trial):
        trials.append(trial)
        return 0.0

    config = copy.deepcopy(config)
    config.noise_model = make_zero_noise_model()
    om.sweep(layer, record_trial, [0], configs=config, chips=1)
    return trials[0]


#: Each takes a layer and a config, and returns an equivalent layer with that config.
MOVE_FUNCTIONS = [move_by_replacement, move_by_state_dict, move_by_sweep, om.convert_to_analog]


@pytest.mark.parametrize("move_layer", MOVE_FUNCTIONS)
@pytest.mark.parametrize("tile_size", [2, 3, 4, 12])
@pytest.mark.parametrize("is_per_output", [False, True])
def test_new_tile_size_preserves_outputs(device, move_layer, tile_size, is_per_output):
    def make_config(size):
        sizes = {"max_input_size": size, "max_output_size": size // 2}
        config = make_learning_config(out_scaling_columnwise=is_per_output, **sizes)
        if size == 4:  # this config cannot hold the clip bounds
            config.clip = om.WeightClipParameter()
        return config

    layer = make_trained_layer(make_config(6))
    inputs = 8 * torch.randn(5, 12)
    bounds = layer.analog_module.clip_bounds
    bounds.data.copy_(bounds[0].clone())  # merged tiles take the larger bound
    if tile_size == 12:  # one merged bound cannot represent two different output scales
        layer.analog_module.out_scaling_alpha.data[1] = layer.analog_module.out_scaling_alpha[0]
    moved_layer = move_layer(layer, make_config(tile_size))
    assert_near(moved_layer(inputs), layer(inputs), 1e-4)
    assert moved_layer.analog_module.input_range.max() == layer.analog_module.input_range.max() > 50


@pytest.mark.parametrize("move_layer", MOVE_FUNCTIONS)
def test_config_without_input_ranges_raises_unless_explicitly_disabled(move_layer):
    layer = om.AnalogLinear(12, 6, rpu_config=om.InferenceRPUConfig()).eval()
    om.calibrate_input_ranges(layer, om.InputRangeCalibrationType.MAX, [torch.randn(9, 12)])
    config = om.InferenceRPUConfig()
    with pytest.raises((om.ConfigError, RuntimeError), match="input_range"):
        move_layer(layer, config)
    config.pre_post.input_range.enable = False
    assert move_layer(layer, config).analog_module.input_range is None
    assert move_layer(layer, make_inference_config()).analog_module.input_range is None


@pytest.mark.parametrize("move_layer", MOVE_FUNCTIONS)
def test_calibrated_input_range_is_not_reinitialized_from_data(move_layer):
    layer = om.AnalogLinear(12, 6, rpu_config=om.StandardHWATrainingPreset()).eval()
    om.calibrate_input_ranges(layer, om.InputRangeCalibrationType.MAX, [torch.full((1, 12), 7.0)])
    moved_layer = move_layer(layer, om.StandardHWATrainingPreset()).train()
    moved_layer(torch.randn(9, 12))
    assert_near(moved_layer.analog_module.input_range, 7.0)


@pytest.mark.parametrize("move_layer", MOVE_FUNCTIONS)
def test_adc_ranges_faults_and_average_abs_max_are_carried_over(move_layer):
    def make_config(tile_size, **fields):
        mapping = om.MappingParameter(weight_scaling_omega=0.0, max_input_size=tile_size)
        forward = om.IOParameters(noise_management="AverageAbsMax")
        return make_inference_config(forward, mapping=mapping, **fields)

    layer = om.AnalogLinear(12, 6, rpu_config=make_config(6))
    layer(torch.full((1, 12), 5.0))
    layer.get_whole_tile().set_faults(torch.full((2, 6, 12), om.Fault.OPEN).tril(-3))
    om.calibrate_adc_ranges(layer.eval(), [torch.randn(9, 12)])
    moved_layer = move_layer(layer, make_config(12))
    ranges = layer.analog_module.forward_adc_range
    assert_near(moved_layer.analog_module.forward_adc_range, ranges.norm())
    assert_near(moved_layer.analog_module.forward_average_peak, 5.0)
    assert_exactly_equal(
        moved_layer.get_whole_tile().get_faults(), layer.get_whole_tile().get_faults()
    )
    with pytest.raises((om.ConfigError, RuntimeError), match="slicing|adc_range"):
        move_layer(layer, make_config(6, slicing=om.SlicingParameter(bits=7, slices=2)))


def test_learned_scales_are_not_folded_into_tied_weight():
    model = nn.Sequential(nn.Embedding(6, 12), make_trained_layer(make_learning_config()))
    model[0].weight = model[1].weight
    tokens = torch.arange(6)
    expected_state = copy_state_dict(model)
    with pytest.raises(om.ModuleError, match="tied"):
        om.AnalogLayerBase.replace_rpu_config(model, make_inference_config())
    assert_exactly_equal(copy_state_dict(model), expected_state)
    assert_near(move_by_sweep(model, make_inference_config())(tokens), model(tokens))


@pytest.mark.filterwarnings("ignore:these stay digital")
def test_remap_and_load_do_not_modify_tied_embedding():
    digital = nn.Sequential(nn.Embedding(6, 12), nn.Linear(12, 6))
    digital[1].weight = digital[0].weight
    model = om.convert_to_analog(digital, make_learning_config())
    model[1].analog_module.out_scaling_alpha.data.fill_(2)
    model.remap_analog_weights()
    assert_near(model[0].weight, digital[0].weight)
    assert_near(model[1].get_weights()[0], 2 * digital[0].weight)
    with pytest.raises(RuntimeError, match="tied"):
        om.convert_to_analog(digital, make_inference_config()).load_state_dict(model.state_dict())


def test_sweep_preserves_remapped_scales():
    config = make_inference_config(remap=om.WeightRemapParameter(type="ChannelwiseSymmetric"))
    layer = om.AnalogLinear(12, 6, rpu_config=config)
    run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.01), torch.randn(5, 12))
    trial = move_by_sweep(layer, config)
    assert_near(trial.get_weights(apply_weight_scaling=False)[0].abs().amax(1), 1.0)


def test_each_sweep_config_starts_from_original_model():
    digital = nn.Linear(12, 6)
    inputs = torch.randn(9, 12)
    narrow = om.SingleRPUConfig(make_noiseless_device(w_min=-0.01, w_max=0.01), make_perfect_io())
    narrow.mapping.weight_scaling_omega = 0.0
    narrow.noise_model = make_zero_noise_model()
    configs = {
        "narrow": narrow,
        "exact": make_inference_config(noise_model=make_zero_noise_model()),
    }

    def compute_error(model):
        return (model(inputs) - digital(inputs)).abs().max()

    with pytest.warns(om.OhmtorchWarning, match="clipped"):
        narrow_error, exact_error = om.sweep(digital, compute_error, [0], configs=configs)["mean"]
    assert narrow_error > 0.1
    assert exact_error < 1e-5


@pytest.mark.parametrize("is_analog", [False, True])
def test_sweep_over_initial_input_range_applies_each_value(is_analog):
    model = make_trained_layer(make_learning_config()) if is_analog else nn.Linear(12, 6)
    table = om.sweep(
        model,
        lambda trial: trial.analog_module.input_range.max(),
        [0],
        configs=make_learning_config(),
        vary={"pre_post.input_range.init_value": [0.5, 3.0]},
    )
    assert table["mean"] == [0.5, 3.0]


@pytest.mark.parametrize("reparametrize", [prune_half_of_weights, parametrizations.weight_norm])
def test_layer_with_computed_weight_preserves_state_in_loads_and_sweeps(device, reparametrize):
    source, target = (make_trained_layer(make_learning_config(), reparametrize) for _ in range(2))
    inputs = torch.randn(5, 12)
    assert_near(move_by_sweep(source, make_learning_config())(inputs), source(inputs))
    source.drift_analog_weights(SECONDS_PER_YEAR)
    target.load_state_dict(source.state_dict())
    assert_near(target(inputs), source(inputs), 0)
    assert_exactly_equal(copy_state_dict(target), copy_state_dict(source))
    digital = om.convert_to_digital(source)
    assert type(digital) is nn.Linear
    assert digital.state_dict().keys() == {"weight", "bias"}
    assert_near(digital(inputs), source(inputs))
    with pytest.raises(om.ModuleError, match="set_weights cannot write"):
        source.set_weights(torch.zeros(6, 12))


def test_drift_after_write_to_pruned_layer_starts_from_new_weights(device):
    layer = make_drifted_layer(
        make_inference_config(drift_compensation=None), prune_half_of_weights
    )
    layer.weight_orig.data.mul_(2)
    layer.drift_analog_weights(SECONDS_PER_YEAR)
    drifted = layer.get_weights()[0]
    assert_near(layer(torch.eye(12)) - layer.bias, drifted.T)
    assert 0.3 < drifted.norm() / layer.weight.norm().cpu() < 0.8


def test_partial_state_dict_loads_learned_parameters():
    source, target = (make_trained_layer(make_learning_config()) for _ in range(2))
    learned = dict(source.analog_module.named_parameters(prefix="analog_module"))
    target.load_state_dict(learned, strict=False)
    loaded = dict(target.analog_module.named_parameters(prefix="analog_module"))
    assert_exactly_equal(loaded, learned)


@pytest.mark.parametrize("kind", ["drifted", "ttv2"])
@pytest.mark.parametrize("make_weight", [torch.Tensor.clone, nn.Parameter])
def test_functional_call_uses_substituted_weight_and_leaves_state_unchanged(
    device, kind, make_weight
):
    inputs = torch.randn(5, 12, requires_grad=True)
    if kind == "drifted":
        layer = make_drifted_layer()
    else:
        config = make_config_for_kind(kind)
        config.forward = make_perfect_io()
        config.backward = make_perfect_io()
        layer = om.AnalogLinear(12, 6, rpu_config=config)
        run_optimizer_step(layer, torch.optim.SGD(layer.parameters(), lr=0.1), inputs)
    expected_state = copy_state_dict(layer)
    expected_outputs = layer(inputs)
    weight = make_weight(0.1 * torch.rand(6, 12))
    outputs = torch.func.functional_call(layer, {"weight": weight}, inputs)
    assert_near(layer(inputs), expected_outputs, 0)
    assert_near(outputs, inputs @ weight.T + layer.bias)
    assert_near(torch.autograd.grad(outputs.sum(), inputs)[0], weight.sum(0))
    same_values = {"weight": layer.weight.detach().clone()}
    assert_near(torch.func.functional_call(layer, same_values, inputs), expected_outputs, 0)
    assert_exactly_equal(copy_state_dict(layer), expected_state)


@pytest.mark.parametrize("is_other_drifted", [False, True])
def test_functional_call_with_all_tensors_of_another_layer_equals_that_layer(is_other_drifted):
    layer = make_drifted_layer()
    other = make_drifted_layer()
    if not is_other_drifted:
        other.set_weights(torch.randn(6, 12))
    inputs = torch.randn(5, 12)
    tensors = (dict(other.named_parameters()), dict(other.named_buffers()))
    assert_near(torch.func.functional_call(layer, tensors, inputs), other(inputs), 0)


def test_state_dict_without_weights_leaves_pruned_layer_programmed():
    layer = make_drifted_layer(prepare_layer=prune_half_of_weights)
    inputs = torch.randn(5, 12)
    expected = layer(inputs)
    layer.load_state_dict({"bias": layer.bias.detach()}, strict=False)
    assert_near(layer(inputs), expected, 0)


def test_recurrent_cell_programs_replaced_parameter():
    config = make_inference_config(drift_compensation=None)
    cell = om.convert_to_analog(nn.RNNCell(12, 6), config).eval()
    cell.weight_ih = nn.Parameter(torch.ones(6, 12))
    cell.drift_analog_weights(SECONDS_PER_YEAR)
    cell(torch.ones(12))
    assert 0.3 < cell.ih.get_weights()[0].mean() < 0.8


def test_transposed_weight_raises():
    layer = om.AnalogLinear(12, 6, rpu_config=make_inference_config())
    layer.weight = nn.Parameter(layer.weight.T)
    with pytest.raises(om.ShapeError, match=r"\(6, 12\) on cpu, got \(12, 6\)"):
        layer(torch.ones(12))


def test_compiled_model_uses_substituted_or_pruned_weight():
    layer = om.AnalogLinear(12, 6, bias=False, rpu_config=make_inference_config())
    inputs = torch.randn(5, 12)
    compiled_call = torch.compile(torch.func.functional_call, backend="aot_eager")
    weight = torch.randn(6, 12)
    assert_near(compiled_call(layer, {"weight": weight}, inputs), inputs @ weight.T)
    prune_half_of_weights(layer)
    layer.weight_orig.data.copy_(weight)
    compiled = torch.compile(layer, backend="aot_eager")
    assert_near(compiled(inputs), inputs @ (weight * layer.weight_mask).T)


@pytest.mark.parametrize("has_digital_bias", [True, False])
def test_bias_can_be_added_and_removed(device, has_digital_bias):
    config = make_inference_config(mapping=om.MappingParameter(digital_bias=has_digital_bias))
    digital = nn.Sequential(nn.Conv1d(2, 3, 3, bias=False), nn.BatchNorm1d(3)).eval()
    digital[1].running_mean.uniform_(1, 2)
    inputs = torch.randn(4, 2, 5)
    fused = nn.utils.fuse_conv_bn_eval(*om.convert_to_analog(digital, config))
    assert_near(fused(inputs), digital(inputs))
    assert_near(fused.get_weights()[1], fused.bias)
    expected = digital(inputs) - fused.bias[:, None]
    fused.bias = None
    assert_near(fused(inputs), expected)


def test_bias_of_wrong_shape_raises():
    layer = om.AnalogLinear(12, 6)
    layer.bias = nn.Parameter(torch.zeros(5))
    with pytest.raises(om.ShapeError, match=r"bias of shape \(6,\), got \(5,\)"):
        layer(torch.ones(12))


def test_to_empty_and_reset_parameters_initialize_learned_parameters():
    with torch.device("meta"):
        materialized = om.AnalogLinear(12, 6, rpu_config=make_learning_config())
    materialized.to_empty(device="cpu")
    nn.init.uniform_(materialized.weight)
    trained = make_trained_layer(make_learning_config())
    trained.reset_parameters()
    for layer in materialized, trained:
        crossbar = layer.get_synced_crossbar()
        assert_near(crossbar.input_range, 3.0)
        assert_near(crossbar.out_scaling_alpha, 1.0)
        assert_near(crossbar.clip_bounds, layer.weight.abs().amax(1))


def test_model_set_weights_writes_all_tiles(device):
    config = make_inference_config(mapping=om.MappingParameter(max_input_size=5, max_output_size=2))
    source, target = (
        om.convert_to_analog(nn.Sequential(nn.Conv1d(4, 6, 3, groups=2)), config) for _ in range(2)
    )
    target.set_weights(source.get_weights())
    assert_near(target[0].weight, source[0].weight)
