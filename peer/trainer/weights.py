"""Builds a run's model, with the pretrained weights that the shared state does not hold.

The founder loads the whole pretrained model, and its trained parameters become commit 0. Everybody else
needs only the frozen tensors, and checks them against the spec's digest, wherever they came from.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from peer.config.resolved import run_id
from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.protocol.invitations import Invitation
from peer.report.display import Display
from peer.storage.files import replacing
from peer.swarm.sharing import Errand, digest_of
from peer.trainer.supplies import fetch
from peer.training.adapters import add_adapters
from peer.training.frozen import frozen_digest, frozen_file, frozen_tensors, load_frozen, max_file_bytes
from peer.training.model import build_model, skeleton
from peer.training.model_files import Progress, in_folder, on_hub
from peer.training.parameters import layout_of
from peer.training.pretrained import load_pretrained
from peer.types import Layout

if TYPE_CHECKING:
    from peft import PeftModel

SPARE_DOWNLOAD_BYTES = 1 << 26


@dataclass(frozen=True)
class Built:
    model: PreTrainedModel
    adapted: "PeftModel | None" = None  # the same model, as peft sees it


@dataclass(frozen=True)
class Weights:
    spec: RunSpec
    frozen: Path  # where the frozen tensors are kept
    display: Display
    contacts: Sequence[str] = ()
    origin: str | None = None  # this user's own word for the pretrained model, so it may be a folder
    read_only: bool = False
    invitation: Invitation | None = None

    def initial(self) -> Built:
        """With the run's first weights in it."""
        if not self.spec.model.pretrained:
            return self.hollow()
        return self._adapted(self._from_origin())

    def hollow(self) -> Built:
        """With random weights throughout."""
        return self._adapted(self._random())

    def awaiting_state(self) -> Built:
        """Right but for its trained parameters."""
        wanted = self.spec.model
        if not wanted.pretrained:
            return self.hollow()
        kept = self._is_kept()
        # A whole base comes faster from the Hub than over a friend's uplink.
        if wanted.lora and not kept and (wanted.revision or self.origin):
            try:
                return self.initial()
            except Failure as failure:
                self.display.say(f"{failure}\nAsking the run's peers for the model instead.")
        model = self._random()
        tensors = frozen_tensors(model, lora=wanted.lora is not None)
        if wanted.frozen_digest and not kept:
            self._fetch(max_file_bytes(tensors))
        load_frozen(tensors, self.frozen if wanted.frozen_digest else None)
        return self._adapted(model)

    def layout_alone(self) -> Layout:
        """For a peer that never computes. The frozen tensors go to disk only, to be served from there."""
        wanted = self.spec.model
        if wanted.parameters:
            return wanted.layout
        empty = skeleton(wanted.config, pretrained=bool(wanted.pretrained))
        if wanted.frozen_digest and not self._is_kept():
            self._fetch(max_file_bytes(frozen_tensors(empty, lora=wanted.lora is not None)))
        return layout_of(self._adapted(empty).model)

    def _is_kept(self) -> bool:
        return self.frozen.is_file() and digest_of(self.frozen) == self.spec.model.frozen_digest

    def require_buildable(self) -> None:
        if self.spec.model.parameters:
            raise BadInput(
                f"the run {self.spec.name} trains a script's own model, which only that script can build. "
                "Use the script to train or to save the model. peer.run can help it with --no-train"
            )

    def _random(self) -> PreTrainedModel:
        self.require_buildable()
        return build_model(
            self.spec.model.config, self.spec.seed, pretrained=bool(self.spec.model.pretrained)
        )

    def _adapted(self, model: PreTrainedModel) -> Built:
        lora = self.spec.model.lora
        return Built(model, add_adapters(model, lora, self.spec.seed) if lora else None)

    def _from_origin(self) -> PreTrainedModel:
        wanted = self.spec.model
        if wanted.pretrained and wanted.revision:
            files = on_hub(wanted.pretrained, wanted.revision, self._bounded_progress())
        elif not self.origin or (files := in_folder(self.origin)).digest() != wanted.folder_digest:
            raise BadInput(
                "this run starts from a model's folder, and the command does not name that folder as it was. "
                "Give it with --set model.pretrained=FOLDER"
            )
        model = load_pretrained(files, wanted.config)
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
        spec, progress = self.spec, partial(self.display.prepare, "fetching the pretrained model")
        errand = Errand(
            run_id(spec), "frozen", self.frozen.parent, spec.swarm.timeout_seconds, max_bytes,
            spec.model.frozen_digest, progress,
        )  # fmt: skip
        if (fetched := fetch(self.contacts, errand, self.invitation)) is None:
            raise Failure(
                f"{self.frozen} is missing or damaged, and no peer has sent the run's pretrained model. "
                "Give --initial-peers of a running peer"
            )
        fetched.replace(self.frozen)
