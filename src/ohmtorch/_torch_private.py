"""Every use of PyTorch's private interface."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils._pytree import tree_flatten, tree_map_only

#: For a tensor subclass that works at the dispatcher's level only.
no_torch_function: Any = torch._C._disabled_torch_function_impl
no_torch_function_modes: Any = torch._C.DisableTorchFunction
#: `torch.utils.swap_tensors` refuses tensors with weak references, such as an RNN's weights.
swap_implementations: Any = torch._C._swap_tensor_impl
is_any_autocast_enabled: Any = torch._C._is_any_autocast_enabled
#: `torch.compiler.disable`, but the compiler is imported at the first call.
disable_compiler: Any = torch._disable_dynamo
#: The parametrisations that `weight_norm` and `spectral_norm` register.
WeightNormParametrization: Any = parametrizations._WeightNorm
SpectralNormParametrization: Any = parametrizations._SpectralNorm

#: The code of the wrapper that runs an optimizer's step hooks around its `step` function.
_HOOKED_STEP_CODE = Optimizer.profile_hook_step(Optimizer.step).__code__


def make_wrapper_tensor(cls: type, template: Tensor) -> Any:
    """An instance of a tensor subclass that has this tensor's metadata and no storage."""
    wrapper: Tensor = Tensor._make_wrapper_subclass(
        cls, template.shape, strides=template.stride(), dtype=template.dtype, device=template.device
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # native code would get a null pointer
    return wrapper


def replace_instances(cls: type, replace: Callable[[Any], Any], nested: Any) -> Any:
    return tree_map_only(cls, replace, nested)


def flatten_tree(nested: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and their structure."""
    return tree_flatten(nested)


def find_aliased_arguments(operator: Any, args: Any, kwargs: Any) -> list[tuple[Any, bool]]:
    """The tensors that an operator writes (True) or returns a view of (False)."""
    schema, aliases = operator._schema, []
    values_by_name = (
        dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    )
    for argument in schema.arguments:
        if argument.alias_info is not None and argument.name in values_by_name:
            value = values_by_name[argument.name]
            items = value if isinstance(value, list | tuple) else [value]
            aliases += [(item, argument.alias_info.is_write) for item in items]
    return aliases


def is_inside_backward() -> bool:
    """True also while activation checkpointing repeats a forward pass."""
    return get_backward_id() != -1


def is_inside_autograd_node() -> bool:
    """In a callback of `queue_backward_callback`: whether its pass is nested in another."""
    return torch._C._current_autograd_node() is not None


def get_backward_id() -> int:
    """Differs between any two backward passes."""
    return torch._C._current_graph_task_id()


def queue_backward_callback(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def renew_accumulator(parameter: Tensor) -> None:
    """Autograd's node for a leaf keeps its first stream while any old graph refers to it."""
    values = parameter.data
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values


def get_version(tensor: Tensor) -> int:
    """The number of in-place operations on the tensor, except those through `.data`.

    An inference tensor counts none.
    """
    return 0 if tensor.is_inference() else tensor._version


def register_first_hook(leaf: Tensor, hook: Callable[[Tensor], Tensor]) -> None:
    """`leaf.register_hook(hook)`, but ahead of the hooks that are already registered."""
    handle = leaf.register_hook(hook)
    hooks: Any = leaf._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)  # autograd uses insertion order and ignores `move_to_end`


def find_step_cells(optimizer_class: type[Optimizer]) -> Iterator[CellType]:
    """Yield the closure cells that hold the `step` functions of this class and of its bases.

    PyTorch calls the function in such a cell after all pre-hooks and before all post-hooks.
    """
    pending = [vars(cls).get("step") for cls in optimizer_class.__mro__]
    visited: set[int] = set()
    while pending:
        function = pending.pop()
        if not callable(function) or id(function) in visited:
            continue
        visited.add(id(function))
        pending.append(getattr(function, "__wrapped__", None))
        if not isinstance(function, FunctionType):
            continue
        cells = function.__closure__ or ()
        if function.__code__ is _HOOKED_STEP_CODE:
            yield cells[_HOOKED_STEP_CODE.co_freevars.index("func")]
        else:  # a decorator that does not use `functools.wraps`
            pending += [cell.cell_contents for cell in cells if cell != CellType()]


def has_step_post_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks or _global_optimizer_post_hooks)


def find_reparametrization_hook(module: nn.Module, name: str) -> Any:
    """The forward pre-hook by which `prune`, `weight_norm` or `spectral_norm` computes a tensor."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name:
            return hook
        if isinstance(hook, WeightNorm | SpectralNorm) and hook.name == name:
            return hook
    return None


def get_collective_group(arguments: Iterable[Any]) -> Any:
    """The process group among the arguments of a `c10d` operator."""
    boxed = next(value for value in arguments if isinstance(value, torch.ScriptObject))
    return torch.distributed.ProcessGroup.unbox(boxed)


def get_reduced_parameters(wrapper: Any) -> list[nn.Parameter]:
    """The parameters of a DDP model, except those that it was told to ignore."""
    return [*wrapper._module_parameters, *wrapper._delay_all_reduce_params]


def uses_python_reducer(wrapper: Any) -> bool:
    return wrapper._use_python_reducer


def get_communication_hook(wrapper: Any) -> Callable[..., Any] | None:
    if not wrapper._comm_hooks:
        return None
    hook = wrapper._comm_hooks[-1][0]
    return hook.func if isinstance(hook, functools.partial) else hook


def has_in_backward_optimizers(wrapper: Any) -> bool:
    """Whether DDP's first forward pass is going to register a hook that steps optimizers."""
    parameters = () if wrapper._lazy_init_ran else wrapper._module_parameters
    return any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters)


def allows_uneven_inputs(wrapper: Any) -> bool:
    """Whether a DDP model is in a `Join` that lets some ranks train on without the others."""
    config = wrapper._join_config
    return config.enable and not config.throw_on_early_termination


def get_fsdp1_modules(wrapper: nn.Module, name: str, module: nn.Module) -> set[nn.Module]:
    """The modules that FSDP1 flattens if this is its registration of the wrapped module."""
    if name != "_fsdp_wrapped_module":
        return set()
    ignored_modules: Any = wrapper._ignored_modules
    return set(module.modules()) - ignored_modules


def get_running_ddp() -> Any:
    """The `DistributedDataParallel` model whose forward pass is running, if any."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def stop_broadcasting(wrapper: Any, buffer_names: Iterable[str]) -> None:
    wrapper.parameters_to_ignore.update(buffer_names)
    wrapper._assign_modules_buffers()


def get_current_stream_address(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def get_current_cuda_device() -> int:
    return torch._C._cuda_getDevice()
