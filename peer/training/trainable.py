"""Founding fits the model to its tokens, but a spec from the network need not have been founded that way."""

import torch
import transformers

from peer.config.spec import RunSpec
from peer.errors import Failure
from peer.training.config_values import context_of
from peer.training.memory import machine_bytes
from peer.training.model import skeleton
from peer.training.packing import keeps_texts_apart

LOGIT_BYTES = 8  # the logit and its log-softmax, in fp32
_TELL = "Tell the run's owner, since no peer can train this"


def check_trainable(spec: RunSpec, tokens: int, device: torch.device) -> None:
    """`tokens` is the size of the tokenizer's vocabulary."""
    config, seq_len = (
        skeleton(spec.model.config, pretrained=bool(spec.model.pretrained)).config,
        spec.data.seq_len,
    )
    rows = getattr(config, "vocab_size", None) or tokens
    if tokens > rows:
        raise Failure(f"the run's tokenizer has {tokens:,} tokens, and its model only {rows:,}. {_TELL}")
    if (context := context_of(config)) and seq_len > context[1]:
        raise Failure(
            f"the run's data.seq_len ({seq_len:,}) is past its model's context ({context[1]:,}). {_TELL}"
        )
    # A GPU reports that its memory has run out, whereas the system would kill us.
    if device.type == "cpu" and (needed := LOGIT_BYTES * seq_len * rows) > (available := machine_bytes()):
        raise Failure(
            f"one sequence of {seq_len:,} tokens, with a vocabulary of {rows:,}, needs at least "
            f"{needed / 1e9:,.1f} GB of memory, and this machine has {available / 1e9:.1f} GB. "
            "Use a larger machine or --no-train, or found a run with a lower data.seq_len"
        )
    if spec.data.packing == "masked" and not keeps_texts_apart(spec):
        raise Failure(
            f"the run masks the texts of a sequence from one another, and with transformers "
            f"{transformers.__version__} its model lets them mix. Install the owner's release"
        )
