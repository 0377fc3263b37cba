"""Checks that a supported version of Triton is installed."""

import importlib

from torch.torch_version import TorchVersion

MINIMUM_VERSION = "3.6"


def get_triton_error() -> str | None:
    """Return why the Triton back end is unavailable, or None if it is available."""
    requirement = f"the Triton back end requires triton>={MINIMUM_VERSION}"
    try:
        version = importlib.import_module("triton").__version__
    except (ImportError, AttributeError) as error:  # any directory named triton is importable
        return f"{requirement}, which cannot be imported: {error}"
    if TorchVersion(version) < MINIMUM_VERSION:
        return f"{requirement}, but {version} is installed"
    return None
