"""Real peers tune tiny pretrained models, and transformers and peft alone load what they export."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer.data.corpus import open_corpus
from peer.data.tokenizer import Tokenizer
from peer.model.files import unpack
from tests.data.streams.hub import StandIn
from tests.model.folders import CLOSE, files_of, logits_of, reference, save_model
from tests.outer.samples import (
    encoding_of,
)
from tests.processes import faults
from tests.processes.lab import assert_one_history, spec, until
from tests.processes.owner import invite

QUESTION = [{"role": "user", "content": "Who?"}]
ANSWER = "Line 7: café"
SHORT = {
    "data.seq_len": 64,
    "inner.steps": 4,
    "inner.batch_size": 4,
    "inner.lr": 4e-3,
    "inner.warmup_steps": 0,
    "data.max_epochs": "null",
}


def tuning(model, **keys):
    keys = (
        SHORT | {"model.pretrained": model} | {key.replace("__", "."): value for key, value in keys.items()}
    )
    return ["--config=finetune", *(f"--set={key}={value}" for key, value in keys.items())]


def write(path, chats=0, texts=0):
    records = [{"messages": [*QUESTION, {"role": "assistant", "content": ANSWER}]}] * chats
    records += [{"text": f"Line {n}: it's “quoted” in {path.stem}."} for n in range(texts)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def exported(lab, name, *flags):
    lab.command("peer.export", *flags, "--out", lab.root / name).wait()
    return lab.root / name


@torch.no_grad()
def loss_of(folder, text="Line 999: it's “quoted” in data."):
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    return reference(folder)(ids, labels=ids).loss.item()


def answer_of(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ask = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**ask, max_new_tokens=40)
    return tokenizer.decode(tokens[0, ask["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    ("family", "lora", "optimizer"),
    [
        ("llama", "null", "adamw"),
        ("gpt2", "{}", "adamw"),
        ("qwen3", "{}", "muon"),
        ("mixtral", "{}", "adamw"),
        ("glm4_moe", "null", "muon"),
    ],
)
def test_each_family_trains_resumes_to_the_same_bits_and_exports(lab, family, lora, optimizer):
    base = save_model(lab.root / "base", family)
    flags = [
        *tuning(base, model__lora=lora, rounds=3, inner__optimizer=optimizer),
        "--data",
        write(lab.root / "data.jsonl", 20, 60),
    ]
    steady = lab.founder("steady", *flags)
    stopped = lab.founder("stopped", *flags, sabotage=[faults.signal_at(2, 2, 15)])
    stopped.wait()
    assert stopped.round == 1
    before = loss_of(base)
    steady.wait()
    shutil.rmtree(base)  # A peer's folder has all that it needs.
    resumed = lab.peer("stopped")
    resumed.wait()
    assert resumed.events("round")[-1]["state_hash"] == steady.events("round", round=3)[0]["state_hash"]

    model = exported(lab, "model", "--dir", resumed.folder)
    _, report = AutoModelForCausalLM.from_pretrained(model, output_loading_info=True)
    assert not any(report.values())
    assert {each.dtype for each in load_file(model / "model.safetensors").values()} == {torch.float32}
    assert loss_of(model) < before - 0.02


def test_friends_tune_adapters_for_a_model_that_only_the_founder_has(lab):
    base = save_model(lab.root / "base", hidden_size=128, intermediate_size=256)
    (base / "LICENSE").write_text("Share alike.")
    flags = tuning(base, rounds=1000, swarm__min_peers=2, eval__prompts="Who?")
    ann = lab.founder("ann", *flags, "--name=Ann", "--data", write(lab.root / "ann.jsonl", chats=40))
    ann.await_event("start")
    base = base.rename(lab.root / "elsewhere")
    invited = ["--invite", invite(lab, ann, "bo")]
    bo = lab.joiner("bo", ann, *invited, "--name=[Bo](x)|", "--data", write(lab.root / "bo.jsonl", texts=60))
    until(lambda: bo.round >= 9, "a checkpoint after the first")
    bo.leave()  # which stops the run, for want of min_peers
    merged = exported(lab, "merged", "--initial-peers", ann.address, *invited, "--contributors")
    ann.leave()
    assert_one_history([ann, bo])
    assert (bo.folder / "frozen.safetensors").read_bytes() == (ann.folder / "frozen.safetensors").read_bytes()

    assert (merged / "LICENSE").read_text() == "Share alike."
    assert unpack((bo.folder / "base-files.safetensors").read_bytes())["LICENSE"] == b"Share alike."

    adapter = exported(lab, "adapter", "--dir", ann.folder, "--adapter")
    assert not (adapter / "model.safetensors").exists()
    with_adapter = logits_of(PeftModel.from_pretrained(reference(base), adapter))
    torch.testing.assert_close(with_adapter, logits_of(reference(merged)), atol=1e-4, rtol=1e-4)
    assert (with_adapter - logits_of(reference(base))).abs().max() > 0.1

    values = sum(each.numel() for each in load_file(adapter / "adapter_model.safetensors").values())
    for event in ann.events("round")[1:-1] + bo.events("round")[1:-1]:
        assert event["bytes_sent"] + event["bytes_received"] < 2 * encoding_of("int8", values).nbytes + 20_000
    assert max(path.stat().st_size for path in (bo.folder / "checkpoints").iterdir()) < 8 * values + 20_000

    # A sequence holds two of Ann's chats, and only the answers weigh.
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert {event["tokens"] for event in ann.events("round")} == {
        4 * 4 * 2 * len(tokenizer.encode(ANSWER + CLOSE))
    }
    assert {event["tokens"] for event in bo.events("round")} == {4 * 4 * 64}
    rounds, card = ann.events("round"), (merged / "README.md").read_text()
    assert f"| Ann | `{ann.id}` | {sum(event['tokens'] for event in rounds):,} |" in card
    assert f"| \\[Bo\\](x)\\| | `{bo.id}` | {len(rounds) * 4 * 4 * 64:,} |" in card
    assert f"| 0 | {ann.events('eval', round=0)[0]['val_loss']:.4f} |" in card
    assert "r: 16" in card
    assert str(lab.root) not in card + (adapter / "adapter_config.json").read_text()
    assert ann.events("sample", round=0, prompt="Who?")
    assert "sample at round 1: Who? -> " in bo.output


def test_a_model_from_the_hub_learns_to_answer_and_stops_after_its_epochs(lab):
    data = write(lab.root / "chats.jsonl", chats=100)
    flags = tuning(
        "club/tiny",
        model__lora="null",
        inner__lr=0.02,
        inner__steps=10,
        data__max_epochs=8,
        swarm__min_peers=2,
        eval__prompts="Who?",
    )
    with StandIn() as hub:
        commit = hub.add("club/tiny", files_of(save_model(lab.root / "base")))
        ann = lab.founder("ann", *flags, "--data", data, "--share-data", **lab.using(hub, "ann"))
        bo = lab.joiner("bo", ann, "--invite", invite(lab, ann, "bo"))
        for peer in (ann, bo):
            peer.wait()
    assert_one_history([ann, bo])
    assert "may wreck" in ann.output

    corpus = open_corpus(
        [str(data)],
        "utf-8",
        64,
        lab.root / "c",
        tokenizer=Tokenizer((ann.folder / "tokenizer.json").read_bytes()),
    )
    last = bo.events("round")[-1]
    read = last["total_tokens"] / sum((corpus.unit(unit) >= 0).sum() for unit in range(corpus.units))
    assert 8 <= read == pytest.approx(last["epochs"])
    assert read < 8 + 2 * 4 / corpus.trained  # less than a step of each peer over

    model = exported(lab, "model", "--dir", bo.folder)
    assert answer_of(model) == ANSWER + CLOSE
    assert bo.events("sample")[-1]["text"] == ANSWER
    assert f"revision: {commit}" in (model / "README.md").read_text().replace("'", "")


def test_a_friend_with_little_text_neither_ends_the_run_nor_repeats_much(lab):
    flags = [*spec(data__max_epochs=1, swarm__min_peers=2, swarm__grace_seconds=60), "--data"]
    ann = lab.founder("ann", *flags, write(lab.root / "much.jsonl", texts=80))
    bo = lab.joiner("bo", ann, "--data", write(lab.root / "few.jsonl", texts=12))
    for peer in (ann, bo):
        peer.wait()
    assert ann.events("round")[-2]["epochs"] < 1 <= ann.events("round")[-1]["epochs"] < 1.1
    late = [event["tokens"] for event in bo.events("round")[2:]]
    assert len(late) > 1
    assert set(late) == {4 * 32}


def test_a_new_model_learns_chats_and_any_kept_round_or_the_best_can_be_exported(lab):
    flags = spec(rounds=20, data__seq_len=40, inner__steps=6, inner__lr=0.02, eval__every_rounds=1)
    data = write(lab.root / "chats.jsonl", chats=40)
    peer = lab.founder(
        "p",
        *flags,
        "--data",
        data,
        "--keep-checkpoints=1",
        "--older-checkpoints-gb=0",
        sabotage=[faults.spoil_weights(-1.5, range(12, 21))],
    )
    peer.wait()
    best = min(peer.events("eval"), key=lambda event: event["val_loss"])
    assert 8 < best["round"] < 16
    assert [path.name[:12] for path in sorted((peer.folder / "checkpoints").iterdir())] == [
        "round-000008",
        "round-000016",
        "round-000020",
    ]

    def export(*flags, status=0):
        return lab.command("peer.export", "--dir", peer.folder, "--out", lab.root / "model", *flags).wait(
            status
        )

    assert f"lowest at round {best['round']}" in export()
    assert f"It holds: 8 to {best['round']}, 16 to 20" in export("--round=3", status=2)
    assert "no adapter" in export("--adapter", status=2)
    for flag, round in [("17", 17), ("best", best["round"])]:
        assert (
            f"round {round} of tiny (state {peer.events('round', round=round)[0]['state_hash'][:12]})"
            in export("--round", flag)
        )
    assert answer_of(lab.root / "model") == ANSWER + "<|endoftext|>"


def test_bad_input_exits_with_status_2_and_founds_nothing(lab):
    base, data = save_model(lab.root / "base"), write(lab.root / "data.jsonl", chats=40)
    (lab.root / "bad.jsonl").write_text('{"messages": [{"role": "robot", "content": "Hi"}]}')
    for flags, cause in [
        (tuning(base), "--data PATH"),
        ([*tuning(base, model__lora__target_modules="nothing"), "--data", data], "matches no layer"),
        ([*tuning(base), "--data", data, lab.root / "bad.jsonl"], "bad.jsonl, line 1 (record 1), turn 1"),
    ]:
        assert cause in lab.founder("p", *flags).wait(2)
        assert [path.name for path in (lab.root / "p").iterdir() if path.name != "lock"] == []


def test_a_founder_without_a_first_checkpoint_never_starts_from_random_weights(lab):
    base = save_model(lab.root / "base")
    flags = [*tuning(base, model__lora="null", rounds=1), "--data", write(lab.root / "data.jsonl", texts=60)]
    (first := lab.founder("p", *flags)).wait()
    initial = first.events("adopt")[0]["state_hash"]
    for name in ("checkpoints", "log"):  # as if it had been killed before writing them
        shutil.rmtree(first.folder / name)
    assert "model.pretrained=FOLDER" in lab.peer("p").wait(2)
    (again := lab.founder("p", *flags)).wait()
    assert again.events("adopt")[0]["state_hash"] == initial
