# Tunes an 8B chat model on your own text and chats, on gaming cards of 12 GB or more. See docs/gpus.md.
name: finetune-8b
rounds: 1000  # at most: data.max_epochs usually ends the run sooner
model:
  pretrained: Qwen/Qwen3-8B
  lora:
    r: 16
    alpha: 32
    target_modules: all-linear
data:
  source: local
  fit_to_text: true  # Founding chooses seq_len, max_epochs and inner.steps, unless you set them.
inner:
  batch_size: 1
  lr: 2.0e-4
  weight_decay: 0.0
  warmup_steps: 10
outer:
  lr: auto
  momentum: auto
  codec: int8
swarm:
  access: invite  # The model learns your text, so only friends may have it.
  grace_seconds: 120  # Each friend's text should count, even from an old card.
  timeout_seconds: 300
