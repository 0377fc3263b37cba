"""Changing any field changes a result in some configuration, or raises."""

import copy
import dataclasses
import enum
import functools
import itertools
import warnings

import pytest
import torch
from config.contexts import (
    ABSTRACT_CLASSES,
    ALTERNATIVE_VALUES,
    CLASSES,
    EXEMPT_FIELDS,
    PREREQUISITES,
    make_coarse_device,
    make_contexts,
)

import ohmtorch as om
from ohmtorch.config.base import Settings


def iterate_results(config):
    """Yield the observable results of a layer, stage by stage, without its hidden state."""
    torch.manual_seed(0)
    weights = torch.rand(4, 5) - 0.5
    batches = torch.randn(5, 6, 5)
    layer = om.AnalogLinear(5, 4, rpu_config=config)
    layer.set_weights(weights, torch.full((4,), 0.1))
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.3)

    def format_snapshot(*values):
        return repr([value.tolist() for value in (*values, *layer.get_weights())])

    error_scales = 1, 0.1, 0.01, 1, 0.1
    for x, error_scale in zip(batches.to(layer.weight.dtype), error_scales, strict=True):
        optimizer.zero_grad()
        y = layer(x.requires_grad_())
        y.backward(error_scale * (x.detach()[:, 1:] + 0.5))
        optimizer.step()
        yield format_snapshot(y, x.grad)
    yield format_snapshot(layer.eval()(x))
    for tile in layer.analog_tiles():
        if config.noise_model:
            tile.drift_weights(3600.0)
            yield format_snapshot(layer(x), tile.get_conductances())
        else:
            for _ in range(2):
                tile.drift_weights(10.0)
                tile.update(x.detach()[:, : tile.in_size], torch.full((6, tile.out_size), 0.1))
            yield format_snapshot()
        for operation in tile.reset, tile.get_pulse_counters:
            try:
                yield repr(operation()) + format_snapshot()
            except om.TileError:
                yield "unsupported"


def list_alternative_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, enum.Enum):
        return [member for member in type(value) if member is not value]
    if isinstance(value, int):
        return [2, value + 1, 1]
    if isinstance(value, float):
        return [value * 0.4, 0.3, 3.0, value * 3, 0.01, -0.3]
    if isinstance(value, dict):
        return [{key: list_alternative_values(item)[0] for key, item in value.items()}]
    if isinstance(value, list) and value:
        return [
            [list_alternative_values(item)[0] for item in value],
            [list_alternative_values(value[0])[0], *value[1:]],
        ]
    if isinstance(value, Settings):
        candidate_names = "dw_min", "out_scale", "desired_bl", "nu", "g_min"
        name = next(name for name in candidate_names if hasattr(value, name))
        old_value = getattr(value, name)
        new_value = old_value + 2 if isinstance(old_value, int) else old_value * 2 or 0.3
        return [dataclasses.replace(value, **{name: new_value})]
    return [[0.5, 0.7], [0.5, 0.7, 0.2], 30.0]


def apply_edits(config, path, edits):
    config = copy.deepcopy(config)
    for name, value in edits.items():
        *parents, last = (name[1:] if name[0] == "/" else f"{path}.{name}").split(".")
        setattr(functools.reduce(getattr, parents, config), last, value)
    config.clear_assigned_fields()  # a dependency error must not count as an effect
    return config


def has_effect(config, path, prerequisites, field, result_cache):
    try:
        config = apply_edits(config, path, prerequisites)
        key = config.to_json()
        if key not in result_cache:
            result_cache[key] = list(iterate_results(config))
    except om.ConfigError:  # These prerequisites belong to another class.
        return False
    expected = result_cache[key]
    current_value = functools.reduce(getattr, [*path.split("."), field], config)
    for value in ALTERNATIVE_VALUES.get(field) or list_alternative_values(current_value):
        try:
            changed = iterate_results(apply_edits(config, path, {field: value}))
            if any(a != b for a, b in zip(changed, expected, strict=True)):
                return True
        except om.OhmtorchError as error:
            is_range_error = f".{field} should" in str(error)
            if field in str(error) and not is_range_error:
                return True
    return False


TESTED_CLASSES = [
    cls
    for cls in CLASSES
    if dataclasses.fields(cls)
    and cls not in (*ABSTRACT_CLASSES, om.PrePostProcessingParameter)
    and not issubclass(cls, om.RPUConfig)
]


@pytest.mark.parametrize("cls", TESTED_CLASSES, ids=lambda cls: cls.__name__)
def test_each_field_changes_a_result_or_raises(cls):
    ignored_fields = []
    result_cache = {}
    with om.use_backend("torch"), warnings.catch_warnings(action="ignore"):
        for field in {field.name for field in dataclasses.fields(cls)} - EXEMPT_FIELDS:
            cases = itertools.product([*PREREQUISITES.get(field, ()), {}], make_contexts(cls))
            if not any(
                has_effect(config, path, prerequisites, field, result_cache)
                for prerequisites, (config, path) in cases
            ):
                ignored_fields.append(field)
    assert not ignored_fields, " ".join(ignored_fields)


@pytest.mark.parametrize(
    "cls", [cls for cls in CLASSES if issubclass(cls, om.RPUConfig)], ids=lambda cls: cls.__name__
)
def test_each_group_of_each_config_class_has_an_effect(cls):
    """`test_each_field_changes_a_result_or_raises` covers the fields inside the groups."""
    io = cls().forward
    groups = {
        "device": make_coarse_device(om.ExpStepDevice),
        "forward": dataclasses.replace(io, out_scale=2.0),
        "backward": om.IOParameters(out_scale=2.0),
        "update": om.UpdateParameters(desired_bl=1),
        "mapping": om.MappingParameter(max_input_size=2),
        "pre_post": om.PrePostProcessingParameter(om.InputRangeParameter(True, init_std_alpha=1)),
        "modifier": om.WeightModifierParameter(0.1, type=om.WeightModifierType.ADD_NORMAL),
        "clip": om.WeightClipParameter(0.1, type=om.WeightClipType.FIXED_VALUE),
        "remap": om.WeightRemapParameter(type=om.WeightRemapType.LAYERWISE_SYMMETRIC),
        "noise_model": om.ReRamWan2022NoiseModel(),
        "drift_compensation": None,
        "runtime": om.RuntimeParameter(om.RPUDataType.DOUBLE),
        "slicing": om.SlicingParameter(3),
        "faults": om.FaultParameter(0.5),
        "wires": om.WireParameter(100),
    }
    assert groups.keys() == vars(cls()).keys()
    base = cls(device=make_coarse_device(), noise_model=om.PCMLikeNoiseModel())
    with om.use_backend("torch"), warnings.catch_warnings(action="ignore"):
        expected = [*iterate_results(base)]
        for name, group in groups.items():
            config = dataclasses.replace(base, **{name: group})
            changed = iterate_results(config)
            if config.has_circuit and isinstance(io, om.IOParametersIRDropT):
                pytest.raises(om.ConfigError, next, changed)
            else:
                assert any(a != b for a, b in zip(changed, expected, strict=False)), name
