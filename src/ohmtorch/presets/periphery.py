"""The readouts and the update that preset configurations use."""

from ohmtorch.algorithms.update import UpdateParameters
from ohmtorch.readout.parameters import IOParameters


class PresetIOParameters(IOParameters):
    """A 7-bit DAC and a 9-bit ADC, with output noise of about one ADC step."""

    out_bound = 20.0
    out_noise = 0.1


class StandardIOParameters(IOParameters):
    """The 8-bit converters of Rasch et al., Nat. Commun. 14:5282, 2023."""

    inp_res = 1 / 254
    out_res = 1 / 254
    out_bound = 10.0
    out_noise = 0.04


class PresetUpdateParameters(UpdateParameters):
    """Stochastic pulse trains of up to 31 slots, with update and bit-length management."""
