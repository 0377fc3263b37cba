"""Bit slicing: weights are rounded to integers, and each digit is stored in a separate array.

The mappings are those of Sandia's CrossSim 3.2.
"""

import enum
import math
from typing import Annotated

from annotated_types import Ge, Le
from torch import Tensor

from ohmtorch.config.base import Settings


class SignedMapping(enum.Enum):
    """How devices represent the sign of a sliced weight; the values of `SlicingParameter.mapping`.

    Attributes:
        ONE_SIDED: A pair of devices. The sign selects one, and the other stays at `g_min`.
        TWO_SIDED: A pair of devices that move in opposite directions from the middle of the range.
        OFFSET: One device. It stores a digit of the integer weight plus 2^(bits − 1), and that
            offset is subtracted after the ADC.

    Example:
        >>> ohmtorch.SlicingParameter(8, 2, ohmtorch.SignedMapping.OFFSET).device_count
        2
    """

    ONE_SIDED = "OneSided"
    TWO_SIDED = "TwoSided"
    OFFSET = "Offset"


class SlicingParameter(Settings):
    """Rounds each weight to an integer, and stores its digits in separate arrays.

    A weight w becomes q = round(w/w_max·(2^(bits − 1) − 1)), where w_max is the largest magnitude
    in its tile. A digit d of b = `cell_bits` bits becomes the conductance
    g_min + (g_max − g_min)·d/(2^b − 1). The mappings are those of Sandia's CrossSim 3.2.

    Attributes:
        bits: Width of the integer, including the sign; 0 disables slicing. Unit: bits. Default: 0.
        slices: Number of digits. One slice models a multi-level cell. Unit: none. Default: 1.
        mapping: How devices represent the sign. Unit: none. Default: SignedMapping.ONE_SIDED.
        subtract_after_adc: Convert the two devices of a pair with separate ADCs and subtract the
            results, instead of subtracting the currents. Unit: none. Default: False.

    Example:
        >>> slicing = ohmtorch.SlicingParameter(bits=7, slices=2)
        >>> slicing.cell_bits, slicing.slice_significances
        (3, [1.0, 8.0])
    """

    bits: Annotated[int, Ge(0), Le(16)] = 0
    slices: Annotated[int, Ge(1), Le(15)] = 1
    mapping: SignedMapping = SignedMapping.ONE_SIDED
    subtract_after_adc: bool = False

    def check(self) -> None:
        if not self.bits:
            self.require(self == SlicingParameter(), f"{self} has no effect while bits is 0")
            return
        self.require(self.bits > 1, "bits counts the sign too, and should be at least 2")
        self.require(
            self.is_paired or not self.subtract_after_adc,
            "subtract_after_adc needs pairs of devices, but mapping is OFFSET",
        )
        self.require(
            (self.slices - 1) * self.cell_bits < self._stored_bits,
            f"digits of {self.cell_bits} bits leave one of {self.slices} slices empty",
        )

    @property
    def is_paired(self) -> bool:
        """Whether each digit is stored in a pair of devices."""
        return self.mapping is not SignedMapping.OFFSET

    @property
    def _stored_bits(self) -> int:
        """The bits that the digits must hold. A pair needs no bit for the sign."""
        return self.bits - 1 if self.is_paired else self.bits

    @property
    def cell_bits(self) -> int:
        """Bits per digit: `bits / slices` if several slices divide `bits`, else the minimum."""
        if self.slices > 1 and self.bits % self.slices == 0:
            return self.bits // self.slices
        return math.ceil(self._stored_bits / self.slices)

    @property
    def largest_digit(self) -> int:
        """The digit that maps to `g_max`."""
        return 2**self.cell_bits - 1

    @property
    def largest_code(self) -> int:
        """The integer that represents the largest weight magnitude of a tile."""
        return 2 ** (self.bits - 1) - 1

    @property
    def device_count(self) -> int:
        """The number of devices for each weight."""
        return 2 * self.slices if self.is_paired else self.slices

    @property
    def slice_significances(self) -> list[float]:
        """The signed factor in the digital sum, for each array that has an ADC."""
        signs = (1, -1) if self.subtract_after_adc else (1,)
        return [
            sign * 2.0 ** (slice_index * self.cell_bits)
            for slice_index in range(self.slices)
            for sign in signs
        ]

    def compute_digits(self, codes: Tensor) -> list[Tensor]:
        """Split integer weights into the digits that the devices store.

        Args:
            codes: Floating-point tensor of integers within ±`largest_code`.

        Returns:
            One tensor for each device, least significant slice first. A pair is (plus, minus).
        """
        base = self.largest_digit + 1
        remainder = codes.abs() if self.is_paired else codes + 2 ** (self.bits - 1)
        device_digits = []
        for _ in range(self.slices):
            quotient = (remainder / base).floor_()
            digit = remainder.sub_(quotient, alpha=base)
            remainder = quotient
            if self.mapping is SignedMapping.ONE_SIDED:
                device_digits += [digit * (codes > 0), digit * (codes < 0)]
            elif self.mapping is SignedMapping.TWO_SIDED:
                device_digits += [(base - 1 + sign * digit.copysign(codes)) / 2 for sign in (1, -1)]
            else:
                device_digits.append(digit)
        return device_digits

    def combine_devices(self, device_digits: list[Tensor], g_min_in_digits: float) -> list[Tensor]:
        """Combine the devices into the matrices whose products the ADCs convert.

        Args:
            device_digits: One tensor for each device, in the order of `compute_digits`.
            g_min_in_digits: `g_min` divided by the conductance step between digits.

        Returns:
            One matrix for each entry of `slice_significances`, in units of digits.
        """
        if self.is_paired and not self.subtract_after_adc:
            pairs = zip(device_digits[::2], device_digits[1::2], strict=True)
            return [plus - minus for plus, minus in pairs]
        return [digit + g_min_in_digits for digit in device_digits]

    def compute_offset(self, g_min_in_digits: float) -> float:
        """Compute the offset that is subtracted digitally from every integer weight.

        Args:
            g_min_in_digits: `g_min` divided by the conductance step between digits.

        Returns:
            The offset of `SignedMapping.OFFSET` including `g_min`, or 0 for pairs.
        """
        if self.is_paired:
            return 0.0
        return 2 ** (self.bits - 1) + g_min_in_digits * sum(self.slice_significances)
