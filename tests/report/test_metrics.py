"""metrics.jsonl stays readable, whatever happens to the process or the disk."""

import json
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from peer.report.metrics import MetricsFile, read_metrics
from peer.types import Adopted, Evaluated, Notice, RoundApplied, Started, Stopped


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


@pytest.fixture
def metrics(path):
    file = MetricsFile(path)
    yield file
    file.close()


def test_every_event_can_be_read_at_once(path, metrics):
    assert read_metrics(path) == []
    before = time.time()
    metrics.write(Started("me", ("here",), "cpu"))
    metrics.write(Adopted("id", 0, "c", "h", "found"))
    metrics.write(RoundApplied("id", 1, "c", "h", ("me",), 10, 20, 2.5, 1.0, 0.5, 3, 4))
    metrics.write(Evaluated(1, 2.25))
    metrics.write(Notice("late", "two\nlines \udcff"))
    metrics.write(Stopped("finished"))
    records = read_metrics(path)
    assert all(before <= record.pop("time") <= time.time() for record in records)
    assert [record.pop("event") for record in records] == [
        "start",
        "adopt",
        "round",
        "eval",
        "notice",
        "stop",
    ]
    assert records[0] == {"peer_id": "me", "addresses": ["here"], "device": "cpu"}
    assert records[2] == {
        "epochs": None,
        "tier": "core",
        "attempts": 1,
        "merged": None,
        "run_id": "id",
        "round": 1,
        "commit": "c",
        "state_hash": "h",
        "members": ["me"],
        "tokens": 10,
        "total_tokens": 20,
        "train_loss": 2.5,
        "train_seconds": 1.0,
        "sync_seconds": 0.5,
        "bytes_sent": 3,
        "bytes_received": 4,
    }


@pytest.mark.parametrize("loss", [math.nan, math.inf, -math.inf])
def test_json_is_strict(path, metrics, loss):
    metrics.write(Evaluated(1, loss))
    assert path.read_text().endswith('"val_loss": null, "held_out": true, "val_error": null}\n')


def test_a_line_torn_by_a_kill_spoils_no_other(path, metrics):
    path.write_bytes(b'{"event": "start"}\n\0\xff\n7\n{"event": "rou')
    metrics.write(Stopped("finished"))
    assert [record["event"] for record in read_metrics(path)] == ["start", "stop"]


FILL_THE_DISK = """
import resource, sys
from pathlib import Path
from peer.report.metrics import MetricsFile
from peer.types import Evaluated

path = Path(sys.argv[1])
metrics = MetricsFile(path)
metrics.write(Evaluated(0, 1.0))
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 10, limits[1]))
metrics.write(Evaluated(1, 1.0))
metrics.write(Evaluated(2, 1.0))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
metrics.write(Evaluated(3, 1.0))
metrics.close()
"""


def test_a_full_disk_warns_once_and_loses_only_whole_lines(path):
    done = subprocess.run([sys.executable, "-c", FILL_THE_DISK, path], capture_output=True, check=True)
    assert done.stderr.count(b"warning: cannot write") == 1
    assert [json.loads(line)["round"] for line in path.read_text().splitlines()] == [0, 3]


def test_a_file_that_cannot_be_created_only_warns(tmp_path, capsys):
    metrics = MetricsFile(tmp_path / "gone" / "metrics.jsonl")
    metrics.write(Stopped("finished"))
    metrics.close()
    assert "cannot write" in capsys.readouterr().err


def test_threads_write_whole_lines(path, metrics):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(metrics.write, (Evaluated(number, 1.0) for number in range(400))))
    assert sorted(record["round"] for record in read_metrics(path)) == list(range(400))
    assert path.read_text().count("\n") == 400


def test_other_users_can_read_it_only_until_it_holds_an_invitation(path, metrics):
    path.touch()
    path.chmod(0o644)
    for address, mode in [("here", 0o644), ("here/invite/secret", 0o600)]:
        metrics.write(Started("me", (address,), "cpu"))
        assert path.stat().st_mode & 0o777 == mode
