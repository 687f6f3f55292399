"""How many values each codec encodes and decodes in a second, on one core."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch

from peer.config.spec import OuterSpec
from peer.outer.aggregate import Aggregator
from peer.outer.codecs import CODECS, Bytes
from peer.outer.encoding import LARGE_MODEL_VALUES, Encoding
from peer.outer.update import Update
from scripts.benchmarks.stopwatch import LAPS, WARM_UPS

VALUES = 2 * LARGE_MODEL_VALUES  # more than a cache holds
MEMBERS = 8


def speeds() -> None:
    """Each codec's speed on one core, and its bits a value.

    An update's encoding includes taking the difference of the weights, and for topk the selection. The mean
    is that of 8 members' updates, which are random and independent.
    """
    torch.set_num_threads(1)
    rng, local = np.random.default_rng(0), torch.zeros(VALUES)
    print("| Codec | Update: bits a value | Encode, M/s | Decode | Mean: bits a value | Encode | Decode |")
    print("|---" * 7 + "|")
    for name in CODECS:
        encoding = Encoding(OuterSpec(codec=name), VALUES)
        weights = [rng.standard_normal(VALUES, np.float32) for _ in range(MEMBERS)]
        print("|", " | ".join([name, *_figures(encoding, weights, local)]), "|", flush=True)


def _figures(encoding: Encoding, weights: list[np.ndarray], local: torch.Tensor) -> list[str]:
    chunks = range(encoding.chunks)

    def encode_update(shared: np.ndarray) -> Update:
        return Update(encoding).encode(shared, lambda start, stop: local[start:stop])

    def decode(pieces: list[Bytes], *, update: bool) -> None:
        for chunk, piece in enumerate(pieces):
            encoding.decode(chunk, piece, update=update)

    updates, aggregator = list(map(encode_update, weights)), Aggregator(encoding, [1] * MEMBERS)
    parts = [updates[0].chunk(chunk) for chunk in chunks]
    means: list[Bytes] = [aggregator.mean(chunk, [each.chunk(chunk) for each in updates]) for chunk in chunks]
    mean_values = [encoding.decode(*each) for each in enumerate(means)]
    return [
        _bits(parts),
        _speed(partial(encode_update, weights[0])),
        _speed(partial(decode, parts, update=True)),
        _bits(means),
        _speed(lambda: list(map(encoding.codec.encode, mean_values))),
        _speed(partial(decode, means, update=False)),
    ]


def _bits(pieces: list[Bytes]) -> str:
    return f"{8 * sum(map(len, pieces)) / VALUES:.3f}"


def _speed(work: Callable[[], object]) -> str:
    laps = []
    for _ in range(WARM_UPS + LAPS):
        began = time.process_time()
        work()
        laps.append(time.process_time() - began)
    return f"{VALUES / 1e6 / median(laps[WARM_UPS:]):,.0f}"
