"""Sends a newcomer the files that it needs to train: the tokenizer, the pretrained base and shared text.

Every peer runs a `FileServer`, and a newcomer calls `fetch_file` as a visitor, before it joins. A request
names a kind of file and never a path. The answer is a listing, with the file's size and SHA-256, and then its
bytes from the offset that was asked for. A download takes its final name only once it matches that digest.

Both sides run on a network thread, and hand the reading, writing and hashing of contents to other threads.
"""

import asyncio
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from dht.addresses import by_peer
from dht.channel import Channel, NetworkError
from dht.node import Node
from peer.errors import Failure, PeerFault
from peer.net.handshake import enter, stream
from peer.protocol.invitations import Invitation
from peer.protocol.messages import WireFormat
from peer.types import Count, Digest

Kind = Literal["tokenizer", "frozen", "base", "corpus"]
# What messages to the user call each kind.
_LABELS = {"tokenizer": "tokenizer", "frozen": "pretrained model", "base": "base model", "corpus": "corpus"}
PIECE_BYTES = 256 * 1024
_MAX_HEADER_BYTES = 1024


@dataclass(frozen=True)
class FileRequest:
    kind: Kind
    start: Count | None  # an offset in bytes. None asks for the listing alone


@dataclass(frozen=True, order=True)
class FileListing:
    size: Count
    digest: Digest


FILE_REQUEST = WireFormat(TypeAdapter(FileRequest))
LISTING = WireFormat[FileListing | None](TypeAdapter(FileListing | None))


class FileServer:
    """Serves these files, each given with its digest, and nothing else."""

    def __init__(self, files: Mapping[Kind, tuple[Path, str]]) -> None:
        # Held open, since another process may clear them from the cache.
        self._files = {kind: (path.open("rb"), digest) for kind, (path, digest) in files.items()}

    def close(self) -> None:
        for file, _ in self._files.values():
            file.close()

    async def serve(self, channel: Channel) -> None:
        request = FILE_REQUEST.decode(await channel.receive(_MAX_HEADER_BYTES))
        if request.kind not in self._files:
            await channel.send(LISTING.encode(None))
        else:
            file, digest = self._files[request.kind]
            with suppress(OSError, ValueError):  # A bad disk, or we are leaving.
                size = os.fstat(file.fileno()).st_size
                await channel.send(LISTING.encode(FileListing(size, digest)))
                for at in range(size if request.start is None else request.start, size, PIECE_BYTES):
                    await channel.send(await asyncio.to_thread(os.pread, file.fileno(), PIECE_BYTES, at))
        await channel.wait_for_close()


@dataclass(frozen=True)
class FileFetch:
    """Which file to download, and where to put it."""

    run_id: str
    kind: Kind
    folder: Path  # gets the file, named by its digest
    timeout: float
    max_bytes: int
    digest: str | None = None  # None: whichever most peers offer
    progress: Callable[[int, int], None] = lambda *_: None  # gets the bytes so far, and in all


async def fetch_file(
    addresses: Sequence[str], fetch: FileFetch, invitation: Invitation | None = None
) -> Path | None:
    """Returns None if no peer offers the file, and raises Failure if it is too large or does not arrive.

    An interrupted download goes on where it was, from any peer.
    """
    peers, what = by_peer(addresses), f"the run's {_LABELS[fetch.kind]}"
    async with await Node.start() as node:
        listings = await asyncio.gather(*(_ask(node, p, own, fetch, invitation) for p, own in peers.items()))
        offers = Counter(each for each in listings if each and fetch.digest in (None, each.digest))
        if not offers:
            return None
        wanted = max(offers, key=lambda listing: (offers[listing], listing))
        fetch.folder.mkdir(parents=True, exist_ok=True)
        part = fetch.folder / f"{wanted.digest}.part"
        part.touch()
        if wanted.size > min(fetch.max_bytes, part.stat().st_size + shutil.disk_usage(part).free):
            raise Failure(f"{what} takes {wanted.size:,} bytes, which is too much for {part.parent}")
        # Each peer is tried twice, since a wrong digest may be the fault of whoever sent the first part.
        for peer in [peer for peer, each in zip(peers, listings, strict=True) if each == wanted] * 2:
            try:
                await _download(node, peer, fetch, wanted, part)
                return part.replace(part.with_suffix(""))
            except (NetworkError, PeerFault) as error:
                problem = str(error)
        raise Failure(f"{what} did not arrive: its peer {problem}. Run the command again")


async def _ask(
    node: Node, peer: str, addresses: Sequence[str], fetch: FileFetch, invitation: Invitation | None
) -> FileListing | None:
    """What this peer offers, if it answers and has the file."""
    with suppress(NetworkError, PeerFault):
        await enter(node, peer, addresses, invitation)
        with await node.open(peer, stream(fetch.run_id, "files"), fetch.timeout) as channel:
            await channel.send(FILE_REQUEST.encode(FileRequest(fetch.kind, None)))
            return LISTING.decode(await channel.receive(_MAX_HEADER_BYTES))
    return None


async def _download(node: Node, peer: str, fetch: FileFetch, wanted: FileListing, part: Path) -> None:
    """Append the rest of the file to `part`, and check the whole. If it is wrong, `part` is emptied."""
    channel = await node.open(peer, stream(fetch.run_id, "files"), fetch.timeout)
    with channel, part.open("ab") as file:
        await channel.send(FILE_REQUEST.encode(FileRequest(fetch.kind, file.tell())))
        if LISTING.decode(await channel.receive(_MAX_HEADER_BYTES)) != wanted:
            raise PeerFault("offered another file")
        while (left := wanted.size - file.tell()) > 0:
            if not await asyncio.to_thread(file.write, await channel.receive(min(PIECE_BYTES, left))):
                raise PeerFault("sent an empty piece")
            fetch.progress(file.tell(), wanted.size)
    if await asyncio.to_thread(digest_of, part) != wanted.digest:
        await asyncio.to_thread(os.truncate, part, 0)
        raise PeerFault("sent a file that fails its digest")


def digest_of(path: Path) -> str:
    """The file's SHA-256. This reads all of it, so keep it off the event loop."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
