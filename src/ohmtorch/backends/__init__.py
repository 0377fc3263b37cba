"""The three back ends: `reference` (PyTorch), `cpu` (Numba) and `gpu` (Triton).

A back end contains loops and memory layouts only. The physics is in the kernel specs that it is
passed; see `tracing/specs.py`.
"""

import contextlib
import functools
import importlib
from collections.abc import Hashable, Iterator
from typing import Literal, Protocol, get_args

import torch
from torch import Tensor

from ohmtorch.backends.triton_version import get_triton_error
from ohmtorch.errors import ArgumentError, CudaError
from ohmtorch.layout.tiling import Tiling
from ohmtorch.layout.vectors import Vectors
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.specs import (
    AbsMaxSpec,
    CellwiseSpec,
    InputTransformSpec,
    MVMSpec,
    PulseUpdateSpec,
)

BackendName = Literal["torch", "numba", "triton"]
_PACKAGES = {"torch": "reference", "numba": "cpu", "triton": "gpu"}
#: Set by `use_backend`. It is not thread-local, because autograd runs backward on other threads.
_forced_backend: BackendName | None = None


class Backend(Protocol):
    """The interface of a back end's package.

    All tensors are contiguous and on one device. The compiled back ends compute in float32.
    """

    #: Whether `compare_bits` and `update_checksum` return a tensor, and can be in a launch list.
    HAS_DEVICE_FLAGS: bool

    def compute_mvm(
        self,
        spec: MVMSpec,
        tiling: Tiling,
        weights: Tensor,
        inputs: Vectors,
        outputs: Vectors,
        operands: Operands,
        /,
    ) -> None:
        """Fill `outputs` with the sum over the input tiles. Overlapping patches are summed."""

    def compute_abs_max(
        self, spec: AbsMaxSpec, tiling: Tiling, inputs: Vectors, operands: Operands, /
    ) -> Tensor:
        """Return the spec's reduction of each tile's inputs, (row tiles, column tiles, vectors)."""

    def compute_outer_product(
        self,
        specs: tuple[InputTransformSpec, InputTransformSpec],
        tiling: Tiling,
        x: Vectors,
        d: Vectors,
        operands: Operands,
        /,
    ) -> Tensor:
        """Return the sum of d·xᵀ over the vectors, after the transforms `specs` of x and of d."""

    def apply_pulses(
        self,
        spec: PulseUpdateSpec,
        tiling: Tiling,
        x: Vectors,
        d: Vectors,
        max_train_length: int,
        operands: Operands,
        /,
    ) -> None:
        """Apply the samples in order. No train may have more than `max_train_length` slots."""

    def run_cellwise(
        self, spec: CellwiseSpec, tiling: Tiling, device: torch.device, operands: Operands, /
    ) -> None:
        """Run the spec's steps on every cell of `tiling`."""

    def get_launch_context(self, device: torch.device, /) -> Hashable:
        """Return the state on which a launch list depends, or None if none can be used now."""

    def compare_bits(self, first: Tensor, second: Tensor, /) -> bool | Tensor:
        """Return whether any bit differs. On a GPU the result is a tensor with one 0 or 1."""

    def update_checksum(self, values: Tensor, checksum: Tensor, /) -> bool | Tensor:
        """Store the checksum of `values`, and return whether it changed, as `compare_bits` does."""


def get_backend(tensor: Tensor) -> Backend:
    """Return the back end for this tensor's device and dtype."""
    if tensor.dtype == torch.float64:
        return _import_backend("torch")
    return _import_backend(_forced_backend or _get_default_backend(tensor.device))


@contextlib.contextmanager
def use_backend(name: BackendName) -> Iterator[None]:
    """Run all analog layers, on all threads, on one back end for the duration of a `with` block.

    By default, CPU tensors use "numba", tensors on an NVIDIA GPU of compute capability 8.0 or later
    use "triton" if it is installed, and all others use "torch". Float64 tensors always use "torch".
    All back ends simulate the same physics, but their noise samples differ.

    Args:
        name: "torch" for the reference implementation, which compiles nothing and runs on any
            device; "numba" for the CPU kernels; or "triton" for the GPU kernels.

    Returns:
        A context manager that restores the previous choice on exit.

    Raises:
        ArgumentError: If `name` is not one of the three.
        CudaError: If `name` is "triton" and no supported version of Triton is installed.

    Example:
        >>> with ohmtorch.use_backend("torch"):
        ...     layer = ohmtorch.AnalogLinear(4, 2)
        ...     output = layer(torch.ones(3, 4))
        >>> output.shape
        torch.Size([3, 2])
    """
    global _forced_backend
    if name not in _PACKAGES:
        raise ArgumentError(f"no back end {name!r}; choose from {get_args(BackendName)}")
    if name == "triton" and (message := get_triton_error()):
        raise CudaError(message)
    previous_backend = _forced_backend
    _forced_backend = name
    try:
        yield
    finally:
        _forced_backend = previous_backend


@functools.cache
def _get_default_backend(device: torch.device) -> BackendName:
    if device.type == "cpu":
        return "numba"
    has_triton = device.type == "cuda" and torch.version.cuda and not get_triton_error()
    return "triton" if has_triton and torch.cuda.get_device_capability(device)[0] >= 8 else "torch"


@functools.cache
def _import_backend(name: BackendName) -> Backend:
    return importlib.import_module(f"{__name__}.{_PACKAGES[name]}")
