"""Settings and nested state as JSON values. Decoding imports nothing and evaluates nothing."""

import collections
import dataclasses
import difflib
import enum
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ohmtorch.errors import ConfigError, OhmtorchWarning

#: Maps a tensor to the JSON value that represents it.
type TensorEncoder = Callable[[Tensor], object]
#: The inverse of a `TensorEncoder`.
type TensorDecoder = Callable[[Any], Tensor]

_SEQUENCE_TYPES = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


class Storable:
    """An object that is serialized by class name and attributes.

    Decoding finds a subclass by its name, once the module that defines it has been imported.
    """

    #: Fields for which "not assigned" differs from any value. JSON has null for that.
    unsettable_fields: ClassVar[tuple[str, ...]] = ()

    def get_stored_fields(self) -> dict[str, object]:
        """Return the attributes to store, by name."""
        return vars(self)

    def finish_decoding(self) -> None:
        """Hook that runs after decoding has set all stored fields. The default does nothing."""

    def to_json(self) -> str:
        """Serialize this object and all nested ones.

        Returns:
            JSON text that `from_json` accepts.

        Raises:
            ConfigError: If an attribute, such as a function, has no JSON representation.
        """
        return json.dumps(encode(self), indent=1, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Any:
        """Deserialize an object. A field that the text omits takes its default.

        Args:
            text: The output of `to_json`, which may have been edited.

        Returns:
            An instance of the class that the text names: this class or a subclass.

        Raises:
            ConfigError: If `text` is malformed, has an invalid value, or names another class.
        """
        data = text.encode() if isinstance(text, str) else text
        try:
            instance = decode(json.loads(data, object_pairs_hook=_build_dict))
        except ConfigError:
            raise
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ConfigError(f"the text is not JSON: {error}") from None
        except (TypeError, ValueError, LookupError, RuntimeError, OverflowError) as error:
            raise ConfigError(f"the text is malformed: {error}") from None
        if not isinstance(instance, cls):
            raise ConfigError(
                f"expected a {cls.__name__}, but the text holds {type(instance).__name__}"
            )
        return instance


def _build_dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ConfigError(f"the key {key!r} occurs twice in one object; delete one of them")
        result[key] = value
    return result


def get_torch_name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def get_torch_constant[T](name: str, cls: type[T]) -> T:
    """The dtype or the layout that `get_torch_name` calls `name`."""
    constant = vars(torch).get(name)
    if not isinstance(constant, cls):
        raise ConfigError(f"there is no {cls.__name__} {name!r}")
    return constant


def _encode_inline_tensor(tensor: Tensor) -> object:
    return [get_torch_name(tensor.dtype), encode(tensor.tolist())]


def _decode_inline_tensor(stored: Any) -> Tensor:
    dtype_name, encoded_values = stored
    dtype = get_torch_constant(dtype_name, torch.dtype)
    values = decode(encoded_values)
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    if not (dtype.is_floating_point or dtype.is_complex) and tensor.tolist() != values:
        raise ConfigError(f"the dtype {dtype_name} cannot represent the values {values}")
    return tensor


def encode(value: Any, encode_tensor: TensorEncoder = _encode_inline_tensor) -> Any:
    """Return `value` as JSON data. Each object has one key that starts with "$": its type tag."""
    if isinstance(value, enum.Enum):
        return encode(value.value, encode_tensor)
    if isinstance(value, np.ndarray):
        return _encode_array(value, encode_tensor)
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return encode(item, encode_tensor)
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return {"$tensor": encode_tensor(value)}
    if isinstance(value, list):
        return [encode(item, encode_tensor) for item in value]
    for tag, cls in _SEQUENCE_TYPES.items():
        if isinstance(value, cls):
            items = value if cls is tuple else sorted(value, key=repr)
            return {tag: [encode(item, encode_tensor) for item in items]}
    if isinstance(value, Mapping):
        tag = "$counter" if isinstance(value, collections.Counter) else "$dict"
        return {
            tag: [
                [encode(key, encode_tensor), encode(item, encode_tensor)]
                for key, item in value.items()
            ]
        }
    if isinstance(value, Storable):
        fields = {
            name: encode(item, encode_tensor) for name, item in value.get_stored_fields().items()
        }
        return {"$class": _get_stored_class_name(type(value)), **fields}
    match value:
        case complex():
            return {"$complex": repr(value)}
        case bytes():
            return {"$bytes": encode(np.frombuffer(value, np.uint8), encode_tensor)}
        case collections.deque():
            return {"$deque": [encode(list(value), encode_tensor), value.maxlen]}
        case torch.dtype():
            return {"$dtype": get_torch_name(value)}
        case torch.device():
            return {"$device": str(value)}
    raise ConfigError(f"a {type(value).__name__} cannot be stored as JSON: {value!r}")


def _encode_array(array: np.ndarray, encode_tensor: TensorEncoder) -> Any:
    """A numeric array is encoded as a tensor; strings and objects are encoded as a list."""
    if array.dtype.kind in "OSU":
        items = array.ravel().tolist()
        return {"$items": [array.dtype.str, list(array.shape), encode(items, encode_tensor)]}
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG" or np.ma.isMaskedArray(array):
        raise ConfigError(f"a {type(array).__name__} of dtype {array.dtype} cannot be stored")
    native_dtype = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
    return {"$array": encode_tensor(torch.from_numpy(np.array(array, native_dtype, order="C")))}


def decode(value: Any, decode_tensor: TensorDecoder = _decode_inline_tensor) -> Any:
    """Invert `encode`."""
    if not isinstance(value, dict):
        return [decode(item, decode_tensor) for item in value] if isinstance(value, list) else value
    if "$class" in value:
        cls = _find_class(value["$class"])
        fields = {
            name: decode(item, decode_tensor)
            for name, item in value.items()
            if name != "$class" and not (item is None and name in cls.unsettable_fields)
        }
        instance = _build_instance(cls, dict(fields))
        # Tensors are inline only in the output of `to_json`, which users may edit.
        if decode_tensor is _decode_inline_tensor and dataclasses.is_dataclass(instance):
            _apply_edited_fields(instance, fields)
        instance.finish_decoding()
        return instance
    match [*value.items()]:
        case [("$float", text)]:
            return float(text)
        case [("$complex", text)]:
            return complex(text)
        case [("$tensor", stored)]:
            return decode_tensor(stored)
        case [("$array", stored)]:
            return decode_tensor(stored).numpy()
        case [("$items", [dtype, shape, list() as items])]:
            return np.fromiter(decode(items, decode_tensor), dtype).reshape(shape)
        case [("$bytes", array)]:
            return decode(array, decode_tensor).tobytes()
        case [("$dtype", name)]:
            return get_torch_constant(name, torch.dtype)
        case [("$device", name)]:
            return torch.device(name)
        case [("$deque", [list() as items, max_length])]:
            return collections.deque(decode(items, decode_tensor), max_length)
        case [(tag, list() as items)] if tag in _SEQUENCE_TYPES:
            return _SEQUENCE_TYPES[tag](decode(items, decode_tensor))
        case [("$dict" | "$counter" as tag, list() as pairs)]:
            mapping = _build_dict(decode(pairs, decode_tensor))
            return mapping if tag == "$dict" else collections.Counter(mapping)
    raise ConfigError(f"an object with the keys {[*value]} names no class under '$class'")


def find_first_difference(left: Storable, right: Storable) -> str:
    """Return the path of the first field that differs, or "". An unset field equals its default."""
    path = _find_encoded_difference(encode(left), encode(right), path="")
    return path.removeprefix(".").replace("$class", "class")


def _find_encoded_difference(left: object, right: object, path: str) -> str:
    if not (isinstance(left, dict) and isinstance(right, dict) and "$class" in left):
        is_equal = left == right or _replace_arrays_by_lists(left) == _replace_arrays_by_lists(
            right
        )
        return "" if is_equal else path
    cls = _find_class(left["$class"])
    left_fields = _fill_unset_fields(cls, left)
    right_fields = _fill_unset_fields(cls, right)
    for name in left_fields | right_fields:
        difference = _find_encoded_difference(
            left_fields.get(name), right_fields.get(name), f"{path}.{name}"
        )
        if difference:
            return difference
    return ""


def _fill_unset_fields(cls: type[Storable], fields: dict[str, object]) -> dict[str, object]:
    unset_names = (name for name in cls.unsettable_fields if fields.get(name) is None)
    return fields | {name: getattr(cls, name) for name in unset_names}


def _replace_arrays_by_lists(encoded: Any) -> Any:
    """Replace each encoded NumPy array by its values, which is how format 1 stores it."""
    match encoded:
        case {"$array": [_, values]}:
            return values
        case {"$items": _}:
            return encode(decode(encoded).tolist())
        case dict():
            return {key: _replace_arrays_by_lists(item) for key, item in encoded.items()}
        case list():
            return [_replace_arrays_by_lists(item) for item in encoded]
    return encoded


def _build_instance(cls: Any, fields: dict[str, object]) -> Any:
    """A field that the text lacks takes its default, so that older texts stay readable."""
    if getattr(cls, "has_custom_init", True):
        instance = object.__new__(cls)
        if dataclasses.is_dataclass(cls):
            fields = _add_defaults(cls, fields)
    else:
        derived_names = {field.name for field in dataclasses.fields(cls) if not field.init}
        arguments = {name: fields.pop(name) for name in list(fields) if name not in derived_names}
        instance = cls(**arguments)
    for name, value in fields.items():
        setattr(instance, name, value)
    return instance


def _add_defaults(cls: Any, fields: dict[str, object]) -> dict[str, object]:
    """For settings with a custom `__init__`, whose unknown keys count as further attributes."""
    declared = {field.name: field for field in dataclasses.fields(cls)}
    missing_names = [name for name in declared if name not in fields]
    for name in fields.keys() - declared.keys():
        if close_names := difflib.get_close_matches(name, missing_names, n=1, cutoff=0.8):
            raise ConfigError(
                f"{cls.__name__} has no field {name!r}. Did you mean {close_names[0]!r}?"
            )
    defaults = {}
    for name in missing_names:
        if (factory := declared[name].default_factory) is not dataclasses.MISSING:
            defaults[name] = factory()
    return defaults | fields


def _apply_edited_fields(instance: object, fields: Mapping[str, Any]) -> None:
    """Restore stored values that the constructor replaced, because one field determines another.

    Of two such fields, the one that differs from its default was edited, and takes effect.
    """
    cls = type(instance)
    for name, stored_value in fields.items():
        actual_value = getattr(instance, name, stored_value)
        if isinstance(stored_value, bool) and type(actual_value) in (int, float):
            raise ConfigError(
                f"{cls.__name__}.{name} should be a number, not {json.dumps(stored_value)}"
            )
        if not (type(stored_value) in (int, float) and type(actual_value) in (int, float)):
            continue
        if math.isclose(stored_value, actual_value, abs_tol=1e-12) or math.isnan(stored_value):
            continue
        try:
            default = getattr(cls(), name, None)
        except TypeError:  # the class has required fields
            default = None
        if actual_value == default:
            setattr(instance, name, stored_value)
        elif stored_value != default:
            # `to_json` writes such a text too, after an edit of the nested object in place.
            message = (
                f"{cls.__name__}.{name} is {stored_value}, "
                f"but the other fields make it {actual_value}"
            )
            warnings.warn(f"{message}, which applies", OhmtorchWarning, stacklevel=1)


def _get_stored_class_name(cls: type) -> str:
    """ohmtorch's classes are stored without their module, so that they can move."""
    if cls.__module__.startswith("ohmtorch."):
        return cls.__name__
    return f"{cls.__module__}:{cls.__qualname__}"


def _iterate_subclasses(cls: type[Storable]) -> Iterator[type[Storable]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def _find_class(name: str) -> type[Storable]:
    """Return the latest definition of the class that is stored as `name`.

    If the module differs, a unique match of the qualified name suffices. A class that was saved
    from `__main__` is thus found when its script is imported as a module.
    """
    classes = {_get_stored_class_name(cls): cls for cls in _iterate_subclasses(Storable)}
    candidates = [
        cls
        for stored_name, cls in classes.items()
        if ":" in stored_name and stored_name.split(":")[1:] == str(name).split(":")[1:]
    ]
    if name not in classes and len(candidates) != 1:
        raise ConfigError(f"the class {name} is not known; import the module that defines it first")
    return classes.get(name) or candidates[0]
