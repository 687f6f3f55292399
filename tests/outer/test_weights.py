"""How much each member's update counts in the mean."""

from dataclasses import replace

import numpy as np
import pytest

from peer.outer.aggregate import Aggregator
from peer.protocol.commit import Member
from tests.outer.samples import encoding_of, update_of
from tests.protocol.samples import ROOT, A, B, C, digest

VALUES = 64


def mean_of(*members):
    """Each is (peer, tokens, steps, corpus), and moves its own value by 1. Returns how far the mean does."""
    encoding = encoding_of("fp32", VALUES)
    plan = replace(ROOT.plan, members=tuple(Member(*each[:3], digest(each[3])) for each in members))
    parts = [update_of(encoding, row).chunk(0) for row in np.eye(len(members), VALUES, dtype=np.float32)]
    return np.abs(np.frombuffer(Aggregator.for_plan(encoding, plan).mean(0, parts), "<f4"))[: len(members)]


def test_on_one_corpus_updates_are_weighed_by_their_tokens_to_the_bit():
    mean = mean_of((A, 1000, 100, "x"), (B, 70, 7, "x"), (C, 333, 20, "x"))
    assert mean.tolist() == [np.float32(tokens / 1403) for tokens in (1000, 70, 333)]


def test_a_corpus_moves_the_weights_in_proportion_to_its_tokens():
    fast, slow = mean_of((A, 1000, 100, "x"), (B, 100, 10, "y")) * [
        100,
        10,
    ]  # An update grows with its steps.
    assert slow / fast == pytest.approx(0.1)
    assert fast + slow == pytest.approx((1000 * 100 + 100 * 10) / 1100)


def test_the_readers_of_one_corpus_share_its_weight_by_their_tokens():
    _, ada, bo = mean_of((A, 1000, 100, "x"), (B, 200, 20, "y"), (C, 100, 10, "y"))
    assert ada / bo == pytest.approx(2)


def test_one_step_on_a_huge_batch_is_not_magnified():
    assert mean_of((A, 1000, 100, "x"), (B, 1000, 1, "y"))[1] == pytest.approx(1)
