"""Checkpoints round-trip for models with unusual tensors, buffers, attributes and layers."""

import collections
import threading

import numpy as np
import pytest
import torch
from kinds import (
    AllLayersModel,
    assert_exactly_equal,
    copy_state_dict,
    make_converted_model,
    make_small_model,
    train_on_random_data,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import ohmtorch as om
from ohmtorch.storage.tensors import view_bytes

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.filterwarnings("ignore:Sparse", "ignore:ComplexHalf"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_uncopyable_attributes_are_preserved(path):
    model = make_converted_model("ttv2")
    om.save(model, path)
    expected = copy_state_dict(model)
    train_on_random_data(model, torch.optim.SGD(model.parameters(), 0.1))
    with path.open("rb") as log_file:
        attributes = [model(torch.randn(1, 2, 4)), threading.Lock(), log_file, iter(range(3))]
        model.attributes = list(attributes)
        om.load(model, path)
    assert_exactly_equal(copy_state_dict(model), expected)
    assert all(
        actual is original for actual, original in zip(model.attributes, attributes, strict=True)
    )


REPARAMETRIZATIONS = {
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "hook-based spectral norm": nn.utils.spectral_norm,
}


@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
@pytest.mark.parametrize("is_analog", [False, True])
def test_reparametrized_layers_load(path, name, is_analog):
    config = om.InferenceRPUConfig()
    config.forward.is_perfect = True
    source = om.convert_to_analog(make_small_model(), config) if is_analog else make_small_model()
    target = om.convert_to_analog(make_small_model(), config) if is_analog else make_small_model()
    for model in source, target:
        REPARAMETRIZATIONS[name](model[3])
        train_on_random_data(model, torch.optim.SGD(model.parameters(), 0.1))
    om.save(source.eval(), path)
    om.load(target.eval(), path)
    inputs = torch.randn(3, 2, 4)
    assert_exactly_equal(target(inputs), source(inputs))


TENSOR_FACTORIES = {
    "bfloat16": lambda: torch.randn(3).bfloat16(),
    "float8": lambda: torch.randn(2, 3).to(torch.float8_e4m3fn),
    "float8 scalar": lambda: torch.randn(()).to(torch.float8_e5m2),
    "uint16": lambda: torch.randint(999, (3,)).to(torch.uint16),
    "complex128": lambda: torch.randn(3, dtype=torch.complex128),
    "conjugate": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "empty": lambda: torch.empty(0, 3),
    "empty complex": lambda: torch.empty(2, 0, dtype=torch.complex64),
    "scalar": lambda: torch.randn(()),
    "strided": lambda: torch.randn(4, 6).T[::2],
    "expanded": lambda: torch.randn(3).expand(2, 3),
    "inference": torch.inference_mode()(lambda: torch.randn(3)),
    "COO": lambda: torch.randn(4, 4).relu().to_sparse(),
    "CSR": lambda: torch.randn(4, 4).relu().to_sparse_csr(),
    "CSC": lambda: torch.randn(4, 4).relu().to_sparse_csc(),
}


def assert_same_bytes(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.layout == expected.layout
    assert torch.equal(view_bytes(actual.to_dense()), view_bytes(expected.to_dense()))


@pytest.mark.parametrize("name", TENSOR_FACTORIES)
def test_any_tensor_loads_and_rolls_back(path, name):
    source = nn.Linear(2, 2)
    target = nn.Linear(2, 2)
    mismatched = nn.Linear(2, 3)
    for model in source, target, mismatched:
        model.register_buffer("table", TENSOR_FACTORIES[name]())
    om.save(source, path, value=source.table)
    assert_same_bytes(om.load(target, path)["value"], source.table)
    assert_same_bytes(target.table, source.table)
    table = mismatched.table
    expected = mismatched.table.clone()
    with pytest.raises(om.CheckpointError, match="size mismatch"):
        om.load(mismatched, path)
    assert mismatched.table is table
    assert_same_bytes(table, expected)


@pytest.mark.parametrize("saved_shape, initial_shape", [((3, 2), (0,)), ((2,), None), (None, (2,))])
def test_buffer_is_resized_to_the_saved_shape(path, saved_shape, initial_shape):
    source = make_converted_model("sgd")
    target = make_converted_model("sgd")
    source.register_buffer("cache", torch.randn(saved_shape) if saved_shape else None)
    target.register_buffer("cache", torch.randn(initial_shape) if initial_shape else None)
    om.save(source, path)
    om.load(target, path)
    assert_exactly_equal(target.cache, source.cache)


def test_batch_norm_statistics_of_another_size_are_rejected(path):
    om.save(nn.BatchNorm1d(3, affine=False), path)
    with pytest.raises(om.CheckpointError, match="running_mean"):
        om.load(nn.BatchNorm1d(4, affine=False), path)


def test_untied_weights_are_rejected_by_a_tied_model(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    om.save(model, path)
    model[1].weight = model[0].weight
    with pytest.raises(om.CheckpointError, match="0.weight and 1.weight are tied"):
        om.load(model, path)


class VersionedModule(nn.Module):
    _version = 3
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


def test_extra_state_and_the_module_version_load(path):
    source = VersionedModule()
    target = VersionedModule()
    source.extra = [
        {1, 2},
        b"\x00a",
        1j,
        torch.int8,
        torch.device("cpu"),
        collections.deque([1], 4),
    ]
    om.save(source, path)
    om.load(target, path)
    assert (target.extra, target.extra[-1].maxlen) == (source.extra, 4)
    assert target.loaded_version == 3


def test_loaded_values_do_not_depend_on_the_file(path):
    source = VersionedModule()
    target = VersionedModule()
    source.extra = torch.ones(4)
    om.save(source, path, value=torch.ones(4))
    value = om.load(target, path)["value"]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_exactly_equal([target.extra, value], [torch.ones(4)] * 2)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.float32).reshape(2, 3).T[::-1],
        np.arange(3, dtype=np.uint32),
        np.array(1.5),
        np.zeros((0, 2), bool),
        np.array([["a", "bc"]]),
        np.array([None, [1]], object),
    ],
)
def test_numpy_arrays_load_as_arrays(path, array):
    model = nn.Linear(1, 1)
    om.save(model, path, history={"array": array})
    loaded = om.load(model, path)["history"]["array"]
    assert type(loaded) is np.ndarray
    np.testing.assert_array_equal(loaded, array, strict=True)


def make_lazy_model():
    return nn.Sequential(nn.LazyConv1d(3, 3), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))


def test_lazy_layers_load_before_and_after_their_first_call(path):
    source = make_lazy_model()
    inputs = torch.randn(3, 2, 4)
    om.save(source, path)
    om.load(source, path)
    source(inputs)
    source = om.convert_to_analog(source, om.InferenceRPUConfig()).eval()
    om.save(source, path)
    target = make_lazy_model().eval()
    om.load(target, path)
    outputs = []
    for model in source, target:
        torch.manual_seed(1)
        outputs.append(model(inputs))
    assert_exactly_equal(*outputs)
    assert [type(layer) for layer in target] == [type(layer) for layer in source]


@pytest.mark.parametrize("kind", ["ttv2", "hardware-aware"])
@pytest.mark.parametrize("is_analog", [False, True])
def test_a_meta_model_resumes_with_its_optimizer(path, kind, is_analog):
    source = make_converted_model(kind, AllLayersModel)
    optimizer = torch.optim.SGD(source.head.parameters(False), 0.1, momentum=0.9)
    train_on_random_data(source, optimizer)
    om.save(source, path, optimizer=optimizer)
    train_on_random_data(source, optimizer)
    with torch.device("meta"):
        target = make_converted_model(kind, AllLayersModel) if is_analog else AllLayersModel()
    optimizer = torch.optim.SGD(target.head.parameters(False), 0.1, momentum=0.9)
    om.load(target, path, optimizer=optimizer)
    train_on_random_data(target, optimizer)
    assert_exactly_equal(copy_state_dict(target), copy_state_dict(source))


def test_a_meta_recurrent_layer_keeps_its_parameters(path):
    source = nn.LSTM(2, 3)
    om.save(source, path)
    target = nn.LSTM(2, 3, device="meta")
    inputs = torch.randn(4, 1, 2)
    weight = target.weight_hh_l0
    om.load(target, path)
    for model in source, target:
        model(inputs)[0].sum().backward()
    assert_exactly_equal(weight.grad, source.weight_hh_l0.grad)


def test_a_meta_model_cannot_be_saved(path):
    with pytest.raises(om.CheckpointError, match="'weight': a tensor on the meta device"):
        om.save(nn.Linear(2, 2, device="meta"), path)
