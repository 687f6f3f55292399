"""The files of a remote corpus, read as numbered pieces of tokens."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from peer.data.records import documents, format_of
from peer.data.remote.download import Download
from peer.data.remote.patience import Patience
from peer.data.remote.spool import Spool
from peer.data.remote.web import Web
from peer.data.tokenizer import Tokenizer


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

    def pieces(
        self, file: int, start: Place, web: Web, spool: Path, patience: Patience
    ) -> Generator[tuple[Place, NDArray[np.int64]], None, None]:
        """A file's tokens from `start` on, with the end token after each document."""
        url = self.urls[file]
        name = unquote(urlsplit(url).path).rpartition("/")[2]
        in_order = format_of(name)[0] != ".parquet"
        with Download(url, web, Spool(spool, url), patience, in_order=in_order, pinned=self.pinned) as raw:
            stream = cast(BinaryIO, io.BufferedReader(raw) if in_order else raw)
            for piece, text in enumerate(_texts(documents(stream, name, "utf-8", self.text_field))):
                patience.check()
                if piece >= start.piece:
                    place = max(start, Place(piece))
                    tokens = [self.tokenizer.end_token] if text is None else self.tokenizer.encode(text)
                    if len(tokens) > place.offset:
                        yield place, np.asarray(tokens, np.int64)[place.offset :]


def _texts(documents: Iterable[Iterable[str]]) -> Iterator[str | None]:
    """The pieces of each document that has any, and then None."""
    for document in documents:
        text = None
        for text in filter(None, document):
            yield text
        if text is not None:
            yield None
