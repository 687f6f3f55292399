"""A peer's folder, which is what --dir names, and the small files in it.

`PeerFolder` has the folder's lock, the spec of its run, and the settings that a restart remembers.
`AccessStore` has the owner's orders and the invitations. The functions at the end find a folder when no --dir
is given.

Only one peer at a time may run in a folder, and it calls `claim` first. Other commands read the folder
without that, which is safe because every file is replaced whole. Importing this module must not load torch,
since mistakes in flags are reported before that.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock, Timeout
from platformdirs import user_cache_path, user_data_path
from pydantic import BaseModel, Field, PositiveInt, TypeAdapter

from dht.addresses import HostAddress, PeerAddress, PeerId
from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec, from_wire, run_id, to_wire, wire_id
from peer.errors import BadInput, Failure, PeerFault, option
from peer.protocol.invitations import Invitation, Permit, parse
from peer.protocol.messages import ADMIN_LOG, WireFormat
from peer.protocol.orders import AdminLog
from peer.protocol.signed_heads import SIGNED_HEAD, SignedHead
from peer.storage.files import DRAFT_PREFIX, FORMAT, Damaged, check_format, replacing
from peer.types import Flag

MAX_SEATS = 2048

# A seat is one use of an invitation: that invitation's key, and the peer that takes part with it.
Seats = Annotated[tuple[tuple[PeerId, PeerId], ...], Field(max_length=MAX_SEATS)]
_SEATS = WireFormat[Seats](TypeAdapter(Seats))
_PERMITS = WireFormat(TypeAdapter(tuple[Permit, ...]), max_values=2**24)


class FolderInUse(BadInput):
    pass


class SavedSettings(BaseModel):
    """What a restart remembers. Losing it costs only convenience, so a damaged file counts as empty."""

    port: int = 0
    addresses: tuple[PeerAddress, ...] = ()  # our own at the last start
    host_maddrs: tuple[HostAddress, ...] = ()
    initial_peers: tuple[PeerAddress, ...] = ()
    known_peers: tuple[PeerAddress, ...] = ()
    data: tuple[str, ...] = ()
    eval_data: tuple[str, ...] = ()
    encoding: str = "utf-8"
    keep_checkpoints: PositiveInt | None = None
    older_checkpoints_gb: Annotated[float | None, Field(ge=0, exclude_if=lambda gb: gb is None)] = None
    behind_router: Flag = False  # Others could not dial us when they last tried.


class PeerFolder:
    """Names the files in a peer's folder. Making one touches nothing on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.identity, self.metrics = self.path / "identity.key", self.path / "metrics.jsonl"
        self.tokenizer, self.frozen = self.path / "tokenizer.json", self.path / "frozen.safetensors"
        self.fetched, self.spool = self.path / "corpus", self.path / "spool"
        self.base_files = self.path / "base-files.safetensors"
        self._run, self._memory = self.path / "run.json", self.path / "memory.json"
        self._lock = FileLock(self.path / "lock")

    def claim(self) -> Self:
        """Hold the folder until `release`, or until this process ends in any way."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise FolderInUse(
                f"{self.path} is in use by another peer. Stop that one, or give another {option('--dir')}"
            ) from None
        except OSError as error:
            cause = "it is a file" if self.path.is_file() else error.strerror
            raise BadInput(
                f"cannot use {self.path} as a folder: {cause}. Give another {option('--dir')}"
            ) from None
        # A peer that was killed may have left drafts behind.
        for depth in ("", "checkpoints/", "log/", "rollback/checkpoints/", "forks/*/checkpoints/"):
            for draft in self.path.glob(f"{depth}{DRAFT_PREFIX}*"):
                shutil.rmtree(draft, ignore_errors=True)
        return self

    def release(self) -> None:
        self._lock.release()

    def spec(self) -> RunSpec | None:
        """The spec of this folder's run, if it has one. If run.json is damaged, a checkpoint has a copy."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError, Damaged):
            stored = json.loads(self._run.read_bytes())
            check_format(self._run, stored["format"])
            if wire_id(stored["spec"]) == stored["run_id"]:
                return from_wire(stored["spec"])
        return self._spec_from_checkpoint()

    def _spec_from_checkpoint(self) -> RunSpec | None:
        if (self.path / "checkpoints").is_dir():
            # This loads torch, which a flag error should not wait for.
            from peer.storage.checkpoints import CheckpointStore

            for checkpoint in CheckpointStore(self.path).checkpoints():
                with suppress(Damaged), checkpoint.open() as (manifest, _):
                    return from_wire(manifest.spec)
        if self._run.exists():
            raise BadInput(f"{self._run} is damaged, or is not ours. Give another {option('--dir')}")
        return None

    def save_spec(self, spec: RunSpec) -> None:
        text = json.dumps({"format": FORMAT, "run_id": run_id(spec), "spec": to_wire(spec)}, indent=1)
        if self._run.exists() and self._run.read_bytes() == text.encode():
            return
        try:
            self.write(self._run.name, text)
        except OSError as error:
            raise Failure(f"cannot write to {self.path}: {error.strerror}. Free some space") from None

    def memory(self) -> SavedSettings:
        try:
            return SavedSettings.model_validate(json.loads(self._memory.read_bytes()))
        except (OSError, ValueError, RecursionError):
            return SavedSettings()

    def remember(self, **changes: Any) -> None:
        """Change these fields of the saved settings, if the disk allows it."""
        before = self.memory()
        if (after := before.model_copy(update=changes)) != before:
            with suppress(OSError):
                # Unlike pydantic's, this JSON can hold a path that is not UTF-8.
                self.write(self._memory.name, json.dumps(after.model_dump(), indent=1))

    def write(self, name: str, text: str, *, durable: bool = True) -> None:
        with replacing(self.path / name, durable=durable) as draft:
            draft.write_text(text, "utf-8")


class AccessStore:
    """The owner's orders, this peer's invitation, and who has used which invitation.

    A damaged file counts as a missing one, since other peers hold the orders and the seats too.
    """

    def __init__(self, root: Path) -> None:
        self._admin_log = root / "orders.json"
        self._seats = root / "seats.json"
        self._issued = root / "issued.json"
        self._signed_head = root / "signed-head.json"
        self.invitation_path = root / "invitation.txt"

    def admin_log(self, run_id: str) -> AdminLog:
        with suppress(OSError, PeerFault):
            stored = ADMIN_LOG.decode(self._admin_log.read_bytes())
            return AdminLog(run_id, stored.owner).updated_by(stored)
        return AdminLog(run_id)

    def save_admin_log(self, admin_log: AdminLog) -> None:
        """Merges with the stored log, to which `peer.admin` may have added an order just now."""
        stored = self.admin_log(admin_log.run_id)
        if (merged := admin_log.updated_by(stored)) != stored:
            _write_private(self._admin_log, ADMIN_LOG.encode(merged))

    def invitation(self) -> Invitation | None:
        with suppress(OSError, UnicodeError):
            return parse(self.invitation_path.read_text("utf-8"))
        return None

    def save_invitation(self, invitation: Invitation) -> None:
        if invitation != self.invitation():
            _write_private(self.invitation_path, f"{invitation}\n".encode())

    def seats(self) -> Seats:
        with suppress(OSError, PeerFault):
            return _SEATS.decode(self._seats.read_bytes())
        return ()

    def save_seats(self, seats: Seats) -> None:
        _write_private(self._seats, _SEATS.encode(seats))

    def signed_head(self) -> SignedHead | None:
        with suppress(OSError, PeerFault):
            return SIGNED_HEAD.decode(self._signed_head.read_bytes())
        return None

    def save_signed_head(self, signed: SignedHead) -> None:
        _write_private(self._signed_head, SIGNED_HEAD.encode(signed))

    def issued(self) -> tuple[Permit, ...]:
        """The permits that this folder's owner has issued, so that it can ban an invitation by name."""
        with suppress(OSError, PeerFault):
            return _PERMITS.decode(self._issued.read_bytes())
        return ()

    def note_issued(self, permit: Permit) -> None:
        _write_private(self._issued, _PERMITS.encode((*self.issued(), permit)))


def _write_private(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.touch(0o600)
        draft.write_bytes(data)


def corpus_cache() -> Path:
    """Shared by all of this user's peers."""
    return user_cache_path("diloco-peer") / "corpora"


def _runs_directory() -> Path:
    return user_data_path("diloco-peer") / "runs"


def default_folder(spec: RunSpec, settings: MachineSettings) -> PeerFolder:
    """Claims the first free folder for this run and these --data paths.

    Founding never lands in a folder that joined: it would dial that swarm, and offer it our text.
    """
    way = "joined" if settings.initial_peers else "founded"
    key = "\0".join([run_id(spec), way, *sorted(map(os.path.abspath, settings.data))])
    name = f"{spec.name}-{hashlib.sha256(os.fsencode(key)).hexdigest()[:8]}"
    for slot in itertools.count(1):
        with suppress(FolderInUse):
            return PeerFolder(_runs_directory() / (name if slot == 1 else f"{name}-{slot}")).claim()
    raise AssertionError


def earlier_folders(settings: MachineSettings) -> Iterator[tuple[PeerFolder, RunSpec]]:
    """The default folders that are free and were used with these --data paths, the most recent first."""
    paths, joins = sorted(map(os.path.abspath, settings.data)), bool(settings.initial_peers)
    for metrics in sorted(_runs_directory().glob("*/metrics.jsonl"), key=lambda path: -path.stat().st_mtime):
        folder, spec = PeerFolder(metrics.parent), None
        memory = folder.memory()
        if (sorted(memory.data), bool(memory.initial_peers)) == (paths, joins):
            with suppress(Failure):  # in use, damaged or a later release's
                folder.claim().release()
                spec = folder.spec()
        if spec:
            yield folder, spec
