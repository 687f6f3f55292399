"""Reads one peer's share of a local corpus, and remembers its place across rounds and restarts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from peer.data.corpus import Corpus, own_start, unit_at
from peer.data.stream_reader import StreamReader
from peer.types import Count, Deal


class _Position(BaseModel, extra="forbid"):
    """Saved in the peer's folder, so its fields keep their names."""

    order: str  # what the unit numbers below refer to
    key: str | None = None
    deal: Deal | None = None
    dealt: Count = 0  # units taken under this deal
    undealt: Count = 0  # units ever taken under no deal
    unit: Count | None = None  # the number of the half-read unit
    offset: Count = 0  # the sequences already read from it


class LocalReader:
    """Reads one peer's share of a local corpus. `StreamReader` has the same methods, and promises."""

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
        """One past the furthest unit taken under the current deal, or 0.

        The next commit's cursor must reach this, so that nobody is dealt a unit that we have begun.
        """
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
        """Where this reader is, as JSON values. It is cheap enough to ask for before every step."""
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
        """Why `read(n)` would block, which local text never does."""
        return None

    def taken(self) -> list[tuple[int, bool]]:
        """The numbers of the units begun since the last call, and whether each was dealt.

        A unit may be named again if the read that began it was undone.
        """
        taken, self._taken = self._taken, []
        return taken

    def pop_notes(self) -> list[str]:
        """What the user should hear of since the last call."""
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


BatchReader = LocalReader | StreamReader
