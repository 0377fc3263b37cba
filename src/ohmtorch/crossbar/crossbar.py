"""One layer's crossbar: its tensors, their version, and the launch lists that use them.

The operations on a crossbar are functions in the other modules of this package. Its `Plan` holds
the parts that they are composed of: the algorithm, the two analog products, and the circuit.
"""

import copy
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ohmtorch._torch_private import is_any_autocast_enabled
from ohmtorch.algorithms.arrays import StateTensor, make_state_tensor
from ohmtorch.algorithms.operands import MappingScales
from ohmtorch.backends import get_backend
from ohmtorch.config.base import Settings
from ohmtorch.crossbar.circuit import PROGRAMMED_WEIGHT
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.host_state import HostState
from ohmtorch.crossbar.ownership import (
    INITIAL_CLIP_BOUNDS,
    LEARNED_PARAMETERS,
    MEASURED_FAULTS,
    PROGRAMMED_CIRCUIT,
    READOUT_NAME,
    Owner,
    select_owned,
)
from ohmtorch.crossbar.plan import Plan, compute_digest
from ohmtorch.crossbar.scaling import WeightScaling, pick_inference_scaling
from ohmtorch.hwa.clipping import WeightRemapType
from ohmtorch.launch.builder import thread_state
from ohmtorch.launch.launch_list import LaunchCache, LaunchList, get_signature
from ohmtorch.layout.tiling import Granularity
from ohmtorch.readout.periphery import get_nominal_value, get_variation_granularity
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.random import is_capturing

#: What a replayed CUDA graph adds to the write key; far from any count of eager writes.
_REPLAY_STRIDE = 0x9E3779B97F4A7
#: Stands in a state dict for `Plan.scaling_digest` if conversion picked the scaling.
AUTOMATIC_SCALING_DIGEST = compute_digest("automatic")

_state_versions = itertools.count()


class Crossbar(nn.Module):
    """The whole matrix of one layer. Physical tiles are index ranges inside its kernels.

    Buffers are contiguous, and float32 or int64 whatever the layer's dtype.

    Attributes:
        plan: The kernel specs of the config that is in effect.
        rpu_config: The config that users edit. `sync_from_parameters` makes a new plan from it.
        granularities: For each tensor that is split among tiles, what it has one value for.
        is_scaled: Whether any mapping scale may differ from 1.
        automatic_scaling: The scaling that conversion picked, under which the mapping scales
            follow every step.
        state_version: Changes whenever the plan or any buffer is replaced, added or removed, and
            not when values are written in place. No two crossbars share a version.
        launch_cache: The launch lists of this version.
        lock: Threads take turns, because even a forward pass may have to apply a write or an edit.
    """

    rpu_config: RPUConfig
    analog_weight: Tensor
    mapping_scales: Tensor
    write_key: Tensor
    construction_key: Tensor
    input_range_update_idx: Tensor
    out_scaling_alpha: nn.Parameter | None
    input_range: nn.Parameter | None
    clip_bounds: nn.Parameter | None
    automatic_scaling: WeightScaling | None = None
    state_version: int
    launch_cache: LaunchCache
    _buffers: dict[str, Tensor]  # type: ignore[assignment]

    def __init__(self, plan: Plan, layer_index: int = 0) -> None:
        super().__init__()
        config = plan.config
        self.plan = plan
        self.weight_layout = plan.weight_layout
        self.layer_index = layer_index
        self.rpu_config = copy.deepcopy(config)
        self._checked_edit_count = Settings.edits[0]
        self._checked_config = self.rpu_config
        self.granularities: dict[str, Granularity] = {}
        self.host_state = HostState()
        self.lock = threading.RLock()
        self.is_scaled = config.remap.type is not WeightRemapType.NONE
        self._create_buffers()
        self._create_parameters()

    def _create_buffers(self) -> None:
        plan = self.plan
        write_key, construction_key = torch.randint(2**61, (2, 1), device="cpu")
        self.register_buffer("write_key", write_key.clone())
        self.register_buffer("construction_key", construction_key.clone())
        self.register_buffer("modifier_key", construction_key.clone())
        if plan.uses_layer_weight:
            self.register_buffer("checksum", torch.zeros_like(write_key))
        seed = self.get_construction_seed(plan)
        self.add_buffers({"mapping_scales": make_state_tensor(Granularity.ROW, plan.tiling, 1.0)})
        self.add_buffers(plan.draw_cells(seed) | plan.draw_readouts(seed))

    def _create_parameters(self) -> None:
        config = self.plan.config
        tiling = self.plan.tiling
        for name in LEARNED_PARAMETERS:
            self.register_parameter(name, None)
        if config.mapping.learn_out_scaling:
            is_per_row = config.mapping.out_scaling_columnwise
            granularity = Granularity.ROW if is_per_row else Granularity.ALL_ROWS
            self.out_scaling_alpha = nn.Parameter(make_state_tensor(granularity, tiling, 1.0).value)
            self.granularities["out_scaling_alpha"] = granularity
        if config.clip.is_learned:
            bounds = make_state_tensor(Granularity.ROW, tiling, 1.0)
            self.clip_bounds = nn.Parameter(bounds.value.clone())
            self.granularities["clip_bounds"] = Granularity.ROW
            self.add_buffers({INITIAL_CLIP_BOUNDS: bounds})
            self._non_persistent_buffers_set.add(INITIAL_CLIP_BOUNDS)
        if config.pre_post.input_range.enable:
            self.add_input_range(self.plan)

    def add_input_range(self, plan: Plan) -> None:
        settings = plan.config.pre_post.input_range
        ranges = make_state_tensor(Granularity.TILE, plan.tiling, settings.init_value).value
        self.input_range = nn.Parameter(
            ranges.to(self.write_key.device), settings.learn_input_range
        )
        self.granularities["input_range"] = Granularity.TILE
        batch_counts = make_state_tensor(Granularity.TILE, plan.tiling, 0)
        self.add_buffers({"input_range_update_idx": batch_counts})

    def get_construction_seed(self, plan: Plan) -> int:
        """Return the seed of the per-cell and per-line variations under `plan`."""
        device = plan.config.device
        inner_device = getattr(device, "device", None)
        seed = getattr(device, "construction_seed", 0) or getattr(
            inner_device, "construction_seed", 0
        )
        return seed + (self.layer_index << 64) if seed else int(self.construction_key)

    # Learned parameters

    def get_learned_parameters(self) -> tuple[Any, Any, Any]:
        """Return the output scales, the input ranges and the clip bounds; each may be None."""
        parameters = self._parameters
        return parameters["out_scaling_alpha"], parameters["input_range"], parameters["clip_bounds"]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Return the output scales and the input ranges to their initial values.

        The clip bounds restart from the weights at the next weight write.
        """
        if self.out_scaling_alpha is not None:
            self.out_scaling_alpha.fill_(1)
        if self.input_range is not None:
            self.input_range.fill_(self.plan.config.pre_post.input_range.init_value)
            self.input_range_update_idx.zero_()
            self.host_state.range_batch_count = 0
        self.reset_clip_bounds()

    def reset_clip_bounds(self) -> None:
        """Mark all clip bounds as untrained, and force the next call to load the weights."""
        if self.clip_bounds is not None:
            self.clip_bounds.data.fill_(1)
            self._buffers[INITIAL_CLIP_BOUNDS].fill_(1)
            self._buffers["checksum"].zero_()

    # Buffers and the state version

    def mark_state_changed(self) -> None:
        """Start a new state version, which discards launch lists and CUDA graphs."""
        vars(self).update(state_version=next(_state_versions), launch_cache=LaunchCache())

    def add_buffers(self, tensors: Mapping[str, StateTensor]) -> None:
        """Register these buffers, or replace those of the same names."""
        for name, (granularity, value) in tensors.items():
            with torch.inference_mode(False):  # state outlives the mode
                value = value.clone() if value.is_inference() else value
                self.register_buffer(name, value.to(self.write_key.device).contiguous())
            self.granularities[name] = granularity
            self.mark_state_changed()

    def remove_buffers(self, names: Iterable[str]) -> None:
        for name in names:
            if self._buffers.pop(name, None) is not None:
                self.granularities.pop(name, None)
                self.mark_state_changed()

    def get_numbered_buffers(self, prefix: str) -> list[Tensor]:
        """Return the buffers whose names are `prefix` and an index, in order."""
        count = sum(name.startswith(prefix) for name in self._buffers)
        return [self._buffers[f"{prefix}{index}"] for index in range(count)]

    def get_readout_variation(self, name: str) -> Tensor:
        """Return one fixed variation of a readout. Only one that varies has a buffer."""
        if name in self._buffers:
            return self._buffers[name]
        direction, key = READOUT_NAME.findall(name)[0]
        value = float(get_nominal_value(getattr(self.plan, direction).io, key))
        granularity = get_variation_granularity(key, direction == "backward")
        return make_state_tensor(granularity, self.plan.tiling, value).value

    def is_edited(self) -> bool:
        """Return whether `rpu_config` differs from the config of the plan."""
        edit_count = Settings.edits[0]
        if self._checked_edit_count == edit_count and self._checked_config is self.rpu_config:
            return False
        self.host_state.programming.is_aging_check_due = True
        self.host_state.config_fingerprints = None
        if not self.plan.config.equals_except_aging_models(self.rpu_config):
            return True
        scaling = self.automatic_scaling
        if scaling and scaling != pick_inference_scaling(self.rpu_config):
            return True
        self._checked_edit_count = edit_count
        self._checked_config = self.rpu_config
        return False

    def get_graph_key(self) -> Hashable:
        """Return a value that changes whenever a CUDA graph of this crossbar becomes stale."""
        is_edited = self.is_edited()
        host_state = self.host_state
        if host_state.config_fingerprints is None:
            noise_model, compensation = (
                value if isinstance(value, int) else id(value)
                for value in self.compute_aging_fingerprints()
            )
            host_state.config_fingerprints = noise_model, compensation
        return self.state_version, is_edited, host_state.config_fingerprints

    def watches_weight(self) -> bool:
        """Return whether any state depends on the layer's weight."""
        if not self.plan.uses_layer_weight or self.plan.has_weight_dependent_state:
            return True
        return PROGRAMMED_WEIGHT in self._buffers or self.automatic_scaling is not None

    def has_circuit(self) -> bool:
        """Return whether slices, faults or wires lie between the weights and the product."""
        return self.plan.circuit.is_enabled or MEASURED_FAULTS in self._buffers

    # Launches

    def get_buffers(self) -> Mapping[str, Tensor]:
        """Return the buffers; while a launch list is being planned, their placeholders."""
        builder = thread_state.builder
        return self._buffers if builder is None else builder.buffers

    def get_operands(self) -> Operands:
        """Return the operands that all kernels share: buffers, tile edges and mapping scales."""
        buffers = self.get_buffers()
        edges = self.plan.get_edges(buffers["write_key"].device)
        scales = MappingScales(buffers["mapping_scales"] if self.is_scaled else None)
        return Operands({**buffers, **edges}, scales)

    def next_rng_offset(self) -> int:
        """Count a write. With the write key, the result gives it random numbers of its own."""
        self.host_state.write_count += 1
        write_key = self._buffers["write_key"]
        if write_key.is_cuda and is_capturing(write_key.device):
            write_key.add_(_REPLAY_STRIDE)
        return self.host_state.write_count

    def get_launch_context(self) -> Hashable:
        """Return all that plans depend on beside the state version and their own arguments.

        Returns None while launch lists cannot be used, as during CUDA graph capture.
        """
        buffers = self._buffers
        scales = buffers["mapping_scales"]
        backend_context = get_backend(scales).get_launch_context(scales.device)
        if backend_context is None or self.host_state.mvm_observer is not None:
            return None
        # A tile's copy has another plan, and `materialize_weights` adds a buffer for a while.
        return backend_context, self.plan, len(buffers), self.is_scaled, is_any_autocast_enabled()

    def get_launch_list(
        self, function: Callable[..., Any], constants: Hashable, signature: Hashable
    ) -> LaunchList:
        """Return the list for `function(constants, crossbar, *arguments)` on such arguments."""
        context = self.get_launch_context()
        key = function, constants, signature, context
        launch_list = self.launch_cache.get_entry(key)
        if launch_list is None:
            launch_list = LaunchList(functools.partial(function, constants), context is not None)
            if context is not None:
                self.launch_cache.add_entry(key, launch_list)
        return launch_list

    def launch[C: Hashable, T](
        self, function: Callable[..., T], constants: C, *arguments: Any
    ) -> T:
        """Return `function(constants, self, *arguments)`, through a cached launch list.

        Args:
            function: A planning function. Inside another one, it becomes a part of that plan.
            constants: All else that the plan depends on.
            arguments: Tensors, numbers or None. Their values may differ from call to call.
        """
        if thread_state.builder is not None:
            return function(constants, self, *arguments)
        signature = (*map(get_signature, arguments),)
        return self.get_launch_list(function, constants, signature).run(self, *arguments)

    # Programmed state

    def clear_programmed_state(self) -> None:
        """The weights were written, so programming, drift and compensation no longer apply."""
        if PROGRAMMED_WEIGHT in self._buffers:
            self.remove_buffers(select_owned(self._buffers, Owner.PROGRAMMING))
            self.host_state.programming.buffers = None

    def clear_incompatible_programmed_state(self) -> None:
        """Discard programmed state that was made with other slices, faults or wires."""
        circuit_digest = self._buffers.get(PROGRAMMED_CIRCUIT)
        if circuit_digest is None:
            is_incompatible = self.plan.circuit.is_enabled
        else:
            is_incompatible = bool((circuit_digest != self.plan.circuit_digest).any())
        if is_incompatible:
            self.clear_programmed_state()

    def store_programmed_state(self, tensors: Mapping[str, StateTensor]) -> None:
        """Reuse the memory of the previous state where possible, as a CUDA graph may read it."""
        if tensors.keys() == set(select_owned(self._buffers, Owner.PROGRAMMING)):
            for name, tensor in tensors.items():
                self._buffers[name].copy_(tensor.value)
        else:
            self.clear_programmed_state()
            self.add_buffers(tensors)
        record = self.host_state.programming
        record.write_key = int(self.write_key)
        record.aging_fingerprints = self.compute_aging_fingerprints()
        self.record_programmed_buffers()

    def record_programmed_buffers(self) -> None:
        """Record the crossbar's own buffers, to tell them from those of `functional_call`."""
        programmed = self._buffers.get(PROGRAMMED_WEIGHT)
        pair = None if programmed is None else (programmed, self.get_weight_record())
        self.host_state.programming.buffers = pair

    def get_weight_record(self) -> Tensor:
        """Return the buffer that a weight is compared with, to detect a write."""
        return self._buffers["checksum" if self.plan.uses_layer_weight else "analog_weight"]

    def compute_aging_fingerprints(self) -> tuple[object, object]:
        """Return values that change with the config's noise model and its drift compensation.

        A user's model that is no `Settings` has no known fields, so its identity stands for it.
        """
        noise_model, compensation = (
            compute_digest(model) if isinstance(model, Settings) else model
            for model in (self.rpu_config.noise_model, self.rpu_config.drift_compensation)
        )
        return noise_model, compensation

    # The protocol of `nn.Module`

    def get_hardware_digests(self) -> list[int]:
        """Return the digests of the devices, the two readouts and the scaling."""
        plan = self.plan
        scaling = AUTOMATIC_SCALING_DIGEST if self.automatic_scaling else plan.scaling_digest
        return [plan.device_digest, *plan.readout_digests, scaling]

    def extra_repr(self) -> str:
        tiling = self.plan.tiling
        parts = [
            f"tiles={tiling.rows.tile_count}x{tiling.columns.tile_count}",
            f"tile_shape=({tiling.rows.max_tile_size}, {tiling.columns.max_tile_size})",
        ]
        if PROGRAMMED_WEIGHT in self._buffers:
            parts.append("programmed")
        return ", ".join(parts)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LEARNED_PARAMETERS and hasattr(value, "device_mesh"):
            self.host_state.shards[name] = value
        is_learned = name in LEARNED_PARAMETERS
        adds_or_removes = is_learned and (value is None) != (self._parameters.get(name) is None)
        super().__setattr__(name, value)
        if adds_or_removes or name == "plan" or name in self._buffers:
            self.mark_state_changed()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts reach the parameters only, and buffers never move to the meta device."""
        buffers = self._buffers
        self._buffers = {}
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers = buffers
        probe = fn(torch.ones(1, device=self.write_key.device))
        if probe.is_meta:
            return self

        def move_tensor(tensor: Tensor) -> Tensor:
            is_moved = tensor.device != probe.device or (probe.is_cpu and probe.is_shared())
            if is_moved:
                self.mark_state_changed()
            moved = tensor.to(probe.device)
            return moved.share_memory_() if probe.is_shared() else moved

        buffers.update({name: move_tensor(buffer) for name, buffer in buffers.items()})
        sync = self.host_state.sync
        if sync.last_synced_weight is not None:
            sync.last_synced_weight = move_tensor(sync.last_synced_weight)
        if self.clip_bounds is not None:
            initial_bounds = buffers[INITIAL_CLIP_BOUNDS]
            initial_bounds.copy_(initial_bounds.to(self.clip_bounds.dtype))  # as the bounds round
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Plans and launch lists hold compiled kernels, so a copy makes its own."""
        replaced = {
            "plan": self.plan.config,
            "_checked_edit_count": -1,
            "lock": None,
            "launch_cache": None,
        }
        return super().__getstate__() | replaced

    def __setstate__(self, state: dict[str, Any]) -> None:
        plan = Plan(state["plan"], state["weight_layout"])
        super().__setstate__(state | {"plan": plan, "lock": threading.RLock()})
        self.host_state.sync.scales_version = -1  # the copied tensors count their versions anew
        self.mark_state_changed()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        write_key = self.write_key
        digests = torch.tensor(self.get_hardware_digests(), device=write_key.device)
        destination[prefix + "hardware"] = digests
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "write_key"] = write_key + self.host_state.write_count
        if not self.watches_weight():  # the checksum is stale, and would tell equal states apart
            destination[prefix + "checksum"] = torch.zeros_like(write_key)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        """The layer loads the state, because that has to agree with its weight."""
