"""A tokenizer as one blob of JSON, which the run's founder makes and any peer can check and load.

The founder calls `bundle_of` once, and the run's spec pins the result by its digest. Other peers get those
bytes from the swarm, and `Tokenizer` loads them with `open_bundle`, so all tokenize alike without the Hub. A
bundle holds the tokenizers library's own JSON, the names of the special tokens and any chat template. It
holds no path, and the template runs only in a sandbox.

A bundle is untrusted input. Besides its size, we bound how much longer its steps can make a text: forty steps
that each double it fit in two kilobytes, and the library would follow them until memory ran out.
"""

import base64
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import tokenizers
from pydantic import BaseModel, Field, ValidationError

from peer.errors import BadInput, Failure

MAX_BUNDLE_BYTES = 32 << 20
MAX_TOKEN_CHARACTERS = 1 << 12
MAX_GROWTH = 256  # The worst case of a byte-level tokenizer with NFKC is 72.

# The most characters that one can become. Steps that are not named here split a text, or shorten it.
_FACTORS = {
    "NFC": 3,
    "NFD": 4,
    "NFKC": 18,
    "NFKD": 18,
    "Lowercase": 2,
    "BertNormalizer": 4,
    "ByteLevel": 4,
    "Metaspace": 2,
    "BPEDecoder": 2,
    "CTC": 2,
}

# We add no tokens to a text, cut none from it, and want the same ids every time.
_UNUSED = dict.fromkeys(["post_processor", "truncation", "padding"])
_CHOICES = "Set tokenizer to bytes, a Hub id such as HuggingFaceTB/SmolLM2-135M, or a tokenizer's folder."


class SpecialTokens(BaseModel, extra="forbid", strict=True):
    eos_token: str
    bos_token: str | None
    pad_token: str | None
    unk_token: str | None


class TokenizerBundle(BaseModel, extra="forbid", strict=True):
    """The JSON of a bundle. Its fields are stored and sent, so they keep their names."""

    format: Literal[1]
    special_tokens: SpecialTokens
    tokenizer: dict[str, Any]
    chat_template: str | None = Field(default=None, max_length=1 << 18)
    adds_start: bool = False  # whether bos_token goes before every text


def bundle_of(
    name: str, revision: str | None = None, *, pretrained: bool = False, rows: int | None = None
) -> bytes:
    """The bundle of a Hub id or a folder on this machine. Only a `pretrained` model needs its start token.

    `rows` is the size of that model's embedding.
    """
    loaded = _load(name, revision)
    backend = getattr(loaded, "backend_tokenizer", None)
    if backend is None:
        raise BadInput(f"Tokenizer {name} has no tokenizer.json, and can't be converted to one. {_CHOICES}")
    # Given only a model's config, transformers makes up a tokenizer that knows no words.
    if not backend.get_vocab().keys() - loaded.get_added_vocab().keys() - {"▁"}:
        raise BadInput(f"{name} holds no tokenizer. {_CHOICES}")
    if loaded.eos_token is None:
        raise BadInput(
            f"Tokenizer {name} has no end token to put between documents. "
            "Choose a causal language model's tokenizer, or set eos_token in its tokenizer_config.json."
        )
    description = json.loads(backend.to_str()) | _UNUSED
    if "dropout" in description["model"]:
        description["model"]["dropout"] = None
    special = {role: getattr(loaded, role) for role in SpecialTokens.model_fields}
    content = {"format": 1, "special_tokens": special, "tokenizer": description}
    template = loaded.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        content["chat_template"] = template
    if pretrained:
        first_word = backend.encode("a", add_special_tokens=False).ids[:1]
        if loaded.encode("a")[:2] == [loaded.bos_token_id, *first_word]:
            content["adds_start"] = True
    if rows is not None:
        used = {special["eos_token"], special["bos_token"], special["unk_token"]}
        if special["pad_token"] in _drop_unused(description, rows, used, template or ""):
            special["pad_token"] = None  # We pad with the end token.
    bundle = json.dumps(content, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()
    try:
        open_bundle(bundle)
    except Failure as error:
        raise BadInput(f"{name}: {error}") from error
    return bundle


def _load(name: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    path = os.path.expanduser(name)
    is_folder = os.path.isdir(path)
    if not is_folder and (os.path.exists(path) or name.startswith(("/", ".", "~")) or not name):
        raise BadInput(f"Tokenizer {name!r} is not a folder. {_CHOICES}")
    try:
        if "auto_map" not in get_tokenizer_config(path, revision=revision):
            return AutoTokenizer.from_pretrained(path, revision=revision, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a missing or broken file
        cause = " ".join(str(error).split())[:300]
        if is_folder:
            raise BadInput(f"{name} holds no tokenizer that loads ({cause}). {_CHOICES}") from error
        raise BadInput(
            f"Can't get tokenizer {name} from the Hugging Face Hub ({cause}). Check the id and the "
            f"connection, and if it is gated, accept its terms and run `hf auth login`. {_CHOICES}"
        ) from error
    raise BadInput(f"Tokenizer {name} needs code of its own, which peers never run. {_CHOICES}")


def _drop_unused(description: dict[str, Any], rows: int, used: set[str], template: str) -> set[str]:
    """Remove the special tokens that have no embedding, if nothing needs any of them, and name them.

    Gemma 3 1B keeps the image token of its larger siblings. Without it, no text can become that id.
    """
    extra = [each for each in description["added_tokens"] if each["id"] >= rows]
    names = {each["content"] for each in extra}
    if not all(each["special"] for each in extra) or names & used or any(name in template for name in names):
        return set()
    description["added_tokens"] = [each for each in description["added_tokens"] if each["id"] < rows]
    return names


def open_bundle(bundle: bytes) -> tuple[tokenizers.Tokenizer, TokenizerBundle]:
    """Check and load a bundle, which may come from anyone."""
    if len(bundle) > MAX_BUNDLE_BYTES:
        raise _unusable(f"it has {len(bundle):,} bytes, and the limit is {MAX_BUNDLE_BYTES:,}")
    try:
        content = TokenizerBundle.model_validate_json(bundle)
    except ValidationError as error:
        first = error.errors()[0]
        raise _unusable(f"{'.'.join(map(str, first['loc']))[:60] or 'its JSON'}: {first['msg']}") from error
    check_growth(content.tokenizer)
    with blaming_the_tokenizer():
        backend = tokenizers.Tokenizer.from_str(json.dumps(content.tokenizer))
    if any(content.tokenizer.get(key) for key in _UNUSED) or getattr(backend.model, "dropout", None):
        raise _unusable("it pads, cuts, adds to or randomly splits a text")
    vocabulary = backend.get_vocab()
    if sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise _unusable("its ids have gaps or repeats")  # a model has one embedding for each token
    if (longest := max(map(len, vocabulary), default=0)) > MAX_TOKEN_CHARACTERS:
        raise _unusable(f"it has a token of {longest:,} characters")
    named = {token for _, token in content.special_tokens if token is not None}
    if not named <= {token.content for token in backend.get_added_tokens_decoder().values() if token.special}:
        raise _unusable("it names a special token that it does not have")
    if content.adds_start and content.special_tokens.bos_token is None:
        raise _unusable("it adds a start token that it does not have")
    backend.encode_special_tokens = True  # text that spells one out is only text
    return backend, content.model_copy(update={"tokenizer": {}})  # Its JSON is large, and done with.


def check_growth(description: dict[str, Any]) -> None:
    """Refuses a tokenizer that can make a text too much longer.

    It loads the steps alone, because loading the whole would already run them on its added tokens.
    """
    steps = {key: description.get(key) for key in ("normalizer", "pre_tokenizer", "decoder")}
    bare = steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}}
    with blaming_the_tokenizer():
        read = json.loads(tokenizers.Tokenizer.from_str(json.dumps(bare)).to_str())
        most = max(_growth(read["normalizer"]) * _growth(read["pre_tokenizer"]), _growth(read["decoder"]))
    if most > MAX_GROWTH:
        raise _unusable(f"it can make a text over {MAX_GROWTH} times as long")


def _growth(step: dict[str, Any] | None) -> float:
    """The most that a normalizer, pre-tokenizer or decoder can lengthen a text, from the library's JSON."""
    match step:
        case None:
            return 1
        case {"normalizers": steps} | {"pretokenizers": steps} | {"decoders": steps}:
            return math.prod(map(_growth, steps), start=1.0)
        case {"pattern": {"String": old}, "content": new} if old:
            return max(1, len(new) / len(old))
        case {"content": added, "pattern": _} | {"prepend": added}:  # A pattern may match between characters.
            return 1 + len(added)
        case {"precompiled_charsmap": table}:
            return _longest_replacement(base64.b64decode(table or ""))
    return _FACTORS.get(step["type"], 1)


def _longest_replacement(table: bytes) -> int:
    """SentencePiece's table is the size of a trie, the trie, and strings that end in NUL."""
    strings = table[4 + int.from_bytes(table[:4], "little") // 4 * 4 :]
    return max(1, *map(len, strings.decode(errors="surrogateescape").split("\0")))


@contextmanager
def blaming_the_tokenizer() -> Iterator[None]:
    """The library raises plain Exception, and on some malformed input a panic, which is not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise _unusable(repr(str(error)[:200])) from error


def _unusable(reason: str) -> Failure:
    return Failure(
        f"The run's tokenizer can't be used: {reason}. If `pip install -U diloco-peer tokenizers` "
        "does not help, the run needs another tokenizer."
    )
