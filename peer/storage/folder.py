"""A peer's folder: its lock, the run that it belongs to, and what it remembers between starts."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, PositiveInt

from dht.addresses import HostAddress, PeerAddress
from peer.config.resolved import from_wire, run_id, to_wire, wire_id
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.storage.files import DRAFT_PREFIX, FORMAT, Damaged, check_format, replacing
from peer.types import Flag


class InUse(BadInput):
    pass


class Memory(BaseModel):
    """Losing any of this costs convenience only, so a damaged file counts as an empty one."""

    port: int = 0
    addresses: tuple[PeerAddress, ...] = ()  # our own at the last start
    host_maddrs: tuple[HostAddress, ...] = ()
    initial_peers: tuple[PeerAddress, ...] = ()
    known_peers: tuple[PeerAddress, ...] = ()
    data: tuple[str, ...] = ()
    eval_data: tuple[str, ...] = ()
    encoding: str = "utf-8"
    keep_checkpoints: PositiveInt | None = None
    behind_router: Flag = False  # Others could not dial us when they last tried.


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.identity, self.metrics = self.path / "identity.key", self.path / "metrics.jsonl"
        self.tokenizer, self.frozen, self.fetched, self.spool = (
            self.path / name for name in ("tokenizer.json", "frozen.safetensors", "corpus", "spool")
        )
        self.base_files = self.path / "base-files.safetensors"
        self._run, self._memory = self.path / "run.json", self.path / "memory.json"
        self._lock = FileLock(self.path / "lock")

    def claim(self) -> Self:
        """Hold the folder until `release`, or until this process ends in any way."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InUse(
                f"{self.path} is in use by another peer. Stop that one, or give another --dir"
            ) from None
        except OSError as error:
            cause = "it is a file" if self.path.is_file() else error.strerror
            raise BadInput(f"cannot use {self.path} as a folder: {cause}. Give another --dir") from None
        for depth in ("", "checkpoints/", "log/", "rollback/checkpoints/", "forks/*/checkpoints/"):
            for draft in self.path.glob(f"{depth}{DRAFT_PREFIX}*"):
                shutil.rmtree(draft, ignore_errors=True)
        return self

    def release(self) -> None:
        self._lock.release()

    def spec(self) -> RunSpec | None:
        """The spec of the run that lives here."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, Damaged):
            stored = json.loads(self._run.read_bytes())
            check_format(self._run, stored["format"])
            if wire_id(stored["spec"]) == stored["run_id"]:
                return from_wire(stored["spec"])
        return self._spec_from_checkpoint()

    def _spec_from_checkpoint(self) -> RunSpec | None:
        if (self.path / "checkpoints").is_dir():
            from peer.storage.archive import Archive  # Loads torch, which a flag error should not wait for.

            for checkpoint in Archive(self.path).checkpoints():
                with suppress(Damaged), checkpoint.open() as (manifest, _):
                    return from_wire(manifest.spec)
        if self._run.exists():
            raise BadInput(f"{self._run} is damaged, or is not ours. Give another --dir")
        return None

    def save_spec(self, spec: RunSpec) -> None:
        text = json.dumps({"format": FORMAT, "run_id": run_id(spec), "spec": to_wire(spec)}, indent=1)
        if self._run.exists() and self._run.read_bytes() == text.encode():
            return
        try:
            self.write(self._run.name, text)
        except OSError as error:
            raise Failure(f"cannot write to {self.path}: {error.strerror}. Free some space") from None

    def memory(self) -> Memory:
        try:
            return Memory.model_validate(json.loads(self._memory.read_bytes()))
        except (OSError, ValueError, RecursionError):
            return Memory()

    def remember(self, **changes: Any) -> None:
        before = self.memory()
        if (after := before.model_copy(update=changes)) != before:
            with suppress(OSError):
                # Unlike pydantic's, this JSON can hold a path that is not UTF-8.
                self.write(self._memory.name, json.dumps(after.model_dump(), indent=1))

    def write(self, name: str, text: str, *, durable: bool = True) -> None:
        with replacing(self.path / name, durable=durable) as draft:
            draft.write_text(text, "utf-8")
