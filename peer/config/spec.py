"""The run spec: everything that the peers of a run must agree on, such as the model, data and schedule.

The founder, who starts a run, loads a spec (loading.py) and `resolve`s it, which gives every key a value.
That spec is stored in each peer's folder and sent to newcomers, in the form that `to_wire` gives. The run id
is the SHA-256 of that form, so a spec never changes once its run has begun. Only keys that were set are
hashed, which lets a later release add keys without changing the ids of older runs.

A spec that arrives from the network or the disk goes through `from_wire`, and is trusted no further than that
checks it. The descriptions of the keys are published in docs/reference.md.
"""

import hashlib
import json
import operator
import re
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, StrictBool, StrictStr, ValidationError, field_validator, model_validator

from peer.config.model import ModelSpec, without_local_defaults
from peer.config.values import (
    FOLDER,
    DatasetId,
    HubName,
    Number,
    RunName,
    Section,
    Url,
    Whole,
    is_hub_id,
    or_auto,
    problems,
)
from peer.errors import BadInput, Failure, option
from peer.types import MAX_MEMBERS, Digest, Packing

SPEC_VERSION = 1
BYTES = "bytes"  # the built-in tokenizer, with one token for each byte

# Far beyond any real run, and still safe to add, multiply and hand to a timer.
_MANY = 10**9
# A peer holds a step's tokens several times over, at 8 bytes each.
MAX_STEP_TOKENS = 2**25
ENDLESS = _MANY  # as a number of rounds
DENSITY = 0.03
VALIDATION_TOKENS, MAX_VALIDATION_TOKENS = 16_384, 262_144  # The first is also that of runs without the key.

_FittedKey = Literal["data.seq_len", "data.max_epochs", "inner.steps"]
_Beta = Annotated[Number, Field(ge=0, lt=1)]
_UPGRADE = "Upgrade diloco-peer on this machine to take part"


class DataSpec(Section):
    """The text to train on, and how it is cut into sequences."""

    source: Literal["builtin", "local", "hub", "urls"] = Field(
        default="builtin",
        description="Where the text comes from: builtin (Python's standard library), local (--data), "
        "hub or urls.",
    )
    dataset: DatasetId | None = Field(
        default=None, description="For hub: the data set's id, such as allenai/c4."
    )
    subset: HubName | None = Field(default=None, description="For hub: its subset. If null, the default one.")
    split: HubName = Field(default="train", description="For hub: its split.")
    revision: HubName | None = Field(
        default=None, description="For hub: a branch, tag or commit. Founding pins it to a commit."
    )
    branch: HubName | None = Field(
        default=None, description="Filled in by founding: the branch or tag that the commit was taken from."
    )
    urls: tuple[Url, ...] = Field(
        default=(), max_length=4096, description="For urls: the files, which all peers download."
    )
    text_field: StrictStr = Field(
        default="text",
        max_length=256,
        description="The field of a record that holds its text. Plain text files have no fields.",
    )
    prompt_field: StrictStr | None = Field(
        default=None,
        min_length=1,
        max_length=256,
        description="With response_field, the two fields of a record that make a chat. "
        "Usual names, such as question and answer, need not be given.",
    )
    response_field: StrictStr | None = Field(
        default=None, min_length=1, max_length=256, description="The field that answers prompt_field."
    )
    seq_len: Whole = Field(default=128, ge=2, le=2**20, description="Tokens in a sequence.")
    packing: Packing = Field(
        default=None,
        exclude_if=lambda packing: packing is None,
        description="How texts share a sequence. masked: each attends only to itself. padded: a chat gets a "
        "sequence of its own. joined: each attends to those before it. If null, founding picks masked where "
        "the model allows it, and else padded.",
    )
    max_epochs: Number | None = Field(
        default=None,
        gt=0,
        le=10**6,
        description="If set, the run ends once every member's text has been read this many times, and no "
        "absent peer's is mostly unread.",
    )
    fit_to_text: StrictBool | Annotated[tuple[_FittedKey, ...], Field(max_length=3)] = Field(
        default=False,
        exclude_if=operator.not_,
        description="Founding sizes whichever of data.seq_len, data.max_epochs and inner.steps are left out "
        "to the founder's --data. It then lists those here.",
    )

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        for source, key, value in [("hub", "dataset", self.dataset), ("urls", "urls", self.urls)]:
            if self.source == source and not value:
                raise ValueError(f"source {source} needs data.{key}. Add it")
            if self.source != source and value:
                raise ValueError(f"data.{key} would go unread. Set data.source to {source}, or remove it")
        return self

    @model_validator(mode="after")
    def _check_chat_fields(self) -> Self:
        if (self.prompt_field is None) != (self.response_field is None):
            raise ValueError("data.prompt_field and data.response_field make a chat together. Set both")
        if self.chat_fields and len({name.strip().casefold() for name in self.chat_fields}) == 1:
            raise ValueError("data.prompt_field and data.response_field are the same field. Name two")
        return self

    @property
    def chat_fields(self) -> tuple[str, str] | None:
        return (self.prompt_field, self.response_field) if self.prompt_field and self.response_field else None


class InnerSpec(Section):
    """The inner optimizer, whose steps each peer takes alone during a round."""

    steps: Whole = Field(default=50, ge=1, le=_MANY, description="Steps in a round: the paper's H.")
    round_seconds: Number | None = Field(
        default=None, gt=0, le=_MANY, description="If set, a round lasts this long, whatever steps says."
    )
    batch_size: Whole = Field(default=8, ge=1, le=2**20, description="Sequences in one step of one peer.")
    optimizer: Literal["adamw", "muon"] = Field(
        default="adamw",
        description="adamw, or muon, which learns more from each token. Muon takes the hidden matrices, and "
        "leaves embeddings, the output layer and norms to AdamW.",
    )
    lr: Number = Field(
        default=3e-3,
        gt=0,
        le=10,
        description="The peak learning rate. For a pretrained model the default is 5e-5, or 5e-4 with lora.",
    )
    betas: tuple[_Beta, _Beta] = Field(
        default=(0.9, 0.999), description="AdamW's two decay rates. The first is also Muon's momentum."
    )
    weight_decay: Number = Field(
        default=0.1, ge=0, le=100, description="Weight decay. Norms and biases have none."
    )
    clip_norm: Number = Field(default=1.0, gt=0, description="Gradients are scaled down to this norm.")
    warmup_steps: Whole = Field(
        default=50, ge=0, le=_MANY, description="Steps in which the learning rate rises to its peak."
    )
    schedule: Literal["cosine", "wsd"] = Field(
        default="cosine",
        description="How the learning rate falls to a tenth of its peak. cosine: all through the run. wsd: "
        "only in its last fifth, which moves if the owner orders more rounds.",
    )
    decay_rounds: Whole | None = Field(
        default=None, ge=1, le=_MANY, description="Length of the schedule. If null, all the rounds."
    )

    @field_validator("betas", mode="before")
    @classmethod
    def _check_pair(cls, betas: object) -> object:
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise ValueError(f"{betas!r:.80} is not two numbers. Write it like [0.9, 0.999]")
        return betas


class OuterSpec(Section):
    """The outer optimizer, which all peers apply to the mean of their updates at the end of a round."""

    lr: Annotated[float | Literal["auto"], or_auto(Field(gt=0, le=10))] = Field(
        default="auto", description="Learning rate of the outer Nesterov step, or auto."
    )
    momentum: Annotated[float | Literal["auto"], or_auto(Field(ge=0, lt=1))] = Field(
        default="auto",
        description="Momentum of the outer Nesterov step, or auto, which follows the swarm's size.",
    )
    optimizer: StrictStr = Field(default="nesterov", description="The outer optimizer: nesterov.")
    codec: StrictStr = Field(
        default="int8",
        description="How updates travel: fp32, bf16, block-wise int8, int4 or int2, or the sparse topk.",
    )
    density: Number = Field(
        default=DENSITY,
        ge=0.001,
        le=0.25,
        description="For topk: the share of an update's values that is sent.",
    )
    overlap: bool | Literal["auto"] = Field(
        default="auto",
        description="Whether peers train on while a sync is under way. auto: only as far as that pays. "
        "true: for up to a whole round. false: never, so a run with the same peers repeats exactly.",
    )

    @field_validator("overlap", mode="before")
    @classmethod
    def _check_overlap(cls, overlap: object) -> object:
        if not (isinstance(overlap, bool) or overlap == "auto"):
            raise ValueError(f"{overlap!r:.80} is not allowed. Give auto, or true or false without quotes")
        return overlap

    # These names are those in the two tables, so that a new codec or optimizer is a change to one file.

    @field_validator("optimizer")
    @classmethod
    def _check_optimizer(cls, name: str) -> str:
        from peer.outer.optimizer import OUTER_OPTIMIZERS

        return _one_of(name, OUTER_OPTIMIZERS)

    @field_validator("codec")
    @classmethod
    def _check_codec(cls, name: str) -> str:
        return known_codec(name)

    @property
    def is_sparse(self) -> bool:
        from peer.outer.codecs import CODECS

        return CODECS[self.codec].sparse

    @model_validator(mode="after")
    def _check_density(self) -> Self:
        if self.density != DENSITY and not self.is_sparse:
            density, codec = option("outer.density"), option("outer.codec")
            raise ValueError(f"{density} would go unread. Set {codec} to topk, or remove it")
        return self


def known_codec(name: str) -> str:
    from peer.outer.codecs import CODECS

    return _one_of(name, CODECS)


def _one_of(name: str, known: Collection[str]) -> str:
    if name not in known:
        raise ValueError(f"{name!r:.80} is not known to this release. Use one of: {', '.join(known)}")
    return name


class SwarmSpec(Section):
    """Who may take part, whom a round waits for, and for how long."""

    min_peers: Whole = Field(
        default=1, ge=1, le=MAX_MEMBERS, description="A round waits until this many peers have a whole step."
    )
    grace_seconds: Number = Field(
        default=2.0, ge=0, le=_MANY, description="How long a round stays open after the first peer finishes."
    )
    timeout_seconds: Number = Field(
        default=30.0, ge=1, le=_MANY, description="A peer counts as gone after this long without progress."
    )
    max_sync_seconds: Number = Field(
        default=1800.0, gt=0, le=_MANY, description="The longest that a round's all-reduce may take."
    )
    core_peers: Whole = Field(
        default=8,
        ge=1,
        le=32,
        description="The most peers in the core, which runs the all-reduce. Each takes up to 256 others.",
    )
    access: Literal["open", "invite", "public"] = Field(
        default="open",
        description="Who may join, look and export. open: whoever has the address. "
        "invite: whom the owner invites. public: anyone, but only invited peers run the rounds, and they "
        "check the others' work. Left out, a run on your own text or model is private, and the address that "
        "it prints carries the invitation.",
    )


class EvalSpec(Section):
    every_rounds: Whole = Field(
        default=1,
        ge=1,
        le=_MANY,
        description="Rounds between evaluations. Round 0 and the last round are always evaluated.",
    )
    tokens: Whole | None = Field(
        default=None,
        ge=1,
        le=2**22,
        exclude_if=lambda tokens: tokens is None,
        description="The most validation text. If null, founding takes a twentieth of what a peer trains on "
        "between evaluations, from 16,384 to 262,144 tokens.",
    )
    prompts: tuple[Annotated[StrictStr, Field(min_length=1, max_length=4096)], ...] = Field(
        default=(),
        max_length=16,
        description="Texts that the model continues at each evaluation, or answers if the data has chats.",
    )


class RunSpec(Section):
    """A whole spec. It is immutable, and `model_fields_set` tells the keys that were given from defaults."""

    spec_version: Whole = Field(default=SPEC_VERSION, description="The version of this format.")
    name: RunName = Field(
        default="tiny", description="What the run is called: up to 64 letters, digits, '.', '_' and '-'."
    )
    seed: Whole = Field(
        default=0, ge=0, lt=2**63, description="Seeds the initial weights and the order of the data."
    )
    rounds: Whole = Field(
        default=30, ge=1, le=_MANY, description="The run ends after this many rounds, at the latest."
    )
    model: ModelSpec = Field(description="The model to train.")
    tokenizer: StrictStr | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="bytes, a Hub id, or a folder on the founder's machine. Others get it from the swarm. "
        "If null, the pretrained model's, or else bytes.",
    )
    tokenizer_digest: Digest | None = Field(
        default=None, description="Filled in by founding, for any tokenizer but bytes."
    )
    data: DataSpec = Field(default=DataSpec(), description="The text to train on.")
    inner: InnerSpec = Field(default=InnerSpec(), description="The steps that each peer takes alone.")
    outer: OuterSpec = Field(default=OuterSpec(), description="The step that all peers take together.")
    swarm: SwarmSpec = Field(default=SwarmSpec(), description="Whom a round waits for, and how long.")
    eval: EvalSpec = Field(default=EvalSpec(), description="Evaluation on validation text.")

    @field_validator("spec_version", mode="before")
    @classmethod
    def _check_version(cls, version: object) -> object:
        if version != SPEC_VERSION:
            raise ValueError(f"{version!r:.80} is not supported by this release. Use {SPEC_VERSION}")
        return version

    @property
    def to_fit(self) -> list[str]:
        """The keys that founding is to size to the text."""
        keys = [key.split(".") for key in get_args(_FittedKey) if self.data.fit_to_text]
        return [f"{part}.{key}" for part, key in keys if key not in getattr(self, part).model_fields_set]

    @property
    def validation_tokens(self) -> int:
        return self.eval.tokens or VALIDATION_TOKENS

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        if self.inner.batch_size * self.data.seq_len > MAX_STEP_TOKENS:
            raise ValueError(f"inner.batch_size times data.seq_len is over {MAX_STEP_TOKENS:,}. Lower one")
        return self

    @model_validator(mode="after")
    def _check_public(self) -> Self:
        if self.swarm.access == "public" and self.model.parameters:
            raise ValueError(
                "a script's run cannot be public, since its peers cannot check each other's work. "
                f"Set {option('swarm.access')} to invite or open"
            )
        return self


# Resolving, sending and comparing specs


def resolve(spec: RunSpec, model_config: dict[str, Any]) -> RunSpec:
    """Sets every key, so that the run does not depend on the defaults of any release."""
    keys = spec.model_dump(mode="json")
    keys["model"]["config"] = without_local_defaults(model_config)
    keys["tokenizer"] = spec.tokenizer or BYTES
    if "lr" not in spec.inner.model_fields_set:
        keys["inner"]["lr"] = spec.model.safe_lr or spec.inner.lr
    # A timed round may be a slow peer's, and this is a twentieth of 2,560 tokens a second.
    inner = spec.inner
    share = (
        128 * inner.round_seconds
        if inner.round_seconds
        else inner.steps * inner.batch_size * spec.data.seq_len / 20
    )
    sized = min(max(int(share * spec.eval.every_rounds), VALIDATION_TOKENS), MAX_VALIDATION_TOKENS)
    keys["eval"]["tokens"] = spec.eval.tokens or sized
    if spec.inner.schedule == "cosine":
        keys["inner"]["decay_rounds"] = spec.inner.decay_rounds or spec.rounds
    try:
        return RunSpec.model_validate(keys)
    except ValidationError as error:
        raise BadInput(problems(error, RunSpec)[0][1]) from None


def to_wire(spec: RunSpec) -> dict[str, Any]:
    """Only the keys that are set, so that a later release's new keys leave old run ids alone."""
    return spec.model_dump(mode="json", exclude_unset=True)


def from_wire(data: object) -> RunSpec:
    """Checks a spec from the network or the disk. It must pin all that it names outside itself."""
    if not isinstance(data, dict):
        raise Failure("the run's spec is damaged: it holds no keys. Ask the run's owner for another address")
    version = data.get("spec_version")
    if isinstance(version, int) and version > SPEC_VERSION:
        raise Failure(f"the run's spec is newer than version {SPEC_VERSION}, which is ours. {_UPGRADE}")
    try:
        spec = RunSpec.model_validate(data)
    except ValidationError as error:
        if unknown := next((each for each in error.errors() if each["type"] == "extra_forbidden"), None):
            key = ".".join(map(str, unknown["loc"]))
            raise Failure(f"the run's spec has the unknown key {key[:80]!r}. {_UPGRADE}") from None
        message = problems(error, RunSpec)[0][1]
        raise Failure(
            f"the run's spec is refused ({message}). "
            "Upgrade diloco-peer if the run uses a later release, or else tell the run's owner"
        ) from None
    if (spec.tokenizer in (None, BYTES)) != (spec.tokenizer_digest is None):
        raise Failure("the run's spec does not pin its tokenizer. Tell the run's owner")
    if spec.data.source == "hub" and not is_commit(spec.data.revision):
        raise Failure("the run's spec does not pin its data set to a commit. Tell the run's owner")
    if spec.model.pretrained and not _is_pinned(spec.model):
        raise Failure("the run's spec does not pin its pretrained model. Tell the run's owner")
    return spec


def _is_pinned(model: ModelSpec) -> bool:
    """Whether every peer is sure to start from the same pretrained weights."""
    if model.revision is None:
        origin = model.pretrained == FOLDER and model.folder_digest is not None
    else:
        origin = is_hub_id(model.pretrained or "") and is_commit(model.revision)
    return origin and bool(model.config) and (model.lora is None or model.frozen_digest is not None)


def is_commit(revision: str | None) -> bool:
    """Whether a Hub revision is a git commit, which cannot move as a branch or a tag can."""
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def run_id(spec: RunSpec) -> str:
    return wire_id(to_wire(spec))


def wire_id(data: object) -> str:
    """The run id of a spec that has not been parsed, and that this release may be unable to parse."""
    canonical = json.dumps(data, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(canonical.encode()).hexdigest()


def differences(ours: RunSpec, theirs: RunSpec) -> list[str]:
    """A line for each key whose values differ.

    Keys on one side only are ignored, because transformers releases differ in their config keys. But a run
    that is older than a key of `inner`, `outer` or `swarm` does what that key's default does.
    """

    def compare(here: object, there: object, path: tuple[str, ...]) -> Iterator[str]:
        if isinstance(here, dict) and isinstance(there, dict):
            for key in sorted(here.keys() & there.keys()):
                yield from compare(here[key], there[key], (*path, key))
        elif here != there:
            key = option(".".join(path))
            yield f"{key}: {json.dumps(here):.200} here, {json.dumps(there):.200} in the run"

    defaults = theirs.model_dump(mode="json", include={"inner": True, "outer": True, "swarm": {"core_peers"}})
    stored = to_wire(theirs)
    defaults["swarm"] |= stored.get("swarm", {})
    return list(compare(to_wire(ours), stored | defaults, ()))
