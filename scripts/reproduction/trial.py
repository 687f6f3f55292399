"""One training run on real peer processes, from its settings and its text to its figures.

A `Trial` says who trains in which round, and a `TrialRun` starts and stops peers to match. A trial repeats
exactly, since its ids, seeds and membership are all fixed. Its loss is measured on text that no peer sees.
"""

import hashlib
import itertools
import random
import signal
import statistics
import sysconfig
import time
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dht.identity import encode_key
from peer.faults import inject
from peer.inner.loop import InnerLoop
from peer.outer.update import Update
from peer.protocol.commit import Commit
from peer.protocol.machine import StateMachine
from peer.protocol.messages import Work
from peer.protocol.work import LocalWork
from peer.runtime.export import in_peer_folder
from peer.runtime.peer import PeerRuntime
from peer.storage.replica import Replica
from scripts.common.swarms import config_flags
from tests.processes import faults
from tests.processes.lab import Lab, Peer, assert_one_history

SPEC = Path(__file__).with_name("spec.yaml")
BATCH_SIZE = 4
CURVE_POINTS = 10

KINDS = ("prose", "html", "python", "c")
BLOCK_LINES = 40
HELD_OUT_BYTES = 128_000  # eight times what peers hold out, since differences of 0.3% matter here
KIND_BYTES = 800_000


@dataclass(frozen=True)
class Texts:
    train: dict[str, Path]
    held_out: dict[str, bytes]


def prepare_texts(docs: Path, folder: Path) -> Texts:
    """`manual` is all of Python's documentation. The four kinds are of equal size."""
    paths = sysconfig.get_paths()
    sources = {
        "manual": docs.glob("_sources/**/*.txt"),
        "prose": docs.glob("_sources/howto/*.txt"),
        "html": docs.glob("reference/*.html"),
        "python": Path(paths["stdlib"]).glob("[a-z]*.py"),
        "c": Path(paths["include"]).rglob("*.h"),
    }
    sources["prose"] = itertools.chain(sources["prose"], docs.glob("_sources/tutorial/*.txt"))
    folder.mkdir(parents=True, exist_ok=True)
    texts = Texts({}, {})
    for name, files in sources.items():
        text = b"".join(path.read_bytes() for path in sorted(files))
        if len(text) < (10_000_000 if name == "manual" else KIND_BYTES):
            raise SystemExit(
                f"error: found only {len(text):,} bytes of {name}. Install Debian's python3.11-doc and "
                "python3-dev, or unpack Python's HTML documentation and pass that folder as --docs"
            )
        if name in KINDS:
            text = text[: text.rindex(b"\n", 0, KIND_BYTES)]
        train, texts.held_out[name] = _split(text, HELD_OUT_BYTES // (len(KINDS) if name in KINDS else 1))
        texts.train[name] = folder / f"{name}.txt"
        texts.train[name].write_bytes(train)
    return texts


def _split(text: bytes, held_out_bytes: int) -> tuple[bytes, bytes]:
    lines = text.splitlines(keepends=True)
    blocks = [b"".join(lines[at : at + BLOCK_LINES]) for at in range(0, len(lines), BLOCK_LINES)]
    every = len(text) // held_out_bytes
    return b"".join(block for i, block in enumerate(blocks) if i % every), b"".join(blocks[::every])


@dataclass(frozen=True)
class Trial:
    phases: tuple[tuple[int, int], ...]  # each a number of peers, and the steps that each of them takes
    h: int
    lr: float
    seed: int = 0
    batch_size: int = BATCH_SIZE
    optimizer: str = "adamw"
    codec: str = "int8"
    outer: tuple[float | str, float | str] = ("auto", "auto")
    text: Literal["manual", "kinds", "mixed"] = "manual"
    missed: float = 0  # the share of rounds in which each peer does no work
    small_batch_steps: int = 0  # at first, in which a synchronous run is still one worker
    curve: bool = False

    @property
    def key(self) -> str:
        given = (field for field in fields(self) if getattr(self, field.name) != field.default)
        return " ".join(f"{field.name}={getattr(self, field.name)}".replace(" ", "") for field in given)

    @property
    def sizes(self) -> list[int]:
        """Of the swarm, in each round."""
        return [peers for peers, steps in self.phases for _ in range(steps // self.h)]

    @property
    def members(self) -> list[int]:
        absences = self.absences()
        return [sum(round not in gone for gone in absences[:size]) for round, size in enumerate(self.sizes)]

    def absences(self) -> list[set[int]]:
        """The rounds, counted from 0, that each peer misses. Somebody is always there."""
        chance, rounds = random.Random(self.seed), range(len(self.sizes))
        while True:
            drawn = [
                set(chance.sample(rounds, round(self.missed * len(rounds)))) for _ in range(max(self.sizes))
            ]
            if not set.intersection(*drawn):
                return drawn


def follow_schedule(trial: Trial, peer: int) -> None:
    """Planted in each peer. Rounds wait for those due to join, so that a trial repeats exactly."""
    sizes, absences = trial.sizes, trial.absences()[peer]
    absent = False

    @faults.around(PeerRuntime, "wait_reason")
    def _(wait_reason: Any, runtime: PeerRuntime) -> str | None:
        snapshot = runtime.replica.snapshot
        wanted = sizes[min(snapshot.commit.round, len(sizes) - 1)] if snapshot else 0
        return wait_reason(runtime) or ("waiting for newcomers" if runtime.sync.peers < wanted else None)

    @faults.around(StateMachine, "moved")
    def _(moved: Any, machine: StateMachine, commit: Commit, state: str) -> None:
        nonlocal absent
        absent = commit.round in absences
        moved(machine, commit, state)

    @faults.around(LocalWork, "discard")
    def _(discard: Any, work: LocalWork) -> None:
        discard(work)
        if absent:  # For this round, the peer is like one with --no-train.
            work.state = Work.NONE

    @faults.around(InnerLoop, "step")
    def _(step: Any, inner: InnerLoop, batch: Any, round: int, *rest: Any) -> Any:
        return step(
            inner, batch[:BATCH_SIZE] if round * trial.h < trial.small_batch_steps else batch, round, *rest
        )


def count_payload(path: Path) -> None:
    """Planted in a peer. Notes the encoded size of each update and of each mean."""

    def note(name: str, pieces: Iterable[Any]) -> None:
        with path.with_suffix(f".{name}").open("a") as file:
            print(sum(map(len, pieces)), file=file)

    @inject("update submitted")
    def _(_worker: Any, update: Update) -> None:
        note("update", map(update.chunk, range(update.encoding.chunks)))

    @faults.around(Replica, "apply")
    def _(apply: Any, replica: Replica, commit: Commit, mean: Any, *rest: Any) -> None:
        note("mean", replica.encoding.pieces(mean))
        apply(replica, commit, mean, *rest)


class TrialRun:
    def __init__(self, trial: Trial, texts: Texts, lab: Lab) -> None:
        self.trial, self._texts, self.lab = trial, texts, lab
        self._began = time.monotonic()
        rounds = len(trial.sizes)
        keys = {
            "seed": trial.seed,
            "rounds": rounds,
            "inner.steps": trial.h,
            "inner.optimizer": trial.optimizer,
            "inner.lr": trial.lr,
            "inner.batch_size": trial.batch_size,
            "outer.codec": trial.codec,
            "outer.lr": trial.outer[0],
            "outer.momentum": trial.outer[1],
            "eval.every_rounds": max(rounds // CURVE_POINTS, 1) if trial.curve else rounds,
        }
        self.peers: list[Peer] = []
        self._start(*config_flags(SPEC, keys))

    def _start(self, *flags: object) -> None:
        trial, i = self.trial, len(self.peers)
        # Ids decide who is dealt which text.
        key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(f"{trial.seed}/{i}".encode()).digest())
        (identity := self.lab.root / f"{i}.key").write_bytes(encode_key(key))
        names = {"manual": ["manual"], "kinds": [KINDS[i % len(KINDS)]], "mixed": KINDS}[trial.text]
        flags += ("--identity-path", identity, "--data", *(self._texts.train[name] for name in names))
        planted = [
            partial(follow_schedule, trial, i),
            *[partial(count_payload, self.lab.root / "sizes")] * (i == 0),
        ]
        if (last := max(round for round, size in enumerate(trial.sizes, 1) if size > i)) < len(trial.sizes):
            planted.append(faults.signal_at(last + 1, 0, signal.SIGTERM))
        start = partial(self.lab.joiner, f"p{i}", self.peers[0]) if i else partial(self.lab.founder, "p0")
        self.peers.append(start(*flags, sabotage=planted))

    def is_over(self) -> bool:
        """Also starts the peers that are due."""
        sizes = self.trial.sizes
        while len(self.peers) < max(sizes) and len(self.peers) < sizes[self.peers[0].round]:
            self._start()
        for peer in self.peers:
            if peer.status:
                raise SystemExit(
                    f"error: a peer of the trial {self.trial.key} failed:\n{peer.output[-2000:]}"
                )
        return all(peer.status == 0 for peer in self.peers)

    def figures(self) -> dict[str, Any]:
        trial, founder = self.trial, self.peers[0]
        assert_one_history(self.peers)
        rounds, due = founder.events("round"), trial.members
        assert [len(event["members"]) for event in rounds] == due, "the swarm did not keep to its schedule"
        model = in_peer_folder(founder.folder, print).export().model
        held_out = b"".join(
            self._texts.held_out[name] for name in (["manual"] if trial.text == "manual" else KINDS)
        )
        # A round's count begins with the commit before it, so the first also has the joining.
        sent = [
            e["bytes_sent"]
            for peer in self.peers
            for e in peer.events("round")[1:]
            if len(e["members"]) == max(due)
        ]
        left_unread = trial.small_batch_steps * (trial.batch_size - BATCH_SIZE) * model.config.n_positions
        return {
            "loss": round(held_out_loss(model, held_out), 5),
            "tokens": rounds[-1]["total_tokens"] - left_unread,
            "h": trial.h,
            "parameters": model.num_parameters(),
            "update_bytes": self._mean_size("update"),
            "mean_bytes": self._mean_size("mean"),
            "bytes_a_round": round(statistics.mean(sent)),
            "curve": [(e["round"] * trial.h, round(e["val_loss"], 4)) for e in founder.events("eval")],
            "state_hash": rounds[-1]["state_hash"],
            "seconds": round(time.monotonic() - self._began),
        }

    def _mean_size(self, name: str) -> int:
        return round(statistics.mean(map(int, (self.lab.root / f"sizes.{name}").read_text().split())))


@torch.no_grad()
def held_out_loss(model: Any, text: bytes) -> float:
    length = model.config.max_position_embeddings
    sequences = torch.tensor(list(text[: len(text) // length * length])).view(-1, length)
    model.eval()
    total = sum(
        model(part, labels=part, use_cache=False).loss.item() * len(part) for part in sequences.split(64)
    )
    return total / len(sequences)
