"""Compiles and launches Triton kernels.

Triton's own launcher would recompile for integer arguments that are 1 or multiples of 16. Here only
the trace, the `LaunchOptions` and the constexpr arguments select a compiled variant.
"""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, get_type_hints

import torch
from triton.compiler import ASTSource
from triton.runtime import KernelInterface

from ohmtorch._torch_private import get_current_cuda_device, get_current_stream_address
from ohmtorch.backends.gpu.codegen import TritonTrace
from ohmtorch.backends.gpu.compiler import CompileRequest, compile_kernels
from ohmtorch.backends.gpu.device_functions import INTERPRETED
from ohmtorch.backends.gpu.driver import CudaFunction
from ohmtorch.backends.gpu.interpreter import ArgumentType, InterpretedFunction, rebuild_tuple
from ohmtorch.backends.gpu.limits import ResourceLimitError, get_device_limits
from ohmtorch.errors import ShapeError
from ohmtorch.launch.builder import thread_state
from ohmtorch.launch.placeholders import get_value
from ohmtorch.launch.steps import BaseGetter, Launch, Step
from ohmtorch.tracing.graph import Trace
from ohmtorch.tracing.operands import Operands
from ohmtorch.tracing.ops import Kind
from ohmtorch.tracing.specs import KernelSpec

#: A kernel's run-time arguments: the operand words, and then named tuples.
type KernelArguments = tuple[tuple[int, ...], ...]

#: The operand words of a kernel without a trace. Triton accepts no empty tuple.
NO_OPERANDS = (0,)

_TRITON_TYPE_NAMES: dict[ArgumentType, str] = {
    Kind.INT: "i64",
    int: "i32",
    torch.uint16: "*u16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float32: "*fp32",
}
_INTERPRETED = bool(INTERPRETED)


class LaunchOptions(NamedTuple):
    warp_count: int
    #: The depth of the software pipeline in a matrix product's loop.
    stage_count: int = 1
    #: Whether all pointers in the named tuples are multiples of 16.
    is_aligned: bool = False


class _KernelVariant(NamedTuple):
    """All that is needed to compile a kernel. Of `arguments`, only the types are used."""

    kernel: KernelInterface
    options: LaunchOptions
    arguments: KernelArguments
    constants: tuple[int, ...]


class _LoadedKernel(NamedTuple):
    function: CudaFunction | InterpretedFunction
    #: The indices of the argument words that the kernel receives as 32-bit integers.
    int32_indices: list[int]


class _PlannedKernel(NamedTuple):
    """The kernel and the grid of one launch in a launch list."""

    function: CudaFunction | InterpretedFunction
    program_count: int
    stream: int
    #: Keeps alive the lookup tables whose addresses are among the argument words.
    launcher: "Launcher"


type _LoadRequests = dict[Hashable, tuple["Launcher", _KernelVariant]]


class _DryRunState(threading.local):
    #: While this is not None, `Launcher.launch` adds its variant to it and launches nothing.
    requests: _LoadRequests | None = None


_dry_run = _DryRunState()
#: Launchers with the same trace digest and device share their generated code and their kernels.
_kernel_cache: dict[
    tuple[str, torch.device], tuple[TritonTrace, dict[Hashable, _LoadedKernel]]
] = {}


class Launcher:
    """Launches kernels with the signature `(operands, *named tuples, TRACE, *constants)`.

    Attributes:
        limits: The limits of the device.
        constexprs: The constexprs of the trace.
        oversized_blocks: The block shapes with which `mvm_kernel` has exceeded `limits`.
    """

    def __init__(self, trace: Trace, device: torch.device) -> None:
        self.limits = get_device_limits(device)
        self.constexprs = trace.constexprs
        self.oversized_blocks: set[tuple[int, ...]] = set()
        if (trace.digest, device) not in _kernel_cache:
            _kernel_cache[trace.digest, device] = (TritonTrace(trace), {})
        self._triton_trace, self._loaded_kernels = _kernel_cache[trace.digest, device]
        self._device_index = device.index
        self._precompiled_keys: set[Hashable] = set()
        self._bind_operands = trace.create_binder(device)

    def bind_operands(self, operands: Operands) -> tuple[int, ...]:
        """Return the first argument of a kernel."""
        return *self._bind_operands(operands), 0  # Triton accepts no empty tuple

    def launch(
        self,
        kernel: KernelInterface,
        program_count: int,
        options: LaunchOptions,
        arguments: KernelArguments,
        *constants: int,
    ) -> None:
        """Launch `kernel` on the current stream, and add it to the launch list being planned."""
        if not _INTERPRETED and get_current_cuda_device() != self._device_index:
            with torch.cuda.device(self._device_index):
                self.launch(kernel, program_count, options, arguments, *constants)
            return
        key = (kernel.fn, options, constants)
        variant = _KernelVariant(kernel, options, arguments, constants)
        if _dry_run.requests is not None:
            _dry_run.requests[key] = (self, variant)
            return
        if not program_count:
            return
        if key not in self._loaded_kernels:
            _load_functions({key: (self, variant)})
        function, int32_indices = self._loaded_kernels[key]
        words = [word for group in arguments for word in group]
        if max(program_count, *(words[index] for index in int32_indices)) >= 2**31:
            raise ShapeError(f"a size in {kernel.fn.__name__} exceeds the limit of 2**31 - 1")
        stream = 0 if _INTERPRETED else get_current_stream_address(self._device_index)
        if thread_state.builder is not None:
            planned_kernel = _PlannedKernel(function, program_count, stream, self)
            thread_state.builder.add_launch(_make_batch, planned_kernel, words)
            words = [*map(get_value, words)]
        _, launch_kernel = function.prepare_launch(program_count, stream, words)
        launch_kernel()

    def precompile_kernels(self, key: Hashable, *launch_functions: Callable[[], None]) -> None:
        """Compile, in parallel, all kernels that `launch_functions` would launch.

        Only the first successful call with each `key` has an effect.
        """
        if key in self._precompiled_keys:
            return
        requests: _LoadRequests = {}
        _dry_run.requests = requests
        try:
            for launch_function in launch_functions:
                launch_function()
        finally:
            _dry_run.requests = None
        _load_functions(requests)
        self._precompiled_keys.add(key)

    def _load_function(self, variant: _KernelVariant, binary: Any) -> _LoadedKernel:
        """Load a `KernelBinary` on the device. In the interpreter, `binary` is None."""
        types = _get_argument_types(variant.arguments)
        flat_types = itertools.chain(*types)
        int32_indices = [index for index, type_ in enumerate(flat_types) if type_ is int]
        if _INTERPRETED:
            constants = (self._triton_trace, *variant.constants)
            return _LoadedKernel(
                InterpretedFunction(variant.kernel, types, constants), int32_indices
            )
        if message := self.limits.describe_excess(binary):
            raise ResourceLimitError(message, variant.kernel, variant.constants)
        with torch.cuda.device(self._device_index):
            return _LoadedKernel(CudaFunction(binary, self._device_index), int32_indices)

    def _create_request(self, variant: _KernelVariant) -> CompileRequest:
        kernel, options, arguments, constants = variant
        types = _get_argument_types(arguments)
        type_names = [rebuild_tuple(group, map(_TRITON_TYPE_NAMES.get, group)) for group in types]
        constexpr_names = ["constexpr"] * (1 + len(constants))
        signature = dict(zip(kernel.arg_names, [*type_names, *constexpr_names], strict=True))
        constexprs = {
            (len(arguments) + index,): value
            for index, value in enumerate((self._triton_trace, *constants))
        }
        attributes = {
            (group_index, field_index): [["tt.divisibility", 16]]
            for group_index in range(1, len(types))
            for field_index, type_ in enumerate(types[group_index])
            if options.is_aligned and isinstance(type_, torch.dtype)
        }
        source = ASTSource(kernel, signature, constexprs, attributes)
        return CompileRequest(source, self.limits.target, options.warp_count, options.stage_count)


def get_launcher(
    spec: KernelSpec,
    device: torch.device,
    operands: Operands,
    create_trace: Callable[[], Trace],
    variant: Hashable = None,
) -> Launcher:
    """Return the cached launcher of `spec` for this device, set of operand names and `variant`."""
    key = ("triton", device, variant, *operands)
    return spec.get_compiled(key, lambda: Launcher(create_trace(), device))


@functools.cache
def get_plain_launcher(device: torch.device) -> Launcher:
    """Return the launcher for kernels that call no traced program."""
    return Launcher(Trace({}), device)


def get_launch_context(device: torch.device) -> Hashable:
    """Return the thread and the stream, or None on another device or in a CUDA graph capture."""
    if _INTERPRETED:
        return "triton"
    if get_current_cuda_device() != device.index or torch.cuda.is_current_stream_capturing():
        return None
    return threading.get_ident(), get_current_stream_address(device.index)


def _make_batch(launches: list[Launch], get_bases: BaseGetter) -> Step:
    """Return a step of a launch list that patches the arguments of `launches` and issues them.

    Each launch has one argument buffer, so only one thread may run the step.
    """
    prepared_launches = []
    for kernel, words, relocations in launches:
        argument_buffer, launch = kernel.function.prepare_launch(
            kernel.program_count, kernel.stream, words
        )
        patches = [(index, base_index, words[index]) for index, base_index in relocations]
        prepared_launches.append((argument_buffer, patches, launch))

    def launch_all(values: list[Any], _keep_alive: object = launches) -> None:
        bases = get_bases(values)
        for argument_buffer, patches, launch in prepared_launches:
            for word_index, base_index, offset in patches:
                argument_buffer[word_index] = bases[base_index] + offset
            launch()

    return launch_all


def _load_functions(requests: _LoadRequests) -> None:
    """Compile and load those of the requested variants that are not loaded yet."""
    missing = [
        (key, launcher, variant)
        for key, (launcher, variant) in requests.items()
        if key not in launcher._loaded_kernels
    ]
    binaries: list[object] = [None] * len(missing)
    if missing and not _INTERPRETED:
        compile_requests = [launcher._create_request(variant) for _, launcher, variant in missing]
        binaries = compile_kernels(compile_requests)
    for (key, launcher, variant), binary in zip(missing, binaries, strict=True):
        launcher._loaded_kernels[key] = launcher._load_function(variant, binary)


def _get_argument_types(arguments: KernelArguments) -> list[tuple[ArgumentType, ...]]:
    operand_words, *named_tuples = arguments
    operand_types = (Kind.INT,) * len(operand_words)
    return [operand_types, *(_get_field_types(group.__class__) for group in named_tuples)]


@functools.cache
def _get_field_types(cls: Any) -> tuple[ArgumentType, ...]:
    """Return an instance of the named tuple `cls` whose values are the types of its fields."""
    hints = get_type_hints(cls, include_extras=True).values()
    return cls(*(getattr(hint, "__metadata__", [int])[0] for hint in hints))
