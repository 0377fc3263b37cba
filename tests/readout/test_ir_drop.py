"""Time-stepped IR drop. The expected values were observed on aihwkit 1.2.0."""

import pytest
import torch
from support import (
    REFERENCE_INPUT,
    REFERENCE_WEIGHTS,
    assert_moments,
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_io,
    to_float_tensor,
)

import ohmtorch as om
from ohmtorch import AnalogMVType

#: No wire resistance, no sensing offset and no charge quantization.
IDEAL_CIRCUIT = {"ir_drop_rs": 0, "ir_drop_v_read": 0.4, "adc_quantization": False}


def make_time_stepped_layer(weights, **fields):
    io = make_noiseless_io(om.IOParametersIRDropT, **{"inp_res": 254} | fields)
    return make_linear_with_weights(weights, make_inference_config(io)).eval()


@pytest.mark.slow_to_compile
def test_outputs_match_aihwkit(backend):
    layer = make_time_stepped_layer(REFERENCE_WEIGHTS)
    assert_near(layer(to_float_tensor([[REFERENCE_INPUT]])), [0.863113, -1.29467])
    assert_near(
        layer.train()(to_float_tensor(REFERENCE_INPUT)),
        to_float_tensor(REFERENCE_WEIGHTS) @ to_float_tensor([38, -102, 70, 127]) / 127,
    )
    wide_layer = make_time_stepped_layer(torch.full((2, 512), 0.5), out_bound=-1)
    assert_near(wide_layer(torch.full((512,), 0.5)), 98.6776, 1e-3)


@pytest.mark.slow_to_compile
@pytest.mark.parametrize(
    "mv_type", [AnalogMVType.ONE_PASS, AnalogMVType.SPLIT_MODE, AnalogMVType.BIT_WISE]
)
def test_passes_sum_to_the_product_without_wire_resistance(backend, mv_type):
    weights = torch.randn(3, 5) / 2
    x = torch.randint(-127, 128, (4, 5)) / 127
    layer = make_time_stepped_layer(
        weights, mv_type=mv_type, ir_drop_integration_sum=True, **IDEAL_CIRCUIT
    )
    assert_near(layer(x), x @ weights.T)
    layer.rpu_config.forward.ir_drop_integration_sum = False
    if mv_type is AnalogMVType.BIT_WISE:
        assert_near(layer(x), 1.5 * x @ weights.T)


@pytest.mark.parametrize("mv_type", [AnalogMVType.SPLIT_MODE, AnalogMVType.BIT_WISE])
def test_passes_sum_to_the_product_with_single_devices_and_any_code_count(
    reference_backend, mv_type
):
    weights = torch.randn(3, 5) / 2
    x = torch.randint(-64, 65, (40, 5)) / 64
    layer = make_time_stepped_layer(
        weights, mv_type=mv_type, ir_drop_integration_sum=True, inp_res=128, **IDEAL_CIRCUIT
    )
    layer.rpu_config.noise_model = om.ReRamCMONoiseModel()
    assert_near(layer(x), x @ weights.T)


def test_coarser_time_steps_keep_the_gain():
    layer = make_time_stepped_layer(torch.full((1, 8), 0.5), ir_drop_time_step_resolution_scale=0.5)
    assert_near(layer(torch.full((8,), 0.5)), 2.0, 0.1)


def test_read_noise_depends_on_the_mean_code(device):
    layer = make_time_stepped_layer(
        torch.ones(2000, 1),
        apply_xdep_pcm_read_noise=True,
        ir_drop_integration_sum=True,
        **IDEAL_CIRCUIT,
    )
    y = layer(to_float_tensor([[20 / 127], [0.0]]))
    slope = 0.02578764 - 0.0146159 + 0.00655714 - 0.00187352 + 0.00021926
    offset = 0.117763144 - 0.0677079241 + 0.0307015063 - 0.00908576764 + 0.00111906167
    assert_moments(y[0] * 127 / 20, 1.0, slope + offset / 25)
    assert_near(y[1], 0.0)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"inp_res": -1}, "inp_res"),
        ({"mv_type": AnalogMVType.SPLIT_MODE, "inp_res": 6}, "bits"),
        ({"ir_drop_g_ratio": 100}, "ir_drop_rs"),
        ({"r_series": 1}, "r_series"),
    ],
)
def test_unsupported_settings_are_rejected(fields, message):
    with pytest.raises(om.ConfigError, match=message):
        om.AnalogLinear(2, 2, rpu_config=make_inference_config(om.IOParametersIRDropT(**fields)))
