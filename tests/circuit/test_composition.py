"""Slices, faults, wires and circuit ADCs, combined with each other and with other features."""

import copy

import pytest
import torch
from kinds import (
    AllLayersModel,
    assert_exactly_equal,
    instantiate_settings,
    make_small_model,
    train_on_random_data,
)
from support import (
    assert_near,
    make_inference_config,
    make_linear_with_weights,
    make_noiseless_io,
    make_zero_noise_model,
)

import ohmtorch as om

pytestmark = pytest.mark.filterwarnings("ignore::ohmtorch.OhmtorchWarning")


def make_circuit_config(cls=om.InferenceRPUConfig, **fields):
    """Enable slicing, wires, faults and a circuit ADC, on tiles of four inputs."""
    config = cls(**fields)
    config.slicing = om.SlicingParameter(7, 2)
    config.wires = om.WireParameter(5, 5)
    config.faults.stuck_low = 0.01
    config.forward.inp_slice_bits = 3
    config.forward.adc = om.SARADC(9, capacitor_std=0.01, comparator_std=0.001)
    config.mapping.weight_scaling_omega = 0.5
    config.mapping.max_input_size = 4
    return config


def test_all_layer_types_approximate_the_digital_model(device, reference_backend):
    config = make_circuit_config(noise_model=make_zero_noise_model())
    digital = AllLayersModel()
    x = torch.randn(9, 2, 8)
    config.faults.stuck_low = 0
    config.forward.out_noise = 0
    model = om.convert_to_analog(digital, config).eval()
    om.calibrate_adc_ranges(model, [x], quantile=1)
    model.drift_analog_weights(1.0)
    assert 1e-5 < (model(x) - digital(x)).abs().max() < 0.03


class DoublingNoiseModel(om.BaseNoiseModel):
    def apply_programming_noise_to_conductance(self, g_target):
        return 2 * g_target

    def apply_drift_noise_to_conductance(self, g_prog, drift_noise_param, t_inference):
        return g_prog / 2


NOISE_MODEL_CLASSES = (
    om.HermesNoiseModel,
    om.ReRamWan2022NoiseModel,
    om.ReRamCMONoiseModel,
    DoublingNoiseModel,
    om.CustomDriftPCMLikeNoiseModel,
)


@pytest.mark.parametrize("is_sliced", [False, True])
@pytest.mark.parametrize("cls", NOISE_MODEL_CLASSES)
def test_every_noise_model_programs_and_drifts(reference_backend, cls, is_sliced):
    config = make_circuit_config(noise_model=instantiate_settings(cls))
    config.slicing = om.SlicingParameter(7, 2) if is_sliced else om.SlicingParameter()
    config.faults = om.FaultParameter()
    layer = om.AnalogLinear(7, 30, rpu_config=config).eval()
    layer.program_analog_weights()
    programmed = layer.get_weights()[0]
    layer.drift_analog_weights(3600.0)
    drifted = layer.get_weights()[0]
    assert not drifted.equal(programmed)
    assert torch.cosine_similarity(drifted.flatten(), layer.weight.flatten(), 0) > 0.9


@pytest.mark.parametrize("cls", [om.InferenceRPUConfig, om.SingleRPUConfig])
def test_training_converges_with_circuit_effects(device, reference_backend, cls):
    config = make_circuit_config(cls, noise_model=om.PCMLikeNoiseModel())
    config.modifier.type = om.WeightModifierType.ADD_NORMAL
    config.modifier.std_dev = 0.02
    layer = om.AnalogLinear(3, 2, rpu_config=config)
    target = 0.5 * torch.eye(2, 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.2)
    for x in torch.randn(25, 8, 3):
        optimizer.zero_grad()
        (layer(x) - x @ target.T).square().mean().backward()
        optimizer.step()
    assert_near(layer.weight, target, 0.15)


def run_with_fixed_seed(model, x):
    torch.manual_seed(1)
    return model(x)


def test_programmed_state_is_copied_and_saved_but_cleared_by_a_circuit_change(
    reference_backend, tmp_path
):
    model = om.convert_to_analog(make_small_model(), make_circuit_config()).eval()
    x = torch.randn(5, 2, 4)
    next(model.analog_tiles()).set_faults(torch.full((4, 3, 3), om.Fault.OPEN).tril())
    om.calibrate_adc_ranges(model, [x])
    model.drift_analog_weights(100.0)
    om.save(model, tmp_path / "checkpoint")
    loaded = om.convert_to_analog(make_small_model(), make_circuit_config()).eval()
    om.load(loaded, tmp_path / "checkpoint")
    for restored in loaded, copy.deepcopy(model):
        assert_exactly_equal(run_with_fixed_seed(restored, x), run_with_fixed_seed(model, x))
    loaded.drift_analog_weights(1e5)
    train_on_random_data(loaded.train(), torch.optim.SGD(loaded.parameters(), lr=0.1))
    config = make_circuit_config()
    rewired = om.convert_to_analog(make_small_model(), config)
    config.wires.r_row = 0
    model[3].rpu_config.wires.r_row = 0
    rewired.replace_rpu_config(config)
    rewired.load_state_dict(copy.deepcopy(model.state_dict()))
    for layer in rewired[0], model[3]:
        assert_near(layer.get_weights()[0], layer.weight.flatten(1))


def test_one_tile_is_programmed_and_written_independently(reference_backend):
    config = make_circuit_config(noise_model=om.PCMLikeNoiseModel(prog_noise_scale=3))
    layer = om.AnalogLinear(8, 3, rpu_config=config).eval()
    first_tile, second_tile = layer.analog_tiles()
    targets = [tile.get_conductances() for tile in (first_tile, second_tile)]
    second_tile.program_weights()
    assert_near(first_tile.get_conductances(), targets[0])
    assert (second_tile.get_conductances() - targets[1]).abs().max() > 1
    layer.drift_analog_weights(10.0)
    second_tile.set_weights(layer.weight[:, 4:])
    assert_near(second_tile.get_conductances(), targets[1])
    assert layer(torch.ones(8)).isfinite().all()


def test_sweep_preserves_measured_faults_and_calibrated_ranges(reference_backend):
    config = make_inference_config(
        make_noiseless_io(out_res=6), noise_model=make_zero_noise_model(), drift_compensation=None
    )
    layer = make_linear_with_weights([[0.3, 0.3]], config)
    x = torch.ones(1, 2)
    next(layer.analog_tiles()).set_faults([[[om.Fault.OPEN, 0]], [[0, 0]]])
    om.calibrate_adc_ranges(layer, [x])
    table = om.sweep(layer, lambda model: model(x), [1], vary={"forward.out_res": [6, 14]})
    assert_near(table["mean"], 0.3)


def test_sensitivity_compares_wires_with_an_exact_layer(reference_backend):
    config = make_inference_config(noise_model=make_zero_noise_model(), drift_compensation=None)
    config.wires.r_driver = 4e4  # Equal to the resistance of the device at 25 µS.
    table = om.sensitivity(
        make_linear_with_weights([[1.0]], config), lambda model: model(torch.ones(1)), 1.0
    )
    assert_near(table["change"], -0.5)
