"""Devices fitted to measurements, normalized to a weight range of about ±1."""

from ohmtorch.devices.exponential import ExpStepDevice
from ohmtorch.devices.linear import LinearStepDevice
from ohmtorch.devices.pulsed import ConstantStepDevice
from ohmtorch.devices.reference import SoftBoundsReferenceDevice


class GokmenVlasovPresetDevice(ConstantStepDevice):
    """The device specification of Gokmen and Vlasov, Front. Neurosci. 10:333, 2016."""

    dw_min = 0.0016
    w_min = -1.0
    w_max = 1.0


class IdealizedPresetDevice(GokmenVlasovPresetDevice):
    """`GokmenVlasovPresetDevice` with eight times as many states, and exactly symmetric steps."""

    dw_min = 0.0002
    up_down_dtod = 0.0


class CapacitorPresetDevice(LinearStepDevice):
    """A leaky CMOS capacitor cell (Li et al., VLSI 2018)."""

    dw_min = 0.005
    dw_min_dtod = 0.1
    up_down_dtod = 0.06
    w_min = -1.0
    w_max = 1.0
    w_min_dtod = 0.07
    w_max_dtod = 0.07
    gamma_up = 0.05
    gamma_down = 0.05
    gamma_up_dtod = 0.01
    gamma_down_dtod = 0.01
    lifetime = 1e6
    lifetime_dtod = 0.3
    mult_noise = False


class EcRamPresetDevice(LinearStepDevice):
    """Lithium electrochemical RAM (Tang et al., IEDM 2018)."""

    dw_min = 0.002
    dw_min_dtod = 0.1
    w_min = -0.8276
    w_max = 1.1724
    w_min_dtod = 0.05
    w_max_dtod = 0.05
    gamma_up = 0.1153
    gamma_down = 0.5085


class EcRamMOPresetDevice(LinearStepDevice):
    """Metal-oxide electrochemical RAM (Kim et al., IEDM 2019)."""

    dw_min = 0.00028214
    dw_min_dtod = 0.1
    dw_min_std = 2.0
    w_min = -0.8286
    w_max = 1.1714
    w_min_dtod = 0.05
    w_max_dtod = 0.05
    gamma_up = 0.4152
    gamma_down = 0.7342


class ReRamESPresetDevice(ExpStepDevice):
    """Filamentary ReRAM, with exponential steps (Gong et al., Nat. Commun. 9:2102, 2018)."""

    dw_min = 0.00135
    dw_min_dtod = 0.2
    dw_min_std = 5.0
    up_down = 0.259359
    up_down_dtod = 0.05
    w_min = -1.0
    w_max = 1.0
    a = -0.5
    b = -0.5
    gamma_up = 5.0
    gamma_down = 5.0
    A_up = -1.18445
    A_down = -0.081404
    write_noise_std = 75.0


class ReRamSBPresetDevice(SoftBoundsReferenceDevice):
    """Filamentary ReRAM, fitted with soft bounds (Gong et al., Nat. Commun. 9:2102, 2018)."""

    dw_min = 0.002
    dw_min_std = 3.75
    w_min = -0.75
    w_max = 1.25
    w_min_dtod = 0.4
    w_max_dtod = 0.24
    write_noise_std = 56.0


class PCMPresetDevice(ExpStepDevice):
    """One phase-change device, to be pulsed upward only (Nandakumar et al., 2020)."""

    dw_min = 0.01
    dw_min_dtod = 0.2
    up_down_dtod = 0.05
    dw_min_std = 0.6
    dw_min_std_add = 0.042
    dw_min_std_slope = 0.108
    w_min = 0.0
    w_max = 2.0
    w_min_dtod = 0.0
    w_max_dtod = 0.1
    a = -1.0
    b = 0.0
    gamma_up = 2.5
    gamma_down = 2.5
    A_up = -27.235
    A_down = -2.235
    reset = 0.01
    reset_dtod = 0.02


class _ReRamArrayDevice(SoftBoundsReferenceDevice):
    """The defaults that both ReRAM array presets share."""

    w_min = -1.0
    w_max = 1.0
    dw_min_dtod_log_normal = True
    subtract_symmetry_point = True
    reference_std = 0.05
    corrupt_devices_range = 0.01


class ReRamArrayOMPresetDevice(_ReRamArrayDevice):
    """An array of ReRAM of an optimized material (Gong, Rasch et al., IEDM 2022)."""

    dw_min = 0.0949
    dw_min_dtod = 0.7829
    dw_min_std = 0.4158
    w_min_dtod = 0.5695
    w_max_dtod = 0.3499
    write_noise_std = 1.4113


class ReRamArrayHfO2PresetDevice(_ReRamArrayDevice):
    """An array of HfO₂ ReRAM (Gong, Rasch et al., IEDM 2022)."""

    dw_min = 0.4622
    dw_min_dtod = 0.7125
    dw_min_std = 0.2174
    w_min_dtod = 0.599
    w_max_dtod = 0.4295
    write_noise_std = 0.5841
