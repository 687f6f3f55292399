"""Plain DiLoCo in one process, with no peers, network or codec, for comparing many settings quickly."""

import argparse
import itertools
import json
import math
from collections.abc import Callable

import torch
import yaml
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HELD_OUT_SEQUENCES = 2048


def build(config: dict[str, object]) -> tuple[Tensor, Callable[[Tensor], dict[str, Tensor]], Callable]:
    """The initial weights as one vector, a function that names its parts, and the loss."""
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config, vocab_size=257), attn_implementation="eager"
    ).to(DEVICE)
    named = dict(model.named_parameters())

    def parts(flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([value.numel() for value in named.values()], -1)
        return {
            name: piece.unflatten(-1, named[name].shape) for name, piece in zip(named, pieces, strict=True)
        }

    def loss(weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
        mask = torch.full((1, 1, tokens.shape[1], tokens.shape[1]), -math.inf, device=DEVICE).triu(1)
        logits = functional_call(
            model, weights, (tokens,), {"attention_mask": mask, "use_cache": False}
        ).logits
        return cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    return torch.cat([value.detach().flatten() for value in named.values()]), parts, loss


def sweep(**options: object) -> None:
    """Tries a grid of outer settings in one process, on a GPU if there is one.

    All replicas are in one batch. This is how the `auto` rule was chosen, which `scripts/reproduce paper`
    then tests with real swarms. It prints one line of JSON for each setting.
    """
    args = argparse.Namespace(**options)
    spec = yaml.safe_load(args.config.read_text())
    length, warmup = spec["data"]["seq_len"], spec["inner"]["warmup_steps"]
    torch.manual_seed(args.seed)
    torch.set_float32_matmul_precision("high")
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).to(DEVICE)
    sequences = text[: len(text) // length * length].view(-1, length).long()
    sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))]
    held_out, train = sequences[:HELD_OUT_SEQUENCES], sequences[HELD_OUT_SEQUENCES:]
    initial, parts, loss = build(spec["model"]["config"])

    grid = itertools.product(args.inner_lr, args.outer_lr, args.momentum, args.ramp)
    settings = [setting for setting in grid if setting[2] or setting[3] == args.ramp[0]]
    inner_lr, outer_lr, momentum, ramp = torch.tensor(settings, device=DEVICE).T[:, :, None, None]
    shared = initial.repeat(len(settings), 1, 1)
    local = shared.repeat(1, args.peers, 1)
    velocity, first, second = torch.zeros_like(shared), torch.zeros_like(local), torch.zeros_like(local)
    gradients = vmap(grad(loss))

    for step in range(args.steps):
        # All settings read the same text, which takes much of the noise out of their differences.
        batch = train[torch.randint(len(train), (args.peers, args.batch_size), device=DEVICE)]
        named = gradients(parts(local.flatten(0, 1)), batch.repeat(len(settings), 1, 1))
        g = torch.cat([value.flatten(1) for value in named.values()], 1).view_as(local)
        g /= g.norm(dim=-1, keepdim=True).clamp(min=1)
        cosine = (1 + math.cos(math.pi * (step - warmup) / (args.steps - warmup))) / 2
        lr = inner_lr * ((step + 1) / warmup if step < warmup else 0.1 + 0.9 * cosine)
        first.lerp_(g, 0.1)
        second.lerp_(g.square_(), 0.001)
        scale = lr * math.sqrt(1 - 0.999 ** (step + 1)) / (1 - 0.9 ** (step + 1))
        local.mul_(1 - 0.1 * lr).addcmul_(first / second.sqrt().add_(1e-8), scale, value=-1)
        round, into_round = divmod(step + 1, args.h)
        if not into_round:
            mu = torch.minimum(momentum, round / (round + ramp))
            g = shared - local.mean(1, keepdim=True)
            velocity = mu * velocity + g
            shared -= outer_lr * (g + mu * velocity)
            local.copy_(shared)

    cell = {key: getattr(args, key) for key in ("peers", "h", "steps", "batch_size", "seed")}
    for setting, weights in zip(settings, shared[:, 0], strict=True):
        keys = dict(zip(("inner_lr", "outer_lr", "momentum", "ramp"), setting, strict=True))
        print(json.dumps(cell | keys | {"loss": loss(parts(weights), held_out).item()}))
