"""The project as it is handed out: its docs match the code, and its wheel works away from the checkout."""

import ast
import dataclasses
import re
import shutil
import subprocess
import sys
import sysconfig
import typing
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from peer.report.metrics import read_metrics
from peer.types import Event
from scripts.generators import reference

REPOSITORY = Path(__file__).resolve().parent.parent


def test_the_reference_has_the_flags_and_keys_of_the_code():
    assert reference.PAGE.read_text() == reference.render(), "run scripts/generate reference"


def test_the_reference_names_every_field_of_the_metrics():
    page = reference.PAGE.read_text().partition(reference.MARK)[0]
    fields = {field.name for event in typing.get_args(Event) for field in dataclasses.fields(event)}
    assert fields <= set(re.findall(r"`(\w+)`", page))


def test_links_in_the_docs_lead_somewhere():
    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def _uses_the_locale(call):
    name = getattr(call.func, "attr", getattr(call.func, "id", ""))
    keywords = {each.arg: each.value for each in call.keywords}
    if "encoding" in keywords:
        return False
    if name in ("read_text", "write_text"):
        return len(call.args) == (name == "write_text")
    if name in ("open", "fdopen", "TemporaryFile", "NamedTemporaryFile"):
        given = [each.value for each in (*call.args, keywords.get("mode")) if isinstance(each, ast.Constant)]
        mode = next((each for each in given if re.fullmatch("[rwxabt+]+", str(each))), None)
        return "b" not in mode if mode else name == "open" and isinstance(call.func, ast.Name)
    return bool(keywords.keys() & {"text", "universal_newlines"}) and name in ("run", "Popen", "check_output")


def test_no_file_is_read_or_written_in_the_locales_encoding():
    """It differs between machines. Ruff's rule for this misses any path whose type it can't see."""
    assert not [
        f"{path.relative_to(REPOSITORY)}:{node.lineno}"
        for package in ("peer", "dht")
        for path in (REPOSITORY / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and _uses_the_locale(node)
    ]


def install_the_wheel(folder):
    """Builds it from a copy of the checkout, and returns its command in a new environment."""
    source, environment = folder / "source", folder / "environment"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    # The libraries are lent by path. That skips their .pth files, and so the editable install.
    (next(environment.glob("lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--quiet", "--no-compile", "--no-deps", "--no-index", "--no-build-isolation", "-I"]
    subprocess.run([environment / "bin" / "python", "-m", "pip", "install", *flags, source], check=True)
    shutil.rmtree(source)
    return environment / "bin" / "diloco-peer"


@pytest.mark.early
def test_the_wheel_trains_three_peers_outside_the_checkout_and_exports_a_model(tmp_path):
    keys = "rounds=6", "data.seq_len=64", "eval.every_rounds=6", "swarm.grace_seconds=600"
    done = subprocess.run(
        [install_the_wheel(tmp_path), "local", *(f"--set={key}" for key in keys)],
        cwd=tmp_path,
        env={"XDG_CACHE_HOME": str(tmp_path / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    output, root = done.stdout, tmp_path / "runs" / "local-1"
    assert done.returncode == 0, output
    assert "Traceback" not in output

    logs = [read_metrics(root / f"peer-{i}" / "metrics.jsonl") for i in range(3)]
    rounds = [[e for e in log if e["event"] == "round"] for log in logs]
    assert len({tuple(e["state_hash"] for e in log) for log in rounds}) == 1
    assert [len(e["members"]) for e in rounds[0]] == [3] * 6
    assert rounds[0][-1]["total_tokens"] == sum(e["tokens"] for log in rounds for e in log)
    losses = [e["val_loss"] for e in logs[0] if e["event"] == "eval"]
    assert losses[-1] < losses[0] / 2
    assert f"{losses[0]:.3f} before, {losses[-1]:.3f} after" in output
    assert "Sample:\ndef " in output
    assert str(root / "model") in output

    assert (root / "model" / "model.safetensors").exists()
    model = AutoModelForCausalLM.from_pretrained(root / "model", local_files_only=True)
    tokens = AutoTokenizer.from_pretrained(root / "model", local_files_only=True)(
        "    def __init__(self, name):\n        self.name = name\n", return_tensors="pt"
    ).input_ids
    assert model(tokens, labels=tokens).loss < losses[0] / 2
