"""The files of a remote corpus, read as numbered pieces of tokens."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from peer.data.columns import ChatFields
from peer.data.conversations import Conversation
from peer.data.records import documents, format_of
from peer.data.remote.download import Download
from peer.data.remote.patience import Patience
from peer.data.remote.spool import Spool
from peer.data.remote.web import Web
from peer.data.rows import Rows
from peer.data.tokenizer import Tokenizer, Tokens
from peer.types import BOUNDARY, Packing

# Laid out together, as whole sequences. Peers must cut a file alike, so this is part of the protocol.
CHATS_A_PIECE = 64


class Place(NamedTuple):
    """A token of a file. Counting pieces lets a restart pass over text without tokenizing it."""

    piece: int = 0
    offset: int = 0

    def plus(self, tokens: int) -> "Place":
        return Place(self.piece, self.offset + tokens)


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

    def pieces(
        self, file: int, start: Place, web: Web, spool: Path, patience: Patience
    ) -> Generator[tuple[Place, NDArray[np.int64]], None, None]:
        """A file's tokens from `start` on, with the end token after each document."""
        url = self.urls[file]
        name = unquote(urlsplit(url).path).rpartition("/")[2]
        in_order = format_of(name)[0] != ".parquet"
        with Download(url, web, Spool(spool, url), patience, in_order=in_order, pinned=self.pinned) as raw:
            stream = cast(BinaryIO, io.BufferedReader(raw) if in_order else raw)
            found = documents(stream, name, None, self.text_field, self.chat_fields)
            for piece, text in enumerate(_grouped(_texts(found))):
                patience.check()
                if piece >= start.piece:
                    place = max(start, Place(piece))
                    tokens = self._tokens(text)
                    if len(tokens) > place.offset:
                        yield place, tokens.astype(np.int64)[place.offset :]

    def _tokens(self, text: str | list[Conversation] | None) -> Tokens:
        if isinstance(text, list):
            return np.concatenate(list(Rows(self.tokenizer, self.seq_len, self.packing).lay_out(text)))
        if text is not None:
            return self.tokenizer.encode(text)
        end, *start = self.tokenizer.separator
        return np.array([end | BOUNDARY if self.packing == "masked" else end, *start])


def _grouped(texts: Iterable[str | None]) -> Iterator[str | list[Conversation] | None]:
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
