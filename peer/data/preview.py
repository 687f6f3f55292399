"""Turns a sequence back into text, to show what the model reads and which of that it learns."""

from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from peer.data.rows import unpack
from peer.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Stretch:
    text: str  # with its special tokens spelt out
    tokens: int
    learnt: bool


def stretches(sequence: list[int], tokenizer: Tokenizer) -> list[Stretch]:
    """Padding becomes a stretch with no text."""
    found = []
    token_ids, flags, _ = unpack(sequence)
    for learnt, run in groupby(zip(token_ids.tolist(), flags.tolist(), strict=True), itemgetter(1)):
        ids = [id_ for id_, _ in run]
        padding = not learnt and set(ids) == {tokenizer.end_token}
        found.append(Stretch("" if padding else tokenizer.decode(ids, special=True), len(ids), learnt))
    return found
