"""Scenarios that run unchanged on aihwkit and, through its import paths, on ohmtorch.

A scenario is a function of a torch device. It runs one independent trial, and returns scalar
statistics by name. Scenario and statistic names are keys of statistics.json.
"""

from functools import partial

import torch
from aihwkit.nn import AnalogConv2d, AnalogLinear
from aihwkit.optim import AnalogSGD
from aihwkit.simulator import configs, presets
from aihwkit.simulator.tiles import AnalogTile
from fidelity import inference
from fidelity.measures import compute_moments, make_fixed_normal

_MATERIALS = """
    Capacitor EcRam EcRamMO GokmenVlasov Idealized PCM ReRamArrayHfO2 ReRamArrayOM ReRamES ReRamSB
"""
PRESET_DEVICE_NAMES = [f"{name}PresetDevice" for name in _MATERIALS.split()]
COARSE_STEPS = {"dw_min": 0.02, "up_down": 0.1, "up_down_dtod": 0.1}
OFFSET_REFERENCE = {"reference_mean": 0.02, "reference_std": 0.03, "subtract_symmetry_point": True}
# Where a reference lies beyond a cell's bounds, aihwkit takes powers of negative numbers.
LOW_VARIATION = {"w_min_dtod": 0.1, "w_max_dtod": 0.1, "dw_min_dtod": 0.1}
DEVICE_FACTORIES = {
    "constant": lambda: configs.ConstantStepDevice(**COARSE_STEPS, corrupt_devices_prob=0.1),
    "inconsistent": lambda: configs.ConstantStepDevice(
        **COARSE_STEPS, dw_min_dtod=0.8, enforce_consistency=False
    ),
    "ageing": lambda: configs.ConstantStepDevice(
        **COARSE_STEPS,
        lifetime=5,
        lifetime_dtod=0.3,
        diffusion=0.05,
        diffusion_dtod=0.4,
        reset=0.1,
        reset_dtod=0.1,
    ),
    "linear": lambda: configs.LinearStepDevice(
        **COARSE_STEPS, gamma_up=0.6, gamma_down=0.3, write_noise_std=2
    ),
    "linear, own bounds": lambda: configs.LinearStepDevice(
        **COARSE_STEPS,
        gamma_up=-0.5,
        allow_increasing=True,
        mean_bound_reference=False,
        mult_noise=False,
    ),
    "soft bounds": lambda: configs.SoftBoundsDevice(**COARSE_STEPS, dw_min_dtod_log_normal=True),
    "soft bounds, reversed": lambda: configs.SoftBoundsDevice(
        **COARSE_STEPS, reverse_down=True, reverse_offset=0.2
    ),
    "pmax": lambda: configs.SoftBoundsPmaxDevice(p_max=100, alpha=0.01),
    "soft bounds, reference": lambda: configs.SoftBoundsReferenceDevice(
        **COARSE_STEPS, **OFFSET_REFERENCE, **LOW_VARIATION, slope_up_dtod=0.15, slope_down_dtod=0.1
    ),
    "exponential": lambda: configs.ExpStepDevice(
        **COARSE_STEPS, dw_min_std_add=0.03, dw_min_std_slope=0.1
    ),
    "power": lambda: configs.PowStepDevice(
        **COARSE_STEPS, pow_gamma=1.5, pow_up_down=0.2, pow_up_down_dtod=0.1
    ),
    "power, reference": lambda: configs.PowStepReferenceDevice(
        **COARSE_STEPS, **OFFSET_REFERENCE, **LOW_VARIATION
    ),
    "piecewise": lambda: configs.PiecewiseStepDevice(
        **COARSE_STEPS, piecewise_up=[2, 1.5, 1, 0.2], piecewise_down=[0.3, 0.5, 2, 1]
    ),
} | {name: getattr(presets, name) for name in PRESET_DEVICE_NAMES}

UPDATE_FIELDS = {
    "default": {},
    "stochastic": {"pulse_type": configs.PulseType.STOCHASTIC},
    "mean count": {"pulse_type": configs.PulseType.MEAN_COUNT, "res": 0.1, "sto_round": True},
    "implicit": {"pulse_type": configs.PulseType.DETERMINISTIC_IMPLICIT, "x_res_implicit": 0.1},
    "exact with device": {"pulse_type": configs.PulseType.NONE_WITH_DEVICE},
    "short": {"desired_bl": 2, "um_grad_scale": 0.7},
    "fixed length": {"update_bl_management": False, "res": 0.2},
    "unmanaged": {
        "update_bl_management": False,
        "update_management": False,
        "desired_bl": 3,
        "fixed_bl": False,
    },
}

READOUT_FIELDS = {
    "default": {},
    "input noise": {"inp_noise": 0.1, "inp_asymmetry": 0.2},
    "stochastic rounding": {
        "inp_res": 6,
        "inp_sto_round": True,
        "out_res": 50,
        "out_sto_round": True,
    },
    "noise spread": {
        "out_noise": 0.3,
        "out_noise_std": 0.5,
        "out_asymmetry": 0.2,
        "out_scale": 1.5,
    },
    "constant read noise": {
        "w_noise": 0.1,
        "w_noise_type": configs.WeightNoiseType.ADDITIVE_CONSTANT,
    },
    "PCM read noise": {"w_noise": 0.2, "w_noise_type": configs.WeightNoiseType.PCM_READ},
    "IR drop": {"ir_drop": 1.0, "ir_drop_g_ratio": 300.0},
    "nonlinearity": {
        "out_nonlinearity": 2.0,
        "out_nonlinearity_std": 0.3,
        "slope_calibration": 0.1,
    },
    "offsets": {"v_offset_std": 0.05, "r_series": 0.05, "v_offset_w_min": -0.6},
    "two passes": {"mv_type": configs.AnalogMVType.POS_NEG_SEPARATE, "w_read_asymmetry_dtod": 0.3},
    "two conversions": {
        "mv_type": configs.AnalogMVType.POS_NEG_SEPARATE_DIGITAL_SUM,
        "out_bound": 2.0,
    },
    "repeats": {"out_bound": 1.0},
    "repeats, positive only": {
        "out_bound": 1.0,
        "bm_test_negative_bound": False,
        "max_bm_factor": 0,
    },
    "worst case": {
        "out_bound": 1.0,
        "bound_management": configs.BoundManagementType.ITERATIVE_WORST_CASE,
    },
    "clipping": {
        "out_bound": 1.0,
        "bound_management": configs.BoundManagementType.NONE,
        "noise_management": configs.NoiseManagementType.NONE,
    },
    "signed maximum": {"noise_management": configs.NoiseManagementType.MAX, "nm_thres": 2.0},
    "sums": {"noise_management": configs.NoiseManagementType.ABS_MAX_NP_SUM, "out_bound": 4.0},
    "constant scale": {"noise_management": configs.NoiseManagementType.CONSTANT, "nm_thres": 1.5},
}


def build_coarse_device(**fields):
    """Return a soft-bounds device with large steps, so that a short run changes it measurably."""
    return configs.SoftBoundsReferenceDevice(**{"dw_min": 0.02, **fields})


def make_algorithm_factory(algorithm, n_devices=1, **fields):
    """Return a factory of `build_config(algorithm, ...)`, with `fields` set on its device."""

    def build_config():
        config = configs.build_config(algorithm, build_coarse_device(), n_devices=n_devices)
        for name, value in fields.items():
            setattr(config.device, name, value)
        return config

    return build_config


def make_unit_cell_factory(cls, *devices, **fields):
    return lambda: configs.UnitCellRPUConfig(device=cls(unit_cell_devices=list(devices), **fields))


ONE_SIDED_DEVICE = configs.SoftBoundsDevice(dw_min=0.03, w_min=0.0, w_max=1.0, w_max_dtod=0.1)
FREQUENT_TRANSFERS = {"units_in_mbatch": False, "transfer_every": 2}
# Each of these runs on a linear and on a convolutional layer.
ALGORITHM_FACTORIES = {
    "sgd": make_algorithm_factory("sgd"),
    "random device": make_algorithm_factory("sgd", n_devices=3),
    "all devices": make_unit_cell_factory(
        configs.VectorUnitCell, build_coarse_device(), configs.LinearStepDevice(dw_min=0.01)
    ),
    "reference": make_unit_cell_factory(
        configs.ReferenceUnitCell, configs.ConstantStepDevice(dw_min=0.02)
    ),
    "one-sided": make_unit_cell_factory(
        configs.OneSidedUnitCell, ONE_SIDED_DEVICE, refresh_every=1, refresh_upper_thres=0.4
    ),
    "tiki-taka": make_algorithm_factory("tiki-taka", n_reads_per_transfer=3, gamma=0.2),
    "buffered": make_unit_cell_factory(
        configs.BufferedTransferCompound,
        build_coarse_device(),
        build_coarse_device(dw_min=0.01),
        **FREQUENT_TRANSFERS,
    ),
    "ttv2": make_algorithm_factory("ttv2"),
    "c-ttv2": make_algorithm_factory("c-ttv2", in_chop_prob=0.3, out_chop_prob=0.2, fast_lr=0.3),
    "agad": make_algorithm_factory("agad", in_chop_prob=0.25, tail_weightening=2),
    "mp": make_algorithm_factory("mp"),
}
# These run on a linear layer only.
VARIANT_FACTORIES = {
    "ttv2, rows": make_algorithm_factory(
        "ttv2", transfer_columns=False, transfer_every=2, momentum=0.5
    ),
    "ttv2, subtracting": make_algorithm_factory(
        "ttv2", forget_buffer=False, step=0.6, buffer_granularity=3.0
    ),
    "tiki-taka, random lines": make_algorithm_factory(
        "tiki-taka", **FREQUENT_TRANSFERS, random_selection=True, with_reset_prob=0.2
    ),
    "tiki-taka, input noise": make_algorithm_factory(
        "tiki-taka", **FREQUENT_TRANSFERS, transfer_forward=configs.IOParameters(inp_noise=0.3)
    ),
    "tiki-taka, three devices": make_unit_cell_factory(
        configs.TransferCompound,
        build_coarse_device(),
        build_coarse_device(),
        build_coarse_device(),
        gamma=0.5,
        units_in_mbatch=False,
        transfer_every_vec=[1, 3, 0],
    ),
    "one-sided, in samples": make_unit_cell_factory(
        configs.OneSidedUnitCell,
        ONE_SIDED_DEVICE,
        refresh_every=5,
        units_in_mbatch=False,
        refresh_upper_thres=0.4,
    ),
    "mp, phase change": presets.MixedPrecisionPCMPreset,
    "mp, quantised": make_algorithm_factory("mp", n_x_bins=5, n_d_bins=3),
}


def measure_pulsed_updates(device_factory, update_fields, torch_device):
    """Return the weights' moments after upward pulses, downward pulses, and decay and diffusion."""
    config = configs.SingleRPUConfig(
        device=device_factory(), update=configs.UpdateParameters(**update_fields)
    )
    tile = AnalogTile(24, 24, config).to(torch_device)
    tile.set_weights(torch.zeros(24, 24))
    step_size = 0.03 if hasattr(config.device, "p_max") else config.device.dw_min
    tile.set_learning_rate(5 * step_size)
    statistics = {}
    for direction, input_value, gradient_value in [("up", 0.9, -0.7), ("down", 0.43, 1.3)]:
        inputs = torch.full((3, 24), input_value, device=torch_device)
        output_gradients = torch.full((3, 24), gradient_value, device=torch_device)
        tile.update(inputs, output_gradients)
        statistics |= compute_moments(direction, tile.get_weights()[0])
    tile.post_update_step()
    return statistics | compute_moments("aged", tile.get_weights()[0])


def measure_readout(readout_fields, torch_device):
    """Return the errors of the forward and backward products, reading each vector twice."""
    config = configs.SingleRPUConfig(device=configs.IdealDevice())
    config.forward = configs.IOParameters(**readout_fields)
    config.backward = configs.IOParameters(**readout_fields)
    tile = AnalogTile(24, 32, config).to(torch_device)
    weights = 0.25 * make_fixed_normal(24, 32) + 0.05
    tile.set_weights(weights)
    statistics = {}
    for direction, matrix in [("forward", weights.T), ("backward", weights)]:
        inputs = make_fixed_normal(8, len(matrix))
        outputs = getattr(tile, direction)(inputs.repeat(2, 1).to(torch_device))
        first_read, second_read = outputs.detach().cpu().chunk(2)
        expected = inputs @ matrix
        error = first_read - expected
        statistics |= compute_moments(direction, error)
        statistics[f"{direction} gain"] = (error * expected).mean()
        statistics[f"{direction} noise"] = (first_read - second_read).square().mean()
    return statistics


def build_linear_regression(config):
    """Return a linear layer, 12 input batches and their targets."""
    layer = AnalogLinear(8, 6, bias=False, rpu_config=config)
    input_batches = make_fixed_normal(12, 12, 8)
    target_weight = 0.2 * make_fixed_normal(6, 8) + 0.1
    return layer, input_batches, input_batches @ target_weight.T


def build_conv_regression(config):
    """Return a convolution with a 6 × 8 matrix, 12 input batches and their targets."""
    layer = AnalogConv2d(2, 6, 2, bias=False, rpu_config=config)
    input_batches = make_fixed_normal(12, 2, 2, 3, 4)
    target_weight = 0.2 * make_fixed_normal(6, 2, 2, 2) + 0.1
    target_batches = [torch.nn.functional.conv2d(batch, target_weight) for batch in input_batches]
    return layer, input_batches, target_batches


def measure_training(config_factory, build_regression, torch_device):
    """Return the loss of every fourth step, and the final moments of each hidden weight array."""
    config = config_factory()
    layer, input_batches, target_batches = build_regression(config)
    layer.set_weights(torch.zeros(6, 8))
    layer = layer.to(torch_device)
    if isinstance(config.device, configs.MixedPrecisionCompound):
        # aihwkit's transfers are one sample late. An initial zero sample aligns them with batches.
        (tile,) = layer.analog_tiles()
        tile.update(torch.zeros(1, 8, device=torch_device), torch.zeros(1, 6, device=torch_device))
    optimizer = AnalogSGD(layer.parameters(), lr=0.1)
    statistics = {}
    batches = zip(input_batches, target_batches, strict=True)
    for step, (inputs, targets) in enumerate(batches, start=1):
        optimizer.zero_grad()
        loss = (layer(inputs.to(torch_device)) - targets.to(torch_device)).square().mean()
        loss.backward()
        optimizer.step()
        if step % 4 == 0:
            statistics[f"loss {step}"] = loss.detach().cpu()
    hidden_parameters = next(layer.analog_tiles()).get_hidden_parameters()
    for name in sorted(hidden_parameters):
        if "weight" in name:
            statistics |= compute_moments(name, hidden_parameters[name])
    return statistics


SCENARIOS = {
    **{
        f"device: {name}": partial(measure_pulsed_updates, factory, {})
        for name, factory in DEVICE_FACTORIES.items()
    },
    **{
        f"update: {name}": partial(measure_pulsed_updates, DEVICE_FACTORIES["soft bounds"], fields)
        for name, fields in UPDATE_FIELDS.items()
    },
    **{
        f"readout: {name}": partial(measure_readout, fields)
        for name, fields in READOUT_FIELDS.items()
    },
    **{
        f"linear: {name}": partial(measure_training, factory, build_linear_regression)
        for name, factory in (ALGORITHM_FACTORIES | VARIANT_FACTORIES).items()
    },
    **{
        f"convolution: {name}": partial(measure_training, factory, build_conv_regression)
        for name, factory in ALGORITHM_FACTORIES.items()
    },
    **inference.SCENARIOS,
}


def estimate_statistics(scenario_name, trial_count, torch_device="cpu"):
    """Return {statistic name: [mean over the trials, standard error of that mean]}."""
    if scenario_name == "standard error":
        trial_count //= 4  # Its 512 × 512 tile makes each trial slow.
    trials = [SCENARIOS[scenario_name](torch_device) for _ in range(trial_count)]
    rows = [[float(value) for value in trial.values()] for trial in trials]
    table = torch.tensor(rows, dtype=torch.float64, device="cpu")
    estimates = torch.stack([table.mean(0), table.std(0) / trial_count**0.5], dim=1)
    return dict(zip(trials[0], estimates.tolist(), strict=True))


_SETTINGS_CLASS_NAMES = """
    ConstantStepDevice LinearStepDevice SoftBoundsDevice SoftBoundsReferenceDevice ExpStepDevice
    PowStepDevice PowStepReferenceDevice PiecewiseStepDevice IdealDevice FloatingPointDevice
    SingleRPUConfig TransferCompound BufferedTransferCompound ChoppedTransferCompound
    DynamicTransferCompound VectorUnitCell ReferenceUnitCell OneSidedUnitCell MixedPrecisionCompound
"""
_INFERENCE_PRESET_NAMES = ("StandardHWATrainingPreset", "FloatingPointPreset")
_PRESET_NAMES = [
    *PRESET_DEVICE_NAMES,
    "StandardIOParameters",
    "PCMPresetUnitCell",
    *(
        name
        for name in dir(presets)
        if name.endswith("Preset") and name not in _INFERENCE_PRESET_NAMES
    ),
]
_ALGORITHM_NAMES = """
    sgd tiki-taka tt ttv1 ttv2 chopped-ttv2 ttv3 c-ttv2 agad ttv4 mp mixed-precision
"""
#: Factories of the settings whose defaults are compared. The names are keys of defaults.json.
DEFAULT_FACTORIES = {
    **{name: getattr(configs, name) for name in _SETTINGS_CLASS_NAMES.split()},
    **{name: getattr(presets, name) for name in _PRESET_NAMES},
    **{
        name: partial(configs.build_config, name, configs.ExpStepDevice)
        for name in _ALGORITHM_NAMES.split()
    },
    "sgd on three": partial(configs.build_config, "SGD", configs.ExpStepDevice, n_devices=3),
    **inference.DEFAULT_FACTORIES,
}
