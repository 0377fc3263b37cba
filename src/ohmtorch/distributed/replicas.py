"""Keeps the crossbars of a `DistributedDataParallel` model identical on all ranks.

DDP averages the dense gradients. In-memory updates need the samples, so at the optimizer's step
each rank gathers those of all ranks, and applies them in rank order with the same random numbers.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ohmtorch._torch_private import (
    disable_compiler,
    get_reduced_parameters,
    get_running_ddp,
    stop_broadcasting,
    uses_python_reducer,
)
from ohmtorch.algorithms.samples import Samples
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.weight_storage import follow_overwritten_buffers
from ohmtorch.distributed import modes
from ohmtorch.distributed.registry import find_layers
from ohmtorch.distributed.sample_exchange import SampleExchange

#: The DDP models that have analog layers and have started to train.
synchronizers_by_wrapper: "weakref.WeakKeyDictionary[nn.Module, ReplicaSynchronizer]" = (
    weakref.WeakKeyDictionary()
)
#: The crossbars that have run a synchronizing forward pass since their last step.
pending_synchronizers: "weakref.WeakKeyDictionary[Crossbar, ReplicaSynchronizer]" = (
    weakref.WeakKeyDictionary()
)
#: By crossbar: a DDP model that `get_running_ddp` does not report during its forward pass.
_implicit_wrappers: "weakref.WeakKeyDictionary[Crossbar, weakref.ref[DistributedDataParallel]]" = (
    weakref.WeakKeyDictionary()
)


def register_ddp_forward(crossbar: Crossbar, trains: bool) -> None:
    """Record a layer's forward pass in the DDP model that runs it, if there is one."""
    if not trains:
        return
    wrapper = get_running_ddp()
    if _implicit_wrappers and crossbar in _implicit_wrappers:
        wrapper = _implicit_wrappers[crossbar]()
    if wrapper is None:
        return
    synchronizer = _get_synchronizer(wrapper)
    synchronizer.is_forward_synchronized = wrapper.require_backward_grad_sync
    if pending_synchronizers.get(crossbar) is not synchronizer:
        synchronizer.start_forward()
    synchronizer.restore_gradients()


def _get_synchronizer(wrapper: DistributedDataParallel) -> "ReplicaSynchronizer":
    if wrapper not in synchronizers_by_wrapper:
        synchronizers_by_wrapper[wrapper] = ReplicaSynchronizer(wrapper)
    return synchronizers_by_wrapper[wrapper]


@disable_compiler
def _prepare_ddp_forward(wrapper: DistributedDataParallel, _: object) -> None:
    """A forward pre-hook, which also runs on a rank whose forward pass skips all analog layers."""
    if wrapper.module.training or torch.is_grad_enabled():
        synchronizer = _get_synchronizer(wrapper)
        synchronizer.start_forward()
        synchronizer.save_gradients()


def _detect_wrapper(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """A global registration hook, which runs when a data-parallel wrapper is constructed."""
    if module is None:
        return
    modes.reject_fsdp1(parent, name, module)
    if not (isinstance(parent, DistributedDataParallel) and name == "module"):
        return
    layers = find_layers(get_reduced_parameters(parent))
    # `replicate()` wraps a list of the parameters, and never calls its DDP model.
    if uses_python_reducer(parent) or isinstance(module, nn.ParameterList):
        crossbars = [layer.analog_module for layer in layers]
        _implicit_wrappers.update(dict.fromkeys(crossbars, weakref.ref(parent)))
    elif layers:
        parent.register_forward_pre_hook(_prepare_ddp_forward)


nn.modules.module.register_module_module_registration_hook(_detect_wrapper)


def get_averaging_wrapper(crossbar: Crossbar) -> DistributedDataParallel | None:
    """Return the DDP model that averages the gradients of `crossbar` in this backward pass."""
    synchronizer = pending_synchronizers.get(crossbar)
    if synchronizer is None:
        return None
    wrapper = synchronizer.get_wrapper()
    if wrapper is None or not modes.averages_gradients(wrapper):
        return None
    return wrapper if synchronizer.is_synchronizing() else None


def expects_mean_copy(crossbar: Crossbar) -> bool:
    """Return whether DDP will `copy_` the mean over the ranks into the gradients of `crossbar`."""
    wrapper = get_averaging_wrapper(crossbar)
    return wrapper is not None and not modes.uses_bucket_views(wrapper)


def bytes_gathered(model: nn.Module) -> int:
    """Return how many bytes of samples a DDP model has gathered for in-memory updates.

    This traffic is in addition to DDP's reduction of the gradients. Steps on the digital route
    gather no samples.

    Args:
        model: The `DistributedDataParallel` wrapper, not the module inside it.

    Returns:
        The bytes that all ranks have sent so far, including the padding to the largest batch. It
        is 0 for a model that is not a DDP wrapper, or that has not trained yet.

    Example:
        >>> ohmtorch.bytes_gathered(ohmtorch.AnalogLinear(4, 2))
        0
    """
    return (
        synchronizers_by_wrapper[model].sample_exchange.gathered_bytes
        if model in synchronizers_by_wrapper
        else 0
    )


class ReplicaSynchronizer:
    """Synchronizes the crossbars of one DDP model with their replicas on the other ranks.

    Attributes:
        get_wrapper: Returns the DDP model, or None after it was collected.
        sample_exchange: Gathers the samples of in-memory updates.
        is_forward_synchronized: Whether the last forward pass was outside `no_sync`.
    """

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.get_wrapper: weakref.ref[Any] = weakref.ref(wrapper)
        self.sample_exchange = SampleExchange(wrapper.process_group)
        self.is_forward_synchronized = False
        self._process_group = wrapper.process_group
        self._world_size = dist.get_world_size(wrapper.process_group)
        #: By crossbar index: the fewest batches that any of its input ranges was initialized from.
        self._range_batch_counts: dict[int, int] = {}
        layers = find_layers(get_reduced_parameters(wrapper))
        self._layer_references = [weakref.ref(layer) for layer in layers]
        self._saved_gradients: list[tuple[Tensor, Tensor]] = []
        self._broadcast_crossbars: weakref.WeakSet[Crossbar] = weakref.WeakSet()
        self._broadcast_new_state(self._get_crossbars())

    def _get_crossbars(self) -> list[Crossbar]:
        """Return the crossbars of the layers that still exist, and are still analog."""
        layers = [reference() for reference in self._layer_references]
        return [
            layer.analog_module
            for layer in layers
            if layer is not None and "analog_module" in layer._modules
        ]

    def _broadcast_new_state(self, crossbars: Sequence[Crossbar]) -> None:
        """Broadcast each crossbar's buffers from rank 0 once, and not in every call as DDP does."""
        new_crossbars = [
            crossbar for crossbar in crossbars if crossbar not in self._broadcast_crossbars
        ]
        if not new_crossbars:
            return
        wrapper: Any = self.get_wrapper()
        buffer_ids = {id(buffer) for crossbar in new_crossbars for buffer in crossbar.buffers()}
        named_buffers = wrapper.module.named_buffers()
        buffer_names = (name for name, buffer in named_buffers if id(buffer) in buffer_ids)
        stop_broadcasting(wrapper, buffer_names)
        for crossbar in new_crossbars:
            # The write count is host state, so it is broadcast as a part of the write key.
            crossbar.write_key += crossbar.host_state.write_count
            crossbar.host_state.write_count = 0
            for buffer in crossbar.buffers():
                dist.broadcast(buffer, group=self._process_group, group_src=0)
            follow_overwritten_buffers(crossbar)
        self._broadcast_crossbars.update(new_crossbars)

    def start_forward(self) -> None:
        """Add all crossbars to `pending_synchronizers`, because a rank may skip some layers."""
        wrapper: Any = self.get_wrapper()
        if wrapper.require_backward_grad_sync or uses_python_reducer(wrapper):
            crossbars = self._get_crossbars()
            modes.check_ddp_mode(wrapper, crossbars)
            self._broadcast_new_state(crossbars)
            pending_synchronizers.update(dict.fromkeys(crossbars, self))

    def is_synchronizing(self) -> bool:
        """Return whether DDP reduces the gradients of the present backward pass."""
        wrapper: Any = self.get_wrapper()
        if uses_python_reducer(wrapper):
            return wrapper.require_backward_grad_sync
        return self.is_forward_synchronized

    def save_gradients(self) -> None:
        """Save the sampled gradients, which DDP replaces by views when it rebuilds its buckets."""
        wrapper: Any = self.get_wrapper()
        if modes.uses_bucket_views(wrapper):
            self._saved_gradients = [
                (parameter, parameter.grad)
                for parameter in get_reduced_parameters(wrapper)
                if parameter.grad is not None and type(parameter.grad) is not Tensor
            ]

    def restore_gradients(self) -> None:
        while self._saved_gradients:
            parameter, gradient = self._saved_gradients.pop()
            parameter.grad = gradient

    def synchronize_running_state(self) -> None:
        """Synchronize the state that each rank has derived from its local batches."""
        for index, crossbar in enumerate(self._get_crossbars()):
            config = crossbar.plan.config
            operands = crossbar.get_operands()
            for name in sorted(name for name in operands if name.endswith("average_peak")):
                self._average_over_ranks(operands[name])
            if config.modifier.enable_during_test:
                dist.broadcast(operands["modifier_key"], group=self._process_group, group_src=0)
            batch_count = self._range_batch_counts.get(index, 0)
            is_initializing = batch_count < config.pre_post.input_range.init_from_data
            if crossbar.input_range is not None and is_initializing:
                self._average_over_ranks(crossbar.input_range.data)
                batch_counts = crossbar.input_range_update_idx
                dist.all_reduce(batch_counts, dist.ReduceOp.MAX, self._process_group)
                self._range_batch_counts[index] = int(batch_counts.min())

    def _average_over_ranks(self, values: Tensor) -> None:
        dist.all_reduce(values, group=self._process_group)
        values /= self._world_size

    def gather_samples(
        self, crossbars: Sequence[Crossbar], local_batches: Sequence[list[Samples] | None]
    ) -> list[list[Samples] | None]:
        """Return the samples of all ranks for each crossbar, or None if any rank has none."""
        return self.sample_exchange.gather_samples(crossbars, local_batches)
