"""A run's tokenizer: text to ids, and the same ids from the exported model.

A run uses either a bundle (bundle.py) or bytes, where a token's id is its byte's value and one more id ends a
document. Both kinds of corpus tokenize through this class, and so do sampling and export.

Text can spell out a special token. In a corpus of files, which its user prepared, that is the token, as in
transformers: see `encode_packed`. Peers that hold one corpus must get the same ids, so this goes for a peer's
copy and for the builtin corpus too. In streamed text, which anyone may have written, and inside the turn of a
chat, it stays words: see `encode`.

The tokenizers library needs over 100 bytes of memory for each byte of its input, so long text is first cut
into passages, at places that depend only on the text. A cut goes before a lone space where there is one,
since nearly every tokenizer starts a new word there anyway, and never inside the spelling of a special token.
"""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, processors

from peer.data.bundle import blaming_the_tokenizer, open_bundle
from peer.data.chat_template import BUILTIN_TEMPLATE, ChatEncoder
from peer.types import BOUNDARY

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


Tokens = NDArray[np.integer[Any]]

END_TOKEN = 256  # of the byte vocabulary
_END_TEXT = "<|endoftext|>"
TOKEN_TYPE = np.dtype("<u2")

# Ends each document in decoded text. UTF-8 never uses this byte, so no text can imitate it.
END_MARK = b"\xff"
# Begins a document that is a chat. UTF-8 never uses this byte either.
CHAT_MARK = b"\xfe"

BLOCK_BYTES = 1 << 18  # tokenized at once, on all cores
# Peers that share a corpus must get the same tokens, so this is part of the protocol.
PASSAGE_BYTES = 1 << 16
_LONGEST_SPECIAL = 128  # A longer spelling may be cut.

# Each matches up to the last place of its kind: before a lone space, after a lone line feed, anywhere.
_CUTS = [
    re.compile(pattern, re.DOTALL) for pattern in (rb".*\S(?= \S)", rb".*\S\n(?=\S)", rb".+(?=[^\x80-\xbf])")
]


class Tokenizer:
    """With no bundle, a token is a byte. A bundle that is unsafe or malformed raises Failure."""

    def __init__(self, bundle: bytes | None) -> None:
        self.bundle = bundle
        self.digest = "bytes" if bundle is None else hashlib.sha256(bundle).hexdigest()
        self.end_token: int = END_TOKEN
        self.dtype: np.dtype[np.unsignedinteger[Any]] = TOKEN_TYPE
        self.start_token: int | None = None  # if the model expects one before every text
        self.chat_template = BUILTIN_TEMPLATE
        self._named = {"bos_token": _END_TEXT, "eos_token": _END_TEXT}
        if bundle is None:
            return
        self._backend, content = open_bundle(bundle)
        special = content.special_tokens
        self._named = special.model_dump(exclude_none=True)
        self.end_token = self._backend.get_vocab()[special.eos_token]
        if content.adds_start:
            self.start_token = self._backend.token_to_id(self._named["bos_token"])
        self.chat_template = (
            content.chat_template or "{{ bos_token }}" * content.adds_start + BUILTIN_TEMPLATE
        )
        if self._backend.get_vocab_size() > 1 << 16:
            self.dtype = np.dtype("<u4")
        added = self._backend.get_added_tokens_decoder()
        # The ids that plain text must not become. The unknown token stands for text, so it is not among them.
        self._reserved = {self.end_token: special.eos_token} | {
            id_: each.content
            for id_, each in added.items()
            if each.special and each.content != special.unk_token
        }

    @property
    def size(self) -> int:
        """One more than the largest id."""
        return 1 + (max(self._backend.get_vocab().values()) if self.bundle else END_TOKEN)

    @property
    def separator(self) -> list[int]:
        """What goes between documents."""
        start = self.start_token
        return [self.end_token] + ([] if start is None or start == self.end_token else [start])

    @property
    def masked_separator(self) -> list[int]:
        """With a boundary. The next text can't see the end token, so that can't serve as its start."""
        return [self.end_token | BOUNDARY] + ([] if self.start_token is None else [self.start_token])

    @cached_property
    def chat(self) -> ChatEncoder:
        """Tokenizes chats. The first use starts the process that renders the template."""
        return ChatEncoder(
            self.chat_template, self._special_backend, self._named, lambda text: self.encode(text).tolist()
        )

    def ends(self, *, chats: bool) -> list[int]:
        """The tokens at which a model should stop writing."""
        closer = self.chat.closer if chats else None
        return [self.end_token] + ([] if closer is None or closer == self.end_token else [closer])

    def decode(self, ids: list[int], *, special: bool = False) -> str:
        backend = _byte_backend() if self.bundle is None else self._backend
        with blaming_the_tokenizer():
            return str(backend.decode(ids, skip_special_tokens=not special))

    def opening(self, text: str) -> list[int]:
        """The tokens of a text that a model is to continue."""
        start = [] if self.start_token is None else [self.start_token]
        return start + list(self.encode(text, special=True).tolist())

    def with_start(self, sequences: NDArray[np.int64]) -> NDArray[np.int64]:
        """The start token takes the place of the first, which nothing predicts. A chat has its own start."""
        if self.start_token is not None:
            sequences[sequences[:, 0] >= 0, 0] = self.start_token
        return sequences

    def encode(self, text: str, *, special: bool = False) -> Tokens:
        """The ids of one text, with no start or end token. It yields special tokens only with `special`."""
        data, parts = text.encode(), [np.empty(0, self.dtype)]
        blocks = (data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
        for batch in passages(blocks, self._spellings if special else ()):
            parts += self._encode([passage for passage, _ in batch], special)
        return np.concatenate(parts)

    def encode_packed(self, blocks: Iterable[bytes], *, boundaries: bool = False) -> Iterator[Tokens]:
        """The ids of UTF-8 text with end marks, which are the same however it is divided into blocks.

        A document that spells out its own start or end token does not get a second one. With `boundaries`
        the ids are int32, and BOUNDARY is set in each that ends a document.
        """
        separator, end = np.array(self.separator, self.dtype), self._named["eos_token"]
        if boundaries:
            separator = np.array(self.masked_separator, "<i4")
        after_separator = False
        for batch in passages(blocks, self._spellings):
            texts = [text.rstrip() if ends and text.rstrip().endswith(end) else text for text, ends in batch]
            parts = [separator[:0]]
            for ids, (_, ends) in zip(self._encode(texts, special=True), batch, strict=True):
                if after_separator and len(ids) and ids[0] == self.separator[-1]:
                    ids = ids[1:]
                if ends and len(ids) and ids[-1] == self.end_token:
                    ids = ids[:-1]
                if boundaries:
                    ids = ids.astype("<i4")
                    for text_end in self._text_ends:
                        ids[ids == text_end] |= BOUNDARY
                parts += [ids, separator] if ends else [ids]
                after_separator = ends
            yield np.concatenate(parts)

    def pretrained(self, *, chats: bool = False) -> "PreTrainedTokenizerFast":
        """A copy that transformers saves, and loads again offline.

        Text that spells out a special token is only text, except with `chats`, whose template needs them.
        """
        from transformers import PreTrainedTokenizerFast

        backend = self._plain_backend()
        if self.start_token is not None:
            start = self._named["bos_token"]
            backend.post_processor = processors.TemplateProcessing(
                single=[start, "$A"],
                pair=[start, "$A", start, "$B"],
                special_tokens=[(start, self.start_token)],
            )
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            split_special_tokens=not chats,
            clean_up_tokenization_spaces=False,
            **({"chat_template": self.chat_template} if chats else {}),
            **self._named,
        )

    def _plain_backend(self) -> tokenizers.Tokenizer:
        """A copy that reads special tokens as such."""
        backend = _byte_backend() if self.bundle is None else open_bundle(self.bundle)[0]
        backend.encode_special_tokens = False
        return backend

    @cached_property
    def _special_backend(self) -> tokenizers.Tokenizer:
        return self._plain_backend()

    @cached_property
    def _spellings(self) -> list[str]:
        added = self._special_backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    @cached_property
    def _text_ends(self) -> set[int]:
        """Tokens that part documents wherever they are spelt out. Other end tokens may end a mere turn."""
        found = map(self._special_backend.token_to_id, (_END_TEXT, "<|end_of_text|>"))
        return {id_ for id_ in found if id_ is not None and id_ != self.start_token}

    def _encode(self, texts: list[str], special: bool) -> list[NDArray[np.unsignedinteger[Any]]]:
        if self.bundle is None:
            end = _END_TEXT.encode()
            return [tokenize(text.encode().replace(end, END_MARK if special else end)) for text in texts]
        if special:
            return [np.array(ids, self.dtype) for ids in _ids(self._special_backend, texts)]
        return [
            np.array(ids if self._reserved.keys().isdisjoint(ids) else [*self._spelt_out(ids)], self.dtype)
            for ids in _ids(self._backend, texts)
        ]

    def _spelt_out(self, ids: list[int]) -> Iterator[int]:
        """Some vocabularies, T5's for one, hold the special tokens as ordinary words too."""
        for id_ in ids:
            if id_ in self._reserved:
                letters = _ids(self._backend, list(self._reserved[id_]))
                yield from (each for letter in letters for each in letter if each not in self._reserved)
            else:
                yield id_


def _ids(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    with blaming_the_tokenizer():
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _byte_backend() -> tokenizers.Tokenizer:
    """The byte vocabulary, in the form that transformers can save and load."""
    # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}

    backend = tokenizers.Tokenizer(models.BPE(vocabulary | {_END_TEXT: END_TOKEN}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([_END_TEXT])
    return backend


def tokenize(text: bytes) -> NDArray[np.uint16]:
    """The byte tokens of any stretch of UTF-8 text with end marks."""
    tokens = np.frombuffer(text, np.uint8).astype(TOKEN_TYPE)
    tokens[tokens == END_MARK[0]] = END_TOKEN
    return tokens


def passages(blocks: Iterable[bytes], special: Iterable[str] = ()) -> Iterator[list[tuple[str, bool]]]:
    """The passages that each block of UTF-8 with end marks completes, and whether each ends a document."""
    rest, spellings = b"", sorted(map(str.encode, special))
    for block in blocks:
        *ended, unfinished = (rest + block).split(END_MARK)
        batch = []
        for document in ended:
            *early, last = _cut(document, spellings)
            batch += [*((each.decode(), False) for each in early), (last.decode(), True)]
        *early, rest = _cut(unfinished, spellings)
        yield batch + [(each.decode(), False) for each in early]
    if rest:
        yield [(rest.decode(), False)]


def _cut(text: bytes, spellings: list[bytes]) -> Iterator[bytes]:
    start = 0
    while len(text) - start > PASSAGE_BYTES:
        stop = next(found.end() for cut in _CUTS if (found := cut.match(text, start, start + PASSAGE_BYTES)))
        near = range(max(start + 1, stop - _LONGEST_SPECIAL), stop)
        stop = next((at for at in near if _begins_one(text[at:stop], spellings)), stop)
        yield text[start:stop]
        start = stop
    yield text[start:]


def _begins_one(text: bytes, spellings: list[bytes]) -> bool:
    """Whether one of the sorted spellings begins with this text."""
    index = bisect_left(spellings, text)
    return index < len(spellings) and spellings[index].startswith(text)
