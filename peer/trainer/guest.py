"""The role of a user's script, which brings its own model, optimizer and data, and takes its own steps."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from peer.config.options import in_library_words
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.outer.codecs import Floats
from peer.protocol.commit import Commit, Head
from peer.protocol.messages import Contribution
from peer.report.display import Display
from peer.report.lines import count_peers
from peer.report.output import Output
from peer.storage.inner import InnerStore
from peer.storage.snapshot import Snapshot
from peer.storage.tally import Tally
from peer.swarm.cues import Moved
from peer.swarm.sharing import Shelf
from peer.trainer.contributor import NO_CORPUS, Contributor
from peer.trainer.enrolment import Enroller
from peer.trainer.follower import Post
from peer.trainer.keeper import Keeper
from peer.trainer.life import Life
from peer.training.borrowed import BorrowedParameters
from peer.training.local_state import LocalState
from peer.training.scaled_rate import PATIENCE_STEPS, ScaledRate
from peer.training.work_digest import WorkDigest
from peer.types import Event, Notice, RoundApplied

_NO_LOSS = torch.zeros(())
_MAX_CURSOR = 2**62 - 1
_SMALLER_STEPS = "if its steps are long, try a smaller --micro-batch-size"
_MORE_STEPS = "call step() at least every timeout_seconds, and evaluate just after diloco.round changes"


class GuestEnroller(Enroller):
    def _require_agreement(self, theirs: RunSpec, problem: str, fix: str) -> None:
        if keys := self._disagreement(theirs):
            fix = "Match the run, or give another name and dir for a run of your own"
            raise BadInput(f"{problem}:\n  " + "\n  ".join(keys) + f"\n{fix}")


class GuestDisplay(Display):
    """Plain lines on standard error, which leave the script's own output and progress bars alone."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__(0, Output(sys.stderr))
        self._quiet = quiet

    def show(self, event: Event) -> None:
        if isinstance(event, RoundApplied):
            loss = "" if event.train_loss is None else f", loss {event.train_loss:.3f}"
            self.say(
                f"round {event.round}: {count_peers(len(event.members))}{loss}, "
                f"{event.total_tokens:,} tokens, sync {event.sync_seconds:.1f} s"
            )
        elif isinstance(event, Notice):  # Even a quiet script must hear that its work was left out.
            super().say(f"note: {in_library_words(event.message.replace(_SMALLER_STEPS, _MORE_STEPS))}")
        else:
            super().show(event)

    def say(self, text: str) -> None:
        if not self._quiet:
            super().say(in_library_words(text))


class Guest(Contributor):
    """The swarm deals a script no text, so two fields of its contribution have another use.

    `corpus` is the digest of its first steps, and `cursor` its position. Commits keep the furthest cursor.
    """

    _ADVICE = "Check the script's learning rate and data, and this machine's hardware"
    _has_loss = False
    _shared_position = 0
    _parameters: BorrowedParameters

    def __init__(
        self,
        post: Post,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        parameters: BorrowedParameters,
        store: InnerStore,
        work: WorkDigest,
    ) -> None:
        local = LocalState(model, optimizers, post.report, dict(parameters.buffers.layout))
        super().__init__(post, parameters, Keeper(store, local, parameters, post.report))
        self._local, self._work, self.rate = local, work, ScaledRate(optimizers)

    @property
    def position(self) -> int:
        return self._shared_position + (self._job.effort.steps if self._job else 0)

    def resume(self) -> None:
        """Returns when the script may take its next step, or when the run is over."""
        job = self.next_job()
        if job and job.lr_scale != self.rate.factor:
            message = f"By the owner's order, steps now take {job.lr_scale:g} times the script's rate."
            for name in self.rate.set(job.lr_scale):
                message += f" {name} cannot be made to, so apply diloco.lr_scale to it yourself."
            self._report(Notice("rate", message))
        self._work.before_step()
        self._resumed_at = time.monotonic()

    def stepped(self, tokens: int, loss: torch.Tensor | None) -> None:
        if self.finished:  # No round can take this step, so it is undone.
            return self.load_newest()
        self._work.after_step()
        for name in self.rate.count_step():
            message = (
                f"{name}.step() was not called in {PATIENCE_STEPS} steps, so the owner's factor did not "
                "reach it. If it steps in another way, apply diloco.lr_scale to it yourself."
            )
            self._report(Notice("rate", message))
        # The step is in the weights by now, so it counts even if the round closed meanwhile.
        if (job := self._job) and job.stopped_at is None:
            job.effort.seconds += time.monotonic() - self._resumed_at
            self._has_loss = loss is not None
            self.count(job, tokens, _NO_LOSS if loss is None else loss)
        self.resume()

    def close_round(self) -> None:
        """The script's loop has ended. Its last steps are shared, and we stay until the others have them."""
        swarm, rules = self.swarm, self.swarm.rules
        job = self._job if self._job and self._job.effort.steps else None
        if job and job.stopped_at is None:
            self._stop(job)
        try:
            if job:
                self._follow_until(lambda: self._job is not job, rules.grace_seconds + rules.timeout_seconds)
            self._follow_until(
                lambda: self.finished or not (swarm.behind or self.round >= rules.rounds),
                rules.timeout_seconds,
            )
            why = swarm.doing
        except Failure as failure:  # A Ctrl-C that the script caught has still ended our daemon.
            self._report(Notice("failed", f"This peer leaves at once: {failure}."))
            why = "the peer is offline"
        if job and self._job is job:
            message = (
                f"The last {job.effort.steps} steps could not be shared ({why}). They will be saved, "
                "and count if this peer is back before the round closes."
            )
            self._report(Notice("unshared", message))

    def wind_down(self) -> None:
        """Scripts often stop at their first NaN. If that were saved, each restart would stop there too."""
        self.rate.set(1.0)
        diverged = self._job is not None and not self._parameters.are_finite()
        if diverged or self._local.has_new_nan():
            self._keeper.clear_moments()
            message = "The model is no longer finite, so the optimizer's state and the buffers are reset."
            if diverged:
                self._job = None
                message += " This round's steps are dropped, and the shared model is unharmed."
            self._report(Notice("diverged", message))
        super().wind_down()
        # With all its steps shared, a script goes on to use its model.
        self.saved |= not (self._job and self._job.effort.steps)

    def load_newest(self) -> None:
        self._load(None)

    def _follow_until(self, done: Callable[[], bool], patience: float) -> None:
        """An all-reduce has deadlines of its own, so its time is not counted."""
        deadline = time.monotonic() + patience
        while not done():
            if self.swarm.syncing:
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                return
            self._show(self.swarm.doing)
            self._follow_next(wait=True)

    def _reader(self, shared: Floats) -> Callable[[int, int], Floats]:
        return self._parameters.unrounded_reader(shared)

    def _loaded(self, head: Head) -> None:
        assert self._replica.snapshot is not None
        self._shared_position = _position_of(self._replica.snapshot)

    def _contribution(self, tokens: int, steps: int) -> Contribution:
        return Contribution(tokens, steps, self._work.value or NO_CORPUS, min(self.position, _MAX_CURSOR))

    def _prepare(self, parent: Commit, head: Head, tally: Tally) -> None:
        """Of the peers that do the same work, the founder stays, or else the one that has done the most."""
        twins = [member.peer for member in parent.plan.members if member.corpus == self._work.value]
        twins.sort(key=lambda peer: (peer == parent.plan.owner, tally.tokens.get(peer, 0), peer))
        if self._me in twins[:-1]:
            raise BadInput(
                f"this peer trains on the same batches, in the same order, as peer {twins[-1]}, so it adds "
                "nothing to the run. Give each peer its own data, or shuffle with a seed of its own, as with "
                "torch.manual_seed(diloco.seed) inside the block, or a stream's shuffle(seed=...)"
            )

    def _applied(self, cue: Moved) -> RoundApplied:
        event = super()._applied(cue)
        return event if self._has_loss else replace(event, train_loss=None)


def _position_of(snapshot: Snapshot) -> int:
    """Where no commit has recorded it, the steps of the largest contributor stand in."""
    plan, tally = snapshot.commit.plan, snapshot.tally
    if recorded := max((cursor for _, cursor in plan.cursors), default=0):
        return recorded
    return sum(tally.steps.values()) * max(tally.tokens.values(), default=0) // max(plan.total_tokens, 1)


class Visiting:
    corpus = NO_CORPUS

    def __init__(
        self,
        life: Life,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        parameters: BorrowedParameters,
        work: WorkDigest,
    ) -> None:
        self._folder, self._model, self._optimizers = life.enrolment.folder, model, optimizers
        self._parameters, self._work, self.layout = parameters, work, life.enrolment.spec.model.layout
        self.device = str(next(model.parameters()).device)
        self.summary = f"on {self.device}"
        if life.founds and not parameters.are_finite():
            raise BadInput("the model's weights are not all finite. Initialise them before founding a run")

    def initial_weights(self) -> Floats:
        return self._parameters.reader()(0, self._parameters.size)

    def settle_in(self) -> Shelf:
        return Shelf({})

    def follower(self, post: Post) -> Guest:
        return Guest(
            post, self._model, self._optimizers, self._parameters, InnerStore(self._folder), self._work
        )
