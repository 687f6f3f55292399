"""Machine settings, as flags and as a file."""

import subprocess
import sys
from pathlib import Path

import base58
import pytest

from dht import __version__
from peer.cli.flags import add_machine_flags, add_spec_flags, machine_settings, new_parser
from peer.config.machine import MachineSettings, flag_of
from peer.errors import BadInput

PEER_ID = base58.b58encode(b"\x12\x20" + bytes(32)).decode()
A, B, C = (f"/ip4/127.0.0.1/tcp/{port}/p2p/{PEER_ID}" for port in (1, 2, 3))


def make_parser(only=None):
    parser = new_parser("run", "Trains.")
    add_spec_flags(parser)
    add_machine_flags(parser, only)
    return parser


def settings(*argv):
    return machine_settings(make_parser().parse_args(argv))


def test_no_flags_give_the_defaults():
    assert settings() == MachineSettings()


def test_spec_flags():
    parser = make_parser()
    args = parser.parse_args(["--config", "x", "--set", "a=1", "--set", "b=2"])
    assert (args.config, args.set) == ("x", ["a=1", "b=2"])
    args = parser.parse_args([])
    assert (args.config, args.set) == (None, [])


def test_lists_add_up_in_either_spelling():
    given = settings("--initial-peers", A, B, "--initial_peers", C, "--data", "a", "b", "--data", "c")
    assert (given.initial_peers, given.data) == ((A, B, C), ("a", "b", "c"))


def test_an_address_may_carry_the_invitation_which_no_error_repeats():
    carrying = ["--initial-peers", A, f"{B}/invite/diloco1-secret"]
    assert settings(*carrying) == settings("--initial-peers", A, B, "--invite", "diloco1-secret")
    assert settings(*carrying, "--invite", "mine.txt").invite == "mine.txt"
    assert settings(*carrying, "--initial-peers", f"{A}/invite/diloco1-newer").invite == "diloco1-newer"
    with pytest.raises(BadInput, match="peer id is cut short") as error:
        settings("--initial-peers", f"{A[:-9]}/invite/diloco1-secret")
    assert "secret" not in str(error.value)


def test_a_peers_name_may_be_in_any_script():
    name = "\u0645\u06cc\u200c\u0631\u0648\u062f"
    assert settings("--name", name).name == name


def test_values_get_their_types(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann")
    line = "--dir=~/d --identity_path ~/k --data ~/*.txt --client_mode --threads 2 --start-peers 3 --name 7"
    assert settings(*line.split()) == MachineSettings.model_construct(
        dir=Path("/home/ann/d"),
        identity_path=Path("/home/ann/k"),
        data=("/home/ann/*.txt",),
        client_mode=True,
        threads=2,
        start_peers=3,
        name="7",
    )


def test_help_shows_every_setting_with_hyphens_only():
    text = make_parser().format_help()
    for key in MachineSettings.model_fields:
        assert flag_of(key) in text
        assert "_" not in key or f"--{key}" not in text


def test_only_some_settings():
    parser = make_parser(only={"dir"})
    assert "--machine" not in parser.format_help()
    assert "--threads" not in parser.format_help()
    assert machine_settings(parser.parse_args(["--dir", "d"])).dir == Path("d")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        settings("--version")
    assert capsys.readouterr().out == f"diloco-peer {__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dir a --dir a", "--dir is given twice"),
        ("--start-peers 1 --start_peers 1", "--start-peers is given twice"),
        ("--config a --config b", "--config is given twice"),
        ("--thread 2", "unrecognized arguments: --thread"),
        ("--threads many", "--threads"),
    ],
)
def test_bad_flags_exit_2(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        settings(*line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--initial-peers localhost:1", "--initial-peers: .*/ip4/HOST/tcp/PORT/p2p/ID"),
        (f"--host-maddrs {A}", "--host-maddrs: .*/p2p/ part"),
        ("--announce-maddrs /ip4/127.0.0.1/tcp/0", "cannot be announced"),
        ("--client-mode --host-maddrs /ip4/127.0.0.1/tcp/0", "contradicts --host-maddrs"),
        ("--client-mode --announce-maddrs /ip4/127.0.0.1/tcp/1", "contradicts --announce-maddrs"),
        ("--no-train --when-idle", "--no-train takes no steps, which contradicts --when-idle"),
        ("--no-train --device cuda", "contradicts --device"),
        ("--no-train --data a.txt", "add --share-data"),
        ("--encoding klingon", "--encoding: 'klingon' is not a known encoding"),
        ("--device gpu", "cpu, cuda, cuda:N or mps"),
        ("--precision fp8", "'bf16' or 'fp16'"),
        ("--threads 0", "--threads: 0 is not allowed. Give at least 1"),
        ("--dir=", "is not a path"),
        ("--name \x1b[2J", "printable"),
        ("--machine absent.yaml", "absent.yaml does not exist"),
    ],
)
def test_bad_values(line, message):
    with pytest.raises(BadInput, match=message):
        settings(*line.split())


def test_flags_override_the_file(tmp_path):
    file = tmp_path / "machine.yaml"
    file.write_text(f"initial-peers: {A}\nwait: yes\nthreads: 4\nname: 007\ndata: [a, 2024]")
    given = settings("--machine", str(file))
    assert (given.initial_peers, given.name, given.data) == ((A,), "007", ("a", "2024"))
    given = settings("--machine", str(file), "--threads", "1", "--initial-peers", B)
    assert (given.initial_peers, given.threads, given.wait) == ((B,), 1, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("wait: true\nthread: 2", "line 2: unknown key 'thread'. Did you mean 'threads'"),
        ("start_peers: 1\nstart-peers: 2", "line 2: start_peers is given twice"),
        ("initial-peers: [nowhere]", "line 1: initial_peers: 'nowhere' is no peer's address"),
        ("wait: 1", "Give true or false"),
    ],
)
def test_bad_files(tmp_path, content, message):
    file = tmp_path / "machine.yaml"
    file.write_text(content)
    with pytest.raises(BadInput, match=f"machine.yaml, .*{message}"):
        settings("--machine", str(file))


def test_flags_load_no_torch():
    code = "import sys, peer.cli.flags, peer.cli.exits; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
