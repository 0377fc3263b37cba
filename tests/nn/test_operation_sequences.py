"""Random sequences of operations, on random configs, shapes, strides and dtypes."""

import copy
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kinds import CROSSBAR_KINDS, assert_exactly_equal, copy_state_dict, make_config_for_kind
from shapes import convert_with_tile_limits, draw_layer_case
from support import (
    DETERMINISTIC_PULSES,
    assert_near,
    make_noiseless_device,
    make_noiseless_io,
    make_perfect_io,
)

import ohmtorch as om

pytestmark = pytest.mark.filterwarnings("ignore::ohmtorch.OhmtorchWarning", "ignore:Using padding")
MAX_VECTOR_COUNT = 24


def draw_ternary_tensor(template):
    """Draw values from {-1, 0, 1}, whose sums are exact in any order, with random strides.

    The result has the shape, the dtype and the device of `template`.
    """
    permutation = torch.randperm(template.dim(), device="cpu").tolist()
    doubled_shape = [2 * template.shape[dim] for dim in permutation]
    values = torch.randint(-1, 2, doubled_shape, device="cpu").to(template)
    values = values[tuple(slice(None, None, 2) for _ in permutation)]
    values = values.permute([permutation.index(dim) for dim in range(template.dim())])
    return values.contiguous() if permutation[0] == 0 else values


# Each action takes a layer and an example input, and returns the tensors to compare.


def train_layer(layer, example_input, weight_decay=0.0):
    optimizer = torch.optim.SGD(layer.train().parameters(), lr=2**-5, weight_decay=weight_decay)
    optimizer.zero_grad()
    inputs = draw_ternary_tensor(example_input.to(layer.weight)).requires_grad_()
    outputs = layer(inputs)
    outputs.backward(draw_ternary_tensor(outputs))
    optimizer.step()
    return [outputs.detach(), inputs.grad]


def train_layer_with_decay(layer, example_input):
    return train_layer(layer, example_input, weight_decay=1.0)


def evaluate_layer(layer, example_input):
    with torch.inference_mode():
        return [layer.eval()(draw_ternary_tensor(example_input.to(layer.weight)))]


def drift_and_evaluate_layer(layer, example_input):
    if layer.rpu_config.noise_model:
        layer.eval().drift_analog_weights(1000.0)
    return evaluate_layer(layer, example_input)


def set_random_weights(layer, example_input):
    layer.set_weights(draw_ternary_tensor(layer.weight) / 4)
    return []


def write_random_weights(layer, example_input):
    layer.weight.data.copy_(draw_ternary_tensor(layer.weight) / 8)
    return [layer.weight.data.clone()]


# Each round trip takes a layer and its digital original, and returns an equivalent layer.


def copy_by_file(layer, digital):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "layer")
        om.save(layer, path)
        layer_copy = copy.deepcopy(digital).to(layer.weight)
        om.load(layer_copy, path)
    return layer_copy.train(layer.training)


def copy_by_state_dict(layer, digital):
    layer_copy = om.convert_to_analog(copy.deepcopy(digital).to(layer.weight), layer.rpu_config)
    layer_copy.load_state_dict(layer.state_dict())
    return layer_copy.train(layer.training)


def move_to_cpu_and_back(layer, digital):
    with om.use_backend("torch"):
        return layer.cpu().to(digital.weight.device)


ACTIONS = {
    "train": train_layer,
    "train with decay": train_layer_with_decay,
    "evaluate": evaluate_layer,
    "drift": drift_and_evaluate_layer,
    "set weights": set_random_weights,
    "write": write_random_weights,
}
ROUND_TRIPS = {
    "deepcopy": lambda layer, digital: copy.deepcopy(layer),
    "pickle": lambda layer, digital: pickle.loads(pickle.dumps(layer)),
    "file": copy_by_file,
    "state dict": copy_by_state_dict,
    "move": move_to_cpu_and_back,
}
# A repeated entry is drawn more often.
DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64, torch.half, torch.bfloat16])
OPERATION_NAMES = st.sampled_from([*ACTIONS, *ROUND_TRIPS, "train"])
#: An operation is the name of an action or a round trip, or a dtype to cast the layer to.
OPERATION_SEQUENCES = st.lists(OPERATION_NAMES | DTYPES, min_size=3, max_size=7)


def run_operations(config, case, operations):
    """Return the results of all actions with the weights after each, and the final layer."""
    digital, example_input, tile_limits = case
    torch.manual_seed(0)
    layer = convert_with_tile_limits(digital, config, tile_limits)
    results = []
    for operation in [*operations, "evaluate"]:
        if operation in ROUND_TRIPS:
            layer = ROUND_TRIPS[operation](layer, digital)
        elif operation in ACTIONS:
            torch.manual_seed(len(results))
            results += ACTIONS[operation](layer, example_input)
            results.append(layer.get_weights()[0])
        else:
            layer.to(operation)
    return results, layer


def has_few_vectors(case):
    digital, example_input, _ = case
    vector_count = digital(example_input).numel() // len(digital.weight)
    return vector_count <= MAX_VECTOR_COUNT


def remove_weight_decay(operations):
    return [operation for operation in operations if operation != "train with decay"]


@given(
    st.sampled_from(CROSSBAR_KINDS), draw_layer_case().filter(has_few_vectors), OPERATION_SEQUENCES
)
def test_round_trips_do_not_change_results(device, reference_backend, kind, case, operations):
    results, layer = run_operations(make_config_for_kind(kind), case, operations)
    direct_operations = [operation for operation in operations if operation not in ROUND_TRIPS]
    expected_results, expected_layer = run_operations(
        make_config_for_kind(kind), case, direct_operations
    )
    assert_exactly_equal(results, expected_results)
    assert_exactly_equal(copy_state_dict(layer), copy_state_dict(expected_layer))
    assert all(tensor.isfinite().all() for tensor in results)


def make_noiseless_config(algorithm):
    """Use powers of two for steps and rates, so that all backends round pulse counts equally."""
    device_config = make_noiseless_device(dw_min=2**-7, w_min=-8.0, w_max=8.0)
    update = om.UpdateParameters(desired_bl=4, pulse_type=DETERMINISTIC_PULSES)
    if algorithm != "mp":  # mixed precision always uses both kinds of management
        update.update_bl_management = False
        update.update_management = False
    if algorithm == "inference":
        config = om.InferenceRPUConfig(forward=make_noiseless_io(out_bound=1.3))
    else:
        config = om.build_config(algorithm, device_config, make_perfect_io(), update)
    config.noise_model = om.StateIndependentNoiseModel(
        prog_noise_scale=0.0, drift_nu_std=0.0, read_noise_scale=0.0
    )
    config.drift_compensation = None
    if algorithm == "ttv2":
        config.update = update
        config.device.fast_lr = 2**-5
        config.device.transfer_lr = 8.0
    return config


@pytest.mark.slow_to_compile
@pytest.mark.slow_to_interpret
@pytest.mark.parametrize("backend", ["numba", "triton"], indirect=True)
@given(
    st.sampled_from(["sgd", "ttv2", "mp", "inference"]),
    draw_layer_case().filter(has_few_vectors),
    OPERATION_SEQUENCES.map(remove_weight_decay),
)
def test_compiled_backend_matches_reference_backend(backend, algorithm, case, operations):
    digital, _, _ = case
    for parameter in digital.parameters():
        parameter.data = draw_ternary_tensor(parameter) / 4
    results, _ = run_operations(make_noiseless_config(algorithm), case, operations)
    with om.use_backend("torch"):
        expected_results, _ = run_operations(make_noiseless_config(algorithm), case, operations)
    for actual, expected in zip(results, expected_results, strict=True):
        relative_tolerance = max(1e-5, torch.finfo(actual.dtype).eps)
        assert_near(actual, expected, relative_tolerance * max(1, expected.abs().max().item()))
