"""Complete configurations for hardware-aware training and inference."""

from ohmtorch.crossbar.config import (
    InferenceRPUConfig,
    InputRangeParameter,
    MappingParameter,
    PrePostProcessingParameter,
    TorchInferenceRPUConfig,
)
from ohmtorch.hwa.clipping import (
    WeightClipParameter,
    WeightClipType,
    WeightRemapParameter,
    WeightRemapType,
)
from ohmtorch.hwa.modifier import WeightModifierParameter, WeightModifierType
from ohmtorch.presets.periphery import PresetIOParameters
from ohmtorch.readout.parameters import (
    BoundManagementType,
    IOParameters,
    NoiseManagementType,
    WeightNoiseType,
)

_CLIP_AT_ONE = WeightClipParameter(fixed_value=1.0, type=WeightClipType.FIXED_VALUE)


class StandardHWATrainingPreset(InferenceRPUConfig):
    """The benchmark setting of Rasch et al., Nat. Commun. 14:5282, 2023. It has no modifier."""

    forward = PresetIOParameters(
        inp_res=254,
        out_res=254,
        out_bound=10.0,
        out_noise=0.04,
        w_noise=0.0175,
        w_noise_type=WeightNoiseType.PCM_READ,
        ir_drop=1.0,
        noise_management=NoiseManagementType.CONSTANT,
        nm_thres=1.0,
        bound_management=BoundManagementType.NONE,
    )
    mapping = MappingParameter(
        weight_scaling_omega=1.0,
        weight_scaling_columnwise=True,
        learn_out_scaling=True,
        out_scaling_columnwise=True,
        max_output_size=0,
    )
    pre_post = PrePostProcessingParameter(InputRangeParameter(enable=True))
    clip = _CLIP_AT_ONE
    remap = WeightRemapParameter(type=WeightRemapType.CHANNELWISE_SYMMETRIC)


class FloatingPointPreset(TorchInferenceRPUConfig):
    """A perfect readout and an unlimited tile size. Programming still adds the noise of PCM."""

    forward = IOParameters(is_perfect=True)
    mapping = MappingParameter(max_input_size=0, max_output_size=0)


class WebComposerInferenceRPUConfig(InferenceRPUConfig):
    """The setting of IBM's Analog AI Composer."""

    forward = PresetIOParameters()
    mapping = MappingParameter(
        weight_scaling_omega=1.0, weight_scaling_columnwise=True, learn_out_scaling=True
    )
    modifier = WeightModifierParameter(std_dev=0.1, type=WeightModifierType.ADD_NORMAL)
    clip = _CLIP_AT_ONE


class OldWebComposerInferenceRPUConfig(WebComposerInferenceRPUConfig):
    """The first version of the Analog AI Composer's setting: one tile with an analog bias."""

    mapping = MappingParameter(
        digital_bias=False,
        weight_scaling_omega=1.0,
        weight_scaling_columnwise=True,
        max_input_size=0,
        max_output_size=0,
    )
