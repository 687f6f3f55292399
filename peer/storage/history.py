"""The story of a branch, a row a round: who took part, and what they measured.

Nothing depends on it, so a damaged page counts as a missing one. It is stored and sent in pages, of which
a round changes only the last. 10,000 rounds of 64 peers take about 1.2 MB.
"""

import itertools
import shutil
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from dht.addresses import PeerId
from peer.errors import PeerFault
from peer.protocol.commit import MAX_PEERS
from peer.protocol.messages import WireFormat
from peer.storage.files import DRAFT_PREFIX, replacing
from peer.types import Count, ShortId

MAX_ROWS = 2**14  # Beyond that, older rounds are thinned.
RECENT_ROWS = 1024  # never thinned
PAGE_ROWS = 128
MAX_PAGES = MAX_ROWS // PAGE_ROWS
MAX_PAGE_PEERS = 1024
MAX_PAGE_BYTES = 256 * 1024
MAX_FIGURE = 1e9

Figure = Annotated[float, Field(ge=0, le=MAX_FIGURE)]
_round = attrgetter("round")


class RoundMetrics(NamedTuple):
    """What one peer measured in a round, or the mean over those that said."""

    seconds: Figure | None = None  # from the commit before
    train_seconds: Figure | None = None
    sync_seconds: Figure | None = None
    train_loss: Figure | None = None
    val_loss: Figure | None = None
    epochs: Figure | None = None


class HistoryRow(NamedTuple):
    round: int
    commit: str  # its short id
    tokens: int
    members: tuple[str, ...]
    reports: int = 0  # the members that the figures come from
    figures: RoundMetrics = RoundMetrics()

    def improved_by(self, reports: int, figures: RoundMetrics) -> "HistoryRow":
        """Evaluations come later than the other figures, and from other peers."""
        best = self._replace(reports=reports, figures=figures) if reports >= self.reports else self
        val_loss = self.figures.val_loss if figures.val_loss is None else figures.val_loss
        return best._replace(figures=best.figures._replace(val_loss=val_loss))


class PageEntry(NamedTuple):
    first: Count
    last: Count
    stamp: Count  # changes with the page, and means nothing after a restart


_Mask = Annotated[str, Field(pattern=r"^[0-9a-f]{1,256}$")]  # bit i stands for the page's peer i


@dataclass(frozen=True)
class _Page:
    format: Literal[1]
    peers: Annotated[tuple[PeerId, ...], Field(max_length=MAX_PAGE_PEERS)]
    rows: Annotated[
        tuple[tuple[Count, ShortId, Count, _Mask, Count, RoundMetrics], ...], Field(max_length=PAGE_ROWS)
    ]


_PAGE = WireFormat(TypeAdapter(_Page))


def encode_page(rows: Sequence[HistoryRow]) -> bytes:
    crews = {row.members for row in rows}
    peers = tuple(sorted(set().union(*crews)))[:MAX_PAGE_PEERS]
    bits = {peer: 1 << at for at, peer in enumerate(peers)}
    masks = {crew: sum(bits.get(peer, 0) for peer in crew) for crew in crews}
    # Beyond MAX_PAGE_PEERS members are left out, and their reports with them.
    packed = tuple(
        (r.round, r.commit, r.tokens, f"{mask:x}", min(r.reports, mask.bit_count()), r.figures)
        for r in rows
        for mask in [masks[r.members]]
    )
    return _PAGE.encode(_Page(1, peers, packed))


def decode_page(data: bytes) -> list[HistoryRow]:
    """Whatever the bytes, this gives rows in order or a PeerFault."""
    page = _PAGE.decode(data)
    peers, crews = [sys.intern(peer) for peer in page.peers], {}
    for mask in {row[3] for row in page.rows}:
        bits = f"{int(mask, 16):b}"[::-1]
        crews[mask] = tuple(itertools.compress(peers, map("1".__eq__, bits)))
        if not bits.count("1") == len(set(crews[mask])) <= MAX_PEERS:
            raise PeerFault("sent a round with impossible members")
    rows = [HistoryRow(*row[:3], crews[row[3]], *row[4:]) for row in page.rows]
    if any(a.round >= b.round for a, b in itertools.pairwise(rows)):
        raise PeerFault("sent rounds out of order")
    if any(row.reports > len(row.members) for row in rows):
        raise PeerFault("sent a round with more reports than members")
    return rows


def stride_at(round: int) -> int:
    """How many older rounds share a row, once a run is this long."""
    return 1 if round < MAX_ROWS else 1 << (round // (MAX_ROWS * 3 // 4)).bit_length()


class MetricsHistory:
    """For one thread, but for `write`."""

    def __init__(self, root: Path) -> None:
        self.rows: list[HistoryRow] = []
        self._folder = root / "history"
        self._stamps: list[int] = []
        self._counter = itertools.count()
        self._encoded: dict[int, bytes] = {}
        self._unsaved: set[int] = set()

    def load(self) -> None:
        for draft in self._folder.glob(f"{DRAFT_PREFIX}*"):
            shutil.rmtree(draft, ignore_errors=True)
        stored: dict[int, list[HistoryRow]] = {}
        for number in range(MAX_PAGES):
            with suppress(OSError, PeerFault):
                stored[number] = decode_page(self._path(number).read_bytes())
        self._splice(0, 0, sorted({row.round: row for rows in stored.values() for row in rows}.values()))
        self._unsaved = {n for n in self._unsaved | stored.keys() if stored.get(n) != self._page(n)}

    def get(self, round: int) -> HistoryRow | None:
        at = bisect_left(self.rows, round, key=_round)
        return self.rows[at] if at < len(self.rows) and self.rows[at].round == round else None

    def merge(self, rows: Sequence[HistoryRow]) -> None:
        """They must be in order, and of this branch. Of a round that we have, only figures are taken."""
        if not rows:
            return
        start = bisect_left(self.rows, rows[0].round, key=_round)
        stop = bisect_right(self.rows, rows[-1].round, key=_round)
        merged = {row.round: row for row in self.rows[start:stop]}
        for row in rows:
            ours = merged.setdefault(row.round, row)
            if ours.commit == row.commit and row.reports <= len(ours.members):
                merged[row.round] = ours.improved_by(row.reports, row.figures)
        self._splice(start, stop, sorted(merged.values()))
        if len(self.rows) > MAX_ROWS:
            self._thin()

    def keep_only(self, round: int, lineage: Sequence[str]) -> None:
        """Forget what does not lead to this head. Rounds before the lineage count if they lead into it."""
        ours, forgotten = set(lineage), round - len(lineage)
        kept = [r for r in self.rows if r.round <= forgotten or (r.commit in ours and r.round <= round)]
        self._splice(0, len(self.rows), kept if kept and kept[-1].round > forgotten else [])

    def lacking(self, measured_until: int) -> Iterator[range]:
        """The rounds without a row, and those up to `measured_until` that a member has not reported on."""
        stride = stride_at(self.rows[-1].round) if self.rows else 1
        before = -1
        for row in self.rows:
            if row.round - before >= 2 * stride:
                yield range(before + 1, row.round)
            if row.members and not row.reports and row.round <= measured_until:
                yield range(row.round, row.round + 1)
            before = row.round

    def _thin(self) -> None:
        """One round of each stride stays, as it was: an evaluated one, if there is any."""
        stride, old = stride_at(self.rows[-1].round), self.rows[:-RECENT_ROWS]
        groups = itertools.groupby(old, lambda row: -(-row.round // stride))  # Round 0 is a group of its own.
        kept = [max(rows, key=lambda r: (r.figures.val_loss is not None, r.round)) for _, rows in groups]
        self._splice(0, len(old), kept)

    def _splice(self, start: int, stop: int, rows: list[HistoryRow]) -> None:
        old = self.rows[start:stop]
        if old == rows:
            return
        self.rows[start:stop] = rows
        same = next((at for at, (a, b) in enumerate(zip(old, rows, strict=False)) if a != b), None)
        first = start + (min(len(old), len(rows)) if same is None else same)
        pages = -(-len(self.rows) // PAGE_ROWS)
        end = -(-stop // PAGE_ROWS) if len(old) == len(rows) else max(pages, len(self._stamps))
        self._stamps += [0] * (end - len(self._stamps))
        for number in range(first // PAGE_ROWS, end):
            self._stamps[number] = next(self._counter)
            self._encoded.pop(number, None)
            self._unsaved.add(number)
        del self._stamps[pages:]

    # Pages

    def index(self) -> tuple[PageEntry, ...]:
        pages = ((self._page(number), stamp) for number, stamp in enumerate(self._stamps))
        return tuple(PageEntry(rows[0].round, rows[-1].round, stamp) for rows, stamp in pages)

    def page(self, number: int) -> bytes:
        """One past the end is empty."""
        if number not in self._encoded:
            self._encoded[number] = encode_page(self._page(number))
        return self._encoded[number]

    def unsaved(self) -> Iterator[tuple[int, bytes | None]]:
        """Pages for `write`, each of which then counts as saved. None: there is no such page any more."""
        for number in sorted(self._unsaved):
            self._unsaved.discard(number)
            yield number, self.page(number) if number < len(self._stamps) else None

    def write(self, number: int, page: bytes | None) -> bool:
        with suppress(OSError):
            if page is None:
                self._path(number).unlink(missing_ok=True)
            else:
                with replacing(self._path(number), durable=False) as draft:
                    draft.write_bytes(page)
            return True
        return False

    def save_again(self, number: int) -> None:
        self._unsaved.add(number)

    def save(self) -> None:
        for number, page in self.unsaved():
            self.write(number, page)

    def _page(self, number: int) -> list[HistoryRow]:
        return self.rows[number * PAGE_ROWS : (number + 1) * PAGE_ROWS]

    def _path(self, number: int) -> Path:
        return self._folder / f"page-{number:03}.json"
