"""A core peer's bundle must give the mean that its members' own updates would."""

import numpy as np
import pytest

from peer.errors import PeerFault
from peer.outer.aggregate import Aggregator, BundleCodec
from peer.outer.codecs import CODECS
from tests.outer.samples import encoding_of, update_of

VALUES = 4096


def updates(encoding, count):
    values = np.random.default_rng(0).standard_normal((count, VALUES), np.float32)
    return [bytes(update_of(encoding, each).chunk(0)) for each in values]


@pytest.mark.parametrize("members", [2, 80])
@pytest.mark.parametrize("codec", CODECS)
def test_the_mean_is_as_if_each_member_had_sent_its_own_update(codec, members):
    encoding, tokens = encoding_of(codec, VALUES), list(range(1, members + 2))
    encoding.codec = CODECS["fp32"]  # for the mean, whose rounding would hide the bundle's
    *held, other = parts = updates(encoding, members + 1)
    flat = Aggregator(encoding, tokens).mean(0, parts)

    tiered = Aggregator(encoding, [sum(tokens[:-1]), tokens[-1]])
    tiered.bundles[0] = bundles = BundleCodec(encoding, tokens[:-1])
    bundle = bundles.encode(0, held)
    tiered.check(0, 0, bundle)
    ours, theirs = (np.frombuffer(mean, "<f4") for mean in (tiered.mean(0, [bundle, other]), flat))
    assert np.linalg.norm(ours - theirs) < 0.02 * np.linalg.norm(theirs), "more than 8 bits' rounding"
    assert len(bundle) <= 1 + min(bundles.sum_size(0), sum(4 + len(each) for each in held))


@pytest.mark.parametrize("members", [2, 80])
def test_a_bundle_of_the_wrong_length_or_form_is_a_fault(members):
    encoding = encoding_of("topk", VALUES)
    bundles = BundleCodec(encoding, [1] * members)
    bundle = bundles.encode(0, updates(encoding, members))
    for damaged in (b"", bundle[:-1], bundle + b"\0", b"x" + bundle[1:], b"u" + b"\xff" * 9):
        with pytest.raises(PeerFault):
            bundles.check(0, damaged)
