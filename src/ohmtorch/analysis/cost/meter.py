"""Counts the operations of one layer's crossbar while a model runs."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch._torch_private import is_inside_backward
from ohmtorch.algorithms.arrays import PULSE_COUNTERS, PulsedArray, make_state_tensor
from ohmtorch.analysis.cost.ledger import LayerCost, Ledger
from ohmtorch.analysis.cost.technology import Technology
from ohmtorch.analysis.cost.updates import count_update
from ohmtorch.backends import get_backend
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_target_weights
from ohmtorch.crossbar.matrices import get_working_matrix
from ohmtorch.crossbar.mvm import AnalogMVM, MeteredGains
from ohmtorch.crossbar.products import launch_mvm
from ohmtorch.layout.tiling import Granularity
from ohmtorch.layout.vectors import Vectors
from ohmtorch.nn.layer import AnalogLayer
from ohmtorch.noise_models.conductance_mapping import SinglePairConductanceConverter
from ohmtorch.precision import cast_to_float64
from ohmtorch.programming.programmed_state import get_conductances
from ohmtorch.readout.dac_adc import compute_dac_codes, extract_pass_codes, get_dac
from ohmtorch.readout.product import divide_by_gain
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, RandomKey, operand_group
from ohmtorch.tracing.ops import Quantity, maximum, to_float, to_int, where
from ohmtorch.tracing.specs import AbsMaxSpec


@operand_group
class _AttemptLoads(NamedTuple):
    #: The total conductance on each input line of each tile.
    line_loads: Tensor
    #: The index of the attempt whose energy is summed.
    attempt: int


class Meter:
    """Records the cost of one layer. It changes the layer's crossbar, so pass a copy of the layer.

    Attributes:
        forward_vector_count: The number of vectors in the layer's forward passes so far.
    """

    def __init__(self, layer: AnalogLayer, technology: Technology) -> None:
        self.layer = layer
        self.ledger = Ledger(technology)
        self.forward_vector_count = 0
        self.crossbar = layer.get_synced_crossbar()
        self._cell_conductances, devices_per_cell = self._compute_cell_conductances()
        self.crossbar.host_state.mvm_observer = self._run_metered_mvm
        arrays = self.crossbar.plan.algorithm.arrays
        self._pulsed_arrays = [array for array in arrays if isinstance(array, PulsedArray)]
        self._enable_pulse_counters()
        self._count_area(devices_per_cell)

    def _compute_cell_conductances(self) -> tuple[Tensor, int]:
        """Return the total conductance of each cell in µS, and the number of devices in a cell."""
        crossbar = self.crossbar
        array_count = len(crossbar.plan.algorithm.arrays)
        matrix = get_working_matrix(crossbar, self.layer.weight, self.layer.bias).detach()
        if crossbar.rpu_config.noise_model:
            conductances = get_conductances(crossbar, matrix)
            return conductances.sum(0), max(len(conductances), array_count)
        converter = SinglePairConductanceConverter(self.ledger.technology.g_max)
        target = compute_target_weights(crossbar, matrix)
        pair = crossbar.plan.circuit.map_weights(target, converter).targets
        return pair[0] + pair[1], array_count

    def _enable_pulse_counters(self) -> None:
        crossbar = self.crossbar
        plan = crossbar.plan
        for array in self._pulsed_arrays:
            array.device.count_pulses = True
            for name in PULSE_COUNTERS:
                counts = make_state_tensor(Granularity.CELL, plan.tiling, 0)
                crossbar.add_buffers({array.prefix + name: counts})
        # The devices belong to the plan's config. Their change must not count as a config edit.
        crossbar.rpu_config = copy.deepcopy(plan.config)

    def _count_area(self, devices_per_cell: int) -> None:
        plan = self.crossbar.plan
        io = plan.forward.io
        if io.is_exact:
            return
        adc_set_count = len(plan.forward.prefixes)
        for row_count, column_count in plan.tiling.sizes:
            device_count = devices_per_cell * row_count * column_count
            self.ledger.add_tile_area(io, device_count, row_count, adc_set_count)

    def _run_metered_mvm(
        self,
        crossbar: Crossbar,
        mvm: AnalogMVM,
        x: Vectors,
        y: Vectors,
        operands: Operands,
        training: bool,
    ) -> None:
        """Call `launch_mvm`, and count the product unless only the simulator needs it."""
        is_recomputation = not mvm.transposed and is_inside_backward()
        if is_recomputation or not x.vector_count or self._is_gain_search(mvm, operands):
            launch_mvm(crossbar, mvm, x, y, operands, training)
            return
        # For each tile and vector: the final gain, and the number of repeats by bound management.
        gains = x.data.new_zeros(2, *mvm.tiling.grid, x.vector_count)
        launch_mvm(crossbar, mvm, x, y, operands.extend(MeteredGains(gains)), training)
        if not mvm.transposed:
            self.forward_vector_count += x.vector_count
        if mvm.io.is_exact:
            latency = max(
                self.ledger.add_digital_operations(2 * x.vector_count * row_count * column_count)
                for row_count, column_count in mvm.tiling.sizes
            )
        else:
            latency = self._count_reads(mvm, attempt_counts=gains[1].flatten(0, 1) + 1)
            self._count_array_energy(mvm, x, operands, gains)
        self.ledger.cost.latency["backward" if mvm.transposed else "forward"] += latency

    def _is_gain_search(self, mvm: AnalogMVM, operands: Operands) -> bool:
        """Return whether this product only finds the gains for input-dependent read noise."""
        has_input_dependent_noise = getattr(mvm.io, "apply_xdep_pcm_read_noise", False)
        return (
            "gains" in operands
            and has_input_dependent_noise
            and not self.layer.training
            and "stepped_gain_0" not in operands
        )

    def _count_reads(self, mvm: AnalogMVM, attempt_counts: Tensor) -> float:
        """Count each tile's reads, and return their latency in ns.

        The tiles work in parallel, and each vector waits for the slowest one.

        Args:
            attempt_counts: The number of reads for each tile and vector.
        """
        slicing = self.crossbar.plan.config.slicing
        read_counts = attempt_counts.long().sum(1).tolist()
        read_times = []
        for (row_count, column_count), read_count in zip(
            mvm.tiling.sizes, read_counts, strict=True
        ):
            read_time = self.ledger.add_reads(
                mvm.io,
                read_count,
                input_count=row_count if mvm.transposed else column_count,
                output_count=column_count if mvm.transposed else row_count,
                slice_count=slicing.slices,
                adc_set_count=len(slicing.slice_significances),
            )
            read_times.append(read_time)
        self.ledger.cost.events["repeats"] += sum(read_counts) - attempt_counts.numel()
        latencies = attempt_counts.cpu().double() * torch.tensor(read_times, device="cpu")[:, None]
        return float(latencies.amax(0).sum())

    def _count_array_energy(
        self, mvm: AnalogMVM, x: Vectors, call_operands: Operands, gains: Tensor
    ) -> None:
        """Count the energy that the devices dissipate in all attempts of one product."""
        tiling = mvm.tiling
        if mvm.transposed:
            line_conductances = tiling.columns.sum(self._cell_conductances, 1).T
        else:
            line_conductances = tiling.rows.sum(self._cell_conductances, 0)
        operands = self.crossbar.get_operands().extend_buffers(call_operands)
        operands = operands.extend(MeteredGains(gains), RandomKey(0, operands.get("rng_key")))
        line_loads = line_conductances.to(x.data).contiguous()
        backend = get_backend(x.data)
        spec = _build_load_spec(mvm)
        for attempt in range(int(gains[1].max()) + 1):
            attempt_operands = operands.extend(_AttemptLoads(line_loads, attempt))
            loads = backend.compute_abs_max(spec, tiling, x, attempt_operands)
            energy = self.ledger.technology.array_energy(float(cast_to_float64(loads).sum()))
            self.ledger.cost.energy["array"] += energy

    def finalize_cost(self) -> LayerCost:
        """Add the cost of the update if the layer has a gradient, and return the layer's total."""
        if self.layer.weight.grad is not None:
            mean_conductance = float(self._cell_conductances.mean())
            plan = self.crossbar.plan
            count_update(self.ledger, plan, self.forward_vector_count, mean_conductance)
            pulse_count = sum(
                int(self.crossbar.get_buffer(array.prefix + name).sum())
                for array in self._pulsed_arrays
                for name in PULSE_COUNTERS
            )
            self.ledger.add_pulses(pulse_count)
        return self.ledger.cost


@functools.lru_cache(maxsize=2)
def _build_load_spec(mvm: AnalogMVM) -> AbsMaxSpec:
    """Return the kernel that sums `(voltage / max voltage)**2 * line conductance` for one attempt.

    The sum runs over all lines and input passes. Each attempt has half the gain of the next one.
    """
    io = mvm.io

    def compute_load(ctx: ElementContext, value: Quantity) -> Quantity:
        final_gain = ctx.load("metered_gains", 0, *ctx.tile, ctx.step)
        final_attempt = ctx.load("metered_gains", 1, *ctx.tile, ctx.step)
        remaining_attempts = to_int(final_attempt) - ctx.load("attempt")
        scaled_input = mvm.apply_input_scales(ctx, value)
        gain = final_gain / to_float(1 << maximum(remaining_attempts, 0))
        codes = compute_dac_codes(io, divide_by_gain(scaled_input, gain), ctx.get_input_stream(0))
        passes = io.get_input_passes()
        square_sum: Quantity = 0.0
        for pass_index, (_, max_pass_code) in enumerate(passes):
            max_code = max_pass_code if len(passes) > 1 else get_dac(io).max_level
            voltage = extract_pass_codes(io, codes, pass_index) * (1 / max_code)
            square_sum = square_sum + voltage**2
        was_attempted = remaining_attempts >= 0
        line_conductance = ctx.load("line_loads", ctx.output_tile, ctx.input)
        return where(was_attempted, square_sum * line_conductance, 0.0)

    return AbsMaxSpec(compute_load, mvm.transposed, is_sum=True)
