"""What a club does with its model: `peer.eval`, `peer.chat` and `peer.export --push`."""

import io
import json
import sys

import pytest
import torch
from transformers import AutoTokenizer

from peer import chat
from peer import eval as evaluate
from peer.runtime import inference
from tests.data.streams.hub import StandIn
from tests.model.folders import CLOSE, files_of, reference, save_model
from tests.processes import faults
from tests.processes.lab import Lab
from tests.processes.owner import invite
from tests.processes.test_finetuning import ANSWER, QUESTION, exported, tuning, write


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A lab with the folders `base`, `ann` and `model`, and `chats.jsonl`, whose one answer was learnt."""
    with Lab(tmp_path_factory.mktemp("tuned"), [faults.validate_on(2048)]) as lab:
        flags = tuning(
            save_model(lab.root / "base"), model__lora="null", inner__lr=0.02, inner__steps=20, rounds=5
        )
        lab.founder("ann", *flags, "--data", write(lab.root / "chats.jsonl", chats=100)).wait()
        exported(lab, "model", "--dir", lab.root / "ann")
        yield lab


@pytest.fixture
def run(tuned, capsys, monkeypatch):
    def run(command, *flags, typed=b"", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        assert command.main([*flags, "--device=cpu", "--threads=1"]) == status
        return capsys.readouterr()

    monkeypatch.chdir(tuned.root)
    monkeypatch.setenv("XDG_CACHE_HOME", tuned.environment["XDG_CACHE_HOME"])
    return run


@torch.no_grad()
def loss_of_answer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    answer = tokenizer.encode(ANSWER + CLOSE)
    labels = torch.tensor([[-100] * len(asked) + answer])
    return reference(folder)(torch.tensor([asked + answer]), labels=labels).loss.item()


def test_eval_gives_both_losses_and_answers_for_a_file_of_one_chat(run, tuned):
    write(tuned.root / "one.jsonl", chats=1)
    result = json.loads(run(evaluate, "--dir=ann", "--data=one.jsonl", "--json").out)
    expected = pytest.approx([loss_of_answer("base"), loss_of_answer("model")], abs=1e-3)
    assert [result["start_loss"], result["loss"]] == expected
    (answer,) = result["answers"]
    assert (answer["question"], answer["expected"], answer["answer"]) == ("Who?", ANSWER, ANSWER)
    assert answer["matches"]
    assert answer["start_answer"] != ANSWER

    printed = run(evaluate, "--model=model", "--data=chats.jsonl", "--answers=2")
    assert printed.out.count(f"Expected  {ANSWER}\nAfter     {ANSWER}\n") == 2
    assert "The files have 100 chats" in printed.out
    assert f"After     {result['loss']:.3f}" in printed.out
    assert "start is left out" in printed.err


def test_eval_reads_a_tables_columns_and_plain_text(run, tuned):
    (tuned.root / "table.csv").write_text("Q,A\r\nWho?,Nobody\r\n", encoding="utf-8-sig")
    columns = "--set=data.prompt_field=Q", "--set=data.response_field=A"
    result = json.loads(run(evaluate, "--dir=ann", "--data=table.csv", "--json", *columns).out)
    assert [(each["expected"], each["matches"]) for each in result["answers"]] == [("Nobody", False)]
    (tuned.root / "note.txt").write_text("A short note.")
    result = json.loads(
        run(evaluate, "--dir=ann", "--round=0", "--data=note.txt", "--json", "--frozen-dtype=nf4").out
    )
    assert (result["answers"], result["loss"]) == ([], result["start_loss"])


@pytest.mark.parametrize("where", ["--dir=ann", "--model=model"])
def test_chat_answers_each_line_and_keeps_as_much_history_as_fits(run, monkeypatch, where):
    prompts, generate = [], inference.generate
    monkeypatch.setattr(
        inference, "generate", lambda m, ids, *rest: prompts.append(ids) or generate(m, ids, *rest)
    )
    replies = run(chat, where, "--max-tokens=20", typed=b"\xef\xbb\xbfWho?\r\n\n" + b"Who?\n" * 8).out
    assert replies.startswith(f"{ANSWER}\n")
    turns = [*QUESTION, {"role": "assistant", "content": ANSWER}, *QUESTION]
    tokenizer = AutoTokenizer.from_pretrained("model")
    assert prompts[1] == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert len(prompts) == 9
    assert max(map(len, prompts)) <= 128 - 20


def test_a_reply_comes_in_pieces(run, monkeypatch):
    pieces = []
    monkeypatch.setattr(chat.SafeStream, "write", lambda _, text: pieces.append(text))
    run(chat, "--model=model", typed=b"Who?")
    assert "".join(pieces).endswith(f"{ANSWER}\n")
    assert "café" in pieces


def test_chat_takes_the_model_from_a_running_peer(run, tuned):
    holder = tuned.peer("ann", "--no-train")
    assert (
        run(
            chat, "--initial-peers", holder.address, "--invite", invite(tuned, holder, "bo"), typed=b"Who?"
        ).out
        == f"{ANSWER}\n"
    )
    holder.leave()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "one of --dir, --model"),
        (["--dir=ann", "--model=model"], "one of --dir, --model"),
        (["--model=model", "--round=1"], "needs a peer's --dir"),
        (["--model=ann"], "Give it as --dir"),
        (["--model=nowhere"], "is not a folder"),
        (["--dir=model"], "holds no run"),
        (["--dir=ann", "--round=77"], "can't give round 77"),
    ],
)
def test_a_wrong_place_is_explained(run, flags, said):
    assert said in run(chat, *flags, status=2).err


def test_a_push_is_private_unless_asked_and_sends_only_the_export(tuned):
    with StandIn() as hub:

        def push(name, *flags, status=0, **variables):
            options = tuned.using(hub, "ann")
            options["environment"] |= variables
            return tuned.command(
                "peer.export", "--dir", tuned.root / "ann", "--push", name, *flags, **options
            ).wait(status)

        def stored(name):
            return {path: data for path, data in hub.commits[name, hub.main[name]].items() if path[0] != "."}

        out = exported(tuned, "pushed", "--dir", tuned.root / "ann")
        export = {name: data for name, data in files_of(out).items() if name[0] != "."}
        (out / "diary.txt").write_text("Not for the Hub.")
        assert "which is private" in push("club/tiny", "--out", out)
        assert (stored("club/tiny"), hub.private) == (export, {"club/tiny"})
        assert "Modelfile" in export

        hub.add(
            "club/tiny",
            {"model-00001-of-00002.safetensors": b"old", "models/v1/model.safetensors": b"theirs"},
        )
        assert "which is public" in push("club/tiny", "--public")
        assert (stored("club/tiny"), hub.private) == (
            export | {"models/v1/model.safetensors": b"theirs"},
            set(),
        )

        hub.add("club/open", {"README.md": b""})
        assert "is public, so nothing was sent" in push("club/open", status=2)
        assert stored("club/open") == {"README.md": b""}
        hub.read_only.add("others/tiny")
        assert "does not let you write" in push("others/tiny", status=2)
        assert "hf auth login" in push("club/tiny", status=2, HF_TOKEN="")
        assert "OWNER/NAME" in push("tiny", status=2)
