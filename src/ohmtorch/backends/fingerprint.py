"""Hashes the inputs of a kernel's compilation, so that a change to any is a cache miss."""

import functools
import hashlib
from pathlib import Path


def compute_fingerprint(backend: str, trace_digest: str) -> str:
    """Return a hash of a trace and of the source files of the package `backend`."""
    return hashlib.sha256(_hash_sources(backend) + trace_digest.encode()).hexdigest()[:20]


@functools.cache
def _hash_sources(backend: str) -> bytes:
    backends_directory = Path(__file__).parent
    paths = [
        *backends_directory.glob("*.py"),
        *backends_directory.with_name("tracing").glob("*.py"),
        *(backends_directory / backend).rglob("*.py"),
    ]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).digest()
