"""Power-law drift of training devices."""

from ohmtorch.config.base import NonNegative, Positive, Settings
from ohmtorch.config.dependencies import Dependency, declare_dependencies, require_magnitude
from ohmtorch.devices.cell import DriftingCell
from ohmtorch.tracing.ops import Quantity, log, maximum
from ohmtorch.tracing.random import RandomStream

_MIN_CONDUCTANCE = 1e-7


class SimpleDriftParameter(Settings):
    """Power-law drift of the weight, with one exponent for all cells (Oh et al., 2019).

        w = w0 * max(age, 1) ** -nu

    w0 is the weight after its last change, and age is the time since then in units of `t_0`.
    `drift_weights` of a tile advances the time.

    Attributes:
        nu: The drift exponent; 0 disables drift. Unit: none. Default: 0.0.
        t_0: The time unit of the power function, and the age at which drift starts. Unit:
            seconds. Default: 1.0.
        reset_tol: A weight that changed by more than this between two drift calls restarts at
            age 0. Unit: normalized weight. Default: 1e-7.

    Example:
        >>> device = ohmtorch.FloatingPointDevice(drift=ohmtorch.SimpleDriftParameter(nu=0.5))
        >>> tile = ohmtorch.AnalogTile(1, 1, ohmtorch.FloatingPointRPUConfig(device))
        >>> tile.set_weights(torch.ones(1, 1))
        >>> tile.drift_weights(100.0)
        >>> round(tile.get_weights()[0].item(), 3)
        0.1
    """

    nu: NonNegative = 0.0
    t_0: Positive = 1.0
    reset_tol: NonNegative = 1e-7

    field_dependencies = declare_dependencies(require_magnitude("t_0 reset_tol", "nu"))

    def drifted(
        self, w: Quantity, age: Quantity, nu: Quantity, cell: DriftingCell, draw: RandomStream
    ) -> Quantity:
        """Compute the weight after drift. This is a kernel function.

        Args:
            w: The current weight.
            age: The time since the weight last changed, in units of `t_0`.
            nu: The drift exponent of this cell.
            cell: Provides `drift_anchor`, the weight at age 0.
            draw: The source of random numbers.

        Returns:
            The weight at `age`, without the additive `noise`.
        """
        return cell.drift_anchor * maximum(age, 1.0) ** -nu

    def noise(self, draw: RandomStream) -> Quantity:
        """Return the noise that each drift call adds to a weight, sampled from `draw`."""
        return 0.0


class DriftParameter(SimpleDriftParameter):
    """Power-law drift of the conductance, with an exponent that varies between cells and calls.

        g = (w - w_offset) / wg_ratio + g_offset
        g_drifted = g0 * max(age, 1) ** -exponent
        exponent = nu * (1 + nu_dtod * n1) * (1 + nu_std * n2) - nu_k * (ln(g) - log_g0)

    g is the conductance of the weight w, and g0 its value after the last change. age is the time
    since then in units of `t_0`. n1 and n2 are standard normal: n1 is drawn once for each cell,
    and n2 at each drift call.

    Attributes:
        nu_dtod: Device-to-device standard deviation of the exponent. Unit: fraction of `nu`.
            Default: 0.0.
        nu_std: Standard deviation of the exponent between drift calls. Unit: fraction of the
            cell's exponent. Default: 0.0.
        wg_ratio: Weight change for one unit of conductance. Unit: normalized weight per
            conductance unit. Default: 1.0.
        g_offset: Conductance at the weight `w_offset`. Unit: conductance unit. Default: 0.0.
        w_offset: Weight at the conductance `g_offset`. Unit: normalized weight. Default: 0.0.
        nu_k: Decrease of the exponent for each unit of log conductance. Unit: none. Default: 0.0.
        log_g0: Natural logarithm of the conductance at which `nu_k` has no effect. Unit: none.
            Default: 0.0.
        w_noise_std: Standard deviation of the Gaussian noise that each drift call adds. Unit:
            normalized weight. Default: 0.0.

    Example:
        >>> ohmtorch.ConstantStepDevice(drift=ohmtorch.DriftParameter(nu=0.05, nu_dtod=0.1))
        ConstantStepDevice(drift=DriftParameter(nu=0.05, nu_dtod=0.1))
    """

    nu_dtod: NonNegative = 0.0
    nu_std: NonNegative = 0.0
    wg_ratio: Positive = 1.0
    g_offset: float = 0.0
    w_offset: float = 0.0
    nu_k: float = 0.0
    log_g0: float = 0.0
    w_noise_std: NonNegative = 0.0

    field_dependencies = declare_dependencies(
        require_magnitude("nu_dtod nu_std wg_ratio g_offset w_offset log_g0", "nu"),
        Dependency("nu_k w_noise_std", "nu", lambda drift: drift.nu, "set nu above 0"),
        require_magnitude("log_g0", "nu_k"),
        require_magnitude("wg_ratio", "g_offset nu_k"),
    )

    def drifted(
        self, w: Quantity, age: Quantity, nu: Quantity, cell: DriftingCell, draw: RandomStream
    ) -> Quantity:
        if self.nu_std:
            nu = nu * (1 + self.nu_std * draw.normal())
        if self.nu_k:
            conductance = (w - self.w_offset) / self.wg_ratio + self.g_offset
            nu = nu - self.nu_k * (log(maximum(conductance, _MIN_CONDUCTANCE)) - self.log_g0)
        factor = maximum(age, 1.0) ** -nu
        offset = self.g_offset * self.wg_ratio - self.w_offset
        return factor * cell.drift_anchor + (factor - 1) * offset

    def noise(self, draw: RandomStream) -> Quantity:
        return self.w_noise_std * draw.normal() if self.w_noise_std else 0.0
