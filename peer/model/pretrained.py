"""Starts a run from a pretrained model: pins it, loads it, and stores the tensors that never change.

The founder calls `pin_pretrained` once. It records in the spec exactly which model is meant, and refuses all
that would go wrong later or in silence. `load_pretrained` gives the very model that other peers build from
its config, so they need only its tensors, and those they can get from any peer.

The trained tensors are the run's shared state. The frozen ones go into one safetensors file that the spec
names by digest. With adapters that is the whole base. Otherwise it is the stored buffers and any parameters
that the architecture freezes, of which most models have none. We lay the file out ourselves, so that its
bytes depend on the tensors alone, and so that it is never whole in memory.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_TYPES

from peer.config.model import MAX_TRAINABLE_TOKENS, ModelSpec
from peer.config.spec import BYTES, RunSpec, is_commit
from peer.config.values import FOLDER, is_hub_id
from peer.data.bundle import bundle_of, open_bundle
from peer.data.chat_template import BUILTIN_TEMPLATE
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.model.adapters import add_adapters, next_token_probability
from peer.model.build import (
    check_predicts_next_token,
    context_of,
    portable_config,
    skeleton,
    transformers_config,
)
from peer.model.device import WEIGHT_BYTES, quiet, require_memory
from peer.model.files import (
    CONFIG,
    INDEX,
    ModelFiles,
    in_folder,
    on_hub,
    packed_digest,
    read_folder,
    read_hub,
)
from peer.model.frozen import hold_frozen

Tensors = Mapping[str, torch.Tensor]

# As safetensors spells them.
_TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

_NAMED_KEYS = 3  # in a message about faulty weights

# Tokenizers of one family differ in a few special tokens.
MIN_SHARED_VOCABULARY = 0.9
# A model that was tuned to chat ends one of these replies with at least that probability.
_EXCHANGES = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Hi!": "Hello! How can I help you today?",
}
MIN_CHANCE_TO_END = 0.2


def pin_pretrained(spec: RunSpec) -> tuple[ModelSpec, bytes | None]:
    """The spec's final `model` section, and the tokenizer's bundle. The weights are fetched last."""
    asked, files = spec.model, find_model(spec.model)
    config = read_config(files)
    if asked.config and asked.config != config:
        raise BadInput(
            "model.config and model.pretrained are both given, and a pretrained model brings its own config. "
            "Start from --config finetune, or remove model.config."
        )
    source, bundle = spec.tokenizer or files.name, None
    if spec.tokenizer != BYTES:
        commit = files.commit if source == files.name else None
        bundle = bundle_of(source, commit, pretrained=True, rows=config.get("vocab_size"))
    tokenizer, empty = Tokenizer(bundle), skeleton(config, pretrained=True)
    _check_tokens_fit(empty, files.name, tokenizer.pretrained(), spec.data.seq_len)
    if spec.tokenizer not in (None, files.name):
        _check_same_ids(tokenizer, files)
    if asked.lora:
        add_adapters(empty, asked.lora, spec.seed)
    small = read_hub(files.name, files.commit) if files.commit else read_folder(files.folder)

    model = load_pretrained(files, config, frozen=asked.lora is not None)
    digest = frozen_digest(frozen_tensors(model, lora=asked.lora is not None))
    if asked.lora:
        hold_frozen(model, "bf16" if model.dtype.itemsize == 2 else "fp32", torch.device("cpu"))
        check_predicts_next_token(model)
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
        frozen_digest=digest,
        files_digest=packed_digest(small),
        lora=lora,
    )
    for key in ("folder_digest", "frozen_digest", "files_digest"):
        if getattr(asked, key) not in (None, getattr(pinned, key)):
            raise BadInput(f"model.{key} is not that of {files.name}. Remove it, and founding fills it in")
    return pinned, bundle


def find_model(asked: ModelSpec) -> ModelFiles:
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


def read_config(files: ModelFiles) -> dict[str, Any]:
    """The model's portable config, unless it is of a kind that peers can't train."""
    text = files.config_text()
    try:
        saved = json.loads(text)
        model_type, own_code = str(saved.get("model_type")), dict(saved.get("auto_map") or {})
    except (ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"The {CONFIG} of {files.name} is malformed ({error}). Mend it.") from None
    # Some models still carry a copy of the code that transformers has since taken in.
    own_class = str(own_code.get("AutoModelForCausalLM")).rpartition(".")[2]
    if own_code and own_class != CAUSAL_TYPES.get(model_type):
        raise BadInput(
            f"{files.name} needs remote code (the auto_map in its {CONFIG}), which peers never run. "
            "Choose a model that transformers supports by itself."
        )
    if model_type not in CONFIG_MAPPING:
        raise BadInput(
            f"{files.name} has the model_type {model_type!r:.80}, which transformers "
            f"{transformers.__version__} does not know. Upgrade that, or choose another model."
        )
    if saved.get("quantization_config") or saved.get("compression_config"):
        raise BadInput(f"{files.name} is quantized, so it can't be trained. Name its original instead.")
    try:
        return portable_config(text)
    except BadInput as error:
        raise BadInput(f"{files.name} can't be trained: {error}") from error


def _check_tokens_fit(
    model: PreTrainedModel, name: str, tokenizer: PreTrainedTokenizerBase, seq_len: int
) -> None:
    """`model` may be on the meta device."""
    rows = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
    if len(tokenizer) > rows:
        raise BadInput(
            f"The tokenizer has {len(tokenizer):,} tokens, and the embedding of {name} only {rows:,}. "
            "Use the tokenizer that the model was trained with, or resize the embedding and save the model."
        )
    if (context := context_of(model.config)) and seq_len > context[1]:
        raise BadInput(f"data.seq_len ({seq_len}) is past the context of {name} ({context[1]}). Lower it.")


def _check_same_ids(tokenizer: Tokenizer, files: ModelFiles) -> None:
    """Refuse a tokenizer that the user chose, if it is not of the model's family."""
    own = None
    with suppress(BadInput):  # It has none, so the user knows best.
        own = Tokenizer(bundle_of(files.name, files.commit)).pretrained().get_vocab().items()
    if own and len(own & tokenizer.pretrained().get_vocab().items()) < MIN_SHARED_VOCABULARY * len(own):
        raise BadInput(
            f"The tokenizer gives other ids than {files.name} was trained on. "
            "Set tokenizer to null, which means the model's own."
        )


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
        if any(
            next_token_probability(model, ends[-1], chat[-context:]) >= MIN_CHANCE_TO_END for chat in chats
        ):
            return ()
        used.update(ends, *chats)
    added = open_bundle(tokenizer.bundle)[0].get_added_tokens_decoder()
    found = (
        id_
        for id_, token in added.items()
        if token.content.strip() and (id_ in used or token.content in template)
    )
    return tuple(sorted(found))[:MAX_TRAINABLE_TOKENS]


# Loading


def load_pretrained(files: ModelFiles, config: Mapping[str, Any], *, frozen: bool = False) -> PreTrainedModel:
    """In fp32 on the CPU, in train mode. Its config says whether the embeddings turned out to be tied.

    A `frozen` model keeps the type of its files, from which it is mapped, and so takes next to no memory. It
    is not fit to run before `hold_frozen`.
    """
    empty = skeleton(config, pretrained=True)
    if not frozen:
        require_memory(empty, WEIGHT_BYTES)
    paths = [path for path in files.weights() if path.name != INDEX]
    settings = transformers_config(config, pretrained=True)
    try:
        with quiet(), torch.random.fork_rng(devices=[]):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                files.folder,
                config=settings,
                generation_config=GenerationConfig.from_model_config(settings),  # as all other peers have it
                # In bf16, most of a small update would be rounded away.
                dtype=_exact_dtype(paths) if frozen else torch.float32,
                use_safetensors=True,
                local_files_only=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
            )
    except Exception as error:  # transformers raises many kinds for a broken file
        cause = " ".join(str(error).split())[:300]
        raise BadInput(f"{files.name} does not load ({cause}). Copy or download it again.") from error
    model: PreTrainedModel = loaded[0]
    _check_complete(model, files.name, loaded[1])

    # Where the files hold two different tensors, transformers unties them, whatever the config says.
    parameters = dict(model.named_parameters())
    if parameters.keys() != dict(empty.named_parameters()).keys():
        model.config.tie_word_embeddings = False
        empty = skeleton({**config, "tie_word_embeddings": False}, pretrained=True)
    built = dict(empty.named_parameters())
    if odd := sorted(parameters.keys() ^ built.keys()):
        raise BadInput(f"{files.name} ties other weights than its config does, such as {odd[0]}. Mend that.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(built[name].requires_grad and not frozen)
    if not frozen:
        check_predicts_next_token(model)
    model.train()
    return model


def _exact_dtype(paths: list[Path]) -> torch.dtype:
    """The narrowest type that holds all the floats in these files. Their config's word may be untrue."""
    stored = set()
    for path in paths:
        with safe_open(path, "pt", backend="pread") as file:
            stored |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = {dtype for dtype, name in _TYPE_NAMES.items() if name in stored and dtype.is_floating_point}
    return floats.pop() if floats in ({torch.bfloat16}, {torch.float16}) else torch.float32


def _check_complete(model: PreTrainedModel, name: str, report: Mapping[str, Any]) -> None:
    """transformers would only warn, and go on with random weights or without a layer."""
    own = f"{model.base_model_prefix}."
    flaws = {
        "lacks": report["missing_keys"],
        "has another shape for": [each[0] for each in report["mismatched_keys"]],
        # A head for another task is no loss.
        "has no place for": [
            key for key in report["unexpected_keys"] if key.startswith(own) and "weight" in key
        ],
        "has values that are not finite in": [
            key for key, values in model.named_parameters() if not values.isfinite().all()
        ],
    }
    for flaw, keys in flaws.items():
        if keys:
            more = f" and {len(keys) - _NAMED_KEYS} more" if len(keys) > _NAMED_KEYS else ""
            raise BadInput(
                f"{name} {flaw} {', '.join(sorted(keys)[:_NAMED_KEYS])}{more}. "
                f"Name a whole causal language model, whose weights match its {CONFIG}."
            )


# The frozen tensors


def frozen_tensors(model: torch.nn.Module, *, lora: bool) -> Tensors:
    """The tensors that a run never changes, of a model without adapters yet. Tied weights appear once."""
    stored = model.state_dict().keys()
    tensors = {name: buffer for name, buffer in model.named_buffers() if name in stored}
    tensors |= {
        name: each.detach() for name, each in model.named_parameters() if lora or not each.requires_grad
    }
    return dict(sorted(tensors.items()))


def frozen_digest(tensors: Tensors) -> str | None:
    digest = hashlib.sha256()
    for piece in frozen_file(tensors):
        digest.update(piece)
    return digest.hexdigest() if tensors else None


def frozen_file(tensors: Tensors) -> Iterator[bytes | memoryview]:
    """The bytes of the safetensors file, a tensor at a time."""
    types = {name: _narrowest(tensor) for name, tensor in tensors.items()}
    names = sorted(tensors, key=lambda name: (-types[name].itemsize, name))  # which keeps each aligned
    entries, at = {}, 0
    for name in names:
        span = [at, at := at + tensors[name].numel() * types[name].itemsize]
        entries[name] = {
            "dtype": _TYPE_NAMES[types[name]],
            "shape": tensors[name].shape,
            "data_offsets": span,
        }
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for name in names:
        yield tensors[name].to(types[name]).reshape(-1).view(torch.uint8).numpy().data


def _narrowest(tensor: torch.Tensor) -> torch.dtype:
    """The smallest type that loses no bit, which in effect is that of the checkpoint it came from."""
    tensor = tensor.float() if tensor.dtype == torch.float16 else tensor  # Its values may fit bf16 too.
    for narrow in (torch.bfloat16, torch.float16) if tensor.dtype == torch.float32 else ():
        back = tensor.to(narrow).float()
        # A thread that flushes denormals finds them equal to zero, so the bits are compared too.
        if torch.equal(back, tensor) and torch.equal(back.view(torch.int32), tensor.view(torch.int32)):
            return narrow
    return tensor.dtype


def max_file_bytes(tensors: Tensors) -> int:
    """A bound on the size of `frozen_file`, and so on a download of it."""
    return 1024 + sum(tensor.nbytes + len(name) + 256 for name, tensor in tensors.items())


class FrozenFile(Mapping[str, torch.Tensor]):
    """The tensors of a file whose digest was checked, each read when it is asked for.

    They must have the names and shapes of `like`. No path stands for a file of no tensors. The file is not
    mapped, since the system refuses to map one that is larger than its memory.
    """

    def __init__(self, path: Path | None, like: Tensors) -> None:
        self._shapes = {}
        if path:
            try:
                self._file = file = safe_open(path, "pt", backend="pread")
                self._shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise Failure(
                    f"the run's frozen weights are malformed ({error}). Tell the run's owner"
                ) from None
        _require_same({name: list(tensor.shape) for name, tensor in like.items()}, self._shapes)

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _require_same(ours: dict[str, list[int]], theirs: dict[str, list[int]]) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise Failure(
                f"this transformers release builds other frozen weights than the run has, such as "
                f"{name[:200]}. Install the release that the run uses"
            )
