"""The export of a script's run. Only the script can build its model, so this is its tensors by name."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from peer.config.spec import RunSpec
from peer.errors import BadInput, Failure
from peer.outer.state import SharedState
from peer.report.card import History
from peer.storage.files import replacing
from peer.training.export import cast

FILE = "model.safetensors"
_MARK = "diloco-peer state"


def holds_tensors(folder: Path) -> bool:
    """Whether an earlier export of this kind is there."""
    with suppress(OSError, SafetensorError), safe_open(folder / FILE, "numpy") as file:
        return _MARK in (file.metadata() or {})
    return False


@dataclass(frozen=True)
class Tensors:
    spec: RunSpec
    state: SharedState
    history: History

    def export(self, folder: Path, say: Callable[[str], None], dtype: str = "fp32") -> None:
        state = self.state
        if (folder / FILE).exists() and not holds_tensors(folder):
            raise BadInput(f"{folder / FILE} is not from a script's run. Name a new or empty folder")
        tensors, start = {}, 0
        for name, shape in self.spec.model.layout:
            values = torch.tensor(state.weights[start : (start := start + math.prod(shape))]).reshape(shape)
            tensors[name] = values if name in self.spec.model.buffers else cast(name, values, dtype)
        try:
            with replacing(folder / FILE) as draft:
                draft.touch()
                mode = draft.stat().st_mode  # safetensors makes its files private, whatever the umask.
                save_file(tensors, draft, {"format": "pt", _MARK: state.hash})
                draft.chmod(mode)
        except (OSError, SafetensorError) as error:
            raise Failure(f"Can't export to {folder}: {error}. Make room, or name another folder") from error
        buffers = "the shared buffers, but no" if self.spec.model.buffers else "no buffers or"
        say(
            f"note: {FILE} has the trained parameters and {buffers} frozen parameters. "
            "Load it with model.load_state_dict(safetensors.torch.load_file(path), strict=False)"
        )
