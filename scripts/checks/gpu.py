"""Runs every CUDA path that one GPU allows, since CI has no GPU.

Each check in `CHECKS` gets a fresh lab and the device, asserts what must hold, and returns a line that says
what it saw. The peers are real processes on loopback.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.utils.logging import disable_progress_bar

from peer.model.memory import CUDA_CONTEXT_BYTES
from scripts.benchmarks import inner
from scripts.common.swarms import config_flags
from tests.golden.folders import FolderPeer
from tests.model.folders import save_model
from tests.processes import faults
from tests.processes.lab import LOOPBACK, REPOSITORY, Lab, Peer, assert_one_history, spec, together, until

LIMIT_SECONDS = 570  # of the whole command, after its imports
CODECS = ("fp32", "bf16", "int8", "int4", "int2", "topk")
ROUNDS = 6
NO_DEADLINES = {"rounds": ROUNDS, "swarm.grace_seconds": 600, "swarm.timeout_seconds": 600}
SPEED_LOADS = {
    "cuda": inner.Workload(
        "cuda",
        inner.LLAMA.format(1024, 2816, 4)
        + " model.config.num_attention_heads=16 data.seq_len=1024 inner.batch_size=8 inner.lr=4e-4",
        steps=20,
        turns=1,
    ),
    "cpu": inner.Workload("cpu", "model.config.num_hidden_layers=1", steps=4, turns=3),
}

Check = Callable[[Lab, str], str]  # takes the device, and returns what it saw


class NotRun(Exception):
    pass


def finish_together(peers: list[Peer], device: str) -> str:
    """The first peer is on the device. All take part in every round, and measure the same fall in loss."""
    for peer in peers:
        peer.wait()
        assert [len(event["members"]) for event in peer.events("round")] == [len(peers)] * ROUNDS
        assert not peer.events("adopt", reason="repair")
    assert_one_history(peers)
    assert peers[0].await_event("start")["device"].startswith(device)
    before, after = val_loss(peers[0], 0), val_loss(peers[0], ROUNDS)
    assert after < before - 0.02, f"the loss went from {before} to {after}"
    return f"{len(peers)} peers hold equal hashes for {ROUNDS} rounds; loss {before:.2f} to {after:.2f}"


def val_loss(peer: Peer, round: int) -> float:
    return peer.await_event("eval", round=round)["val_loss"]


def assert_same_loss(ours: Peer, theirs: Peer, tolerance: float) -> str:
    losses = val_loss(ours, ROUNDS), val_loss(theirs, ROUNDS)
    assert math.isclose(*losses, rel_tol=tolerance), f"the losses differ: {losses}"
    return "loss {:.4f} against {:.4f}".format(*losses)


def mixed_peers(lab: Lab, device: str, codec: str) -> str:
    """bf16, and fp32 or fp16, on the device, beside a CPU. They evaluate during the syncs too."""
    flags = spec(**NO_DEADLINES, outer__codec=codec, swarm__min_peers=3, eval__every_rounds=2)
    founder = lab.founder("bf16", *flags, "--precision=bf16", device=device)
    peers = [
        founder,
        lab.joiner("other", founder, f"--precision={'fp32' if codec == 'fp32' else 'fp16'}", device=device),
        lab.joiner("cpu", founder),
    ]
    seen = finish_together(peers, device)
    assert_same_loss(founder, peers[-1], 1e-3)
    return seen


def resuming(lab: Lab, device: str) -> str:
    flags = spec(**NO_DEADLINES, outer__codec="topk", inner__optimizer="muon")
    steady = lab.founder("steady", *flags, device=device)
    stopped = lab.founder("stopped", *flags, device=device, sabotage=[faults.signal_at(3, 2, signal.SIGTERM)])
    stopped.wait()
    assert stopped.round == 2
    shutil.copytree(stopped.folder, lab.root / "moved")
    resumed = lab.peer("stopped", device=device)
    resumed.wait()
    moved = lab.peer("moved", "--host-maddrs", LOOPBACK)
    moved.wait()
    steady.wait()
    assert len({peer.await_event("round", round=ROUNDS)["state_hash"] for peer in (steady, resumed)}) == 1
    return f"the bits of an unbroken run; resumed on the CPU, {assert_same_loss(moved, steady, 0.02)}"


def lora(lab: Lab, device: str) -> str:
    """On chats, whose questions are masked, with a sample at each evaluation, and one peer in nf4."""
    base, data = save_model(lab.root / "base"), lab.root / "chats.jsonl"
    with data.open("w") as file:
        for n in range(80):
            turns = [
                {"role": "user", "content": f"Line {n}?"},
                {"role": "assistant", "content": "naïve café"},
            ]
            print(json.dumps({"messages": turns}), file=file)
    keys = NO_DEADLINES | {"model.pretrained": base, "data.seq_len": 64, "data.max_epochs": "null"}
    keys |= {"inner.steps": 4, "inner.batch_size": 4, "inner.lr": 4e-3, "inner.warmup_steps": 0}
    keys |= {"swarm.access": "open", "swarm.min_peers": 3, "eval.prompts": "Line 1?"}
    flags = config_flags("finetune", keys)
    founder = lab.founder("founder", *flags, "--data", data, device=device)
    checkpointing = lab.joiner(
        "checkpointing",
        founder,
        "--gradient-checkpointing",
        "--frozen-dtype=nf4",
        "--data",
        data,
        device=device,
    )
    seen = finish_together([founder, checkpointing, lab.joiner("cpu", founder, "--data", data)], device)
    assert founder.events("sample", round=ROUNDS)
    lab.command("peer.export", "--dir", founder.folder, "--out", lab.root / "merged").wait()
    return seen


def start_script(lab: Lab, name: str, *args: object, **options: object) -> FolderPeer:
    options |= {"dir": name, "host_maddrs": LOOPBACK, "grace_seconds": 600, "timeout_seconds": 600}
    return FolderPeer(lab, lab.root / name, "scripts.checks.gpu_library", json.dumps(options), *args)


def weights_of(script: FolderPeer) -> dict[str, torch.Tensor]:
    script.command.wait()
    return load_file(script.folder / "final.safetensors")


def library_loop(lab: Lab, device: str) -> str:
    """One script is stopped in mid-round, so that its optimizer's state has to return to the device."""
    run = {"rounds": ROUNDS, "min_peers": 3}
    first = start_script(lab, "fp32", "plain_loop", device, "float32", **run)
    run["initial_peers"] = first.address
    on_cpu = start_script(lab, "cpu", "plain_loop", "cpu", "float32", **run)
    start_script(lab, "bf16", "plain_loop", device, "bfloat16", 25, **run).command.wait(3)
    rounded = start_script(lab, "bf16", "plain_loop", device, "bfloat16", **run)
    shared = weights_of(on_cpu)
    torch.testing.assert_close(weights_of(first), shared, rtol=0, atol=0)
    expected = {name: tensor.bfloat16() for name, tensor in shared.items()}
    torch.testing.assert_close(weights_of(rounded), expected, rtol=0, atol=0)
    rounded.await_event("adopt", reason="resume")
    assert not {"damaged", "optimizer"} & {event["kind"] for event in rounded.events("notice")}
    losses = [event["train_loss"] for event in first.events("round")]
    assert losses[-1] < losses[0] / 2, losses
    return (
        f"fp32, bf16 and CPU scripts hold equal weights and buffers; loss {losses[0]:.2f} to {losses[-1]:.2f}"
    )


def library_trainer(lab: Lab, device: str) -> str:
    run = {"rounds": 3, "min_peers": 2}
    first = start_script(lab, "device", "with_trainer", device, **run)
    second = start_script(lab, "cpu", "with_trainer", "cpu", initial_peers=first.address, **run)
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)
    assert [len(event["members"]) for event in first.events("round")] == [2] * 3
    return "the example, beside a copy on the CPU, ends with equal weights"


def limit_memory(device: str, megabytes: int) -> None:
    """Planted in a peer. CUDA's own allocator refuses. On a CPU the error is staged, at 2 MB a token."""
    if device == "cuda":
        whole = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(megabytes * 1e6 / whole)
        return

    def refuse(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(module, torch.nn.Embedding) and inputs[0].numel() > megabytes // 2:
            raise torch.OutOfMemoryError

    torch.nn.modules.module.register_module_forward_pre_hook(refuse)


def out_of_memory(lab: Lab, device: str) -> str:
    sizes = {"inner.batch_size": 16}
    if device == "cuda":  # a pass of 32,768 tokens, whose activations take over 2 GB
        sizes = {"inner.batch_size": 64, "data.seq_len": 512, "inner.lr": 1e-3}
        sizes |= {"model.config.hidden_size": 256, "model.config.intermediate_size": 768}
        sizes |= {"model.config.num_hidden_layers": 4, "model.config.max_position_embeddings": 512}
    flags = [*spec(**NO_DEADLINES, **sizes, data__packing="joined"), "--precision=fp32"]
    roomy = lab.founder("roomy", *flags, device=device)
    cramped = lab.founder("cramped", *flags, device=device, sabotage=[partial(limit_memory, device, 600)])
    full = lab.founder("full", *flags, device=device, sabotage=[partial(limit_memory, device, 8)])
    roomy.wait()
    cramped.wait()
    assert cramped.events("notice", kind="memory"), "memory never ran out"
    assert re.search("error: .*(does not fit on|has no room)", full.wait(1)), full.output
    return f"smaller passes give {assert_same_loss(cramped, roomy, 0.01)}; no room at all is a clear error"


def forecast(lab: Lab, device: str) -> str:
    flags = [*spec(), "--host-maddrs", LOOPBACK, "--device", device, "--threads=1", "--json"]
    measured = json.loads(lab.command("peer.check", *flags).wait().splitlines()[-1])["measured"]
    assert measured["training"]["device"].startswith(device)
    assert bool(measured["memory"]["gpu_peak_bytes"]) == (device == "cuda")
    return f"it timed steps in {measured['training']['precision']}"


def when_idle(lab: Lab, device: str) -> str:
    """The processor's load is staged, and the GPU's is read from nvidia-smi."""
    busy = lab.root / "busy"
    peer = lab.founder("idle", *spec(), "--when-idle", device=device, sabotage=[faults.outside_load(busy)])
    together([peer])
    busy.touch()
    peer.await_event("stop", reason="paused")
    until(lambda: busy.with_suffix(".models").read_text().endswith("0"), "its model to be freed")
    busy.unlink()
    together([peer], after=peer.round)
    caveat = "; `nvidia-smi pmon` does not work here" * ("pmon" in peer.leave())
    return f"it pauses, frees its model and trains again{caveat}"


def unit_tests(lab: Lab, device: str) -> str:
    if not importlib.util.find_spec("pytest"):
        raise NotRun("they need pytest")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["--basetemp", lab.root / "pytest", "tests/inner", "tests/model", "-k", device]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]
    return done.stdout.splitlines()[-1]


def compiling(lab: Lab, device: str) -> str:
    flags = [*spec(**NO_DEADLINES), "--precision=fp32"]
    plain = lab.founder("plain", *flags, device=device)
    compiled = lab.founder("compiled", *flags, "--compile", device=device)
    plain.wait()
    compiled.wait()
    return assert_same_loss(compiled, plain, 0.01)


def speed(lab: Lab, device: str, flags: tuple[str, ...] = ()) -> str:
    """Medians of five laps. The bare loop is never compiled."""
    laps = inner.measure(SPEED_LOADS[device], lab.root, flags)
    ours, bare = (laps["tokens"] / statistics.median(laps[key]) for key in ("seconds", "bare_seconds"))
    return f"{ours:,.0f} tokens a second, and a bare loop {bare:,.0f}: a ratio of {ours / bare:.2f}"


def estimate(lab: Lab, device: str) -> str:
    """With the settings that `least_gpu_bytes` stands for, on a model of 130M parameters."""
    if device != "cuda":
        raise NotRun("`scripts/benchmark estimates` does this on a CPU")
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6, "num_attention_heads": 8}
    base = save_model(
        lab.root / "base", **sizes, num_key_value_heads=8, vocab_size=49_152, max_position_embeddings=1024
    )
    keys = {
        "model.pretrained": base,
        "data.source": "builtin",
        "data.seq_len": 1024,
        "model.lora.trainable_tokens": [],
    }
    flags = [*config_flags("finetune", keys), "--host-maddrs", LOOPBACK, "--json", "--gradient-checkpointing"]
    ratios = []
    for dtype in ("bf16", "nf4"):
        output = lab.command("peer.check", *flags, f"--frozen-dtype={dtype}", "--precision=bf16").wait()
        memory = json.loads(output.splitlines()[-1])["measured"]["memory"]
        ratios.append((memory["least_gpu_bytes"][dtype] - CUDA_CONTEXT_BYTES) / memory["gpu_peak_bytes"])
    seen = "the estimates are {:.2f} (bf16) and {:.2f} (nf4) times what was measured".format(*ratios)
    assert all(abs(each - 1) <= 0.15 for each in ratios), seen
    return seen


def against_trainer(lab: Lab, device: str) -> str:
    presets = ["community", "paper-400m"] if device == "cuda" else ["tiny"]
    ratios = [inner.against_trainer(preset, torch.device(device), lab.root) for preset in presets]
    return "; ".join(
        f"{name}: {ratio:.2f} times its tokens a second" for name, ratio in zip(presets, ratios, strict=True)
    )


# Those that compile come last, since they are the likeliest to use up the time.
CHECKS: dict[str, Check] = {
    **{f"mixed peers, {codec}": partial(mixed_peers, codec=codec) for codec in CODECS},
    "resuming": resuming,
    "LoRA": lora,
    "library, plain loop": library_loop,
    "library, Trainer": library_trainer,
    "out of memory": out_of_memory,
    "peer.check": forecast,
    "memory estimates": estimate,
    "--when-idle": when_idle,
    "speed": partial(speed, flags=("--no-compile",)),
    "--compile": compiling,
    "speed with --compile": partial(speed, flags=("--compile",)),
    "unit tests": unit_tests,
    "against the Trainer": against_trainer,  # Last, since it uses CUDA in this process.
}


class OutOfTime(BaseException):
    """Not TimeoutError, which code that waits on a socket takes for its own."""


def out_of_time(*_: object) -> None:
    raise OutOfTime


def attempt(check: Check, device: str, root: Path, seconds: float) -> tuple[str, str]:
    """Returns the verdict, and what was seen."""
    if seconds < 1:
        return "FAILED", "no time was left. Run it alone, with --only"
    root.mkdir()
    with Lab(root) as lab:
        signal.alarm(int(seconds))
        try:
            return "ok", check(lab, device)
        except NotRun as reason:
            return "not run", str(reason)
        except (Exception, OutOfTime):
            return "FAILED", f"its logs are in {root}\n{traceback.format_exc()}"
        finally:
            signal.alarm(0)


def check_gpu(device: str, only: str) -> bool:
    """Every CUDA path that one GPU allows, and a peer's speed there.

    It needs Linux, the project's dependencies and about 8 GB of GPU memory, and no network. The peers are
    real processes on loopback. Islands are left out, since each rank needs a GPU of its own.
    """
    chosen = {name: check for name, check in CHECKS.items() if only.lower() in name.lower()}
    if not chosen:
        raise argparse.ArgumentError(
            None, f"no check has {only!r} in its name. There are: {'; '.join(CHECKS)}"
        )
    if device == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentError(
            None,
            f"torch {torch.__version__} in {sys.executable} sees no GPU. Set PYTHON to one with torch's "
            "CUDA build, or rehearse with --device cpu",
        )
    os.chdir(REPOSITORY)  # The peers' fork server finds its modules here.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import there could leave them without CUDA
    disable_progress_bar()
    signal.signal(signal.SIGALRM, out_of_time)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the peers are ended too
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"torch {torch.__version__} on {where}", flush=True)

    scratch, began, verdicts = Path(tempfile.mkdtemp(prefix="check-gpu-")), time.monotonic(), []
    for index, (name, check) in enumerate(chosen.items()):
        now = time.monotonic()
        # Half of what is left at most, so that one that hangs leaves time for the others.
        seconds = (began + LIMIT_SECONDS - now) / (1 if index + 1 == len(chosen) else 2)
        verdict, seen = attempt(check, device, scratch / str(index), seconds)
        print(f"{verdict:<8}{name:<22}{time.monotonic() - now:4.0f} s  {seen}", flush=True)
        verdicts.append(verdict)
    print(f"{verdicts.count('ok')} of {len(verdicts)} checks passed, in {time.monotonic() - began:.0f} s.")
    if device == "cpu":
        print("This was a rehearsal: nothing ran on CUDA.")
    if "FAILED" in verdicts:
        return False
    shutil.rmtree(scratch)
    return True
