"""The callback among the Trainer's own checkpoints."""

import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from peer import DiLoCoCallback
from tests.processes.lab import LOOPBACK

ROWS = [{"x": 1.0, "labels": 9.0}] * 8


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x, labels):
        return {"loss": (self.slope * x - labels).square().mean()}


def test_the_runs_last_weights_are_saved_and_compete_for_the_best(tmp_path):
    settings = TrainingArguments(
        tmp_path / "out",
        max_steps=99,
        learning_rate=0.1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        load_best_model_at_end=True,
        use_cpu=True,
        disable_tqdm=True,
    )
    callback = DiLoCoCallback(name="club", dir=tmp_path / "a", host_maddrs=LOOPBACK, inner_steps=2, rounds=2)
    trainer = Trainer(Line(), settings, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[callback])
    trainer.train()
    shared = callback.diloco._parts[0]._replica.snapshot.state.weights.tolist()
    assert load_file(tmp_path / "out" / "checkpoint-4" / "model.safetensors")["slope"].tolist() == shared
    assert trainer.model.slope.tolist() == shared
