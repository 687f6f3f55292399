"""The order in which a corpus's units are read: a new shuffle for each epoch.

The shuffle is a Feistel network over SHA-256, so it is the same on every platform and release, and takes
no memory. Finding one unit costs at most 24 hashes on average.
"""

import hashlib
from functools import lru_cache

_FEISTEL_ROUNDS = 6


def unit_at(number: int, units: int, digest: str, seed: int) -> int:
    """Which of a corpus's `units` has this number. Numbers go on without end, `units` to an epoch."""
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
    """Under no deal a peer reads an epoch of its own, so it meets others' units only by chance."""
    return stable_hash(peer_id) % 2**24 * units


@lru_cache(4096)  # A small corpus asks for the same few, at steps so short that hashing would show.
def stable_hash(*parts: str | int) -> int:
    """64 bits that depend only on the parts."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "big")
