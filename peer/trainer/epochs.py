"""Holds a peer to data.max_epochs.

Local text is counted in the steps that commits credit to it, whoever took them. Its readers divide what is
left, so the last round is only as long as it needs to be. A peer whose text is spent takes the one step a
round that makes it a member, until the others' text is spent too.
"""

from typing import Protocol

from peer.config.spec import RunSpec
from peer.data.corpus import Corpus
from peer.data.remote.reader import StreamReader
from peer.protocol.commit import Commit
from peer.storage.tally import Tally


class Allowance(Protocol):
    """What is left of a corpus as a round begins."""

    def spent(self, steps: int, peers: int = 1) -> float:
        """The part of the limit that is used up once we, and so each reader, have taken that many steps.

        No commit says who reads what before the first, so until then all the `peers` count as readers.
        """

    def epochs_at(self, commit: Commit) -> float:
        """At the commit that ends the round."""


class LocalAllowance:
    def __init__(self, me: str, spec: RunSpec, corpus: Corpus, parent: Commit, tally: Tally) -> None:
        assert spec.data.max_epochs is not None
        self._corpus, self._first = corpus.digest, parent.round == 0
        self._an_epoch = corpus.trained / spec.inner.batch_size  # in steps, like the next two
        self._limit = spec.data.max_epochs * self._an_epoch
        self._taken = tally.steps.get(corpus.digest, 0)
        self._readers = len(
            {me, *(each.peer for each in parent.plan.members if each.corpus == corpus.digest)}
        )

    def spent(self, steps: int, peers: int = 1) -> float:
        return (self._taken + steps * (peers if self._first else self._readers)) / self._limit

    def epochs_at(self, commit: Commit) -> float:
        steps = sum(each.steps for each in commit.plan.members if each.corpus == self._corpus)
        return (self._taken + steps) / self._an_epoch


class StreamAllowance:
    """Counts whole units, since nobody knows how much they hold."""

    def __init__(self, reader: StreamReader, max_epochs: float) -> None:
        self._reader, self._max_epochs = reader, max_epochs

    def spent(self, steps: int, peers: int = 1) -> float:
        return self._reader.epochs / self._max_epochs

    def epochs_at(self, commit: Commit) -> float:
        return self._reader.epochs
