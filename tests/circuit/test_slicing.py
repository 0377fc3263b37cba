"""Bit slicing of weights and inputs."""

import dataclasses

import pytest
import torch
from support import (
    assert_moments,
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_io,
    make_zero_noise_model,
)

import ohmtorch as om
from ohmtorch import SignedMapping


def make_integer_case(slicing, **fields):
    """Return a layer of two tiles, its 8-bit integer weights, and 8-bit integer inputs."""
    weights = torch.randint(-127, 128, (5, 21)).float()
    weights[0, 0] = 127  # Each tile has a weight at full scale.
    weights[1, -1] = -127
    io = make_noiseless_io(**{"inp_bound": 127, "inp_res": 254, "out_bound": -1, **fields})
    config = make_inference_config(
        io, slicing=slicing, noise_model=make_zero_noise_model(), drift_compensation=None
    )
    config.mapping.max_input_size = 11
    layer = make_linear_with_weights(weights, config).eval()
    x = torch.randint(-127, 128, (19, 21)).float()
    return layer, weights, x


@pytest.mark.parametrize("mapping", SignedMapping)
@pytest.mark.parametrize(
    "slices, io_fields",
    [
        (1, {"inp_slice_bits": 1}),
        (2, {"inp_slice_bits": 3, "inp_analog_sum": True}),
        (3, {"inp_slice_bits": 3}),
        (4, {}),
        (7, {}),
    ],
)
def test_ideal_slices_give_the_integer_product(reference_backend, mapping, slices, io_fields):
    if slices == 7 and mapping is SignedMapping.OFFSET:
        slices = 8  # One bit per slice: the offset mapping also stores the sign bit.
    slicing = om.SlicingParameter(
        8, slices, mapping, subtract_after_adc=mapping is SignedMapping.TWO_SIDED and slices < 4
    )
    layer, weights, x = make_integer_case(slicing, **io_fields)
    assert layer(x).equal(x @ weights.T)
    layer.drift_analog_weights(1e3)
    assert layer(x).equal(x @ weights.T)


def test_adc_that_resolves_one_digit_gives_the_integer_product(backend):
    """Each slice's output is a multiple of the ADC step: 1/15 (weight) times 127/15 (input)."""
    steps = 2 * 15 * 15 * 11
    io = {"inp_slice_bits": 4, "out_bound": 127 * 11, "out_res": steps}
    layer, weights, x = make_integer_case(om.SlicingParameter(8, 2, SignedMapping.OFFSET), **io)
    assert layer(x).equal(x @ weights.T)


@pytest.mark.parametrize(
    "mapping, digits",
    [
        (SignedMapping.ONE_SIDED, [0, 2, 0, 1]),
        (SignedMapping.TWO_SIDED, [0.5, 2.5, 1, 2]),
        (SignedMapping.OFFSET, [2, 0]),
    ],
)
def test_digits_become_conductances(reference_backend, mapping, digits):
    """The weight −0.58 has the code −6 = −(1·4 + 2). With the offset of 8 it is 0·4 + 2."""
    model = make_zero_noise_model(g_converter=om.SinglePairConductanceConverter(32, 2))
    config = make_inference_config(slicing=om.SlicingParameter(4, 2, mapping), noise_model=model)
    layer = make_linear_with_weights([[-0.58, 0.7]], config).eval()
    assert_near(
        next(layer.analog_tiles()).get_conductances()[:, 0, 0], [2 + 10 * digit for digit in digits]
    )
    assert_near(layer(torch.eye(2)), [-0.6, 0.7])


def test_each_slice_has_independent_errors(reference_backend):
    """The slices have the significances 1 and 4. A device spans 3 codes, and a weight of 1 is 7."""
    noise_gain = 3 / 7 * (1 + 4**2) ** 0.5
    io = make_noiseless_io(out_noise=0.1)
    slicing = om.SlicingParameter(4, 2, SignedMapping.TWO_SIDED)
    layer = make_linear_with_weights([[1.0]], make_inference_config(io, slicing=slicing)).eval()
    assert_moments(layer(torch.ones(4000, 1)), 1, 0.1 * noise_gain)
    model = om.StateIndependentNoiseModel(prog_coeff=[0.5])
    layer = make_linear_with_weights(
        [[1.0] + [0.0] * 499] * 8, make_inference_config(slicing=slicing, noise_model=model)
    )
    layer.eval().program_analog_weights()
    assert_moments(layer.get_weights()[0][:, 1:].flatten(), 0, 2**0.5 * 0.5 / 25 * noise_gain)


@pytest.mark.parametrize("analog_sum", [False, True])
def test_output_noise_is_per_conversion_and_read_noise_per_pass(reference_backend, analog_sum):
    """Code 7 of 15 has the digits 3 and 1. At full scale, their passes represent 3/15 and 12/15."""
    io = make_noiseless_io(inp_res=30, inp_slice_bits=2, inp_analog_sum=analog_sum, out_noise=0.1)
    x = torch.full((4000, 1), 7 / 15)
    expected_std = 0.1 if analog_sum else 0.1 * (0.2**2 + 0.8**2) ** 0.5
    assert_moments(
        make_linear_with_weights([[0.5]], make_inference_config(io))(x), 3.5 / 15, expected_std
    )
    io = dataclasses.replace(io, out_noise=0, w_noise=0.1, w_noise_type="AdditiveConstant")
    expected_std = 0.1 * (0.2**2 + (0.8 / 3) ** 2) ** 0.5
    assert_moments(
        make_linear_with_weights([[0.5]], make_inference_config(io))(x), 3.5 / 15, expected_std
    )


def test_saturated_slice_triggers_bound_management(reference_backend):
    io = make_noiseless_io(out_bound=2.0, bound_management=om.BoundManagementType.ITERATIVE)
    config = make_inference_config(io, slicing=om.SlicingParameter(4, 2))
    assert_near(make_linear_with_weights([[1.0] * 6], config)(torch.ones(6)), 6)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"slices": 2}, "no effect while bits is 0"),
        ({"bits": 8, "slices": 5}, "leave one of 5 slices empty"),
        ({"bits": 4, "mapping": SignedMapping.OFFSET, "subtract_after_adc": True}, "needs pairs"),
    ],
)
def test_invalid_slicing_is_rejected(fields, message):
    with pytest.raises(om.ConfigError, match=message):
        om.AnalogLinear(
            2, 2, rpu_config=make_inference_config(slicing=om.SlicingParameter(**fields))
        )
