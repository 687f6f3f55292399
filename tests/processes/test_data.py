"""Real peers on users' own files, on shared text and on tokenizers that only the founder has."""

import csv
import gzip
import json
import shutil
from collections import Counter

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from peer.report.metrics import read_metrics
from tests.data.streams.hub import C4, FINEWEB, StandIn, document
from tests.processes import faults
from tests.processes.lab import assert_one_history, spec, together, until

DOCUMENTS = [f"Entry {i}, café NA 007:\nthe secret word is number {i * i}." for i in range(1500)]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "clean.jsonl"
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in DOCUMENTS))
    return path


def own_cache(lab, name):
    """As on another machine."""
    return {"environment": {"XDG_CACHE_HOME": str(lab.root / f"cache-{name}")}}


def units_of(folder, kind, rounds=None):
    events = [event for event in read_metrics(folder / "metrics.jsonl") if event["event"] == "data"]
    return [
        unit
        for event in events
        if rounds is None or event["round"] in rounds
        for run in event[kind]
        for unit in range(*run)
    ]


def dealt_and_counted(peers):
    """No commit records what a peer began in a round that it missed or left, so that may be dealt again."""
    counted = {peer: {event["round"] for event in peer.events("round") if event["tokens"]} for peer in peers}
    return [unit for peer in peers for unit in units_of(peer.folder, "dealt", counted[peer])]


def test_files_as_people_save_them_train_to_the_same_bits(lab, text):
    excel = lab.root / "My Notes [final].CSV"
    with excel.open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("id", "Text"), *enumerate(DOCUMENTS)])
    packed = lab.root / "notes.jsonl.gz"
    packed.write_bytes(gzip.compress(b"\xef\xbb\xbf" + text.read_bytes().replace(b"\n", b"\r\n\r\n")))
    peers = [
        lab.founder(f"p{i}", *spec(rounds=3), "--data", path) for i, path in enumerate([text, excel, packed])
    ]
    for peer in peers:
        peer.wait()
    assert len({peer.events("round")[-1]["state_hash"] for peer in peers}) == 1


def test_no_dealt_unit_repeats_among_four_peers_even_through_a_kill(lab):
    lab.hurry()
    peers = lab.swarm(
        4, spec(swarm__min_peers=3, swarm__grace_seconds=600), lambda i: [faults.slow_steps(0.02)]
    )
    together(peers, after=10)
    steady = Counter(unit for peer in peers for unit in units_of(peer.folder, "dealt"))
    assert len(steady) > 100
    assert max(steady.values()) == 1

    peers[1].kill()
    peers[1] = lab.peer("p1")
    together(peers, after=peers[0].round + 5)
    dealt = Counter(unit for peer in peers for unit in units_of(peer.folder, "dealt"))
    # Only a round that did not count a peer can be dealt again: 4 units at this size.
    uncounted = sum(event["tokens"] == 0 for peer in peers for event in peer.events("round")) + 1
    assert dealt.total() - len(dealt) <= 4 * uncounted


def test_text_leaves_a_machine_only_with_share_data(lab, text):
    founder = lab.founder("a", *spec(), "--data", text)
    assert "--data PATH" in lab.joiner("b", founder, **own_cache(lab, "b")).wait(2)
    for place in ("b", "cache-b"):
        assert not [path for path in (lab.root / place).rglob("*") if path.is_file() and path.stat().st_size]
    assert "--data THEIR_TEXT" in founder.leave()

    founder = lab.peer("a", "--share-data")
    newcomer = lab.joiner("b", founder, **own_cache(lab, "b"))
    event = together([founder, newcomer], after=founder.round + 1)
    assert "THEIR_TEXT" not in founder.output
    corpora = {peer.await_event("data", round=event["round"])["corpus"] for peer in (founder, newcomer)}
    assert corpora == {path.name for path in (newcomer.folder / "corpus").iterdir()}

    # Having fetched the text, it keeps it, and does not pass it on unasked.
    founder.leave()
    newcomer.leave()
    newcomer = lab.peer("b", **own_cache(lab, "b"))
    assert "none of them shares" in lab.joiner("c", newcomer, **own_cache(lab, "c")).wait(2)


def test_a_run_that_will_read_its_text_many_times_says_so(lab, text):
    long, short = (lab.founder(f"r{rounds}", *spec(rounds=rounds), "--data", text) for rounds in (3000, 3))
    assert "times over" in long.await_event("notice", kind="epochs")["message"]
    assert "times over" not in short.wait()


def test_a_tokenizer_from_the_founders_folder_reaches_newcomers_and_exports(lab, text):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        DOCUMENTS, trainers.BpeTrainer(vocab_size=400, special_tokens=["</s>"], initial_alphabet=alphabet)
    )
    folder = lab.root / "private name"
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)

    flags = [*spec(tokenizer=folder), "--data", text, "--share-data"]
    founder = lab.founder("a", *flags)
    founder.await_event("start")
    founder.leave()
    founder = lab.founder("a", *flags)  # The same command resumes.
    founder.await_event("adopt", reason="resume")
    shutil.rmtree(folder)
    newcomer = lab.joiner("b", founder, **own_cache(lab, "b"))
    together([founder, newcomer])
    assert "private name" not in (newcomer.folder / "run.json").read_text()

    for name, source in [
        ("near", ["--dir", newcomer.folder]),
        ("far", ["--initial-peers", newcomer.address]),
    ]:
        lab.command("peer.export", *source, "--out", lab.root / name).wait()
        tokenizer = AutoTokenizer.from_pretrained(lab.root / name, local_files_only=True)
        assert tokenizer(DOCUMENTS[5]).input_ids == backend.encode(DOCUMENTS[5]).ids
        assert AutoModelForCausalLM.from_pretrained(lab.root / name).config.vocab_size == 400


@pytest.mark.early
@pytest.mark.parametrize("dataset", [C4, pytest.param(FINEWEB, marks=pytest.mark.slow)])
def test_a_swarm_streams_a_pinned_data_set_through_an_outage(lab, dataset):
    with StandIn() as hub:
        add = hub.add_c4 if dataset == C4 else hub.add_fineweb
        pinned = add(400, 20)
        flags = spec(
            data__source="hub", data__dataset=dataset, data__subset="en" if dataset == C4 else "sample-10BT"
        )
        founder = lab.founder("a", *flags, sabotage=[faults.slow_steps(0.05)], **lab.using(hub, "a"))
        founder.await_event("round")
        add(3, 5)  # The main branch moves on.
        peers = [founder, lab.joiner("b", founder, **lab.using(hub, "b"))]
        together(peers)
        assert pinned in (peers[1].folder / "run.json").read_text()

        hub.fault = "429"
        lab.hurry()
        until(lambda: all("waiting: for data" in peer.output for peer in peers), "the buffers to run dry")
        hub.fault = None
        together(peers, after=founder.round + 5)
        until(lambda: len(dealt_and_counted(peers)) > 2, "more units")
        for peer in peers:
            peer.leave()
    dealt = dealt_and_counted(peers)
    assert len(set(dealt)) == len(dealt)
    assert {e["val_loss"] for peer in peers for e in peer.events("eval", round=0)} == {
        founder.events("eval")[0]["val_loss"]
    }
    assert_one_history(peers)


def test_a_runs_urls_lead_into_a_volunteers_network_only_if_allowed(lab):
    with StandIn() as web:
        urls = [
            web.add_file(f"{i}.txt", " ".join(document(i, row) for row in range(400)).encode())
            for i in range(3)
        ]
        founder = lab.founder(
            "a", *spec(data__source="urls", data__urls=json.dumps(urls)), "--allow-private-urls"
        )
        founder.await_event("round")
        assert "--allow-private-urls" in lab.joiner("b", founder, **own_cache(lab, "b")).wait(2)
        together([founder, lab.joiner("b", founder, "--allow-private-urls", **own_cache(lab, "b"))])
