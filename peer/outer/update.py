"""A peer's update, which is the shared weights minus its local weights, and the rule for those afterwards.

The paper calls the update the outer gradient. The training thread encodes it once a round, and no chunk
changes afterwards. So the network never reads the model, and a retry sends the very same bytes. Sending
begins while the rest is still being encoded, so the link does not stand idle.

When the round's commit arrives, the peer goes on from

    local += (new_shared - old_shared) + sent

where `sent` is its decoded update if the commit names it, and otherwise zero. So the *remainder*, which is
whatever the swarm has not heard yet, stays in the local weights and goes out with a later update. That is
error feedback with no buffer for the error. If the codec is lossless, it is the paper's `local = shared`.

The same rule keeps the steps that a peer takes while its update travels. That *overlap* saves time, but the
later the mean comes, the less it helps. `overlap_share` weighs the two, by the measurements in
docs/results.md.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from peer.config.spec import OuterSpec
from peer.outer.aggregate import squared_norm
from peer.outer.codecs import Bytes, Floats
from peer.outer.encoding import Encoding, Writable

if TYPE_CHECKING:
    import torch

    Reader = Callable[[int, int], torch.Tensor]

SHORT_SYNC_SECONDS = 1.0
MAX_OVERLAP = 0.5
SAMPLED_CHUNKS = 16


class Update:
    """Each chunk is written once, by `encode` or `fill`. Any thread may ask for one, before that or after."""

    def __init__(self, encoding: Encoding, store: Writable | None = None) -> None:
        """The chunks are appended to `store`, which must be empty. By default they stay in memory."""
        self.encoding, self._store, self._stored = encoding, store or bytearray(), 0
        self._chunks = [Future[slice]() for _ in range(encoding.chunks)]  # where each is in the store
        self._wanted: deque[int] = deque()
        for future in self._chunks:
            future.set_running_or_notify_cancel()  # An attempt that is given up must not cancel it.

    def request(self, index: int) -> Future[slice]:
        """It is done when that chunk is ready. If it is not, it is encoded next."""
        if not self._chunks[index].done():
            self._wanted.append(index)
        return self._chunks[index]

    def chunk(self, index: int) -> Bytes:
        """Waits until it is ready."""
        return self._store[self._chunks[index].result()]

    def encode(self, shared: Floats, read_local: "Reader") -> Self:
        """`read_local` gives a span of the local weights, on their device."""
        with np.errstate(all="ignore"):
            return self.fill(partial(_encode_chunk, self.encoding, shared, read_local))

    def fill(self, encode_chunk: Callable[[int], Bytes]) -> Self:
        """Writes each chunk that is not ready yet, and first those that have been asked for."""
        for following, future in enumerate(self._chunks):
            while not future.done():
                chunk = self._wanted.popleft() if self._wanted else following
                if not self._chunks[chunk].done():
                    encoded = encode_chunk(chunk)
                    span = slice(self._stored, self._stored + len(encoded))
                    self._store[span], self._stored = encoded, span.stop
                    self._chunks[chunk].set_result(span)
        return self

    def decode(self, chunk: int) -> Floats:
        """What the reducer of this chunk saw."""
        return self.encoding.decode(chunk, self.chunk(chunk), update=True)


def _encode_chunk(encoding: Encoding, shared: Floats, read_local: "Reader", chunk: int) -> bytes:
    span, codec = encoding.value_span(chunk), encoding.codec_of(chunk, update=True)
    local = read_local(span.start, span.stop)
    if chunk in encoding.buffer_chunks:
        return codec.encode(local.cpu().numpy())
    return codec.encode_update(shared[span], local)


def estimate_squared_norm(encoding: Encoding, shared: Floats, read_local: "Reader") -> float:
    """Of the update, from chunks that are spread over it. The leader needs this before all is encoded."""
    chunks = range(encoding.buffer_chunks.start)
    sample = chunks[:: -(-len(chunks) // SAMPLED_CHUNKS)]
    with np.errstate(all="ignore"):
        encoded = ((chunk, _encode_chunk(encoding, shared, read_local, chunk)) for chunk in sample)
        square = sum(squared_norm(encoding.decode_sent(*each)[1]) for each in encoded)
    return square * encoding.parameters / sum(map(encoding.count, sample))


def local_shifts(
    encoding: Encoding, descent: Callable[[int], Floats], sent: Update | None
) -> Iterator[tuple[slice, Floats]]:
    """What the rule adds to the local weights, a chunk of the parameters at a time.

    `descent` gives a chunk of old_shared - new_shared, as an array of its own.
    """
    for chunk in range(encoding.buffer_chunks.start):
        shift = descent(chunk)
        yield encoding.value_span(chunk), np.subtract(sent.decode(chunk) if sent else 0, shift, out=shift)


def overlap_share(outer: OuterSpec, peers: int, train_seconds: float, sync_seconds: float) -> float:
    """How many steps a peer may take during a sync, as a share of those that it took in the round."""
    if outer.overlap != "auto":
        return float(outer.overlap)
    return MAX_OVERLAP if peers > 1 and SHORT_SYNC_SECONDS <= sync_seconds <= train_seconds else 0.0
