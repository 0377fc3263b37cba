import json
import math

import numpy as np
import pytest
import torch
from kinds import assert_exactly_equal, copy_state_dict, instantiate_settings
from torch import nn

import ohmtorch as om
from ohmtorch.config.serialization import Storable, find_first_difference

PUBLIC_OBJECTS = [getattr(om, name) for name in om.__all__]
STORABLE_CLASSES = [
    cls for cls in PUBLIC_OBJECTS if isinstance(cls, type) and issubclass(cls, Storable)
]


class CustomDevice(om.ConstantStepDevice):
    depth: float = 0.5


class CustomNoiseModel(om.BaseNoiseModel):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale
        self.table = torch.tensor([1.0, math.inf])


@pytest.mark.parametrize("cls", STORABLE_CLASSES, ids=lambda cls: cls.__name__)
def test_public_settings_round_trip_through_json(cls):
    instance = instantiate_settings(cls)
    text = instance.to_json()
    loaded = cls.from_json(text)
    assert type(loaded) is cls and loaded.to_json() == text
    assert vars(loaded).keys() == vars(instance).keys()


def test_user_classes_round_trip_through_json_and_checkpoints(tmp_path):
    config = om.build_config("ttv2", CustomDevice(depth=0.25), noise_model=CustomNoiseModel(3))
    config.forward.out_bound = math.inf
    loaded = om.RPUConfig.from_json(config.to_json())
    assert (loaded.device, loaded.forward) == (config.device, config.forward)
    assert type(loaded.noise_model) is CustomNoiseModel and loaded.noise_model.scale == 3
    assert_exactly_equal(loaded.noise_model.table, config.noise_model.table)
    layer = om.AnalogLinear(3, 2, rpu_config=config)
    om.save(layer, tmp_path / "file")
    restored = nn.Linear(3, 2)
    om.load(restored, tmp_path / "file")
    assert restored.rpu_config.device == config.device
    assert_exactly_equal(copy_state_dict(restored), copy_state_dict(layer))


def test_json_may_omit_fields_and_start_with_a_byte_order_mark():
    text = '\ufeff{"$class": "IOParameters", "out_noise": 1}\r\n'
    for encoded_text in text, text.encode(), text.encode("utf-16-le"):
        assert om.IOParameters.from_json(encoded_text) == om.IOParameters(out_noise=1.0)


@pytest.mark.parametrize(
    "text, expected_message",
    [
        ("{", "not JSON"),
        ("[]", "expected a RPUConfig"),
        ('{"device": 1}', "names no class"),
        ('{"$class": "elsewhere:Theirs"}', "import the module"),
        ('{"$class": "subprocess:Popen"}', "is not known"),
        ('{"$class": "RPUConfig", "forwrd": 1}', "Did you mean 'forward'"),
        ('{"$class": "RPUConfig", "forward": 1}', "RPUConfig.forward"),
        ('{"$tensor": 1}', "malformed"),
    ],
)
def test_invalid_json_raises_with_the_cause(text, expected_message):
    with pytest.raises(om.ConfigError, match=expected_message):
        om.RPUConfig.from_json(text)


@pytest.mark.parametrize(
    "text, expected_message",
    [
        ('{"$class": "IOParameters", "out_noise": 0.5, "out_noise": 0.1}', "'out_noise' occurs"),
        ('{"$dict": [[1.0, 2], [1, 3]]}', "key 1 occurs twice"),
        ('{"$class": "IOParameters", "out_noise": true}', "out_noise should be a number"),
        ('{"$tensor": ["int64", [0.5]]}', "int64 cannot represent"),
        ('{"$tuple": "12"}', "names no class"),
        ('{"$float": "infinite"}', "malformed"),
        (b'{"\xb5": 1}', "not JSON"),
    ],
)
def test_ambiguous_json_raises(text, expected_message):
    with pytest.raises(om.ConfigError, match=expected_message):
        Storable.from_json(text)


def load_edited_noise_model(g_max, converter_g_max):
    fields = json.loads(om.PCMLikeNoiseModel().to_json())
    fields["g_max"] = g_max
    fields["g_converter"]["g_max"] = converter_g_max
    return Storable.from_json(json.dumps(fields))


def test_an_edit_to_either_of_two_linked_fields_applies():
    for model in load_edited_noise_model(50, 25.0), load_edited_noise_model(25.0, 50):
        assert model.g_max == model.g_converter.g_max == 50


def test_json_with_a_converter_edited_in_place_loads_with_a_warning():
    model = om.PCMLikeNoiseModel(g_max=40)
    model.g_converter.g_max = 50
    with pytest.warns(om.OhmtorchWarning, match="g_max is 40.0, but the other fields make it 50"):
        assert Storable.from_json(model.to_json()).g_converter.g_max == 50


class DeviceWithInit(om.ConstantStepDevice):
    levels: list[float] = [1.0]

    def __init__(self):
        self.levels = [2.0]


def test_settings_with_custom_init_get_defaults_and_reject_misspelled_fields():
    fields = {"$class": json.loads(DeviceWithInit().to_json())["$class"]}
    assert Storable.from_json(json.dumps(fields)).levels == [1.0]
    with pytest.raises(om.ConfigError, match="Did you mean 'levels'"):
        Storable.from_json(json.dumps(fields | {"level": [3.0]}))


def test_array_round_trips_and_equals_the_list_of_an_older_format():
    model = CustomNoiseModel(np.array([[1.5, 2.0]], np.float32))
    loaded = Storable.from_json(model.to_json())
    assert type(loaded.scale) is np.ndarray
    np.testing.assert_array_equal(loaded.scale, model.scale, strict=True)
    assert find_first_difference(model, CustomNoiseModel([[1.5, 2.0]])) == ""
    assert find_first_difference(model, CustomNoiseModel([[1.5, 3.0]])) == "scale"
