"""Tunes three experts from one real model, joins them with `peer.merge`, and judges all with transformers.

The tests use tiny random models, which show that a mixture computes what it should, but not that it is any
good. Each stage leaves its result in `--out`, and is skipped if that is there, so a check can be continued.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from peer.data.files import builtin_files
from scripts.common.swarms import config_flags, new_lab

BASE = "HuggingFaceTB/SmolLM2-135M"
SHORT = {
    "model.pretrained": BASE,
    "data.seq_len": 256,
    "data.max_epochs": 1,
    "eval.every_rounds": 1000,
}
# Each kind of text is tuned and exported in another way: the changes to the spec, and peer.export's flags.
KINDS = {
    "code": ({"model.lora": "null"}, []),
    "manual": ({}, []),
    "german": ({}, ["--adapter"]),
}
PASSAGE = 800  # characters
TRAINED, HELD_OUT = 120, 30  # passages of each kind

JUDGE = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
logging.set_verbosity_error()
logging.disable_progress_bar()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
tokenizer, losses = AutoTokenizer.from_pretrained(sys.argv[1]), {}
for kind, texts in json.load(sys.stdin).items():
    batches = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    with torch.no_grad():
        losses[kind] = [(model(ids, labels=ids).loss.item(), ids.numel() - 1) for ids in batches]
print(json.dumps(losses))
assert "peer" not in sys.modules
"""


def three_experts(out: Path, docs: Path, german: Path) -> bool:
    """Three experts are tuned apart and merged, and the mixture must beat their average.

    The texts are Python's source, its manual and German quotations, which Debian has in python3.11-doc and
    fortunes-de. On held-out text, the mixture must beat the base on each kind, and the plain average over all
    three. It downloads 270 MB, and takes about 30 CPU minutes.
    """
    for path, package in ((docs / "_sources", "python3.11-doc"), (german, "fortunes-de")):
        if not path.exists():
            raise argparse.ArgumentError(None, f"{path} is missing. Install Debian's {package}")
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    unseen = {}
    for kind, passages in texts(docs, german).items():
        chosen = random.Random(0).sample(passages, TRAINED + HELD_OUT)
        unseen[kind] = chosen[TRAINED:]
        if not (out / kind).exists():
            tune(out, kind, chosen[:TRAINED])

    for method in ("average", "moe"):
        if not (out / method).exists():
            merge(out, method)
    models = {"base": BASE} | {name: out / name for name in (*KINDS, "average", "moe")}
    losses = {name: judge(model, unseen, out / f"losses-{name}.json") for name, model in models.items()}
    print(f"\n| Model | {' | '.join(KINDS)} | Mean |\n|---|{'---|' * (len(KINDS) + 1)}")
    for name, row in losses.items():
        print(f"| {name} | {' | '.join(f'{each:.3f}' for each in (*row, sum(row) / len(row)))} |")
    beats_base = all(ours < base for ours, base in zip(losses["moe"], losses["base"], strict=True))
    passed = beats_base and sum(losses["moe"]) < sum(losses["average"])
    print("passed" if passed else "failed")
    return passed


def texts(docs: Path, german: Path) -> dict[str, list[str]]:
    """Passages of each kind. No two are from one file, and no two share a quotation."""

    def middles(paths: list[Path]) -> list[str]:
        files = (path.read_text("utf-8", "replace") for path in paths)
        halves = (text[len(text) // 2 :].partition("\n")[2] for text in files if len(text) > 8 * PASSAGE)
        return [half[:PASSAGE] for half in halves]

    quotations = sorted(set(german.read_text("utf-8").split("\n%\n")))
    random.Random(0).shuffle(quotations)
    return {
        # The codecs are long tables that all look alike.
        "code": middles([path for path in builtin_files().paths if path.parent.name != "encodings"]),
        "manual": middles(sorted((docs / "_sources").rglob("*.rst.txt"))),
        "german": ["\n\n".join(quotations[at : at + 4])[:PASSAGE] for at in range(0, len(quotations), 4)],
    }


def tune(out: Path, kind: str, passages: list[str]) -> None:
    """One peer trains alone, and `peer.export` writes its model."""
    data, (keys, export_flags) = out / f"{kind}.jsonl", KINDS[kind]
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages), "utf-8")
    with new_lab(slow=True) as lab:
        # Validation plays no part here, so it is cut to one sequence.
        (short := lab.root / "short.txt").write_text(passages[0][:200], "utf-8")
        # The Hub's cache stays the user's own, so that the model is downloaded once.
        online = {"environment": {"HF_HUB_OFFLINE": "0", "HF_HOME": HF_HOME}, "fresh": True}
        flags = config_flags("finetune", SHORT | keys)
        peer = lab.founder(kind, *flags, "--data", data, "--eval-data", short, **online)
        peer.wait()
        print(f"{kind}: tuned on {peer.events('round')[-1]['total_tokens']:,} tokens", flush=True)
        lab.command("peer.export", "--dir", peer.folder, "--out", out / kind, *export_flags, **online).wait()


def merge(out: Path, method: str) -> None:
    """Runs `peer.merge`, and prints its time and its peak memory."""
    experts = [f"--expert={out / kind}={out / kind}.jsonl" for kind in KINDS]
    command = [sys.executable, "-m", "peer.merge", *experts, f"--out={out / method}", f"--method={method}"]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        process = subprocess.Popen(command, env=os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME})
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    print(
        f"{method}: {time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU, "
        f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB of memory at the peak",
        flush=True,
    )


def judge(model: Path | str, unseen: dict[str, list[str]], kept: Path) -> list[float]:
    """The loss on each kind, in nats a token. `kept` has that of each passage."""
    if not kept.exists():
        command = [sys.executable, "-I", "-c", JUDGE, str(model)]
        kept.write_bytes(subprocess.check_output(command, input=json.dumps(unseen).encode()))
    return [
        sum(loss * tokens for loss, tokens in passages) / sum(tokens for _, tokens in passages)
        for passages in json.loads(kept.read_bytes()).values()
    ]
