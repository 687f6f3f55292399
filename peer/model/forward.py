"""Running a model: its inputs for a batch, whether it can train on a run's sequences, and generating text.

The inner loop calls `model_inputs` for every pass, on the training thread. A sequence may be packed with
several chats or documents, which must not attend to one another. transformers keeps them apart when
`position_ids` restart within a row, but only in some architectures. The others take the same argument without
complaint, and carry one text into the next: through a recurrent state, a convolution, or a mask of their own.

So `keeps_texts_apart` tries it. The founder's answer goes into the spec as `data.packing`, which makes all
peers lay out their text alike. Each peer tries again in `check_trainable` before it trains, since its
transformers may be another release.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.model.build import context_of, skeleton, without_parameters
from peer.model.device import WEIGHT_BYTES, evaluating, is_out_of_memory, machine_bytes, quiet, require_bytes
from peer.types import BOUNDARY, Packing, replace_controls

NO_LABEL = -100  # as torch and transformers have it

TRIAL_TOKENS = 32  # in the sequence on which packing is tried
# Numbers of tokens past which a model behaves otherwise. The trial shrinks those that a run reaches.
_SPANS = (
    "sliding_window",
    "sliding_window_size",
    "window_size",
    "attention_chunk_size",
    "floor_scale",
    "index_topk",
    "index_topk_blocks",
    "index_block_size",
    "keep_window_size",
)
_TRIAL_SPAN = 4
# What packing may change in the logits, as a part of what attending to the text before changes.
TOLERANCE = 1e-3

LOGIT_BYTES = 8  # the logit and its log-softmax, in fp32
_ADVICE = "Tell the run's owner, since no peer can train this"


def model_inputs(sequences: torch.Tensor, *, boundaries: bool) -> tuple[dict[str, Any], torch.Tensor]:
    """The model's arguments and the labels, for sequences as peer.data.packing lays them out."""
    flagged = torch.maximum(sequences, ~sequences)
    ids = flagged % BOUNDARY
    inputs = {"input_ids": ids, "use_cache": False}
    if boundaries:
        index = torch.arange(ids.shape[1], device=ids.device)
        starts = torch.where((flagged >= BOUNDARY).roll(1, dims=1), index, 0)
        inputs["position_ids"] = index - starts.cummax(dim=1).values
    return inputs, ids.masked_fill(sequences < 0, NO_LABEL)


def check_trainable(spec: RunSpec, tokens: int, device: torch.device) -> None:
    """Refuse a run that this peer can't train. `tokens` is the size of the tokenizer's vocabulary.

    Founding fits the model to its tokens, but a spec from the network need not have been founded that way.
    """
    config = skeleton(spec.model.config, pretrained=bool(spec.model.pretrained)).config
    seq_len, rows = spec.data.seq_len, getattr(config, "vocab_size", None) or tokens
    if tokens > rows:
        raise Failure(f"the run's tokenizer has {tokens:,} tokens, and its model only {rows:,}. {_ADVICE}")
    if (context := context_of(config)) and seq_len > context[1]:
        raise Failure(
            f"the run's data.seq_len ({seq_len:,}) is past its model's context ({context[1]:,}). {_ADVICE}"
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


# Trying out packed sequences


def choose_packing(spec: RunSpec) -> Packing:
    """The `data.packing` of a run that is being founded. Its `model.config` must be filled in."""
    if spec.data.packing in ("padded", "joined"):
        return spec.data.packing
    if keeps_texts_apart(spec):
        return "masked"
    if spec.data.packing == "masked":
        raise BadInput(
            f"data.packing: a {spec.model.config['model_type']} model can't mask a sequence's texts from "
            "one another. Remove the key, and each chat gets a sequence of its own"
        )
    return "padded"


def keeps_texts_apart(spec: RunSpec) -> bool:
    """Whether the architecture gives a packed text the logits that it has alone. Weights play no part."""
    return _passes_trial(
        json.dumps(spec.model.config, sort_keys=True), bool(spec.model.pretrained), spec.data.seq_len
    )


@lru_cache(1)  # The founder asks twice.
def _passes_trial(config: str, pretrained: bool, seq_len: int) -> bool:
    empty = skeleton(json.loads(config), pretrained=pretrained)
    needed = WEIGHT_BYTES * sum(shape.numel() for shape in {each.shape for each in empty.parameters()})
    require_bytes(empty, needed + sum(buffer.nbytes for buffer in empty.buffers()))
    try:
        return _packing_error(json.loads(config), pretrained, seq_len) < TOLERANCE
    except Exception as error:  # A model that has no use for position_ids may raise anything.
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise Failure("this machine has too little memory to try out the model. Free some") from None
        return False


@torch.no_grad()
def _packing_error(config: Mapping[str, Any], pretrained: bool, seq_len: int) -> float:
    """How far a packed text's logits are from its own, where 1 is as far as with no boundary at all.

    That ratio can't be small for a trial that is too weak to show a leak: it is then NaN, or near 1.
    """
    shrunk = {
        key: _TRIAL_SPAN
        for key in _SPANS
        if isinstance(span := config.get(key), int) and _TRIAL_SPAN < span < seq_len
    }
    with quiet(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _with_trial_weights({**config, **shrunk}, pretrained)
        tokens = torch.randint(8, 128, (1, min(seq_len, TRIAL_TOKENS)))
        cut = 1 + tokens.shape[1] // 3
        packed = tokens.clone()
        packed[0, cut - 1] |= BOUNDARY

        def logits(sequences: torch.Tensor, *, boundaries: bool) -> torch.Tensor:
            result: torch.Tensor = model(**model_inputs(sequences, boundaries=boundaries)[0]).logits
            return result

        alone = torch.cat([logits(text, boundaries=False) for text in tokens.tensor_split([cut], 1)], 1)
        masked, joined = logits(packed, boundaries=True), logits(tokens, boundaries=False)
    return float((masked - alone).norm() / (joined - alone).norm())


def _with_trial_weights(config: Mapping[str, Any], pretrained: bool) -> PreTrainedModel:
    """Random weights under which every path counts, unlike a new model's, where some begin at zero.

    Parameters of one shape share their values, so this takes the memory of one layer and the embedding.
    """
    model = without_parameters(config, pretrained)
    values: dict[torch.Size, torch.nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.shape not in values:
                is_matrix = old.dim() > 1
                mean, spread = (0.0, old.shape[-1] ** -0.5) if is_matrix else (0.5, 0.1)
                values[old.shape] = torch.nn.Parameter(torch.empty(old.shape).normal_(mean, spread))
            setattr(module, name, values[old.shape])
    model.eval()
    return model


# Generating text


def sample_text(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, max_tokens: int
) -> str:
    """The prompt and a random continuation, safe to print."""
    tokens = tokenizer.encode(prompt) or [tokenizer.eos_token_id]
    # With no end token, since a sample that ends at once shows nothing.
    options = {
        "do_sample": True,
        "top_k": 20,
        "temperature": 0.8,
        "suppress_tokens": [tokenizer.eos_token_id],
    }
    text = str(
        tokenizer.decode(tokens + generate(model, tokens, max_tokens, options), skip_special_tokens=True)
    )
    return printable(text)


def printable(text: str) -> str:
    """Bytes from a model can spell a terminal's escape sequences."""
    return replace_controls(text, lambda each: each if each in "\n\t" else "\N{REPLACEMENT CHARACTER}")


def generate_greedily(
    model: PreTrainedModel, tokens: list[int], max_tokens: int, ends: Sequence[int]
) -> list[int]:
    """The likeliest token each time, up to one of `ends`."""
    return generate(model, tokens, max_tokens, {"eos_token_id": list(ends), "pad_token_id": ends[0]})


def generate(
    model: Any, tokens: list[int], max_tokens: int, options: dict[str, Any], streamer: object = None
) -> list[int]:
    """The new tokens, which are the same each time for the same weights."""
    _, context = context_of(model.config) or ("", len(tokens) + max_tokens)
    # A prompt that leaves no room is read only as far back as half the context.
    seen = tokens if len(tokens) < context else tokens[-(context // 2) :]
    if (count := min(max_tokens, context - len(seen))) < 1:
        return []
    with evaluating(model):
        torch.manual_seed(0)
        prompt = torch.tensor([seen], device=model.device)
        settings = GenerationConfig(
            max_new_tokens=count, remove_invalid_values=True, use_cache=True, **options
        )
        output = model.generate(prompt, settings, attention_mask=torch.ones_like(prompt), streamer=streamer)
    return list(output[0, len(seen) :].tolist())
