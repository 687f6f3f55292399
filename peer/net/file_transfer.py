"""Files that a newcomer needs before it can train: the run's tokenizer, its pretrained base, and shared text.

A file is known by its SHA-256. Requests name a kind of file and never a path.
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
_CALLED = {"tokenizer": "tokenizer", "frozen": "pretrained model", "base": "base model", "corpus": "corpus"}
PIECE_BYTES = 256 * 1024
_MAX_HEADER_BYTES = 1024


@dataclass(frozen=True)
class FileRequest:
    kind: Kind
    start: Count | None  # None asks for the listing alone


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
    run_id: str
    kind: Kind
    folder: Path  # gets the file, named by its digest
    timeout: float
    max_bytes: int
    digest: str | None = None  # None: whichever most peers offer
    progress: Callable[[int, int], None] = lambda *_: None


async def fetch_file(
    addresses: Sequence[str], wanted_file: FileFetch, invitation: Invitation | None = None
) -> Path | None:
    """None if no peer offers the file. An interrupted download goes on where it was, from any peer."""
    node = await Node.start()
    try:
        peers = by_peer(addresses)
        listings = await asyncio.gather(
            *(_ask(node, peer, own, wanted_file, invitation) for peer, own in peers.items())
        )
        offers = Counter(each for each in listings if each and wanted_file.digest in (None, each.digest))
        if not offers:
            return None
        wanted = max(offers, key=lambda listing: (offers[listing], listing))
        wanted_file.folder.mkdir(parents=True, exist_ok=True)
        part = wanted_file.folder / f"{wanted.digest}.part"
        part.touch()
        if wanted.size > min(wanted_file.max_bytes, part.stat().st_size + shutil.disk_usage(part).free):
            raise Failure(
                f"the run's {_CALLED[wanted_file.kind]} takes {wanted.size:,} bytes, "
                f"which is too much for {part.parent}"
            )
        problems = []
        # Twice round, since a wrong digest may be the fault of whoever sent the first part.
        for peer in [peer for peer, each in zip(peers, listings, strict=True) if each == wanted] * 2:
            try:
                await _download(node, peer, wanted_file, wanted, part)
                return part.replace(part.with_suffix(""))
            except (NetworkError, PeerFault) as error:
                problems.append(str(error))
        raise Failure(
            f"the run's {_CALLED[wanted_file.kind]} did not arrive: its peer {problems[-1]}. "
            "Run the command again"
        )
    finally:
        await node.close()


async def _ask(
    node: Node, peer: str, addresses: Sequence[str], wanted_file: FileFetch, invitation: Invitation | None
) -> FileListing | None:
    with suppress(NetworkError, PeerFault):
        await enter(node, peer, addresses, invitation)
        with await node.open(peer, stream(wanted_file.run_id, "files"), wanted_file.timeout) as channel:
            await channel.send(FILE_REQUEST.encode(FileRequest(wanted_file.kind, None)))
            return LISTING.decode(await channel.receive(_MAX_HEADER_BYTES))
    return None


async def _download(node: Node, peer: str, wanted_file: FileFetch, wanted: FileListing, part: Path) -> None:
    with (
        await node.open(peer, stream(wanted_file.run_id, "files"), wanted_file.timeout) as channel,
        part.open("ab") as file,
    ):
        await channel.send(FILE_REQUEST.encode(FileRequest(wanted_file.kind, file.tell())))
        if LISTING.decode(await channel.receive(_MAX_HEADER_BYTES)) != wanted:
            raise PeerFault("offered another file")
        while (left := wanted.size - file.tell()) > 0:
            if not file.write(await channel.receive(min(PIECE_BYTES, left))):
                raise PeerFault("sent an empty piece")
            wanted_file.progress(file.tell(), wanted.size)
    if digest_of(part) != wanted.digest:
        part.write_bytes(b"")
        raise PeerFault("sent a file that fails its digest")


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
