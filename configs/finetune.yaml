# Tunes a small open model on your own text and chats, which --data names. See docs/finetuning.md.
name: finetune
rounds: 1000  # at most: data.max_epochs usually ends the run sooner
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # for any laptop. finetune-1.7b is better to talk to.
  lora:  # null trains all the weights
    r: 16
    alpha: 32
    target_modules: all-linear
data:
  source: local
  fit_to_text: true  # Founding chooses seq_len, max_epochs and inner.steps, unless you set them.
inner:
  # lr is left out, so that it follows lora: 5e-4 with adapters, and 5e-5 without.
  batch_size: 1  # A club's text is small, and larger batches would leave it too few steps.
  weight_decay: 0.0
  warmup_steps: 10
outer:
  lr: auto
  momentum: auto
  codec: int8
swarm:
  access: invite  # The model learns your text, so only friends may have it.
  grace_seconds: 60  # Each friend's text should count, even from a slow laptop.
  timeout_seconds: 120
