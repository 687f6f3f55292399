"""DiLoCo, as one peer runs it. `peer.run`'s own trainer and the library both go through here.

    for each round:
        take up to H steps of the inner optimizer       next_step and record_step, in the caller's loop
        update = encode(shared - local)                 _end_round
        mean = all-reduce of everybody's updates        sync/allreduce.py and outer/aggregate.py
        meanwhile, take the next round's first steps    _overlaps, as far as that pays
        shared = outer step(shared, mean)               outer/optimizer.py
        local = shared - what is not sent yet           _begin_round, by the rule in outer/update.py

The caller owns the model, the optimizer and the data, and drives the loop:

    while progress := worker.next_step():    # syncs first, if the round has closed
        ...                                  # forward, backward, optimizer.step()
        worker.record_step(tokens, loss)

Everything here runs on the training thread. The mean and the outer step happen on other threads, and
the sync manager reports on them through events, which are handled only between steps. So a round may also
close early, when the others have finished theirs, and this peer then gives the whole steps that it has.

Steps that overlap the sync are added to the same `progress`, and `_closed` remembers where the round ended.
The difference becomes the next round's progress, so each update still holds H steps.

A commit may come before our update has reached the core. That update stays outstanding, and we train on. The
steps that we take meanwhile are *unsent*: they stay in the local weights, and go into our next update.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from peer import faults
from peer.errors import Failure
from peer.inner.parameters import FlatParameters, Shifts
from peer.outer.codecs import Floats
from peer.outer.spot_check import Reference
from peer.outer.update import Update, estimate_squared_norm, local_shifts, overlap_share
from peer.protocol.actions import Finish, LeftOut, PrepareMerge, Rejected, Stop, Train
from peer.protocol.commit import MAX_LATE_ROUNDS, Commit, Head
from peer.protocol.machine import UNREAD
from peer.protocol.messages import Contribution
from peer.protocol.planning import explain_suspension
from peer.protocol.verdicts import encode_norm
from peer.report.display import TRAINING
from peer.runtime.checkpointer import LocalCheckpointer, RoundProgress
from peer.runtime.merging import BranchMerger
from peer.runtime.peer import NO_CORPUS, PeerRuntime
from peer.storage.checkpoints import Snapshot
from peer.storage.notes import Tally
from peer.sync.manager import RebaseDue, StateChanged, UpdateHandle
from peer.sync.merges import MergeArrived
from peer.sync.spot_checks import GradientWanted
from peer.types import Notice

MAX_REJECTIONS = 3
LOSS_SECONDS = 1.0  # between looks at the loss, each of which waits for the device
NO_PROGRESS = RoundProgress("", "")


class RoundHooks:
    """What a training loop may add to a round, such as dealing out text or evaluating. All are optional."""

    advice = "Check this machine's hardware and data, and the learning rate"  # if our updates are rejected

    def on_weights_loaded(self, shared: Snapshot) -> None:
        """The model is rebased on these weights. Called under the replica's lock, so it must be quick."""

    def on_round_begin(self, parent: Commit, head: Head, tally: Tally) -> None:
        """The first step of the round after `parent` is next."""

    def wait_reason(self) -> str | None:
        """Why the next step cannot begin yet."""
        return None

    def spent(self, progress: RoundProgress | None) -> float | None:
        """The part of data.max_epochs that is used up, in a run that has such a limit."""
        return None

    def contribution(self, tokens: int, steps: int, overlap_steps: int) -> Contribution:
        """Up to `overlap_steps` more may follow before the next round begins."""
        return Contribution(tokens, steps, NO_CORPUS, 0)

    def reference(self) -> Reference | None:
        """What volunteers' uploads are checked against, in a public run."""
        return None

    def during_sync(self, shared: Snapshot) -> Callable[[], None] | None:
        """Called under the replica's lock. What it returns runs without that, during the sync."""
        return None

    def loss_with(self, weights: Floats) -> float | None:
        """The validation loss of other weights, by which a merge is checked. The local ones must stay."""
        return None

    def on_round_end(self, commit: Commit) -> float | None:
        """The state has changed. Returns the epochs of this peer's text that the run has been through."""
        return None

    def on_rollback(self) -> None:
        """The next round begins from the shared weights of an earlier one."""

    def on_outer_step(self, commit: Commit, sent: Update | None) -> None:
        """The commit has been applied to its parent. `sent` is our update, if the mean holds that."""

    def on_finish(self, head: Head) -> None:
        """The run is over, and the model holds its last weights."""


class DiLoCoWorker:
    """Turns optimizer steps into rounds. It changes the model's weights only inside its own methods."""

    def __init__(
        self,
        runtime: PeerRuntime,
        parameters: FlatParameters,
        checkpointer: LocalCheckpointer,
        hooks: RoundHooks,
    ) -> None:
        self.runtime, self.checkpointer = runtime, checkpointer
        self._parameters, self._hooks, self._replica = parameters, hooks, runtime.replica
        self._merger = BranchMerger(self._replica, hooks.loss_with, runtime.report)
        self._awaited: list[str] = []  # while we hold a round open for these peers' unread text
        self.task: Train  # the round under way, as the state machine has asked for it
        self.progress: RoundProgress | None = None  # in that round
        self._closed: RoundProgress | None = None  # a copy of that, from when the round's training ended
        self._closed_at, self._overlap_steps = 0.0, 0  # when that was, and how many steps may follow
        self._submitted: UpdateHandle | None = None  # until a commit has it, or none can
        self._holds_submitted = False  # whether that update's work is still in the local weights
        self._carried = NO_PROGRESS  # the work in the local weights, between two rounds
        self._has_remainder = False  # whether the round began from other weights than the shared ones
        # The commit that the local weights have yet to follow, with our update if that is in it.
        self._pending_shift: tuple[Commit, Update | None] | None = None
        self._rebased_on: str | None = None  # the commit that they have followed, if no round has begun on it
        self._late_rounds = 0  # commits in a row that have not named us
        self._losses: list[torch.Tensor] = []  # of steps that the device may still be taking
        self._losses_read_at, self._has_loss = 0.0, False
        self._shown_loss: float | None = None

    # The algorithm

    def _begin_round(self, task: Train) -> None:
        """Go on from the new shared weights, or from where we stopped if that was in this very round."""
        with self._replica.lock:
            shared = self._replica.snapshot
            if shared is None or shared.commit.id != task.commit.id:
                return
            is_stale = self._late_rounds > MAX_LATE_ROUNDS and not task.outstanding
            shifts = None if is_stale else self._shifts(shared)
            self._holds_submitted &= shifts is not None
            dropped = self._carried.all_steps if shifts is None else 0
            kept = NO_PROGRESS if shifts is None else self._unshared(with_submitted=not task.outstanding)
            self._submitted = self._submitted if task.outstanding else None
            self._late_rounds *= not is_stale
            self.discard_round()  # First, so that weights that a Ctrl-C leaves half shifted are not saved.
            if shifts is not None:
                self._parameters.rebase(shared.state.weights, shifts)
            else:
                self._parameters.load(shared.state.weights)
            self._hooks.on_weights_loaded(shared)
            head, tally = shared.head, shared.tally
        if dropped:
            self._report_dropped(dropped)
        self._hooks.on_round_begin(task.commit, head, tally)
        resumed = self.checkpointer.resume_round(head)
        self.task, self.progress = task, resumed or _new_round(head, kept)
        self._has_remainder = shifts is not None or resumed is not None
        self._has_loss = bool(self.progress.loss_sum)
        if self.progress.steps and not (resumed and self._resume_sync(resumed)):
            self._after_step(self.progress, first=True)

    def next_step(self) -> RoundProgress | None:
        """Waits until a step is due, through any sync. None: the run is over, or we must leave."""
        runtime = self.runtime
        while not (runtime.finished or runtime.leaving.is_set()):
            if self._awaited and self.progress and self.training:
                self._after_step(self.progress, first=False)
            reason = runtime.wait_reason() or (self._wait_reason() if self.training else None)
            due = self.training and reason is None
            self.show(TRAINING if due else reason or runtime.sync.doing)
            if not self._handle_event(wait=not due) and due:
                faults.reached("step", self)
                return self.progress
        return None

    def record_step(self, tokens: int, loss: torch.Tensor | None) -> None:
        """Call after each whole step, having added its time to the progress."""
        progress = self.progress
        assert progress is not None
        progress.steps += 1
        progress.tokens += tokens
        self._has_loss = loss is not None
        self._losses += [] if loss is None else [loss]
        if time.monotonic() - self._losses_read_at > LOSS_SECONDS:
            self._read_losses(progress)
            self._shown_loss = self._mean_loss(progress)
        if not self._closed:
            self._after_step(progress, first=progress.steps == 1)

    def _after_step(self, progress: RoundProgress, *, first: bool) -> None:
        is_spent = (self._hooks.spent(progress) or 0) >= 1
        # More rounds would only repeat our text. So we give our step once another peer closes the round.
        self._await_readers(self.runtime.sync.machine.awaited_readers if is_spent else [])
        if (is_spent or self.fraction >= 1) and not self._awaited:
            self._end_round(progress)
        elif first:
            self.runtime.sync.report_step(self.task.job)

    def _await_readers(self, peers: list[str]) -> None:
        if peers and peers != self._awaited:
            message = (
                f"The run waits for {self.runtime.names_of(peers)}, whose text is mostly unread. To end it "
                "without that, its owner gives: python -m peer.admin --dir FOLDER finish"
            )
            self.runtime.report(Notice("unread", message))
        self._awaited = peers

    def _wait_reason(self) -> str | None:
        if self._awaited:
            return f"waiting: for {self.runtime.names_of(self._awaited)} {UNREAD}"
        return self._hooks.wait_reason()

    def _end_round(self, progress: RoundProgress) -> None:
        """Offer the difference between the shared weights and ours, and encode it while it is being sent."""
        faults.reached("round closing", self)
        self._read_losses(progress)
        self._closed, self._closed_at = replace(progress), time.monotonic()
        with self._replica.lock:
            shared = self._replica.snapshot
            if shared is None or shared.commit.id != progress.commit:
                return  # The round went ahead without us, and that event is on its way.
            if self.task.outstanding:
                self.runtime.sync.report_stop(self.task.job)
            else:
                self._submit(shared, progress)
            idle_work = self._hooks.during_sync(shared)
        if self._submitted and not self.task.outstanding:
            faults.reached("update submitted", self, self._submitted.update)
        self.show(self.runtime.sync.doing)
        if idle_work:
            idle_work()
        self.checkpointer.save_at_sync()

    def _submit(self, shared: Snapshot, progress: RoundProgress) -> None:
        sync, weights, local = self.runtime.sync, shared.state.weights, self._parameters.reader()
        if shared.commit.round + 1 < sync.rules.rounds:
            outer = self._replica.spec.outer
            share = overlap_share(outer, sync.peers, progress.seconds, sync.last_sync_seconds)
            # Once rounds are ordered to be shorter, overlapped steps must not keep up their old length.
            self._overlap_steps = int(share * round(progress.steps / max(self.fraction, 1)))
        own = self._hooks.contribution(progress.tokens, progress.steps, self._overlap_steps)
        steps = max(math.ceil(progress.all_steps * self._batches_a_step), 1)
        own = replace(own, tokens=max(progress.all_tokens, steps), steps=steps)
        update = self._new_update()

        def send() -> None:
            if not (self._submitted and self._submitted.update is update):
                norm = encode_norm(estimate_squared_norm(update.encoding, weights, local))
                self._submitted = sync.submit(self.task, replace(own, norm=norm), update)
            self._holds_submitted = True
            update.encode(weights, local)

        try:
            send()
        except KeyboardInterrupt:  # A script may catch it and go on, so the rest must still be sent.
            send()
            raise

    def _new_update(self) -> Update:
        return Update(self._replica.encoding.after(self.task.commit), self._replica.store.spool())

    def _overlaps(self, progress: RoundProgress, closed: RoundProgress) -> bool:
        """Whether to take another step while the sync is under way."""
        is_within = progress.steps - closed.steps < self._overlap_steps
        return is_within and (self._hooks.spent(progress) or 0) < 1

    def _on_new_state(self, change: StateChanged) -> None:
        """The outer step has been taken, or the state replaced. The next round rebases onto it."""
        handle, progress = self._submitted, self.progress
        sent = handle.update if handle and handle.commit is change.commit else None
        if progress:
            self._read_losses(progress)
        unsent = self._unshared(with_submitted=False)
        keeps_remainder = self._keeps_remainder(change, sent, has_unsent=bool(unsent.all_steps))
        if change.adopted in ("fork", "rollback"):  # The optimizer knows a model that is no longer ours.
            self.checkpointer.optimizer.reset_state()
        if change.adopted == "rollback":
            self._hooks.on_rollback()
        epochs = self._hooks.on_round_end(change.commit)
        if change.commit.plan.merge and not change.adopted:  # Our steps were no part of it.
            self.runtime.log_round(change, epochs=epochs)
        elif progress:
            closed = self._closed or progress
            waited = (
                time.monotonic() - self._closed_at - progress.since(closed).seconds if self._closed else 0.0
            )
            self.runtime.log_round(change, self._mean_loss(closed), closed.seconds, max(waited, 0.0), epochs)
        else:
            self.runtime.log_round(change)
        self.discard_round()
        if keeps_remainder:
            self._pending_shift = change.commit, sent if self._holds_submitted else None
            self._carried = unsent
        elif not change.adopted and (dropped := unsent.steps if progress else unsent.all_steps):
            self._report_dropped(dropped)
        if self.runtime.peer_id in change.commit.plan.credits:
            self._submitted = None
        if not (change.adopted or change.commit.plan.merge):
            self._hooks.on_outer_step(change.commit, sent)

    def _keeps_remainder(self, change: StateChanged, sent: Update | None, *, has_unsent: bool) -> bool:
        """Whether the local weights hold work that this commit lacks, and that is still of use."""
        named = self.runtime.peer_id in change.commit.plan.credits
        self._late_rounds = 0 if named else self._late_rounds + (change.commit.plan.merge is None)
        progress = self.progress
        if change.adopted or (progress.commit if progress else self._rebased_on) != change.commit.plan.parent:
            return False
        if named:  # If it holds an update from before a restart, we cannot tell what is left.
            return sent is not None and (has_unsent or not sent.encoding.update_codec.lossless)
        return not progress or bool(progress.steps or self._has_remainder)

    def _report_dropped(self, steps: int) -> None:
        message = f"{steps} steps that this peer had not sent yet are dropped, since the run has moved on."
        self.runtime.report(Notice("left-out", message))

    def _unshared(self, *, with_submitted: bool) -> RoundProgress:
        """The work in the local weights that is in no commit, and in no update if so asked.

        It is given as the next round would begin: overlapped steps are that round's, and the rest are unsent.
        """
        progress, handle, work = self.progress, self._submitted, self._carried
        if progress:
            work = progress.since(closed := self._closed or progress)
            if not handle or self.task.outstanding:
                work = work.with_unsent(closed.all_steps, closed.all_tokens)
        if handle and with_submitted and self._holds_submitted:
            return work.with_unsent(
                max(round(handle.contribution.steps / self._batches_a_step), 1), handle.contribution.tokens
            )
        return work

    def _shifts(self, shared: Snapshot) -> Shifts | None:
        """What takes the local weights to this state, or None if they are dropped. Use it under the lock."""
        if self._pending_shift is None or self._pending_shift[0].id != shared.commit.id:
            return () if self._rebased_on == shared.commit.id else None
        descent = self._replica.last_descent()
        encoding = self._replica.encoding.of(shared.commit)
        return local_shifts(encoding, descent, self._pending_shift[1]) if descent else None

    def _follow_commit(self) -> None:
        """While we catch up. Only the newest outer step can be followed, so it must be before the next."""
        with self._replica.lock:
            shared, pending, carried = self._replica.snapshot, self._pending_shift, self._carried
            if shared and pending and (shifts := self._shifts(shared)):
                self.discard_round()  # as in `_begin_round`
                self._parameters.rebase(shared.state.weights, shifts)
                self._rebased_on, self._carried = shared.commit.id, carried

    def load_shared(self) -> Head | None:
        """Put the shared weights in the model, in place of the local ones."""
        with self._replica.lock:
            if (shared := self._replica.snapshot) is None:
                return None
            self._parameters.load(shared.state.weights)
            self._pending_shift = self._rebased_on = None
            self._has_remainder = self._holds_submitted = False
            self._hooks.on_weights_loaded(shared)
            return shared.head

    # Events

    def _handle_event(self, *, wait: bool) -> bool:
        """Returns whether there was one."""
        match event := self.runtime.next_event(wait=wait):
            case Train():
                self._begin_round(event)
            case Stop(job) if self.progress and not self._closed and job == self.task.job:
                self._end_round(self.progress)
            case StateChanged():
                self._on_new_state(event)
            case Rejected():
                self._on_rejected(event)
            case LeftOut(round, reason):
                self.runtime.report(
                    Notice("left-out", f"Round {round} did not count this peer's work: {reason}.")
                )
            case Finish() if head := self.load_shared():
                self._hooks.on_finish(head)
            case PrepareMerge(job, declined):
                self.show("preparing a merge")
                sync = self.runtime.sync
                sync.offer_merge(job, self._merger.prepare(sync.machine.admin_log, declined))
            case MergeArrived(_, merge):
                self.show("checking a merge")
                self.runtime.sync.report_merge_loss(event, self._merger.check(merge.gradient))
            case GradientWanted(answer):
                answer.set_result(self._hooks.reference())
            case RebaseDue(done):
                self._follow_commit()
                done.set_result(None)
        return event is not None

    def _on_rejected(self, event: Rejected) -> None:
        self.discard_round()
        self._submitted = None
        self._late_rounds = MAX_LATE_ROUNDS  # The fault may strike again while we sit out.
        self.checkpointer.optimizer.reset_state()
        self.checkpointer.save_optimizer()
        why = explain_suspension(event.suspension.reason)
        if event.times >= MAX_REJECTIONS:
            raise Failure(
                f"this peer was left out {event.times} times running, because {why}. The shared model is "
                f"unharmed. {self._hooks.advice}"
            )
        self.runtime.report(Notice("rejected", f"This peer starts the round afresh, because {why}."))

    # Leaving

    def flush(self) -> None:
        """The caller has no more steps to take. Share its last ones, and stay until the others have them."""
        runtime, sync, rules = self.runtime, self.runtime.sync, self.runtime.sync.rules
        try:
            while self._share_last_steps(rules.grace_seconds + rules.timeout_seconds):
                pass
            self._wait_until(
                lambda: runtime.finished or not (sync.behind or runtime.round >= rules.rounds),
                rules.timeout_seconds,
            )
            why = sync.doing
        except Failure as failure:  # A Ctrl-C that a script caught has still ended our daemon.
            runtime.report(Notice("failed", f"This peer leaves at once: {failure}."))
            why = "the peer is offline"
        if self.progress and (steps := self._unshared(with_submitted=True).all_steps):
            message = (
                f"The last {steps} steps could not be shared ({why}). They will be saved, "
                "and count if this peer is back before the round closes."
            )
            runtime.report(Notice("unshared", message))

    def _share_last_steps(self, seconds: float) -> bool:
        """Waits for one round. Returns whether that has ended, with some of our steps still to go."""
        progress = self.progress
        if not (progress and self._unshared(with_submitted=True).all_steps):
            return False
        if not self._closed:
            self._end_round(progress)
        self._wait_until(lambda: self.progress is not progress, seconds)
        if self.progress is progress or not self._unshared(with_submitted=True).all_steps:
            return False
        self._wait_until(lambda: self.progress is not None or self.runtime.finished, seconds)
        return True

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        """A sync has deadlines of its own, so its time is not counted."""
        deadline, sync = time.monotonic() + seconds, self.runtime.sync
        latest = deadline + 2 * sync.rules.max_sync_seconds  # for the uploads, and then the all-reduce
        while not done():
            if sync.syncing and time.monotonic() < latest:
                deadline = time.monotonic() + seconds
            elif time.monotonic() > deadline:
                return
            self.show(sync.doing)
            self._handle_event(wait=True)

    def save(self) -> bool:
        """Once the network is closed, keep what only this peer has. Returns whether that worked."""
        for change in self.runtime.last_changes():
            self._on_new_state(change)
        progress, closed, handle = self.progress, self._closed, self._submitted
        if progress and closed and handle and progress.steps > closed.steps:
            self._read_losses(progress)
            self.checkpointer.save_update(closed, progress, handle.contribution, handle.update)
        return self.checkpointer.save_on_leaving(self._unfinished)

    def _unfinished(self) -> tuple[RoundProgress, Floats] | None:
        progress, shared, work = self.progress, self._replica.snapshot, self._unshared(with_submitted=True)
        if progress and (progress.steps or self._has_remainder):
            self._read_losses(progress)
            steps, tokens = work.all_steps - progress.steps, max(work.all_tokens - progress.tokens, 0)
            return replace(progress, unsent_steps=steps, unsent_tokens=tokens), self._parameters.vector()
        if shared and (shifts := self._shifts(shared)) is not None:
            return _new_round(shared.head, work), self._parameters.vector(shifts)
        return None

    def _resume_sync(self, progress: RoundProgress) -> bool:
        """Returns whether we left during an overlapped sync. A core peer may still hold that update."""
        if saved := self.checkpointer.resume_update(progress, update := self._new_update()):
            self._closed, self._closed_at = (
                saved.closed,
                time.monotonic() - progress.since(saved.closed).seconds,
            )
            self._submitted = self.runtime.sync.submit(self.task, saved.contribution, update)
            self._holds_submitted = True
        return saved is not None

    # Bookkeeping

    @property
    def training(self) -> bool:
        """Whether a step would count now."""
        progress, closed = self.progress, self._closed
        return progress is not None and (closed is None or self._overlaps(progress, closed))

    @property
    def fraction(self) -> float:
        """The part of the round that is done."""
        rules, progress = self.runtime.sync.rules, self.progress
        if progress is None:
            return 0.0
        return (
            progress.seconds / rules.round_seconds
            if rules.round_seconds
            else progress.steps / rules.round_steps
        )

    @property
    def _batches_a_step(self) -> float:
        """The run counts steps in the spec's batches, whatever size the owner has ordered since."""
        rules = self.runtime.sync.rules
        return rules.batch_size / rules.spec_batch_size

    def discard_round(self) -> None:
        self.progress = self._closed = self._pending_shift = self._rebased_on = None
        self._carried, self._overlap_steps, self._awaited = NO_PROGRESS, 0, []
        self._losses.clear()

    def _read_losses(self, progress: RoundProgress) -> None:
        """Waits for the device, which counts as training."""
        if self._losses:
            began = time.monotonic()
            progress.loss_sum += sum(loss.item() for loss in self._losses)
            self._losses.clear()
            self._losses_read_at = time.monotonic()
            progress.seconds += self._losses_read_at - began

    def _mean_loss(self, progress: RoundProgress) -> float | None:
        return progress.loss_sum / progress.steps if progress.steps and self._has_loss else None

    def show(self, doing: str) -> None:
        self.runtime.show(doing, self.fraction, self._shown_loss, self._hooks.spent(self.progress))


def _new_round(head: Head, work: RoundProgress) -> RoundProgress:
    return replace(work, commit=head.commit, state=head.state)
