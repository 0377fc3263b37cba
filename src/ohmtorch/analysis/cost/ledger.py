"""Accumulates the event counts, energy, latency and area of one layer."""

import collections
import math
from dataclasses import dataclass, field

from ohmtorch.analysis.cost.technology import Technology
from ohmtorch.errors import ConfigError
from ohmtorch.readout.parameters import (
    IOParameters,
    NoiseManagementType,
    is_finite_bound,
    to_bin_width,
)

_EVENTS = "reads", "repeats", "dac_conversions", "adc_conversions", "pulses", "digital_operations"
_COMPONENTS = "array", "dac", "adc", "pulses", "digital"
_STAGES = "forward", "backward", "update"


@dataclass
class LayerCost:
    """The cost of one layer, or the sum over several layers.

    Attributes:
        events: The counts of "reads", "repeats" (reads that bound management repeated),
            "dac_conversions", "adc_conversions", "pulses" and "digital_operations".
        energy: The energy in pJ of the components "array", "dac", "adc", "pulses" and "digital".
        latency: The latency in ns of the stages "forward", "backward" and "update".
        area: The area in µm² of the devices in use and their ADCs.
    """

    events: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_EVENTS, 0))
    energy: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_COMPONENTS, 0.0))
    latency: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_STAGES, 0.0))
    area: float = 0.0

    def __add__(self, other: "LayerCost") -> "LayerCost":
        return LayerCost(
            events=_add_by_key(self.events, other.events),
            energy=_add_by_key(self.energy, other.energy),
            latency=_add_by_key(self.latency, other.latency),
            area=self.area + other.area,
        )


def _add_by_key(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    totals = collections.Counter(first)
    totals.update(second)
    return dict(totals)


class Ledger:
    """Adds events to `cost`, with the energy and area that `technology` assigns to them.

    Methods return times instead of adding them, as only the caller knows which run in parallel.
    """

    def __init__(self, technology: Technology) -> None:
        self.technology = technology
        self.cost = LayerCost()

    def _add_events(self, event: str, count: float, component: str, unit_energy: float) -> None:
        self.cost.events[event] += count
        self.cost.energy[component] += count * unit_energy

    def add_digital_operations(self, operation_count: float) -> float:
        """Add digital operations, and return the time in ns that one digital unit needs."""
        unit_energy = self.technology.digital_energy
        self._add_events("digital_operations", operation_count, "digital", unit_energy)
        return operation_count / self.technology.digital_rate

    def add_pulses(self, pulse_count: int) -> None:
        """Add programming pulses."""
        self._add_events("pulses", pulse_count, "pulses", self.technology.pulse_energy)

    def add_reads(
        self,
        io: IOParameters,
        read_count: float,
        input_count: int,
        output_count: int,
        slice_count: int = 1,
        adc_set_count: int = 1,
    ) -> float:
        """Add the reads of one tile, with their conversions and digital operations.

        The energy of the array itself depends on the inputs, and is added by the caller.

        Args:
            io: The settings of the read.
            read_count: The number of vectors that the tile multiplies.
            input_count: The number of input lines that are driven.
            output_count: The number of output lines that are converted.
            slice_count: The number of weight slices, each of which has separate DACs.
            adc_set_count: The number of arrays that have separate ADCs.

        Returns:
            The time of one read in ns: phases · read_time + conversions · columns per ADC ·
            adc_time.
        """
        technology = self.technology
        adc_bits = _get_adc_bits(io)
        adc_conversions = read_count * io.conversion_count * adc_set_count * output_count
        dac_conversions = read_count * io.phase_count * slice_count * input_count
        dac_energy = technology.dac_energy(_get_dac_bits(io))
        self.cost.events["reads"] += read_count
        self._add_events("dac_conversions", dac_conversions, "dac", dac_energy)
        self._add_events("adc_conversions", adc_conversions, "adc", technology.adc_energy(adc_bits))

        has_input_scaling = io.noise_management is not NoiseManagementType.NONE
        scaled_value_count = output_count + (input_count if has_input_scaling else 0)
        self.add_digital_operations(adc_conversions + read_count * scaled_value_count)

        serial_conversions = io.conversion_count * min(output_count, self._get_columns_per_adc(io))
        conversion_time = serial_conversions * technology.adc_time(adc_bits, input_count)
        return io.phase_count * technology.read_time + conversion_time

    def add_tile_area(
        self, io: IOParameters, device_count: int, output_count: int, adc_set_count: int
    ) -> None:
        """Add the area of one tile's devices and ADCs."""
        adc_count = adc_set_count * math.ceil(output_count / self._get_columns_per_adc(io))
        self.cost.area += device_count * self.technology.device_area
        self.cost.area += adc_count * self.technology.adc_area(_get_adc_bits(io))

    def _get_columns_per_adc(self, io: IOParameters) -> int:
        return getattr(io.adc, "columns_per_adc", self.technology.columns_per_adc)


def _compute_bit_count(resolution: float) -> int:
    """Return the number of bits that `inp_res` or `out_res` needs."""
    step_count = 1 / to_bin_width(resolution)
    return max(1, math.ceil(math.log2(step_count) - 1e-6))


def _get_adc_bits(io: IOParameters) -> int:
    if io.adc:
        return io.adc.bits  # type: ignore[attr-defined]
    if not (is_finite_bound(io.out_bound) and io.out_res > 0):
        raise ConfigError("an ADC that does not round has no cost; set out_res and out_bound")
    return _compute_bit_count(io.out_res)


def _get_dac_bits(io: IOParameters) -> int:
    """Return the bits of the DAC, which include the sign only if the input takes one pass.

    With several passes, the sign selects the polarity and needs no DAC bit.
    """
    if not (is_finite_bound(io.inp_bound) and io.inp_res > 0):
        raise ConfigError("a DAC that does not round has no cost; set inp_res and inp_bound")
    passes = io.get_input_passes()
    if len(passes) > 1:
        return int(max(max_code for _, max_code in passes)).bit_length()
    return _compute_bit_count(io.inp_res)
