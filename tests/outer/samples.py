"""Short ways to the outer arithmetic."""

import numpy as np
import torch

from peer.config.spec import OuterSpec
from peer.outer.encoding import Encoding
from peer.outer.optimizer import Nesterov, Rates
from peer.outer.update import Update


def encoding_of(codec, values, buffers=0):
    return Encoding(OuterSpec(codec=codec), values, buffers)


def joined(encoding, pieces):
    """The encoded mean that has these chunks."""
    mean = bytearray(encoding.nbytes)
    for chunk, piece in enumerate(pieces):
        encoding.put(mean, chunk, piece)
    return bytes(mean)


def encoded(encoding, values):
    chunks = range(encoding.chunks)
    return joined(encoding, (encoding.codec.encode(values[encoding.value_span(each)]) for each in chunks))


def decoded(encoding, mean):
    return np.concatenate([encoding.decode_mean(mean, chunk) for chunk in range(encoding.chunks)])


def update_of(encoding, shared, local=None):
    """With no local weights, the update is `shared` itself."""
    local = torch.zeros(len(shared)) if local is None else torch.from_numpy(local)
    return Update(encoding).encode(shared, lambda start, stop: local[start:stop])


def chunks_of(update):
    return [bytes(update.chunk(chunk)) for chunk in range(update.encoding.chunks)]


def sent(update):
    return np.concatenate([update.decode(chunk) for chunk in range(update.encoding.chunks)])


def nesterov_step(state, encoding, mean, lr, momentum):
    Nesterov(OuterSpec(), encoding).step(state, mean, Rates(lr, momentum))
