"""Loads and launches compiled kernels through the CUDA driver API.

This skips Triton's launcher, which needs a C compiler for each signature.
"""

import array
import ctypes
import functools
import sys
from collections.abc import Callable, MutableSequence
from ctypes import byref, c_char_p, c_void_p

from ohmtorch.backends.gpu.compiler import KernelBinary
from ohmtorch.errors import CudaError

_CUDA_ERROR_INVALID_CONTEXT = 201
_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
#: Triton appends pointers to scratch memory to a kernel's parameters. These kernels use none.
_UNUSED_SCRATCH_POINTERS = (0, 0, 0, 0)


@functools.cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _check_status(status: int) -> None:
    if status:
        message = c_char_p()
        _load_driver().cuGetErrorString(status, byref(message))
        raise CudaError(f"CUDA error {status}: {(message.value or b'').decode()}")


def _set_primary_context(device_index: int) -> None:
    """Make the device's primary context current. A thread has none until it first calls CUDA."""
    driver = _load_driver()
    device = ctypes.c_int()
    context = c_void_p()
    _check_status(driver.cuDeviceGet(byref(device), device_index))
    _check_status(driver.cuDevicePrimaryCtxRetain(byref(context), device))
    _check_status(driver.cuCtxSetCurrent(context))


class CudaFunction:
    """A compiled kernel, loaded on one device."""

    def __init__(self, binary: KernelBinary, device_index: int) -> None:
        driver = _load_driver()
        module = c_void_p()
        self._device_index = device_index
        self._handle = c_void_p()
        self._block_shape = (32 * binary.warp_count, 1, 1)
        self._shared_bytes = binary.shared_bytes
        _set_primary_context(device_index)
        _check_status(driver.cuModuleLoadData(byref(module), binary.cubin))
        _check_status(driver.cuModuleGetFunction(byref(self._handle), module, binary.name.encode()))
        attribute = _CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check_status(driver.cuFuncSetAttribute(self._handle, attribute, binary.shared_bytes))

    def prepare_launch(
        self, program_count: int, stream: int, words: list[int]
    ) -> tuple[MutableSequence[int], Callable[[], None]]:
        """Return a buffer with one 64-bit word for each argument, and a function that launches.

        The function passes the contents that the buffer has at the time of the call.
        """
        argument_buffer = array.array("q", [*words, *_UNUSED_SCRATCH_POINTERS])
        address = argument_buffer.buffer_info()[0]
        argument_pointers = array.array("q", range(address, address + 8 * len(argument_buffer), 8))
        launch_kernel = _load_driver().cuLaunchKernel
        grid_shape = (program_count, 1, 1)
        launch_arguments = (
            self._handle,
            *grid_shape,
            *self._block_shape,
            self._shared_bytes,
            c_void_p(stream),
            c_void_p(argument_pointers.buffer_info()[0]),
            None,
        )

        def launch(_keep_alive: object = (argument_buffer, argument_pointers)) -> None:
            status = launch_kernel(*launch_arguments)
            if status == _CUDA_ERROR_INVALID_CONTEXT:
                _set_primary_context(self._device_index)
                status = launch_kernel(*launch_arguments)
            if status:
                _check_status(status)

        return argument_buffer, launch
