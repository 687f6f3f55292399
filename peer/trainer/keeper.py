"""Saves and restores the inner loop, so that a restart repeats neither warm-up nor text."""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

import torch

from peer.outer.codecs import Floats
from peer.outer.gradient import Residue
from peer.storage.files import Damaged
from peer.storage.inner import Effort, InnerStore, Kept
from peer.training.parameters import Parameters
from peer.types import Notice

if TYPE_CHECKING:
    from peer.data.reader import Batches

MIN_SECONDS_APART = 5.0
MAX_SHARE_OF_TIME = 0.02


class Moments(Protocol):
    """An optimizer's state."""

    def moments(self) -> dict[str, torch.Tensor]:
        """On the CPU, and valid until the next step."""

    def restore_moments(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raises ValueError, with the reason, for a part that does not fit. That part is left as it was."""

    def clear_moments(self) -> None: ...


class Keeper:
    def __init__(
        self,
        store: InnerStore,
        inner: Moments,
        parameters: Parameters,
        notify: Callable[[Notice], None],
        reader: "Batches | None" = None,
    ) -> None:
        self._store, self._inner, self._parameters, self._reader = store, inner, parameters, reader
        self._notify = notify
        self._unfinished: tuple[Effort, Floats] | None = None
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
            inner.restore_moments({name: torch.from_numpy(values) for name, values in kept.moments.items()})
        except ValueError as misfit:
            message = f"The optimizer's state starts afresh, because {misfit}. All other saved work is kept."
            notify(Notice("optimizer", message))

    def take_up(self, commit: str, state: str) -> Effort:
        """Go on with the round that we left, if the run is still in it. The model then changes."""
        unfinished, self._unfinished = self._unfinished, None
        saved, self._saved_residue = self._saved_residue, None
        if saved and saved[0] == state:  # Otherwise a commit may have used it up before we were killed.
            self.residue = saved[1]
        if unfinished and (unfinished[0].commit, unfinished[0].state) == (commit, state):
            self._parameters.load(unfinished[1])
            return unfinished[0]
        return Effort(commit, state)

    def save_while_idle(self) -> None:
        """Called as a sync begins, when the moments stand still and this thread would only wait."""
        if time.monotonic() >= self._due_at:
            self.save_moments()
        else:
            self._write(self._save_position)

    def clear_moments(self) -> None:
        self._inner.clear_moments()

    def save_moments(self) -> None:
        """Without the residue, which the next commit outdates."""
        began = time.monotonic()
        self._write(lambda: self._save(self._unfinished, None))
        self._due_at = began + max(MIN_SECONDS_APART, (time.monotonic() - began) / MAX_SHARE_OF_TIME)

    def save_on_leaving(self, effort: Effort | None, state: str) -> bool:
        """Returns whether that worked."""

        def write() -> None:
            size, residue = self._parameters.size, self.residue
            local = (effort, self._parameters.reader()(0, size)) if effort else self._unfinished
            self._save(local, self._saved_residue if residue is None else (state, residue))

        self._write(write)
        return not self._failing

    def _save(self, unfinished: tuple[Effort, Floats] | None, residue: tuple[str, Residue] | None) -> None:
        moments = {name: tensor.numpy() for name, tensor in self._inner.moments().items()}
        self._store.save(Kept(moments, unfinished, residue))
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
