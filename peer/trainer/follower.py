"""Takes the swarm's cues on the main thread, and logs each round. A peer that only holds needs no more."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from peer.config.resolved import run_id
from peer.protocol.actions import Finish
from peer.report.display import Display
from peer.storage.replica import Replica
from peer.swarm.cues import Crashed, Cue, Moved
from peer.swarm.swarm import Swarm
from peer.trainer.mailbox import Mailbox
from peer.types import Adopted, Event, RoundApplied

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
    swarm: Swarm  # which is made after us, since it fills our queue

    def __init__(self, post: Post) -> None:
        self.cues = Mailbox()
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
            if isinstance(cue := self.cues.take(), Moved):
                self._moved(cue)

    def _follow_next(self, *, wait: bool) -> bool:
        """Returns whether there was a cue."""
        cue = self.cues.take(IDLE_SECONDS if wait else 0.0)
        if cue is None:
            return False
        self._follow(cue)
        return True

    def _follow(self, cue: Cue) -> None:
        match cue:
            case Moved():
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

    def _moved(self, cue: Moved) -> None:
        commit = cue.commit
        self.round, self.finished = commit.round, False  # The owner may have the run go on.
        if cue.adopted:
            self._report(Adopted(self._run_id, commit.round, commit.id, cue.state, cue.adopted))
        else:
            self._report(self._applied(cue))

    def _applied(self, cue: Moved) -> RoundApplied:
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
