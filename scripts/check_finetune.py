"""Tune real models with two real peers, and judge the exports with transformers alone.

python scripts/check_finetune.py [lora] [full]

The models come from the Hugging Face Hub. Each peer has its own part of the prose in Python's `help()`,
and a third part is kept from both. The friend is cut off from the Hub, so it gets the model from the founder.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from huggingface_hub import constants
from safetensors.numpy import load_file

from peer.outer.codecs import Encoding
from tests.processes import lab as laboratory
from tests.processes.lab import Lab, Peer, assert_one_history
from tests.processes.owner import invite

CASES = {
    "lora": ("HuggingFaceTB/SmolLM2-135M", []),
    "full": ("distilbert/distilgpt2", ["model.lora=null"]),
}
# The preset, cut down to what a CPU does in minutes.
SHORT = [
    "data.seq_len=64",
    "data.max_epochs=1",
    "inner.steps=5",
    "inner.batch_size=4",
    "inner.warmup_steps=2",
    "swarm.min_peers=2",
]
PARAGRAPHS = 60  # for each peer, and for the judge
MAX_TRAFFIC = 1.1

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


def paragraphs() -> list[list[str]]:
    every = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(each for each in every if 200 < len(each) < 600 and each[0].isupper())
    chosen = random.Random(0).sample(prose, 3 * PARAGRAPHS)
    return [chosen[part::3] for part in range(3)]


def train(lab: Lab, model: str, sets: list[str], texts: list[list[str]]) -> list[Peer]:
    data = []
    for name, own in zip(("founder", "friend"), texts, strict=True):
        (lab.root / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in own))
        data.append(["--name", name, "--data", lab.root / f"{name}.jsonl"])
    flags = ["--config=finetune", *(f"--set={each}" for each in [f"model.pretrained={model}", *SHORT, *sets])]
    # The cache stays the user's own, so that a model is downloaded once.
    online = {"HF_HUB_OFFLINE": "0", "HF_HOME": constants.HF_HOME}
    founder = lab.founder("founder", *flags, *data[0], environment=online, fresh=True)
    friend = lab.joiner(
        "friend",
        founder,
        *data[1],
        "--invite",
        invite(lab, founder, "friend"),
        environment={"HF_HOME": str(lab.root)},
        fresh=True,
    )
    for peer in (founder, friend):
        peer.wait()
    return [founder, friend]


def check(case: str, lab: Lab) -> bool:
    (model, sets), (*texts, unseen) = CASES[case], paragraphs()
    peers = train(lab, model, sets, texts)
    assert_one_history(peers)
    rounds = [peer.events("round") for peer in peers]
    hashes = [events[-1]["state_hash"][:12] for events in rounds]
    tokens = rounds[0][-1]["total_tokens"]
    print(f"{model}, {case}: {len(rounds[0])} rounds, {tokens:,} tokens, state hashes {' and '.join(hashes)}")

    export = ["peer.export", "--dir", peers[1].folder, "--out"]
    lab.command(*export, lab.root / "model", fresh=True).wait()
    judge = [sys.executable, "-I", "-c", JUDGE, model, str(lab.root / "model")]
    losses = subprocess.run(judge, input=json.dumps(unseen), stdout=subprocess.PIPE, text=True, check=True)
    before, after = map(float, losses.stdout.split())
    print(f"  loss on unseen text: {before:.3f} before, {after:.3f} after (nats a token)")
    passed = hashes[0] == hashes[1] and after < before

    if case == "lora":
        lab.command(*export, lab.root / "adapter", "--adapter", fresh=True).wait()
        size = sum(
            each.size for each in load_file(lab.root / "adapter" / "adapter_model.safetensors").values()
        )
        cost = Encoding("int8", size).nbytes  # 2 (n - 1) / n times that, each way
        # Round 1 also counts the state that the friend fetched to join.
        most = max(max(e["bytes_sent"], e["bytes_received"]) for events in rounds for e in events[1:])
        print(f"  {size:,} adapter parameters, whose all-reduce costs {cost:,} bytes each way")
        print(
            f"  the most that a peer moved one way in a round: {most:,} bytes, {most / cost:.4f} times that"
        )
        passed &= most <= MAX_TRAFFIC * cost
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=[[], *CASES], metavar="CASE")
    laboratory.PATIENCE = 3600
    failed = []
    for case in parser.parse_args().cases or CASES:
        with tempfile.TemporaryDirectory() as root, Lab(Path(root)) as lab:
            failed += [case] * (not check(case, lab))
    print(f"failed: {', '.join(failed)}" if failed else "passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
