"""A run's tokenizer, bytes or a bundle: text to ids, and the same ids from an exported model."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers

from peer.data.bundle import MAX_BUNDLE_BYTES, blaming_the_tokenizer, bundle_of, open_bundle
from peer.data.passages import passages
from peer.data.tokens import END_TOKEN, TOKEN_TYPE, tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

__all__ = ["MAX_BUNDLE_BYTES", "Tokenizer", "Tokens", "bundle_of"]

Tokens = NDArray[np.unsignedinteger[Any]]

BLOCK_BYTES = 1 << 18  # tokenized at once, on all cores

_END_TEXT = "<|endoftext|>"


class Tokenizer:
    """With no bundle, a token is a byte."""

    def __init__(self, bundle: bytes | None) -> None:
        self.bundle = bundle
        self.digest = "bytes" if bundle is None else hashlib.sha256(bundle).hexdigest()
        self.end_token: int = END_TOKEN
        self.dtype: np.dtype[np.unsignedinteger[Any]] = TOKEN_TYPE
        if bundle is None:
            return
        self._backend, special = open_bundle(bundle)
        self.end_token = self._backend.get_vocab()[special.eos_token]
        if self._backend.get_vocab_size() > 1 << 16:
            self.dtype = np.dtype("<u4")
        added = self._backend.get_added_tokens_decoder()
        # The unknown token stands for text, so text may become it.
        self._reserved = {self.end_token: special.eos_token} | {
            id_: each.content
            for id_, each in added.items()
            if each.special and each.content != special.unk_token
        }

    def encode(self, text: str) -> Tokens:
        """The ids that a corpus gives this document, without the end token."""
        data = text.encode()
        blocks = (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
        return np.concatenate([np.empty(0, self.dtype), *self.encode_packed(blocks)])

    def encode_packed(self, blocks: Iterable[bytes]) -> Iterator[Tokens]:
        """The ids of UTF-8 text with end marks, which are the same however it is divided into blocks."""
        if self.bundle is None:
            yield from map(tokenize, blocks)
            return
        for batch in passages(blocks):
            ids: list[int] = []
            for each, (_, ends) in zip(self._ids([text for text, _ in batch]), batch, strict=True):
                ids += each if self._reserved.keys().isdisjoint(each) else self._spelt_out(each)
                if ends:
                    ids.append(self.end_token)
            yield np.array(ids, self.dtype)

    def pretrained(self) -> "PreTrainedTokenizerFast":
        """A copy that transformers saves, and loads again offline."""
        from transformers import PreTrainedTokenizerFast

        if self.bundle is None:
            backend, special = _byte_backend(), {"bos_token": _END_TEXT, "eos_token": _END_TEXT}
        else:
            backend, named = open_bundle(self.bundle)
            special = named.model_dump(exclude_none=True)
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            split_special_tokens=True,  # text that spells out the end token is only text
            clean_up_tokenization_spaces=False,
            **special,
        )

    def _ids(self, texts: list[str]) -> list[list[int]]:
        with blaming_the_tokenizer():
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _spelt_out(self, ids: list[int]) -> Iterator[int]:
        """Some vocabularies, T5's for one, hold the special tokens as ordinary words too."""
        for id_ in ids:
            if id_ in self._reserved:
                letters = self._ids(list(self._reserved[id_]))
                yield from (each for letter in letters for each in letter if each not in self._reserved)
            else:
                yield id_


def _byte_backend() -> tokenizers.Tokenizer:
    # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}

    backend = tokenizers.Tokenizer(models.BPE(vocabulary | {_END_TEXT: END_TOKEN}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return backend
