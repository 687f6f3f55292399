"""A small run on disk. Its numbers come from integer arithmetic, so they are the same in every release."""

import resource
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from peer.config.spec import from_wire, run_id
from peer.outer.optimizer import SharedState
from peer.protocol.commit import first_commit
from peer.storage.checkpoints import Snapshot
from peer.storage.replica import Replica
from tests.outer.samples import (
    encoded,
)
from tests.protocol.samples import CORPUS, A, child


def wire_spec(codec="int8"):
    outer = {"lr": 0.7, "momentum": 0.9, "codec": codec}
    return {
        "spec_version": 1,
        "name": "sample",
        "rounds": 100,
        "model": {"config": {"model_type": "llama"}},
        "outer": outer,
    }


def numbers(count, salt):
    """Values in [-1, 1) that fp32 holds exactly."""
    mixed = (np.arange(1, count + 1, dtype=np.int64) + 7919 * salt) * 2654435761 % 2**24
    return ((mixed - 2**23) / 2**23).astype(np.float32)


def flip(path, at, bit=0):
    byte = path.read_bytes()[at]
    with path.open("r+b") as file:
        file.seek(at % path.stat().st_size)
        file.write(bytes([byte ^ 1 << bit]))


@contextmanager
def full_disk():
    """Real writes fail partway. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class Stored(Replica):
    """A replica that keeps its notices, and can make up its own rounds."""

    def __init__(self, root, codec="int8", values=300, **options):
        self.notices = []
        layout = (("bias", (values - 6,)), ("matrix", (2, 3)))
        super().__init__(root, from_wire(wire_spec(codec)), layout, self.notices.append, **options)

    @property
    def head(self):
        """From the bits themselves, not from the hashes that the state keeps."""
        state = self.snapshot.state
        return self.snapshot.commit.head(SharedState(state.weights, state.momentum).hash)

    def found(self):
        state = SharedState(numbers(self.encoding.values, 0), np.zeros(self.encoding.values, np.float32))
        self.adopt(
            Snapshot(first_commit(run_id(self.spec), state.hash, A, CORPUS, self.encoding.chunks), state)
        )
        return self

    def next_entry(self, tokens=100):
        parent, encoding = self.snapshot, self.encoding
        gradient = encoded(encoding, numbers(encoding.values, parent.commit.round + tokens))
        commit = child(parent.commit, parent.state.hash, tokens=tokens, chunks=encoding.chunks)
        return replace(commit, gradient=encoding.digest(gradient)), gradient

    def train(self, rounds, tokens=100):
        for _ in range(rounds):
            self.apply(*self.next_entry(tokens))
            self.checkpoint_if_due()
        return self

    def restarted(self, root=None, **options):
        again = Stored(root or self.store.root, self.spec.outer.codec, self.encoding.values, **options)
        again.restore()
        return again
