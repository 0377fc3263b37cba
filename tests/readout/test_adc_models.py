"""ADC lookup tables, compared with a direct simulation of each circuit."""

import pytest
import torch
from support import (
    assert_moments,
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_io,
)

import ohmtorch as om

CIRCUIT_ADC_CLASSES = om.RampADC, om.SARADC, om.PipelineADC, om.CyclicADC


def convert_voltages(adc, voltages, output_count=1):
    """Send each voltage through a layer whose only non-ideality is `adc`."""
    config = make_inference_config(make_noiseless_io(inp_bound=-1, out_bound=1, adc=adc))
    return make_linear_with_weights(torch.ones(output_count, 1), config)(voltages[:, None])


def look_up_values(staircase, voltages):
    edges = staircase.edges[0, 0].contiguous()
    return staircase.values[0, 0][torch.searchsorted(edges, voltages, right=True)]


def make_mismatch_sampler(normals):
    """Return a sampler for one converter that reads and fills the dict `normals`."""
    return lambda name, count: normals.setdefault(name, torch.randn(1, 1, count).double())


def test_uniform_table_matches_the_uniform_adc(backend):
    levels = torch.linspace(-1, 1, 15)
    thresholds = (levels[1:] + levels[:-1]) / 2
    table_adc = om.MeasuredADC([thresholds.tolist()], levels.tolist())
    weights = torch.rand(5, 19) - 0.3
    x = torch.randn(40, 19)
    outputs = []
    for adc in None, table_adc:
        io = om.IOParameters(out_noise=0, out_bound=1.5, out_res=14)
        io.adc = adc
        layer = make_linear_with_weights(weights, make_inference_config(io))
        with torch.no_grad(), om.use_backend(backend if adc else "torch"):
            outputs.append(layer(x))
    assert_near(*outputs)


@pytest.mark.parametrize("bits", [1, 2, 6])
@pytest.mark.parametrize("adc_class", CIRCUIT_ADC_CLASSES)
def test_ideal_circuit_outputs_the_centers_of_equal_bins(reference_backend, adc_class, bits):
    voltages = 2.4 * torch.rand(500) - 1.2
    bins_per_sign = 2 ** (bits - 1)
    codes = (voltages * bins_per_sign).floor().clamp(-bins_per_sign, bins_per_sign - 1)
    expected = (codes + 0.5) / bins_per_sign
    assert_near(convert_voltages(adc_class(bits, gain_db=400), voltages), expected)


@pytest.mark.parametrize("adc_class", [om.RampADC, om.SARADC])
def test_table_matches_a_nonmonotonic_capacitor_dac(adc_class):
    voltages = torch.rand(300).double() * 2.2 - 1.1
    capacitor_normals = [1, 2, 1, 2, -3.0]
    normals = {"capacitors": torch.tensor([[capacitor_normals]]).double()}
    adc = adc_class(5, capacitor_std=0.15, comparator_std=0.05, gain_db=30)
    staircase = adc.staircase(make_mismatch_sampler(normals))

    def compute_level(code):
        capacitance = sum(
            2**bit + 0.15 * 2 ** (bit / 2) * capacitor_normals[bit]
            for bit in range(5)
            if code >> bit & 1
        )
        return 2 * capacitance / 32 / (1 + (32 + capacitance) / 32 / 10**1.5) - 1

    def compute_code(voltage):
        if adc_class is om.RampADC:
            return min(range(32), key=lambda code: abs(compute_level(code) + 1 / 32 - voltage))
        code = 0
        for bit_value in 16, 8, 4, 2, 1:
            code += bit_value * (voltage >= compute_level(code + bit_value))
        return code

    assert compute_level(16) < compute_level(15)
    comparator_offset = 0.05 * normals["comparator"].item()
    codes = [compute_code(voltage - comparator_offset) for voltage in voltages.tolist()]
    assert_near(look_up_values(staircase, voltages), (2 * torch.tensor(codes) + 1) / 32 - 1)


@pytest.mark.parametrize("adc_class", [om.PipelineADC, om.CyclicADC])
def test_table_matches_a_nonmonotonic_pipeline(adc_class):
    voltages = torch.linspace(-1.1, 1.1, 5000).double()
    sample_count = 7 if adc_class is om.PipelineADC else 1
    normals = {"C2": torch.full((1, 1, sample_count), -1.5).double()}
    adc = adc_class(
        7, capacitor_std=0.1, comparator_std=0.05, gain_db=60, parasitic_capacitance=0.5
    )
    actual = look_up_values(adc.staircase(make_mismatch_sampler(normals)), voltages)
    residue = voltages
    expected = 0
    for stage in range(1, 7):
        stage_normals = {
            name: samples.flatten()[stage % samples.numel()] for name, samples in normals.items()
        }
        c1 = 1 + 0.1 * stage_normals["C1"]
        c2 = 1 + 0.1 * stage_normals["C2"]
        is_high = residue >= 0.25 + 0.05 * stage_normals["0.25"]
        is_low = residue < -0.25 + 0.05 * stage_normals["-0.25"]
        decision = is_high.long() - is_low.long()
        residue = ((1 + c2 / c1) * residue - decision * c2 / c1) / (1 + (c1 + c2 + 0.5) / c1 / 1000)
        expected += decision / 2**stage
    assert_near(actual, expected + (residue - 0.05 * normals["last"].item()).sign() / 2**7)


def test_outputs_of_one_converter_share_its_errors(reference_backend):
    adc = om.SARADC(10, comparator_std=0.05, columns_per_adc=2)
    offsets = convert_voltages(adc, torch.zeros(1), output_count=500).view(-1, 2)
    assert offsets[:, 0].equal(offsets[:, 1])
    assert_moments(offsets[:, 0], 0, 0.05)


def test_measured_curves_apply_per_output_and_propagate_nan(reference_backend):
    adc = om.MeasuredADC([[-0.5, 0.1], [0.3, 0.4]], [-1, 0, 0.5])
    actual = convert_voltages(adc, torch.tensor([0.2, 0.35, torch.nan]), output_count=2)
    assert actual[:2].tolist() == [[0.5, -1], [0.5, 0]]
    assert actual[2].isnan().all()
    with pytest.raises(om.ConfigError, match="2 curves, but a tile has 3"):
        convert_voltages(adc, torch.ones(1), output_count=3)


def test_calibration_fits_each_tile_range_to_its_outputs(device, reference_backend):
    config = make_inference_config(make_noiseless_io(out_res=30, out_bound=12))
    config.mapping.max_input_size = 4
    weights = torch.rand(3, 8) * torch.tensor([0.01] * 4 + [10] * 4)
    x = torch.rand(50, 8)
    layer = make_linear_with_weights(weights, config)
    om.calibrate_adc_ranges(layer, x.split(7), quantile=1)
    for tile, tile_inputs, tile_weights in zip(
        layer.analog_tiles(), x.split(4, 1), weights.split(4, 1), strict=True
    ):
        product = tile_inputs @ tile_weights.T
        adc_step = product.max() / 15
        assert_near(tile(tile_inputs) / adc_step, (product / adc_step).round(), 1e-4)


def test_calibrated_slice_ranges_differ_by_powers_of_two(reference_backend):
    layer = make_linear_with_weights(
        torch.randn(4, 30),
        make_inference_config(make_noiseless_io(), slicing=om.SlicingParameter(9, 4)),
    )
    om.calibrate_adc_ranges(layer, [torch.randn(99, 30)])
    state = layer.state_dict()
    ranges = torch.cat([value.flatten() for name, value in state.items() if "adc_range" in name])
    exponents = (ranges / ranges[0]).log2()
    assert len(ranges) == 4
    assert exponents.any()
    assert exponents.equal(exponents.round())
