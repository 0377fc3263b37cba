"""Compiles a kernel's entry point with Numba, or loads it from the kernel cache."""

import logging
import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from numba import types
from numba.core import config, serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult

from ohmtorch.backends.cache import CacheEntry
from ohmtorch.backends.cpu.simd import target

_SIGNATURE = (types.CPointer(types.int64),), types.void
_logger = logging.getLogger(__name__)


class _FunctionCache:
    """Implements Numba's cache interface on a `CacheEntry`.

    Numba's cache writes into the package directory, raises on I/O errors, and lets concurrent
    processes on different CPUs load each other's machine code.
    """

    def __init__(self, function_name: str) -> None:
        versions = numba.__version__, llvmlite.__version__, sys.version
        key = function_name, versions, target.TRIPLE, target.CPU_NAME, target.FEATURE_STRING
        self._entry = CacheEntry(key, config.CACHE_DIR)

    def load_overload(self, signature: object, target_context: Any) -> Any:
        target_context.refresh()
        payload = self._entry.read_payload()
        if payload is None:
            return None
        try:
            return CompileResult._rebuild(target_context, *pickle.loads(payload))
        except Exception as error:  # unpickling can raise any type
            _logger.info("cannot load a cached kernel: %r", error)
            return None

    def save_overload(self, signature: object, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # addresses are valid in one process only
            self._entry.write_payload(serialize.dumps(result._reduce()))


def compile_entry_point(function: Callable[[Any], None]) -> Any:
    """Return a C callback `void(int64 *)`. `function.__qualname__` must identify its code."""
    callback: Any = CFunc(function, _SIGNATURE, locals={}, options={"_nrt": False})
    callback._cache = _FunctionCache(function.__qualname__)
    callback.compile()
    return callback
