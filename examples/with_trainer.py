"""The transformers Trainer teaches a tiny GPT-2 to count. Start it once, then again with its address.

python examples/with_trainer.py [ADDRESS]
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from peer import DiLoCoCallback  # new


def main(**options):
    rows = [{"input_ids": list(range(n, n + 16)), "labels": list(range(n, n + 16))} for n in range(48)]
    config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    settings = TrainingArguments(max_steps=10_000, learning_rate=3e-3, save_strategy="no", disable_tqdm=True)

    trainer = Trainer(GPT2LMHeadModel(config), settings, train_dataset=rows)
    trainer.add_callback(DiLoCoCallback(name="counting", inner_steps=20, **options))  # new
    trainer.train()

    print(f"loss: {trainer.evaluate(rows)['eval_loss']:.3f}")
    return trainer.model


if __name__ == "__main__":
    torch.set_num_threads(1)  # Two copies on one machine would fight over its cores.
    main(initial_peers=sys.argv[1:], rounds=200)
