"""Fine-tunes real models from the Hugging Face Hub, and judges the exports with transformers alone.

The tests use tiny random models, which cannot show that a model learns anything of use. These checks can.
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peer.model  # noqa: F401  It must load before transformers does.

# isort: split
import numpy as np
import torch
from huggingface_hub import constants
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.spec import OuterSpec
from peer.data.conversations import conversation
from peer.data.packing import SequencePacker
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.model.adapters import next_token_probability
from peer.model.export import TrainingRecord
from peer.outer.encoding import Encoding
from peer.report.display import Display, SafeStream
from peer.runtime.export import export_of
from peer.runtime.launch import complete
from peer.runtime.models import ModelLoader
from scripts.common.swarms import config_flags, new_lab
from tests.processes.lab import Lab, Peer, assert_one_history
from tests.processes.owner import invite

BASE = "HuggingFaceTB/SmolLM2-135M"
CASES = {
    "lora": (BASE, {}),
    "full": ("distilbert/distilgpt2", {"model.lora": "null"}),
}
# The preset, cut down to what a CPU does in minutes.
SHORT = {
    "data.seq_len": 64,
    "data.max_epochs": 1,
    "inner.steps": 5,
    "inner.batch_size": 4,
    "inner.warmup_steps": 2,
    "swarm.min_peers": 2,
}
PARAGRAPHS = 60  # for each peer, and for the judge
MAX_TRAFFIC = 1.1

# For the check of special tokens.
STEPS, SEQ_LEN, MAX_ANSWER, SAMPLES = 40, 96, 16, 10
QUESTIONS = ["What is 31 plus 4?", "What is the capital of France?", "What colour is grass?", "Who are you?"]

JUDGE = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
torch.set_num_threads(1)
logging.set_verbosity_error()
logging.disable_progress_bar()
texts = json.load(sys.stdin)
for name in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(text, return_tensors="pt").input_ids[:, :64] for text in texts]
    with torch.no_grad():
        nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in batches)
    print(nats / sum(ids.numel() - 1 for ids in batches))
assert "peer" not in sys.modules
"""


def two_peers(case: str | None) -> bool:
    """Two peers tune real models, with LoRA and in full. Takes 11 CPU minutes.

    Each peer has its own part of the prose in Python's `help()`, and a third part is kept from both. The
    founder downloads the models. Its friend is cut off from the Hub, so it gets them from the founder.
    """
    failed = []
    for name in [case] if case else CASES:
        with new_lab(slow=True) as lab:
            if not check_case(name, lab):
                failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else "passed")
    return not failed


def paragraphs(parts: int = 3) -> list[list[str]]:
    every = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(each for each in every if 200 < len(each) < 600 and each[0].isupper())
    chosen = random.Random(0).sample(prose, parts * PARAGRAPHS)
    return [chosen[part::parts] for part in range(parts)]


def train(
    lab: Lab, model: str, keys: dict[str, Any], texts: list[list[str]], dtypes: Sequence[str] = ()
) -> list[Peer]:
    """A peer for each text, with the --frozen-dtype at its place."""
    own = []
    for index, part in enumerate(texts):
        (lab.root / f"{index}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in part))
        own.append(
            ["--data", lab.root / f"{index}.jsonl", f"--frozen-dtype={dtypes[index] if dtypes else 'auto'}"]
        )
    flags = config_flags("finetune", {"model.pretrained": model} | SHORT | keys)
    # The cache stays the user's own, so that a model is downloaded once.
    online = {"HF_HUB_OFFLINE": "0", "HF_HOME": constants.HF_HOME}
    peers = [founder := lab.founder("founder", *flags, *own[0], environment=online, fresh=True)]
    for index, flags in enumerate(own[1:]):
        flags += ["--invite", invite(lab, founder, f"friend{index}")]
        peers.append(
            lab.joiner(f"friend{index}", founder, *flags, environment={"HF_HOME": str(lab.root)}, fresh=True)
        )
    for each in peers:
        each.wait()
    assert_one_history(peers)
    return peers


def losses_of(models: list[str], texts: list[str]) -> list[float]:
    judge = [sys.executable, "-I", "-c", JUDGE, *models]
    done = subprocess.run(judge, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True)
    return [float(line) for line in done.stdout.split()]


def frozen_dtypes() -> bool:
    """Peers that hold SmolLM2-135M in fp32, bf16 and nf4 tune one adapter. Takes 6 CPU minutes.

    Three peers in fp32 then do the same, and plain transformers measures both exports on unseen text.
    """
    *texts, unseen = paragraphs(4)
    losses = []
    for dtypes in (["fp32", "bf16", "nf4"], ["fp32"] * 3):
        with new_lab(slow=True) as lab:
            peers = train(lab, BASE, {"swarm.min_peers": 3, "swarm.grace_seconds": 600}, texts, dtypes)
            last = [each.events("round")[-1] for each in peers]
            assert len({event["state_hash"] for event in last}) == 1
            lab.command(
                "peer.export", "--dir", peers[-1].folder, "--out", lab.root / "model", fresh=True
            ).wait()
            before, after = losses_of([BASE, str(lab.root / "model")], unseen)
            print(f"{dtypes}: equal hashes in round {last[0]['round']}; loss {before:.4f} to {after:.4f}")
            losses.append(after)
    return losses[0] < 1.03 * losses[1]


def check_case(case: str, lab: Lab) -> bool:
    (model, keys), (*texts, unseen) = CASES[case], paragraphs()
    peers = train(lab, model, keys, texts)
    rounds = [each.events("round") for each in peers]
    hashes = [events[-1]["state_hash"][:12] for events in rounds]
    tokens = rounds[0][-1]["total_tokens"]
    print(f"{model}, {case}: {len(rounds[0])} rounds, {tokens:,} tokens, state hashes {' and '.join(hashes)}")

    export = ["peer.export", "--dir", peers[1].folder, "--out"]
    lab.command(*export, lab.root / "model", fresh=True).wait()
    before, after = losses_of([model, str(lab.root / "model")], unseen)
    print(f"  loss on unseen text: {before:.3f} before, {after:.3f} after (nats a token)")
    passed = hashes[0] == hashes[1] and after < before

    if case == "lora":
        lab.command(*export, lab.root / "adapter", "--adapter", fresh=True).wait()
        size = sum(
            each.size for each in load_file(lab.root / "adapter" / "adapter_model.safetensors").values()
        )
        cost = Encoding(OuterSpec(), size).nbytes  # 2 (n - 1) / n times that, each way
        # Round 1 also counts the state that the friend fetched to join.
        most = max(max(e["bytes_sent"], e["bytes_received"]) for events in rounds for e in events[1:])
        print(f"  {size:,} adapter parameters, whose all-reduce costs {cost:,} bytes each way")
        print(
            f"  the most that a peer moved one way in a round: {most:,} bytes, {most / cost:.4f} times that"
        )
        passed &= most <= MAX_TRAFFIC * cost
    return passed


def special_tokens() -> bool:
    """LoRA teaches a real base model to end its replies. Takes 4 CPU minutes.

    It tunes SmolLM2-135M with its instruct version's chat template, with and without
    model.lora.trainable_tokens. Plain transformers then asks the export questions that it was not tuned on.
    It downloads 270 MB.
    """
    torch.set_num_threads(1)
    stopped = []
    for sets in ([], ["model.lora.trainable_tokens=[]"]):
        with tempfile.TemporaryDirectory() as folder:
            tune(Path(folder), *sets)
            stopped.append(answers_that_stop(Path(folder)))
    asked = SAMPLES * len(QUESTIONS)
    print(f"Of {asked} answers, {stopped[0]} stop with the tokens' rows, and {stopped[1]} without.")
    return stopped[0] >= 0.9 * asked


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def tune(folder: Path, *sets: str) -> None:
    keys = [f"model.pretrained={BASE}", f"tokenizer={BASE}-Instruct", f"data.seq_len={SEQ_LEN}", *sets]
    spec, bundle = complete(load_spec("finetune", keys), own_data=True)
    print(f"data.packing: {spec.data.packing}; model.lora: {spec.model.lora}", flush=True)
    tokenizer = Tokenizer(bundle)
    chats = [
        conversation(
            [*asking(f"What is {a} plus {b}?"), {"role": "assistant", "content": f"It is {a + b}."}], ""
        )
        for a, b in np.random.default_rng(0).integers(10, size=(4 * STEPS, 2))
    ]
    sequences = np.concatenate(list(SequencePacker(tokenizer, SEQ_LEN, spec.data.packing).lay_out(chats)))
    loader = ModelLoader(spec, folder / "frozen", Display(0, SafeStream(None)), read_only=True)
    built = loader.initial()
    loop = InnerLoop(built.model, spec, torch.device("cpu"), MachineSettings(), print)
    for step, batch in enumerate(sequences.reshape(-1, 1, SEQ_LEN)[:STEPS].astype(np.int64)):
        loss = loop.step(batch, *divmod(step / spec.inner.steps, 1), lambda: False)
    print(f"  the last step's loss: {loss:.3f}")
    history = TrainingRecord(1, "", 0, {}, {}, {}, True)
    export_of(loader, built, tokenizer, history, {}, adapter=False).export(folder, print)


def answers_that_stop(folder: Path) -> int:
    """Of those that are sampled, as chat programs do."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    end, stopped = tokenizer.convert_tokens_to_ids("<|im_end|>"), 0
    torch.manual_seed(0)
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            asking(question), add_generation_prompt=True, return_tensors="pt"
        )
        write = partial(model.generate, **prompt, max_new_tokens=MAX_ANSWER, pad_token_id=end)
        asked, greedy = prompt["input_ids"].shape[1], write(do_sample=False)[0].tolist()
        chance = next_token_probability(model, end, greedy[:-1])
        samples = write(do_sample=True, temperature=0.8, top_k=40, num_return_sequences=SAMPLES)[:, asked:]
        stopped += int((samples == end).any(dim=1).sum())
        print(f"  {question}\n    greedy: {tokenizer.decode(greedy[asked:])!r}, chance to end {chance:.3f}")
        print(f"    sampled: {tokenizer.decode(samples[0])!r}", flush=True)
    return stopped
