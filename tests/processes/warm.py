"""Work that the tests' fork server does once, and that each of their peers would otherwise repeat."""

import contextlib
import gc

import peft  # noqa: F401
import pytest  # noqa: F401
import transformers.conversion_mapping
from hivemind.utils.multiaddr import Multiaddr

import peer.data.hub_layout  # noqa: F401
import tests.processes.faults  # noqa: F401
from tests.protocol.samples import A

str(Multiaddr(f"/ip4/127.0.0.1/tcp/0/p2p/{A}"))  # loads its codecs
with contextlib.suppress(AttributeError):  # Only speed depends on this name of transformers'.
    transformers.conversion_mapping.get_checkpoint_conversion_mapping("llama")
# A full collection of this heap copies its pages, and stalls a peer for long enough to look silent.
gc.freeze()
