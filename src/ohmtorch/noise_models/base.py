"""Base classes of the noise models, which describe programming error, drift and read noise."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ohmtorch.config.base import Settings
from ohmtorch.config.overrides import is_user_defined
from ohmtorch.config.serialization import Storable
from ohmtorch.errors import ConfigError, validate_range
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    CellwiseConverter,
    SinglePairConductanceConverter,
)
from ohmtorch.tracing.ops import Quantity
from ohmtorch.tracing.random import RandomStream


class BaseNoiseModel(Storable):
    """Base class of the models of programming error, drift and read noise.

    A subclass overrides `apply_programming_noise_to_conductance`,
    `apply_drift_noise_to_conductance` and optionally `generate_drift_coefficients`. These methods
    receive the conductances of one tile in µS, and may use any PyTorch operation.

    Args:
        g_converter: Maps weights to conductances. None selects `SinglePairConductanceConverter()`.

    Example:
        >>> class HalvingModel(ohmtorch.BaseNoiseModel):
        ...     def apply_programming_noise_to_conductance(self, g_target):
        ...         return g_target
        ...
        ...     def apply_drift_noise_to_conductance(self, g_prog, drift_noise_param, t_inference):
        ...         return g_prog / 2
        >>> HalvingModel().apply_noise(torch.tensor([[1.0, -0.5]]), t_inference=60.0)
        tensor([[ 0.5000, -0.2500]])
    """

    g_converter: Any = SinglePairConductanceConverter()
    #: If True, drift starts from the target weights, which are then the only drift parameter.
    drifts_from_target: ClassVar[bool] = False
    #: Whether the built-in drift reads the result of `generate_drift_coefficients`.
    uses_drift_coefficients: ClassVar[bool] = True

    def __init__(self, g_converter: BaseConductanceConverter | None = None) -> None:
        self.g_converter = g_converter or SinglePairConductanceConverter()

    def apply_programming_noise_to_conductance(self, g_target: Tensor) -> Tensor:
        """Add the programming error to target conductances.

        Args:
            g_target: Target conductances, in µS.

        Returns:
            The programmed conductances, in µS.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not implement apply_programming_noise_to_conductance"
        )

    def generate_drift_coefficients(self, g_target: Tensor) -> Tensor | None:
        """Draw the drift parameter of each device, once per programming.

        Args:
            g_target: Target conductances, in µS.

        Returns:
            The `drift_noise_param` of `apply_drift_noise_to_conductance`, such as the drift
            exponents, or None if the model needs none.
        """
        return None

    def apply_drift_noise_to_conductance(
        self, g_prog: Tensor, drift_noise_param: Tensor | None, t_inference: float
    ) -> Tensor:
        """Apply drift and read noise to programmed conductances.

        Args:
            g_prog: Programmed conductances, in µS.
            drift_noise_param: The result of `generate_drift_coefficients`.
            t_inference: Time since programming, in seconds.

        Returns:
            The conductances at `t_inference`, in µS.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not implement apply_drift_noise_to_conductance"
        )

    def check_time(self, t_inference: float) -> None:
        """Validate a drift time.

        Args:
            t_inference: Time since programming, in seconds.

        Raises:
            ArgumentError: If the time is negative, not finite or outside the model's range.
        """
        validate_range("t_inference", t_inference)

    @torch.no_grad()
    def apply_programming_noise(self, weights: Tensor) -> tuple[Tensor, list[Any]]:
        """Program the weights of one tile.

        Args:
            weights: Target weights, with the shape (outputs, inputs).

        Returns:
            The programmed weights, and the `drift_noise_parameters` of `apply_drift_noise`.
        """
        targets, params = self.g_converter.convert_to_conductances(weights)
        programmed = [self.apply_programming_noise_to_conductance(target) for target in targets]
        drift_parameters: list[Tensor | None]
        if self.drifts_from_target:
            drift_parameters = [weights.clone()]
        else:
            drift_parameters = [self.generate_drift_coefficients(target) for target in targets]
        return self.g_converter.convert_back_to_weights(programmed, params), drift_parameters

    @torch.no_grad()
    def apply_drift_noise(
        self, weights: Tensor, drift_noise_parameters: Sequence[Tensor | None], t_inference: float
    ) -> Tensor:
        """Apply drift and read noise to the programmed weights of one tile.

        The weights are converted to conductances again, so the largest one maps to full scale.

        Args:
            weights: Programmed weights, with the shape (outputs, inputs).
            drift_noise_parameters: The second result of `apply_programming_noise`.
            t_inference: Time since programming, in seconds.

        Returns:
            The weights at `t_inference`.

        Raises:
            ArgumentError: If `check_time` rejects `t_inference`.
        """
        self.check_time(t_inference)
        initial_weights = drift_noise_parameters[0] if self.drifts_from_target else weights
        conductances, params = self.g_converter.convert_to_conductances(initial_weights)
        if self.drifts_from_target:
            coefficients = conductances
        else:
            coefficients = drift_noise_parameters or [None] * len(conductances)
        drifted = [
            self.apply_drift_noise_to_conductance(conductance, coefficient, t_inference)
            for conductance, coefficient in zip(conductances, coefficients, strict=True)
        ]
        return self.g_converter.convert_back_to_weights(drifted, params)

    @torch.no_grad()
    def apply_noise(self, weights: Tensor, t_inference: float) -> Tensor:
        """Program and drift weights, without converting back to weights between the two steps.

        Layers do not call this method.

        Args:
            weights: Target weights, with the shape (outputs, inputs).
            t_inference: Time since programming, in seconds. 0 applies only the programming error.

        Returns:
            The weights at `t_inference`.

        Raises:
            ArgumentError: If `check_time` rejects `t_inference`.
        """
        self.check_time(t_inference)
        targets, params = self.g_converter.convert_to_conductances(weights)
        conductances = [self.apply_programming_noise_to_conductance(target) for target in targets]
        if t_inference:
            for index, target in enumerate(targets):
                initial = target if self.drifts_from_target else conductances[index]
                coefficients = self.generate_drift_coefficients(target)
                conductances[index] = self.apply_drift_noise_to_conductance(
                    initial, coefficients, t_inference
                )
        return self.g_converter.convert_back_to_weights(conductances, params)


class TraceableNoiseModel(BaseNoiseModel, Settings):
    """A noise model whose hooks `programmed`, `exponent` and `drifted` are kernel functions.

    They use only `ohmtorch.vocabulary`, so the same code runs on tensors and in fused kernels.
    """

    def programmed(self, target: Quantity, draw: RandomStream) -> Quantity:
        """The kernel function of `apply_programming_noise_to_conductance`.

        Args:
            target: Target conductance, in µS.
            draw: Source of random numbers.

        Returns:
            The programmed conductance, in µS.
        """
        raise NotImplementedError

    def exponent(self, target: Quantity, draw: RandomStream) -> Quantity:
        """The kernel function of `generate_drift_coefficients`.

        Args:
            target: Target conductance, in µS.
            draw: Source of random numbers.

        Returns:
            The drift exponent, or None if the model has none.
        """
        return None

    def drifted(
        self, initial: Quantity, exponent: Quantity, time: float, draw: RandomStream
    ) -> Quantity:
        """The kernel function of `apply_drift_noise_to_conductance`.

        Args:
            initial: Programmed conductance, or with `drifts_from_target` the target, in µS.
            exponent: The result of the method `exponent`.
            time: Time since programming, in seconds.
            draw: Source of random numbers.

        Returns:
            The conductance at `time`, including read noise, in µS.
        """
        raise NotImplementedError

    def apply_programming_noise_to_conductance(self, g_target: Tensor) -> Tensor:
        return self.programmed(g_target, _make_normal_stream(g_target))

    def generate_drift_coefficients(self, g_target: Tensor) -> Tensor | None:
        return self.exponent(g_target, _make_normal_stream(g_target))

    def apply_drift_noise_to_conductance(
        self, g_prog: Tensor, drift_noise_param: Tensor | None, t_inference: float
    ) -> Tensor:
        self.check_time(t_inference)
        draw = _make_normal_stream(g_prog)
        return self.drifted(g_prog, drift_noise_param, float(t_inference), draw)


class ConverterNoiseModel(TraceableNoiseModel):
    """A noise model that accepts any converter, and keeps `g_max` equal to `g_converter.g_max`.

    Subclasses declare both fields, because their positions among the arguments differ. Methods
    that access fields of a subclass therefore annotate `self` as `Any`.
    """

    def _get_default_g_max(self) -> float:
        return 25.0

    def apply_arguments(self: Any, arguments: Mapping[str, object]) -> None:
        """Apply or reject a `g_max` among `arguments`, which the converter's has overwritten."""
        g_max = arguments.get("g_max")
        if g_max is None or g_max == self.g_max:
            return
        self.require(
            "g_converter" not in arguments,
            f"g_max = {g_max} contradicts g_converter.g_max = {self.g_max}; set only one of them",
        )
        self.g_max = g_max

    def __post_init__(self: Any) -> None:
        g_max = self.g_max or self._get_default_g_max()
        # Assign even an existing converter, so that `__setattr__` copies its `g_max`.
        self.g_converter = self.g_converter or SinglePairConductanceConverter(g_max)
        self.check()

    def __setattr__(self, name: str, value: Any) -> None:
        is_initialized = vars(self).get("g_converter") and "g_max" in vars(self)
        super().__setattr__(name, value)
        if name == "g_converter" and "g_max" in vars(self):
            self.require(hasattr(value, "g_max"), "g_converter should have an attribute g_max")
            vars(self)["g_max"] = value.g_max
        elif name == "g_max" and is_initialized:
            converter = copy.copy(self.g_converter)  # Another model may share the converter.
            converter.g_max = value
            self.g_converter = converter

    @property
    def max_conductance(self) -> float:
        """The `g_max` of the converter, in µS."""
        return float(self.g_converter.g_max)


def check_overrides(model: BaseNoiseModel) -> None:
    """Raise `ConfigError` for a user-defined method whose result no layer would use."""
    name = type(model).__name__
    drift_methods = "apply_drift_noise", "apply_drift_noise_to_conductance", "drifted"
    has_custom_drift = is_user_defined(model, *drift_methods)
    has_custom_programming = is_user_defined(
        model, "apply_programming_noise", "apply_programming_noise_to_conductance", "programmed"
    )
    if is_user_defined(model, "apply_noise") and not (has_custom_drift or has_custom_programming):
        raise ConfigError(
            f"layers never call {name}.apply_noise; override "
            "apply_programming_noise_to_conductance and apply_drift_noise_to_conductance"
        )
    reads_coefficients = is_user_defined(model, "apply_programming_noise") or (
        not model.drifts_from_target and (model.uses_drift_coefficients or has_custom_drift)
    )
    if is_user_defined(model, "generate_drift_coefficients", "exponent") and not reads_coefficients:
        raise ConfigError(
            f"the drift of {name} does not read the result of generate_drift_coefficients or "
            "exponent; override apply_drift_noise_to_conductance, with drifts_from_target = False"
        )


def supports_fused_kernels(model: BaseNoiseModel) -> bool:
    """Whether the model and its converter can be traced into one kernel for all tiles.

    User-defined subclasses are excluded, because they may use any PyTorch operation.
    """
    converter = model.g_converter
    is_built_in = all(type(part).__module__.startswith("ohmtorch.") for part in (model, converter))
    return (
        is_built_in
        and isinstance(model, TraceableNoiseModel)
        and isinstance(converter, CellwiseConverter)
    )


def _make_normal_stream(conductances: Tensor) -> RandomStream:
    """Return a stream of standard normal tensors with the shape of `conductances`."""
    return RandomStream(lambda: torch.randn_like(conductances))
