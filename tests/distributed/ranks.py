"""The program of each of two ranks under torchrun. It saves its results for `test_ranks.py`."""

import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from distributed.modes import run_modes
from kinds import (
    CROSSBAR_KINDS,
    AllLayersModel,
    copy_state_dict,
    make_converted_model,
    make_small_model,
    train_on_random_data,
)
from support import make_inference_config, make_noiseless_device, make_noiseless_io
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ohmtorch as om
from ohmtorch.distributed.shards import gather_tensor

#: The arguments of `train_replica`.
REPLICA_CASES = [
    *((kind, make_small_model, 0.0) for kind in CROSSBAR_KINDS),
    ("agad", AllLayersModel, 0.0),
    ("agad", make_small_model, 0.9),
    ("hardware-aware", AllLayersModel, 0.9),
]
JOINT_BATCH_CASES = "pulsed", "ttv2", "momentum", "accumulated", "clipped", "compiled"


def train_replica(kind, make_model, momentum):
    """Train under DDP, with a different seed and a different batch size on each rank."""
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(make_converted_model(kind, make_model))
    initial_state = copy_state_dict(model.module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=momentum)
    train_on_random_data(model, optimizer, steps=3, batch=2 + rank)
    return {
        "initial": initial_state,
        "final": copy_state_dict(model.module),
        "bytes": om.bytes_gathered(model),
    }


def select_batch(rank_batches, rank):
    """Return the batch of `rank`, or the joint batch of all ranks if `rank` is None."""
    return rank_batches.flatten(0, 1) if rank is None else rank_batches[rank]


def train_on_joint_batches(case, rank=None):
    """Train with exact products and random pulses. With `rank=None`, train without DDP."""
    torch.manual_seed(0)
    algorithm = "ttv2" if case == "ttv2" else "sgd"
    config = om.build_config(algorithm, make_noiseless_device(dw_min=0.002))
    config.forward.is_perfect = True
    config.backward.is_perfect = True
    module = om.convert_to_analog(make_small_model(), config)
    wrapper = module if rank is None else DistributedDataParallel(module)
    model = torch.compile(wrapper, backend="aot_eager") if case == "compiled" else wrapper
    momentum = 0.9 if case == "momentum" else 0.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    for rank_batches in torch.randn(4, 2, 4, 2, 4):
        inputs = select_batch(rank_batches, rank)
        optimizer.zero_grad()
        if rank is None or case != "accumulated":
            model(inputs).square().mean().backward()
        else:
            with wrapper.no_sync():
                (model(inputs[:2]).square().mean() / 2).backward()
            (model(inputs[2:]).square().mean() / 2).backward()
        if case == "clipped":
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return copy_state_dict(module)


def run_hardware_aware_workflow(output_directory, rank=None):
    """Train, save, train, load, drift and write weights. With `rank=None`, do not shard."""
    torch.manual_seed(0)
    preset = om.StandardHWATrainingPreset()
    config = make_inference_config(
        make_noiseless_io(), mapping=preset.mapping, clip=preset.clip, remap=preset.remap
    )
    model = om.convert_to_analog(AllLayersModel(), config)
    if rank is not None:
        for module in model.down, model.attention, model:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = torch.randn(5, 2, 3, 2, 4)
    file_name = "unsharded.safetensors" if rank is None else "sharded.safetensors"
    checkpoint_path = output_directory / file_name
    results = {}

    def record_output(name):
        with torch.no_grad():
            results[name] = model(batches[0, 0])

    for step_index, rank_batches in enumerate(batches):
        if step_index == 2:
            om.save(model, checkpoint_path, optimizer=optimizer)
        if step_index == 3:
            om.load(model, checkpoint_path, optimizer=optimizer)
        optimizer.zero_grad()
        model(select_batch(rank_batches, rank)).square().mean().backward()
        optimizer.step()
        record_output(f"step {step_index}")
    results["weight"] = gather_tensor(model.down.weight).detach().clone()
    torch.manual_seed(5)
    model.eval().drift_analog_weights(3600.0)
    record_output("drifted")
    if rank is not None:
        model.reshard()  # Otherwise `parameters()` returns the root's temporary unsharded copies.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.5)
    record_output("written")
    return results


def run_sweep(shard):
    """Return the sweep's table as text, and how often this process evaluated the metric."""
    torch.manual_seed(0)
    model = make_converted_model("inference")
    inputs = torch.randn(5, 2, 4)
    call_count = 0

    def compute_metric(model):
        nonlocal call_count
        call_count += 1
        return model(inputs).square().mean()

    table = om.sweep(model, compute_metric, [1, 3600], chips=3, progress=False, shard=shard)
    return {"table": str(table), "call count": call_count}


def get_error_message(action):
    try:
        action()
    except (om.OhmtorchError, RuntimeError, ZeroDivisionError) as error:
        return str(error)
    return None


def run_failing_sweep():
    """The metric divides by zero on rank 0 only."""
    model = make_converted_model("inference")
    om.sweep(model, lambda _: 1 / dist.get_rank(), [1], chips=2, shard=True)


def main(output_directory):
    warnings.simplefilter("error", om.OhmtorchWarning)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2,))

    def shard_pulsed_model():
        fully_shard(make_converted_model("sgd"), mesh=mesh)

    with om.use_backend("torch"):
        results = {
            "ddp": [train_replica(*case) for case in REPLICA_CASES],
            "joint": {case: train_on_joint_batches(case, rank) for case in JOINT_BATCH_CASES},
            "modes": run_modes(rank),
            "fsdp": run_hardware_aware_workflow(output_directory, rank),
            "sweep": run_sweep(shard=True),
            "failing sweep": get_error_message(run_failing_sweep),
            "pulsed fsdp": get_error_message(shard_pulsed_model),
        }
    results["compiled kernels"] = train_replica("ttv2", make_small_model, 0.0)
    torch.save(results, output_directory / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
