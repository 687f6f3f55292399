"""TensorBoard, and Weights & Biases: a stand-in for it, and the real library offline if it is there."""

import importlib.util
import sys
import threading
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from peer.config.machine import MachineSettings
from peer.config.spec import from_wire
from peer.errors import BadInput
from peer.report.metrics import open_metrics, read_metrics
from peer.types import Adopted, Evaluated, RoundApplied, SampleGenerated
from tests.storage.samples import wire_spec

URLS = {"source": "urls", "urls": ["https://example.org/a.txt?secret"]}
SPEC = from_wire(wire_spec() | {"eval": {"prompts": ["<b>"]}, "data": URLS})


def applied(round, loss):
    return RoundApplied("", round, "", "", ("a", "b"), 600, 1200 * round, loss, 3.0, 1.0, 5, 6)


EVENTS = [
    Adopted("", 0, "", "", "found"),
    *(applied(round, 4.0) for round in (1, 2, 3)),
    Adopted("", 1, "", "", "fork"),
    Evaluated(1, 3.5),
    SampleGenerated(1, "<b>", "\x1b[2J\n# x"),
    applied(2, 3.0),
]


def write_all(folder, **settings):
    outputs = open_metrics(folder / "metrics.jsonl", MachineSettings(**settings), SPEC)
    for event in EVENTS:
        outputs.write(event)
    return outputs


def stand_in(monkeypatch, log, init=lambda **_: None):
    run = SimpleNamespace(log=log, define_metric=lambda *_, **__: None, finish=lambda: log("finished"))
    errors = SimpleNamespace(UsageError=KeyError, AuthenticationError=PermissionError)
    wandb = SimpleNamespace(init=lambda **options: init(**options) or run, Settings=dict, errors=errors)
    monkeypatch.setitem(sys.modules, "wandb", wandb)


def test_tensorboard_shows_the_winning_branch_and_samples_as_text(tmp_path):
    write_all(tmp_path, tensorboard=True).close()
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("loss/train")] == [(1, 4.0), (2, 3.0)]
    assert [(point.step, point.value) for point in board.Scalars("loss/validation")] == [(1, 3.5)]
    assert board.Tensors("samples/1/text_summary")[0].tensor_proto.string_val == [
        b"    <b> -> \\x1b[2J\n    # x"
    ]


def test_what_wandb_is_sent(tmp_path, monkeypatch):
    logged, options = [], {}
    stand_in(monkeypatch, logged.append, options.update)
    write_all(tmp_path, wandb="club", name="attic").close()
    assert (options["project"], options["name"], options["config"]["rounds"]) == ("club", "attic", 100)
    assert "secret" not in str(options)
    assert options["reinit"] == "create_new"
    assert logged[-4] == {"round": 1, "loss/validation": 3.5}
    last = {"round": 2, "loss/train": 3.0, "peer/tokens_per_second": 200, "peer/sync_share": 0.25}
    assert last.items() <= logged[-2].items()
    assert logged[-1] == "finished"


def test_a_dashboard_that_hangs_and_then_fails_costs_one_warning(tmp_path, monkeypatch, capsys):
    written = threading.Event()
    stand_in(monkeypatch, lambda _: written.wait() and 1 / 0)
    outputs = write_all(tmp_path, wandb="club")
    assert len(read_metrics(tmp_path / "metrics.jsonl")) == len(EVENTS)
    written.set()
    outputs.close()
    assert capsys.readouterr().err.count("Weights & Biases misses some metrics: division by zero") == 1


def test_a_dashboard_that_is_down_at_the_start_costs_a_warning_too(tmp_path, monkeypatch, capsys):
    stand_in(monkeypatch, None, lambda **_: 1 / 0)
    write_all(tmp_path, wandb="club").close()
    assert len(read_metrics(tmp_path / "metrics.jsonl")) == len(EVENTS)
    assert "Weights & Biases misses some metrics: division by zero" in capsys.readouterr().err


def test_a_missing_extra_or_login_is_named(tmp_path, monkeypatch):
    stand_in(monkeypatch, None, lambda **_: {}["no key"])
    with pytest.raises(BadInput, match=r"no key.*wandb login"):
        write_all(tmp_path, wandb="club")
    for extra, module, value in [
        ("wandb", "wandb", "club"),
        ("tensorboard", "torch.utils.tensorboard", True),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(BadInput, match=rf'pip install "\.\[{extra}\]"'):
            write_all(tmp_path, **{extra: value})


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs the wandb extra")
def test_the_real_wandb_offline_beside_a_scripts_own_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_RUN_ID", "own")
    with importlib.import_module("wandb").init(dir=tmp_path / "own") as own:
        write_all(tmp_path, wandb="club").close()
        own.log({"accuracy": 1})
    with pytest.raises(BadInput, match="Invalid project name"):
        write_all(tmp_path, wandb="a/b")
    (stored,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert all(name in stored for name in (b"loss/train", b"loss/validation", b"samples/1"))
    assert b"secret" not in stored
    assert "misses" not in capsys.readouterr().err
