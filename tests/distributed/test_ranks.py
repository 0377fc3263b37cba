"""Two processes that communicate over gloo on loopback. One test starts them for all checks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from distributed import modes, ranks
from kinds import AllLayersModel, assert_exactly_equal

import ohmtorch as om


def check_replicas(rank_0, rank_1):
    pairs = list(zip(rank_0["ddp"], rank_1["ddp"], strict=True))
    pairs.append((rank_0["compiled kernels"], rank_1["compiled kernels"]))
    for result, replica_result in pairs:
        assert_exactly_equal(result["final"], replica_result["final"])
        bias_name = "3.bias" if "3.bias" in result["final"] else "head.bias"
        assert not torch.equal(result["initial"][bias_name], result["final"][bias_name])
    # 3 steps, 2 ranks, the larger batch of 3, and inputs and errors of both layers in float32.
    assert rank_0["ddp"][0]["bytes"] == 3 * 2 * 3 * (8 + 6 + 6 + 2) * 4


def check_joint_batches(rank_0, rank_1):
    assert_exactly_equal(rank_0["joint"], rank_1["joint"])
    for case, state in rank_0["joint"].items():
        torch.testing.assert_close({case: state}, {case: ranks.train_on_joint_batches(case)})


def check_modes(rank_0, rank_1):
    for group in "in-memory", "digital", "identical":
        assert_exactly_equal(rank_0[group], rank_1[group])
    for key, state in rank_0["in-memory"].items():
        torch.testing.assert_close({key: state}, {key: modes.train_in_memory(*key)})
    for name, state in rank_0["digital"].items():
        with pytest.warns(om.OhmtorchWarning, match="computed digitally"):
            expected = modes.train_digitally(name)
        torch.testing.assert_close({name: state}, {name: expected})
    for name, message in [*rank_0["errors"].items(), *rank_1["errors"].items()]:
        assert name in message


def check_shards(rank_0, rank_1, output_directory):
    assert_exactly_equal(rank_0["fsdp"], rank_1["fsdp"])
    expected = ranks.run_hardware_aware_workflow(output_directory)
    torch.testing.assert_close(rank_0["fsdp"], expected, atol=1e-4, rtol=0)
    unsharded_model = AllLayersModel()
    om.load(unsharded_model, output_directory / "sharded.safetensors")
    assert isinstance(unsharded_model.down, om.AnalogConv1d)
    assert "use DDP" in rank_0["pulsed fsdp"]


def check_sweeps(rank_0, rank_1):
    expected = ranks.run_sweep(shard=False)
    assert rank_0["sweep"]["table"] == rank_1["sweep"]["table"] == expected["table"]
    assert rank_0["sweep"]["call count"] + rank_1["sweep"]["call count"] == expected["call count"]
    assert "by zero" in rank_0["failing sweep"]
    assert "rank 0 failed" in rank_1["failing sweep"]


def test_two_ranks_match_one_process(tmp_path):
    tests_directory = Path(__file__).parent.parent
    environment = {
        "PYTHONPATH": os.pathsep.join([str(tests_directory), *sys.path]),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    loopback_options = (
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    command = *torchrun, *loopback_options, ranks.__file__, tmp_path
    subprocess.run(command, env=os.environ | environment, check=True, timeout=600)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    with om.use_backend("torch"):
        check_replicas(*results)
        check_joint_batches(*results)
        check_modes(*(result["modes"] for result in results))
        check_shards(*results, tmp_path)
        check_sweeps(*results)
