"""The byte vocabulary as a tokenizer that transformers saves, and loads again offline."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from peer.data.tokens import END_TOKEN

_END_TEXT = "<|endoftext|>"


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """A tokenizer that gives a text the same ids as a corpus does."""
    # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}

    backend = Tokenizer(models.BPE(vocabulary | {_END_TEXT: END_TOKEN}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=_END_TEXT,
        eos_token=_END_TEXT,
        split_special_tokens=True,  # text that spells out the end token is only text
        clean_up_tokenization_spaces=False,
    )
