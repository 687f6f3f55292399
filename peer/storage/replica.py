"""This peer's copy of the shared state, in memory and on disk.

The state moves in two ways. `apply` logs a round and takes its outer step. `adopt` replaces the whole state,
as after a download. A checkpoint is written by `checkpoint`: every few rounds (`checkpoint_if_due`, which the
sync manager calls after each round), after `adopt`, when the peer stops, and when another peer needs one to
download. checkpoints.py has the files.

One thread changes the state and writes its checkpoints. While the peer is online, that is the sync manager's
worker thread. Other threads read `snapshot` under `lock`.

A full disk does not stop training. The user is told once, and each later round tries a checkpoint.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from peer import faults
from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.outer.codecs import Floats
from peer.outer.encoding import Encoded, Encoding
from peer.outer.optimizer import EarlyHashes, MergeStep, OuterOptimizer, build_outer_optimizer
from peer.protocol.commit import Commit, Head, Plan
from peer.storage.checkpoints import (
    KEPT_CHECKPOINTS,
    UNMERGED,
    Checkpoint,
    CheckpointStore,
    PendingLogEntry,
    Snapshot,
    checkpoint_interval,
    first_difference,
    short_id,
    size_of,
)
from peer.storage.files import Damaged
from peer.storage.notes import Loss, NotesStore
from peer.types import Layout, Notice


class Replica:
    """Under `lock`, `snapshot` is the whole state at some commit, or None if there is none."""

    def __init__(
        self,
        root: Path,
        spec: RunSpec,
        layout: Layout,
        notify: Callable[[Notice], None],
        *,
        read_only: bool = False,
        keep: int | None = None,
        older_bytes: Callable[[], float] = float,  # the room for older checkpoints
    ) -> None:
        self.spec, self.layout = spec, layout
        self.encoding = Encoding(spec.outer, size_of(layout), spec.model.buffer_values)  # the spec's
        self._merge_step = MergeStep(spec.outer, self.encoding.for_merges)
        self.store = CheckpointStore(root)
        self.notes_store = NotesStore(root, read_only=read_only)
        self.lock = threading.Lock()
        self.snapshot: Snapshot | None = None
        self._notify, self._read_only = notify, read_only
        self._keep, self._older = keep or KEPT_CHECKPOINTS, older_bytes
        self._nominee: Head | None = None  # being evaluated, and kept on disk in case it is the best
        self._saved = False  # whether the head has a checkpoint
        self._disk_failing = False
        self._newest: tuple[Commit, Encoded] | None = None  # the head, if `apply` led to it
        self._early: EarlyHashes | None = None

    # Reading from disk

    def restore(self) -> None:
        """Load the newest sound checkpoint, if there is one, and replay the log that follows it."""
        self.snapshot = self._from_disk()

    def restore_round(self, round: int) -> None:
        """Load an earlier round, or nothing if that is no longer on disk."""
        self.snapshot = self.earlier(round)

    def earlier(self, round: int, commit: str | None = None) -> Snapshot | None:
        """That round of our branch or, given how its commit's id begins, of any that is on disk."""
        for checkpoint in self.store.set_aside():
            if commit and checkpoint.round == round and checkpoint.commit.startswith(short_id(commit)):
                with suppress(Damaged, OSError):
                    return checkpoint.load()[1]
        found = self._from_disk(round, round + 1)
        fits = found and found.commit.round == round and found.commit.id.startswith(commit or "")
        return found if fits else None

    def rebuild(self) -> Snapshot | None:
        """Compute the head again from disk, and return it if it differs from the one in memory.

        This starts from a checkpoint before the head, since a later commit vouches for that one's state hash.
        """
        assert self.snapshot is not None
        head = self.snapshot.head
        rebuilt = self._from_disk(head.round, max(head.round, 1))
        return rebuilt if rebuilt and rebuilt.commit.id == head.commit and rebuilt.head != head else None

    def _from_disk(self, until_round: float = math.inf, start_before: float = math.inf) -> Snapshot | None:
        found = self.store.newest(self.on_damage, start_before)
        if found is None:
            return None
        manifest, snapshot = found
        if difference := first_difference(self.layout, manifest.layout):
            raise Failure(
                f"this transformers release builds other parameters than {self.store.root} holds: "
                f"{difference}. Install the release that the run uses"
            )
        for commit, mean in self.store.replay(snapshot, self.encoding, self.on_damage):
            if commit.round > until_round:
                break
            self.advance(snapshot, commit, mean)
        return snapshot

    def on_damage(self, path: Path, damage: Damaged) -> None:
        """Tell the user, and rename the file so that it is not read again."""
        self._notify(Notice("damaged", f"{path} is damaged ({damage}). Falling back to what came before it."))
        if not self._read_only:
            with suppress(OSError):
                path.replace(path.with_suffix(".damaged"))

    # Changing the state

    def advance(self, snapshot: Snapshot, commit: Commit, mean: Encoded) -> None:
        """Take a commit's outer step, on our own snapshot or on one that is being built beside it."""
        assert snapshot.is_parent_of(commit)
        optimizer, early = self._optimizer_of(commit.plan), self._early
        self._early = None
        hashed = early.hashed if early and early.is_of(snapshot.state, commit.plan, mean) else None
        optimizer.step(snapshot.state, mean, optimizer.rates(commit.plan), hashed)
        snapshot.record(commit)

    def _optimizer_of(self, plan: Plan) -> OuterOptimizer:
        encoding = self.encoding.with_codec(plan.codec)
        return self._merge_step if plan.merge else build_outer_optimizer(encoding.outer, encoding)

    @property
    def next_encoding(self) -> Encoding:
        """That of the round after the head."""
        snapshot = self.snapshot
        return self.encoding.after(snapshot.commit) if snapshot else self.encoding

    @property
    def _interval(self) -> int:
        return checkpoint_interval(self.next_encoding)

    def hash_early(
        self, plan: Plan, mean: Encoded, rounds: int, in_background: Callable[[Callable[[], None]], None]
    ) -> Callable[[int], None]:
        """Returns what to call as each chunk of this mean arrives. Any thread may, while no change runs.

        The last of the run's `rounds` is hashed after its step, since no later one would expose a wrong step.
        """
        snapshot, self._early = self.snapshot, None
        if (
            plan.merge
            or plan.last
            or plan.round >= rounds
            or not snapshot
            or snapshot.state.hash != plan.parent_state
        ):
            return lambda chunk: None
        encoding = self.encoding.with_codec(plan.codec)
        early = self._early = EarlyHashes(self._optimizer_of(plan), encoding, snapshot.state, plan, mean)

        def add(chunk: int) -> None:
            # Once the mean is whole, the step is next. That hashes what is left, on more threads.
            if early is self._early and early.missing:
                early.add(chunk)

        def arrived(chunk: int) -> None:
            early.missing -= 1
            in_background(partial(add, chunk))

        return arrived

    def apply(self, commit: Commit, mean: Encoded, draft: PendingLogEntry | None = None) -> None:
        """Log the round, then take its outer step with the encoded mean."""
        faults.reached("outer step", self, commit)
        with self._writing():
            self.store.append(commit, mean, self.encoding.of(commit), draft)
        with self.lock:
            assert self.snapshot is not None
            self._saved, self._newest = False, (commit, mean)
            if commit.plan.merge:  # No earlier round is the best, since it lacks what others have trained.
                self._nominee = None
                self.notes_store.forget_best()
            try:
                self.advance(self.snapshot, commit, mean)
            except BaseException:
                self.snapshot = None  # Half a step must be neither checkpointed nor served.
                raise

    def last_mean(self) -> Callable[[int], Floats] | None:
        """Gives each chunk of the mean that `apply` has just taken. Use it under the lock."""
        if not self._newest or self._newest[0].plan.merge:
            return None
        return partial(self.encoding.of(self._newest[0]).decode_mean, self._newest[1])

    def last_descent(self) -> Callable[[int], Floats] | None:
        """Gives each chunk of what `apply` has just taken off the weights. Use it under the lock."""
        if not (self.snapshot and self._newest):
            return None
        commit, mean = self._newest
        optimizer = self._optimizer_of(commit.plan)
        return partial(optimizer.last_descent, self.snapshot.state, mean, optimizer.rates(commit.plan))

    def adopt(self, snapshot: Snapshot, *, ordered: bool = False) -> bool:
        """Replace the state. Returns whether that left our branch, whose head is then kept under forks/.

        `ordered` means that the owner has rolled the run back.
        """
        old = self.snapshot
        forked = old is not None and not snapshot.descends_from(old)
        if old and forked and old.commit.round > 0:
            self._set_aside(old, ordered)
        with self.lock:
            self.snapshot, self._saved, self._newest, self._early = snapshot, False, None, None
            if forked:
                self._nominee = None
                self.notes_store.keep_only(snapshot.lineage)
        self.checkpoint()
        # Going back along our own branch leaves its log sound, so the owner can go back further still.
        if self._saved and forked and not (old and old.descends_from(snapshot)):
            self.store.clear_log(but=range(max(self._pinned(), default=0) + 1))
        return forked

    def _set_aside(self, loser: Snapshot, ordered: bool) -> None:
        folder = self.store.root / "forks" / f"round-{loser.commit.round:06}-{short_id(loser.commit.id)}"
        try:
            CheckpointStore(folder).write_checkpoint(loser.manifest(self.spec, self.layout), loser.state)
            if not ordered:
                (folder / UNMERGED).touch()
        except OSError as error:
            raise Failure(
                f"the run has moved to another branch, and ours cannot be set aside in {folder}: {error}. "
                "Nothing was lost. Free some space, then run the same command again"
            ) from None
        why = "The run had forked, and the other branch has more tokens"
        message = (
            f"{'The owner has rolled the run back' if ordered else why}. Our round {loser.commit.round} "
            f"is kept in {folder}, which peer.export takes as --dir."
        )
        self._notify(Notice("rollback" if ordered else "fork", message))

    # Writing checkpoints

    def checkpoint_if_due(self) -> None:
        # After a gap in the log, only a checkpoint makes the head durable again.
        if self.snapshot and (self.snapshot.commit.round % self._interval == 0 or self._disk_failing):
            self.checkpoint()

    def checkpoint(self) -> None:
        """Write a checkpoint of the head, unless it has one, and prune the old ones."""
        if self.snapshot is None or self._saved:
            return
        with self._writing():
            self.store.write_checkpoint(self.snapshot.manifest(self.spec, self.layout), self.snapshot.state)
            self._saved = True
            self.store.prune(self.snapshot, self._interval, self._keep, self._pinned(), self._older())
            if self._disk_failing:
                self._disk_failing = False
                self._notify(Notice("disk", f"{self.store.root} can be written again, and is up to date."))

    @property
    def is_durable(self) -> bool:
        """False from a failed write until the next checkpoint that succeeds."""
        return not self._disk_failing

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._disk_failing:
                message = (
                    f"Cannot write to {self.store.root}: {error}. What is there is intact and training "
                    "goes on, but this machine saves no new rounds until you free some space."
                )
                self._notify(Notice("disk", message))
            self._disk_failing = True

    # Keeping the best round: for the training thread

    def nominate(self, head: Head) -> None:
        """Call under the lock. Keeps this head on disk until `measured` says whether it is the best."""
        self._nominee = head

    def measured(self, head: Head, val_loss: float, corpus: str, *, held_out: bool = True) -> None:
        if head == self._nominee:  # Otherwise its branch has lost meanwhile.
            self.notes_store.measured(
                Loss(head.round, short_id(head.commit), val_loss), corpus, held_out=held_out
            )
            self._nominee = None

    def _pinned(self) -> list[int]:
        nominee, best = self._nominee, self.notes_store.best  # In this order, as one becomes the other.
        return [each.round for each in (nominee, best and best.loss) if each]

    # Serving peers that are catching up: for any thread

    def entry_after(self, round: int) -> tuple[Commit, Encoded] | None:
        newest = self._newest  # A full disk may have kept it out of the log.
        if newest and newest[0].round == round + 1:
            return newest
        return self.store.read_entry(round + 1, self.encoding)

    def checkpoint_to_offer(self, wanted: str | None) -> Checkpoint | None:
        """A checkpoint from which the log leads to our head: the wanted one, or one that others have too."""
        with self.lock:
            if self.snapshot is None:
                return None
            round, lineage = self.snapshot.commit.round, self.snapshot.lineage
        usable = [
            checkpoint
            for checkpoint in self.store.checkpoints()
            if checkpoint.commit in lineage and self.store.has_log(checkpoint.round, round)
        ]
        wanted = wanted and short_id(wanted)
        return max(
            usable, key=lambda c: (c.commit == wanted, c.round % self._interval == 0, c.round), default=None
        )
