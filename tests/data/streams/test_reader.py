"""What streaming readers give and download, through restarts and faults."""

import io
import json
import random
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peer.data import web
from peer.data.corpus import unit_at
from peer.data.download import FileVersion, Spool
from peer.data.packing import unpack
from peer.data.tokenizer import END_TOKEN
from peer.errors import BadInput, Failure
from peer.types import Deal
from tests.data.streams.hub import FINEWEB, document, json_lines

HELD_OUT = 16_384
ROWS = 1200


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """These few small files stand for many large ones: each is a unit, and text is held out."""
    monkeypatch.setattr("peer.data.stream_corpus.MIN_PARTS", 1)
    monkeypatch.setattr("peer.data.stream_corpus.SMALL_BYTES", 0)


def packed(file, rows):
    text = "".join(document(file, row) + "\0" for row in range(rows))
    tokens = np.frombuffer(text.encode(), np.uint8).astype(np.int64)
    return np.where(tokens, tokens, END_TOKEN)


def rows_in(tokens):
    return re.findall(rb"file (\d+) row (\d+):", tokens.astype(np.uint8).tobytes())


def take(source, n, batches=1):
    return np.concatenate([source.read(n).ravel() for _ in range(batches)])


def reason_with(words, source):
    """Read on until the reader names this reason to wait. Returns the batches that it gave."""
    batches, deadline = [], time.monotonic() + 240  # only to end a hang
    while words not in (reason := source.waiting(8) or ""):
        assert time.monotonic() < deadline, reason
        if not reason:
            batches.append(take(source, 8))
    return batches


@pytest.fixture(params=["c4", "fineweb"])
def one_file(request, hub, from_hub):
    if request.param == "c4":
        hub.add_c4(1, ROWS)
        return from_hub()
    hub.add_fineweb(1, ROWS)
    return from_hub(FINEWEB, "sample-10BT")


@pytest.fixture(scope="module")
def trained():
    return packed(0, ROWS)[HELD_OUT:]


def test_once_its_cursor_is_reported_a_reader_begins_no_unit_until_the_next_deal(hub, from_hub, reader):
    hub.add_c4(4, ROWS)
    source = reader(from_hub())
    take(source, 8)
    source.reserve(8)
    assert reason_with("next commit", source)
    assert source.cursor == 1
    source.deal(Deal(2, 1), "commit 1")
    take(source, 8)
    assert source.cursor == 3


@pytest.mark.parametrize("rows", [30, 200])  # The held-out text is several files, or part of one.
def test_epochs_give_all_but_the_held_out_text_in_order(hub, from_hub, reader, tmp_path, rows):
    hub.add_c4(6, rows)
    corpus, files = from_hub(), [packed(file, rows) for file in range(6)]
    assert np.array_equal(corpus.validation().ravel(), np.concatenate(files)[:HELD_OUT])
    files = [tokens[max(0, HELD_OUT - sum(map(len, files[:n]))) :] for n, tokens in enumerate(files)]
    expected = np.concatenate([files[unit_at(n, 6, corpus.digest, 0)] for n in range(12)])
    got = take(reader(corpus), 5, len(expected) // 640)
    assert np.array_equal(got, expected[: len(got)])
    assert len(list((tmp_path / "spools" / "a").iterdir())) <= 2


def test_four_readers_repeat_nothing_and_share_the_download(hub, from_hub, reader, monkeypatch):
    hub.add_c4(150, 60)
    corpus, members = from_hub(), []
    for name in "abcd":
        template = hub.url_for(name) + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        members.append(reader(from_hub(), name, Deal(len(members), 4)))
        members[-1].read(1)
    cursor, seen = 0, []
    for round in range(8):
        for index, member in enumerate(members):
            member.deal(Deal(cursor + index, 4), f"commit {round}")
            seen += rows_in(take(member, 4, 20 + index))
        cursor = max(member.cursor for member in members)
    units = [unit for member in members for unit in member.taken()]
    assert len(set(units)) == len(units) > 20
    assert max(units) == (cursor - 1, True)
    assert cursor <= corpus.files
    assert len(set(seen)) == len(seen) > 1500
    shares = [hub.bytes_by_client[name] for name in "abcd"]
    assert all(0.18 < share / sum(shares) < 0.32 for share in shares)


def test_files_that_the_cursor_passes_stay_with_the_member_that_they_were_dealt_to(hub, from_hub, reader):
    hub.add_c4(100, 30)
    corpus, cursor = from_hub(), 0
    members = [reader(corpus, name, None) for name in "abcd"]
    for round in range(120):
        for index, member in enumerate(members):
            member.keep_passed(cursor)
            member.deal(Deal(cursor + index, 4), f"commit {round}")
        take(members[round % 4], 4, 4)  # one at a time, so that none finishes a file along with another
        cursor = max(member.cursor for member in members)
    units = [unit for member in members for unit, _ in member.taken()]
    assert len(set(units)) == len(units) > 20
    kept = [unit for member in members for unit in member.position()["kept"]]
    assert len({*units, *kept}) == len(units + kept) > 0.9 * cursor  # A member keeps only so many.


def test_broken_syntax_ends_its_file_and_not_the_run(hub, from_urls, reader):
    lines = b"".join(b'{"text": "row %d of a file that is fine for a long while"}\n' % i for i in range(3000))
    source = reader(from_urls(hub.add_file("a.jsonl", lines + b"{oops\n")))
    while source.cursor < 3:
        source.read(64)
    assert len(source.pop_notes()) == 1


def test_the_cursor_covers_what_was_begun_and_rests_within_a_file(hub, from_hub, reader):
    hub.add_c4(8, 400)
    corpus = from_hub()
    source, joiner = reader(corpus, deal=Deal(5, 2)), reader(corpus, "b", None)
    for deal in (Deal(5, 2), None, Deal(2, 3), Deal(6, 1), Deal(2, 3)):
        source.deal(deal, str(deal))
        take(source, 8, 3)
        assert source.cursor == 6
        joiner.read(8)
        joiner.deal(Deal(7, 2), "commit 1")
    assert source.taken() == [(5, True)]
    assert ([dealt for _, dealt in joiner.taken()], joiner.cursor) == ([False, True], 8)
    batch = take(source, 8)
    while not (taken := source.taken()):  # The read that begins the next file may already hold some of it.
        assert rows_in(batch)[0][0] == b"%d" % unit_at(5, 8, corpus.digest, 0)
        batch = take(source, 8)
    assert (taken, source.cursor) == ([(8, True)], 9)  # and not 2 or 5 again


def test_undoing_a_read_is_exact_and_costs_nothing(hub, from_hub, reader):
    hub.add_c4(30, 10)
    corpus = from_hub()
    source, steady = reader(corpus), reader(corpus, "b")
    threads = set(threading.enumerate())
    for _ in range(40):
        position = source.position()
        undone = source.read(7)
        source.restore(position)
        source.restore(position)
        assert np.array_equal(source.read(7), undone)
        assert np.array_equal(steady.read(7), undone)
    assert {thread for thread in threading.enumerate() if thread.name == "data-prefetch"} <= threads
    assert [unit for unit, _ in source.taken()] == [*range(source.cursor)]


def test_a_restart_resumes_at_the_token_from_the_spool(hub, one_file, reader, trained):
    source = reader(one_file)
    start = take(source, 100, 6)
    position = json.loads(json.dumps(source.position()))
    source.read(50)
    source.close()
    hub.fault = "down"
    restarted = reader(one_file)
    restarted.restore(position)
    assert (restarted.waiting(1), restarted.cursor, restarted.taken())[1:] == (1, [])
    resumed = take(restarted, 50)
    hub.fault = None
    got = np.concatenate([start, resumed, take(restarted, 100, 9)])
    assert np.array_equal(got, trained[: len(got)])
    for bad in (None, position | {"order": "another"}, position | {"place": [-1, 0]}):
        fresh = reader(one_file, "b")
        fresh.restore(bad)
        assert np.array_equal(take(fresh, 1), trained[:128])
        fresh.close()


def test_parquet_is_fetched_by_row_group_and_column(hub, from_hub, reader):
    commit = hub.add_fineweb(1, 1200, words=300)
    corpus, path = from_hub(FINEWEB, "sample-10BT"), "sample/10BT/000_00000.parquet"
    hub.bytes_by_file.clear()
    share = len(rows_in(take(reader(corpus), 32, 200))) / 1200
    assert hub.bytes_by_file[path] < 0.85 * share * len(hub.commits[FINEWEB, commit][path])


def test_a_large_file_is_fetched_only_as_it_is_read(hub, from_urls, reader):
    corpus = from_urls(hub.add_file("a.jsonl", json_lines([document(0, 0)]) * 100_000))
    hub.bytes_by_file.clear()
    take(reader(corpus), 8, 10)
    time.sleep(0.2)
    assert hub.bytes_by_file["a.jsonl"] < 1_500_000


@pytest.mark.parametrize(
    ("fault", "words"), [("down", "broke"), ("429", "the Hub answered 429"), ("502", "502"), ("403", "403")]
)
def test_an_outage_loses_and_repeats_nothing(hub, one_file, reader, trained, fault, words):
    source = reader(one_file)
    hub.fault, hub.retry_after = fault, 0
    batches = reason_with(words, source)
    hub.fault = None
    got = np.concatenate([*batches, take(source, 100, 16)])
    assert np.array_equal(got, trained[: len(got)])


def test_a_refreshed_token_is_used_and_the_hubs_own_refusal_is_final(hub, from_hub, reader, monkeypatch):
    hub.add_c4(100, 30)
    source = reader(from_hub())
    source.read(1)
    monkeypatch.setenv("HF_TOKEN", "hf_refreshed")
    take(source, 8, 20)
    hub.expired.add("hf_secret")
    take(source, 8, 20)
    assert hub.bytes_by_client["hf_refreshed"]
    hub.expired.add("hf_refreshed")
    with pytest.raises(Failure, match=r"401.*hf auth login"):
        reason_with("never", source)


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_download_goes_on_at_the_same_byte(hub, from_urls, reader, trained, monkeypatch, fault):
    content = json_lines(document(0, row) for row in range(200))
    corpus = from_urls(hub.add_file("a.jsonl", content))
    if fault == "stall":
        monkeypatch.setattr(web, "TIMEOUT_SECONDS", 0.25)
    hub.bytes_by_file.clear()
    hub.fault = fault
    assert np.array_equal(take(reader(corpus), 150), trained[: 150 * 128])
    assert len(content) <= hub.bytes_by_file["a.jsonl"] < 1.9 * len(content)


def test_retry_after_is_honoured(hub, from_urls, reader):
    source = reader(from_urls(hub.add_file("a.txt", b"word " * 1000)))
    hub.fault, hub.retry_after = "429", 60
    reason_with("429", source)
    requests = hub.requests
    time.sleep(0.3)
    assert hub.requests == requests


def test_a_server_without_ranges_is_read_once_and_survives_a_cut(hub, one_file, reader, trained):
    hub.ranges = False
    hub.bytes_by_file.clear()
    assert np.array_equal(take(reader(one_file), 100, 16), trained[:204_800])
    ((path, served),) = hub.bytes_by_file.items()
    assert served == len(next(iter(hub.commits.values()))[path])
    hub.fault, source = "cut", reader(one_file, "b")
    batches = reason_with("broke", source)
    hub.fault = None
    got = np.concatenate([*batches, take(source, 100, 12)])
    assert np.array_equal(got, trained[: len(got)])


def test_a_file_that_changes_is_noticed(hub, from_urls, reader):
    source = reader(from_urls(hub.add_file("a.txt", b"a" * 3_000_000)))
    source.read(8)
    hub.add_file("a.txt", b"b" * 3_000_000)
    tokens = take(source, 1000, 20)
    assert ["changed" in note for note in source.pop_notes()] == [True]
    assert tokens[-1] == ord("b")


def test_a_malformed_file_is_skipped_unless_all_are(hub, from_urls, reader):
    good = json_lines(document(0, row) for row in range(200))
    corpus = from_urls(hub.add_file("a.jsonl", good), hub.add_file("b.jsonl.gz", b"not packed"))
    source = reader(corpus)
    take(source, 100, 10)
    assert ["b.jsonl.gz" in note for note in source.pop_notes()] == [True]
    hub.add_file("a.jsonl", b"{oops\n")
    with pytest.raises(Failure, match="Every file"):
        reader(corpus, "b").read(1)


def test_a_file_that_is_gone_is_a_failure(hub, from_urls, reader):
    source = reader(from_urls(hub.add_file("a.txt", b"word " * 1000)))
    hub.files.clear()
    with pytest.raises(Failure, match=r"a\.txt.*404"):
        reason_with("never", source)


def test_a_stall_holds_up_neither_waiting_nor_closing(hub, one_file, reader, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT_SECONDS", 120)
    hub.fault, source = "stall", reader(one_file)
    began = time.monotonic()
    assert all(source.waiting(8).startswith("waiting: for data") for _ in range(3))
    source.close()
    assert time.monotonic() - began < web.TIMEOUT_SECONDS
    assert "data-prefetch" not in {thread.name for thread in threading.enumerate()}


def test_a_process_exits_in_the_middle_of_parquet_without_closing(hub, tmp_path):
    hub.add_fineweb(2, 1000)
    script = f"""
from pathlib import Path
from peer.data.stream_corpus import hub_corpus
from peer.data.web import pin_revision
from peer.data.stream_reader import StreamReader
from peer.data.packing import unpack
from peer.data.tokenizer import Tokenizer
name, folder = {FINEWEB!r}, Path({str(tmp_path)!r})
corpus = hub_corpus(name, "sample-10BT", "train", pin_revision(name, None), text_field="text", seq_len=128,
                    tokenizer=Tokenizer(None), cache=folder, on_wait=print)
StreamReader(corpus, 0, "a", folder / "spool").read(8)
"""
    done = subprocess.run([sys.executable, "-c", script], env=hub.environment(tmp_path, "a"), timeout=100)
    assert done.returncode == 0
    assert list(hub.bytes_by_client) == ["a"]


def test_the_spool_keeps_each_byte_once_in_any_order(tmp_path):
    chance, spool = random.Random(0), Spool(tmp_path, "url")
    content, held = chance.randbytes(300), set()
    spool.set_version(FileVersion(size=300))
    for _ in range(25):
        at, size = chance.randrange(270), chance.randrange(1, 30)
        spool.add(at, content[at : at + size])
        held |= set(range(at, at + size))
    for each in (spool, Spool(tmp_path, "url")):
        assert {at for at in range(300) if each.holds(at)} == held
        assert all(content[at:].startswith(each.read(at, 50)) for at in held)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/[0-9]*")) == len(held)


def test_a_bad_chat_in_a_stream_is_left_out_and_costs_no_other(hub, from_urls, reader):
    good = [{"instruction": f"{n}?", "output": "a" * (n % 50 + 1)} for n in range(200)]
    empty = {"instruction": "?", "output": ""}
    tools = {"instruction": "?", "output": "!", "tools": [{"name": "dropped_by_the_template"}]}

    def first_read(name, records):
        url = hub.add_file(f"{name}.jsonl", "".join(json.dumps(each) + "\n" for each in records).encode())
        corpus = from_urls(url)
        return corpus, reader(corpus, name)

    corpus, source = first_read("mixed", [empty, *good[:9], tools, empty, *good[9:]])
    assert np.array_equal(corpus.validation()[:8], first_read("clean", good)[0].validation()[:8])
    source.read(200)
    assert (
        "Left out a record that cannot be trained on (1 so far). mixed.jsonl, line" in source.pop_notes()[0]
    )
    for name, records, cause in [("empty", [empty] * 3, "is empty"), ("tools", [tools] * 99, "template")]:
        with pytest.raises(BadInput, match=cause):
            first_read(name, records)


def test_a_stream_with_more_bad_chats_than_good_ones_gives_the_good(hub, from_urls, reader):
    records = [{"prompt": f"{n}?", "completion": "Yes.", "label": n % 3 == 0} for n in range(600)]
    mixed, clean = (
        from_urls(hub.add_file(name, "".join(json.dumps(each) + "\n" for each in some).encode()))
        for name, some in [("mixed.jsonl", records), ("clean.jsonl", records[::3])]
    )
    assert np.array_equal(reader(mixed).read(20), reader(clean, "b").read(20))


def test_a_bad_row_that_is_a_whole_part_of_a_parquet_file_is_left_out(hub, from_urls, reader, monkeypatch):
    monkeypatch.setattr("peer.data.stream_corpus.MIN_PARTS", 64)
    monkeypatch.setattr("peer.data.stream_corpus.SMALL_BYTES", 10**6)

    def corpus_of(name, answers):
        pq.write_table(pa.table({"question": ["?"] * len(answers), "answer": answers}), out := io.BytesIO())
        return from_urls(hub.add_file(name, out.getvalue()))

    source = reader(corpus_of("some.parquet", ["!"] * 20 + [""] + ["!"] * 20))
    source.read(80)
    (note,) = source.pop_notes()
    assert "Left out a record that cannot be trained on (1 so far). some.parquet, row 21" in note
    with pytest.raises(BadInput, match=r"all\.parquet, row 1: field 'answer' is empty"):
        corpus_of("all.parquet", [""] * 40)


def test_streamed_questions_and_answers_are_the_chats_of_their_messages(hub, from_urls, reader):
    pairs = [(f"{n}?", "a" * (n % 50 + 1)) for n in range(200)]
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
    chats = hub.add_file("a.jsonl", "".join(json.dumps({"messages": each}) + "\n" for each in turns).encode())
    table = hub.add_file("b.csv", "".join(f"{q};{a}\n" for q, a in [("Frage", "Antwort"), *pairs]).encode())
    named = from_urls(table, chat_fields=("Frage", "Antwort"))
    assert np.array_equal(reader(named).read(20), reader(from_urls(chats), "b").read(20))
    assert named.digest != from_urls(table, chat_fields=("Antwort", "Frage")).digest


@pytest.mark.parametrize("chats", [False, True], ids=["documents", "chats"])
def test_streamed_texts_end_at_boundaries_in_a_run_that_masks_them(hub, from_urls, reader, chats):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * 2
    record, ends = ({"messages": turns}, 2) if chats else ({"text": "a<|endoftext|>b"}, 1)
    url = hub.add_file("texts.jsonl", (json.dumps(record) + "\n").encode() * 200)
    joined, masked = (from_urls(url, packing=packing) for packing in (None, "masked"))
    for read in (lambda corpus: corpus.validation(), lambda corpus: reader(corpus, str(id(corpus))).read(4)):
        plain, (ids, learnt, boundaries) = unpack(read(joined)), unpack(read(masked))
        assert np.array_equal(ids, plain.token_ids)
        assert np.array_equal(learnt, plain.learnt)
        assert np.array_equal(
            np.flatnonzero(learnt & boundaries), np.flatnonzero(learnt & (ids == 256))[ends - 1 :: ends]
        )
        assert boundaries.any()
        assert not plain.boundaries.any()


def test_streamed_chats_stay_whole_and_resume_exactly(hub, from_urls, reader):
    turns = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "a" * (n % 50 + 1)}]
        for n in range(600)
    ]
    corpus = from_urls(
        hub.add_file("chats.jsonl", "".join(json.dumps({"messages": each}) + "\n" for each in turns).encode())
    )
    first = reader(corpus)
    sequences, position = first.read(40), first.position()
    assert corpus.chats
    for sequence in (*corpus.validation(), *sequences):
        text = "".join(chr(~each) if each < 0 else chr(each).upper() for each in sequence)
        assert re.fullmatch("(User:\\n\\d+\\?\\nAssistant:\\nA+\u0100)+\u0100*", text)
    again = reader(corpus, "b")
    again.restore(position)
    assert first.epochs == 0
    assert np.array_equal(again.read(20), first.read(20))
    first.read(200)
    assert first.epochs >= 1
