"""Checkpoints of the shared state, and the log of the rounds between them.

    checkpoints/round-000008-ID.safetensors    the weights and the outer momentum: `write_checkpoint`
    log/round-000009.safetensors               one round's commit and its encoded mean: `append`

Every round is logged, and every few rounds a checkpoint is written. Replaying the log onto a checkpoint is
exact, so no round is lost between them. Every peer checkpoints the same rounds, so a newcomer can change to
another peer in the middle of a download.

replica.py decides when to write, and does so on one thread. Only `peer.admin rollback` also writes one, into
a subfolder. Other threads, and other processes such as `peer.export`, may read meanwhile, since a file
appears whole or not at all. Whatever is read is checked against its hash, and raises `Damaged` if it fails.

In memory the same state is a `Snapshot`: the weights and the outer momentum, their commit, and its lineage,
which is the ids of the commits that led to it. A `Manifest` is that without the tensors, and heads a
checkpoint. A snapshot is changed in place, and has no lock. The one in use belongs to the replica, whose lock
guards it. A peer that is catching up builds a second one beside it.
"""

import itertools
import json
import math
import operator
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
from pydantic import Field, TypeAdapter

from peer.config.spec import RunSpec, to_wire
from peer.outer.codecs import Bytes, Floats
from peer.outer.encoding import STATE_CHUNK_VALUES, Encoded, Encoding, leaf, root
from peer.outer.optimizer import TENSORS, SharedState, state_chunks
from peer.protocol.commit import NO_GRADIENT, Commit, Head, Plan
from peer.protocol.messages import MAX_PLAN_VALUES, WireFormat
from peer.storage.files import (
    DRAFT_PREFIX,
    Damaged,
    Spool,
    metadata_for,
    parsing,
    read_tensors,
    tensor_offsets,
    write_tensors,
)
from peer.storage.notes import Notes, Tally
from peer.types import Digest, Layout, ShortId

LINEAGE_ROUNDS = 4096
# A peer that is fast enough to catch up downloads a checkpoint within one interval, so three are enough.
KEPT_CHECKPOINTS = 3
MAX_OLDER_CHECKPOINTS = 24
ROLLBACK = "rollback"  # the subfolder for the rounds that an owner went back to
UNMERGED = "unmerged"  # an empty file in the folder of a lost head, until that is merged or declined
GRADIENT = "gradient"  # the name of a log entry's one tensor
_SPARE_BYTES = 96  # in the header, for what a commit adds to its plan besides the digest


def short_id(commit_id: str) -> str:
    return commit_id[:12]


@dataclass(frozen=True)
class Manifest:
    """A checkpoint's header. It is also sent ahead of the chunks, to a peer that downloads them."""

    spec: dict[str, Any]
    layout: Layout
    commit: Commit
    state: Digest
    # The commits that lead here, ending with this one. They tell falling behind from losing a fork.
    lineage: Annotated[tuple[ShortId, ...], Field(min_length=1, max_length=LINEAGE_ROUNDS)]
    tally: Annotated[Tally, Field(exclude_if=operator.not_)] = field(default_factory=Tally)
    notes: Annotated[Notes, Field(exclude_if=operator.not_)] = field(
        default_factory=Notes
    )  # sent, not stored

    def snapshot(self, state: SharedState) -> "Snapshot":
        return Snapshot(self.commit, state, self.lineage, self.tally)


MANIFEST = WireFormat(
    TypeAdapter(Manifest), max_values=2**18
)  # room for some 20,000 tensors, and a full tally
COMMIT = WireFormat(TypeAdapter(Commit), MAX_PLAN_VALUES)


class Snapshot:
    """A commit, the state after it, and what is known of the commits before it."""

    def __init__(
        self, commit: Commit, state: SharedState, lineage: Sequence[str] = (), tally: Tally | None = None
    ) -> None:
        self.commit, self.state, self.tally = commit, state, tally or Tally()
        self.lineage = tuple(lineage) or (short_id(commit.id),)

    @property
    def head(self) -> Head:
        return self.commit.head(self.state.hash)

    def manifest(self, spec: RunSpec, layout: Layout) -> Manifest:
        return Manifest(to_wire(spec), layout, self.commit, self.state.hash, self.lineage, self.tally)

    def is_parent_of(self, commit: Commit) -> bool:
        return (commit.plan.parent, commit.plan.parent_state) == (self.commit.id, self.state.hash)

    def descends_from(self, earlier: "Snapshot") -> bool:
        """Beyond the lineage's reach, a head counts as an ancestor if we have all its contributors' work."""
        if self.commit.round - earlier.commit.round < LINEAGE_ROUNDS:
            return short_id(earlier.commit.id) in self.lineage
        return self.commit.plan.owner == earlier.commit.plan.owner and self.tally.covers(earlier.tally)

    def shares_an_ancestor(self, other: Manifest) -> bool:
        """Beyond the lineages' reach, one founder's branches are taken to."""
        is_cut = LINEAGE_ROUNDS in (len(self.lineage), len(other.lineage))
        same_founder = self.commit.plan.owner == other.commit.plan.owner
        return same_founder and (is_cut or not set(self.lineage).isdisjoint(other.lineage))

    def record(self, commit: Commit) -> None:
        """This commit's outer step has just been taken."""
        self.commit, self.lineage = commit, (*self.lineage, short_id(commit.id))[-LINEAGE_ROUNDS:]
        self.tally = self.tally.after(commit.plan)


def first_difference(ours: Layout, theirs: Layout) -> str | None:
    """How two lists of parameters differ, for an error message, or None if they are the same."""
    here, there = dict(ours), dict(theirs)
    for name in sorted(here.keys() | there.keys()):
        if here.get(name) != there.get(name):
            return f"{name[:200]} is {here.get(name, 'missing')} here and {there.get(name, 'missing')} there"
    return None if ours == theirs else "they are in another order"


@dataclass(frozen=True, order=True)
class Checkpoint:
    """One checkpoint file, which may have been pruned by the time that it is opened."""

    round: int
    commit: str  # its short id
    path: Path

    @contextmanager
    def open(self) -> Iterator[tuple[Manifest, Any]]:
        with read_tensors(self.path) as (header, file):
            with parsing():
                manifest = MANIFEST.decode(header)
            yield manifest, file

    @contextmanager
    def open_chunks(self) -> Iterator["OpenCheckpoint"]:
        with self.open() as (manifest, file), self.path.open("rb") as raw:
            with parsing():
                opened = OpenCheckpoint(manifest, _leaves(manifest, file), raw)
            yield opened

    def give_up_merging(self) -> None:
        (self.path.parents[1] / UNMERGED).unlink(missing_ok=True)

    def load(self) -> tuple[Manifest, Snapshot]:
        with self.open() as (manifest, file), parsing():
            tensors = [file.get_tensor(name) for name in TENSORS]
            leaves = _leaves(manifest, file)
        if any((t.dtype, t.shape) != (np.float32, (size_of(manifest.layout),)) for t in tensors):
            raise Damaged("its tensors have the wrong shape")
        state = SharedState(*tensors)
        if state.leaves != leaves:
            raise Damaged("its contents fail their hash")
        return manifest, manifest.snapshot(state)


class CheckpointStore:
    """The checkpoints and the log in one folder. It keeps nothing in memory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._checkpoints, self._log = root / "checkpoints", root / "log"

    def checkpoints(self) -> list[Checkpoint]:
        """Newest first."""
        names = (
            (re.fullmatch(r"round-(\d+)-(\w+)", p.stem), p) for p in self._checkpoints.glob("*.safetensors")
        )
        return sorted((Checkpoint(int(name[1]), name[2], path) for name, path in names if name), reverse=True)

    def set_aside(self) -> list[Checkpoint]:
        """The heads that lost a fork or were rolled back, and the rounds that an owner went back to."""
        folders = self.root / ROLLBACK, *sorted(self.root.glob("forks/*"))
        return [checkpoint for folder in folders for checkpoint in CheckpointStore(folder).checkpoints()]

    def unmerged(self) -> list[Checkpoint]:
        """The heads that lost a fork, and that this peer has yet to offer as a merge. Newest first."""
        folders = (CheckpointStore(mark.parent) for mark in self.root.glob(f"forks/*/{UNMERGED}"))
        return sorted((each for folder in folders for each in folder.checkpoints()), reverse=True)

    def ever_used(self) -> bool:
        return any(self._checkpoints.glob("round-*")) or any(self._log.glob("round-*"))

    def write_checkpoint(self, manifest: Manifest, state: SharedState) -> None:
        """Every checkpoint of the shared state is written here. It is flushed to disk before this returns."""
        name = f"round-{manifest.commit.round:06}-{short_id(manifest.commit.id)}.safetensors"
        leaves = np.frombuffer(b"".join(state.leaves), np.uint8).reshape(-1, 32)
        tensors: dict[str, Any] = {**state.tensors, "chunk_hashes": leaves}
        write_tensors(self._checkpoints / name, MANIFEST.encode(manifest), tensors)

    def _entry(self, round: int) -> Path:
        return self._log / f"round-{round:06}.safetensors"

    def has_log(self, after: int, until: int) -> bool:
        return all(self._entry(round).exists() for round in range(after + 1, until + 1))

    def draft(self, plan: Plan, encoding: Encoding) -> "PendingLogEntry":
        return PendingLogEntry(self._entry(plan.round), plan, encoding.nbytes)

    def spool(self) -> Spool:
        """In a file with no name, which is gone with the last reference."""

        def open_file() -> int:
            with tempfile.TemporaryFile(prefix=DRAFT_PREFIX, dir=self.root) as file:
                return os.dup(file.fileno())

        return Spool(open_file)

    def partial_mean(self) -> tuple[str, int] | None:
        """The digest of a mean whose download broke off, and how many of its bytes we have."""
        with suppress(OSError):
            for path in self._log.glob("*.part"):
                if re.fullmatch("[0-9a-f]{64}", path.stem):
                    return path.stem, path.stat().st_size
        return None

    def mean_download(self, digest: str) -> Spool:
        """To be filled in order. It outlasts a restart, until `drop_partial_means`."""

        def open_file() -> int:
            self._log.mkdir(parents=True, exist_ok=True)
            return os.open(self._log / f"{digest}.part", os.O_RDWR | os.O_CREAT, 0o600)

        self.drop_partial_means(but=digest)
        return Spool(open_file)

    def drop_partial_means(self, but: str = "") -> None:
        """Their spools can still be read."""
        with suppress(OSError):
            for path in self._log.glob("*.part"):
                if path.stem != but:
                    path.unlink()

    def append(
        self, commit: Commit, mean: Encoded, encoding: Encoding, draft: "PendingLogEntry | None"
    ) -> None:
        """Log a round: by finishing the draft that holds its mean, or else by writing it all now."""
        if draft and draft.plan == commit.plan:
            with suppress(OSError):
                return draft.finish(commit)
        draft = self.draft(commit.plan, encoding)
        for span in map(encoding.byte_span, range(encoding.chunks)):
            if not draft.mean.error:
                draft.mean[span] = mean[span]
        return draft.finish(commit)

    def read_entry(self, round: int, encoding: Encoding) -> tuple[Commit, Encoded] | None:
        """The mean stays in its file, and can be read even if that is pruned."""
        try:
            with read_tensors(path := self._entry(round)) as (header, _), path.open("rb") as raw, parsing():
                commit, start = COMMIT.decode(header), tensor_offsets(raw).get(GRADIENT, 0)
                mean, size = (
                    Spool(lambda: os.dup(raw.fileno()), start),
                    os.fstat(raw.fileno()).st_size - start,
                )
        except FileNotFoundError:
            return None
        encoding = encoding.of(commit)
        if size != encoding.nbytes or encoding.digest(mean) != commit.gradient:
            raise Damaged("its contents fail their digest")
        return commit, mean

    def newest(
        self, on_damage: Callable[[Path, Damaged], None], before_round: float = math.inf
    ) -> tuple[Manifest, Snapshot] | None:
        """The newest checkpoint that is sound."""
        for checkpoint in self.checkpoints():
            try:
                if checkpoint.round < before_round:
                    return checkpoint.load()
            except FileNotFoundError:
                continue  # A running peer has just pruned it.
            except Damaged as damage:
                on_damage(checkpoint.path, damage)
        return None

    def replay(
        self, snapshot: Snapshot, encoding: Encoding, on_damage: Callable[[Path, Damaged], None]
    ) -> Iterator[tuple[Commit, Encoded]]:
        """The logged commits that follow, for as long as the caller advances the snapshot by each."""
        try:
            while entry := self.read_entry(snapshot.commit.round + 1, encoding):
                if not snapshot.is_parent_of(entry[0]):
                    break
                yield entry
        except Damaged as damage:
            on_damage(self._entry(snapshot.commit.round + 1), damage)

    def rounds(self) -> list[range]:
        """The rounds that can be restored from a checkpoint and the log after it, oldest first."""
        spans: list[range] = []
        for first in sorted({checkpoint.round for checkpoint in self.checkpoints()}):
            if not spans or first not in spans[-1]:
                stop = next(round for round in itertools.count(first + 1) if not self._entry(round).exists())
                start = spans.pop().start if spans and spans[-1].stop == first else first
                spans.append(range(start, stop))
        return spans

    def prune(
        self, head: Snapshot, interval: int, keep: int, pinned: Collection[int] = (), older_bytes: float = 0
    ) -> None:
        """Delete all but `keep` checkpoints, and the log before the oldest of them.

        Call only once the head has a checkpoint. The `pinned` rounds, which must be of the head's branch, can
        still be restored afterwards. So can some older checkpoints, of `older_bytes` at most in all.
        """
        stored, forgotten = self.checkpoints(), head.commit.round - len(head.lineage)
        ours = [c for c in stored if c.commit in head.lineage]
        # The head's, then those that other peers have too, then any others of our branch.
        kept = {ours[0], *[c for c in ours if c.round % interval == 0][:keep]}
        kept.update([c for c in ours if c not in kept][: max(keep - len(kept), 0)])
        rounds = set(range(min(kept).round + 1, head.commit.round + 1))
        for round in pinned:
            if start := next(
                (c for c in stored if c.round <= round and (c in ours or c.round <= forgotten)), None
            ):
                kept.add(start)
                rounds.update(range(start.round + 1, round + 1))
        older = [c for c in stored if c not in kept and (c in ours or c.round <= forgotten)]
        # They must never be what fills the disk.
        room = min(
            older_bytes, (shutil.disk_usage(self.root).free + sum(c.path.stat().st_size for c in older)) / 4
        )
        count = min(int(room // ours[0].path.stat().st_size), MAX_OLDER_CHECKPOINTS)
        kept.update(thinned(older, count, head.commit.round))
        for checkpoint in set(stored) - kept:
            checkpoint.path.unlink()
        self.clear_log(rounds)

    def clear_log(self, but: Iterable[int] = ()) -> None:
        for path in set(self._log.glob("round-*.safetensors")) - set(map(self._entry, but)):
            path.unlink()


class OpenCheckpoint:
    """Reads a checkpoint a chunk at a time, and raises Damaged rather than pass on a bad one."""

    def __init__(self, manifest: Manifest, leaves: list[bytes], file: BinaryIO) -> None:
        self.manifest, self.leaves, self._file = manifest, leaves, file
        self._chunks = state_chunks(size_of(manifest.layout))
        self._offsets = tensor_offsets(file)

    def chunks(self, first: int) -> Iterator[Bytes]:
        for at in range(first, len(self._chunks)):
            name, span = self._chunks[at]
            self._file.seek(self._offsets.get(name, 0) + 4 * span.start)
            chunk = self._file.read(4 * (span.stop - span.start))
            if leaf(chunk) != self.leaves[at]:
                raise Damaged("its contents fail their hash")
            yield chunk

    def weights(self, span: slice) -> Floats:
        first, last = span.start // STATE_CHUNK_VALUES, (span.stop - 1) // STATE_CHUNK_VALUES
        data = b"".join(itertools.islice(self.chunks(first), last + 1 - first))
        return np.frombuffer(data, "<f4")[span.start - first * STATE_CHUNK_VALUES :][: span.stop - span.start]


def _leaves(manifest: Manifest, file: Any) -> list[bytes]:
    """The hash of each chunk. The state hash is the root of these."""
    leaves = [row.tobytes() for row in file.get_tensor("chunk_hashes")]
    if root(leaves) != manifest.state:
        raise Damaged("its chunk hashes fail the state hash")
    return leaves


class PendingLogEntry:
    """A log entry that is written while its mean arrives, so that training waits only for the header.

    safetensors can write a file only all at once, and from memory. So this writes that format by hand,
    leaving room at the start for the header. It serves one attempt. Any thread may fill `mean`, which can
    still be read after `finish` or `discard`.
    """

    def __init__(self, entry: Path, plan: Plan, size: int) -> None:
        self._entry, self.plan, self._size = entry, plan, size
        self._path = entry.parent / f"{DRAFT_PREFIX}{uuid.uuid4().hex}" / entry.name
        self._start = len(self._header(Commit(plan, NO_GRADIENT))) + _SPARE_BYTES  # of the mean
        self.mean = Spool(self._create, self._start)

    def _create(self) -> int:
        self._path.parent.mkdir(parents=True)
        return os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)  # as safetensors does

    def finish(self, commit: Commit) -> None:
        """Call once the mean is whole. Raises OSError if the entry is not in the log. The draft is gone."""
        try:
            if error := self.mean.error:
                raise OSError(error.errno, error.strerror)
            # Not flushed, since training waits for this. A torn entry fails its digest.
            with self._path.open("r+b") as file:
                file.write(self._header(commit, padded_to=self._start))
            self._path.replace(self._entry)
        finally:
            self.discard()

    def discard(self) -> None:
        shutil.rmtree(self._path.parent, ignore_errors=True)

    def _header(self, commit: Commit, padded_to: int = 0) -> bytes:
        tensor = {"dtype": "U8", "shape": [self._size], "data_offsets": [0, self._size]}
        text = json.dumps(
            {"__metadata__": metadata_for(COMMIT.encode(commit)), GRADIENT: tensor}, separators=(",", ":")
        ).encode()
        text = text.ljust(padded_to - 8)  # The format allows spaces after a header.
        return len(text).to_bytes(8, "little") + text


def thinned(checkpoints: Iterable[Checkpoint], count: int, now: int) -> list[Checkpoint]:
    """That many, with gaps that grow with their age. The oldest stays, unless it would be the only one."""
    kept = sorted(checkpoints)

    def gap_without(at: int) -> float:
        later = kept[at + 1].round if at + 1 < len(kept) else now
        return (later - kept[at - 1].round) / (now + 1 - kept[at].round)

    while len(kept) > count:
        del kept[min(range(1, len(kept)), key=gap_without) if count > 1 else 0]
    return kept


def checkpoint_interval(encoding: Encoding) -> int:
    """In rounds: as many as make the log as large as a checkpoint. That is 8 in int8 and 2 in fp32."""
    return math.ceil(8 * 1024 / encoding.codec.size(1024))


def describe_rounds(spans: Iterable[range]) -> str:
    return ", ".join(f"{span[0]} to {span[-1]}" if span[1:] else str(span[0]) for span in spans) or "none"


def size_of(layout: Layout) -> int:
    """How many values the tensors have in all."""
    return sum(math.prod(shape) for _, shape in layout)
