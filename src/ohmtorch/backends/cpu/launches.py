"""Launches compiled kernels: one at a time from Python, or a batch in one native call.

A kernel's entry point takes one block of 64-bit words, which starts with the header below.
"""

import array
import ctypes
import functools
import threading
import types as python_types
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from llvmlite import ir
from numba import types

from ohmtorch.backends.cpu.compiler import compile_entry_point
from ohmtorch.backends.cpu.simd.lanes import make_intrinsic
from ohmtorch.backends.cpu.threads import find_gomp_parallel, run_in_parallel
from ohmtorch.backends.fingerprint import compute_fingerprint
from ohmtorch.launch.steps import BaseGetter, Launch, Step

#: Word indices in a block. Threads claim workers and items by incrementing the first two.
NEXT_WORKER, NEXT_ITEM, ITEM_COUNT, SCRATCH, SCRATCH_BYTES, HEADER_SIZE = range(6)
#: Word indices in the argument of `_run_batch`.
_TABLE, _MEMORY, _BASES = range(3)
#: Word indices in a table. Its launches follow each other from `_FIRST_LAUNCH` on.
_LAUNCH_COUNT, _TEAM_SIZE, _GOMP_PARALLEL, _BLOCK_BYTES, _FIRST_LAUNCH = range(5)
_CACHE_LINE_BYTES = 64

EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class CompiledKernel(Protocol):
    entry_point: Any
    entry_address: int


class _ThreadMemory(threading.local):
    """The scratch memory of the launches that one Python thread makes."""

    buffer: object = None
    address = 0
    byte_count = 0

    def reserve(self, byte_count: int) -> int:
        """Return the address of at least this many bytes, aligned to a cache line."""
        if self.byte_count < byte_count:
            buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
            self.buffer = buffer
            self.address = _round_to_cache_line(buffer.ctypes.data)
            self.byte_count = byte_count
        return self.address


_memory = _ThreadMemory()


def launch_kernel(kernel: CompiledKernel, words: Sequence[int]) -> None:
    """Run all items of one launch, on PyTorch's threads if there are several."""
    block = array.array("q", words)
    team_size = torch.get_num_threads()
    worker_count = min(block[ITEM_COUNT], team_size)
    block[SCRATCH] = _memory.reserve(worker_count * block[SCRATCH_BYTES])
    if worker_count > 1:
        run_in_parallel(kernel.entry_point, block.buffer_info()[0], team_size)
    elif worker_count:
        kernel.entry_point(block.buffer_info()[0])


def make_batch(launches: list[Launch], get_bases: BaseGetter) -> Step:
    """Return the step that runs these launches in order, with the present number of threads."""
    team_size = torch.get_num_threads()
    gomp_parallel = find_gomp_parallel()
    if team_size > 1 and not gomp_parallel:  # only Python can reach the replacement thread pool

        def launch_each(values: list[Any]) -> None:
            bases = get_bases(values)
            for launch in launches:
                launch_kernel(launch.kernel, launch.resolve_words(bases))

        return launch_each

    gomp_address = ctypes.cast(gomp_parallel, ctypes.c_void_p).value or 0
    block_bytes = _round_to_cache_line(8 * max(len(launch.words) for launch in launches))
    table = array.array("q", [len(launches), team_size, gomp_address, block_bytes])
    for kernel, words, relocations in launches:
        table.extend([kernel.entry_address, len(words), len(relocations), *words])
        table.extend(index for relocation in relocations for index in relocation)
    table_address = table.buffer_info()[0]
    byte_count = block_bytes + max(
        min(words[ITEM_COUNT], team_size) * words[SCRATCH_BYTES] for _, words, _ in launches
    )
    run_batch, _ = get_batch_runner()

    def launch_all(values: list[Any], _keep_alive: object = (table, launches)) -> None:
        argument = array.array("q", [table_address, _memory.reserve(byte_count)])
        argument.fromlist(get_bases(values))
        run_batch(argument.buffer_info()[0])

    return launch_all


@functools.cache
def get_batch_runner() -> tuple[Any, object]:
    """Return `_run_batch` as a native function, and the object that owns its code."""
    function = python_types.FunctionType(_run_batch.__code__, globals())
    function.__qualname__ = f"run_batch_{compute_fingerprint('cpu', '')}"
    compiled = compile_entry_point(function)
    return EntryPoint(compiled.address), compiled


def _run_batch(argument: Any) -> None:
    """Each launch is (entry address, word count, relocation count, words, relocations)."""
    table = _to_pointer(argument[_TABLE])
    block_address = argument[_MEMORY]
    block = _to_pointer(block_address)
    position = _FIRST_LAUNCH
    for _ in range(table[_LAUNCH_COUNT]):
        entry_address = table[position]
        word_count = table[position + 1]
        relocation_count = table[position + 2]
        position += 3
        for word_index in range(word_count):
            block[word_index] = table[position + word_index]
        position += word_count
        for _ in range(relocation_count):
            block[table[position]] += argument[_BASES + table[position + 1]]
            position += 2
        block[SCRATCH] = block_address + table[_BLOCK_BYTES]
        if block[ITEM_COUNT] > 1 and table[_TEAM_SIZE] > 1:
            _call_on_team(table[_GOMP_PARALLEL], entry_address, block_address, table[_TEAM_SIZE])
        else:
            _call_entry_point(entry_address, block_address)


@make_intrinsic(types.CPointer(types.int64))
def _to_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, address.type.as_pointer())


@make_intrinsic(types.void)
def _call_entry_point(builder: Any, entry_address: Any, block_address: Any) -> None:
    _emit_call(builder, entry_address, [block_address])


@make_intrinsic(types.void)
def _call_on_team(
    builder: Any, gomp_address: Any, entry_address: Any, block_address: Any, team_size: Any
) -> None:
    """`GOMP_parallel(function, data, thread count, flags)`"""
    unsigned = ir.IntType(32)
    arguments = [entry_address, block_address, builder.trunc(team_size, unsigned), unsigned(0)]
    _emit_call(builder, gomp_address, arguments)


def _emit_call(builder: Any, address: Any, arguments: list[Any]) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)


def _round_to_cache_line(byte_count: int) -> int:
    return -(-byte_count // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
