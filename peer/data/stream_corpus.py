"""A corpus that stays on the Hub or at its URLs.

Opening one finds its files and reads its first tokens, which are the validation text, and caches both. A
large corpus holds those tokens out. A small one is trained on in full, since each of its facts may matter.

The files of a remote corpus, read as numbered pieces of tokens.

Peers divide a corpus by its files. Where those are too few, each is divided into parts. A part of a Parquet
file is a range of its rows, and only those are downloaded. Other formats can be read only from their start,
so of n parts the i-th is every n-th piece from the i-th on. Its reader downloads and decodes the whole file,
but tokenizes only its own pieces.
"""

import hashlib
import io
import json
import tempfile
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast
from urllib.parse import unquote, urlsplit

import httpx2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from peer.config.spec import is_commit
from peer.data import hub
from peer.data.columns import ChatFields, OnBadRecord
from peer.data.conversations import Conversation
from peer.data.corpus import VALIDATION_TOKENS
from peer.data.download import RemoteFile, Spool
from peer.data.packing import SequencePacker
from peer.data.records import documents, format_of
from peer.data.tokenizer import Tokenizer, Tokens
from peer.data.web import HttpClient, PublicOnlyTransport, Retrier, check_url, public_addresses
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


class FilePosition(NamedTuple):
    """A token of a file. Counting pieces lets a restart pass over text without tokenizing it."""

    piece: int = 0
    offset: int = 0

    def plus(self, tokens: int) -> "FilePosition":
        return FilePosition(self.piece, self.offset + tokens)


class FilePart(NamedTuple):
    """One of the `of` parts of a file, but for the share of it that is skipped at its start."""

    number: int = 0
    of: int = 1
    skip: Fraction = Fraction(0)


WHOLE = FilePart()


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
class StreamSource:
    urls: Sequence[str]
    connect: Callable[[], HttpClient]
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
        start: FilePosition,
        web: HttpClient,
        spool: Path,
        patience: Retrier,
        part: FilePart = WHOLE,
        on_skip: Callable[[BadInput], None] = lambda _: None,
    ) -> Generator[tuple[FilePosition, NDArray[np.int64]], None, None]:
        """A part's tokens from `start` on, with the end token after each document."""
        url, name, in_order = self.urls[file], self._name(file), not self.is_parquet(file)
        with RemoteFile(url, web, Spool(spool, url), patience, in_order=in_order, pinned=self.pinned) as raw:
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
                    place = max(start, FilePosition(piece))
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
                list(SequencePacker(self.tokenizer, self.seq_len, self.packing, on_bad_record).lay_out(text))
            )
        if text is not None:
            return self.tokenizer.encode(text)
        masked = self.packing == "masked"
        return np.array(self.tokenizer.masked_separator if masked else self.tokenizer.separator)


def _marked(pieces: Iterable[_Piece], part: FilePart, skipped: int) -> Iterator[tuple[_Piece, bool]]:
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


OPENING_SECONDS = 120.0
SMALL_BYTES = 64_000_000  # as the files are stored
MAX_URLS_MEASURED = 256  # Each takes a request.
_FORMAT = 2


class _Opening(BaseModel):
    """All that a peer needs from the network to begin."""

    names: list[str]
    validation: list[int]
    file: int  # with `part` and `place`, the first token that is trained on
    part: int  # always 0 unless the file is Parquet
    place: FilePosition


class RemoteCorpus:
    def __init__(self, digest: str, source: StreamSource, seq_len: int, opening: _Opening) -> None:
        self.digest, self.source, self.seq_len = digest, source, seq_len
        self.files = len(source.urls)
        self.units = self.files * source.parts
        self.chats = min(opening.validation) < 0  # as far as its beginning shows
        # whether no reader gives the validation sequences
        self.held_out = (opening.file, opening.part, opening.place) != (0, 0, FilePosition())
        self._opening = opening

    def validation(self) -> NDArray[np.int64]:
        """The corpus's first sequences."""
        sequences = np.array(self._opening.validation, np.int64).reshape(-1, self.seq_len)
        return self.source.tokenizer.with_start(sequences)

    def start(self, file: int, part: FilePart = WHOLE) -> FilePosition | None:
        """Where a part's training text starts, or None if all of it is held out."""
        at = file, part.number if self.source.is_parquet(file) else 0
        first = self._opening.file, self._opening.part
        if at < first:
            return None
        return self._opening.place if at == first else FilePosition()


def hub_corpus(
    dataset: str,
    subset: str | None,
    split: str,
    revision: str,
    *,
    text_field: str,
    chat_fields: ChatFields = None,
    seq_len: int,
    tokenizer: Tokenizer,
    cache: Path,
    on_wait: Callable[[str], None],
    packing: Packing = None,
) -> RemoteCorpus:
    """`revision` is a commit, as `pin_revision` gives it."""
    hub.check_name(dataset)
    if not is_commit(revision):
        raise BadInput(f"data.revision {revision!r} is not a commit, so peers might read different text.")
    patience = Retrier(on_wait, OPENING_SECONDS)

    def names() -> tuple[list[str], bool]:
        from peer.data.hub_layout import split_files  # `datasets` takes seconds to load

        hub.check_no_script(dataset, revision, patience)
        card = hub.read_hello(dataset, revision, patience)
        sizes = split_files(dataset, card, subset, split, hub.lister(dataset, revision, patience))
        return list(sizes), sum(sizes.values()) < SMALL_BYTES

    def source(names: list[str]) -> StreamSource:
        urls = [hub.file_url(dataset, revision, name) for name in names]
        return StreamSource(urls, hub.connect, True, text_field, tokenizer, seq_len, packing, chat_fields)

    digest = _digest("hub", dataset, subset, split, revision, text_field, *(chat_fields or ()))
    return _open(digest, names, source, seq_len, tokenizer, packing, cache, patience)


def url_corpus(
    urls: Sequence[str],
    *,
    allow_private: bool,
    text_field: str,
    chat_fields: ChatFields = None,
    seq_len: int,
    tokenizer: Tokenizer,
    cache: Path,
    on_wait: Callable[[str], None],
    packing: Packing = None,
) -> RemoteCorpus:
    urls = list(dict.fromkeys(urls))  # A second copy would put held-out text into training.
    for url in urls:
        check_url(url, allow_private)
    patience = Retrier(on_wait, OPENING_SECONDS)

    def names() -> tuple[list[str], bool]:
        if not allow_private:  # Each request is checked too, but a refusal is more use now than in a week.
            for url in {url.host: url for url in map(httpx2.URL, urls)}.values():
                patience.persist(partial(public_addresses, url))
        return list(urls), len(urls) <= MAX_URLS_MEASURED and _are_small(urls, connect, patience)

    def connect() -> HttpClient:
        return HttpClient(httpx2.Client(transport=None if allow_private else PublicOnlyTransport()))

    source = StreamSource(urls, connect, False, text_field, tokenizer, seq_len, packing, chat_fields)
    digest = _digest("urls", urls, text_field, *(chat_fields or ()))
    return _open(digest, names, lambda _: source, seq_len, tokenizer, packing, cache, patience)


def _are_small(urls: Sequence[str], connect: Callable[[], HttpClient], patience: Retrier) -> bool:
    left = SMALL_BYTES
    with closing(connect()) as web, tempfile.TemporaryDirectory() as spool:
        for url in urls:
            with RemoteFile(
                url, web, Spool(Path(spool), url), patience, in_order=False, pinned=False
            ) as file:
                left -= file.size(at_most=left)
            if not left:
                return False
    return True


def _open(
    digest: str,
    names: Callable[[], tuple[list[str], bool]],  # and whether those files are small
    source: Callable[[list[str]], StreamSource],
    seq_len: int,
    tokenizer: Tokenizer,
    packing: Packing,
    cache: Path,
    patience: Retrier,
) -> RemoteCorpus:
    entry = cache / f"remote-{_digest(_FORMAT, digest, tokenizer.digest, seq_len, packing)[:32]}.json"
    try:
        opening = _Opening.model_validate_json(entry.read_bytes())
    except (OSError, ValidationError):
        found, small = names()
        opening = _hold_out(found, source(found), seq_len, patience)
        if small:
            opening.file, opening.part, opening.place = 0, 0, FilePosition()
        with suppress(OSError):  # Without a cache, the next start only asks again.
            cache.mkdir(parents=True, exist_ok=True)
            partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
            partial.write_text(opening.model_dump_json(), "utf-8")
            partial.replace(entry)
    return RemoteCorpus(digest, source(opening.names), seq_len, opening)


def _hold_out(names: list[str], source: StreamSource, seq_len: int, patience: Retrier) -> _Opening:
    """Takes at most half of the text."""
    wanted = max(1, VALIDATION_TOKENS // seq_len) * seq_len
    left_out: list[BadInput] = []
    pieces = list(_first_pieces(source, 2 * wanted, patience, left_out.append))
    if left_out and not pieces:
        raise left_out[0]
    total = sum(len(tokens) for *_, tokens in pieces)
    held = min(wanted, total // 2 // seq_len * seq_len)
    validation: list[int] = []
    for file, part, place, tokens in pieces if held else ():
        lacking = held - len(validation)
        validation += tokens[:lacking].tolist()
        if lacking < len(tokens):
            return _Opening(
                names=names, validation=validation, file=file, part=part, place=place.plus(lacking)
            )
    raise BadInput(
        f"Too little text: {total:,} tokens, and data.seq_len {seq_len} needs at least {2 * seq_len:,}. "
        "Name more data, or lower data.seq_len."
    )


def _first_pieces(
    source: StreamSource, tokens_wanted: int, patience: Retrier, on_skip: Callable[[BadInput], None]
) -> Iterator[tuple[int, int, FilePosition, NDArray[np.int64]]]:
    with closing(source.connect()) as web, tempfile.TemporaryDirectory() as spool:
        for file in range(len(source.urls)):
            parts = source.parts if source.is_parquet(file) else 1
            for part in range(parts):
                pieces = source.pieces(
                    file, FilePosition(), web, Path(spool), patience, FilePart(part, parts), on_skip
                )
                with closing(pieces):
                    for place, tokens in pieces:
                        yield file, part, place, tokens
                        tokens_wanted -= len(tokens)
                        if tokens_wanted <= 0:
                            return


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
