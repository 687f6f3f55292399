"""The command's own loop: steps on the text that it is dealt, and evaluations during the syncs."""

import time
from collections.abc import Callable

from peer.protocol.commit import Commit, Head
from peer.protocol.messages import Contribution
from peer.storage.inner import Effort
from peer.storage.snapshot import Snapshot
from peer.storage.tally import Tally
from peer.swarm.cues import Moved
from peer.trainer.contributor import Contributor, Job
from peer.trainer.evaluator import Evaluator
from peer.trainer.feed import Feed
from peer.trainer.follower import Post
from peer.trainer.keeper import Keeper
from peer.training.inner import InnerLoop
from peer.training.parameters import Parameters
from peer.training.quiet import quiet


class Worker(Contributor):
    _ADVICE = (
        "If other peers are fine, try --precision fp32, and check this machine's hardware and data. "
        "If not, the run's inner.lr is too high"
    )

    def __init__(
        self,
        post: Post,
        parameters: Parameters,
        keeper: Keeper,
        inner: InnerLoop,
        feed: Feed,
        evaluator: Evaluator,
    ) -> None:
        super().__init__(post, parameters, keeper)
        self._inner, self._feed, self._evaluator = inner, feed, evaluator
        self._last_spent = 0.0 if self._spec.data.max_epochs else None

    def run(self) -> None:
        """Until the run is over, or we are told to leave."""
        with quiet():
            while job := self.next_job():
                self._step(job)

    def wind_down(self) -> None:
        try:
            super().wind_down()
        finally:
            self._feed.log()
            self._feed.reader.close()

    def _step(self, job: Job) -> None:
        began, position, effort = time.monotonic(), self._feed.reader.position(), job.effort
        batch = self._feed.read()
        loss = self._inner.step(
            batch,
            job.parent.round,
            self._fraction(effort),
            self._interrupted,
            self._spent(effort) or 0.0,
            job.lr_scale,
        )
        effort.seconds += time.monotonic() - began
        if loss is None:
            self._feed.reader.restore(position)
        else:
            self.count(job, self._inner.tokens_per_step - int((batch < 0).sum()), loss)

    def _interrupted(self) -> bool:
        return self._leaving.is_set() or not self.cues.empty()

    def _moved(self, cue: Moved) -> None:
        self._feed.log()
        super()._moved(cue)

    # Text

    def _waiting(self) -> str | None:
        return self._feed.waiting()

    def _prepare(self, parent: Commit, head: Head, tally: Tally) -> None:
        if self._evaluator.is_new and self._evaluator.is_due(head):
            self._evaluate_now(head)
        self._feed.deal(parent, tally)

    def _spent(self, effort: Effort | None) -> float | None:
        if effort and (allowance := self._feed.allowance):
            peers = max(self.swarm.peers, self._spec.swarm.min_peers)
            self._last_spent = allowance.spent(effort.steps, peers)
        return self._last_spent

    def _epochs_at(self, commit: Commit) -> float | None:
        return self._feed.allowance.epochs_at(commit) if self._feed.allowance else None

    def _contribution(self, tokens: int, steps: int) -> Contribution:
        feed = self._feed
        spent = feed.allowance is not None and feed.allowance.spent(steps) >= 1
        return Contribution(tokens, steps, feed.corpus.digest, feed.reader.cursor, spent)

    # Evaluation

    def _loaded(self, head: Head) -> None:
        self._replica.nominate(head)

    def _finish(self) -> None:
        if loaded := self._load(None):
            self._evaluate_now(loaded[0])

    def _evaluate_now(self, head: Head) -> None:
        """Only at our start and at the run's end does an evaluation hold us up."""
        self._show("evaluating")
        self._evaluator.evaluate(head)

    def _chore(self, snapshot: Snapshot) -> Callable[[], None] | None:
        if not self._evaluator.is_due(head := snapshot.head):
            return None
        copies = self._parameters.copy_of(snapshot.state.weights)

        def evaluate() -> None:
            with self._parameters.replaced_by(copies):
                self._evaluator.evaluate(head)
            copies.clear()

        return evaluate
