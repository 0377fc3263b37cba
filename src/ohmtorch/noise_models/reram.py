"""Noise models of resistive memory (ReRAM)."""

import math
from typing import Annotated

import numpy as np
from annotated_types import Len, MinLen

from ohmtorch.config.base import NonNegative, Positive, none_means
from ohmtorch.config.dependencies import Dependency, declare_dependencies
from ohmtorch.errors import ArgumentError
from ohmtorch.noise_models.base import ConverterNoiseModel, TraceableNoiseModel
from ohmtorch.noise_models.conductance_mapping import (
    BaseConductanceConverter,
    SingleDeviceConductanceConverter,
)
from ohmtorch.noise_models.pcm import Coefficients
from ohmtorch.tracing.ops import Quantity, clamp, log, maximum, polynomial
from ohmtorch.tracing.random import RandomStream

_LinearCoefficients = Annotated[list[float], Len(2, 2)]


class ReRamWan2022NoiseModel(ConverterNoiseModel):
    """ReRAM whose conductance error grows with time (Wan et al., Nature 608, 2022).

    At each time t, the conductance is drawn again from its target g_T:

        g = max(0, g_T + σ_t(g_T/g_max)·ξ),

    where ξ is a standard normal and σ_t is a polynomial. Between the measured times, σ_t is linear
    in ln t. Programming and earlier times use the first polynomial, and a time after the last
    measurement raises `ArgumentError`. Set `g_max=40` to reproduce the measured device.

    Attributes:
        coeff_dic: Maps each measured time in seconds to the ascending coefficients of σ_t. None
            selects the fits for 1 second, 1 day and 2 days. Unit: µS. Default: None.
        g_converter: Maps weights to conductances. None selects
            `SinglePairConductanceConverter(g_max)`. Unit: none. Default: None.
        g_max: Largest target conductance, always equal to `g_converter.g_max`. None selects that
            value, or 25 without a converter. Unit: µS. Default: None.
        noise_scale: Factor on σ_t. Unit: none. Default: 1.0.
        coeff_g_max_reference: The `g_max` at which `coeff_dic` was measured. If it is set, σ_t is
            multiplied by `g_max / coeff_g_max_reference`. Unit: µS. Default: None.

    Example:
        >>> model = ohmtorch.ReRamWan2022NoiseModel(g_max=40)
        >>> model.apply_noise(torch.randn(4, 8), t_inference=86400).shape
        torch.Size([4, 8])
    """

    drifts_from_target = True
    uses_drift_coefficients = False

    coeff_dic: Annotated[dict[Positive, Coefficients], MinLen(1)] | None = None
    g_converter: BaseConductanceConverter | None = None
    g_max: Positive | None = None
    noise_scale: NonNegative = 1.0
    coeff_g_max_reference: Positive | None = None

    def __post_init__(self) -> None:
        self.coeff_dic = self.coeff_dic or {
            1.0: [0.348, 16.03, -43.853, 45.393, -16.815],
            86400.0: [0.701, 22.086, -50.773, 47.095, -16.458],
            172800.0: [0.782, 20.274, -43.507, 37.062, -11.934],
        }
        super().__post_init__()

    def check_time(self, t_inference: float) -> None:
        super().check_time(t_inference)
        assert self.coeff_dic is not None
        if t_inference > max(self.coeff_dic):
            raise ArgumentError(
                f"t_inference is {t_inference} s, but {type(self).__name__} was measured "
                f"from {min(self.coeff_dic):g} to {max(self.coeff_dic):g} s"
            )

    def _interpolate_coefficients(self, time: float) -> list[float]:
        assert self.coeff_dic is not None
        times = sorted(self.coeff_dic)
        fits = [self.coeff_dic[measured_time] for measured_time in times]
        coefficient_count = max(len(fit) for fit in fits)
        table = np.array([list(fit) + [0.0] * (coefficient_count - len(fit)) for fit in fits])
        log_time = math.log(max(time, times[0]))
        return [float(np.interp(log_time, np.log(times), column)) for column in table.T]

    def programmed(self, target: Quantity, draw: RandomStream) -> Quantity:
        return self.drifted(target, None, 0.0, draw)

    def drifted(
        self, initial: Quantity, exponent: Quantity, time: float, draw: RandomStream
    ) -> Quantity:
        g_max = self.max_conductance
        scale = self.noise_scale * g_max / (self.coeff_g_max_reference or g_max)
        std = scale * polynomial(self._interpolate_coefficients(time), initial * (1 / g_max))
        return maximum(initial + std * draw.normal(), 0.0)


class ReRamCMONoiseModel(TraceableNoiseModel):
    """Conductive-metal-oxide ReRAM, with one device per weight (Falcone et al., arXiv:2502.04524).

    With the target g_T, the time t in seconds and independent standard normals ξ:

        programmed:  g_P = g_T + (c₀ + c₁·g_T)·ξ
        relaxed:     g_D = g_P + m·ln t + (s₁ + s₀·ln t)·ξ
        read:        g = g_D + K·log₁₀(g_D)·√ln((t + t_read)/(2·t_read))·ξ

    The result is clipped to the range from `g_min` to `g_max`. At t = 0 it is g_P, not clipped.

    Attributes:
        coeff_dict: Maps each acceptance range to [c₀, c₁]. None selects the fits for 0.2 and 2
            percent. Unit: µS for c₀, none for c₁. Default: None.
        g_max: Conductance of the largest weight. Unit: µS. Default: 88.199997.
        g_min: Conductance of the smallest signed weight. Unit: µS. Default: 9.0.
        prog_noise_scale: Factor on the programming error. Unit: none. Default: 1.0.
        read_noise_scale: Factor on the read noise. Unit: none. Default: 1.0.
        drift_scale: Factor on the relaxation g_D − g_P. Unit: none. Default: 1.0.
        decay_dict: `{"mean": [m], "std": [s₀, s₁]}`. None selects the published fit. Unit: µS.
            Default: None.
        read_dict: `{"K": K, "t_read": t_read}`. None selects the published fit. Unit: µS for K,
            s for t_read. Default: None.
        acceptance_range: Tolerance of the programming loop, a key of `coeff_dict`. The default
            selects the smallest key. Unit: percent. Default: 0.02.

    Example:
        >>> model = ohmtorch.ReRamCMONoiseModel(acceptance_range=2.0)
        >>> model.apply_noise(torch.randn(4, 8), t_inference=3600).shape
        torch.Size([4, 8])
    """

    coeff_dict: Annotated[dict[Positive, _LinearCoefficients], MinLen(1)] | None = None
    g_max: Annotated[Positive, none_means(88.199997)] = 88.199997
    g_min: Annotated[NonNegative, none_means(9.0)] = 9.0
    prog_noise_scale: NonNegative = 1.0
    read_noise_scale: NonNegative = 1.0
    drift_scale: NonNegative = 1.0
    decay_dict: dict[str, list[float]] | None = None
    read_dict: dict[str, NonNegative] | None = None
    acceptance_range: Positive = 0.02

    uses_drift_coefficients = False
    field_dependencies = declare_dependencies(
        Dependency(
            "acceptance_range",
            "coeff_dict",
            lambda model: model.acceptance_range in model.coeff_dict,
            "choose a key of coeff_dict",
        ),
    )

    def __post_init__(self) -> None:
        self.coeff_dict = self.coeff_dict or {
            0.2: [0.00081107, 0.00106879],
            2.0: [0.0112185391, 0.01129027418],
        }
        self.decay_dict = self.decay_dict or {
            "mean": [-0.08900206],
            "std": [0.04201137, 0.41183342],
        }
        self.read_dict = self.read_dict or {"K": 0.0277316483, "t_read": 1e-6}
        self.check()

    @property
    def g_converter(self) -> SingleDeviceConductanceConverter:
        """The converter for the range from `g_min` to `g_max`."""
        return SingleDeviceConductanceConverter(self.g_max, self.g_min)

    def check(self) -> None:
        self.g_converter.check()
        assert self.decay_dict is not None and self.read_dict is not None
        self.require(
            {key: len(values) for key, values in self.decay_dict.items()} == {"mean": 1, "std": 2},
            "decay_dict should hold one number under 'mean' and two under 'std'",
        )
        self.require(
            self.read_dict.keys() == {"K", "t_read"} and self.read_dict["t_read"],
            "read_dict should hold 'K' and a positive 't_read'",
        )

    def programmed(self, target: Quantity, draw: RandomStream) -> Quantity:
        assert self.coeff_dict is not None
        default_coefficients = self.coeff_dict[min(self.coeff_dict)]
        coefficients = self.coeff_dict.get(self.acceptance_range, default_coefficients)
        return target + self.prog_noise_scale * polynomial(coefficients, target) * draw.normal()

    def drifted(
        self, initial: Quantity, exponent: Quantity, time: float, draw: RandomStream
    ) -> Quantity:
        if not time:
            return initial
        assert self.decay_dict is not None and self.read_dict is not None
        (mean_slope,) = self.decay_dict["mean"]
        std_slope, std_intercept = self.decay_dict["std"]
        log_time = math.log(time)
        relaxation = mean_slope * log_time + (std_intercept + std_slope * log_time) * draw.normal()
        relaxed = initial + self.drift_scale * relaxation
        t_read = self.read_dict["t_read"]
        time_factor = math.sqrt(math.log(max(1.0, (time + t_read) / (2 * t_read))))
        noise_scale = self.read_noise_scale * self.read_dict["K"] * time_factor / math.log(10)
        read_noise = noise_scale * log(maximum(relaxed, 1e-7)) * draw.normal()
        return clamp(relaxed + read_noise, self.g_min, self.g_max)
