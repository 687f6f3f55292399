"""Decodes the largest messages that may arrive, and prints how far each pushed the peak memory, in MiB.

It is a process of its own, because pydantic allocates where tracemalloc cannot see.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path

from peer.errors import PeerFault
from peer.net.handshake import HELLO, MAX_HELLO_BYTES
from peer.protocol import messages
from peer.storage.checkpoints import COMMIT, MANIFEST
from peer.sync.state_sync import MAX_MANIFEST_BYTES

# The decoder, its size limit, and the text around the flood.
PLACES = {
    "called": (messages, messages.MAX_MESSAGE_BYTES, 'S{"called":[%s]}'),
    "benched": (messages, messages.MAX_MESSAGE_BYTES, 'S{"benched":[%s]}'),
    "members": (messages, messages.MAX_MESSAGE_BYTES, 'P{"members":[%s]}'),
    "cursors": (COMMIT, messages.MAX_MESSAGE_BYTES, '{"plan":{"cursors":[%s]}}'),
    "known": (HELLO, MAX_HELLO_BYTES, '{"known":[%s]}'),
    "spec": (HELLO, MAX_HELLO_BYTES, '{"spec":{"a":[%s]}}'),
    "lineage": (MANIFEST, MAX_MANIFEST_BYTES, '{"lineage":[%s]}'),
    "layout": (MANIFEST, MAX_MANIFEST_BYTES, '{"layout":[%s]}'),
}


def peak():
    """Not ru_maxrss, which starts at the size of the parent process."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


if __name__ == "__main__":
    start, growth = peak(), {}
    for place in sys.argv[1:] or PLACES:
        wire, limit, around = PLACES[place]
        values = getattr(wire, "_max_values", COMMIT._max_values)
        for item in ("0,", "{},", "[0],"):
            # As many as fit, and then just too few for the count of values to stop them.
            for count in ((limit - len(around)) // len(item), (values - 8) // (1 if item == "0," else 2)):
                with suppress(PeerFault):
                    wire.decode((around % (item * count + "0")).encode())
        growth[place] = round(peak() - start)
    print(json.dumps(growth))
