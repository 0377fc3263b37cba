"""The readout without noise. The expected values were observed on aihwkit 1.2.0."""

import math

import pytest
import torch
from support import (
    REFERENCE_INPUT,
    REFERENCE_OUTPUT_GRADIENT,
    REFERENCE_WEIGHTS,
    assert_near,
    make_linear_with_weights,
    make_perfect_io,
    make_tile_with_weights,
    to_float_tensor,
)

import ohmtorch as om
from ohmtorch import AnalogMVType, BoundManagementType, NoiseManagementType

NOISELESS_FIELDS = {
    "out_noise": 0.0,
    "inp_res": -1,
    "out_res": -1,
    "noise_management": NoiseManagementType.NONE,
    "bound_management": BoundManagementType.NONE,
}
DEFAULT_FIELDS = vars(om.IOParameters(out_noise=0.0))
NOISE_MANAGED = {"inp_res": 126, "noise_management": NoiseManagementType.ABS_MAX}
BOUND_MANAGED = {
    **NOISE_MANAGED,
    "out_bound": 0.25,
    "bound_management": BoundManagementType.ITERATIVE,
}
COARSE_ADC = {"out_bound": 0.75, "out_res": 30}
TINY_BOUND = {"out_bound": 1e-4, "bound_management": BoundManagementType.ITERATIVE}
IDENTITY = torch.eye(4).tolist()
ONES = [[1.0] * 4]


def make_config(**fields):
    config = om.RPUConfig(
        om.IdealDevice(), om.IOParameters(**NOISELESS_FIELDS | fields), make_perfect_io()
    )
    config.clear_assigned_fields()  # Some cases set a resolution whose bound is disabled.
    return config


@pytest.mark.parametrize(
    "fields, weights, x, expected",
    [
        ({}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.8625, -1.29)),
        (DEFAULT_FIELDS, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.941176, -2.164706)),
        ({"inp_res": 8}, IDENTITY, (0.125, 0.375, 0.625, -0.125), (0, 0.5, 0.5, 0)),
        ({"inp_res": 126}, IDENTITY, (0.5, -0.5, 0, 0), (0.492064, -0.492064, 0, 0)),
        (NOISE_MANAGED, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.946032, -2.180952)),
        ({**NOISE_MANAGED, "nm_thres": 1.5}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.917857, -1.75)),
        (
            {**NOISE_MANAGED, "noise_management": NoiseManagementType.CONSTANT, "nm_thres": 1.5},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.917857, -1.75),
        ),
        (
            {**NOISE_MANAGED, "noise_management": NoiseManagementType.MAX},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.946032, -2.180952),
        ),
        ({"noise_management": NoiseManagementType.MAX}, ONES, (-0.1, -0.2, -0.3, -2), -1.6),
        (
            {
                **NOISE_MANAGED,
                "noise_management": NoiseManagementType.ABS_MAX_NP_SUM,
                "out_bound": 0.5,
            },
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.974429, -1.71),
        ),
        (
            BOUND_MANAGED,
            REFERENCE_WEIGHTS,
            (REFERENCE_INPUT, (1, 0.9, -0.3, -0.2)),
            ((0.901587, -2.184127), (0.026984, -0.112698)),
        ),
        (
            {**BOUND_MANAGED, "bound_management": BoundManagementType.ITERATIVE_WORST_CASE},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (1.009714, -2.106286),
        ),
        (TINY_BOUND, ONES, ONES, 0.1024),
        ({**TINY_BOUND, "inp_res": 126}, ONES, ONES, 0.0016),
        ({**TINY_BOUND, "max_bm_factor": 4}, ONES, ONES, 0.0008),
        (
            {**TINY_BOUND, "out_bound": 1, "bm_test_negative_bound": False},
            [[1] * 4, [-3] * 4],
            ONES,
            (4, -4),
        ),
        (DEFAULT_FIELDS, [[3.0] * 4], ONES, 12.0),
        ({"inp_asymmetry": 0.1}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.8425, -1.258)),
        ({"out_asymmetry": 0.1}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.8625, -1.161)),
        ({"out_asymmetry": -0.1}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.8625, -1.419)),
        (
            {**COARSE_ADC, "mv_type": AnalogMVType.POS_NEG_SEPARATE},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.75, -0.75),
        ),
        (
            {**COARSE_ADC, "mv_type": AnalogMVType.POS_NEG_SEPARATE_DIGITAL_SUM},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.85, -1.05),
        ),
        (
            {"ir_drop": 1, "ir_drop_g_ratio": 10},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.788539, -1.073651),
        ),
        (
            {"out_nonlinearity": 1, "out_bound": 2},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.60262, -0.784195),
        ),
        (
            {"out_nonlinearity": 1, "out_bound": 2, "slope_calibration": 0.5},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (1.355895, -1.764438),
        ),
        ({"r_series": 0.1}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.65523, -1.184601)),
        ({"out_scale": 2}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (1.725, -2.58)),
        ({"is_perfect": True, "out_scale": 2}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (1.925, -4.38)),
        ({"mv_type": AnalogMVType.IDEAL}, REFERENCE_WEIGHTS, REFERENCE_INPUT, (0.9625, -2.19)),
        (
            {"inp_bound": 0, "inp_res": 4, "out_bound": math.inf, "out_res": 4},
            REFERENCE_WEIGHTS,
            REFERENCE_INPUT,
            (0.9625, -2.19),
        ),
    ],
)
def test_forward_matches_aihwkit(backend, fields, weights, x, expected):
    assert_near(
        make_tile_with_weights(weights, make_config(**fields))(to_float_tensor(x)), expected
    )


def test_ir_drop_of_a_full_tile(backend):
    tile = make_tile_with_weights(torch.full((1, 512), 0.5), make_config(ir_drop=1, out_bound=-1))
    assert_near(tile(torch.ones(512)), 238.1457, 1e-3)


def test_assigned_voltage_offsets_apply(backend):
    tile = make_tile_with_weights(REFERENCE_WEIGHTS, make_config())
    tile.set_forward_parameters(v_offset=[0.1, 0.02])
    assert_near(tile(to_float_tensor(REFERENCE_INPUT)), (0.56625, -1.3062))


@pytest.mark.slow_to_compile
def test_negative_inputs_use_the_asymmetric_weights_in_both_directions(backend):
    config = make_config(
        mv_type=AnalogMVType.POS_NEG_SEPARATE, w_read_asymmetry_dtod=0.3, inp_bound=9
    )
    config.backward = config.forward
    tile = make_tile_with_weights(REFERENCE_WEIGHTS, config)
    for multiply, parameters, weights, vector in (
        (
            tile.forward,
            tile.get_forward_parameters(),
            to_float_tensor(REFERENCE_WEIGHTS),
            to_float_tensor(REFERENCE_INPUT),
        ),
        (
            tile.backward,
            tile.get_backward_parameters(),
            to_float_tensor(REFERENCE_WEIGHTS).T,
            to_float_tensor(REFERENCE_OUTPUT_GRADIENT),
        ),
    ):
        asymmetric_weights = weights * parameters["w_asymmetry"].to(weights)
        assert_near(
            multiply(vector),
            weights @ vector.clamp(min=0) + asymmetric_weights @ vector.clamp(max=0),
        )


@pytest.mark.parametrize("max_input_size, expected", [(4, (1.075, -2.4)), (2, (0.975, -2.26))])
def test_each_tile_has_a_separate_input_scale(backend, max_input_size, expected):
    config = make_config(inp_res=8, noise_management=NoiseManagementType.ABS_MAX)
    config.mapping.max_input_size = max_input_size
    assert_near(
        make_linear_with_weights(REFERENCE_WEIGHTS, config)(to_float_tensor(REFERENCE_INPUT)),
        expected,
    )


def test_input_scale_includes_the_analog_bias(backend):
    config = make_config(inp_res=8, noise_management=NoiseManagementType.ABS_MAX)
    config.mapping.digital_bias = False
    assert_near(
        make_linear_with_weights(REFERENCE_WEIGHTS, config, [0.2, -0.4])(
            to_float_tensor(REFERENCE_INPUT) / 4
        ),
        (0.5, -0.9),
    )


def test_backward_matches_aihwkit(backend):
    config = make_config()
    config.backward = om.IOParameters(out_noise=0.0)
    assert_near(
        make_tile_with_weights(REFERENCE_WEIGHTS, config).backward(
            to_float_tensor(REFERENCE_OUTPUT_GRADIENT)
        ),
        (1.694118, -1.035294, 0.376471, 1.882353),
    )


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"out_bound": 1}, REFERENCE_WEIGHTS[0]),
        (
            {"out_bound": 1, "bound_management": BoundManagementType.ITERATIVE},
            (1.7, -1.05, 0.35, 1.9),
        ),
    ],
)
def test_input_gradient_is_masked_only_for_outputs_that_remain_clipped(backend, fields, expected):
    layer = make_linear_with_weights(REFERENCE_WEIGHTS, make_config(**fields))
    x = to_float_tensor(REFERENCE_INPUT).requires_grad_()
    layer(x).backward(to_float_tensor(REFERENCE_OUTPUT_GRADIENT))
    assert_near(x.grad, expected)
    assert_near(layer.weight.grad, torch.outer(to_float_tensor(REFERENCE_OUTPUT_GRADIENT), x))


def test_average_abs_max_is_updated_only_in_training_mode(backend):
    layer = make_linear_with_weights(
        ONES, make_config(noise_management=NoiseManagementType.AVERAGE_ABS_MAX)
    )
    assert_near(layer(to_float_tensor([[1, 0, 0, 0], [3, 0, 0, 0]])), (1, 2))
    assert_near(layer.eval()(to_float_tensor([1002, 0, 0, 0])), 2)
    assert_near(layer.train()(to_float_tensor([1002, 0, 0, 0])), 3)


def make_layer_with_input_range(config, **fields):
    config.pre_post.input_range = om.InputRangeParameter(enable=True, **fields)
    return make_linear_with_weights(REFERENCE_WEIGHTS, config)


@pytest.mark.parametrize(
    "x_factor, d_factor, expected", [(1, 1, 0.0), (1, -1, -2.85), (0.5, 1, 0.0015)]
)
def test_input_range_and_its_gradient(backend, x_factor, d_factor, expected):
    layer = make_layer_with_input_range(make_config(), init_value=1.5, init_from_data=0)
    assert_near(layer(to_float_tensor(REFERENCE_INPUT)), (0.9125, -1.74))
    layer(x_factor * to_float_tensor(REFERENCE_INPUT)).backward(
        d_factor * to_float_tensor(REFERENCE_OUTPUT_GRADIENT)
    )
    assert_near(layer.analog_module.input_range.grad, expected)
    assert_near(
        layer.weight.grad,
        torch.outer(
            d_factor * to_float_tensor(REFERENCE_OUTPUT_GRADIENT),
            (x_factor * to_float_tensor(REFERENCE_INPUT)).clamp(max=1.5),
        ),
    )


def test_clipped_outputs_widen_the_input_range(backend):
    fields = {"init_value": 2.5, "init_from_data": 0, "decay": 0, "manage_output_clipping": True}
    layer = make_layer_with_input_range(make_config(out_bound=0.5), **fields)
    layer(to_float_tensor(REFERENCE_INPUT)).backward(to_float_tensor(REFERENCE_OUTPUT_GRADIENT))
    assert_near(layer.analog_module.input_range.grad, -0.5 * 2.5)


def test_input_range_is_initialized_from_data(backend):
    layer = make_layer_with_input_range(make_config(), init_from_data=2)
    input_ranges = []
    for factor in 0, 1, 2, 3:
        layer(factor * to_float_tensor(REFERENCE_INPUT))
        input_ranges.append(next(layer.analog_tiles()).input_range.item())
    assert_near(input_ranges, (3.0, 3.456244, 5.184367, 5.184367))
