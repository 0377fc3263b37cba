"""Noise models of phase-change memory (PCM), whose conductance decays as a power of time."""

import itertools
import math
from typing import Annotated, Any, Literal, NamedTuple

from annotated_types import MinLen

from ohmtorch.config.base import NonNegative, Positive
from ohmtorch.noise_models.base import ConverterNoiseModel
from ohmtorch.noise_models.conductance_mapping import BaseConductanceConverter
from ohmtorch.tracing.ops import Quantity, clamp, exp, log, maximum, minimum, polynomial, where
from ohmtorch.tracing.random import RandomStream

#: The coefficients of a polynomial, in ascending order.
Coefficients = Annotated[list[float], MinLen(1)]


class _PowerLawNoiseModel(ConverterNoiseModel):
    """Implements the equations of `PCMLikeNoiseModel`. Subclasses supply the fits and the fields.

    The argument `g_relative` of the fits is a conductance divided by `g_max`.
    """

    def _compute_programming_std(self: Any, g_relative: Quantity) -> Quantity:
        reference_g_max = self.prog_coeff_g_max_reference or self.max_conductance
        return polynomial(self.prog_coeff, g_relative) * (self.max_conductance / reference_g_max)

    def _compute_relative_read_std(self, g_relative: Quantity) -> Quantity:
        raise NotImplementedError

    def compute_exponent_moments(self, g_relative: Quantity) -> tuple[Quantity, Quantity]:
        """Evaluate the fit of the drift exponent.

        Args:
            g_relative: Conductance divided by `g_max`.

        Returns:
            The mean and the standard deviation of the exponent, before its sign is removed.
        """
        raise NotImplementedError

    def normalize_conductance(self, conductance: Quantity) -> Quantity:
        """Normalize a conductance for the fits.

        Args:
            conductance: In µS.

        Returns:
            `conductance / g_max`, but at least 1e-7, so that its logarithm is finite.
        """
        return maximum(conductance * (1 / self.max_conductance), 1e-7)

    def programmed(self: Any, target: Quantity, draw: RandomStream) -> Quantity:
        std = self.prog_noise_scale * self._compute_programming_std(
            self.normalize_conductance(target)
        )
        return maximum(target + std * draw.normal(), 0.0)

    def exponent(self: Any, target: Quantity, draw: RandomStream) -> Quantity:
        mean, std = self.compute_exponent_moments(self.normalize_conductance(target))
        return self.drift_scale * abs(mean + std * draw.normal())

    def drifted(
        self, initial: Quantity, exponent: Quantity, time: float, draw: RandomStream
    ) -> Quantity:
        return maximum(self.compute_unclamped_drift(initial, exponent, time, draw), 0.0)

    def compute_unclamped_drift(
        self: Any, initial: Quantity, exponent: Quantity, time: float, draw: RandomStream
    ) -> Quantity:
        """Apply drift and read noise, without clamping the result at 0.

        Args:
            initial: Programmed conductance, in µS.
            exponent: Drift exponent.
            time: Time since programming, in seconds.
            draw: Source of random numbers.

        Returns:
            The conductance at `time`, in µS. Read noise can make it negative.
        """
        decayed = initial * exp(exponent * -math.log1p(time / self.t_0))
        time_ratio = max(1.0, (time + self.t_0 + self.t_read) / (2 * self.t_read))
        noise_scale = self.read_noise_scale * math.sqrt(math.log(time_ratio))
        relative_std = noise_scale * self._compute_relative_read_std(
            self.normalize_conductance(initial)
        )
        return decayed * (1.0 + relative_std * draw.normal())


def _apply_default_programming_fit(
    model: Any, coefficients: list[float], reference_g_max: float
) -> None:
    """Set the fields `prog_coeff` and `prog_coeff_g_max_reference` if `prog_coeff` is None."""
    if model.prog_coeff is None:
        model.prog_coeff = list(coefficients)
        model.prog_coeff_g_max_reference = model.prog_coeff_g_max_reference or reference_g_max


class _MushroomCellNoiseModel(_PowerLawNoiseModel):
    """The fits to mushroom-type PCM cells, which two public models share."""

    def __post_init__(self) -> None:
        _apply_default_programming_fit(self, [0.26348, 1.965, -1.1731], reference_g_max=25.0)
        super().__post_init__()

    def compute_exponent_moments(self, g_relative: Quantity) -> tuple[Quantity, Quantity]:
        log_g = log(g_relative)
        mean = clamp(0.0244 - 0.0155 * log_g, 0.049, 0.1)
        std = clamp(-0.0059 - 0.0125 * log_g, 0.008, 0.045)
        return mean, std

    def _compute_relative_read_std(self, g_relative: Quantity) -> Quantity:
        return minimum(0.0088 * exp(-0.65 * log(g_relative)), 0.2)


class PCMLikeNoiseModel(_MushroomCellNoiseModel):
    """Phase-change memory (Nandakumar et al., ICECS 2019; Joshi et al., Nat. Commun. 11, 2020).

    With the target g_T, the time t since programming and independent standard normals ξ:

        programmed:      g_P = max(0, g_T + σ_P(g_T)·ξ)
        drift exponent:  ν = |m(g_T) + s(g_T)·ξ|
        drifted:         g_D = g_P·(1 + t/t_0)^−ν
        read:            g = max(0, g_D·(1 + q(g_P)·T·ξ)),  T² = ln((t + t_0 + t_read)/(2·t_read))

    The programming error σ_P, the exponent's mean m and standard deviation s, and the relative
    read noise q are fits to measurements, as functions of the conductance divided by `g_max`.

    Attributes:
        prog_coeff: Ascending coefficients of the programming error's standard deviation, as a
            polynomial in g/`g_max`. None selects the published fit. Unit: µS. Default: None.
        g_converter: Maps weights to conductances. None selects
            `SinglePairConductanceConverter(g_max)`. Unit: none. Default: None.
        g_max: Largest target conductance, always equal to `g_converter.g_max`. None selects that
            value, or 25 without a converter. Unit: µS. Default: None.
        t_read: Duration of one read. Unit: s. Default: 2.5e-7.
        t_0: Reference time of the drift: the age of a device when its programmed conductance is
            measured. Unit: s. Default: 20.0.
        prog_noise_scale: Factor on the programming error. Unit: none. Default: 1.0.
        read_noise_scale: Factor on the read noise. Unit: none. Default: 1.0.
        drift_scale: Factor on the drift exponent. Unit: none. Default: 1.0.
        prog_coeff_g_max_reference: The `g_max` at which `prog_coeff` was measured. The programming
            error is multiplied by `g_max` divided by this value. None selects the reference of the
            published fit, or `g_max` if `prog_coeff` is passed. Unit: µS. Default: None.

    Example:
        >>> model = ohmtorch.PCMLikeNoiseModel(g_max=25)
        >>> bool(model.apply_noise(torch.ones(32, 32), t_inference=86400).mean() < 0.8)
        True
    """

    prog_coeff: Coefficients | None = None
    g_converter: BaseConductanceConverter | None = None
    g_max: Positive | None = None
    t_read: Positive = 2.5e-7
    t_0: Positive = 20.0
    prog_noise_scale: NonNegative = 1.0
    read_noise_scale: NonNegative = 1.0
    drift_scale: NonNegative = 1.0
    prog_coeff_g_max_reference: Positive | None = None


class CustomDriftPCMLikeNoiseModel(_MushroomCellNoiseModel):
    """The model of `PCMLikeNoiseModel`, with drift exponents from a table of measurements.

    The mean and the standard deviation of the exponent are interpolated linearly in the target
    conductance (Li et al., Adv. Electron. Mater. 9, 2023).

    Attributes:
        custom_drift_model: Three lists of one length. "g_lst" holds ascending conductances that
            cover the converter's range. "nu_mean_lst" and "nu_std_lst" hold the exponent's mean
            and standard deviation at those conductances. Unit: µS for "g_lst". Required.
        prog_coeff: Ascending coefficients of the programming error's standard deviation, as a
            polynomial in g/`g_max`. None selects the published fit. Unit: µS. Default: None.
        g_converter: Maps weights to conductances. None selects
            `SinglePairConductanceConverter(g_max)`. Unit: none. Default: None.
        g_max: Largest target conductance, always equal to `g_converter.g_max`. None selects that
            value, or 25 without a converter. Unit: µS. Default: None.
        t_read: Duration of one read. Unit: s. Default: 2.5e-7.
        t_0: Reference time of the drift: the age of a device when its programmed conductance is
            measured. Unit: s. Default: 20.0.
        prog_noise_scale: Factor on the programming error. Unit: none. Default: 1.0.
        read_noise_scale: Factor on the read noise. Unit: none. Default: 1.0.
        drift_scale: Factor on the drift exponent. Unit: none. Default: 1.0.
        prog_coeff_g_max_reference: The `g_max` at which `prog_coeff` was measured. The programming
            error is multiplied by `g_max` divided by this value. None selects the reference of the
            published fit, or `g_max` if `prog_coeff` is passed. Unit: µS. Default: None.

    Raises:
        ConfigError: If `custom_drift_model` does not have that form.

    Example:
        >>> table = {"g_lst": [0, 25], "nu_mean_lst": [0.08, 0.03], "nu_std_lst": [0.03, 0.01]}
        >>> model = ohmtorch.CustomDriftPCMLikeNoiseModel(table)
    """

    custom_drift_model: dict[str, Annotated[list[float], MinLen(2)]]
    prog_coeff: Coefficients | None = None
    g_converter: BaseConductanceConverter | None = None
    g_max: Positive | None = None
    t_read: Positive = 2.5e-7
    t_0: Positive = 20.0
    prog_noise_scale: NonNegative = 1.0
    read_noise_scale: NonNegative = 1.0
    drift_scale: NonNegative = 1.0
    prog_coeff_g_max_reference: Positive | None = None

    def _interpolate_table(self, key: str, g_relative: Quantity) -> Quantity:
        """Interpolate as a sum of clamped ramps, which needs no indexing in a kernel."""
        values = self.custom_drift_model[key]
        points = zip(self.custom_drift_model["g_lst"], values, strict=True)
        result = values[0]
        for (left_g, left_value), (right_g, right_value) in itertools.pairwise(points):
            distance = clamp(g_relative * self.max_conductance, left_g, right_g) - left_g
            result = result + distance * ((right_value - left_value) / (right_g - left_g))
        return result

    def compute_exponent_moments(self, g_relative: Quantity) -> tuple[Quantity, Quantity]:
        mean = self._interpolate_table("nu_mean_lst", g_relative)
        std = self._interpolate_table("nu_std_lst", g_relative)
        return mean, std

    def check(self) -> None:
        tables = self.custom_drift_model
        table_lengths = {len(table) for table in tables.values()}
        self.require(
            tables.keys() == {"g_lst", "nu_mean_lst", "nu_std_lst"} and len(table_lengths) == 1,
            "custom_drift_model should have g_lst, nu_mean_lst and nu_std_lst, of one length",
        )
        points = tables["g_lst"]
        g_min = getattr(self.g_converter, "g_min", 0.0)
        g_max = self.max_conductance
        self.require(
            points == sorted(set(points)) and points[0] <= g_min and g_max <= points[-1],
            f"g_lst should ascend and cover the converter's {g_min} to {g_max} µS",
        )


class _PiecewiseFit(NamedTuple):
    """A function of r = g/g_max: a + b·ln r within limits below `threshold`, else a polynomial."""

    threshold: float
    log_coefficients: tuple[float, float]
    log_limits: tuple[float, float]
    polynomial_coefficients: tuple[float, ...]

    def __call__(self, g_relative: Quantity) -> Quantity:
        low_branch = clamp(polynomial(self.log_coefficients, log(g_relative)), *self.log_limits)
        is_low = g_relative < self.threshold
        return where(is_low, low_branch, polynomial(self.polynomial_coefficients, g_relative))


class _HermesFit(NamedTuple):
    g_max: float
    t_0: float
    prog_coeff: list[float]
    exponent_std: _PiecewiseFit
    relative_read_std: _PiecewiseFit


_HERMES_EXPONENT_MEAN = _PiecewiseFit(
    threshold=0.0945,
    log_coefficients=(-0.0182, -0.0387),
    log_limits=(0.072, 0.13),
    polynomial_coefficients=(0.0736, -0.0126, -0.0436),
)
#: The fits for each value of `num_devices`.
_HERMES_FITS = {
    1: _HermesFit(
        g_max=10.35,
        t_0=200.0,
        prog_coeff=[0.15781817, 2.32443916, -2.16310839, 0.68841818],
        exponent_std=_PiecewiseFit(
            threshold=0.3039,
            log_coefficients=(-0.0023, -0.012),
            log_limits=(0.0124, 0.04),
            polynomial_coefficients=(0.0104, 0.0116, -0.0165),
        ),
        relative_read_std=_PiecewiseFit(
            threshold=0.1591,
            log_coefficients=(0.0038, -0.0078),
            log_limits=(0.0179, 0.04),
            polynomial_coefficients=(0.0088, 0.0768, -0.1352, 0.0664),
        ),
    ),
    2: _HermesFit(
        g_max=20.7,
        t_0=300.0,
        prog_coeff=[0.16603222, 4.71806468, -8.48101252, 4.68961419],
        exponent_std=_PiecewiseFit(
            threshold=0.3055,
            log_coefficients=(-0.0057, -0.0117),
            log_limits=(0.0091, 0.04),
            polynomial_coefficients=(0.0073, 0.0093, -0.0118),
        ),
        relative_read_std=_PiecewiseFit(
            threshold=0.16,
            log_coefficients=(-0.0069, -0.0117),
            log_limits=(0.015, 0.04),
            polynomial_coefficients=(0.0123, 0.0211, -0.028, 0.0069),
        ),
    ),
}


class HermesNoiseModel(_PowerLawNoiseModel):
    """The PCM of IBM's HERMES chip (Le Gallo et al., Nat. Electron. 6:680, 2023).

    The equations are those of `PCMLikeNoiseModel`, with fits to measurements of that chip.

    Attributes:
        prog_coeff: Ascending coefficients of the programming error's standard deviation, as a
            polynomial in g/`g_max`. None selects the published fit. Unit: µS. Default: None.
        g_converter: Maps weights to conductances. None selects
            `SinglePairConductanceConverter(g_max)`. Unit: none. Default: None.
        num_devices: Selects the fits for 1 or 2 devices per polarity. One conductance per polarity
            is simulated in both cases. It is fixed after construction. Unit: none. Default: 2.
        g_max: Largest target conductance, always equal to `g_converter.g_max`. None selects that
            value, or the measured maximum: 10.35 for one device and 20.7 for two. Unit: µS.
            Default: None.
        t_read: Duration of one read. Unit: s. Default: 5.12e-7.
        t_0: Reference time of the drift. None selects 200 for one device and 300 for two. Unit: s.
            Default: None.
        prog_noise_scale: Factor on the programming error. Unit: none. Default: 1.0.
        read_noise_scale: Factor on the read noise. Unit: none. Default: 1.0.
        drift_scale: Factor on the drift exponent. Unit: none. Default: 1.0.
        prog_coeff_g_max_reference: The `g_max` at which `prog_coeff` was measured. The programming
            error is multiplied by `g_max` divided by this value. None selects the reference of the
            published fit, or `g_max` if `prog_coeff` is passed. Unit: µS. Default: None.

    Raises:
        ConfigError: If `g_max` exceeds the measured maximum.

    Example:
        >>> ohmtorch.HermesNoiseModel(num_devices=1).g_max
        10.35
    """

    prog_coeff: Coefficients | None = None
    g_converter: BaseConductanceConverter | None = None
    num_devices: Literal[1, 2] = 2
    g_max: Positive | None = None
    t_read: Positive = 5.12e-7
    t_0: Positive | None = None
    prog_noise_scale: NonNegative = 1.0
    read_noise_scale: NonNegative = 1.0
    drift_scale: NonNegative = 1.0
    prog_coeff_g_max_reference: Positive | None = None

    def __post_init__(self) -> None:
        fit = _HERMES_FITS[self.num_devices]
        _apply_default_programming_fit(self, fit.prog_coeff, fit.g_max)
        self.t_0 = self.t_0 or fit.t_0
        super().__post_init__()

    def __setattr__(self, name: str, value: object) -> None:
        changes_device_count = name == "num_devices" and vars(self).get(name, value) != value
        self.require(
            not changes_device_count,
            "num_devices cannot be changed, because it selects other defaults; create a new model",
        )
        super().__setattr__(name, value)

    def _get_default_g_max(self) -> float:
        return _HERMES_FITS[self.num_devices].g_max

    def compute_exponent_moments(self, g_relative: Quantity) -> tuple[Quantity, Quantity]:
        mean = _HERMES_EXPONENT_MEAN(g_relative)
        std = _HERMES_FITS[self.num_devices].exponent_std(g_relative)
        return mean, std

    def _compute_relative_read_std(self, g_relative: Quantity) -> Quantity:
        return _HERMES_FITS[self.num_devices].relative_read_std(g_relative)

    def check(self) -> None:
        limit = self._get_default_g_max()
        self.require(
            self.max_conductance <= limit, f"g_max should be at most the measured {limit} µS"
        )


class StateIndependentNoiseModel(_PowerLawNoiseModel):
    """The equations of `PCMLikeNoiseModel`, with drift that does not depend on the conductance.

    The drift exponent has a constant mean and standard deviation, and the relative read noise q
    is 1/`g_max`. By default the programming error is constant too.

    Attributes:
        g_converter: Maps weights to conductances. None selects
            `SinglePairConductanceConverter(g_max)`. Unit: none. Default: None.
        g_max: Largest target conductance, always equal to `g_converter.g_max`. None selects that
            value, or 25 without a converter. Unit: µS. Default: None.
        prog_coeff: Ascending coefficients of the programming error's standard deviation, as a
            polynomial in g/`g_max`. None selects a constant 0.2. Unit: µS. Default: None.
        prog_noise_scale: Factor on the programming error. Unit: none. Default: 1.0.
        drift_nu_mean: Mean of the drift exponent. Unit: none. Default: 0.1.
        drift_nu_std: Standard deviation of the drift exponent between devices. Unit: none.
            Default: 0.05.
        drift_scale: Factor on the drift exponent. Unit: none. Default: 1.0.
        read_noise_scale: Factor on the read noise. Unit: none. Default: 1.0.
        t_read: Duration of one read. Unit: s. Default: 2.5e-7.
        t_0: Reference time of the drift: the age of a device when its programmed conductance is
            measured. Unit: s. Default: 20.0.

    Example:
        >>> model = ohmtorch.StateIndependentNoiseModel(
        ...     prog_noise_scale=0, read_noise_scale=0, drift_nu_std=0
        ... )
        >>> model.apply_noise(torch.ones(1, 1), t_inference=1980)  # 100 ** -0.1
        tensor([[0.6310]])
    """

    g_converter: BaseConductanceConverter | None = None
    g_max: Positive | None = None
    prog_coeff: Coefficients | None = None
    prog_noise_scale: NonNegative = 1.0
    drift_nu_mean: float = 0.1
    drift_nu_std: NonNegative = 0.05
    drift_scale: NonNegative = 1.0
    t_0: Positive = 20.0
    read_noise_scale: NonNegative = 1.0
    t_read: Positive = 2.5e-7

    def __post_init__(self) -> None:
        self.prog_coeff = self.prog_coeff or [0.2, 0.0, 0.0]
        super().__post_init__()

    def _compute_programming_std(self, g_relative: Quantity) -> Quantity:
        assert self.prog_coeff is not None
        return polynomial(self.prog_coeff, g_relative)

    def compute_exponent_moments(self, g_relative: Quantity) -> tuple[Quantity, Quantity]:
        return self.drift_nu_mean, self.drift_nu_std

    def _compute_relative_read_std(self, g_relative: Quantity) -> Quantity:
        return 1 / self.max_conductance
