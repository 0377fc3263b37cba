"""Decorators for device functions: Python functions that only kernels can call.

`numba.njit` would optimize and assemble a function again for each of its transitive callers. A
device function stays unoptimized LLVM IR until it is linked into a kernel, which is optimized once.
It takes positional arguments only, and cannot allocate memory.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, registry
from numba.extending import intrinsic


class _UnoptimizedLibrary(codegen.JITCodeLibrary):
    """A code library that skips optimization and machine code generation."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def device_function(function: Callable[..., Any], force_inline: bool = False) -> Any:
    """Make `function` callable from kernels. It is compiled once per tuple of argument types."""

    @functools.cache
    def compile_overload(argument_types: tuple[types.Type, ...]) -> Any:
        flags = compiler.Flags()
        flags.no_compile = True
        flags.no_cpython_wrapper = True
        flags.no_cfunc_wrapper = True
        flags.error_model = "numpy"  # no check for division by zero
        flags.forceinline = force_inline
        flags.nrt = False
        target_context = registry.cpu_target.target_context
        return compiler.compile_extra(
            registry.cpu_target.typing_context,
            target_context,
            function,
            args=argument_types,
            return_type=None,
            flags=flags,
            locals={},
            library=_UnoptimizedLibrary(target_context.codegen(), function.__name__),
        )

    def define(_typing_context: object, *argument_types: types.Type) -> Any:
        overload = compile_overload(tuple(map(types.unliteral, argument_types)))
        signature = overload.signature

        def lower(context: Any, builder: ir.IRBuilder, _signature: object, values: Any) -> ir.Value:
            context.add_linking_libs([overload.library])
            arguments = cgutils.unpack_tuple(builder, values[0])
            return context.call_internal(builder, overload.fndesc, signature, arguments)

        return signature.return_type(types.StarArgTuple.from_types(signature.args)), lower

    define.__name__ = function.__name__
    return intrinsic(define)


def inline_device_function(function: Callable[..., Any]) -> Any:
    """As `device_function`, but always inlined: a call in an inner loop would spill registers."""
    return device_function(function, force_inline=True)
