"""How peers divide a streamed corpus: newcomers, few files, small data sets and stored positions."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from peer.config.spec import RunSpec
from peer.data import stream_corpus
from peer.data.corpus import own_start, unit_at
from peer.data.reader import DataLoader
from peer.protocol.commit import Member
from peer.storage.notes import Tally
from peer.types import Deal
from tests.data.streams.hub import FINEWEB, document, json_lines
from tests.data.streams.test_reader import packed, rows_in, take
from tests.protocol.samples import ROOT

PEERS = 32


@pytest.fixture(params=["c4", "fineweb"])
def data_set(request, hub, from_hub):
    """Gzipped JSON Lines, or Parquet."""

    def make(files, rows, words=40):
        getattr(hub, f"add_{request.param}")(files, rows, words)
        return from_hub() if request.param == "c4" else from_hub(FINEWEB, "sample-10BT")

    return make


def each_way(name, first, second):
    """Each value with one format, and with the other as a slow case."""
    slow = [pytest.param(*case, marks=pytest.mark.slow) for case in [("c4", second), ("fineweb", first)]]
    cases = [("c4", first), ("fineweb", second), *slow]
    return pytest.mark.parametrize(("data_set", name), cases, indirect=["data_set"])


def simulate(corpus, reader, joining, rounds):
    """Each peer's documents in each batch. `joining` peers come in each round, and are members after it."""
    spec, loaders, batches = RunSpec.model_construct(), {}, []
    cursor, tally, commit = 0, Tally(), ROOT
    for round in range(rounds):
        members = tuple(Member(name, 128, 1, corpus.digest) for name in sorted(loaders))
        plan = replace(
            commit.plan, round=round, parent=commit.id, members=members, cursors=((corpus.digest, cursor),)
        )
        commit, tally = replace(commit, plan=plan), tally.after(plan)
        for number in range(len(loaders), min(PEERS, len(loaders) + joining)):
            name = f"peer {number * 13 % PEERS:02}"  # Ids say nothing of who came first.
            loaders[name] = DataLoader(name, spec, corpus, reader(corpus, name, None), lambda event: None)
        for loader in loaders.values():
            loader.deal(commit, tally)
            batches.append(rows_in(loader.reader.read(1)))
        cursor = max(loader.reader.cursor for loader in loaders.values())
    return batches


def shared(batches):
    """The share of the batches that hold any document which another holds too."""
    reads = Counter(row for batch in batches for row in batch)
    return np.mean([any(reads[row] > 1 for row in batch) for batch in batches])


@pytest.mark.parametrize(
    ("data_set", "files", "joining", "rounds"),
    [
        ("c4", 8, PEERS, 20),
        ("fineweb", 70, 1, 36),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("c4", 70, PEERS, 20),
                ("c4", 8, 1, 36),
                ("fineweb", 1, PEERS, 20),
                ("fineweb", 1, 1, 36),
            ]
        ),
    ],
    indirect=["data_set"],
)
def test_32_newcomers_share_under_a_hundredth_of_their_batches(data_set, reader, files, joining, rounds):
    """They read 2% of the text, so a few meet by chance in their first rounds."""
    corpus = data_set(files, 48_000 // files, words=12)
    assert shared(simulate(corpus, reader, joining, rounds)) < 0.01


def test_newcomers_that_draw_the_same_file_enter_it_at_different_places(data_set, reader, monkeypatch):
    monkeypatch.setattr("peer.data.stream_corpus.MIN_PARTS", 1)
    corpus = data_set(1, 3000, words=12)
    assert len({rows_in(reader(corpus, name, None).read(1))[0] for name in "abcdef"}) == 6


def one_epoch(corpus, members):
    """The documents that they read. The first member is the fastest, and the last the slowest."""
    cursor, tokens = 0, [[] for _ in members]
    while any(member.epochs < 1 for member in members):
        for index, member in enumerate(members):
            member.keep_passed(cursor)
            member.deal(Deal(cursor + index, len(members)), str(cursor))
            for _ in range(8 * (len(members) - index)):
                if member.epochs < 1:
                    tokens[index].append(member.read(1).ravel())
        cursor = max(member.cursor for member in members)
    return Counter(row for each in tokens for row in rows_in(np.concatenate(each)))


@each_way("small", True, False)
def test_members_divide_few_files_and_hold_out_only_from_a_large_set(data_set, reader, monkeypatch, small):
    monkeypatch.setattr(stream_corpus, "SMALL_BYTES", 10**6 if small else 10**4)
    corpus = data_set(2, 200)
    assert corpus.held_out is not small
    read = one_epoch(corpus, [reader(corpus, name, None) for name in "abcde"])
    held = set(rows_in(corpus.validation()))
    assert held == set(rows_in(packed(0, 200)[:16_384]))
    assert read.keys() == {*rows_in(packed(0, 200)), *rows_in(packed(1, 200))} - (set() if small else held)
    assert read.total() <= len(read) + 5  # Each one's last sequence reaches into the next epoch.


def test_urls_are_small_by_their_sum(hub, from_urls, monkeypatch):
    text = json_lines(document(0, row) for row in range(10))
    monkeypatch.setattr(stream_corpus, "SMALL_BYTES", 2 * len(text) + 1)
    urls = [hub.add_file(f"{n}.jsonl", text) for n in range(3)]
    assert [from_urls(*urls[:n]).held_out for n in (2, 3, 2)] == [False, True, False]


def test_a_part_of_a_parquet_file_is_all_that_is_downloaded(hub, from_hub, reader):
    commit = hub.add_fineweb(1, 3200, words=100, rows_a_group=50)
    corpus = from_hub(FINEWEB, "sample-10BT")
    for name, deal in [("a", Deal(40, 64)), ("b", None)]:
        hub.bytes_by_file.clear()
        reader(corpus, name, deal).read(8)
        ((path, served),) = hub.bytes_by_file.items()
        assert served < 0.1 * len(hub.commits[FINEWEB, commit][path])


def test_broken_syntax_costs_one_more_download_and_not_one_for_each_part(hub, from_urls, reader):
    content = json_lines(document(0, row) for row in range(200)) + b"{oops\n"
    source = reader(from_urls(hub.add_file("a.jsonl", content)))
    hub.bytes_by_file.clear()
    take(source, 100)
    assert (len(source.pop_notes()), hub.bytes_by_file["a.jsonl"]) == (1, 2 * len(content))


@each_way("deal", Deal(3, 5), None)
def test_a_restart_within_a_part_resumes_at_the_token(data_set, reader, deal):
    corpus = data_set(2, 400)
    source = reader(corpus, deal=deal)
    for _ in range(3):
        source.read(3)
        position, expected = json.loads(json.dumps(source.position())), take(source, 20)
        source.close()
        source = reader(corpus, deal=deal)
        source.restore(position)
        assert np.array_equal(take(source, 20), expected)


def test_a_newcomer_leaves_its_unit_at_a_fixed_token_soon_after_its_deal(hub, from_hub, reader, monkeypatch):
    monkeypatch.setattr("peer.data.stream_corpus.MIN_PARTS", 1)
    hub.add_c4(2, 1000)
    corpus = from_hub()
    undealt = reader(corpus, deal=None)
    expected = np.concatenate([undealt.read(12), reader(corpus, "b").read(4)])
    undealt.close()
    source = reader(corpus, deal=None)
    got = [source.read(8)]
    source.deal(Deal(0, 1), "commit 1")
    got.append(source.read(1))
    source.deal(Deal(0, 1), "commit 2")
    restarted = reader(corpus, deal=None)
    position = json.loads(json.dumps(source.position()))
    assert np.array_equal(np.concatenate([*got, source.read(7)]), expected)
    source.close()
    restarted.restore(position)
    restarted.deal(Deal(0, 1), "commit 2")
    assert np.array_equal(restarted.read(7), expected[9:])


@each_way("dealt", True, False)
def test_a_position_that_numbers_whole_files_resumes_at_its_token(data_set, reader, dealt):
    corpus = data_set(4, 100)
    unit = 5 if dealt else own_start("a", 4)
    source = reader(corpus, deal=None)
    stored = {"cursor": 8, "undealt": 1, "tokens": 99, "kept": [6], "units": [unit], "place": [160, 7]}
    source.restore(stored | {"order": f"{corpus.digest}/bytes/0"})
    source.deal(Deal(8, 1), "a commit that counts whole files")
    assert (source.epochs, source.cursor / corpus.units) == (5 / 4 if dealt else 0, 2)
    file, kept = (unit_at(each, 4, corpus.digest, 0) for each in (unit, 6))
    rest = packed(file, 100)[len(packed(file, 80)) + 7 :]
    first, position = take(source, 2), source.position()
    source.close()
    source = reader(corpus, deal=Deal(8, 1))
    source.restore(position)
    got = np.concatenate([first, take(source, 280)])
    assert np.array_equal(got[: len(rest)], rest)
    assert sorted(rows_in(got[len(rest) :])[:100]) == sorted(rows_in(packed(kept, 100)))


def test_files_that_others_were_dealt_whole_are_not_kept_as_parts(hub, from_hub, reader):
    hub.add_c4(8, 10)
    corpus = from_hub()
    source = reader(corpus, deal=None)
    source.restore({"order": f"{corpus.digest}/bytes/0", "cursor": 1, "units": [0], "place": [2, 0]})
    source.deal(Deal(4, 2), "a commit that counts whole files")
    source.keep_passed(4 * corpus.source.parts)  # Another member is in the fourth.
    assert source.position()["kept"] == []
    source.deal(Deal(32, 2), "a commit that counts parts")
    source.keep_passed(36)
    assert source.position()["kept"] == [32, 34]
