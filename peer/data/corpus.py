"""A corpus: tokens cut into sequences, a few held out for validation and the rest grouped into units."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from peer.data.cache import Prepared, cached_files, cached_packed
from peer.data.files import builtin_files, find_files
from peer.data.progress import Progress
from peer.data.text import check_encoding
from peer.data.tokenizer import Tokenizer, Tokens
from peer.errors import BadInput

# Peers that share a corpus must cut it alike, so these are part of the protocol.
UNIT_SEQUENCES = 4
VALIDATION_TOKENS = 16_384
MIN_SEQUENCES = 10  # for each one that is held out


class Corpus:
    """Sequences don't overlap, and the tokens after the last whole one are not used."""

    def __init__(
        self,
        digest: str,
        tokens: Tokens | Prepared,
        seq_len: int,
        text_path: Path = Path(os.devnull),
        tokenizer: Tokenizer | None = None,
    ) -> None:
        tokens, self.chats, self.split_chats = tokens if isinstance(tokens, Prepared) else Prepared(tokens)
        self._with_start = (tokenizer or Tokenizer(None)).with_start
        count = len(tokens) // seq_len
        if count < MIN_SEQUENCES:
            fits = 2 ** (len(tokens) // MIN_SEQUENCES).bit_length() // 2
            raise BadInput(
                f"Too little text: {len(tokens):,} tokens, and data.seq_len {seq_len} needs at least "
                f"{MIN_SEQUENCES * seq_len:,}. Give --data more text, or lower data.seq_len"
                + (f" with --set data.seq_len={fits}." if fits >= 16 else ".")
            )
        self.digest = digest
        self.text_path = text_path  # the packed text, whose SHA-256 is the digest
        self.tokens = len(tokens)
        self.seq_len = seq_len
        # A plain view, since numpy's class for mapped files runs Python code at each index.
        self._sequences = np.asarray(tokens[: count * seq_len]).reshape(count, seq_len)

        held = max(1, min(VALIDATION_TOKENS // seq_len, count // MIN_SEQUENCES))
        # The middle sequence of each of `held` equal stretches.
        self._held_out = (2 * np.arange(held) + 1) * count // (2 * held)
        self._trained_before_held_out = self._held_out - np.arange(held)
        self.trained = count - held  # the sequences of an epoch
        self.units = -(-self.trained // UNIT_SEQUENCES)

    def validation(self) -> NDArray[np.int64]:
        """The held-out sequences, which are in no unit."""
        return self._with_start(np.array(self._sequences[self._held_out], np.int64))

    def unit(self, index: int) -> NDArray[np.int64]:
        """The sequences of one of the `units`. They lie far apart, so that even a small batch is mixed."""
        trained = np.arange(index, self.trained, self.units)
        skipped = self._trained_before_held_out.searchsorted(trained, side="right")
        return self._with_start(self._sequences.take(trained + skipped, axis=0).astype(np.int64))


def open_corpus(
    paths: Sequence[str],
    encoding: str,
    seq_len: int,
    cache: Path,
    *,
    text_field: str = "text",
    tokenizer: Tokenizer | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """The corpus of these files, folders and globs or, with none, the builtin one."""
    check_encoding(encoding)
    files, encoding = (find_files(paths), encoding) if paths else (builtin_files(), "utf-8")
    tokenizer = tokenizer or Tokenizer(None)
    digest, text_path, tokens = cached_files(files, encoding, text_field, tokenizer, seq_len, cache, progress)
    return Corpus(digest, tokens, seq_len, text_path, tokenizer)


def open_packed(
    path: Path,
    digest: str,
    seq_len: int,
    cache: Path,
    *,
    tokenizer: Tokenizer | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """The same corpus, from a copy of its `text_path` that may come from anyone. The file stays in place."""
    tokens = cached_packed(path, digest, tokenizer or Tokenizer(None), seq_len, cache, progress)
    return Corpus(digest, tokens, seq_len, path, tokenizer)
