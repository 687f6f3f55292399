"""The training thread: takes steps, and follows the swarm's orders between micro-batches."""

import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from peer.config.resolved import run_id
from peer.errors import Failure
from peer.outer.gradient import OuterGradient
from peer.protocol.actions import Finish, LeftOut, Rejected, Stop, Train
from peer.protocol.bench import EXPLANATIONS
from peer.protocol.commit import Commit
from peer.protocol.messages import Contribution
from peer.report.display import TRAINING, Display
from peer.storage.inner import Effort
from peer.storage.replica import Replica
from peer.storage.tally import Tally
from peer.swarm.orders import Crashed, Moved, Order
from peer.swarm.swarm import Swarm
from peer.trainer.evaluator import Evaluator
from peer.trainer.feed import Feed
from peer.trainer.keeper import Keeper
from peer.training.inner import InnerLoop
from peer.training.parameters import Parameters
from peer.types import Adopted, Event, Notice, RoundApplied

MAX_REJECTIONS = 3
IDLE_SECONDS = 0.2
SETTLE_SECONDS = 1.0  # between looks at the loss, each of which waits for the device


@dataclass
class Job:
    number: int
    parent: Commit
    effort: Effort
    stopped_at: float | None = None
    gradient: OuterGradient | None = None
    losses: list[torch.Tensor] = field(default_factory=list)  # not yet in the effort
    settled_at: float = 0.0

    def settle(self) -> Effort:
        """Bring the effort up to date with the steps that the device may still be taking."""
        began = time.monotonic()
        self.effort.loss_sum += sum(loss.item() for loss in self.losses)
        self.losses.clear()
        self.settled_at = time.monotonic()
        self.effort.seconds += self.settled_at - began
        return self.effort


class Worker:
    def __init__(
        self,
        me: str,
        replica: Replica,
        parameters: Parameters,
        inner: InnerLoop,
        feed: Feed,
        keeper: Keeper,
        evaluator: Evaluator,
        report: Callable[[Event], None],
        display: Display,
        leaving: threading.Event,
    ) -> None:
        self.orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._me, self._replica, self._parameters, self._inner = me, replica, parameters, inner
        self._feed, self._keeper, self._evaluator = feed, keeper, evaluator
        self._report, self._display, self._leaving = report, display, leaving
        self._spec, self._run_id = replica.spec, run_id(replica.spec)
        self._job: Job | None = None
        self._round = replica.snapshot.commit.round if replica.snapshot else 0
        self._loss: float | None = None
        self._shown_spent = 0.0 if self._spec.data.max_epochs else None

    def run(self, swarm: Swarm, held_back: Callable[[], str | None]) -> bool:
        """Returns True when the run is over, and False when told to leave."""
        self._swarm = swarm
        while not self._leaving.is_set():
            job, reason = self._job, held_back()
            active = job is not None and job.stopped_at is None
            if active and reason is None:
                reason = self._feed.waiting()
            training = active and reason is None
            self._show(TRAINING if training else reason or swarm.doing)
            try:
                order = self.orders.get(block=not training, timeout=IDLE_SECONDS)
            except queue.Empty:
                if job and training:
                    self._step(job)
                continue
            if isinstance(order, Finish):
                self._load(None)
                return True
            self._follow(order)
        return False

    def wind_down(self) -> None:
        """Once the swarm is closed: log the rounds that it still applied, and keep what is only ours."""
        while not self.orders.empty():
            if isinstance(order := self.orders.get(), Moved):
                self._moved(order)
        self._feed.log()
        job, snapshot = self._job, self._replica.snapshot
        effort = job.settle() if job and job.effort.steps else None
        self._keeper.save_on_leaving(effort, snapshot.state.hash if snapshot else "")

    def _follow(self, order: Order) -> None:
        match order:
            case Train():
                self._begin(order)
            case Stop(number):
                if self._job and self._job.number == number and self._job.stopped_at is None:
                    self._stop(self._job)
            case Moved():
                self._moved(order)
            case Rejected():
                self._rejected(order)
            case LeftOut(round, reason):
                self._report(Notice("left-out", f"Round {round} did not count this peer's work: {reason}."))
            case Crashed(error):
                # Ctrl-C reaches our daemon too, and its death is then no failure.
                if not self._leaving.wait(IDLE_SECONDS):
                    raise error

    def _load(self, commit: Commit | None) -> tuple[str, Tally] | None:
        """Put the shared weights in the model and return their hash and tally, unless they have moved on.

        With no commit, the run is over. Only then, and at our start, does an evaluation hold us up.
        """
        with self._replica.lock:
            snapshot = self._replica.snapshot
            if snapshot is None or (commit and snapshot.commit.id != commit.id):
                return None
            self._parameters.load(snapshot.state.weights)
            head, tally = snapshot.head, snapshot.tally
            self._replica.nominate(head)
        if commit is None or (self._evaluator.is_new and self._evaluator.is_due(head)):
            self._show("evaluating")
            self._evaluator.evaluate(head)
        return head.state, tally

    def _begin(self, order: Train) -> None:
        parent = order.commit
        if (loaded := self._load(parent)) is None:
            return
        state, tally = loaded
        self._feed.deal(parent, tally)
        self._job = job = Job(order.job, parent, self._keeper.take_up(parent.id, state))
        if job.effort.steps:
            self._stepped(job)

    def _fraction(self, effort: Effort) -> float:
        inner = self._spec.inner
        return effort.seconds / inner.round_seconds if inner.round_seconds else effort.steps / inner.steps

    def _spent(self, effort: Effort) -> float:
        allowance, peers = self._feed.allowance, max(self._swarm.peers, self._spec.swarm.min_peers)
        return allowance.spent(effort.steps, peers) if allowance else 0.0

    def _interrupted(self) -> bool:
        return self._leaving.is_set() or not self.orders.empty()

    def _step(self, job: Job) -> None:
        began, position, effort = time.monotonic(), self._feed.reader.position(), job.effort
        batch = self._feed.read()
        loss = self._inner.step(
            batch, job.parent.round, self._fraction(effort), self._interrupted, self._spent(effort)
        )
        effort.seconds += time.monotonic() - began
        if loss is None:
            self._feed.reader.restore(position)
            return
        effort.steps += 1
        effort.masked += int((batch < 0).sum())
        job.losses.append(loss)
        if began - job.settled_at > SETTLE_SECONDS:
            self._loss = job.settle().loss_sum / effort.steps
        self._stepped(job, first=effort.steps == 1)

    def _stepped(self, job: Job, *, first: bool = True) -> None:
        if max(self._fraction(job.effort), self._spent(job.effort)) >= 1:
            self._stop(job)
        elif first:
            self._swarm.report_step(job.number)

    def _stop(self, job: Job) -> None:
        steps, replica = job.settle().steps, self._replica
        job.stopped_at = time.monotonic()
        feed, tokens = self._feed, max(steps * self._inner.tokens_per_step - job.effort.masked, steps)
        spent = feed.allowance is not None and feed.allowance.spent(steps) >= 1
        contribution = Contribution(tokens, steps, feed.corpus.digest, feed.reader.cursor, spent)
        with replica.lock:
            snapshot = replica.snapshot
            if snapshot is None or snapshot.commit.id != job.parent.id:
                return
            head, shared = snapshot.head, snapshot.state.weights
            job.gradient = OuterGradient(
                replica.encoding, shared, self._parameters.reader(), self._keeper.residue
            )
            self._swarm.report_stop(job.number, contribution, job.gradient.chunk)
            copies = self._parameters.copy_of(shared) if self._evaluator.is_due(head) else None
        # The rest is done while the sync is under way, when this thread would only wait.
        self._show(self._swarm.doing)
        if copies:
            with self._parameters.replaced_by(copies):
                self._evaluator.evaluate(head)
            copies.clear()
        self._keeper.save_while_idle()

    def _moved(self, order: Moved) -> None:
        job, self._job, commit = self._job, None, order.commit
        self._round = commit.round
        self._feed.log()
        if order.adopted:
            self._keeper.residue = None
            if order.adopted == "fork":  # They describe a model that is no longer ours.
                self._inner.clear_moments()
            self._report(Adopted(self._run_id, commit.round, commit.id, order.state, order.adopted))
            return
        if self._me in commit.plan.senders:
            self._keeper.residue = job.gradient.residue if job and job.gradient else None
        effort, allowance = job.settle() if job else Effort("", ""), self._feed.allowance if job else None
        self._report(
            RoundApplied(
                run_id=self._run_id,
                round=commit.round,
                commit=commit.id,
                state_hash=order.state,
                members=commit.plan.senders,
                tokens=commit.plan.tokens_of(self._me),
                total_tokens=commit.plan.total_tokens,
                train_loss=effort.loss_sum / effort.steps if effort.steps else None,
                train_seconds=effort.seconds,
                sync_seconds=time.monotonic() - job.stopped_at if job and job.stopped_at else 0.0,
                bytes_sent=order.bytes_sent,
                bytes_received=order.bytes_received,
                epochs=allowance.epochs_at(commit) if allowance else None,
            )
        )

    def _rejected(self, order: Rejected) -> None:
        self._job = None
        self._inner.clear_moments()
        self._keeper.save_moments()
        why = EXPLANATIONS[order.bench.reason]
        if order.times >= MAX_REJECTIONS:
            raise Failure(
                f"this peer was left out {order.times} times running, because {why}. The shared model is "
                "unharmed. If other peers are fine, try --precision fp32, and check this machine's hardware "
                "and data. If not, the run's inner.lr is too high"
            )
        self._report(Notice("rejected", f"This peer starts the round afresh, because {why}."))

    def _show(self, doing: str) -> None:
        fraction = self._fraction(self._job.effort) if self._job else 0.0
        if self._job and self._feed.allowance:
            self._shown_spent = self._spent(self._job.effort)
        self._display.update(
            round=self._round,
            fraction=fraction,
            peers=self._swarm.peers,
            loss=self._loss,
            doing=doing,
            spent=self._shown_spent,
        )
