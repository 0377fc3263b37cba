"""Stores the finished evaluations of a sweep in an SQLite file, so that a rerun can resume."""

import contextlib
import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ohmtorch.crossbar.config import RPUConfig
from ohmtorch.errors import ArgumentError
from ohmtorch.storage.tensors import view_bytes

#: Marks an SQLite file as a sweep's. It is "ohm1" in ASCII; the digit is the format's version.
_APPLICATION_ID = 0x6F686D31
_LOCK_TIMEOUT_SECONDS = 60
_RANDOM_KEY_NAME = re.compile(r"\banalog_module\.\w+_key$")
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "CREATE TABLE sweep (settings TEXT, seeds TEXT)",
    """CREATE TABLE evaluations (
        chip_index INTEGER, time_index INTEGER, metric_values TEXT, state_digest TEXT,
        cpu_rng_state BLOB, cuda_rng_state BLOB, PRIMARY KEY (chip_index, time_index)
    )""",
)


class Evaluation(NamedTuple):
    """One call of the metric, with what is needed to continue its chip without repeating it.

    Attributes:
        metric_values: The result of the metric, by name.
        state_digest: The digest of the model after the call.
        cpu_rng_state: The state of the CPU generator after the call.
        cuda_rng_state: That of the current GPU, or None if CUDA is not initialised.
    """

    metric_values: dict[str, float]
    state_digest: str
    cpu_rng_state: bytes
    cuda_rng_state: bytes | None

    def restore_generators(self) -> None:
        """Set the random number generators to their state after this evaluation."""
        torch.set_rng_state(_to_byte_tensor(self.cpu_rng_state))
        if self.cuda_rng_state is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(_to_byte_tensor(self.cuda_rng_state))


def capture_evaluation(metric_values: dict[str, float], model: nn.Module) -> Evaluation:
    """Return `metric_values` with the current state of `model` and of the generators."""
    cuda_rng_state = None
    if torch.cuda.is_initialized():
        cuda_rng_state = torch.cuda.get_rng_state().numpy().tobytes()
    cpu_rng_state = torch.get_rng_state().numpy().tobytes()
    return Evaluation(metric_values, compute_model_digest(model), cpu_rng_state, cuda_rng_state)


def _to_byte_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def compute_model_digest(model: nn.Module, skips_random_keys: bool = False) -> str:
    """Return the SHA-256 digest of the module classes and the state dict of `model`.

    Args:
        skips_random_keys: Whether to omit the crossbars' random keys. Each conversion draws new
            ones, and so does each chip of a sweep.
    """
    digest = hashlib.sha256()
    digest.update(repr([type(module).__qualname__ for module in model.modules()]).encode())
    for name, value in model.state_dict().items():
        if skips_random_keys and _RANDOM_KEY_NAME.search(name):
            continue
        if isinstance(value, Tensor):
            digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
            digest.update(view_bytes(value.cpu()).numpy().data)
        else:
            digest.update(f"{name} {value!r}".encode())
    return digest.hexdigest()


def compute_config_digest(configs: Iterable[RPUConfig]) -> str:
    """Return the SHA-256 digest of all fields of `configs`."""
    return hashlib.sha256("".join(config.to_json() for config in configs).encode()).hexdigest()


class SweepStore:
    """The file of one sweep. Each write is a transaction, so several ranks can share the file.

    Args:
        path: The file. It is created if it does not exist.
        settings: JSON values that identify the sweep, by the name of the argument they describe.
    """

    def __init__(self, path: str | Path, settings: Mapping[str, object]) -> None:
        self.path = Path(path)
        self.settings = settings

    def resolve_seeds(self, new_seeds: list[int]) -> list[int]:
        """Return the stored seed of each chip. A new file stores `new_seeds`.

        Raises:
            ArgumentError: If the file is not a sweep's, or belongs to a sweep with other settings.
        """
        with self._open_transaction() as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in _SCHEMA:
                    connection.execute(statement)
                connection.execute(
                    "INSERT INTO sweep VALUES (?, ?)",
                    (json.dumps(self.settings), json.dumps(new_seeds)),
                )
            if connection.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise ArgumentError(f"output_path {self.path} was not written by sweep")
            settings_json, seeds_json = connection.execute("SELECT * FROM sweep").fetchone()
        stored_settings = json.loads(settings_json)
        changed_names = [
            name for name, value in self.settings.items() if stored_settings.get(name) != value
        ]
        if changed_names:
            raise ArgumentError(
                f"output_path {self.path} holds a sweep that differs in "
                f"{', '.join(changed_names)}; give another path, or delete the file"
            )
        return json.loads(seeds_json)

    def read_evaluations(self, chip_index: int) -> dict[int, Evaluation]:
        """Return the finished evaluations of one chip, by time index."""
        with self._open_transaction() as connection:
            query = "SELECT * FROM evaluations WHERE chip_index = ?"
            rows = connection.execute(query, (chip_index,)).fetchall()
        return {
            time_index: Evaluation(json.loads(values_json), *state)
            for _, time_index, values_json, *state in rows
        }

    def write_evaluation(self, chip_index: int, time_index: int, evaluation: Evaluation) -> None:
        """Store one evaluation."""
        metric_values, *state = evaluation
        with self._open_transaction() as connection:
            connection.execute(
                "REPLACE INTO evaluations VALUES (?, ?, ?, ?, ?, ?)",
                (chip_index, time_index, json.dumps(metric_values), *state),
            )

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)
            with contextlib.closing(connection), connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
        except sqlite3.DatabaseError as error:
            raise ArgumentError(f"output_path {self.path} cannot be used: {error}") from error
