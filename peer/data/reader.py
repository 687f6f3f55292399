"""Reads one peer's share of a corpus, and remembers its place across rounds and restarts.

The order in which a corpus's units are read: a new shuffle for each epoch.

The shuffle is a Feistel network over SHA-256, so it is the same on every platform and release, and takes
no memory. Finding one unit costs at most 24 hashes on average.
"""

import hashlib
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from peer.data.corpus import Corpus
from peer.types import Count, Deal

_FEISTEL_ROUNDS = 6


def unit_at(number: int, units: int, digest: str, seed: int) -> int:
    """Which of a corpus's `units` has this number. Numbers go on without end, `units` to an epoch."""
    epoch, index = divmod(number, units)
    half_bits = ((units - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    # The network permutes a power of four. Repeating it until the result is in range permutes the range.
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (stable_hash(digest, seed, epoch, turn, right) & mask)
        index = left << half_bits | right
        if index < units:
            return index


def own_start(peer_id: str, units: int) -> int:
    """Under no deal a peer reads an epoch of its own, so it meets others' units only by chance."""
    return stable_hash(peer_id) % 2**24 * units


@lru_cache(4096)  # A small corpus asks for the same few, at steps so short that hashing would show.
def stable_hash(*parts: str | int) -> int:
    """64 bits that depend only on the parts."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "big")


class BatchReader(Protocol):
    """One peer's share of a corpus. All calls come from one thread."""

    def deal(self, deal: Deal | None, key: str) -> None:
        """Start a round under the commit `key`."""

    @property
    def cursor(self) -> int:
        """What the next commit's cursor must reach, so that nobody is dealt a unit that we have begun."""

    def waiting(self, n: int) -> str | None:
        """Why `read(n)` would block, or None, within 0.1 s. Raises Failure if waiting can't help.

        Like `read` it may begin a unit, so call neither between reporting `cursor` and the next deal.
        """

    def read(self, n: int) -> NDArray[np.int64]:
        """The next n sequences."""

    def position(self) -> dict[str, Any]:
        """Where this reader is, as JSON values. Cheap enough to ask before every step."""

    def restore(self, position: object) -> None:
        """Go back to a position. A malformed one, or another corpus's, is ignored."""

    def taken(self) -> list[tuple[int, bool]]:
        """The numbers of the units begun since the last call, and whether each was dealt.

        A unit may be named again if the read that began it was undone.
        """

    def pop_notes(self) -> list[str]:
        """What the user should hear of since the last call."""

    def close(self) -> None:
        """Returns promptly, whatever the network does."""


class _Position(BaseModel, extra="forbid"):
    order: str  # what the unit numbers below refer to
    key: str | None = None
    deal: Deal | None = None
    dealt: Count = 0  # units taken under this deal
    undealt: Count = 0  # units ever taken under no deal
    unit: Count | None = None  # the number of the half-read unit
    offset: Count = 0  # the sequences already read from it


class LocalReader:
    def __init__(self, corpus: Corpus, seed: int, peer_id: str) -> None:
        self._corpus = corpus
        self._seed = seed
        self._own_start = own_start(peer_id, corpus.units)
        self._taken: list[tuple[int, bool]] = []
        self._at = _Position(order=f"{corpus.digest}/{corpus.seq_len}/{seed}")

    def deal(self, deal: Deal | None, key: str) -> None:
        """Start a round under the commit `key`. The same deal under the same key goes on where it was."""
        if (deal, key) != (self._at.deal, self._at.key):
            self._at.deal, self._at.key, self._at.dealt = deal, key, 0

    @property
    def cursor(self) -> int:
        """One past the furthest unit taken under the current deal; 0 if there is none."""
        at = self._at
        return at.deal.first + (at.dealt - 1) * at.deal.stride + 1 if at.deal and at.dealt else 0

    def read(self, n: int) -> NDArray[np.int64]:
        """The next n sequences. A half-read unit is finished first, whichever deal it came from."""
        at, corpus = self._at, self._corpus
        batch = np.empty((n, corpus.seq_len), np.int64)
        filled = 0
        while filled < n:
            if at.unit is None:
                at.unit, at.offset = self._take_unit(), 0
                self._taken.append((at.unit, at.deal is not None))
            unit = corpus.unit(unit_at(at.unit, corpus.units, corpus.digest, self._seed))
            sequences = unit[at.offset : at.offset + n - filled]
            batch[filled : filled + len(sequences)] = sequences
            filled += len(sequences)
            at.offset += len(sequences)
            if at.offset >= len(unit):
                at.unit, at.offset = None, 0
        return batch

    def position(self) -> dict[str, Any]:
        """Where this reader is, as JSON values."""
        return self._at.model_dump(mode="json")

    def restore(self, position: object) -> None:
        """Go back to a position. A malformed one, or another corpus's, is ignored: some text may repeat."""
        try:
            at = _Position.model_validate(position)
        except ValidationError:
            return
        if at.order == self._at.order and (at.deal is None or (at.deal.first >= 0 and at.deal.stride > 0)):
            self._at = at

    def waiting(self, n: int) -> str | None:
        return None

    def taken(self) -> list[tuple[int, bool]]:
        taken, self._taken = self._taken, []
        return taken

    def pop_notes(self) -> list[str]:
        return []

    def close(self) -> None:
        pass

    def _take_unit(self) -> int:
        at = self._at
        if at.deal is None:
            at.undealt += 1
            return self._own_start + at.undealt - 1
        at.dealt += 1
        return self.cursor - 1
