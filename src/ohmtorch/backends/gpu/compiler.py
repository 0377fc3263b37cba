"""Compiles kernels with Triton, or loads them from the kernel cache.

Triton's own cache raises on I/O errors and returns truncated binaries unchecked, so it is
redirected to a temporary directory.
"""

import contextlib
import functools
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ohmtorch.backends.cache import CacheEntry

#: Triton's knobs are process-wide.
_knobs_lock = threading.Lock()


class CompileRequest(NamedTuple):
    source: ASTSource
    target: GPUTarget
    warp_count: int
    stage_count: int


class KernelBinary(NamedTuple):
    name: str
    cubin: bytes
    warp_count: int
    shared_bytes: int
    tensor_memory_columns: int


def compile_kernels(requests: Sequence[CompileRequest]) -> list[KernelBinary]:
    """Return one binary for each request. Cache misses are compiled in parallel."""
    with _knobs_lock:
        entries = [_get_cache_entry(request) for request in requests]
        payloads = [entry.read_payload() for entry in entries]
        if None not in payloads:  # needs no temporary directory
            return list(map(_load_or_compile, requests, entries, payloads))
        with _redirect_triton_cache(), ThreadPoolExecutor() as pool:
            return list(pool.map(_load_or_compile, requests, entries, payloads))


def _load_or_compile(
    request: CompileRequest, entry: CacheEntry, payload: bytes | None
) -> KernelBinary:
    if payload is not None:
        return KernelBinary(*pickle.loads(payload))
    binary = _compile_kernel(request)
    entry.write_payload(pickle.dumps(tuple(binary)))
    return binary


def _get_cache_entry(request: CompileRequest) -> CacheEntry:
    variables = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("TRITON_") and not name.endswith(("_DIR", "_HOME"))
    )
    versions = (triton.__version__, request.source.hash())
    key = (versions, request.target, request.warp_count, request.stage_count, variables)
    return CacheEntry(key, os.environ.get("TRITON_CACHE_DIR"))


def _compile_kernel(request: CompileRequest) -> KernelBinary:
    options = {
        "num_warps": request.warp_count,
        "num_stages": request.stage_count,
        "enable_fp_fusion": True,  # the default depends on Triton's version
    }
    compiled = triton.compile(request.source, request.target, options)
    metadata = compiled.metadata
    assert not metadata.global_scratch_size and not metadata.profile_scratch_size
    return KernelBinary(
        name=metadata.name,
        cubin=compiled.kernel,
        warp_count=metadata.num_warps,
        shared_bytes=metadata.shared,
        tensor_memory_columns=metadata.tmem_size or 0,
    )


@contextlib.contextmanager
def _redirect_triton_cache() -> Iterator[None]:
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = _get_temporary_directory().name
        yield


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Return a directory that lasts until exit: another library's thread may compile into it."""
    return tempfile.TemporaryDirectory(prefix="ohmtorch-", ignore_cleanup_errors=True)
