"""Writes whole peers' folders with a release's own code, as fixtures for tests/golden/test_folders.py.

`peer` and `dht` may be those of any earlier release, so this file and the test helpers that it imports may
use only the public interface: commands, flags, the library and documented files.
"""

import argparse
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file
from torch.optim.optimizer import register_optimizer_step_post_hook

import peer
from tests.golden.folders import ROOT, TEXT, FolderPeer, copy_folders, digest_of, exported, records_of, start
from tests.model.folders import save_model
from tests.processes.lab import LOOPBACK, Lab
from tests.processes.owner import invite

ROUNDS, STEPS = 5, 4
SIZES = {"hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

SCRIPT = f'''"""A user's script. Its arguments are DiLoCo's further options, and the step to exit at."""

import json
import sys

import torch
from safetensors.torch import save_file

from peer import DiLoCo


def main(args):
    options, last = json.loads(args[0]), int(args[1])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 16, bias=False), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 4)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    options |= {{"inner_steps": {STEPS}, "rounds": {ROUNDS}, "host_maddrs": "{LOOPBACK}"}}
    with DiLoCo(model, optimizer, name="script", **options) as diloco:
        for step in range(1, 1000):
            points = 1 + torch.rand(8, 4)
            optimizer.zero_grad()
            (model(points) - points.square()).square().mean().backward()
            optimizer.step()
            diloco.step(tokens=len(points))
            if step == last:
                sys.exit(0)
    save_file(dict(model.named_buffers()), "buffers.safetensors")
'''


def founding(config: str, **keys: object) -> list[str]:
    keys = {"rounds": ROUNDS, "data.seq_len": 16, "inner.steps": STEPS, "inner.batch_size": 2} | keys
    machine = ["--data", TEXT, "--host-maddrs", LOOPBACK, "--device=cpu", "--threads=1"]
    return ["peer.run", f"--config={config}", *(f"--set={k}={v}" for k, v in keys.items()), *machine]


def from_scratch(**keys: object) -> list[str]:
    sizes = {f"model.config.{key}": size for key, size in (SIZES | {"tie_word_embeddings": True}).items()}
    return founding("tiny", **sizes, **{"inner.warmup_steps": 4}, **keys)


INVITE = {"rounds": 3, "swarm.access": "invite", "swarm.min_peers": 2, "swarm.grace_seconds": 3600}
LORA = {"model.pretrained": "base", "model.lora.r": 2, "inner.lr": 4e-3, "data.max_epochs": "null"}
JOINING = ["peer.run", "--data", TEXT, "--device=cpu", "--threads=1"]
# By folder, the command that makes it and resumes it. Those without a folder's name take the default one.
COMMANDS = {
    "plain": from_scratch(),
    "int4": [*from_scratch(**{"outer.codec": "int4"}), "--dir=int4"],
    "lora": [*founding("finetune", **LORA), "--dir=lora"],
    "owner": [*from_scratch(**INVITE), "--dir=owner"],
    "member": [*JOINING, "--dir=member", "--name=ann"],
    "batchnorm": ["script", "{}", "0"],
}


def stop_after(steps: int) -> None:
    """Planted in a peer. It counts steps through torch, because the first release has no peer/faults.py."""
    taken = itertools.count(1)

    def after_step(*_: object) -> None:
        if next(taken) == steps:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)  # The peer hears of a signal on another thread.

    register_optimizer_step_post_hook(after_step)


def stop_in_round_4(from_round: int) -> list[partial[None]]:
    """After two steps of it, for a peer that starts with the state of `from_round`."""
    return [partial(stop_after, (3 - from_round) * STEPS + 2)]


def write_alone(lab: Lab) -> dict[str, str]:
    """Returns where the folders that were given no name lay, under XDG_DATA_HOME."""
    homes, data = {}, Path(lab.environment["XDG_DATA_HOME"])
    for name in ("plain", "int4", "lora", "batchnorm"):
        if name == "batchnorm":
            start(lab, "script", "{}", 3 * STEPS + 2).wait()
        else:
            start(lab, *COMMANDS[name], sabotage=stop_in_round_4(from_round=0)).wait()
        for metrics in list(data.rglob("metrics.jsonl")):
            homes[name] = str(metrics.parent.relative_to(data))
            metrics.parent.rename(lab.root / name)
    return homes


def write_invite_run(lab: Lab) -> dict[str, str]:
    """Three peers finish it. The owner bans one, goes back a round and lengthens it. Returns invitations."""

    def peer_of(name: str, *flags: object, **options: Any) -> FolderPeer:
        return FolderPeer(lab, lab.root / name, *COMMANDS[name], *flags, **options)

    owner = peer_of("owner", "--start-peers=3")
    ann, bob, cy = (invite(lab, owner, name) for name in ("ann", "bob", "cy"))
    joining = ["--initial-peers", owner.address, "--start-peers=3", "--invite"]
    member = peer_of("member", *joining, ann)
    banned = start(lab, *JOINING, "--dir=banned", "--name=bob", *joining, bob)
    for command in (banned, member.command, owner.command):
        command.wait()
    shutil.rmtree(lab.root / "banned")

    holders = [  # A rollback's notice names the folder.
        FolderPeer(lab, lab.root / name, "peer.run", f"--dir={ROOT}/{name}", "--no-train")
        for name in ("owner", "member")
    ]
    for holder in holders:
        holder.await_event("start")
    for order in ("ban bob", "rollback --round 2", f"set rounds={ROUNDS} inner.lr_scale=0.5"):
        start(lab, "peer.admin", "--dir=owner", *order.split()).wait()
    for holder in holders:
        holder.await_event("adopt", reason="rollback")
    for holder in holders:
        holder.command.leave()
    for each in [peer_of(name, sabotage=stop_in_round_4(from_round=2)) for name in ("owner", "member")]:
        each.command.wait()
    return {"banned": bob, "unused": cy}


def pins_of(lab: Lab, name: str) -> dict[str, Any]:
    folder = lab.root / name
    last = {record["event"]: record for record in records_of(folder)}
    assert last["round"]["round"] == 3, f"{name} was not stopped in round 4"
    tensors = exported(lab.root / f"{name}-export", "--dir", folder, *["--adapter"] * (name == "lora"))
    return {
        "command": COMMANDS[name],
        "peer_id": last["start"]["peer_id"],
        "head": {key: last["round"][key] for key in ("run_id", "round", "commit", "state_hash")},
        "export": digest_of(tensors),
    }


def carry_on(lab: Lab, pins: dict[str, Any], out: Path) -> None:
    """Trains each run to its end, and notes the outcome."""
    for names in (["plain"], ["int4"], ["lora"], ["batchnorm"], ["owner", "member"]):
        peers: list[FolderPeer] = []
        for name in names:
            command = [*COMMANDS[name], *["--dir=plain"] * (name == "plain")]
            command += ["--initial-peers", peers[0].address] if peers else []
            if name == "batchnorm":
                command[1] = json.dumps({"dir": name})
            peers.append(FolderPeer(lab, lab.root / name, *command))
        for name, each in zip(names, peers, strict=True):
            each.command.wait()
            pins[name]["total_tokens"] = [event["total_tokens"] for event in each.events("round")]
        final = exported(lab.root / f"{names[0]}-continued", "--dir", peers[0].folder)
        save_file(final, out / f"{names[0]}.safetensors")
    shutil.copy(lab.root / "buffers.safetensors", out)


def write(out: Path) -> None:
    """Writes a release's golden folders, with that release's own code.

        PYTHONPATH=CHECKOUT scripts/generate folders tests/golden/vN/folders

    Every peer is stopped in the middle of a round. The same code then exports a copy of each folder and
    trains it to the run's end. What it gave goes into pins.json and continued/. It needs Linux.
    """
    out = out.absolute()
    if out.exists():
        raise argparse.ArgumentError(
            None, f"{out} exists, and a fixture is never rewritten. Name a new folder"
        )
    checkout = Path(peer.__file__).parent.parent
    os.chdir(checkout)  # The lab's peers look for their modules here first.
    print(f"Writing with the code in {checkout}")

    with tempfile.TemporaryDirectory() as scratch:
        first, second, kept = (Path(scratch, name) for name in ("first", "second", "kept"))
        for folder in (first, kept / "continued"):
            folder.mkdir(parents=True)
        (first / "text.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(150)))
        (first / "script.py").write_text(SCRIPT)
        save_model(first / "base", **SIZES)
        with Lab(first) as lab:
            homes, invitations = write_alone(lab), write_invite_run(lab)
        for name in ("text.txt", "script.py", "base", *COMMANDS):
            (first / name).rename(kept / name)

        with copy_folders(kept, second), Lab(second) as lab:
            pins = {name: pins_of(lab, name) for name in COMMANDS}
            carry_on(lab, pins, kept / "continued")
        everything = {"folders": pins, "default folders": homes, "invitations": invitations}
        (kept / "pins.json").write_text(json.dumps(everything, indent=1) + "\n")
        for path in filter(Path.is_file, kept.rglob("*")):
            for ours in (scratch, checkout, sys.prefix):
                assert os.fsencode(ours) not in path.read_bytes(), f"{path} names {ours}"
        shutil.copytree(kept, out)
