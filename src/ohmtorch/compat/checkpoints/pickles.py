"""Unpickles a file of aihwkit without aihwkit, and without running code from the file.

PyTorch's restricted unpickler does the work. aihwkit's classes are replaced by data-only records,
and NumPy's constructors by versions that accept only numbers and strings.
"""

import enum
import importlib
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import torch

from ohmtorch._torch_private import replace_instances
from ohmtorch.errors import CheckpointError

_NON_ZIP_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
#: PyTorch's restricted unpickler lacks opcodes that every file of a later protocol has.
_MAX_PROTOCOL = 3
#: The exceptions that a truncated or corrupt file can cause.
_PARSE_ERRORS = (
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
)


class Record:
    """The attributes of a pickled object. Each subclass is named after a class of aihwkit."""

    def __init__(self, *arguments: object) -> None:
        """Ignore the member value with which pickle calls an enum class that ohmtorch lacks."""


class _RestrictedDtype:
    """Replaces `numpy.dtype`, and keeps only the byte order and the type code."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = state[1]
        self.code = byte_order + self.code

    def build_dtype(self) -> np.dtype:
        dtype = np.dtype(self.code)
        if dtype.kind not in "biufcSU":
            raise pickle.UnpicklingError(
                f"it holds NumPy values of dtype {dtype}, and only numbers and strings are accepted"
            )
        return dtype


class _RestrictedArray(np.ndarray):
    """Replaces `numpy.ndarray`. It rejects object dtypes, which let a file forge pointers."""

    def __new__(cls, *arguments: object) -> Self:
        return super().__new__(cls, (0,), np.uint8)

    def __setstate__(self, state: Any) -> None:
        version, shape, saved_dtype, is_fortran_order, data = state
        # Called on the class, because the file controls `saved_dtype` and its attributes.
        dtype = _RestrictedDtype.build_dtype(saved_dtype)
        super().__setstate__((version, shape, dtype, is_fortran_order, data))


def unwrap_arrays[T](content: T) -> T:
    """Return `content` with each restricted array in its containers replaced by a plain one."""
    return replace_instances(_RestrictedArray, np.array, content)


def _decode_scalar(dtype: _RestrictedDtype, data: bytes) -> object:
    """Replaces NumPy's scalar constructor, and returns a Python scalar."""
    return np.frombuffer(data, _RestrictedDtype.build_dtype(dtype)).item()


def _get_enum_member(enum_class: object, name: str) -> object:
    """Replaces `getattr`, through which early releases of Python 3.11 pickle enum members."""
    if isinstance(enum_class, enum.EnumType) and name in enum_class.__members__:
        return enum_class.__members__[name]
    if isinstance(enum_class, type) and issubclass(enum_class, Record):
        return enum_class()
    raise pickle.UnpicklingError(
        f"it reads the attribute {name!r}, which is no member of an enumeration of aihwkit"
    )


def _make_empty_bytes() -> bytes:
    """Replaces `bytes`, which pickle protocol 2 calls only for an empty value."""
    return b""


_REPLACEMENTS: dict[str, Callable[..., object]] = {
    "builtins.bytes": _make_empty_bytes,
    "builtins.getattr": _get_enum_member,
    "numpy.dtype": _RestrictedDtype,
    "numpy.ndarray": _RestrictedArray,
    "numpy.core.multiarray._reconstruct": _RestrictedArray,
    "numpy._core.multiarray._reconstruct": _RestrictedArray,
    "numpy.core.multiarray.scalar": _decode_scalar,
    "numpy._core.multiarray.scalar": _decode_scalar,
}


def _find_replacement(global_name: str) -> Callable[..., object] | None:
    """Return the safe replacement for a dotted name in a pickle, or None if there is none."""
    if not global_name.startswith("aihwkit."):
        return _REPLACEMENTS.get(global_name)
    class_name = global_name.rpartition(".")[2]
    native_class = find_public_object(class_name)
    if isinstance(native_class, enum.EnumType):
        return native_class
    return type(class_name, (Record,), {})


def _collect_replacements(file: BinaryIO) -> list[tuple[Callable[..., object], str]]:
    """Return the argument of `safe_globals` for this file, or raise if a name is not accepted."""
    replacements = []
    rejected_names = []
    for name in torch.serialization.get_unsafe_globals_in_checkpoint(file):
        replacement = _find_replacement(name)
        if replacement is None:
            rejected_names.append(name)
        else:
            replacements.append((replacement, name))
    if rejected_names:
        raise pickle.UnpicklingError(
            f"it names {', '.join(sorted(rejected_names))}, and only aihwkit's own classes are "
            "accepted"
        )
    file.seek(0)
    return replacements


def _check_format(file: BinaryIO) -> None:
    """Raise for a valid file of `torch.save` that PyTorch's restricted unpickler cannot read."""
    header = file.read(32)
    if header.startswith(pickle.PROTO) and _NON_ZIP_MAGIC in header:
        raise pickle.UnpicklingError(
            "it has the non-zip format, which PyTorch reads only by running the file's code; "
            "save it again with the default options of torch.save"
        )
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if not name.endswith("/data.pkl"):
                continue
            with archive.open(name) as stream:
                opcode, protocol = stream.read(2)
            if opcode == pickle.PROTO[0] and protocol > _MAX_PROTOCOL:
                raise pickle.UnpicklingError(
                    f"it has pickle protocol {protocol}, which PyTorch reads only by running "
                    "the file's code; save it again with the default options of torch.save"
                )
    file.seek(0)


def load_restricted(path: Path) -> object:
    """Return the content of a file of `torch.save`, with its tensors on the CPU.

    Raises:
        CheckpointError: If the file is corrupt, or if reading it would run code.
    """
    with path.open("rb") as file:
        try:
            _check_format(file)
            with torch.serialization.safe_globals([*_collect_replacements(file)]):
                return torch.load(file, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{path} is refused: {error}") from None
        except _PARSE_ERRORS as error:
            raise CheckpointError(
                f"{path} is truncated, or is not from torch.save: {error}"
            ) from None


def find_public_object(name: str) -> Any:
    """Return `ohmtorch.<name>`, or None."""
    return getattr(importlib.import_module("ohmtorch"), name, None)
