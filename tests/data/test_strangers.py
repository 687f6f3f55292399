"""What a stranger's spec can name must cost a bounded amount, and fail with a message."""

import gzip
import io
import json
import shutil
import struct
from base64 import b64encode
from types import SimpleNamespace

import httpx2
import pytest

from peer.config.loading import load_spec
from peer.config.spec import from_wire, to_wire
from peer.data import decoding
from peer.data.hub_layout import split_files
from peer.data.records import documents
from peer.data.stream_corpus import url_corpus
from peer.data.tokenizer import Tokenizer
from peer.errors import Failure

PUBLIC = "93.184.216.34"  # Never connected to: name lookups and connections are mocks here.


def remote_spec(**changes):
    wire = to_wire(load_spec("tiny", []))
    for key, value in changes.items():
        *sections, last = key.split("__")
        place = wire
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return from_wire(wire)


HUB = {"data__source": "hub", "data__dataset": "some/text", "data__revision": "a" * 40}


@pytest.mark.parametrize("key", ["name", "data__dataset", "data__subset", "data__split", "data__revision"])
def test_no_name_can_be_a_path(key):
    remote_spec(**HUB)
    for path in ["..", "../up", "a/../../up", "/root", "~/home", "C:\\disk", "a\0", "a\n", "", "a" * 999]:
        with pytest.raises(Failure, match="is refused"):
            remote_spec(**HUB | {key: path})


def bundle(**parts):
    content = json.loads(Tokenizer(None).pretrained().backend_tokenizer.to_str())
    special = dict.fromkeys(["bos_token", "pad_token", "unk_token"]) | {"eos_token": "<|endoftext|>"}
    described = content | {"post_processor": None} | parts
    return json.dumps({"format": 1, "special_tokens": special, "tokenizer": described}).encode()


def replace(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def chain(part, *steps):
    return {part: {"type": "Sequence", part.replace("_", "") + "s": list(steps)}}


def character_map(longest):
    data = struct.pack("<II", 4, 0) + b"a" * longest + b"\0"
    return {"type": "Precompiled", "precompiled_charsmap": b64encode(data).decode()}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


@pytest.mark.parametrize(
    "parts",
    [
        chain("normalizer", *[replace("a", "aa")] * 40),
        chain("normalizer", *[chain("normalizer", *[replace("", "a", "Regex")] * 5)["normalizer"]] * 8),
        chain("normalizer", *[replace(" ", "\ufdfa"), {"type": "NFKC"}] * 20),
        {"normalizer": {"pattern": {"String": "a"}, "content": "a" * 10_000}},  # The library infers its type.
        {"normalizer": {"type": "Prepend", "prepend": "a" * 10_000}},
        {"normalizer": character_map(10_000)},
        chain("pre_tokenizer", *[BYTE_LEVEL] * 40),
        chain("decoder", *[replace("a", "aa")] * 40),
    ],
)
def test_a_tokenizer_cannot_multiply_its_text(parts):
    with pytest.raises(Failure, match="times as long"):
        Tokenizer(bundle(**parts))


def test_the_steps_of_real_tokenizers_pass():
    llama = chain("normalizer", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁"))
    sentencepiece = chain("normalizer", character_map(18), replace(" {2,}", " ", "Regex"))
    assert len(Tokenizer(bundle(**llama)).encode("a b")) == len("▁a▁b".encode())
    Tokenizer(bundle(**sentencepiece))


def test_a_token_cannot_be_huge():
    model = json.loads(bundle())["tokenizer"]["model"]
    model["vocab"]["a" * 100_000] = len(model["vocab"])
    with pytest.raises(Failure, match="a token of 100,000 characters"):
        Tokenizer(bundle(model=model))


def card(levels):
    lines = ["a0: &a0 [x, x, x, x]"]
    lines += [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, levels)]
    return "---\n" + "\n".join(lines) + "\n---\n"


def test_a_cards_aliases_cannot_stand_for_millions_of_values():
    assert split_files("some/text", card(3), None, "train", lambda _: {"train.txt": 9}) == {"train.txt": 9}
    with pytest.raises(Failure, match="stands for over"):
        split_files("some/text", card(7), None, "train", lambda _: {"train.txt": 9})


@pytest.fixture
def web(monkeypatch, tmp_path):
    """Opens a URL as a volunteer would, with every reply made by the function that is given."""

    def read(url, reply):
        monkeypatch.setattr("socket.getaddrinfo", lambda _, port, **__: [(0, 0, 0, "", (PUBLIC, port))])
        monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", lambda _, request: reply(request))
        monkeypatch.setattr("peer.data.stream_corpus.OPENING_SECONDS", 5)
        settings = {"text_field": "text", "seq_len": 8, "tokenizer": Tokenizer(None), "cache": tmp_path}
        return url_corpus([url], allow_private=False, on_wait=lambda _: None, **settings)

    return read


ODD_URLS = ["https://[/a.txt", "https://a[@text.example/a.txt", "https://text.example:99999/a.txt"]


@pytest.mark.parametrize("url", ODD_URLS)
def test_a_malformed_url_is_refused_before_any_request(web, url):
    with pytest.raises(Failure, match="not a web address"):
        web(url, lambda _: pytest.fail("it was requested"))


@pytest.mark.parametrize("url", ["file:///a.txt", "ftp://text.example/a.txt", ODD_URLS[-1]])
def test_a_redirect_to_what_is_no_web_address_is_not_followed(web, url):
    asked = []

    def redirect(request):
        asked.append(request.headers["Host"])
        return httpx2.Response(302, headers={"Location": url})

    with pytest.raises(Failure, match="web address"):
        web("https://first.example/a.txt", redirect)
    assert asked == ["first.example"]


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(decoding, "SMALL_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=decoding.RESERVE_BYTES - 1))


@pytest.mark.parametrize("name", ["a.txt", "a.parquet"])
def test_a_file_that_gives_no_text_and_goes_on_cannot_fill_the_disk(web, small_disk, name):
    sent = []

    def blank_lines():
        while len(sent) < 200:
            sent.append(1)
            yield b"\n" * (1 << 16)

    with pytest.raises(Failure, match="would fill the disk"):
        web(f"https://text.example/{name}", lambda _: httpx2.Response(200, content=blank_lines()))
    assert len(sent) < 20


def test_a_packed_parquet_file_cannot_fill_the_disk(small_disk):
    with pytest.raises(Failure, match="would fill the disk"):
        list(documents(io.BytesIO(gzip.compress(bytes(1 << 22))), "a.parquet.gz", "utf-8", "text"))
