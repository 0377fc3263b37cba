"""`RPUConfig`, the configuration of a crossbar, and its subclasses with aihwkit's names."""

import enum
from pathlib import Path
from typing import Annotated, ClassVar

import torch
from annotated_types import Ge

from ohmtorch.algorithms.base import Algorithm
from ohmtorch.algorithms.compound import Compound, UnitCell
from ohmtorch.algorithms.ideal import IdealUpdate
from ohmtorch.algorithms.mixed_precision import MixedPrecisionCompound
from ohmtorch.algorithms.sgd import PulsedSGD
from ohmtorch.algorithms.update import PulseType, UpdateParameters, require_pulse_trains
from ohmtorch.circuit.faults import FaultParameter
from ohmtorch.circuit.slicing import SlicingParameter
from ohmtorch.circuit.wires import WireParameter
from ohmtorch.config.base import NonNegative, Positive, Probability, Settings
from ohmtorch.config.dependencies import (
    Dependency,
    declare_dependencies,
    require_flag,
    require_magnitude,
)
from ohmtorch.crossbar.config_summary import describe_device, describe_readout, format_summary
from ohmtorch.devices.ideal import Device, FloatingPointDevice, IdealDevice
from ohmtorch.devices.pulsed import ConstantStepDevice, PulsedDevice, check_pulse_methods
from ohmtorch.errors import ConfigError
from ohmtorch.hwa.clipping import (
    WeightClipParameter,
    WeightClipType,
    WeightRemapParameter,
    WeightRemapType,
)
from ohmtorch.hwa.modifier import WeightModifierParameter
from ohmtorch.layout.tiling import Tiling
from ohmtorch.noise_models.base import BaseNoiseModel, check_overrides
from ohmtorch.noise_models.conductance_mapping import check_sliced_converter
from ohmtorch.noise_models.drift_compensation import BaseDriftCompensation, GlobalDriftCompensation
from ohmtorch.noise_models.pcm import PCMLikeNoiseModel
from ohmtorch.readout.ir_drop import IOParametersIRDropT
from ohmtorch.readout.parameters import BoundManagementType, IOParameters, NoiseManagementType


class MappingParameter(Settings):
    """How a layer's weight matrix is split into tiles and scaled to the range of the devices.

    With weight scaling, a tile stores weight / scale, and its outputs are multiplied digitally by
    the mapping scale: scale = max|weight| / weight_scaling_omega.

    Attributes:
        digital_bias: If True, the bias is added digitally. Otherwise it is the last column of the
            matrix, which must then fit into one tile. Unit: none. Default: True.
        weight_scaling_omega: The stored value of the maximum absolute weight; 0 disables weight
            scaling. If this field is never assigned, conversion selects the scaling. Unit:
            normalized weight. Default: 0.0.
        weight_scaling_columnwise: Use one mapping scale for each output instead of one for each
            tile. Unit: none. Default: False.
        weight_scaling_lr_compensation: Move the mean mapping scale from the errors of an
            in-memory update into its learning rate. Unit: none. Default: False.
        learn_out_scaling: Multiply the outputs by a trained output scale. Unit: none. Default:
            False.
        out_scaling_columnwise: Train one output scale for each output instead of one for each
            tile. Unit: none. Default: False.
        max_input_size: Maximum number of inputs of a tile; unlimited if not positive. Unit: none.
            Default: 512.
        max_output_size: Maximum number of outputs of a tile; unlimited if not positive. Unit:
            none. Default: 512.

    Example:
        >>> config = ohmtorch.RPUConfig(mapping=ohmtorch.MappingParameter(max_input_size=4))
        >>> layer = ohmtorch.AnalogLinear(10, 2, rpu_config=config)
        >>> len(list(layer.analog_tiles()))
        3
    """

    unsettable_fields = "weight_scaling_omega", "weight_scaling_columnwise"

    digital_bias: bool = True
    weight_scaling_omega: NonNegative = 0.0
    weight_scaling_columnwise: bool = False
    weight_scaling_lr_compensation: bool = False
    learn_out_scaling: bool = False
    out_scaling_columnwise: bool = False
    max_input_size: int = 512
    max_output_size: int = 512


class InputRangeParameter(Settings):
    """A static input range for each tile (Rasch et al., 2023).

    A tile clips its inputs to [-input_range, input_range] and divides them by input_range.

    Attributes:
        enable: Use input ranges. Unit: none. Default: False.
        learn_input_range: Train the ranges by gradient descent. Unit: none. Default: True.
        init_value: Initial range. Unit: layer input. Default: 3.0.
        init_from_data: Number of initial training batches over which the range is the mean of
            `init_std_alpha` times the standard deviation of the inputs. Unit: batches. Default:
            100.
        init_std_alpha: Range during that initialization. Unit: standard deviations of the inputs.
            Default: 3.0.
        decay: Gradient that shrinks the range while more than `input_min_percentage` of the inputs
            are inside it. Unit: fraction of the range. Default: 0.001.
        input_min_percentage: Threshold for `decay`. Unit: fraction of the inputs. Default: 0.95.
        manage_output_clipping: Grow the range while fewer than `output_min_percentage` of the
            outputs are within the bound of the ADC. Unit: none. Default: False.
        output_min_percentage: Threshold for `manage_output_clipping`. Unit: fraction of the
            outputs. Default: 0.95.
        gradient_scale: Factor on the gradient from clipped inputs, if `gradient_relative` is
            True. Unit: none. Default: 1.0.
        gradient_relative: Multiply the gradient from clipped inputs by the range and by
            `gradient_scale`. Unit: none. Default: True.
        calibration_info: A record of how the ranges were calibrated; it has no effect. Unit: none.
            Default: None.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.pre_post.input_range = ohmtorch.InputRangeParameter(enable=True, init_value=2.0)
        >>> layer = ohmtorch.AnalogLinear(4, 2, rpu_config=config)
        >>> layer.analog_module.input_range.item()
        2.0
    """

    enable: bool = False
    learn_input_range: bool = True
    init_value: Positive = 3.0
    init_from_data: Annotated[int, Ge(0)] = 100
    init_std_alpha: Positive = 3.0
    decay: NonNegative = 0.001
    input_min_percentage: Probability = 0.95
    manage_output_clipping: bool = False
    output_min_percentage: Probability = 0.95
    gradient_scale: NonNegative = 1.0
    gradient_relative: bool = True
    calibration_info: str | None = None

    field_dependencies = declare_dependencies(
        require_flag("*", "enable", excluded_fields="enable calibration_info"),
        require_flag("decay *_percentage manage_output_clipping gradient_*", "learn_input_range"),
        require_flag("output_min_percentage", "manage_output_clipping"),
        require_flag("gradient_scale", "gradient_relative"),
        require_magnitude("init_std_alpha", "init_from_data"),
        require_magnitude("input_min_percentage", "decay"),
    )


class PrePostProcessingParameter(Settings):
    """The digital processing before and after the analog matrix-vector product.

    Attributes:
        input_range: The static input range of each tile. Unit: none. Default:
            InputRangeParameter().

    Example:
        >>> ohmtorch.PrePostProcessingParameter(ohmtorch.InputRangeParameter(enable=True))
        PrePostProcessingParameter(input_range=InputRangeParameter(enable=True))
    """

    input_range: InputRangeParameter = InputRangeParameter()


class RPUDataType(enum.Enum):
    """The dtype of a new layer's parameters.

    Attributes:
        FLOAT: No cast: the layer keeps the dtype that it was created with, normally float32.
        DOUBLE: float64.
        HALF: float16.
        BFLOAT16: bfloat16.
    """

    FLOAT = "float"
    DOUBLE = "double"
    HALF = "half"
    BFLOAT16 = "bfloat16"

    def as_torch(self) -> torch.dtype:
        """Return the corresponding `torch.dtype`."""
        return getattr(torch, self.value)


class RuntimeParameter(Settings):
    """Options of the simulation that do not describe hardware.

    Attributes:
        data_type: The dtype to which a new layer's parameters are cast, unless it is `FLOAT`.
            Unit: none. Default: RPUDataType.FLOAT.
        on_the_fly_bindings: Accepted for compatibility with aihwkit; it has no effect. Unit: none.
            Default: False.
        offload_input: Accepted for compatibility with aihwkit; it has no effect. Unit: none.
            Default: False.
        offload_gradient: Accepted for compatibility with aihwkit; it has no effect. Unit: none.
            Default: False.

    Example:
        >>> runtime = ohmtorch.RuntimeParameter(data_type=ohmtorch.RPUDataType.DOUBLE)
        >>> ohmtorch.AnalogLinear(4, 2, rpu_config=ohmtorch.RPUConfig(runtime=runtime)).weight.dtype
        torch.float64
    """

    data_type: RPUDataType = RPUDataType.FLOAT
    on_the_fly_bindings: bool = False
    offload_input: bool = False
    offload_gradient: bool = False


#: The fields of a pulsed device that still apply under `PulseType.NONE`.
_IDEAL_DEVICE_FIELDS = tuple(vars(IdealDevice()))
#: The fields of the built-in devices that only determine a pulse's step.
_STEP_FIELDS = (
    "dw_min_*",
    "up_down*",
    "mult_noise",
    "reverse_*",
    "gamma_*",
    "allow_increasing",
    "mean_bound_reference",
    "A_up",
    "A_down",
    "a",
    "b",
    "pow_*",
    "piecewise_*",
    "table_*",
)


def _require_forward_value(name: str) -> Dependency:
    """The field `name` applies to forward reads only; `backward` may repeat the forward value."""
    return Dependency(
        f"backward.{name}",
        "",
        lambda config: getattr(config.backward, name) == getattr(config.forward, name),
        f"only forward reads have bound management, so set forward.{name}",
    )


class RPUConfig(Settings):
    """The hardware of an analog layer: how its crossbar is read, written, and ages.

    RPU stands for resistive processing unit. Any readout can be combined with any device and any
    noise model. The subclasses that carry aihwkit's names mainly select other defaults.
    `print(config)` gives a summary, and `repr(config)` the fields that differ from their defaults.

    Attributes:
        device: The device at each crosspoint, or a compound of devices, which also selects the
            update algorithm. Unit: none. Default: ConstantStepDevice().
        forward: The converters and the noise of the forward pass. Unit: none. Default:
            IOParameters().
        backward: The converters and the noise of the backward pass. Unit: none. Default:
            IOParameters().
        update: The pulse trains of the in-memory update. Unit: none. Default: UpdateParameters().
        mapping: Tile size, bias and weight scaling. Unit: none. Default: MappingParameter().
        pre_post: Static input ranges. Unit: none. Default: PrePostProcessingParameter().
        modifier: Weight noise and quantization for hardware-aware training. Unit: none. Default:
            WeightModifierParameter().
        clip: Weight clipping after each optimizer step. Unit: none. Default:
            WeightClipParameter().
        remap: Weight rescaling after each optimizer step. Unit: none. Default:
            WeightRemapParameter().
        noise_model: Programming noise, drift and read noise for inference. With None, weights are
            programmed by pulses instead. Unit: none. Default: None.
        drift_compensation: The digital correction of the drift of `noise_model`, or None. Unit:
            none. Default: GlobalDriftCompensation().
        runtime: The dtype of the simulation. Unit: none. Default: RuntimeParameter().
        slicing: Bit slicing of each weight over several devices. Requires a `noise_model`, whose
            converter provides the conductances. Unit: none. Default: SlicingParameter().
        faults: Faulty devices. Requires a `noise_model`. Unit: none. Default: FaultParameter().
        wires: Wire resistance. Requires a `noise_model`. Unit: none. Default: WireParameter().

    Example:
        >>> config = ohmtorch.RPUConfig(device=ohmtorch.SoftBoundsDevice(dw_min=0.01))
        >>> config.forward.out_noise = 0.02
        >>> print(config)
        RPUConfig
          device:      SoftBoundsDevice
          algorithm:   pulsed SGD
          forward:     DAC 7 bit, ADC 9 bit, out_noise=0.02
          backward:    DAC 7 bit, ADC 9 bit, out_noise=0.06
          tile size:   512 inputs x 512 outputs
          noise model: none
          differences from the defaults of RPUConfig:
            device = SoftBoundsDevice
            device.dw_min = 0.01
            forward.out_noise = 0.02
    """

    #: Whether ideal devices are trained by differentiating the forward read.
    hardware_aware: ClassVar[bool] = False

    device: Device | Compound = ConstantStepDevice()
    forward: IOParameters = IOParameters()
    backward: IOParameters = IOParameters()
    update: UpdateParameters = UpdateParameters()
    mapping: MappingParameter = MappingParameter()
    pre_post: PrePostProcessingParameter = PrePostProcessingParameter()
    modifier: WeightModifierParameter = WeightModifierParameter()
    clip: WeightClipParameter = WeightClipParameter()
    remap: WeightRemapParameter = WeightRemapParameter()
    noise_model: BaseNoiseModel | None = None
    drift_compensation: BaseDriftCompensation | None = GlobalDriftCompensation()
    runtime: RuntimeParameter = RuntimeParameter()
    slicing: SlicingParameter = SlicingParameter()
    faults: FaultParameter = FaultParameter()
    wires: WireParameter = WireParameter()

    field_dependencies = declare_dependencies(
        _require_forward_value("bound_management"),
        _require_forward_value("max_bm_factor"),
        _require_forward_value("bm_test_negative_bound"),
        Dependency(
            "backward.max_bm_res",
            "backward.noise_management",
            lambda config: (
                config.backward.scales_by_sums
                or config.backward.max_bm_res == config.forward.max_bm_res
            ),
            "set backward.noise_management = ABS_MAX_NP_SUM",
        ),
        Dependency(
            "update.*",
            "device",
            lambda config: isinstance(config.device, PulsedDevice | Compound),
            "choose a pulsed device",
            excluded_fields="update.d_sparsity",
        ),
        require_pulse_trains("update.desired_bl", "update."),
        Dependency(
            "update.fixed_bl update.update_management update.update_bl_management",
            "",
            lambda config: not isinstance(config.device, MixedPrecisionCompound),
            "mixed precision always enables update_management and update_bl_management, "
            "so choose another algorithm",
            replaces_value=True,
        ),
        Dependency(
            "device.*",
            "update.pulse_type",
            lambda config: not config.has_pulsed_device_with_pulse_type(PulseType.NONE),
            "choose another pulse_type",
            excluded_fields=" ".join(f"device.{name}" for name in _IDEAL_DEVICE_FIELDS),
        ),
        Dependency(
            " ".join(f"device.{name}" for name in _STEP_FIELDS),
            "update.pulse_type",
            lambda config: config.uses_device_steps,
            "choose another pulse_type",
        ),
        Dependency(
            "device.dw_min",
            "update.pulse_type",
            lambda config: config.uses_device_steps or getattr(config.device, "write_noise_std", 0),
            "choose another pulse_type",
        ),
        require_flag("device*.perfect_bias", "mapping.digital_bias", False),
        Dependency(
            "mapping.weight_scaling_lr_compensation",
            "mapping.weight_scaling_omega remap.type device",
            lambda config: config.has_scaled_updates,
            "it needs in-memory updates, and a positive weight_scaling_omega or a remap",
        ),
        require_flag("mapping.out_scaling_columnwise", "mapping.learn_out_scaling"),
        Dependency(
            "drift_compensation",
            "noise_model",
            lambda config: config.noise_model,
            "set a noise_model, such as PCMLikeNoiseModel()",
        ),
        Dependency(
            "slicing.subtract_after_adc",
            "forward.is_perfect forward.mv_type",
            lambda config: not config.forward.is_exact,
            "make the forward read imperfect",
        ),
        Dependency(
            "noise_model.g_converter.?_lst",
            "slicing.bits",
            lambda config: not config.slicing.bits,
            "slicing takes only g_min and g_max from the converter, so set slicing.bits = 0",
        ),
    )

    def __str__(self) -> str:
        return format_summary(self)

    def describe_briefly(self) -> str:
        """Summarize the device and the forward readout in one line.

        Returns:
            A string such as `SoftBoundsDevice, DAC 7 bit, ADC 9 bit, out_noise=0.06`.
        """
        return f"{describe_device(self.device)}, {describe_readout(self.forward)}"

    @property
    def has_scaled_updates(self) -> bool:
        """Whether the config defines mapping scales, and updates pass through the crossbar."""
        is_scaled = self.mapping.weight_scaling_omega or self.remap.type is not WeightRemapType.NONE
        is_pulsed = isinstance(self.device, PulsedDevice | Compound)
        return bool(is_scaled) and (is_pulsed or not self.hardware_aware)

    def has_pulsed_device_with_pulse_type(self, pulse_type: PulseType) -> bool:
        """Return whether `device` is a single pulsed device and `update` uses `pulse_type`."""
        return isinstance(self.device, PulsedDevice) and self.update.pulse_type is pulse_type

    @property
    def uses_device_steps(self) -> bool:
        """Whether the step fields apply. Under `NONE_WITH_DEVICE`, only to a symmetry point."""
        is_exact = self.has_pulsed_device_with_pulse_type(PulseType.NONE_WITH_DEVICE)
        return not is_exact or getattr(self.device, "subtract_symmetry_point", False)

    @property
    def has_circuit(self) -> bool:
        """Whether slicing, faults or wire resistance is enabled."""
        return bool(self.slicing.bits or self.faults.is_enabled or self.wires.is_enabled)

    @property
    def constrains_weights(self) -> bool:
        """Whether a clip or a remap follows each optimizer step."""
        is_clipped = self.clip.type is not WeightClipType.NONE and not self.clip.is_learned
        return is_clipped or self.remap.type is not WeightRemapType.NONE

    def equals_except_aging_models(self, other: object) -> bool:
        """Return whether `other` is equal, except for `noise_model` and `drift_compensation`.

        A layer reads these two fields on demand, and a user's class may not define equality.
        """
        ignored = dict.fromkeys(("noise_model", "drift_compensation"))
        return type(other) is type(self) and vars(self) | ignored == vars(other) | ignored

    def check(self) -> None:
        self.require(
            not (self.constrains_weights and isinstance(self.device, Compound)),
            f"clip and remap need one device for each weight, not {type(self.device).__name__}",
        )
        self.require(
            not isinstance(self.backward, IOParametersIRDropT), "backward cannot be time-stepped"
        )
        self.require(
            self.noise_model or not isinstance(self.forward, IOParametersIRDropT),
            "a time-stepped forward takes its conductances from the noise_model, which is None",
        )
        input_range = self.pre_post.input_range
        forward = self.forward
        if input_range.enable and input_range.manage_output_clipping:
            self.require(
                not forward.is_exact
                and forward.noise_management is NoiseManagementType.NONE
                and forward.bound_management is BoundManagementType.NONE,
                "manage_output_clipping needs an imperfect forward pass with noise_management "
                "and bound_management NONE",
            )
        check_pulse_methods(self.device)
        if self.noise_model:
            check_overrides(self.noise_model)
        if self.has_circuit:
            self._check_circuit()

    def _check_circuit(self) -> None:
        self.require(
            self.noise_model,
            "slicing, faults and wires take their conductances from the noise_model, which is None",
        )
        self.require(
            not isinstance(self.forward, IOParametersIRDropT),
            "a time-stepped forward cannot be combined with slicing, faults or wires",
        )
        if self.slicing.bits:
            check_sliced_converter(get_noise_model(self).g_converter)
        for io in self.forward, self.backward:
            if io.is_exact or not self.wires.is_enabled:
                continue
            for name in "w_noise", "w_read_asymmetry_dtod", "ir_drop", "r_series", "v_offset_std":
                self.require(
                    not getattr(io, name),
                    f"wires require linear, constant conductances, so {name} should be 0",
                )

    def build_algorithm(self, tiling: Tiling, bias_column: bool) -> Algorithm:
        """Build the update algorithm that `device` and `update` select.

        Args:
            tiling: The partition of the weight matrix into tiles.
            bias_column: Whether the last column of the matrix holds the bias.

        Returns:
            The algorithm, which defines the state tensors and the update kernels of a layer.
        """
        device = self.device
        if isinstance(device, Compound):
            return device.build(self.update, tiling, bias_column)
        if not isinstance(device, PulsedDevice):
            return IdealUpdate(device, tiling)
        if self.update.pulse_type is PulseType.NONE:
            ideal_fields = {name: getattr(device, name) for name in _IDEAL_DEVICE_FIELDS}
            return IdealUpdate(IdealDevice(**ideal_fields), tiling)
        return PulsedSGD(device, self.update, tiling, bias_column)


def get_noise_model(config: RPUConfig) -> BaseNoiseModel:
    """Return the validated noise model of `config`. Raise `ConfigError` if it has none."""
    if (model := config.noise_model) is None:
        raise ConfigError(
            "the config has no noise_model; set one, such as PCMLikeNoiseModel(), or pass one to "
            "program_analog_weights"
        )
    if isinstance(model, Settings):
        model.check_all()
    return model


def load_config(path: str | Path) -> RPUConfig:
    """Load a config from a JSON file.

    Args:
        path: A file with the output of `RPUConfig.to_json`.

    Returns:
        The config, as an instance of the class that was saved.

    Raises:
        ConfigError: If the file does not contain a valid config.
        OSError: If the file cannot be read.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "config.json")
        ...     _ = path.write_text(ohmtorch.InferenceRPUConfig().to_json())
        ...     ohmtorch.load_config(path) == ohmtorch.InferenceRPUConfig()
        True
    """
    return RPUConfig.from_json(Path(path).read_bytes())


class SingleRPUConfig(RPUConfig):
    """In-memory training with one pulsed device for each weight.

    Example:
        >>> ohmtorch.SingleRPUConfig(device=ohmtorch.SoftBoundsDevice()).describe_briefly()
        'SoftBoundsDevice, DAC 7 bit, ADC 9 bit, out_noise=0.06'
    """


class UnitCellRPUConfig(RPUConfig):
    """In-memory training with several devices for each weight, as in Tiki-Taka.

    Attributes:
        device: The compound of devices, which selects the update algorithm. The default has no
            devices and must be replaced. Unit: none. Default: UnitCell().

    Example:
        >>> devices = [ohmtorch.SoftBoundsDevice(), ohmtorch.SoftBoundsDevice()]
        >>> compound = ohmtorch.TransferCompound(unit_cell_devices=devices)
        >>> ohmtorch.UnitCellRPUConfig(device=compound).describe_briefly()
        'TransferCompound(SoftBoundsDevice), DAC 7 bit, ADC 9 bit, out_noise=0.06'
    """

    device: Device | Compound = UnitCell()


class DigitalRankUpdateRPUConfig(RPUConfig):
    """Mixed-precision training: the gradient is accumulated digitally and written by pulses.

    Attributes:
        device: The mixed-precision algorithm with its device. Unit: none. Default:
            MixedPrecisionCompound().

    Example:
        >>> compound = ohmtorch.MixedPrecisionCompound(device=ohmtorch.SoftBoundsDevice())
        >>> ohmtorch.DigitalRankUpdateRPUConfig(device=compound).describe_briefly()
        'MixedPrecisionCompound(SoftBoundsDevice), DAC 7 bit, ADC 9 bit, out_noise=0.06'
    """

    device: Device | Compound = MixedPrecisionCompound()


class FloatingPointRPUConfig(RPUConfig):
    """Exact forward passes, backward passes and updates: the digital baseline.

    Attributes:
        device: The floating-point weight. Unit: none. Default: FloatingPointDevice().
        forward: The readout of the forward pass. Unit: none. Default:
            IOParameters(is_perfect=True).
        backward: The readout of the backward pass. Unit: none. Default:
            IOParameters(is_perfect=True).

    Example:
        >>> ohmtorch.FloatingPointRPUConfig().describe_briefly()
        'FloatingPointDevice, perfect readout'
    """

    device: Device | Compound = FloatingPointDevice()
    forward: IOParameters = IOParameters(is_perfect=True)
    backward: IOParameters = IOParameters(is_perfect=True)


class InferenceRPUConfig(RPUConfig):
    """Hardware-aware training with exact updates, followed by programming and drift.

    Attributes:
        device: The weight during training. Unit: none. Default: IdealDevice().
        backward: The readout of the backward pass. Unit: none. Default:
            IOParameters(is_perfect=True).
        noise_model: Programming noise, drift and read noise; by default those of phase-change
            memory. Unit: none. Default: PCMLikeNoiseModel().

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2, rpu_config=ohmtorch.InferenceRPUConfig()).eval()
        >>> layer.drift_analog_weights(3600.0)
        >>> layer(torch.ones(1, 4)).shape
        torch.Size([1, 2])
    """

    hardware_aware = True

    device: Device | Compound = IdealDevice()
    backward: IOParameters = IOParameters(is_perfect=True)
    noise_model: BaseNoiseModel | None = PCMLikeNoiseModel()


class TorchInferenceRPUConfig(InferenceRPUConfig):
    """`InferenceRPUConfig` under the name that selects the pure PyTorch tile in aihwkit.

    Example:
        >>> ohmtorch.TorchInferenceRPUConfig().describe_briefly()
        'IdealDevice, DAC 7 bit, ADC 9 bit, out_noise=0.06'
    """


class TorchInferenceRPUConfigIRDropT(TorchInferenceRPUConfig):
    """An inference config whose forward pass uses the time-stepped model of IR drop.

    Attributes:
        forward: The time-stepped readout of the forward pass. Unit: none. Default:
            IOParametersIRDropT().

    Example:
        >>> type(ohmtorch.TorchInferenceRPUConfigIRDropT().forward).__name__
        'IOParametersIRDropT'
    """

    forward: IOParameters = IOParametersIRDropT()
