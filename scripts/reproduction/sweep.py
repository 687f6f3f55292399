"""DiLoCo in one process, with no daemons or network, for comparing many settings quickly.

All peers' weights are rows of one tensor, and take their passes in one batch. The rest is the product's own
code: the inner optimizers and their schedule, the codecs, the mean, the outer step and the rule for local
weights. The model and the text are those of the trials with real peers.
"""

import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from peer.config.loading import load_spec
from peer.config.spec import RunSpec
from peer.inner.optimizer import InnerOptimizer, hidden_matrices, learning_rate
from peer.inner.parameters import trained_parameters
from peer.outer.aggregate import Aggregator
from peer.outer.encoding import Encoding
from peer.outer.optimizer import SharedState, build_outer_optimizer, outer_rates
from peer.outer.update import Update, local_shifts
from scripts.reproduction.trial import SPEC, Texts, held_out_loss, prepare_texts

GROUP = 8  # peers in one batched pass
# Beside the keys of the spec. `steps` is for each peer, in all, and `late` of them pass during a sync. With
# `fragments`, the model is synced in that many parts, each at its own time in the round (Streaming DiLoCo).
SWEEP_KEYS = {"peers": 8, "steps": 5040, "late": 0, "fragments": 1}


class SimulatedSync:
    """Syncs the model, or one fragment of it. `local` has a row for each peer."""

    def __init__(self, spec: RunSpec, local: Tensor) -> None:
        self._spec, self._local, self._encoding = spec, local, Encoding(spec.outer, local.shape[1])
        self._outer = build_outer_optimizer(spec.outer, self._encoding)
        self.shared = SharedState(local[0].numpy().copy(), np.zeros(local.shape[1], np.float32))
        self.update_bytes = self.mean_bytes = self.round = 0  # The bytes are one peer's, over all rounds.
        self._updates: list[Update] = []

    def send(self) -> None:
        self._updates = [
            Update(self._encoding).encode(self.shared.weights, lambda start, stop, own=own: own[start:stop])
            for own in self._local
        ]

    def receive(self, *, overlapped: bool) -> None:
        encoding, updates, tokens = self._encoding, self._updates, [1] * len(self._local)
        if not updates:
            return
        self._updates, self.round = [], self.round + 1
        aggregator, mean = Aggregator(encoding, tokens), bytearray(encoding.nbytes)
        for chunk in range(encoding.chunks):
            parts = [update.chunk(chunk) for update in updates]
            piece = aggregator.mean(chunk, parts)
            encoding.put(mean, chunk, piece)
            self.update_bytes += sum(map(len, parts)) / len(parts)
            self.mean_bytes += len(piece)
        rates = outer_rates(self._spec.outer, self.round, tokens)
        self._outer.step(self.shared, mean, rates)
        descent = partial(self._outer.last_descent, self.shared, mean, rates)
        for own, update in zip(self._local.numpy(), updates, strict=True):
            if encoding.update_codec.lossless and not overlapped:
                own[:] = self.shared.weights
            else:
                for span, shift in local_shifts(encoding, descent, update):
                    own[span] += shift


class SimulatedSwarm:
    def __init__(self, spec: RunSpec, peers: int, *, fast: bool, fragments: int = 1) -> None:
        bf16 = fast and torch.cpu._is_avx512_bf16_supported()
        self._spec, self._peers, self._dtype = spec, peers, torch.bfloat16 if bf16 else torch.float32
        torch.manual_seed(spec.seed)
        config = AutoConfig.for_model(**spec.model.config, vocab_size=257)
        self.model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        self._named = trained_parameters(self.model)
        initial = torch.cat([each.detach().flatten() for each in self._named.values()])
        self.local = initial.repeat(peers, 1)
        self.syncs = [SimulatedSync(spec, part) for part in self.local.tensor_split(fragments, dim=1)]
        self._gradients = torch.zeros_like(self.local)
        self._groups = [
            (self._parts(weights), list(self._parts(gradients).values()))
            for weights, gradients in zip(self.local.split(GROUP), self._gradients.split(GROUP), strict=True)
        ]
        self._gradients_of: Callable[..., dict[str, Tensor]] = vmap(grad(self._loss))
        if fast:
            batches = torch.zeros(
                min(peers, GROUP), spec.inner.batch_size, spec.data.seq_len, dtype=torch.long
            )
            torch.compiler.reset()
            self._gradients_of = torch.compile(
                make_fx(lambda weights, tokens: self._gradients_of(weights, tokens))(
                    self._groups[0][0], batches
                )
            )
        parameters, matrices = {}, hidden_matrices(self.model)
        for peer, (weights, gradients) in enumerate(zip(self.local, self._gradients, strict=True)):
            pairs = zip(self._parts(weights).items(), self._parts(gradients).values(), strict=True)
            for (name, values), gradient in pairs:
                parameters[f"{peer}/{name}"] = parameter = torch.nn.Parameter(values)
                parameter.grad = gradient
        theirs = {f"{peer}/{name}" for peer in range(peers) for name in matrices}
        self._inner = InnerOptimizer(parameters, spec.inner, theirs, bf16=bf16)

    def _parts(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([each.numel() for each in self._named.values()], -1)
        pairs = zip(self._named.items(), pieces, strict=True)
        return {name: piece.unflatten(-1, each.shape).detach() for (name, each), piece in pairs}

    def _loss(self, weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        mask = torch.full((1, 1, tokens.shape[1], tokens.shape[1]), -math.inf, dtype=self._dtype).triu(1)
        weights = {name: each.to(self._dtype) for name, each in weights.items()}
        inputs = {"attention_mask": mask, "use_cache": False}
        logits = functional_call(self.model, weights, (tokens,), inputs).logits.float()
        return cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    def inner_step(self, batches: Tensor, rate: float) -> None:
        for (weights, gradients), tokens in zip(self._groups, batches.split(GROUP), strict=True):
            torch._foreach_copy_(gradients, list(self._gradients_of(weights, tokens).values()))
        self._gradients /= (self._gradients.norm(dim=1, keepdim=True) / self._spec.inner.clip_norm).clamp(
            min=1
        )
        self._inner.step(rate)

    def shared_model(self) -> torch.nn.Module:
        weights = np.concatenate([sync.shared.weights for sync in self.syncs])
        self.model.load_state_dict(self._parts(torch.from_numpy(weights)), strict=False)
        return self.model


def simulate(setting: dict[str, Any], texts: Texts, *, fast: bool) -> dict[str, Any]:
    """Trains with one setting, and returns its loss and the encoded bytes of a round."""
    began, keys = time.process_time(), SWEEP_KEYS | setting
    peers, steps, late, fragments = (int(keys.pop(key)) for key in SWEEP_KEYS)
    spec = load_spec(str(SPEC), [f"{key}={value}" for key, value in keys.items()])
    h, length = spec.inner.steps, spec.data.seq_len
    swarm, rounds = SimulatedSwarm(spec, peers, fast=fast, fragments=fragments), steps // h
    batches = batches_of(
        sequences_of(texts.train["manual"], length), (peers, spec.inner.batch_size), spec.seed
    )
    for step in range(rounds * h):
        swarm.inner_step(next(batches), learning_rate(spec.inner, rounds, step // h, step % h / h))
        for at, sync in enumerate(swarm.syncs):
            position = step + 1 + at * h // fragments  # in this fragment's own rounds
            if late and (position - late) % h == 0:
                sync.receive(overlapped=True)
            if position % h == 0 and step + 1 < rounds * h:
                sync.send()
                if not late:
                    sync.receive(overlapped=False)
    for sync in swarm.syncs:
        sync.receive(overlapped=True)
        sync.send()
        sync.receive(overlapped=False)
    return {
        "loss": held_out_loss(swarm.shared_model(), texts.held_out["manual"]),
        "h": h,
        "parameters": swarm.model.num_parameters(),
        "update_bytes": int(sum(sync.update_bytes for sync in swarm.syncs) / rounds),
        "mean_bytes": sum(sync.mean_bytes for sync in swarm.syncs) // rounds,
        "seconds": int(time.process_time() - began),
    }


def sequences_of(path: Path, length: int) -> Tensor:
    text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    return text[: len(text) // length * length].view(-1, length)


def batches_of(sequences: Tensor, shape: tuple[int, int], seed: int) -> Iterator[Tensor]:
    """Settings with one seed read the same text, which takes much of the noise out of their differences."""
    generator, size = torch.Generator().manual_seed(seed), math.prod(shape)
    while True:
        order = torch.randperm(len(sequences), generator=generator)
        for rows in order[: len(order) // size * size].view(-1, *shape):
            yield sequences[rows].long()


def sweep(grid: Sequence[str], out: Path, docs: Path, fast: bool) -> None:
    """Tries every combination of some settings in one process, and prints a line of JSON for each.

    For example: `scripts/reproduce sweep peers=8 inner.optimizer=muon "inner.lr=3e-3 6e-3"`.
    """
    torch.set_num_threads(1)
    texts = prepare_texts(docs, out / "text")
    values = {key: text.split() for key, _, text in (each.partition("=") for each in grid)}
    for chosen in itertools.product(*values.values()):
        setting = dict(zip(values, chosen, strict=True))
        print(json.dumps(setting | simulate(setting, texts, fast=fast)), flush=True)
