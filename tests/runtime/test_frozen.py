"""Frozen weights in fewer bytes: what is held, what is learnt and exported, and which form a peer picks."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from peer import check
from peer.config.loading import load_spec
from peer.config.machine import MachineSettings
from peer.config.spec import resolve
from peer.data.tokenizer import Tokenizer
from peer.inner.loop import InnerLoop
from peer.inner.parameters import FlatParameters
from peer.model import export, memory
from peer.model.build import portable_config
from peer.model.export import TrainingRecord
from peer.runtime.export import export_of
from peer.runtime.launch import complete
from peer.runtime.models import CPU, ModelLoader
from tests.model.folders import FAMILIES, logits_of, reference, save_model
from tests.processes.lab import LOOPBACK, REPOSITORY
from tests.runtime.test_pretrained import SILENT, asked

BATCH = np.arange(5, 37)[None]
# The shape of the model that finetune-8b names.
QWEN3_8B = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}


def loaders(tmp_path, family="llama", **config):
    folder = save_model(tmp_path / "model", family, **config)
    spec, bundle = complete(asked(folder, "inner.lr=0.02", "inner.warmup_steps=0"), own_data=True)
    return bundle, {
        dtype: ModelLoader(spec, tmp_path / "frozen", SILENT, origin=str(folder), frozen_dtype=dtype)
        for dtype in ("fp32", "bf16", "nf4")
    }


def loop_of(loader, model, **flags):
    return InnerLoop(model, loader.spec, CPU, MachineSettings(**flags), pytest.fail)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_gives_fp32s_gradients_and_nf4_comes_near(tmp_path, family):
    gradients, layouts = {}, set()
    for dtype, loader in loaders(tmp_path, family)[1].items():
        model = loader.awaiting_state().model
        layouts.add((parameters := FlatParameters(model)).layout)
        torch.manual_seed(0)
        gradients[dtype] = loop_of(loader, model).gradient(BATCH, np.arange(parameters.size))
    assert len(layouts) == 1
    error = {
        dtype: np.linalg.norm(each - gradients["fp32"]) / np.linalg.norm(each)
        for dtype, each in gradients.items()
    }
    assert error["bf16"] < 1e-6 < error["nf4"] < 0.5


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize(("dtype", "most"), [("bf16", 2.1), ("nf4", 0.7)])
def test_no_wide_weight_is_held_or_kept_for_the_backward_pass(tmp_path, family, dtype, most):
    loader = loaders(tmp_path, family, hidden_size=128, intermediate_size=256)[1][dtype]
    model, saved = loader.initial().model, []
    layers, values = (
        model.model.layers,
        sum(each.numel() for each in reference(tmp_path / "model").model.layers.parameters()),
    )
    assert (
        sum(each.nbytes for each in (*layers.parameters(), *layers.buffers()) if not each.requires_grad)
        < most * values
    )
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(each.numel()) or each, lambda each: each
    ):
        model.model(input_ids=torch.tensor([[5, 6]]))
    assert 0 < max(saved) < 128 * 64


@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "bf16"), ("llama", "fp16"), ("mixtral", "fp32"), ("gpt2", "fp32")]
)
def test_what_nf4_learns_is_merged_into_the_original_weights(tmp_path, monkeypatch, family, precision):
    monkeypatch.setattr(export, "SHARD_BYTES", 1)
    bundle, by_dtype = loaders(tmp_path, family, num_hidden_layers=2)
    built, exact = (by_dtype[dtype].initial() for dtype in ("nf4", "fp32"))
    loop = loop_of(by_dtype["nf4"], built.model, precision=precision, gradient_checkpointing=True)
    before = loop.evaluate(BATCH)
    for _ in range(3):
        loop.step(BATCH, 0, 0.0, bool)
    assert loop.evaluate(BATCH) < before - 0.02
    FlatParameters(exact.model).load(FlatParameters(built.model).vector())
    history = TrainingRecord(1, "", 0, {}, {}, {}, False)
    merged = export_of(by_dtype["nf4"], built, Tokenizer(bundle), history, {}, adapter=False)
    merged.export(tmp_path / "out", print)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        logits_of(reference(tmp_path / "out")), logits_of(exact.model), atol=1e-5, rtol=1e-4
    )


def test_bitsandbytes_is_loaded_without_asking_the_hub_for_code():
    code = """
import sys, types
from peer.model.frozen import bitsandbytes
stand_in = sys.modules["kernels"] = types.SimpleNamespace(get_kernel=lambda *_, **__: sys.exit("it asked"))
assert "bitsandbytes" not in sys.modules and bitsandbytes() and sys.modules["kernels"] is stand_in
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=REPOSITORY)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("gigabytes", "dtype", "checkpointing"),
    [(80, "bf16", False), (24, "bf16", True), (12, "nf4", True), (4, "nf4", True), (2, "bf16", True)],
)
def test_a_card_gets_the_best_that_fits(monkeypatch, gigabytes, dtype, checkpointing):
    monkeypatch.setattr(memory, "claim_memory", lambda _: gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (5, 2) if gigabytes == 2 else (8, 6))
    spec = resolve(
        load_spec("finetune-8b", ["inner.batch_size=8", "data.seq_len=1024"]),
        portable_config(json.dumps(QWEN3_8B)),
    )
    loader, gpu = ModelLoader(spec, None, SILENT), torch.device("cuda")
    fitted = loader.fitted(MachineSettings(precision="bf16"), gpu)[1]
    assert (fitted.frozen_dtype, fitted.gradient_checkpointing) == (dtype, checkpointing)
    assert (fitted.micro_batch_size == 1) == (gigabytes <= 4)
    given = MachineSettings(
        precision="fp16", frozen_dtype="fp32", micro_batch_size=3, gradient_checkpointing=True
    )
    assert loader.fitted(given, gpu)[1] == given


def test_check_sizes_up_an_8b_model_from_its_config_alone(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    flags = ["--config", "finetune-8b", f"--set=model.pretrained={tmp_path}", "--host-maddrs", LOOPBACK]
    assert check.main([*flags, "--reachable=2", "--json"]) == 0
    least = json.loads(capsys.readouterr().out)["measured"]["memory"]["least_gpu_bytes"]
    assert 6.4e9 < least["nf4"] < 12e9 < 16.4e9 < least["bf16"] < 24e9
