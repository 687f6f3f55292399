"""Turns somebody's optimizer steps into rounds. The command's own loop and a user's both go through here.

while job := contributor.next_job():    # syncs, if the round has closed
    ...                                 # one step
    contributor.count(job, tokens, loss)

A queue that the main thread can read whatever signal arrives.

Neither of Python's will do. SimpleQueue's timed get waits for ever if a signal carries it past its
deadline, and Queue stays locked if a script's Ctrl-C is raised just as it takes its lock.

Takes the swarm's cues on the main thread, and logs each round. A peer that only holds needs no more.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from peer.config.spec import run_id
from peer.errors import Failure
from peer.inner.parameters import FlatParameters
from peer.outer.codecs import Floats
from peer.outer.update import OuterGradient
from peer.protocol.actions import Finish, LeftOut, Rejected, Stop, Train
from peer.protocol.commit import Commit, Head
from peer.protocol.messages import Contribution
from peer.protocol.planning import EXPLANATIONS
from peer.report.display import TRAINING, Display
from peer.runtime.checkpointer import LocalCheckpointer, RoundProgress
from peer.storage.notes import Tally
from peer.storage.replica import Replica
from peer.storage.snapshot import Snapshot
from peer.sync.manager import Crashed, StateChanged, SyncEvent, SyncManager
from peer.types import Adopted, Event, Notice, RoundApplied


class EventQueue:
    """Any thread may put, and one takes."""

    def __init__(self) -> None:
        self._cues: deque[SyncEvent] = deque()
        self._bell = threading.Lock()  # rung by releasing it, so putting never waits

    def put(self, cue: SyncEvent) -> None:
        self._cues.append(cue)
        with suppress(RuntimeError):  # It has rung already.
            self._bell.release()

    def empty(self) -> bool:
        return not self._cues

    def take(self, patience: float = 0.0) -> SyncEvent | None:
        while not self._cues:
            if not self._bell.acquire(timeout=patience):
                return None
        return self._cues.popleft()


IDLE_SECONDS = 0.2


@dataclass(frozen=True)
class Post:
    """What a peer's life gives its follower to work with."""

    me: str
    replica: Replica
    report: Callable[[Event], None]
    display: Display
    leaving: threading.Event
    held_back: Callable[[], str | None]  # why we may not train yet


class Follower:
    swarm: SyncManager  # which is made after us, since it fills our queue

    def __init__(self, post: Post) -> None:
        self.cues = EventQueue()
        self._me, self._replica, self._report = post.me, post.replica, post.report
        self._display, self._leaving, self._held_back = post.display, post.leaving, post.held_back
        self._spec, self._run_id = post.replica.spec, run_id(post.replica.spec)
        self.round = post.replica.snapshot.commit.round if post.replica.snapshot else 0
        self.finished = False
        self.saved = True  # whether `wind_down` could keep what is only ours

    def run(self) -> None:
        """Until told to leave, since newcomers and exports may want the model after the run's end too."""
        while not self._leaving.is_set():
            self._held_back()  # It raises if nobody sends us the model.
            self._show("holding the finished model" if self.finished else self.swarm.doing)
            self._follow_next(wait=True)

    def wind_down(self) -> None:
        """Once the swarm is closed: log the rounds that it still applied."""
        while not self.cues.empty():
            if isinstance(cue := self.cues.take(), StateChanged):
                self._moved(cue)

    def _follow_next(self, *, wait: bool) -> bool:
        """Returns whether there was a cue."""
        cue = self.cues.take(IDLE_SECONDS if wait else 0.0)
        if cue is None:
            return False
        self._follow(cue)
        return True

    def _follow(self, cue: SyncEvent) -> None:
        match cue:
            case StateChanged():
                self._moved(cue)
            case Finish():
                self.finished = True
                self._finish()
            case Crashed(error):
                # Ctrl-C reaches our daemon too, and its death is then no failure.
                if not self._leaving.wait(IDLE_SECONDS):
                    raise error

    def _finish(self) -> None:
        self._display.say("The run is finished. This peer stays to serve the model, until Ctrl-C.")

    def _moved(self, cue: StateChanged) -> None:
        commit = cue.commit
        self.round, self.finished = commit.round, False  # The owner may have the run go on.
        if cue.adopted:
            self._report(Adopted(self._run_id, commit.round, commit.id, cue.state, cue.adopted))
        else:
            self._report(self._applied(cue))

    def _applied(self, cue: StateChanged) -> RoundApplied:
        commit = cue.commit
        return RoundApplied(
            run_id=self._run_id,
            round=commit.round,
            commit=commit.id,
            state_hash=cue.state,
            members=commit.plan.senders,
            tokens=commit.plan.tokens_of(self._me),
            total_tokens=commit.plan.total_tokens,
            train_loss=None,
            train_seconds=0.0,
            sync_seconds=0.0,
            bytes_sent=cue.bytes_sent,
            bytes_received=cue.bytes_received,
        )

    def _show(self, doing: str) -> None:
        self._display.rounds = self.swarm.rules.rounds
        self._display.update(round=self.round, fraction=0.0, peers=self.swarm.peers, loss=None, doing=doing)


MAX_REJECTIONS = 3
SETTLE_SECONDS = 1.0  # between looks at the loss, each of which waits for the device
NO_CORPUS = "0" * 64  # in place of a digest, where the swarm deals no text


@dataclass
class Job:
    number: int
    parent: Commit
    effort: RoundProgress
    lr_scale: float = 1.0  # as the owner has ordered
    stopped_at: float | None = None
    gradient: OuterGradient | None = None
    losses: list[torch.Tensor] = field(default_factory=list)  # not yet in the effort
    settled_at: float = 0.0

    def settle(self) -> RoundProgress:
        """Bring the effort up to date with the steps that the device may still be taking."""
        began = time.monotonic()
        self.effort.loss_sum += sum(loss.item() for loss in self.losses)
        self.losses.clear()
        self.settled_at = time.monotonic()
        self.effort.seconds += self.settled_at - began
        return self.effort


class DiLoCoWorker(Follower):
    _ADVICE = "Check this machine's hardware and data, and the learning rate"

    def __init__(self, post: Post, parameters: FlatParameters, checkpointer: LocalCheckpointer) -> None:
        super().__init__(post)
        self._parameters, self._checkpointer = parameters, checkpointer
        self._job: Job | None = None
        self._loss: float | None = None

    def next_job(self) -> Job | None:
        """Follows cues until a step is due. None means that the run is over, or that we must leave."""
        while not (self.finished or self._leaving.is_set()):
            job, reason = self._job, self._held_back()
            active = job is not None and job.stopped_at is None
            if active and reason is None:
                reason = self._waiting()
            training = active and reason is None
            self._show(TRAINING if training else reason or self.swarm.doing)
            if not self._follow_next(wait=not training) and training:
                return job
        return None

    def count(self, job: Job, tokens: int, loss: torch.Tensor) -> None:
        """A whole step was taken, and its seconds are in the job's effort."""
        effort = job.effort
        effort.steps += 1
        effort.tokens += tokens
        job.losses.append(loss)
        if time.monotonic() - job.settled_at > SETTLE_SECONDS:
            self._loss = job.settle().loss_sum / effort.steps
        self._stepped(job, first=effort.steps == 1)

    def wind_down(self) -> None:
        """Also keeps what is only ours."""
        super().wind_down()
        job, snapshot = self._job, self._replica.snapshot
        effort = job.settle() if job and job.effort.steps else None
        self.saved = self._checkpointer.save_on_leaving(effort, snapshot.state.hash if snapshot else "")

    def _follow(self, cue: SyncEvent) -> None:
        match cue:
            case Train():
                self._begin(cue)
            case Stop(number):
                if self._job and self._job.number == number and self._job.stopped_at is None:
                    self._stop(self._job)
            case Rejected():
                self._rejected(cue)
            case LeftOut(round, reason):
                self._report(Notice("left-out", f"Round {round} did not count this peer's work: {reason}."))
            case _:
                super()._follow(cue)

    def _finish(self) -> None:
        self._load(None)

    def _load(self, commit: Commit | None) -> tuple[Head, Tally] | None:
        """Put the shared weights in the model, unless they have moved on from the commit that is given."""
        with self._replica.lock:
            snapshot = self._replica.snapshot
            if snapshot is None or (commit and snapshot.commit.id != commit.id):
                return None
            self._parameters.load(snapshot.state.weights)
            self._loaded(snapshot.head)
            return snapshot.head, snapshot.tally

    def _begin(self, cue: Train) -> None:
        parent = cue.commit
        if (loaded := self._load(parent)) is None:
            return
        head, tally = loaded
        self._prepare(parent, head, tally)
        self._job = job = Job(
            cue.job, parent, self._checkpointer.take_up(parent.id, head.state), cue.lr_scale
        )
        if job.effort.steps:
            self._stepped(job)

    def _fraction(self, effort: RoundProgress) -> float:
        inner = self._spec.inner
        return effort.seconds / inner.round_seconds if inner.round_seconds else effort.steps / inner.steps

    def _stepped(self, job: Job, *, first: bool = True) -> None:
        if max(self._fraction(job.effort), self._spent(job.effort) or 0) >= 1:
            self._stop(job)
        elif first:
            self.swarm.report_step(job.number)

    def _stop(self, job: Job) -> None:
        effort, replica = job.settle(), self._replica
        job.stopped_at = time.monotonic()
        contribution = self._contribution(max(effort.tokens, effort.steps), effort.steps)
        with replica.lock:
            snapshot = replica.snapshot
            if snapshot is None or snapshot.commit.id != job.parent.id:
                return
            shared = snapshot.state.weights
            job.gradient = OuterGradient(
                replica.encoding, shared, self._reader(shared), self._checkpointer.residue
            )
            self.swarm.report_stop(job.number, contribution, job.gradient.chunk)
            # The rest is done while the sync is under way, when this thread would only wait.
            chore = self._chore(snapshot)
        self._show(self.swarm.doing)
        if chore:
            chore()
        self._checkpointer.save_while_idle()

    def _reader(self, shared: Floats) -> Callable[[int, int], Floats]:
        """Of the local weights, which began the round as `shared`."""
        return self._parameters.reader()

    def _moved(self, cue: StateChanged) -> None:
        job = self._job
        if cue.adopted:
            self._checkpointer.residue = None
            if cue.adopted in ("fork", "rollback"):  # They describe a model that is no longer ours.
                self._checkpointer.reset_state()
        elif self._me in cue.commit.plan.senders:
            self._checkpointer.residue = job.gradient.residue if job and job.gradient else None
        super()._moved(cue)
        self._job = None

    def _applied(self, cue: StateChanged) -> RoundApplied:
        if (job := self._job) is None:
            return super()._applied(cue)
        effort = job.settle()
        return replace(
            super()._applied(cue),
            train_loss=effort.loss_sum / effort.steps if effort.steps else None,
            train_seconds=effort.seconds,
            sync_seconds=time.monotonic() - job.stopped_at if job.stopped_at else 0.0,
            epochs=self._epochs_at(cue.commit),
        )

    def _rejected(self, cue: Rejected) -> None:
        self._job = None
        self._checkpointer.reset_state()
        self._checkpointer.save_optimizer()
        why = EXPLANATIONS[cue.bench.reason]
        if cue.times >= MAX_REJECTIONS:
            raise Failure(
                f"this peer was left out {cue.times} times running, because {why}. The shared model is "
                f"unharmed. {self._ADVICE}"
            )
        self._report(Notice("rejected", f"This peer starts the round afresh, because {why}."))

    def _show(self, doing: str) -> None:
        effort, self._display.rounds = self._job.effort if self._job else None, self.swarm.rules.rounds
        self._display.update(
            round=self.round,
            fraction=self._fraction(effort) if effort else 0.0,
            peers=self.swarm.peers,
            loss=self._loss,
            doing=doing,
            spent=self._spent(effort),
        )

    # For a loop that also deals text and evaluates

    def _waiting(self) -> str | None:
        """Why the next step cannot begin yet."""
        return None

    def _loaded(self, head: Head) -> None:
        """The model now holds this head's weights. Called under the replica's lock."""

    def _prepare(self, parent: Commit, head: Head, tally: Tally) -> None:
        """A round is about to begin."""

    def _spent(self, effort: RoundProgress | None) -> float | None:
        """The part of data.max_epochs that is used up, in a run that has such a limit."""
        return None

    def _epochs_at(self, commit: Commit) -> float | None:
        return None

    def _contribution(self, tokens: int, steps: int) -> Contribution:
        return Contribution(tokens, steps, NO_CORPUS, 0)

    def _chore(self, snapshot: Snapshot) -> Callable[[], None] | None:
        """What to do during the sync. Called under the replica's lock, which the chore runs without."""
        return None
