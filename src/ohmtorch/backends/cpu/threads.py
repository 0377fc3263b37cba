"""Runs a kernel's entry point on all of PyTorch's intra-op threads."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch


def run_in_parallel(entry: Callable[[int], None], address: int, thread_count: int) -> None:
    """Call `entry(address)` once on each of `thread_count` threads, the caller's included.

    Pass `torch.get_num_threads()`: libgomp terminates the threads that a smaller team leaves idle.
    """
    if gomp_parallel := find_gomp_parallel():
        gomp_parallel(entry, address, thread_count, 0)
        return
    pool = _get_thread_pool(os.getpid(), thread_count - 1)
    futures = [pool.submit(entry, address) for _ in range(thread_count - 1)]
    try:
        entry(address)
    finally:
        wait(futures)


@functools.cache
def find_gomp_parallel() -> Any:
    """Return `GOMP_parallel`, or None where PyTorch does not export it, as on Windows.

    Joining PyTorch's OpenMP team keeps its spinning threads from competing with a second pool.
    """
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function:
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return function


@functools.lru_cache(maxsize=1)
def _get_thread_pool(process_id: int, worker_count: int) -> ThreadPoolExecutor:
    """`process_id` is part of the cache key because a forked child inherits no threads."""
    return ThreadPoolExecutor(worker_count, thread_name_prefix="ohmtorch")
