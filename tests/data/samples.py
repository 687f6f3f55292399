"""Small tokenizers, made on the spot."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|end|>"
PROSE = "".join(f"Line {n}: naïve café,  it's “quoted” 日本語.\n\n" for n in range(100))


def bundled(backend, **special):
    roles = {"eos_token": END, "bos_token": None, "pad_token": None, "unk_token": None} | special
    backend.add_special_tokens([token for token in roles.values() if token])
    content = {"format": 1, "special_tokens": roles, "tokenizer": json.loads(backend.to_str())}
    return json.dumps(content).encode()


def trained_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([PROSE], trainer)
    return backend


@cache
def bpe_bundle():
    return bundled(trained_bpe())


def word_bundle(size):
    """The word wN has id N, and the end token is a word too."""
    vocabulary = {END: 0, "?": 1} | {f"w{n}": n for n in range(2, size)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return bundled(backend, unk_token="?")
