"""The readout settings of one direction, forward or backward."""

import copy
import enum
import math
from typing import Annotated, NamedTuple

from annotated_types import Ge, Le

from ohmtorch.config.base import Bound, NonNegative, Positive, Settings
from ohmtorch.config.dependencies import (
    Dependency,
    declare_dependencies,
    require_flag,
    require_magnitude,
)
from ohmtorch.readout.adc_models import TableADC


class AnalogMVType(enum.Enum):
    """How an input vector is applied to the array; the values of `IOParameters.mv_type`.

    Attributes:
        IDEAL: The exact product, as with `is_perfect`.
        ONE_PASS: Positive and negative inputs together.
        POS_NEG_SEPARATE: Positive and negative inputs in two passes, summed before the ADC.
        POS_NEG_SEPARATE_DIGITAL_SUM: Two such passes, converted separately and summed digitally.
        SPLIT_MODE: The low bits and the high bits in two passes. `IOParametersIRDropT` only.
        BIT_WISE: One pass for each bit of the magnitude. `IOParametersIRDropT` only.

    Example:
        >>> ohmtorch.IOParameters(mv_type=ohmtorch.AnalogMVType.POS_NEG_SEPARATE).mv_type.name
        'POS_NEG_SEPARATE'
    """

    IDEAL = "Ideal"
    ONE_PASS = "OnePass"
    POS_NEG_SEPARATE = "PosNegSeparate"
    POS_NEG_SEPARATE_DIGITAL_SUM = "PosNegSeparateDigitalSum"
    SPLIT_MODE = "SplitMode"
    BIT_WISE = "BitWise"


class NoiseManagementType(enum.Enum):
    """The scale by which an input vector is divided before the DAC.

    The output is multiplied by the same scale after the ADC, so that small inputs keep their
    signal-to-noise ratio (Gokmen, Onen and Haensch, Front. Neurosci. 11:538, 2017).

    Attributes:
        NONE: 1.
        ABS_MAX: The largest magnitude in the vector.
        ABS_MAX_NP_SUM: At least the `ABS_MAX` scale, and large enough that the sum of the positive
            or of the negative inputs does not saturate the ADC with weights of 0.6.
        MAX: The largest signed element, or 1 if all elements are negative.
        CONSTANT: `nm_thres` if it is positive, and otherwise 1.
        AVERAGE_ABS_MAX: A running mean of the largest magnitude, updated in training mode.

    Example:
        >>> io = ohmtorch.IOParameters(noise_management=ohmtorch.NoiseManagementType.CONSTANT)
        >>> io.nm_thres = 2.0
    """

    NONE = "None"
    ABS_MAX = "AbsMax"
    ABS_MAX_NP_SUM = "AbsMaxNPSum"
    MAX = "Max"
    CONSTANT = "Constant"
    AVERAGE_ABS_MAX = "AverageAbsMax"


class BoundManagementType(enum.Enum):
    """The response to an output that saturates the ADC in a forward pass.

    See Gokmen, Onen and Haensch, Front. Neurosci. 11:538, 2017.

    Attributes:
        NONE: Accept the clipped output.
        ITERATIVE: Halve the input vector and repeat, within `max_bm_factor` and `max_bm_res`.
        ITERATIVE_WORST_CASE: First repeat with the scale of `NoiseManagementType.ABS_MAX_NP_SUM`,
            and then continue as `ITERATIVE`.
        SHIFT: Exists for compatibility with aihwkit. A layer rejects it with `ConfigError`.

    Example:
        >>> io = ohmtorch.IOParameters(bound_management=ohmtorch.BoundManagementType.NONE)
    """

    NONE = "None"
    ITERATIVE = "Iterative"
    ITERATIVE_WORST_CASE = "IterativeWorstCase"
    SHIFT = "Shift"


class WeightNoiseType(enum.Enum):
    """The Gaussian read noise of the cells, which is drawn again for every vector.

    Attributes:
        NONE: No read noise.
        ADDITIVE_CONSTANT: Each weight has the standard deviation `w_noise`.
        PCM_READ: A weight w has the standard deviation `w_noise`·√|w|.

    Example:
        >>> io = ohmtorch.IOParameters(w_noise=0.02, w_noise_type=ohmtorch.WeightNoiseType.PCM_READ)
    """

    NONE = "None"
    ADDITIVE_CONSTANT = "AdditiveConstant"
    PCM_READ = "PCMRead"


def is_finite_bound(bound: float) -> bool:
    """Whether a bound is enabled, which means positive and finite."""
    return 0 < bound < math.inf


def to_bin_width(resolution: float) -> float:
    """Convert a resolution field to a fraction of the range; 0 if rounding is disabled."""
    return 1 / resolution if resolution > 1 else max(resolution, 0.0)


class InputPass(NamedTuple):
    """One digit of the DAC codes, which the array receives in a separate pass."""

    significance: float
    max_code: float


class IOParameters(Settings):
    """The non-idealities of an analog matrix-vector multiplication, for one direction.

    For each input vector x, a tile with the weights W computes

        y = out_scale·α·ADC(W·DAC(x/α) + out_noise·ξ),

    where α is the scale from noise and bound management, ξ is a standard normal, and DAC and ADC
    round and then clip (Rasch et al., Nat. Commun. 14:5282, 2023). The normalized input is x/α.
    A normalized output of 1 is the product of a stored weight of 1 and a normalized input of 1.

    Attributes:
        is_perfect: Compute the exact product times `out_scale`, and ignore all other fields.
            Unit: none. Default: False.
        mv_type: How the input vector is split into passes. Unit: none.
            Default: AnalogMVType.ONE_PASS.
        inp_bound: Magnitude at which the DAC clips. A bound that is infinite or not positive
            disables clipping and rounding. Noise management needs 1. Unit: normalized input.
            Default: 1.0.
        inp_noise: Standard deviation of the Gaussian noise on each input, added after the DAC.
            Unit: normalized input. Default: 0.0.
        inp_res: Step of the DAC. A value above 1 is the number of steps, and a value that is not
            positive disables rounding. Unit: fraction of 2·`inp_bound`. Default: 1 / 126.
        inp_sto_round: Round stochastically in the DAC. Unit: none. Default: False.
        inp_asymmetry: Negative inputs are multiplied by 1 − `inp_asymmetry`. Unit: none.
            Default: 0.0.
        out_bound: Magnitude at which the ADC clips. A bound that is infinite or not positive
            disables clipping and rounding. Unit: normalized output. Default: 12.0.
        out_noise: Standard deviation of the Gaussian noise on each output, added before the ADC.
            Unit: normalized output. Default: 0.06.
        out_noise_std: Standard deviation of `out_noise` between outputs, drawn once. Unit:
            fraction of `out_noise`. Default: 0.0.
        out_res: Step of the ADC. A value above 1 is the number of steps, and a value that is not
            positive disables rounding. Unit: fraction of 2·`out_bound`. Default: 1 / 510.
        out_sto_round: Round stochastically in the ADC. Unit: none. Default: False.
        out_scale: Digital factor on the result. Unit: none. Default: 1.0.
        out_asymmetry: Negative outputs are multiplied by 1 − `out_asymmetry`. Unit: none.
            Default: 0.0.
        bound_management: The response to a saturated ADC. The backward pass ignores it.
            Unit: none. Default: BoundManagementType.ITERATIVE.
        noise_management: How each input vector is scaled to the DAC's range. Unit: none.
            Default: NoiseManagementType.ABS_MAX.
        w_noise: Standard deviation of the read noise of a weight of 1. Unit: stored weight.
            Default: 0.0.
        w_noise_type: How the read noise depends on the weight. Unit: none.
            Default: WeightNoiseType.NONE.
        ir_drop: Factor on the approximate IR drop along the wires: 0 disables it, and 1 is the
            physical value. Unit: none. Default: 0.0.
        ir_drop_g_ratio: Conductance of the wire along one cell, divided by the largest cell
            conductance. The default is for 0.35 Ω and 5 µS. Unit: none.
            Default: 1.0 / 0.35 / 5e-6.
        out_nonlinearity: Compression of the outputs: z becomes
            z/(1 + `out_nonlinearity`·|z|/`out_bound`). Unit: none. Default: 0.0.
        out_nonlinearity_std: Standard deviation of `out_nonlinearity` between outputs, drawn once.
            Unit: fraction of `out_nonlinearity`. Default: 0.0.
        slope_calibration: Output at which a gain factor restores the slope that
            `out_nonlinearity` and `r_series` reduce. Unit: fraction of `out_bound`. Default: 0.0.
        v_offset_std: Standard deviation of the voltage offset between an output line and its
            reference line. It is drawn once, for a random half of the outputs. Unit: fraction of
            the read voltage. Default: 0.0.
        v_offset_w_min: The weight that has zero conductance. The reference line carries
            −`v_offset_w_min` times the sum of the inputs. Unit: stored weight. Default: -1.0.
        r_series: Series resistance of each output line: a current z becomes
            z/(1 + `r_series`·|z|). Unit: 1/normalized output. Default: 0.0.
        w_read_asymmetry_dtod: Standard deviation of a fixed factor on each weight, which applies
            in the separate pass for negative inputs. Unit: fraction of the weight. Default: 0.0.
        max_bm_factor: Bound management stops once its halving factor exceeds this value.
            Unit: none. Default: 1000.
        max_bm_res: Bound management stops once the halving factor times the DAC's step exceeds
            this value. It also limits the scale of `ABS_MAX_NP_SUM`. Unit: normalized input.
            Default: 0.25.
        bm_test_negative_bound: Whether an output below −`out_bound` also triggers bound
            management. Unit: none. Default: True.
        nm_thres: If positive, the upper limit of the scale of noise management, or under
            `CONSTANT` the scale itself. Unit: tile input. Default: 0.0.
        inp_slice_bits: If positive, the magnitude of a DAC code is sent in digits of this many
            bits, each of which uses the full input range. Unit: bits. Default: 0.
        inp_analog_sum: Sum the input slices as charge and convert once, instead of converting
            each slice. Unit: none. Default: False.
        adc: A non-uniform ADC over ±`out_bound`, such as `SARADC`, which replaces `out_res`.
            Unit: none. Default: None.

    Example:
        >>> io = ohmtorch.IOParameters(inp_res=254, out_noise=0.04)  # An 8-bit DAC.
        >>> io.largest_code
        127.0
        >>> config = ohmtorch.InferenceRPUConfig(forward=io)
    """

    is_perfect: bool = False
    mv_type: AnalogMVType = AnalogMVType.ONE_PASS
    inp_bound: Bound = 1.0
    inp_noise: NonNegative = 0.0
    inp_res: float = 1 / 126
    inp_sto_round: bool = False
    inp_asymmetry: float = 0.0
    out_bound: Bound = 12.0
    out_noise: NonNegative = 0.06
    out_noise_std: NonNegative = 0.0
    out_res: float = 1 / 510
    out_sto_round: bool = False
    out_scale: float = 1.0
    out_asymmetry: float = 0.0
    bound_management: BoundManagementType = BoundManagementType.ITERATIVE
    noise_management: NoiseManagementType = NoiseManagementType.ABS_MAX
    w_noise: NonNegative = 0.0
    w_noise_type: WeightNoiseType = WeightNoiseType.NONE
    ir_drop: NonNegative = 0.0
    ir_drop_g_ratio: Positive = 1.0 / 0.35 / 5e-6
    out_nonlinearity: NonNegative = 0.0
    out_nonlinearity_std: NonNegative = 0.0
    slope_calibration: float = 0.0
    v_offset_std: NonNegative = 0.0
    v_offset_w_min: float = -1.0
    r_series: NonNegative = 0.0
    w_read_asymmetry_dtod: NonNegative = 0.0
    max_bm_factor: Annotated[int, Ge(0), Le(2**30)] = 1000
    max_bm_res: NonNegative = 0.25
    bm_test_negative_bound: bool = True
    nm_thres: float = 0.0
    inp_slice_bits: Annotated[int, Ge(0), Le(16)] = 0
    inp_analog_sum: bool = False
    adc: TableADC | None = None

    limit_fields = "inp_bound", "inp_res", "out_bound", "out_res", "nm_thres"
    field_dependencies = declare_dependencies(
        require_flag("*", "is_perfect", False, excluded_fields="is_perfect out_scale"),
        Dependency(
            "*",
            "mv_type",
            lambda io: io.mv_type is not AnalogMVType.IDEAL,
            "choose another mv_type",
            excluded_fields="is_perfect out_scale mv_type",
        ),
        Dependency(
            "inp_res inp_sto_round max_bm_res",
            "inp_bound",
            lambda io: is_finite_bound(io.inp_bound),
            "set a positive, finite inp_bound",
        ),
        Dependency(
            "inp_sto_round max_bm_res", "inp_res", lambda io: io.inp_res > 0, "set inp_res above 0"
        ),
        Dependency(
            "out_res out_sto_round bound_management max_bm_factor bm_test_negative_bound",
            "out_bound",
            lambda io: is_finite_bound(io.out_bound),
            "set a positive, finite out_bound",
        ),
        Dependency("out_sto_round", "out_res", lambda io: io.out_res > 0, "set out_res above 0"),
        Dependency("out_res", "adc", lambda io: not io.adc, "set the resolution of the adc"),
        Dependency(
            "max_bm_factor bm_test_negative_bound",
            "bound_management",
            lambda io: io.bound_management is not BoundManagementType.NONE,
            "choose a bound_management",
        ),
        Dependency(
            "max_bm_res",
            "bound_management noise_management out_bound",
            lambda io: io.manages_bounds or io.scales_by_sums,
            "choose a bound_management and an out_bound, or noise_management ABS_MAX_NP_SUM",
        ),
        Dependency(
            "nm_thres",
            "noise_management",
            lambda io: io.uses_nm_thres,
            "choose noise_management ABS_MAX, ABS_MAX_NP_SUM, MAX or CONSTANT",
        ),
        require_magnitude("out_noise_std", "out_noise"),
        require_magnitude("w_noise_type", "w_noise"),
        require_magnitude("ir_drop_*", "ir_drop"),
        require_magnitude("out_nonlinearity_std", "out_nonlinearity"),
        require_magnitude("slope_calibration", "out_nonlinearity r_series"),
        require_magnitude("v_offset_w_min", "v_offset_std r_series"),
    )

    @property
    def manages_bounds(self) -> bool:
        """Whether bound management is selected and the ADC can saturate."""
        is_selected = self.bound_management is not BoundManagementType.NONE
        return is_selected and is_finite_bound(self.out_bound)

    @property
    def scales_by_sums(self) -> bool:
        """Whether noise management is `ABS_MAX_NP_SUM`."""
        return self.noise_management is NoiseManagementType.ABS_MAX_NP_SUM

    @property
    def uses_nm_thres(self) -> bool:
        """Whether `nm_thres` affects the result."""
        if self.noise_management is NoiseManagementType.AVERAGE_ABS_MAX:
            return self.bound_management is BoundManagementType.ITERATIVE_WORST_CASE
        return self.noise_management is not NoiseManagementType.NONE

    @property
    def is_exact(self) -> bool:
        """Whether `is_perfect` or `mv_type` selects the exact product."""
        return self.is_perfect or self.mv_type is AnalogMVType.IDEAL

    @property
    def output_range(self) -> float:
        """`out_bound`, or 1 if that bound is disabled."""
        return self.out_bound if is_finite_bound(self.out_bound) else 1.0

    @property
    def largest_code(self) -> float:
        """The largest code of the DAC; 0 if `inp_res` disables rounding."""
        return round(0.5 / to_bin_width(self.inp_res), 4) if self.inp_res > 0 else 0

    @property
    def has_array_nonidealities(self) -> bool:
        """Whether the array's currents differ from the exact product of weights and inputs."""
        return bool(self.w_noise or self.ir_drop or self.r_series or self.v_offset_std)

    def get_input_passes(self) -> list[InputPass]:
        """List the digits in which the DAC codes are sent.

        Returns:
            `(significance, max_code)` for each pass, least significant first.
        """
        digit_bits = self.inp_slice_bits
        if not digit_bits:
            return [InputPass(1.0, self.largest_code)]
        shifts = range(0, int(self.largest_code).bit_length(), digit_bits)
        return [InputPass(2.0**shift, 2.0**digit_bits - 1) for shift in shifts]

    @property
    def phase_count(self) -> int:
        """How many times the array is driven for one vector."""
        sign_count = 2 if self.mv_type.name.startswith("POS_NEG") else 1
        return len(self.get_input_passes()) * sign_count

    @property
    def conversion_count(self) -> int:
        """How many times each output is converted for one vector."""
        pass_count = 1 if self.inp_analog_sum else len(self.get_input_passes())
        sign_count = 2 if self.mv_type is AnalogMVType.POS_NEG_SEPARATE_DIGITAL_SUM else 1
        return pass_count * sign_count

    def get_supported_mv_types(self) -> tuple[AnalogMVType, ...]:
        """List the valid values of `mv_type`.

        Returns:
            The types that this class implements, apart from `IDEAL`, which is always valid.
        """
        return (
            AnalogMVType.ONE_PASS,
            AnalogMVType.POS_NEG_SEPARATE,
            AnalogMVType.POS_NEG_SEPARATE_DIGITAL_SUM,
        )

    def check(self) -> None:
        if self.is_exact:
            return
        supported_types = self.get_supported_mv_types()
        supported_names = ", ".join(mv_type.name for mv_type in supported_types)
        self.require(
            self.mv_type in supported_types,
            f"mv_type should be one of {supported_names}, not {self.mv_type.name}",
        )
        self.require(
            self.bound_management is not BoundManagementType.SHIFT,
            "bound_management SHIFT has no definition; use ITERATIVE or NONE",
        )
        self.require(
            self.noise_management is NoiseManagementType.NONE or self.inp_bound == 1,
            f"noise_management needs inp_bound = 1, not {self.inp_bound}",
        )
        self.require(
            not self.w_noise or self.w_noise_type is not WeightNoiseType.NONE,
            "w_noise is set, but w_noise_type is NONE",
        )
        self.require(
            not self.w_read_asymmetry_dtod or self.mv_type is not AnalogMVType.ONE_PASS,
            "w_read_asymmetry_dtod needs an mv_type with a pass for negative inputs",
        )
        max_code = float(self.largest_code)
        self.require(
            not self.inp_slice_bits
            or (is_finite_bound(self.inp_bound) and max_code and max_code.is_integer()),
            "inp_slice_bits needs an inp_bound, and an inp_res with an even number of steps",
        )
        self.require(
            self.inp_slice_bits or not self.inp_analog_sum, "inp_analog_sum needs inp_slice_bits"
        )
        self.require(not self.adc or is_finite_bound(self.out_bound), "adc needs an out_bound")
        self.require(
            not (self.adc and self.out_sto_round), "out_sto_round cannot be combined with adc"
        )


def disable_management(io: IOParameters, noise: bool = True) -> IOParameters:
    """Return a copy without bound management and, if `noise` is set, without noise management."""
    io = copy.deepcopy(io)
    # Write through `vars`, so that layers do not treat this as an edit of their config.
    vars(io)["bound_management"] = BoundManagementType.NONE
    if noise:
        vars(io)["noise_management"] = NoiseManagementType.NONE
    return io
