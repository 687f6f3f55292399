"""Real peers tune experts apart, `peer.merge` joins their exports, and a real peer trains the mixture."""

import pytest
import torch

from tests.model.folders import reference, save_model
from tests.processes.test_finetuning import exported, loss_of, tuning, write


def tuned(lab, name, model, data, *export_flags, **keys):
    peer = lab.founder(f"run-{name}", *tuning(model, rounds=2, **keys), "--data", data)
    peer.wait()
    return exported(lab, name, "--dir", peer.folder, *export_flags)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", "null"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("llama", "{}"), ("qwen2", "null"), ("qwen2", "{}"), ("qwen3", "null")]
        ),
    ],
)
def test_exports_are_merged_and_a_peer_trains_the_mixture(lab, family, lora):
    base, mixture = save_model(lab.root / "base", family), lab.root / "mixture"
    texts, chats = write(lab.root / "data.jsonl", texts=60), write(lab.root / "chats.jsonl", chats=40)
    whole = tuned(lab, "whole", base, texts, model__lora="null")
    adapter = tuned(lab, "adapter", base, chats, "--adapter")
    experts = ["--expert", f"{whole}={texts}", f"{adapter}={chats}"]
    lab.command("peer.merge", *experts, "--base", base, "--out", mixture).wait()
    assert loss_of(mixture) < loss_of(base)

    again = tuned(lab, "again", mixture, texts, model__lora=lora)
    assert loss_of(again) < loss_of(mixture)
    before, after = (reference(each).model.layers[0].mlp for each in (mixture, again))
    if lora == "null":
        assert not torch.equal(before.gate.weight, after.gate.weight)
        assert not torch.equal(before.experts.down_proj, after.experts.down_proj)
