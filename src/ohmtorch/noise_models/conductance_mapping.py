"""Converters between the weights of one tile and device conductances in µS."""

from typing import Annotated, Any, TypeGuard

import torch
from annotated_types import Ge, Le, MinLen
from torch import Tensor

from ohmtorch.config.base import NonNegative, Positive, Settings, none_means
from ohmtorch.config.overrides import is_overridden, is_user_defined
from ohmtorch.config.serialization import Storable
from ohmtorch.errors import ConfigError
from ohmtorch.tracing.ops import Quantity, clamp, interpolate, maximum

#: Prevents a division by zero for a constant matrix.
_MIN_WEIGHT_RANGE = 1e-7
_MaxConductance = Annotated[Positive, none_means(25.0)]
_MinConductance = Annotated[NonNegative, none_means(0.0)]
_Significances = Annotated[list[Positive], MinLen(1)]


class BaseConductanceConverter(Storable):
    """Base class of the mappings between the weights of one tile and conductances.

    A subclass overrides both methods, and has an attribute `g_max` in µS.

    Example:
        >>> class SignMagnitudeConverter(ohmtorch.BaseConductanceConverter):
        ...     g_max = 25.0
        ...
        ...     def convert_to_conductances(self, weights):
        ...         return [self.g_max * weights.abs()], {"signs": weights.sign()}
        ...
        ...     def convert_back_to_weights(self, conductances, params):
        ...         return params["signs"] * conductances[0] / self.g_max
        >>> model = ohmtorch.PCMLikeNoiseModel(g_converter=SignMagnitudeConverter())
    """

    def convert_to_conductances(self, weights: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Map weights to target conductances.

        Args:
            weights: The weights of one tile, with the shape (outputs, inputs).

        Returns:
            One matrix in µS for each device of a cell, and the `params` of
            `convert_back_to_weights`.
        """
        raise NotImplementedError

    def convert_back_to_weights(
        self, conductances: list[Tensor], params: dict[str, Tensor]
    ) -> Tensor:
        """Map conductances, which may include noise, to weights.

        Args:
            conductances: One matrix in µS for each device of a cell.
            params: The second result of `convert_to_conductances`.

        Returns:
            The weights, with the shape (outputs, inputs).
        """
        raise NotImplementedError


class CellwiseConverter(BaseConductanceConverter, Settings):
    """A converter that needs only one weight at a time, and the tile's minimum and maximum.

    `scaling`, `split` and `convert_back_to_weights` are kernel functions. Subclasses declare the
    fields, so methods that access them annotate `self` as `Any`.
    """

    def scaling(self, min_weight: Quantity, max_weight: Quantity) -> dict[str, Quantity]:
        """Compute the conversion parameters of a tile.

        Args:
            min_weight: The smallest signed weight of the tile.
            max_weight: The largest signed weight of the tile.

        Returns:
            The `params` of `split` and `convert_back_to_weights`. "scale_ratio" is the
            conductance in µS per unit of weight.
        """
        raise NotImplementedError

    def split(self, weight: Quantity, params: dict[str, Quantity]) -> list[Quantity]:
        """Distribute one weight over the devices of its cell.

        Args:
            weight: The weight.
            params: The result of `scaling`.

        Returns:
            The target conductance of each device, in µS.
        """
        raise NotImplementedError

    def convert_to_conductances(self, weights: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        params = self.scaling(*weights.detach().aminmax())
        return self.split(weights.detach(), params), params

    def __post_init__(self) -> None:
        self.check()

    def check(self: Any) -> None:
        self.require(self.g_min < self.g_max, f"g_min should be below g_max = {self.g_max}")


def is_cellwise(converter: object) -> TypeGuard[CellwiseConverter]:
    """Whether `scaling` and `split` together are equivalent to `convert_to_conductances`."""
    return isinstance(converter, CellwiseConverter) and not is_overridden(
        converter, CellwiseConverter, "convert_to_conductances"
    )


def check_sliced_converter(converter: object) -> None:
    """Raise `ConfigError` for a user-defined mapping, which slicing would bypass."""
    for name in "convert_to_conductances", "convert_back_to_weights", "split", "scaling":
        if is_user_defined(converter, name):
            raise ConfigError(
                f"{type(converter).__name__}.{name} is never called while slicing.bits is set; "
                "slicing takes only g_min and g_max from the converter"
            )


class _PairConverter(CellwiseConverter):
    """Differential pairs: w = Σₖ f_lst[k]·(gₖ⁺ − gₖ⁻)/scale_ratio."""

    def _compute_full_scale(self: Any) -> float:
        """Return the weighted conductance difference that represents the largest magnitude."""
        return (self.g_max - self.g_min) * sum(self.f_lst)

    def scaling(self, min_weight: Quantity, max_weight: Quantity) -> dict[str, Quantity]:
        abs_max = maximum(maximum(max_weight, -min_weight), _MIN_WEIGHT_RANGE)
        return {"scale_ratio": self._compute_full_scale() / abs_max}

    def split(self: Any, weight: Quantity, params: dict[str, Quantity]) -> list[Quantity]:
        target = weight * params["scale_ratio"]
        g_range = self.g_max - self.g_min
        previous_capacity = 0.0  # Each pair stores only what exceeds the pairs before it.
        conductances = []
        for significance in self.f_lst:
            for signed_target in target, -target:
                excess = (signed_target - previous_capacity) * (1 / significance)
                conductances.append(self.g_min + clamp(excess, 0.0, g_range))
            previous_capacity += g_range * significance
        return conductances

    def convert_back_to_weights(
        self: Any, conductances: list[Quantity], params: dict[str, Quantity]
    ) -> Quantity:
        pairs = zip(self.f_lst, conductances[::2], conductances[1::2], strict=True)
        total = sum(significance * (g_plus - g_minus) for significance, g_plus, g_minus in pairs)
        return total / params["scale_ratio"]


class SinglePairConductanceConverter(_PairConverter):
    """Stores each weight w in a pair of devices, of which one stays at `g_min`:

        g± = g_min + max(±C·w, 0),  C = (g_max − g_min)/max|W|,

    where W holds the weights of the tile.

    Attributes:
        g_max: Largest target conductance of a device. Unit: µS. Default: 25.0.
        g_min: Smallest target conductance of a device. Unit: µS. Default: 0.0.

    Example:
        >>> converter = ohmtorch.SinglePairConductanceConverter(g_max=20)
        >>> converter.convert_to_conductances(torch.tensor([[1.0, -0.5]]))[0]
        [tensor([[20.,  0.]]), tensor([[ 0., 10.]])]
    """

    g_max: _MaxConductance = 25.0
    g_min: _MinConductance = 0.0

    @property
    def f_lst(self) -> list[float]:
        """The significance of the only pair."""
        return [1.0]


class NPairConductanceConverter(_PairConverter):
    """Stores each weight w in several pairs of devices with the significances fₖ:

        w = Σₖ fₖ·(gₖ⁺ − gₖ⁻)/C,  C = (g_max − g_min)·Σₖ fₖ/max|W|,

    where W holds the weights of the tile. A pair is used only once the pairs before it have
    reached `g_max` (Mackin et al., Nat. Commun. 13:3765, 2022).

    Attributes:
        f_lst: Significance of each pair. Unit: none. Required.
        g_max: Largest target conductance of a device. Unit: µS. Default: 25.0.
        g_min: Smallest target conductance of a device. Unit: µS. Default: 0.0.

    Example:
        >>> converter = ohmtorch.NPairConductanceConverter(f_lst=[1, 2, 4])
        >>> len(converter.convert_to_conductances(torch.ones(2, 3))[0])
        6
    """

    f_lst: _Significances
    g_max: _MaxConductance = 25.0
    g_min: _MinConductance = 0.0


class DualPairConductanceConverter(NPairConductanceConverter):
    """An `NPairConductanceConverter` with exactly two pairs.

    Raises:
        ConfigError: If `f_lst` does not have two entries.

    Example:
        >>> converter = ohmtorch.DualPairConductanceConverter(f_lst=[1, 3])
        >>> [g.item() for g in converter.convert_to_conductances(torch.ones(1, 1))[0]]
        [25.0, 0.0, 25.0, 0.0]
    """

    def check(self) -> None:
        super().check()
        self.require(len(self.f_lst) == 2, f"f_lst should have two factors, not {self.f_lst}")


class CustomPairConductanceConverter(_PairConverter):
    """Stores each weight in pairs of devices, whose conductances are interpolated in tables.

    The points of each table are evenly spaced from −max|W| to max|W|, where W holds the weights of
    the tile. A weight is proportional to Σₖ fₖ·(gₖ⁺ − gₖ⁻), with the significances fₖ
    (Mackin et al., Nat. Commun. 13:3765, 2022).

    Attributes:
        f_lst: Significance of each pair. Unit: none. Required.
        g_lst: One table for each device, all of one length, in the order g⁺, g⁻ for each pair.
            Unit: µS. Required.
        g_max: Largest target conductance of a device. Unit: µS. Default: 25.0.
        g_min: Smallest target conductance of a device. Unit: µS. Default: 0.0.
        invertibility_test: Require that five evenly spaced weights from −1 to 1 are recovered
            from their conductances within 1e-4. Unit: none. Default: True.

    Raises:
        ConfigError: If the tables do not match `f_lst`, go below `g_min` or fail the test.

    Example:
        >>> converter = ohmtorch.CustomPairConductanceConverter([1], [[0, 10, 20], [20, 10, 0]])
        >>> converter.convert_to_conductances(torch.tensor([[1.0, 0.0]]))[0]
        [tensor([[20., 10.]]), tensor([[ 0., 10.]])]
    """

    f_lst: _Significances
    g_lst: list[Annotated[list[NonNegative], MinLen(2)]]
    g_max: _MaxConductance = 25.0
    g_min: _MinConductance = 0.0
    invertibility_test: bool = True

    def _compute_full_scale(self) -> float:
        return max(
            abs(self.convert_back_to_weights(list(conductances), {"scale_ratio": 1}))
            for conductances in zip(*self.g_lst, strict=True)
        )

    def split(self, weight: Quantity, params: dict[str, Quantity]) -> list[Quantity]:
        position = 0.5 + weight * params["scale_ratio"] * (0.5 / self._compute_full_scale())
        return [interpolate(table, position) for table in self.g_lst]

    def check(self) -> None:
        super().check()
        table_lengths = {len(table) for table in self.g_lst}
        self.require(
            len(self.g_lst) == 2 * len(self.f_lst) and len(table_lengths) == 1,
            "g_lst should have two tables for each factor of f_lst, all of one length",
        )
        min_conductance = min(min(table) for table in self.g_lst)
        self.require(min_conductance >= self.g_min - 1e-6, "g_lst goes below g_min")
        self.require(self._compute_full_scale() > 0, "the tables of g_lst cancel each other")
        weights = torch.linspace(-1, 1, 5, device="cpu")
        error = self.convert_back_to_weights(*self.convert_to_conductances(weights)) - weights
        self.require(
            not self.invertibility_test or error.abs().max() <= 1e-4,
            f"invertibility_test: g_lst misses the weights {weights.tolist()} by {error.tolist()}",
        )


class SingleDeviceConductanceConverter(CellwiseConverter):
    """Stores each weight w in one device:

        g = g_min + C·(w − min W),  C = (g_max − g_min)/(max W − min W),

    where W holds the weights of the tile.

    Attributes:
        g_max: Conductance of the largest weight. Unit: µS. Default: 88.199997.
        g_min: Conductance of the smallest signed weight. Unit: µS. Default: 9.0.

    Example:
        >>> converter = ohmtorch.SingleDeviceConductanceConverter(g_max=30, g_min=10)
        >>> converter.convert_to_conductances(torch.tensor([[-1.0, 0.0, 1.0]]))[0]
        [tensor([[10., 20., 30.]])]
    """

    g_max: Annotated[Positive, none_means(88.199997)] = 88.199997
    g_min: Annotated[NonNegative, none_means(9.0)] = 9.0

    def scaling(self, min_weight: Quantity, max_weight: Quantity) -> dict[str, Quantity]:
        weight_range = maximum(max_weight - min_weight, _MIN_WEIGHT_RANGE)
        return {"scale_ratio": (self.g_max - self.g_min) / weight_range, "min": min_weight}

    def split(self, weight: Quantity, params: dict[str, Quantity]) -> list[Quantity]:
        return [self.g_min + params["scale_ratio"] * (weight - params["min"])]

    def convert_back_to_weights(
        self, conductances: list[Quantity], params: dict[str, Quantity]
    ) -> Quantity:
        return (conductances[0] - self.g_min) / params["scale_ratio"] + params["min"]


class FusionConductanceConverter(BaseConductanceConverter, Settings):
    """Stores the magnitude of each weight w in one device, as g = g_max·|w|/max|row|.

    A row holds the weights of one output. The inverse conversion restores the original signs, and
    multiplies each row by the slope of a least-squares fit to the original weights.

    Attributes:
        g_max: Conductance of the largest magnitude in each row, from 10 to 40. Unit: µS.
            Default: 40.0.

    Example:
        >>> converter = ohmtorch.FusionConductanceConverter()
        >>> converter.convert_to_conductances(torch.tensor([[-1.0, 0.5]]))[0]
        [tensor([[40., 20.]])]
    """

    g_max: Annotated[float, Ge(10), Le(40), none_means(40.0)] = 40.0

    def convert_to_conductances(self, weights: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        magnitudes = weights.detach().abs()
        row_max = magnitudes.amax(1, keepdim=True).clamp(min=_MIN_WEIGHT_RANGE)
        return [self.g_max * magnitudes / row_max], {"original_weights": weights.detach().clone()}

    def convert_back_to_weights(
        self, conductances: list[Tensor], params: dict[str, Tensor]
    ) -> Tensor:
        original_weights = params["original_weights"]
        signed = conductances[0] * original_weights.sign()
        centered = signed - signed.mean(1, keepdim=True)
        sum_of_squares = centered.square().sum(1, keepdim=True)
        slope = (centered * original_weights).sum(1, keepdim=True) / sum_of_squares
        # The fit is undefined for a constant row.
        nominal_slope = original_weights.abs().amax(1, keepdim=True) / self.g_max
        return signed * slope.where(sum_of_squares > 1e-6, nominal_slope)
