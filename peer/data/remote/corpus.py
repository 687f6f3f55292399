"""A corpus that stays on the Hub or at its URLs.

Opening one finds its files and reads its first tokens, which are the validation text, and caches both. A
large corpus holds those tokens out. A small one is trained on in full, since each of its facts may matter.
"""

import hashlib
import json
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from peer.config.resolved import is_commit
from peer.data.columns import ChatFields
from peer.data.corpus import VALIDATION_TOKENS
from peer.data.remote import hub
from peer.data.remote.download import Download
from peer.data.remote.guard import PublicOnly, check_url, public_addresses
from peer.data.remote.patience import Patience
from peer.data.remote.source import WHOLE, Part, Place, Source
from peer.data.remote.spool import Spool
from peer.data.remote.web import Web
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.types import Packing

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
    place: Place


class RemoteCorpus:
    def __init__(self, digest: str, source: Source, seq_len: int, opening: _Opening) -> None:
        self.digest, self.source, self.seq_len = digest, source, seq_len
        self.files = len(source.urls)
        self.units = self.files * source.parts
        self.chats = min(opening.validation) < 0  # as far as its beginning shows
        # whether no reader gives the validation sequences
        self.held_out = (opening.file, opening.part, opening.place) != (0, 0, Place())
        self._opening = opening

    def validation(self) -> NDArray[np.int64]:
        """The corpus's first sequences."""
        sequences = np.array(self._opening.validation, np.int64).reshape(-1, self.seq_len)
        return self.source.tokenizer.with_start(sequences)

    def start(self, file: int, part: Part = WHOLE) -> Place | None:
        """Where a part's training text starts, or None if all of it is held out."""
        at = file, part.number if self.source.is_parquet(file) else 0
        first = self._opening.file, self._opening.part
        if at < first:
            return None
        return self._opening.place if at == first else Place()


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
    patience = Patience(on_wait, OPENING_SECONDS)

    def names() -> tuple[list[str], bool]:
        from peer.data.remote.layout import split_files  # `datasets` takes seconds to load

        hub.check_no_script(dataset, revision, patience)
        card = hub.read_card(dataset, revision, patience)
        sizes = split_files(dataset, card, subset, split, hub.lister(dataset, revision, patience))
        return list(sizes), sum(sizes.values()) < SMALL_BYTES

    def source(names: list[str]) -> Source:
        urls = [hub.file_url(dataset, revision, name) for name in names]
        return Source(urls, hub.connect, True, text_field, tokenizer, seq_len, packing, chat_fields)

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
    patience = Patience(on_wait, OPENING_SECONDS)

    def names() -> tuple[list[str], bool]:
        if not allow_private:  # Each request is checked too, but a refusal is more use now than in a week.
            for url in {url.host: url for url in map(httpx2.URL, urls)}.values():
                patience.persist(partial(public_addresses, url))
        return list(urls), len(urls) <= MAX_URLS_MEASURED and _are_small(urls, connect, patience)

    def connect() -> Web:
        return Web(httpx2.Client(transport=None if allow_private else PublicOnly()))

    source = Source(urls, connect, False, text_field, tokenizer, seq_len, packing, chat_fields)
    digest = _digest("urls", urls, text_field, *(chat_fields or ()))
    return _open(digest, names, lambda _: source, seq_len, tokenizer, packing, cache, patience)


def _are_small(urls: Sequence[str], connect: Callable[[], Web], patience: Patience) -> bool:
    left = SMALL_BYTES
    with closing(connect()) as web, tempfile.TemporaryDirectory() as spool:
        for url in urls:
            with Download(url, web, Spool(Path(spool), url), patience, in_order=False, pinned=False) as file:
                left -= file.size(at_most=left)
            if not left:
                return False
    return True


def _open(
    digest: str,
    names: Callable[[], tuple[list[str], bool]],  # and whether those files are small
    source: Callable[[list[str]], Source],
    seq_len: int,
    tokenizer: Tokenizer,
    packing: Packing,
    cache: Path,
    patience: Patience,
) -> RemoteCorpus:
    entry = cache / f"remote-{_digest(_FORMAT, digest, tokenizer.digest, seq_len, packing)[:32]}.json"
    try:
        opening = _Opening.model_validate_json(entry.read_bytes())
    except (OSError, ValidationError):
        found, small = names()
        opening = _hold_out(found, source(found), seq_len, patience)
        if small:
            opening.file, opening.part, opening.place = 0, 0, Place()
        with suppress(OSError):  # Without a cache, the next start only asks again.
            cache.mkdir(parents=True, exist_ok=True)
            partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
            partial.write_text(opening.model_dump_json(), "utf-8")
            partial.replace(entry)
    return RemoteCorpus(digest, source(opening.names), seq_len, opening)


def _hold_out(names: list[str], source: Source, seq_len: int, patience: Patience) -> _Opening:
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
    source: Source, tokens_wanted: int, patience: Patience, on_skip: Callable[[BadInput], None]
) -> Iterator[tuple[int, int, Place, NDArray[np.int64]]]:
    with closing(source.connect()) as web, tempfile.TemporaryDirectory() as spool:
        for file in range(len(source.urls)):
            parts = source.parts if source.is_parquet(file) else 1
            for part in range(parts):
                pieces = source.pieces(file, Place(), web, Path(spool), patience, Part(part, parts), on_skip)
                with closing(pieces):
                    for place, tokens in pieces:
                        yield file, part, place, tokens
                        tokens_wanted -= len(tokens)
                        if tokens_wanted <= 0:
                            return


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
