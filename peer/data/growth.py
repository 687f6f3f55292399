"""Bounds how much longer a tokenizer's steps can make a text.

Forty steps that each double it fit in two kilobytes, and the library would follow them until memory ran out.
"""

import base64
import math
from typing import Any

MAX_GROWTH = 256  # The worst case of a byte-level tokenizer with NFKC is 72.

# The most characters that one can become. Steps that are not named here split a text, or shorten it.
_FACTORS = {
    "NFC": 3,
    "NFD": 4,
    "NFKC": 18,
    "NFKD": 18,
    "Lowercase": 2,
    "BertNormalizer": 4,
    "ByteLevel": 4,
    "Metaspace": 2,
    "BPEDecoder": 2,
    "CTC": 2,
}


def growth(step: dict[str, Any] | None) -> float:
    """Of a normalizer, pre-tokenizer or decoder, as the library itself writes it."""
    match step:
        case None:
            return 1
        case {"normalizers": steps} | {"pretokenizers": steps} | {"decoders": steps}:
            return math.prod(map(growth, steps), start=1.0)
        case {"pattern": {"String": old}, "content": new} if old:
            return max(1, len(new) / len(old))
        case {"content": added, "pattern": _} | {"prepend": added}:  # A pattern may match between characters.
            return 1 + len(added)
        case {"precompiled_charsmap": table}:
            return _longest_replacement(base64.b64decode(table or ""))
    return _FACTORS.get(step["type"], 1)


def _longest_replacement(table: bytes) -> int:
    """SentencePiece's table is the size of a trie, the trie, and strings that end in NUL."""
    strings = table[4 + int.from_bytes(table[:4], "little") // 4 * 4 :]
    return max(1, *map(len, strings.decode(errors="surrogateescape").split("\0")))
