"""The file format: safetensors, with one JSON document in the metadata. See docs/files.md."""

import errno
import json
import os
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ohmtorch.config.serialization import decode, encode, get_torch_name
from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import CheckpointError, ConfigError
from ohmtorch.storage.tensors import TensorTable, view_bytes

FORMAT_VERSION = 2
_READABLE_VERSIONS = "1", "2"
#: The exceptions that safetensors, PyTorch and the decoder raise for invalid contents.
_PARSE_ERRORS = SafetensorError, LookupError, TypeError, ValueError, RuntimeError, AttributeError


class ModuleDetails(TypedDict):
    """The state of a module that the entries of its state dict omit."""

    #: The entries of `state_dict._metadata` that are not the default, by submodule name.
    metadata: dict[str, dict[str, object]]
    #: The keys of the buffers that are None.
    none_buffers: list[str]


@dataclass
class Checkpoint:
    """The contents of a file. The field names are the keys of its JSON document."""

    #: The state dict of the model.
    model: Mapping[str, object]
    #: The config of each analog layer, by layer name.
    configs: Mapping[str, RPUConfig]
    #: For each keyword argument of `save`, its state dict, or the value itself if it has none.
    others: Mapping[str, object]
    #: The details of "model" and of each module in `others`. Empty for a file of format 1.
    modules: Mapping[str, ModuleDetails]
    #: The states of PyTorch's default generators, by device name.
    generators: dict[str, Tensor]


def _compute_checksum(version: int, document: str, tensors: dict[str, Tensor]) -> str:
    """Return the CRC-32 of the document and the tensors.

    The data offsets in the header are covered indirectly: a wrong one changes a tensor's bytes.
    """
    checksum = zlib.crc32(document.encode())
    for name, tensor in sorted(tensors.items()):
        if version >= 2:
            description = json.dumps([name, get_torch_name(tensor.dtype), list(tensor.shape)])
            checksum = zlib.crc32(description.encode(), checksum)
        checksum = zlib.crc32(view_bytes(tensor).numpy().data, checksum)
    return f"{checksum:08x}"


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write the file atomically. The model's tensors keep their keys; tied ones are stored once."""
    table = TensorTable({})

    def encode_entry(key: str, value: object, tensor_name: str = "") -> object:
        try:
            if isinstance(value, Tensor):
                return {"$tensor": table.add_tensor(value, tensor_name)}
            return encode(value, table.add_tensor)
        except (CheckpointError, ConfigError) as error:
            raise CheckpointError(f"{path} is not written, because of {key!r}: {error}") from None

    def encode_section(section: Mapping[str, object]) -> object:
        return {"$dict": [[key, encode_entry(key, value)] for key, value in section.items()]}

    sections = {
        "model": {key: encode_entry(key, value, key) for key, value in checkpoint.model.items()},
        "configs": encode_section(checkpoint.configs),
        "others": encode_section(checkpoint.others),
        "modules": encode_section(checkpoint.modules),
        "generators": encode_section(checkpoint.generators),
    }
    document = json.dumps(sections)
    metadata = {
        "format": "pt",
        "ohmtorch_format": str(FORMAT_VERSION),
        "ohmtorch": document,
        "crc32": _compute_checksum(FORMAT_VERSION, document, table.tensors),
    }
    try:
        # If `path` is a symbolic link, its target is replaced and the link is preserved.
        _replace_file(path.resolve(), table.tensors, metadata)
    except SafetensorError as error:
        message = f"{path} is not written: {error}"
        if "toolarge" in str(error).lower().replace(" ", ""):
            message += "; the header's limit is 100 MB, so pass long lists as tensors or arrays"
        raise CheckpointError(message) from None


def _replace_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write and sync a temporary file, and rename it to `path`, preserving the permissions."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    temporary_path.touch(path.stat().st_mode & 0o777 if path.exists() else 0o666)
    try:
        mode = temporary_path.stat().st_mode
        save_file(tensors, temporary_path, metadata)
        # Older versions of safetensors can write a header that is too large for them to read.
        with safe_open(temporary_path, "pt"):
            pass
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """Make a rename survive a power failure, where the system can sync a directory."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):  # EACCES on Windows
            raise


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and verify a file of format 1 or 2.

    The model's tensors are memory-mapped, so the caller must copy those that it retains.
    """
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except _PARSE_ERRORS as error:
        raise CheckpointError(
            f"{path} is truncated or damaged, or is no safetensors file: {error}"
        ) from None
    version = metadata.get("ohmtorch_format")
    if version is None and "ohmtorch" not in metadata:
        raise CheckpointError(f"{path} was not written by ohmtorch.save; use load_state_dict")
    if version not in _READABLE_VERSIONS:
        if version is not None and version.isdecimal() and int(version) > FORMAT_VERSION:
            raise CheckpointError(f"{path} has format {version}, which needs a newer ohmtorch")
        raise CheckpointError(f"{path} is damaged: its format version is {version!r}")
    document = metadata.get("ohmtorch", "")
    if metadata.get("crc32") != _compute_checksum(int(version), document, tensors):
        raise CheckpointError(f"{path} is damaged: its checksum is wrong")
    try:
        return _decode_document(json.loads(document), TensorTable(tensors))
    except ConfigError:
        raise
    except _PARSE_ERRORS as error:
        raise CheckpointError(f"{path} is damaged: decoding it raised {error!r}") from None


def _decode_document(document: Any, table: TensorTable) -> Checkpoint:
    model_state = {}
    for key, value in document.pop("model").items():
        is_tensor = isinstance(value, dict) and "$tensor" in value
        model_state[key] = decode(value, table.get_tensor if is_tensor else table.copy_tensor)
    sections = {name: decode(value, table.copy_tensor) for name, value in document.items()}
    return Checkpoint(
        model=model_state,
        configs=sections["configs"],
        others=sections["others"],
        modules=sections.get("modules", {}),
        generators=sections["generators"],
    )
