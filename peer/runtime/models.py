"""Builds a run's model for a peer, with the pretrained weights that the shared state does not hold.

Those frozen tensors come from the peer's folder, the Hub or other peers, and the spec pins them by digest. A
founder that trains all the weights loads the whole pretrained model, whose parameters become commit 0. Under
adapters nobody does: the model is made blank, and filled a tensor at a time in the form that this peer holds
them in (model/frozen.py). All of this runs on the main thread, before the peer joins any round.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from transformers import PreTrainedModel

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.inner.parameters import layout_of
from peer.model.adapters import add_adapters, fill_token_rows
from peer.model.build import blank_model, build_model, skeleton
from peer.model.device import explain_out_of_memory, release_freed_memory, require_bytes
from peer.model.files import Progress, in_folder, on_hub
from peer.model.frozen import FrozenDtype, frozen_bytes, hold_frozen
from peer.model.memory import fit_settings
from peer.model.pretrained import (
    FrozenFile,
    Tensors,
    frozen_digest,
    frozen_file,
    frozen_tensors,
    load_pretrained,
    max_file_bytes,
)
from peer.report.display import Display
from peer.runtime.assets import FileClient, holds
from peer.storage.files import replacing
from peer.types import Layout

if TYPE_CHECKING:
    from peft import PeftModel

SPARE_DOWNLOAD_BYTES = 1 << 26
CPU = torch.device("cpu")


@dataclass(frozen=True)
class BuiltModel:
    model: PreTrainedModel
    adapted: "PeftModel | None" = None  # the same model, as peft sees it


@dataclass(frozen=True)
class ModelLoader:
    """Under adapters, the frozen weights of its models are on `device`. All else is on the CPU."""

    spec: RunSpec
    frozen: Path  # where the frozen tensors are kept
    display: Display
    peers: FileClient | None = None
    origin: str | None = None  # this user's own word for the pretrained model, so it may be a folder
    read_only: bool = False
    frozen_dtype: FrozenDtype = "fp32"
    device: torch.device = CPU

    def fitted(self, settings: MachineSettings, device: torch.device) -> tuple[Self, MachineSettings]:
        """A loader for that device, and the settings with all that they leave open chosen to fit it."""
        settings = fit_settings(self.outline(), self.spec, settings, device)
        assert settings.frozen_dtype != "auto"
        return replace(self, frozen_dtype=settings.frozen_dtype, device=device), settings

    def initial(self) -> BuiltModel:
        """With the run's first weights in it."""
        if self.spec.model.lora:
            return self._on_base(self._base_from_origin())
        return BuiltModel(self._from_origin()) if self.spec.model.pretrained else self.hollow()

    def hollow(self) -> BuiltModel:
        """With random weights throughout."""
        self.require_buildable()
        if self.spec.model.lora:
            return self._on_base(None)
        return BuiltModel(build_model(self.spec.model.config, self.spec.seed, pretrained=self._is_pretrained))

    def awaiting_state(self) -> BuiltModel:
        """Right but for its trained parameters."""
        if self.spec.model.lora:
            return self._on_base(self.base())
        built = self.hollow()
        if self._is_pretrained:
            stored = self.base()
            for name, tensor in frozen_tensors(built.model, lora=False).items():
                tensor.copy_(stored[name])
        return built

    def adapters_alone(self) -> BuiltModel:
        """On a base that has no values, so it can be saved or merged, and not run."""
        return self._adapted(blank_model(self.spec.model.config, pretrained=True))

    def base(self) -> Tensors:
        """The frozen tensors of a pretrained model, by their names without adapters."""
        wanted = self.spec.model
        if wanted.frozen_digest and not holds(self.frozen, wanted.frozen_digest):
            # A whole base comes faster from the Hub than over a friend's uplink.
            if wanted.lora and (wanted.revision or self.origin):
                try:
                    return self._base_from_origin()
                except Failure as failure:
                    self.display.say(f"{failure}\nAsking the run's peers for the model instead.")
            self._fetch(max_file_bytes(self._expected()))
        return FrozenFile(self.frozen if wanted.frozen_digest else None, self._expected())

    def layout(self) -> Layout:
        """Of the shared weights. Nothing large is made."""
        wanted = self.spec.model
        return wanted.layout if wanted.parameters else layout_of(self.outline())

    def outline(self) -> PreTrainedModel:
        """With its adapters, on the meta device."""
        return self._adapted(skeleton(self.spec.model.config, pretrained=self._is_pretrained)).model

    def keep_frozen(self) -> None:
        """For a peer that never computes. The frozen tensors go to disk only, to be served from there."""
        digest = self.spec.model.frozen_digest
        if self._is_pretrained and digest and not holds(self.frozen, digest):
            self._fetch(max_file_bytes(self._expected()))

    def require_buildable(self) -> None:
        if self.spec.model.parameters:
            raise BadInput(
                f"the run {self.spec.name} trains a script's own model, which only that script can build. "
                "Use the script to train or to save the model. peer.run can help it with --no-train"
            )

    @property
    def _is_pretrained(self) -> bool:
        return bool(self.spec.model.pretrained)

    def _expected(self) -> Tensors:
        wanted = self.spec.model
        return frozen_tensors(skeleton(wanted.config, pretrained=True), lora=wanted.lora is not None)

    def _adapted(self, model: PreTrainedModel) -> BuiltModel:
        lora = self.spec.model.lora
        return BuiltModel(model, add_adapters(model, lora, self.spec.seed) if lora else None)

    def _on_base(self, base: Tensors | None) -> BuiltModel:
        """None stands for random weights."""
        empty = skeleton(self.spec.model.config, pretrained=True).requires_grad_(False)
        on_host = frozen_bytes(empty, self.frozen_dtype) if self.device == CPU else 0
        require_bytes(empty, on_host + sum(buffer.nbytes for buffer in empty.buffers()))
        gc.collect()  # A founder's mapped model refers to itself.
        model = blank_model(self.spec.model.config, pretrained=True)
        values_of: Callable[[torch.nn.Parameter], torch.Tensor] = _random_like
        if base is not None:
            names = {each: name for name, each in model.named_parameters()}
            for name in base.keys() - names.values():
                model.get_buffer(name).copy_(base[name])
            values_of = lambda each: base[names[each]]  # noqa: E731
        built = self._adapted(model)
        fill_token_rows(model, values_of)
        advice = "Free it" if self.frozen_dtype == "nf4" else "Pass --frozen-dtype nf4, free it"
        with explain_out_of_memory(
            f"The model does not fit on {self.device}. {advice}, or pass --device cpu."
        ):
            hold_frozen(model, self.frozen_dtype, self.device, values_of)
        release_freed_memory()
        return built

    def _base_from_origin(self) -> Tensors:
        tensors = frozen_tensors(self._from_origin(), lora=True)
        return tensors if self.read_only else FrozenFile(self.frozen, self._expected())

    def _from_origin(self) -> PreTrainedModel:
        wanted = self.spec.model
        if wanted.pretrained and wanted.revision:
            files = on_hub(wanted.pretrained, wanted.revision, self._bounded_progress())
        elif not self.origin or (files := in_folder(self.origin)).digest() != wanted.folder_digest:
            raise BadInput(
                "this run starts from a model's folder, and the command does not name that folder as it was. "
                "Give it with --set model.pretrained=FOLDER"
            )
        model = load_pretrained(files, wanted.config, frozen=wanted.lora is not None)
        tensors = frozen_tensors(model, lora=wanted.lora is not None)
        if frozen_digest(tensors) != wanted.frozen_digest:
            raise Failure(f"{files.name} gives other frozen weights here than the run's model.frozen_digest.")
        if tensors and not self.read_only:
            with replacing(self.frozen) as draft, draft.open("wb") as file:
                file.writelines(frozen_file(tensors))
        return model

    def _bounded_progress(self) -> Progress:
        """A stranger's spec may name a repository of any size."""
        values = skeleton(self.spec.model.config, pretrained=True).num_parameters()
        sizes: dict[str, int] = {}

        def progress(label: str, done: int, total: int) -> None:
            sizes[label] = total
            if sum(sizes.values()) > 8 * values + SPARE_DOWNLOAD_BYTES:
                raise Failure(f"{self.spec.model.pretrained} is far larger than the run's model.")
            self.display.prepare(label, done, total)

        return progress

    def _fetch(self, max_bytes: int) -> None:
        peers, digest = self.peers or FileClient(self.spec), self.spec.model.frozen_digest
        if not (
            fetched := peers.fetch("frozen", self.frozen.parent, max_bytes, digest, self.display.prepare)
        ):
            raise Failure(
                f"{self.frozen} is missing or damaged, and no peer has sent the run's pretrained model. "
                "Give --initial-peers of a running peer"
            )
        fetched.replace(self.frozen)


def _random_like(parameter: torch.Tensor) -> torch.Tensor:
    return (
        torch.empty(parameter.shape).uniform_(-0.03, 0.03)
        if parameter.ndim > 1
        else torch.ones(parameter.shape)
    )
