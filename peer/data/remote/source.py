"""The files of a remote corpus, read as numbered pieces of tokens.

Peers divide a corpus by its files. Where those are too few, each is divided into parts. A part of a Parquet
file is a range of its rows, and only those are downloaded. Other formats can be read only from their start,
so of n parts the i-th is every n-th piece from the i-th on. Its reader downloads and decodes the whole file,
but tokenizes only its own pieces.
"""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from peer.data.columns import ChatFields, OnBadRecord
from peer.data.conversations import Conversation
from peer.data.records import documents, format_of
from peer.data.remote.download import Download
from peer.data.remote.patience import Patience
from peer.data.remote.spool import Spool
from peer.data.remote.web import Web
from peer.data.rows import Rows
from peer.data.tokenizer import Tokenizer, Tokens
from peer.errors import BadInput
from peer.types import Packing

# Laid out together, as whole sequences. Peers must cut a file alike, so this is part of the protocol.
CHATS_A_PIECE = 64
# Files are divided until a corpus has this many parts, which is part of the protocol too. With more, a peer
# would decode a single large JSON file more slowly than a GPU trains on it.
MIN_PARTS = 64
MAX_SKIPPED_BYTES = 128 << 20  # of a file that must be downloaded in order to be skipped
MAX_BAD_AT_START = CHATS_A_PIECE  # records, before any good one

_Piece = str | list[Conversation] | None  # text, chats, or the end of a document


class Place(NamedTuple):
    """A token of a file. Counting pieces lets a restart pass over text without tokenizing it."""

    piece: int = 0
    offset: int = 0

    def plus(self, tokens: int) -> "Place":
        return Place(self.piece, self.offset + tokens)


class Part(NamedTuple):
    """One of the `of` parts of a file, but for the share of it that is skipped at its start."""

    number: int = 0
    of: int = 1
    skip: Fraction = Fraction(0)


WHOLE = Part()


class _BadRecords:
    """Leaves out records that make no document, since a volunteer can't mend another's data set.

    Real ones have a few, such as empty answers. A file that has nothing else is malformed instead.
    """

    def __init__(self, on_skip: Callable[[BadInput], None]) -> None:
        self.any_good = False
        self._on_skip, self._held = on_skip, list[BadInput]()

    def __call__(self, error: BadInput) -> None:
        self._held.append(error)
        if self.any_good or len(self._held) >= MAX_BAD_AT_START:
            self.settle()

    def noting(self, good: Iterable[Iterable[str]]) -> Iterator[Iterable[str]]:
        for document in good:
            self.any_good = True
            yield document

    def settle(self) -> None:
        if self._held and not self.any_good:
            raise self._held[0]
        while self._held:
            self._on_skip(self._held.pop(0))


@dataclass(frozen=True)
class Source:
    urls: Sequence[str]
    connect: Callable[[], Web]
    pinned: bool
    text_field: str
    tokenizer: Tokenizer
    seq_len: int
    packing: Packing = None
    chat_fields: ChatFields = None

    @property
    def parts(self) -> int:
        """In each file."""
        return -(-MIN_PARTS // len(self.urls))

    def is_parquet(self, file: int) -> bool:
        """If so, pieces are numbered within their part, and otherwise within the file."""
        return format_of(self._name(file))[0] == ".parquet"

    def pieces(
        self,
        file: int,
        start: Place,
        web: Web,
        spool: Path,
        patience: Patience,
        part: Part = WHOLE,
        on_skip: Callable[[BadInput], None] = lambda _: None,
    ) -> Generator[tuple[Place, NDArray[np.int64]], None, None]:
        """A part's tokens from `start` on, with the end token after each document."""
        url, name, in_order = self.urls[file], self._name(file), not self.is_parquet(file)
        with Download(url, web, Spool(spool, url), patience, in_order=in_order, pinned=self.pinned) as raw:
            stream = cast(BinaryIO, io.BufferedReader(raw) if in_order else raw)
            rows = Fraction(part.number + part.skip, part.of), Fraction(part.number + 1, part.of)
            unread, unrendered = _BadRecords(on_skip), _BadRecords(on_skip)
            found = documents(stream, name, None, self.text_field, self.chat_fields, rows, unread)
            texts = _grouped(_texts(unread.noting(found)))
            skipped = 0
            if in_order and part.skip:  # Text is seldom less than twice as long as its compressed form.
                skipped = int(part.skip * raw.size(MAX_SKIPPED_BYTES) * (2 if format_of(name)[1] else 1))
            for piece, (text, ours) in enumerate(_marked(texts, part if in_order else WHOLE, skipped)):
                patience.check()
                if ours and piece >= start.piece:
                    place = max(start, Place(piece))
                    tokens = self._tokens(text, unrendered)
                    unrendered.any_good |= len(tokens) > 0
                    if len(tokens) > place.offset:
                        yield place, tokens.astype(np.int64)[place.offset :]
            # A part may be a single record, which says nothing of its file.
            unread.any_good |= part.of > 1 and not in_order
            unrendered.any_good |= part.of > 1
            unread.settle()
            unrendered.settle()

    def _name(self, file: int) -> str:
        return unquote(urlsplit(self.urls[file]).path).rpartition("/")[2]

    def _tokens(self, text: _Piece, on_bad_record: OnBadRecord) -> Tokens:
        if isinstance(text, list):
            return np.concatenate(
                list(Rows(self.tokenizer, self.seq_len, self.packing, on_bad_record).lay_out(text))
            )
        if text is not None:
            return self.tokenizer.encode(text)
        masked = self.packing == "masked"
        return np.array(self.tokenizer.masked_separator if masked else self.tokenizer.separator)


def _marked(pieces: Iterable[_Piece], part: Part, skipped: int) -> Iterator[tuple[_Piece, bool]]:
    """With whether each is in the part, and past `skipped` characters. An end goes with its text."""
    count, ours = 0, False
    for piece in pieces:
        if piece is not None:
            ours = count % part.of == part.number and skipped <= 0
            count += 1
            skipped -= len(piece) if isinstance(piece, str) else sum(map(len, piece))
        yield piece, ours


def _grouped(texts: Iterable[str | None]) -> Iterator[_Piece]:
    for are_chats, run in groupby(texts, lambda text: isinstance(text, Conversation)):
        if not are_chats:
            yield from run
        while are_chats and (chats := list(islice(run, CHATS_A_PIECE))):
            yield cast(list[Conversation], chats)


def _texts(documents: Iterable[Iterable[str]]) -> Iterator[str | None]:
    """The pieces of each document that has any, and then None unless it is a chat."""
    for document in documents:
        text = None
        for text in filter(None, document):
            yield text
        if text is not None and not isinstance(text, Conversation):
            yield None
