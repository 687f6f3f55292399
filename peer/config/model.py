"""The spec's `model` section: an architecture or pretrained weights, and perhaps adapters."""

import math
import operator
import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, JsonValue, StrictStr, model_validator

from peer.config.architecture import check_architecture
from peer.config.names import HubName
from peer.config.values import Number, Section, Whole
from peer.types import Digest, Layout

ALL_LINEAR = "all-linear"
MAX_TRAINABLE_TOKENS = 256

_Name = Annotated[StrictStr, Field(min_length=1, max_length=256)]
_Shape = Annotated[tuple[Annotated[Whole, Field(ge=0, lt=2**40)], ...], Field(max_length=8)]


def _check_targets(targets: object) -> object:
    """Names only: peft would run a lone string as a regular expression, and a spec may be a stranger's."""
    names = [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets
    if names == [ALL_LINEAR]:
        return ALL_LINEAR
    if not (
        isinstance(names, list | tuple)
        and 1 <= len(names) <= 256
        and all(isinstance(name, str) and re.fullmatch(r"[\w.]{1,200}", name, re.ASCII) for name in names)
    ):
        raise ValueError(
            f"{targets!r:.80} is not allowed. Give {ALL_LINEAR}, or layers' names such as [q_proj, v_proj]"
        )
    return tuple(sorted(set(names)))


def _check_config(config: object) -> object:
    return {} if config in (None, {}) else check_architecture(config)


class LoraSpec(Section):
    r: Whole = Field(default=16, ge=1, le=4096, description="The rank of each adapter.")
    alpha: Number = Field(default=32.0, gt=0, le=10**6, description="Adapters are scaled by alpha / r.")
    target_modules: Annotated[str | tuple[str, ...], BeforeValidator(_check_targets)] = Field(
        default=ALL_LINEAR, description="The layers that get adapters: names such as [q_proj, v_proj]."
    )
    trainable_tokens: tuple[Annotated[Whole, Field(ge=0)], ...] | None = Field(
        default=None,
        max_length=MAX_TRAINABLE_TOKENS,
        exclude_if=lambda tokens: tokens is None,
        description="Token ids whose embedding and output rows are trained too. If null, founding takes "
        "the chat template's special tokens, unless the model already ends its replies.",
    )


class ModelSpec(Section):
    config: Annotated[dict[str, JsonValue], BeforeValidator(_check_config)] = Field(
        default={},
        description="The transformers config of a causal language model, with its model_type. "
        "Founding fills it in for a pretrained model.",
    )
    pretrained: StrictStr | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="Instead of config, the model to start from: a Hub id, or a folder of the founder's.",
    )
    revision: HubName | None = Field(
        default=None, description="For a Hub id: a branch, tag or commit. Founding pins it to a commit."
    )
    branch: HubName | None = Field(
        default=None, description="Filled in by founding: the branch or tag that the commit was taken from."
    )
    folder_digest: Digest | None = Field(
        default=None, description="Filled in by founding, from the config and weights in a model's folder."
    )
    frozen_digest: Digest | None = Field(
        default=None, description="Filled in by founding, from the pretrained tensors that are not trained."
    )
    files_digest: Digest | None = Field(
        default=None,
        exclude_if=operator.not_,
        description="Filled in by founding, from the pretrained model's settings, tokenizer and licence.",
    )
    lora: LoraSpec | None = Field(
        default=None, description="Adapters to train instead of the pretrained weights."
    )
    parameters: dict[_Name, _Shape] = Field(
        default={},
        max_length=4096,  # so that the spec fits in a peer's card
        exclude_if=operator.not_,
        description="Filled in by the library, in place of config: the trained parameters' names and shapes.",
    )
    buffers: dict[_Name, _Shape] = Field(
        default={},
        max_length=4096,
        exclude_if=operator.not_,
        description="Filled in by the library: the names and shapes of the buffers that peers average.",
    )

    @model_validator(mode="after")
    def _check_origin(self) -> Self:
        if self.parameters:
            if self.config or self.pretrained or self.lora:
                raise ValueError("model.parameters is for the library's runs only. Remove it")
            if not self.parameters.keys().isdisjoint(self.buffers):
                raise ValueError("model.buffers names a parameter. Remove it")
            return self
        if self.buffers:
            raise ValueError("model.buffers is for the library's runs only. Remove it")
        if not self.config and not self.pretrained:
            raise ValueError("it needs either config or pretrained. Add one")
        if not self.pretrained:
            for key in ("lora", "revision", "branch", "folder_digest", "frozen_digest", "files_digest"):
                if getattr(self, key):
                    raise ValueError(f"model.{key} needs model.pretrained. Add that, or remove {key}")
        return self

    @property
    def layout(self) -> Layout:
        """Of a script's model: its parameters, then its buffers. Any other must be built to tell."""
        return *sorted(self.parameters.items()), *self.buffer_layout

    @property
    def buffer_layout(self) -> Layout:
        return tuple(sorted(self.buffers.items()))

    @property
    def buffer_values(self) -> int:
        return sum(map(math.prod, self.buffers.values()))

    @property
    def safe_lr(self) -> float | None:
        """A rate for new weights would wreck pretrained ones within a round."""
        return None if self.pretrained is None else 5e-4 if self.lora else 5e-5
