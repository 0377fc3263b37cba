"""The exceptions and the warning that ohmtorch raises."""

import math


class OhmtorchError(Exception):
    """The base class of all exceptions that ohmtorch defines."""


class ConfigError(OhmtorchError, ValueError):
    """A setting, or a combination of settings, that cannot be simulated."""


class UnknownFieldError(ConfigError, AttributeError):
    """A field name that the settings class does not declare."""


class ArgumentError(OhmtorchError, ValueError):
    """An invalid argument to a function or method."""


class ShapeError(ArgumentError, RuntimeError):
    """A tensor of the wrong shape or on the wrong device. Also a `RuntimeError`, as in PyTorch."""


class TileError(OhmtorchError):
    """An operation that the tile's device or config does not support."""


class ModuleError(OhmtorchError, ValueError):
    """A model that cannot be built or converted as requested."""


class CheckpointError(OhmtorchError, ValueError, RuntimeError):
    """A checkpoint that is corrupt, or that does not match the model."""


class MeasurementError(OhmtorchError, ValueError):
    """Measured data that cannot be read or fitted."""


class CudaError(OhmtorchError):
    """No usable GPU, a failed CUDA call, or an operation that a CUDA graph cannot capture."""


class LawError(OhmtorchError, TypeError):
    """A kernel function, such as a device's `response`, uses an operation that cannot be compiled.

    Kernel functions are limited to arithmetic, comparisons and `ohmtorch.vocabulary`.
    """


class OhmtorchWarning(UserWarning):
    """A valid operation whose result or cost the caller probably does not intend."""


def validate_range(name: str, value: float, limit: float = math.inf) -> float:
    """Return `value` as a float. Raise `ArgumentError` unless it is finite and in [0, `limit`]."""
    if not (0 <= value <= limit and math.isfinite(value)):
        raise ArgumentError(f"{name} should be a finite number from 0 to {limit}, got {value}")
    return float(value)
