"""A local corpus: its tokens cut into sequences, and those grouped into the units that peers are dealt.

`open_corpus` and `open_packed` run once, when a peer starts. They keep the packed text and its tokens in a
cache that all peers of a machine share, under a file lock, and make only what is missing. The tokens are then
memory-mapped. `unit_at` gives the order in which the units of any corpus are read, local or streamed.

A few sequences serve for validation. They are kept out of training only where that loses nothing that anybody
would miss: in the builtin text, and in a user's text so large that they are under a thousandth of it. In a
small corpus each sequence may hold the only mention of a fact, so all are trained on.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from peer.config.spec import VALIDATION_TOKENS
from peer.data.chat_template import RefusedChat
from peer.data.columns import ChatFields
from peer.data.decoding import check_encoding
from peer.data.files import (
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

# Peers that share a corpus must cut it alike, so these are part of the protocol.
UNIT_SEQUENCES = 4
MIN_SEQUENCES = 10  # to train on, and for each one that serves for validation
LARGE_TOKENS = 1000 * VALIDATION_TOKENS
_FEISTEL_ROUNDS = 6

_CACHE_FORMAT = 4

# What a corpus is opened for. "sample": to look at or to evaluate on, so it may be of any length.
Use = Literal["train", "train on all", "hold out", "sample"]


class Corpus:
    """Tokens as sequences of `seq_len`. It never changes, and each method returns a new array."""

    def __init__(
        self,
        digest: str,
        tokens: Tokens,
        seq_len: int,
        text_path: Path = Path(os.devnull),
        tokenizer: Tokenizer | None = None,
        use: Use = "train",
        chats: int = 0,
        split_chats: int = 0,  # those that are longer than a sequence
        validation_tokens: int = VALIDATION_TOKENS,
    ) -> None:
        self.chats, self.split_chats = chats, split_chats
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

        most = min(validation_tokens, max(self.tokens // 1000, VALIDATION_TOKENS))
        sampled = max(1, min(most // seq_len, whole // MIN_SEQUENCES))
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

    def unit_length(self, index: int) -> int:
        return len(range(index, self._common, self.units)) + len(self._added[index :: self.units])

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


def unit_at(number: int, units: int, digest: str, seed: int) -> int:
    """Which of a corpus's `units` has this number. Numbers go on without end, `units` to an epoch.

    Each epoch is a new shuffle. It is a Feistel network over SHA-256, so it is the same on every platform and
    release, and takes no memory. Finding one unit costs at most 24 hashes on average.
    """
    epoch, index = divmod(number, units)
    half_bits = ((units - 1).bit_length() + 1) // 2
    mask = (1 << half_bits) - 1
    # The network permutes a power of four. Repeating it until the result is in range permutes the range.
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (stable_hash(digest, seed, epoch, turn, right) & mask)
        index = left << half_bits | right
        if index < units:
            return index


def own_start(peer_id: str, units: int) -> int:
    """A peer that has no deal reads an epoch of its own from here, and meets others' units only by chance."""
    return stable_hash(peer_id) % 2**24 * units


@lru_cache(4096)  # A small corpus asks for the same few, at steps so short that hashing would show.
def stable_hash(*parts: str | int) -> int:
    """64 bits that depend only on the parts."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "big")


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
    validation_tokens: int = VALIDATION_TOKENS,
) -> Corpus:
    """The corpus of these files, folders and globs or, with none, the builtin one."""
    check_encoding(encoding)
    files, encoding = (find_files(paths), encoding) if paths else (builtin_files(), "utf-8")
    packer = SequencePacker(tokenizer or Tokenizer(None), seq_len, packing)
    state = [encoding, [_state(path, status_of(path)) for path in files.paths]]
    with _locked_entry(cache, [files.origin, text_field, *(chat_fields or ())], state) as entry:
        text = entry.find("*", "text") or entry.add(
            "text", lambda target: pack(files, encoding, text_field, target, progress, chat_fields)
        )
        try:
            tokens = _token_file(entry, text, packer, progress)
        except RefusedChat as refused:
            raise refused.at(place_of(refused.chat, files, encoding, text_field, chat_fields)) from None
        return _mapped(
            text.stem.split("-")[2], text, tokens, packer, use if paths else "hold out", validation_tokens
        )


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
    validation_tokens: int = VALIDATION_TOKENS,
) -> Corpus:
    """The same corpus, from a copy of its `text_path` that may come from anyone. The file stays in place."""
    try:
        state = _state(path, path.stat())
    except OSError as error:
        raise Failure(f"Can't read the corpus text in {path}: {error.strerror}. Start again.") from error
    packer = SequencePacker(tokenizer or Tokenizer(None), seq_len, packing)
    with _locked_entry(cache, ["packed", digest], state) as entry:
        # Tokens show that the file has been verified, and has not changed since.
        if not (entry.find("*", "tokens") or entry.find("*", "rows")):
            verify(path, digest, progress)
        return _mapped(
            digest, path, _token_file(entry, path, packer, progress), packer, use, validation_tokens
        )


class _CacheEntry:
    """The cached files of one origin (what was asked for) in one state (of its files, when they were read).

        ORIGIN-STATE-DIGEST-SIZE.text                the packed text
        ORIGIN-STATE-TOKENIZER-SIZE.tokens           its tokens
        ORIGIN-STATE-LAYOUT-CHATS-SPLIT-SIZE.rows    or its tokens with flags, if it has chats or boundaries

    The middle of a name is the file's label, and SIZE is its own size, which shows if it was cut short. Since
    all that is known about a file is in its name, one rename publishes it.
    """

    def __init__(self, cache: Path, prefix: str) -> None:
        self._cache, self._prefix = cache, prefix

    def find(self, label: str, kind: str) -> Path | None:
        paths = self._cache.glob(f"{self._prefix}-{label}-*.{kind}")
        return next((path for path in paths if path.stem.endswith(f"-{path.stat().st_size}")), None)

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
def _locked_entry(cache: Path, origin: object, state: object) -> Iterator[_CacheEntry]:
    """Keeps other processes away from this origin, and removes its files of any other state."""
    name = _key(origin)
    prefix = f"{name}-{_key([_CACHE_FORMAT, state])}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock"):
            # A peer that has opened or mapped a stale file keeps its content when the name goes.
            for path in cache.glob(f"{name}-*"):
                if not path.name.startswith(prefix):
                    path.unlink()
            yield _CacheEntry(cache, prefix)
    except OSError as error:
        raise Failure(
            f"Can't keep the prepared text in {cache}: {error.strerror}. "
            "Make that folder writable, with room for five times the text."
        ) from error


def _token_file(entry: _CacheEntry, text: Path, packer: SequencePacker, progress: Progress | None) -> Path:
    """Finds the tokens of packed text in the cache, or makes them."""
    tokenizer, boundaries = packer.tokenizer, packer.packing == "masked"
    # Only chats are laid out in sequences, so plain text has the same tokens at any sequence length.
    chats_key = _key([tokenizer.digest, packer.seq_len, packer.packing])
    plain_key, plain_kind = _key([tokenizer.digest, boundaries]), "rows" if boundaries else "tokens"
    if found := entry.find(plain_key, plain_kind) or entry.find(chats_key, "rows"):
        return found
    has_chats = any(CHAT_MARK in block for block in blocks_of(text, "", None))
    key, kind = (chats_key, "rows") if has_chats else (plain_key, plain_kind)

    def write(target: Path) -> str:
        blocks = blocks_of(text, "Tokenizing", progress)
        if has_chats:
            parts: Iterator[Tokens] = packer.lay_out(pieces_of(blocks, packer, f"A chat in {text}"))
        else:
            parts = tokenizer.encode_packed(blocks, boundaries=boundaries)
        with target.open("wb") as out:
            out.writelines(tokens.data for tokens in parts)
            if has_chats and not out.tell():
                raise BadInput("The data has nothing to learn from. Give --data text, or chats with answers.")
        return f"{key}-{packer.chats}-{packer.split}" if kind == "rows" else key

    return entry.add(kind, write)


def _mapped(
    digest: str, text: Path, token_file: Path, packer: SequencePacker, use: Use, validation_tokens: int
) -> Corpus:
    has_flags = token_file.suffix == ".rows"
    tokens = np.memmap(token_file, MASKED_TYPE if has_flags else packer.tokenizer.dtype, mode="r")
    chats, split_chats = map(int, token_file.stem.split("-")[3:5]) if has_flags else (0, 0)
    return Corpus(
        digest, tokens, packer.seq_len, text, packer.tokenizer, use, chats, split_chats, validation_tokens
    )


def _state(path: Path, status: os.stat_result) -> tuple[str, int, int, int]:
    # ctime also moves when a tool puts the old mtime back.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _key(value: object) -> str:
    return json_digest(value)[:16]


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
