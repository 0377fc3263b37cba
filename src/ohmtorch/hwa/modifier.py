"""Weight modifiers: the noise, quantization and drop-connect of hardware-aware training."""

import enum
from typing import Annotated

from ohmtorch.config.base import NonNegative, Positive, Probability, Settings, none_means
from ohmtorch.config.dependencies import (
    Dependency,
    declare_dependencies,
    require_flag,
    require_magnitude,
)
from ohmtorch.noise_models.pcm import Coefficients, PCMLikeNoiseModel
from ohmtorch.readout.parameters import to_bin_width
from ohmtorch.tracing.context import ElementContext
from ohmtorch.tracing.ops import Quantity, clamp, polynomial, rint, tanh, where
from ohmtorch.tracing.random import RandomStream


class WeightModifierType(enum.Enum):
    """The perturbation that a weight modifier applies to each weight w.

    n is standard normal. w_max is the maximum absolute weight of the tile, or of the tile's row in
    the per-channel types.

    Attributes:
        NONE: No perturbation, except for `pdrop`.
        COPY: The same as `NONE`.
        DROP_CONNECT: Only `pdrop` applies.
        DISCRETIZE: Round to multiples of `2 * w_max * res`.
        DISCRETIZE_PER_CHANNEL: `DISCRETIZE` with a w_max for each row.
        ADD_NORMAL: `w + std_dev * w_max * n`.
        ADD_NORMAL_PER_CHANNEL: `ADD_NORMAL` with a w_max for each row.
        DISCRETIZE_ADD_NORMAL: `DISCRETIZE`, and then `ADD_NORMAL`.
        DISCRETIZE_ADD_NORMAL_PER_CHANNEL: `DISCRETIZE_ADD_NORMAL` with a w_max for each row.
        MULT_NORMAL: `w * (1 + std_dev * n)`.
        DOREFA: `dorefa_clip * tanh(w) / tanh(w_max)`, rounded to multiples of `res` (Zhou et al.,
            arXiv:1606.06160).
        POLY: `w + std_dev * w_max * p(abs(w) / w_max) * n`, where the polynomial p has the
            coefficients `coeffs`.
        PROG_NOISE: `POLY` with `coeffs` in µS, relative to `g_max`. The result is reflected so
            that no weight changes its sign.
        PCM_NOISE: The faults, programming noise, drift and read noise of phase-change memory.
    """

    NONE = "None"
    COPY = "Copy"
    DROP_CONNECT = "DropConnect"
    DISCRETIZE = "Discretize"
    DISCRETIZE_PER_CHANNEL = "DiscretizePerChannel"
    ADD_NORMAL = "AddNormal"
    ADD_NORMAL_PER_CHANNEL = "AddNormalPerChannel"
    DISCRETIZE_ADD_NORMAL = "DiscretizeAddNormal"
    DISCRETIZE_ADD_NORMAL_PER_CHANNEL = "DiscretizeAddNormalPerChannel"
    MULT_NORMAL = "MultNormal"
    DOREFA = "DoReFa"
    POLY = "Poly"
    PROG_NOISE = "ProgNoise"
    PCM_NOISE = "PCMNoise"


class WeightNoiseInjectionType(enum.Enum):
    """The weight noise, as aihwkit-lightning selects it.

    Attributes:
        NONE: No noise.
        ADD_NORMAL: The same as `WeightModifierType.ADD_NORMAL`.
        ADD_NORMAL_PER_CHANNEL: The same as `WeightModifierType.ADD_NORMAL_PER_CHANNEL`.
    """

    NONE = "None"
    ADD_NORMAL = "AddNormal"
    ADD_NORMAL_PER_CHANNEL = "AddNormalPerChannel"


class WeightQuantizationType(enum.Enum):
    """The weight quantization, as aihwkit-lightning selects it. It also applies in evaluation.

    Attributes:
        NONE: No quantization.
        DISCRETIZE: The rounding of `WeightModifierType.DISCRETIZE`.
        DISCRETIZE_PER_CHANNEL: The rounding of `WeightModifierType.DISCRETIZE_PER_CHANNEL`.
    """

    NONE = "None"
    DISCRETIZE = "Discretize"
    DISCRETIZE_PER_CHANNEL = "DiscretizePerChannel"


_IDENTITY_TYPE_NAMES = "NONE", "COPY", "DROP_CONNECT"
_NOISELESS_TYPE_NAMES = *_IDENTITY_TYPE_NAMES, "DISCRETIZE", "DISCRETIZE_PER_CHANNEL", "DOREFA"


def _is_quantizing(modifier: "WeightModifierParameter") -> bool:
    return bool(modifier.get_rounding_name())


def _require_type(fields: str, *type_names: str) -> Dependency:
    remedy = f"set type = {' or '.join(type_names)}"
    return Dependency(fields, "type", lambda modifier: modifier.type.name in type_names, remedy)


class WeightModifierParameter(Settings):
    """Perturbs the weights that the forward pass reads in hardware-aware training.

    The perturbation is redrawn at each call in training mode. The stored weights do not change,
    and gradients pass straight through. `WeightModifierType` has the equations.

    Attributes:
        std_dev: Standard deviation of the noise. Under `POLY`, `PROG_NOISE` and `PCM_NOISE`, a
            factor on the noise of that model. Unit: fraction of the maximum absolute weight, or
            of each weight under `MULT_NORMAL`. Default: 0.0.
        per_batch_sample: Draw a separate perturbation for each index of the input's first
            dimension. Unit: none. Default: False.
        res: Quantization step, or if above 1 the number of steps. Disabled if not positive. Unit:
            fraction of the weight range. Default: 0.0.
        sto_round: Round stochastically instead of to the nearest step. Unit: none. Default: False.
        dorefa_clip: Maximum absolute weight under `DOREFA`. Unit: normalized weight. Default: 0.6.
        pdrop: Probability that a weight is read as 0. Unit: none. Default: 0.0.
        enable_during_test: Evaluation and programming use the most recent perturbed weights.
            Unit: none. Default: False.
        rel_to_actual_wmax: If True, noise and quantization scale with the actual maximum absolute
            weight; otherwise with `assumed_wmax`. Unit: none. Default: True.
        assumed_wmax: The maximum absolute weight to use if `rel_to_actual_wmax` is False. Unit:
            normalized weight. Default: 1.0.
        copy_last_column: Exempt the last column of each tile, which may be an analog bias. Unit:
            none. Default: False.
        coeffs: Coefficients of the noise polynomial, starting with the constant term. Unit: none
            under `POLY`, µS under `PROG_NOISE`. Default: [0.0105392, 0.0768, -0.046925].
        type: The perturbation. Unit: none. Default: WeightModifierType.NONE.
        g_max: Conductance of the maximum absolute weight, under `PROG_NOISE` and `PCM_NOISE`.
            Unit: µS. Default: 25.0.
        pcm_zero_thres: Under `PCM_NOISE`, a device whose target conductance is below this
            threshold stays reset. Unit: standard deviations of the programming noise at zero
            conductance. Default: 0.0.
        pcm_t_inference: Time since programming, under `PCM_NOISE`. Unit: seconds. Default: 0.0.
        pcm_prob_at_reset: Probability that a device is stuck at zero conductance, under
            `PCM_NOISE`. Unit: none. Default: 0.0.
        pcm_prob_at_gmax: Probability that one device of a pair is stuck at `g_max`, under
            `PCM_NOISE`. Unit: none. Default: 0.0.
        pcm_prob_at_random: Probability that a device is stuck at a uniformly random conductance,
            under `PCM_NOISE`. Unit: none. Default: 0.0.
        pcm_t0: Time from programming to the first read, under `PCM_NOISE`. Unit: seconds.
            Default: 20.0.
        noise_type: Selects the noise instead of `type`, as in aihwkit-lightning. Unit: none.
            Default: WeightNoiseInjectionType.NONE.
        quantization_type: Selects the quantization instead of `type`, as in aihwkit-lightning.
            It also applies in evaluation. Unit: none. Default: WeightQuantizationType.NONE.

    Example:
        >>> config = ohmtorch.InferenceRPUConfig(forward=ohmtorch.IOParameters(is_perfect=True))
        >>> config.modifier = ohmtorch.WeightModifierParameter(
        ...     type=ohmtorch.WeightModifierType.ADD_NORMAL, std_dev=0.05
        ... )
        >>> layer = ohmtorch.AnalogLinear(4, 2, rpu_config=config)
        >>> inputs = torch.ones(1, 4)
        >>> torch.equal(layer(inputs), layer(inputs))
        False
        >>> torch.equal(layer.eval()(inputs), layer(inputs))
        True
    """

    std_dev: NonNegative = 0.0
    per_batch_sample: bool = False
    res: float = 0.0
    sto_round: bool = False
    dorefa_clip: Positive = 0.6
    pdrop: Probability = 0.0
    enable_during_test: bool = False
    rel_to_actual_wmax: bool = True
    assumed_wmax: Positive = 1.0
    copy_last_column: bool = False
    coeffs: Coefficients = [0.0105392, 0.0768, -0.046925]
    type: Annotated[WeightModifierType, none_means("None")] = WeightModifierType.NONE
    g_max: Positive = 25.0
    pcm_zero_thres: NonNegative = 0.0
    pcm_t_inference: NonNegative = 0.0
    pcm_prob_at_reset: Probability = 0.0
    pcm_prob_at_gmax: Probability = 0.0
    pcm_prob_at_random: Probability = 0.0
    pcm_t0: Positive = 20.0
    noise_type: WeightNoiseInjectionType = WeightNoiseInjectionType.NONE
    quantization_type: WeightQuantizationType = WeightQuantizationType.NONE

    limit_fields = ("res",)
    field_dependencies = declare_dependencies(
        require_magnitude("noise_type", "std_dev"),
        require_magnitude("quantization_type", "res"),
        Dependency(
            "type",
            "std_dev res pdrop pcm_t_inference",
            lambda modifier: modifier.has_magnitude_of_type,
            "set the magnitude of this type",
            has_magnitude_switches=True,
        ),
        Dependency(
            "sto_round",
            "type quantization_type",
            _is_quantizing,
            "choose a type that rounds",
        ),
        _require_type("dorefa_clip", "DOREFA"),
        _require_type("coeffs", "POLY", "PROG_NOISE"),
        _require_type("g_max", "PROG_NOISE", "PCM_NOISE"),
        _require_type("pcm_t0", "PCM_NOISE"),
        require_magnitude("pcm_t0", "pcm_t_inference std_dev"),
        require_magnitude("pcm_zero_thres g_max", "std_dev"),
        require_flag("assumed_wmax", "rel_to_actual_wmax", False),
        Dependency(
            "assumed_wmax",
            "type noise_type quantization_type",
            lambda modifier: (
                _is_quantizing(modifier) or modifier.get_noise_name() not in ("", "MULT_NORMAL")
            ),
            "choose a type that rounds or adds noise",
        ),
        Dependency(
            "per_batch_sample enable_during_test copy_last_column",
            "type noise_type quantization_type pdrop",
            lambda modifier: (
                _is_quantizing(modifier) or modifier.get_noise_name() or modifier.pdrop
            ),
            "choose a type",
        ),
        require_magnitude("sto_round dorefa_clip", "res"),
        require_magnitude("coeffs", "std_dev"),
        require_magnitude(
            "per_batch_sample enable_during_test copy_last_column assumed_wmax",
            "std_dev res pdrop pcm_t_inference pcm_prob_at_reset pcm_prob_at_gmax "
            "pcm_prob_at_random",
        ),
    )

    @property
    def has_pcm_faults(self) -> bool:
        """Whether any probability of a stuck device is positive."""
        return bool(self.pcm_prob_at_reset or self.pcm_prob_at_gmax or self.pcm_prob_at_random)

    @property
    def has_magnitude_of_type(self) -> bool:
        """Whether a field that sets the strength of `type` is positive."""
        if self.type is WeightModifierType.DROP_CONNECT:
            return self.pdrop > 0
        return any((self.std_dev, self.res > 0, self.pcm_t_inference, self.has_pcm_faults))

    def get_rounding_name(self, training: bool = True) -> str:
        """Return the name of the enum member that quantizes, or an empty string if none does.

        Args:
            training: If False, only `quantization_type` is considered.
        """
        if self.quantization_type is not WeightQuantizationType.NONE:
            return self.quantization_type.name
        is_quantizing = self.type.name.startswith(("DISCRETIZE", "DOREFA"))
        return self.type.name if is_quantizing and training else ""

    def get_noise_name(self) -> str:
        """Return the name of the enum member that adds noise, or an empty string if none does."""
        if self.noise_type is not WeightNoiseInjectionType.NONE:
            return self.noise_type.name
        if self.type.name in _NOISELESS_TYPE_NAMES:
            return ""
        return self.type.name.removeprefix("DISCRETIZE_")

    def check(self) -> None:
        type_name = self.type.name
        self.require(
            self.get_noise_name() or not self.std_dev, f"std_dev is set, but type is {type_name}"
        )
        self.require(_is_quantizing(self) or self.res <= 0, f"res is set, but type is {type_name}")
        has_pcm_fields = self.has_pcm_faults or self.pcm_zero_thres or self.pcm_t_inference
        self.require(
            self.get_noise_name() == "PCM_NOISE" or not has_pcm_fields,
            f"a pcm_ field is set, but type is {type_name}",
        )
        self.require(
            type_name in _IDENTITY_TYPE_NAMES
            or self.noise_type.name == self.quantization_type.name == "NONE",
            "set either type, or noise_type and quantization_type",
        )


class Modifier:
    """The kernel function that perturbs one weight, in training mode or in evaluation mode.

    It reads the maximum absolute weights from the operands "row_peaks" and "tile_peaks".
    """

    def __init__(self, settings: WeightModifierParameter, training: bool) -> None:
        self.settings = settings
        is_active = training or settings.enable_during_test
        self.rounding_name = settings.get_rounding_name(is_active) if settings.res > 0 else ""
        noise_name = settings.get_noise_name() if is_active else ""
        self.noise_name = noise_name if settings.std_dev or noise_name == "PCM_NOISE" else ""
        self.drop_probability = settings.pdrop if is_active else 0.0
        self.is_enabled = bool(self.rounding_name or self.noise_name or self.drop_probability)
        scales_with_abs_max = self.rounding_name or self.noise_name not in ("", "MULT_NORMAL")
        self.needs_abs_max = bool(scales_with_abs_max) and settings.rel_to_actual_wmax

    def __call__(self, ctx: ElementContext, weight: Quantity) -> Quantity:
        if self.settings.enable_during_test:
            # The perturbation is reused, so one key must reproduce it on every back end.
            draw = ctx.get_stream(ctx.row, ctx.column, 0)
        else:
            draw = ctx.get_element_stream()
        modified = weight
        if self.rounding_name:
            modified = self._quantize(modified, self._load_abs_max(ctx, self.rounding_name), draw)
            if ctx.has("rounded"):
                ctx.store("rounded", (ctx.row, ctx.column), modified)
        if self.noise_name == "MULT_NORMAL":
            modified = modified * (1.0 + self.settings.std_dev * draw.normal())
        elif self.noise_name:
            modified = self._add_noise(modified, self._load_abs_max(ctx, self.noise_name), draw)
        if self.drop_probability:
            modified = where(draw.uniform() < self.drop_probability, 0.0, modified)
        if self.settings.copy_last_column:
            return where(is_last_column(ctx), weight, modified)
        return modified

    def _load_abs_max(self, ctx: ElementContext, type_name: str) -> Quantity:
        if not self.settings.rel_to_actual_wmax:
            return self.settings.assumed_wmax
        if type_name.endswith("PER_CHANNEL"):
            return ctx.load("row_peaks", 0, ctx.column_tile, ctx.row)
        abs_max = ctx.load("tile_peaks", 0, *ctx.tile)
        return where(abs_max > 0.0, abs_max, 1.0)

    def _quantize(self, weight: Quantity, abs_max: Quantity, draw: RandomStream) -> Quantity:
        settings = self.settings
        if self.rounding_name == "DOREFA":
            weight = settings.dorefa_clip * tanh(weight) / tanh(abs_max)
            step = settings.res
        else:
            step = 2 * to_bin_width(settings.res) * abs_max
        level = weight / step
        if settings.sto_round:
            level = level + (draw.uniform() - 0.5)
        return where(step > 0.0, rint(level) * step, weight)

    def _add_noise(self, weight: Quantity, abs_max: Quantity, draw: RandomStream) -> Quantity:
        settings = self.settings
        if self.noise_name == "PCM_NOISE":
            target = clamp(weight / abs_max, -1.0, 1.0) * settings.g_max
            magnitude = self._sample_pcm_conductance(target, draw) * (abs_max / settings.g_max)
            return where(weight < 0.0, -magnitude, magnitude)
        noise = settings.std_dev * abs_max * draw.normal()
        if self.noise_name.startswith("ADD_NORMAL"):
            return weight + noise
        noise = noise * polynomial(settings.coeffs, abs(weight) / abs_max)
        if self.noise_name == "POLY":
            return weight + noise
        magnitude = abs(weight + noise * (1 / settings.g_max))
        return where(weight < 0.0, -magnitude, magnitude)

    def _sample_pcm_conductance(self, signed_target: Quantity, draw: RandomStream) -> Quantity:
        """Return the absolute conductance after faults, programming noise, drift and read noise."""
        settings = self.settings
        g_max = settings.g_max
        model = PCMLikeNoiseModel(
            g_max=g_max, t_0=settings.pcm_t0, read_noise_scale=settings.std_dev
        )
        coefficients = model.prog_coeff or ()

        threshold = settings.std_dev * polynomial(coefficients, 0.0) * settings.pcm_zero_thres
        is_reset = (abs(signed_target) <= threshold) | (draw.uniform() < settings.pcm_prob_at_reset)
        target = where(is_reset, 0.0, signed_target)
        stuck_offset = where(draw.uniform() < 0.5, g_max, -g_max)
        target = where(draw.uniform() < settings.pcm_prob_at_gmax, target + stuck_offset, target)
        target = abs(clamp(target, -g_max, g_max))
        target = where(draw.uniform() < settings.pcm_prob_at_random, g_max * draw.uniform(), target)

        programming_std = settings.std_dev * polynomial(coefficients, target * (1 / g_max))
        programmed = target + programming_std * draw.normal()
        _, exponent_std = model.compute_exponent_moments(model.normalize_conductance(programmed))
        exponent = abs(exponent_std * draw.normal())
        drifted = model.compute_unclamped_drift(
            programmed, exponent, settings.pcm_t_inference, draw
        )
        return where(target == 0.0, 0.0, abs(drifted))


def is_last_column(ctx: ElementContext) -> Quantity:
    """Return whether the element is in the last column of its tile."""
    first_column, column_count = ctx.get_tile_range(columns=True)
    return ctx.column == first_column + column_count - 1
