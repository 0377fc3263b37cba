"""Data-parallel modes, run by each of two ranks. With `rank=None`, one process is the reference."""

import contextlib
import functools
import warnings

import torch
import torch.distributed as dist
from kinds import copy_state_dict
from support import make_inference_config, make_noiseless_device
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ohmtorch as om

HAS_BATCHED_COPY = "batched_grad_copy" in DistributedDataParallel.__init__.__code__.co_varnames


def make_model(digital_bias=True, seed=0):
    """Return a model with exact products and random pulses."""
    torch.manual_seed(seed)
    config = om.build_config("ttv2", make_noiseless_device(dw_min=0.002))
    config.forward.is_perfect = True
    config.backward.is_perfect = True
    config.mapping.digital_bias = digital_bias
    return om.convert_to_analog(nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), config)


def wrap_with_options(**options):
    return functools.partial(DistributedDataParallel, **options)


def wrap_with_python_reducer(model):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        return DistributedDataParallel(model)


def wrap_with_hook(hook, model):
    wrapper = DistributedDataParallel(model)
    wrapper.register_comm_hook(None, hook)
    return wrapper


def reduce_to_sum(_, bucket):
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


#: Functions that wrap a model in a mode that preserves the in-memory update.
WRAPPERS = {
    "plain": wrap_with_options(),
    "python_reducer": wrap_with_python_reducer,
    "replicate": replicate,
    "bucket views": wrap_with_options(gradient_as_bucket_view=True),
    "static graph": wrap_with_options(static_graph=True),
    "static graph with views": wrap_with_options(static_graph=True, gradient_as_bucket_view=True),
    "unused parameters": wrap_with_options(find_unused_parameters=True),
    "mean hook": functools.partial(wrap_with_hook, default_hooks.allreduce_hook),
}
if HAS_BATCHED_COPY:
    WRAPPERS["batched copy"] = wrap_with_options(batched_grad_copy=True)
    WRAPPERS["batched copy with views"] = wrap_with_options(
        batched_grad_copy=True, gradient_as_bucket_view=True
    )


@contextlib.contextmanager
def disable_synchronization(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def iterate_batches(rank):
    generator = torch.Generator().manual_seed(1)
    for batch in torch.randn(3, 2, 4, 4, generator=generator):
        yield batch.flatten(0, 1) if rank is None else batch[rank]


def train_in_memory(name, is_accumulating, rank=None):
    """`is_accumulating` also selects an analog bias, in-place zeroing and a clip of the norm."""
    module = make_model(digital_bias=not is_accumulating, seed=rank or 0)
    model = module if rank is None else WRAPPERS[name](module)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for index, inputs in enumerate(iterate_batches(rank)):
        optimizer.zero_grad(set_to_none=not is_accumulating)
        # A static graph has to reduce in its first backward pass.
        if is_accumulating and rank is not None and (index > 0 or "static" not in name):
            with disable_synchronization(model):
                (model(inputs[:2]).square().mean() / 2).backward()
            (model(inputs[2:]).square().mean() / 2).backward()
        else:
            model(inputs).square().mean().backward()
        if is_accumulating:
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()
    return copy_state_dict(module)


def average_manually(module):
    for parameter in module.parameters():
        dist.all_reduce(parameter.grad.data)
        parameter.grad.data /= 2


def replace_gradient(parameter):
    parameter.grad.copy_(torch.full_like(parameter, 0.25))


def train_digitally(name, rank=None):
    """Train on the digital route, which the reference selects by replacing its gradients."""
    module = make_model()
    model = module
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    if name.startswith("copy in hook"):
        for layer in module.analog_layers():
            layer.weight.register_post_accumulate_grad_hook(replace_gradient)
    if rank is not None and name != "manual all_reduce":
        model = DistributedDataParallel(module, gradient_as_bucket_view=name.endswith("views"))
    if rank is not None and name == "sum hook":
        model.register_comm_hook(None, reduce_to_sum)
    if rank is not None and name == "zero redundancy":
        optimizer = ZeroRedundancyOptimizer(module.parameters(), torch.optim.SGD, lr=0.1)
    for inputs in iterate_batches(rank):
        optimizer.zero_grad(set_to_none=False)
        model(inputs).square().mean().backward()
        if rank is None:
            for parameter in module.parameters():
                parameter.grad = parameter.grad * (2 if name == "sum hook" else 1)
        elif name == "manual all_reduce":
            average_manually(module)
        optimizer.step()
    return copy_state_dict(module)


DIGITAL_MODES = (
    "manual all_reduce",
    "sum hook",
    "zero redundancy",
    "copy in hook",
    "copy in hook with views",
)


class BranchingModel(nn.Module):
    """Rank 1 calls no analog layer, unless the layers are checkpointed."""

    def __init__(self, is_checkpointed):
        super().__init__()
        self.digital = nn.Linear(4, 4)
        self.analog = make_model(seed=dist.get_rank())
        self.is_checkpointed = is_checkpointed

    def forward(self, inputs):
        hidden = self.digital(inputs)
        if self.is_checkpointed:
            return checkpoint(self.analog, hidden, use_reentrant=True)
        return hidden if dist.get_rank() else self.analog(hidden)


def train_branching(is_checkpointed):
    module = BranchingModel(is_checkpointed)
    model = DistributedDataParallel(
        module, find_unused_parameters=not is_checkpointed, gradient_as_bucket_view=is_checkpointed
    )
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for inputs in iterate_batches(dist.get_rank()):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return copy_state_dict(module)


def train_twice_on_one_gradient():
    module = make_model()
    model = DistributedDataParallel(module)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    model(next(iterate_batches(dist.get_rank()))).sum().backward()
    optimizer.step()
    optimizer.step()
    return copy_state_dict(module)


def train_with_join(module):
    model = DistributedDataParallel(module)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    rank = dist.get_rank()
    batches = list(iterate_batches(rank))[rank:]  # Rank 1 has one batch fewer.
    with model.join():
        for inputs in batches:
            optimizer.zero_grad()
            model(inputs).sum().backward()
            optimizer.step()
    return copy_state_dict(module)


def train_manually_with_different_seeds():
    module = make_model(seed=dist.get_rank())
    module(torch.ones(4)).sum().backward()
    average_manually(module)
    torch.optim.SGD(module.parameters(), 0.1).step()


def train_with_fused_optimizer():
    model = DistributedDataParallel(make_model())
    model._register_fused_optim(torch.optim.SGD, 0.1)
    model(torch.ones(4))


def train_with_optimizer_in_backward():
    module = make_model()
    _apply_optimizer_in_backward(
        torch.optim.SGD, module.parameters(), {"lr": 0.1}, register_hook=False
    )
    DistributedDataParallel(module)(torch.ones(4))


#: Each key is a substring of the expected error message.
UNSUPPORTED_MODES = {
    "join()": lambda: train_with_join(make_model()),
    "manual all_reduce": train_manually_with_different_seeds,
    "fused": train_with_fused_optimizer,
    "in-backward": train_with_optimizer_in_backward,
    "FSDP1": lambda: FullyShardedDataParallel(make_model(), device_id=torch.device("cpu")),
}


def get_error_message(action):
    try:
        action()
    except om.ModuleError as error:
        return str(error)
    return "no error"


def run_modes(rank):
    """The caller turns `OhmtorchWarning` into an error, so the digital route fails by default."""
    results = {
        "in-memory": {
            (name, is_accumulating): train_in_memory(name, is_accumulating, rank)
            for name in WRAPPERS
            for is_accumulating in (False, True)
        }
    }
    with warnings.catch_warnings(action="ignore", category=om.OhmtorchWarning):
        results["digital"] = {name: train_digitally(name, rank) for name in DIGITAL_MODES}
        results["identical"] = {
            "skipped layers": train_branching(is_checkpointed=False),
            "reentrant checkpoint": train_branching(is_checkpointed=True),
            "two steps": train_twice_on_one_gradient(),
            "join": train_with_join(om.AnalogLinear(4, 2, rpu_config=make_inference_config())),
        }
        results["errors"] = {
            name: get_error_message(action) for name, action in UNSUPPORTED_MODES.items()
        }
    return results
