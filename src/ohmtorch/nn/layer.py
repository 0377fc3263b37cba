"""What all layers with a crossbar share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from ohmtorch._torch_private import disable_compiler, is_any_autocast_enabled
from ohmtorch.algorithms.arrays import EFFECTIVE_WEIGHT
from ohmtorch.crossbar.computed_weights import (
    has_computed_weight,
    is_substituted,
    refresh_computed_parameters,
)
from ohmtorch.crossbar.config import RPUConfig, SingleRPUConfig
from ohmtorch.crossbar.copies import copy_for_one_call
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.effective_weights import compute_effective_weights
from ohmtorch.crossbar.matrices import broadcast_to_cells, get_output_scales
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.scaling import requests_scaling
from ohmtorch.crossbar.weight_layout import WeightLayout
from ohmtorch.crossbar.weight_sync import (
    load_parameters_checked,
    pick_scaling,
    sync_from_parameters,
    sync_to_parameters,
)
from ohmtorch.distributed.modes import reject_data_parallel
from ohmtorch.distributed.replicas import register_ddp_forward
from ohmtorch.distributed.shards import (
    gather_parameters,
    gather_tensor,
    is_sharded,
    were_shards_written,
)
from ohmtorch.errors import ModuleError
from ohmtorch.layout.vectors import Window
from ohmtorch.nn.autograd import AnalogFunction
from ohmtorch.nn.custom_ops import are_parameters, call_compiled_forward, create_layer_handle
from ohmtorch.nn.executable import get_executable
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.nn.rebuild import change_bias_presence, rebuild_layer
from ohmtorch.nn.state_dict import load_layer
from ohmtorch.optim.graph_lifetime import keep_alive
from ohmtorch.optim.hooks import track_parameters
from ohmtorch.programming.config_edits import apply_aging_edits
from ohmtorch.tiles.access import check_input
from ohmtorch.tiles.tile import Tile, get_tile
from ohmtorch.tracing.random import is_capturing


class AnalogLayer(AnalogLayerBase, nn.Module):
    """A module whose matrix lies on a crossbar.

    `weight` and `bias` are ordinary parameters, with the shape and the units of the digital
    layer's. Any write to them outside an optimizer acts as `set_weights`.
    """

    IS_ANALOG_LAYER = True
    #: False if the layer adds its bias itself, because that has no entry for each matrix row.
    _reads_bias = True
    weight: Tensor
    bias: Any
    analog_module: Crossbar
    #: Calls look the crossbar up here, which is several times quicker than as an attribute.
    _modules: dict[str, Any]

    def attach(self, config: RPUConfig | None, layout: WeightLayout) -> None:
        """Put the parameters onto a new crossbar with this `config` and matrix `layout`."""
        plan = Plan(SingleRPUConfig() if config is None else config, layout)
        self.attach_planned(plan, 0, requests_scaling(plan.config))

    def attach_planned(self, plan: Plan, layer_index: int, picks_scaling: bool = False) -> bool:
        """Put the parameters onto a new crossbar.

        Args:
            plan: The crossbar's plan.
            layer_index: Separates the variations of layers that share a `construction_seed`.
            picks_scaling: Whether to choose a weight scaling if the config leaves it unset.

        Returns:
            Whether weights lay beyond the nominal bounds of pulsed devices.
        """
        crossbar = Crossbar(plan, layer_index)
        self.analog_module = crossbar.train(self.training)
        self._handle = create_layer_handle(self)
        target_dtype = plan.config.runtime.data_type.as_torch()
        if target_dtype != torch.float32:
            for parameter in self.parameters(recurse=False):
                parameter.data = parameter.data.to(target_dtype)
        has_values = not self.weight.is_meta
        if has_values:
            crossbar.to(self.weight.device, self.weight.dtype)
            self.match_precision()
        if picks_scaling:
            pick_scaling(crossbar, self.weight, self.bias)
        is_clipped = has_values and load_parameters_checked(crossbar, self.weight, self.bias)
        track_parameters(self, *self.get_crossbar_parameters())
        return is_clipped

    @property
    def rpu_config(self) -> RPUConfig:
        """This layer's own copy of its config. Edits take effect at the next call."""
        return self.analog_module.rpu_config

    @rpu_config.setter
    def rpu_config(self, config: RPUConfig) -> None:
        self.analog_module.rpu_config = config

    @property
    def crossbar_bias(self) -> Tensor | None:
        """The bias, if there is one for each row of the matrix."""
        return self.bias if self._reads_bias else None

    def get_crossbar_parameters(self) -> tuple[Tensor, ...]:
        """Return the weight, and the bias if it is a column of the matrix."""
        if self.analog_module.plan.has_bias_column and self.bias is not None:
            return self.weight, self.bias
        return (self.weight,)

    def get_synced_crossbar(self, reprograms: bool = True) -> Crossbar:
        """Return the crossbar, after applying direct writes of the weight and edits of the config.

        Args:
            reprograms: As in `apply_aging_edits`.
        """
        crossbar = self._modules["analog_module"]
        with self.lock_parameters():
            if self._forward_pre_hooks:
                with torch.no_grad():
                    refresh_computed_parameters(self)
            analog_bias = self.bias if crossbar.plan.has_bias_column else None
            sync_from_parameters(crossbar, self.weight, analog_bias)
            if crossbar.host_state.programming.is_aging_check_due:
                apply_aging_edits(self, reprograms)
        return crossbar

    def sync_to_parameters(self) -> None:
        """Bring the parameters up to date after a write to the crossbar."""
        sync_to_parameters(self.analog_module, self.weight, self.bias)
        torch.autograd.graph.increment_version(self.weight)

    def get_whole_tile(self) -> Tile:
        """Return a view of the whole crossbar."""
        return get_tile(self, None)

    def iterate_tiles(self) -> Iterator[tuple[str, Tile]]:
        """Yield each physical tile with its name, by block of inputs and then of outputs."""
        row_tiles, column_tiles = self.analog_module.plan.tiling.grid
        for column in range(column_tiles):
            for row in range(row_tiles):
                suffix = f".array.{column}.{row}" if row_tiles * column_tiles > 1 else ""
                yield "analog_module" + suffix, get_tile(self, (row, column))

    def get_weights(  # type: ignore[override]
        self, apply_weight_scaling: bool = True, realistic: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Return copies of the weight, as a matrix, and of the bias, on the CPU.

        Args:
            apply_weight_scaling: If False, return the values that the devices hold.
            realistic: Whether to estimate the weights from noisy products; see `Tile.read_weights`.
        """
        return self.get_whole_tile().get_weights(apply_weight_scaling, realistic)

    def set_weights(self, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Write the weights at once and without pulses, within the devices' bounds.

        Args:
            weight: A tensor or nested lists, of the weight's shape or as a matrix.
            bias: The new bias. None keeps the present one.
            *args: The other arguments of `Tile.set_weights`.
            **kwargs: The same, by name.

        Raises:
            ShapeError: If a shape does not fit the layer.
            ModuleError: If pruning or a parametrisation computes the weight.
        """
        self.get_whole_tile().set_weights(weight, bias, *args, **kwargs)

    def rebuild(self, config: RPUConfig, picks_scaling: bool = False) -> bool:
        """Move to a new crossbar; see `rebuild_layer` for `config` and `picks_scaling`."""
        is_clipped = rebuild_layer(self, config, picks_scaling)
        track_parameters(self, *self.get_crossbar_parameters())
        return is_clipped

    def reset_parameters(self) -> None:
        """Initialise the weight and the bias as the digital class does, and the learned scales."""
        super().reset_parameters()  # type: ignore[misc]
        if "analog_module" in self._modules:
            self.analog_module.reset_parameters()

    def compute_evaluated_weights(self) -> Tensor:
        """Return the matrix of an exact product in evaluation mode, with any analog bias."""
        crossbar = self.get_synced_crossbar()
        with torch.no_grad():
            matrices = compute_effective_weights(crossbar, self.weight, self.crossbar_bias, False)
            weights = (matrices or crossbar._buffers)[EFFECTIVE_WEIGHT]
            for scales in crossbar.mapping_scales, get_output_scales(crossbar, compensated=True):
                if scales is not None:
                    weights = weights * broadcast_to_cells(crossbar, scales)
        return weights * crossbar.plan.forward.io.out_scale

    def remap_weights(self, weight_scaling_omega: float | None = 1.0) -> None:
        """Keep the weights, and choose the mapping scales anew.

        Args:
            weight_scaling_omega: The largest stored weight. None takes the config's value.
        """
        self.get_whole_tile().remap_weights(weight_scaling_omega)

    def apply_crossbar(
        self,
        x: Tensor,
        window: Window | None = None,
        margins: tuple[int, ...] = (),
        adds_bias: bool = True,
    ) -> Tensor:
        """Return the analog product with the vectors of `x`, as a part of the autograd graph.

        Args:
            x: Vectors along the last dimension, or with a `window` a batch of images.
            window: The kernel of a convolution, each of whose patches is one vector.
            margins: The zeros around each image, as for `torch.nn.functional.pad`.
            adds_bias: Whether to add the layer's bias.
        """
        weight: Any = self._parameters.get("weight")  # quicker than `nn.Module.__getattr__`
        if weight is None:
            weight = self.weight
        check_input(x, weight)
        bias = None
        if adds_bias and self._reads_bias:
            bias = self._parameters.get("bias")
            if bias is None:
                bias = self.bias
        crossbar = self._modules["analog_module"]
        learned = crossbar.get_learned_parameters()
        is_compiling = torch.compiler.is_compiling()
        dtype = x.dtype
        may_cast = (is_compiling or is_any_autocast_enabled()) and dtype != torch.float64
        if may_cast and torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
        inputs = x, weight, bias, *learned
        if is_compiling:
            if not (are_parameters(inputs[1:]) or "parametrizations" in self._modules):
                # The compiled operator takes these from the layer, which lacks them at run time.
                apply_eagerly = disable_compiler(AnalogLayer.apply_crossbar)
                return apply_eagerly(self, x, window, margins, adds_bias)
            row_count = crossbar.weight_layout.rows
            return call_compiled_forward(self._handle, inputs, window, margins, row_count, dtype)
        with crossbar.lock:
            is_tracked = torch.is_grad_enabled()
            crossbar = self.prepare_crossbar(weight, bias, is_tracked)
            if not is_tracked:
                executable = get_executable(crossbar, self.training, inputs, window, margins, dtype)
                return executable.run_forward(crossbar, x, weight, bias)[0]
            needs = [tensor is not None and tensor.requires_grad for tensor in inputs]
            executable = get_executable(
                crossbar, self.training, inputs, window, margins, dtype, *needs
            )
            return AnalogFunction.apply(*inputs, crossbar, executable)

    def prepare_crossbar(self, weight: Tensor, bias: Tensor | None, is_tracked: bool) -> Crossbar:
        """Return the crossbar of one call, brought up to date.

        Args:
            weight: The weight of the call, which `functional_call` may have substituted.
            bias: Its bias.
            is_tracked: Whether autograd records the call.
        """
        crossbar = self._modules["analog_module"]
        host_state = crossbar.host_state
        if not weight.is_leaf and crossbar.plan.algorithm.is_pulsed:
            raise ModuleError(
                "the weight is computed from other tensors, as by a parametrisation or by pruning, "
                "so training would bypass the pulsed devices"
            )
        if weight.is_cuda and is_capturing(weight.device):
            keep_alive(self)
        register_ddp_forward(crossbar, self.training or is_tracked)
        host_state.call_count += 1
        if host_state.shards:
            is_stale = crossbar.is_edited() or host_state.programming.is_aging_check_due
            if is_stale or (crossbar.watches_weight() and were_shards_written(self)):
                self.get_synced_crossbar()
        elif id(weight) != host_state.sync.weight_id and is_substituted(self, weight):
            crossbar = self._prepare_substitute(weight, bias)
        else:
            sync_from_parameters(crossbar, weight, bias)
            if host_state.programming.is_aging_check_due:
                apply_aging_edits(self)
        if is_tracked or not isinstance(weight, nn.Parameter):
            track_parameters(self, weight, bias if crossbar.plan.has_bias_column else None)
        return crossbar

    def _prepare_substitute(self, weight: Tensor, bias: Tensor | None) -> Crossbar:
        """Return a crossbar for a substituted weight. The layer's own state and `weight` stay."""
        crossbar = self.analog_module
        if not crossbar.watches_weight() and not crossbar.is_edited():
            return crossbar
        crossbar = copy_for_one_call(crossbar)
        if not crossbar.plan.uses_layer_weight:  # the devices' values are written back
            weight = weight.detach().clone()
            bias = bias if bias is None else bias.detach().clone()
        sync_from_parameters(crossbar, weight, bias)
        return crossbar

    def lock_parameters(self) -> AbstractContextManager[Any]:
        """Lock the layer for this thread. Under FSDP, all ranks gather its parameters."""
        crossbar = self._modules["analog_module"]
        return gather_parameters(self) if crossbar.host_state.shards else crossbar.lock

    def __setattr__(self, name: str, value: Any) -> None:
        is_replaced = name in ("weight", "bias") and "analog_module" in vars(self).get(
            "_modules", ()
        )
        if is_replaced and is_sharded(value):
            if not self.analog_module.plan.uses_layer_weight:
                raise ModuleError("FSDP needs an inference config with ideal devices; use DDP")
            self.analog_module.host_state.shards[name] = value
        super().__setattr__(name, value)
        if is_replaced:
            track_parameters(self, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """As in PyTorch; the crossbar follows a bias that is added or removed.

        Args:
            name: The parameter's name.
            param: The parameter, or None.
        """
        crossbar = self._modules.get("analog_module")
        has_bias = param is not None
        if crossbar is None or name != "bias" or not self._reads_bias:
            super().register_parameter(name, param)
            if crossbar is not None and name == "weight":
                crossbar.host_state.sync.weight_id = id(param)
        elif has_bias == crossbar.weight_layout.has_bias:
            super().register_parameter(name, param)
        else:
            change_bias_presence(self, param)

    def match_precision(self) -> None:
        """Give exact devices that keep their own matrix the layer's precision."""
        crossbar = self.analog_module
        if not (crossbar.plan.algorithm.is_pulsed or crossbar.plan.uses_layer_weight):
            precision = torch.promote_types(self.weight.dtype, torch.float32)
            if crossbar.analog_weight.dtype != precision:
                crossbar.analog_weight = crossbar.analog_weight.to(precision)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        crossbar = self.analog_module
        weight = self.weight
        # FSDP has moved everything to its device, and sets new shards after another move.
        if crossbar.host_state.shards:
            return super()._apply(fn, recurse)
        had_values = not weight.is_meta
        # A tied weight may have been moved or cast already, by the module that shares it.
        if (weight.device, weight.dtype) == (
            crossbar.write_key.device,
            crossbar.host_state.sync.dtype,
        ):
            self.get_synced_crossbar()
        if self.weight.is_leaf and self.weight.grad is not None:
            self.weight.grad = self.weight.grad.clone()  # samples do not move with the layer
        super()._apply(fn, recurse)
        if not recurse:
            self.analog_module._apply(fn)
        if has_computed_weight(self):
            with torch.no_grad():
                refresh_computed_parameters(self)
        if not self.weight.is_meta:
            self.match_precision()
            if not had_values:  # `to_empty` has left the parameters uninitialised
                crossbar.reset_parameters()
            if had_values or not crossbar.plan.uses_layer_weight:
                sync_to_parameters(crossbar, self.weight, self.bias)
        crossbar.host_state.sync.weight_id = id(self.weight)
        track_parameters(self, *self.get_crossbar_parameters())
        return self

    def extra_repr(self) -> str:
        """Return the digital layer's description, and the main settings of the hardware."""
        crossbar = self._modules.get("analog_module")
        if crossbar is None:
            return super().extra_repr()
        parts = [super().extra_repr(), crossbar.rpu_config.describe_briefly()]
        return ", ".join(filter(None, parts))

    def _replicate_for_data_parallel(self) -> Self:
        reject_data_parallel()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = create_layer_handle(self)
        self.analog_module.host_state.sync.weight_id = id(self._parameters.get("weight"))
        track_parameters(self, *self.get_crossbar_parameters())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        crossbar = self.analog_module
        if not self.weight.is_meta and (crossbar.watches_weight() or crossbar.is_edited()):
            self.get_synced_crossbar()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        state_dict |= {
            key: gather_tensor(value) for key, value in state_dict.items() if key.startswith(prefix)
        }
        with self.lock_parameters():
            load_layer(self, super()._load_from_state_dict, state_dict, prefix, *arguments)
