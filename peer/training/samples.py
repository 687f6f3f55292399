"""Lets a model write, the same each time for the same weights."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from peer.training.config_values import context_of
from peer.training.quiet import quiet
from peer.types import replace_controls


def sample_text(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, max_tokens: int
) -> str:
    """The prompt and a random continuation, safe to print."""
    tokens = tokenizer.encode(prompt) or [tokenizer.eos_token_id]
    # With no end token, since a sample that ends at once shows nothing.
    style = {"do_sample": True, "top_k": 20, "temperature": 0.8, "suppress_tokens": [tokenizer.eos_token_id]}
    text = str(tokenizer.decode(tokens + _write(model, tokens, max_tokens, style), skip_special_tokens=True))
    # Bytes from a model can spell a terminal's escape sequences.
    return replace_controls(text, lambda each: each if each in "\n\t" else "\N{REPLACEMENT CHARACTER}")


def likeliest(model: PreTrainedModel, tokens: list[int], max_tokens: int, ends: Sequence[int]) -> list[int]:
    """The likeliest token each time, up to one of `ends`."""
    return _write(model, tokens, max_tokens, {"eos_token_id": list(ends), "pad_token_id": ends[0]})


def _write(model: Any, tokens: list[int], max_tokens: int, style: dict[str, Any]) -> list[int]:
    _, context = context_of(model.config) or ("", len(tokens) + max_tokens)
    # A prompt that leaves no room is read only as far back as half the context.
    seen = tokens if len(tokens) < context else tokens[-(context // 2) :]
    if (count := min(max_tokens, context - len(seen))) < 1:
        return []
    training = model.training
    model.eval()
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            prompt = torch.tensor([seen], device=model.device)
            settings = GenerationConfig(
                max_new_tokens=count, remove_invalid_values=True, use_cache=True, **style
            )
            output = model.generate(prompt, settings, attention_mask=torch.ones_like(prompt))
    finally:
        model.train(training)
    return list(output[0, len(seen) :].tolist())
