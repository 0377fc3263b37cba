"""The methods of a model that holds analog layers."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, no_type_check

from torch import Tensor, nn

from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.crossbar.plan import Plan
from ohmtorch.crossbar.scaling import warn_of_clipping
from ohmtorch.errors import ArgumentError, ModuleError
from ohmtorch.nn.rebuild import check_rebuild, should_pick_scaling
from ohmtorch.noise_models.base import BaseNoiseModel
from ohmtorch.optim.ties import find_tied_parameters
from ohmtorch.programming.device_drift import check_drift, drift_devices_to
from ohmtorch.tiles.access import join_tiles
from ohmtorch.tiles.tile import Tile


class AnalogLayerBase:
    """A mixin for `nn.Module` whose methods act on all analog layers inside the module.

    Analog layers and `AnalogSequential` inherit these methods, and `convert_to_analog` adds them to
    the model that it returns. They can also be called on any module, as in
    `AnalogLayerBase.analog_layers(model)`.

    Example:
        >>> class Model(ohmtorch.AnalogLayerBase, torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.head = ohmtorch.AnalogLinear(4, 2, True, ohmtorch.InferenceRPUConfig())
        >>> [name for name, _ in Model().named_analog_layers()]
        ['head']
    """

    #: True for layers that have a crossbar of their own.
    IS_ANALOG_LAYER = False

    def named_analog_layers(self: Any) -> Iterator[tuple[str, Any]]:
        """Iterate over the layers that have a crossbar, including the module itself.

        Returns:
            An iterator of (name, layer) pairs, in the order of `named_modules`.
        """
        return (
            (name, module)
            for name, module in self.named_modules()
            if getattr(module, "IS_ANALOG_LAYER", False)
        )

    def analog_layers(self: Any) -> Iterator[Any]:
        """Iterate over the layers that have a crossbar, including the module itself.

        Returns:
            An iterator of layers, in the order of `named_analog_layers`.
        """
        return (layer for _, layer in AnalogLayerBase.named_analog_layers(self))

    def named_analog_tiles(self: Any) -> Iterator[tuple[str, Any]]:
        """Iterate over the physical tiles of all analog layers.

        Returns:
            An iterator of (name, `Tile`) pairs. Each tile is a view of its layer. The tiles of a
            split layer are ordered by input block, and within that by output block.
        """
        for layer_name, layer in AnalogLayerBase.named_analog_layers(self):
            for tile_name, tile in layer.iterate_tiles():
                yield _qualify_tile_name(layer_name, tile_name), tile

    def analog_tiles(self: Any) -> Iterator[Any]:
        """Iterate over the physical tiles of all analog layers.

        Returns:
            An iterator of `Tile` views, in the order of `named_analog_tiles`.
        """
        return (tile for _, tile in AnalogLayerBase.named_analog_tiles(self))

    def analog_tile_count(self: Any) -> int:
        """Count the physical tiles.

        Returns:
            The total over all analog layers.
        """
        return sum(1 for _ in AnalogLayerBase.named_analog_tiles(self))

    def get_weights(self: Any, **options: Any) -> Any:
        """Copy the weights of all tiles to the CPU.

        Args:
            **options: The keyword arguments of `Tile.get_weights`.

        Returns:
            An ordered dict from each tile's name to its (weight, bias). The bias may be None.
        """
        tiles = AnalogLayerBase.named_analog_tiles(self)
        return OrderedDict((name, tile.get_weights(**options)) for name, tile in tiles)

    def set_weights(self: Any, weights: Mapping[str, Any], **options: Any) -> None:
        """Write the weights of all tiles. All names and shapes are validated before any write.

        Args:
            weights: The (weight, bias) of each tile by its name, as `get_weights` returns them.
            **options: The keyword arguments of `Tile.set_weights`.

        Raises:
            ArgumentError: If `weights` lacks a tile or has an unknown name.
            ShapeError: If a weight or a bias has the wrong shape.
        """
        tiles = dict(AnalogLayerBase.named_analog_tiles(self))
        if mismatched_names := sorted(tiles.keys() ^ weights.keys()):
            raise ArgumentError(
                f"these tiles are missing or unknown: {', '.join(mismatched_names)}"
            )
        validated = {name: tile.validate_weights(*weights[name]) for name, tile in tiles.items()}
        for layer_name, layer in AnalogLayerBase.named_analog_layers(self):
            blocks = [
                validated[_qualify_tile_name(layer_name, tile_name)]
                for tile_name, _ in layer.iterate_tiles()
            ]
            matrix = join_tiles([weight for weight, _ in blocks], layer.analog_module.plan.tiling)
            _, bias = blocks[0]
            layer.get_whole_tile().set_weights(matrix, bias, **options)

    def program_analog_weights(self: Any, noise_model: BaseNoiseModel | None = None) -> None:
        """Program the weights onto the devices, with a new draw of the programming noise.

        Pulsed devices without a noise model are programmed in a closed loop. Layers with neither
        are skipped.

        Args:
            noise_model: Replaces the noise model of each layer's config. None keeps them.

        Raises:
            ModuleError: If there is no analog layer, or one is in training mode.
        """
        for layer in _get_layers_in_eval_mode(self, "program_analog_weights"):
            crossbar = layer.get_synced_crossbar(reprograms=False)
            if noise_model or layer.rpu_config.noise_model or crossbar.plan.algorithm.is_pulsed:
                layer.get_whole_tile().program_weights(noise_model=noise_model)

    def drift_analog_weights(self: Any, t_inference: float = 0.0) -> None:
        """Set the devices to their state `t_inference` seconds after programming.

        Layers with a noise model are programmed first if necessary. In the other layers, the
        devices follow `device.drift` from their last write on, which changes `weight`. Calls do
        not accumulate.

        Args:
            t_inference: The time since programming, in seconds.

        Raises:
            ArgumentError: If `t_inference` is negative or not finite.
            ConfigError: If no layer drifts, or one has both a noise model and `device.drift.nu`.
            ModuleError: If there is no analog layer, or one is in training mode.
        """
        layers = _get_layers_in_eval_mode(self, "drift_analog_weights")
        has_drift = check_drift([layer.rpu_config for layer in layers], t_inference)
        for layer in itertools.compress(layers, has_drift):
            tile = layer.get_whole_tile()
            if layer.rpu_config.noise_model:
                tile.drift_weights(t_inference)
            else:
                with tile.open_crossbar(writes=True) as crossbar:
                    drift_devices_to(crossbar, t_inference)

    def prepare_for_ddp(self: Any) -> None:
        """Do nothing. aihwkit's scripts call this method, but DDP needs no preparation."""

    @no_type_check  # the arguments are in aihwkit's order, which differs from PyTorch's
    def load_state_dict(
        self: Any,
        state_dict: Mapping[str, Tensor],
        strict: bool = True,
        load_rpu_config: bool | None = None,
        strict_rpu_config_check: bool | None = None,
        *,
        assign: bool = False,
    ) -> Any:
        """Load a state dict as PyTorch does. It holds no config, so each layer keeps its own.

        A state dict of the same devices and tiles restores the complete state. Any other, such as
        a digital one, is loaded by its weights.

        Args:
            state_dict: The parameters and buffers to load.
            strict: Whether missing and unexpected keys are errors.
            load_rpu_config: Must be None or False. Accepted for compatibility with aihwkit.
            strict_rpu_config_check: Ignored. Accepted for compatibility with aihwkit.
            assign: As in `nn.Module.load_state_dict`.

        Returns:
            A named tuple of `missing_keys` and `unexpected_keys`.

        Raises:
            ArgumentError: If `load_rpu_config` is True.
            RuntimeError: If the state dict does not match the model.
        """
        if load_rpu_config:
            raise ArgumentError("a state dict holds no config; use ohmtorch.save and ohmtorch.load")
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def quantize_weights(self: Any) -> None:
        """Apply the rounding and the learned clip bounds of evaluation mode to the weights.

        Raises:
            ModuleError: If a weight cannot be written, because it is pruned or parametrised.
        """
        for layer in AnalogLayerBase.analog_layers(self):
            Tile.quantize_weights(layer.get_whole_tile())

    def replace_rpu_config(self: Any, rpu_config: RPUConfig) -> None:
        """Move all analog layers to other hardware, with the same weights.

        Learned scales and calibrated ranges are carried over, and parameters that keep their shape
        keep their identity. An error leaves the model unchanged.

        Args:
            rpu_config: The new hardware. Each layer keeps its own copy.

        Raises:
            ConfigError: If `rpu_config` is invalid for a layer, or cannot hold its calibrated
                state.
            ModuleError: If a layer is sharded by FSDP, or its learned scales or clip bounds would
                have to be applied to a tied, pruned or parametrised weight.
        """
        tied_parameter_ids = find_tied_parameters(self)
        layers = dict(AnalogLayerBase.named_analog_layers(self))
        for layer in layers.values():
            plan = Plan(rpu_config, layer.analog_module.weight_layout)
            check_rebuild(layer, plan, tied_parameter_ids)
        clipped_names = []
        for name, layer in layers.items():
            is_clipped = layer.rebuild(rpu_config, should_pick_scaling(layer, rpu_config))
            if is_clipped:
                clipped_names.append(name or "the model")
        warn_of_clipping(clipped_names)

    def remap_analog_weights(self: Any, weight_scaling_omega: float | None = 1.0) -> None:
        """Recompute the mapping scales of all layers, without changing the layers' function.

        Args:
            weight_scaling_omega: The largest magnitude of the stored weights afterwards. None uses
                each layer's `mapping.weight_scaling_omega`.
        """
        for layer in AnalogLayerBase.analog_layers(self):
            layer.remap_weights(weight_scaling_omega)


class AnalogSequential(AnalogLayerBase, nn.Sequential):
    """`nn.Sequential` with the methods of `AnalogLayerBase`.

    Args:
        *args: The modules in order, or one `OrderedDict` of them. They may be analog or digital.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2, rpu_config=ohmtorch.InferenceRPUConfig())
        >>> model = ohmtorch.AnalogSequential(layer, torch.nn.ReLU())
        >>> model.analog_tile_count()
        1
    """


def program_analog_weights(model: nn.Module, noise_model: BaseNoiseModel | None = None) -> None:
    """Program all analog layers of any module, with a new draw of the programming noise.

    Pulsed devices without a noise model are programmed in a closed loop. Layers with neither are
    skipped.

    Args:
        model: A module whose analog layers are in evaluation mode.
        noise_model: Replaces the noise model of each layer's config. None keeps them.

    Raises:
        ModuleError: If `model` has no analog layer, or one is in training mode.

    Example:
        >>> layer = ohmtorch.AnalogLinear(4, 2, rpu_config=ohmtorch.InferenceRPUConfig()).eval()
        >>> with ohmtorch.use_backend("torch"):
        ...     ohmtorch.program_analog_weights(layer)
        ...     programmed_weight, _ = layer.get_weights()
        >>> torch.equal(programmed_weight, layer.weight)
        False
    """
    AnalogLayerBase.program_analog_weights(model, noise_model)


def drift_analog_weights(model: nn.Module, t_inference: float = 0.0) -> None:
    """Set the devices of any module to their state `t_inference` seconds after programming.

    Layers with a noise model are programmed first if necessary. In the other layers, the devices
    follow `device.drift` from their last write on, which changes `weight`. Calls do not accumulate.

    Args:
        model: A module whose analog layers are in evaluation mode.
        t_inference: The time since programming, in seconds.

    Raises:
        ArgumentError: If `t_inference` is negative or not finite.
        ConfigError: If no layer drifts, or one has both a noise model and `device.drift.nu`.
        ModuleError: If `model` has no analog layer, or one is in training mode.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig(drift_compensation=None)
        >>> layer = ohmtorch.AnalogLinear(16, 8, rpu_config=config).eval()
        >>> with ohmtorch.use_backend("torch"):
        ...     ohmtorch.drift_analog_weights(layer, t_inference=86_400.0)
        ...     drifted_weight, _ = layer.get_weights()
        >>> bool(drifted_weight.norm() < layer.weight.norm())
        True
    """
    AnalogLayerBase.drift_analog_weights(model, t_inference)


def add_model_methods(model: nn.Module) -> None:
    """Add the methods of `AnalogLayerBase` to `model`, except those that it defines itself.

    A plain `nn.Sequential` becomes an `AnalogSequential`. Any other model keeps its class and gets
    the methods as instance attributes, so it pickles and saves as before.
    """
    if type(model) is nn.Sequential:
        model.__class__ = AnalogSequential
    for name, method in vars(AnalogLayerBase).items():
        is_class_attribute = getattr(type(model), name, None) is not getattr(nn.Module, name, None)
        is_instance_attribute = name in vars(model) or name in model._modules
        if callable(method) and not is_class_attribute and not is_instance_attribute:
            setattr(model, name, functools.partial(method, model))


def has_crossbar(module: nn.Module) -> bool:
    """Return whether `module` itself is an analog layer with an attached crossbar."""
    return "analog_module" in module._modules


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers of DDP and `torch.compile`."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    uncompiled_model = model._modules.get("_orig_mod")
    return model if uncompiled_model is None else unwrap_model(uncompiled_model)


def _qualify_tile_name(layer_name: str, tile_name: str) -> str:
    return f"{layer_name}.{tile_name}".lstrip(".")


def _get_layers_in_eval_mode(model: nn.Module, method_name: str) -> list[Any]:
    """Return the analog layers. Raise if there are none, or if one is in training mode."""
    layers = list(AnalogLayerBase.analog_layers(model))
    if not layers:
        raise ModuleError(f"{method_name} needs analog layers; call convert_to_analog first")
    if any(layer.training for layer in layers):
        raise ModuleError(f"{method_name} needs evaluation mode; call eval() first")
    return layers
