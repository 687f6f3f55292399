"""A remote file that reads like a local one: bytes are fetched when first asked for, and spooled."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import httpx2

from peer.data.remote.patience import Outage, Patience
from peer.data.remote.spool import Spool, Version
from peer.data.remote.web import Web
from peer.errors import BadInput

# A file that is read in order is fetched in blocks of an eighth of what came before, within these bounds.
# One open-ended request would fill socket buffers with megabytes, then idle until the server hangs up.
MIN_BLOCK_BYTES = 1 << 16
MAX_BLOCK_BYTES = 1 << 22


class Changed(BadInput):
    """The file is no longer the one whose start we have."""


class Download(io.RawIOBase):
    def __init__(
        self, url: str, web: Web, spool: Spool, patience: Patience, *, in_order: bool, pinned: bool
    ) -> None:
        """A `pinned` file can't change, whatever the tags of the mirrors that serve it say."""
        self._url, self._web, self._spool, self._patience = url, web, spool, patience
        self._in_order, self._pinned = in_order, pinned
        self._at = 0
        # Stays open between fetches only if the server ignores ranges and sends the whole file.
        self._reply: httpx2.Response | None = None
        self._body: Iterator[bytes] = iter(())
        self._body_at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self.size()
        self._at = max(0, offset + (self._at if whence == io.SEEK_CUR else 0))
        return self._at

    def readinto(self, buffer: Any) -> int:
        """Always fills the buffer if the file can, so what is decoded never depends on what was spooled."""
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view) and self._have(self._at, len(view) - filled):
            data = self._spool.read(self._at, len(view) - filled)
            view[filled : filled + len(data)] = data
            filled += len(data)
            self._at += len(data)
        return filled

    def close(self) -> None:
        self._hang_up()
        super().close()

    def size(self, at_most: int = 2**62) -> int:
        at = 0
        while (size := self._spool.version.size) is None:  # The first reply nearly always says.
            if at > at_most:
                return at_most
            self._have(at, 1)
            at = 2 * at + 1
        return min(size, at_most)

    def _have(self, at: int, wanted: int) -> bool:
        """Get this byte and some that follow into the spool. False if the file ends before it."""
        if self._in_order:
            wanted = max(wanted, at // 8, MIN_BLOCK_BYTES)
        while not self._spool.holds(at):
            size = self._spool.version.size
            if size is not None and at >= size:
                return False
            stop = self._spool.gap_stop(at, at + min(wanted, MAX_BLOCK_BYTES))
            self._patience.persist(partial(self._fetch, at, stop))
        return True

    def _fetch(self, start: int, stop: int) -> None:
        try:
            with self._web.outages(self._url):
                self._receive(self._reply or self._request(start, stop), stop)
            size = self._spool.version.size
            if not self._spool.holds(start) and (size is None or start < size):
                raise Outage("the server sent other bytes than were asked for")
        except Outage:
            self._hang_up()
            if not self._spool.holds(start):  # Progress is no reason to back off.
                raise

    def _request(self, start: int, stop: int) -> httpx2.Response:
        reply = self._reply = self._web.get(self._url, start, stop)
        self._patience.check()
        headers, self._body, self._body_at = reply.headers, reply.iter_raw(), 0
        tag, size = headers.get("ETag") or headers.get("Last-Modified"), headers.get("Content-Length", "")
        if reply.status_code == 416:  # The file ends before `start`.
            self._body, tag, size = iter(()), None, str(start)
        elif reply.status_code == 206:
            match = re.fullmatch(r"bytes (\d{1,18})-\d+/(\d+|\*)", headers.get("Content-Range", ""))
            if not match or int(match[1]) != start:
                raise Outage("the server sent other bytes than were asked for")
            self._body_at, size = start, match[2]
        self._learn(int(size) if re.fullmatch(r"[0-9]{1,18}", size) else None, None if self._pinned else tag)
        return reply

    def _receive(self, reply: httpx2.Response, stop: int) -> None:
        whole = reply.status_code == 200
        for data in self._body:
            self._patience.check()  # By now the spool may be another reader's.
            self._spool.add(self._body_at, data)
            self._body_at += len(data)
            if whole and self._body_at >= stop:
                return
            if self._body_at > stop:
                break
        if whole:
            self._learn(self._body_at, None)
        self._hang_up()

    def _learn(self, size: int | None, tag: str | None) -> None:
        known = self._spool.version
        if len({known.size, size} - {None}) > 1 or len({known.tag, tag} - {None}) > 1:
            raise Changed(f"{self._url} changed while it was being read.")
        self._spool.set_version(Version(size=known.size if size is None else size, tag=tag or known.tag))

    def _hang_up(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            reply.close()
