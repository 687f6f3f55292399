"""Records in the DHT that say which run each peer belongs to, and where it listens.

This is all that we store in the DHT. Each peer renews its own record under one shared key, and newcomers and
monitors read them all, on their node's event loop. Anyone can overwrite a record, so it is only a hint about
whom to dial, and the handshake decides what to believe.
"""

import time
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dht.addresses import PeerAddress, PeerId
from dht.node import Node, guarded

KEY = "diloco-peer/presence"
LIFETIME_SECONDS = 300  # Far longer than the clock skew that we allow for.
REFRESH_SECONDS = 60
MAX_RECORDS = 1024
MAX_ADDRESSES = 8

Addresses = Annotated[tuple[PeerAddress, ...], Field(max_length=MAX_ADDRESSES)]


class Presence(BaseModel):
    model_config = ConfigDict(frozen=True)

    peer: PeerId
    group: Annotated[str, Field(max_length=64)]  # the run's id
    addresses: Addresses


async def announce(node: Node, group: str) -> None:
    """Store or renew this node's record. A failure is ignored, since the caller repeats this anyway."""
    record = Presence(peer=node.peer_id, group=group, addresses=node.addresses[:MAX_ADDRESSES])
    # Any exception: hivemind decodes strangers' replies, and raises whatever its decoders do.
    with suppress(Exception):
        async with guarded():
            await node.dht.store(KEY, record.model_dump_json(), time.time() + LIFETIME_SECONDS, node.peer_id)


async def look_up(node: Node, *, thorough: bool = True) -> list[Presence]:
    """The well-formed records, newest first. There are none if the DHT does not answer.

    A thorough look waits for every node that may hold some, which takes 3 s if one of them is frozen.
    """
    entries = []
    with suppress(Exception):
        async with guarded():
            found = await node.dht.get(KEY, latest=thorough)
        entries = sorted(found.value.values(), key=lambda entry: -entry.expiration_time)
    records = []
    for entry in entries[:MAX_RECORDS]:
        with suppress(ValidationError):
            records.append(Presence.model_validate_json(entry.value))
    return records
