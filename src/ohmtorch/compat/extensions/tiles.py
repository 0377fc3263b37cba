"""Members and arguments of aihwkit's tiles that ohmtorch's lack."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ohmtorch.compat.extensions import FallbackProperty, add_members, wrap_method
from ohmtorch.compat.raw_tile import RawTile
from ohmtorch.compat.tile_options import (
    call_forward_with_options,
    enable_tile_options,
    get_tile_options,
)
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ArgumentError, CudaError, ShapeError, TileError
from ohmtorch.layout.tiling import Granularity
from ohmtorch.nn.linear import AnalogTile, FloatingPointTile, InferenceTile
from ohmtorch.readout.parameters import is_finite_bound
from ohmtorch.tiles.tile import Tile

type Device = torch.device | int | None


def _convert_values(name: str, values: ArrayLike, destination: Tensor) -> Tensor:
    """Return the argument `name` as a vector that can be copied into `destination`."""
    vector = torch.as_tensor(values).detach().to(destination).flatten()
    if len(vector) not in (1, destination.numel()) or not vector.isfinite().all():
        raise ArgumentError(
            f"{name} should be 1 or {destination.numel()} finite numbers, got {values!r}"
        )
    return vector


@add_members(Tile)
class _TileMembers:
    """The training mode and the PyTorch device belong to the layer, so all its tiles share them."""

    tile = FallbackProperty("tile", RawTile)
    device = FallbackProperty("device", lambda tile: tile.layer.weight.device)
    is_cuda = FallbackProperty("is_cuda", lambda tile: tile.layer.weight.is_cuda)
    analog_bias = FallbackProperty(
        "analog_bias", lambda tile: tile.layer.analog_module.plan.has_bias_column
    )
    digital_bias = FallbackProperty(
        "digital_bias", lambda tile: tile.digital_bias_parameter is not None
    )

    def get_dtype(self: Any) -> torch.dtype:
        """Return the dtype of the layer's weight."""
        return self.layer.weight.dtype

    def get_brief_info(self: Any) -> str:
        """Return one line with the tile's size and device model."""
        return Tile.__repr__(self)

    def eval(self: Any) -> Tile:
        """Put the layer into evaluation mode, and return the tile."""
        return self.train(False)

    def train(self: Any, mode: bool = True) -> Tile:
        """Set the layer's training mode, and return the tile."""
        self.layer.train(mode)
        return self

    def cpu(self: Any) -> Tile:
        """Move the layer to the CPU, and return the tile."""
        self.layer.cpu()
        return self

    def cuda(self: Any, device: Device = None) -> Tile:
        """Move the layer to a GPU, and return the tile. Without one, raise `CudaError`."""
        _move_to_cuda(nn.Module.cuda, self.layer, device)
        return self

    def joint_forward(
        self: Any, x_input: Tensor, is_test: bool = False, ctx: object = None
    ) -> Tensor:
        """Return the product outside autograd, in evaluation mode if `is_test`. `ctx` is unused."""
        was_training = self.layer.training
        try:
            self.train(not is_test)
            return call_forward_with_options(Tile.forward, self, x_input)
        finally:
            self.train(was_training)

    def get_forward_out_bound(self: Any) -> float | None:
        """Return a value just below the largest forward output, or None if there is no bound."""
        io = self.rpu_config.forward
        return 0.999 * io.out_scale * io.out_bound if is_finite_bound(io.out_bound) else None

    def set_verbosity_level(self: Any, verbose: int) -> None:
        """Log each `forward`, `backward` and `update` of this tile if `verbose` is above 0."""
        enable_tile_options(self).is_verbose = verbose > 0

    def get_mapping_scales(self: Any) -> Tensor | None:
        """Return a copy of the scales, one per output or one in all, or None if unscaled."""
        with self.open_crossbar() as crossbar:
            if not crossbar.is_scaled:
                return None
            scales = crossbar.mapping_scales.flatten().clone()
            if self.rpu_config.mapping.weight_scaling_columnwise or scales.unique().numel() > 1:
                return scales
            return scales[:1]

    def set_mapping_scales(self: Any, mapping_scales: ArrayLike | None) -> None:
        """Set the scales; None means 1. The stored weights stay, so the layer's weight changes."""
        if mapping_scales is None:
            mapping_scales = 1.0
        with self.open_crossbar(writes=True) as crossbar:
            scales = _convert_values("mapping_scales", mapping_scales, crossbar.mapping_scales)
            if not scales.all():
                raise ArgumentError(f"mapping_scales should not be 0, got {mapping_scales!r}")
            crossbar.mapping_scales.copy_(scales)
            crossbar.is_scaled = True

    def get_learned_out_scales(self: Any) -> Tensor | None:
        """Return a view of the tile's learned output scales, or None if it has none."""
        crossbar = self.layer.get_synced_crossbar()
        scales = crossbar.out_scaling_alpha
        if scales is None:
            return None
        return self.get_block(scales, crossbar.granularities["out_scaling_alpha"]).flatten()

    @torch.no_grad()
    def set_learned_out_scales(self: Any, alpha: ArrayLike) -> None:
        """Set the learned output scales. If the tile has none, raise `TileError`."""
        scales = self.get_learned_out_scales()
        if scales is None:
            raise TileError("this tile has no learned scales; set mapping.learn_out_scaling")
        scales.copy_(_convert_values("alpha", alpha, scales))

    def get_scales(self: Any) -> Tensor | None:
        """Return the product of the mapping scales and the learned scales, or None if neither."""
        mapping_scales = self.get_mapping_scales()
        learned_scales = self.get_learned_out_scales()
        if mapping_scales is None:
            return learned_scales
        if learned_scales is None:
            return mapping_scales
        return mapping_scales * learned_scales

    def set_scales(self: Any, scales: ArrayLike | None) -> None:
        """Set the mapping scales, and reset any learned scales to 1."""
        self.set_mapping_scales(scales)
        if self.get_learned_out_scales() is not None:
            self.set_learned_out_scales(1.0)

    @torch.no_grad()
    def set_input_range(self: Any, value: ArrayLike) -> None:
        """Set the input range to `abs(value)`. If the tile has none, raise `TileError`."""
        layer_ranges = self.layer.get_synced_crossbar().input_range
        if layer_ranges is None:
            raise TileError("this tile has no input range; set pre_post.input_range.enable")
        tile_range = self.get_block(layer_ranges, Granularity.TILE)
        tile_range.copy_(_convert_values("the input range", value, tile_range).abs())

    @property
    def shared_weights(self: Any) -> Tensor:
        """The layer's weight, if it equals the tile's stored matrix; otherwise `TileError`."""
        crossbar = self.layer.get_synced_crossbar()
        if crossbar.is_scaled or self.tile_index or crossbar.plan.has_bias_column:
            raise TileError(
                "shared_weights is unavailable in a layer that is scaled, is split or has an "
                "analog bias; use the layer's weight"
            )
        return self.layer.weight

    @torch.no_grad()
    def ensure_shared_weights(self: Any, shared_weights: Tensor | None = None) -> None:
        """Copy the stored matrix into `shared_weights`, which becomes the parameters' storage."""
        if shared_weights is None:
            return
        layer = self.layer
        stored_weights = RawTile(self).get_weights()
        crossbar = layer.get_synced_crossbar()
        if crossbar.is_scaled or self.tile_index or layer.weight.dim() != 2:
            raise TileError("only a linear layer of one tile, without scales, can share weights")
        expected = (stored_weights.shape, layer.weight.dtype, layer.weight.device)
        actual = (shared_weights.shape, shared_weights.dtype, shared_weights.device)
        if actual != expected:
            raise ShapeError(
                f"expected shared_weights with shape, dtype and device {expected}, got {actual}"
            )
        storage = shared_weights.detach().copy_(stored_weights)
        layer.weight.data = storage[:, : self.in_size]
        if crossbar.plan.has_bias_column:
            layer.bias.data = storage[:, -1]

    def set_delta_weights(self: Any, delta_weights: Tensor | None = None) -> None:
        """Make `update` write `d_input.T @ x_input` into `delta_weights` and change no weight."""
        expected_shape = (self.out_size, RawTile(self).get_x_size())
        if delta_weights is not None and delta_weights.shape != expected_shape:
            raise ShapeError(
                f"expected delta_weights of shape {expected_shape}, "
                f"got {tuple(delta_weights.shape)}"
            )
        enable_tile_options(self).delta_weights = delta_weights

    def reset_delta_weights(self: Any) -> None:
        """Make `update` change the weights again."""
        get_tile_options(self).delta_weights = None


def _move_to_cuda(
    native_method: Callable[..., nn.Module], layer: nn.Module, device: Device = None
) -> nn.Module:
    """Raise aihwkit's `CudaError`, and not PyTorch's exception, if there is no GPU."""
    if not torch.cuda.is_available():
        raise CudaError("cannot move the tile to a GPU: CUDA is not available")
    return native_method(layer, device)


def _check_weights_with_zero_bias(
    native_method: Callable[..., tuple[Tensor, Tensor | None]],
    tile: Tile,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Accept a bias of zeros for a layer that has no bias."""
    if bias is not None and tile.layer.bias is None and not torch.as_tensor(bias).any():
        bias = None
    return native_method(tile, weight, bias)


def _initialize_tile(
    native_init: Callable[..., None],
    tile: AnalogTile,
    out_size: int,
    in_size: int,
    rpu_config: RPUConfig | None = None,
    bias: bool = False,
    in_trans: bool = False,
    out_trans: bool = False,
    shared_weights: bool = True,
) -> None:
    """Accept aihwkit's further constructor arguments. `shared_weights` has no effect."""
    native_init(tile, out_size, in_size, rpu_config, bias)
    if in_trans or out_trans:
        options = enable_tile_options(tile)
        options.in_trans = in_trans
        options.out_trans = out_trans


wrap_method(AnalogTile, AnalogTile.cuda, _move_to_cuda)
wrap_method(Tile, Tile.validate_weights, _check_weights_with_zero_bias)
for _tile_class in (AnalogTile, FloatingPointTile, InferenceTile):
    wrap_method(_tile_class, _tile_class.__init__, _initialize_tile)
