# A very small Llama that learns Python's standard library byte by byte, on any laptop.
name: tiny
seed: 0
rounds: 20
model:
  config:
    model_type: llama
    hidden_size: 64
    num_hidden_layers: 2
    num_attention_heads: 2
    intermediate_size: 128
tokenizer: bytes
data:
  source: builtin
  seq_len: 128
inner:
  steps: 25
  batch_size: 8
  optimizer: muon
  lr: 5.0e-3
  weight_decay: 0.1
  clip_norm: 1.0
  warmup_steps: 25
outer:
  lr: auto
  momentum: auto
  codec: int8
