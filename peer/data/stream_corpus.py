"""A corpus that stays on the Hugging Face Hub or at its URLs, and is read as numbered pieces of tokens.

`hub_corpus` and `url_corpus` run once, when a peer starts. They find the files and read the first tokens,
which are the validation text, and cache both. A large corpus holds those tokens out. A small one is trained
on in full, since each of its facts may matter. After that, the prefetch thread of stream_reader.py calls
`StreamSource.pieces`, which must give every peer the same pieces under the same numbers.

Peers divide a corpus by its files. Where those are too few, each is divided into parts. A part of a Parquet
file is a range of its rows, and only those are downloaded. Other formats can be read only from their start,
so of n parts the i-th is every n-th piece from the i-th on. Its reader downloads and decodes the whole file,
but tokenizes only its own pieces.
"""

import io
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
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

from peer.config.spec import VALIDATION_TOKENS, is_commit
from peer.data import web
from peer.data.columns import ChatFields, OnBadRecord
from peer.data.conversations import Conversation
from peer.data.corpus import json_digest
from peer.data.download import RemoteFile
from peer.data.packing import SequencePacker
from peer.data.records import documents, format_of
from peer.data.tokenizer import Tokenizer, Tokens
from peer.data.web import HttpClient, Retrier
from peer.errors import BadInput
from peer.storage.files import replacing
from peer.types import Packing

# Laid out together, as whole sequences. Peers must cut a file alike, so this is part of the protocol.
CHATS_PER_PIECE = 64
# Files are divided until a corpus has this many parts, which is part of the protocol too. With more, a peer
# would decode a single large JSON file more slowly than a GPU trains on it.
MIN_PARTS = 64
MAX_SKIPPED_BYTES = 128 << 20  # of a file that must be downloaded in order to be skipped
MAX_BAD_AT_START = CHATS_PER_PIECE  # records, before any good one

OPENING_SECONDS = 120.0
SMALL_BYTES = 64_000_000  # as the files are stored
MAX_URLS_MEASURED = 256  # Each takes a request.
_CACHE_FORMAT = 2

_Piece = str | list[Conversation] | None  # text, chats, or the end of a document


class FilePosition(NamedTuple):
    """A token of a file. Counting pieces lets a restart pass over text without tokenizing it."""

    piece: int = 0
    offset: int = 0

    def plus(self, tokens: int) -> "FilePosition":
        return FilePosition(self.piece, self.offset + tokens)


class FilePart(NamedTuple):
    """Part `number` of the `of` parts of a file, without the share `skip` at its start."""

    number: int = 0
    of: int = 1
    skip: Fraction = Fraction(0)


WHOLE = FilePart()


class _BadRecords:
    """Leaves out records that make no document, since a volunteer can't mend another's data set.

    Real data sets have a few, such as empty answers. A file that has nothing else is malformed instead. So
    errors are held back until a good record has been seen, and raised if none comes.
    """

    def __init__(self, on_skip: Callable[[BadInput], None]) -> None:
        self.any_good = False
        self._on_skip, self._held = on_skip, list[BadInput]()

    def __call__(self, error: BadInput) -> None:
        self._held.append(error)
        if self.any_good or len(self._held) >= MAX_BAD_AT_START:
            self.flush()

    def watch(self, good: Iterable[Iterable[str]]) -> Iterator[Iterable[str]]:
        for document in good:
            self.any_good = True
            yield document

    def flush(self) -> None:
        if self._held and not self.any_good:
            raise self._held[0]
        while self._held:
            self._on_skip(self._held.pop(0))


@dataclass(frozen=True)
class StreamSource:
    """Where the files are, and how they become tokens. It never changes, so threads may share it."""

    urls: Sequence[str]
    connect: Callable[[], HttpClient]
    pinned: bool  # whether the URLs name a commit, so that their files can't change
    text_field: str
    tokenizer: Tokenizer
    seq_len: int
    packing: Packing = None
    chat_fields: ChatFields = None
    validation_tokens: int = VALIDATION_TOKENS

    @property
    def parts(self) -> int:
        """How many parts each file has."""
        return -(-MIN_PARTS // len(self.urls))

    def is_parquet(self, file: int) -> bool:
        """A Parquet file's pieces are numbered within their part, and any other's within the file."""
        return format_of(self._name(file))[0] == ".parquet"

    def pieces(
        self,
        file: int,
        start: FilePosition,
        client: HttpClient,
        spool: Path,
        retrier: Retrier,
        part: FilePart = WHOLE,
        on_skip: Callable[[BadInput], None] = lambda _: None,
    ) -> Generator[tuple[FilePosition, NDArray[np.int64]], None, None]:
        """A part's tokens from `start` on, with the end token after each document."""
        url, name, in_order = self.urls[file], self._name(file), not self.is_parquet(file)
        with RemoteFile(url, client, spool, retrier, in_order=in_order, pinned=self.pinned) as raw:
            stream = cast(BinaryIO, io.BufferedReader(raw) if in_order else raw)
            rows = Fraction(part.number + part.skip, part.of), Fraction(part.number + 1, part.of)
            bad_records, bad_chats = _BadRecords(on_skip), _BadRecords(on_skip)
            found = documents(stream, name, None, self.text_field, self.chat_fields, rows, bad_records)
            texts = _grouped(_texts(bad_records.watch(found)))
            skipped = 0
            if in_order and part.skip:  # Text is seldom less than twice as long as its compressed form.
                skipped = int(part.skip * raw.size(MAX_SKIPPED_BYTES) * (2 if format_of(name)[1] else 1))
            for piece, (text, ours) in enumerate(
                _with_membership(texts, part if in_order else WHOLE, skipped)
            ):
                retrier.check()
                if ours and piece >= start.piece:
                    place = max(start, FilePosition(piece))
                    tokens = self._tokens(text, bad_chats)
                    bad_chats.any_good |= len(tokens) > 0
                    if len(tokens) > place.offset:
                        yield place, tokens.astype(np.int64)[place.offset :]
            # A part may be a single record, which says nothing of its file.
            bad_records.any_good |= part.of > 1 and not in_order
            bad_chats.any_good |= part.of > 1
            bad_records.flush()
            bad_chats.flush()

    def _name(self, file: int) -> str:
        return unquote(urlsplit(self.urls[file]).path).rpartition("/")[2]

    def _tokens(self, text: _Piece, on_bad_record: OnBadRecord) -> Tokens:
        if isinstance(text, list):
            packer = SequencePacker(self.tokenizer, self.seq_len, self.packing, on_bad_record)
            return np.concatenate(list(packer.lay_out(text)))
        if text is not None:
            return self.tokenizer.encode(text)
        masked = self.packing == "masked"
        return np.array(self.tokenizer.masked_separator if masked else self.tokenizer.separator)


def _with_membership(pieces: Iterable[_Piece], part: FilePart, skipped: int) -> Iterator[tuple[_Piece, bool]]:
    """Each piece, and whether it is in the part and past `skipped` characters. An end goes with its text."""
    count, ours = 0, False
    for piece in pieces:
        if piece is not None:
            ours = count % part.of == part.number and skipped <= 0
            count += 1
            skipped -= len(piece) if isinstance(piece, str) else sum(map(len, piece))
        yield piece, ours


def _grouped(texts: Iterable[str | None]) -> Iterator[_Piece]:
    """Joins consecutive chats into pieces of up to CHATS_PER_PIECE."""
    for are_chats, run in groupby(texts, lambda text: isinstance(text, Conversation)):
        if not are_chats:
            yield from run
        while are_chats and (chats := list(islice(run, CHATS_PER_PIECE))):
            yield cast(list[Conversation], chats)


def _texts(documents: Iterable[Iterable[str]]) -> Iterator[str | None]:
    """The pieces of each document that has any, and then None unless it is a chat."""
    for document in documents:
        text = None
        for text in filter(None, document):
            yield text
        if text is not None and not isinstance(text, Conversation):
            yield None


class _CorpusIndex(BaseModel):
    """All that a peer needs from the network to begin. It is cached as JSON, under these names."""

    names: list[str]
    validation: list[int]
    file: int  # with `part` and `place`, the first token that is trained on
    part: int  # always 0 unless the file is Parquet
    place: FilePosition


class StreamCorpus:
    """A streamed corpus that has been opened. It never changes, and makes no request itself."""

    def __init__(self, digest: str, source: StreamSource, index: _CorpusIndex) -> None:
        self.digest, self.source, self.seq_len = digest, source, source.seq_len
        self.files = len(source.urls)
        self.units = self.files * source.parts
        self.chats = min(index.validation) < 0  # as far as its beginning shows
        # Whether the validation sequences are kept out of training.
        self.held_out = (index.file, index.part, index.place) != (0, 0, FilePosition())
        self._index = index

    def validation(self) -> NDArray[np.int64]:
        """The corpus's first sequences."""
        sequences = np.array(self._index.validation, np.int64).reshape(-1, self.seq_len)
        return self.source.tokenizer.with_start(sequences)

    def start(self, file: int, part: FilePart = WHOLE) -> FilePosition | None:
        """Where a part's training text starts, or None if all of it is held out."""
        at = file, part.number if self.source.is_parquet(file) else 0
        first = self._index.file, self._index.part
        if at < first:
            return None
        return self._index.place if at == first else FilePosition()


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
    validation_tokens: int = VALIDATION_TOKENS,
) -> StreamCorpus:
    """Opens a split of a Hub data set. `revision` is a commit, as `pin_revision` gives it."""
    web.check_dataset_name(dataset)
    if not is_commit(revision):
        raise BadInput(f"data.revision {revision!r} is not a commit, so peers might read different text.")
    retrier = Retrier(on_wait, OPENING_SECONDS)

    def list_files() -> tuple[list[str], bool]:
        from peer.data.hub_layout import find_split  # `datasets` takes seconds to load

        sizes = find_split(dataset, revision, subset, split, retrier)
        return list(sizes), sum(sizes.values()) < SMALL_BYTES

    source = StreamSource(
        [], web.connect_to_hub, True, text_field, tokenizer, seq_len, packing, chat_fields, validation_tokens
    )
    digest = json_digest(["hub", dataset, subset, split, revision, text_field, *(chat_fields or ())])
    return _open(digest, source, list_files, partial(web.hub_file_url, dataset, revision), cache, retrier)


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
    validation_tokens: int = VALIDATION_TOKENS,
) -> StreamCorpus:
    """Opens the files at these URLs, which must be public HTTPS unless `allow_private` is set."""
    urls = list(dict.fromkeys(urls))  # A second copy would put held-out text into training.
    for url in urls:
        web.check_url(url, allow_private)
    retrier = Retrier(on_wait, OPENING_SECONDS)

    def list_files() -> tuple[list[str], bool]:
        if not allow_private:  # Each request is checked too, but a refusal is more use now than in a week.
            for url in {url.host: url for url in map(httpx2.URL, urls)}.values():
                retrier.run(partial(web.public_addresses, url))
        return list(urls), len(urls) <= MAX_URLS_MEASURED and _are_small(urls, connect, retrier)

    def connect() -> HttpClient:
        return HttpClient(httpx2.Client(transport=None if allow_private else web.PublicOnlyTransport()))

    source = StreamSource(
        urls, connect, False, text_field, tokenizer, seq_len, packing, chat_fields, validation_tokens
    )
    digest = json_digest(["urls", urls, text_field, *(chat_fields or ())])
    return _open(digest, source, list_files, str, cache, retrier)


def _are_small(urls: Sequence[str], connect: Callable[[], HttpClient], retrier: Retrier) -> bool:
    left = SMALL_BYTES
    with closing(connect()) as client, tempfile.TemporaryDirectory() as spool:
        for url in urls:
            with RemoteFile(url, client, Path(spool), retrier, in_order=False, pinned=False) as file:
                left -= file.size(at_most=left)
            if not left:
                return False
    return True


def _open(
    digest: str,
    source: StreamSource,
    list_files: Callable[[], tuple[list[str], bool]],
    url_of: Callable[[str], str],
    cache: Path,
    retrier: Retrier,
) -> StreamCorpus:
    """Gives the source its URLs. `list_files` returns the files' names, and whether the corpus is small."""
    key = json_digest(
        [
            _CACHE_FORMAT,
            digest,
            source.tokenizer.digest,
            source.seq_len,
            source.packing,
            source.validation_tokens,
        ]
    )
    path = cache / f"remote-{key[:32]}.json"
    try:
        index = _CorpusIndex.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        names, small = list_files()
        index = _hold_out(names, replace(source, urls=[url_of(name) for name in names]), retrier)
        if small:
            index.file, index.part, index.place = 0, 0, FilePosition()
        # Without a cache, the next start only asks again.
        with suppress(OSError), replacing(path, durable=False) as draft:
            draft.write_text(index.model_dump_json(), "utf-8")
    return StreamCorpus(digest, replace(source, urls=[url_of(name) for name in index.names]), index)


def _hold_out(names: list[str], source: StreamSource, retrier: Retrier) -> _CorpusIndex:
    """Reads the validation tokens from the start of the corpus. They are at most half of its text."""
    seq_len = source.seq_len
    wanted = max(1, source.validation_tokens // seq_len) * seq_len
    left_out: list[BadInput] = []
    pieces = list(_first_pieces(source, 2 * wanted, retrier, left_out.append))
    if left_out and not pieces:
        raise left_out[0]
    total = sum(len(tokens) for *_, tokens in pieces)
    held = min(wanted, total // 2 // seq_len * seq_len)
    validation: list[int] = []
    for file, part, place, tokens in pieces if held else ():
        lacking = held - len(validation)
        validation += tokens[:lacking].tolist()
        if lacking < len(tokens):
            start = place.plus(lacking)
            return _CorpusIndex(names=names, validation=validation, file=file, part=part, place=start)
    raise BadInput(
        f"Too little text: {total:,} tokens, and data.seq_len {seq_len} needs at least {2 * seq_len:,}. "
        "Name more data, or lower data.seq_len."
    )


def _first_pieces(
    source: StreamSource, tokens_wanted: int, retrier: Retrier, on_skip: Callable[[BadInput], None]
) -> Iterator[tuple[int, int, FilePosition, NDArray[np.int64]]]:
    with closing(source.connect()) as client, tempfile.TemporaryDirectory() as spool:
        for file in range(len(source.urls)):
            parts = source.parts if source.is_parquet(file) else 1
            for part in (FilePart(number, parts) for number in range(parts)):
                pieces = source.pieces(file, FilePosition(), client, Path(spool), retrier, part, on_skip)
                with closing(pieces):
                    for place, tokens in pieces:
                        yield file, part.number, place, tokens
                        tokens_wanted -= len(tokens)
                        if tokens_wanted <= 0:
                            return
