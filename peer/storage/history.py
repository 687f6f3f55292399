"""The run's history for monitoring: one row for each round, with who took part and what they measured.

Every peer keeps all of it in `history/`, so that it outlives the peers that were there. The metrics
aggregator (net/metrics_gossip.py) adds the rows, and the status server saves them and sends them to whoever
asks.

The rows are stored and sent in pages, of which a new round changes only the last. 10,000 rounds of 64 peers
take about 1.2 MB. Training does not depend on the history, so a damaged page simply counts as a missing one.
"""

import itertools
import shutil
import sys
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from dht.addresses import PeerId
from peer.errors import PeerFault
from peer.protocol.messages import WireFormat
from peer.storage.files import DRAFT_PREFIX, replacing
from peer.types import MAX_MEMBERS, Count, ShortId

MAX_ROWS = 2**14  # Beyond that, older rounds are thinned.
RECENT_ROWS = 1024  # These are never thinned.
PAGE_ROWS = 128
MAX_PAGES = MAX_ROWS // PAGE_ROWS
MAX_PAGE_PEERS = 16_384
MAX_PAGE_BYTES = 2 * 1024 * 1024
MAX_FIGURE = 1e9

Figure = Annotated[float, Field(ge=0, le=MAX_FIGURE)]
_Mask = Annotated[
    str, Field(pattern=r"^[0-9a-f]+$", max_length=MAX_PAGE_PEERS // 4)
]  # Bit i stands for the page's peer i.
_round = attrgetter("round")


class RoundMetrics(NamedTuple):
    """What one peer measured in a round, or the mean over the peers that reported on it."""

    seconds: Figure | None = None  # since the commit before
    train_seconds: Figure | None = None
    sync_seconds: Figure | None = None
    train_loss: Figure | None = None
    val_loss: Figure | None = None
    epochs: Figure | None = None


class HistoryRow(NamedTuple):
    """One round. Its members and tokens come from the commit, and its figures from the peers' reports."""

    round: int
    commit: str  # its short id
    tokens: int
    members: tuple[str, ...]
    reports: int = 0  # how many members the figures come from
    figures: RoundMetrics = RoundMetrics()

    def improved_by(self, reports: int, figures: RoundMetrics) -> "HistoryRow":
        """Keeps the figures that rest on more reports, and the validation loss of either.

        That loss is taken apart because it comes later than the other figures, and from other peers.
        """
        best = self._replace(reports=reports, figures=figures) if reports >= self.reports else self
        val_loss = self.figures.val_loss if figures.val_loss is None else figures.val_loss
        return best._replace(figures=best.figures._replace(val_loss=val_loss))


class PageEntry(NamedTuple):
    """A page as a summary lists it: its first and last round, and its version."""

    first: Count
    last: Count
    stamp: Count  # It changes whenever the page does, and means nothing after a restart.


@dataclass(frozen=True)
class _CachedPage:
    rows: list[HistoryRow]
    stamp: int

    @cached_property
    def encoded(self) -> bytes:
        return encode_page(self.rows)


class MetricsHistory:
    """The rows of one branch, in the order of their rounds. There may be gaps, and never more than MAX_ROWS.

    Only one thread may use it at a time, except that any thread may call `save` at any moment.
    """

    def __init__(self, root: Path) -> None:
        self.rows: list[HistoryRow] = []
        self._folder = root / "history"
        self._cached: dict[int, _CachedPage] = {}
        self._stamps = itertools.count()
        self._saved: dict[int, list[HistoryRow]] = {}  # the rows in each page's file
        self._disk_lock = threading.Lock()

    def get(self, round: int) -> HistoryRow | None:
        at = bisect_left(self.rows, round, key=_round)
        return self.rows[at] if at < len(self.rows) and self.rows[at].round == round else None

    def merge(self, rows: Sequence[HistoryRow]) -> None:
        """The rows must be in order, and of this branch. Of a round that we have, only figures are taken."""
        if not rows:
            return
        start = bisect_left(self.rows, rows[0].round, key=_round)
        stop = bisect_right(self.rows, rows[-1].round, key=_round)
        merged = {row.round: row for row in self.rows[start:stop]}
        for row in rows:
            ours = merged.setdefault(row.round, row)
            if ours.commit == row.commit and row.reports <= len(ours.members):
                merged[row.round] = ours.improved_by(row.reports, row.figures)
        self.rows[start:stop] = sorted(merged.values())
        if len(self.rows) > MAX_ROWS:
            self._thin()

    def keep_only(self, round: int, lineage: Sequence[str]) -> None:
        """After a fork or a rollback, forgets the rows that do not lead to the new head.

        Rows that are older than the lineage stay only if a later row shows that they lead into it.
        """
        kept = on_branch(self.rows, round, lineage)
        self.rows = kept if kept and kept[-1].round > round - len(lineage) else []

    def lacking(self, measured_until: int) -> Iterator[range]:
        """The rounds without a row, and those up to `measured_until` that no member has reported on."""
        stride, before = self._stride(), -1
        for row in self.rows:
            if row.round - before >= 2 * stride:
                yield range(before + 1, row.round)
            if row.members and not row.reports and row.round <= measured_until:
                yield range(row.round, row.round + 1)
            before = row.round

    def _stride(self) -> int:
        """How many of the older rounds share a row, now that the run is this long."""
        last = self.rows[-1].round if self.rows else 0
        return 1 if last < MAX_ROWS else 1 << (last // (MAX_ROWS * 3 // 4)).bit_length()

    def _thin(self) -> None:
        """One round of each stride stays, unchanged. It is an evaluated one, if there is any."""
        stride, old = self._stride(), self.rows[:-RECENT_ROWS]
        groups = itertools.groupby(old, lambda row: -(-row.round // stride))  # Round 0 is a group of its own.
        kept = [max(rows, key=lambda r: (r.figures.val_loss is not None, r.round)) for _, rows in groups]
        self.rows[: len(old)] = kept

    # Pages for other peers

    def index(self) -> tuple[PageEntry, ...]:
        pages = map(self._cached_page, range(-(-len(self.rows) // PAGE_ROWS)))
        return tuple(PageEntry(page.rows[0].round, page.rows[-1].round, page.stamp) for page in pages)

    def page(self, number: int) -> bytes:
        """The encoded page. One past the end has no rows."""
        return self._cached_page(number).encoded

    def _cached_page(self, number: int) -> _CachedPage:
        rows = _rows_of_page(self.rows, number)
        # This comparison is cheap, because most rows are still the same objects.
        if number not in self._cached or self._cached[number].rows != rows:
            self._cached[number] = _CachedPage(rows, next(self._stamps))
        return self._cached[number]

    # Pages on disk

    def load(self) -> None:
        with self._disk_lock:
            for draft in self._folder.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(draft, ignore_errors=True)
            for number in range(MAX_PAGES):
                with suppress(OSError, PeerFault):
                    self._saved[number] = decode_page(self._path(number).read_bytes())
            self.rows = join_pages(self._saved.values())

    def unsaved(self) -> Iterator[tuple[int, list[HistoryRow]]]:
        """The numbers and rows of the pages that differ from their files."""
        rows = self.rows.copy()  # The network thread may go on changing the original.
        for number in range(MAX_PAGES):
            if (page := _rows_of_page(rows, number)) != self._saved.get(number, []):
                yield number, page

    def save(self) -> None:
        """What cannot be written is left for the next call. The replica tells the user of a full disk."""
        with self._disk_lock, suppress(OSError):
            for number, rows in self.unsaved():
                if rows:
                    with replacing(self._path(number), durable=False) as draft:
                        draft.write_bytes(encode_page(rows))
                else:
                    self._path(number).unlink(missing_ok=True)
                self._saved[number] = rows

    def _path(self, number: int) -> Path:
        return self._folder / f"page-{number:03}.json"


def on_branch(rows: Sequence[HistoryRow], round: int, lineage: Sequence[str]) -> list[HistoryRow]:
    """The rows that are in the lineage of the head at `round`, or too old for it to tell."""
    commits, too_old = set(lineage), round - len(lineage)
    return [row for row in rows if row.round <= too_old or (row.commit in commits and row.round <= round)]


def join_pages(pages: Iterable[Sequence[HistoryRow]]) -> list[HistoryRow]:
    """Each round once, in order. Pages that were written or fetched at different times may overlap."""
    return sorted({row.round: row for page in pages for row in page}.values())


def _rows_of_page(rows: list[HistoryRow], number: int) -> list[HistoryRow]:
    return rows[number * PAGE_ROWS : (number + 1) * PAGE_ROWS]


# The format of a page, which is the same on disk and on the wire


@dataclass(frozen=True)
class _Page:
    """It lists its peers once, and gives the members of each round as a bit mask."""

    format: Literal[1]
    peers: Annotated[tuple[PeerId, ...], Field(max_length=MAX_PAGE_PEERS)]
    rows: Annotated[
        tuple[tuple[Count, ShortId, Count, _Mask, Count, RoundMetrics], ...], Field(max_length=PAGE_ROWS)
    ]


_PAGE = WireFormat(TypeAdapter(_Page), max_values=2 * MAX_PAGE_PEERS)


def encode_page(rows: Sequence[HistoryRow]) -> bytes:
    groups = {row.members for row in rows}
    peers = tuple(sorted(set().union(*groups)))[:MAX_PAGE_PEERS]
    bits = {peer: 1 << at for at, peer in enumerate(peers)}
    masks = {members: sum(bits.get(peer, 0) for peer in members) for members in groups}
    # Beyond MAX_PAGE_PEERS members are left out, and their reports with them.
    packed = tuple(
        (r.round, r.commit, r.tokens, f"{mask:x}", min(r.reports, mask.bit_count()), r.figures)
        for r in rows
        for mask in [masks[r.members]]
    )
    return _PAGE.encode(_Page(1, peers, packed))


def decode_page(data: bytes) -> list[HistoryRow]:
    """Whatever the bytes, this returns rows in order or raises PeerFault."""
    page = _PAGE.decode(data)
    peers, members = [sys.intern(peer) for peer in page.peers], {}
    for mask in {row[3] for row in page.rows}:
        bits = f"{int(mask, 16):b}"[::-1]
        members[mask] = tuple(itertools.compress(peers, map("1".__eq__, bits)))
        if not bits.count("1") == len(set(members[mask])) <= MAX_MEMBERS:
            raise PeerFault("sent a round with impossible members")
    rows = [HistoryRow(*row[:3], members[row[3]], *row[4:]) for row in page.rows]
    if any(a.round >= b.round for a, b in itertools.pairwise(rows)):
        raise PeerFault("sent rounds out of order")
    if any(row.reports > len(row.members) for row in rows):
        raise PeerFault("sent a round with more reports than members")
    return rows
