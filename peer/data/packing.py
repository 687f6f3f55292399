"""Packs chats and documents into whole sequences, so that an answer stays with its question.

corpus.py and stream_corpus.py lay their text out with `SequencePacker`. `stretches` goes the other way, to
show a user what the model reads and which of that it learns.

A sequence is an array of integers, each of which holds a token's id and two flags. The id of a text's last
token has BOUNDARY set, if the run's `data.packing` is masked: the next token attends to nothing before it,
and its position is 0. An end token alone would not say so, since a chat has one after each turn. A token that
is read but not learnt, as in a question or in padding, is then inverted (~), which makes it negative.
`unpack` takes all that apart.

Peers that share a corpus must get the same sequences, and a stored position counts them. So how a run's text
is laid out never changes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from peer.data.columns import OnBadRecord
from peer.data.conversations import MAX_RECORD_CHARACTERS, Conversation, conversation, too_large
from peer.data.tokenizer import CHAT_MARK, END_MARK, Tokenizer
from peer.errors import BadInput
from peer.types import BOUNDARY, Packing

MASKED_TYPE = np.dtype("<i4")

Piece = NDArray[np.integer[Any]] | Conversation


class Unpacked(NamedTuple):
    token_ids: NDArray[np.int64]
    learnt: NDArray[np.bool_]
    boundaries: NDArray[np.bool_]  # whether attention stops after this token


def unpack(sequences: ArrayLike) -> Unpacked:
    """The plain ids and the flags of one sequence or of many, each in the same shape."""
    values = np.asarray(sequences, np.int64)
    flagged = np.maximum(values, ~values)
    return Unpacked(flagged & ~BOUNDARY, values >= 0, flagged >= BOUNDARY)


class SequencePacker:
    """A chat that won't fit in the rest of a sequence begins the next. Plain text fills any room."""

    def __init__(
        self, tokenizer: Tokenizer, seq_len: int, packing: Packing = None, on_bad_record: OnBadRecord = None
    ) -> None:
        """`on_bad_record` is told of each chat that the template refuses, which is then left out."""
        self.tokenizer, self.seq_len, self.packing = tokenizer, seq_len, packing
        self._on_bad_record = on_bad_record
        self.chats = 0
        self.split = 0  # of those, how many are longer than a sequence

    def lay_out(self, pieces: Iterable[Piece]) -> Iterator[NDArray[np.int32]]:
        """Yields flat arrays, each of whole sequences. The last sequence is padded."""
        rest = np.empty(0, MASKED_TYPE)
        for tokens, is_chat in self._parts(pieces):
            alone = is_chat and self.packing == "padded"
            if alone or (is_chat and len(rest) + len(tokens) > self.seq_len):
                rest = self._padded(rest)
            joined = np.concatenate([rest, self._padded(tokens) if alone else tokens])
            if is_chat and self.packing == "masked":
                _set_boundary(joined[: len(rest)])
                _set_boundary(joined)
            whole, rest = np.split(joined, [len(joined) - len(joined) % self.seq_len])
            yield self._useful(whole)
        yield self._useful(self._padded(rest))

    def _parts(self, pieces: Iterable[Piece]) -> Iterator[tuple[NDArray[np.int32], bool]]:
        """Tokens, and whether they are a chat's."""
        start, after_chat = self.tokenizer.start_token, False
        for piece in pieces:
            if isinstance(piece, Conversation):
                try:
                    examples = self.tokenizer.chat.examples(piece)
                except BadInput as error:
                    if self._on_bad_record is None:
                        raise
                    self._on_bad_record(error)
                    continue
                self.chats += 1
                self.split += any(len(example) > self.seq_len for example in examples)
                for example in examples:
                    yield from ((part, True) for part in self._chat(np.array(example, MASKED_TYPE)))
                after_chat = True
            elif len(piece):
                # A document's start token comes with the end of the document before it, and here is none.
                if after_chat and start is not None and self.packing:
                    yield np.array([~start], MASKED_TYPE), False
                    piece = piece[int(piece[0] == start) :]
                yield piece.astype(MASKED_TYPE), False
                after_chat = False

    def _chat(self, tokens: NDArray[np.int32]) -> Iterator[NDArray[np.int32]]:
        """Prepares a chat for being cut into sequences, if it is longer than one."""
        start = self.tokenizer.start_token
        if self.packing is None:
            # Nothing predicts a sequence's first token, so each later one repeats the last token before it.
            cuts = np.arange(self.seq_len, len(tokens), self.seq_len - 1)
            yield np.insert(tokens, cuts, _unlearnt(tokens[cuts - 1]) if start is None else ~start)
            return
        for begin, learn_from, end in _windows(tokens, self.seq_len):
            window = np.concatenate([_unlearnt(tokens[begin:learn_from]), tokens[learn_from:end]])
            if begin and start is not None:
                window[0] = ~start
            yield window

    def _padded(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.pad(tokens, (0, -len(tokens) % self.seq_len), constant_values=~self.tokenizer.end_token)

    def _useful(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """Without the sequences that have nothing to learn, such as the middle of a very long question."""
        sequences = tokens.reshape(-1, self.seq_len)
        useful: NDArray[np.int32] = sequences[(sequences[:, 1:] >= 0).any(axis=1)].ravel()
        return useful


def _windows(chat: NDArray[np.int32], size: int) -> Iterator[tuple[int, int, int]]:
    """Stretches of at most `size` tokens: where each begins, where its learning does, and where it ends.

    A chat that fits is one. Those of a longer chat overlap, and each token is learnt in one of them. An
    answer follows as much of its prompt as fits, and at least half a window of what came before it. One that
    is too long for that goes on in the next window.
    """
    learnt = np.concatenate([[False], chat[1:] >= 0, [False]])  # Nothing predicts the first token.
    edges = np.flatnonzero(np.diff(learnt)) + 1
    starts, ends = edges[::2], edges[1::2]  # of the answers
    answer, done, half = 0, 0, size // 2
    while answer < len(starts):
        first = max(starts[answer], done)
        prompt = ends[answer - 1] - 1 if answer else 0  # with one token for a start token to replace
        begin = max(prompt, ends[answer] - size)
        if first - begin < half:
            begin = prompt if half <= first - prompt < size else max(0, first - half)
        # Later answers come along if they fit whole, and any room that is left goes to earlier turns.
        fitting = int(np.searchsorted(ends, begin + size, side="right"))
        done = ends[fitting - 1] if fitting > answer else begin + size
        yield max(0, done - size), first, done
        answer = fitting


def _unlearnt(tokens: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.minimum(tokens, ~tokens)


def _set_boundary(tokens: NDArray[np.int32]) -> None:
    """Sets BOUNDARY in the last of these tokens, if there is one."""
    last = tokens[-1:]
    last[:] = np.where(last < 0, last & ~BOUNDARY, last | BOUNDARY)


def pieces_of(blocks: Iterable[bytes], packer: SequencePacker, name: str) -> Iterator[Piece]:
    """The chats of packed text, which may be untrusted, and the tokens of the text between them."""
    unread, held = iter(blocks), b""

    def until(mark: bytes) -> Iterator[bytes]:
        nonlocal held
        while mark not in held:
            yield held
            if not (held := next(unread, b"")):
                return
        at = held.index(mark)
        before, held = held[:at], held[at:]
        yield before

    while True:
        text = filter(None, until(CHAT_MARK))
        yield from packer.tokenizer.encode_packed(text, boundaries=packer.packing == "masked")
        if not held:
            return
        chat = bytearray()
        for part in until(END_MARK):
            if len(chat := chat + part) > 4 * MAX_RECORD_CHARACTERS:
                raise too_large(name)
        held = held.removeprefix(END_MARK)
        try:
            stored = chat[len(CHAT_MARK) :].decode()
        except UnicodeDecodeError:
            raise BadInput(f"{name} is not valid UTF-8. Delete that file, and start again.") from None
        yield conversation(stored, name)


@dataclass(frozen=True)
class TextSpan:
    text: str  # with its special tokens spelt out
    tokens: int
    learnt: bool


def text_spans(sequence: list[int], tokenizer: Tokenizer) -> list[TextSpan]:
    """A sequence as text, divided where learning starts or stops. Padding becomes a span with no text."""
    found = []
    token_ids, flags, _ = unpack(sequence)
    for learnt, run in groupby(zip(token_ids.tolist(), flags.tolist(), strict=True), itemgetter(1)):
        ids = [id_ for id_, _ in run]
        padding = not learnt and set(ids) == {tokenizer.end_token}
        found.append(TextSpan("" if padding else tokenizer.decode(ids, special=True), len(ids), learnt))
    return found
