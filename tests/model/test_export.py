"""An export loads in transformers, and never costs the user a file."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer.errors import BadInput, Failure
from peer.model.export import check_export_folder, export_model
from peer.model.forward import sample_text


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_export_is_silent_and_loads_offline(make_model, base, device, tokenizer, tmp_path, capfd):
    folder, model = tmp_path / "new" / "model", make_model(base).to(device)
    export_model(model, tokenizer, folder)
    assert capfd.readouterr() == ("", "")
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
    loaded = AutoModelForCausalLM.from_pretrained(folder, local_files_only=True)
    torch.testing.assert_close(loaded.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)
    text = " e\u0301 <|endoftext|>\n"
    assert AutoTokenizer.from_pretrained(folder, local_files_only=True).encode(text) == list(text.encode())


def test_a_later_export_replaces_ours_and_keeps_the_users_files(make_model, tokenizer, tmp_path, monkeypatch):
    export_model(make_model("gpt2"), tokenizer, tmp_path / "expected", "new card")
    export_model(make_model(), tokenizer, tmp_path / "out", "old card")
    monkeypatch.chdir(tmp_path / "out")
    Path("NOTES.md").write_text("mine")
    export_model(make_model("gpt2"), tokenizer, Path("."), "new card")
    assert contents(Path(".")) == contents(tmp_path / "expected") | {"NOTES.md": b"mine"}

    Path("README.md").write_text("edited")
    for card in ("one", "two"):
        export_model(make_model(), tokenizer, Path("."), card)
        assert (Path("README.md").read_text(), Path("README.new.md").read_text()) == ("edited", card)


def test_a_place_that_is_not_ours_is_refused(make_model, tokenizer, tmp_path):
    check_export_folder(tmp_path)
    (tmp_path / "config.json").write_text("mine")
    for name, message in [("", "not an earlier"), ("config.json", "a file"), ("config.json/out", "a file")]:
        with pytest.raises(BadInput, match=message):
            export_model(make_model(), tokenizer, tmp_path / name)
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_a_users_file_with_a_name_that_we_need_is_kept(make_model, tokenizer, tmp_path):
    export_model(make_model(), tokenizer, tmp_path)
    (tmp_path / ".diloco-peer-export").write_text("config.json\nmodel.safetensors\n")
    before = contents(tmp_path)
    with pytest.raises(BadInput, match="not from an earlier export"):
        export_model(make_model("gpt2"), tokenizer, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("earlier", [False, True])
def test_a_failure_at_any_move_leaves_things_as_they_were(
    make_model, tokenizer, tmp_path, monkeypatch, earlier
):
    folder, model = tmp_path / "out", make_model("gpt2")
    if earlier:
        export_model(make_model(), tokenizer, folder)
    before = earlier and contents(folder)

    def replace(source, target, real=Path.replace):
        nonlocal moves_left
        if (folder / "config.json").exists():  # a kill here must not leave a mix that loads
            weights, config = ((folder / name).read_bytes() for name in ("model.safetensors", "config.json"))
            assert (b"transformer.wte" in weights) == (b"gpt2" in config)
        moves_left -= 1
        if moves_left == -1:
            raise OSError(28, "No space left on device")
        return real(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    for move in range(11 if earlier else 6):
        moves_left = move
        with pytest.raises(Failure, match="No space left"):
            export_model(model, tokenizer, folder)
        assert (folder.exists() and contents(folder)) == before


def test_what_a_killed_export_left_is_cleared(make_model, tokenizer, tmp_path):
    (tmp_path / ".diloco-peer-partial" / "new").mkdir(parents=True)
    export_model(make_model(), tokenizer, tmp_path)
    assert "config.json" in contents(tmp_path)


def test_a_sample_is_seeded_printable_and_within_the_context(make_model, base, device, tokenizer, capfd):
    model = make_model(base).to(device)
    sample = sample_text(model, tokenizer, "def ", 500)
    torch.rand(1, device=device)
    assert sample == sample_text(model, tokenizer, "def ", 500)
    assert sample.startswith("def ")
    assert 16 < len(sample) <= 32
    assert sample.replace("\n", "").replace("\t", "").isprintable()
    assert model.training
    assert 1 <= len(sample_text(model, tokenizer, "", 3)) <= 3
    assert len(sample_text(model, tokenizer, "x" * 100, 5).removeprefix("x" * 100)) in range(1, 6)
    assert capfd.readouterr() == ("", "")
