"""What only this peer has: Adam's moments, its place in the data, and a round that it left halfway."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from peer.outer.codecs import Floats
from peer.outer.gradient import Residue
from peer.protocol.messages import Wire
from peer.storage.files import Damaged, parsing, read_tensors, write_tensors
from peer.storage.folder import Folder

Arrays = Mapping[str, NDArray[Any]]
_WEIGHTS, _RESIDUE = "local weights", "residue"


@dataclass
class Effort:
    """The training done so far in one round."""

    commit: str
    state: str
    steps: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    tokens: int = 0  # that were learnt


class Kept(NamedTuple):
    moments: Arrays
    unfinished: tuple[Effort, Floats] | None = None  # with the local weights
    residue: tuple[str, Residue] | None = None  # with the state hash at which it was saved


@dataclass(frozen=True)
class _Header:
    digest: str
    unfinished: Effort | None
    residue_at: str = ""


_HEADER = Wire(TypeAdapter(_Header))


class InnerStore:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.path = folder.path / "inner.safetensors"

    def save(self, kept: Kept) -> None:
        effort, weights = kept.unfinished or (None, None)
        if effort and not math.isfinite(effort.loss_sum):  # JSON cannot hold it, and it is only shown.
            effort = replace(effort, loss_sum=0.0)
        residue_at, residue = kept.residue or ("", None)
        extras = {_WEIGHTS: weights, _RESIDUE: residue}
        tensors = {**kept.moments, **{name: values for name, values in extras.items() if values is not None}}
        write_tensors(self.path, _HEADER.encode(_Header(_digest(tensors), effort, residue_at)), tensors)

    def load(self) -> Kept:
        """Raises Damaged."""
        if not self.path.exists():
            return Kept({})
        with read_tensors(self.path) as (encoded, file), parsing():
            header, tensors = _HEADER.decode(encoded), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(tensors) != header.digest:
            raise Damaged("its contents fail their digest")
        weights, residue = tensors.pop(_WEIGHTS, None), tensors.pop(_RESIDUE, None)
        unfinished = (header.unfinished, weights) if header.unfinished else None
        return Kept(tensors, unfinished, None if residue is None else (header.residue_at, residue))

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
