"""`peer.check --show-data`, and the validation text."""

import json

import pytest

from peer import check
from peer.config.machine import MachineSettings
from peer.data.packing import unpack
from peer.errors import BadInput
from peer.report.display import open_display
from peer.runtime.assets import RunAssets
from peer.runtime.launch import RunResolver

END = 256


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def show(capsys, *args):
    assert check.main(["--set=data.seq_len=64", "--show-data", *args]) == 0
    return capsys.readouterr().out


def test_one_chat_shows_what_is_read_what_is_learnt_and_which_tokens_are_special(home, capsys):
    turns = [{"role": "user", "content": "<|endoftext|>?\x1b"}, {"role": "assistant", "content": "No."}]
    (home / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    (sequence,) = json.loads(show(capsys, "5", "--data", "chat.jsonl", "--json"))["sequences"]
    assert [id_ for id_, learnt in zip(*sequence.values(), strict=True) if learnt] == [*b"No.", END]
    assert show(capsys, "5", "--data", "chat.jsonl").splitlines()[-2:] == [
        "  reads  User:\\n<|endoftext|>?\\x1b\\nAssistant:\\n",
        "  learns No.⟦<|endoftext|>⟧",
    ]


def test_text_is_shown_in_order_and_only_as_much_as_is_asked(home, capsys):
    (home / "a.txt").write_text(text := "".join(f"{n}\n" for n in range(50)))
    for count, expected in [("2", [*text.encode()[:128]]), ("9", [*text.encode(), END])]:
        sequences = json.loads(show(capsys, count, "--data", "a.txt", "--json"))["sequences"]
        assert [id_ for each in sequences for id_ in each["token_ids"]] == expected


def validation_of(home, **settings):
    settings = MachineSettings(dir=home / "peer", **settings)
    resolved = RunResolver("tiny", ["data.seq_len=16"], settings, print).resolve_run()
    try:
        with open_display(1) as display:
            assets = RunAssets(resolved, settings, display)
            assets.open_corpus()
            validation = assets.validation()
            assets.save()
            return validation
    finally:
        resolved.folder.release()


def test_eval_data_of_any_length_is_the_validation_text_and_is_remembered(home):
    (home / "club").mkdir()
    for name, text in [("club/a.txt", "a" * 500), ("club/b.txt", "b" * 500), ("c.txt", "ccc")]:
        (home / name).write_text(text)
    for given in (validation_of(home, data="club", eval_data="c.txt"), validation_of(home)):
        assert given.held_out
        token_ids, learnt, _ = unpack(given.sequences[0])
        assert token_ids[learnt].tolist() == [*b"ccc\n", END]
    for eval_data in ((), "club/b.txt"):
        assert not validation_of(home, data="club", eval_data=eval_data).held_out
    with pytest.raises(BadInput, match=r"does not exist\. Give --eval-data"):
        validation_of(home, data="club", eval_data="missing.txt")
