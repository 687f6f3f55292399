"""Pins where a peer finds what it has stored. The rule of test_golden.py holds here too."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from peer.config.machine import MachineSettings
from peer.config.spec import from_wire, run_id
from peer.data import stream_corpus
from peer.data.corpus import open_packed
from peer.data.download import FileVersion, Spool, keep_only
from peer.data.stream_corpus import FilePosition, StreamSource
from peer.data.tokenizer import Tokenizer
from peer.data.web import Retrier
from peer.model.export import export_model
from peer.model.files import card_licence, in_folder, pack, unpack
from peer.storage import folder as folder_module
from peer.storage.folder import PeerFolder
from tests.golden.samples import ADDRESS
from tests.storage.samples import Stored, wire_spec

HERE = Path(__file__).parent / "v1" / "belongings"
PINS = json.loads((HERE / "pins.json").read_text())
URL = "https://text.example/a.jsonl"


@pytest.fixture
def folder(tmp_path):
    return PeerFolder(shutil.copytree(HERE / "folder", tmp_path / "folder"))


@pytest.mark.parametrize("source", ["hub", "urls"])
def test_a_spec_with_every_key_keeps_its_run_id(source):
    assert run_id(from_wire(PINS["specs"][source]["spec"])) == PINS["specs"][source]["run id"]


def test_a_command_without_dir_finds_its_folder_again(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "user_data_path", lambda name: tmp_path / name)
    joining = MachineSettings(initial_peers=(ADDRESS,), data=("/b.txt", "/a.txt"))
    folders = [
        folder_module.default_folder(from_wire(wire_spec()), s) for s in (MachineSettings(), joining, joining)
    ]
    assert [str(folder.path.relative_to(tmp_path)) for folder in folders] == PINS["default folders"]
    for folder in folders:
        folder.release()


def test_heads_that_were_set_aside_still_open(folder):
    for round, commit, state in PINS["set aside"]:
        assert Stored(folder.path).earlier(round, commit).state.hash == state


def test_a_spooled_file_is_read_on_from_a_stored_place_without_the_network(folder):
    keep_only(folder.spool, [URL])
    assert Spool(folder.spool, URL).version == FileVersion(size=35, tag='"v1"')
    source = StreamSource([URL], None, False, "text", Tokenizer(None), 8)
    pieces = source.pieces(0, FilePosition(2, 1), None, folder.spool, Retrier(pytest.fail))
    assert [(place, tokens.tolist()) for place, tokens in pieces] == [
        (FilePosition(2, 1), list("wo é".encode())),
        (FilePosition(3, 0), [256]),
    ]


def test_the_digests_of_streamed_corpora(monkeypatch):
    """Commits and stored positions name a corpus by its digest."""
    monkeypatch.setattr(stream_corpus, "_open", lambda digest, *_: digest)
    rest = {"text_field": "text", "seq_len": 8, "tokenizer": None, "cache": None, "on_wait": None}
    assert stream_corpus.hub_corpus("club/text", "en", "train", "a" * 40, **rest) == PINS["hub corpus"]
    assert stream_corpus.url_corpus([URL], allow_private=True, **rest) == PINS["url corpus"]


def test_fetched_chats_and_a_stored_chat_template_give_the_same_sequences(folder, tmp_path):
    (text,), tokenizer = folder.fetched.iterdir(), Tokenizer(folder.tokenizer.read_bytes())
    corpus = open_packed(text, text.name, 16, tmp_path / "cache", tokenizer=tokenizer, use="hold out")
    assert np.concatenate([corpus.validation(), corpus.unit(0)]).tolist() == PINS["sequences"]
    assert (tokenizer.chat.question("ab"), tokenizer.ends(chats=True)) == (PINS["question"], PINS["ends"])


def test_the_files_of_a_pretrained_model_unpack_and_keep_their_digest(folder):
    files = unpack(packed := folder.base_files.read_bytes())
    assert (files["LICENSE"], card_licence(files)) == (b"Share alike.\n", {"license": "mit"})
    assert pack(files) == packed


def test_an_earlier_export_is_replaced_and_the_users_file_stays(tmp_path):
    out = shutil.copytree(HERE / "export", tmp_path / "out")
    assert in_folder(str(out)).digest() == PINS["folder digest"]
    saved = SimpleNamespace(save_pretrained=lambda folder, **_: Path(folder, "config.json").write_text("new"))
    export_model(saved, saved, out, "new card")
    files = {path.name: path.read_text() for path in out.glob("[!.]*")}
    assert files == {"config.json": "new", "README.md": "new card", "notes.txt": "mine\n"}
