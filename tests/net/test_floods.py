"""The largest messages that may arrive cost bounded time and memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from peer.config import values
from peer.config.spec import from_wire
from peer.errors import Failure
from tests.storage.samples import wire_spec


def test_a_spec_with_many_unknown_keys_costs_one_suggestion(monkeypatch):
    calls = []
    monkeypatch.setattr(values, "unknown_key", lambda key, known: calls.append(key) or "")
    with pytest.raises(Failure):
        from_wire(wire_spec() | {f"k{n}": 0 for n in range(5000)})
    assert len(calls) <= 10


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_flooded_messages_cost_bounded_memory():
    script = Path(__file__).with_name("floods.py")
    out = subprocess.check_output([sys.executable, script], env=os.environ | {"PYTHONPATH": "."})
    assert max(json.loads(out).values()) < 256, out
