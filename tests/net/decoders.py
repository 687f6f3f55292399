"""Each parser of network input that we wrote, with a valid input. One gives None for what it refuses."""

import asyncio
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np

from dht import presence
from peer.config.spec import RunSpec, from_wire, run_id
from peer.errors import Failure, PeerFault
from peer.net.file_transfer import FILE_REQUEST, LISTING, FileListing, FileRequest
from peer.net.handshake import HELLO, Hello
from peer.net.metrics_gossip import METRICS_UPDATE
from peer.net.reachability import ADDRESSES
from peer.net.summary import STATUS_REQUEST, SUMMARY, StatusRequest
from peer.outer.aggregate import BundleCodec
from peer.outer.codecs import CODECS
from peer.protocol import messages
from peer.storage.checkpoints import COMMIT, MANIFEST
from peer.storage.history import decode_page, encode_page
from peer.sync.allreduce import HEADER, PART, Frame
from peer.sync.merges import PROPOSAL
from peer.sync.state_sync import REQUEST
from peer.sync.uploads import UPLOAD_REQUEST, UploadRequest
from tests.golden import samples
from tests.outer.samples import encoded, encoding_of, update_of
from tests.storage.samples import wire_spec


def through(wire):
    def decode(data):
        with suppress(PeerFault):
            value = wire.decode(data)
            wire.decode(wire.encode(value))  # What we accept, we can pass on.
            return value

    return decode


def decode_spec(data):
    with suppress(PeerFault, Failure):
        return run_id(from_wire(HELLO.decode(data).spec))


def decode_presence(data):
    async def get(*_, **__):
        return SimpleNamespace(value={"peer": SimpleNamespace(value=data, expiration_time=0)})

    return asyncio.run(presence.look_up(SimpleNamespace(dht=SimpleNamespace(get=get))))


FULL_SPEC = RunSpec.model_validate(wire_spec()).model_dump(mode="json")
DECODERS = {
    "status": (through(messages), messages.encode(samples.STATUS)),
    "plan": (through(messages), messages.encode(samples.PLAN)),
    "commit": (through(COMMIT), COMMIT.encode(samples.COMMIT)),
    "merge proposal": (through(PROPOSAL), PROPOSAL.encode(samples.PROPOSAL)),
    "hello": (through(HELLO), HELLO.encode(samples.HELLO)),
    "manifest": (through(MANIFEST), MANIFEST.encode(samples.MANIFEST)),
    **{
        f"{request.kind} request": (through(REQUEST), REQUEST.encode(request)) for request in samples.REQUESTS
    },
    "metrics update": (through(METRICS_UPDATE), METRICS_UPDATE.encode(samples.METRICS_UPDATE)),
    "summary": (through(SUMMARY), SUMMARY.encode(samples.SUMMARY)),
    "question": (through(STATUS_REQUEST), STATUS_REQUEST.encode(StatusRequest(3))),
    "page": (through(SimpleNamespace(encode=encode_page, decode=decode_page)), encode_page(samples.ROWS)),
    **{
        name: (through(wire), wire.encode(value))
        for name, wire, value in [
            ("core's status", messages, samples.CORE_STATUS),
            ("public status", messages, samples.PUBLIC_STATUS),
            ("public plan", messages, samples.PUBLIC_PLAN),
            ("public hello", HELLO, samples.PUBLIC_HELLO),
            ("orders", messages, samples.PROMOTIONS),
            ("refused update", messages, messages.UpdateRefused(samples.UPDATE, "harmful", samples.STATE)),
            ("refused merge", messages, messages.MergeRefused(samples.MERGE_OFFER, "stale")),
            ("new session", messages, messages.NewSession("session", 1.5, samples.STATE)),
            ("upload request", UPLOAD_REQUEST, UploadRequest(samples.UPDATE, "session")),
            ("file request", FILE_REQUEST, FileRequest("base", 7)),
            ("file listing", LISTING, FileListing(7, samples.STATE)),
        ]
    },
    "spec": (decode_spec, HELLO.encode(Hello(spec=FULL_SPEC))),
    "presence": (decode_presence, samples.PRESENCE.model_dump_json().encode()),
}


def refusing(parse):
    def decode(data):
        with suppress(PeerFault):
            return parse(data) is not None

    return decode


def chunk_decoders(codec):
    encoding, values = encoding_of(codec, 700), np.sin(np.arange(700, dtype=np.float32))
    update = bytes(update_of(encoding, values).chunk(0))
    yield f"{codec} update", (refusing(partial(encoding.decode, 0, update=True)), update)
    yield (
        f"{codec} mean",
        (refusing(partial(encoding.decode, 0)), bytes(encoding.piece(encoded(encoding, values), 0))),
    )
    for members in (2, 200):  # which give its two forms
        bundle = BundleCodec(encoding, [1] * members)

        def decode(data, bundle=bundle):
            bundle.check(0, data)
            return bundle.decode(0, data)

        yield f"{codec} bundle of {members}", (refusing(decode), bundle.encode(0, [update] * members))


# These are no JSON objects.
OTHER_DECODERS = {
    "addresses": (through(ADDRESSES), ADDRESSES.encode((samples.ADDRESS,))),
    "frame": (refusing(Frame.decode), HEADER.pack(bytes(16), PART, 3) + b"payload"),
    **{name: each for codec in CODECS for name, each in chunk_decoders(codec)},
}


def mutated(valid, random):
    """With a few bytes changed, added, removed or repeated."""
    data = bytearray(valid)
    for _ in range(random.choice([1, 1, 2, 5])):
        at, other = random.randrange(len(data) + 1), random.randrange(len(data) + 1)
        size = random.choice([1, 1, 2, 4, 30])
        new = random.choice(
            [random.randbytes(size), b"\xff" * size, bytes(size), b"9" * size, data[other : other + size]]
        )
        data[at : at + random.choice([size, size, 0, 2 * size])] = new
    return bytes(data)
