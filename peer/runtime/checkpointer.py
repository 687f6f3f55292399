"""Saves and restores what only this peer has, so that a restart repeats neither warm-up nor text.

That is the inner optimizer's state, the peer's place in the data, and its local weights, which hold the steps
of a round that it left halfway and the remainder of earlier ones. They go in `inner.safetensors` and
`position.json`. A peer that leaves having trained on during a sync also keeps its update, in
`update.safetensors`. If a commit has that by the time that the peer is back, it can then tell which of its
work is left. The shared weights are not here: storage/replica.py writes their checkpoints. Only the training
thread calls this module.
"""

import hashlib
import json
import math
import operator
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from peer.inner.parameters import FlatParameters
from peer.outer.codecs import Floats, from_bf16
from peer.outer.update import Update
from peer.protocol.commit import Head
from peer.protocol.messages import Contribution, WireFormat
from peer.storage.files import Damaged, parsing, read_tensors, write_tensors
from peer.storage.folder import PeerFolder
from peer.types import Notice

if TYPE_CHECKING:
    from peer.data.reader import BatchReader

Arrays = Mapping[str, NDArray[Any]]
_WEIGHTS, _RESIDUAL = "local weights", "residue"


@dataclass
class RoundProgress:
    """The training done so far in one round."""

    commit: str
    state: str
    steps: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    tokens: int = 0  # that were learnt
    # Of earlier rounds. The local weights hold that work, and no update does yet.
    unsent_steps: Annotated[int, Field(exclude_if=operator.not_)] = 0
    unsent_tokens: Annotated[int, Field(exclude_if=operator.not_)] = 0

    @property
    def all_steps(self) -> int:
        return self.steps + self.unsent_steps

    @property
    def all_tokens(self) -> int:
        return self.tokens + self.unsent_tokens

    @property
    def moment(self) -> tuple[str, int, float]:
        return self.commit, self.steps, self.seconds

    def since(self, earlier: "RoundProgress") -> "RoundProgress":
        return RoundProgress(
            self.commit,
            self.state,
            self.steps - earlier.steps,
            self.loss_sum - earlier.loss_sum,
            self.seconds - earlier.seconds,
            self.tokens - earlier.tokens,
        )

    def with_unsent(self, steps: int, tokens: int) -> "RoundProgress":
        return replace(
            self, unsent_steps=self.unsent_steps + steps, unsent_tokens=self.unsent_tokens + tokens
        )

    def storable(self) -> "RoundProgress":
        """JSON cannot hold a loss that is not finite, and the loss is only shown."""
        return self if math.isfinite(self.loss_sum) else replace(self, loss_sum=0.0)


@dataclass(frozen=True)
class SavedUpdate:
    """Heads `update.safetensors`."""

    closed: RoundProgress  # when the update was made
    left: tuple[str, int, float]  # the `moment` of the progress in `inner.safetensors`
    contribution: Contribution
    digest: str


class LocalCheckpoint(NamedTuple):
    optimizer: Arrays
    unfinished: tuple[RoundProgress, Floats] | None = None  # with the local weights
    # The first release kept int4's remainder apart from the local weights: in bf16, with the state's hash.
    residual: tuple[str, NDArray[np.uint16]] | None = None


@dataclass(frozen=True)
class _Header:
    digest: str
    unfinished: RoundProgress | None
    residue_at: str = ""


_HEADER = WireFormat(TypeAdapter(_Header))
_SAVED_UPDATE = WireFormat(TypeAdapter(SavedUpdate))


class LocalStore:
    def __init__(self, folder: PeerFolder) -> None:
        self._folder = folder
        self.path, self.update_path = folder.path / "inner.safetensors", folder.path / "update.safetensors"

    def save(self, saved: LocalCheckpoint) -> None:
        progress, weights = saved.unfinished or (None, None)
        progress = progress and progress.storable()
        residue_at, residual = saved.residual or ("", None)
        extras = {_WEIGHTS: weights, _RESIDUAL: residual}
        tensors = {
            **saved.optimizer,
            **{name: values for name, values in extras.items() if values is not None},
        }
        write_tensors(self.path, _HEADER.encode(_Header(_digest(tensors), progress, residue_at)), tensors)

    def load(self) -> LocalCheckpoint:
        """Raises Damaged."""
        if not self.path.exists():
            return LocalCheckpoint({})
        with read_tensors(self.path) as (encoded, file), parsing():
            header, tensors = _HEADER.decode(encoded), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(tensors) != header.digest:
            raise Damaged("its contents fail their digest")
        weights, residual = tensors.pop(_WEIGHTS, None), tensors.pop(_RESIDUAL, None)
        unfinished = (header.unfinished, weights) if header.unfinished else None
        return LocalCheckpoint(
            tensors, unfinished, None if residual is None else (header.residue_at, residual)
        )

    def save_update(
        self, closed: RoundProgress, left: RoundProgress, contribution: Contribution, update: Update
    ) -> None:
        data, ends = bytearray(), []
        for index in range(update.encoding.chunks):
            data += update.chunk(index)
            ends.append(len(data))
        tensors: Arrays = {"chunks": np.frombuffer(data, np.uint8), "ends": np.array(ends, np.int64)}
        header = SavedUpdate(closed.storable(), left.moment, contribution, _digest(tensors))
        write_tensors(self.update_path, _SAVED_UPDATE.encode(header), tensors)

    def load_update(self, update: Update) -> SavedUpdate:
        """Fills `update`. Raises Damaged or OSError."""
        with read_tensors(self.update_path) as (encoded, file), parsing():
            header = _SAVED_UPDATE.decode(encoded)
            tensors = {name: file.get_tensor(name) for name in ("chunks", "ends")}
        if _digest(tensors) != header.digest:
            raise Damaged("its contents fail their digest")
        if len(tensors["ends"]) != update.encoding.chunks:
            raise Damaged("it is in another codec")
        chunks = np.split(tensors["chunks"], tensors["ends"])
        update.fill(lambda index: chunks[index].data)
        return header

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


Unfinished = Callable[
    [], tuple[RoundProgress, Floats] | None
]  # gives any round that has local weights to keep
MIN_SECONDS_APART = 5.0
MAX_SHARE_OF_TIME = 0.005


class Stateful(Protocol):
    """An optimizer's state."""

    def state_dict(self) -> dict[str, torch.Tensor]:
        """On the CPU, and valid until the next step."""

    def load_state_dict(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises ValueError, with the reason, for a part that does not fit. That part is left as it was."""

    def reset_state(self) -> None: ...


class LocalCheckpointer:
    """Making one restores the optimizer and the reader. A disk that fails is reported, and stops nothing."""

    def __init__(
        self,
        folder: PeerFolder,
        optimizer: Stateful,
        parameters: FlatParameters,
        notify: Callable[[Notice], None],
        reader: "BatchReader | None" = None,
    ) -> None:
        self.optimizer = optimizer
        self._store = store = LocalStore(folder)
        self._parameters, self._reader, self._notify = parameters, reader, notify
        self._unresumed = LocalCheckpoint({})  # what was saved for a round that has not begun again yet
        self._due_at = 0.0
        self._failing = False
        if reader:
            reader.restore(store.load_position())
        try:
            saved = store.load()
        except Damaged as damage:
            notify(Notice("damaged", f"{store.path} is damaged ({damage}). The optimizer starts afresh."))
            return
        self._unresumed = saved._replace(optimizer={})
        try:
            optimizer.load_state_dict(
                {name: torch.from_numpy(each) for name, each in saved.optimizer.items()}
            )
        except ValueError as misfit:
            message = f"The optimizer's state starts afresh, because {misfit}. All other saved work is kept."
            notify(Notice("optimizer", message))

    def resume_round(self, head: Head) -> RoundProgress | None:
        """If we left in the round after this head, the model gets its local weights back."""
        (_, unfinished, residual), self._unresumed = self._unresumed, LocalCheckpoint({})
        progress, local = unfinished or (None, None)
        if not progress or (progress.commit, progress.state) != (head.commit, head.state):
            progress, local = RoundProgress(head.commit, head.state), None
        if residual and residual[0] == head.state:
            local = (self._parameters.vector() if local is None else local) - from_bf16(residual[1])
        if local is None:
            return None
        if progress.steps:
            self._parameters.load(local)
        else:  # A script must see the shared weights until its first step.
            self._parameters.load_remainder(local)
        return progress

    def resume_update(self, progress: RoundProgress, update: Update) -> SavedUpdate | None:
        """If we left with this progress during a sync, `update` becomes the one that was on its way."""
        try:
            saved = self._store.load_update(update)
        except (Damaged, OSError):  # The round's steps then make a new update.
            return None
        return saved if saved.left == progress.moment else None

    def save_update(
        self, closed: RoundProgress, left: RoundProgress, contribution: Contribution, update: Update
    ) -> None:
        with suppress(OSError):
            self._store.save_update(closed, left, contribution, update)

    def save_at_sync(self) -> None:
        """The optimizer's state is saved so seldom that training hardly waits for it."""
        if time.monotonic() >= self._due_at:
            self.save_optimizer()
        else:
            self._write(None)

    def save_optimizer(self) -> None:
        began = time.monotonic()
        self._write(lambda: None)
        self._due_at = began + max(MIN_SECONDS_APART, (time.monotonic() - began) / MAX_SHARE_OF_TIME)

    def save_on_leaving(self, unfinished: Unfinished) -> bool:
        """Returns whether that worked."""
        self._write(unfinished)
        return not self._failing

    def _write(self, unfinished: Unfinished | None) -> None:
        """The place in the data is small, and so is written every time. With None, nothing else is."""
        try:  # An island whose ranks are out of step cannot gather its state, which is an OSError too.
            if unfinished:
                kept = LocalCheckpoint({}, local) if (local := unfinished()) else self._unresumed
                state = {name: tensor.numpy() for name, tensor in self.optimizer.state_dict().items()}
                self._store.save(kept._replace(optimizer=state))
                if not kept.unfinished:
                    self._store.update_path.unlink(missing_ok=True)
            if self._reader:
                self._store.save_position(self._reader.position())
            self._failing = False
        except OSError as error:
            if not self._failing:
                self._notify(Notice("disk", f"Cannot save this peer's optimizer and its place: {error}."))
            self._failing = True
