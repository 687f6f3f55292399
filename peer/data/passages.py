"""Cuts packed text into passages that a tokenizer can take whole, at places that depend only on the text.

The tokenizers library needs over 100 bytes of memory for each byte of its input. A cut goes before a lone
space where there is one, since nearly every tokenizer starts a new word there anyway, and never inside
the spelling of a special token.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from peer.data.tokens import END_MARK

# Peers that share a corpus must get the same tokens, so this is part of the protocol.
PASSAGE_BYTES = 1 << 16
_LONGEST_SPECIAL = 128  # A longer spelling may be cut.

# Each matches up to the last place of its kind: before a lone space, after a lone line feed, anywhere.
_CUTS = [
    re.compile(pattern, re.DOTALL) for pattern in (rb".*\S(?= \S)", rb".*\S\n(?=\S)", rb".+(?=[^\x80-\xbf])")
]


def passages(blocks: Iterable[bytes], special: Iterable[str] = ()) -> Iterator[list[tuple[str, bool]]]:
    """The passages that each block of UTF-8 with end marks completes, and whether each ends a document."""
    rest, spellings = b"", sorted(map(str.encode, special))
    for block in blocks:
        *ended, unfinished = (rest + block).split(END_MARK)
        batch = []
        for document in ended:
            *early, last = _cut(document, spellings)
            batch += [*((each.decode(), False) for each in early), (last.decode(), True)]
        *early, rest = _cut(unfinished, spellings)
        yield batch + [(each.decode(), False) for each in early]
    if rest:
        yield [(rest.decode(), False)]


def _cut(text: bytes, spellings: list[bytes]) -> Iterator[bytes]:
    start = 0
    while len(text) - start > PASSAGE_BYTES:
        stop = next(found.end() for cut in _CUTS if (found := cut.match(text, start, start + PASSAGE_BYTES)))
        near = range(max(start + 1, stop - _LONGEST_SPECIAL), stop)
        stop = next((at for at in near if _begins_one(text[at:stop], spellings)), stop)
        yield text[start:stop]
        start = stop
    yield text[start:]


def _begins_one(text: bytes, spellings: list[bytes]) -> bool:
    index = bisect_left(spellings, text)
    return index < len(spellings) and spellings[index].startswith(text)
