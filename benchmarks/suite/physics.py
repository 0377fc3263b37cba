"""Cases for every device, algorithm, pulse type, readout option and modifier, on one layer each."""

from aihwkit.simulator import configs, presets
from aihwkit.simulator.configs import (
    AnalogMVType,
    BoundManagementType,
    NoiseManagementType,
    VectorUnitCellUpdatePolicy,
    WeightModifierType,
    WeightNoiseType,
)

from benchmarks.configs import make_algorithm_factory, make_unit_cell_factory, override_fields
from benchmarks.suite.steps import (
    PCM,
    PULSED,
    STANDARD,
    build_inference_step,
    build_tile_step,
    build_training_step,
    make_linear_factory,
)
from benchmarks.timing import make_timed_case

LAYER = make_linear_factory(400, 300)
INPUT_SHAPE = (96, 400)


def make_device_factory(name, **fields):
    """Return a factory of pulsed SGD configs with the device class `{name}Device`."""
    return lambda: configs.SingleRPUConfig(device=getattr(configs, f"{name}Device")(**fields))


def make_training_cases(config_factories):
    return {
        name: make_timed_case(build_training_step, LAYER, config_factory, INPUT_SHAPE)
        for name, config_factory in config_factories.items()
    }


def make_update_case(config_factory, **options):
    return make_timed_case(
        build_tile_step, "update", size=300, batch_size=48, config_factory=config_factory, **options
    )


STEP_TABLE = [[1.0, 1.5, 2.0], [0.5, 1.0, 1.5], [0.0, 0.2, 0.4]]
DEVICE_CONFIGS = {
    "constant-step": make_device_factory("ConstantStep"),
    "linear-step": make_device_factory("LinearStep", gamma_up=0.5, gamma_down=0.5),
    "soft-bounds": make_device_factory("SoftBounds"),
    "soft-bounds-pmax": make_device_factory("SoftBoundsPmax"),
    "soft-bounds-reference": make_device_factory("SoftBoundsReference"),
    "exp-step": make_device_factory("ExpStep"),
    "pow-step": make_device_factory("PowStep"),
    "pow-step-reference": make_device_factory("PowStepReference"),
    "piecewise-step": make_device_factory(
        "PiecewiseStep", piecewise_up=STEP_TABLE[1], piecewise_down=STEP_TABLE[0]
    ),
    "table-step": make_device_factory(
        "TableStep", table_up=STEP_TABLE, table_down=STEP_TABLE[::-1]
    ),
    "ideal": make_device_factory("Ideal"),
    "floating-point": configs.FloatingPointRPUConfig,
    "write-noise": presets.ReRamESPreset,
    "decay-diffusion": make_device_factory("ConstantStep", lifetime=1e4, diffusion=1e-3),
}
ALGORITHM_CONFIGS = {
    **{
        name: make_algorithm_factory(name) for name in ("tiki-taka", "ttv2", "c-ttv2", "agad", "mp")
    },
    "vector": make_unit_cell_factory(configs.VectorUnitCell),
    "vector-random": make_unit_cell_factory(
        configs.VectorUnitCell, update_policy=VectorUnitCellUpdatePolicy.SINGLE_RANDOM
    ),
    "vector-sequential": make_unit_cell_factory(
        configs.VectorUnitCell, update_policy=VectorUnitCellUpdatePolicy.SINGLE_SEQUENTIAL
    ),
    "reference": make_unit_cell_factory(configs.ReferenceUnitCell),
    "one-sided": presets.PCMPreset,
    "mp-one-sided": presets.MixedPrecisionPCMPreset,
    "buffered": make_unit_cell_factory(configs.BufferedTransferCompound),
    "three-arrays": make_unit_cell_factory(configs.TransferCompound, device_count=3),
    "tiki-taka-by-sample": override_fields(
        make_algorithm_factory("tiki-taka"), device={"units_in_mbatch": False}
    ),
    "tiki-taka-random": override_fields(
        make_algorithm_factory("tiki-taka"),
        device={"units_in_mbatch": False, "random_selection": True},
    ),
}
UPDATE_FIELDS = {
    **{
        pulse_type.name.lower().replace("_", "-"): {"pulse_type": pulse_type}
        for pulse_type in configs.PulseType
    },
    "unmanaged": {"update_management": False, "update_bl_management": False},
    "long-trains": {"desired_bl": 200, "update_bl_management": False},
}
# Each entry compiles a kernel, so inexpensive options share an entry.
READOUT_FIELDS = {
    "default": {},
    "perfect": {"is_perfect": True},
    "dac": {"inp_noise": 0.01, "inp_sto_round": True, "inp_asymmetry": 0.02},
    "adc": {"out_noise_std": 0.1, "out_sto_round": True, "out_asymmetry": 0.02, "out_scale": 0.9},
    "nonlinear": {"out_nonlinearity": 0.1, "out_nonlinearity_std": 0.1, "slope_calibration": 0.5},
    "two-passes": {"mv_type": AnalogMVType.POS_NEG_SEPARATE, "w_read_asymmetry_dtod": 0.02},
    "two-conversions": {"mv_type": AnalogMVType.POS_NEG_SEPARATE_DIGITAL_SUM},
    "additive-noise": {"w_noise": 0.02, "w_noise_type": WeightNoiseType.ADDITIVE_CONSTANT},
    "pcm-noise": {"w_noise": 0.02, "w_noise_type": WeightNoiseType.PCM_READ},
    "ir-drop": {"ir_drop": 1.0},
    "offsets": {"v_offset_std": 0.01, "r_series": 0.01},
    "unmanaged": {
        "noise_management": NoiseManagementType.NONE,
        "bound_management": BoundManagementType.NONE,
    },
    "scale-by-sums": {"noise_management": NoiseManagementType.ABS_MAX_NP_SUM},
    "scale-by-max": {"noise_management": NoiseManagementType.MAX},
    "scale-by-constant": {"noise_management": NoiseManagementType.CONSTANT, "nm_thres": 3.0},
    "scale-by-average": {"noise_management": NoiseManagementType.AVERAGE_ABS_MAX},
    "saturating": {"out_bound": 0.3},
    "saturating-worst-case": {
        "out_bound": 0.3,
        "bound_management": BoundManagementType.ITERATIVE_WORST_CASE,
    },
}
HARDWARE_AWARE_CONFIGS = {
    "add-normal": override_fields(
        PCM, modifier={"type": WeightModifierType.ADD_NORMAL, "std_dev": 0.05}
    ),
    "poly-drop": override_fields(
        PCM, modifier={"type": WeightModifierType.POLY, "std_dev": 0.05, "pdrop": 0.1}
    ),
    "clip": override_fields(PCM, clip={"type": configs.WeightClipType.LAYER_GAUSSIAN}),
    "standard": STANDARD,
    "torch-tile": configs.TorchInferenceRPUConfig,
}
#: The mean number of pulses that an update requests per cell and sample.
PULSE_DENSITIES = {"sparse": 0.001, "medium": 0.03, "dense": 1, "full": 30}

GROUPS = {
    "device": make_training_cases(DEVICE_CONFIGS),
    "algorithm": make_training_cases(ALGORITHM_CONFIGS),
    "pulses": {
        **{
            name: make_update_case(override_fields(PULSED, update=fields))
            for name, fields in UPDATE_FIELDS.items()
        },
        **{
            f"{density}-{name}": make_update_case(DEVICE_CONFIGS[name], mean_pulses=mean_pulses)
            for name in ("constant-step", "soft-bounds", "exp-step")
            for density, mean_pulses in PULSE_DENSITIES.items()
        },
    },
    "readout": {
        **{
            name: make_timed_case(
                build_inference_step, LAYER, override_fields(PULSED, forward=fields), INPUT_SHAPE
            )
            for name, fields in READOUT_FIELDS.items()
        },
        "time-stepped": make_timed_case(
            build_inference_step,
            make_linear_factory(100, 60),
            configs.TorchInferenceRPUConfigIRDropT,
            (12, 100),
        ),
    },
    "hardware-aware": make_training_cases(HARDWARE_AWARE_CONFIGS),
}
