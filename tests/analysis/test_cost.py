"""`cost` against published figures and analytically derived event counts."""

import pytest
import torch
from kinds import assert_exactly_equal, copy_state_dict
from support import (
    DETERMINISTIC_PULSES,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_device,
    make_noiseless_io,
)
from torch import nn

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")
approx = pytest.approx


def test_converter_costs_match_zigzag_at_eight_bits():
    technology = om.Technology()
    assert (technology.adc_energy(8), technology.dac_energy(8)) == approx((0.70, 0.32), abs=0.005)
    assert (technology.adc_time(8, 256), technology.adc_area(8)) == approx((18.5, 2085), rel=1e-3)


@pytest.mark.parametrize(
    "algorithm, nanoseconds",
    [("sgd", 30.9), ("ttv2", 56.3), ("c-ttv2", 56.3), ("agad", 62.1), ("mp", 3024.5)],
)
def test_update_times_match_rasch_2024(algorithm, nanoseconds):
    config = om.build_config(algorithm, om.ConstantStepDevice)
    config.update.desired_bl = 5
    if hasattr(config.device, "units_in_mbatch"):
        config.device.transfer_every = 2
    # The paper's read time of 40 ns includes the conversion.
    technology = om.Technology(adc_delay=0, adc_delay_per_input=0)
    layer = om.AnalogLinear(512, 512, rpu_config=config)
    inputs = torch.rand(100, 512)
    result = om.cost(layer, inputs, technology, loss=torch.sum, learning_rate=0.0)
    assert round(result.total.latency["update"] / 100, 1) == nanoseconds


def test_event_counts_of_a_small_network_match_the_formulas(device):
    config = make_inference_config(
        om.IOParameters(inp_res=254, out_res=62, inp_slice_bits=2, out_bound=99)
    )
    config.slicing = om.SlicingParameter(7, 3)
    config.mapping.max_input_size = 18
    digital_model = nn.Sequential(nn.Conv2d(4, 5, 3), nn.Flatten(), nn.Linear(20, 3))
    result = om.cost(om.convert_to_analog(digital_model, config), torch.rand(2, 4, 4, 4))
    # 2 images × 4 patches on two tiles of 18 inputs; 4 slices of the input × 3 of the weights.
    expected = {"reads": 16, "repeats": 0, "pulses": 0, "dac_conversions": 16 * 12 * 18}
    expected |= {"adc_conversions": 16 * 12 * 5, "digital_operations": 16 * (12 * 5 + 5 + 18)}
    convolution = result.layers["0"]
    technology = om.Technology()
    assert convolution.events == expected
    assert convolution.energy["adc"] == approx(960 * technology.adc_energy(6))
    assert convolution.energy["dac"] == approx(3456 * technology.dac_energy(2))
    assert convolution.latency["forward"] == approx(8 * 4 * (40 + technology.adc_time(6, 18)))
    assert convolution.area == approx(
        6 * 180 * technology.device_area + 30 * technology.adc_area(6)
    )
    assert result["reads"] == [16, 4, 20]
    assert result.energy == approx(sum(result["energy (pJ)"][:2]))


@pytest.mark.parametrize("backend_name", ["torch", "numba"])
def test_repeated_reads_and_array_energy_are_counted(backend_name):
    """The first vector sums to 3, so it is halved twice to fit the bound. Each cell has 25 µS."""
    io = make_noiseless_io(inp_res=256, out_res=256, out_bound=1, bound_management="Iterative")
    layer = make_linear_with_weights([[1.0] * 3], make_inference_config(io))
    inputs = torch.tensor([[1, 1, 1], [0.5, 0, 0]])
    with om.use_backend(backend_name):
        result = om.cost(layer, inputs).total
    assert (result.events["reads"], result.events["repeats"]) == (4, 2)
    sum_of_squares = 3 * (1 + 1 / 4 + 1 / 16) + 1 / 4
    assert result.energy["array"] == approx(sum_of_squares * 0.2**2 * 25e-6 * 40e-9 * 1e12)


def test_training_step_counts_pulses_without_modifying_the_model():
    config = om.SingleRPUConfig(
        make_noiseless_device(dw_min=0.01),
        update=om.UpdateParameters(pulse_type=DETERMINISTIC_PULSES),
    )
    model = nn.Sequential(
        make_linear_with_weights(torch.zeros(2, 3), config),
        make_linear_with_weights([[0.0, 0.0]], config),
    )
    model[0].weight.requires_grad_(False)
    model[0].rpu_config.forward.out_noise = 0
    model[0].bias = None
    initial_state = copy_state_dict(model)
    rng_state = torch.get_rng_state()
    frozen_cost = om.cost(model, torch.ones(5, 3), loss=torch.sum).layers["0"]
    assert frozen_cost.latency["update"] == frozen_cost.latency["backward"] == 0
    inputs = torch.ones(5, 2, requires_grad=True)
    result = om.cost(model[1], inputs, loss=torch.sum, learning_rate=0.03).total
    assert (result.events["pulses"], result.events["reads"]) == (5 * 2 * 3, 10)
    assert result.events["adc_conversions"] == 5 * (1 + 2)
    assert_exactly_equal(
        (copy_state_dict(model), torch.get_rng_state()), (initial_state, rng_state)
    )


def test_exact_reads_and_updates_count_as_digital_operations():
    layer = om.AnalogLinear(3, 4, rpu_config=om.FloatingPointRPUConfig())
    result = om.cost(layer, torch.ones(5, 3, requires_grad=True), loss=torch.sum)
    assert result["digital_operations"][0] == 3 * 5 * 2 * 12
    assert result.area == 0


def test_unquantized_converters_and_digital_models_are_rejected():
    with pytest.raises(om.ConfigError, match="set out_res"):
        om.cost(
            make_linear_with_weights([[1.0]], make_inference_config(make_noiseless_io())),
            torch.ones(1),
        )
    with pytest.raises(om.ModuleError, match="convert_to_analog"):
        om.cost(nn.Linear(1, 1), torch.ones(1))
