"""What other releases rely on. If one of these fails, the change needs a new protocol version or format.

Never write the fixtures anew to make a test pass: add new ones beside them.
"""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dht import presence
from peer.config.spec import OuterSpec, from_wire, run_id
from peer.data.files import find_files, pack
from peer.data.tokenizer import Tokenizer
from peer.model.pretrained import frozen_file
from peer.net.file_transfer import FILE_REQUEST, LISTING, FileListing, FileRequest
from peer.net.handshake import HELLO, MEET, stream
from peer.net.metrics_gossip import METRICS_UPDATE
from peer.net.summary import STATUS_REQUEST, SUMMARY, Rollback, StatusRequest
from peer.outer.aggregate import Aggregator, BundleCodec
from peer.outer.codecs import CODECS
from peer.outer.optimizer import SharedState, outer_rates
from peer.protocol import messages
from peer.runtime.checkpointer import LocalStore, RoundProgress
from peer.storage.checkpoints import COMMIT, MANIFEST
from peer.storage.folder import PeerFolder, SavedSettings
from peer.storage.history import MetricsHistory, decode_page, encode_page
from peer.sync.allreduce import AllReduce
from peer.sync.merges import PROPOSAL
from peer.sync.state_sync import REQUEST
from peer.sync.uploads import UPLOAD_REQUEST, UploadRequest
from tests.dht.loopback import in_loop
from tests.golden import samples
from tests.outer.samples import encoding_of, joined, nesterov_step, update_of
from tests.protocol.samples import A, B
from tests.storage.samples import Stored, numbers, wire_spec

HERE = Path(__file__).parent / "v1"
PINS = json.loads((HERE / "pins.json").read_text())
LATER_STEPS = json.loads((HERE / "steps.json").read_text())  # of the codecs that came after pins.json
MESSAGES = {
    "status": (messages, samples.STATUS),
    "first-status": (messages, samples.FIRST_STATUS),
    "plan": (messages, samples.PLAN),
    "commit": (COMMIT, samples.COMMIT),
    "tiered-commit": (COMMIT, samples.TIERED_COMMIT),
    "core-status": (messages, samples.CORE_STATUS),
    "edge-status": (messages, samples.EDGE_STATUS),
    "refusal": (messages, messages.UpdateRefused(samples.UPDATE, "expired", samples.COMMIT.id)),
    "upload-request": (UPLOAD_REQUEST, UploadRequest(samples.UPDATE, "0123456789abcdef")),
    "merge-commit": (COMMIT, samples.MERGE_COMMIT),
    "merging-status": (messages, samples.MERGING_STATUS),
    "merge-proposal": (PROPOSAL, samples.PROPOSAL),
    "merge-refusal": (messages, messages.MergeRefused(samples.MERGE_OFFER, "worse")),
    "card": (HELLO, samples.HELLO),
    "manifest": (MANIFEST, samples.MANIFEST),
    "tallied-manifest": (MANIFEST, samples.TALLIED_MANIFEST),
    "last-status": (messages, samples.LAST_STATUS),
    "bulletin": (METRICS_UPDATE, samples.METRICS_UPDATE),
    "summary": (SUMMARY, samples.SUMMARY),
    "last-summary": (SUMMARY, replace(samples.SUMMARY, rounds=7, rollback=Rollback(1, 4), leaving=True)),
    "page-question": (STATUS_REQUEST, StatusRequest(3)),
    "watchers-question": (STATUS_REQUEST, StatusRequest(watching=True)),
    **{f"{request.kind}-request": (REQUEST, request) for request in samples.REQUESTS},
}


def stepped(codec):
    """One step with the pinned bytes, so that this does not depend on the encoder."""
    count = len(samples.VALUES)
    state = SharedState(numbers(count, 2), numbers(count, 3))
    encoding = encoding_of(codec, count)
    pinned = HERE / (f"{codec}.bin" if encoding.codec is encoding.update_codec else f"{codec}-mean.bin")
    nesterov_step(state, encoding, joined(encoding, [pinned.read_bytes()]), 0.7, 0.9)
    return state.weights.astype("<f4").tobytes() + state.momentum.astype("<f4").tobytes()


async def frames():
    """What A sends to B as it reduces one chunk alone, after the part that it sends if B reduces."""
    sent = []

    async def send(_, *parts):
        sent.append(b"".join(parts).hex())

    for reducer in (B, A):
        shard = replace(samples.PLAN.shards[0], reducer=reducer, stop=1)
        plan = replace(samples.PLAN, members=samples.PLAN.members[:1], watchers=(B,), shards=(shard,))
        update = update_of(encoding_of("fp32", 3), np.array([1, -2, 0.5], "<f4"))
        await AllReduce(
            A,
            plan,
            Aggregator(encoding_of("fp32", 3), [1]),
            update,
            send,
            lambda: None,
            lambda _: None,
        ).run()
    return sent


@pytest.mark.parametrize("name", MESSAGES)
def test_message_bytes(name):
    (wire, value), pinned = MESSAGES[name], (HERE / f"{name}.txt").read_bytes()
    assert wire.encode(value) == pinned
    assert repr(wire.decode(pinned)) == repr(value)  # Equality ignores some of a head's fields.


def test_a_commits_id_is_the_hash_of_its_json():
    assert (
        samples.COMMIT.id
        == PINS["commit id"]
        == hashlib.sha256((HERE / "commit.txt").read_bytes()).hexdigest()
    )


def test_run_id():
    assert run_id(from_wire(wire_spec())) == PINS["run id"]


def test_how_shared_files_are_asked_for():
    assert FILE_REQUEST.encode(FileRequest("corpus", 5)) == b'{"kind":"corpus","start":5}'
    assert LISTING.encode(FileListing(7, "a" * 64)) == b'{"size":7,"digest":"%s"}' % (b"a" * 64)
    assert LISTING.decode(b"null") is None


def test_a_page_of_history_as_sent_and_as_stored(tmp_path):
    pinned = (HERE / "history" / "page-000.json").read_bytes()
    assert (encode_page(samples.ROWS), decode_page(pinned)) == (pinned, samples.ROWS)
    history = MetricsHistory(shutil.copytree(HERE / "history", tmp_path / "history").parent)
    history.load()
    assert history.rows == samples.ROWS


def test_a_stored_tokenizer_still_opens():
    tokenizer = Tokenizer((HERE / "tokenizer.json").read_bytes())
    assert (tokenizer.encode("ab b").tolist(), tokenizer.end_token) == ([4, 3, 2], 0)


def test_how_chats_and_frozen_weights_are_laid_out(tmp_path):
    record = {"messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "b"}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    pack(find_files([str(tmp_path / "a.jsonl")]), "utf-8", "text", tmp_path / "packed", None)
    chat = '[{"role":"user","content":"é"},{"role":"assistant","content":"b"}]'
    assert (tmp_path / "packed").read_bytes() == b"\xfe" + chat.encode() + b"\xff"

    file = b"".join(frozen_file({"a": torch.tensor([1.0]), "b": torch.tensor([1 + 2**-23])}))
    header = b'{"b":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
    header += b'"a":{"dtype":"BF16","shape":[1],"data_offsets":[4,6]}}    '
    assert file == (112).to_bytes(8, "little") + header + bytes.fromhex("0100803f803f")


def test_how_peers_find_each_other():
    assert (presence.KEY, MEET) == ("diloco-peer/presence", "/diloco-peer/meet")
    assert stream("RUN", "control") == "/diloco-peer/2/RUN/control"
    assert samples.PRESENCE.model_dump_json() == PINS["presence"]


@in_loop
async def test_frame_bytes():
    assert await frames() == PINS["frames"]


def test_state_hash():
    tensors = numbers(70_000, 1), numbers(70_000, 2)
    chunks = [part.astype("<f4").tobytes() for tensor in tensors for part in (tensor[:65536], tensor[65536:])]
    plain = hashlib.sha256(b"".join(hashlib.sha256(chunk).digest() for chunk in chunks)).hexdigest()
    assert SharedState(*tensors).hash == plain == PINS["state hash"]


@pytest.mark.parametrize("codec", CODECS)
def test_codec_bytes(codec):
    assert CODECS[codec].encode(samples.VALUES) == (HERE / f"{codec}.bin").read_bytes()


def bundle(members):
    encoding = encoding_of("topk", len(samples.VALUES))
    updates = [encoding.update_codec.encode(np.roll(samples.VALUES, at)) for at in range(members)]
    return BundleCodec(encoding, range(1, members + 1)).encode(0, updates)


@pytest.mark.parametrize(("members", "form"), [(2, "updates"), (40, "sum")])
def test_the_bytes_of_a_bundle(members, form):
    assert bundle(members) == (HERE / f"bundle-{form}.bin").read_bytes()


def test_the_bytes_of_a_sparse_mean():
    values = samples.VALUES * (np.arange(len(samples.VALUES)) % 7 == 1)
    assert encoding_of("topk", 1).codec.encode(values) == (HERE / "topk-mean.bin").read_bytes()


@pytest.mark.parametrize("codec", CODECS)
def test_outer_step_bits(codec):
    assert hashlib.sha256(stepped(codec)).hexdigest() == (PINS["step"] | LATER_STEPS)[codec]


def test_chunk_counts():
    counts = {name: [encoding_of(name, values).chunks for values in (2**22 - 1, 2**22)] for name in CODECS}
    assert counts == {"fp32": [256, 256], "bf16": [256, 128]} | {
        name: [256, 64] for name in ("int8", "int4", "int2", "topk")
    }


def test_auto_rates_bits():
    """A stored log replays only under the same rule."""
    cases = [(OuterSpec(), 3), (OuterSpec(), 50), (OuterSpec(lr=0.7), 50), (OuterSpec(momentum=0.9), 50)]
    rates = [outer_rates(outer, round, [3, 2**40, 10**12, 7 * 10**11]) for outer, round in cases]
    assert [[rate.hex() for rate in pair] for pair in rates] == PINS["auto rates"]


def test_a_stored_folder_still_opens(tmp_path):
    folder = PeerFolder(shutil.copytree(HERE / "folder", tmp_path / "folder"))
    assert (
        run_id(
            PeerFolder(
                shutil.copytree(folder.path, tmp_path / "bare", ignore=lambda *_: ["checkpoints"])
            ).spec()
        )
        == PINS["run id"]
    )
    assert folder.memory() == SavedSettings(
        port=4001, known_peers=(samples.OTHER_ADDRESS,), data=("notes.txt",)
    )

    replica = Stored(folder.path).restarted()
    assert [replica.head.round, replica.head.commit, replica.head.state] == PINS["folder head"]
    assert not replica.notices

    store, effort = LocalStore(folder), RoundProgress(replica.head.commit, replica.head.state, 3, 7.5, 1.25)
    np.testing.assert_equal(store.load(), ({"exp_avg": numbers(300, 4)}, (effort, numbers(300, 5)), None))
    assert store.load_position() == PINS["position"]

    (folder.path / "run.json").unlink()
    assert run_id(folder.spec()) == PINS["run id"], "a checkpoint carries the spec too"
