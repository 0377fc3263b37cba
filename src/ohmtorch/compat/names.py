"""The modules of aihwkit that ohmtorch provides, and the names that each exports.

Importing this module applies `ohmtorch.compat.extensions` to ohmtorch's classes.
"""

import importlib
from collections.abc import Mapping
from types import SimpleNamespace

import torch

import ohmtorch
from ohmtorch.compat.tile_classes import TILE_CLASSES
from ohmtorch.compat.unscaled_configs import make_unscaled

#: Exported objects by name, or a submodule of `ohmtorch.compat` whose `__all__` is exported.
#: A submodule is imported on demand, because some need SciPy or Matplotlib.
type ExportSource = Mapping[str, object] | str

for _extension in ("configs", "layers", "tiles", "crossbar"):
    importlib.import_module(f"ohmtorch.compat.extensions.{_extension}")


class CloudError(ohmtorch.OhmtorchError):
    """Never raised. It exists because scripts import and catch it."""


def _get_native_objects(names: str) -> dict[str, object]:
    """Return the attributes of `ohmtorch` with these whitespace-separated names."""
    return {name: getattr(ohmtorch, name) for name in names.split()}


_CONFIGS = _get_native_objects("""
    DigitalRankUpdateRPUConfig FloatingPointRPUConfig InferenceRPUConfig RPUConfig SingleRPUConfig
    TorchInferenceRPUConfig TorchInferenceRPUConfigIRDropT UnitCellRPUConfig
""")
_PARAMETERS = _get_native_objects("""
    AnalogMVType BoundManagementType CyclicADC DriftParameter Fault FaultParameter IOParameters
    IOParametersIRDropT InputRangeParameter MappingParameter MeasuredADC NoiseManagementType
    PipelineADC PrePostProcessingParameter PulseType RPUDataType RampADC RuntimeParameter SARADC
    SignedMapping SimpleDriftParameter SlicingParameter Technology UpdateParameters
    VectorUnitCellUpdatePolicy WeightClipParameter WeightClipType WeightModifierParameter
    WeightModifierType WeightNoiseInjectionType WeightNoiseType WeightQuantizationType
    WeightRemapParameter WeightRemapType WireParameter
""")
_DEVICES = _get_native_objects("""
    BufferedTransferCompound ChoppedTransferCompound ConstantStepDevice DynamicTransferCompound
    ExpStepDevice FloatingPointDevice IdealDevice LinearStepDevice MixedPrecisionCompound
    OneSidedUnitCell PiecewiseStepDevice PowStepDevice PowStepReferenceDevice PulseTransferCompound
    PulsedDevice ReferenceUnitCell SoftBoundsDevice SoftBoundsPmaxDevice SoftBoundsReferenceDevice
    TableStepDevice TransferCompound UnitCell VectorUnitCell WriteNoiseDevice
""")
_PRESETS = _get_native_objects("""
    AGADCapacitorPreset AGADEcRamMOPreset AGADEcRamPreset AGADIdealizedPreset AGADReRamESPreset
    AGADReRamSBPreset Capacitor2Preset Capacitor4Preset CapacitorPreset CapacitorPresetDevice
    ChoppedTTv2CapacitorPreset ChoppedTTv2EcRamMOPreset ChoppedTTv2EcRamPreset
    ChoppedTTv2IdealizedPreset ChoppedTTv2ReRamESPreset ChoppedTTv2ReRamSBPreset EcRam2Preset
    EcRam4Preset EcRamMO2Preset EcRamMO4Preset EcRamMOPreset EcRamMOPresetDevice EcRamPreset
    EcRamPresetDevice FloatingPointPreset GokmenVlasovPreset GokmenVlasovPresetDevice
    Idealized2Preset Idealized4Preset IdealizedPreset IdealizedPresetDevice
    MixedPrecisionCapacitorPreset MixedPrecisionEcRamMOPreset MixedPrecisionEcRamPreset
    MixedPrecisionGokmenVlasovPreset MixedPrecisionIdealizedPreset MixedPrecisionPCMPreset
    MixedPrecisionReRamESPreset MixedPrecisionReRamSBPreset OldWebComposerInferenceRPUConfig
    PCMPreset PCMPresetDevice PCMPresetUnitCell PresetIOParameters PresetUpdateParameters
    ReRamArrayHfO2PresetDevice ReRamArrayOMPresetDevice ReRamES2Preset ReRamES4Preset ReRamESPreset
    ReRamESPresetDevice ReRamSB2Preset ReRamSB4Preset ReRamSBPreset ReRamSBPresetDevice
    StandardHWATrainingPreset StandardIOParameters TTv2CapacitorPreset TTv2EcRamMOPreset
    TTv2EcRamPreset TTv2IdealizedPreset TTv2ReRamESPreset TTv2ReRamSBPreset TikiTakaCapacitorPreset
    TikiTakaEcRamMOPreset TikiTakaEcRamPreset TikiTakaIdealizedPreset TikiTakaReRamESPreset
    TikiTakaReRamSBPreset WebComposerInferenceRPUConfig build_config
""")
_INFERENCE_SETTINGS = _get_native_objects("""
    CustomDriftPCMLikeNoiseModel CustomPairConductanceConverter DualPairConductanceConverter
    FusionConductanceConverter GlobalDriftCompensation GlobalDriftCompensationWithExactReference
    HermesNoiseModel InputRangeCalibrationType NPairConductanceConverter PCMLikeNoiseModel
    PerColumnDriftCompensation ReRamCMONoiseModel ReRamWan2022NoiseModel
    SingleDeviceConductanceConverter SinglePairConductanceConverter StateIndependentNoiseModel
""")
_SETTINGS_ALIASES = {
    "DifferenceUnitCell": ohmtorch.OneSidedUnitCell,
    "DigitalRankUpdateCell": ohmtorch.MixedPrecisionCompound,
    "IOManagedRPUConfig": ohmtorch.RPUConfig,
    "MappableRPU": ohmtorch.RPUConfig,
    "PrePostProcessingRPU": ohmtorch.RPUConfig,
    "RPUConfigBase": ohmtorch.RPUConfig,
}
#: aihwkit's settings modules re-export each other's names, so each of them exports all of these.
_SETTINGS = {
    name: make_unscaled(value)
    for group in (_CONFIGS, _PARAMETERS, _DEVICES, _PRESETS, _INFERENCE_SETTINGS, _SETTINGS_ALIASES)
    for name, value in group.items()
}
_INFERENCE = _INFERENCE_SETTINGS | _get_native_objects("""
    AnalogLayerBase AnalogSequential BaseConductanceConverter BaseDriftCompensation BaseNoiseModel
    calibrate_input_ranges drift_analog_weights program_analog_weights
""")
_LAYERS = _get_native_objects("""
    AnalogConv1d AnalogConv2d AnalogConv3d AnalogConvTranspose1d AnalogConvTranspose2d
    AnalogConvTranspose3d AnalogLayerBase AnalogLinear AnalogSequential AnalogTile
    FloatingPointTile InferenceTile Tile drift_analog_weights program_analog_weights
""")
_OPTIMIZERS = _get_native_objects("AnalogAdam AnalogOptimizer AnalogSGD")
_ERRORS = _get_native_objects("""
    ArgumentError CheckpointError ConfigError CudaError LawError MeasurementError ModuleError
    OhmtorchError OhmtorchWarning ShapeError TileError
""")
_ERROR_ALIASES = {
    "AihwkitException": ohmtorch.OhmtorchError,
    "AnalogBiasConfigError": ohmtorch.ConfigError,
    "CloudError": CloudError,
    "TileModuleError": ohmtorch.TileError,
    "TorchTileConfigError": ohmtorch.ConfigError,
}
_LAYER_SOURCES: list[ExportSource] = [_LAYERS, "layers", "conversion", "rnn"]

#: The sources of each module's exports, by the module's dotted path.
MODULES: dict[str, list[ExportSource]] = {}


def _register_module(path: str, sources: list[ExportSource], submodules: str = "") -> None:
    """Add a module and its whitespace-separated `submodules`, which export the same names."""
    MODULES[path] = sources
    for submodule in submodules.split():
        MODULES[f"{path}.{submodule}"] = sources


_register_module("aihwkit", [{"__version__": "1.2.0"}], "simulator utils version")
_register_module("aihwkit.exceptions", [_ERRORS, _ERROR_ALIASES, "fusion"])
_register_module("aihwkit.experiments", ["experiments"])
_register_module("aihwkit.experiments.experiments", ["experiments"], "base inferencing training")
_register_module("aihwkit.experiments.runners", ["runners"], "base i_local i_metrics local metrics")
_register_module("aihwkit.inference", [_INFERENCE], "utils")
_register_module("aihwkit.inference.calibration", [_INFERENCE], "calibration")
_register_module("aihwkit.inference.compensation", [_INFERENCE], "base drift")
_register_module("aihwkit.inference.converter", [_INFERENCE], "base conductance fusion")
_register_module("aihwkit.inference.converter.wpo", ["wpo"])
_register_module("aihwkit.inference.noise", [_INFERENCE], "base custom hermes pcm reram")
_register_module("aihwkit.linalg", ["linalg"], "matrix")
_register_module("aihwkit.nn", _LAYER_SOURCES, "conversion")
_register_module(
    "aihwkit.nn.modules", _LAYER_SOURCES, "base container conv conv_mapped linear linear_mapped"
)
_register_module("aihwkit.nn.modules.rnn", ["rnn"], "cells layers rnn")
_register_module("aihwkit.optim", [_OPTIMIZERS], "analog_optimizer")
_register_module(
    "aihwkit.simulator.configs", [_SETTINGS], "compounds configs devices helpers utils"
)
_register_module("aihwkit.simulator.noise_models", [_INFERENCE])
_register_module(
    "aihwkit.simulator.parameters",
    [_SETTINGS],
    "base enums inference io mapping pre_post runtime training",
)
_register_module(
    "aihwkit.simulator.presets", [_SETTINGS], "compounds configs devices inference utils web"
)
_register_module(
    "aihwkit.simulator.rpu_base", [{"cuda": SimpleNamespace(is_compiled=torch.cuda.is_available)}]
)
_register_module(
    "aihwkit.simulator.tiles",
    [TILE_CLASSES, "simulator_tile"],
    "analog array base floating_point inference inference_torch module periphery torch_tile "
    "torch_tile_irdrop_t transfer",
)
_register_module("aihwkit.utils.analog_info", [_get_native_objects("AnalogInfo"), "summary"])
_register_module("aihwkit.utils.export", ["fusion"])
_register_module("aihwkit.utils.fitting", ["fitting"])
_register_module("aihwkit.utils.legacy", ["checkpoints.legacy"])
_register_module("aihwkit.utils.visualization", ["visualization"])


def collect_exports(path: str) -> dict[str, object]:
    """Return the objects that the module `path`, a key of `MODULES`, exports, by name."""
    exports: dict[str, object] = {}
    for source in MODULES[path]:
        if isinstance(source, str):
            module = importlib.import_module(f"ohmtorch.compat.{source}")
            exports.update({name: getattr(module, name) for name in module.__all__})
        else:
            exports.update(source)
    return exports
