"""The base of all devices that are written by pulses."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated

import torch
from annotated_types import Ge, Le

from ohmtorch.config.base import NonNegative, Positive, Probability, Seed
from ohmtorch.config.dependencies import declare_dependencies, require_magnitude
from ohmtorch.devices.cell import CellValues
from ohmtorch.devices.drift import DriftParameter
from ohmtorch.devices.ideal import Device
from ohmtorch.errors import ConfigError
from ohmtorch.tracing.ops import Quantity, where
from ohmtorch.tracing.random import RandomStream

Asymmetry = Annotated[float, Ge(-1), Le(1)]

_OPPOSITE_WORDS = {"up": "down", "down": "up", "max": "min", "min": "max"}
_PERFECT_BIAS_RANGE_FACTOR = 100


def split_directions(
    gain: Quantity, imbalance: Quantity, asymmetry: float
) -> tuple[Quantity, Quantity]:
    """Return the up gain and the down gain.

    `imbalance` moves them in opposite directions. `asymmetry` reduces only one of them: the up
    gain if it is negative, and the down gain if it is positive.
    """
    up_gain = gain + imbalance + min(asymmetry, 0.0)
    down_gain = gain - imbalance - max(asymmetry, 0.0)
    return up_gain, down_gain


def invert_cell_values(cell: CellValues) -> None:
    """Mirror `cell` about weight 0: swap up and down, and negate bounds, slopes and references."""
    original_values = dict(vars(cell))
    for name, value in original_values.items():
        opposite_name = "_".join(_OPPOSITE_WORDS.get(word, word) for word in name.split("_"))
        is_signed = name.endswith("_bound") or name.startswith(("slope_", "reference"))
        sign = -1 if is_signed else 1
        setattr(cell, name, original_values.get(opposite_name, value) * sign)


class PulsedDevice(Device):
    """The base class of devices whose weight changes by one step for each pulse.

    A pulse changes the state w of a cell as follows, and the result is clipped to its bounds:

        up:    w += dwmin_up * f(w) * (1 + dw_min_std * n)
        down:  w -= dwmin_down * f(w) * (1 + dw_min_std * n)

    n is standard normal, and f is the device's `response`, which is 1 in this class. The steps
    dwmin_up and dwmin_down are drawn once for each cell around `dw_min`, and the bounds max_bound
    and min_bound around `w_max` and `w_min`. A field that ends in `_dtod` is the standard
    deviation of such a device-to-device variation.

    A custom model adds fields, and overrides `draw_cells` and `response`, or `step`.

    Attributes:
        dw_min: Mean weight change of one pulse, where the response is 1. Unit: normalized weight.
            Default: 0.001.
        dw_min_dtod: Device-to-device standard deviation of the step. Unit: fraction of `dw_min`.
            Default: 0.3.
        dw_min_dtod_log_normal: Draw the steps from a log-normal distribution with the median
            `dw_min`; `dw_min_dtod` then applies to the logarithm. Unit: none. Default: False.
        dw_min_std: Standard deviation of the pulse-to-pulse (cycle-to-cycle) noise. Unit:
            fraction of the step. Default: 0.3.
        up_down: Asymmetry of the steps: a positive value reduces the down step, and a negative
            value the up step. Unit: fraction of `dw_min`. Default: 0.0.
        up_down_dtod: Device-to-device standard deviation of a term that is added to the up step
            and subtracted from the down step. Unit: fraction of `dw_min`. Default: 0.01.
        w_max: Mean upper bound of the weight. Unit: normalized weight. Default: 0.6.
        w_max_dtod: Device-to-device standard deviation of the upper bound. Unit: fraction of
            `w_max`. Default: 0.3.
        w_min: Mean lower bound of the weight. Unit: normalized weight. Default: -0.6.
        w_min_dtod: Device-to-device standard deviation of the lower bound. Unit: fraction of
            `w_min`. Default: 0.3.
        enforce_consistency: Force the drawn steps to be positive, and the drawn bounds to enclose
            0. Unit: none. Default: True.
        corrupt_devices_prob: Probability that a cell is stuck at a random weight. Unit: none.
            Default: 0.0.
        corrupt_devices_range: Maximum magnitude of the weight of a stuck cell. Unit: normalized
            weight. Default: 0.1.
        perfect_bias: Give an analog bias column the nominal step and 100 times the nominal
            bounds. Unit: none. Default: False.
        lifetime_dtod: Device-to-device standard deviation of the lifetime. Unit: fraction of
            `lifetime`. Default: 0.0.
        diffusion_dtod: Device-to-device standard deviation of the diffusion. Unit: fraction of
            `diffusion`. Default: 0.0.
        reset: Mean weight after a reset, which is also the limit of decay. Unit: normalized
            weight. Default: 0.0.
        reset_dtod: Absolute device-to-device standard deviation of `reset`. Unit: normalized
            weight. Default: 0.0.
        reset_std: Standard deviation of the noise of each reset. Unit: normalized weight.
            Default: 0.01.
        drift: Power-law drift, which `drift_weights` applies. Unit: none. Default:
            DriftParameter().
        count_pulses: Count the pulses of each cell, for `get_pulse_counters`. Unit: none.
            Default: False.
        construction_seed: Seed of all device-to-device variations; 0 draws a seed from PyTorch's
            generator. Unit: none. Default: 0.

    Example:
        >>> from ohmtorch.vocabulary import exp, where
        >>> class SaturatingDevice(ohmtorch.PulsedDevice):
        ...     sharpness: float = 2.0
        ...
        ...     def response(self, w, up, cell):
        ...         return exp(-self.sharpness * where(up, w, -w))
        >>> tile = ohmtorch.AnalogTile(2, 3, ohmtorch.SingleRPUConfig(SaturatingDevice()))
        >>> tile.update(torch.randn(4, 3), torch.randn(4, 2))
    """

    dw_min: Positive = 0.001
    dw_min_dtod: NonNegative = 0.3
    dw_min_dtod_log_normal: bool = False
    dw_min_std: NonNegative = 0.3
    up_down: Asymmetry = 0.0
    up_down_dtod: NonNegative = 0.01
    w_max: NonNegative = 0.6
    w_max_dtod: NonNegative = 0.3
    w_min: Annotated[float, Le(0)] = -0.6
    w_min_dtod: NonNegative = 0.3
    enforce_consistency: bool = True
    corrupt_devices_prob: Probability = 0.0
    corrupt_devices_range: float = 0.1
    perfect_bias: bool = False
    lifetime_dtod: NonNegative = 0.0
    diffusion_dtod: NonNegative = 0.0
    reset: float = 0.0
    reset_dtod: NonNegative = 0.0
    reset_std: NonNegative = 0.01
    drift: DriftParameter = DriftParameter()
    count_pulses: bool = False
    construction_seed: Seed = 0

    field_dependencies = declare_dependencies(
        require_magnitude("dw_min_dtod_log_normal", "dw_min_dtod"),
        require_magnitude("mult_noise dw_min_std_add dw_min_std_slope", "dw_min_std"),
        require_magnitude("w_min_dtod", "w_min"),
        require_magnitude("w_max_dtod", "w_max"),
        require_magnitude("corrupt_devices_range", "corrupt_devices_prob"),
        require_magnitude("lifetime_dtod", "lifetime"),
        require_magnitude("diffusion_dtod", "diffusion"),
    )

    def draw_cells(self, cell: CellValues, draw: RandomStream) -> None:
        """Draw the per-cell values of this model, when a layer is built.

        Args:
            cell: Receives the values as attributes, which become hidden parameters. It already
                has `max_bound`, `min_bound`, `dwmin_up` and `dwmin_down`.
            draw: Its `normal()` and `uniform()` return tensors of the weight matrix's shape.
        """

    def check_cells(self, cell: CellValues) -> None:
        """Raise `ConfigError` if `draw_cells` did not assign a required value to `cell`."""

    def response(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        """Compute how the step depends on the state. This is a kernel function.

        Args:
            w: The state of the cell.
            up: True for an up pulse, and False for a down pulse.
            cell: The per-cell values.

        Returns:
            The factor f(w) on the cell's step.
        """
        return 1.0

    def mean_step(self, w: Quantity, up: Quantity, cell: CellValues) -> Quantity:
        """Compute the effect of one pulse without noise. This is a kernel function.

        Args:
            w: The state of the cell.
            up: True for an up pulse, and False for a down pulse.
            cell: The per-cell values.

        Returns:
            The signed change of the state, before clipping.
        """
        return where(up, cell.dwmin_up, -cell.dwmin_down) * self.response(w, up, cell)

    def step(self, w: Quantity, up: Quantity, cell: CellValues, draw: RandomStream) -> Quantity:
        """Compute the effect of one pulse with noise. This is a kernel function.

        Args:
            w: The state of the cell.
            up: True for an up pulse, and False for a down pulse.
            cell: The per-cell values.
            draw: Its `normal()` and `uniform()` return new random numbers for each pulse.

        Returns:
            The signed change of the state, before clipping.
        """
        mean = self.mean_step(w, up, cell)
        if not self.dw_min_std:
            return mean
        is_multiplicative = getattr(self, "mult_noise", True)
        noise_scale = mean if is_multiplicative else where(up, cell.dwmin_up, cell.dwmin_down)
        return mean + noise_scale * (self.dw_min_std * draw.normal())

    def granularity(self) -> float:
        """Return the typical step, by which algorithms convert a weight change to a pulse count."""
        return self.dw_min

    def check(self) -> None:
        super().check()
        self.require(self.granularity() > 0, "the granularity should be positive")

    def draw_bounds_and_steps(
        self, get_stream: Callable[[str], RandomStream], bias_column: bool
    ) -> SimpleNamespace:
        """Draw the per-cell values that all pulsed devices have.

        Args:
            get_stream: Returns the random stream with a given name.
            bias_column: Whether the last column holds the bias.

        Returns:
            A namespace with the tensors `max_bound`, `min_bound`, `dwmin_up` and `dwmin_down`.
        """
        draw = get_stream("steps")
        upper = self.w_max * (1 + self.w_max_dtod * draw.normal())
        lower = self.w_min * (1 + self.w_min_dtod * draw.normal())
        variation = self.dw_min_dtod * draw.normal()
        gain = variation.exp() if self.dw_min_dtod_log_normal else 1 + variation
        imbalance = self.up_down_dtod * draw.normal()
        up_gain, down_gain = split_directions(gain, imbalance, self.up_down)
        up_step = self.dw_min * up_gain
        down_step = self.dw_min * down_gain

        if self.enforce_consistency:
            up_step = up_step.abs()
            down_step = down_step.abs()
            max_bound = upper.maximum(lower).abs()
            min_bound = -lower.minimum(upper).abs()
        else:  # Crossed bounds collapse to their midpoint.
            midpoint = (upper + lower) / 2
            max_bound = upper.maximum(midpoint)
            min_bound = lower.minimum(midpoint)

        if self.corrupt_devices_prob:
            draw = get_stream("stuck")
            limit = abs(self.corrupt_devices_range)
            is_stuck = draw.uniform() < self.corrupt_devices_prob
            stuck_weight = torch.lerp(
                min_bound.clamp(min=-limit), max_bound.clamp(max=limit), draw.uniform()
            )
            max_bound = stuck_weight.where(is_stuck, max_bound)
            min_bound = stuck_weight.where(is_stuck, min_bound)
            up_step = up_step * ~is_stuck
            down_step = down_step * ~is_stuck

        if self.perfect_bias and bias_column:
            up_step[:, -1] = self.dw_min
            down_step[:, -1] = self.dw_min
            max_bound[:, -1] = _PERFECT_BIAS_RANGE_FACTOR * self.w_max
            min_bound[:, -1] = _PERFECT_BIAS_RANGE_FACTOR * self.w_min
        return SimpleNamespace(
            max_bound=max_bound, min_bound=min_bound, dwmin_up=up_step, dwmin_down=down_step
        )

    def draw_retention(self, get_stream: Callable[[str], RandomStream]) -> dict[str, Quantity]:
        """Draw the per-cell values of decay, diffusion, reset and drift.

        Args:
            get_stream: Returns the random stream with a given name.

        Returns:
            The values by the names of their hidden parameters.
        """

        def draw_variation(stream_name: str, std: float) -> Quantity:
            if not std:
                return torch.zeros((), device="cpu")
            return std * get_stream(stream_name).normal()

        lifetime = self.lifetime * (1 + draw_variation("lifetime", self.lifetime_dtod))
        diffusion = self.diffusion * (1 + draw_variation("diffusion", self.diffusion_dtod))
        return {
            "decay_scales": where(lifetime > 1, 1 - 1 / lifetime, 0.0) if self.lifetime else 1.0,
            "diffusion_rates": abs(diffusion),
            "reset_bias": self.reset + draw_variation("reset", self.reset_dtod),
            "drift_nu": self.drift.nu * (1 + draw_variation("drift", self.drift.nu_dtod)),
        }


def check_pulse_methods(device: object) -> None:
    """Raise `ConfigError` if an ideal device or a compound defines a method of a pulsed device."""
    if isinstance(device, PulsedDevice):
        return
    for name in "draw_cells", "response", "mean_step", "step":
        if callable(getattr(device, name, None)):
            raise ConfigError(
                f"{type(device).__name__}.{name} is never called; "
                "define it on a subclass of PulsedDevice"
            )


class ConstantStepDevice(PulsedDevice):
    """A device whose step does not depend on the weight.

    The response f of `PulsedDevice` is 1 (Gokmen and Vlasov, Front. Neurosci. 10:333, 2016).

    Example:
        >>> device = ohmtorch.ConstantStepDevice(dw_min=0.01, w_min=-1.0, w_max=1.0)
        >>> (device.w_max - device.w_min) / device.granularity()  # the number of states
        200.0
    """


class WriteNoiseDevice(PulsedDevice):
    """The base class of pulsed devices with write noise.

    Reads see the cell's state plus Gaussian noise that is redrawn at each write. The noise does
    not accumulate in the state.

    Attributes:
        write_noise_std: Standard deviation of the write noise. Unit: multiples of `dw_min`.
            Default: 0.0.
        apply_write_noise_on_set: Whether `set_weights` adds write noise too. Unit: none.
            Default: True.

    Example:
        >>> config = ohmtorch.SingleRPUConfig(ohmtorch.WriteNoiseDevice(write_noise_std=2.0))
        >>> tile = ohmtorch.AnalogTile(1, 1, config)
        >>> tile.set_weights(torch.zeros(1, 1))
        >>> tile.get_hidden_parameters()["persistent_weights"].item()
        0.0
        >>> tile.get_weights()[0].item() != 0
        True
    """

    write_noise_std: NonNegative = 0.0
    apply_write_noise_on_set: bool = True

    field_dependencies = declare_dependencies(
        require_magnitude("apply_write_noise_on_set", "write_noise_std")
    )
