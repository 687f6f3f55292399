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


def test_the_wheel_trains_a_swarm_outside_the_checkout(tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    # The libraries are lent by path. That skips their .pth files, and so the editable install.
    (next(environment.glob("lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    install = [
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "-I",
        source,
    ]
    subprocess.run([environment / "bin" / "python", *install], check=True)
    shutil.rmtree(source)

    command = [
        environment / "bin" / "diloco-peer",
        "local",
        "--peers=2",
        "--set=rounds=1",
        "--set=inner.steps=2",
    ]
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "runs" / "local-1" / "model" / "model.safetensors").exists()
