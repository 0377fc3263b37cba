"""The weight clipping and remapping that follow each optimizer step in hardware-aware training."""

import enum
import math

import torch
from torch import Tensor

from ohmtorch.config.base import NonNegative, Positive, Settings
from ohmtorch.config.dependencies import Dependency, declare_dependencies, require_magnitude
from ohmtorch.layout.tiling import Tiling

_DEFAULT_SIGMA = 2.5
#: A standard deviation below this fraction of the mean is attributed to rounding errors.
_MIN_RELATIVE_STD = 1e-6


class WeightClipType(enum.Enum):
    """How the limit on the magnitude of the stored weights is determined.

    Attributes:
        NONE: No clipping.
        FIXED_VALUE: The limit is `fixed_value`.
        LAYER_GAUSSIAN: `sigma` standard deviations of the tile's weights.
        LAYER_GAUSSIAN_PER_CHANNEL: `sigma` standard deviations of each output's weights, over the
            whole layer.
        AVERAGE_CHANNEL_MAX: The mean, over the tile's outputs, of their maximum absolute weights.
        LEARNABLE_PER_CHANNEL: A trained bound for each output of each tile. It limits the weights
            that the forward pass reads, and leaves the `weight` parameter unchanged.
    """

    NONE = "None"
    FIXED_VALUE = "FixedValue"
    LAYER_GAUSSIAN = "LayerGaussian"
    LAYER_GAUSSIAN_PER_CHANNEL = "LayerGaussianPerChannel"
    AVERAGE_CHANNEL_MAX = "AverageChannelMax"
    LEARNABLE_PER_CHANNEL = "LearnablePerChannel"


class WeightClipParameter(Settings):
    """Clips the stored weights to a symmetric range after each optimizer step.

    Attributes:
        fixed_value: The limit under `FIXED_VALUE`, and a cap on limits that are computed from the
            weights. Disabled if not positive. Unit: normalized weight. Default: -1.0.
        sigma: The limit under the Gaussian types. Disabled if not positive. Unit: standard
            deviations of the weights. Default: 2.5.
        type: How the limit is determined. Unit: none. Default: WeightClipType.NONE.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.clip = ohmtorch.WeightClipParameter(
        ...     type=ohmtorch.WeightClipType.LAYER_GAUSSIAN, sigma=2.0
        ... )
        >>> config.constrains_weights
        True
    """

    fixed_value: float = -1.0
    sigma: float = _DEFAULT_SIGMA
    type: WeightClipType = WeightClipType.NONE

    limit_fields = "fixed_value", "sigma"
    field_dependencies = declare_dependencies(
        Dependency("sigma", "type", lambda clip: clip.needs_weights, "choose a Gaussian type"),
        Dependency(
            "type",
            "fixed_value",
            lambda clip: clip.type is not WeightClipType.FIXED_VALUE or clip.fixed_value > 0,
            "set fixed_value above 0",
            has_magnitude_switches=True,
        ),
    )

    @property
    def is_learned(self) -> bool:
        """Whether the limits are trained parameters."""
        return self.type is WeightClipType.LEARNABLE_PER_CHANNEL

    @property
    def needs_weights(self) -> bool:
        """Whether the limits depend on all weights, and not only on each row's maximum."""
        return "GAUSSIAN" in self.type.name

    def check(self) -> None:
        ignores_limits = self.type is WeightClipType.NONE or self.is_learned
        has_custom_sigma = self.sigma > 0 and self.sigma != _DEFAULT_SIGMA
        self.require(
            not (ignores_limits and (self.fixed_value > 0 or has_custom_sigma)),
            f"fixed_value or sigma is set, but type is {self.type.name}",
        )

    def compute_limits(
        self, weights: Tensor, row_abs_max: Tensor, scales: Tensor, tiling: Tiling
    ) -> Tensor:
        """Compute the clipping limit for each row of each tile.

        Args:
            weights: The stored weights, of shape (rows, columns).
            row_abs_max: The maximum absolute stored weights, of shape (column tiles, rows).
            scales: The mapping scales, of shape (column tiles, rows).
            tiling: The partition of the matrix into tiles.

        Returns:
            The limits on the stored weights, of shape (column tiles, rows); inf for no limit.
        """
        rows = tiling.rows
        max_limit = self.fixed_value if self.fixed_value > 0 else math.inf
        if self.type is WeightClipType.AVERAGE_CHANNEL_MAX:
            row_counts = rows.get_edges(row_abs_max.device).diff()
            limits = rows.expand_tiles(rows.sum(row_abs_max, 1) / row_counts, 1)
        elif self.type is WeightClipType.LAYER_GAUSSIAN:
            mean = tiling.mean(weights)
            cell_counts = tiling.count_cells(weights.device)
            centered = weights - rows.expand_tiles(tiling.columns.expand_tiles(mean, 1), 0)
            std = (tiling.mean(centered.square_()) * cell_counts / (cell_counts - 1)).sqrt()
            limits = rows.expand_tiles(self._compute_gaussian_limits(std, mean).T, 1)
        elif self.type is WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL:
            logical_weights = weights * tiling.columns.expand_tiles(scales.T, 1)
            std, mean = torch.std_mean(logical_weights, 1)
            limits = self._compute_gaussian_limits(std, mean) / scales
        else:
            return torch.full_like(row_abs_max, max_limit)
        return limits.where(limits > 0, math.inf).clamp(max=max_limit).contiguous()

    def _compute_gaussian_limits(self, std: Tensor, mean: Tensor) -> Tensor:
        """Constant weights give 0, which disables clipping."""
        return self.sigma * std.where(std > _MIN_RELATIVE_STD * mean.abs(), 0)


class WeightRemapType(enum.Enum):
    """The granularity at which remapping chooses the mapping scales.

    Attributes:
        NONE: No remapping.
        LAYERWISE_SYMMETRIC: One scale for each tile.
        CHANNELWISE_SYMMETRIC: One scale for each output of each tile.
    """

    NONE = "None"
    LAYERWISE_SYMMETRIC = "LayerwiseSymmetric"
    CHANNELWISE_SYMMETRIC = "ChannelwiseSymmetric"


class WeightRemapParameter(Settings):
    """Rescales the stored weights to fill their range after each optimizer step.

    The digital mapping scales change inversely, so the layer computes the same function. A learned
    output scale is merged into the mapping scales and reset to 1.

    Attributes:
        remapped_wmax: The maximum absolute stored weight after remapping. Unit: normalized
            weight. Default: 1.0.
        max_scale_range: Maximum ratio of any scale to the smallest scale of its tile; 0 disables
            this limit. Requires `CHANNELWISE_SYMMETRIC`. Unit: none. Default: 0.0.
        max_scale_ref: Lower bound on the smallest scale that `max_scale_range` refers to. Unit:
            none. Default: 0.0.
        type: The granularity of the scales. Unit: none. Default: WeightRemapType.NONE.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig()
        >>> config.remap.type = ohmtorch.WeightRemapType.CHANNELWISE_SYMMETRIC
        >>> config.remap
        WeightRemapParameter(type=WeightRemapType.CHANNELWISE_SYMMETRIC)
    """

    remapped_wmax: Positive = 1.0
    max_scale_range: NonNegative = 0.0
    max_scale_ref: NonNegative = 0.0
    type: WeightRemapType = WeightRemapType.NONE

    field_dependencies = declare_dependencies(require_magnitude("max_scale_ref", "max_scale_range"))

    def check(self) -> None:
        self.require(
            self.type is not WeightRemapType.NONE or self.remapped_wmax == 1,
            "remapped_wmax is set, but type is NONE",
        )
        self.require(
            not self.max_scale_range
            or (self.type is WeightRemapType.CHANNELWISE_SYMMETRIC and self.remapped_wmax == 1),
            "max_scale_range needs the type CHANNELWISE_SYMMETRIC and remapped_wmax = 1",
        )

    def compute_scales(self, row_abs_max: Tensor, old_scales: Tensor, tiling: Tiling) -> Tensor:
        """Compute the new mapping scales. All tensors have the shape (column tiles, rows).

        Args:
            row_abs_max: The maximum absolute stored weights.
            old_scales: The absolute product of the mapping scales and the learned output scales.
            tiling: The partition of the matrix into tiles.

        Returns:
            The new mapping scales.
        """
        rows = tiling.rows
        abs_max = row_abs_max * old_scales
        if self.type is WeightRemapType.LAYERWISE_SYMMETRIC:
            abs_max = rows.expand_tiles(rows.amax(abs_max, 1), 1)
        fallback_scales = old_scales.where(old_scales > 0, 1)
        scales = torch.where(abs_max > 0, abs_max / self.remapped_wmax, fallback_scales)
        if self.max_scale_range:
            min_scales = -rows.expand_tiles(rows.amax(-old_scales, 1), 1)
            max_scales = self.max_scale_range * min_scales.clamp(min=self.max_scale_ref)
            scales = scales.minimum(max_scales).where(min_scales > 0, scales)
        return scales
