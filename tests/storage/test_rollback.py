"""A failed load changes no state, for any exception type."""

import copy
import random

import pytest
import torch
from kinds import (
    AllLayersModel,
    assert_exactly_equal,
    copy_state_dict,
    make_converted_model,
    train_on_random_data,
)
from torch import nn

import ohmtorch as om

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Sampler:
    """An object whose state is accessible only through `state_dict` and `load_state_dict`."""

    __slots__ = ("generator",)

    def __init__(self, seed):
        self.generator = random.Random(seed)

    def state_dict(self):
        return {"state": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["state"])


def make_run(kind, seed):
    torch.manual_seed(seed)
    model = make_converted_model(kind, AllLayersModel) if kind else AllLayersModel()
    optimizer = torch.optim.Adam(model.parameters(), 0.01 * seed)
    others = {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, seed),
        "ema": torch.optim.swa_utils.AveragedModel(make_converted_model("inference")),
        "sampler": Sampler(seed),
    }
    train_on_random_data(model, optimizer)
    return model, others


def raise_after_load(model, error_class):
    def raise_error(module, incompatible_keys):
        raise error_class

    model.register_load_state_dict_post_hook(raise_error)


def describe_structure(model):
    modules = [(name, type(module), set(vars(module))) for name, module in model.named_modules()]
    tensors = [
        (id(tensor), tensor.data_ptr()) for tensor in (*model.parameters(), *model.buffers())
    ]
    return modules, tensors, len(model._forward_hooks)


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, MemoryError, TypeError])
@pytest.mark.parametrize(
    "saved_kind, kind", [("ttv2", None), ("mp", "mp"), ("agad", "sgd"), ("sgd", "inference")]
)
def test_failed_load_does_not_affect_later_training(path, error_class, saved_kind, kind):
    source, source_others = make_run(saved_kind, 1)
    om.save(source, path, **source_others)
    results = []
    for is_interrupted in False, True:
        model, others = make_run(kind, 2)
        if kind == "inference":
            model.eval().drift_analog_weights(100.0)
        if is_interrupted:
            raise_after_load(model, error_class)
            structure = describe_structure(model)
            with pytest.raises(om.CheckpointError if error_class is TypeError else error_class):
                om.load(model, path, "file", **others)
            assert describe_structure(model) == structure
        state = copy_state_dict(model)
        train_on_random_data(model, others["optimizer"], steps=2)
        states = {name: other.state_dict() for name, other in others.items()}
        results.append((state, copy_state_dict(model), states, torch.get_rng_state()))
    assert_exactly_equal(*results)


def test_extra_state_that_is_loaded_in_place_is_restored(path):
    class History(nn.Module):
        def __init__(self, loss):
            super().__init__()
            self.losses = [loss]

        def get_extra_state(self):
            return self.losses

        def set_extra_state(self, state):
            self.losses[:] = state

    om.save(History(1.0), path)
    model = History(2.0)
    raise_after_load(model, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        om.load(model, path)
    assert model.losses == [2.0]


def test_meta_and_lazy_layers_stay_uninitialised(path):
    om.save(
        make_converted_model("sgd", lambda: nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))), path
    )
    model = nn.Sequential(nn.Linear(2, 3, device="meta"), nn.LazyLinear(2))
    raise_after_load(model, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        om.load(model, path)
    assert model[0].weight.is_meta
    assert type(model[0]) is nn.Linear
    assert model[1].has_uninitialized_params()
    assert model[1](torch.ones(1, 5)).shape == (1, 2)


def test_a_failed_load_keeps_the_dtype_of_a_converted_layer(path):
    config = om.InferenceRPUConfig()
    config.runtime.data_type = om.RPUDataType.DOUBLE
    om.save(om.AnalogLinear(2, 2, rpu_config=config), path)
    model = nn.Linear(2, 2)
    expected = copy.deepcopy(model)
    raise_after_load(model, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        om.load(model, path)
    assert_exactly_equal(copy_state_dict(model), copy_state_dict(expected))
