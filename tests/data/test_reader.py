"""How peers divide a corpus, and find their place in it again."""

import json

import numpy as np
import pytest

from peer.data.corpus import Corpus, unit_at
from peer.data.reader import LocalReader
from peer.types import Deal

DIGEST = "ab" * 32


def numbered(digest=DIGEST, seq_len=2):
    """Every token is the number of its sequence. 400 sequences are trained on, in 100 units."""
    return Corpus(digest, np.repeat(np.arange(444, dtype=np.uint16), seq_len), seq_len, use="hold out")


def reader(deal=None, peer_id="a", seed=0, corpus=None):
    made = LocalReader(corpus or numbered(), seed, peer_id)
    made.deal(deal, "commit 0")
    return made


def take(source, n):
    batch = source.read(n)
    assert (len(batch), batch.dtype) == (n, np.int64)
    return batch[:, 0].tolist()


def test_golden_order():
    order = [unit_at(number, 1000, DIGEST, 7) for number in (0, 1, 2, 999, 1000, 10**15)]
    assert order == [212, 421, 869, 889, 445, 924]
    assert take(reader(Deal(0, 1)), 8) == [108, 219, 330, 441, 2, 113, 224, 335]


@pytest.mark.parametrize("units", [1, 2, 3, 16, 17, 257])
def test_every_epoch_is_a_permutation(units):
    for epoch in (0, 1, 10**9):
        assert sorted(unit_at(epoch * units + n, units, DIGEST, 0) for n in range(units)) == [*range(units)]


def test_a_round_that_did_not_count_us_keeps_its_cursor_until_one_does():
    source = reader(Deal(40, 1))
    take(source, 16)
    for commit in ("commit 1", "commit 2"):
        source.deal(None, commit)
        take(source, 4)
        assert source.cursor == 44
    source.deal(Deal(7, 1), "rolled back")
    assert source.cursor == 0


def test_reserved_text_is_behind_the_cursor_and_is_read_first_whatever_the_next_deal():
    plain, source = reader(Deal(0, 2)), reader(Deal(0, 2))
    assert take(source, 6) == take(plain, 6)
    source.reserve(9)
    source.reserve(9)
    assert source.cursor == 7  # 15 sequences take units 0, 2, 4 and 6.
    assert take(source, 3) == take(plain, 3)
    assert source.cursor == 7
    resumed = reader()
    resumed.restore(json.loads(json.dumps(source.position())))
    resumed.deal(Deal(7, 1), "commit 1")
    assert take(resumed, 11) == take(plain, 7) + take(reader(Deal(7, 1)), 4)


def test_reserved_text_that_the_run_deals_again_is_given_up():
    source = reader(Deal(0, 2))
    source.reserve(12)
    source.release_from(3)
    source.deal(Deal(3, 1), "another branch")
    assert take(source, 12) == take(reader(Deal(0, 2)), 8) + take(reader(Deal(3, 1)), 4)


def test_the_order_follows_epoch_digest_and_seed():
    cases = [(0, DIGEST, 0), (100, DIGEST, 0), (0, "cd" * 32, 0), (0, DIGEST, 1)]
    orders = {tuple(unit_at(at + n, 100, digest, seed) for n in range(100)) for at, digest, seed in cases}
    assert len(orders) == 4
    assert all(abs(np.corrcoef(order, range(100))[0, 1]) < 0.35 for order in orders)


def test_a_huge_corpus_needs_no_table():
    assert 0 <= unit_at(5, 10**15, DIGEST, 0) < 10**15


def test_a_lone_member_reads_all_but_the_held_out_text_once_an_epoch():
    source = reader(Deal(0, 1))
    first, second = take(source, 400), take(source, 400)
    assert sorted(first) == sorted(second) == sorted(set(range(444)) - set(numbered().validation()[:, 0]))
    assert first != second


def test_members_of_unequal_speed_never_read_the_same_sequence():
    members = [reader(peer_id=name) for name in "abc"]
    cursor, seen = 0, []
    for round in range(8):
        for index, (member, speed) in enumerate(zip(members, (3, 10, 7), strict=True)):
            member.deal(Deal(cursor + index, 3), f"commit {round + 1}")
            seen += take(member, speed)
        cursor = max(cursor, *(member.cursor for member in members))
    assert cursor <= 100
    assert len(set(seen)) == len(seen) == 160


def test_the_cursor_is_one_past_the_furthest_unit_taken():
    source = reader(Deal(10, 3))
    assert source.cursor == 0
    for n, cursor in [(1, 11), (3, 11), (1, 14), (8, 20)]:
        source.read(n)
        assert source.cursor == cursor
    source.deal(None, "commit 1")
    source.read(9)
    assert source.cursor == 20, "the steps of that round may yet count"


def test_a_half_read_unit_is_finished_under_the_next_deal():
    source = reader(Deal(0, 1))
    start = take(source, 1)
    source.deal(Deal(50, 1), "commit 1")
    assert start + take(source, 7) == take(reader(Deal(0, 1)), 4) + take(reader(Deal(50, 1)), 4)
    assert source.cursor == 51


def test_the_same_key_continues_and_another_starts_its_deal():
    source, expected = reader(Deal(0, 2)), take(reader(Deal(0, 2)), 16)
    start = take(source, 8)
    source.deal(Deal(0, 2), "commit 0")
    assert start + take(source, 8) == expected
    source.deal(Deal(0, 2), "a fork")
    assert take(source, 8) == start


def test_a_newcomer_reads_on_from_a_place_of_its_own():
    source = reader()
    seen = take(source, 200)
    source.deal(None, "commit 1")
    seen += take(source, 200)
    assert len(set(seen)) == 400
    assert seen[:20] == take(reader(), 20) != take(reader(peer_id="b"), 20)


@pytest.mark.parametrize("deal", [None, Deal(5, 2)])
def test_a_restart_goes_on_in_the_middle_of_a_unit(deal):
    source, restarted = reader(deal), LocalReader(numbered(), 0, "a")
    source.read(6)
    restarted.restore(json.loads(json.dumps(source.position())))
    restarted.deal(deal, "commit 0")
    assert restarted.cursor == source.cursor
    assert take(restarted, 9) == take(source, 9)


def test_a_foreign_or_malformed_position_is_ignored():
    def position(**changes):
        source = reader(Deal(5, 2), **changes)
        source.read(6)
        return source.position()

    foreign = [position(seed=1), position(corpus=numbered("cd" * 32)), position(corpus=numbered(seq_len=3))]
    damage = [{"offset": -1}, {"unit": "x"}, {"deal": {"first": 0, "stride": 0}}, {"deal": [1]}]
    for bad in [None, [], {}, *foreign, *(position() | each for each in damage)]:
        source = reader(Deal(0, 1))
        source.restore(bad)
        assert take(source, 5) == take(reader(Deal(0, 1)), 5)


def test_the_units_begun_are_named_once():
    source = reader(Deal(10, 3))
    assert source.waiting(5) is None
    source.read(5)
    assert source.taken() == [(10, True), (13, True)]
    source.read(7)
    assert source.taken() == [(16, True)]
    source.deal(None, "commit 1")
    source.read(1)
    assert [dealt for _, dealt in source.taken()] == [False]
