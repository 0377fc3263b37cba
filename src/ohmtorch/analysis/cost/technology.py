"""The energy, time and area of each hardware event."""

from typing import Annotated

from annotated_types import Ge

from ohmtorch.config.base import NonNegative, Positive, Settings


class Technology(Settings):
    """The circuit parameters from which `cost` computes energy, latency and area.

    The defaults come from different processes. Use them to compare designs, and set your own
    values for absolute numbers. To model another kind of converter, override the methods in a
    subclass. The sources are:

    - ZigZag: the 28 nm model of github.com/KULeuven-MICAS/zigzag.
    - Rasch 2024: Table 1 of Rasch et al., Nat. Commun. 15:7133 (2024).
    - Horowitz: ISSCC 2014, at 45 nm.

    Attributes:
        supply_voltage: Supply voltage of the DACs and ADCs (ZigZag). Unit: V. Default: 0.9.
        adc_capacitance: Capacitance that an ADC switches for each bit (ZigZag); see
            `adc_energy`. Unit: fF. Default: 100.0.
        adc_noise_capacitance: Coefficient of the ADC capacitance that grows as 4^bits (ZigZag);
            see `adc_energy`. Unit: fF. Default: 0.001.
        adc_delay: Conversion time for each ADC bit (ZigZag); see `adc_time`. Unit: ns.
            Default: 0.64.
        adc_delay_per_input: Additional conversion time for each ADC bit and input line (ZigZag);
            see `adc_time`. Unit: ns. Default: 0.00653.
        adc_area_exponent: Base-10 logarithm of an ADC's area in µm² for each level, at zero bits
            (ZigZag); see `adc_area`. Unit: none. Default: 1.206.
        adc_area_slope: Decrease of that logarithm with each bit (ZigZag); see `adc_area`.
            Unit: none. Default: 0.0369.
        columns_per_adc: Number of outputs that share one ADC and are converted sequentially. An
            ADC model with a `columns_per_adc` field overrides it. Unit: none. Default: 1.
        dac_capacitance: Capacitance that a DAC of more than one bit switches for each bit
            (ZigZag). Unit: fF. Default: 50.0.
        read_time: Integration time of one read phase of the array (Rasch 2024). Unit: ns.
            Default: 40.0.
        pulse_time: Duration of one programming pulse (Rasch 2024). Unit: ns. Default: 5.0.
        digital_rate: Throughput of each tile's digital unit (Rasch 2024). Unit: operations per
            ns. Default: 175.0.
        digital_energy: Energy of one digital operation, a 32-bit integer addition (Horowitz).
            Unit: pJ. Default: 0.1.
        read_voltage: Voltage on an input line at the DAC's bound. It is assumed, and equals the
            swing of the time-stepped readout. Unit: V. Default: 0.2.
        g_max: Conductance of a tile's largest weight if the config has no noise model. It is
            assumed, and equals the default of `PCMLikeNoiseModel`. Unit: µS. Default: 25.0.
        pulse_energy: Energy of one programming pulse. It is assumed: 1 V across 25 µS for 5 ns.
            Unit: pJ. Default: 0.125.
        device_area: Area of one device. It is assumed: 4F² at the feature size F = 28 nm, a lower
            bound that no cell with a transistor reaches. Unit: µm². Default: 0.003136.

    Example:
        >>> technology = ohmtorch.Technology(supply_voltage=1.0)
        >>> round(technology.adc_energy(8), 3)
        0.866
    """

    supply_voltage: Positive = 0.9
    adc_capacitance: NonNegative = 100.0
    adc_noise_capacitance: NonNegative = 0.001
    adc_delay: NonNegative = 0.64
    adc_delay_per_input: NonNegative = 0.00653
    adc_area_exponent: float = 1.206
    adc_area_slope: float = 0.0369
    columns_per_adc: Annotated[int, Ge(1)] = 1
    dac_capacitance: NonNegative = 50.0
    read_time: NonNegative = 40.0
    pulse_time: NonNegative = 5.0
    digital_rate: Positive = 175.0
    digital_energy: NonNegative = 0.1
    read_voltage: NonNegative = 0.2
    g_max: Positive = 25.0
    pulse_energy: NonNegative = 0.125
    device_area: NonNegative = 0.003136

    def adc_energy(self, bits: int) -> float:
        """Compute the energy of one ADC conversion.

        Args:
            bits: The resolution of the ADC.

        Returns:
            (bits · adc_capacitance + 4^bits · adc_noise_capacitance) · supply_voltage², in pJ.
        """
        capacitance = bits * self.adc_capacitance + 4**bits * self.adc_noise_capacitance
        return 1e-3 * capacitance * self.supply_voltage**2

    def adc_time(self, bits: int, inputs: int) -> float:
        """Compute the duration of one ADC conversion.

        Args:
            bits: The resolution of the ADC.
            inputs: The number of input lines that contribute to the converted output.

        Returns:
            bits · (adc_delay + inputs · adc_delay_per_input), in ns.
        """
        return bits * (self.adc_delay + inputs * self.adc_delay_per_input)

    def adc_area(self, bits: int) -> float:
        """Compute the area of one ADC.

        Args:
            bits: The resolution of the ADC.

        Returns:
            2^bits · 10^(adc_area_exponent − bits · adc_area_slope), in µm².
        """
        return 2**bits * 10 ** (self.adc_area_exponent - bits * self.adc_area_slope)

    def dac_energy(self, bits: int) -> float:
        """Compute the energy of one DAC conversion.

        Args:
            bits: The resolution of the DAC.

        Returns:
            bits · dac_capacitance · supply_voltage², in pJ, or 0 for a DAC of one bit.
        """
        return 1e-3 * bits * self.dac_capacitance * self.supply_voltage**2 if bits > 1 else 0.0

    def array_energy(self, load: float) -> float:
        """Compute the energy that the devices dissipate during reads.

        Args:
            load: The sum over all devices and read phases of (input / input bound)² · conductance,
                in µS.

        Returns:
            read_time · read_voltage² · load, in pJ.
        """
        return 1e-3 * self.read_time * self.read_voltage**2 * load
