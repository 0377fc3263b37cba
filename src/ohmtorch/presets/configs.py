"""Complete configs for in-memory training on the preset devices.

A preset's name joins an algorithm and a material, as in `TTv2EcRamPreset`. Without an algorithm it
is pulsed SGD: on one device or, as in `EcRam2Preset`, on a randomly chosen one of several.
"""

import dataclasses
import functools
from collections.abc import Callable

from ohmtorch.algorithms.agad import DynamicTransferCompound
from ohmtorch.algorithms.mixed_precision import MixedPrecisionCompound
from ohmtorch.algorithms.one_sided import OneSidedUnitCell
from ohmtorch.algorithms.tiki_taka import TransferCompound
from ohmtorch.algorithms.ttv2 import ChoppedTransferCompound
from ohmtorch.algorithms.vector import VectorUnitCell, VectorUnitCellUpdatePolicy
from ohmtorch.crossbar.config import DigitalRankUpdateRPUConfig, SingleRPUConfig, UnitCellRPUConfig
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.presets.devices import (
    CapacitorPresetDevice,
    EcRamMOPresetDevice,
    EcRamPresetDevice,
    GokmenVlasovPresetDevice,
    IdealizedPresetDevice,
    PCMPresetDevice,
    ReRamESPresetDevice,
    ReRamSBPresetDevice,
)
from ohmtorch.presets.periphery import PresetIOParameters, PresetUpdateParameters
from ohmtorch.readout.parameters import disable_management


class PCMPresetUnitCell(OneSidedUnitCell):
    """A pair of `PCMPresetDevice`, checked for refresh after every batch."""

    unit_cell_devices = [PCMPresetDevice(), PCMPresetDevice()]
    refresh_every = 1
    refresh_forward = PresetIOParameters()
    refresh_update = PresetUpdateParameters()


def _defer[**Parameters, Result](
    factory: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Result:
    """Declare a default that is built when a preset is instantiated, and not during import."""
    return dataclasses.field(default_factory=functools.partial(factory, *args, **kwargs))


def _make_vector_cell(device_class: type[PulsedDevice], device_count: int) -> VectorUnitCell:
    return VectorUnitCell(
        unit_cell_devices=[device_class() for _ in range(device_count)],
        update_policy=VectorUnitCellUpdatePolicy.SINGLE_RANDOM,
    )


def _make_mixed_precision(
    device_class: type[PulsedDevice | OneSidedUnitCell],
) -> MixedPrecisionCompound:
    return MixedPrecisionCompound(device=device_class())


def _make_transfer_compound(
    compound_class: Callable[..., TransferCompound],
    device_class: Callable[..., PulsedDevice],
    **fields: float,
) -> TransferCompound:
    device_fields = {"subtract_symmetry_point": True} if device_class is ReRamSBPresetDevice else {}
    return compound_class(
        unit_cell_devices=[device_class(**device_fields) for _ in range(2)],
        transfer_forward=disable_management(PresetIOParameters()),
        transfer_update=PresetUpdateParameters(**vars(compound_class().transfer_update)),
        **fields,
    )


_make_tiki_taka = functools.partial(_make_transfer_compound, TransferCompound)
_make_ttv2 = functools.partial(_make_transfer_compound, ChoppedTransferCompound, auto_scale=True)
_make_agad = functools.partial(_make_transfer_compound, DynamicTransferCompound, auto_scale=True)


class _SinglePreset(SingleRPUConfig):
    """The readout and the pulse trains of the presets with one device."""

    forward = _defer(PresetIOParameters)
    backward = _defer(PresetIOParameters)
    update = _defer(PresetUpdateParameters, desired_bl=31)


class _UnitCellPreset(UnitCellRPUConfig):
    """The readout and the pulse trains of the presets with several devices for each weight."""

    forward = _defer(PresetIOParameters)
    backward = _defer(PresetIOParameters)
    update = _defer(PresetUpdateParameters, desired_bl=31)


class _MixedPrecisionPreset(DigitalRankUpdateRPUConfig):
    """The readout and the pulse trains of the presets with mixed precision."""

    forward = _defer(PresetIOParameters)
    backward = _defer(PresetIOParameters)
    update = _defer(PresetUpdateParameters, desired_bl=31)


class ReRamESPreset(_SinglePreset):
    """Pulsed SGD on `ReRamESPresetDevice`."""

    device = _defer(ReRamESPresetDevice)


class ReRamSBPreset(_SinglePreset):
    """Pulsed SGD on `ReRamSBPresetDevice`."""

    device = _defer(ReRamSBPresetDevice)


class CapacitorPreset(_SinglePreset):
    """Pulsed SGD on `CapacitorPresetDevice`."""

    device = _defer(CapacitorPresetDevice)


class EcRamPreset(_SinglePreset):
    """Pulsed SGD on `EcRamPresetDevice`."""

    device = _defer(EcRamPresetDevice)


class EcRamMOPreset(_SinglePreset):
    """Pulsed SGD on `EcRamMOPresetDevice`."""

    device = _defer(EcRamMOPresetDevice)


class IdealizedPreset(_SinglePreset):
    """Pulsed SGD on `IdealizedPresetDevice`."""

    device = _defer(IdealizedPresetDevice)


class GokmenVlasovPreset(_SinglePreset):
    """Pulsed SGD on `GokmenVlasovPresetDevice`."""

    device = _defer(GokmenVlasovPresetDevice)


class PCMPreset(_UnitCellPreset):
    """Pulsed SGD on `PCMPresetUnitCell`."""

    device = _defer(PCMPresetUnitCell)


class ReRamES2Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of two `ReRamESPresetDevice`."""

    device = _defer(_make_vector_cell, ReRamESPresetDevice, device_count=2)


class ReRamSB2Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of two `ReRamSBPresetDevice`."""

    device = _defer(_make_vector_cell, ReRamSBPresetDevice, device_count=2)


class Capacitor2Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of two `CapacitorPresetDevice`."""

    device = _defer(_make_vector_cell, CapacitorPresetDevice, device_count=2)


class EcRam2Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of two `EcRamPresetDevice`."""

    device = _defer(_make_vector_cell, EcRamPresetDevice, device_count=2)


class EcRamMO2Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of two `EcRamMOPresetDevice`."""

    device = _defer(_make_vector_cell, EcRamMOPresetDevice, device_count=2)


class Idealized2Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of two `IdealizedPresetDevice`."""

    device = _defer(_make_vector_cell, IdealizedPresetDevice, device_count=2)


class ReRamES4Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of four `ReRamESPresetDevice`."""

    device = _defer(_make_vector_cell, ReRamESPresetDevice, device_count=4)


class ReRamSB4Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of four `ReRamSBPresetDevice`."""

    device = _defer(_make_vector_cell, ReRamSBPresetDevice, device_count=4)


class Capacitor4Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of four `CapacitorPresetDevice`."""

    device = _defer(_make_vector_cell, CapacitorPresetDevice, device_count=4)


class EcRam4Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of four `EcRamPresetDevice`."""

    device = _defer(_make_vector_cell, EcRamPresetDevice, device_count=4)


class EcRamMO4Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of four `EcRamMOPresetDevice`."""

    device = _defer(_make_vector_cell, EcRamMOPresetDevice, device_count=4)


class Idealized4Preset(_UnitCellPreset):
    """Pulsed SGD on a randomly chosen one of four `IdealizedPresetDevice`."""

    device = _defer(_make_vector_cell, IdealizedPresetDevice, device_count=4)


class TikiTakaReRamESPreset(_UnitCellPreset):
    """Tiki-Taka on `ReRamESPresetDevice`."""

    device = _defer(_make_tiki_taka, ReRamESPresetDevice)


class TikiTakaReRamSBPreset(_UnitCellPreset):
    """Tiki-Taka on `ReRamSBPresetDevice`."""

    device = _defer(_make_tiki_taka, ReRamSBPresetDevice)


class TikiTakaCapacitorPreset(_UnitCellPreset):
    """Tiki-Taka on `CapacitorPresetDevice`."""

    device = _defer(_make_tiki_taka, CapacitorPresetDevice)


class TikiTakaEcRamPreset(_UnitCellPreset):
    """Tiki-Taka on `EcRamPresetDevice`."""

    device = _defer(_make_tiki_taka, EcRamPresetDevice)


class TikiTakaEcRamMOPreset(_UnitCellPreset):
    """Tiki-Taka on `EcRamMOPresetDevice`."""

    device = _defer(_make_tiki_taka, EcRamMOPresetDevice)


class TikiTakaIdealizedPreset(_UnitCellPreset):
    """Tiki-Taka on `IdealizedPresetDevice`."""

    device = _defer(_make_tiki_taka, IdealizedPresetDevice)


class TTv2ReRamESPreset(_UnitCellPreset):
    """TTv2 on `ReRamESPresetDevice`."""

    device = _defer(
        _make_ttv2, ReRamESPresetDevice, fast_lr=0.5, auto_granularity=1000, in_chop_prob=0
    )


class TTv2ReRamSBPreset(_UnitCellPreset):
    """TTv2 on `ReRamSBPresetDevice`."""

    device = _defer(
        _make_ttv2, ReRamSBPresetDevice, fast_lr=0.5, auto_granularity=1000, in_chop_prob=0
    )


class TTv2CapacitorPreset(_UnitCellPreset):
    """TTv2 on `CapacitorPresetDevice`."""

    device = _defer(
        _make_ttv2, CapacitorPresetDevice, fast_lr=0.1, auto_granularity=1000, in_chop_prob=0
    )


class TTv2EcRamPreset(_UnitCellPreset):
    """TTv2 on `EcRamPresetDevice`."""

    device = _defer(
        _make_ttv2, EcRamPresetDevice, fast_lr=0.1, auto_granularity=500, in_chop_prob=0
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class TTv2EcRamMOPreset(_UnitCellPreset):
    """TTv2 on `EcRamMOPresetDevice`."""

    device = _defer(
        _make_ttv2, EcRamMOPresetDevice, fast_lr=0.1, auto_granularity=500, in_chop_prob=0
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class TTv2IdealizedPreset(_UnitCellPreset):
    """TTv2 on `IdealizedPresetDevice`."""

    device = _defer(
        _make_ttv2, IdealizedPresetDevice, fast_lr=0.1, auto_granularity=500, in_chop_prob=0
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class ChoppedTTv2ReRamESPreset(_UnitCellPreset):
    """Chopped TTv2 on `ReRamESPresetDevice`."""

    device = _defer(
        _make_ttv2, ReRamESPresetDevice, fast_lr=0.5, auto_granularity=1000, in_chop_prob=0.01
    )


class ChoppedTTv2ReRamSBPreset(_UnitCellPreset):
    """Chopped TTv2 on `ReRamSBPresetDevice`."""

    device = _defer(
        _make_ttv2, ReRamSBPresetDevice, fast_lr=0.5, auto_granularity=1000, in_chop_prob=0.01
    )


class ChoppedTTv2CapacitorPreset(_UnitCellPreset):
    """Chopped TTv2 on `CapacitorPresetDevice`."""

    device = _defer(
        _make_ttv2, CapacitorPresetDevice, fast_lr=0.1, auto_granularity=1000, in_chop_prob=0.01
    )


class ChoppedTTv2EcRamPreset(_UnitCellPreset):
    """Chopped TTv2 on `EcRamPresetDevice`."""

    device = _defer(
        _make_ttv2, EcRamPresetDevice, fast_lr=1.0, auto_granularity=500, in_chop_prob=0.01
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class ChoppedTTv2EcRamMOPreset(_UnitCellPreset):
    """Chopped TTv2 on `EcRamMOPresetDevice`."""

    device = _defer(
        _make_ttv2, EcRamMOPresetDevice, fast_lr=0.1, auto_granularity=500, in_chop_prob=0.001
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class ChoppedTTv2IdealizedPreset(_UnitCellPreset):
    """Chopped TTv2 on `IdealizedPresetDevice`."""

    device = _defer(
        _make_ttv2, IdealizedPresetDevice, fast_lr=0.1, auto_granularity=500, in_chop_prob=0.001
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class AGADReRamESPreset(_UnitCellPreset):
    """AGAD on `ReRamESPresetDevice`."""

    device = _defer(
        _make_agad,
        ReRamESPresetDevice,
        fast_lr=0.5,
        auto_granularity=1000,
        in_chop_prob=0.02,
        tail_weightening=5,
    )


class AGADReRamSBPreset(_UnitCellPreset):
    """AGAD on `ReRamSBPresetDevice`."""

    device = _defer(
        _make_agad,
        ReRamSBPresetDevice,
        fast_lr=0.5,
        auto_granularity=1000,
        in_chop_prob=0.02,
        tail_weightening=5,
    )


class AGADCapacitorPreset(_UnitCellPreset):
    """AGAD on `CapacitorPresetDevice`."""

    device = _defer(
        _make_agad,
        CapacitorPresetDevice,
        fast_lr=0.1,
        auto_granularity=1000,
        in_chop_prob=0.01,
        tail_weightening=20,
    )


class AGADEcRamPreset(_UnitCellPreset):
    """AGAD on `EcRamPresetDevice`."""

    device = _defer(
        _make_agad,
        EcRamPresetDevice,
        fast_lr=0.1,
        auto_granularity=750,
        in_chop_prob=0.005,
        tail_weightening=50,
    )


class AGADEcRamMOPreset(_UnitCellPreset):
    """AGAD on `EcRamMOPresetDevice`."""

    device = _defer(
        _make_agad,
        EcRamMOPresetDevice,
        fast_lr=0.1,
        auto_granularity=500,
        in_chop_prob=0.005,
        tail_weightening=50,
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class AGADIdealizedPreset(_UnitCellPreset):
    """AGAD on `IdealizedPresetDevice`."""

    device = _defer(
        _make_agad,
        IdealizedPresetDevice,
        fast_lr=0.1,
        auto_granularity=500,
        in_chop_prob=0.005,
        tail_weightening=50,
    )
    update = _defer(PresetUpdateParameters, desired_bl=100)


class MixedPrecisionReRamESPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `ReRamESPresetDevice`."""

    device = _defer(_make_mixed_precision, ReRamESPresetDevice)


class MixedPrecisionReRamSBPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `ReRamSBPresetDevice`."""

    device = _defer(_make_mixed_precision, ReRamSBPresetDevice)


class MixedPrecisionCapacitorPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `CapacitorPresetDevice`."""

    device = _defer(_make_mixed_precision, CapacitorPresetDevice)


class MixedPrecisionEcRamPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `EcRamPresetDevice`."""

    device = _defer(_make_mixed_precision, EcRamPresetDevice)


class MixedPrecisionEcRamMOPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `EcRamMOPresetDevice`."""

    device = _defer(_make_mixed_precision, EcRamMOPresetDevice)


class MixedPrecisionIdealizedPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `IdealizedPresetDevice`."""

    device = _defer(_make_mixed_precision, IdealizedPresetDevice)


class MixedPrecisionGokmenVlasovPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `GokmenVlasovPresetDevice`."""

    device = _defer(_make_mixed_precision, GokmenVlasovPresetDevice)


class MixedPrecisionPCMPreset(_MixedPrecisionPreset):
    """Mixed-precision training on `PCMPresetUnitCell`."""

    device = _defer(_make_mixed_precision, PCMPresetUnitCell)
