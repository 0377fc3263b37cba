"""Detects data-parallel modes, and rejects those that analog layers do not support."""

from collections.abc import Sequence
from typing import NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ohmtorch._torch_private import (
    allows_uneven_inputs,
    get_communication_hook,
    get_fsdp1_modules,
    has_in_backward_optimizers,
    uses_python_reducer,
)
from ohmtorch.crossbar.crossbar import Crossbar
from ohmtorch.crossbar.device_aging import has_aging
from ohmtorch.errors import ModuleError
from ohmtorch.hwa.clipping import WeightRemapType

_HOOK_PACKAGE = "torch.distributed.algorithms.ddp_comm_hooks"
_MEAN_HOOK_NAMES = "allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"
_OPTIMIZER_HOOK_MODULES = (
    f"{_HOOK_PACKAGE}.optimizer_overlap_hooks",
    f"{_HOOK_PACKAGE}.ddp_zero_hook",
)


def averages_gradients(wrapper: DistributedDataParallel) -> bool:
    """Return whether the reduction of `wrapper` is guaranteed to be the mean over the ranks."""
    hook = get_communication_hook(wrapper)
    if hook is None:
        return True
    return hook.__module__ == f"{_HOOK_PACKAGE}.default_hooks" and hook.__name__ in _MEAN_HOOK_NAMES


def uses_bucket_views(wrapper: DistributedDataParallel) -> bool:
    """Return whether DDP replaces each `.grad` by a bucket view, instead of copying into it."""
    return wrapper.gradient_as_bucket_view and not uses_python_reducer(wrapper)


def check_ddp_mode(wrapper: DistributedDataParallel, crossbars: Sequence[Crossbar]) -> None:
    """Raise `ModuleError` if the mode of `wrapper` skips updates, or lets replicas diverge."""
    if allows_uneven_inputs(wrapper) and any(map(_has_training_state, crossbars)):
        raise ModuleError(
            "DDP's join() for uneven inputs cannot keep the crossbars' state equal on all ranks; "
            "give each rank the same number of batches, or pass throw_on_early_termination=True"
        )
    hook = get_communication_hook(wrapper)
    has_optimizer_hook = hook is not None and hook.__module__ in _OPTIMIZER_HOOK_MODULES
    if not (has_optimizer_hook or has_in_backward_optimizers(wrapper)):
        return
    if any(
        crossbar.plan.constrains_weights or _has_training_state(crossbar) for crossbar in crossbars
    ):
        raise ModuleError(
            "an optimizer that runs inside DDP's communication hook (overlap_with_ddp, a fused or "
            "an in-backward optimizer) cannot update crossbars; call optimizer.step() after "
            "backward()"
        )


def _has_training_state(crossbar: Crossbar) -> bool:
    """Return whether training changes crossbar state that has to be equal on all ranks."""
    plan = crossbar.plan
    config = plan.config
    return bool(
        not plan.uses_layer_weight
        or plan.has_weight_dependent_state
        or config.remap.type is not WeightRemapType.NONE
        or config.modifier.enable_during_test
        or (crossbar.input_range is not None and config.pre_post.input_range.init_from_data)
        or any(name.endswith("average_peak") for name in crossbar.get_operands())
        or has_aging(crossbar)
    )


def reject_fsdp1(parent: nn.Module, name: str, module: nn.Module) -> None:
    """Raise if `parent` is FSDP1, and is about to flatten the parameters of an analog layer."""
    if any(isinstance(child, Crossbar) for child in get_fsdp1_modules(parent, name, module)):
        raise ModuleError(
            "FullyShardedDataParallel (FSDP1) flattens the weights that crossbars hold; "
            "use fully_shard (FSDP2) or DistributedDataParallel"
        )


def reject_data_parallel() -> NoReturn:
    """Raise the error for an analog layer that `nn.DataParallel` replicates."""
    raise ModuleError(
        "nn.DataParallel discards the state of its replicas' crossbars after each call; "
        "use DistributedDataParallel"
    )
