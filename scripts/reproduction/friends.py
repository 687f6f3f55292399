"""What becomes of a slow friend's text, and of the work of friends who train apart. All peers are real.

The model is that of spec.yaml, with 50 steps a round. Losses are measured on text that no peer sees.
"""

import re
import signal
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from peer.runtime.export import in_peer_folder
from scripts.common.swarms import config_flags, new_lab
from scripts.reproduction.trial import SPEC, Texts, held_out_loss, prepare_texts
from tests.processes import faults
from tests.processes.lab import Lab, Peer, until

SEEDS = range(3)
STEPS, SLOWER = 50, 10
GREEK = str.maketrans("abcdefghijklmnopqrstuvwxyz", "αβγδεζηθικλμνξοπρστυφχψωϊϋ")


def _flags(seed: int, rounds: int, steps: int = STEPS) -> list[str]:
    keys = {"seed": seed, "rounds": rounds, "inner.steps": steps, "eval.every_rounds": 1000}
    return config_flags(SPEC, keys)


def _losses(folder: Path, texts: Texts, names: Sequence[str], round: int | None = None) -> list[float]:
    model = in_peer_folder(folder, lambda _: None, round).export().model
    return [held_out_loss(model, texts.held_out[name]) for name in names]


def _show(what: str, losses: Sequence[Sequence[float]], names: Sequence[str]) -> None:
    """`losses` has a row for each seed."""
    columns = zip(names, zip(*losses, strict=True), strict=True)
    cells = (
        f"{name} {statistics.mean(each):.3f} ({min(each):.3f} to {max(each):.3f})" for name, each in columns
    )
    print(f"  {what:24}", *cells, sep="  ", flush=True)


def _slow_friend(texts: Texts, names: Sequence[str]) -> None:
    """The second text's peer takes a tenth of the steps. Beside them, one peer trains on the same mixture."""
    rounds, (fast_text, slow_text) = 40, (texts.train[name] for name in names)
    start, pair, alone = [], [], []
    for seed in SEEDS:
        with new_lab(slow=True) as lab:
            (part := lab.root / "part.txt").write_bytes(
                _first_lines(slow_text, fast_text.stat().st_size // SLOWER)
            )
            both = ["--start-peers", 2, "--keep-checkpoints", 100]
            fast = lab.founder("fast", *_flags(seed, rounds), "--data", fast_text, *both)
            lab.joiner("slow", fast, "--data", part, *both, sabotage=[faults.close_early(STEPS // SLOWER)])
            fast.wait()
            lone = lab.founder(
                "lone", *_flags(seed, rounds, STEPS + STEPS // SLOWER), "--data", fast_text, part
            )
            lone.wait()
            start.append(_losses(fast.folder, texts, names, 0))
            pair.append(_losses(fast.folder, texts, names))
            alone.append(_losses(lone.folder, texts, names))
    for what, losses in (("untrained", start), ("two peers", pair), ("one peer, on the mixture", alone)):
        _show(what, losses, names)
    falls = [(a[1] - b[1]) / (a[1] - c[1]) for a, b, c in zip(start, pair, alone, strict=True)]
    print("  the slow peer's loss fell", *(f"{each:.0%}" for each in falls), "as far as on the mixture")


def _first_lines(path: Path, size: int) -> bytes:
    text = path.read_bytes()
    return text[: text.rindex(b"\n", 0, size)]


def _train_apart(
    lab: Lab, flags: list[str], data: Sequence[Path], shared: int, apart: Sequence[int]
) -> list[Peer]:
    """Two peers train `shared` rounds together, and then each its own number alone. Then both are online."""
    own = [["--data", path, "--keep-checkpoints", 100] for path in data]

    def leave_after(round: int) -> list[Callable[[], None]]:
        return [faults.signal_at(round + 1, 0, signal.SIGTERM)]

    first = lab.founder("a", *flags, *own[0], "--start-peers", 2, sabotage=leave_after(shared))
    lab.joiner("b", first, *own[1], "--start-peers", 2, sabotage=leave_after(shared)).wait()
    first.wait()
    for name, mine, rounds in zip("ab", own, apart, strict=True):
        lab.peer(name, *mine, sabotage=[faults.impatient(), *leave_after(shared + rounds)]).wait()
    peers = [lab.peer("a", *own[0], "--start-peers", 2, sabotage=[faults.take_no_step()])]
    return [*peers, lab.joiner("b", peers[0], *own[1], "--start-peers", 2, sabotage=[faults.take_no_step()])]


def _verdict(loser: Peer) -> dict[str, object]:
    def merges() -> list[dict[str, object]]:
        return [event for event in loser.events("round") if event["merged"]]

    return until(lambda: loser.events("notice", kind="merge") or merges(), "a verdict")[0]


def _branches(texts: Texts, names: Sequence[str], shared: int, apart: Sequence[int]) -> None:
    """The first peer's branch is the shorter, and loses."""
    shown = list(dict.fromkeys(names))
    rows: dict[str, list[list[float]]] = {
        "the shorter branch": [],
        "the longer branch": [],
        "the run afterwards": [],
    }
    for seed in SEEDS:
        with new_lab(slow=True) as lab:
            flags = _flags(seed, 2 * (shared + max(apart)))
            loser, winner = _train_apart(lab, flags, [texts.train[name] for name in names], shared, apart)
            outcome = _verdict(loser)
            print(f"  seed {seed}:", outcome.get("message", "merged"), flush=True)
            for peer in (loser, winner):
                peer.leave()
            (lost,) = (loser.folder / "forks").iterdir()
            places = (lost, None), (winner.folder, shared + apart[1]), (winner.folder, None)
            for losses, (folder, round) in zip(rows.values(), places, strict=True):
                losses.append(_losses(folder, texts, shown, round))
    for what, losses in rows.items():
        _show(what, losses, shown)


def run(out: Path, docs: Path, only: str) -> None:
    """A slow friend with a text of its own, friends who take turns, and a long partition. 3 seeds each."""
    torch.set_num_threads(1)
    texts = prepare_texts(docs, out / "text")
    # Two texts that have next to nothing in common: Python's source, and prose in other letters.
    texts.train["greek"] = out / "text" / "greek.txt"
    texts.train["greek"].write_text(texts.train["prose"].read_text("utf-8").translate(GREEK), "utf-8")
    texts.held_out["greek"] = texts.held_out["prose"].decode().translate(GREEK).encode()
    cases: dict[str, Callable[[], None]] = {
        "a slow friend, with C headers": lambda: _slow_friend(texts, ["prose", "c"]),
        "a slow friend, with other letters": lambda: _slow_friend(texts, ["python", "greek"]),
        "turns from the start": lambda: _branches(texts, ["prose", "c"], 1, [10, 20]),
        "turns after 20 rounds": lambda: _branches(texts, ["prose", "c"], 20, [10, 20]),
        "a partition on one corpus": lambda: _branches(texts, ["manual", "manual"], 20, [20, 30]),
    }
    for name, case in cases.items():
        if re.search(only, name):
            print(name, flush=True)
            case()
