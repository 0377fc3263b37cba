"""Cells in which all devices receive gradients, together or in turn."""

import enum
from typing import Annotated, NamedTuple

from annotated_types import Ge
from torch import Tensor

from ohmtorch.algorithms.arrays import StateTensor, make_state_tensor
from ohmtorch.algorithms.base import CellwiseKernel
from ohmtorch.algorithms.compound import UnitCell
from ohmtorch.algorithms.gradient_writer import GradientWriter
from ohmtorch.algorithms.multi_array import MultiArrayAlgorithm
from ohmtorch.algorithms.operands import SampleCount
from ohmtorch.algorithms.samples import Samples
from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.config.dependencies import Dependency, declare_dependencies
from ohmtorch.devices.pulsed import PulsedDevice
from ohmtorch.layout.tiling import Granularity, Tiling
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.operands import Operands, operand_group
from ohmtorch.tracing.ops import Quantity, minimum, to_float, to_int
from ohmtorch.tracing.random import RandomStream
from ohmtorch.tracing.specs import CellwiseSpec

#: The distance between the RNG offsets of consecutive devices' passes over one batch.
_PASS_RNG_STRIDE = 2**26


class VectorUnitCellUpdatePolicy(enum.Enum):
    """Selects the devices of a `VectorUnitCell` that receive a sample's pulses.

    Attributes:
        ALL: Every device.
        SINGLE_FIXED: The device at the tile's hidden update index.
        SINGLE_SEQUENTIAL: The same, but the index advances cyclically before each sample.
        SINGLE_RANDOM: One device, drawn for each sample and tile.

    Example:
        >>> ohmtorch.VectorUnitCell(update_policy="SingleRandom").update_policy
        <VectorUnitCellUpdatePolicy.SINGLE_RANDOM: 'SingleRandom'>
    """

    ALL = "All"
    SINGLE_FIXED = "SingleFixed"
    SINGLE_SEQUENTIAL = "SingleSequential"
    SINGLE_RANDOM = "SingleRandom"


_Policy = VectorUnitCellUpdatePolicy


class VectorUnitCell(UnitCell):
    """A cell whose weight W is a weighted sum of its devices' weights Wₖ.

        W = Σ γₖ·Wₖ

    Pulses do not compensate for the factors γₖ. If only device k receives pulses, the effective
    learning rate is therefore γₖ times the optimizer's.

    Attributes:
        update_policy: Which devices receive a sample's pulses. Unit: none.
            Default: VectorUnitCellUpdatePolicy.ALL.
        first_update_idx: The initial hidden update index. Unit: none. Default: 0.
        gamma_vec: The factors γₖ; if empty, each of n devices has 1/n. Unit: none. Default: [].

    Example:
        >>> cell = ohmtorch.VectorUnitCell(unit_cell_devices=[ohmtorch.SoftBoundsDevice()] * 2)
        >>> config = ohmtorch.RPUConfig(cell)
        >>> cell.get_gammas()
        [0.5, 0.5]
    """

    update_policy: VectorUnitCellUpdatePolicy = _Policy.ALL
    first_update_idx: Annotated[int, Ge(0)] = 0
    gamma_vec: list[float] = []

    field_dependencies = declare_dependencies(
        Dependency(
            "first_update_idx",
            "update_policy",
            lambda cell: cell.update_policy is _Policy.SINGLE_SEQUENTIAL or cell.sets_one_device(),
            "choose update_policy SINGLE_FIXED or SINGLE_SEQUENTIAL",
        ),
    )

    def sets_one_device(self) -> bool:
        """Return whether `set_weights` writes only the device at the hidden update index."""
        return self.update_policy is _Policy.SINGLE_FIXED or abs(sum(self.get_gammas())) <= 1e-9

    def get_devices(self) -> list[PulsedDevice]:
        """Return the settings of each device in the cell."""
        return self.unit_cell_devices

    def get_gammas(self) -> list[float]:
        """Return each device's factor in the weight."""
        device_count = len(self.get_devices())
        return self.gamma_vec or [1 / device_count] * device_count

    def compute_device_weight(
        self, weight: Quantity, gamma: float, other_contributions: Quantity
    ) -> Quantity:
        """Compute what `set_weights` writes, if it writes a single device.

        Args:
            weight: The value that was passed to `set_weights`.
            gamma: The factor of the device.
            other_contributions: The weighted sum of the cell's other devices.

        Returns:
            The new weight of the device.
        """
        return (weight - other_contributions) / gamma if gamma else weight

    def build(self, update: UpdateParameters, tiling: Tiling, has_bias_column: bool) -> "VectorSGD":
        self._require_pulses(update)
        return VectorSGD(self, update, tiling, has_bias_column)

    def check(self) -> None:
        super().check()
        count = len(self.get_devices())
        gammas = self.get_gammas()
        self.require(
            len(gammas) == count, f"gamma_vec should have {count} entries, not {len(gammas)}"
        )
        self.require(self.first_update_idx < count, f"first_update_idx should be below {count}")
        self.require(any(gammas), "gamma_vec should not be all 0")


class ReferenceUnitCell(VectorUnitCell):
    """A trained device, minus a reference device that is programmed once.

    `set_weights` writes its values unchanged to the device at the hidden update index. To program
    the reference, select index 1, set the weights, and select index 0 again. If
    `unit_cell_devices` has a single entry, both devices use it.

    Attributes:
        update_policy: Which devices receive a sample's pulses. Unit: none.
            Default: VectorUnitCellUpdatePolicy.SINGLE_FIXED.
        gamma_vec: The factors of the two devices in the weight. Unit: none. Default: [1.0, -1.0].

    Example:
        >>> cell = ohmtorch.ReferenceUnitCell(unit_cell_devices=[ohmtorch.SoftBoundsDevice()])
        >>> len(cell.get_devices())
        2
    """

    update_policy: VectorUnitCellUpdatePolicy = _Policy.SINGLE_FIXED
    gamma_vec: list[float] = [1.0, -1.0]

    def check(self) -> None:
        count = len(self.unit_cell_devices)
        self.require(count <= 2, f"unit_cell_devices should have one or two devices, not {count}")
        super().check()

    def get_devices(self) -> list[PulsedDevice]:
        devices = self.unit_cell_devices
        return devices * 2 if len(devices) == 1 else devices[:2]

    def compute_device_weight(
        self, weight: Quantity, gamma: float, other_contributions: Quantity
    ) -> Quantity:
        return weight


@operand_group
class _DevicePass(NamedTuple):
    #: The index of the device that this pass over the samples pulses.
    pass_index: int | None = None


class VectorSGD(MultiArrayAlgorithm):
    """Pulsed SGD on a `VectorUnitCell`.

    Under the single-device policies each device has its own pass over the samples, in which the
    samples of the other devices are masked out.
    """

    def __init__(
        self,
        settings: VectorUnitCell,
        update: UpdateParameters,
        tiling: Tiling,
        has_bias_column: bool,
    ) -> None:
        super().__init__(settings.get_devices(), settings.get_gammas(), tiling, has_bias_column)
        self.settings = settings
        self.policy = settings.update_policy
        if self.policy is _Policy.ALL:
            writer = GradientWriter(
                name="all",
                tiling=tiling,
                update=update,
                apply_pulse=self.apply_pulse,
                propagate_nan=self.propagate_nan,
                load_granularity=self.load_granularity,
            )
            self.writers = [writer]
        else:
            self.writers = [
                GradientWriter(
                    name="one",
                    tiling=tiling,
                    update=update,
                    apply_pulse=array.apply_pulse,
                    propagate_nan=self.propagate_nan,
                    load_granularity=self.load_granularity,
                    load_row_sign=self._compute_pass_mask,
                )
                for array in self.arrays
            ]
        index_spec = CellwiseSpec(self._advance_update_index)
        self._index_kernel = CellwiseKernel("index", tiling.per_tile, index_spec)

    def draw_state(self, seed: int) -> dict[str, StateTensor]:
        index = make_state_tensor(Granularity.TILE, self.tiling, self.settings.first_update_idx)
        return super().draw_state(seed) | {"update_index": index}

    def update(self, operands: Operands, samples: Samples, batch_size: int) -> None:
        for pass_index, writer in enumerate(self.writers):
            writer.write_samples(_get_pass_operands(operands, pass_index), samples)
        self.finish_pulses(operands, samples.x.vector_count, batch_size)

    def write_step(self, operands: Operands, change: Tensor, sample_count: int) -> None:
        """For the update policy, a digital step counts as one sample."""
        for pass_index, writer in enumerate(self.writers):
            writer.write_step(_get_pass_operands(operands, pass_index), change, sample_count)
        self.finish_pulses(operands, sample_count=1, batch_size=1)

    def finish_pulses(self, operands: Operands, sample_count: int, batch_size: int) -> None:
        if self.policy is _Policy.SINGLE_SEQUENTIAL:
            self._index_kernel(operands.extend(SampleCount(sample_count)))

    # Kernel functions

    def select_device(self, ctx: ElementContext) -> Quantity:
        device_count = len(self.arrays)
        update_index = ctx.load("update_index", *ctx.tile)
        if self.policy is _Policy.SINGLE_RANDOM:
            # All passes have to draw the same device, so this cancels the pass's RNG offset.
            pass_offset = ctx.load("pass_index") * _PASS_RNG_STRIDE if ctx.has("pass_index") else 0
            draw = ctx.get_stream(*ctx.tile, ctx.step, 0, -pass_offset)
            return minimum(to_int(draw.uniform() * float(device_count)), device_count - 1)
        if self.policy is _Policy.SINGLE_SEQUENTIAL:
            return (update_index + ctx.step + 1) % device_count
        return update_index

    def apply_pulse(
        self, ctx: ElementContext, draw: RandomStream, up: Quantity, device_index: Quantity = None
    ) -> None:
        for array_index, array in enumerate(self.arrays):
            with ctx.only_if(self.policy is _Policy.ALL or device_index == array_index):
                array.apply_pulse(ctx, draw, up)

    def program_cell(self, ctx: ElementContext, weight: Quantity) -> None:
        draw = ctx.get_element_stream()
        if self.settings.sets_one_device():
            self._program_selected_device(ctx, weight, draw)
        else:
            for array in self.arrays:
                array.program_weight(ctx, weight / sum(self.gammas), draw)
        self.sum_contributions(ctx)

    def _program_selected_device(
        self, ctx: ElementContext, weight: Quantity, draw: RandomStream
    ) -> None:
        cells = [ctx.get_cell(array.fields) for array in self.arrays]
        update_index = ctx.load("update_index", *ctx.tile)
        for array, cell in zip(self.arrays, cells, strict=True):
            is_uninitialized = (cell.state == 0.0) & (cell.apparent == 0.0)
            with ctx.only_if(is_uninitialized):
                array.program_weight(ctx, 0.0, draw)
        terms = [
            gamma * array.load_persistent_weight(cell)
            for gamma, array, cell in zip(self.gammas, self.arrays, cells, strict=True)
        ]
        for index, (array, gamma) in enumerate(zip(self.arrays, self.gammas, strict=True)):
            other_contributions = sum(terms[:index] + terms[index + 1 :], 0.0)
            device_weight = self.settings.compute_device_weight(weight, gamma, other_contributions)
            with ctx.only_if(update_index == index):
                array.program_weight(ctx, device_weight, draw)

    def _compute_pass_mask(self, ctx: ElementContext) -> Quantity:
        """Return 1 if sample `ctx.step` belongs to the device of this pass, and 0 otherwise."""
        return to_float(self.select_device(ctx) == ctx.load("pass_index"))

    def _advance_update_index(self, ctx: ElementContext) -> None:
        tile = ctx.get_cell({"update_index": ("update_index", None)})
        tile.update_index = (tile.update_index + ctx.load("sample_count")) % len(self.arrays)


def _get_pass_operands(operands: Operands, pass_index: int) -> Operands:
    return operands.extend(_DevicePass(pass_index)).advance_rng(pass_index * _PASS_RNG_STRIDE)
