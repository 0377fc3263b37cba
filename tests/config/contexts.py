"""A config for each settings class, and the other settings that each field requires."""

from kinds import REQUIRED_FIELD_VALUES, instantiate_settings

import ohmtorch as om
from ohmtorch.config.base import Settings
from ohmtorch.readout.adc_models import TableADC

#: These fields have no effect: they configure aihwkit's implementation, or hold a label.
EXEMPT_FIELDS = {
    "on_the_fly_bindings",
    "offload_input",
    "offload_gradient",
    "d_sparsity",
    "calibration_info",
}

CLASSES = [
    cls
    for cls in (getattr(om, name) for name in om.__all__)
    if isinstance(cls, type) and issubclass(cls, Settings) and "presets" not in cls.__module__
]
ABSTRACT_CLASSES = (
    om.PulsedDevice,
    om.WriteNoiseDevice,
    om.UnitCell,
    om.PulseTransferCompound,
    om.Technology,
)


def make_coarse_device(cls=om.SoftBoundsDevice):
    return cls() if cls is om.SoftBoundsPmaxDevice else cls(dw_min=0.05)


def make_contexts(cls):
    """Return configs that contain an instance of `cls`, each with the path to that instance."""
    instance = instantiate_settings(cls)
    if isinstance(instance, om.PulsedDevice):
        return [(om.RPUConfig(make_coarse_device(cls)), "device")]
    if isinstance(instance, om.UnitCell):
        instance.unit_cell_devices = [make_coarse_device(), make_coarse_device()]
    if isinstance(instance, om.ChoppedTransferCompound):
        instance.in_chop_prob = 0.5
        instance.fast_lr = 0.1
    if isinstance(instance, om.MixedPrecisionCompound):
        instance.device = make_coarse_device()
    if cls is om.IOParameters:
        return [(om.RPUConfig(om.IdealDevice()), "forward")]
    if cls is om.IOParametersIRDropT:
        return [(om.TorchInferenceRPUConfigIRDropT(), "forward")]
    if isinstance(instance, TableADC):
        return [
            (
                om.RPUConfig(om.IdealDevice(), om.IOParameters(out_bound=1, adc=instance)),
                "forward.adc",
            )
        ]
    if cls is om.UpdateParameters:
        return [(om.RPUConfig(make_coarse_device()), "update")]
    if isinstance(instance, om.SimpleDriftParameter):
        device = make_coarse_device() if cls is om.DriftParameter else om.FloatingPointDevice()
        device.drift.nu = 0.1
        return [(om.RPUConfig(device), "device.drift")]
    if isinstance(instance, om.BaseConductanceConverter):
        model = om.PCMLikeNoiseModel(g_converter=instance)
        return [(om.InferenceRPUConfig(noise_model=model), "noise_model.g_converter")]
    if isinstance(instance, om.BaseNoiseModel):
        return [(om.InferenceRPUConfig(noise_model=instance), "noise_model")]
    if cls is om.InputRangeParameter:
        config = om.InferenceRPUConfig()
        config.pre_post.input_range = cls(enable=True, init_value=1.0, init_from_data=0)
        return [(config, "pre_post.input_range")]
    for name, value in vars(om.RPUConfig()).items():
        if type(value) is cls and name != "device":
            return [(om.InferenceRPUConfig(), name), (om.RPUConfig(make_coarse_device()), name)]
    return [(om.RPUConfig(instance), "device")]


_UNMANAGED = om.UpdateParameters(update_management=False, update_bl_management=False)
_BOUND = {"out_bound": 0.3}
_TWO_PASSES = {"mv_type": om.AnalogMVType.POS_NEG_SEPARATE}
_NOISE = {"type": om.WeightModifierType.ADD_NORMAL, "std_dev": 0.1}
_ROUNDING = {"type": om.WeightModifierType.DISCRETIZE, "res": 0.1}
_PCM = {"type": om.WeightModifierType.PCM_NOISE, "std_dev": 1.0}
_REMAP = {"type": om.WeightRemapType.CHANNELWISE_SYMMETRIC}
_IMPLICIT = {"pulse_type": om.PulseType.DETERMINISTIC_IMPLICIT}
_REFRESH = {"refresh_every": 1, "refresh_upper_thres": 0.3, "refresh_lower_thres": 0.1}
_CLIPPING_READOUT = {
    "/forward.noise_management": om.NoiseManagementType.NONE,
    "/forward.bound_management": om.BoundManagementType.NONE,
    "/forward.out_bound": 0.3,
}

#: Alternative edits that enable a field. A path that starts with "/" is relative to the config,
#: and any other to the settings that contain the field.
PREREQUISITES = {
    "construction_seed": [{"/forward.out_noise_std": 0.5}],
    "wg_ratio": [{"g_offset": 1.0}],
    "dw_min_std": [{"table_up": [[0.5, 1.5], [0.5, 1.5]]}],
    "ir_drop_segments": [{"ir_drop_rs": 1000.0}],
    "gradient_relative": [{"init_value": 0.3}],
    "fixed_bl": [{"update_bl_management": False, "desired_bl": 2}],
    "update_management": [{"update_bl_management": False}],
    "log_g0": [{"nu_k": 0.01}],
    "invertibility_test": [
        {"invertibility_test": False, "g_lst": [[0, 9, 25], *REQUIRED_FIELD_VALUES["g_lst"][1:]]}
    ],
    "ir_drop": [{"ir_drop_g_ratio": 100.0}],
    "with_reset_prob": [{"n_reads_per_transfer": 5}],
    "transfer_update": [{"transfer_lr": 10.0}],
    "buffer_cap": [{"forget_buffer": False, "transfer_lr": 10.0}],
    "tail_weightening": [{"tail_weightening": 2.0, "transfer_lr": 10.0}],
    "refresh_forward": [_REFRESH],
    "refresh_update": [_REFRESH],
    "noise_type": [{"noise_type": om.WeightNoiseInjectionType.ADD_NORMAL, "std_dev": 0.1}],
    "quantization_type": [{"quantization_type": om.WeightQuantizationType.DISCRETIZE, "res": 0.1}],
    "corrupt_devices_range": [{"corrupt_devices_prob": 0.5}],
    "perfect_bias": [{"/mapping.digital_bias": False}],
    "lifetime_dtod": [{"lifetime": 10.0}],
    "diffusion_dtod": [{"diffusion": 0.1}],
    "enforce_consistency": [{"dw_min_dtod": 3.0, "w_min_dtod": 3.0}],
    "apply_write_noise_on_set": [{"write_noise_std": 1.0}],
    "reverse_offset": [{"reverse_up": True}],
    "subtract_symmetry_point": [{"up_down": 0.3}],
    "n_estimation_steps": [{"subtract_symmetry_point": True}],
    "mean_bound_reference": [{"gamma_up": 0.5}],
    **dict.fromkeys(["max_bm_factor", "max_bm_res", "bm_test_negative_bound"], [_BOUND]),
    "bound_management": [_BOUND],
    "ir_drop_g_ratio": [{"ir_drop": 1.0, "ir_drop_g_ratio": 100.0}],
    "out_nonlinearity_std": [{"out_nonlinearity": 0.5}],
    "slope_calibration": [{"out_nonlinearity": 0.5}, {"r_series": 0.1}],
    "v_offset_w_min": [{"v_offset_std": 0.1}],
    "w_read_asymmetry_dtod": [_TWO_PASSES],
    "w_noise": [{"w_noise_type": om.WeightNoiseType.ADDITIVE_CONSTANT}],
    "w_noise_type": [{"w_noise_type": om.WeightNoiseType.ADDITIVE_CONSTANT, "w_noise": 0.1}],
    "xdep_pcm_read_noise_scale": [{"apply_xdep_pcm_read_noise": True}],
    "split_mode_bit_shift": [{"mv_type": om.AnalogMVType.SPLIT_MODE}],
    **dict.fromkeys(["x_res_implicit", "d_res_implicit"], [_IMPLICIT]),
    "sto_round": [_ROUNDING, {"res": 0.2}],
    "auto_momentum": [{"auto_scale": True}],
    "scale_transfer_lr": [{"transfer_lr": 5.0}],
    **dict.fromkeys(["units_in_mbatch", "refresh_upper_thres", "refresh_lower_thres"], [_REFRESH]),
    "first_update_idx": [{"update_policy": om.VectorUnitCellUpdatePolicy.SINGLE_FIXED}],
    "random_row": [{"n_rows_per_transfer": 1}],
    "stoc_round_x": [{"n_x_bins": 3}],
    "stoc_round_d": [{"n_d_bins": 3}],
    "fixed_value": [{"type": om.WeightClipType.FIXED_VALUE, "fixed_value": 0.1}],
    "sigma": [{"type": om.WeightClipType.LAYER_GAUSSIAN, "sigma": 1.0}],
    **dict.fromkeys(["remapped_wmax", "max_scale_range"], [_REMAP]),
    "max_scale_ref": [_REMAP | {"max_scale_range": 1.0}],
    **dict.fromkeys(["std_dev", "per_batch_sample", "enable_during_test"], [_NOISE]),
    **dict.fromkeys(["rel_to_actual_wmax", "copy_last_column"], [_NOISE]),
    "assumed_wmax": [_NOISE | {"rel_to_actual_wmax": False}],
    "res": [_ROUNDING],
    "dorefa_clip": [_ROUNDING | {"type": om.WeightModifierType.DOREFA}],
    "coeffs": [_NOISE | {"type": om.WeightModifierType.POLY}],
    "g_max": [_NOISE | {"type": om.WeightModifierType.PROG_NOISE}],
    **dict.fromkeys(["pcm_zero_thres", "pcm_t_inference"], [_PCM]),
    **dict.fromkeys(["pcm_prob_at_reset", "pcm_prob_at_gmax", "pcm_prob_at_random"], [_PCM]),
    "pcm_t0": [_PCM | {"pcm_t_inference": 100.0}],
    "weight_scaling_columnwise": [{"weight_scaling_omega": 0.5}],
    "weight_scaling_lr_compensation": [{"weight_scaling_omega": 0.1, "/update": _UNMANAGED}],
    "out_scaling_columnwise": [{"learn_out_scaling": True}],
    "init_std_alpha": [{"init_from_data": 2}],
    "decay": [{"input_min_percentage": 0.1}],
    "manage_output_clipping": [_CLIPPING_READOUT],
    "inp_analog_sum": [{"inp_slice_bits": 2}],
    **dict.fromkeys(["slices", "mapping", "subtract_after_adc"], [{"bits": 5}]),
    "columns_per_adc": [{"comparator_std": 0.1}, {"thresholds": [[0.0], [0.1], [0.2], [0.3]]}],
    "parasitic_capacitance": [{"gain_db": 20.0}],
    "output_min_percentage": [_CLIPPING_READOUT | {"manage_output_clipping": True}],
}
#: Valid values that cannot be derived from the current value.
ALTERNATIVE_VALUES = {
    "num_devices": [1],
    "adc": [om.SARADC()],
    "levels": [[-1.0, 0.5]],
    "refresh_update": [om.UpdateParameters(desired_bl=1)],
    "acceptance_range": [2.0],
    "custom_drift_model": [
        REQUIRED_FIELD_VALUES["custom_drift_model"] | {"nu_mean_lst": [0.2, 0.2]}
    ],
}
