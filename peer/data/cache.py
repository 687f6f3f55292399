"""Keeps packed text and its tokens on disk, for all the peers of a machine.

An entry is one file, ORIGIN-STATE-DIGEST-SIZE.text or ORIGIN-STATE-TOKENIZER-SIZE.tokens: what was asked
for, the state of those files when they were read, the corpus digest or the tokenizer, and the entry's own
size. Text with chats or boundaries, whose tokens carry flags, has ORIGIN-STATE-LAYOUT-CHATS-SPLIT-SIZE.rows
instead of tokens. One rename publishes all of that at once.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from peer.data.chat import RefusedChat
from peer.data.columns import ChatFields
from peer.data.files import Files, status_of
from peer.data.pack import blocks_of, pack, place_of, verify
from peer.data.progress import Progress
from peer.data.rows import MASKED_TYPE, Rows, pieces_of
from peer.data.tokenizer import Tokenizer, Tokens
from peer.data.tokens import CHAT_MARK
from peer.errors import BadInput, Failure
from peer.types import Packing

_FORMAT = 4


class Prepared(NamedTuple):
    tokens: Tokens  # memory-mapped
    chats: int = 0
    split_chats: int = 0  # longer than a sequence


def cached_files(
    files: Files,
    encoding: str,
    text_field: str,
    chat_fields: ChatFields,
    tokenizer: Tokenizer,
    seq_len: int,
    packing: Packing,
    cache: Path,
    progress: Progress | None,
) -> tuple[str, Path, Prepared]:
    """The corpus digest, the packed text and its tokens. Only what is missing is made."""
    state = [encoding, [_state(path, status_of(path)) for path in files.paths]]
    with _shelf(cache, [files.origin, text_field, *(chat_fields or ())], state) as shelf:
        text = shelf.find("*", "text") or shelf.add(
            "text", lambda target: pack(files, encoding, text_field, target, progress, chat_fields)
        )
        try:
            tokens = _tokens(shelf, text, tokenizer, seq_len, packing, progress)
        except RefusedChat as refused:
            raise refused.at(place_of(refused.chat, files, encoding, text_field, chat_fields)) from None
        return text.stem.split("-")[2], text, _mapped(tokens, tokenizer)


def cached_packed(
    text: Path,
    digest: str,
    tokenizer: Tokenizer,
    seq_len: int,
    packing: Packing,
    cache: Path,
    progress: Progress | None,
) -> Prepared:
    """The tokens of a packed file, which is verified unless it is as it was last time."""
    try:
        state = _state(text, text.stat())
    except OSError as error:
        raise Failure(f"Can't read the corpus text in {text}: {error.strerror}. Start again.") from error
    with _shelf(cache, ["packed", digest], state) as shelf:
        if not (shelf.find("*", "tokens") or shelf.find("*", "rows")):
            verify(text, digest, progress)
        return _mapped(_tokens(shelf, text, tokenizer, seq_len, packing, progress), tokenizer)


class _Shelf:
    """The entries of one origin in one state."""

    def __init__(self, cache: Path, prefix: str) -> None:
        self._cache, self._prefix = cache, prefix

    def find(self, label: str, kind: str) -> Path | None:
        entries = self._cache.glob(f"{self._prefix}-{label}-*.{kind}")
        return next((entry for entry in entries if entry.stem.endswith(f"-{entry.stat().st_size}")), None)

    def add(self, kind: str, write: Callable[[Path], str]) -> Path:
        """`write` fills a file, and returns its label."""
        partial = self._cache / f"{self._prefix}.partial"
        try:
            label = write(partial)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            return partial.replace(self._cache / f"{self._prefix}-{label}-{partial.stat().st_size}.{kind}")
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _shelf(cache: Path, origin: object, state: object) -> Iterator[_Shelf]:
    name = _key(origin)
    prefix = f"{name}-{_key([_FORMAT, state])}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock"):
            # A peer that has opened or mapped a stale entry keeps its content when the name goes.
            for entry in cache.glob(f"{name}-*"):
                if not entry.name.startswith(prefix):
                    entry.unlink()
            yield _Shelf(cache, prefix)
    except OSError as error:
        raise Failure(
            f"Can't keep the prepared text in {cache}: {error.strerror}. "
            "Make that folder writable, with room for five times the text."
        ) from error


def _mapped(entry: Path, tokenizer: Tokenizer) -> Prepared:
    if entry.suffix == ".tokens":
        return Prepared(np.memmap(entry, tokenizer.dtype, mode="r"))
    return Prepared(np.memmap(entry, MASKED_TYPE, mode="r"), *map(int, entry.stem.split("-")[3:5]))


def _tokens(
    shelf: _Shelf, text: Path, tokenizer: Tokenizer, seq_len: int, packing: Packing, progress: Progress | None
) -> Path:
    """The entry with the text's tokens, which is made if it is missing."""
    boundaries = packing == "masked"
    chats_key, plain_key = _key([tokenizer.digest, seq_len, packing]), _key([tokenizer.digest, boundaries])
    plain_kind = "rows" if boundaries else "tokens"

    def write_chats(target: Path) -> str:
        rows, blocks = Rows(tokenizer, seq_len, packing), blocks_of(text, "Tokenizing", progress)
        pieces = pieces_of(blocks, tokenizer, f"A chat in {text}", boundaries=boundaries)
        with target.open("wb") as out:
            for tokens in rows.lay_out(pieces):
                out.write(tokens.data)
            if not out.tell():
                raise BadInput("The data has nothing to learn from. Give --data text, or chats with answers.")
        return f"{chats_key}-{rows.chats}-{rows.split}"

    def write_plain(target: Path) -> str:
        with target.open("wb") as out:
            for tokens in tokenizer.encode_packed(
                blocks_of(text, "Tokenizing", progress), boundaries=boundaries
            ):
                out.write(tokens.data)
        return f"{plain_key}-0-0" if boundaries else plain_key

    if found := shelf.find(plain_key, plain_kind) or shelf.find(chats_key, "rows"):
        return found
    has_chats = any(CHAT_MARK in block for block in blocks_of(text, "", None))
    return shelf.add("rows", write_chats) if has_chats else shelf.add(plain_kind, write_plain)


def _state(path: Path, status: os.stat_result) -> tuple[str, int, int, int]:
    # ctime also moves when a tool puts the old mtime back.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
