"""A PyTorch simulator of analog in-memory computing.

`convert_to_analog` replaces the layers of a model by analog layers, and an `RPUConfig` describes
their hardware. `help()` on a config class lists all its fields with their units and defaults.
"""

from ohmtorch import compat, vocabulary
from ohmtorch.algorithms.agad import DynamicTransferCompound
from ohmtorch.algorithms.buffered import BufferedTransferCompound, PulseTransferCompound
from ohmtorch.algorithms.compound import UnitCell
from ohmtorch.algorithms.mixed_precision import MixedPrecisionCompound
from ohmtorch.algorithms.one_sided import OneSidedUnitCell
from ohmtorch.algorithms.tiki_taka import TransferCompound
from ohmtorch.algorithms.ttv2 import ChoppedTransferCompound
from ohmtorch.algorithms.update import PulseType, UpdateParameters
from ohmtorch.algorithms.vector import ReferenceUnitCell, VectorUnitCell, VectorUnitCellUpdatePolicy
from ohmtorch.analysis.adc_ranges import calibrate_adc_ranges
from ohmtorch.analysis.calibration import InputRangeCalibrationType, calibrate_input_ranges
from ohmtorch.analysis.cost.estimate import Cost, cost
from ohmtorch.analysis.cost.technology import Technology
from ohmtorch.analysis.device_plots import plot_device
from ohmtorch.analysis.fitting.ranking import DeviceFit, fit_device
from ohmtorch.analysis.fitting.traces import PulseTrace, read_traces
from ohmtorch.analysis.sensitivity import sensitivity
from ohmtorch.analysis.summary import AnalogInfo, analog_summary
from ohmtorch.analysis.sweeps import sweep
from ohmtorch.backends import use_backend
from ohmtorch.circuit.faults import Fault, FaultParameter
from ohmtorch.circuit.slicing import SignedMapping, SlicingParameter
from ohmtorch.circuit.wires import WireParameter
from ohmtorch.compat.checkpoints import load_aihwkit
from ohmtorch.crossbar.config import (
    DigitalRankUpdateRPUConfig,
    FloatingPointRPUConfig,
    InferenceRPUConfig,
    InputRangeParameter,
    MappingParameter,
    PrePostProcessingParameter,
    RPUConfig,
    RPUDataType,
    RuntimeParameter,
    SingleRPUConfig,
    TorchInferenceRPUConfig,
    TorchInferenceRPUConfigIRDropT,
    UnitCellRPUConfig,
    load_config,
)
from ohmtorch.devices.drift import DriftParameter, SimpleDriftParameter
from ohmtorch.devices.exponential import ExpStepDevice
from ohmtorch.devices.ideal import FloatingPointDevice, IdealDevice
from ohmtorch.devices.linear import LinearStepDevice
from ohmtorch.devices.piecewise import PiecewiseStepDevice
from ohmtorch.devices.power import PowStepDevice, PowStepReferenceDevice
from ohmtorch.devices.pulsed import ConstantStepDevice, PulsedDevice, WriteNoiseDevice
from ohmtorch.devices.reference import SoftBoundsReferenceDevice
from ohmtorch.devices.soft_bounds import SoftBoundsDevice, SoftBoundsPmaxDevice
from ohmtorch.devices.table import TableStepDevice
from ohmtorch.distributed.replicas import bytes_gathered
from ohmtorch.errors import (
    ArgumentError,
    CheckpointError,
    ConfigError,
    CudaError,
    LawError,
    MeasurementError,
    ModuleError,
    OhmtorchError,
    OhmtorchWarning,
    ShapeError,
    TileError,
)
from ohmtorch.hwa.clipping import (
    WeightClipParameter,
    WeightClipType,
    WeightRemapParameter,
    WeightRemapType,
)
from ohmtorch.hwa.modifier import (
    WeightModifierParameter,
    WeightModifierType,
    WeightNoiseInjectionType,
    WeightQuantizationType,
)
from ohmtorch.nn.conv import AnalogConv1d, AnalogConv2d, AnalogConv3d
from ohmtorch.nn.conv_transpose import (
    AnalogConvTranspose1d,
    AnalogConvTranspose2d,
    AnalogConvTranspose3d,
)
from ohmtorch.nn.conversion import convert_to_analog, convert_to_digital
from ohmtorch.nn.linear import AnalogLinear, AnalogTile, FloatingPointTile, InferenceTile
from ohmtorch.nn.model import (
    AnalogLayerBase,
    AnalogSequential,
    drift_analog_weights,
    program_analog_weights,
)
from ohmtorch.noise_models.base import BaseNoiseModel
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    CustomPairConductanceConverter,
    DualPairConductanceConverter,
    FusionConductanceConverter,
    NPairConductanceConverter,
    SingleDeviceConductanceConverter,
    SinglePairConductanceConverter,
)
from ohmtorch.noise_models.drift_compensation import (
    BaseDriftCompensation,
    GlobalDriftCompensation,
    GlobalDriftCompensationWithExactReference,
    PerColumnDriftCompensation,
)
from ohmtorch.noise_models.pcm import (
    CustomDriftPCMLikeNoiseModel,
    HermesNoiseModel,
    PCMLikeNoiseModel,
    StateIndependentNoiseModel,
)
from ohmtorch.noise_models.reram import ReRamCMONoiseModel, ReRamWan2022NoiseModel
from ohmtorch.optim.cuda_graph import captured
from ohmtorch.optim.optimizers import AnalogAdam, AnalogOptimizer, AnalogSGD
from ohmtorch.presets.build import build_config
from ohmtorch.presets.configs import (
    AGADCapacitorPreset,
    AGADEcRamMOPreset,
    AGADEcRamPreset,
    AGADIdealizedPreset,
    AGADReRamESPreset,
    AGADReRamSBPreset,
    Capacitor2Preset,
    Capacitor4Preset,
    CapacitorPreset,
    ChoppedTTv2CapacitorPreset,
    ChoppedTTv2EcRamMOPreset,
    ChoppedTTv2EcRamPreset,
    ChoppedTTv2IdealizedPreset,
    ChoppedTTv2ReRamESPreset,
    ChoppedTTv2ReRamSBPreset,
    EcRam2Preset,
    EcRam4Preset,
    EcRamMO2Preset,
    EcRamMO4Preset,
    EcRamMOPreset,
    EcRamPreset,
    GokmenVlasovPreset,
    Idealized2Preset,
    Idealized4Preset,
    IdealizedPreset,
    MixedPrecisionCapacitorPreset,
    MixedPrecisionEcRamMOPreset,
    MixedPrecisionEcRamPreset,
    MixedPrecisionGokmenVlasovPreset,
    MixedPrecisionIdealizedPreset,
    MixedPrecisionPCMPreset,
    MixedPrecisionReRamESPreset,
    MixedPrecisionReRamSBPreset,
    PCMPreset,
    PCMPresetUnitCell,
    ReRamES2Preset,
    ReRamES4Preset,
    ReRamESPreset,
    ReRamSB2Preset,
    ReRamSB4Preset,
    ReRamSBPreset,
    TikiTakaCapacitorPreset,
    TikiTakaEcRamMOPreset,
    TikiTakaEcRamPreset,
    TikiTakaIdealizedPreset,
    TikiTakaReRamESPreset,
    TikiTakaReRamSBPreset,
    TTv2CapacitorPreset,
    TTv2EcRamMOPreset,
    TTv2EcRamPreset,
    TTv2IdealizedPreset,
    TTv2ReRamESPreset,
    TTv2ReRamSBPreset,
)
from ohmtorch.presets.devices import (
    CapacitorPresetDevice,
    EcRamMOPresetDevice,
    EcRamPresetDevice,
    GokmenVlasovPresetDevice,
    IdealizedPresetDevice,
    PCMPresetDevice,
    ReRamArrayHfO2PresetDevice,
    ReRamArrayOMPresetDevice,
    ReRamESPresetDevice,
    ReRamSBPresetDevice,
)
from ohmtorch.presets.inference import (
    FloatingPointPreset,
    OldWebComposerInferenceRPUConfig,
    StandardHWATrainingPreset,
    WebComposerInferenceRPUConfig,
)
from ohmtorch.presets.periphery import (
    PresetIOParameters,
    PresetUpdateParameters,
    StandardIOParameters,
)
from ohmtorch.readout.adc_models import SARADC, CyclicADC, MeasuredADC, PipelineADC, RampADC
from ohmtorch.readout.ir_drop import IOParametersIRDropT
from ohmtorch.readout.parameters import (
    AnalogMVType,
    BoundManagementType,
    IOParameters,
    NoiseManagementType,
    WeightNoiseType,
)
from ohmtorch.storage.checkpoints import load, save
from ohmtorch.tiles.tile import Tile

__version__ = "0.1.0"
__all__ = [
    "AGADCapacitorPreset",
    "AGADEcRamMOPreset",
    "AGADEcRamPreset",
    "AGADIdealizedPreset",
    "AGADReRamESPreset",
    "AGADReRamSBPreset",
    "AnalogAdam",
    "AnalogConv1d",
    "AnalogConv2d",
    "AnalogConv3d",
    "AnalogConvTranspose1d",
    "AnalogConvTranspose2d",
    "AnalogConvTranspose3d",
    "AnalogInfo",
    "AnalogLayerBase",
    "AnalogLinear",
    "AnalogMVType",
    "AnalogOptimizer",
    "AnalogSGD",
    "AnalogSequential",
    "AnalogTile",
    "ArgumentError",
    "BaseConductanceConverter",
    "BaseDriftCompensation",
    "BaseNoiseModel",
    "BoundManagementType",
    "BufferedTransferCompound",
    "Capacitor2Preset",
    "Capacitor4Preset",
    "CapacitorPreset",
    "CapacitorPresetDevice",
    "CheckpointError",
    "ChoppedTTv2CapacitorPreset",
    "ChoppedTTv2EcRamMOPreset",
    "ChoppedTTv2EcRamPreset",
    "ChoppedTTv2IdealizedPreset",
    "ChoppedTTv2ReRamESPreset",
    "ChoppedTTv2ReRamSBPreset",
    "ChoppedTransferCompound",
    "ConfigError",
    "ConstantStepDevice",
    "Cost",
    "CudaError",
    "CustomDriftPCMLikeNoiseModel",
    "CustomPairConductanceConverter",
    "CyclicADC",
    "DeviceFit",
    "DigitalRankUpdateRPUConfig",
    "DriftParameter",
    "DualPairConductanceConverter",
    "DynamicTransferCompound",
    "EcRam2Preset",
    "EcRam4Preset",
    "EcRamMO2Preset",
    "EcRamMO4Preset",
    "EcRamMOPreset",
    "EcRamMOPresetDevice",
    "EcRamPreset",
    "EcRamPresetDevice",
    "ExpStepDevice",
    "Fault",
    "FaultParameter",
    "FloatingPointDevice",
    "FloatingPointPreset",
    "FloatingPointRPUConfig",
    "FloatingPointTile",
    "FusionConductanceConverter",
    "GlobalDriftCompensation",
    "GlobalDriftCompensationWithExactReference",
    "GokmenVlasovPreset",
    "GokmenVlasovPresetDevice",
    "HermesNoiseModel",
    "IOParameters",
    "IOParametersIRDropT",
    "IdealDevice",
    "Idealized2Preset",
    "Idealized4Preset",
    "IdealizedPreset",
    "IdealizedPresetDevice",
    "InferenceRPUConfig",
    "InferenceTile",
    "InputRangeCalibrationType",
    "InputRangeParameter",
    "LawError",
    "LinearStepDevice",
    "MappingParameter",
    "MeasuredADC",
    "MeasurementError",
    "MixedPrecisionCapacitorPreset",
    "MixedPrecisionCompound",
    "MixedPrecisionEcRamMOPreset",
    "MixedPrecisionEcRamPreset",
    "MixedPrecisionGokmenVlasovPreset",
    "MixedPrecisionIdealizedPreset",
    "MixedPrecisionPCMPreset",
    "MixedPrecisionReRamESPreset",
    "MixedPrecisionReRamSBPreset",
    "ModuleError",
    "NPairConductanceConverter",
    "NoiseManagementType",
    "OhmtorchError",
    "OhmtorchWarning",
    "OldWebComposerInferenceRPUConfig",
    "OneSidedUnitCell",
    "PCMLikeNoiseModel",
    "PCMPreset",
    "PCMPresetDevice",
    "PCMPresetUnitCell",
    "PerColumnDriftCompensation",
    "PiecewiseStepDevice",
    "PipelineADC",
    "PowStepDevice",
    "PowStepReferenceDevice",
    "PrePostProcessingParameter",
    "PresetIOParameters",
    "PresetUpdateParameters",
    "PulseTrace",
    "PulseTransferCompound",
    "PulseType",
    "PulsedDevice",
    "RPUConfig",
    "RPUDataType",
    "RampADC",
    "ReRamArrayHfO2PresetDevice",
    "ReRamArrayOMPresetDevice",
    "ReRamCMONoiseModel",
    "ReRamES2Preset",
    "ReRamES4Preset",
    "ReRamESPreset",
    "ReRamESPresetDevice",
    "ReRamSB2Preset",
    "ReRamSB4Preset",
    "ReRamSBPreset",
    "ReRamSBPresetDevice",
    "ReRamWan2022NoiseModel",
    "ReferenceUnitCell",
    "RuntimeParameter",
    "SARADC",
    "ShapeError",
    "SignedMapping",
    "SimpleDriftParameter",
    "SingleDeviceConductanceConverter",
    "SinglePairConductanceConverter",
    "SingleRPUConfig",
    "SlicingParameter",
    "SoftBoundsDevice",
    "SoftBoundsPmaxDevice",
    "SoftBoundsReferenceDevice",
    "StandardHWATrainingPreset",
    "StandardIOParameters",
    "StateIndependentNoiseModel",
    "TTv2CapacitorPreset",
    "TTv2EcRamMOPreset",
    "TTv2EcRamPreset",
    "TTv2IdealizedPreset",
    "TTv2ReRamESPreset",
    "TTv2ReRamSBPreset",
    "TableStepDevice",
    "Technology",
    "TikiTakaCapacitorPreset",
    "TikiTakaEcRamMOPreset",
    "TikiTakaEcRamPreset",
    "TikiTakaIdealizedPreset",
    "TikiTakaReRamESPreset",
    "TikiTakaReRamSBPreset",
    "Tile",
    "TileError",
    "TorchInferenceRPUConfig",
    "TorchInferenceRPUConfigIRDropT",
    "TransferCompound",
    "UnitCell",
    "UnitCellRPUConfig",
    "UpdateParameters",
    "VectorUnitCell",
    "VectorUnitCellUpdatePolicy",
    "WebComposerInferenceRPUConfig",
    "WeightClipParameter",
    "WeightClipType",
    "WeightModifierParameter",
    "WeightModifierType",
    "WeightNoiseInjectionType",
    "WeightNoiseType",
    "WeightQuantizationType",
    "WeightRemapParameter",
    "WeightRemapType",
    "WireParameter",
    "WriteNoiseDevice",
    "analog_summary",
    "build_config",
    "bytes_gathered",
    "calibrate_adc_ranges",
    "calibrate_input_ranges",
    "captured",
    "compat",
    "convert_to_analog",
    "convert_to_digital",
    "cost",
    "drift_analog_weights",
    "fit_device",
    "load",
    "load_aihwkit",
    "load_config",
    "plot_device",
    "program_analog_weights",
    "read_traces",
    "save",
    "sensitivity",
    "sweep",
    "use_backend",
    "vocabulary",
]
