"""The model card: the README.md of an export."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import yaml

from peer.config.resolved import run_id, to_wire
from peer.config.spec import RunSpec
from peer.report.text import plain


@dataclass(frozen=True)
class History:
    """What is known of the run up to the exported round."""

    round: int
    state_hash: str
    total_tokens: int
    tokens: Mapping[str, int]  # by peer id
    names: Mapping[str, str]
    losses: Mapping[int, float]  # by round
    had_chats: bool
    credited: bool = False  # whether the card may say who contributed
    held_out: bool = True  # the text that the losses were measured on


def model_card(
    spec: RunSpec, history: History, *, adapter: bool, licence: Mapping[str, str] | None = None
) -> str:
    """`licence` has the keys on that from the header of the base model's card."""
    model = spec.model
    header: dict[str, object] = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["diloco-peer"],
        **(licence or {}),
    }
    origin = "trained from random weights"
    if model.pretrained:
        base = f"`{model.pretrained}`" if model.revision else "a model in its founder's folder"
        origin = f"tuned from {base}" + " with LoRA" * bool(model.lora)
    if model.revision:
        header["base_model"] = model.pretrained
    if spec.data.dataset:
        header["datasets"] = [spec.data.dataset]
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {_escaped(spec.name)}",
        f"{'An adapter' if adapter else 'A language model'} {origin} by diloco-peer, in {history.round:,} "
        f"rounds on {history.total_tokens:,} tokens."
        + " The licence of the model that it started from applies to it."
        * bool(model.pretrained),
        f"Run id: `{run_id(spec)}`\n\nState hash: `{history.state_hash}`",
        "## Loss",
        _losses(history),
        "## Contributors",
        _contributors(history),
        "## Settings",
        _settings(spec),
    ]
    return "\n\n".join(parts) + "\n"


def _losses(history: History) -> str:
    known = {round: loss for round, loss in history.losses.items() if round <= history.round}
    if not known:
        return "The peer that this export came from had evaluated no round up to this one."
    shown = sorted({min(known), min(known, key=known.__getitem__), max(known)})
    rows = "".join(f"\n| {round} | {known[round]:.4f} |" for round in shown)
    late = "" if history.round in known else f" It had not evaluated round {history.round}."
    text = "the held-out text" if history.held_out else "a sample of the training text"
    return (
        f"In nats a token, on {text} of the peer that this export came from.{late}\n\n"
        f"| Round | Validation loss |\n|---|---|{rows}"
    )


def _contributors(history: History) -> str:
    if not history.credited:
        count = len(history.tokens)
        return f"{count:,} peer{'s' * (count != 1)} contributed. The run is private, so this card names none."
    ranked = sorted(history.tokens.items(), key=lambda item: (-item[1], item[0]))
    rows = [(_escaped(history.names.get(peer, "")), f"`{peer}`", tokens) for peer, tokens in ranked]
    if rest := history.total_tokens - sum(history.tokens.values()):
        rows.append(("others", "", rest))
    return "| Name | Peer id | Tokens | Share |\n|---|---|---|---|" + "".join(
        f"\n| {name} | {peer} | {tokens:,} | {tokens / max(history.total_tokens, 1):.1%} |"
        for name, peer, tokens in rows
    )


def _settings(spec: RunSpec) -> str:
    """Without URLs and prompts, which may be private, and without what config.json has."""
    keys = to_wire(spec)
    for section, key in [("model", "config"), ("data", "urls"), ("eval", "prompts")]:
        keys.get(section, {}).pop(key, None)
    return textwrap.indent(yaml.safe_dump(_given(keys), sort_keys=False), "    ").rstrip()


def _given(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _given(each) for key, each in value.items() if each is not None}


def _escaped(text: str) -> str:
    """A name is a stranger's text, and must not become a link, a tag or a table's next cell."""
    return re.sub(r"[\\`*_\[\]<>|&~:@$#!]|(?<=www)\.", r"\\\g<0>", plain(text))
