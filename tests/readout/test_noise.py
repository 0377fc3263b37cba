"""The distributions of readout noise and of the fixed readout variations."""

import math

import pytest
import torch
from scipy import stats
from support import (
    assert_mean,
    assert_moments,
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_io,
    make_tile_with_weights,
    to_float_tensor,
)

import ohmtorch as om

WEIGHTS = [[0.5, -0.25, 0.75, 0.1], [-0.6, 0.4, 0.2, -0.9]]
INPUT = [0.3, -0.8, 0.55, 2.0]
CLIPPED_INPUT = [0.3, -0.8, 0.55, 1.0]


def make_config(**fields):
    """Use the same readout in both directions, by default without noise or rounding."""
    defaults = {"out_noise": 0.0, "inp_res": -1, "out_res": -1, "noise_management": "None"}
    io = om.IOParameters(**defaults | fields)
    return om.RPUConfig(om.IdealDevice(), io, io)


def combine_variances(variances):
    return to_float_tensor(variances).sum(-1).sqrt()


@pytest.mark.parametrize(
    "fields, compute_std",
    [
        ({"out_noise": 0.1}, lambda w, u: 0.1),
        ({"out_noise": 0.1, "mv_type": "PosNegSeparateDigitalSum"}, lambda w, u: 0.1 * 2**0.5),
        ({"inp_noise": 0.1}, lambda w, u: 0.1 * combine_variances(w**2)),
        (
            {"w_noise": 0.1, "w_noise_type": "AdditiveConstant"},
            lambda w, u: 0.1 * combine_variances(u**2),
        ),
        (
            {"w_noise": 0.1, "w_noise_type": "PCMRead"},
            lambda w, u: 0.1 * combine_variances(w.abs() * u**2),
        ),
        (
            {"inp_res": 4, "inp_sto_round": True},
            lambda w, u: 0.5 * combine_variances(w**2 * (2 * u % 1) * (1 - 2 * u % 1)),
        ),
        (
            {"out_res": 24, "out_sto_round": True},
            lambda w, u: ((w @ u % 1) * (1 - w @ u % 1)).sqrt(),
        ),
    ],
)
def test_noise_matches_its_closed_form(backend, scale_sample_count, fields, compute_std):
    """`compute_std(w, u)` takes the weights and the input after the DAC."""
    y = make_tile_with_weights(WEIGHTS, make_config(**fields))(
        to_float_tensor(INPUT).expand(scale_sample_count(40_000), 4)
    )
    assert_moments(
        y, (0.8625, -1.29), compute_std(to_float_tensor(WEIGHTS), to_float_tensor(CLIPPED_INPUT))
    )


def test_output_noise_is_normal_and_uncorrelated(backend, scale_sample_count):
    config = make_config(out_noise=1.0)
    config.mapping.max_input_size = 2
    config.mapping.max_output_size = 7
    layer = make_linear_with_weights(torch.zeros(20, 4), config)
    x = torch.ones(scale_sample_count(4096), 4)
    y = torch.cat([layer(x), layer(x)], 1).detach().cpu() / 2**0.5
    assert stats.kstest(y.flatten().numpy(), "norm").pvalue > 1e-3
    pairs = torch.triu_indices(40, 40, 1, device="cpu")
    assert_mean(y[:, pairs[0]] * y[:, pairs[1]], 0.0)
    for lag in 1, 16, 64:
        assert_mean((y[lag:] * y[:-lag]).flatten(), 0.0)


def test_all_outputs_of_a_tile_share_the_input_noise(backend):
    y = make_tile_with_weights(torch.ones(150, 3), make_config(inp_noise=0.1))(torch.zeros(5, 3))
    assert y[:, 0].std() > 0.02
    assert_near(y, y[:, :1])


def test_bound_management_repeats_only_the_saturated_tile_and_vector(backend):
    weights = torch.zeros(300, 2)
    weights[140, 0] = 30.0
    config = make_config(out_noise=0.1)
    config.mapping.max_output_size = 150
    y = make_linear_with_weights(weights, config)(torch.eye(2))
    assert_near(y[0, 140], 30.0, 2.0)
    assert_moments(y[0, :140], 0.0, 0.4)
    assert_moments(torch.cat([y[0, 150:], y[1]]), 0.0, 0.1)


@pytest.mark.slow_to_compile
@pytest.mark.parametrize("management", ["AbsMax", "Max", "AbsMaxNPSum"])
def test_zero_vector_gives_zero_output(backend, management):
    tile = make_tile_with_weights(WEIGHTS, make_config(out_noise=0.1, noise_management=management))
    y = tile(to_float_tensor([[0] * 4, INPUT]))
    assert not y[0].any()
    assert y[1].all()
    assert not tile.backward(torch.zeros(2)).any()


@pytest.mark.parametrize("fields", [vars(om.IOParameters()), {}, {"is_perfect": True}])
def test_nonfinite_input_affects_only_its_vector(backend, fields):
    x = torch.zeros(6, 4)
    x[:, 1] = to_float_tensor([math.nan, math.inf, -math.inf, 1e-44, 1e30, 1])
    tile = make_tile_with_weights(WEIGHTS, make_config(**fields))
    for y in tile(x), tile.backward(x[:, :2]):
        assert y.isfinite().sum(1).tolist() == [0] * 3 + [y.shape[1]] * 3


def test_fixed_variations_match_their_distributions():
    fields = {"out_noise": 0.1, "out_noise_std": 0.2, "v_offset_std": 0.3, "r_series": 0.1}
    fields |= {"out_nonlinearity": 6, "out_nonlinearity_std": 0.1, "slope_calibration": 0.5}
    variations = om.AnalogTile(5000, 1, make_config(**fields)).get_forward_parameters()
    assert_moments(variations["out_noise_values"], 0.1, 0.02)
    assert_moments(variations["out_nonlinearity"], 0.5, 0.05)
    assert_mean((variations["v_offset"] == 0).float(), 0.5)
    assert_moments(variations["v_offset"][variations["v_offset"] != 0], 0.0, 0.3)
    assert_near(
        variations["out_nonlinearity_factor"],
        (1 + 6 * (variations["out_nonlinearity"].mean() + 0.1)) ** 2,
        1e-4,
    )


@pytest.mark.slow_to_compile
def test_parameters_of_one_tile_and_one_direction_can_be_set(backend, scale_sample_count):
    config = make_config(out_noise=0.1)
    config.mapping.max_output_size = 2
    layer = make_linear_with_weights(torch.zeros(4, 3), config)
    second_tile = list(layer.analog_tiles())[1]
    second_tile.set_forward_parameters({"out_noise_values": [0.5, 1.0]})
    second_tile.set_backward_parameters(out_noise_values=torch.tensor([0.2, 0.3, 0.4]))
    assert_moments(layer(torch.ones(scale_sample_count(4000), 3)), 0.0, [0.1, 0.1, 0.5, 1.0])
    assert_moments(
        second_tile.backward(torch.ones(scale_sample_count(4000), 2)), 0.0, [0.2, 0.3, 0.4]
    )


@pytest.mark.parametrize(
    "invalid_parameters",
    [{"v_offset": [1.0] * 3}, {"no_such_key": [1.0] * 2}, {"w_asymmetry": torch.zeros(2, 4)}],
)
def test_invalid_parameters_are_rejected_atomically(invalid_parameters):
    tile = make_tile_with_weights(WEIGHTS, make_config())
    with pytest.raises(om.ArgumentError, match=next(iter(invalid_parameters))):
        tile.set_forward_parameters({"out_noise_values": [1.0, 1.0], **invalid_parameters})
    assert not tile.get_forward_parameters()["out_noise_values"].any()


@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("max_weight", [1.0, 3000.0])
def test_reduced_precision_error_is_below_one_percent_of_the_noise(backend, max_weight):
    """One seed gives equal noise, so subtracting the output for zero weights removes it."""
    io = make_noiseless_io(inp_res=254, out_noise=0.06, out_bound=50)
    weights = torch.randn(37, 301) / 4
    x = torch.randint(-127, 128, (70, 301)) / 127
    weights[:, 0] = max_weight
    x[:, 0] = 0
    outputs = []
    for layer_weights in weights, 0 * weights:
        layer = make_linear_with_weights(layer_weights, make_inference_config(io))
        torch.manual_seed(1)
        with torch.no_grad():
            outputs.append(layer(x))
    assert_near(outputs[0] - outputs[1], x.double() @ weights.double().T, 0.01 * 0.06)
    layer.weight.data[3, 5] = torch.nan
    with torch.no_grad():
        assert layer(x[:2]).isnan().nonzero()[:, 1].tolist() == [3, 3]
