"""Fetching a shared file from real nodes."""

import hashlib
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.errors import Failure, PeerFault
from peer.net.file_transfer import FILE_REQUEST, LISTING, PIECE_BYTES, FileFetch, FileServer, fetch_file
from peer.net.handshake import stream
from tests.dht.loopback import PATIENCE, in_loop, nodes

RUN = "0" * 64
TEXT = bytes(range(256)) * (3 * PIECE_BYTES // 256) + b"end"
DIGEST = hashlib.sha256(TEXT).hexdigest()


async def fetch(tmp_path, *contents, **changes):
    """Each peer claims to hold TEXT, and really holds these bytes."""
    async with nodes(len(contents)) as peers:
        for i, (node, content) in enumerate(zip(peers, contents, strict=True)):
            (tmp_path / str(i)).write_bytes(content)
            await node.serve(
                stream(RUN, "files"), FileServer({"corpus": (tmp_path / str(i), DIGEST)}).serve, PATIENCE
            )
        options = {"kind": "corpus", "folder": tmp_path / "got", "timeout": PATIENCE, "max_bytes": 2**30}
        return await fetch_file([node.addresses[0] for node in peers], FileFetch(RUN, **options | changes))


@in_loop
async def test_a_download_goes_on_from_what_is_there(tmp_path):
    (tmp_path / "got").mkdir()
    (tmp_path / "got" / f"{DIGEST}.part").write_bytes(TEXT[: 2 * PIECE_BYTES])
    reached = []
    path = await fetch(tmp_path, TEXT, progress=lambda done, _: reached.append(done))
    assert (path.name, path.read_bytes(), reached) == (DIGEST, TEXT, [3 * PIECE_BYTES, len(TEXT)])


@in_loop
async def test_a_wrong_copy_is_never_accepted(tmp_path):
    with pytest.raises(Failure, match="fails its digest"):
        await fetch(tmp_path, TEXT[::-1])
    assert not (tmp_path / "got" / DIGEST).exists()
    assert (await fetch(tmp_path, TEXT[::-1], TEXT)).read_bytes() == TEXT


@in_loop
async def test_only_the_wanted_file_of_a_bounded_size_is_fetched(tmp_path):
    assert await fetch(tmp_path, TEXT, kind="tokenizer") is None
    assert await fetch(tmp_path, TEXT, digest="1" * 64) is None
    with pytest.raises(Failure, match="too much"):
        await fetch(tmp_path, TEXT, max_bytes=100)


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary())
def test_arbitrary_bytes_give_a_value_or_a_fault(data):
    for wire in (FILE_REQUEST, LISTING):
        with suppress(PeerFault):
            assert wire.decode(wire.encode(wire.decode(data))) == wire.decode(data)
