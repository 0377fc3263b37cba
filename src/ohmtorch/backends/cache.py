"""The on-disk cache of compiled kernels. Any error in it is a cache miss.

An entry is one file, named by the hash of its key: a SHA-256 checksum, and then the payload.
"""

import contextlib
import hashlib
import logging
import uuid
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size
#: `platformdirs` and `pathlib` raise RuntimeError for a user without a home directory.
_CACHE_ERRORS = (OSError, RuntimeError)
_logger = logging.getLogger(__name__)


class CacheEntry:
    """The file of one compiled kernel.

    Args:
        key: An object whose `repr` identifies all inputs of the compilation.
        root_directory: Unless None or empty, replaces the user's cache directory.
    """

    def __init__(self, key: object, root_directory: str | None) -> None:
        self._name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        self._root_directory = root_directory

    def read_payload(self) -> bytes | None:
        """Return None if the entry is missing, unreadable or corrupt."""
        try:
            content = self._get_path().read_bytes()
        except _CACHE_ERRORS:
            return None
        checksum = content[:_CHECKSUM_BYTES]
        payload = content[_CHECKSUM_BYTES:]
        return payload if checksum == self._compute_checksum(payload) else None

    def write_payload(self, payload: bytes) -> None:
        """Replace the entry atomically, so concurrent writers need no lock."""
        try:
            _write_atomically(self._get_path(), self._compute_checksum(payload) + payload)
        except _CACHE_ERRORS as error:
            _logger.info("cannot write kernel cache entry %s: %s", self._name, error)

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._name.encode() + payload).digest()

    def _get_path(self) -> Path:
        if self._root_directory:
            directory = Path(self._root_directory, "ohmtorch")
        else:
            directory = platformdirs.user_cache_path("ohmtorch", appauthor=False).expanduser()
        return directory / f"{self._name}.kernel"


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
