"""Sizes a run to its founder's text, for a spec with `data.fit_to_text`, such as the `finetune` preset.

Settings that suit a book fail on a club's fifty chats: all epochs fall in one round, so there is no curve,
and there are too few steps to learn a fact. So sequences are made as short as the chats allow, a small text
is read more often, and rounds are made short enough that there are many. launch.py calls this once, as it
founds the run. The results go into the spec, so every peer has the same. docs/finetuning.md has the figures.
"""

import math
from collections.abc import Callable
from typing import Any

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.data.corpus import MIN_SEQUENCES, Corpus, open_corpus
from peer.data.tokenizer import Tokenizer
from peer.storage.folder import corpus_cache

# For a text of some size, and for a founder that has none.
USUAL = {"data.seq_len": 512, "data.max_epochs": 3, "inner.steps": 40}
SHORTEST, LONGEST = 128, 2048  # sequences. Shorter ones would cut a friend's chats, though not the founder's.
MAX_SPLIT = 0.02  # of the chats, that may be longer than a sequence
WANTED_STEPS = 400  # in the whole run, over all who share the text
MAX_EPOCHS = 20
WANTED_ROUNDS = 48  # of a lone peer. Four who share the text still get twelve.


def fitted_values(
    spec: RunSpec, wanted: list[str], tokenizer: Tokenizer, text: MachineSettings | None, context: int | None
) -> dict[str, Any]:
    """A value for each of the `wanted` keys. `context` is the model's."""
    data, longest = spec.data, min(context or LONGEST, LONGEST)
    if not (wanted and text and text.data):
        return {key: min(USUAL[key], longest) for key in wanted}

    def corpus_at(seq_len: int) -> Corpus:
        return open_corpus(
            text.data, text.encoding, seq_len, corpus_cache(), use="sample",
            text_field=data.text_field, chat_fields=data.chat_fields, tokenizer=tokenizer,
            packing=data.packing or "masked",
        )  # fmt: skip

    corpus = _best_cut(corpus_at, longest) if "data.seq_len" in wanted else corpus_at(data.seq_len)
    an_epoch = corpus.trained / spec.inner.batch_size
    epochs = data.max_epochs
    if "data.max_epochs" in wanted:
        epochs = min(max(math.ceil(WANTED_STEPS / an_epoch), USUAL["data.max_epochs"]), MAX_EPOCHS)
    steps = int(min(max((epochs or math.inf) * an_epoch / WANTED_ROUNDS, 1), USUAL["inner.steps"]))
    values = {"data.seq_len": corpus.seq_len, "data.max_epochs": epochs, "inner.steps": steps}
    return {key: values[key] for key in wanted}


def _best_cut(corpus_at: Callable[[int], Corpus], longest: int) -> Corpus:
    corpus = corpus_at(min(USUAL["data.seq_len"], longest))
    while corpus.split_chats > MAX_SPLIT * corpus.chats and 2 * corpus.seq_len <= longest:
        corpus = corpus_at(2 * corpus.seq_len)
    while corpus.trained * USUAL["data.max_epochs"] < WANTED_STEPS and corpus.seq_len >= 64:
        shorter, is_too_few = corpus_at(corpus.seq_len // 2), corpus.tokens // corpus.seq_len < MIN_SEQUENCES
        if not is_too_few and (shorter.seq_len < SHORTEST or shorter.split_chats):
            break
        corpus = shorter
    return corpus
