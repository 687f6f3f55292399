"""Lays out text that has chats as whole sequences, so that an answer stays with its question.

A token that is read but not learnt, as in a question or in padding, is written as ~id, which is negative.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peer.data.conversations import Conversation, conversation
from peer.data.fields import MAX_RECORD_CHARACTERS, too_large
from peer.data.tokenizer import Tokenizer
from peer.data.tokens import CHAT_MARK, END_MARK

MASKED_TYPE = np.dtype("<i4")

Piece = NDArray[np.integer[Any]] | Conversation


class Rows:
    """A chat that won't fit in the rest of a sequence begins the next. Plain text fills any room."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self._tokenizer, self._seq_len = tokenizer, seq_len
        self.chats = 0
        self.split = 0  # of those, how many are longer than a sequence

    def lay_out(self, pieces: Iterable[Piece]) -> Iterator[NDArray[np.int32]]:
        rest = np.empty(0, MASKED_TYPE)
        for piece in pieces:
            tokens = self._chat(piece) if isinstance(piece, Conversation) else piece.astype(MASKED_TYPE)
            if isinstance(piece, Conversation) and len(rest) + len(tokens) > self._seq_len:
                rest = self._padded(rest)
            joined = np.concatenate([rest, tokens])
            whole, rest = np.split(joined, [len(joined) - len(joined) % self._seq_len])
            yield self._useful(whole)
        yield self._useful(self._padded(rest))

    def _chat(self, chat: Conversation) -> NDArray[np.int32]:
        tokens = np.array(self._tokenizer.chat.masked(chat.messages()), MASKED_TYPE)
        self.chats += 1
        self.split += len(tokens) > self._seq_len
        # Nothing predicts a sequence's first token, so each later one repeats the last token before it.
        cuts = np.arange(self._seq_len, len(tokens), self._seq_len - 1)
        repeated, start = tokens[cuts - 1], self._tokenizer.start_token
        return np.insert(tokens, cuts, np.minimum(repeated, ~repeated) if start is None else ~start)

    def _padded(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.pad(tokens, (0, -len(tokens) % self._seq_len), constant_values=~self._tokenizer.end_token)

    def _useful(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """Without the sequences that have nothing to learn, such as the middle of a very long question."""
        sequences = tokens.reshape(-1, self._seq_len)
        useful: NDArray[np.int32] = sequences[(sequences[:, 1:] >= 0).any(axis=1)].ravel()
        return useful


def pieces_of(blocks: Iterable[bytes], tokenizer: Tokenizer, name: str) -> Iterator[Piece]:
    """The chats of packed text, which may be a stranger's, and the tokens of the text between them."""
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
        yield from tokenizer.encode_packed(filter(None, until(CHAT_MARK)))
        if not held:
            return
        chat = bytearray()
        for part in until(END_MARK):
            if len(chat := chat + part) > 4 * MAX_RECORD_CHARACTERS:
                raise too_large(name)
        held = held.removeprefix(END_MARK)
        yield conversation(chat[len(CHAT_MARK) :].decode(errors="replace"), name)
