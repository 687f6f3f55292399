"""A local corpus: its tokens cut into sequences, and those grouped into the units that peers are dealt.

A few sequences serve for validation. They are kept out of training only where that loses nothing that
anybody would miss: in the builtin text, and in own text so large that they are under a thousandth of it.
In a club's small corpus, each sequence may hold the only mention of a fact, so all are trained on.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from peer.data.cache import Prepared, cached_files, cached_packed
from peer.data.columns import ChatFields
from peer.data.files import builtin_files, find_files
from peer.data.progress import Progress
from peer.data.text import check_encoding
from peer.data.tokenizer import Tokenizer, Tokens
from peer.errors import BadInput
from peer.types import Packing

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
        tokens: Tokens | Prepared,
        seq_len: int,
        text_path: Path = Path(os.devnull),
        tokenizer: Tokenizer | None = None,
        use: Use = "train",
    ) -> None:
        tokens, self.chats, self.split_chats = tokens if isinstance(tokens, Prepared) else Prepared(tokens)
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
