"""Founding's part for a pretrained model: pin it, and refuse all that would go wrong later or in silence."""

import os
from contextlib import suppress

from transformers import PreTrainedModel

from peer.config.model import MAX_TRAINABLE_TOKENS, ModelSpec
from peer.config.names import FOLDER, is_hub_id
from peer.config.resolved import is_commit
from peer.config.spec import BYTES, RunSpec
from peer.data.bundle import open_bundle
from peer.data.chat import BUILTIN_TEMPLATE
from peer.data.tokenizer import Tokenizer, bundle_of
from peer.errors import BadInput
from peer.model.base_files import packed_digest, read_folder, read_hub
from peer.training.adapters import add_adapters, chance_of
from peer.training.config_values import context_of
from peer.training.frozen import frozen_digest, frozen_tensors
from peer.training.model import skeleton
from peer.training.model_files import ModelFiles, in_folder, on_hub
from peer.training.pretrained import check_fit, load_pretrained, read_config

# Tokenizers of one family differ in a few special tokens.
MIN_SHARED_VOCABULARY = 0.9
# A model that was tuned to chat ends one of these replies with at least that probability.
_EXCHANGES = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Hi!": "Hello! How can I help you today?",
}
MIN_CHANCE_TO_END = 0.2


def pin_pretrained(spec: RunSpec) -> tuple[ModelSpec, bytes | None]:
    """The model's section as it travels, and the tokenizer's bundle. The weights are fetched last."""
    asked, files = spec.model, _files(spec.model)
    config = read_config(files)
    if asked.config and asked.config != config:
        raise BadInput(
            "model.config and model.pretrained are both given, and a pretrained model brings its own config. "
            "Start from --config finetune, or remove model.config."
        )
    bundle = _bundle(spec, files, config.get("vocab_size"))
    tokenizer, empty = Tokenizer(bundle), skeleton(config, pretrained=True)
    check_fit(empty, files.name, tokenizer.pretrained(), spec.data.seq_len)
    if spec.tokenizer not in (None, files.name):
        _check_same_ids(tokenizer, files)
    if asked.lora:
        add_adapters(empty, asked.lora, spec.seed)
    small = read_hub(files.name, files.commit) if files.commit else read_folder(files.folder)

    model = load_pretrained(files, config)
    if config.get("tie_word_embeddings") and not model.config.tie_word_embeddings:
        config["tie_word_embeddings"] = False
    revision, lora = asked.revision or "main", asked.lora
    if lora and lora.trainable_tokens is None:
        lora = lora.model_copy(update={"trainable_tokens": _untrained_tokens(model, tokenizer)})
    pinned = ModelSpec(
        config=config,
        pretrained=files.name if files.commit else FOLDER,
        revision=files.commit,
        branch=files.commit and (asked.branch if is_commit(revision) else revision),
        folder_digest=None if files.commit else files.digest(),
        frozen_digest=frozen_digest(frozen_tensors(model, lora=asked.lora is not None)),
        files_digest=packed_digest(small),
        lora=lora,
    )
    for key in ("folder_digest", "frozen_digest", "files_digest"):
        if getattr(asked, key) not in (None, getattr(pinned, key)):
            raise BadInput(f"model.{key} is not that of {files.name}. Remove it, and founding fills it in")
    return pinned, bundle


def _untrained_tokens(model: PreTrainedModel, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The template's special tokens, unless the model shows that it knows them by ending a reply."""
    template = tokenizer.chat_template
    if tokenizer.bundle is None or template.endswith(BUILTIN_TEMPLATE):  # which is plain words
        return ()
    used = {tokenizer.end_token}
    with suppress(BadInput):  # The template may refuse these chats, and take the run's own.
        ends = tokenizer.ends(chats=True)
        chats = [
            tokenizer.chat.question(text) + tokenizer.encode(reply).tolist()
            for text, reply in _EXCHANGES.items()
        ]
        _, context = context_of(model.config) or ("", max(map(len, chats)))
        if any(chance_of(model, ends[-1], chat[-context:]) >= MIN_CHANCE_TO_END for chat in chats):
            return ()
        used.update(ends, *chats)
    added = open_bundle(tokenizer.bundle)[0].get_added_tokens_decoder()
    found = (
        id_
        for id_, token in added.items()
        if token.content.strip() and (id_ in used or token.content in template)
    )
    return tuple(sorted(found))[:MAX_TRAINABLE_TOKENS]


def _files(asked: ModelSpec) -> ModelFiles:
    name = asked.pretrained or ""
    if os.path.isdir(os.path.expanduser(name)):
        if asked.revision:
            raise BadInput(f"model.revision is for a Hub id, and {name} is a folder here. Remove it.")
        return in_folder(name)
    if os.path.exists(name) or not is_hub_id(name):
        raise BadInput(
            f"model.pretrained: {name!r} is neither a folder nor a Hub id. Name the folder that holds the "
            "model's config.json, or an id such as HuggingFaceTB/SmolLM2-135M."
        )
    return on_hub(name, asked.revision or "main")


def _bundle(spec: RunSpec, files: ModelFiles, rows: int | None) -> bytes | None:
    if spec.tokenizer == BYTES:
        return None
    name = spec.tokenizer or files.name
    return bundle_of(name, files.commit if name == files.name else None, pretrained=True, rows=rows)


def _check_same_ids(tokenizer: Tokenizer, files: ModelFiles) -> None:
    own = None
    with suppress(BadInput):  # It has none, so the user knows best.
        own = Tokenizer(bundle_of(files.name, files.commit)).pretrained().get_vocab().items()
    if own and len(own & tokenizer.pretrained().get_vocab().items()) < MIN_SHARED_VOCABULARY * len(own):
        raise BadInput(
            f"The tokenizer gives other ids than {files.name} was trained on. "
            "Set tokenizer to null, which means the model's own."
        )
