"""Public runs with misbehaving peers, in one process, for the table of docs/security.md.

The peers train as in sweep.py. One core peer takes their uploads, and all that it does is the product's own
code: the spot checks, the standings, the plan with its limits, and the mean. Only peer 0 is invited.
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from peer.config.loading import load_spec
from peer.inner.optimizer import learning_rate
from peer.inner.parameters import trained_parameters
from peer.outer.aggregate import Aggregator, squared_norm
from peer.outer.codecs import CODECS, Floats
from peer.outer.encoding import Encoding
from peer.outer.optimizer import build_outer_optimizer
from peer.outer.spot_check import Reference, sample_of
from peer.outer.update import Update, local_shifts
from peer.protocol.collector import UploadCollector
from peer.protocol.commit import Attempt, Commit, Rules, first_commit
from peer.protocol.messages import Contribution, Offer, UpdateInfo
from peer.protocol.peers import PeerTable
from peer.protocol.planning import SuspensionList, make_plan
from peer.protocol.verdicts import verdict
from peer.protocol.work import LocalWork
from peer.runtime.gradients import MIN_TOKENS
from peer.sync.spot_checks import GradientWanted, SpotChecker
from scripts.reproduction.sweep import SimulatedSwarm, batches_of, sequences_of
from scripts.reproduction.trial import SPEC, Texts, held_out_loss, prepare_texts

ROUNDS, H, ROWS = 30, 40, 8
CORE, OURS, THEIRS = "0", "a" * 64, "b" * 64
VALIDATION = 512  # sequences
# In the hard cases: the rows of a peer with a tenth of the steps, one that reads C, and one that comes late.
SLOW, UNLIKE, NEWCOMER = 3, 4, 5
CONDUCTS = (
    "reversed",
    "reversed, as if on other text",
    "random",
    "zero",
    "thousandfold",
    "copied",
    "false tokens",
    "reversed once proven",
)
CROWD = ("reversed", "random", "zero", "reversed thousandfold", "copied")


@dataclass(frozen=True)
class Case:
    honest: int = 6
    hostile: tuple[str, ...] = ()  # the conduct of each
    public: bool = True
    core_trains: bool = True
    hard: bool = False
    codec: str = "int8"
    optimizer: str = "adamw"
    seeds: int = 3


def cases() -> dict[str, Case]:
    public = {"honest": Case()} | {each: Case(hostile=(each,) * 2) for each in CONDUCTS}
    public |= {"4 honest": Case(4), "4 honest, 50 new keys": Case(4, CROWD * 10)}
    opened = {
        f"open, {name}": replace(case, public=False, seeds=1 if case.hostile else 3)
        for name, case in public.items()
        if name not in ("4 honest", CONDUCTS[1])
    }
    idle = {
        f"core does not train, {name}": replace(public[name], core_trains=False, seeds=1)
        for name in ("honest", "reversed")
    }
    hard = {f"hard cases, {codec}": Case(hard=True, codec=codec, seeds=1) for codec in CODECS}
    hard["hard cases, Muon"] = Case(hard=True, codec="int4", optimizer="muon", seeds=1)
    return public | opened | idle | hard


class SimulatedRun:
    def __init__(self, case: Case, seed: int, texts: Texts, *, fast: bool) -> None:
        keys = {"seed": seed, "inner.steps": H, "outer.codec": case.codec, "inner.optimizer": case.optimizer}
        self._spec = spec = load_spec(str(SPEC), [f"{key}={value}" for key, value in keys.items()])
        self._case, self._random, self._swarm = (
            case,
            np.random.default_rng(seed),
            SimulatedSwarm(spec, ROWS, fast=fast),
        )
        self._shared, self._local = self._swarm.syncs[0].shared, self._swarm.local.numpy()
        self._encoding = encoding = Encoding(spec.outer, len(self._shared.weights))
        self._outer, self._mean = build_outer_optimizer(spec.outer, encoding), bytearray(encoding.nbytes)
        manual, c = (sequences_of(texts.train[name], spec.data.seq_len) for name in ("manual", "c"))
        held_out = torch.arange(len(manual)) % (len(manual) // VALIDATION) == 0
        self._validation = manual[held_out].long()
        self._batches = batches_of(manual[~held_out], (ROWS, spec.inner.batch_size), seed)
        self._unlike_batches = batches_of(c, (1, spec.inner.batch_size), seed)
        self._step_tokens = spec.inner.batch_size * spec.data.seq_len
        self._rules = Rules(
            ROUNDS, encoding.chunks, 1, 0, 1, 1, public=case.public, steps=H, step_tokens=self._step_tokens
        )
        self._links = PeerTable(CORE, self._rules, 0)
        self._links.with_invitation.add(CORE)
        self._collector = UploadCollector(CORE, self._links, LocalWork(True, lambda _: None), lambda _: None)
        self._checker = SpotChecker(self._answer)
        self._commit = first_commit(OURS, self._shared.hash, CORE, OURS, encoding.chunks)
        self._betrayed: set[str] = set()
        self.commits: list[Commit] = []
        self.outcomes: dict[str, Counter[str]] = {}
        self.loss = partial(self._loss, texts)

    def _loss(self, texts: Texts) -> float:
        return held_out_loss(self._swarm.shared_model(), texts.held_out["manual"])

    async def play(self, round: int) -> None:
        self._collector.moved(self._commit, head := self._commit.head(self._shared.hash))
        self._links.proven = self._commit.plan.proven
        self._checker.prepare(head.commit)
        self._train(round)
        updates = {}
        for peer, update, contribution in self._uploads(round):
            info, updates[peer] = UpdateInfo(contribution, round, head.commit, head.state, round), update
            square = sum(squared_norm(update.decode(chunk)) for chunk in range(self._encoding.chunks))
            outcome = await self._checker.check(
                info, update.encoding, update.decode, trusted=self._links.is_trusted(peer)
            )
            self.outcomes.setdefault(peer, Counter())[outcome] += 1
            self._collector.received(peer, info, square, outcome)
        offer = Offer(None, (), None, self._collector.offer(0), points=tuple(self._collector.points.items()))
        suspensions = SuspensionList(round + 1, ())
        plan = make_plan(
            self._commit, head.state, Attempt(1, CORE), {CORE: offer}, {CORE: None}, suspensions, self._rules
        )
        if plan is None:
            self._local[:] = self._shared.weights
            return
        aggregator = Aggregator.for_plan(self._encoding, plan)
        for chunk in range(self._encoding.chunks):
            parts = [updates[peer].chunk(chunk) for peer in plan.member_ids]
            bundle = (
                aggregator.bundles[0].encode(chunk, parts, exact=True) if aggregator.bundles else parts[0]
            )
            self._encoding.put(self._mean, chunk, aggregator.mean(chunk, [bundle]))
        self._commit = Commit(plan, OURS, verdict(plan, aggregator.squared_norms, self._commit).recent)
        self.commits.append(self._commit)
        self._outer.step(self._shared, self._mean, rates := self._outer.rates(plan))
        descent = partial(self._outer.last_descent, self._shared, self._mean, rates)
        for row, own in enumerate(self._local):
            if row < self._case.honest and (peer := self._name(row)) in plan.by_peer:
                for span, shift in local_shifts(self._encoding, descent, updates[peer]):
                    own[span] += shift
            else:
                own[:] = self._shared.weights

    def _name(self, row: int) -> str:
        return str(row + (not self._case.core_trains))

    def _train(self, round: int) -> None:
        for step in range(H):
            if step == H // 10:
                slow = self._local[SLOW].copy()
            batches = next(self._batches)
            if self._case.hard:
                batches[UNLIKE] = next(self._unlike_batches)[0]
            self._swarm.inner_step(batches, learning_rate(self._spec.inner, ROUNDS, round, step / H))
        if self._case.hard:
            self._local[SLOW] = slow

    def _uploads(self, round: int) -> Iterator[tuple[str, Update, Contribution]]:
        case, usual = self._case, Contribution(H * self._step_tokens, H, OURS, 0)
        unusual = {
            SLOW: replace(usual, tokens=usual.tokens // 10, steps=H // 10),
            UNLIKE: replace(usual, corpus=THEIRS),
        }
        for row in range(case.honest):
            if not (case.hard and row == NEWCOMER and round < ROUNDS // 2):
                yield (
                    self._name(row),
                    self._encoded(self._local[row]),
                    unusual.get(row, usual) if case.hard else usual,
                )
        for at, conduct in enumerate(case.hostile):
            peer, claim = f"hostile {at}", usual
            values = self._falsified(peer, conduct, self._shared.weights - self._local[ROWS - 1 - at % 2])
            if conduct == "false tokens":
                claim = replace(usual, tokens=1000 * usual.tokens, steps=1000 * H)
            elif conduct.endswith("other text"):
                claim = replace(usual, corpus=THEIRS)
            yield peer, self._encoded(self._shared.weights - values), claim

    def _falsified(self, peer: str, conduct: str, update: Floats) -> Floats:
        """`update` is what the peer would send if it were honest."""
        if conduct == "reversed once proven":
            self._betrayed |= {peer} & self._commit.plan.proven
            is_due = peer in self._betrayed if self._case.public else self._commit.round >= 3
            return -update if is_due else update
        if conduct == "random":
            return self._random.standard_normal(len(update), np.float32) * update.std()
        if conduct == "copied":
            return self._last_mean()
        sign = 0 if conduct == "zero" else -1 if conduct.startswith("reversed") else 1
        return update * np.float32(sign * (1000 if conduct.endswith("thousandfold") else 1))

    def _encoded(self, local: Floats) -> Update:
        return Update(self._encoding).encode(
            self._shared.weights, lambda *span: torch.from_numpy(local[slice(*span)])
        )

    def _last_mean(self) -> Floats:
        decode, places = partial(self._encoding.decode_mean, self._mean), np.arange(self._encoding.values)
        return sample_of(self._encoding, decode, places)

    def _answer(self, wanted: GradientWanted) -> None:
        """With the fewest tokens that a real peer takes, which are 5% of those of a round here."""
        model, count = self._swarm.shared_model().eval(), MIN_TOKENS // self._spec.data.seq_len
        tokens = self._validation[self._random.permutation(len(self._validation))[:count]]
        parts = torch.autograd.grad(
            model(tokens, labels=tokens).loss, list(trained_parameters(model).values())
        )
        gradient, known = (
            torch.cat([each.flatten() for each in parts]).numpy(),
            [self._shared.momentum.copy(), self._last_mean()],
        )
        wanted.done.set_result(Reference(self._commit.id, OURS, np.arange(len(gradient)), gradient, known))


def measure(case: Case, seed: int, texts: Texts, *, fast: bool) -> dict[str, Any]:
    run = SimulatedRun(case, seed, texts, fast=fast)

    async def play() -> None:
        for round in range(ROUNDS):
            await run.play(round)

    asyncio.run(play())
    plans = [commit.plan for commit in run.commits]
    volunteers = [peer for peer in run.outcomes if peer != CORE and not peer.startswith("hostile")]
    proven = {peer: [plan.round for plan in plans if peer in plan.proven] for peer in volunteers}
    sent = {peer: run.outcomes[peer].total() for peer in volunteers}
    credited = [plan.round for plan in plans for peer in plan.credits if peer.startswith("hostile")]
    return {
        "loss": run.loss(),
        "last hostile credit": max(credited, default=0),
        "hostile tokens": sum(
            n for plan in plans for peer, n in plan.credits.items() if peer.startswith("hostile")
        ),
        "honest uploads": sum(sent.values()),
        "honest refused": sum(sent.values())
        - sum(peer in plan.credits for plan in plans for peer in volunteers),
        "rounds to be proven": max(
            own[0] - ROUNDS + sent[peer] if own else ROUNDS for peer, own in proven.items()
        ),
        "standings lost": sum(bool(own) and len(own) <= plans[-1].round - own[0] for own in proven.values()),
        "outcomes": run.outcomes if len(run.outcomes) <= ROWS else {},
    }


def run(out: Path, docs: Path, only: str, fast: bool, report_only: bool) -> None:
    """The loss and the credit in public runs with misbehaving peers, and in open runs beside them.

    The same command goes on from the figures in --out, so two may share the work by --only.
    """
    torch.set_num_threads(1)
    texts, folder = prepare_texts(docs, out / "text"), out / "public"
    folder.mkdir(exist_ok=True)
    columns = {"loss": fmean, "last hostile credit": max, "rounds to be proven": max}
    columns |= dict.fromkeys(["hostile tokens", "honest uploads", "honest refused", "standings lost"], sum)
    print("| case | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for name, case in cases().items():
        paths = [folder / f"{name}, {seed}.json" for seed in range(case.seeds)]
        for seed, path in enumerate(paths):
            if not (path.exists() or report_only) and re.search(only, name):
                path.write_text(json.dumps(measure(case, seed, texts, fast=fast)))
        if all(path.exists() for path in paths):
            figures = [json.loads(path.read_bytes()) for path in paths]
            cells = (f"{combine([each[key] for each in figures]):.6g}" for key, combine in columns.items())
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
