"""Non-uniform ADCs: circuit models with component mismatch, and measured transfer curves.

Each converter has a fixed transfer function, which is stored as a lookup table. Voltages are
fractions of `IOParameters.out_bound`. The circuit models are those of Sandia's CrossSim 3.2.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
from annotated_types import Ge, Le, MaxLen, MinLen
from torch import Tensor

from ohmtorch.config.base import NonNegative, Positive, Settings

#: `mismatch(stream_name, count)` returns standard normal samples of shape
#: (tiles, converters per tile, count). `stream_name` seeds the samples.
MismatchSampler = Callable[[str, int], Tensor]
_MAX_BITS = 12
_Curve = Annotated[list[float], MinLen(1), MaxLen(2**_MAX_BITS)]


class Staircase(NamedTuple):
    """A piecewise constant transfer function, along the last dimension of both tensors.

    The output is `values[k]` for `edges[k - 1] <= voltage < edges[k]`.
    """

    edges: Tensor
    values: Tensor

    def pad_to_size(self, table_size: int) -> "Staircase":
        """Return the same function with `table_size` values, by appending edges at infinity."""
        padding = table_size - self.values.shape[-1]
        last_values = self.values[..., -1:].expand(*self.values.shape[:-1], padding)
        edges = torch.constant_pad_nd(self.edges, (0, padding), math.inf)
        return Staircase(edges, torch.cat([self.values, last_values], -1))


class TableADC(Settings):
    """Base class of the converters that `IOParameters.adc` accepts instead of the uniform ADC."""

    @property
    def table_size(self) -> int:
        """The number of entries in the lookup table, a power of two."""
        raise NotImplementedError

    def staircase(self, mismatch: MismatchSampler) -> Staircase:
        """Compute the transfer function of every converter.

        Args:
            mismatch: `mismatch(stream_name, count)` returns standard normal samples of shape
                (tiles, converters per tile, count).

        Returns:
            Ascending `edges` and the output `values`, as fractions of `out_bound`. Both have the
            shape (tiles, converters per tile, entries), and `values` has one more entry.

        Raises:
            ConfigError: If the fields give no valid table for these converters.
        """
        raise NotImplementedError


def _compute_bin_centers(codes: Tensor, bin_count: int) -> Tensor:
    """Map each code to the center of its bin, for `bin_count` equal bins from -1 to 1."""
    return (2 * codes + 1) / bin_count - 1


class MeasuredADC(TableADC):
    """An ADC with a measured transfer function.

    An input at or above threshold k - 1 and below threshold k gives output level k.

    Attributes:
        thresholds: Ascending decision thresholds: either one list for all converters, or one list
            for each converter of a tile. Unit: fraction of `out_bound`. Required.
        levels: Output levels, one more than there are thresholds in a list. None selects the
            centers of equal bins. Unit: fraction of `out_bound`. Default: None.
        columns_per_adc: Number of adjacent outputs that share one converter. Unit: none.
            Default: 1.

    Example:
        >>> adc = ohmtorch.MeasuredADC(thresholds=[[-0.5, 0.02, 0.48]])
        >>> io = ohmtorch.IOParameters(adc=adc)
        >>> io.adc.bits
        2
    """

    thresholds: Annotated[list[_Curve], MinLen(1)]
    levels: _Curve | None = None
    columns_per_adc: Annotated[int, Ge(1)] = 1

    @property
    def bits(self) -> int:
        """The number of bits that enumerate all output levels."""
        return len(self.thresholds[0]).bit_length()

    @property
    def table_size(self) -> int:
        return 2**self.bits

    def check(self) -> None:
        threshold_count = len(self.thresholds[0])
        for index, curve in enumerate(self.thresholds):
            self.require(
                len(curve) == threshold_count, f"thresholds {index} and 0 differ in length"
            )
            self.require(curve == sorted(curve), f"thresholds {index} should ascend")
        self.require(
            self.levels is None or len(self.levels) == threshold_count + 1,
            f"{threshold_count} thresholds need {threshold_count + 1} levels",
        )

    def staircase(self, mismatch: MismatchSampler) -> Staircase:
        template = mismatch("none", 1)  # Only its shape, dtype and device are used.
        tile_count, converter_count = template.shape[:2]
        curve_count = len(self.thresholds)
        self.require(
            curve_count == 1 or curve_count >= converter_count,
            f"thresholds has {curve_count} curves, but a tile has {converter_count} converters",
        )
        curves = template.new_tensor(self.thresholds)[:converter_count]
        edges = curves.expand(tile_count, converter_count, -1)
        if self.levels:
            values = template.new_tensor(self.levels)
        else:
            codes = torch.arange(edges.shape[-1] + 1, device="cpu").to(template)
            values = _compute_bin_centers(codes, len(codes))
        return Staircase(edges, values.expand(tile_count, converter_count, -1))


class _CircuitADC(TableADC):
    """Base class of the circuit models. Code c of n bits represents (2c + 1)/2ⁿ − 1.

    Attributes:
        bits: Resolution n, from 1 to 12. Unit: bits. Default: 8.
        capacitor_std: Standard deviation of a unit capacitor, at most 0.15. Unit: fraction of the
            nominal capacitance. Default: 0.0.
        comparator_std: Standard deviation of a comparator's offset. Unit: fraction of
            `out_bound`. Default: 0.0.
        gain_db: Open-loop gain of the amplifiers. Unit: dB. Default: 100.0.
        columns_per_adc: Number of adjacent outputs that are multiplexed onto one converter, and
            so share its errors. Unit: none. Default: 8.
    """

    bits: Annotated[int, Ge(1), Le(_MAX_BITS)] = 8
    capacitor_std: Annotated[float, Ge(0), Le(0.15)] = 0.0
    comparator_std: NonNegative = 0.0
    gain_db: Positive = 100.0
    columns_per_adc: Annotated[int, Ge(1)] = 8

    @property
    def table_size(self) -> int:
        return 2**self.bits

    def _compute_finite_gain_factor(self, feedback_factor: Tensor) -> Tensor:
        """Return 1/(1 + 1/(A·feedback_factor)), where A is the open-loop gain."""
        return 1 / (1 + 10 ** (-self.gain_db / 20) / feedback_factor)

    def _compute_dac_levels(self, normals: Tensor) -> Tensor:
        """Return the voltage of the capacitor DAC for each code, nominally from -1 to 1.

        Capacitor k has 2ᵏ + capacitor_std·2^(k/2)·normals[k] units, and the feedback capacitor
        C_f has 2ⁿ. The feedback factor is C_f/(C_f + C_on), with C_on the connected capacitance.
        """
        bit_indices = torch.arange(self.bits, device="cpu")
        code_count = 2**self.bits
        errors = self.capacitor_std * 2.0 ** (bit_indices.double() / 2) * normals
        capacitors = 2.0**bit_indices + errors
        is_connected = (torch.arange(code_count, device="cpu") >> bit_indices[:, None]) & 1
        connected_ratio = capacitors @ is_connected.double() / code_count
        gain_factor = self._compute_finite_gain_factor(1 / (1 + connected_ratio))
        return 2 * connected_ratio * gain_factor - 1

    def _tabulate_circuit(
        self, breakpoints: Tensor, convert_voltages: Callable[[Tensor], Tensor]
    ) -> Staircase:
        """Evaluate a circuit once in each interval; its code changes only at `breakpoints`."""
        edges = breakpoints.sort().values
        boundaries = torch.cat([edges[..., :1] - 1, edges, edges[..., -1:] + 1], -1)
        codes = convert_voltages((boundaries[..., 1:] + boundaries[..., :-1]) / 2)
        return Staircase(edges, _compute_bin_centers(codes.double(), 2**self.bits))


class RampADC(_CircuitADC):
    """A ramp ADC, with one capacitor DAC for each tile and one comparator for each converter.

    The result is the code of the DAC level that is nearest to the input. Code c of n bits
    represents (2c + 1)/2ⁿ − 1 times `out_bound`. The model is that of Sandia's CrossSim 3.2.

    Attributes:
        columns_per_adc: Number of adjacent outputs that share one comparator. Unit: none.
            Default: 1.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.forward.adc = ohmtorch.RampADC(bits=6, comparator_std=0.01)
    """

    columns_per_adc: Annotated[int, Ge(1)] = 1

    def staircase(self, mismatch: MismatchSampler) -> Staircase:
        tile_normals = mismatch("capacitors", self.bits)[:, :1]
        levels, codes = self._compute_dac_levels(tile_normals).sort()
        midpoints = (levels[..., 1:] + levels[..., :-1]) / 2 + 2.0**-self.bits
        edges = midpoints + self.comparator_std * mismatch("comparator", 1)
        values = _compute_bin_centers(codes.double(), self.table_size)
        return Staircase(edges, values.expand(*edges.shape[:2], -1))


class SARADC(_CircuitADC):
    """A successive-approximation ADC: a binary search over the levels of a capacitor DAC.

    Each converter has a separate DAC and comparator. Capacitor k has the value
    2ᵏ + capacitor_std·2^(k/2)·ξ, with ξ a standard normal. Code c of n bits represents
    (2c + 1)/2ⁿ − 1 times `out_bound`. The model is that of Sandia's CrossSim 3.2.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.forward.adc = ohmtorch.SARADC(bits=6, capacitor_std=0.02)
    """

    def staircase(self, mismatch: MismatchSampler) -> Staircase:
        levels = self._compute_dac_levels(mismatch("capacitors", self.bits))
        levels = levels + self.comparator_std * mismatch("comparator", 1)

        def search_codes(voltages: Tensor) -> Tensor:
            codes = torch.zeros_like(voltages, dtype=torch.long)
            for bit in reversed(range(self.bits)):
                codes += (voltages >= levels.gather(-1, codes + 2**bit)) * 2**bit
            return codes

        return self._tabulate_circuit(levels[..., 1:], search_codes)


class _PipelineStage(NamedTuple):
    """One 1.5-bit stage, whose residue is `gain * voltage - reference_step * decision`."""

    gain: Tensor
    reference_step: Tensor
    low_threshold: Tensor
    high_threshold: Tensor

    def compute_decision(self, voltages: Tensor) -> Tensor:
        """Return -1 below the low threshold, 1 at or above the high one, and otherwise 0."""
        return (voltages >= self.high_threshold).long() - (voltages < self.low_threshold).long()

    def compute_input_breakpoints(self, residue_breakpoints: Tensor) -> Tensor:
        """Return both thresholds, and the inputs whose residue is in `residue_breakpoints`."""
        candidates = [self.low_threshold, self.high_threshold]
        for decision in -1, 0, 1:
            inputs = (residue_breakpoints + decision * self.reference_step) / self.gain
            candidates.append(inputs.where(self.compute_decision(inputs) == decision, math.nan))
        breakpoints = torch.cat(candidates, -1).sort().values  # NaN is sorted last.
        max_count = int((~breakpoints.isnan()).sum(-1).max())
        breakpoints = breakpoints[..., :max_count]
        # Pad converters that have fewer breakpoints with distinct values far outside the range.
        padding = 1e3 + torch.arange(max_count, device="cpu")
        return breakpoints.where(~breakpoints.isnan(), padding)


class PipelineADC(_CircuitADC):
    """A pipeline ADC of n bits: n − 1 stages of 1.5 bits, and a final comparator.

    A stage compares its input v with ±1/4, decides d ∈ {−1, 0, 1}, and outputs the residue

        ((1 + ρ)·v − d·ρ)/(1 + 1/(A·β)),  ρ = C₂/C₁,  β = C₁/(C₁ + C₂ + C_par),

    where C₁ and C₂ are its capacitors, C_par is the parasitic capacitance and A is the amplifier's
    open-loop gain. The model is that of Sandia's CrossSim 3.2.

    Attributes:
        parasitic_capacitance: C_par. Unit: unit capacitors. Default: 0.0.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.forward.adc = ohmtorch.PipelineADC(bits=8, gain_db=60)
    """

    parasitic_capacitance: NonNegative = 0.0

    @property
    def table_size(self) -> int:
        """Four entries per code, because the code can decrease where a stage's decision changes."""
        return 2 ** (self.bits + 2)

    def _draw_stage_normals(self, mismatch: MismatchSampler, stream_name: str) -> Tensor:
        return mismatch(stream_name, self.bits)

    def _draw_stages(self, mismatch: MismatchSampler) -> list[_PipelineStage]:
        def draw_values(stream_name: str, mean: float, std: float) -> tuple[Tensor, ...]:
            values = mean + std * self._draw_stage_normals(mismatch, stream_name)
            return values.split(1, -1)[1:]  # There are `bits - 1` stages.

        stages = []
        for c1, c2, low_threshold, high_threshold in zip(
            draw_values("C1", 1, self.capacitor_std),
            draw_values("C2", 1, self.capacitor_std),
            draw_values("-0.25", -0.25, self.comparator_std),
            draw_values("0.25", 0.25, self.comparator_std),
            strict=True,
        ):
            feedback_factor = c1 / (c1 + c2 + self.parasitic_capacitance)
            gain_factor = self._compute_finite_gain_factor(feedback_factor)
            stages.append(
                _PipelineStage(
                    gain=(1 + c2 / c1) * gain_factor,
                    reference_step=c2 / c1 * gain_factor,
                    low_threshold=low_threshold,
                    high_threshold=high_threshold,
                )
            )
        return stages

    def staircase(self, mismatch: MismatchSampler) -> Staircase:
        stages = self._draw_stages(mismatch)
        final_threshold = self.comparator_std * mismatch("last", 1)

        def convert_voltages(voltages: Tensor) -> Tensor:
            codes = torch.zeros_like(voltages, dtype=torch.long)
            for stage in stages:
                decision = stage.compute_decision(voltages)
                codes = 2 * codes + decision
                voltages = stage.gain * voltages - stage.reference_step * decision
            return codes + (voltages >= final_threshold) + 2 ** (self.bits - 1) - 1

        breakpoints = final_threshold
        for stage in reversed(stages):
            breakpoints = stage.compute_input_breakpoints(breakpoints)
        self.require(
            breakpoints.shape[-1] < self.table_size,
            f"the mismatch gives {breakpoints.shape[-1]} thresholds, which exceeds the lookup "
            f"table of {self.table_size} entries; reduce capacitor_std or comparator_std",
        )
        return self._tabulate_circuit(breakpoints, convert_voltages)


class CyclicADC(PipelineADC):
    """A cyclic ADC: a `PipelineADC` that reuses one stage, so that all cycles have equal errors.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.forward.adc = ohmtorch.CyclicADC(bits=8, capacitor_std=0.01)
    """

    def _draw_stage_normals(self, mismatch: MismatchSampler, stream_name: str) -> Tensor:
        return mismatch(stream_name, 1).expand(-1, -1, self.bits)
