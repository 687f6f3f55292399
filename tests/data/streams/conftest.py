import pytest

from peer.data import web
from peer.data.stream_corpus import hub_corpus, url_corpus
from peer.data.stream_reader import StreamReader
from peer.data.tokenizer import Tokenizer
from peer.types import Deal
from tests.data.streams.hub import C4, StandIn

SEQ_LEN = 128


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """No test here can reach the real Hub."""
    monkeypatch.setattr(web, "FIRST_PAUSE_SECONDS", 0.02)
    with StandIn() as stand_in:
        stand_in.aim(monkeypatch)
        yield stand_in


@pytest.fixture
def settings(tmp_path):
    return {
        "text_field": "text",
        "seq_len": SEQ_LEN,
        "tokenizer": Tokenizer(None),
        "cache": tmp_path / "cache",
        "on_wait": lambda reason: None,
    }


@pytest.fixture
def from_hub(hub, settings):
    def make(dataset=C4, subset="en", split="train", revision=None, **changes):
        return hub_corpus(dataset, subset, split, revision or hub.main[dataset], **settings | changes)

    return make


@pytest.fixture
def from_urls(settings):
    return lambda *urls, **changes: url_corpus(urls, **{"allow_private": True} | settings | changes)


@pytest.fixture
def reader(tmp_path):
    """Readers of one name share a spool, as a peer does with itself after a restart."""
    made = []

    def make(corpus, name="a", deal=Deal(0, 1)):  # noqa: B008
        made.append(StreamReader(corpus, 0, name, tmp_path / "spools" / name))
        made[-1].deal(deal, "commit 0")
        return made[-1]

    yield make
    for each in made:
        each.close()
