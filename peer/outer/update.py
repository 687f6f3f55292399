"""A peer's update: the shared weights minus its local weights, encoded for the all-reduce.

The paper calls this the outer gradient. The training thread encodes it once a round, and no chunk changes
afterwards. So the network never reads the model, and a retry sends the very same bytes. The price is memory
for one encoded copy, which is one byte a parameter in int8. Sending begins while the rest is still being
encoded, so the link does not stand idle.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

import numpy as np
from numpy.typing import NDArray

from peer.outer.codecs import Encoding, Floats, from_bf16, to_bf16

# What encoding took from each value, in bf16. Its own rounding is 256 times smaller again.
Residual = NDArray[np.uint16]


class Update:
    """Each chunk is written once, by `encode`. Any thread may ask for one, before that or after."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding = encoding
        self._chunks = [Future[bytes]() for _ in range(encoding.chunks)]
        self._wanted: deque[int] = deque()
        for future in self._chunks:
            future.set_running_or_notify_cancel()  # An attempt that is given up must not cancel it.
        feeds_back = encoding.update_codec.feeds_error_back
        self.residual: Residual | None = np.zeros(encoding.values, np.uint16) if feeds_back else None

    def chunk(self, index: int) -> Future[bytes]:
        """If it is not ready, it is encoded next."""
        if not self._chunks[index].done():
            self._wanted.append(index)
        return self._chunks[index]

    def encode(
        self, shared: Floats, read_local: Callable[[int, int], Floats], carried: Residual | None = None
    ) -> Self:
        """`read_local` gives a span of the local weights. `carried` is what the last update left unsent."""
        encoding = self._encoding

        def encode_chunk(chunk: int) -> bytes:
            span, codec = encoding.value_span(chunk), encoding.codec_of(chunk, update=True)
            local = read_local(span.start, span.stop)
            if chunk in encoding.buffer_chunks:
                return codec.encode(local)
            values = shared[span] - local
            if carried is not None:
                values += from_bf16(carried[span])
            encoded = codec.encode(values)
            if self.residual is not None:
                self.residual[span] = to_bf16(values - codec.decode(encoded, len(values)))
            return encoded

        with np.errstate(all="ignore"):
            for following, future in enumerate(self._chunks):
                while not future.done():
                    chunk = self._wanted.popleft() if self._wanted else following
                    if not self._chunks[chunk].done():
                        self._chunks[chunk].set_result(encode_chunk(chunk))
        return self


class ErrorFeedback:
    """Carries what a coarse codec rounded away from one update into the next, so that nothing is lost.

    A residual counts only once its update is in a commit. After a restart it is used only if the run is still
    at the state at which it was saved, since otherwise a commit may have used it up.
    """

    def __init__(self) -> None:
        self.residual: Residual | None = None
        self._saved: tuple[str, Residual] | None = None

    def begin_round(self, state_hash: str) -> None:
        saved, self._saved = self._saved, None
        if saved and saved[0] == state_hash:
            self.residual = saved[1]

    def committed(self, update: Update | None) -> None:
        """None stands for an update that we no longer have, or for a state that was replaced."""
        self.residual = update.residual if update else None

    def state_dict(self, state_hash: str) -> tuple[str, Residual] | None:
        return self._saved if self.residual is None else (state_hash, self.residual)

    def load_state_dict(self, saved: tuple[str, Residual] | None) -> None:
        self._saved = saved
