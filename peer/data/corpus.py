"""A local corpus: its tokens cut into sequences, and those grouped into the units that peers are dealt.

A few sequences serve for validation. They are kept out of training only where that loses nothing that
anybody would miss: in the builtin text, and in own text so large that they are under a thousandth of it.
In a club's small corpus, each sequence may hold the only mention of a fact, so all are trained on.

Keeps packed text and its tokens on disk, for all the peers of a machine.

An entry is one file, ORIGIN-STATE-DIGEST-SIZE.text or ORIGIN-STATE-TOKENIZER-SIZE.tokens: what was asked
for, the state of those files when they were read, the corpus digest or the tokenizer, and the entry's own
size. Text with chats or boundaries, whose tokens carry flags, has ORIGIN-STATE-LAYOUT-CHATS-SPLIT-SIZE.rows
instead of tokens. One rename publishes all of that at once.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from peer.data.chat_template import RefusedChat
from peer.data.columns import ChatFields
from peer.data.decoding import check_encoding
from peer.data.files import (
    FileList,
    Progress,
    blocks_of,
    builtin_files,
    find_files,
    pack,
    place_of,
    status_of,
    verify,
)
from peer.data.packing import MASKED_TYPE, SequencePacker, pieces_of
from peer.data.tokenizer import CHAT_MARK, Tokenizer, Tokens
from peer.errors import BadInput, Failure
from peer.types import Packing

_FORMAT = 4


class PreparedTokens(NamedTuple):
    tokens: Tokens  # memory-mapped
    chats: int = 0
    split_chats: int = 0  # longer than a sequence


def cached_files(
    files: FileList,
    encoding: str,
    text_field: str,
    chat_fields: ChatFields,
    tokenizer: Tokenizer,
    seq_len: int,
    packing: Packing,
    cache: Path,
    progress: Progress | None,
) -> tuple[str, Path, PreparedTokens]:
    """The corpus digest, the packed text and its tokens. Only what is missing is made."""
    state = [encoding, [_state(path, status_of(path)) for path in files.paths]]
    with _file_server(cache, [files.origin, text_field, *(chat_fields or ())], state) as file_server:
        text = file_server.find("*", "text") or file_server.add(
            "text", lambda target: pack(files, encoding, text_field, target, progress, chat_fields)
        )
        try:
            tokens = _tokens(file_server, text, tokenizer, seq_len, packing, progress)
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
) -> PreparedTokens:
    """The tokens of a packed file, which is verified unless it is as it was last time."""
    try:
        state = _state(text, text.stat())
    except OSError as error:
        raise Failure(f"Can't read the corpus text in {text}: {error.strerror}. Start again.") from error
    with _file_server(cache, ["packed", digest], state) as file_server:
        if not (file_server.find("*", "tokens") or file_server.find("*", "rows")):
            verify(text, digest, progress)
        return _mapped(_tokens(file_server, text, tokenizer, seq_len, packing, progress), tokenizer)


class _CacheEntry:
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
def _file_server(cache: Path, origin: object, state: object) -> Iterator[_CacheEntry]:
    name = _key(origin)
    prefix = f"{name}-{_key([_FORMAT, state])}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock"):
            # A peer that has opened or mapped a stale entry keeps its content when the name goes.
            for entry in cache.glob(f"{name}-*"):
                if not entry.name.startswith(prefix):
                    entry.unlink()
            yield _CacheEntry(cache, prefix)
    except OSError as error:
        raise Failure(
            f"Can't keep the prepared text in {cache}: {error.strerror}. "
            "Make that folder writable, with room for five times the text."
        ) from error


def _mapped(entry: Path, tokenizer: Tokenizer) -> PreparedTokens:
    if entry.suffix == ".tokens":
        return PreparedTokens(np.memmap(entry, tokenizer.dtype, mode="r"))
    return PreparedTokens(np.memmap(entry, MASKED_TYPE, mode="r"), *map(int, entry.stem.split("-")[3:5]))


def _tokens(
    file_server: _CacheEntry,
    text: Path,
    tokenizer: Tokenizer,
    seq_len: int,
    packing: Packing,
    progress: Progress | None,
) -> Path:
    """The entry with the text's tokens, which is made if it is missing."""
    boundaries = packing == "masked"
    chats_key, plain_key = _key([tokenizer.digest, seq_len, packing]), _key([tokenizer.digest, boundaries])
    plain_kind = "rows" if boundaries else "tokens"

    def write_chats(target: Path) -> str:
        rows, blocks = SequencePacker(tokenizer, seq_len, packing), blocks_of(text, "Tokenizing", progress)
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

    if found := file_server.find(plain_key, plain_kind) or file_server.find(chats_key, "rows"):
        return found
    has_chats = any(CHAT_MARK in block for block in blocks_of(text, "", None))
    return file_server.add("rows", write_chats) if has_chats else file_server.add(plain_kind, write_plain)


def _state(path: Path, status: os.stat_result) -> tuple[str, int, int, int]:
    # ctime also moves when a tool puts the old mtime back.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


# Peers that share a corpus must cut it alike, so these are part of the protocol.
UNIT_SEQUENCES = 4
VALIDATION_TOKENS = 16_384
MIN_SEQUENCES = 10  # to train on, and for each one that serves for validation
LARGE_TOKENS = 1000 * VALIDATION_TOKENS

# What a corpus is opened for. "sample": to look at or to evaluate on, so it may be of any length.
Use = Literal["train", "train on all", "hold out", "sample"]


class Corpus:
    def __init__(
        self,
        digest: str,
        tokens: Tokens | PreparedTokens,
        seq_len: int,
        text_path: Path = Path(os.devnull),
        tokenizer: Tokenizer | None = None,
        use: Use = "train",
    ) -> None:
        tokens, self.chats, self.split_chats = (
            tokens if isinstance(tokens, PreparedTokens) else PreparedTokens(tokens)
        )
        tokenizer = tokenizer or Tokenizer(None)
        self._with_start = tokenizer.with_start
        self.digest, self.tokens, self.seq_len = digest, len(tokens), seq_len
        self.text_path = text_path  # the packed text, whose SHA-256 is the digest
        whole = len(tokens) // seq_len
        if whole < MIN_SEQUENCES and use != "sample":
            raise _too_little(len(tokens), seq_len)
        if whole < MIN_SEQUENCES:
            padding = -len(tokens) % seq_len
            tokens = np.pad(tokens.astype(np.int64), (0, padding), constant_values=~tokenizer.end_token)
        # A plain view, since numpy's class for mapped files runs Python code at each index.
        self._windows = sliding_window_view(np.asarray(tokens), seq_len)

        sampled = max(1, min(VALIDATION_TOKENS // seq_len, whole // MIN_SEQUENCES))
        self._validation = _spread(sampled, whole)
        set_apart = use == "hold out" or (use != "sample" and self.tokens >= LARGE_TOKENS)
        self.held_out = set_apart and use != "train on all"
        held = sampled if set_apart else 0
        self._trained_before_held_out = self._validation[:held] - np.arange(held)
        # The sequences of an epoch. Where all is trained on, one more takes in the last tokens.
        self.trained = whole - held if self.held_out else -(-self.tokens // seq_len)
        # A peer that trains on what others hold out must still have their units, so it adds to those.
        self._common = whole - held if set_apart else self.trained
        self._added = np.append(self._validation, whole)[: self.trained - self._common]
        self.units = -(-self._common // UNIT_SEQUENCES)

    def validation(self) -> NDArray[np.int64]:
        """Sequences from all over the corpus. If they are `held_out`, they are in no unit."""
        return self._at(self._validation)

    def unit(self, index: int) -> NDArray[np.int64]:
        """The sequences of one of the `units`. They lie far apart, so that even a small batch is mixed."""
        common = self._trained_at(np.arange(index, self._common, self.units))
        added = self._added[index :: self.units]
        return np.concatenate([common, self._at(added)]) if len(added) else common

    def first(self, count: int) -> NDArray[np.int64]:
        """That many of the sequences that are trained on, in the order of the text."""
        return self._trained_at(np.arange(min(count, self._common)))

    def sample(self, max_tokens: int) -> NDArray[np.int64]:
        """All the sequences that are trained on or, if they have more tokens than that, an even spread."""
        return self._trained_at(_spread(min(max(1, max_tokens // self.seq_len), self._common), self._common))

    def _trained_at(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._at(numbers + self._trained_before_held_out.searchsorted(numbers, side="right"))

    def _at(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Sequences don't overlap, but for one that would run past the end, and begins earlier instead."""
        starts = np.minimum(numbers * self.seq_len, len(self._windows) - 1)
        return self._with_start(self._windows[starts].astype(np.int64))


def _spread(count: int, among: int) -> NDArray[np.int64]:
    """The middle of each of `count` equal stretches."""
    return (2 * np.arange(count) + 1) * among // (2 * count)


def _too_little(tokens: int, seq_len: int) -> BadInput:
    fits = 2 ** (tokens // MIN_SEQUENCES).bit_length() // 2
    return BadInput(
        f"Too little text: {tokens:,} tokens, and data.seq_len {seq_len} needs at least "
        f"{MIN_SEQUENCES * seq_len:,}. Give --data more text, or lower data.seq_len"
        + (f" with --set data.seq_len={fits}." if fits >= 16 else ".")
    )


def open_corpus(
    paths: Sequence[str],
    encoding: str,
    seq_len: int,
    cache: Path,
    *,
    text_field: str = "text",
    chat_fields: ChatFields = None,
    tokenizer: Tokenizer | None = None,
    packing: Packing = None,
    progress: Progress | None = None,
    use: Use = "train",
) -> Corpus:
    """The corpus of these files, folders and globs or, with none, the builtin one."""
    check_encoding(encoding)
    files, encoding = (find_files(paths), encoding) if paths else (builtin_files(), "utf-8")
    tokenizer = tokenizer or Tokenizer(None)
    digest, text_path, tokens = cached_files(
        files, encoding, text_field, chat_fields, tokenizer, seq_len, packing, cache, progress
    )
    return Corpus(digest, tokens, seq_len, text_path, tokenizer, use if paths else "hold out")


def open_packed(
    path: Path,
    digest: str,
    seq_len: int,
    cache: Path,
    *,
    tokenizer: Tokenizer | None = None,
    packing: Packing = None,
    progress: Progress | None = None,
    use: Use = "train",
) -> Corpus:
    """The same corpus, from a copy of its `text_path` that may come from anyone. The file stays in place."""
    tokens = cached_packed(path, digest, tokenizer or Tokenizer(None), seq_len, packing, cache, progress)
    return Corpus(digest, tokens, seq_len, path, tokenizer, use)
