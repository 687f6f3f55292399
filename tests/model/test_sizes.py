"""A stranger's spec is refused before its sizes are allocated."""

from types import SimpleNamespace

import pytest

from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.model import LoraSpec
from peer.config.spec import from_wire, to_wire
from peer.errors import Failure
from peer.model import build, device
from peer.model.adapters import add_adapters
from peer.report.display import open_display
from peer.runtime.launch import RunResolver
from peer.runtime.trainer import Trainer
from peer.storage.folder import PeerFolder

TINY = load_spec("tiny", [])


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mpt", "attn_config": {"num_labels": 10**6}},
        {"model_type": "llama", "num_mtp_layers": 10**6},
        {"model_type": "gpt_neo", "attention_types": [[["global", "local"], 10**6]]},
    ],
)
def test_a_config_cannot_ask_for_a_huge_list(config):
    with pytest.raises(Failure, match="at most"):
        build.skeleton(config)


def test_modules_are_counted_whatever_key_asks_for_them(monkeypatch):
    monkeypatch.setattr(build, "MAX_MODULES", 200)
    build.skeleton({"model_type": "xlstm", "num_blocks": 2})
    with pytest.raises(Failure, match="over 200 modules"):
        build.skeleton({"model_type": "xlstm", "num_blocks": 100})


def test_adapters_must_fit_before_they_are_made(monkeypatch):
    base = build.skeleton(TINY.model.config)
    monkeypatch.setattr(device, "machine_bytes", lambda: 10**7)
    with pytest.raises(Failure, match="GB of memory"):
        add_adapters(base, LoraSpec(r=4096), 0)


@pytest.mark.parametrize(
    ("config", "seq_len", "message"),
    [
        ({"vocab_size": 10}, 8, "tokens, and its model only 10"),
        ({"max_position_embeddings": 8}, 9, "past its model's context"),
        ({"vocab_size": 10**7, "max_position_embeddings": 2**20}, 2**20, "one sequence .* GB of memory"),
    ],
)
def test_a_model_must_fit_its_tokens(tmp_path, config, seq_len, message):
    wire = to_wire(TINY)
    wire["model"]["config"] |= config
    wire["data"]["seq_len"] = seq_len
    PeerFolder(tmp_path).save_spec(from_wire(wire))
    settings = MachineSettings(dir=tmp_path, device="cpu")
    resolved = RunResolver(None, [], settings, print).resolve_run()
    runtime = SimpleNamespace(run=resolved, settings=settings, display=open_display(1))
    with pytest.raises(Failure, match=message):
        Trainer(runtime, None)
    resolved.folder.release()


def test_a_step_has_a_bounded_number_of_tokens():
    wire = to_wire(TINY)
    wire["inner"]["batch_size"] = wire["data"]["seq_len"] = 2**20
    with pytest.raises(Failure, match="batch_size times"):
        from_wire(wire)
