"""How a Hub id, a subset and a split become files, whatever the card says."""

import cProfile
from functools import partial

import numpy as np
import pytest

from peer.data import hub_layout, stream_corpus, web
from peer.data.hub_layout import split_files
from peer.data.web import Retrier, pin_revision
from peer.errors import BadInput, Failure
from tests.data.streams.hub import C4, FINEWEB, PAGE, _Handler, card, document, json_lines

TEXT = json_lines(document("other", row) for row in range(20))


def paths(corpus):
    return [url.split("/resolve/")[1][41:] for url in corpus.source.urls]


def test_a_pinned_revision_outlasts_the_main_branch(hub, from_hub):
    first = hub.add_c4(2, 10)
    assert pin_revision(C4, None) == first
    second = hub.add_c4(60, 10)  # more than a page of the listing
    assert (pin_revision(C4, "main"), pin_revision(C4, first)) == (second, first)
    old, new = from_hub(revision=first), from_hub(revision=second)
    assert (old.files, new.files) == (2, 60)
    assert old.digest != new.digest


def test_what_cannot_be_pinned_is_explained(hub, monkeypatch):
    hub.add_c4(1, 1)
    hub.gated.add(FINEWEB)
    hub.add_fineweb(1, 1)
    cases = [("allenai/c5", None, "no data set"), (C4, "v9", "no revision v9"), (FINEWEB, None, "gated")]
    for dataset, revision, words in [*cases, ("../texts", None, "not a Hub id"), ("/a/b", None, "not a Hub")]:
        with pytest.raises(BadInput, match=words):
            pin_revision(dataset, revision)
    hub.fault = "down"
    monkeypatch.setattr(web, "PIN_SECONDS", 0.3)
    with pytest.raises(Failure, match="try again later") as caught:
        pin_revision(C4, None)
    assert caught.value.exit_status == 1


def test_subset_and_split_choose_the_files(hub, from_hub):
    hub.add_c4(2, 10)
    hub.add_fineweb(1, 10)
    assert paths(from_hub()) == [f"en/c4-train.0000{n}-of-00002.json.gz" for n in (0, 1)]
    assert paths(from_hub(split="validation")) == ["en/c4-validation.00000-of-00001.json.gz"]
    assert paths(from_hub(FINEWEB, "sample-10BT")) == ["sample/10BT/000_00000.parquet"]
    assert paths(from_hub(FINEWEB, None)) == ["data/CC-MAIN-2024-10/000_00000.parquet"]
    for changes, words in [
        ({"subset": "english"}, "no subset english.*en, realnewslike"),
        ({"subset": None}, "several subsets.*en, realnewslike"),
        ({"split": "test"}, "no split test.*train, validation"),
        ({"text_field": "body"}, "url"),
        ({"revision": "main"}, "not a commit"),
    ]:
        with pytest.raises(BadInput, match=words):
            from_hub(**changes)


@pytest.mark.parametrize(
    "readme", [{}, {"README.md": b"# Plain"}, {"README.md": b"---\nlicense: mit\n---\n"}]
)
def test_without_configs_the_file_names_say_the_split(hub, from_hub, readme):
    hub.add("club/text", {"train [1].jsonl": TEXT, "test.jsonl": TEXT, "train.py": b"raise"} | readme)
    assert paths(from_hub("club/text", None)) == ["train%20%5B1%5D.jsonl"]


def test_a_data_set_that_needs_its_script_is_refused(hub, from_hub):
    hub.add("club/text", {"text.py": b"raise", "urls/train.txt": b"https://text.example/a\n" * 100})
    with pytest.raises(BadInput, match=r"script.*text\.py"):
        from_hub("club/text", None)


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("LICENSE.txt a.parquet", "a.parquet"),
        ("LICENSE.txt NOTES.md CHANGES.md a.jsonl", "a.jsonl"),
        ("a.json.gz b.jsonl b.jsonl.bak index.csv", "a.json.gz b.jsonl"),
        ("a.txt b.txt stats.json", "a.txt b.txt"),
        ("a.text", "a.text"),
        ("LICENSE.txt a.arrow", ""),
        ("LICENSE.txt a.zip", ""),
        ("a.png b.png metadata.csv", ""),
    ],
)
def test_only_files_of_the_commonest_format_are_data(names, taken):
    find = partial(split_files, "club/text", "", None, "train", lambda _: dict.fromkeys(names.split(), 1))
    if taken:
        assert list(find()) == taken.split()
    else:
        with pytest.raises(BadInput, match="not made of text, JSON, CSV or Parquet"):
            find()


@pytest.mark.parametrize("readme", [b"", card([{"config_name": "default", "data_files": "*/train-*"}])])
def test_finding_files_takes_work_in_proportion_to_their_number(readme):
    def calls(count):
        names = {f"{n // 2}/train-{n}.json.gz": n for n in range(count)}
        with cProfile.Profile() as profile:
            assert split_files("club/text", readme.decode(), None, "train", lambda _: names) == names
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(240) < 4.4 * calls(60)


def test_each_page_of_a_listing_has_its_own_time_and_its_own_tries(hub, monkeypatch):
    commit, pages, tree = hub.add_c4(120, 1), [], _Handler.tree

    def second_page_hangs_once(handler, *arguments):
        pages.append(int(handler.query.get("cursor", [0])[0]))
        return hub.closed.wait() if pages == [0, PAGE] else tree(handler, *arguments)

    monkeypatch.setattr(_Handler, "tree", second_page_hangs_once)
    monkeypatch.setattr(hub_layout, "SECONDS_PER_PAGE", 0.5)
    assert len(hub_layout.lister(C4, commit, Retrier(lambda _: None))("en")) == 121
    assert pages == sorted(pages)
    assert pages.count(PAGE) > 1


def test_a_local_folder_of_the_same_name_is_not_read(hub, from_hub, tmp_path, monkeypatch):
    (tmp_path / C4).mkdir(parents=True)
    (tmp_path / C4 / "train.jsonl").write_bytes(TEXT)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match="401"):
        from_hub(subset=None, revision="0" * 40)


def test_a_card_cannot_point_outside_its_data_set(hub, from_hub, tmp_path):
    (local := tmp_path / "train.jsonl").write_bytes(TEXT)
    url = hub.add_file("train.jsonl", TEXT)
    outside = [str(local), f"file://{local}", url, f"zip://a::{url}", "../../other/set/train.jsonl"]
    for config in [*({"data_files": each} for each in outside), {"data_dir": str(tmp_path)}]:
        hub.add("club/text", {"README.md": card([{"config_name": "default"} | config]), "a.jsonl": TEXT})
        with pytest.raises(BadInput, match="points outside"):
            from_hub("club/text", None)
    assert not hub.bytes_by_file


@pytest.mark.parametrize(
    "configs", ["[", "7", "[7]", "[{config_name: a, data_files: [{split: train, path: [7]}]}]"]
)
def test_a_malformed_card_is_bad_input(hub, from_hub, configs):
    hub.add("club/text", {"README.md": f"---\nconfigs: {configs}\n---\n".encode(), "a.jsonl": TEXT})
    with pytest.raises(BadInput, match="malformed"):
        from_hub("club/text", None)


def test_the_token_goes_only_to_the_hub(hub, from_hub, from_urls):
    hub.add_c4(1, 10)
    from_hub()
    from_urls(hub.add_file("a.jsonl", TEXT))
    assert "Bearer hf_secret" in hub.tokens["hub"]
    assert hub.tokens["store"] == {None}


def test_a_restart_needs_no_network_and_survives_a_damaged_cache(hub, from_hub, settings):
    hub.add_c4(3, 200)
    first = from_hub()
    assert (first.validation().shape, first.validation().dtype) == ((128, 128), np.int64)
    requests = hub.requests
    again = from_hub()
    assert hub.requests == requests
    next(settings["cache"].iterdir()).write_text("{")
    for corpus in (again, from_hub()):
        assert (corpus.digest, paths(corpus), corpus.start(0)) == (first.digest, paths(first), first.start(0))
        assert np.array_equal(corpus.validation(), first.validation())
    assert from_hub(seq_len=64).validation().shape == (256, 64)


def test_opening_waits_out_an_outage_but_not_for_ever(hub, from_hub, monkeypatch):
    hub.add_c4(2, 10)
    hub.fault, reasons = "502", []

    def on_wait(reason):
        reasons.append(reason)
        hub.fault = "502" if len(reasons) < 2 else None

    assert from_hub(on_wait=on_wait).files == 2
    assert reasons == ["waiting: for data (the Hub answered 502)"] * 2
    hub.fault = "stall"
    monkeypatch.setattr(stream_corpus, "OPENING_SECONDS", 0.3)
    with pytest.raises(Failure, match="does not answer"):
        from_hub(split="validation")


def test_a_bad_byte_is_refused_in_a_cards_header_and_ignored_in_its_prose(hub, from_hub):
    readme = card([{"config_name": "default", "data_files": "a.jsonl", "description": "cafe"}])
    hub.add("club/text", {"README.md": readme + b"caf\xe9", "a.jsonl": TEXT})
    assert len(from_hub("club/text", None).validation())
    hub.add("club/other", {"README.md": readme.replace(b"cafe", b"caf\xe9"), "a.jsonl": TEXT})
    with pytest.raises(BadInput, match="card"):
        from_hub("club/other", None)
