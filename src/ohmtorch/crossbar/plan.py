"""A validated config, and the kernel specs that it defines for one matrix."""

import copy
import dataclasses
import enum
import functools
import hashlib

import torch
from torch import Tensor

from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT, StateTensor, make_state_tensor
from ohmtorch.config.base import Settings
from ohmtorch.config.dependencies import check_dependencies
from ohmtorch.config.serialization import Storable
from ohmtorch.crossbar.circuit import Circuit
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.mvm import AnalogMVM
from ohmtorch.crossbar.scale_kernels import ScaleKernels
from ohmtorch.crossbar.straight_through import StraightThroughGradient
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.crossbar.weight_transform import WeightTransform
from ohmtorch.errors import ArgumentError, ConfigError, ShapeError
from ohmtorch.hwa.modifier import Modifier
from ohmtorch.layout.tiling import Axis, Granularity, Tiling
from ohmtorch.layout.vectors import MAX_COUNT
from ohmtorch.readout.parameters import IOParameters, NoiseManagementType
from ohmtorch.readout.periphery import draw_periphery, get_variation_granularity
from ohmtorch.readout.product import UNSLICED, WeightSlices
from ohmtorch.tracing.random import SeededStream

#: The limit of the weight slices times the input phases of one forward product.
_MAX_PASS_COUNT = 64


class Plan:
    """Everything that follows from a config and a matrix shape. It contains no crossbar state.

    Attributes:
        config: A private copy of the config.
        weight_layout: The shape of the matrix.
        bias_column: Whether the matrix has an analog bias as its last column.
        tiling: The division of the matrix into tiles.
        algorithm: The update algorithm, with its device arrays.
        uses_layer_weight: Whether the crossbar has no copy of the layer's weight, so that the
            optimizer updates it directly, as in hardware-aware training.
        has_weight_dependent_state: Whether mapping scales or clip bounds depend on the weight.
        constrains_weights: Whether a clip or a remap follows each step.
        straight_through: The derivatives of the forward product.
        circuit: The bit slicing, the faults and the wires.
        forward: The forward product.
        backward: The transposed product.
        scale_kernels: The kernels that find weight magnitudes and mapping scales.
        weight_transforms: The transforms of evaluation and training mode, indexed by `training`.

    Raises:
        ArgumentError: If `config` is not an `RPUConfig`.
        ConfigError: If `config` is invalid, or does not apply to this matrix.
        ShapeError: If the matrix is empty.
    """

    def __init__(self, config: RPUConfig, weight_layout: WeightLayout) -> None:
        if not isinstance(config, RPUConfig):
            raise ArgumentError(
                f"rpu_config should be one such as SingleRPUConfig(), not {config!r}"
            )
        config = copy.deepcopy(config)
        config.check_all()
        check_dependencies(config)
        self.config = config
        self.weight_layout = weight_layout
        self.has_bias_column = weight_layout.has_bias and not config.mapping.digital_bias
        self.tiling = self._compute_tiling()
        self.algorithm = config.build_algorithm(self.tiling, self.has_bias_column)
        self.uses_layer_weight = config.hardware_aware and not self.algorithm.is_pulsed
        config.require(
            self.uses_layer_weight or not config.clip.is_learned,
            "clip.type LEARNABLE_PER_CHANNEL needs an inference config with ideal devices",
        )
        self.has_weight_dependent_state = (
            config.mapping.weight_scaling_omega > 0 or config.clip.is_learned
        )
        self.constrains_weights = config.constrains_weights
        self.straight_through = StraightThroughGradient(
            config.forward, self.tiling, is_hardware_aware=self.uses_layer_weight
        )
        self.circuit = Circuit(config, self.tiling)
        self.forward = self._make_forward_mvm()
        self.backward = AnalogMVM(
            config.backward, self.tiling, self.straight_through, transposed=True
        )
        self.scale_kernels = ScaleKernels(self.tiling)
        self.weight_transforms = [
            WeightTransform(Modifier(config.modifier, training), self.tiling, self.scale_kernels)
            for training in (False, True)
        ]
        self._tile_plans: dict[WeightLayout, Plan] = {}
        self._edges_by_device: dict[torch.device, dict[str, Tensor]] = {}

    def _compute_tiling(self) -> Tiling:
        layout = self.weight_layout
        mapping = self.config.mapping
        if min(layout.rows, layout.columns) < 1:
            raise ShapeError(
                f"a crossbar needs at least one cell, got shape {(layout.rows, layout.columns)}"
            )
        # A limit of 0 means no limit.
        max_row_count = mapping.max_output_size if layout.is_splittable else 0
        max_column_count = mapping.max_input_size if layout.is_splittable else 0
        if 0 < max_column_count < layout.column_alignment:
            raise ConfigError(
                f"max_input_size is {mapping.max_input_size}, "
                f"but one channel's kernel has {layout.column_alignment} elements"
            )
        rows = Axis.split_by_limit(layout.rows // layout.groups, max_row_count, 1, layout.groups)
        columns = Axis.split_by_limit(layout.columns, max_column_count, layout.column_alignment)
        if rows.max_tile_size * columns.max_tile_size > MAX_COUNT:
            raise ConfigError(f"a tile may have at most {MAX_COUNT} cells; set max_input_size")
        if layout.has_external_bias and not mapping.digital_bias:
            raise ConfigError("digital_bias=False does not apply to a transposed convolution")
        if self.has_bias_column:
            tile_count = rows.tile_count * columns.tile_count
            if tile_count > 1:
                raise ConfigError(
                    "digital_bias=False needs a layer that fits one tile, "
                    f"but this one takes {tile_count}"
                )
            if self.config.pre_post.input_range.enable:
                raise ConfigError("digital_bias=False cannot be combined with an input_range")
            columns = Axis((0, layout.columns + 1))
        return Tiling(rows, columns, layout.groups)

    def _make_forward_mvm(self) -> AnalogMVM:
        slicing = self.config.slicing
        slices = UNSLICED
        if slicing.bits:
            slices = WeightSlices(slicing.slice_significances, slicing.largest_digit)
        mvm = AnalogMVM(
            self.config.forward, self.tiling, self.straight_through, transposed=False, slices=slices
        )
        pass_count = len(mvm.prefixes) * mvm.io.phase_count
        self.config.require(
            pass_count <= _MAX_PASS_COUNT,
            f"slicing and inp_slice_bits make {pass_count} passes; the limit is {_MAX_PASS_COUNT}",
        )
        return mvm

    @functools.cached_property
    def exact_forward(self) -> AnalogMVM:
        """An exact forward product, for calibration."""
        io = IOParameters(is_perfect=True, out_scale=self.config.forward.out_scale)
        return AnalogMVM(io, self.tiling, self.straight_through, transposed=False)

    @functools.cached_property
    def programmed_transform(self) -> WeightTransform:
        """The training transform of programmed weights. It omits rounding that preceded that."""
        settings = self.config.modifier
        if settings.get_rounding_name(training=settings.enable_during_test):
            settings = copy.copy(settings)
            vars(settings)["res"] = 0.0  # Bypasses validation, and does not count as an edit.
        return WeightTransform(Modifier(settings, training=True), self.tiling, self.scale_kernels)

    def draw_cells(self, seed: int) -> dict[str, StateTensor]:
        """Return the initial state of the devices and of the algorithm, by buffer name."""
        if not self.uses_layer_weight:
            return dict(self.algorithm.draw_state(seed))
        if not self.algorithm.arrays[0].drift_settings.nu:
            return {}
        state = self.algorithm.draw_state(seed)
        return {name: tensor for name, tensor in state.items() if name != EFFECTIVE_WEIGHT}

    def get_edges(self, device: torch.device) -> dict[str, Tensor]:
        """Return the operands with the tile boundaries on `device`."""
        if device not in self._edges_by_device:
            self._edges_by_device[device] = self.tiling.get_edges(device)
        return self._edges_by_device[device]

    def get_tile_plan(self, row_tile: int, column_tile: int) -> "Plan":
        """Return the plan of a crossbar that consists of only this tile, without a bias."""
        row_count = self.tiling.rows.sizes[row_tile]
        column_count = self.tiling.columns.sizes[column_tile]
        layout = WeightLayout(row_count, column_count, has_bias=False)
        if layout not in self._tile_plans:
            self._tile_plans[layout] = Plan(self.config, layout)
        return self._tile_plans[layout]

    def draw_readouts(self, seed: int) -> dict[str, StateTensor]:
        """Return the initial state of the readouts of both directions, by buffer name."""
        state: dict[str, StateTensor] = {}
        for mvm in self.forward, self.backward:
            for prefix in mvm.prefixes:
                state |= self._draw_slice_readout(mvm, prefix, seed)
        return state

    def _draw_slice_readout(self, mvm: AnalogMVM, prefix: str, seed: int) -> dict[str, StateTensor]:
        def make_stream(key: str, shape: tuple[int, ...]) -> SeededStream:
            return SeededStream(seed, prefix + key, shape)

        values = draw_periphery(mvm.io, self.tiling, mvm.transposed, make_stream)
        has_average = mvm.io.noise_management is NoiseManagementType.AVERAGE_ABS_MAX
        if has_average and prefix == mvm.prefix:  # All slices share one running average.
            values["average_peak"] = make_state_tensor(Granularity.TILE, self.tiling).value
        return {
            prefix + key: StateTensor(get_variation_granularity(key, mvm.transposed), value)
            for key, value in values.items()
        }

    @functools.cached_property
    def device_digest(self) -> int:
        """A digest that is equal for crossbars with interchangeable device and algorithm state."""
        return compute_digest(
            self.config.device,
            self.tiling.rows.edges,
            self.tiling.columns.edges,
            self.algorithm.is_pulsed,
            self.uses_layer_weight,
        )

    @functools.cached_property
    def scaling_digest(self) -> int:
        """A digest that is equal for crossbars that choose the same mapping scales."""
        mapping = self.config.mapping
        return compute_digest(mapping.weight_scaling_omega, mapping.weight_scaling_columnwise)

    @functools.cached_property
    def readout_digests(self) -> tuple[int, int]:
        """The digests of the forward and the backward readout."""
        config = self.config
        if config.slicing.bits:
            forward_digest = compute_digest(config.forward, config.slicing)
        else:
            forward_digest = compute_digest(config.forward)
        return forward_digest, compute_digest(config.backward)

    @functools.cached_property
    def circuit_digest(self) -> int:
        """A digest that is equal for crossbars with interchangeable programmed state."""
        return compute_digest(self.config.slicing, self.config.faults, self.config.wires)


def compute_digest(*values: object) -> int:
    """Return a 56-bit hash of settings and plain values.

    Checkpoints store these hashes, so the result for a value must never change. Fields that equal
    their declared defaults are omitted, so that a later release can add fields.
    """
    text = repr(_canonicalize_value(list(values)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def _canonicalize_value(value: object) -> object:
    """Return a form of `value` whose `repr` is the same in all processes and releases."""
    if isinstance(value, list):
        return [_canonicalize_value(item) for item in value]
    if not isinstance(value, Storable):
        return value.value if isinstance(value, enum.Enum) else value
    value_class: type = type(value)
    class_name, defaults = _get_name_and_defaults(value_class)
    if not isinstance(value, Settings):
        return class_name
    changed_fields = []
    for name, default in defaults:
        field_value = getattr(value, name, None)
        if field_value != default:
            changed_fields.append((name, _canonicalize_value(field_value)))
    return class_name, changed_fields


@functools.cache
def _get_name_and_defaults(value_class: type) -> tuple[str, list[tuple[str, object]]]:
    """Return the name and the sorted defaults of a class, or for a preset those of its base."""
    classes = [
        cls for cls in value_class.__mro__ if not cls.__module__.startswith("ohmtorch.presets")
    ]
    defaults: dict[str, object] = {}
    # Base classes come last, so a field's default is that of its first declaration.
    for cls in filter(dataclasses.is_dataclass, classes):
        defaults |= {field.name: field.default for field in dataclasses.fields(cls)}
    defaults.pop("construction_seed", None)
    return classes[0].__name__, sorted(defaults.items())
