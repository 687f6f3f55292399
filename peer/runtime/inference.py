"""Loads a trained model to run it, for `peer.chat` and `peer.eval`: from a run, or from an exported folder.

Either way the result is a `TrainedModel`, on the best device, with its weights in the best form that fits
there (model/frozen.py). A run's adapters are left unmerged. It also knows how to load the model that the run
started from. All of this runs on the main thread, and writes to no folder.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from peer.config.machine import MachineSettings
from peer.config.spec import RunSpec
from peer.data.bundle import bundle_of
from peer.data.chat_template import BUILTIN_TEMPLATE
from peer.data.conversations import Message
from peer.data.tokenizer import Tokenizer
from peer.errors import BadInput, Failure
from peer.inner.parameters import FlatParameters
from peer.model.build import context_of, skeleton
from peer.model.device import choose_device, claim_memory, explain_out_of_memory, set_up_processor
from peer.model.files import (
    GENERATION,
    MODEL_CARD,
    TEMPLATE,
    TOKENIZER_CONFIG,
    ModelFiles,
    in_folder,
    on_hub,
    read_folder,
    settings_of,
)
from peer.model.forward import generate, printable
from peer.model.frozen import FrozenDtype, frozen_bytes, frozen_dtypes, hold_frozen
from peer.model.pretrained import load_pretrained, read_config
from peer.report.display import Display
from peer.runtime.export import Round, StoredRun, in_peer_folder, in_swarm

SHARE_FOR_WEIGHTS = 0.6  # of a device's memory
SEQ_LEN = 512  # in which an exported model reads text
_SAMPLING = {
    "do_sample": bool,
    "top_k": int,
    "temperature": float,
    "top_p": float,
    "repetition_penalty": float,
}
# In the settings of one of our model cards.
_BASE = re.compile(r"^ +pretrained: ([\w.-]+/[\w.-]+)\n +revision: '?([0-9a-f]{40})", re.MULTILINE)


@dataclass(frozen=True)
class TrainedModel:
    name: str  # as its user would know it
    spec: RunSpec  # of which the model and the layout of its text count
    tokenizer: Tokenizer
    knows_chats: bool  # If not, it only continues text.
    generation: dict[str, Any]  # its generation_config.json
    load: Callable[[], PreTrainedModel]
    load_start: Callable[[], PreTrainedModel]  # Raises Failure if that is out of reach.

    @cached_property
    def ends(self) -> list[int]:
        own = self.generation.get("eos_token_id")
        listed = [each for each in (own if isinstance(own, list) else [own]) if type(each) is int]
        return list(dict.fromkeys([*self.tokenizer.ends(chats=self.knows_chats), *listed]))

    @property
    def sampling(self) -> dict[str, Any]:
        """As transformers and Ollama would take it from an export."""
        settings = {key: self.generation[key] for key in _SAMPLING if key in self.generation}
        return {
            key: _SAMPLING[key](each)
            for key, each in settings.items()
            if isinstance(each, int | float) and each > 0
        }

    def write(
        self,
        model: PreTrainedModel,
        prompt: list[int],
        max_tokens: int,
        options: dict[str, Any],
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """What follows the prompt. `on_text` gets it word by word, safe to print."""
        streamer = _Streamer(self.tokenizer, self.ends, on_text) if on_text else None
        options = options | {"eos_token_id": self.ends, "pad_token_id": self.ends[0]}
        with out_of_memory_on(model.device):
            tokens = generate(model, prompt or self.ends[:1], max_tokens, options, streamer)
        return self.tokenizer.decode([each for each in tokens if each not in self.ends])


def out_of_memory_on(device: torch.device) -> AbstractContextManager[None]:
    return explain_out_of_memory(
        f"{device} ran out of memory. Free it, or pass --device cpu. --frozen-dtype nf4 takes the least"
    )


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Tokenizer, ends: Sequence[int], on_text: Callable[[str], object]) -> None:
        super().__init__(tokenizer.pretrained(), skip_prompt=True, skip_special_tokens=True)
        self._ends, self._on_text = ends, on_text

    def put(self, value: torch.Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self._ends:
            super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(printable(text))


class Chat:
    """One conversation. The oldest turns are forgotten once the model's context is full."""

    def __init__(self, trained: TrainedModel, system: str | None, max_tokens: int) -> None:
        self._trained, self._model, self._max_tokens = trained, trained.load(), max_tokens
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def reply(self, text: str, on_text: Callable[[str], object]) -> None:
        trained = self._trained
        self._turns.append({"role": "user", "content": text})
        reply = trained.write(self._model, self._prompt(), self._max_tokens, trained.sampling, on_text)
        self._turns.append({"role": "assistant", "content": reply})

    def _prompt(self) -> list[int]:
        tokenizer = self._trained.tokenizer
        if not self._trained.knows_chats:
            return tokenizer.opening(self._turns[-1]["content"])
        _, context = context_of(self._model.config) or ("", 2**62)
        room = context - min(self._max_tokens, context // 2)
        while len(prompt := tokenizer.chat.prompt(self._opening + self._turns)) > room and self._turns[2:]:
            del self._turns[:2]
        return prompt


def _placement(
    config: dict[str, Any], settings: MachineSettings, display: Display
) -> tuple[FrozenDtype, torch.device]:
    set_up_processor(settings.threads)
    device = choose_device(settings.device, lambda text: display.say(f"warning: {text}"))
    if settings.frozen_dtype != "auto":
        return settings.frozen_dtype, device
    empty, room = (
        skeleton(config, pretrained=True).requires_grad_(False),
        SHARE_FOR_WEIGHTS * claim_memory(device),
    )
    dtypes = frozen_dtypes(device)
    return next((each for each in dtypes if frozen_bytes(empty, each) <= room), dtypes[-1]), device


def _placed(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    with out_of_memory_on(device):
        torch.nn.Module.to(model, device).requires_grad_(False).eval()
    return model


def _narrowed(model: PreTrainedModel, dtype: FrozenDtype, device: torch.device) -> PreTrainedModel:
    with out_of_memory_on(device):
        hold_frozen(model.requires_grad_(False), dtype, device)
    return _placed(model, device)


@contextmanager
def open_model(
    settings: MachineSettings, folder: str | None, round: Round, display: Display
) -> Iterator[TrainedModel]:
    """From that folder, or else from the settings' `dir` or `initial_peers`."""
    if folder:
        yield of_folder(folder, settings, display)
    elif settings.dir:
        yield of_run(in_peer_folder(settings.dir, display.say, round), settings, display)
    else:
        with in_swarm(settings, display.say) as run:
            yield of_run(run, settings, display)


def of_run(run: StoredRun, settings: MachineSettings, display: Display) -> TrainedModel:
    spec, loader = run.spec, run.loader(display)
    loader.require_buildable()
    dtype, device = _placement(spec.model.config, settings, display)
    loader, layout = replace(loader, frozen_dtype=dtype, device=device), loader.layout()
    snapshot, history = run.shared(layout)
    tokenizer = run.tokenizer()

    def load(weights: Any = snapshot.state.weights) -> PreTrainedModel:
        model = loader.awaiting_state().model
        FlatParameters(model).load(weights)
        return _placed(model, device) if spec.model.lora else _narrowed(model, dtype, device)

    def load_start() -> PreTrainedModel:
        if spec.model.lora:  # New adapters change nothing.
            return _placed(loader.awaiting_state().model, device)
        if first := run.replica(layout).earlier(0):
            return load(first.state.weights)
        if spec.model.pretrained and not spec.model.revision:
            raise Failure("this folder no longer has round 0, and the run began from its founder's own model")
        return _narrowed(loader.initial().model, dtype, device)

    has_own_template = bool(spec.model.pretrained) and not tokenizer.chat_template.endswith(BUILTIN_TEMPLATE)
    name, generation = f"round {history.round} of {spec.name}", settings_of(run.base_files(), GENERATION)
    return TrainedModel(
        name, spec, tokenizer, has_own_template or history.had_chats, generation, load, load_start
    )


def of_folder(folder: str, settings: MachineSettings, display: Display) -> TrainedModel:
    """The start of an export's run is the Hub model that its card names."""
    files = in_folder(folder)
    if (files.folder / "run.json").exists():
        raise BadInput(f"{folder} is a peer's folder, and not an export. Give it as --dir")
    if not files.folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Give one that peer.export has written")
    config, small = read_config(files), read_folder(files.folder)
    tokenizer = Tokenizer(bundle_of(folder, pretrained=True, rows=config.get("vocab_size")))
    dtype, device = _placement(config, settings, display)
    _, context = context_of(skeleton(config, pretrained=True).config) or ("", SEQ_LEN)
    spec = RunSpec.model_validate(
        {"model": {"config": config, "pretrained": folder}, "data": {"seq_len": min(context, SEQ_LEN)}}
    )

    def load(source: ModelFiles = files) -> PreTrainedModel:
        return _narrowed(load_pretrained(source, read_config(source), frozen=True), dtype, device)

    def load_start() -> PreTrainedModel:
        with suppress(OSError):
            if base := _BASE.search(Path(files.folder, MODEL_CARD).read_text("utf-8", "replace")):
                return load(on_hub(base[1], base[2], display.prepare))
        raise Failure("the export names no model on the Hub that it began from. Give a peer's --dir for that")

    knows_chats = TEMPLATE in small or "chat_template" in settings_of(small, TOKENIZER_CONFIG)
    return TrainedModel(
        folder, spec, tokenizer, knows_chats, settings_of(small, GENERATION), load, load_start
    )
