"""A corpus that stays on the Hub or at its URLs. Its first tokens are held out for validation."""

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
from peer.data.remote.guard import PublicOnly, check_url, public_addresses
from peer.data.remote.patience import Patience
from peer.data.remote.source import Place, Source
from peer.data.remote.web import Web
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput
from peer.types import Packing

OPENING_SECONDS = 120.0
_FORMAT = 1


class _Opening(BaseModel):
    """All that a peer needs from the network to begin."""

    names: list[str]
    validation: list[int]
    file: int  # with `place`, the first token that is trained on
    place: Place


class RemoteCorpus:
    def __init__(self, digest: str, source: Source, seq_len: int, opening: _Opening) -> None:
        self.digest, self.source, self.seq_len = digest, source, seq_len
        self.files = len(source.urls)
        self.chats = min(opening.validation) < 0  # as far as its beginning shows
        self.held_out = True  # whether no reader gives the validation sequences
        self._opening = opening

    def validation(self) -> NDArray[np.int64]:
        """The held-out sequences, which no reader gives."""
        sequences = np.array(self._opening.validation, np.int64).reshape(-1, self.seq_len)
        return self.source.tokenizer.with_start(sequences)

    def start(self, file: int) -> Place | None:
        """Where a file's training text starts, or None if all of it is held out."""
        if file < self._opening.file:
            return None
        return self._opening.place if file == self._opening.file else Place()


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

    def names() -> list[str]:
        from peer.data.remote.layout import split_files  # `datasets` takes seconds to load

        hub.check_no_script(dataset, revision, patience)
        card = hub.read_card(dataset, revision, patience)
        return list(split_files(dataset, card, subset, split, hub.lister(dataset, revision, patience)))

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

    def names() -> list[str]:
        if not allow_private:  # Each request is checked too, but a refusal is more use now than in a week.
            for url in {url.host: url for url in map(httpx2.URL, urls)}.values():
                patience.persist(partial(public_addresses, url))
        return list(urls)

    def connect() -> Web:
        return Web(httpx2.Client(transport=None if allow_private else PublicOnly()))

    source = Source(urls, connect, False, text_field, tokenizer, seq_len, packing, chat_fields)
    digest = _digest("urls", urls, text_field, *(chat_fields or ()))
    return _open(digest, names, lambda _: source, seq_len, tokenizer, packing, cache, patience)


def _open(
    digest: str,
    names: Callable[[], list[str]],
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
        found = names()
        opening = _hold_out(found, source(found), seq_len, patience)
        with suppress(OSError):  # Without a cache, the next start only asks again.
            cache.mkdir(parents=True, exist_ok=True)
            partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
            partial.write_text(opening.model_dump_json(), "utf-8")
            partial.replace(entry)
    return RemoteCorpus(digest, source(opening.names), seq_len, opening)


def _hold_out(names: list[str], source: Source, seq_len: int, patience: Patience) -> _Opening:
    """Takes at most half of a small corpus."""
    wanted = max(1, VALIDATION_TOKENS // seq_len) * seq_len
    pieces = list(_first_pieces(source, 2 * wanted, patience))
    total = sum(len(tokens) for _, _, tokens in pieces)
    held = min(wanted, total // 2 // seq_len * seq_len)
    validation: list[int] = []
    for file, place, tokens in pieces if held else ():
        lacking = held - len(validation)
        validation += tokens[:lacking].tolist()
        if lacking < len(tokens):
            return _Opening(names=names, validation=validation, file=file, place=place.plus(lacking))
    raise BadInput(
        f"Too little text: {total:,} tokens, and data.seq_len {seq_len} needs at least {2 * seq_len:,}. "
        "Name more data, or lower data.seq_len."
    )


def _first_pieces(
    source: Source, tokens_wanted: int, patience: Patience
) -> Iterator[tuple[int, Place, NDArray[np.int64]]]:
    with closing(source.connect()) as web, tempfile.TemporaryDirectory() as spool:
        for file in range(len(source.urls)):
            with closing(source.pieces(file, Place(), web, Path(spool), patience)) as pieces:
                for place, tokens in pieces:
                    yield file, place, tokens
                    tokens_wanted -= len(tokens)
                    if tokens_wanted <= 0:
                        return


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
