"""Writes a log entry while its gradient arrives, so that training waits only for the header.

Writing an fp32 gradient takes as long as the outer step. safetensors can write a file only all at once.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from peer.outer.codecs import Bytes
from peer.protocol.commit import NO_GRADIENT, Commit, Plan
from peer.storage.files import DRAFT_PREFIX, metadata_for
from peer.storage.snapshot import COMMIT

GRADIENT = "gradient"  # the name of an entry's one tensor
_SPARE_BYTES = 96  # in the header, for what a commit adds to its plan besides the digest


class Draft:
    """For one attempt. Discard it before using the next, which takes the same place on disk."""

    def __init__(self, entry: Path, plan: Plan, size: int) -> None:
        self._entry, self._plan, self._size, self._missing = entry, plan, size, size
        self._path = entry.parent / f"{DRAFT_PREFIX}entry" / entry.name
        self._start = 0
        self._start = len(self._header(Commit(plan, NO_GRADIENT))) + _SPARE_BYTES
        self._discarded = False

    def put(self, at: int, piece: Bytes) -> None:
        """Each piece once, in any order. A failure only leaves the draft incomplete."""
        if not self._discarded:
            with suppress(OSError):
                self._write(self._start + at, piece)
                self._missing -= len(piece)

    def finish(self, commit: Commit) -> bool:
        """Returns whether the entry is now in the log. Either way the draft is gone."""
        try:
            if self._missing or self._discarded or commit.plan != self._plan:
                return False
            self._write(0, self._header(commit))
            self._path.replace(self._entry)
            return True
        except OSError:
            return False
        finally:
            self.discard()

    def discard(self) -> None:
        if not self._discarded:
            self._discarded = True
            shutil.rmtree(self._path.parent, ignore_errors=True)

    def _write(self, at: int, data: Bytes) -> None:
        if self._missing == self._size:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            self._path.touch(0o600)  # as safetensors does
        with self._path.open("r+b") as file:
            file.seek(at)
            file.write(data)

    def _header(self, commit: Commit) -> bytes:
        tensor = {"dtype": "U8", "shape": [self._size], "data_offsets": [0, self._size]}
        text = json.dumps({"__metadata__": metadata_for(COMMIT.encode(commit)), GRADIENT: tensor}).encode()
        text = text.ljust(self._start - 8)  # The format allows spaces after a header.
        return len(text).to_bytes(8, "little") + text
