"""Analog layers in threads and forked processes, and the memory that training retains."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kinds import (
    assert_exactly_equal,
    copy_state_dict,
    make_converted_model,
    make_small_model,
    train_on_random_data,
)
from support import make_noiseless_device, make_perfect_read_config, run_optimizer_step

import ohmtorch as om


@pytest.mark.parametrize("algorithm", ["sgd", "ttv2"])
def test_training_in_threads_matches_sequential_training(device, algorithm):
    device_config = om.build_config(algorithm, make_noiseless_device(dw_min=0.01)).device
    config = make_perfect_read_config(device_config)
    models = [om.convert_to_analog(make_small_model(), config) for _ in range(4)]
    inputs = torch.randn(9, 2, 4)

    def train_copy(model):
        model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(20):
            run_optimizer_step(model, optimizer, inputs)
        return copy_state_dict(model)

    with ThreadPoolExecutor(4) as pool:
        threaded_states = list(pool.map(train_copy, models))
    assert_exactly_equal(threaded_states, [train_copy(model) for model in models])


def test_threads_can_share_one_model(device):
    model = make_converted_model("inference").eval()
    model.drift_analog_weights(3600.0)
    for layer in model.analog_layers():
        layer.rpu_config.forward.out_noise = 0.0
    batches = [torch.randn(1 + index % 5, 2, 4) for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        threaded_outputs = list(pool.map(model, batches))
    assert_exactly_equal(threaded_outputs, [model(batch) for batch in batches])


#: Trains one layer in the main process, while forked data loader workers call another.
FORKED_WORKERS_SCRIPT = """
import torch

import ohmtorch as om

torch.set_num_threads(3)
config = om.SingleRPUConfig(forward=om.IOParameters(is_perfect=True))
layer = om.AnalogLinear(300, 300, rpu_config=config)
inputs = torch.randn(300, 300)
encoder = om.AnalogLinear(300, 300, rpu_config=config).requires_grad_(False)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
expected_batches = encoder(inputs).split(150)
loader = torch.utils.data.DataLoader(
    inputs,
    batch_size=150,
    num_workers=2,
    multiprocessing_context="fork",
    timeout=100,
    collate_fn=lambda rows: encoder(torch.stack(rows)),
)
for _ in range(2):
    for batch, expected in zip(loader, expected_batches, strict=True):
        torch.testing.assert_close(batch, expected)
        layer(batch).square().mean().backward()
        optimizer.step()
assert torch.get_num_threads() == 3
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_layers_run_in_forked_workers_and_preserve_thread_count():
    subprocess.run([sys.executable, "-c", FORKED_WORKERS_SCRIPT], check=True, timeout=300)


def count_live_tensors():
    gc.collect()
    return sum(issubclass(type(instance), torch.Tensor) for instance in gc.get_objects())


@pytest.mark.parametrize("kind", ["agad", "hardware-aware"])
def test_training_steps_do_not_leak_tensors(reference_backend, kind):
    model = make_converted_model(kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train_on_random_data(model, optimizer, steps=5)
    initial_count = count_live_tensors()
    train_on_random_data(model, optimizer, steps=5)
    assert count_live_tensors() <= initial_count
