"""The callback: the Trainer's checkpoints, seeds and schedule."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from peer import DiLoCoCallback
from peer.report.metrics import read_metrics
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
    shared = callback.diloco._worker.runtime.replica.snapshot.state.weights.tolist()
    assert load_file(tmp_path / "out" / "checkpoint-4" / "model.safetensors")["slope"].tolist() == shared
    assert trainer.model.slope.tolist() == shared


class Recorder(Line):
    """Keeps the examples, a random number and the learning rate of each step."""

    def forward(self, input_ids, labels):
        self.examples.append(input_ids.flatten().tolist())
        self.noise.append(torch.rand(()).item())
        self.rates.append(self.trainer.optimizer.param_groups[0]["lr"])
        return super().forward(input_ids, labels)


def train(folder, schedule=None, resume=None, **arguments):
    model = Recorder()
    model.examples, model.noise, model.rates = [], [], []
    rows = [{"input_ids": [n] * 3, "labels": [9.0] * 3} for n in range(64)]
    defaults = {"max_steps": 2, "learning_rate": 1.0, "save_strategy": "no", "use_cpu": True}
    settings = TrainingArguments(folder / "out", disable_tqdm=True, **defaults | arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    optimizers = (optimizer, schedule(optimizer)) if schedule else (None, None)
    callback = DiLoCoCallback(name="club", dir=folder, host_maddrs=LOOPBACK, inner_steps=3)
    model.trainer = Trainer(model, settings, train_dataset=rows, optimizers=optimizers, callbacks=[callback])
    model.trainer.train(resume)
    return model


@pytest.mark.parametrize("strategy", ["random", "group_by_length", "batch_rebalance"])
def test_each_peer_has_its_own_order_and_noise_and_keeps_them(tmp_path, strategy):
    arguments = {"train_sampling_strategy": strategy, "lr_scheduler_type": "constant"}
    first, other, again = (train(tmp_path / name, **arguments) for name in "aba")
    assert first.examples != other.examples
    assert first.noise != other.noise
    assert (first.examples, first.noise) == (again.examples, again.noise)


def test_a_resumed_trainer_goes_on_in_its_order_and_schedule(tmp_path):
    whole = train(tmp_path, max_steps=4, save_strategy="steps", save_steps=2)
    (tmp_path / "new").mkdir()
    (tmp_path / "identity.key").rename(tmp_path / "new" / "identity.key")
    rest = train(tmp_path / "new", max_steps=4, resume=tmp_path / "out" / "checkpoint-2")
    assert (rest.examples, rest.noise, rest.rates) == (whole.examples[2:], whole.noise[2:], [0.5, 0.25])


def test_the_schedule_follows_the_run_and_a_spent_one_ends_training(tmp_path, capsys):
    assert train(tmp_path, max_steps=4).rates == [1, 0.75, 0.5, 0.25]
    assert "so it stops" not in capsys.readouterr().err
    assert train(tmp_path, max_steps=8, include_num_input_tokens_seen="all").rates == [
        0.5,
        0.375,
        0.25,
        0.125,
    ]
    assert train(tmp_path, max_steps=6, lr_scheduler_type="cosine").rates == [0]
    assert "at step 8, and this Trainer's learning rate falls to zero at step 6" in capsys.readouterr().err
    halving = train(tmp_path, lambda each: torch.optim.lr_scheduler.ExponentialLR(each, 0.5), max_steps=9)
    assert halving.rates[:2] == [1e-4 / 2**8, 1e-4 / 2**9]
    rounds = [each for each in read_metrics(tmp_path / "metrics.jsonl") if each["event"] == "round"]
    assert [each["tokens"] for each in rounds] == [8 * steps for steps in (3, 1, 3, 1, 3, 3, 3)]
