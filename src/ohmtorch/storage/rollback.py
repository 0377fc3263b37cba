"""Undoes a load that fails, in place and without copying modules.

A snapshot records each object's class and attributes, and each container's items, by reference.
Only the values of tensors are copied, to host memory. Objects that hold no model state, such as
locks, files and loggers, are neither copied nor inspected.
"""

import collections
import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ohmtorch._torch_private import swap_implementations
from ohmtorch.config.base import Settings
from ohmtorch.crossbar.plan import Plan
from ohmtorch.distributed.shards import is_sharded
from ohmtorch.errors import CheckpointError
from ohmtorch.nn.model import AnalogLayerBase
from ohmtorch.optim.hooks import untrack_parameters
from ohmtorch.storage.generators import find_devices, get_generator_states, set_generator_states
from ohmtorch.storage.tensors import view_bytes

#: The exceptions that `load_state_dict` raises for the state of an incompatible object.
_MISMATCH_ERRORS = RuntimeError, ValueError, LookupError, TypeError, AttributeError, AssertionError
_STATELESS_TYPES = {str, int, float, bool, type(None), *weakref.ProxyTypes}


@contextlib.contextmanager
def roll_back_on_error(path: str | Path, objects: Iterable[Any]) -> Iterator["Snapshot"]:
    """Restore `objects` and the random generators if the block, which loads `path`, raises.

    Raises:
        CheckpointError: If the exception indicates that the file does not match `objects`. Any
            other exception propagates unchanged.
    """
    snapshot = Snapshot(list(objects))
    try:
        yield snapshot
    except BaseException as error:
        snapshot.restore_objects()
        if isinstance(error, _MISMATCH_ERRORS):
            raise CheckpointError(f"{path} does not fit: {error}") from error
        raise


class Snapshot:
    """The state of modules, optimizers and other objects with a `state_dict`.

    Args:
        roots: The objects to record, with all state that is reachable from them.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._devices = find_devices(roots)
        self._generator_states = get_generator_states(self._devices)
        self._modules = [root for root in roots if isinstance(root, nn.Module)]
        self._analog_layers = self._find_analog_layers()
        #: By `id`. The references keep the objects alive, so that no `id` is reused.
        self._visited: dict[int, object] = {}
        #: Each restores one tensor, container or class in place, and can be repeated.
        self._restorers: list[Callable[[], object]] = []
        #: Calls of `load_state_dict` and `set_extra_state`, for state that attributes omit.
        self._setters: list[Callable[[], object]] = []
        self._swapped_tensors: list[tuple[Tensor, Tensor]] = []
        # Modules come first, so that the tensors of an object shared with an optimizer are copied.
        for root in sorted(roots, key=lambda root: not isinstance(root, nn.Module)):
            self._record_recursively(root)
            if not isinstance(root, nn.Module) and not _replaces_state(root):
                self._record_setter(root.load_state_dict, root.state_dict())

    def swap_tensors(self, tensor: Tensor, replacement: Tensor) -> None:
        """Give `tensor` the device, memory and flags of `replacement`, until a rollback."""
        swap_implementations(tensor, replacement)
        self._swapped_tensors.append((tensor, replacement))

    def restore_generators(self) -> None:
        set_generator_states(self._devices, self._generator_states)

    def restore_objects(self) -> None:
        """Restore the recorded state. A `KeyboardInterrupt` restarts this idempotent operation."""
        converted_layers = self._find_analog_layers() - self._analog_layers
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                return self._restore_state(converted_layers)

    def _restore_state(self, converted_layers: set[Any]) -> None:
        while self._swapped_tensors:
            swap_implementations(*self._swapped_tensors.pop())
        # The restorers run first, because a setter's argument may alias overwritten memory.
        self._run_restorers()
        if self._setters:
            while self._setters:
                with contextlib.suppress(Exception):  # This method may have failed the load.
                    self._setters.pop()()
            self._run_restorers()
        for layer in converted_layers:
            untrack_parameters(layer)
        for layer in self._analog_layers:
            layer.analog_module.plan.algorithm.invalidate_aging_kernels()
            layer.analog_module.mark_state_changed()
        Settings.edits[0] += 1  # Makes each layer compare its config with its plan again.
        self.restore_generators()

    def _run_restorers(self) -> None:
        for restore in self._restorers:
            restore()

    def _find_analog_layers(self) -> set[Any]:
        return {layer for root in self._modules for layer in AnalogLayerBase.analog_layers(root)}

    def _record_setter(self, setter: Callable[[Any], object], state: Any) -> None:
        self._record_recursively(state)
        self._setters.append(functools.partial(setter, state))

    def _record_recursively(self, root: object) -> None:
        """Record `root`, and each object that is reachable from it and not yet recorded."""
        pending = [(root, True)]
        while pending:
            value, copies_tensors = pending.pop()
            if id(value) in self._visited or type(value) in _STATELESS_TYPES:
                continue
            if isinstance(value, Tensor) and not copies_tensors:
                continue
            self._visited[id(value)] = value
            copies_tensors = copies_tensors and not _replaces_state(value)
            pending += [(child, copies_tensors) for child in self._record_object(value)]

    def _record_object(self, value: Any) -> Iterable[Any]:
        """Record one object, and return those that it refers to."""
        if isinstance(value, Tensor):
            self._restorers.append(_TensorBackup(value).restore_tensor)
        elif isinstance(value, tuple):
            return value
        elif type(value) in (dict, collections.OrderedDict, collections.defaultdict):
            self._restorers.append(functools.partial(_restore_dict, value, dict(value)))
            return value.values()
        elif type(value) in (list, set, collections.deque):
            self._restorers.append(functools.partial(_restore_items, value, list(value)))
            return value
        elif _holds_state(value):
            self._restorers.append(functools.partial(_restore_class, value, type(value)))
            if isinstance(value, nn.Module) and _has_extra_state(value):
                self._record_setter(value.set_extra_state, value.get_extra_state())
            return [vars(value)]
        return ()


class _TensorBackup:
    """A tensor's class, a reference to its memory, and a host copy of its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.tensor_class = type(tensor)
        self.is_lazy = nn.parameter.is_lazy(tensor)
        self.requires_grad = tensor.requires_grad
        with torch.no_grad():
            self.data = tensor.to_local() if is_sharded(tensor) else tensor.data  # type: ignore[attr-defined]
        has_values = not (self.is_lazy or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn)
        self.values = self.data.detach().to("cpu", copy=True) if has_values else None

    @torch.no_grad()
    def restore_tensor(self) -> None:
        tensor = self.tensor
        data = self.data
        values = self.values
        if self.is_lazy:
            tensor.data = data
            tensor.__class__ = self.tensor_class
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if values is None:
            return
        if data.layout != torch.strided:
            tensor.resize_as_sparse_(values.to(tensor.device)).copy_(values)
            return
        is_plain = type(data) is Tensor and not data.is_quantized
        is_local = is_plain and not is_sharded(tensor)
        if is_local and _get_memory_layout(tensor) != _get_memory_layout(data):
            tensor.data = data
        # Unchanged memory is not written, because it may be read-only or have a stride of 0.
        if not (is_plain and torch.equal(view_bytes(data.cpu()), view_bytes(values))):
            with torch.inference_mode(data.is_inference()):
                data.detach().copy_(values)


def _get_memory_layout(tensor: Tensor) -> tuple[int, torch.dtype, torch.Size, tuple[int, ...]]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _holds_state(value: object) -> bool:
    """Return whether a load may modify the attributes of `value`.

    A load replaces plans and configs and never modifies them, so they need no record.
    """
    cls = type(value)
    is_package_class = cls.__module__.startswith("ohmtorch.")
    is_package_state = is_package_class and not isinstance(value, Plan | Settings)
    has_attributes = cls.__dictoffset__ != 0 and not isinstance(value, type)
    return has_attributes and (is_package_state or hasattr(cls, "load_state_dict"))


def _replaces_state(value: object) -> bool:
    """Return whether `value` loads into new tensors, as optimizers do, so that none is copied."""
    return getattr(type(value), "load_state_dict", None) is Optimizer.load_state_dict


def _has_extra_state(module: nn.Module) -> bool:
    cls = type(module)
    has_getter = cls.get_extra_state is not nn.Module.get_extra_state
    return has_getter and cls.set_extra_state is not nn.Module.set_extra_state


def _restore_class(value: object, cls: type) -> None:
    if type(value) is not cls:
        value.__class__ = cls


def _restore_dict(container: dict[object, object], items: dict[object, object]) -> None:
    if not (_is_identical(container, items) and _is_identical(container.values(), items.values())):
        container.clear()
        container.update(items)


def _restore_items(container: Any, items: list[object]) -> None:
    if _is_identical(container, items):
        return
    container.clear()
    if isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_identical(first: Collection[object], second: Collection[object]) -> bool:
    """Return whether both contain the same objects in the same order.

    An unchanged container is not written, because another thread may be reading it.
    """
    return len(first) == len(second) and all(map(operator.is_, first, second))
