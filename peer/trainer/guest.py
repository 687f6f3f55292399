"""The role of a user's script, which brings its own model, optimizer and data, and takes its own steps."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from peer.config.options import in_library_words
from peer.config.spec import RunSpec
from peer.errors import BadInput
from peer.outer.codecs import Floats
from peer.report.display import Display
from peer.report.lines import count_peers
from peer.report.output import Output
from peer.storage.inner import InnerStore
from peer.swarm.cues import Moved
from peer.swarm.sharing import Shelf
from peer.trainer.contributor import NO_CORPUS, Contributor
from peer.trainer.enrolment import Enroller
from peer.trainer.follower import Post
from peer.trainer.keeper import Keeper
from peer.trainer.life import Life
from peer.training.borrowed import BorrowedParameters
from peer.training.local_state import LocalState
from peer.types import Event, Notice, RoundApplied

_NO_LOSS = torch.zeros(())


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
            super().say(f"note: {in_library_words(event.message)}")
        else:
            super().show(event)

    def say(self, text: str) -> None:
        if not self._quiet:
            super().say(in_library_words(text))


class Guest(Contributor):
    _ADVICE = "Check the script's learning rate and data, and this machine's hardware"
    _has_loss = False
    lr_scale = 1.0

    def resume(self) -> None:
        """Returns when the script may take its next step, or when the run is over."""
        if (job := self.next_job()) and job.lr_scale != self.lr_scale:
            self.lr_scale = job.lr_scale
            message = (
                f"The run's owner asks for {job.lr_scale:g} times the learning rate. "
                "A script sets its own, and can follow with diloco.lr_scale."
            )
            self._report(Notice("rate", message))
        self._resumed_at = time.monotonic()

    def stepped(self, tokens: int, loss: torch.Tensor | None) -> None:
        # The step is in the weights by now, so it counts even if the round closed meanwhile.
        if (job := self._job) and job.stopped_at is None:
            job.effort.seconds += time.monotonic() - self._resumed_at
            self._has_loss = loss is not None
            self.count(job, tokens, _NO_LOSS if loss is None else loss)
        self.resume()

    def close_round(self) -> None:
        """The script's loop has ended. Its last steps are shared, and we stay until the others have them."""
        swarm, limits = self.swarm, self._spec.swarm
        if (job := self._job) and job.effort.steps:
            if job.stopped_at is None:
                self._stop(job)
            patience = limits.grace_seconds + limits.timeout_seconds
            if not self._follow_until(lambda: self._job is not job, patience):
                message = (
                    f"The last {job.effort.steps} steps could not be shared ({swarm.doing}). They are saved, "
                    "and count if this peer is back before the round closes."
                )
                self._report(Notice("unshared", message))
        self._follow_until(lambda: not swarm.behind, limits.timeout_seconds)

    def load_newest(self) -> None:
        self._load(None)

    def _follow_until(self, done: Callable[[], bool], patience: float) -> bool:
        """An all-reduce has deadlines of its own, so its time is not counted."""
        deadline = time.monotonic() + patience
        while not done():
            if self.swarm.syncing:
                deadline = time.monotonic() + patience
            elif time.monotonic() > deadline:
                return False
            self._show(self.swarm.doing)
            self._follow_next(wait=True)
        return True

    def _applied(self, cue: Moved) -> RoundApplied:
        event = super()._applied(cue)
        return event if self._has_loss else replace(event, train_loss=None)


class Visiting:
    corpus = NO_CORPUS

    def __init__(
        self,
        life: Life,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        parameters: BorrowedParameters,
    ) -> None:
        self._folder, self._model, self._optimizers = life.enrolment.folder, model, optimizers
        self._parameters, self.layout = parameters, parameters.layout
        self.device = str(next(model.parameters()).device)
        self.summary = f"on {self.device}"
        if life.founds and not all(
            each.isfinite().all() for each in model.parameters() if each.requires_grad
        ):
            raise BadInput("the model's weights are not all finite. Initialise them before founding a run")

    def initial_weights(self) -> Floats:
        return self._parameters.read(0, self._parameters.size)

    def settle_in(self) -> Shelf:
        return Shelf({})

    def follower(self, post: Post) -> Guest:
        local = LocalState(self._model, self._optimizers, post.report)
        return Guest(
            post, self._parameters, Keeper(InnerStore(self._folder), local, self._parameters, post.report)
        )
