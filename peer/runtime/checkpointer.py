"""Saves and restores the inner loop, so that a restart repeats neither warm-up nor text.

What only this peer has: Adam's moments, its place in the data, and a round that it left halfway.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter

from peer.inner.parameters import FlatParameters
from peer.outer.codecs import Floats
from peer.outer.update import Residue
from peer.protocol.messages import WireFormat
from peer.storage.files import Damaged, parsing, read_tensors, write_tensors
from peer.storage.folder import PeerFolder
from peer.types import Notice

if TYPE_CHECKING:
    from peer.data.reader import BatchReader

Arrays = Mapping[str, NDArray[Any]]
_WEIGHTS, _RESIDUE = "local weights", "residue"


@dataclass
class RoundProgress:
    """The training done so far in one round."""

    commit: str
    state: str
    steps: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    tokens: int = 0  # that were learnt


class LocalCheckpoint(NamedTuple):
    moments: Arrays
    unfinished: tuple[RoundProgress, Floats] | None = None  # with the local weights
    residue: tuple[str, Residue] | None = None  # with the state hash at which it was saved


@dataclass(frozen=True)
class _Header:
    digest: str
    unfinished: RoundProgress | None
    residue_at: str = ""


_HEADER = WireFormat(TypeAdapter(_Header))


class LocalStore:
    def __init__(self, folder: PeerFolder) -> None:
        self._folder = folder
        self.path = folder.path / "inner.safetensors"

    def save(self, kept: LocalCheckpoint) -> None:
        effort, weights = kept.unfinished or (None, None)
        if effort and not math.isfinite(effort.loss_sum):  # JSON cannot hold it, and it is only shown.
            effort = replace(effort, loss_sum=0.0)
        residue_at, residue = kept.residue or ("", None)
        extras = {_WEIGHTS: weights, _RESIDUE: residue}
        tensors = {**kept.moments, **{name: values for name, values in extras.items() if values is not None}}
        write_tensors(self.path, _HEADER.encode(_Header(_digest(tensors), effort, residue_at)), tensors)

    def load(self) -> LocalCheckpoint:
        """Raises Damaged."""
        if not self.path.exists():
            return LocalCheckpoint({})
        with read_tensors(self.path) as (encoded, file), parsing():
            header, tensors = _HEADER.decode(encoded), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(tensors) != header.digest:
            raise Damaged("its contents fail their digest")
        weights, residue = tensors.pop(_WEIGHTS, None), tensors.pop(_RESIDUE, None)
        unfinished = (header.unfinished, weights) if header.unfinished else None
        return LocalCheckpoint(tensors, unfinished, None if residue is None else (header.residue_at, residue))

    def save_position(self, position: object) -> None:
        self._folder.write("position.json", json.dumps(position), durable=False)

    def load_position(self) -> object:
        with suppress(OSError, ValueError):
            return json.loads((self._folder.path / "position.json").read_bytes())
        return None


def _digest(tensors: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


MIN_SECONDS_APART = 5.0
MAX_SHARE_OF_TIME = 0.02


class Stateful(Protocol):
    """An optimizer's state."""

    def moments(self) -> dict[str, torch.Tensor]:
        """On the CPU, and valid until the next step."""

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises ValueError, with the reason, for a part that does not fit. That part is left as it was."""

    def reset_state(self) -> None: ...


class LocalCheckpointer:
    def __init__(
        self,
        store: LocalStore,
        inner: Stateful,
        parameters: FlatParameters,
        notify: Callable[[Notice], None],
        reader: "BatchReader | None" = None,
    ) -> None:
        self._store, self._inner, self._parameters, self._reader = store, inner, parameters, reader
        self._notify = notify
        self._unfinished: tuple[RoundProgress, Floats] | None = None
        self._saved_residue: tuple[str, Residue] | None = None
        self.residue: Residue | None = None  # of our last committed gradient
        self._due_at = 0.0
        self._failing = False
        if reader:
            reader.restore(store.load_position())
        try:
            kept = store.load()
        except Damaged as damage:
            notify(Notice("damaged", f"{store.path} is damaged ({damage}). The optimizer starts afresh."))
            return
        self._unfinished, self._saved_residue = kept.unfinished, kept.residue
        try:
            inner.load_state_dict({name: torch.from_numpy(values) for name, values in kept.moments.items()})
        except ValueError as misfit:
            message = f"The optimizer's state starts afresh, because {misfit}. All other saved work is kept."
            notify(Notice("optimizer", message))

    def take_up(self, commit: str, state: str) -> RoundProgress:
        """Go on with the round that we left, if the run is still in it. The model then changes."""
        unfinished, self._unfinished = self._unfinished, None
        saved, self._saved_residue = self._saved_residue, None
        if saved and saved[0] == state:  # Otherwise a commit may have used it up before we were killed.
            self.residue = saved[1]
        if unfinished and (unfinished[0].commit, unfinished[0].state) == (commit, state):
            self._parameters.load(unfinished[1])
            return unfinished[0]
        return RoundProgress(commit, state)

    def save_while_idle(self) -> None:
        """Called as a sync begins, when the moments stand still and this thread would only wait."""
        if time.monotonic() >= self._due_at:
            self.save_optimizer()
        else:
            self._write(self._save_position)

    def reset_state(self) -> None:
        self._inner.reset_state()

    def save_optimizer(self) -> None:
        """Without the residue, which the next commit outdates."""
        began = time.monotonic()
        self._write(lambda: self._save(self._unfinished, None))
        self._due_at = began + max(MIN_SECONDS_APART, (time.monotonic() - began) / MAX_SHARE_OF_TIME)

    def save_on_leaving(self, effort: RoundProgress | None, state: str) -> bool:
        """Returns whether that worked."""

        def write() -> None:
            size, residue = self._parameters.size, self.residue
            local = (effort, self._parameters.reader()(0, size)) if effort else self._unfinished
            self._save(local, self._saved_residue if residue is None else (state, residue))

        self._write(write)
        return not self._failing

    def _save(
        self, unfinished: tuple[RoundProgress, Floats] | None, residue: tuple[str, Residue] | None
    ) -> None:
        moments = {name: tensor.numpy() for name, tensor in self._inner.moments().items()}
        self._store.save(LocalCheckpoint(moments, unfinished, residue))
        self._save_position()

    def _save_position(self) -> None:
        if self._reader:
            self._store.save_position(self._reader.position())

    def _write(self, write: Callable[[], None]) -> None:
        try:
            write()
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._notify(Notice("disk", f"Cannot save this peer's optimizer and its place: {error}."))
            self._failing = True
