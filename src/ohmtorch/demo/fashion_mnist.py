"""Loader for Fashion-MNIST (Xiao, Rasul and Vollgraf, arXiv:1708.07747) in the idx format."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ohmtorch.errors import ArgumentError

#: The directory of the bundled sample: the first 5,500 training and 1,000 test images.
SAMPLE = Path(__file__).parent / "sample"

_IMAGE_SHAPE = (28, 28)
_CLASS_COUNT = 10
#: The magic number of an idx file of unsigned bytes is this value plus its number of dimensions.
_IDX_MAGIC_BASE = 0x800
#: The data directory and two levels of subdirectories.
_SEARCH_GLOBS = ("*", "*/*", "*/*/*")


class Images(NamedTuple):
    """One split of the data set.

    Attributes:
        pixels: float32 tensor of shape (image count, 1, 28, 28), with values from 0 to 1.
        labels: int64 tensor of shape (image count,), with class indices from 0 to 9.
    """

    pixels: Tensor
    labels: Tensor

    def to(self, device: torch.device | str) -> "Images":
        """Return the split with both tensors on `device`."""
        return Images(self.pixels.to(device), self.labels.to(device))


def load(data_directory: Path) -> tuple[Images, Images]:
    """Load the training and the test split from the four idx files.

    Args:
        data_directory: A directory that contains the files, directly or up to two levels below.
            They may be gzip-compressed. File names are matched case-insensitively, with any of
            `-`, `.` and `_` as the separator. Pass `SAMPLE` for the bundled sample.

    Returns:
        The training split and the test split, on the CPU.

    Raises:
        ArgumentError: If `data_directory` is not a directory, or if a file is missing, is damaged
            or exists in more than one subdirectory.

    Example:
        >>> from ohmtorch.demo import fashion_mnist
        >>> train_set, test_set = fashion_mnist.load(fashion_mnist.SAMPLE)
        >>> test_set.pixels.shape
        torch.Size([1000, 1, 28, 28])
    """
    if not data_directory.is_dir():
        raise ArgumentError(f"{data_directory} is not a directory")
    return _load_split(data_directory, "train"), _load_split(data_directory, "t10k")


def _load_split(data_directory: Path, prefix: str) -> Images:
    images_path = _find_file(data_directory, f"{prefix}-images-idx3-ubyte")
    pixels = _read_idx_file(images_path, item_shape=_IMAGE_SHAPE)
    labels_path = _find_file(data_directory, f"{prefix}-labels-idx1-ubyte")
    labels = _read_idx_file(labels_path, item_shape=())
    if len(labels) != len(pixels) or labels.max() >= _CLASS_COUNT:
        raise ArgumentError(
            f"{labels_path} must contain {len(pixels)} labels below {_CLASS_COUNT}, one per image"
        )
    return Images(pixels[:, None] / 255, labels.long())


def _find_file(data_directory: Path, file_name: str) -> Path:
    """Return the path of `file_name`, which must exist in exactly one directory."""
    pattern = re.compile(file_name.replace("-", "[-._]") + r"(\.gz)?", re.IGNORECASE)
    candidates = (path for glob in _SEARCH_GLOBS for path in data_directory.glob(glob))
    matches = sorted(path for path in candidates if pattern.fullmatch(path.name) and path.is_file())
    if not matches:
        raise ArgumentError(f"found no {file_name}.gz in {data_directory}")
    directories = sorted({str(path.parent) for path in matches})
    if len(directories) > 1:
        raise ArgumentError(f"found {file_name} in several directories: {', '.join(directories)}")
    return matches[0]


def _read_idx_file(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    """Return the file's items as a uint8 tensor of shape (item count, *item_shape)."""
    # Big-endian 32-bit integers: the magic number, the item count and the item shape.
    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        data = path.read_bytes()
        if path.suffix.lower() == ".gz":
            data = gzip.decompress(data)
        magic, *shape = header.unpack_from(data)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise ArgumentError(f"{path} is damaged: {error}") from None
    is_valid = (
        magic == _IDX_MAGIC_BASE + len(shape)
        and shape[0] > 0
        and tuple(shape[1:]) == item_shape
        and len(data) == header.size + math.prod(shape)
    )
    if not is_valid:
        raise ArgumentError(f"{path} is not a complete idx file with items of shape {item_shape}")
    return torch.frombuffer(bytearray(data[header.size :]), dtype=torch.uint8).view(shape)
