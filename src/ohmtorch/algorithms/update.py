"""The settings of a pulsed update, and the kernel functions that turn a sample into pulses."""

import enum
import math
import operator
from typing import Annotated

from annotated_types import Ge, Le

from ohmtorch.config.base import Positive, Settings
from ohmtorch.config.dependencies import Dependency, declare_dependencies, require_flag
from ohmtorch.errors import ConfigError
from ohmtorch.readout.dac_adc import round_to_steps
from ohmtorch.readout.parameters import to_bin_width
from ohmtorch.tracing.ops import Quantity, ceil, clamp, minimum, rint, sqrt, where
from ohmtorch.tracing.random import RandomStream

MAX_TRAIN_LENGTH = 10_000


class PulseType(enum.Enum):
    """Determines how many pulses a cell receives for one sample.

    L is the train length; p and q are the firing probabilities of the cell's column and row.

    Attributes:
        NONE: No pulses. The update is exact, and the device is replaced by an ideal one.
        STOCHASTIC_COMPRESSED: One pulse for each of the L time slots in which both lines fire.
        STOCHASTIC: The same as `STOCHASTIC_COMPRESSED`.
        NONE_WITH_DEVICE: No pulses. Each sample's update is exact, and the result is clipped to
            the cell's bounds.
        MEAN_COUNT: round(round(L·p)·round(L·q)/L) pulses.
        DETERMINISTIC_IMPLICIT: round(L·p·q) pulses.

    Example:
        >>> ohmtorch.UpdateParameters(pulse_type="MeanCount").pulse_type
        <PulseType.MEAN_COUNT: 'MeanCount'>
    """

    NONE = "None"
    STOCHASTIC_COMPRESSED = "StochasticCompressed"
    STOCHASTIC = "Stochastic"
    NONE_WITH_DEVICE = "NoneWithDevice"
    MEAN_COUNT = "MeanCount"
    DETERMINISTIC_IMPLICIT = "DeterministicImplicit"


EXACT_PULSE_TYPES = PulseType.NONE, PulseType.NONE_WITH_DEVICE


def require_pulse_trains(fields: str, prefix: str = "", excluded_fields: str = "") -> Dependency:
    """Declare that `fields` have no effect if the `UpdateParameters` at `prefix` are exact."""
    get_pulse_type = operator.attrgetter(prefix + "pulse_type")
    return Dependency(
        fields,
        prefix + "pulse_type",
        lambda settings: get_pulse_type(settings) not in EXACT_PULSE_TYPES,
        "choose a pulse_type other than NONE and NONE_WITH_DEVICE",
        excluded_fields,
    )


class UpdateParameters(Settings):
    """Settings of the pulsed outer-product update.

    A sample with input x and error d becomes a train of time slots on each line. In each slot
    column j fires with a probability proportional to |x_j|, and row i with one proportional to
    |d_i|. A cell receives a pulse when both fire, so its mean change is -η·d_i·x_j at learning
    rate η, as long as no probability exceeds 1.

    Gokmen and Vlasov, Front. Neurosci. 10:333, 2016. The two management options are from
    Front. Neurosci. 11:538, 2017.

    Attributes:
        desired_bl: The train length, or its maximum under `update_bl_management`. Unit: time
            slots. Default: 31.
        fixed_bl: If False, and `update_bl_management` is off, the train is extended beyond
            `desired_bl` when the learning rate needs it. Unit: none. Default: True.
        pulse_type: How the line probabilities become pulses. Unit: none.
            Default: PulseType.STOCHASTIC_COMPRESSED.
        res: Bin width to which probabilities are rounded, except under `DETERMINISTIC_IMPLICIT`.
            A value above 1 is a number of bins; one that is not positive disables rounding.
            Unit: probability. Default: 0.0.
        x_res_implicit: As `res`, for the columns under `DETERMINISTIC_IMPLICIT`. Unit:
            probability. Default: 0.0.
        d_res_implicit: As `res`, for the rows under `DETERMINISTIC_IMPLICIT`. Unit: probability.
            Default: 0.0.
        d_sparsity: A diagnostic option of aihwkit, which changes no result. Unit: none.
            Default: False.
        sto_round: Whether probabilities are rounded to their bins stochastically. Unit: none.
            Default: False.
        update_bl_management: Whether each sample uses the shortest train that can represent its
            largest update. Implies `update_management`. Unit: none. Default: True.
        update_management: Whether each sample's row and column probabilities are rescaled to
            equal maxima. Unit: none. Default: True.
        um_grad_scale: Factor on the largest error in both management options. Unit: none.
            Default: 1.0.

    Example:
        >>> config = ohmtorch.RPUConfig(ohmtorch.ConstantStepDevice())
        >>> config.update = ohmtorch.UpdateParameters(desired_bl=10)
        >>> config.update.is_stochastic
        True
    """

    desired_bl: Annotated[int, Ge(1), Le(MAX_TRAIN_LENGTH)] = 31
    fixed_bl: bool = True
    pulse_type: PulseType = PulseType.STOCHASTIC_COMPRESSED
    res: float = 0.0
    x_res_implicit: float = 0.0
    d_res_implicit: float = 0.0
    d_sparsity: bool = False
    sto_round: bool = False
    update_bl_management: bool = True
    update_management: bool = True
    um_grad_scale: Positive = 1.0

    limit_fields = "res", "x_res_implicit", "d_res_implicit"
    field_dependencies = declare_dependencies(
        # The owner declares `desired_bl`, because a buffered rule also uses it as a limit.
        require_pulse_trains("*", excluded_fields="pulse_type desired_bl d_sparsity"),
        Dependency(
            "res",
            "pulse_type",
            lambda update: not update.is_implicit,
            "set x_res_implicit and d_res_implicit",
        ),
        Dependency(
            "x_res_implicit d_res_implicit",
            "pulse_type",
            lambda update: update.is_implicit,
            "set res, or pulse_type = DETERMINISTIC_IMPLICIT",
        ),
        Dependency(
            "sto_round",
            "pulse_type res x_res_implicit d_res_implicit",
            lambda update: update.get_bin_width(True) or update.get_bin_width(False),
            "set the bin width of this pulse_type above 0",
        ),
        require_flag(
            "fixed_bl update_management", "update_bl_management", False, replaces_value=True
        ),
        Dependency(
            "um_grad_scale",
            "update_management update_bl_management",
            lambda update: update.is_managed,
            "enable one of the two",
        ),
    )

    @property
    def is_implicit(self) -> bool:
        """Whether `pulse_type` is `DETERMINISTIC_IMPLICIT`."""
        return self.pulse_type is PulseType.DETERMINISTIC_IMPLICIT

    @property
    def is_stochastic(self) -> bool:
        """Whether `pulse_type` draws random pulse trains."""
        return self.pulse_type in (PulseType.STOCHASTIC, PulseType.STOCHASTIC_COMPRESSED)

    @property
    def is_managed(self) -> bool:
        """Whether the probabilities depend on a sample's largest input and largest error."""
        return self.update_management or self.update_bl_management

    @property
    def can_extend_trains(self) -> bool:
        """Whether a train can be longer than `desired_bl`."""
        return not (self.fixed_bl or self.update_bl_management)

    def get_bin_width(self, is_column: bool) -> float:
        """Look up the bin width of the probabilities.

        Args:
            is_column: True for the columns, False for the rows.

        Returns:
            The bin width, or 0 if the probabilities are not rounded.
        """
        implicit_width = self.x_res_implicit if is_column else self.d_res_implicit
        return to_bin_width(implicit_width if self.is_implicit else self.res)

    def compute_max_train_length(self, pulse_rate: float) -> int:
        """Bound the train length.

        Args:
            pulse_rate: The learning rate divided by the granularity.

        Returns:
            An upper bound on the number of time slots.

        Raises:
            ConfigError: If the train would be longer than 10000 slots.
        """
        length = self.desired_bl
        if self.can_extend_trains:
            length = max(length, math.ceil(pulse_rate) + 1)
        if length > MAX_TRAIN_LENGTH + 1:
            raise ConfigError(
                f"with fixed_bl=False this rate needs trains of {length - 1} slots; "
                f"the limit is {MAX_TRAIN_LENGTH}"
            )
        return length

    def plan_train(
        self, rate: Quantity, granularity: Quantity, x_abs_max: Quantity, d_abs_max: Quantity
    ) -> tuple[Quantity, Quantity, Quantity]:
        """Compute one sample's train length L, and the gains that turn x and d into probabilities.

        With both management options, and L₀ = `desired_bl`, α = `um_grad_scale`:

            κ = η·α·X·D/g,  L = min(⌈κ⌉, L₀),  c = √(η/(g·L)),  ρ = √(X/(α·D·min(1, L₀/κ)))

        Args:
            rate: The learning rate η.
            granularity: The weight change g of one pulse.
            x_abs_max: The largest input magnitude X.
            d_abs_max: The largest error magnitude D.

        Returns:
            L, the column gain c/ρ, and the row gain c·ρ. L is 0 if κ is 0.
        """
        max_length = float(self.desired_bl)
        d_abs_max = self.um_grad_scale * d_abs_max
        pulse_rate = rate / granularity
        required_length = pulse_rate * x_abs_max * d_abs_max
        length = max_length
        if self.update_bl_management:
            length = minimum(ceil(required_length), max_length)
        gain = sqrt(pulse_rate / length)
        if self.can_extend_trains:
            length = where(pulse_rate > max_length, ceil(pulse_rate), max_length)
            gain = minimum(gain, 1.0)
        balance = 1.0
        if self.is_managed:
            balance = sqrt(x_abs_max / (d_abs_max * minimum(max_length / required_length, 1.0)))
        return where(required_length > 0.0, length, 0.0), gain / balance, gain * balance

    def compute_probability(
        self, value: Quantity, gain: Quantity, is_column: bool, draw: RandomStream
    ) -> Quantity:
        """Compute a line's probability to fire in one time slot.

        Args:
            value: The line's input or error.
            gain: The line's gain from `plan_train`.
            is_column: True for an input, False for an error.
            draw: Random numbers for `sto_round`.

        Returns:
            The probability, with the sign of `value`.
        """
        bin_width = self.get_bin_width(is_column)
        probability = value * gain
        if bin_width:
            bin_index = round_to_steps(probability, bin_width, draw if self.sto_round else None)
            probability = bin_index * bin_width
        return clamp(probability, -1.0, 1.0)

    def count_pulses(self, length: Quantity, p: Quantity, q: Quantity) -> Quantity:
        """Compute a cell's pulse count under `MEAN_COUNT` or `DETERMINISTIC_IMPLICIT`.

        Args:
            length: The train length.
            p: The signed probability of one of the cell's lines.
            q: The signed probability of its other line.

        Returns:
            The number of pulses, as a float.
        """
        if self.pulse_type is PulseType.MEAN_COUNT:
            pulse_count = rint(rint(length * abs(q)) * rint(length * abs(p)) / length)
        else:
            pulse_count = rint(length * abs(q) * abs(p))
        return where(length > 0.0, pulse_count, 0.0)
