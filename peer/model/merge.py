"""Joins models that were tuned apart from one base, and writes the result as a Hugging Face folder.

`peer.merge` calls `merge`, on the main thread. experts.py reads and checks the models, and mixture.py makes
the tensors of a mixture. They are written a shard at a time as they are made, so the result is never whole in
memory. The folder is staged and finished as an export's is, and so a merge that fails leaves nothing behind.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from safetensors.torch import save_file
from transformers import GenerationConfig

from peer.config.spec import DataSpec
from peer.data.chat_template import BUILTIN_TEMPLATE
from peer.data.corpus import open_corpus
from peer.data.files import find_files
from peer.data.packing import unpack
from peer.errors import BadInput
from peer.model.build import context_of, skeleton, transformers_config
from peer.model.device import DTYPES, quiet
from peer.model.experts import Expert, check_alike, check_one_base, mean_of, open_expert, open_weights
from peer.model.export import (
    NamedTensors,
    cast_tensors,
    check_export_folder,
    escape_markdown,
    exact_names,
    staged,
    write_shards,
)
from peer.model.export_files import ExportFiles
from peer.model.files import MODEL_CARD, TEMPLATE, TOKENIZER_CONFIG, WEIGHTS, card_licence, settings_of
from peer.model.mixture import MixtureBuilder, TextSample, mixture_config
from peer.report.display import Display
from peer.storage.folder import corpus_cache

SHARD_BYTES = 200_000_000
SEQ_LEN = 256
SAMPLE_TOKENS = 8192  # of each expert's text, for the routers
MIN_TOKENS_PER_WIDTH = 4  # A wide model's routers have more weights to fit, so its sample is larger.


def merge(
    given: Sequence[tuple[Path, str | None]],
    out: Path,
    display: Display,
    *,
    method: str,
    base: str | None,
    dtype: str,
    encoding: str,
    fields: DataSpec,
) -> None:
    """`given` has each expert's folder and text. `encoding` and `fields` say how that text is read."""
    check_export_folder(out, replace=False)  # An earlier export may well be one of the experts.
    for folder, data in given:
        with _naming_the_text(folder):
            find_files([data] if data else [])
    experts = [open_expert(folder, base, display) for folder, _ in given]
    if base and not any(each.adapter for each in experts):
        raise BadInput("--base is for adapters, and these are whole models. Drop it")
    check_alike(experts)
    lead, config, samples = _lead(experts, display), experts[0].config, []
    if method == "moe":
        config = mixture_config(config, len(experts))
        samples = [_sample(folder, str(data), lead, encoding, fields, display) for folder, data in given]

    with staged(out) as new, tempfile.TemporaryDirectory(dir=new.parent) as scratch:
        checkpoints = [open_weights(each, Path(scratch, str(at)), display) for at, each in enumerate(experts)]
        check_one_base(checkpoints, display)
        names = sorted({name for each in checkpoints for name in each.shapes})
        if any(each.tied.keys() & names or not each.tied for each in checkpoints):
            config = config | {"tie_word_embeddings": False}
        empty = skeleton(config, pretrained=True)

        builder = MixtureBuilder(experts[0].config, checkpoints, samples) if samples else None
        tensors: NamedTensors = (
            builder.tensors(names) if builder else ((n, mean_of(checkpoints, n)) for n in names)
        )
        total = empty.num_parameters() * DTYPES[dtype].itemsize
        tensors = _reporting(cast_tensors(tensors, dtype, exact_names(empty)), total, display)
        write_shards(new, tensors, SHARD_BYTES, lambda part: save_file(part, new / WEIGHTS, {"format": "pt"}))
        _write_files(new, config, type(empty).__name__, dtype, lead, display)
        (new / MODEL_CARD).write_text(_model_card(experts, lead, method), "utf-8")
    if builder:
        _report_routing(experts, samples, builder, display)


def _lead(experts: Sequence[Expert], display: Display) -> Expert:
    """The expert whose tokenizer files, settings and licence the result gets: the first with a template."""
    chatting = [each for each in experts if _has_template(each)]
    chatting.sort(key=lambda each: each.tokenizer.chat_template.endswith(BUILTIN_TEMPLATE))
    lead = (chatting or experts)[0]
    for other in chatting:
        if other.tokenizer.chat_template != lead.tokenizer.chat_template:
            display.say(f"warning: {other.folder} has another chat template. The result has {lead.folder}'s")
    return lead


def _has_template(expert: Expert) -> bool:
    return TEMPLATE in expert.files or bool(settings_of(expert.files, TOKENIZER_CONFIG).get("chat_template"))


# The text


@contextmanager
def _naming_the_text(folder: Path) -> Iterator[None]:
    """The readers' messages are about `peer.run`'s flag."""
    try:
        yield
    except BadInput as error:
        message = str(error).replace("Give --data", "After the =, give").replace("--data", "that text")
        raise BadInput(f"The text of {folder}: {message}") from error


def _sample(
    folder: Path, data: str, lead: Expert, encoding: str, fields: DataSpec, display: Display
) -> TextSample:
    """Sequences from all over one expert's text. A chat's questions count too, since they are routed too."""
    _, context = context_of(transformers_config(lead.config, pretrained=True)) or ("", SEQ_LEN)
    with _naming_the_text(folder):
        corpus = open_corpus(
            [data], encoding, min(SEQ_LEN, context), corpus_cache(),
            text_field=fields.text_field, chat_fields=fields.chat_fields, tokenizer=lead.tokenizer,
            progress=display.prepare, use="sample",
        )  # fmt: skip
    wanted = max(SAMPLE_TOKENS, MIN_TOKENS_PER_WIDTH * lead.config["hidden_size"])
    token_ids, learnt, _ = unpack(corpus.sample(wanted))
    if token_ids.max() >= lead.config["vocab_size"]:
        raise BadInput(
            f"The text of {folder} has token {token_ids.max()}, for which the models have no embedding. "
            "Save the tokenizer that they were tuned with in their folders"
        )
    is_text = np.flip(np.flip(learnt, 1).cumsum(1), 1) > 0  # Padding follows the last learnt token.
    if (count := is_text.sum()) < lead.config["hidden_size"]:
        display.say(f"warning: {data} has only {count:,} tokens, too few for good routers. Give more text")
    return TextSample(torch.from_numpy(token_ids), torch.from_numpy(is_text))


def _report_routing(
    experts: Sequence[Expert], samples: Sequence[TextSample], builder: MixtureBuilder, display: Display
) -> None:
    for expert, sample, share in zip(experts, samples, builder.accuracy.tolist(), strict=True):
        tokens = int(sample.is_text.sum())
        display.say(f"{expert.folder}: the routers' first choice for {share:.0%} of its {tokens:,} tokens")
    for (one, ours), (other, theirs) in combinations(zip(experts, samples, strict=True), 2):
        if torch.equal(ours.token_ids, theirs.token_ids):
            display.say(
                f"warning: {one.folder} and {other.folder} were given the same text, so the routers can't "
                "choose between them. Give each its own kind"
            )
    if not builder.experts_differ:
        display.say(
            "warning: the models have the same feed-forward layers, as after tuning only the attention. "
            "--method average gives the same outputs from a smaller model"
        )


# The folder


def _reporting(tensors: NamedTensors, total: int, display: Display) -> NamedTensors:
    """`total` is about their size."""
    done = 0
    for name, tensor in tensors:
        display.prepare("Merging", min(done := done + tensor.nbytes, total), total)
        yield name, tensor


def _write_files(
    folder: Path, config: Mapping[str, Any], architecture: str, dtype: str, lead: Expert, display: Display
) -> None:
    """The config, the generation settings, the tokenizer, the licence and the Modelfile."""
    with quiet():
        settings = transformers_config(config, pretrained=True)
        settings.architectures, settings.dtype = [architecture], DTYPES[dtype]
        settings.save_pretrained(folder)
        GenerationConfig.from_model_config(settings).save_pretrained(folder)
        lead.tokenizer.pretrained(chats=True).save_pretrained(folder)
    ExportFiles(lead.tokenizer, lead.files, True, _has_template(lead), display.say).finish(folder)


def _model_card(experts: Sequence[Expert], lead: Expert, method: str) -> str:
    """It names the experts' folders without their paths, and says nothing of their text."""
    header = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["diloco-peer", "merge"],
        **card_licence(lead.files),
    }
    how = "The mean of their weights."
    if method == "moe":
        how = "Their feed-forward layers are the experts, in this order. The other weights are their mean."
    names = (escape_markdown(each.folder.resolve().name) for each in experts)
    listed = "".join(f"{at}. {name}\n" for at, name in enumerate(names))
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# A merge of {len(experts)} models\n\n"
        f"Joined by diloco-peer. {how} The licences of these models apply to it.\n\n{listed}"
    )
